"""Detects a process that cannot be reached. MPI alone may wait for it for ever, as if it were only busy."""

from __future__ import annotations

import math
import os
import threading
from typing import Any

from veles_lite.error import ConfigError, UserError

_TIMEOUT_VARIABLE, _DEFAULT_TIMEOUT_SECONDS = "VELES_LITE_MPI_SILENCE", 60
_SECONDS_BETWEEN_BEATS = 1.0
#: Each probe lets MPI make only a little progress, so a beat that has arrived may take several to show.
_PROBES = 8


class ContactLost(UserError):
    """No sign of life has come from another process."""


class Heartbeat:
    """A thread that sends a beat to the next rank every second, and listens for those of the previous rank.

    `mpi` is the module ``mpi4py.MPI``. If its library does not support threads, there is no heartbeat.
    """

    def __init__(self, mpi: Any) -> None:
        self._timeout = _timeout_from_environment()
        self._mpi, self._ring = mpi, mpi.COMM_WORLD.Dup()
        self._previous, self._next = ((self._ring.rank + step) % self._ring.size for step in (-1, 1))
        #: The beats missed in a row. A clock would not do, since it also runs while a whole job is suspended.
        self._missed = 0
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._beat, name="veles_lite heartbeat", daemon=True)
        if mpi.Query_thread() == mpi.THREAD_MULTIPLE:
            self._thread.start()

    @property
    def is_lost(self) -> bool:
        return self._missed * _SECONDS_BETWEEN_BEATS >= self._timeout

    def require_contact(self) -> None:
        """Raise `ContactLost` if the previous rank has been silent for too long."""
        if self.is_lost:
            raise ContactLost(
                f"The process of rank {self._ring.rank} has not heard from rank {self._previous} for "
                f"{self._timeout:g} seconds: the link is cut, or that host has stopped. Resume from the last "
                f"snapshot with -w. {_TIMEOUT_VARIABLE} sets the time."
            )

    def stop(self) -> None:
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join(_SECONDS_BETWEEN_BEATS)
            self._receive_beats()

    def _beat(self) -> None:
        sent = self._mpi.REQUEST_NULL
        while not self._stopping.wait(_SECONDS_BETWEEN_BEATS):
            if sent.Test():
                sent = self._ring.Isend(b"", self._next)
            self._missed = 0 if self._receive_beats() else self._missed + 1

    def _receive_beats(self) -> bool:
        """Receive the beats that have arrived, and return whether there were any."""
        probes = (self._ring.Improbe(self._previous) for _ in range(_PROBES))
        beats = [message.Recv(bytearray()) for message in probes if message is not None]
        return bool(beats)


def _timeout_from_environment() -> float:
    """Return the seconds of silence after which a process counts as lost."""
    text = os.environ.get(_TIMEOUT_VARIABLE, str(_DEFAULT_TIMEOUT_SECONDS))
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds >= 3 * _SECONDS_BETWEEN_BEATS:
        raise ConfigError(f"{_TIMEOUT_VARIABLE} is a number of seconds from 3 on, or inf, not {text!r}.")
    return seconds
