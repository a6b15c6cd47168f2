"""`Tensor`, the symbolic value that readers take and return, and the `Constant` that one may stand for."""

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
    """An array of the source that does not depend on the data: a parameter, a buffer or a literal."""

    array: np.ndarray
    #: Its name in the source's state dict, if it is there.
    name: str | None = None
    is_learned: bool = False
    #: Whether its values were copied into a setting or another constant, so that they can no longer change.
    is_baked_in: bool = False
    #: Whether it was computed from other weights. Its name is then no module's, so no layer is named after
    #: it, and its values may depend on the batch size.
    is_derived: bool = False
    #: For a part of a source's tensor: the whole tensor, and how this part is cut from it.
    whole: tuple[Constant, Arrangement] | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Tensor:
    """A value of the source model, in the source's shape: a view of a constant or of a layer's output.

    It holds no data. Its methods give other views, and add a layer only where values have to move.
    """

    graph: Graph
    #: A constant, or the key of the node whose output this is a view of.
    base: Constant | str
    view: View
    #: Its type in the source. The net does arithmetic on integers and booleans in floats.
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
        """Whether the tensor does not come from a layer. Parameters count as constants too."""
        return isinstance(self.base, Constant)

    @property
    def is_learned(self) -> bool:
        return isinstance(self.base, Constant) and self.base.is_learned

    @property
    def is_fixed(self) -> bool:
        """Whether the tensor is a constant that is not learned, so that it can be computed on at import."""
        return isinstance(self.base, Constant) and not self.base.is_learned

    @property
    def batch_axis(self) -> int | None:
        return self.view.batch_axis

    def axis(self, axis: int) -> int:
        """Return `axis`, which may be negative, as a number from 0."""
        if not -self.ndim <= axis < self.ndim:
            raise Unsupported(f"along the axis {axis} of {self.ndim}")
        return int(axis) % self.ndim

    def as_type(self, dtype: Any) -> Tensor:
        """Return the same values, labelled with the type that they now have in the source."""
        return dataclasses.replace(self, dtype=np.dtype(dtype))

    def transposed(self, order: Sequence[int]) -> Tensor:
        if sorted(axes := [self.axis(axis) for axis in order]) != list(range(self.ndim)):
            raise Unsupported(f"with the order {list(order)} for {self.ndim} axes")
        return self.with_view(self.view.transposed(axes))

    def moved(self, axis: int, destination: int) -> Tensor:
        """Move an axis, as `numpy.moveaxis` does. ``moved(1, -1)`` puts the channels last."""
        order = [each for each in range(self.ndim) if each != self.axis(axis)]
        order.insert(self.axis(destination), self.axis(axis))
        return self.transposed(order)

    def reshaped(self, shape: Sequence[int]) -> Tensor:
        """Return the tensor in another shape, of which one size may be -1."""
        sizes = [int(size) for size in shape]
        if sizes.count(-1) == 1 and 0 not in sizes:
            sizes[sizes.index(-1)] = self.size // -math.prod(sizes)
        if math.prod(sizes) != self.size or min(sizes, default=0) < 0:
            raise Unsupported(f"from the shape {self.shape} to {tuple(map(int, shape))}")
        if self.size and (view := self.view.reshaped(sizes)) is not None:
            return self.with_view(view)
        if self.is_fixed:
            return self.graph.constant(known(self).reshape(sizes))
        if (view := self.graph.contiguous(self).view.reshaped(sizes)) is None:
            raise Unsupported(MIXES_SAMPLES)
        return self.graph.contiguous(self).with_view(view)

    def with_rank(self, ndim: int) -> Tensor:
        """Return the tensor with leading axes of size 1, as broadcasting adds them."""
        return self.with_view(self.view._replace(axes=((),) * (ndim - self.ndim) + self.view.axes))

    def expand_to_batch(self, shape: Sequence[int]) -> Tensor:
        """Begin to broadcast to `shape`: an axis that would grow to the batch size becomes the batch.

        In this way a ViT's class token is repeated for however many samples there will be.
        """
        x, batch = self.with_rank(len(shape)), self.graph.batch_size
        wanted = (1,) * (x.ndim - len(shape)) + tuple(shape)
        growing = [axis for axis, size in enumerate(x.shape) if size == 1 and wanted[axis] == batch > 1]
        if x.view.has_batch or not growing:
            return x
        x = self.graph.as_layer_output(x)
        return x.with_view(x.view.with_batch(batch, growing[0]))

    def memory_order(self) -> list[int]:
        """Return the axes of size 1, and then the others from the outermost in memory to the innermost."""
        return sorted(range(self.ndim), key=lambda axis: self.view.axes[axis][-1:])

    def sorted_like(self, axis: int, other: Tensor, its_axis: int) -> Tensor:
        """Permute the values along `axis` into the order in which `its_axis` of `other` lies in memory.

        A matrix product that sums over these two axes stays the same if both tensors are sorted so. A dense
        layer after a flattened NCHW image can thus read NHWC memory without a transpose.
        """
        axis, factors = self.axis(axis), other.view.axes[other.axis(its_axis)]
        if other.batch_axis == other.axis(its_axis) or list(factors) == sorted(factors):
            return self
        sizes = [other.view.factors[factor] for factor in factors]
        split = self.reshaped((*self.shape[:axis], *sizes, *self.shape[axis + 1 :]))
        order = [*range(axis), *(axis + np.argsort(factors)), *range(axis + len(sizes), split.ndim)]
        return split.transposed(order).reshaped(self.shape)

    def with_view(self, view: View) -> Tensor:
        return dataclasses.replace(self, view=view)


def known(value: Any, what: str = "a setting") -> np.ndarray:
    """Return the values of a constant input or of an attribute as an ndarray.

    If `value` depends on the data, this raises `Unsupported`, whose message calls it `what`.
    """
    if not isinstance(value, Tensor):
        return np.asarray(value)
    if not isinstance(value.base, Constant):
        raise Unsupported(f"with {what} that is computed as the net runs")
    value.base.is_baked_in = True
    return apply_view(value.base.array, value.view)


def apply_view(array: np.ndarray, view: View) -> np.ndarray:
    """Return `array` in the shape and the order of `view`."""
    return array.reshape(view.factors).transpose(view.order).reshape(view.shape)


def is_plain(dtype: np.dtype) -> bool:
    """Whether `dtype` is one of NumPy's own boolean, integer or floating-point types."""
    return dtype.kind in "biuf" and dtype.isbuiltin != 2  # NumPy marks added types, such as bfloat16, with 2.
