"""Picks the samples worth looking at from a pass over the validation or test set.

The report shows two groups: the worst samples, and some that are evenly spaced over the set. `Reporter` makes
a `Collector` for each pass and gives it every minibatch. The task decides how badly a sample was predicted,
which is its *badness* (`Task.judge`), and how samples are shown (`Task.gallery`). `sections` draws them.
"""

from __future__ import annotations

import heapq
import math
from typing import NamedTuple

import numpy as np

from veles_lite.loader import Loader
from veles_lite.report.images import image_shape
from veles_lite.tasks import Gallery, Task
from veles_lite.znicz.training.evaluator_base import EvaluatorBase
from veles_lite.znicz.training.scoring import Copies

#: The most points in the chart of predicted against true values.
MAX_POINTS = 600


class _Quota(NamedTuple):
    """How many samples of each group the report shows."""

    worst: int
    evenly_spaced: int


#: The quota for each layout of a `Gallery`. The layout "errors" is that of a regression, whose evenly spaced
#: samples are the points of a chart.
_QUOTAS = {
    "mistakes": _Quota(worst=24, evenly_spaced=0),
    "errors": _Quota(worst=12, evenly_spaced=MAX_POINTS),
    "images": _Quota(worst=12, evenly_spaced=12),
    "overlays": _Quota(worst=8, evenly_spaced=8),
}


class Example(NamedTuple):
    """One sample that the report shows, with its target and the net's prediction."""

    #: How badly the sample was predicted. For a classifier, this is the net's confidence in its wrong answer.
    badness: float
    #: The sample's index in the loader's data.
    sample: int
    true: np.ndarray
    predicted: np.ndarray


class Examples(NamedTuple):
    """The samples that the report shows from one pass."""

    #: How the task wants the samples shown, if at all.
    gallery: Gallery | None
    #: How many samples were looked through.
    seen: int
    worst: list[Example]
    #: Samples that are evenly spaced over the pass.
    evenly_spaced: list[Example]


class Collector:
    """Takes the minibatches of one pass, and keeps a bounded number of their samples.

    Reading an output would make each step wait for the device. So a step only queues a copy to the host, and
    the copies of many steps are examined together.
    """

    def __init__(self, loader: Loader, evaluator: EvaluatorBase) -> None:
        self._loader, self._evaluator, self._scorer = loader, evaluator, evaluator.scorer_
        self._seen = 0
        self._worst: list[Example] = []
        self._evenly_spaced: list[Example] = []
        self._task: Task = evaluator.make_task(evaluator.current_threshold)
        can_draw_outputs = image_shape(self._task.shape, loader) is not None
        self._gallery = self._task.gallery(can_draw_outputs)
        self._max_worst, spaced = _Quota(0, 0) if self._gallery is None else _QUOTAS[self._gallery.layout]
        if self._gallery is not None and self._gallery.layout == "errors":
            spaced = max(1, spaced // self._task.size)  # Each output of a sample is a point in the chart.
        # The loader's "classes" here are the test, validation and training sets.
        set_size = loader.class_lengths[loader.minibatch_class]
        #: The distance between two evenly spaced samples, or 0 if none are wanted.
        self._stride = math.ceil(set_size / spaced) if spaced else 0
        self._copies = Copies()
        #: For each minibatch in `_copies`, the positions of its samples within the pass.
        self._positions: list[range] = []

    def take_minibatch(self) -> None:
        """Queue a copy of the present minibatch's indices, outputs and targets."""
        loader, size = self._loader, self._loader.minibatch_size
        self._seen += size
        if not size or self._gallery is None:
            return
        self._copies.take(
            (loader.minibatch_indices, self._evaluator.output, self._evaluator.labels_or_target), size
        )
        # `minibatch_offset` is where the whole minibatch ends in the pass. Under MPI, `minibatch_start` is
        # where this process's share starts within the minibatch.
        minibatch_begin = loader.minibatch_offset - loader.total_minibatch_size
        first = minibatch_begin + loader.minibatch_start
        self._positions.append(range(first, first + size))
        if self._copies.is_full:
            self._examine_copies()

    def finish(self) -> Examples:
        """Return the pass's examples. Under MPI, all processes must call this, to merge theirs."""
        self._examine_copies()
        parts = self._loader.peers.gather(
            Examples(self._gallery, self._seen, self._worst, self._evenly_spaced)
        )
        evenly_spaced = sorted(
            (example for part in parts for example in part.evenly_spaced), key=lambda e: e.sample
        )
        worst = self._keep_worst([example for part in parts for example in part.worst])
        if self._gallery is not None and self._gallery.layout == "mistakes":
            # The decision threshold is chosen at the end of the pass, so only now can probabilities become
            # classes. Some of the worst samples may then turn out to be right.
            self._task.threshold = self._evaluator.current_threshold
            decoded = map(self._decode, worst)
            worst = [example for example in decoded if not np.array_equal(example.true, example.predicted)]
        return Examples(self._gallery, sum(part.seen for part in parts), worst, evenly_spaced)

    def _examine_copies(self) -> None:
        """Score the minibatches that have been copied to the host, and keep the examples among them."""
        positions, self._positions = self._positions, []
        if not positions:
            return
        samples, output, truth = map(np.concatenate, zip(*self._copies.drain(), strict=True))
        badness, true, predicted = self._task.judge(*self._scorer.read(output, truth))

        def examples_at(rows: np.ndarray) -> list[Example]:
            return [
                Example(float(badness[row]), int(samples[row]), true[row].copy(), predicted[row].copy())
                for row in rows
            ]

        # A task gives a negative badness to a sample that it does not want shown.
        rows = np.flatnonzero(badness >= 0)
        rows = rows[np.argsort(-badness[rows], kind="stable")[: self._max_worst]]
        self._worst = self._keep_worst(self._worst + examples_at(rows))
        if self._stride:
            self._evenly_spaced += examples_at(np.flatnonzero(np.concatenate(positions) % self._stride == 0))

    def _decode(self, example: Example) -> Example:
        """Return `example` with the predicted classes in place of their probabilities."""
        return example._replace(predicted=self._task.decode(example.predicted[None])[0])

    def _keep_worst(self, examples: list[Example]) -> list[Example]:
        return heapq.nsmallest(
            self._max_worst, examples, key=lambda example: (-example.badness, example.sample)
        )
