"""Builds the kernels of batch normalisation, which see the input as a matrix with a row for each pixel.

Each direction has three stages. The first sums each channel over *parts* of the rows, the second merges the
parts in a fixed order, and the third writes the result. ``batch_norm.cl`` has the kernels.
"""

from __future__ import annotations

import math

from veles_lite.accelerated_units import AcceleratedUnit
from veles_lite.memory import Array
from veles_lite.net.fusion import ChannelSums
from veles_lite.support.arithmetic import ceil_div
from veles_lite.znicz.activation_functions import Activation
from veles_lite.znicz.compute.rows import channels_of, spread_rows

_FORWARD_KERNELS = "part_moments", "merge_moments", "normalise"
_BACKWARD_KERNELS = "part_gradients", "merge_gradients", "input_gradient"

_LEAST_PART_ROWS = 16
#: On a CPU, a part of each array and the next part fit the second-level cache, unless rows are very long.
_CPU_PART_BYTES = 64 * 1024
#: On a GPU, up to this many rows are a single part, which saves the first stage's launch.
_MOST_ROWS_IN_ONE_PART = 2048
_GPU_GROUP, _MOST_GPU_PARTS, _ROWS_PER_WORK_ITEM = 256, 256, 8


class BatchNormKernels:
    """The three kernels of one direction, for the input `x` of `unit`.

    `given` are the first stage's sums, if a fused neighbour provides them.
    """

    def __init__(
        self,
        unit: AcceleratedUnit,
        x: Array,
        activation: Activation,
        given: ChannelSums | None,
        is_backward: bool,
    ) -> None:
        device, channels = unit.device, channels_of(x)
        rows, width = x.size // channels, device.lanes(x.dtype, channels)
        #: Whether `merge` takes further arguments, with which it can write the result in the same launch.
        self.merge_can_finish = is_gpu = device.profile == "gpu"
        #: The number of vectors in a row.
        self.vectors = channels // width
        self.program = unit.build_program(
            {"WIDTH": width, "BACKWARD": is_backward, "USE_AVX512": device.uses_avx512} | activation.defines,
            sources=["batch_norm"],
            sizes={"ROWS": rows, "CHANNELS": channels},
            elements=x.size if is_gpu else 0,  # Only a GPU divides by the sizes, and gains from constants.
        )
        names = _BACKWARD_KERNELS if is_backward else _FORWARD_KERNELS
        self._sum_parts, self.merge, self.finish = map(self.program.kernel, names)
        spread_rows(self.finish, rows, channels)
        if is_gpu:
            team, self._part_rows = _gpu_parts(rows, self.vectors)
            parts = ceil_div(rows, self._part_rows)
            for kernel in (self._sum_parts, self.merge):
                kernel.in_teams(self.vectors, self._part_rows, team, parts)
        else:
            fitting = max(2 * _LEAST_PART_ROWS, _CPU_PART_BYTES // (channels * x.itemsize))
            # Equally long sums within and across parts keep the rounding error and the serial work least.
            self._part_rows = max(_LEAST_PART_ROWS, min(fitting, math.isqrt(rows)))
            parts = ceil_div(rows, self._part_rows)
            spread_rows(self._sum_parts, parts, channels, self._part_rows)
            self.merge.spread(self.vectors, width * parts)
        self._parts, self._given = unit.allocate("parts_", (parts, 2, channels), x.dtype), given

    def sum_parts(self, rows: int, *operands: Array | None) -> tuple[Array | None, int]:
        """Run the first stage on the first `rows` rows, and return its sums and the rows of one part.

        The sums are None if `merge` reads the rows itself.
        """
        if self._given is not None:
            return self._given.parts, self._given.part_rows
        if self.merge_can_finish and len(self._parts) == 1:
            return None, self._part_rows
        self._sum_parts(*operands, self._parts, rows, self._part_rows)
        return self._parts, self._part_rows


class PaddedKernels:
    """The further kernels for padded sequences, which leave the padding out; see ``batch_norm_padded.cl``."""

    def __init__(self, unit: AcceleratedUnit, x: Array) -> None:
        (batch, steps, *_), channels = x.shape, channels_of(x)
        program = unit.build_program(
            {"WIDTH": unit.device.lanes(x.dtype, channels)},
            sources=["batch_norm_padded"],
            sizes={"STEPS": steps, "STEP_ROWS": x.sample_size // (steps * channels), "CHANNELS": channels},
        )
        parts = unit.allocate("sample_moments_", (batch, 2, channels), x.dtype)
        lengths = x.lengths.counts, x.lengths.table
        self.measure = spread_rows(program.kernel("sample_moments"), batch, channels, steps)
        self.merge = program.kernel("merge_samples").spread(channels, batch)
        self.correct = program.kernel("correct_sums").spread(2 * channels, batch).bind_last(*lengths)
        for kernel in (self.measure, self.merge):
            kernel.bind_last(parts, *lengths)


def _gpu_parts(rows: int, vectors: int) -> tuple[int, int]:
    """Return how many work-items sum one vector of channels together, and over how many rows."""
    if rows <= _MOST_ROWS_IN_ONE_PART:
        return min(_GPU_GROUP // 2, ceil_div(rows, _ROWS_PER_WORK_ITEM)), rows
    # A work-group spans up to 8 vectors, so that its loads coalesce, and there are about 512 work-groups.
    across = min(8, 1 << (vectors - 1).bit_length())
    parts = min(_MOST_GPU_PARTS, -(-2 * _MOST_GPU_PARTS * across // vectors))
    team = _GPU_GROUP // across
    return team, max(_ROWS_PER_WORK_ITEM * team, ceil_div(rows, parts))
