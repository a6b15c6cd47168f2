"""Picks the samples worth looking at from a pass over the validation or test set."""

from __future__ import annotations

import heapq
from typing import Any, NamedTuple

import numpy as np

from veles_lite.loader._readout import likeliest
from veles_lite.report._pictures import picture_shape
from veles_lite.znicz._scoring.copies import Copies

_MISTAKES, _WORST_VALUES, _PICTURES, _MASKS, _POINTS = 24, 12, 12, 8, 600


class Example(NamedTuple):
    """A sample's number, and what the net made of it. For a classifier, `badness` is its confidence."""

    badness: float
    sample: int
    true: Any
    predicted: Any


class Examples(NamedTuple):
    #: ``"classes"``, ``"tags"``, ``"masks"`` or ``"values"``.
    kind: str
    #: How many samples were looked through.
    seen: int
    worst: list[Example]
    #: Evenly spaced samples, of values and of masks.
    typical: list[Example]


class Collector:
    """Takes the minibatches of one pass, and keeps a bounded number of their samples."""

    def __init__(self, loader: Any, evaluator: Any) -> None:
        self._loader, self._evaluator, self._scorer = loader, evaluator, evaluator._scorer_
        self._seen = 0
        self._worst: list[Example] = []
        self._typical: list[Example] = []
        shape = self._scorer.shape
        self._kind, self._room, spaced = (
            "values",
            _WORST_VALUES,
            max(1, _POINTS // evaluator.output.sample_size),
        )
        if evaluator.targets != "values" and len(shape) == 1:
            is_several = evaluator.targets == "tags" and shape[0] > 1
            self._kind, self._room, spaced = "tags" if is_several else "classes", _MISTAKES, 0
        elif evaluator.targets == "masks" and len(shape) == 3:
            self._kind, self._room, spaced = "masks", _MASKS, _MASKS
        elif picture_shape(shape, loader) is not None:
            self._room = spaced = _PICTURES
        self._stride = spaced and -(-loader.class_lengths[loader.minibatch_class] // spaced)
        self._copies = Copies()
        #: For each step among the copies, the places of its samples in the pass.
        self._places: list[range] = []

    def take_minibatch(self) -> None:
        loader, size = self._loader, self._loader.minibatch_size
        self._seen += size
        if not size:
            return
        self._copies.take((loader.minibatch_indices, self._evaluator.output, self._evaluator._truth), size)
        first = loader.minibatch_offset - loader.total_minibatch_size + loader.minibatch_start
        self._places.append(range(first, first + size))
        if self._copies.is_full:
            self._look_through_copies()

    def finish(self) -> Examples:
        """The examples of all processes, which must call this together."""
        self._look_through_copies()
        parts = self._loader.peers.gather(Examples(self._kind, self._seen, self._worst, self._typical))
        typical = sorted((example for part in parts for example in part.typical), key=lambda e: e.sample)
        worst = self._worst_of([example for part in parts for example in part.worst])
        if self._kind in ("classes", "tags"):  # Only now is the threshold known.
            worst = [e for e in map(self._decided, worst) if not np.array_equal(e.true, e.predicted)]
        return Examples(self._kind, sum(part.seen for part in parts), worst, typical)

    def _look_through_copies(self) -> None:
        places, self._places = self._places, []
        if not places:
            return
        samples, output, truth = map(np.concatenate, zip(*self._copies.drain(), strict=True))
        badness, true, predicted = self._judged(*self._scorer.read(output, truth))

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

    def _judged(self, answers: np.ndarray, truth: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """How bad each row is, or a negative number if it is of no interest; and what to keep of it."""
        count = len(answers)
        if self._evaluator.targets == "masks":
            predicted = answers.argmax(-1)
            true = truth.reshape(predicted.shape).astype(int)
            return ((predicted != true) & (true >= 0)).reshape(count, -1).mean(1), true, predicted
        if self._kind == "classes":
            true = np.floor(truth.reshape(-1) + 0.5).astype(int)
            chances = answers if answers.shape[1] > 1 else np.hstack([1 - answers, answers])
            others = np.where(np.arange(chances.shape[1]) == true[:, None], -1, chances).max(1)
            may_be_wrong = (chances.argmax(1) != true) | (self._evaluator._threshold is not None)
            return np.where(may_be_wrong & (true >= 0), others, -1), true, chances
        true = truth.reshape(answers.shape)
        if self._kind == "tags":
            return np.abs(answers - true).max(1), true >= 0.5, answers
        return np.square(answers - true).reshape(count, -1).mean(1), true, answers

    def _decided(self, example: Example) -> Example:
        chances, threshold = example.predicted, self._evaluator._threshold
        return example._replace(
            predicted=chances >= threshold if self._kind == "tags" else likeliest(chances, threshold)
        )

    def _worst_of(self, examples: list[Example]) -> list[Example]:
        return heapq.nsmallest(self._room, examples, key=lambda example: (-example.badness, example.sample))
