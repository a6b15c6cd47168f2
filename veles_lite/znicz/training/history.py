"""A run's epochs as snapshots keep them. One follows every epoch, so old epochs must cost little."""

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

Epoch = dict[str, Any]
FIGURES = ("train_loss", "train_accuracy", "validation_loss", "validation_accuracy")
_BLOCK = 16
_MOST_UNZIPPED_BYTES = 1 << 28


def figure_of(epoch: Mapping[str, Any], part: str, name: str) -> float | None:
    """The loss, the accuracy or a metric on the set called `part`, if the epoch has it."""
    return epoch.get(f"{part}_{name}", (epoch.get(f"{part}_metrics") or {}).get(name))


class Archive:
    """Turns each full block of epochs into a zipped line of JSON, once. Only the latest epochs stay loose."""

    def __init__(self) -> None:
        self._epochs: list[Epoch] = []
        self._zipped = np.zeros(0, np.uint8)

    def state_of(self, history: list[Epoch]) -> dict[str, Any]:
        if history[: len(self._epochs)] != self._epochs:  # It was restored, or edited.
            self._epochs, self._zipped = [], self._zipped[:0]
        while len(history) > len(self._epochs) + _BLOCK and self._add(history[len(self._epochs) :][:_BLOCK]):
            pass
        earlier = {"earlier_history": {"gzip": self._zipped}} if self._epochs else {}
        return earlier | {"history": copy.deepcopy(history[len(self._epochs) :])}

    def _add(self, block: list[Epoch]) -> bool:
        """Whether the block was taken: a subclass may note values that JSON would not give back."""
        line = json.dumps(block, separators=(",", ":"), skipkeys=True, default=repr) + "\n"
        if json.loads(line) != block:
            return False
        self._epochs += copy.deepcopy(block)
        zipped = np.frombuffer(gzip.compress(line.encode(), mtime=0), np.uint8)
        self._zipped = np.concatenate([self._zipped, zipped])
        return True


def history_in(state: Mapping[str, Any]) -> list[Epoch]:
    """Take back what `Archive.state_of` gave. Raises `TypeError` for epochs that could not be ranked."""
    zipped = state["earlier_history"]["gzip"].tobytes() if "earlier_history" in state else b""
    try:
        lines = (
            gzip.GzipFile(fileobj=io.BytesIO(zipped)).read(_MOST_UNZIPPED_BYTES).splitlines()
            if zipped
            else []
        )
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
