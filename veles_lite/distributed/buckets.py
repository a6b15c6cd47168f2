"""Sums gradients over all processes, a bucket at a time, while the backward pass goes on.

Mapping an Array would wait for the device's whole queue. So a bucket only queues copies into its own host
buffer, and the host goes on to queue the rest of the pass. The last bucket then has time to drive MPI: it
starts each sum as that bucket's copies arrive, while the device works on the layers below.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from veles_lite.distributed.mpi import Collective
from veles_lite.memory import Array
from veles_lite.units import Unit
from veles_lite.workflow import Workflow
from veles_lite.znicz.training.evaluator_base import EvaluatorBase

#: A bucket closes once it holds this much. Smaller messages would pay more for latency than for bytes.
BUCKET_BYTES = 1 << 20
#: MPI makes progress only inside its calls, so a process that waits for the device calls it this often.
_SECONDS_BETWEEN_PUSHES = 2e-4

#: An array to be summed, with the unit that writes it.
Item = tuple[Unit, Array]


def fill_buckets(items: Sequence[Item]) -> list[list[Item]]:
    """Group `items`, in their order, into buckets of one dtype and of about `BUCKET_BYTES` each."""
    buckets: list[list[Item]] = []
    for unit, array in items:
        held = [other for _, other in buckets[-1]] if buckets else []
        is_full = sum(other.nbytes for other in held) >= BUCKET_BYTES and buckets[-1][-1][0] is not unit
        if not held or is_full or held[0].dtype != array.dtype:
            buckets.append([])
        buckets[-1].append((unit, array))
    return buckets


class Bucket(Unit):
    """A unit that starts to sum, over all processes, the arrays that other units have just written.

    `series` lists the buckets that are under way together. When the last one has run, all sums are in place.
    """

    view_group = "TRAINER"

    def __init__(
        self, workflow: Workflow | None, *, items: Sequence[Item], series: list[Bucket], **kwargs: Any
    ) -> None:
        super().__init__(workflow, **kwargs)
        self.items, self.series = list(items), series
        series.append(self)
        #: The evaluators that exchange their scores after the sums, when all processes are in step anyway.
        self.evaluators: list[EvaluatorBase] = []

    def init_unpickled(self) -> None:
        super().init_unpickled()
        #: The Arrays whose sums are due, each with its part of the buffer.
        self._due_: list[tuple[Array, np.ndarray]] = []
        # These are the events of the copies to the host and back. Dropping an event waits for its copy, so
        # they are kept until the copies have surely ended.
        self._arrivals_: list[Any] = []
        self._returns_: list[Any] = []
        self._sum_: Collective | None = None

    def initialize(self, **kwargs: Any) -> bool | None:
        if not all(unit.is_initialized for unit, _ in self.items):
            return True
        sizes = [array.size for _, array in self.items]
        self._buffer_ = np.zeros(sum(sizes), self.items[0][1].dtype)
        self._parts_ = np.split(self._buffer_, np.cumsum(sizes)[:-1])
        self._seen_ = [unit.run_calls for unit, _ in self.items]
        return None

    def run(self) -> None:
        if self.peers.size == 1:
            return
        self._fetch()
        pending = [bucket for bucket in self.series if bucket._due_]
        if self is self.series[-1]:
            self._finish(pending)
            for evaluator in self.evaluators:
                evaluator.fetch_records()
            return
        for bucket in pending:
            if bucket._sum_ is not None:
                self._mpi.is_done(bucket._sum_)
            elif bucket.has_arrived():
                bucket.start_sum()
            else:  # Sums must start in the same order everywhere.
                break

    @property
    def _mpi(self) -> Any:
        return self.peers

    def _fetch(self) -> None:
        """Copy, or queue copies of, the Arrays of those units that no gate has skipped."""
        calls = [unit.run_calls for unit, _ in self.items]
        rows = zip(self.items, self._parts_, calls, self._seen_, strict=True)
        self._due_ = [(array, part) for (_, array), part, now, before in rows if now != before]
        self._seen_, self._sum_ = calls, None
        if len(self._due_) < len(self.items):
            self._returns_ = []
            self._buffer_[:] = 0
        self._arrivals_ = _copy(self._due_, to_host=True)

    def has_arrived(self) -> bool:
        """Whether all copies into this bucket's host buffer have ended."""
        return all(event.command_execution_status <= 0 for event in self._arrivals_)

    def start_sum(self) -> None:
        """Wait for the copies into the host buffer, and start to sum it over all processes."""
        for event in self._arrivals_:
            event.wait()
        self._sum_ = self._mpi.start_sum(self._buffer_)

    def _finish(self, pending: list[Bucket]) -> None:
        """Start the remaining sums in order, wait for all, and queue the copies back to the device."""
        under_way: list[Collective | None] = []
        for bucket in pending:
            if bucket._sum_ is None:
                while not all(map(self._mpi.is_done, under_way)) and not bucket.has_arrived():
                    time.sleep(_SECONDS_BETWEEN_PUSHES)
                bucket.start_sum()
            under_way.append(bucket._sum_)
        for bucket in pending:
            self._mpi.wait(bucket._sum_)
            bucket._returns_, bucket._due_ = _copy(bucket._due_, to_host=False), []


def _copy(pairs: list[tuple[Array, np.ndarray]], to_host: bool) -> list[Any]:
    """Copy between Arrays and their parts of a host buffer, and return the events of the queued copies."""
    events, queues = [], set()
    for array, part in pairs:
        if array.device is not None:
            import pyopencl as cl

            array.unmap()
            ends = (part, array.devmem) if to_host else (array.devmem, part)
            events.append(cl.enqueue_copy(array.device.queue, *ends, is_blocking=False))
            queues.add(array.device.queue)
        elif to_host:
            part[:] = array.plain
        else:
            array.assign(part.reshape(array.shape))
    for queue in queues:
        queue.flush()
    return events
