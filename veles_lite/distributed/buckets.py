"""Sums gradients over all processes (an all-reduce), a bucket at a time, while the backward pass goes on.

A bucket is a unit that is linked in after some gradient units. Mapping their Arrays would wait for the
device's whole queue, so a bucket only queues copies into its own host buffer, and the host goes on to queue
the rest of the pass. By the last bucket the host has nothing left to queue. It starts each bucket's sum as
soon as its copies have arrived, while the device still works on the gradients of the earlier layers.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from veles_lite.distributed.mpi import Collective, MPIPeers
from veles_lite.memory import Array
from veles_lite.units import Unit
from veles_lite.workflow import Workflow
from veles_lite.znicz.training.evaluator_base import EvaluatorBase

#: A bucket closes once it holds this much. Smaller messages would pay more for latency than for bytes.
BUCKET_BYTES = 1 << 20
#: MPI makes progress only inside its calls, so a process that waits for the device calls it this often.
_SECONDS_BETWEEN_MPI_POLLS = 2e-4


class Summand(NamedTuple):
    """An Array that is to be summed over all processes, and the unit that writes it."""

    writer: Unit
    array: Array


def fill_buckets(summands: Sequence[Summand]) -> list[list[Summand]]:
    """Group `summands`, in their order, into buckets of one dtype and of about `BUCKET_BYTES` each."""
    buckets: list[list[Summand]] = []
    for summand in summands:
        if not buckets or not _fits(summand, buckets[-1]):
            buckets.append([])
        buckets[-1].append(summand)
    return buckets


def _fits(summand: Summand, bucket: list[Summand]) -> bool:
    """Whether `summand` may join `bucket`. A full bucket still takes the other Arrays of its last writer."""
    if summand.array.dtype != bucket[0].array.dtype:
        return False
    return summand.writer is bucket[-1].writer or sum(each.array.nbytes for each in bucket) < BUCKET_BYTES


class Bucket(Unit):
    """A unit that starts to sum, over all processes, the arrays that other units have just written.

    `series` is a list that consecutive buckets share, and each adds itself to it. Their all-reduces may be
    in flight together. Once the last bucket has run, the Arrays of the whole series hold their sums.
    """

    view_group = "TRAINER"

    def __init__(
        self, workflow: Workflow | None, *, summands: Sequence[Summand], series: list[Bucket], **kwargs: Any
    ) -> None:
        super().__init__(workflow, **kwargs)
        self.summands, self.series = list(summands), series
        series.append(self)
        #: The evaluators that exchange their scores after the sums, when the processes are in step anyway.
        self.evaluators: list[EvaluatorBase] = []

    def init_unpickled(self) -> None:
        super().init_unpickled()
        #: The Arrays that are being summed in this step, each with its part of the host buffer.
        self._pending_: list[tuple[Array, np.ndarray]] = []
        # These are the events of the copies to the host and back. Dropping an event waits for its copy, so
        # they are kept until the copies have surely ended.
        self._download_events_: list[Any] = []
        self._upload_events_: list[Any] = []
        self._sum_: Collective | None = None

    def initialize(self, **kwargs: Any) -> bool | None:
        if not all(writer.is_initialized for writer, _ in self.summands):
            return True  # The workflow calls again later.
        sizes = [array.size for _, array in self.summands]
        self._buffer_ = np.zeros(sum(sizes), self.summands[0].array.dtype)
        self._parts_ = np.split(self._buffer_, np.cumsum(sizes)[:-1])
        self._last_run_calls_ = [writer.run_calls for writer, _ in self.summands]
        return None

    def run(self) -> None:
        if self.peers.size == 1:
            return
        self._start_download()
        pending = [bucket for bucket in self.series if bucket._pending_]
        if self is self.series[-1]:
            self._finish_series(pending)
            for evaluator in self.evaluators:
                evaluator.fetch_records()
            return
        for bucket in pending:
            if bucket._sum_ is not None:
                self._mpi.is_done(bucket._sum_)  # The call lets MPI make progress.
            elif bucket.is_downloaded():
                bucket.start_sum()
            else:  # Later buckets must wait, since sums have to start in the same order in all processes.
                break

    @property
    def _mpi(self) -> MPIPeers:
        return self.peers  # type: ignore[return-value]

    def _start_download(self) -> None:
        """Start to copy into the host buffer the Arrays whose writers have run since the last step."""
        # A writer that a gate has skipped still holds the last sum, which must not be summed again.
        calls = [writer.run_calls for writer, _ in self.summands]
        rows = zip(self.summands, self._parts_, calls, self._last_run_calls_, strict=True)
        self._pending_ = [(array, part) for (_, array), part, now, before in rows if now != before]
        self._last_run_calls_, self._sum_ = calls, None
        if len(self._pending_) < len(self.summands):
            self._upload_events_ = []  # This waits for the uploads, which read the buffer.
            self._buffer_[:] = 0
        self._download_events_ = _queue_copies(self._pending_, to_host=True)

    def is_downloaded(self) -> bool:
        """Whether all copies into this bucket's host buffer have ended."""
        return all(event.command_execution_status <= 0 for event in self._download_events_)

    def start_sum(self) -> None:
        """Wait for the copies into the host buffer, and start to sum the buffer over all processes."""
        for event in self._download_events_:
            event.wait()
        self._sum_ = self._mpi.start_sum(self._buffer_)

    def _finish_series(self, pending: list[Bucket]) -> None:
        """Start the remaining sums in order, wait for all, and queue the copies back to the device."""
        started_sums: list[Collective] = []
        for bucket in pending:
            if bucket._sum_ is None:
                while not all(map(self._mpi.is_done, started_sums)) and not bucket.is_downloaded():
                    time.sleep(_SECONDS_BETWEEN_MPI_POLLS)
                bucket.start_sum()
            assert bucket._sum_ is not None
            started_sums.append(bucket._sum_)
        for bucket, started_sum in zip(pending, started_sums, strict=True):
            self._mpi.wait(started_sum)
            bucket._upload_events_, bucket._pending_ = _queue_copies(bucket._pending_, to_host=False), []


def _queue_copies(pairs: list[tuple[Array, np.ndarray]], to_host: bool) -> list[Any]:
    """Copy between Arrays and their parts of a host buffer, and return the events of the queued copies."""
    events, queues = [], set()
    for array, part in pairs:
        if array.device is not None:
            import pyopencl as cl

            array.unmap()
            target, source = (part, array.devmem) if to_host else (array.devmem, part)
            events.append(cl.enqueue_copy(array.device.queue, target, source, is_blocking=False))
            queues.add(array.device.queue)
        elif to_host:
            part[:] = array.plain
        else:
            array.assign(part.reshape(array.shape))
    for queue in queues:
        queue.flush()
    return events
