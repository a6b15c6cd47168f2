"""Dynamic batching: gathers the samples of all waiting requests into batches for the net.

Each request's thread calls `Batches.submit` and waits for its answers. The main thread runs `Batches.work`,
which computes one batch after the other.
"""

from __future__ import annotations

import dataclasses
import itertools
import logging
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from veles_lite.backends import Device
from veles_lite.prediction import Model
from veles_lite.snapshots.container import Snapshot
from veles_lite.support.process import release_free_memory
from veles_lite.support.text import listed
from veles_lite.workflow import Workflow

#: Each batch size is this many times the next smaller one.
_SIZE_RATIO = 4
#: How often each batch size is run at the start. The first run rearranges the weights for the kernels, and
#: the second records the launches for replay, so only later runs show the true speed.
_WARM_UP_RUNS = 4
_STOPPED = "The server has stopped."


@dataclasses.dataclass(eq=False)
class _Submission:
    """The samples of one call of `submit`, which may be spread over several batches."""

    count: int
    answers: list[np.ndarray] = dataclasses.field(default_factory=list)
    future: Future[np.ndarray] = dataclasses.field(default_factory=Future)


class _Waiting(NamedTuple):
    """One sample in the queue."""

    submission: _Submission
    sample: np.ndarray


def load_batches(members: list[tuple[Snapshot, Workflow | None]], device: Device, largest: int) -> Batches:
    """Build the model for batches of `largest` samples and for smaller ones, and time each size.

    The list `members` is emptied, so that the snapshots' copy of the weights can be freed.
    """
    sizes = sorted({max(1, largest // _SIZE_RATIO**power) for power in range(largest.bit_length())})
    logging.getLogger("veles_lite").info("Building the net for batches of %s.", listed(list(map(str, sizes))))
    model = Model(members, device, batch_size=largest, smaller_batch_sizes=sizes[:-1])
    members.clear()
    for member in model.members:
        member.release_snapshot()
    release_free_memory()
    return Batches(model, {size: _warm_up_and_time(model, size) for size in sizes})


class Batches:
    """The queue of samples that wait for `model`. `seconds` maps each batch size to the time of one batch.

    Kernels are compiled for a fixed batch size, so a batch that is not full takes as long as a full one. That
    is why the model has several sizes. No sample waits for a batch to fill: a batch is made of the samples
    that arrived while the previous one was computed.
    """

    def __init__(self, model: Model, seconds: Mapping[int, float]) -> None:
        self.model, self._seconds, self._largest = model, seconds, max(seconds)
        self._waiting: deque[_Waiting] = deque()
        self._condition, self._is_closed = threading.Condition(), False

    def submit(self, samples: Sequence[np.ndarray] | np.ndarray) -> Future[np.ndarray]:
        """Queue one or more `samples`, and return a future for their answers.

        The caller must have checked them, because one bad sample fails every request that shares its batch.
        """
        if not len(samples):
            raise ValueError("There are no samples to submit.")
        submission = _Submission(len(samples))
        submission.future.set_running_or_notify_cancel()  # A running future cannot be cancelled.
        with self._condition:
            if self._is_closed:
                raise RuntimeError(_STOPPED)
            self._waiting.extend(_Waiting(submission, sample) for sample in samples)
            self._condition.notify()
        return submission.future

    def close(self) -> None:
        """Make `work` return, and refuse further samples."""
        with self._condition:
            self._is_closed = True
            self._condition.notify()

    def work(self) -> None:
        """Compute batches until `close`. Submissions that still wait then fail, so that their threads end."""
        try:
            while self._wait_for_samples():
                self._compute(*self._next_batch())
        finally:
            self.close()
            _fail([entry.submission for entry in self._waiting], RuntimeError(_STOPPED))

    def _wait_for_samples(self) -> bool:
        """Block until there are samples, and return True. Return False once the queue is closed."""
        with self._condition:
            while not (self._waiting or self._is_closed):
                self._condition.wait(1)  # On Windows, a signal cannot end a wait without a timeout.
            return not self._is_closed

    def _next_batch(self) -> tuple[int, list[_Waiting]]:
        """Return the batch size that answers the most waiting samples per second, and those samples."""
        with self._condition:
            # Only samples of one shape and type can be stacked, so the batch ends before any that differs.
            oldest = itertools.islice(self._waiting, self._largest)
            groups = itertools.groupby(oldest, lambda entry: (entry.sample.shape, entry.sample.dtype))
            _, stackable = next(groups)
            available = len(list(stackable))
            size = max(self._seconds, key=lambda each: min(available, each) / self._seconds[each])
            return size, [self._waiting.popleft() for _ in range(min(available, size))]

    def _compute(self, size: int, batch: list[_Waiting]) -> None:
        """Run the net on `batch`, and complete each submission whose last sample was in it."""
        submissions, samples = zip(*batch, strict=True)
        try:
            answers = self.model.answer(np.stack(samples), "sample {} of a batch".format, size)
        except Exception as error:  # The device or a user's unit has failed. The server goes on.
            _fail(submissions, error)
            return
        for submission, answer in zip(submissions, answers, strict=True):
            submission.answers.append(answer)
            if len(submission.answers) == submission.count:
                submission.future.set_result(np.stack(submission.answers))
                submission.answers.clear()


def _fail(submissions: Sequence[_Submission], error: Exception) -> None:
    for submission in {submission for submission in submissions if not submission.future.done()}:
        submission.future.set_exception(error)


def _warm_up_and_time(model: Model, size: int) -> float:
    """Run every kernel that a batch of `size` may need, and return the seconds that such a batch takes."""
    times = []
    # Each form in which samples may arrive has its own preprocessing kernels.
    for preprocessing in filter(None, (*model.preprocessings, model.members[0].tensor_preprocessing)):
        samples = np.zeros((size, *preprocessing.raw_shape), preprocessing.raw_state(size).dtype)
        for _ in range(_WARM_UP_RUNS):
            started = time.perf_counter()
            model.answer(samples, "a sample of zeros".format, size)
            times.append(time.perf_counter() - started)
    return min(times)
