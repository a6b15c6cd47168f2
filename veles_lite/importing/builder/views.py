"""Views, which reshape and transpose a tensor without moving its values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

Shape = tuple[int, ...]


class View(NamedTuple):
    """How the axes of a tensor lie in memory.

    Memory is an array of the shape `factors`, and each axis runs through some of them. NHWC images seen as
    NCHW have the axes ``(0,), (3,), (1,), (2,)``, and once flattened ``(0,), (3, 1, 2)``.
    """

    #: The shape in memory. Sizes of 1 are left out, except for a batch of one.
    factors: Shape
    #: For each axis of the tensor, the numbers of its factors, outermost first.
    axes: tuple[tuple[int, ...], ...]
    #: Whether factor 0 is the batch, which is never split. If not, the tensor is the same for all samples,
    #: or comes from a batch of one whose axis was lost in a reshape.
    has_batch: bool = False

    @classmethod
    def of(cls, shape: Sequence[int], has_batch: bool = False) -> View:
        """Return the view of a contiguous array of `shape`."""
        kept = [axis for axis, size in enumerate(shape) if size != 1 or (has_batch and axis == 0)]
        axes = tuple((kept.index(axis),) if axis in kept else () for axis in range(len(shape)))
        return cls(tuple(int(shape[axis]) for axis in kept), axes, has_batch)

    @property
    def shape(self) -> Shape:
        return tuple(map(self.size_of, self.axes))

    @property
    def order(self) -> tuple[int, ...]:
        """The factors in the order in which the flattened tensor runs through them."""
        return tuple(factor for axis in self.axes for factor in axis)

    @property
    def batch_axis(self) -> int | None:
        """The axis that is the batch or contains it."""
        return next(index for index, axis in enumerate(self.axes) if 0 in axis) if self.has_batch else None

    def size_of(self, factors: Sequence[int]) -> int:
        return math.prod(self.factors[factor] for factor in factors)

    def transposed(self, order: Sequence[int]) -> View:
        return self._replace(axes=tuple(self.axes[axis] for axis in order))

    def reshaped(self, shape: Sequence[int]) -> View | None:
        """Return the view in another shape, or None if that needs a copy."""
        if self.has_batch and self.factors[0] == 1:
            return self._reshaped_with_one_sample(shape)
        # Deal the factors out to the new axes in order, and split a factor that is too large for its axis.
        view = self.merged()
        waiting = [(factor, view.factors[factor]) for factor in reversed(view.order)]
        sizes: dict[tuple[int, int], int] = {}  # The key is the old factor and a running number.
        axes: list[list[tuple[int, int]]] = [[] for _ in shape]
        for axis, remaining in zip(axes, shape, strict=True):
            while remaining != 1:
                factor, size = waiting.pop()
                if remaining % size:
                    if size % remaining or (self.has_batch and factor == 0):
                        return None
                    waiting.append((factor, size // remaining))
                    size = remaining
                axis.append((factor, len(sizes)))
                sizes[axis[-1]], remaining = size, remaining // size
        parts = sorted(sizes)
        numbered = tuple(tuple(map(parts.index, axis)) for axis in axes)
        return View(tuple(sizes[part] for part in parts), numbered, self.has_batch)

    def merged(self) -> View:
        """Return the flattened view, with factors merged where they are also neighbours in memory."""
        runs: list[list[int]] = []
        for factor in self.order:
            if runs and runs[-1][-1] == factor - 1 and not (self.has_batch and factor == 1):
                runs[-1].append(factor)
            else:
                runs.append([factor])
        in_memory = sorted(runs)
        return View(tuple(map(self.size_of, in_memory)), (tuple(map(in_memory.index, runs)),), self.has_batch)

    def without_batch(self) -> View:
        """Return the view of one sample. It has as many axes, but the batch's factor is gone."""
        if not self.has_batch:
            return self
        return View(self.factors[1:], tuple(tuple(f - 1 for f in axis if f) for axis in self.axes))

    def with_batch(self, size: int, axis: int) -> View:
        """Return the view of `size` samples, with the batch as the outermost factor of `axis`."""
        axes = [tuple(factor + 1 for factor in each) for each in self.axes]
        axes[axis] = (0, *axes[axis])
        return View((size, *self.factors), tuple(axes), True)

    def _reshaped_with_one_sample(self, shape: Sequence[int]) -> View | None:
        """Reshape a batch of one. Any axis of size 1 could be it, so it is kept only if it stays first."""
        view = self.without_batch().reshaped(shape)
        stays = self.order[0] == 0 and tuple(shape[:1]) == (1,)
        return view.with_batch(1, 0) if view and stays else view
