"""Encodes Python values as strict JSON and named tensors.

What JSON lacks, such as a tuple or an array, becomes an object with one key that starts with ``$``.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from veles_lite.error import ConfigError
from veles_lite.memory import Array
from veles_lite.mutable import Bool

_READERS: dict[str, Callable[[Any], Any]] = {
    "$float": float,
    "$bytes": bytes.fromhex,
    "$dict": dict,
    "$set": set,
    "$tuple": tuple,
}


class Encoder:
    """Encodes values, and collects the `tensors` that they refer to."""

    def __init__(self) -> None:
        self.tensors: dict[str, np.ndarray] = {}
        #: For the id of each array that was added, its tensor's name and the array. It is stored only once.
        self._seen: dict[int, tuple[str, Any]] = {}

    def __call__(self, value: Any, location: str) -> Any:
        """Return `value` as JSON data. `location`, such as "conv/weights", names its tensors."""
        if isinstance(value, np.ndarray) or (isinstance(value, Array) and value):  # An empty Array is false.
            return {"$tensor": self._add_tensor(value, location)}
        if isinstance(value, np.number | np.bool_):
            return {"$scalar": self._add_tensor(value, location)}
        if isinstance(value, Bool):
            return bool(value)
        if isinstance(value, float) and not math.isfinite(value):
            return {"$float": repr(value)}
        if isinstance(value, str | int | float | None):
            return value
        if isinstance(value, bytes):
            return {"$bytes": value.hex()}
        if isinstance(value, Mapping):
            if all(isinstance(key, str) and not key.startswith("$") for key in value):
                return {key: self(item, f"{location}/{key}") for key, item in value.items()}
            return {"$dict": self([list(pair) for pair in value.items()], location)}
        if isinstance(value, list | tuple | set):
            items = [self(item, f"{location}/{index}") for index, item in enumerate(value)]
            if isinstance(value, list):
                return items
            return {"$set" if isinstance(value, set) else "$tuple": items}
        raise _unstorable_error(location, f"a {type(value).__name__}")

    def _add_tensor(self, value: Any, location: str) -> str:
        """Add an array to `tensors`, unless it is there already, and return its name."""
        if id(value) not in self._seen:
            array = np.asarray(value)
            if array.dtype.kind not in "buif" or array.itemsize > 8:
                raise _unstorable_error(location, f"an array of {array.dtype}")
            name = location.encode(errors="backslashreplace").decode()
            while name in self.tensors:
                name += "'"
            self.tensors[name] = np.asarray(array, array.dtype.newbyteorder("<"), order="C")
            self._seen[id(value)] = name, value  # Holding the value keeps its id from being used again.
        return self._seen[id(value)][0]


def decode(value: Any, tensors: Mapping[str, np.ndarray]) -> Any:
    """Return the value that an `Encoder` turned into `value` and `tensors`."""
    if isinstance(value, list):
        return [decode(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    if not any(key.startswith("$") for key in value):
        return {key: decode(item, tensors) for key, item in value.items()}
    ((tag, inner),) = value.items()
    inner = decode(inner, tensors)
    if tag == "$tensor":
        return tensors[inner]
    return tensors[inner].reshape(())[()] if tag == "$scalar" else _READERS[tag](inner)


def _unstorable_error(location: str, what: str) -> ConfigError:
    return ConfigError(
        f"A snapshot cannot keep {location!r}, which is {what}. It holds numbers, text and arrays of "
        "numbers, also in lists, tuples, sets and dicts: convert the value in get_state and set_state."
    )
