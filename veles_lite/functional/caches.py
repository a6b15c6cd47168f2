"""What is kept between calls: initialized units, and temporaries that are free again."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, Protocol, TypeVar

import numpy as np

from veles_lite.backends import Device
from veles_lite.memory import Array, aligned_zeros, refuse_oversized

MOST_UNITS = 64
MOST_TEMPORARIES = 128
MOST_BYTES = 256 << 20

#: Held during a call: units and kernels carry their arguments, so threads take turns.
lock = threading.RLock()


class _Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


_Item = TypeVar("_Item", bound=_Sized)


class Shelf(Generic[_Item]):
    """Idle items by key. Past `most` items or `MOST_BYTES`, those idle longest are dropped."""

    def __init__(self, most: int) -> None:
        self.most, self.nbytes = most, 0
        self._by_key: dict[Hashable, list[_Item]] = {}
        self._by_age: OrderedDict[int, tuple[Hashable, int]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._by_age)

    def take(self, key: Hashable) -> _Item | None:
        """The item put last under `key`, if there is one. It is the caller's until put back."""
        return self._remove(key, -1) if key in self._by_key else None

    def put(self, key: Hashable, item: _Item) -> None:
        size = item.nbytes
        self._by_key.setdefault(key, []).append(item)
        self._by_age[id(item)] = key, size
        self.nbytes += size
        while len(self) > self.most or (self.nbytes > MOST_BYTES and len(self) > 1):
            self._drop_oldest()

    def clear(self) -> None:
        while self:
            self._drop_oldest()

    def _drop_oldest(self) -> None:
        key, _ = next(iter(self._by_age.values()))
        self._remove(key, 0)

    def _remove(self, key: Hashable, index: int) -> _Item:
        item = self._by_key[key].pop(index)
        if not self._by_key[key]:
            del self._by_key[key]
        self.nbytes -= self._by_age.pop(id(item))[1]
        return item


layers: Shelf = Shelf(MOST_UNITS)
temporaries: Shelf[Array] = Shelf(MOST_TEMPORARIES)


def take_temporary(device: Device, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """An Array on `device` with any contents. Its queue runs in order, so earlier readers are safe."""
    array = temporaries.take((device, shape, dtype))
    if array is None:
        refuse_oversized("An array", shape, dtype, device)
        array = Array(aligned_zeros(shape, dtype))
        array.initialize(device)
    return array


def return_temporary(device: Device, array: Array) -> None:
    temporaries.put((device, array.shape, array.dtype), array)


def clear_cache() -> None:
    """Free the units and temporaries that are kept for later calls."""
    with lock:
        layers.clear()
        temporaries.clear()
