"""The benchmark nets, and how one is set up to be trained step by step."""

from typing import Any, NamedTuple

import numpy as np

from benchmarks.timing import Work
from veles_lite.backends import Device
from veles_lite.support.arithmetic import ceil_div
from veles_lite.units import Unit
from veles_lite.znicz.blocks import resnet18
from veles_lite.znicz.standard_workflow import StandardWorkflow

LEARNING_RATE, MOMENTUM = 0.001, 0.9
REAL_CLASSES = 8
#: The name of a BERT with the sizes of MiniLM-L6.
BERT = "bert"
_VOCABULARY, _TOKENS = 30522, 128
_DATA_BYTES = 16 << 20

Layer = dict[str, Any]


class Net(NamedTuple):
    sample_shape: tuple[int, ...]
    batch: int
    #: A list of layers, or an imported net.
    layers: Any


def conv(kernels: int, size: int, kind: str = "conv_relu", **settings: Any) -> Layer:
    return {"type": kind, "->": {"n_kernels": kernels, "kx": size, "ky": size, **settings}}


def pool(size: int, kind: str = "max_pooling") -> Layer:
    return {"type": kind, "->": {"kx": size, "ky": size, "sliding": 2}}


def dense(outputs: int, kind: str = "all2all_relu") -> Layer:
    return {"type": kind, "->": {"output_sample_shape": outputs}}


def vgg(*widths: int) -> list[Layer]:
    return [layer for n in widths for layer in (conv(n, 3, padding=1), conv(n, 3, padding=1), pool(2))]


_HEAD: Layer = {"type": "softmax"}
_LENET = [conv(20, 5, "conv"), pool(2), conv(50, 5, "conv"), pool(2), dense(500), _HEAD]
_CIFAR_QUICK = [
    *(conv(32, 5, "conv", padding=2), pool(3), {"type": "activation_relu"}),
    *(conv(32, 5, padding=2), pool(3, "avg_pooling")),
    *(conv(64, 5, padding=2), pool(3, "avg_pooling")),
    *(dense(64, "all2all"), _HEAD),
]
_STRIDED = [
    conv(48, 7, sliding=2, padding=3),
    conv(80, 3, sliding=2, padding=1),
    conv(144, 1),
    pool(2),
    _HEAD,
]
_SEPARABLE = [
    conv(32, 3, sliding=2, padding=1),
    *(conv(32, 3, padding=1, groups=32), conv(96, 1)),
    *(conv(96, 3, padding=1, groups=96, sliding=2), conv(192, 1)),
    *({"type": "global_avg_pooling"}, _HEAD),
]

NETS = {
    "mlp": Net((28, 28, 1), 64, [dense(100, "all2all_tanh"), _HEAD]),
    "lenet": Net((28, 28, 1), 64, _LENET),
    "cifar_quick": Net((32, 32, 3), 64, _CIFAR_QUICK),
    "vgg6": Net((32, 32, 3), 64, [*vgg(32, 64, 128), _HEAD]),
    "resnet18": Net((64, 64, 3), 32, resnet18()),
    # The kernels' defaults were not tuned on these.
    "odd_vgg": Net((45, 37, 3), 25, [*vgg(24, 56, 104), _HEAD]),
    "strided": Net((96, 96, 3), 12, _STRIDED),
    "separable": Net((64, 64, 3), 48, _SEPARABLE),
}


def real_module(name: str) -> Any:
    """Return `BERT`, or that model of torchvision or else of timm. Every process gets the same weights."""
    import torch

    from veles_lite.importing.hub.libraries import import_torchvision

    import_torchvision()
    from torchvision import models

    torch.manual_seed(0)
    if name == BERT:
        return _bert()
    if name in models.list_models():
        return models.get_model(name, num_classes=REAL_CLASSES)
    import timm

    return timm.create_model(name, num_classes=REAL_CLASSES)


def real_samples(name: str, count: int) -> np.ndarray:
    """Return random inputs for a real net, in PyTorch's layout."""
    rng = np.random.default_rng(0)
    if name == BERT:
        return rng.integers(0, _VOCABULARY, (count, _TOKENS))
    return rng.standard_normal((count, 3, 224, 224), np.float32)


def _bert() -> Any:
    import torch
    import transformers

    class Logits(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            sizes = {"hidden_size": 384, "intermediate_size": 1536, "vocab_size": _VOCABULARY}
            counts = {"num_hidden_layers": 6, "num_attention_heads": 12, "num_labels": REAL_CLASSES}
            self.model = transformers.BertForSequenceClassification(
                transformers.BertConfig(**sizes, **counts)
            )

        def forward(self, tokens: Any) -> Any:
            return self.model(tokens).logits

    return Logits()


class _Brake(Unit):
    """Stops the workflow once it has done the steps that were asked for."""

    steps = 0

    def run(self) -> None:
        self.steps -= 1
        if self.steps == 0 and self.workflow is not None:
            self.workflow.stop()


class Trainer:
    """The real workflow, with its loader, evaluator and update, on random images or tokens."""

    def __init__(
        self, net: Net, device: Device, classes: int = 10, data_bytes: int = _DATA_BYTES, **reading: Any
    ) -> None:
        batches = max(
            2, ceil_div(classes, net.batch), data_bytes // (net.batch * int(np.prod(net.sample_shape)))
        )
        count = batches * net.batch
        rng = np.random.default_rng(0)
        values, dtype = (_VOCABULARY, np.int32) if len(net.sample_shape) == 1 else (256, np.uint8)
        self.images = rng.integers(0, values, (count, *net.sample_shape), dtype)
        arrays = {"x_train": self.images, "y_train": np.arange(count) % classes}
        self.workflow = StandardWorkflow(
            layers=net.layers,
            loader_name="arrays",
            loader_config={"arrays": arrays, "minibatch_size": net.batch, "validation_ratio": 0, **reading},
            gd_config={"learning_rate": LEARNING_RATE, "gradient_moment": MOMENTUM},
            decision_config={"fail_iterations": None},
            keep="needed",
        )
        self._brake = self.workflow.link_after_step(_Brake(self.workflow))
        self.workflow.initialize(device=device)
        self.work = Work(self._ask_for_step, self._run_steps)

    def _ask_for_step(self) -> None:
        self._brake.steps += 1

    def _run_steps(self) -> None:
        self.workflow.run()
        self.workflow.device.sync()
