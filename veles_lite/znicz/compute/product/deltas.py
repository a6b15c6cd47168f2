"""The gradient before a layer's activation, and that of its bias; see ``ocl/product/deltas.cl``."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from veles_lite.memory import Array
from veles_lite.net.fusion import ChannelSums
from veles_lite.znicz.compute.product.stages import SplitSum, Task, parts_adder

_PART_ELEMENTS = 4096
_LEAST_PART_ROWS, _LEAST_GPU_PART_ROWS = 64, 16
_MOST_GPU_PARTS = 1024


class Deltas:
    """For errors of `shape`, with channels last."""

    def __init__(self, task: Task, shape: tuple[int, ...]) -> None:
        rows, channels = math.prod(shape[:-1]), shape[-1]
        if task.device.profile == "cpu":
            part_rows = min(rows, max(_LEAST_PART_ROWS, _PART_ELEMENTS // channels))
        else:
            part_rows = min(rows, max(_LEAST_GPU_PART_ROWS, rows // _MOST_GPU_PARTS))
        parts, width = -(-rows // part_rows), task.device.lanes(task.dtype, channels)
        self._kernel = task.kernel("layer_deltas", {"WIDTH": width} | task.activation.defines, "deltas")
        self._kernel.spread(parts * (channels // width), part_rows * width).bind_last(
            rows, part_rows, channels
        )
        self._batch, self._sample_rows = shape[0], rows // shape[0]
        self._is_linear = task.activation.is_linear
        self._room, self._shape = task.shared_scratch("deltas", *shape), shape
        self._bias = SplitSum(task, parts, channels)

    @functools.cached_property
    def _deltas(self) -> Array:
        """In a linear layer they stand in for the errors, in a short batch alone, so must be their size."""
        return self._room.view(self._shape)

    def __call__(self, errors: Array, outputs: Array, batch_size: int, bias_gradient: Array | None) -> Array:
        deltas = None if self._is_linear and batch_size >= self._batch else self._deltas
        sums = None if bias_gradient is None else self._bias.target(bias_gradient)
        if deltas is not None or sums is not None:
            self._kernel(errors, outputs, deltas, sums, batch_size * self._sample_rows)
        if bias_gradient is not None:
            self._bias.finish(bias_gradient)
        return errors if deltas is None else deltas


def given_deltas(task: Task, sums: ChannelSums) -> Callable[..., Array]:
    """In place of `Deltas`, where the errors are deltas already, and `sums` has their sums."""
    parts, _, channels = sums.parts.shape
    add_up = parts_adder(task, parts, channels)

    def run(errors: Array, outputs: Array, batch_size: int, bias_gradient: Array | None) -> Array:
        if bias_gradient is not None:
            add_up(sums.parts, bias_gradient)
        return errors

    return run
