"""Gathers the samples of all waiting requests into batches."""

from __future__ import annotations

import dataclasses
import itertools
import logging
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future

import numpy as np

from veles_lite.backends import Device
from veles_lite.prediction import Model
from veles_lite.snapshots.container import Snapshot
from veles_lite.support.process import release_free_memory
from veles_lite.support.text import listed
from veles_lite.workflow import Workflow

#: Each batch size is this many times the next smaller one.
_SIZE_RATIO = 4
#: The first run of a size packs the weights and the second records the launches, so more are timed.
_REHEARSALS = 4
_STOPPED = "The server has stopped."


@dataclasses.dataclass(eq=False)
class _Job:
    """The samples of one call of `submit`, which may be spread over several batches."""

    count: int
    answers: list[np.ndarray] = dataclasses.field(default_factory=list)
    done: Future[np.ndarray] = dataclasses.field(default_factory=Future)


def load_batches(members: list[tuple[Snapshot, Workflow | None]], device: Device, largest: int) -> Batches:
    """Build the model for batches of `largest` samples and for smaller ones, and time each size.

    The list `members` is emptied, so that the snapshots' copy of the weights can be freed.
    """
    sizes = sorted({max(1, largest // _SIZE_RATIO**power) for power in range(largest.bit_length())})
    logging.getLogger("veles_lite").info("Building the net for batches of %s.", listed(list(map(str, sizes))))
    model = Model(members, device, largest, sizes[:-1])
    members.clear()
    for member in model.members:
        member.release_snapshot()
    release_free_memory()
    return Batches(model, {size: _rehearse(model, size) for size in sizes})


class Batches:
    """The queue of samples that wait for `model`. `seconds` is the time that each of its batch sizes takes.

    A short batch costs as much as a full one, which is why there are several sizes. No sample waits for a
    batch to fill: a batch is made of what arrived while the last one was computed.
    """

    def __init__(self, model: Model, seconds: Mapping[int, float]) -> None:
        self.model, self._seconds, self._largest = model, seconds, max(seconds)
        self._waiting: deque[tuple[_Job, np.ndarray]] = deque()
        self._change, self._is_closed = threading.Condition(), False

    def submit(self, samples: Sequence[np.ndarray] | np.ndarray) -> Future[np.ndarray]:
        """Queue `samples` and return their future answers. They must be checked, or one could fail others."""
        job = _Job(len(samples))
        job.done.set_running_or_notify_cancel()  # From now on, nobody can cancel it while it is computed.
        with self._change:
            if self._is_closed:
                raise RuntimeError(_STOPPED)
            self._waiting.extend((job, sample) for sample in samples)
            self._change.notify()
        return job.done

    def close(self) -> None:
        """Make `work` return, and refuse further samples."""
        with self._change:
            self._is_closed = True
            self._change.notify()

    def work(self) -> None:
        """Compute batches until `close`. Jobs that still wait then fail, so that their threads end."""
        try:
            while self._wait():
                self._compute(*self._next_batch())
        finally:
            self.close()
            _fail([job for job, _ in self._waiting], RuntimeError(_STOPPED))

    def _wait(self) -> bool:
        with self._change:
            while not (self._waiting or self._is_closed):
                self._change.wait(1)  # On Windows, a signal cannot end a wait without a timeout.
            return not self._is_closed

    def _next_batch(self) -> tuple[int, list[tuple[_Job, np.ndarray]]]:
        """Return the batch size that answers the most waiting samples per second, and those samples."""
        with self._change:
            first = itertools.islice(self._waiting, self._largest)
            _, same_kind = next(itertools.groupby(first, lambda entry: (entry[1].shape, entry[1].dtype)))
            alike = len(list(same_kind))
            size = max(self._seconds, key=lambda each: min(alike, each) / self._seconds[each])
            return size, [self._waiting.popleft() for _ in range(min(alike, size))]

    def _compute(self, size: int, batch: list[tuple[_Job, np.ndarray]]) -> None:
        jobs, samples = zip(*batch, strict=True)
        try:
            answers = self.model.answer(np.stack(samples), "sample {} of a batch".format, size)
        except Exception as error:  # The device or a user's unit has failed, and the server goes on.
            _fail(jobs, error)
            return
        for job, answer in zip(jobs, answers, strict=True):
            job.answers.append(answer)
            if len(job.answers) == job.count:
                job.done.set_result(np.stack(job.answers))
                job.answers.clear()


def _fail(jobs: Sequence[_Job], error: Exception) -> None:
    for job in {job for job in jobs if not job.done.done()}:
        job.done.set_exception(error)


def _rehearse(model: Model, size: int) -> float:
    """Run every kernel that a batch of `size` may need, and return the seconds that such a batch takes."""
    times = []
    for preprocessing in filter(None, (*model.preprocessings, model.members[0].for_tensors)):
        samples = np.zeros((size, *preprocessing.raw_shape), preprocessing.raw_state(size).dtype)
        for _ in range(_REHEARSALS):
            started = time.perf_counter()
            model.answer(samples, "a sample of zeros".format, size)
            times.append(time.perf_counter() - started)
    return min(times)
