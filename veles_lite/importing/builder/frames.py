"""Converts tensors between the source's layout and a layer's, with as few transposes as it can.

A layer needs the batch as its first axis. In the source the batch may be on any axis, or be merged with other
sizes into one axis, as in (batch * heads, steps, channels).
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from veles_lite.importing.builder.registry import Unsupported
from veles_lite.importing.builder.tensors import MIXES_SAMPLES, Constant, Tensor, known
from veles_lite.importing.builder.views import View


class Frame:
    """Presents `tensors` of any layout to a layer, and turns the layer's output back into their layout.

    The tensors must broadcast against each other. `along` lists the axes on which the layer acts, none of
    which may hold the batch. With `last`, they become the layer's last axes, in that order. All other axes
    keep the order that they have in memory, so that usually nothing is copied.

    Give `inputs` to `Graph.layer`. `axes` says where the axes `along` are in those inputs.
    """

    def __init__(self, *tensors: Tensor, along: Sequence[int] = (), last: bool = False) -> None:
        first, rank = tensors[0], max(x.ndim for x in tensors)
        self._graph = first.graph
        #: The view that all tensors have, if the layer can take them just as they lie in memory.
        self._common_view: View | None = None
        if not len(along) and all(x.view == first.view and not x.is_constant for x in tensors):
            stored = list(map(self._graph.as_stored, tensors))
            if len({x.shape for x in stored}) == 1:  # An elementwise layer works in any order.
                self.inputs, self.axes, self._common_view = stored, list[int](), first.view
                return
        given = [x.with_rank(rank) for x in tensors]
        acted_on = [given[0].axis(axis) for axis in along]
        if not any(x.view.has_batch for x in given):
            given = [_with_batch_found(x, acted_on) for x in given]
        # The layout follows the tensor that would cost most to transpose.
        main = max(given, key=lambda x: (x.view.has_batch, not x.is_constant, x.size))
        self._rank, self._batch_axis = rank, main.batch_axis
        if self._batch_axis in acted_on:
            raise Unsupported(MIXES_SAMPLES)
        if self._batch_axis is None and rank and 0 not in acted_on and all(x.shape[0] == 1 for x in given):
            self._batch_axis = 0  # A leading axis of size 1 can serve as the batch, so none has to be added.
        self._around_batch = around_batch(main)
        self._batch_has_own_axis = self._around_batch == (1, 1)
        self._order = self._cheapest_order(main)
        if last:
            self._order = [*(axis for axis in self._order if axis not in acted_on), *acted_on]
        self.inputs = list(map(self._to_layer_layout, given))
        self.axes = [1 + self._order.index(axis) for axis in acted_on]

    def restored(self, y: Tensor) -> Tensor:
        """Return the layer's output `y` in the source's layout. Its sizes may differ along `axes`."""
        if self._common_view is not None:
            return y.with_view(self._common_view)
        y = y.transposed([0, *(1 + np.argsort(self._order).astype(int))])
        if (axis := self._batch_axis) is None:
            return y.reshaped(y.shape[1:])
        if self._batch_has_own_axis:
            return y.moved(0, axis)
        before, after = y.shape[1 : axis + 1], y.shape[axis + 2 :]
        y = y.reshaped((y.shape[0], *before, *self._around_batch, *after)).moved(0, axis + 1)
        return y.reshaped((*before, -1, *after))

    def _cheapest_order(self, main: Tensor) -> list[int]:
        """Return the axes in memory order. Those of size 1 keep their stored position, to save a reshape."""
        order = [
            axis for axis in main.memory_order() if axis != self._batch_axis or not self._batch_has_own_axis
        ]
        of_size_one = [axis for axis in order if main.shape[axis] == 1]
        stored = () if main.is_constant else self._graph.as_stored(main).shape[1:]
        if (len(stored), stored.count(1)) != (len(order), len(of_size_one)):
            return order
        ones, others = iter(of_size_one), iter(order[len(of_size_one) :])
        return [next(ones if size == 1 else others) for size in stored]

    def _to_layer_layout(self, x: Tensor) -> Tensor:
        """Return `x` as the layer takes it: the batch first, then the other axes in the chosen order."""
        if (axis := self._batch_axis) is None:
            x = x.with_rank(self._rank + 1)
        else:
            if x.view.has_batch and (x.batch_axis, around_batch(x)) != (axis, self._around_batch):
                raise Unsupported(MIXES_SAMPLES)
            before, after = x.shape[:axis], x.shape[axis + 1 :]
            outer, inner = (1, 1) if x.shape[axis] == 1 else self._around_batch
            if self._batch_has_own_axis:
                x = x.moved(axis, 0)
            else:
                x = x.reshaped((*before, outer, -1, inner, *after)).moved(axis + 1, 0)
                x = x.reshaped((x.shape[0], *before, outer * inner, *after))
            x = of_one_sample(x)
        return x.transposed([0, *(1 + sorted(self._order).index(axis) for axis in self._order)])


def around_batch(x: Tensor) -> tuple[int, int]:
    """Return the sizes before and after the batch within its axis, as in (windows * batch * heads)."""
    if x.batch_axis is None:
        return 1, 1
    factors = x.view.axes[x.batch_axis]
    batch = factors.index(0)  # Factor 0 of a view is the batch.
    return x.view.size_of(factors[:batch]), x.view.size_of(factors[batch + 1 :])


def is_repeated(x: Tensor, axis: int) -> bool:
    """Whether `x` is a constant that holds one identical copy for each sample along `axis`."""
    if not x.is_constant or x.shape[axis] != x.graph.batch_size:
        return False
    first, *others = np.moveaxis(known(x), axis, 0)
    return all(np.array_equal(first, other, equal_nan=x.dtype.kind == "f") for other in others)


def of_one_sample(x: Tensor) -> Tensor:
    """Return `x` without the copies that the source has made of a constant for each sample."""
    if x.view.has_batch or x.shape[0] == 1:
        return x
    if not (isinstance(x.base, Constant) and is_repeated(x, 0)):
        raise Unsupported("with a value that differs by a sample's place in the batch")
    return x.graph.constant(known(x)[:1], x.base.name if x.is_learned else None, learned=x.is_learned)


def _with_batch_found(x: Tensor, acted_on: Sequence[int]) -> Tensor:
    """Return `x` with a real batch axis, if it is a constant that was repeated for each sample."""
    if x.ndim and x.graph.batch_size > 1 and 0 not in acted_on and not x.is_learned and is_repeated(x, 0):
        return of_one_sample(x).expand_to_batch(x.shape)
    return x
