"""Sums and gathers over MPI.

A blocking MPI call keeps a core busy, and hangs if another process never makes the matching call. So every
operation here is a non-blocking collective that is polled. While it polls, a process also reads the others'
messages, which tell it if one has exited or is waiting for a different collective.
"""

from __future__ import annotations

import atexit
import contextlib
import math
import os
import pickle
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from veles_lite.distributable import Peers
from veles_lite.distributed.heartbeat import Heartbeat
from veles_lite.distributed.launcher import Launch
from veles_lite.error import ConfigError, GraphError, MissingExtraError
from veles_lite.support.extras import import_extra

#: A wait spins for this long. Then it sleeps between polls, for longer the longer it has waited.
_SPIN_SECONDS = 0.02
_SHORTEST_SLEEP, _LONGEST_SLEEP = 5e-5, 5e-3
#: Before an abort, the launcher needs time to pass our output on. After a cut link, the other processes also
#: need time to notice it.
_SECONDS_TO_RELAY_OUTPUT, _SECONDS_FOR_ALL_TO_NOTICE = 0.3, 3.0
#: After waiting this long, a process tells the others what it waits for.
_SECONDS_BEFORE_REPORTING_A_STALL = 1.0
# MPI matches the collectives of a communicator only by their order. Each kind has a communicator of its own,
# called its channel here. So background sums may start at any time, and processes that are out of step cannot
# mix up their data.
_CHANNELS = _SUM, _GATHER, _BACKGROUND, _CHECK = range(4)
_yield_core = getattr(os, "sched_yield", lambda: None)


class PeerFailed(BaseException):
    """Another process has failed, and will say why. ``except Exception`` must not catch this."""


class ExitNotice(NamedTuple):
    """The message that a process sends to the others as it exits."""

    #: The exit code that the process asks for, or None if it only follows another's failure.
    code: int | None
    #: How many collectives the process has started on each channel.
    started: tuple[int, ...]
    has_open_collectives: bool


class Stall(NamedTuple):
    """The message of a process that has waited long, which names the collective that it waits for."""

    channel: int
    number: int
    #: How many collectives the process has started on each channel.
    started: tuple[int, ...]


class Collective(NamedTuple):
    """A collective operation that has been started. It is the `number`-th on its channel, counted from 1."""

    request: Any
    channel: int
    number: int


class MPIPeers(Peers):
    """All processes that the launcher has started, connected by MPI."""

    def __init__(self, launch: Launch) -> None:
        self._mpi = _start_mpi()
        world = self._mpi.COMM_WORLD
        self.rank, self.size, self.host = world.rank, world.size, self._mpi.Get_processor_name()
        if self.size != launch.size:
            library = " ".join(self._mpi.Get_library_version().splitlines()[0].split())
            raise ConfigError(
                f"{launch.size} processes were launched, but MPI ({library}) joins {self.size}. Use the "
                "mpiexec of that library, or srun with a fitting --mpi. For separate runs, set "
                "VELES_LITE_MPI=0."
            )
        #: Whether this process shares its cores with others of the launch.
        self.is_crowded = False
        self._channels, self._messages = [world.Dup() for _ in _CHANNELS], world.Dup()
        self._started = [0 for _ in _CHANNELS]
        # A request keeps its buffers alive, which MPI needs even after an error has ended the wait.
        self._open_requests: dict[tuple[int, int], Any] = {}
        self._exit_notices: dict[int, ExitNotice] = {}
        self._stalls: dict[int, Stall] = {}
        self._reported_stall: Stall | None = None
        self._sent: list[Any] = []
        self._heartbeat = Heartbeat(self._mpi)

    def sum(self, values: np.ndarray) -> None:
        self.wait(self._start(_SUM, "Iallreduce", self._mpi.IN_PLACE, values))

    def gather(self, value: Any) -> list[Any]:
        return self._gather(_GATHER, value)

    def gather_to_check(self, value: Any) -> list[Any]:
        """Gather as `gather` does, but on the channel that is reserved for comparing parameters."""
        return self._gather(_CHECK, value)

    def start_sum(self, values: np.ndarray) -> Collective:
        """Begin to sum `values` in place. The result is expected to have the same bits in all processes."""
        return self._start(_BACKGROUND, "Iallreduce", self._mpi.IN_PLACE, values)

    def is_done(self, collective: Collective) -> bool:
        """Whether `collective` has ended. The call also lets MPI make progress on the other collectives."""
        if done := collective.request.Test():
            self._open_requests.pop((collective.channel, collective.number), None)
        return done

    def wait(self, collective: Collective) -> None:
        """Wait for `collective`, or raise if some process will never take part in it."""
        self._poll(
            lambda: self.is_done(collective), lambda waited: self._raise_if_never_done(collective, waited)
        )

    def leave(self, code: int | None, timeout_for: Callable[[int], float]) -> dict[int, ExitNotice]:
        """Tell the others that this process exits with `code`, and return all exit notices by rank.

        Once a process has failed, the wait for the others lasts ``timeout_for(its code)`` seconds at most.
        """
        self._exit_notices[self.rank] = ExitNotice(code, tuple(self._started), bool(self._open_requests))
        self._send_to_others(self._exit_notices[self.rank])
        deadline = math.inf

        def check_contact(waited: float) -> None:
            if code == 0:  # After a failure, the deadline ends the wait.
                self._heartbeat.require_contact()

        def is_over() -> bool:
            nonlocal deadline
            self._read_messages()
            for failure in filter(None, (notice.code for notice in self._exit_notices.values())):
                deadline = min(deadline, time.monotonic() + timeout_for(failure))
            has_all_notices = len(self._exit_notices) == self.size and self._mpi.Request.Testall(self._sent)
            return has_all_notices or time.monotonic() > deadline

        try:
            self._poll(is_over, check_contact)
        finally:
            self._heartbeat.stop()
        return dict(sorted(self._exit_notices.items()))

    def end_all_at_exit(self, code: int) -> None:
        """Have the launcher stop every process, once this one has printed its error and exits."""

        def abort() -> None:
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(OSError, ValueError):
                    stream.flush()
            time.sleep(_SECONDS_FOR_ALL_TO_NOTICE if self._heartbeat.is_lost else _SECONDS_TO_RELAY_OUTPUT)
            self._mpi.COMM_WORLD.Abort(code)

        atexit.register(abort)

    def _gather(self, channel: int, value: Any) -> list[Any]:
        """Exchange the sizes of the pickled values first, and then the pickles themselves."""
        pickled, sizes = pickle.dumps(value, pickle.HIGHEST_PROTOCOL), np.empty(self.size, np.int64)
        self.wait(self._start(channel, "Iallgather", np.array([len(pickled)], np.int64), sizes))
        joined, ends = bytearray(sizes.sum()), sizes.cumsum()
        self.wait(self._start(channel, "Iallgatherv", pickled, [joined, sizes.tolist(), self._mpi.BYTE]))
        view = memoryview(joined)
        return [pickle.loads(view[end - size : end]) for size, end in zip(sizes, ends, strict=True)]

    def _start(self, channel: int, operation: str, *buffers: Any) -> Collective:
        request = getattr(self._channels[channel], operation)(*buffers)
        number = self._started[channel] = self._started[channel] + 1
        self._open_requests[channel, number] = request, buffers
        return Collective(request, channel, number)

    def _poll(self, is_over: Callable[[], bool], before_sleep: Callable[[float], None]) -> None:
        """Wait until ``is_over()``. `before_sleep` is given the seconds so far, and may raise."""
        began = time.perf_counter()
        while not is_over():
            waited = time.perf_counter() - began
            if waited < (_SHORTEST_SLEEP if self.is_crowded else _SPIN_SECONDS):
                _yield_core()
            else:
                before_sleep(waited)
                time.sleep(min(max(waited / 50, _SHORTEST_SLEEP), _LONGEST_SLEEP))

    def _send_to_others(self, message_body: ExitNotice | Stall) -> None:
        self._sent = [request for request in self._sent if not request.Test()]
        self._sent += [
            self._messages.isend(message_body, rank) for rank in range(self.size) if rank != self.rank
        ]

    def _read_messages(self) -> None:
        status = self._mpi.Status()
        while (message := self._messages.improbe(status=status)) is not None:
            if isinstance(message_body := message.recv(), ExitNotice):
                self._exit_notices[status.source] = message_body
            else:
                self._stalls[status.source] = message_body

    def _raise_if_never_done(self, collective: Collective, waited: float) -> None:
        """Raise if another process will never join `collective`: it has exited, is stuck, or is cut off."""
        self._read_messages()
        own = Stall(collective.channel, collective.number, tuple(self._started))
        if waited > _SECONDS_BEFORE_REPORTING_A_STALL and own != self._reported_stall:
            self._reported_stall = own
            self._send_to_others(own)
        for rank, notice in self._exit_notices.items():
            if notice.started[own.channel] < own.number:
                if notice.code != 0:
                    raise PeerFailed(f"The process of rank {rank} has failed.")
                raise self._out_of_step(rank)
        for rank, other in self._stalls.items():
            # This is a deadlock: each of the two waits for a collective that the other has not started.
            if other.started[own.channel] < own.number and own.started[other.channel] < other.number:
                raise self._out_of_step(rank)
        self._heartbeat.require_contact()

    def _out_of_step(self, rank: int) -> GraphError:
        low, high = sorted((self.rank, rank))
        return GraphError(
            f"The processes of rank {low} and {high} are out of step. All must run the same units, and call "
            "their peers alike: let nothing that differs between them, such as a clock, steer the workflow."
        )


def _start_mpi() -> Any:
    purpose = "Training under an MPI launcher"
    import_extra("threadpoolctl", "mpi", purpose)
    try:
        return import_extra("mpi4py.MPI", "mpi", purpose)
    except RuntimeError as error:  # mpi4py is installed, and finds no library.
        cause = str(error).splitlines()[0]
        raise MissingExtraError(
            f"{purpose} needs an MPI library ({cause}). Install one with: pip install mpich"
        ) from error
