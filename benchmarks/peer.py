"""A workflow's net in PyTorch, with the same weights."""

import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from benchmarks.timing import Work
from veles_lite.backends import Device
from veles_lite.znicz.compute.product.pairs import processor_flags
from veles_lite.znicz.standard_workflow import StandardWorkflow

LAYOUTS = {"NCHW": torch.contiguous_format, "channels-last": torch.channels_last}
#: How far our results may be from a peer's, by ``input_precision``. The second is bfloat16's last place.
TOLERANCE = {"ieee": 1e-3, "fast": 2**-7}
_ACTIVATIONS = {"linear": nn.Identity, "relu": lambda: nn.ReLU(inplace=True)}


def torch_device(device: Device) -> torch.device:
    """Return PyTorch's device for the same hardware as `device`."""
    if getattr(device, "kind", "CPU") == "CPU":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise SystemExit(f"To compare on {device.name}, install a build of PyTorch for that GPU.")
    return exact(torch.device("cuda"))


def has_bfloat16() -> bool:
    """Whether the processor multiplies in bfloat16, so that ``torch.autocast`` is a peer of ``"fast"``."""
    return "avx512_bf16" in processor_flags()


def exact(device: torch.device) -> torch.device:
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False  # Both sides compute in float32.
    return device


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()


def relative_error(ours: Any, theirs: Any) -> float:
    ours, theirs = np.asarray(ours, float), np.asarray(theirs, float)
    return float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))


def require_agreement(what: str, ours: Any, theirs: Any, tolerance: float = 1e-3) -> None:
    """Stop unless the difference is within `tolerance` of the peer's norm."""
    error = relative_error(ours, theirs)
    if not error <= tolerance:
        raise SystemExit(f"{what}: the two sides differ by {error:.2g}, so their times cannot be compared.")


class _Sum(nn.Module):
    def forward(self, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        return first + second


class _ScaledTanh(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return 1.7159 * torch.tanh(0.6666 * x)


class _Rows(nn.Module):
    """Flattens without a copy in either layout; the next layer's columns are ordered to match."""

    def __init__(self, channels_last: bool) -> None:
        super().__init__()
        self.channels_last = channels_last

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (x.permute(0, 2, 3, 1) if self.channels_last else x).flatten(1)


def build(workflow: StandardWorkflow, layout: str) -> nn.Module:
    """Return a module from images to logits. It is a traced graph, as quick as a hand-written class."""
    modules, graph = {}, torch.fx.Graph()
    values = {"input": graph.placeholder("images")}
    for layer, unit in zip(workflow.layers, workflow.forwards, strict=True):
        inputs = tuple(values[name] for name in layer["inputs"])
        for module in _modules(layer["type"], unit, layout):
            if not isinstance(module, nn.Identity):
                modules[name := f"m{len(modules)}"] = module
                inputs = (graph.call_module(name, inputs),)
        values[layer["name"]] = inputs[0]
    graph.output(inputs[0])
    return torch.fx.GraphModule(modules, graph).to(memory_format=LAYOUTS[layout])


def _modules(kind: str, unit: Any, layout: str) -> list[nn.Module]:
    if kind == "activation_relu":
        return [nn.ReLU()]
    if kind == "global_avg_pooling":
        return [nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    if kind.endswith("_pooling"):
        window = (unit.ky, unit.kx), unit.sliding[::-1], unit.padding[1::-1]
        if kind == "max_pooling":
            return [nn.MaxPool2d(*window, ceil_mode=not any(unit.padding))]
        return [nn.AvgPool2d(*window, ceil_mode=not any(unit.padding), count_include_pad=False)]
    activation = (_ACTIVATIONS | {"tanh": _ScaledTanh})[unit.activation.name]()
    if kind == "add":
        return [_Sum(), activation]
    weights, before = torch.tensor(unit.weights.mem), []
    if kind == "batch_norm":
        module: Any = nn.BatchNorm2d(len(weights))
        module.running_mean.copy_(torch.tensor(unit.running_mean.mem))
        module.running_var.copy_(torch.tensor(unit.running_var.mem))
    elif kind.startswith("conv"):
        window = (unit.ky, unit.kx), unit.sliding[::-1], unit.padding[1::-1]
        module = nn.Conv2d(
            unit.input.shape[-1], len(weights), *window, groups=unit.groups, bias=bool(unit.bias)
        )
        weights = weights.reshape(len(weights), unit.ky, unit.kx, -1).permute(0, 3, 1, 2)
    else:
        module, before = (
            nn.Linear(*weights.shape[::-1]),
            [_Rows(layout == "channels-last" and unit.input.ndim == 4)],
        )
        if layout == "NCHW" and unit.input.ndim == 4:
            weights = weights.reshape(-1, *unit.input.shape[1:]).permute(0, 3, 1, 2).flatten(1)
    module.weight.data.copy_(weights)
    if unit.bias:
        module.bias.data.copy_(torch.tensor(unit.bias.mem))
    return [*before, module, activation]


def images_for(array: np.ndarray, layout: str, device: torch.device) -> torch.Tensor:
    """Return the NHWC `array` as a tensor in `layout`, ready on the device."""
    return torch.tensor(array).permute(0, 3, 1, 2).to(device).contiguous(memory_format=LAYOUTS[layout])


def both_ways(
    layer: Callable[..., torch.Tensor], images: torch.Tensor, errors: torch.Tensor, *parameters: torch.Tensor
) -> Work:
    """Return work whose step gives the layer's output, and the gradients of its input and parameters."""
    leaves = [leaf.requires_grad_() for leaf in (images, *parameters)]

    def step() -> tuple[torch.Tensor, ...]:
        output = layer(*leaves)
        return output, *torch.autograd.grad(output, leaves, errors)

    return Work(step, lambda: wait_for(images.device))


def training_step(
    model: Any, images: torch.Tensor, labels: torch.Tensor, rate: float, momentum: float
) -> Work:
    optimiser = torch.optim.SGD(model.parameters(), rate, momentum, fused=True)

    def step() -> torch.Tensor:
        optimiser.zero_grad()
        logits = model(images)
        torch.nn.functional.cross_entropy(logits, labels).backward()
        optimiser.step()
        return logits.detach()

    return Work(step, lambda: wait_for(images.device))


def in_onnxruntime(module: Any, images: torch.Tensor, path: Path) -> Work:
    import onnxruntime

    with warnings.catch_warnings(action="ignore"):  # The older exporter gives the same graph sooner.
        torch.onnx.export(module, (images,), path, input_names=["images"], dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    providers = ["CPUExecutionProvider"]
    if images.is_cuda:
        providers.insert(0, "CUDAExecutionProvider")
    session, feed = onnxruntime.InferenceSession(path, options, providers), {"images": images.cpu().numpy()}
    return Work(lambda: session.run(None, feed)[0])


def in_openvino(path: Path, inputs: np.ndarray) -> Work:
    """Return the work of an ONNX file's net on the CPU, in float32."""
    sys.modules.setdefault("openvino_telemetry", None)  # Importing OpenVINO would otherwise report home.
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    # A virtual machine may present its cores as threads of one core, and OpenVINO would then use only one.
    settings |= {"PERFORMANCE_HINT": "LATENCY", "ENABLE_HYPER_THREADING": True}
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return Work(lambda: request.infer([inputs], share_inputs=True)[0])
