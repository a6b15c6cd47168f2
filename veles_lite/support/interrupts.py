"""A hook that keeps a Ctrl-C from being lost in a finalizer, where Python can only print it and carry on."""

from __future__ import annotations

import _thread
import functools
import sys
import threading
from types import TracebackType

#: The time for the finalizer to end. An interrupt that meets another finalizer is sent once more.
_DELAY_SECONDS = 0.02
#: The tracebacks of interrupted finalizers. They keep unreleased memory alive, as kernels may use it.
_cut_short: list[TracebackType | None] = []


@functools.cache
def resend_lost_interrupts() -> None:
    """Install the hook for the whole process. Other errors in finalizers are reported as before."""
    report = sys.unraisablehook

    def resend(lost: sys.UnraisableHookArgs) -> None:
        if not issubclass(lost.exc_type, KeyboardInterrupt) or sys.is_finalizing():
            report(lost)
            return
        _cut_short.append(lost.exc_traceback)
        timer = threading.Timer(_DELAY_SECONDS, _thread.interrupt_main)
        timer.daemon = True
        timer.start()

    sys.unraisablehook = resend
