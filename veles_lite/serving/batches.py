"""Gathers the samples of all waiting requests into batches."""

from __future__ import annotations

import dataclasses
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future

import numpy as np

from veles_lite.prediction import Model

#: Between one batch size and the next.
_STEP = 4
#: The first run builds kernels, and the second records their launches.
_REHEARSALS = 4
_STOPPED = "The server has stopped."


@dataclasses.dataclass(eq=False)
class _Job:
    count: int
    answers: list[np.ndarray] = dataclasses.field(default_factory=list)
    done: Future[np.ndarray] = dataclasses.field(default_factory=Future)


class Batches:
    """A short batch costs as much as a full one, so the net is built for several sizes.

    Nothing waits for company: a batch is made of what came while the last one was computed.
    """

    def __init__(self, model_for: Callable[[int], Model], largest: int) -> None:
        sizes = {max(1, largest // _STEP**power) for power in range(largest.bit_length())}
        # The largest goes first, so that one which is too large is refused before anything is built.
        models = [model_for(size) for size in sorted(sizes, reverse=True)]
        self._seconds = {model: _rehearse(model) for model in reversed(models)}
        #: Any of them tells what the net takes and gives.
        self.model, self._largest = next(iter(self._seconds)), largest
        self._waiting: deque[tuple[_Job, np.ndarray]] = deque()
        self._change, self._is_closed = threading.Condition(), False

    def submit(self, samples: Sequence[np.ndarray] | np.ndarray) -> Future[np.ndarray]:
        """`samples` have been checked, so that none can fail the batch of others."""
        job = _Job(len(samples))
        job.done.set_running_or_notify_cancel()  # Now it cannot be cancelled under the worker's hands.
        with self._change:
            if self._is_closed:
                raise RuntimeError(_STOPPED)
            self._waiting.extend((job, sample) for sample in samples)
            self._change.notify()
        return job.done

    def close(self) -> None:
        with self._change:
            self._is_closed = True
            self._change.notify()

    def work(self) -> None:
        """Compute what is submitted, until `close`. What still waits then fails, so that its thread ends."""
        try:
            while self._wait():
                self._compute(*self._next_batch())
        finally:
            self.close()
            _fail([job for job, _ in self._waiting], RuntimeError(_STOPPED))

    def _wait(self) -> bool:
        with self._change:
            while not (self._waiting or self._is_closed):
                self._change.wait(1)  # Windows lets no signal end a wait.
            return not self._is_closed

    def _next_batch(self) -> tuple[Model, list[tuple[_Job, np.ndarray]]]:
        """Of the size that gets through the first waiting samples at the best rate."""
        with self._change:
            first = itertools.islice(self._waiting, self._largest)
            _, same_kind = next(itertools.groupby(first, lambda entry: (entry[1].shape, entry[1].dtype)))
            alike = len(list(same_kind))
            model = max(self._seconds, key=lambda each: min(alike, each.batch_size) / self._seconds[each])
            return model, [self._waiting.popleft() for _ in range(min(alike, model.batch_size))]

    def _compute(self, model: Model, batch: list[tuple[_Job, np.ndarray]]) -> None:
        jobs, samples = zip(*batch, strict=True)
        try:
            answers = model._answer(np.stack(samples), "sample {} of a batch".format)
        except Exception as error:  # The device's fault, or that of a user's unit.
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


def _rehearse(model: Model) -> float:
    """Build every kernel that a request may need. Returns the seconds that a batch takes."""
    times = []
    for _, intake in filter(None, (*model._ways, model._tensor_way)):
        samples = np.zeros((model.batch_size, *intake.shape), intake.dtype)
        for _ in range(_REHEARSALS):
            started = time.perf_counter()
            model._answer(samples, "a sample of zeros".format)
            times.append(time.perf_counter() - started)
    return min(times)
