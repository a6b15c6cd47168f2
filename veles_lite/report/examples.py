"""Picks the samples worth looking at from a pass over the validation or test set."""

from __future__ import annotations

import heapq
import math
from typing import Any, NamedTuple

import numpy as np

from veles_lite.loader import Loader
from veles_lite.report.images import image_shape
from veles_lite.tasks import Gallery, Task
from veles_lite.znicz.training.evaluator_base import EvaluatorBase
from veles_lite.znicz.training.scoring import Copies

#: The most points in the chart of predicted against true values.
MOST_POINTS = 600
#: For each layout, how many of the worst samples are shown, and how many evenly spaced samples or points.
_ROOM = {"mistakes": (24, 0), "errors": (12, MOST_POINTS), "images": (12, 12), "overlays": (8, 8)}


class Example(NamedTuple):
    """A sample's number, target and prediction. For a classifier, `badness` is the net's confidence."""

    badness: float
    sample: int
    true: Any
    predicted: Any


class Examples(NamedTuple):
    """The samples that the report shows from one pass."""

    #: How the task wants the samples shown, if at all.
    gallery: Gallery | None
    #: How many samples were looked through.
    seen: int
    worst: list[Example]
    #: Samples that are evenly spaced over the pass.
    typical: list[Example]


class Collector:
    """Takes the minibatches of one pass, and keeps a bounded number of their samples."""

    def __init__(self, loader: Loader, evaluator: EvaluatorBase) -> None:
        self._loader, self._evaluator, self._scorer = loader, evaluator, evaluator.scorer_
        self._seen = 0
        self._worst: list[Example] = []
        self._typical: list[Example] = []
        self._task: Task = evaluator.make_task(evaluator.current_threshold)
        self._gallery = self._task.gallery(image_shape(self._task.shape, loader) is not None)
        self._room, spaced = (0, 0) if self._gallery is None else _ROOM[self._gallery.layout]
        if self._gallery is not None and self._gallery.layout == "errors":
            spaced = max(1, spaced // self._task.size)
        self._stride = math.ceil(loader.class_lengths[loader.minibatch_class] / spaced) if spaced else 0
        self._copies = Copies()
        #: For each step among the copies, the places of its samples in the pass.
        self._places: list[range] = []

    def take_minibatch(self) -> None:
        loader, size = self._loader, self._loader.minibatch_size
        self._seen += size
        if not size or self._gallery is None:
            return
        self._copies.take(
            (loader.minibatch_indices, self._evaluator.output, self._evaluator.labels_or_target), size
        )
        first = loader.minibatch_offset - loader.total_minibatch_size + loader.minibatch_start
        self._places.append(range(first, first + size))
        if self._copies.is_full:
            self._look_through_copies()

    def finish(self) -> Examples:
        """Return the examples of all processes, which must call this together."""
        self._look_through_copies()
        parts = self._loader.peers.gather(Examples(self._gallery, self._seen, self._worst, self._typical))
        typical = sorted((example for part in parts for example in part.typical), key=lambda e: e.sample)
        worst = self._worst_of([example for part in parts for example in part.worst])
        if self._gallery is not None and self._gallery.layout == "mistakes":
            self._task.threshold = self._evaluator.current_threshold  # The pass has just chosen it.
            worst = [e for e in map(self._decided, worst) if not np.array_equal(e.true, e.predicted)]
        return Examples(self._gallery, sum(part.seen for part in parts), worst, typical)

    def _look_through_copies(self) -> None:
        """Judge the minibatches that have been copied to the host, and keep the examples."""
        places, self._places = self._places, []
        if not places:
            return
        samples, output, truth = map(np.concatenate, zip(*self._copies.drain(), strict=True))
        badness, true, predicted = self._task.judge(*self._scorer.read(output, truth))

        def examples(rows: np.ndarray) -> list[Example]:
            return [
                Example(float(badness[row]), int(samples[row]), true[row].copy(), predicted[row].copy())
                for row in rows
            ]

        rows = np.flatnonzero(badness >= 0)
        rows = rows[np.argsort(-badness[rows], kind="stable")[: self._room]]
        self._worst = self._worst_of(self._worst + examples(rows))
        if self._stride:
            self._typical += examples(np.flatnonzero(np.concatenate(places) % self._stride == 0))

    def _decided(self, example: Example) -> Example:
        """Return `example` with the predicted classes in place of their probabilities."""
        return example._replace(predicted=self._task.decode(example.predicted[None])[0])

    def _worst_of(self, examples: list[Example]) -> list[Example]:
        return heapq.nsmallest(self._room, examples, key=lambda example: (-example.badness, example.sample))
