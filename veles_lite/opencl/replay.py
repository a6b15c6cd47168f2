"""Repeats a fixed sequence of launches without running the Python code that chose them."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from veles_lite.backends import OpenCLDevice
    from veles_lite.kernels import Kernel


class Replay:
    """A faster stand-in for `work`, a function that only launches kernels, and always the same ones.

    The first call of `work` may launch more, for example to pack filters, so the second call is recorded.
    Later calls only queue the recorded kernels again, with the arguments that are still bound to them. So no
    other code may bind those kernels or write their Arrays. A replay does not raise the Arrays' versions.
    """

    def __init__(self, work: Callable[[], object], device: OpenCLDevice) -> None:
        import pyopencl as cl

        self._work, self._device, self._enqueue = work, device, cl.enqueue_nd_range_kernel
        self._calls = 0
        #: The OpenCL kernel, the global size and the local size of each launch, once they are recorded.
        self._launches: list[tuple[Any, ...]] | None = None

    def __call__(self) -> None:
        if self._launches is not None and self._device.on_launch is None:
            enqueue, queue = self._enqueue, self._device.queue
            for handle, global_size, local_size in self._launches:
                enqueue(queue, handle, global_size, local_size)
            return
        if self._calls == 1:
            self._record()
        else:
            self._work()
        self._calls += 1

    def _record(self) -> None:
        kernels: list[Kernel] = []
        self._device.recordings[threading.get_ident()] = kernels
        try:
            self._work()
        finally:
            del self._device.recordings[threading.get_ident()]
        # A kernel that was launched twice has only its last arguments, so such work is never replayed.
        if len(set(kernels)) == len(kernels):
            self._launches = [(each.handle, each.global_size, each.local_size) for each in kernels]
