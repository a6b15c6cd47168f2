"""Repeats a fixed sequence of launches without running the Python code that chose them."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from veles_lite.backends import OpenCLDevice
    from veles_lite.kernels import Kernel


class Replay:
    """A faster stand-in for `work`, a function that only launches kernels, and always the same ones.

    The first call of `work` may launch more, for example to pack filters, so the second call is recorded.
    Later calls only queue the recorded kernels again, with the same arguments, and joined into one launch if
    the device allows that. So no other code may bind those kernels or write their Arrays. A replay does not
    raise the Arrays' versions.
    """

    def __init__(self, work: Callable[[], object], device: OpenCLDevice) -> None:
        import pyopencl as cl

        self._work, self._device, self._enqueue = work, device, cl.enqueue_nd_range_kernel
        self._calls = 0
        #: Once the work is recorded, each of these is a kernel, or the records of several for the chain.
        self._launches: list[Kernel | bytes] | None = None
        #: The buffers that those records point into.
        self._buffers: list[object] = []

    def __call__(self) -> None:
        device = self._device
        if self._launches is not None and device.on_launch is None:
            for launch in self._launches:
                if not isinstance(launch, bytes):
                    self._enqueue(device.queue, launch.handle, launch.global_size, launch.local_size)
                elif device.chain is not None:
                    device.chain.add(device, launch)
            return
        if self._calls == 1:
            self._record()
        else:
            self._work()
        self._calls += 1

    def _record(self) -> None:
        if self._device.chain is not None:
            self._device.sync()  # PoCL may still be compiling the kernels of the first call.
        kernels: list[Kernel] = []
        self._device.recordings[threading.get_ident()] = kernels
        try:
            self._work()
        finally:
            del self._device.recordings[threading.get_ident()]
        # A kernel that was launched twice has only its last arguments, so such work is never replayed.
        if len(set(kernels)) != len(kernels):
            return
        launches: list[Kernel | bytes] = []
        for kernel in kernels:
            if self._device.chain is None or (record := kernel.record()) is None:
                launches.append(kernel)
                continue
            self._buffers += record.buffers
            if launches and isinstance(launches[-1], bytes):
                launches[-1] += record.data
            else:
                launches.append(bytes(record.data))
        self._launches = launches
