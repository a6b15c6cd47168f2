"""Tallies, which accumulate the metrics of a pass over a set on the host, one minibatch at a time."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from veles_lite.error import ConfigError
from veles_lite.tasks import metrics
from veles_lite.tasks.metrics import Figures, likeliest

#: The ``"sums"`` of one or more minibatches, and their ``"answers"`` and ``"truth"`` if the tally keeps
#: those.
Summary = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Score:
    """How a net did on some samples. Only classifiers have an accuracy and a confusion matrix."""

    samples: int
    loss: float
    accuracy: float | None = None
    #: The number of samples for each pair of classes, indexed as ``[true, predicted]``.
    confusion_matrix: np.ndarray | None = dataclasses.field(default=None, repr=False, compare=False)
    #: For validation and test sets: the metrics, and those of always guessing the training majority or mean.
    metrics: dict[str, float] = dataclasses.field(default_factory=dict, repr=False, compare=False)
    baseline: dict[str, float] = dataclasses.field(default_factory=dict, repr=False, compare=False)
    #: For validation and test sets, three rows: how often each class or tag was correct, true and predicted.
    counts: np.ndarray | None = dataclasses.field(default=None, repr=False, compare=False)


class Tally:
    """Accumulates what the metrics need from each minibatch.

    `shape` is that of one sample's answer. `usual` is the mean training target, if known, for the baseline.
    """

    #: The metrics that the tally can give, the most informative first.
    names: tuple[str, ...]
    #: Whether the tally keeps all answers, which ROC AUC and the choice of a threshold need.
    keeps = False

    def __init__(self, shape: tuple[int, ...], usual: np.ndarray | None) -> None:
        self._shape, self.usual = shape, usual
        self.clear()

    def clear(self) -> None:
        self._sums: np.ndarray | None = None
        self._kept: list[tuple[np.ndarray, np.ndarray]] = []

    def summary(self, answers: np.ndarray, truth: np.ndarray, threshold: float | None) -> Summary:
        """Return the summary of one minibatch, for `add`. With several processes, all summaries are added."""
        kept = {"answers": answers.reshape(len(answers), *self._shape).copy(), "truth": truth.copy()}
        return {"sums": self._sums_of(answers, truth, threshold), **(kept if self.keeps else {})}

    def add(self, summary: Mapping[str, np.ndarray]) -> None:
        self._sums = summary["sums"] + (0 if self._sums is None else self._sums)
        if self.keeps:
            self._kept.append((summary["answers"], summary["truth"]))

    def whole(self) -> Summary | None:
        """Return everything that was added as one summary, or None if nothing was."""
        if self._sums is None:
            return None
        kept = map(np.concatenate, zip(*self._kept, strict=True))
        return {"sums": self._sums.copy(), **dict(zip(("answers", "truth"), kept, strict=False))}

    def completed(self, score: Score, threshold: float | None) -> Score:
        """Return `score` with the metrics of everything that was added."""
        raise NotImplementedError

    def best_threshold(self) -> float | None:
        return None

    def _sums_of(self, answers: np.ndarray, truth: np.ndarray, threshold: float | None) -> np.ndarray:
        """Return the statistics of a minibatch that can be summed over minibatches."""
        raise NotImplementedError

    def _chosen(self, figures: Mapping[str, Any], *more: str) -> Figures:
        """Return the finite `figures` whose names are in `names` or `more`."""
        values = ((name, figures.get(name)) for name in (*more, *self.names))
        return {name: float(value) for name, value in values if value is not None and math.isfinite(value)}


class WholeTally(Tally):
    """Keeps all answers and targets, from which `measure` computes the metrics called `names`."""

    keeps = True

    def __init__(
        self,
        shape: tuple[int, ...],
        usual: np.ndarray | None,
        names: tuple[str, ...],
        measure: Callable[[np.ndarray, np.ndarray], Figures],
    ) -> None:
        super().__init__(shape, usual)
        self.names, self._measure = tuple(name for name in names if name != "accuracy"), measure

    def completed(self, score: Score, threshold: float | None) -> Score:
        if (whole := self.whole()) is None:
            return score
        answers, truth, baseline = whole["answers"], whole["truth"], {}
        figures = self._measure(answers, truth)
        if unknown := [name for name in figures if name not in ("accuracy", *self.names)]:
            raise ConfigError(f"measure gives {unknown[0]!r}, which is not among the task's METRICS.")
        if self.usual is not None and self.usual.size == math.prod(self._shape):
            guesses = np.broadcast_to(self.usual.reshape(self._shape), answers.shape)
            baseline = self._chosen(self._measure(guesses.copy(), truth), "accuracy")
        accuracy = self._chosen(figures, "accuracy").get("accuracy", score.accuracy)
        return dataclasses.replace(score, accuracy=accuracy, metrics=self._chosen(figures), baseline=baseline)

    def _sums_of(self, answers: np.ndarray, truth: np.ndarray, threshold: float | None) -> np.ndarray:
        return np.array([len(answers)])


class ValueTally(Tally):
    """The tally for regression. The pixels of an image are pooled for each channel."""

    names = ("r2", "rmse", "mae")

    def completed(self, score: Score, threshold: float | None) -> Score:
        if self._sums is None:
            return score
        squares, sizes, guess_squares, guess_sizes, first, second = self._sums[1:] / self._sums[0]
        # `first` and `second` are the targets' moments. A variance within their rounding error counts as 0.
        variance = np.where(second - first**2 > 1e-12 * second, second - first**2, 0)
        own, guessed = (
            metrics.of_errors(*e, variance) for e in ((squares, sizes), (guess_squares, guess_sizes))
        )
        baseline = {} if self.usual is None else self._chosen(guessed)
        return dataclasses.replace(score, metrics=self._chosen(own), baseline=baseline)

    @np.errstate(over="ignore", invalid="ignore")
    def _sums_of(self, answers: np.ndarray, truth: np.ndarray, threshold: float | None) -> np.ndarray:
        channels = 1 if len(self._shape) == 2 else self._shape[-1]
        true = truth.reshape(len(truth), math.prod(self._shape) // channels, channels).astype(float)
        guess = np.zeros(true.shape[1:]) if self.usual is None else self.usual.reshape(true.shape[1:])
        error, miss, offset = answers.reshape(true.shape) - true, true - guess, true - guess.mean(0)
        terms = (error**2, np.abs(error), miss**2, np.abs(miss), offset, offset**2)
        return np.array([np.full(channels, true.size // channels), *(term.sum((0, 1)) for term in terms)])


class ClassTally(Tally):
    """The tally for a class for each sample or pixel.

    Answers hold all probabilities, or only that of class 1.
    """

    #: The metrics that follow from the counts of each class, and the function that computes them.
    _of_counts: tuple[str, ...] = ("balanced_accuracy", "macro_f1", "micro_f1")
    _figures = staticmethod(metrics.of_classes)

    def __init__(self, shape: tuple[int, ...], usual: np.ndarray | None) -> None:
        super().__init__(shape, usual)
        self._classes, is_dense = max(2, shape[-1]), math.prod(shape[:-1]) > 1
        self.keeps = self._can_keep() and not is_dense
        self.names = self._of_counts
        if is_dense or self.keeps:
            self.names = ("mean_iou" if is_dense else "roc_auc", *self._of_counts)

    def completed(self, score: Score, threshold: float | None) -> Score:
        if (whole := self.whole()) is None or not whole["sums"][3].any():
            return score
        counts, area = whole["sums"], None
        if self.keeps:
            counts = self._sums_of(whole["answers"], whole["truth"], threshold)
            area = metrics.roc_auc(*self._yes_and_no(whole))
        figures, baseline = self._figures(*counts[:3]) | {"roc_auc": area}, {}
        if self.usual is not None:
            guessed = self._figures(counts[1] * self._guess(), counts[1], counts[3] * self._guess())
            baseline = self._chosen(guessed | {"roc_auc": None if area is None else 0.5}, "accuracy")
        matrix = score.confusion_matrix
        if self._classes == 2 and "accuracy" in figures:
            (no, yes), (noes, yeses) = counts[:2]
            matrix = np.array([[no, noes - no], [yeses - yes, yes]])
        accuracy = self._chosen(figures, "accuracy").get("accuracy")
        return Score(score.samples, score.loss, accuracy, matrix, self._chosen(figures), baseline, counts[:3])

    def best_threshold(self) -> float | None:
        whole = self.whole() if self.keeps else None
        return None if whole is None else metrics.best_threshold(*self._yes_and_no(whole))

    def _can_keep(self) -> bool:
        return self._classes == 2

    def _guess(self) -> np.ndarray:
        """Return for each class whether the baseline predicts it."""
        return np.arange(self._classes) == np.argmax(self.usual)  # type: ignore[arg-type]

    def _yes_and_no(self, whole: Summary) -> tuple[np.ndarray, np.ndarray]:
        """Return the kept probabilities of yes, and whether each is truly yes, with a column for each tag."""
        truth = whole["truth"].reshape(-1, 1)
        counts = truth[:, 0] >= 0
        return whole["answers"].reshape(len(truth), -1)[counts, -1:], truth[counts] >= 0.5

    def _sums_of(self, answers: np.ndarray, truth: np.ndarray, threshold: float | None) -> np.ndarray:
        """Return four rows: each class's correct, true and predicted counts, and the number of labels.

        Negative labels are not counted.
        """
        counts = truth.ravel() >= 0
        true = (truth.ravel()[counts] + 0.5).astype(np.intp)
        predicted = likeliest(answers.reshape(-1, self._shape[-1]), threshold)[counts]
        rows = [np.bincount(x, minlength=self._classes) for x in (true[true == predicted], true, predicted)]
        return np.array([*rows, np.full(self._classes, len(true))])


class TagTally(ClassTally):
    """The tally for several yes/no tags."""

    _of_counts = ("micro_f1", "macro_f1")
    _figures = staticmethod(metrics.of_tags)

    def _can_keep(self) -> bool:
        return True

    def _guess(self) -> np.ndarray:
        return np.asarray(self.usual) >= 0.5

    def _yes_and_no(self, whole: Summary) -> tuple[np.ndarray, np.ndarray]:
        return whole["answers"].reshape(-1, self._classes), whole["truth"].reshape(-1, self._classes) >= 0.5

    def _sums_of(self, answers: np.ndarray, truth: np.ndarray, threshold: float | None) -> np.ndarray:
        predicted, true = (
            answers.reshape(-1, self._classes) >= threshold,
            truth.reshape(-1, self._classes) >= 0.5,
        )
        return np.array(
            [(predicted & true).sum(0), true.sum(0), predicted.sum(0), np.full(self._classes, len(true))]
        )
