"""Metric accumulators, here called tallies, and the `Score` that they produce.

A tally plays the part of a ``torchmetrics.Metric``. It runs on the host during a pass over the validation or
the test set. `Task.tally` chooses its class, and the evaluator uses it like this::

    for answers, truth in minibatches:
        tally.add(tally.summarize(answers, truth, threshold))
    score = tally.add_metrics_to(score, threshold)

`answers` are the net's outputs after the task's activation, and `truth` holds the labels or the targets.
Summarising and adding are separate, so that each process can add the summaries of the other processes too.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from veles_lite.error import ConfigError
from veles_lite.tasks import metrics
from veles_lite.tasks.metrics import Figures, likeliest

#: What a tally needs of some samples. ``"sums"`` holds statistics that can be added up over minibatches.
#: ``"answers"`` and ``"truth"`` are present only if the tally has `keeps_answers` set.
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
    """The base of the metric accumulators.

    `shape` is the shape of one sample's answer. `training_mean` is the mean target of the training set, or
    for classes the share of each class. The baseline is computed from it, unless it is None.
    """

    #: The metrics that the tally can give, the most informative first.
    names: tuple[str, ...]
    #: Whether the tally stores each sample's answer, as ROC AUC and the choice of a threshold require.
    keeps_answers = False

    def __init__(self, shape: tuple[int, ...], training_mean: np.ndarray | None) -> None:
        self._shape, self.training_mean = shape, training_mean
        self.clear()

    def clear(self) -> None:
        """Forget everything that was added."""
        self._sums: np.ndarray | None = None
        self._answers: list[np.ndarray] = []
        self._truth: list[np.ndarray] = []

    def summarize(self, answers: np.ndarray, truth: np.ndarray, threshold: float | None) -> Summary:
        """Return the summary of one minibatch, to be passed to `add`. The tally itself does not change."""
        summary = {"sums": self._sums_of(answers, truth, threshold)}
        if self.keeps_answers:  # They are copied because the caller reuses its buffers.
            summary |= {"answers": answers.reshape(len(answers), *self._shape).copy(), "truth": truth.copy()}
        return summary

    def add(self, summary: Mapping[str, np.ndarray]) -> None:
        """Count the samples of `summary`."""
        self._sums = summary["sums"] + (0 if self._sums is None else self._sums)
        if self.keeps_answers:
            self._answers.append(summary["answers"])
            self._truth.append(summary["truth"])

    def total(self) -> Summary | None:
        """Return everything that was added as one summary, or None if nothing was."""
        if self._sums is None:
            return None
        total = {"sums": self._sums.copy()}
        if self.keeps_answers:
            total |= {"answers": np.concatenate(self._answers), "truth": np.concatenate(self._truth)}
        return total

    def add_metrics_to(self, score: Score, threshold: float | None) -> Score:
        """Return a copy of `score` that also has the metrics and the baseline of all that was added."""
        raise NotImplementedError

    def best_threshold(self) -> float | None:
        """Return the yes-or-no threshold that does best on all that was added, or None if there is none."""
        return None

    def _sums_of(self, answers: np.ndarray, truth: np.ndarray, threshold: float | None) -> np.ndarray:
        """Return the statistics of a minibatch that can be summed over minibatches."""
        raise NotImplementedError

    def _select_metrics(self, figures: Mapping[str, float | None], with_accuracy: bool = False) -> Figures:
        """Return the entries of `figures` that are in `names`, leaving out None, NaN and infinity."""
        names = ("accuracy", *self.names) if with_accuracy else self.names
        values = ((name, figures.get(name)) for name in names)
        return {name: float(value) for name, value in values if value is not None and math.isfinite(value)}


class MeasureTally(Tally):
    """The tally of a task that has its own ``METRICS``, which are called `names`.

    It stores all answers and targets, and calls `measure` on them at the end.
    """

    keeps_answers = True

    def __init__(
        self,
        shape: tuple[int, ...],
        training_mean: np.ndarray | None,
        names: tuple[str, ...],
        measure: Callable[[np.ndarray, np.ndarray], Figures],
    ) -> None:
        super().__init__(shape, training_mean)
        self.names = tuple(name for name in names if name != "accuracy")  # A Score has a field for that.
        self._measure = measure

    def add_metrics_to(self, score: Score, threshold: float | None) -> Score:
        if (total := self.total()) is None:
            return score
        answers, truth = total["answers"], total["truth"]
        figures = self._measure(answers, truth)
        if unknown := [name for name in figures if name not in ("accuracy", *self.names)]:
            raise ConfigError(f"measure gives {unknown[0]!r}, which is not among the task's METRICS.")
        baseline = {}
        if self.training_mean is not None and self.training_mean.size == math.prod(self._shape):
            guesses = np.broadcast_to(self.training_mean.reshape(self._shape), answers.shape)
            baseline = self._select_metrics(self._measure(guesses.copy(), truth), with_accuracy=True)
        accuracy = self._select_metrics(figures, with_accuracy=True).get("accuracy", score.accuracy)
        return dataclasses.replace(
            score, accuracy=accuracy, metrics=self._select_metrics(figures), baseline=baseline
        )

    def _sums_of(self, answers: np.ndarray, truth: np.ndarray, threshold: float | None) -> np.ndarray:
        return np.array([len(answers)])


class _ErrorSums(NamedTuple):
    """The rows of a `RegressionTally`'s sums. Each has a number for each output or channel."""

    values: np.ndarray
    squared_error: np.ndarray
    absolute_error: np.ndarray
    baseline_squared_error: np.ndarray
    baseline_absolute_error: np.ndarray
    #: The targets minus the training mean. Centring them keeps their variance accurate.
    centred: np.ndarray
    centred_squared: np.ndarray


class RegressionTally(Tally):
    """The tally for numbers. If the targets are images, all pixels of a channel count as one output."""

    names = ("r2", "rmse", "mae")

    def add_metrics_to(self, score: Score, threshold: float | None) -> Score:
        if self._sums is None:
            return score
        mean = _ErrorSums(*(self._sums / _ErrorSums(*self._sums).values))
        variance = mean.centred_squared - mean.centred**2
        variance = np.where(variance > 1e-12 * mean.centred_squared, variance, 0)  # Less is only rounding.
        figures = metrics.regression_metrics(mean.squared_error, mean.absolute_error, variance)
        baseline = {}
        if self.training_mean is not None:
            errors = mean.baseline_squared_error, mean.baseline_absolute_error
            baseline = self._select_metrics(metrics.regression_metrics(*errors, variance))
        return dataclasses.replace(score, metrics=self._select_metrics(figures), baseline=baseline)

    @np.errstate(over="ignore", invalid="ignore")
    def _sums_of(self, answers: np.ndarray, truth: np.ndarray, threshold: float | None) -> np.ndarray:
        channels = 1 if len(self._shape) == 2 else self._shape[-1]  # Two axes are a grey image.
        shape = math.prod(self._shape) // channels, channels
        true = truth.reshape(len(truth), *shape).astype(float)
        guess = np.zeros(shape) if self.training_mean is None else self.training_mean.reshape(shape)
        error, baseline_error, centred = (
            answers.reshape(true.shape) - true,
            true - guess,
            true - guess.mean(0),
        )
        sums = _ErrorSums(
            values=np.full(channels, true.size // channels),
            squared_error=(error**2).sum((0, 1)),
            absolute_error=np.abs(error).sum((0, 1)),
            baseline_squared_error=(baseline_error**2).sum((0, 1)),
            baseline_absolute_error=np.abs(baseline_error).sum((0, 1)),
            centred=centred.sum((0, 1)),
            centred_squared=(centred**2).sum((0, 1)),
        )
        return np.array(sums)


class _Counts(NamedTuple):
    """The rows of a `ClassTally`'s sums. Each has a number for each class or tag."""

    #: The true positives.
    correct: np.ndarray
    #: How often the class is the label.
    true: np.ndarray
    #: How often the net chose the class.
    predicted: np.ndarray
    #: The number of labelled samples or pixels, which is the same for all classes.
    labelled: np.ndarray


class ClassTally(Tally):
    """The tally for one class for each sample or pixel. It also serves a single tag, as two classes.

    The last axis of the answers holds the probability of each class, or for a tag only that of yes.
    """

    #: The metrics that follow from `_Counts`, and the function that computes them.
    _COUNT_METRICS: tuple[str, ...] = ("balanced_accuracy", "macro_f1", "micro_f1")
    _compute_metrics = staticmethod(metrics.class_metrics)

    def __init__(self, shape: tuple[int, ...], training_mean: np.ndarray | None) -> None:
        super().__init__(shape, training_mean)
        self._classes = max(2, shape[-1])
        self.names = self._COUNT_METRICS
        if math.prod(shape[:-1]) > 1:  # An answer for each pixel would take too much memory to keep.
            self.names = ("mean_iou", *self._COUNT_METRICS)
        elif self._is_yes_or_no():
            self.names, self.keeps_answers = ("roc_auc", *self._COUNT_METRICS), True

    def add_metrics_to(self, score: Score, threshold: float | None) -> Score:
        if (total := self.total()) is None:
            return score
        counts, auc = _Counts(*total["sums"]), None
        if not counts.labelled.any():
            return score
        if self.keeps_answers:  # Count again, since the threshold may have been chosen after the pass.
            counts = _Counts(*self._sums_of(total["answers"], total["truth"], threshold))
            auc = metrics.roc_auc(*self._yes_columns(total))
        figures = self._compute_metrics(counts.correct, counts.true, counts.predicted) | {"roc_auc": auc}
        confusion = score.confusion_matrix
        if self._classes == 2 and "accuracy" in figures:  # The evaluator's own matrix ignores the threshold.
            right, wrong = counts.correct, counts.true - counts.correct
            confusion = np.array([[right[0], wrong[0]], [wrong[1], right[1]]])
        return dataclasses.replace(
            score,
            accuracy=self._select_metrics(figures, with_accuracy=True).get("accuracy"),
            confusion_matrix=confusion,
            metrics=self._select_metrics(figures),
            baseline=self._baseline(counts, has_auc=auc is not None),
            counts=np.array([counts.correct, counts.true, counts.predicted]),
        )

    def best_threshold(self) -> float | None:
        total = self.total() if self.keeps_answers else None
        return None if total is None else metrics.best_threshold(*self._yes_columns(total))

    def _baseline(self, counts: _Counts, has_auc: bool) -> Figures:
        """Return the metrics of giving the training set's most common answer for every sample."""
        if self.training_mean is None:
            return {}
        is_guessed = self._majority(self.training_mean)
        correct, predicted = np.where(is_guessed, counts.true, 0), np.where(is_guessed, counts.labelled, 0)
        figures = self._compute_metrics(correct, counts.true, predicted)
        return self._select_metrics(figures | {"roc_auc": 0.5 if has_auc else None}, with_accuracy=True)

    def _is_yes_or_no(self) -> bool:
        return self._classes == 2

    def _majority(self, shares: np.ndarray) -> np.ndarray:
        """Return for each class whether it is the most common answer, given the classes' `shares`."""
        return np.arange(self._classes) == np.argmax(shares)

    def _yes_columns(self, total: Summary) -> tuple[np.ndarray, np.ndarray]:
        """Return each sample's probability of yes, and whether its label is yes. Each tag has a column."""
        truth = total["truth"].reshape(-1, 1)
        is_labelled = truth[:, 0] >= 0
        return total["answers"].reshape(len(truth), -1)[is_labelled, -1:], truth[is_labelled] >= 0.5

    def _sums_of(self, answers: np.ndarray, truth: np.ndarray, threshold: float | None) -> np.ndarray:
        is_labelled = truth.ravel() >= 0
        true = (truth.ravel()[is_labelled] + 0.5).astype(np.intp)  # A tag's target may be a fraction.
        predicted = likeliest(answers.reshape(-1, self._shape[-1]), threshold)[is_labelled]
        counts = _Counts(
            correct=np.bincount(true[true == predicted], minlength=self._classes),
            true=np.bincount(true, minlength=self._classes),
            predicted=np.bincount(predicted, minlength=self._classes),
            labelled=np.full(self._classes, len(true)),
        )
        return np.array(counts)


class TagTally(ClassTally):
    """The tally for two or more tags, each of which is yes or no. Its counts are those of each tag's yes."""

    _COUNT_METRICS = ("micro_f1", "macro_f1")
    _compute_metrics = staticmethod(metrics.tag_metrics)

    def _is_yes_or_no(self) -> bool:
        return True

    def _majority(self, shares: np.ndarray) -> np.ndarray:
        return shares >= 0.5

    def _yes_columns(self, total: Summary) -> tuple[np.ndarray, np.ndarray]:
        return total["answers"].reshape(-1, self._classes), total["truth"].reshape(-1, self._classes) >= 0.5

    def _sums_of(self, answers: np.ndarray, truth: np.ndarray, threshold: float | None) -> np.ndarray:
        predicted = answers.reshape(-1, self._classes) >= threshold
        true = truth.reshape(-1, self._classes) >= 0.5
        counts = _Counts(
            correct=(predicted & true).sum(0),
            true=true.sum(0),
            predicted=predicted.sum(0),
            labelled=np.full(self._classes, len(true)),
        )
        return np.array(counts)
