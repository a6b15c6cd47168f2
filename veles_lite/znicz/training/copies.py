"""Copies of some Arrays at each step, which reach the host without making a step wait."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from veles_lite.memory import Array

_MOST_BYTES, _MOST_STEPS = 2 << 20, 128


class Copies:
    def __init__(self) -> None:
        self._room: list[np.ndarray] = []
        #: For each step so far, how many of its rows count.
        self._rows: list[int] = []
        self._events: list[Any] = []

    @property
    def is_full(self) -> bool:
        return bool(self._room) and len(self._rows) == len(self._room[0])

    def take(self, arrays: Sequence[Array], rows: int) -> None:
        if not self._room:
            steps = min(_MOST_STEPS, max(1, _MOST_BYTES // sum(array.nbytes for array in arrays)))
            self._room = [np.empty((steps, *array.shape), array.dtype) for array in arrays]
        for array, room in zip(arrays, self._room, strict=True):
            if array.device is None:
                room[len(self._rows)] = array.mem
            else:
                import pyopencl as cl

                array.unmap()
                copy = cl.enqueue_copy(
                    array.device.queue, room[len(self._rows)], array.devmem, is_blocking=False
                )
                self._events.append(copy)
        self._rows.append(rows)

    def drain(self) -> list[list[np.ndarray]]:
        """For each step the rows of each array, which are good until the next `take`."""
        while self._events:
            self._events.pop().wait()
        counts, self._rows = self._rows, []
        return [[room[step, :rows] for room in self._room] for step, rows in enumerate(counts)]
