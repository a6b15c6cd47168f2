"""Translators of the PyTorch operators that only move values: views, slices, indexing and padding."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from veles_lite.importing.builder import Call, Tensor, Unsupported, known, translates
from veles_lite.importing.torch.calls import RESHAPES
from veles_lite.importing.torch.operators.elementwise import cast

_PADDINGS = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}

translates(f"{RESHAPES} view.default")(lambda call, x, *_: x.reshaped(call.shape))
translates("permute")(lambda call, x, order: x.transposed(order))
translates("t")(lambda call, x: x.transposed(range(x.ndim)[::-1]))
translates("flip")(lambda call, x, axes: call.node("Slice", x, *_reversing_slice(x, axes)))
translates("gather")(lambda call, x, axis, at, sparse_grad: call.node("GatherElements", x, at, axis=axis))
translates("triu")(lambda call, x, diagonal: call.node("Trilu", x, diagonal, upper=1))
translates("tril")(lambda call, x, diagonal: call.node("Trilu", x, diagonal, upper=0))
translates("repeat")(lambda call, x, counts: call.node("Tile", x.with_rank(len(counts)), counts))


def _reversing_slice(x: Tensor, axes: Sequence[int]) -> list[Sequence[int]]:
    """Return the starts, ends, axes and steps of a ``Slice`` that reverses `axes`."""
    return [[-1] * len(axes), [-1 - x.shape[axis] for axis in axes], axes, [-1] * len(axes)]


@translates("transpose")
def swap_axes(call: Call, x: Tensor, one: int, other: int) -> Tensor:
    order = list(range(x.ndim))
    order[one], order[other] = order[other], order[one]
    return x.transposed(order)


@translates("expand expand_as broadcast_to")
def _expand(call: Call, x: Any, *_: Any) -> Any:
    return call.node("Expand", x, np.array(call.shape, int))


@translates("broadcast_in_dim")
def _broadcast_in_dim(call: Call, x: Tensor, shape: Sequence[int], axes: Sequence[int]) -> Any:
    sizes = dict(zip(axes, x.shape, strict=True))
    return _expand(call, x.reshaped([sizes.get(axis, 1) for axis in range(len(shape))]))


@translates("copy fill zero")
def _overwrite(call: Call, x: Tensor, values: Any = 0) -> Any:
    return _expand(call, cast(call, values if isinstance(values, Tensor) else call.graph.constant(values)))


@translates("slice")
def _slice(call: Call, x: Tensor, axis: int, start: Any = None, end: Any = None, step: int = 1) -> Any:
    return call.node("Slice", x, [start or 0], [x.shape[axis] if end is None else end], [axis], [step])


@translates("select")
def _take(call: Call, x: Tensor, axis: Any, positions: Any) -> Any:
    return call.node("Gather", x, positions, axis=axis)


translates("index_select")(
    lambda call, x, axis, positions: _take(call, x, axis, positions).reshaped(call.shape)
)


@translates("split_with_sizes split chunk")
def _split(call: Call, x: Tensor, parts: Any, axis: int) -> Any:
    length, each = x.shape[axis], call.shape[axis]
    sizes = (
        parts if isinstance(parts, list) else [min(each, length - start) for start in range(0, length, each)]
    )
    return call.node("Split", x, sizes, axis=axis)


@translates("unbind")
def _unbind(call: Call, x: Tensor, axis: int) -> Any:
    return [_take(call, x, axis, position) for position in range(x.shape[axis])]


@translates("cat concat concatenate")
def _concat(call: Call, parts: Sequence[Tensor], axis: int) -> Any:
    return call.node("Concat", *parts, axis=axis)


@translates("stack")
def _stack(call: Call, parts: Sequence[Tensor], axis: int) -> Any:
    return _concat(call, [call.node("Unsqueeze", x, [axis]) for x in parts], axis)


@translates("roll")
def _roll(call: Call, x: Tensor, shifts: Sequence[int], axes: Sequence[int]) -> Any:
    x = x if axes else x.reshaped([-1])
    for shift, axis in zip(shifts, axes or [0], strict=True):
        x = _take(call, x, axis, np.roll(np.arange(x.shape[axis]), shift))
    return x.reshaped(call.shape)


@translates("unfold")
def unfold(call: Call, x: Tensor, axis: int, size: int, step: int, dilation: int = 1) -> Any:
    """Cut `axis` into sliding windows, whose values lie along a new last axis."""
    axis, reach = x.axis(axis), (size - 1) * dilation + 1
    positions = np.add.outer(np.arange(0, x.shape[axis] - reach + 1, step), np.arange(0, reach, dilation))
    return _take(call, x, axis, positions).moved(axis + 1, -1)


@translates("index _unsafe_index")
def _index(call: Call, x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    positions = [known(indices[axis], "an index") for axis in axes]
    if any(each.dtype.kind != "i" for each in positions):
        raise Unsupported("with a mask")
    lengths = [x.shape[axis] for axis in axes]
    flat = np.ravel_multi_index(
        [np.where(at < 0, at + n, at) for at, n in zip(positions, lengths, strict=True)], lengths
    )
    # As in NumPy, the new axes replace the indexed ones if those are adjacent, and else come first.
    first = axes[0] if axes == list(range(axes[0], axes[-1] + 1)) else 0
    others = [axis for axis in range(x.ndim) if axis not in axes]
    x = x.transposed([*others[:first], *axes, *others[first:]])
    x = x.reshaped([*x.shape[:first], math.prod(lengths), *x.shape[first + len(axes) :]])
    return _take(call, x, first, flat)


@translates("embedding")
def _embedding(
    call: Call, rows: Tensor, positions: Tensor, padding: int, by_frequency: bool, sparse: bool
) -> Any:
    if not (positions.is_constant or by_frequency):
        return call.node("Embedding", rows, positions, padding_index=None if padding < 0 else padding)
    if by_frequency or padding in known(positions, "an index"):
        raise Unsupported("with scale_grad_by_freq, or with padding_idx among constant indices")
    return _take(call, rows, 0, positions)


@translates("slice_scatter")
def _slice_scatter(call: Call, x: Tensor, new: Tensor, axis: int, start: Any, end: Any, step: int) -> Any:
    positions = range(x.shape[axis])[start:end:step]
    if step == 1:
        before, after = (
            _slice(call, x, axis, 0, positions.start),
            _slice(call, x, axis, positions.start + len(positions)),
        )
        return _concat(call, [before, new, after], axis)
    return _scatter(call, x, new, axis, positions)


def _scatter(call: Call, x: Tensor, new: Tensor, axis: int, positions: Any) -> Any:
    """Return `x` with `new` at `positions` along `axis`, by gathering from the two joined together."""
    sources = np.arange(x.shape[axis])
    sources[positions] = len(sources) + np.arange(len(positions))
    return _take(call, _concat(call, [x, new], axis), axis, sources)


@translates("select_scatter")
def _select_scatter(call: Call, x: Tensor, new: Tensor, axis: int, position: int) -> Any:
    start = position % x.shape[axis]
    return _slice_scatter(call, x, call.node("Unsqueeze", new, [axis]), axis, start, start + 1, 1)


@translates("index_put")
def _index_put(call: Call, x: Tensor, indices: Sequence[Any], new: Tensor, accumulate: bool) -> Any:
    (axis, index), *others = [pair for pair in enumerate(indices) if pair[1] is not None]
    if not (others or accumulate) and index.dtype.kind == "b" and new.size == 1:
        mask = index.reshaped([*index.shape, *[1] * (x.ndim - axis - index.ndim)])
        return call.formula("where(x1, x2, x0)", x, mask, new.reshaped([]))
    if others or accumulate or index.dtype.kind != "i" or index.ndim != 1:
        raise Unsupported("unless with one list of indices, or with a mask and one value")
    shape = (*x.shape[:axis], index.size, *x.shape[axis + 1 :])
    return _scatter(call, x, _expand(call._replace(shape=shape), new), axis, known(index, "an index"))


@translates("pad")
def _pad(call: Call, x: Tensor, margins: Sequence[int], mode: str = "constant", value: Any = None) -> Any:
    """Add a ``Pad``. PyTorch's `margins` are pairs that begin with the last axis."""
    axes = range(-1, -1 - len(margins) // 2, -1)
    return call.node("Pad", x, [*margins[::2], *margins[1::2]], value or 0, list(axes), mode=_PADDINGS[mode])


translates("constant_pad_nd")(lambda call, x, margins, value: _pad(call, x, margins, value=value))
for (_name, _mode), _rank in itertools.product(
    {"reflection": "reflect", "replication": "replicate"}.items(), "123"
):
    translates(f"{_name}_pad{_rank}d")(lambda call, x, margins, mode=_mode: _pad(call, x, margins, mode))
