"""Pooling, forward plus backward, against PyTorch's fastest mode."""

from collections.abc import Iterator

import numpy as np
import torch

from benchmarks import machine, peer
from benchmarks.timing import Row, Work, compare
from veles_lite.backends import Device
from veles_lite.memory import Array
from veles_lite.znicz.layer_types import forward_class, gradient_class

TARGET = 1.5
_STRIDE = 2
#: Each case is an input shape and a window, where a window of None is the whole image.
_TARGETED = [((64, 32, 32, channels), window) for channels in (3, 64) for window in (2, 3, None)]
_OTHERS = [((64, 24, 24, 20), 2), ((64, 8, 8, 50), 2), ((64, 32, 32, 32), 3), ((24, 45, 37, 27), 3)]


def rows(device: Device, compiled: bool = True) -> Iterator[Row]:
    for shape, window in _TARGETED:
        for kind in ("max", "avg"):
            yield _row(device, kind, shape, window, compiled, TARGET)
    for shape, window in _OTHERS:
        yield _row(device, "max", shape, window, compiled, None)


def _row(
    device: Device,
    kind: str,
    shape: tuple[int, ...],
    window: int | None,
    compiled: bool,
    target: float | None,
) -> Row:
    name = f"{kind.title()} pooling {f'{window} by {_STRIDE}' if window else 'global'}, " + "x".join(
        map(str, shape)
    )
    layer_type = f"{kind}_pooling" if window else f"global_{kind}_pooling"
    rng, where = np.random.default_rng(0), peer.torch_device(device)
    images = rng.standard_normal(shape, np.float32)

    forward = forward_class(layer_type)(
        None, **({"kx": window, "ky": window, "sliding": _STRIDE} if window else {})
    )
    forward.input = Array(images.copy())
    forward.initialize(device=device)
    errors = rng.standard_normal((shape[0], forward.out_sy, forward.out_sx, shape[3]), np.float32)
    backward = gradient_class(layer_type)(None).link_forward(forward)
    backward.err_output = Array(errors.copy())
    backward.initialize(device=device)
    ours = Work(lambda: (forward.run(), backward.run()), device.sync)
    ours.seconds(1)

    def pool(x: torch.Tensor) -> torch.Tensor:
        if window is None:
            return getattr(torch.nn.functional, f"adaptive_{kind}_pool2d")(x, 1)
        if kind == "max":
            return torch.nn.functional.max_pool2d(x, window, _STRIDE, ceil_mode=True)
        return torch.nn.functional.avg_pool2d(x, window, _STRIDE, ceil_mode=True, count_include_pad=False)

    modes = {layout: (layout, pool) for layout in peer.LAYOUTS}
    if compiled:
        torch.compiler.reset()
        modes["torch.compile"] = "channels-last", torch.compile(pool)
    peers = {}
    for mode, (layout, function) in modes.items():
        peers[mode] = peer.both_ways(function, *(peer.images_for(x, layout, where) for x in (images, errors)))
        output, err_input = (x.detach().permute(0, 2, 3, 1).cpu() for x in peers[mode].step())
        peer.require_agreement(f"{name}, output in {mode}", forward.output.mem.reshape(errors.shape), output)
        peer.require_agreement(f"{name}, gradient in {mode}", backward.err_input, err_input)
    moved = forward.work()[1] + backward.work()[1]
    copy = machine.copying(device, moved)
    return compare(name, ours, peers, target=target, bytes_moved=moved, copy=copy, round_seconds=0.05)
