"""The compact forms in which snapshots keep a run's history and its confusion matrices.

A snapshot is written after every epoch, so a long history must cost little. A confusion matrix of many
classes is mostly zeros, and would otherwise be larger than the net.
"""

from __future__ import annotations

import copy
import gzip
import io
import json
import numbers
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

#: One epoch's record in the history: its number, its `FIGURES` and its ``validation_metrics``.
Epoch = dict[str, Any]
FIGURES = ("train_loss", "train_accuracy", "validation_loss", "validation_accuracy")
_EPOCHS_PER_BLOCK = 16
#: This keeps a damaged snapshot from filling the memory.
_MAX_UNZIPPED_BYTES = 1 << 28


def figure_of(epoch: Mapping[str, Any], part: str, name: str) -> float | None:
    """Return the epoch's loss or metric `name` on the set `part`, such as ``"validation"``, or None."""
    return epoch.get(f"{part}_{name}", (epoch.get(f"{part}_metrics") or {}).get(name))


class HistoryCompressor:
    """Compresses each full block of epochs once, as a line of JSON. The latest epochs stay plain dicts."""

    def __init__(self) -> None:
        self._epochs: list[Epoch] = []
        self._zipped = np.zeros(0, np.uint8)

    def state_of(self, history: list[Epoch]) -> dict[str, Any]:
        """Return `history` as part of the decision's state."""
        if history[: len(self._epochs)] != self._epochs:  # The history was restored or edited.
            self._epochs, self._zipped = [], self._zipped[:0]
        while len(history) > (start := len(self._epochs)) + _EPOCHS_PER_BLOCK:
            if not self._compress(history[start : start + _EPOCHS_PER_BLOCK]):
                break
        earlier = {"earlier_history": {"gzip": self._zipped}} if self._epochs else {}
        return earlier | {"history": copy.deepcopy(history[len(self._epochs) :])}

    def _compress(self, block: list[Epoch]) -> bool:
        """Compress `block` and return True, unless a subclass has put values in it that JSON would change."""
        line = json.dumps(block, separators=(",", ":"), skipkeys=True, default=repr) + "\n"
        if json.loads(line) != block:
            return False
        self._epochs += copy.deepcopy(block)
        zipped = np.frombuffer(gzip.compress(line.encode(), mtime=0), np.uint8)
        self._zipped = np.concatenate([self._zipped, zipped])
        return True


def read_history(state: Mapping[str, Any]) -> list[Epoch]:
    """Return the history that a `HistoryCompressor` stored. Raise `TypeError` if an epoch is malformed."""
    lines = []
    if "earlier_history" in state:
        zipped = io.BytesIO(state["earlier_history"]["gzip"].tobytes())
        try:
            lines = gzip.GzipFile(fileobj=zipped).read(_MAX_UNZIPPED_BYTES).splitlines()
        except (OSError, EOFError, zlib.error) as error:
            raise ValueError(f"the earlier epochs cannot be unzipped: {error}") from error
    history = [epoch for line in lines for epoch in json.loads(line)]
    history += copy.deepcopy(state["history"])
    for epoch in history:
        epoch.setdefault("validation_metrics", None)
        figures = [*(epoch[name] for name in FIGURES), *(epoch["validation_metrics"] or {}).values()]
        if not isinstance(epoch["epoch"], int) or not all(
            isinstance(x, numbers.Real | None) for x in figures
        ):
            raise TypeError(f"{epoch!r:.200} is no record of an epoch")
    return history


#: Up to this many classes a matrix is small, and is stored as it is.
_MAX_DENSE_CLASSES = 32
_SUFFIX = "_cells"


def with_sparse(state: dict[str, Any], name: str) -> dict[str, Any]:
    """Return `state` with only the non-zero cells of the confusion matrix `name`, if that is large."""
    if len(state.get(name, ())) <= _MAX_DENSE_CLASSES:
        return state
    state = dict(state)
    matrix = state.pop(name)
    indices = np.flatnonzero(matrix)
    cells = {
        "classes": len(matrix),
        "places": _to_smallest_dtype(indices),
        "counts": _to_smallest_dtype(matrix.flat[indices]),
    }
    return state | {name + _SUFFIX: cells}


def with_dense(state: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Return `state` with the whole matrix `name`, undoing `with_sparse`."""
    state = dict(state)
    if name + _SUFFIX in state:
        cells = state.pop(name + _SUFFIX)
        state[name] = np.zeros((cells["classes"],) * 2, np.int64)
        state[name].flat[cells["places"]] = cells["counts"]
    return state


def _to_smallest_dtype(values: np.ndarray) -> np.ndarray:
    """Return `values` in the smallest integer type that holds them."""
    return values.astype(np.min_scalar_type(values.max(initial=0)))
