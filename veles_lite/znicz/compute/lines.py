"""Launches the kernels built on ``lines.cl``, which reduce or scan the values along an axis.

Softmax, the reductions, cumulative sums and the per-sample normalisations use these kernels. A *line* is all
values along that axis, and a *team* is the work-items of a GPU that share one line. Here a team is a whole
work-group.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from veles_lite.error import ConfigError
from veles_lite.kernels import Kernel
from veles_lite.znicz.forward_base import Forward
from veles_lite.znicz.gradient_base import GradientDescentBase

#: The size of a GPU's work-group when it shares one line.
_TEAM = 64
#: On a GPU, a shorter line is left to one work-item.
_SHORTEST_FOR_TEAM = 32


class Lines(NamedTuple):
    """The shape of an array as ``(outer, length, inner)``. A line runs along the middle axis."""

    outer: int
    length: int
    inner: int

    @classmethod
    def along(cls, shape: Sequence[int], first: int, count: int = 1) -> Lines:
        """Return the lines that run over `count` axes of `shape`, from the axis `first` on."""
        first %= len(shape)
        end = first + count
        return cls(math.prod(shape[:first]), math.prod(shape[first:end]), math.prod(shape[end:]))


class LineProgram:
    """Builds the kernel file `source` for `lines`. Sizes are arguments, so most shapes share one build.

    If a line is contiguous in memory, a vector holds neighbouring values of it. Otherwise each lane of a
    vector follows a line of its own. ``"ALONG": False`` in `defines` asks for the second way in any case.
    """

    def __init__(
        self,
        unit: Forward | GradientDescentBase,
        source: str,
        lines: Lines,
        defines: Mapping[str, int | str],
        **sizes: int,
    ) -> None:
        device, (_, length, inner) = unit.device, lines
        has_teams = length >= _SHORTEST_FOR_TEAM and device.max_group_size >= _TEAM
        self.is_along = bool(defines.get("ALONG", inner == 1 and (device.profile == "cpu" or has_teams)))
        self.team = _TEAM if self.is_along and device.profile == "gpu" else 1
        self.width = device.lanes(unit.input.dtype, length if self.is_along else inner)
        if self.team > 1 and 2 * length < self.width * self.team:  # Most of the team would be idle.
            self.width = 1
        self._lines = lines
        self._program = unit.build_program(
            {"ALONG": self.is_along, "WIDTH": self.width, "TEAM": self.team, **defines},
            sources=[source],
            sizes={"LENGTH": length, "INNER": inner, **sizes},
        )

    def kernel(self, name: str, count: int | None = None) -> Kernel:
        """Return the kernel `name`, with the work size for `count` outer indices, by default all."""
        kernel, count = self._program.kernel(name), count or self._lines.outer
        if self.team > 1:
            return kernel.over([count * self.team], [self.team])
        items = count if self.is_along else count * (self._lines.inner // self.width)
        return kernel.spread(items, math.prod(self._lines) // items)


class GradientAfterKernels(GradientDescentBase):
    """The base of gradient units whose kernels read arrays that the forward unit's kernels have saved.

    The forward unit's NumPy code saves nothing, so if that unit is forced onto NumPy, this one is too.
    """

    def link_forward(self, forward: Forward) -> Self:
        self.force_numpy = self.force_numpy or forward.force_numpy
        return super().link_forward(forward)

    def _require_saved(self, saved: object) -> None:
        """Raise `ConfigError` if the forward unit's kernels have left no `saved` arrays."""
        if not saved:
            raise ConfigError(f"{self} runs on OpenCL only after a layer that does. Give both one device.")
