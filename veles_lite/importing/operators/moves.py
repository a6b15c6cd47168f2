"""Readers of the operators that slice, pad, repeat and concatenate."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from veles_lite.importing.builder import Frame, Graph, Tensor, Unsupported, known, reads
from veles_lite.importing.builder.graph import LARGEST_VALUE
from veles_lite.net.value import Value
from veles_lite.support.arithmetic import ceil_div
from veles_lite.znicz.compute.moves import index_of
from veles_lite.znicz.moves import Expand, Mover, Pad, Slice


def integers_of(value: Any, what: str) -> list[int]:
    """Return the integers of an attribute or a constant input. `what` names it in a refusal."""
    numbers = known(value, what).ravel()
    if numbers.dtype.kind == "f" and (numbers % 1).any():
        raise Unsupported(f"with {what} that is not an integer")
    return list(map(int, numbers.tolist()))


def axes_of(x: Tensor, axes: Any, count: int | None = None) -> list[int]:
    """Return `axes` counted from 0. If it is None, return the first `count` axes, or else all."""
    given = range(x.ndim if count is None else count) if axes is None else integers_of(axes, "an axis")
    found = list(map(x.axis, given))
    if len(set(found)) < len(found):
        raise Unsupported(f"with an axis twice in {list(given)}")
    return found


def require_within_limit(shape: Sequence[int], samples: int = 1) -> None:
    if min(shape, default=0) < 0 or math.prod(shape) > LARGEST_VALUE * samples:
        raise Unsupported(f"to the shape {tuple(shape)}: a sample may have up to {LARGEST_VALUE:,} numbers")


def apply_mover(
    layer: type[Mover], x: Tensor, along: Sequence[int], axes_setting: str = "axes", **settings: Any
) -> Tensor:
    """Apply a layer that moves values `along` some axes, such as a slice or a padding.

    The layer takes those axes as its setting `axes_setting`. If `x` is a fixed constant, the result is
    computed at once, and no layer is added.
    """
    if not along:
        return x
    if not x.is_fixed:
        frame = Frame(x, along=along)
        settings[axes_setting] = frame.axes if axes_setting == "axes" else frame.axes[0]
        return frame.restored(x.graph.layer(str(layer.MAPPING), *frame.inputs, **settings))
    # Run the layer's own NumPy code on a batch whose only sample is the constant.
    settings[axes_setting] = [axis + 1 for axis in along] if axes_setting == "axes" else along[0] + 1
    unit, value = layer(None, name=x.graph.scope, **settings), Value((1,), x.dtype, "N").with_samples(x.shape)
    require_within_limit(shape := unit.shapes_for(value)[0].shape)
    unit.move_for(value).apply(known(x)[None], result := np.empty(shape, x.dtype))
    return x.graph.constant(result.reshape(shape[1:]))


def shape_with(x: Tensor, sizes: Mapping[int, int]) -> list[int]:
    return [sizes.get(axis, size) for axis, size in enumerate(x.shape)]


def empty_like(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Return an empty tensor. A concatenation can take one, but no layer can."""
    return x.graph.constant(np.empty(shape, x.dtype))


_MOST_PARTS = 2**14


def sliced(x: Tensor, ranges: Mapping[int, range], as_written: Mapping[int, slice] | None = None) -> Tensor:
    """Keep the given `ranges` of the axes. An axis that is kept in full is left alone, and may be the batch.

    `as_written` has the slices that the source counts from the end, which matters for padded sequences.
    """
    if x.is_fixed:
        return x.graph.constant(known(x)[index_of(ranges)])
    if not all(ranges.values()):
        return empty_like(x, shape_with(x, {axis: len(kept) for axis, kept in ranges.items()}))
    cut = {axis: index_of({0: kept})[0] for axis, kept in ranges.items() if kept != range(x.shape[axis])}
    cut |= {axis: part for axis, part in (as_written or {}).items() if axis in cut}
    starts, stops = [part.start for part in cut.values()], [part.stop for part in cut.values()]
    return apply_mover(
        Slice, x, list(cut), starts=starts, stops=stops, steps=[part.step for part in cut.values()]
    )


@reads("Slice")
def _read_slice(
    graph: Graph, x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None
) -> Tensor:
    starts, ends = integers_of(starts, "a start"), integers_of(ends, "an end")
    steps = [1] * len(starts) if steps is None else integers_of(steps, "a step")
    ranges, from_the_end = {}, {}
    for axis, start, end, step in zip(axes_of(x, axes, len(starts)), starts, ends, steps, strict=True):
        # ONNX clamps a start before the first element to that element. Going backwards, Python would not.
        ranges[axis] = range(x.shape[axis])[max(start, -x.shape[axis]) : end : step]
        if step > 0 and min(start, end) < 0:
            from_the_end[axis] = slice(start, end if end < x.shape[axis] else None, step)
    return sliced(x, ranges, from_the_end)


@reads("Split")
def _read_split(
    graph: Graph, x: Tensor, split: Any = None, *, axis: int = 0, num_outputs: int | None = None
) -> tuple[Tensor, ...]:
    """Add a slice for each part. Before opset 18 the importer supplies `num_outputs` from the node."""
    length = x.shape[axis := x.axis(axis)]
    sizes = [] if split is None else integers_of(split, "a size")
    if not 0 < (count := len(sizes) or num_outputs or 0) <= _MOST_PARTS:
        raise Unsupported(f"into {count} parts: there may be from 1 to {_MOST_PARTS:,}")
    if not sizes:
        each = ceil_div(length, count)
        sizes = [each] * (count - 1) + [length - each * (count - 1)]
    if min(sizes) < 0 or sum(sizes) != length:
        raise Unsupported(f"of {length} values into {count} parts that do not add up to them")
    cuts = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return tuple(sliced(x, {axis: range(*cut)}) for cut in cuts)


def _pad(x: Tensor, margins: Mapping[int, tuple[int, int]], **settings: Any) -> Tensor:
    margins = {axis: pair for axis, pair in margins.items() if any(pair)}
    return apply_mover(Pad, x, list(margins), pads=list(margins.values()), **settings)


@reads("Pad")
def _read_pad(
    graph: Graph,
    x: Tensor,
    pads: Any,
    constant_value: Any = None,
    axes: Any = None,
    *,
    mode: str = "constant",
    value: float = 0.0,
) -> Tensor:
    axes, pads = axes_of(x, axes), integers_of(pads, "a margin")
    if len(pads) != 2 * len(axes):
        raise Unsupported(f"with {len(pads)} margins for {len(axes)} axes")
    if constant_value is not None and constant_value.size:
        value = known(constant_value, "a value").item()
    margins = {axis: (pads[index], pads[len(axes) + index]) for index, axis in enumerate(axes)}
    return _pad(x, margins, mode=mode, value=float(value))


@reads("CenterCropPad")
def _read_center_crop_pad(graph: Graph, x: Tensor, shape: Tensor, *, axes: Any = None) -> Tensor:
    margins = {}
    for axis, size in zip(axes_of(x, axes), integers_of(shape, "a shape"), strict=True):
        before = int((change := size - x.shape[axis]) / 2)
        margins[axis] = before, change - before
    return _pad(x, margins)


def _repeat_to(x: Tensor, shape: Sequence[int]) -> Tensor:
    require_within_limit(shape, x.graph.batch_size)
    x = x.with_rank(len(shape)) if x.is_fixed else x.expand_to_batch(shape)
    sizes = {axis: size for axis, size in enumerate(shape) if size != x.shape[axis]}
    if any(x.shape[axis] > 1 for axis in sizes):  # Tiling is the same as padding that wraps around.
        return _pad(x, {axis: (0, size - x.shape[axis]) for axis, size in sizes.items()}, mode="wrap")
    if x.is_fixed:
        return x.graph.constant(np.broadcast_to(known(x), shape))
    return apply_mover(Expand, x, list(sizes), size=list(sizes.values()))


@reads("Expand")
def _read_expand(graph: Graph, x: Tensor, shape: Tensor) -> Tensor:
    return _repeat_to(x, np.broadcast_shapes(x.shape, tuple(integers_of(shape, "a shape"))))


@reads("Tile")
def _read_tile(graph: Graph, x: Tensor, repeats: Tensor) -> Tensor:
    return _repeat_to(
        x, [size * count for size, count in zip(x.shape, integers_of(repeats, "a count"), strict=True)]
    )


@reads("Trilu")
def _read_trilu(graph: Graph, x: Tensor, k: Any = None, *, upper: int = 1) -> Tensor:
    """Keep the upper or the lower triangle, and replace the other values by zeros."""
    (diagonal,), (rows, columns) = [0] if k is None else integers_of(k, "a diagonal"), x.shape[-2:]
    triangle = np.triu if upper else np.tril
    if x.is_fixed:
        return graph.constant(triangle(known(x), diagonal))
    return graph.formula(
        "where(x1, x0, 0)", x, triangle(np.ones((rows, columns), bool), diagonal), dtype=x.dtype
    )


@reads("Concat")
def _read_concat(graph: Graph, first: Tensor, *others: Tensor, axis: int = 1) -> Tensor:
    parts = [x for x in (first, *others) if x.size] or [first]
    axis = parts[0].axis(axis)
    if len({(x.ndim, *shape_with(x, {axis: 0})) for x in parts}) > 1:
        raise Unsupported(f"of the shapes {' and '.join(dict.fromkeys(str(x.shape) for x in parts))}")
    if len(parts) == 1:
        return parts[0]
    if all(x.is_fixed for x in parts):
        require_within_limit([sum(x.size for x in parts)])
        return graph.constant(np.concatenate(list(map(known, parts)), axis))
    frame = Frame(*parts, along=[axis])
    return frame.restored(graph.layer("concat", *frame.inputs, axis=frame.axes[0]))
