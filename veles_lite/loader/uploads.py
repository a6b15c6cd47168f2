"""Copies streamed batches from the host to the device."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable

import numpy as np
import pyopencl as cl

from veles_lite.loader.feed import Slot
from veles_lite.loader.pipeline.operation import State
from veles_lite.loader.pipeline.stages import allocate
from veles_lite.memory import Array

#: A function that launches the kernel which reads a batch from an Array, and returns its event.
ReadKernel = Callable[[Array], cl.Event]


class Uploads:
    """Uploads on the compute queue, for a device that shares the host's memory, where copies are cheap."""

    def __init__(self, state: State) -> None:
        self._state = state
        assert state.device is not None
        self._device = state.device
        self.samples = allocate(state)

    def host_buffer(self) -> np.ndarray | None:
        """Return a buffer in which a prefetch slot must leave its batch, or None if any will do."""
        return None

    def send(self, slot: Slot, batch: np.ndarray, read: ReadKernel) -> None:
        """Start to upload `batch`, and enqueue `read` after the upload."""
        if len(batch):
            slot.upload = cl.enqueue_copy(self._device.queue, self.samples.devmem, batch, is_blocking=False)
        read(self.samples)


class OverlappingUploads(Uploads):
    """Double-buffered uploads from pinned memory, on their own queue, which overlap the previous step."""

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._queue = cl.CommandQueue(self._device.context)
        self._buffers = itertools.cycle([self.samples, allocate(state)])
        #: The last kernel that read each buffer. The next upload into that buffer has to wait for it.
        self._last_reads: dict[Array, list[cl.Event]] = {}

    def host_buffer(self) -> np.ndarray:
        shape, dtype = self.samples.shape, self.samples.dtype
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR
        pinned = cl.Buffer(self._device.context, flags, math.prod(shape) * dtype.itemsize)
        access = cl.map_flags.READ | cl.map_flags.WRITE
        return cl.enqueue_map_buffer(self._queue, pinned, access, 0, shape, dtype)[0]

    def send(self, slot: Slot, batch: np.ndarray, read: ReadKernel) -> None:
        samples, compute_queue = next(self._buffers), self._device.queue
        if len(batch):
            previous_read = self._last_reads.get(samples)
            slot.upload = cl.enqueue_copy(
                self._queue, samples.devmem, batch, is_blocking=False, wait_for=previous_read
            )
            self._queue.flush()  # A queue may wait only for events that have been flushed.
            cl.enqueue_barrier(compute_queue, wait_for=[slot.upload])
        self._last_reads[samples] = [read(samples)]
        compute_queue.flush()


def uploads_for(state: State) -> Uploads:
    """Return the kind of uploads that suits the device of `state`."""
    return (Uploads if getattr(state.device, "zero_copy", False) else OverlappingUploads)(state)
