"""Optimizers, schedules and whole training runs against PyTorch."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.support import assert_close, device_for
from tests.training.gradients import given_gradients, run_steps
from tests.training.nets import Probe, blobs, workflow_of
from veles_lite.config import root
from veles_lite.dummy import DummyWorkflow
from veles_lite.znicz.blocks import residual_block
from veles_lite.znicz.lr_adjust import LearningRateAdjust
from veles_lite.znicz.updater import Updater

DECAY = {"weights_decay": 0.05, "weights_decay_bias": None}
OPTIMIZERS = {
    "sgd": (
        {"learning_rate": 0.05, "gradient_moment": 0.9},
        lambda p: torch.optim.SGD(p, 0.05, 0.9, weight_decay=0.05),
    ),
    "nesterov": (
        {"learning_rate": 0.05, "gradient_moment": 0.9},
        lambda p: torch.optim.SGD(p, 0.05, 0.9, weight_decay=0.05, nesterov=True),
    ),
    "adam": (
        {"adam_beta1": 0.7, "adam_beta2": 0.9, "adam_epsilon": 0.01},
        lambda p: torch.optim.Adam(p, 0.01, (0.7, 0.9), 0.01, weight_decay=0.05),
    ),
    "adamw": ({}, lambda p: torch.optim.AdamW(p, 0.01, weight_decay=0.05)),
}
RESIDUAL_NET = [
    {"type": "conv", "name": "stem", "n_kernels": 4, "kx": 3, "ky": 3, "padding": 1, "include_bias": False},
    {"type": "batch_norm", "name": "bn", "activation": "relu"},
    residual_block("same", "bn", 4),
    residual_block("half", "same", 6, sliding=2),
    {"type": "global_avg_pooling"},
    {"type": "softmax", "name": "fc"},
]


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_optimizers_with_clipping(device, name, dtype):
    settings, make = OPTIMIZERS[name]
    unit = given_gradients(dtype=dtype, shapes=((150, 251), (150,)), optimizer=name, **settings, **DECAY)
    tensors = [torch.tensor(array.mem) for array in (unit.weights, unit.bias)]
    updater = Updater(unit.workflow, clip_norm=100, clip_value=0.7).add_gd_unit(unit)
    unit.initialize(device=device)
    updater.initialize(device=device)
    optimizer = make(tensors)
    for gradients in zip(*run_steps([unit], 6, updater)[0], strict=True):
        for tensor, gradient in zip(tensors, gradients, strict=True):
            tensor.grad = torch.tensor(gradient)
        norm = torch.nn.utils.clip_grad_norm_(tensors, 100)
        torch.nn.utils.clip_grad_value_(tensors, 0.7)
        optimizer.step()
    assert updater.gradient_norm == pytest.approx(float(norm), rel=1e-5)
    assert_close(unit.weights, tensors[0])
    assert_close(unit.bias, tensors[1])


@pytest.mark.parametrize(
    ("policy", "make"),
    [
        ("cosine", lambda o: torch.optim.lr_scheduler.CosineAnnealingLR(o, 40)),
        ("one_cycle", lambda o: torch.optim.lr_scheduler.OneCycleLR(o, 1.0, 40, cycle_momentum=False)),
    ],
)
def test_schedules(policy, make):
    adjuster = LearningRateAdjust(DummyWorkflow(), lr_policy_name=policy)
    adjuster.max_epochs, adjuster.minibatches_per_epoch = 4, 10
    adjuster.initialize()
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    schedule = make(optimizer)
    for _ in range(40):
        adjuster.run()
        assert adjuster.factor == pytest.approx(schedule.get_last_lr()[0], rel=1e-9)
        optimizer.step()
        schedule.step()


class Twin:
    """A copy in PyTorch of a workflow's parameters, in our layouts, and of the minibatches that it sees."""

    def __init__(self, workflow, device):
        self.workflow, loader = workflow, workflow.loader
        batch = loader.minibatch_data, loader.minibatch_labels
        probe = Probe(workflow, lambda: [torch.tensor(array.mem[: loader.minibatch_size]) for array in batch])
        self.batches = workflow.link_before_update(probe).seen
        workflow.initialize(device=device)
        self.tensors = {
            (unit.name, name): torch.tensor(value, requires_grad=name in ("weights", "bias"))
            for unit in workflow.forwards
            for name, value in unit.get_state().items()
            if isinstance(value, np.ndarray)
        }
        self.parameters = [tensor for tensor in self.tensors.values() if tensor.requires_grad]

    def filters(self, name, size):
        weights = self.tensors[name, "weights"]
        return weights.reshape(len(weights), size, size, -1).permute(0, 3, 1, 2)

    def conv_bn(self, x, conv, bn, size=3, stride=1):
        # Channels last, a strided 1x1 convolution of few channels corrupts PyTorch 2.13's heap on AVX2.
        x, filters = (t.clone(memory_format=torch.contiguous_format) for t in (x, self.filters(conv, size)))
        x = functional.conv2d(x, filters, None, stride, size // 2)
        state = (self.tensors[bn, name] for name in ("running_mean", "running_var", "weights", "bias"))
        return functional.batch_norm(x, *state, training=True)

    def residual_loss(self, images, labels):
        x = self.conv_bn(images.permute(0, 3, 1, 2), "stem", "bn").relu()
        for name, stride in (("same", 1), ("half", 2)):
            y = self.conv_bn(x, f"{name}.conv1", f"{name}.bn1", 3, stride).relu()
            y = self.conv_bn(y, f"{name}.conv2", f"{name}.bn2")
            if stride > 1:
                x = self.conv_bn(x, f"{name}.downsample.0", f"{name}.downsample.1", 1, stride)
            x = (x + y).relu()
        logits = functional.linear(x.mean((2, 3)), self.tensors["fc", "weights"], self.tensors["fc", "bias"])
        return functional.cross_entropy(logits, labels.long(), label_smoothing=0.1)

    def check_training(self, optimizer, loss_of, scale=1):
        self.workflow.run()
        losses = []
        for batch in self.batches:
            optimizer.zero_grad()
            loss = loss_of(*batch)
            (scale * loss).backward()
            optimizer.step()
            losses.append(loss.item())
        np.testing.assert_allclose(self.workflow.evaluator.step_losses, losses, rtol=1e-8)
        for (layer, name), tensor in self.tensors.items():
            assert_close(getattr(self.workflow[layer], name), tensor.detach(), 1e-8)


def residual_twin(device, train, epochs, **settings):
    arrays = blobs((8, 8, 3), train, valid=0, test=0)
    smoothing = {"label_smoothing": 0.1}
    return Twin(workflow_of(RESIDUAL_NET, arrays, epochs, 8, evaluator_config=smoothing, **settings), device)


@pytest.mark.parametrize("name", ["sgd", "adamw"])
def test_twenty_steps_of_a_residual_net(device, name):
    root.common.engine.precision_type = "double"
    settings, make = OPTIMIZERS[name]
    twin = residual_twin(device, 35, 4, gd_config={"optimizer": name, **settings, **DECAY})
    twin.check_training(make(twin.parameters), twin.residual_loss)
    assert [len(labels) for _, labels in twin.batches] == [8, 8, 8, 8, 3] * 4


def test_first_gradients_of_a_residual_net_in_float32(device):
    twin = residual_twin(device, 8, 1)
    twin.workflow.run()
    twin.residual_loss(*twin.batches[0]).backward()
    assert len(twin.parameters) == 20
    for (layer, name), tensor in twin.tensors.items():
        if tensor.requires_grad:
            assert tensor.dtype == torch.float32
            assert_close(getattr(twin.workflow[f"gd_{layer}"], f"gradient_{name}"), tensor.grad, 1e-4)


@pytest.mark.parametrize("backend", ["numpy", "cpu"])
def test_autoencoder_with_tied_weights(backend):
    root.common.engine.precision_type = "double"
    layers = [
        {"type": "conv", "name": "encoder", "n_kernels": 4, "kx": 3, "ky": 3, "padding": 1},
        {"type": "deconv", "tied_to": "encoder", "include_bias": False},
    ]
    settings = {"optimizer": "adamw", **DECAY}
    workflow = workflow_of(layers, blobs((8, 8, 3), 19), 2, 8, {"targets": "input"}, gd_config=settings)
    twin = Twin(workflow, device_for(backend))

    def loss_of(images, _):
        x, filters = images.permute(0, 3, 1, 2), twin.filters("encoder", 3)
        code = functional.conv2d(x, filters, twin.tensors["encoder", "bias"], padding=1)
        return functional.mse_loss(functional.conv_transpose2d(code, filters, padding=1), x)

    twin.check_training(OPTIMIZERS["adamw"][1](twin.parameters), loss_of, scale=8 * 8 * 3 / 2)
