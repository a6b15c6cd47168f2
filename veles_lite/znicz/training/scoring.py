"""Follows an evaluator through the steps outside training, and works out their metrics."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from veles_lite.distributable import Peers
from veles_lite.error import ConfigError
from veles_lite.memory import Array
from veles_lite.support.remedies import remedy
from veles_lite.support.remedies import setting as named
from veles_lite.support.spelling import nearest_hint
from veles_lite.support.text import listed, quoted
from veles_lite.tasks import Task
from veles_lite.tasks.metrics import activated
from veles_lite.tasks.tallies import Tally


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


_MOST_BYTES, _MOST_STEPS = 2 << 20, 128


class Copies:
    def __init__(self) -> None:
        self._room: list[np.ndarray] = []
        #: For each step so far, how many of its rows count.
        self._rows: list[int] = []
        self._events: list[Any] = []

    @property
    def is_full(self) -> bool:
        return bool(self._room) and len(self._rows) == len(self._room[0])

    def take(self, arrays: Sequence[Array], rows: int) -> None:
        if not self._room:
            steps = min(_MOST_STEPS, max(1, _MOST_BYTES // sum(array.nbytes for array in arrays)))
            self._room = [np.empty((steps, *array.shape), array.dtype) for array in arrays]
        for array, room in zip(arrays, self._room, strict=True):
            if array.device is None:
                room[len(self._rows)] = array.mem
            else:
                import pyopencl as cl

                array.unmap()
                copy = cl.enqueue_copy(
                    array.device.queue, room[len(self._rows)], array.devmem, is_blocking=False
                )
                self._events.append(copy)
        self._rows.append(rows)

    def drain(self) -> list[list[np.ndarray]]:
        """For each step the rows of each array, which are good until the next `take`."""
        while self._events:
            self._events.pop().wait()
        counts, self._rows = self._rows, []
        return [[room[step, :rows] for room in self._room] for step, rows in enumerate(counts)]


#: Under "auto", a class is rare if another is this many times as common.
_RARE = 5


def for_classes(
    owner: object, setting: Any, names: Sequence[str], shares: np.ndarray | None, is_softened: bool = False
) -> np.ndarray | None:
    """None where all count alike. `is_softened` has ``"auto"`` take the roots of the balanced weights."""
    if not isinstance(setting, str):
        return _given(owner, setting, names)
    shares = _checked(owner, setting, shares, len(names))
    present = shares[shares > 0]
    if setting == "auto" and present.max(initial=0) < _RARE * present.min(initial=1):
        return None
    weights = 1 / np.where(shares > 0, len(present) * shares, 1)
    return np.sqrt(weights) if setting == "auto" and is_softened else weights


def for_tags(
    owner: object, setting: Any, names: Sequence[str], shares: np.ndarray | None
) -> np.ndarray | None:
    """The weight of each tag's yes beside its no."""
    if not isinstance(setting, str):
        return _given(owner, setting, names)
    pairs = (np.array([1 - share, share]) for share in _checked(owner, setting, shares, len(names)))
    each = (for_classes(owner, setting, ("no", "yes"), pair, is_softened=True) for pair in pairs)
    weights = np.array([1 if both is None else both[1] / both[0] for both in each], float)
    return weights if (weights != 1).any() else None


def in_words(setting: Any, names: Sequence[str], weights: np.ndarray) -> str:
    heaviest = np.argsort(-weights, kind="stable")
    opening = "Rare classes are weighted up" if isinstance(setting, str) else "Classes are weighted"
    is_default = isinstance(setting, str) and setting == "auto"
    ending = remedy(" To count all alike, set {}.", named("class_weights", None)) if is_default else ""
    each = listed([f"{quoted(names[place])} by {weights[place]:.3g}" for place in heaviest])
    return f"{opening} in the loss: {each}.{ending}"


def _checked(owner: object, setting: str, shares: np.ndarray | None, count: int) -> np.ndarray:
    if setting not in ("auto", "balanced"):
        raise ConfigError(
            f'class_weights of {owner} is "balanced", "auto", a list or a dict by class, not {setting!r:.60}.'
        )
    if shares is None or len(shares) != count:
        raise ConfigError(f"{owner} has to know how common each class is: call its link_loader(loader).")
    return shares


def _given(owner: object, setting: Any, names: Sequence[str]) -> np.ndarray | None:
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
