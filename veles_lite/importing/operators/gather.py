"""Readers of the operators that look values up by index."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from veles_lite.importing.builder import Frame, Graph, Tensor, Unsupported, known, reads
from veles_lite.importing.builder.frames import around_batch, is_repeated
from veles_lite.importing.operators.moves import apply_mover, require_within_limit, shape_with, sliced
from veles_lite.znicz.moves import Gather

_MOST_INDICES = 2**22


def _checked_indices(indices: Any, lengths: Any) -> np.ndarray:
    """Return the constant `indices` with negative ones counted from the front. All must be in range."""
    positions = known(indices, "an index")
    if ((positions < -lengths) | (positions >= lengths) | (positions % 1 != 0)).any():
        raise Unsupported("with an index that is out of range or not an integer")
    return np.where(positions < 0, positions + lengths, positions).astype(np.int64)


def _take(x: Tensor, positions: np.ndarray, axis: int) -> Tensor:
    """Do what `numpy.take` does. Evenly spaced indices become a slice."""
    shape, flat = (*x.shape[:axis], *positions.shape, *x.shape[axis + 1 :]), positions.ravel()
    if x.is_fixed:
        require_within_limit(shape)
        return x.graph.constant(known(x).take(positions, axis))
    if x.batch_axis == axis and (own := _take_within_samples(x, flat, axis)) is not None:
        return own.reshaped(shape)
    is_shared = not x.view.has_batch and positions.ndim and len(positions) > 1
    # Indices such as zeros_like(tokens) are the same for each sample, so one sample's look-up serves all.
    if is_shared and is_repeated(x.graph.constant(positions), 0):
        return _take(x, positions[:1], axis).expand_to_batch(shape)
    steps = np.unique(np.diff(flat)).tolist() or [1]
    if len(steps) == 1 and steps[0]:
        first = int(flat[0]) if flat.size else 0
        return sliced(x, {axis: range(first, first + flat.size * steps[0], steps[0])}).reshaped(shape)
    if flat.size > _MOST_INDICES:
        raise Unsupported(f"with {flat.size:,} indices: the limit is {_MOST_INDICES:,}")
    return apply_mover(Gather, x, [axis], axes_setting="axis", indices=flat).reshaped(shape)


def _take_within_samples(x: Tensor, flat: np.ndarray, axis: int) -> Tensor | None:
    """Gather along the batch's axis, if each sample takes the same positions of its own values.

    Indexing by ``arange(batch)`` does that. The result has the right order but not yet its final shape. For
    any other indices this returns None.
    """
    count, (outer, inner) = x.graph.batch_size, around_batch(x)
    outside, samples, inside = np.unravel_index(flat, (outer, count, inner))
    # The indices have to visit the samples in turn, each for a run of equal length.
    run = int(np.argmax(samples != 0)) or flat.size
    if not flat.size or flat.size % (count * run):
        return None
    samples, own = (each.reshape(-1, count, run) for each in (samples, outside * inner + inside))
    if (samples != np.arange(count)[:, None]).any() or (own != own[:, :1]).any():
        return None
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    rows = x.reshaped((*before, outer, count, inner, *after)).moved(axis + 1, axis)
    rows = rows.reshaped((*before, count, outer * inner, *after))
    return None if rows.batch_axis == axis + 1 else _take(rows, own[:, 0], axis + 1).moved(axis, axis + 1)


def _take_along(x: Tensor, positions: np.ndarray, axis: int) -> Tensor:
    """Do what `numpy.take_along_axis` does, by merging `axis` with the axes along which `positions` vary."""
    joined = [each for each in range(x.ndim) if each == axis or np.diff(positions, axis=each).any()]
    others = [each for each in range(x.ndim) if each not in joined]
    positions = positions[tuple(slice(None) if each in joined else 0 for each in range(x.ndim))]
    cells: list[Any] = list(np.indices(positions.shape, sparse=True))
    cells[joined.index(axis)] = positions
    flat = np.ravel_multi_index(cells, [x.shape[each] for each in joined])
    rows = x.transposed(others + joined).reshaped([*(x.shape[each] for each in others), -1])
    return _take(rows, np.asarray(flat), len(others)).transposed(np.argsort(others + joined).tolist())


@reads("Gather")
def _read_gather(graph: Graph, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    if x.is_constant and not indices.is_constant and x.axis(axis) == 0:
        return graph.node("Embedding", x, indices)
    return _take(x, _checked_indices(indices, x.shape[axis := x.axis(axis)]), axis)


@reads("GatherElements")
def _read_gather_elements(graph: Graph, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    if x.is_fixed and not indices.is_constant and x.size:
        lines = np.moveaxis(known(x), axis, -1).reshape(-1, x.shape[axis])
        if (lines == lines[0]).all():  # It is one table, repeated for each sample.
            return graph.node("Embedding", lines[0], indices)
    positions = _checked_indices(indices, x.shape[axis := x.axis(axis)])
    if positions.ndim != x.ndim or any(np.greater(positions.shape, shape_with(x, {axis: positions.size}))):
        raise Unsupported(f"with indices of the shape {positions.shape} for {x.shape}")
    used = {each: range(size) for each, size in enumerate(positions.shape) if each != axis}
    return _take_along(sliced(x, used), positions, axis)


@reads("GatherND")
def _read_gather_nd(graph: Graph, x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    *wanted, count = indices.shape
    shared, lengths, rest = (
        tuple(map(int, part)) for part in np.split(x.shape, [batch_dims, batch_dims + count])
    )
    if tuple(wanted[:batch_dims]) != shared or len(lengths) != count:
        raise Unsupported(f"with indices of the shape {indices.shape} for {x.shape}")
    cells = np.moveaxis(_checked_indices(indices, np.array(lengths)), -1, 0)
    positions = np.reshape(np.ravel_multi_index(tuple(cells), lengths), (*shared, -1, *[1] * len(rest)))
    rows = x.reshaped((*shared, math.prod(lengths), *rest))
    return _take_along(rows, positions, batch_dims).reshaped((*wanted, *rest))


@reads("Embedding")
def _read_embedding(
    graph: Graph, table: Tensor, indices: Tensor, *, padding_index: int | None = None
) -> Tensor:
    """Look up the rows of a stored `table` by `indices` that come with the data."""
    table = graph.as_constant(table)
    if not table.is_constant or not table.ndim:
        raise Unsupported("with an index that is computed as the net runs")
    frame, (tokens, *row) = Frame(indices.reshaped((*indices.shape, 1)), along=[-1], last=True), table.shape
    (positions,) = frame.inputs
    y = graph.layer(
        "embedding",
        positions.reshaped((positions.shape[0], -1)),
        parameters={"weights": table},
        n_tokens=tokens,
        output_sample_shape=table.size // tokens,
        padding_index=padding_index,
    )
    y = frame.restored(y.reshaped((*positions.shape[:-1], -1)))
    return y.reshaped((*indices.shape, *row)).as_type(table.dtype)
