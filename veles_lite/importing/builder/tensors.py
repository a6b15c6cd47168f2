"""A value of the source model."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from veles_lite.importing.builder.registry import Unsupported
from veles_lite.importing.builder.views import Shape, View
from veles_lite.net.source import Arrangement

if TYPE_CHECKING:
    from veles_lite.importing.builder.graph import Graph

MIXES_SAMPLES = "where it mixes the samples of a batch"


@dataclasses.dataclass(eq=False)
class Constant:
    array: np.ndarray
    #: That in the source's state, if it is there.
    name: str | None = None
    is_learned: bool = False
    #: Whether its values went into a setting or another constant, which would not follow a change.
    is_built_in: bool = False
    #: Whether it was computed from weights. Then its name says little, and it may depend on the batch.
    is_derived: bool = False
    #: If it is only some blocks of a tensor of the source: that, and how it gives them.
    whole: tuple[Constant, Arrangement] | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Tensor:
    """A view of a constant, or of the output of the node of a name."""

    graph: Graph
    base: Constant | str
    view: View
    #: The source's. The net holds whole numbers and truth values as floats.
    dtype: np.dtype

    @property
    def shape(self) -> Shape:
        return self.view.shape

    @property
    def ndim(self) -> int:
        return len(self.view.axes)

    @property
    def size(self) -> int:
        return math.prod(self.view.factors)

    @property
    def is_constant(self) -> bool:
        """Parameters are too."""
        return isinstance(self.base, Constant)

    @property
    def is_learned(self) -> bool:
        return isinstance(self.base, Constant) and self.base.is_learned

    @property
    def batch_axis(self) -> int | None:
        return self.view.batch_axis

    def axis(self, axis: int) -> int:
        """`axis`, counted from 0."""
        if not -self.ndim <= axis < self.ndim:
            raise Unsupported(f"along the axis {axis} of {self.ndim}")
        return int(axis) % self.ndim

    def as_type(self, dtype: Any) -> Tensor:
        """The same numbers, which the source now takes for those of `dtype`."""
        return dataclasses.replace(self, dtype=np.dtype(dtype))

    def transposed(self, order: Sequence[int]) -> Tensor:
        if sorted(axes := [self.axis(axis) for axis in order]) != list(range(self.ndim)):
            raise Unsupported(f"with the order {list(order)} for {self.ndim} axes")
        return self.seen_as(self.view.transposed(axes))

    def moved(self, axis: int, place: int) -> Tensor:
        """As `numpy.moveaxis`. ``moved(1, -1)`` puts the channels last."""
        order = [each for each in range(self.ndim) if each != self.axis(axis)]
        order.insert(self.axis(place), self.axis(axis))
        return self.transposed(order)

    def reshaped(self, shape: Sequence[int]) -> Tensor:
        """One size may be -1."""
        sizes = [int(size) for size in shape]
        if sizes.count(-1) == 1 and 0 not in sizes:
            sizes[sizes.index(-1)] = self.size // -math.prod(sizes)
        if math.prod(sizes) != self.size or min(sizes, default=0) < 0:
            raise Unsupported(f"from the shape {self.shape} to {tuple(map(int, shape))}")
        if self.size and (view := self.view.reshaped(sizes)) is not None:
            return self.seen_as(view)
        if self.is_constant and not self.is_learned:
            return self.graph.constant(known(self).reshape(sizes))
        if (view := self.graph.in_order(self).view.reshaped(sizes)) is None:
            raise Unsupported(MIXES_SAMPLES)
        return self.graph.in_order(self).seen_as(view)

    def with_rank(self, ndim: int) -> Tensor:
        """With axes of size 1 in front, as broadcasting adds them."""
        return self.seen_as(self.view._replace(axes=((),) * (ndim - self.ndim) + self.view.axes))

    def over_batch(self, shape: Sequence[int]) -> Tensor:
        """The first step of broadcasting to `shape`: an axis that would grow to the batch becomes it.

        So a class token is repeated for however many samples there will be.
        """
        x, batch = self.with_rank(len(shape)), self.graph.batch_size
        wanted = (1,) * (x.ndim - len(shape)) + tuple(shape)
        growing = [axis for axis, size in enumerate(x.shape) if size == 1 and wanted[axis] == batch > 1]
        if x.view.has_batch or not growing:
            return x
        x = self.graph.computed(x)
        return x.seen_as(x.view.with_batch(batch, growing[0]))

    def memory_order(self) -> list[int]:
        """The axes, from the outermost in memory to the innermost. Those of size 1 come first."""
        return sorted(range(self.ndim), key=lambda axis: self.view.axes[axis][-1:])

    def sorted_like(self, axis: int, other: Tensor, its_axis: int) -> Tensor:
        """With the places along `axis` in the order in which those of `other` lie in memory.

        Where two tensors are multiplied and summed along these axes, sorting both changes nothing.
        """
        axis, factors = self.axis(axis), other.view.axes[other.axis(its_axis)]
        if other.batch_axis == other.axis(its_axis) or list(factors) == sorted(factors):
            return self
        sizes = [other.view.factors[factor] for factor in factors]
        split = self.reshaped((*self.shape[:axis], *sizes, *self.shape[axis + 1 :]))
        order = [*range(axis), *(axis + np.argsort(factors)), *range(axis + len(sizes), split.ndim)]
        return split.transposed(order).reshaped(self.shape)

    def seen_as(self, view: View) -> Tensor:
        return dataclasses.replace(self, view=view)


def known(value: Any, what: str = "a setting") -> np.ndarray:
    """The numbers of an attribute, or of an input that has to be constant. `what` names it in the refusal."""
    if not isinstance(value, Tensor):
        return np.asarray(value)
    if not isinstance(value.base, Constant):
        raise Unsupported(f"with {what} that is computed as the net runs")
    value.base.is_built_in = True
    return seen(value.base.array, value.view)


def seen(array: np.ndarray, view: View) -> np.ndarray:
    return array.reshape(view.factors).transpose(view.order).reshape(view.shape)


def is_plain(dtype: np.dtype) -> bool:
    """Whether `dtype` is one of NumPy's own boolean, integer or floating-point types."""
    return dtype.kind in "biuf" and dtype.isbuiltin != 2  # NumPy marks added types, such as bfloat16, with 2.
