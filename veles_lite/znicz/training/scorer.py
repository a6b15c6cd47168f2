"""Follows an evaluator through the steps outside training, and works out their metrics."""

from __future__ import annotations

from typing import Any

import numpy as np

from veles_lite.distributable import Peers
from veles_lite.memory import Array
from veles_lite.tasks import Task
from veles_lite.tasks.readout import activated
from veles_lite.tasks.tallies import Tally
from veles_lite.znicz.training.copies import Copies


class Scorer:
    """Scores `output` against `truth` as `task` does. `activation` turns `output` into probabilities."""

    def __init__(
        self,
        output: Array,
        truth: Array,
        task: Task,
        activation: str | None,
        usual: np.ndarray | None,
        normalizer: Any = None,
        ignored: int | None = None,
    ) -> None:
        self.task, self._activation, self._normalizer, self._ignored = task, activation, normalizer, ignored
        self.arrays = output, truth
        self._copies = Copies()
        #: That of one sample's answers.
        self.shape = task.shape
        self._usual = usual if usual is None or normalizer is None else normalizer.denormalize(usual)
        self.tally = self.new_tally()

    @property
    def is_full(self) -> bool:
        return self._copies.is_full

    def new_tally(self) -> Tally:
        return self.task.tally(self._usual)

    def note(self, arrays: tuple[Array, Array], rows: int) -> None:
        """Queue copies of a step's output and truth."""
        self._copies.take(arrays, rows)

    def catch_up(self, threshold: float | None, peers: Peers) -> None:
        """Add the noted steps, those of all processes, to the tally."""
        for step in self._copies.drain():
            for summary in peers.gather(self.tally.summary(*self.read(*step), threshold)):
                self.tally.add(summary)

    def forget(self) -> None:
        self._copies.drain()
        self.tally.clear()

    def read(self, output: np.ndarray, truth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Rows of the two arrays as prediction would give them. Labels that do not count are negative."""
        answers = activated(output.reshape(len(output), *self.shape), self._activation)
        if self._normalizer is not None:
            return self._normalizer.denormalize(answers), self._normalizer.denormalize(truth)
        return answers, truth if self._ignored is None else np.where(truth == self._ignored, -1, truth)
