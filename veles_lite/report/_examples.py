"""Picks the samples worth looking at from a pass over the validation or test set."""

from __future__ import annotations

import heapq
from typing import Any, NamedTuple

import numpy as np

from veles_lite.report._pictures import picture_shape
from veles_lite.znicz.evaluator import EvaluatorMSE, EvaluatorSoftmax

_MISTAKES, _WORST_VALUES, _PICTURES, _POINTS = 24, 12, 12, 600


class Example(NamedTuple):
    """A sample's number, and what the net made of it. For a classifier, `badness` is its confidence."""

    badness: float
    sample: int
    true: Any
    predicted: Any


class Examples(NamedTuple):
    #: How many samples were looked through.
    seen: int
    worst: list[Example]
    #: Evenly spaced samples of a regression or an autoencoder.
    typical: list[Example]


class Collector:
    """Takes the minibatches of one pass, and keeps a bounded number of their samples."""

    def __init__(self, loader: Any, evaluator: Any) -> None:
        self._loader, self._evaluator = loader, evaluator
        self._seen = 0
        self._worst: list[Example] = []
        self._typical: list[Example] = []
        self._room, spaced = _MISTAKES, 0
        if isinstance(evaluator, EvaluatorMSE):
            shape = evaluator.target.shape[1:]
            are_pictures = picture_shape(shape, loader) is not None
            self._room = _PICTURES if are_pictures else _WORST_VALUES
            spaced = _PICTURES if are_pictures else max(1, _POINTS // evaluator.target.sample_size)
        self._stride = spaced and -(-loader.class_lengths[loader.minibatch_class] // spaced)

    def take_minibatch(self) -> None:
        loader, evaluator, size = self._loader, self._evaluator, self._loader.minibatch_size
        self._seen += size
        if size and isinstance(evaluator, EvaluatorSoftmax):
            output, labels = evaluator.output.matrix[:size], evaluator.labels.plain[:size]
            predicted = output.argmax(axis=1)
            confidence = np.where((predicted != labels) & (labels >= 0), output.max(axis=1), -np.inf)
            self._keep_worst(confidence, labels, predicted)
        elif size and isinstance(evaluator, EvaluatorMSE):
            true = evaluator.target[:size]
            predicted = evaluator.output[:size].reshape(true.shape)
            if (normalizer := evaluator.normalizer) is not None:
                true, predicted = normalizer.denormalize(true), normalizer.denormalize(predicted)
            errors = np.square(predicted - true).reshape(size, -1).mean(axis=1)
            self._keep_worst(errors, true, predicted)
            first = loader.minibatch_offset - loader.total_minibatch_size + loader.minibatch_start
            rows = range(-first % self._stride, size, self._stride)
            self._typical += [self._example(row, errors, true, predicted) for row in rows]

    def finish(self) -> Examples:
        """The examples of all processes, which must call this together."""
        parts = self._loader.peers.gather(Examples(self._seen, self._worst, self._typical))
        typical = sorted((example for part in parts for example in part.typical), key=lambda e: e.sample)
        worst = self._worst_of([example for part in parts for example in part.worst])
        return Examples(sum(part.seen for part in parts), worst, typical)

    def _keep_worst(self, badness: np.ndarray, true: np.ndarray, predicted: np.ndarray) -> None:
        floor = self._worst[-1].badness if len(self._worst) == self._room else 0
        rows = np.flatnonzero(badness >= floor)
        rows = rows[np.argsort(-badness[rows], kind="stable")[: self._room]]
        if len(rows):
            found = [self._example(row, badness, true, predicted) for row in rows.tolist()]
            self._worst = self._worst_of(self._worst + found)

    def _worst_of(self, examples: list[Example]) -> list[Example]:
        return heapq.nsmallest(self._room, examples, key=lambda example: (-example.badness, example.sample))

    def _example(self, row: int, badness: np.ndarray, true: np.ndarray, predicted: np.ndarray) -> Example:
        sample = int(self._loader.minibatch_indices[row])
        return Example(float(badness[row]), sample, true[row].copy(), predicted[row].copy())
