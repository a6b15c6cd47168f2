"""Builds the kernels of batch normalisation, which see the input as a matrix with a row for each pixel.

The forward and the backward pass have three stages each. The first sums each channel over *parts* of the
rows, the second merges the parts in a fixed order, and the third writes the result. ``batch_norm.cl`` has
the kernels.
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

#: Shorter parts would cost more to merge than they save.
_LEAST_PART_ROWS = 16
#: The size of a CPU's part. Two such parts of each array fit the second-level cache.
_CPU_PART_BYTES = 64 * 1024
#: On a GPU, up to this many rows are a single part, which saves the first stage's launch.
_MOST_ROWS_IN_ONE_PART = 2048
_GPU_GROUP_SIZE, _MOST_GPU_PARTS, _ROWS_PER_WORK_ITEM = 256, 256, 8
#: About this many work-groups keep a large GPU busy.
_GPU_GROUPS = 512
#: A work-group spans up to this many neighbouring vectors of a row, so that its loads coalesce.
_MOST_VECTORS_ACROSS = 8


class BatchNormKernels:
    """The three kernels of one direction, for the input `x` of `unit`.

    They are `sum_parts`, `merge` and `finish`. A fused neighbouring layer may compute the first stage's sums
    as it writes its result. Those are then passed as `fused_sums`.
    """

    def __init__(
        self,
        unit: AcceleratedUnit,
        x: Array,
        activation: Activation,
        fused_sums: ChannelSums | None,
        is_backward: bool,
    ) -> None:
        device, channels = unit.device, channels_of(x)
        rows, width = x.size // channels, device.lanes(x.dtype, channels)
        is_gpu = device.profile == "gpu"
        #: Whether `merge` takes further arguments, with which it can write the result in the same launch.
        self.merge_can_finish = is_gpu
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
            rows_that_fit = max(2 * _LEAST_PART_ROWS, _CPU_PART_BYTES // (channels * x.itemsize))
            # Rounding errors and serial work are smallest if a part has as many rows as there are parts.
            self._part_rows = max(_LEAST_PART_ROWS, min(rows_that_fit, math.isqrt(rows)))
            parts = ceil_div(rows, self._part_rows)
            spread_rows(self._sum_parts, parts, channels, self._part_rows)
            self.merge.spread(self.vectors, width * parts)
        # Both directions compute two sums for each channel.
        self._parts = unit.allocate("parts_", (parts, 2, channels), x.dtype)
        self._fused_sums = fused_sums

    def sum_parts(self, rows: int, *operands: Array | None) -> tuple[Array | None, int]:
        """Run the first stage on the first `rows` rows, and return its sums and the rows of one part.

        The sums are None if `merge` reads the rows itself.
        """
        if self._fused_sums is not None:
            return self._fused_sums.parts, self._fused_sums.part_rows
        if self.merge_can_finish and len(self._parts) == 1:
            return None, self._part_rows
        self._sum_parts(*operands, self._parts, rows, self._part_rows)
        return self._parts, self._part_rows


class PaddedKernels:
    """The extra kernels that keep the padding of sequences out of the sums; see ``batch_norm_padded.cl``."""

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
        return min(_GPU_GROUP_SIZE // 2, ceil_div(rows, _ROWS_PER_WORK_ITEM)), rows
    across = min(_MOST_VECTORS_ACROSS, 1 << (vectors - 1).bit_length())  # This is a power of two.
    parts = min(_MOST_GPU_PARTS, ceil_div(_GPU_GROUPS * across, vectors))
    team = _GPU_GROUP_SIZE // across
    return team, max(_ROWS_PER_WORK_ITEM * team, ceil_div(rows, parts))
