"""Helpers of the evaluators: the metrics of validation and test passes, and the weights of classes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from veles_lite.distributable import Peers
from veles_lite.error import ConfigError
from veles_lite.memory import Array
from veles_lite.support.remedies import keyword, remedy
from veles_lite.support.spelling import nearest_hint
from veles_lite.support.text import listed, quoted
from veles_lite.tasks import Task
from veles_lite.tasks.metrics import apply_activation
from veles_lite.tasks.tallies import Tally


class Scorer:
    """Computes the metrics of `task` on the host, from copies of each step's `output` and `truth`.

    `activation` turns `output` into probabilities. The baseline always predicts `training_mean`. `normalizer`
    has scaled the targets, and is undone before scoring. Labels equal to `ignored` do not count.
    """

    def __init__(
        self,
        output: Array,
        truth: Array,
        task: Task,
        activation: str | None,
        training_mean: np.ndarray | None,
        normalizer: Any = None,
        ignored: int | None = None,
    ) -> None:
        self.task, self._activation, self._normalizer, self._ignored = task, activation, normalizer, ignored
        self.arrays = output, truth
        self._copies = Copies()
        #: The shape of one sample's predictions.
        self.shape = task.shape
        if training_mean is not None and normalizer is not None:
            training_mean = normalizer.denormalize(training_mean)
        self._training_mean = training_mean
        self.tally = self.new_tally()

    @property
    def is_full(self) -> bool:
        """Whether `add_queued_steps` has to be called before the next `queue_step`."""
        return self._copies.is_full

    def new_tally(self) -> Tally:
        """Return an empty tally, which is the task's accumulator of metrics."""
        return self.task.tally(self._training_mean)

    def queue_step(self, arrays: tuple[Array, Array], rows: int) -> None:
        """Queue copies of a step's output and truth."""
        self._copies.take(arrays, rows)

    def add_queued_steps(self, threshold: float | None, peers: Peers) -> None:
        """Wait for the queued steps of all processes, and add them to the tally."""
        for step in self._copies.drain():
            for summary in peers.gather(self.tally.summarize(*self.read(*step), threshold)):
                self.tally.add(summary)

    def clear(self) -> None:
        """Drop the queued steps, and empty the tally."""
        self._copies.drain()
        self.tally.clear()

    def read(self, output: np.ndarray, truth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return predictions and targets in the user's units. Labels that do not count become negative."""
        predictions = apply_activation(output.reshape(len(output), *self.shape), self._activation)
        if self._normalizer is not None:
            return self._normalizer.denormalize(predictions), self._normalizer.denormalize(truth)
        return predictions, truth if self._ignored is None else np.where(truth == self._ignored, -1, truth)


#: `Copies` buffers at most this many bytes and steps, but always at least one step.
_MAX_BYTES, _MAX_STEPS = 2 << 20, 128


class Copies:
    """Copies some Arrays to the host in each step, asynchronously, so that the step does not wait."""

    def __init__(self) -> None:
        self._buffers: list[np.ndarray] = []
        #: For each step so far, how many of its rows count.
        self._rows: list[int] = []
        self._events: list[Any] = []

    @property
    def is_full(self) -> bool:
        """Whether `drain` has to be called before the next `take`."""
        return bool(self._buffers) and len(self._rows) == len(self._buffers[0])

    def take(self, arrays: Sequence[Array], rows: int) -> None:
        """Queue a copy of `arrays`, whose first `rows` hold samples."""
        if not self._buffers:
            steps = min(_MAX_STEPS, max(1, _MAX_BYTES // sum(array.nbytes for array in arrays)))
            self._buffers = [np.empty((steps, *array.shape), array.dtype) for array in arrays]
        for array, buffer in zip(arrays, self._buffers, strict=True):
            if array.device is None:
                buffer[len(self._rows)] = array.mem
            else:
                import pyopencl as cl

                array.unmap()
                copy = cl.enqueue_copy(
                    array.device.queue, buffer[len(self._rows)], array.devmem, is_blocking=False
                )
                self._events.append(copy)
        self._rows.append(rows)

    def drain(self) -> list[list[np.ndarray]]:
        """Wait for the copies, and return a list of arrays for each step. The next `take` overwrites them."""
        while self._events:
            self._events.pop().wait()
        counts, self._rows = self._rows, []
        return [[buffer[step, :rows] for buffer in self._buffers] for step, rows in enumerate(counts)]


#: Under "auto", a class is rare if another is this many times as common.
_RARE_RATIO = 5


def class_weights(
    owner: object,
    setting: Any,
    names: Sequence[str],
    frequencies: np.ndarray | None,
    square_root: bool = False,
) -> np.ndarray | None:
    """Return a weight for each class from the user's `setting`, or None if all count alike.

    `frequencies` has each class's fraction of the samples. With `square_root`, ``"auto"`` gives the square
    roots of the balanced weights.
    """
    if not isinstance(setting, str):
        return _given_weights(owner, setting, names)
    frequencies = _checked_frequencies(owner, setting, frequencies, len(names))
    present = frequencies[frequencies > 0]
    if setting == "auto" and present.max(initial=0) < _RARE_RATIO * present.min(initial=1):
        return None
    # This is scikit-learn's "balanced". A class without samples gets the weight 1.
    weights = 1 / np.where(frequencies > 0, len(present) * frequencies, 1)
    return np.sqrt(weights) if setting == "auto" and square_root else weights


def tag_weights(
    owner: object, setting: Any, names: Sequence[str], frequencies: np.ndarray | None
) -> np.ndarray | None:
    """Return the weight of each tag's yes relative to its no, or None if all are 1."""
    if not isinstance(setting, str):
        return _given_weights(owner, setting, names)
    # Each tag is weighted as a problem of two classes.
    pairs = (
        np.array([1 - yes, yes]) for yes in _checked_frequencies(owner, setting, frequencies, len(names))
    )
    each = (class_weights(owner, setting, ("no", "yes"), pair, square_root=True) for pair in pairs)
    weights = np.array([1 if both is None else both[1] / both[0] for both in each], float)
    return weights if (weights != 1).any() else None


def describe_weights(setting: Any, names: Sequence[str], weights: np.ndarray) -> str:
    """Return a sentence for the log that lists the classes' `weights`, the heaviest first."""
    heaviest = np.argsort(-weights, kind="stable")
    opening = "Rare classes are weighted up" if isinstance(setting, str) else "Classes are weighted"
    is_default = isinstance(setting, str) and setting == "auto"
    ending = remedy(" To count all alike, set {}.", keyword("class_weights", None)) if is_default else ""
    each = listed([f"{quoted(names[index])} by {weights[index]:.3g}" for index in heaviest])
    return f"{opening} in the loss: {each}.{ending}"


def _checked_frequencies(
    owner: object, setting: str, frequencies: np.ndarray | None, count: int
) -> np.ndarray:
    """Return `frequencies`, after checking that there are `count` and that `setting` is a known word."""
    if setting not in ("auto", "balanced"):
        raise ConfigError(
            f'class_weights of {owner} is "balanced", "auto", a list or a dict by class, not {setting!r:.60}.'
        )
    if frequencies is None or len(frequencies) != count:
        raise ConfigError(f"{owner} has to know how common each class is: call its link_loader(loader).")
    return frequencies


def _given_weights(owner: object, setting: Any, names: Sequence[str]) -> np.ndarray | None:
    """Return the weights that the user has given as a list, or as a dict by class name."""
    if setting is None:
        return None
    if isinstance(setting, Mapping):
        by_name = {str(name): weight for name, weight in setting.items()}
        if unknown := sorted(set(by_name) - set(names)):
            hint = nearest_hint(unknown[0], names)
            raise ConfigError(f"class_weights names {quoted(unknown[0])}, which is no class. {hint}")
        setting = [by_name.get(name, 1) for name in names]
    weights = np.atleast_1d(np.asarray(setting, object))
    are_numbers = all(
        isinstance(weight, int | float | np.number) and 0 <= weight < np.inf for weight in weights
    )
    if len(weights) != len(names) or not are_numbers or not weights.any():
        raise ConfigError(
            f"class_weights of {owner} needs a number of 0 or more for each of {len(names):,} classes, not "
            f"{setting!r:.100}."
        )
    return weights.astype(float)
