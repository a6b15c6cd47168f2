"""Picks the samples worth looking at from a pass over the validation or test set."""

from __future__ import annotations

import heapq
from typing import Any, NamedTuple

import numpy as np

from veles_lite.memory import Array
from veles_lite.report._pictures import picture_shape
from veles_lite.znicz.evaluator import EvaluatorMSE, EvaluatorSoftmax

_MISTAKES, _WORST_VALUES, _PICTURES, _POINTS = 24, 12, 12, 600
_BYTES_COPIED_AHEAD, _STEPS_COPIED_AHEAD = 2 << 20, 128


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
        self._sources: list[Array] = []
        if isinstance(evaluator, EvaluatorSoftmax):
            self._sources = [loader.minibatch_indices, evaluator.labels, evaluator.output]
        elif isinstance(evaluator, EvaluatorMSE):
            self._sources = [loader.minibatch_indices, evaluator.target, evaluator.output]
            shape = evaluator.target.shape[1:]
            are_pictures = picture_shape(shape, loader) is not None
            self._room = _PICTURES if are_pictures else _WORST_VALUES
            spaced = _PICTURES if are_pictures else max(1, _POINTS // evaluator.target.sample_size)
        self._stride = spaced and -(-loader.class_lengths[loader.minibatch_class] // spaced)
        steps = max(1, _BYTES_COPIED_AHEAD // (sum(array.nbytes for array in self._sources) or 1))
        self._copies = [np.empty((min(steps, _STEPS_COPIED_AHEAD), *a.shape), a.dtype) for a in self._sources]
        #: For each step among the copies, the places of its samples in the pass.
        self._rows: list[range] = []
        self._events: list[Any] = []

    def take_minibatch(self) -> None:
        """Queue copies of this step's arrays. Waiting for each would double the time of a pass."""
        loader, size = self._loader, self._loader.minibatch_size
        self._seen += size
        if not (size and self._sources):
            return
        for array, copies in zip(self._sources, self._copies, strict=True):
            if array.device is None:
                copies[len(self._rows)] = array.mem
            else:
                import pyopencl as cl

                array.unmap()
                target = copies[len(self._rows)]
                self._events.append(
                    cl.enqueue_copy(array.device.queue, target, array.devmem, is_blocking=False)
                )
        first = loader.minibatch_offset - loader.total_minibatch_size + loader.minibatch_start
        self._rows.append(range(first, first + size))
        if len(self._rows) == len(self._copies[0]):
            self._look_through_copies()

    def finish(self) -> Examples:
        """The examples of all processes, which must call this together."""
        self._look_through_copies()
        parts = self._loader.peers.gather(Examples(self._seen, self._worst, self._typical))
        typical = sorted((example for part in parts for example in part.typical), key=lambda e: e.sample)
        worst = self._worst_of([example for part in parts for example in part.worst])
        return Examples(sum(part.seen for part in parts), worst, typical)

    def _look_through_copies(self) -> None:
        while self._events:
            self._events.pop().wait()
        steps, self._rows = self._rows, []
        if not steps:
            return
        samples, true, predicted = (
            np.concatenate([step[: len(rows)] for step, rows in zip(copies, steps, strict=False)])
            for copies in self._copies
        )
        if isinstance(self._evaluator, EvaluatorSoftmax):
            output = predicted.reshape(len(samples), -1)
            true, predicted = true.reshape(-1), output.argmax(axis=1)
            badness = np.where((predicted != true) & (true >= 0), output.max(axis=1), -np.inf)
        else:
            predicted = predicted.reshape(true.shape)
            if (normalizer := self._evaluator.normalizer) is not None:
                true, predicted = normalizer.denormalize(true), normalizer.denormalize(predicted)
            badness = np.square(predicted - true).reshape(len(samples), -1).mean(axis=1)

        def examples(rows: np.ndarray) -> list[Example]:
            return [
                Example(float(badness[row]), int(samples[row]), true[row].copy(), predicted[row].copy())
                for row in rows
            ]

        rows = np.flatnonzero(badness >= 0)
        rows = rows[np.argsort(-badness[rows], kind="stable")[: self._room]]
        self._worst = self._worst_of(self._worst + examples(rows))
        if self._stride:
            self._typical += examples(np.flatnonzero(np.concatenate(steps) % self._stride == 0))

    def _worst_of(self, examples: list[Example]) -> list[Example]:
        return heapq.nsmallest(self._room, examples, key=lambda example: (-example.badness, example.sample))
