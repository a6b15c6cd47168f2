"""Reshaping and transposing without moving anything."""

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

    #: None is 1, but for a batch of one.
    factors: Shape
    axes: tuple[tuple[int, ...], ...]
    #: Whether factor 0 is the batch. It is never split. Without it, each sample has the whole tensor.
    has_batch: bool = False

    @classmethod
    def of(cls, shape: Sequence[int], has_batch: bool = False) -> View:
        """The view of an array as it lies."""
        real = [axis for axis, size in enumerate(shape) if size != 1 or (has_batch and axis == 0)]
        axes = tuple((real.index(axis),) if axis in real else () for axis in range(len(shape)))
        return cls(tuple(int(shape[axis]) for axis in real), axes, has_batch)

    @property
    def shape(self) -> Shape:
        return tuple(map(self.size_of, self.axes))

    @property
    def order(self) -> tuple[int, ...]:
        """The factors, as the flattened tensor runs through them."""
        return tuple(factor for axis in self.axes for factor in axis)

    @property
    def batch_axis(self) -> int | None:
        """The axis that the batch is, or is a part of."""
        return next(place for place, axis in enumerate(self.axes) if 0 in axis) if self.has_batch else None

    def size_of(self, factors: Sequence[int]) -> int:
        return math.prod(self.factors[factor] for factor in factors)

    def transposed(self, order: Sequence[int]) -> View:
        return self._replace(axes=tuple(self.axes[axis] for axis in order))

    def reshaped(self, shape: Sequence[int]) -> View | None:
        """None if an axis would end where no factor can be split."""
        if self.has_batch and self.factors[0] == 1:
            return self._reshaped_with_one_sample(shape)
        view = self.merged()
        waiting = [(factor, view.factors[factor]) for factor in reversed(view.order)]
        sizes: dict[tuple[int, int], int] = {}  # By the factor that each part comes from, and its turn.
        axes: list[list[tuple[int, int]]] = [[] for _ in shape]
        for axis, left in zip(axes, shape, strict=True):
            while left != 1:
                factor, size = waiting.pop()
                if left % size:
                    if size % left or (self.has_batch and factor == 0):
                        return None
                    waiting.append((factor, size // left))
                    size = left
                axis.append((factor, len(sizes)))
                sizes[axis[-1]], left = size, left // size
        parts = sorted(sizes)
        numbered = tuple(tuple(map(parts.index, axis)) for axis in axes)
        return View(tuple(sizes[part] for part in parts), numbered, self.has_batch)

    def merged(self) -> View:
        """Flattened, with one factor for those that follow each other both in memory and here."""
        runs: list[list[int]] = []
        for factor in self.order:
            if runs and runs[-1][-1] == factor - 1 and not (self.has_batch and factor == 1):
                runs[-1].append(factor)
            else:
                runs.append([factor])
        in_memory = sorted(runs)
        return View(tuple(map(self.size_of, in_memory)), (tuple(map(in_memory.index, runs)),), self.has_batch)

    def without_batch(self) -> View:
        """The view of one sample, whose batch axis is shorter by the batch."""
        if not self.has_batch:
            return self
        return View(self.factors[1:], tuple(tuple(f - 1 for f in axis if f) for axis in self.axes))

    def with_batch(self, size: int, axis: int) -> View:
        """Of all samples. The batch becomes the outermost part of `axis`."""
        axes = [tuple(factor + 1 for factor in each) for each in self.axes]
        axes[axis] = (0, *axes[axis])
        return View((size, *self.factors), tuple(axes), True)

    def _reshaped_with_one_sample(self, shape: Sequence[int]) -> View | None:
        """A batch of one fits anywhere. Where it does not stay first, it is left unsaid."""
        view = self.without_batch().reshaped(shape)
        stays = self.order[0] == 0 and tuple(shape[:1]) == (1,)
        return view.with_batch(1, 0) if view and stays else view
