"""A confusion matrix as snapshots keep it. With many classes it is mostly zeros, and outweighs the net."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

#: Up to this many classes a matrix is small, and is stored as it is.
_MOST_DENSE_CLASSES = 32
_SUFFIX = "_cells"


def with_sparse(state: dict[str, Any], name: str) -> dict[str, Any]:
    """`state`, with the places and values of the counts in place of a large matrix `name`."""
    if len(state.get(name, ())) <= _MOST_DENSE_CLASSES:
        return state
    state = dict(state)
    matrix = state.pop(name)
    places = np.flatnonzero(matrix)
    cells = {"classes": len(matrix), "places": _narrow(places), "counts": _narrow(matrix.flat[places])}
    return state | {name + _SUFFIX: cells}


def with_dense(state: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Take back what `with_sparse` gave."""
    state = dict(state)
    if name + _SUFFIX in state:
        cells = state.pop(name + _SUFFIX)
        state[name] = np.zeros((cells["classes"],) * 2, np.int64)
        state[name].flat[cells["places"]] = cells["counts"]
    return state


def _narrow(values: np.ndarray) -> np.ndarray:
    return values.astype(np.min_scalar_type(values.max(initial=0)))
