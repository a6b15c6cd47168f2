"""A ring of batch buffers that background threads fill while the device computes."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from veles_lite.distributable import Peers
from veles_lite.loader.formats.dataset import Samples
from veles_lite.loader.pipeline.operation import State
from veles_lite.loader.pipeline.stages import HostStages, Step, allocate
from veles_lite.loader.schedule import TRAIN, Position, Schedule


class Slot:
    """The host buffers in which one batch is read and taken through the host's operations.

    If a `pinned` buffer is given, the finished batch is left in it.
    """

    def __init__(
        self, samples: Samples, state: State, steps: Sequence[Step], pinned: np.ndarray | None = None
    ) -> None:
        self._samples, self._stages, self._is_pinned = samples, HostStages(steps), pinned is not None
        self._compact = allocate(steps[-1].result if steps else state) if pinned is None else pinned
        self._raw = allocate(state) if steps else self._compact
        #: The event of the upload that reads this slot. The slot may be refilled only after that has
        #: finished.
        self.upload: Any = None

    def fill(self, indices: np.ndarray, position: Position) -> np.ndarray:
        """Read these samples, apply the host's operations, and return the batch as a contiguous array."""
        if self.upload is not None:
            self.upload.wait()
            self.upload = None
        raw = self._raw[: len(indices)]
        self._samples.read(indices, raw)
        batch = self._stages(raw, indices, position.epoch, position.kind == TRAIN)
        if not batch.flags.c_contiguous or (self._is_pinned and self._raw is not self._compact):
            self._compact[: len(batch)] = batch
            return self._compact[: len(batch)]
        return batch


class Ring:
    """A ring of slots, which returns the batch at any position and prefetches the following ones."""

    def __init__(self, make_slot: Callable[[], Slot], schedule: Schedule, threads: int) -> None:
        self._schedule, self._threads = schedule, threads
        # Each thread fills a slot. One more is ready, one is in use, and one may still be uploading.
        self._free = deque(make_slot() for _ in range(threads + 3 if threads else 1))
        self._pending: deque[tuple[Position, Slot, Future[np.ndarray]]] = deque()
        self._pool: ThreadPoolExecutor | None = None

    def take(self, position: Position, peers: Peers) -> tuple[Slot, np.ndarray]:
        """Return a slot and the batch in it. Both are valid until the next call."""
        if not self._threads:
            return self._free[0], self._free[0].fill(self._schedule.indices(position, peers), position)
        if self._pending and self._pending[0][0] != position:
            self.stop()
        self._pool = self._pool or ThreadPoolExecutor(self._threads, "veles_lite.loader")
        while self._free:
            ahead = self._schedule.next_of_kind(self._pending[-1][0]) if self._pending else position
            slot, indices = self._free.popleft(), self._schedule.indices(ahead, peers)
            self._pending.append((ahead, slot, self._pool.submit(slot.fill, indices, ahead)))
        _, slot, filled = self._pending.popleft()
        self._free.append(slot)
        return slot, filled.result()

    def stop(self) -> None:
        """End the threads and discard the prefetched batches. The next `take` starts the threads again."""
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)
            self._pool = None
        self._free.extend(slot for _, slot, _ in self._pending)
        self._pending.clear()
