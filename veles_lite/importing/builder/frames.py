"""Fitting tensors of any layout to a layer, which needs the batch first, with the fewest transposes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from veles_lite.importing.builder.registry import Unsupported
from veles_lite.importing.builder.tensors import MIXES_SAMPLES, Constant, Tensor, known


class Frame:
    """Presents `tensors` of any layout to a layer, and turns the layer's output back into their layout.

    The tensors must broadcast against each other. `along` lists the axes on which the layer acts, none of
    which may hold the batch. With `last`, they become the layer's last axes, in that order. All other axes
    keep the order that they have in memory, so that usually nothing is copied.

    Give `inputs` to `Graph.layer`. `axes` says where the axes `along` are in those inputs.
    """

    def __init__(self, *tensors: Tensor, along: Sequence[int] = (), last: bool = False) -> None:
        first, rank = tensors[0], max(x.ndim for x in tensors)
        self._graph, self._like = first.graph, None
        if not len(along) and all(x.view == first.view and not x.is_constant for x in tensors):
            stored = list(map(self._graph.as_stored, tensors))
            if len({x.shape for x in stored}) == 1:  # An elementwise layer works in any order.
                self.inputs, self.axes, self._like = stored, list[int](), first
                return
        given = [x.with_rank(rank) for x in tensors]
        acted_on = [given[0].axis(axis) for axis in along]
        if not any(x.view.has_batch for x in given):
            given = [_with_batch_found(x, acted_on) for x in given]
        leader = max(given, key=lambda x: (x.view.has_batch, not x.is_constant, x.size))
        self._rank, self._batch_axis = rank, leader.batch_axis
        if self._batch_axis in acted_on:
            raise Unsupported(MIXES_SAMPLES)
        if self._batch_axis is None and rank and 0 not in acted_on and all(x.shape[0] == 1 for x in given):
            self._batch_axis = 0
        self._around = around_batch(leader)
        self._batch_has_own_axis = self._around == (1, 1)
        self._order = self._cheapest_order(leader)
        if last:
            self._order = [*(axis for axis in self._order if axis not in acted_on), *acted_on]
        self.inputs = list(map(self._entered, given))
        self.axes = [1 + self._order.index(axis) for axis in acted_on]

    def restored(self, y: Tensor) -> Tensor:
        """Return the layer's output `y` in the source's layout. Its sizes may differ along `axes`."""
        if self._like is not None:
            return y.seen_as(self._like.view)
        y = y.transposed([0, *(1 + np.argsort(self._order).astype(int))])
        if (axis := self._batch_axis) is None:
            return y.reshaped(y.shape[1:])
        if self._batch_has_own_axis:
            return y.moved(0, axis)
        before, after = y.shape[1 : axis + 1], y.shape[axis + 2 :]
        y = y.reshaped((y.shape[0], *before, *self._around, *after)).moved(0, axis + 1)
        return y.reshaped((*before, -1, *after))

    def _cheapest_order(self, leader: Tensor) -> list[int]:
        """Return the axes in memory order. Axes of size 1 stay put, which spares a reshape."""
        order = [
            axis for axis in leader.memory_order() if axis != self._batch_axis or not self._batch_has_own_axis
        ]
        single = [axis for axis in order if leader.shape[axis] == 1]
        stored = () if leader.is_constant else self._graph.as_stored(leader).shape[1:]
        if (len(stored), stored.count(1)) != (len(order), len(single)):
            return order
        ones, others = iter(single), iter(order[len(single) :])
        return [next(ones if size == 1 else others) for size in stored]

    def _entered(self, x: Tensor) -> Tensor:
        """Return `x` as the layer takes it: the batch first, then the other axes in the chosen order."""
        if (axis := self._batch_axis) is None:
            x = x.with_rank(self._rank + 1)
        else:
            if x.view.has_batch and (x.batch_axis, around_batch(x)) != (axis, self._around):
                raise Unsupported(MIXES_SAMPLES)
            before, after = x.shape[:axis], x.shape[axis + 1 :]
            outer, inner = (1, 1) if x.shape[axis] == 1 else self._around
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
    return x.view.size_of(factors[: factors.index(0)]), x.view.size_of(factors[factors.index(0) + 1 :])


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
        return of_one_sample(x).over_batch(x.shape)
    return x
