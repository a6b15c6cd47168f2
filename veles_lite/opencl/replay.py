"""Repeats a fixed sequence of launches without running the Python code that chose them."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from veles_lite.opencl.chains import Chainer, Launch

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
        self._chainer = Chainer(device) if Chainer.is_possible(device) else None
        self._launches: list[Launch] | None = None

    def __call__(self) -> None:
        if self._launches is not None and self._device.on_launch is None:
            enqueue, queue = self._enqueue, self._device.queue
            for handle, global_size, local_size, _ in self._launches:
                enqueue(queue, handle, global_size, local_size)
            return
        if self._calls == 1:
            self._record()
        else:
            self._work()
        if self._calls == 0 and self._chainer is not None:
            self._chainer.finish_compiling()
        self._calls += 1

    def _record(self) -> None:
        if self._chainer is not None:
            self._device.sync()  # PoCL may still be compiling the kernels of the first call.
        kernels: list[Kernel] = []
        self._device.recordings[threading.get_ident()] = kernels
        try:
            self._work()
        finally:
            del self._device.recordings[threading.get_ident()]
        # A kernel that was launched twice has only its last arguments, so such work is never replayed.
        if len(set(kernels)) == len(kernels):
            self._launches = self._chainer.join(kernels) if self._chainer else list(map(Launch.of, kernels))
