"""Aids for the whole process: keeping a Ctrl-C from being lost, and managing its memory."""

from __future__ import annotations

import _thread
import atexit
import contextlib
import ctypes
import functools
import gc
import sys
import threading
from types import TracebackType

#: The delay lets the finalizer end first. If the interrupt lands in another finalizer, it is sent again.
_DELAY_SECONDS = 0.02
#: Python looks for garbage cycles each time that this many more objects exist. Its default is 700 or 2,000.
_OBJECTS_BETWEEN_COLLECTIONS = 100_000
#: These tracebacks keep alive the memory that a finalizer did not get to retire, as kernels may still use it.
_interrupted_finalizers: list[TracebackType | None] = []


@functools.cache
def resend_lost_interrupts() -> None:
    """Send a Ctrl-C again if it arrives in a finalizer, where Python would only print it and carry on."""
    previous_hook = sys.unraisablehook

    def resend(lost: sys.UnraisableHookArgs) -> None:
        if not issubclass(lost.exc_type, KeyboardInterrupt) or sys.is_finalizing():
            previous_hook(lost)
            return
        _interrupted_finalizers.append(lost.exc_traceback)
        timer = threading.Timer(_DELAY_SECONDS, _thread.interrupt_main)
        timer.daemon = True
        timer.start()

    sys.unraisablehook = resend


def collect_garbage_seldom() -> None:
    """Look for garbage cycles seldom, and not at exit. That spares a tenth of a short process."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)


def release_free_memory() -> None:
    """Have glibc return the free parts of its heap to the system. Other C libraries are left alone."""
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
