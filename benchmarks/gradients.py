"""``net.gradients(training=True)`` on an imported ResNet-18, against PyTorch's forward and backward passes.

Our side starts and ends with ndarrays in PyTorch's layouts, so its time includes all copies and conversions.
"""

import copy
from collections.abc import Iterator

import numpy as np
import torch

import veles_lite
from benchmarks import peer
from benchmarks.nets import REAL_CLASSES, real_module
from benchmarks.timing import Row, Work, compare
from veles_lite.backends import Device

_SHAPES = ((8, 3, 128, 128), (16, 3, 224, 224))
_TARGET = 1.8
#: One ReLU that rounding puts on the other side of zero changes the gradients of all layers before it.
#: PyTorch's own two layouts differ by 0.008 for that reason.
_TOLERANCE = 1e-2


def rows(device: Device) -> Iterator[Row]:
    for shape in _SHAPES:
        yield from _rows_for(shape, device)


def _rows_for(shape: tuple[int, ...], device: Device) -> Iterator[Row]:
    module, where = real_module("resnet18"), peer.torch_device(device)
    generator = torch.Generator().manual_seed(0)
    images = torch.randn(shape, generator=generator)
    errors = torch.randn(len(images), REAL_CLASSES, generator=generator)
    net = veles_lite.import_model(module, images)

    def gradients() -> dict[str, np.ndarray]:
        return net.gradients(images, err_output=errors, device=device, training=True)

    def load() -> None:
        net.load_state_dict(module.state_dict())

    def load_and_gradients() -> dict[str, np.ndarray]:
        load()
        return gradients()

    # PyTorch loads nothing in any row.
    works = {
        "gradients": Work(gradients),
        "gradients after a load": Work(gradients, prepare=load),
        "a load and gradients": Work(load_and_gradients),
    }
    for title, work in works.items():
        peers = {layout: _passes(module, images, errors, layout, where) for layout in peer.LAYOUTS}
        ours, theirs = load_and_gradients(), peers["NCHW"].step()
        for name, expected in theirs.items():
            peer.require_agreement(f"The gradient of {name}", ours[name], expected.cpu(), _TOLERANCE)
        yield compare(f"{len(images)} x {shape[-1]} px, {title}", work, peers, target=_TARGET, rounds=9)
        # The next row agrees with PyTorch only if loading really changes the weights.
        with torch.no_grad():
            for parameter in module.parameters():
                parameter.mul_(1 + 0.1 * torch.randn(parameter.shape, generator=generator))


def _passes(
    module: torch.nn.Module, images: torch.Tensor, errors: torch.Tensor, layout: str, where: torch.device
) -> Work:
    """Return PyTorch's two passes in one memory layout, with its batch ready on the device."""
    model = copy.deepcopy(module).train().to(where, memory_format=peer.LAYOUTS[layout])
    images, errors = images.to(where, memory_format=peer.LAYOUTS[layout]), errors.to(where)

    def step() -> dict[str, torch.Tensor]:
        model.zero_grad()
        model(images).backward(errors)
        return {name: parameter.grad for name, parameter in model.named_parameters()}

    return Work(step, lambda: peer.wait_for(where))
