"""Tells a process that is busy from one that cannot be reached, which MPI itself may never do."""

from __future__ import annotations

import math
import os
import threading
from typing import Any

from veles_lite.error import ConfigError, UserError

_SETTING, _USUAL_SECONDS = "VELES_LITE_MPI_SILENCE", 60
_SECONDS_BETWEEN_BEATS = 1.0
#: A probe only moves MPI on a little, so a beat that has arrived may take several probes to show.
_PROBES = 8


class ContactLost(UserError):
    """No sign of life has come from another process."""


class Heartbeat:
    """A thread that sends a beat to the next rank every second, and listens for those of the rank before."""

    def __init__(self, mpi: Any) -> None:
        self._limit = _limit()
        self._mpi, self._ring = mpi, mpi.COMM_WORLD.Dup()
        self._before, self._next = ((self._ring.rank + step) % self._ring.size for step in (-1, 1))
        #: The beats missed in a row. A clock would not do, since it also runs while a whole job is suspended.
        self._missed = 0
        self._ends = threading.Event()
        self._thread = threading.Thread(target=self._beat, name="veles_lite heartbeat", daemon=True)
        if mpi.Query_thread() == mpi.THREAD_MULTIPLE:
            self._thread.start()

    @property
    def is_lost(self) -> bool:
        return self._missed * _SECONDS_BETWEEN_BEATS >= self._limit

    def require(self) -> None:
        """Raise `ContactLost` if the rank before has been silent for too long."""
        if self.is_lost:
            raise ContactLost(
                f"The process of rank {self._ring.rank} has not heard from rank {self._before} for "
                f"{self._limit:g} seconds: the link is cut, or that host has stopped. Resume from the last "
                f"snapshot with -w. {_SETTING} sets the time."
            )

    def stop(self) -> None:
        self._ends.set()
        if self._thread.is_alive():
            self._thread.join(_SECONDS_BETWEEN_BEATS)
            self._listen()

    def _beat(self) -> None:
        sent = self._mpi.REQUEST_NULL
        while not self._ends.wait(_SECONDS_BETWEEN_BEATS):
            if sent.Test():
                sent = self._ring.Isend(b"", self._next)
            self._missed = 0 if self._listen() else self._missed + 1

    def _listen(self) -> bool:
        """Receive the beats that have arrived, and return whether there were any."""
        probes = (self._ring.Improbe(self._before) for _ in range(_PROBES))
        beats = [message.Recv(bytearray()) for message in probes if message is not None]
        return bool(beats)


def _limit() -> float:
    """Return the seconds of silence after which a process counts as lost."""
    text = os.environ.get(_SETTING, str(_USUAL_SECONDS))
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds >= 3 * _SECONDS_BETWEEN_BEATS:
        raise ConfigError(f"{_SETTING} is a number of seconds from 3 on, or inf, not {text!r}.")
    return seconds
