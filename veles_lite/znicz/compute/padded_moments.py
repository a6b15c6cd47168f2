"""The host's side of ``ocl/norms/batch_norm_padded.cl``."""

from __future__ import annotations

from typing import Any

from veles_lite.znicz.compute.rows import channels_of, spread_rows


class PaddedMoments:
    """The kernels that either unit of a batch normalisation needs for padded sequences."""

    def __init__(self, unit: Any) -> None:
        x, channels = unit.input, channels_of(unit.input)
        batch, steps = x.shape[:2]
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
