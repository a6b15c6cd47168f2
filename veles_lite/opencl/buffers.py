"""Mirrors, which keep an Array's host memory and its OpenCL buffer consistent.

To *map* a buffer is to hand its contents to the host, and to *unmap* it is to hand them back to the device.

A `SharedMirror` serves devices that use the host's memory, and a `CopiedMirror` those with their own. An
`InPlaceMirror` is a `SharedMirror` for PoCL on a CPU, which needs no commands to map a buffer.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pyopencl as cl

from veles_lite.error import BadFormatError
from veles_lite.memory import aligned_bytes
from veles_lite.support.arithmetic import round_up

if TYPE_CHECKING:
    from veles_lite.backends import Device, OpenCLDevice

_PAGE_BYTES, _CACHE_LINE_BYTES = 4096, 64


class Mirror:
    """A buffer on the device and its host array. At any time, one of the two sides owns the contents.

    While the host owns them, `mapped` is a view of `host`, and `writing` says whether that view is writable.
    While the device owns them, `mapped` is None.
    """

    buffer: Any

    def __init__(self, device: OpenCLDevice, host: np.ndarray) -> None:
        self.device = device
        self.host = host
        self.mapped: np.ndarray | None = None
        self.writing = False
        self._regions: dict[tuple[int, int], Any] = {}

    def region(self, start: int, nbytes: int) -> Any:
        """Return the buffer for a range of bytes: the whole buffer, or else a sub-buffer, which is cached.

        Do not give a kernel two regions that overlap if it writes to either. OpenCL leaves that undefined.
        """
        if nbytes == self.host.nbytes:
            return self.buffer
        if (start, nbytes) not in self._regions:
            if start % self.device.alignment:
                raise BadFormatError(
                    f"A view starts at byte {start:,} of its Array, and on {self.device.name} it has to "
                    f"start at a multiple of {self.device.alignment:,} bytes."
                )
            self._regions[start, nbytes] = self.buffer.get_sub_region(start, nbytes)
        return self._regions[start, nbytes]

    def view(self) -> np.ndarray:
        """Return the current contents, and fetch them from the device if need be."""
        return self._map(writing=False, keep=True) if self.mapped is None else self.mapped

    def map_for_writing(self, keep: bool) -> None:
        """Let the host write. Unless it wants to `keep` the present contents, they are not fetched."""
        if not self.writing:
            self.unmap()
            self._map(writing=True, keep=keep)

    def unmap(self) -> None:
        """Hand the contents back to the device."""
        if self.mapped is not None:
            self.mapped.flags.writeable = False  # A view that the caller kept must not be written now.
            self._release()
            self.mapped, self.writing = None, False

    def move_to_queue_of(self, device: Device) -> bool:
        """Move to the queue of `device`, behind the work queued so far. Return False for another context."""
        other: Any = device
        if getattr(other, "context", None) is not self.device.context:
            return False
        self.unmap()
        done = cl.enqueue_marker(self.device.queue)
        self.device.queue.flush()
        cl.enqueue_barrier(other.queue, wait_for=[done])
        self.device = other
        return True

    def _map(self, writing: bool, keep: bool) -> np.ndarray:
        self._acquire(writing, keep)
        self.mapped, self.writing = self.host.view(), writing
        self.mapped.flags.writeable = writing
        return self.mapped

    def _acquire(self, writing: bool, keep: bool) -> None:
        raise NotImplementedError

    def _release(self) -> None:
        raise NotImplementedError


class SharedMirror(Mirror):
    """A mirror whose buffer lies in the host array itself, so that mapping copies nothing."""

    def __init__(self, device: OpenCLDevice, host: np.ndarray) -> None:
        # An integrated GPU makes a hidden copy, unless the memory begins at a page and ends at a cache line.
        if device.kind == "CPU":
            alignment, size_multiple = device.alignment, 1
        else:
            alignment, size_multiple = max(device.alignment, _PAGE_BYTES), _CACHE_LINE_BYTES
        backing = host
        if host.ctypes.data % alignment or host.nbytes % size_multiple or not host.flags.writeable:
            backing = aligned_bytes(round_up(host.nbytes, size_multiple), max(alignment, _CACHE_LINE_BYTES))
            host, source = backing[: host.nbytes].view(host.dtype).reshape(host.shape), host
            host[...] = source
        super().__init__(device, host)
        self.buffer = cl.Buffer(
            device.context, cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR, hostbuf=backing
        )
        self._mapping: Any = None

    def __del__(self) -> None:
        # OpenCL keeps a buffer alive for the kernels queued on it, but not the host memory under it.
        if hasattr(self, "_mapping"):
            self.device.retire(self.buffer, self._mapping)

    def _acquire(self, writing: bool, keep: bool) -> None:
        flags = cl.map_flags.READ | (cl.map_flags.WRITE if writing else 0)
        self._mapping, _ = cl.enqueue_map_buffer(
            self.device.queue,
            self.buffer,
            flags if keep else cl.map_flags.WRITE_INVALIDATE_REGION,
            0,
            (self.host.nbytes,),
            np.uint8,
        )

    def _release(self) -> None:
        self._mapping.base.release(self.device.queue)
        self._mapping = None


class InPlaceMirror(SharedMirror):
    """A mirror for a runtime whose kernels use the host array itself, so the host only has to wait for them.

    A command that maps a buffer costs a round trip to a worker thread, and waiting on an idle queue does not.
    """

    def _acquire(self, writing: bool, keep: bool) -> None:
        self.device.queue.finish()

    def _release(self) -> None:
        pass


class CopiedMirror(Mirror):
    """A mirror for a device with memory of its own, whose contents are copied to and fro."""

    def __init__(self, device: OpenCLDevice, host: np.ndarray) -> None:
        super().__init__(device, host if host.flags.writeable else host.copy())
        self.buffer = cl.Buffer(
            device.context, cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR, hostbuf=host
        )
        self._upload: Any = None

    def _acquire(self, writing: bool, keep: bool) -> None:
        if keep:
            cl.enqueue_copy(self.device.queue, self.host, self.buffer)
        elif self._upload is not None:
            self._upload.wait()  # The last upload may still be reading the memory that the host will write.
        self._upload = None

    def _release(self) -> None:
        if self.writing:
            self._upload = cl.enqueue_copy(self.device.queue, self.buffer, self.host, is_blocking=False)
