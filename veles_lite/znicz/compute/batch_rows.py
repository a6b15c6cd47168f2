"""What the two units of batch normalisation share; see ``ocl/norms/batch_norm.cl``."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from veles_lite.engine.lengths import real_steps
from veles_lite.kernels import Kernel
from veles_lite.memory import Array
from veles_lite.net.fusion import Fusible
from veles_lite.znicz.activation_functions import Activation
from veles_lite.znicz.compute.formula.producers import Argument, Producer, attribute, batch
from veles_lite.znicz.compute.rows import channels_of, spread_rows

_LEAST_PART_ROWS = 16
#: On a CPU, a part of each array and the next one fit the second-level cache, unless rows are very long.
_CPU_PART_BYTES = 64 * 1024
_MOST_ROWS_IN_ONE_SLAB, _MOST_SLABS, _ROWS_OF_A_MEMBER = 2048, 256, 8


def _slabs(rows: int, vectors: int) -> tuple[int, int]:
    """On a GPU, the size of a team and the rows of its slab."""
    if rows <= _MOST_ROWS_IN_ONE_SLAB:
        return min(128, -(-rows // _ROWS_OF_A_MEMBER)), rows
    across = min(8, 1 << (vectors - 1).bit_length())
    slabs = min(_MOST_SLABS, -(-2 * _MOST_SLABS * across // vectors))
    return 256 // across, max(_ROWS_OF_A_MEMBER * 256 // across, -(-rows // slabs))


class BatchRows(Fusible):
    """The input as a matrix with a row for each pixel or sample, and the kernels' split of it."""

    input: Array
    weights: Array
    activation: Activation
    current_batch_size: Any

    @property
    def _valid_rows(self) -> int:
        return self.current_batch_size * (self.input.sample_size // channels_of(self.input))

    @property
    def _gain(self) -> Any:
        return self.weights.mem if self.weights else 1

    def _matrix(self, array: Array) -> np.ndarray:
        return array.mem.reshape(-1, channels_of(self.input))[: self._valid_rows]

    def _real_rows(self) -> np.ndarray:
        """For padded sequences, a mask of the `_matrix`."""
        steps = real_steps(self.input.lengths.values[: self.current_batch_size], self.input.shape[1])
        return steps.repeat(self.input.sample_size // (self.input.shape[1] * channels_of(self.input)))

    def _normalised(self: Any) -> np.ndarray:
        mean, _, inverse = self.statistics.mem
        y = (self._matrix(self.input) - mean) * (inverse * self._gain)
        return y + self.bias.mem if self.bias else y

    def _kernels(self: Any, is_backward: bool, gather: str, merge: str, apply: str) -> tuple[Kernel, ...]:
        """Build the program, allocate `parts_`, and give the named kernels their work sizes."""
        channels, dtype, is_cpu = channels_of(self.input), self.input.dtype, self.device.profile == "cpu"
        rows, width = self.input.size // channels, self.device.lanes(dtype, channels)
        defines = {"WIDTH": width, "BACKWARD": is_backward, "USE_AVX512": self.device.uses_avx512}
        self.build_program(
            defines | (self._own_activation if is_backward else self.activation).defines,
            sources=["batch_norm"],
            sizes={"ROWS": rows, "CHANNELS": channels},
            elements=0 if is_cpu else self.input.size,  # Only a GPU divides by them.
        )
        gathering, merging, vectors = self.get_kernel(gather), self.get_kernel(merge), channels // width
        if is_cpu:
            fitting = max(2 * _LEAST_PART_ROWS, _CPU_PART_BYTES // (channels * dtype.itemsize))
            # Equally long sums within and across parts keep the rounding error and the serial work least.
            self._part_rows_ = max(_LEAST_PART_ROWS, min(fitting, math.isqrt(rows)))
            parts = -(-rows // self._part_rows_)
            spread_rows(gathering, parts, channels, self._part_rows_)
            merging.spread(vectors, width * parts)
        else:
            team, self._part_rows_ = _slabs(rows, vectors)
            parts = -(-rows // self._part_rows_)
            for kernel in (gathering, merging):
                kernel.in_teams(vectors, self._part_rows_, team, parts)
        self.allocate("parts_", (parts, 2, channels), dtype)
        return gathering, merging, spread_rows(self.get_kernel(apply), rows, channels)

    def _parts(self: Any, gather: Kernel, *arrays: Array | None) -> tuple[Array | None, int]:
        """The sums over parts and a part's rows: from the writer of the array, or else from `gather`."""
        if self.fusion_ and (sums := self.fusion_.sums_read):
            return sums.parts, sums.part_rows
        if self._merge_goes_on and len(self.parts_) == 1:
            return None, self._part_rows_
        gather(*arrays, self.parts_, self._valid_rows, self._part_rows_)
        return self.parts_, self._part_rows_

    @property
    def _merge_goes_on(self: Any) -> bool:
        """Whether the kernel that merges the sums can also write the result; see ``batch_norm_teams.cl``."""
        return self.device.profile == "gpu"

    @property
    def _own_activation(self) -> Activation:
        """Errors that come with their sums have been taken back through the activation already."""
        return Activation() if self.fusion_ and self.fusion_.sums_read else self.activation

    def _unless_omitted(self, array: Array) -> Array | None:
        return None if self.fusion_ and array in self.fusion_.omitted else array

    def _by_channel(self, unit: Any, name: str, row: int = 0) -> Argument:
        channels = channels_of(self.input)
        return attribute(unit, name, (*[1] * (self.input.ndim - 1), channels), row * channels)

    def _stages(self, layer: Any) -> tuple[Producer, Producer, Producer]:
        """Of the forward unit `layer`: the standardised input, the scale, and the normalised input."""
        named = {
            "mean": self._by_channel(layer, "statistics"),
            "inverse": self._by_channel(layer, "statistics", 2),
        }
        named |= {name: self._by_channel(layer, name) for name in ("weights", "bias")} | {
            "x": batch(layer, "input")
        }
        scale = "(inverse * weights)" if layer.weights else "inverse"
        texts = "(x - mean) * inverse", scale, f"(x - mean) * {scale}{' + bias' * bool(layer.bias)}"
        standard, scale_of, normalised = (
            Producer.of(layer, text, self.input.shape, **named) for text in texts
        )
        return standard, scale_of, normalised
