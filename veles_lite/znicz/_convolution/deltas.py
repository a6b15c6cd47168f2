"""The gradient before a layer's activation, and that of its bias; see ``ocl/deltas.cl``."""

from __future__ import annotations

import math

from veles_lite.memory import Array
from veles_lite.znicz._convolution.stages import SplitSum, Task, bind_from

_PART_ELEMENTS = 4096
_LEAST_PART_ROWS = 64


class Deltas:
    """For errors of `shape`, with channels last."""

    def __init__(self, task: Task, shape: tuple[int, ...]) -> None:
        rows, channels = math.prod(shape[:-1]), shape[-1]
        part_rows = max(
            _LEAST_PART_ROWS, _PART_ELEMENTS // channels if task.device.profile == "cpu" else math.isqrt(rows)
        )
        parts, width = -(-rows // part_rows), task.device.vector_width(task.dtype, channels)
        self._kernel = task.kernel("layer_deltas", {"WIDTH": width} | task.activation.defines, "deltas")
        bind_from(
            self._kernel.spread(parts * (channels // width), min(rows, part_rows) * width),
            5,
            rows,
            part_rows,
            channels,
        )
        self._deltas, self._bias = task.scratch(shape), SplitSum(task, parts, channels)
        self._batch, self._sample_rows, self._is_linear = (
            shape[0],
            rows // shape[0],
            task.activation.is_linear,
        )

    def __call__(self, errors: Array, outputs: Array, batch_size: int, bias_gradient: Array | None) -> Array:
        unchanged = self._is_linear and batch_size >= self._batch
        if not unchanged or bias_gradient is not None:
            sums = None if bias_gradient is None else self._bias.target(bias_gradient)
            self._kernel(
                errors, outputs, None if unchanged else self._deltas, sums, batch_size * self._sample_rows
            )
        if bias_gradient is not None:
            self._bias.finish(bias_gradient)
        return errors if unchanged else self._deltas
