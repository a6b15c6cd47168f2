"""Keeps Ctrl-C out of Optuna's bookkeeping, where it would lose a finished trial and end in a traceback."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator


class Interrupts:
    """Within `held`, a first Ctrl-C waits for the next `allowed` or `deliver`. A second one does not."""

    def __init__(self) -> None:
        self._is_allowed = self._is_waiting = False

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        is_main = threading.current_thread() is threading.main_thread()
        with contextlib.ExitStack() as undo:
            if is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                undo.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, self._receive))
            yield

    @contextlib.contextmanager
    def allowed(self) -> Iterator[None]:
        self._is_allowed = True
        try:
            self.deliver()
            yield
        finally:
            self._is_allowed = False

    def deliver(self) -> None:
        if self._is_waiting:
            self._is_waiting = False
            raise KeyboardInterrupt

    def _receive(self, number: int, frame: object) -> None:
        is_urgent, self._is_waiting = self._is_allowed or self._is_waiting, True
        if is_urgent:
            self.deliver()
