"""Classification: one class for each sample."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from veles_lite.error import LoaderError
from veles_lite.support.remedies import keyword, remedy
from veles_lite.support.text import counted, listed, quoted, shortened
from veles_lite.tasks.base import (
    Cell,
    Frame,
    Gallery,
    Given,
    Recipe,
    Shape,
    Takes,
    Task,
    answer_source,
    cells_of,
    to_json_values,
)
from veles_lite.tasks.metrics import Metric, likeliest
from veles_lite.tasks.tallies import ClassTally, Tally

if TYPE_CHECKING:
    from veles_lite.loader.findings import Findings
    from veles_lite.loader.formats.dataset import Dataset

MAX_CLASSES = 100_000
#: Whole numbers are taken for classes if they have at most this many distinct values.
_MAX_GUESSED_CLASSES = 30
#: A training set with fewer samples than this gets no warnings about rare classes.
_MIN_SAMPLES = 10
#: A longer class name is shortened for display.
_LONGEST_NAME = 80


class Classes(Task):
    """The task ``"labels"``: each sample has one of several classes. The answers are their probabilities."""

    NAME, PRIORITY = "labels", -3
    TAKES, HAS_LABELS = Takes.CLASS, True
    LOSS, ACTIVATION = "softmax", "softmax"
    RECIPE = Recipe("softmax", weighs_classes=True)
    SPEC = ".4f"

    @classmethod
    def suits(cls, dataset: Dataset) -> bool:
        """Accept labels that are text, or whole numbers that repeat."""
        labels = np.asarray(dataset.answers)
        if dataset.label_names or labels.dtype.kind not in "uif":
            return True
        try:
            classes = np.unique(as_labels(labels)) if are_whole(labels) else None
        except LoaderError:  # There are several numbers for each sample.
            return False
        if classes is None or 2 * len(classes) > len(labels):  # Values that hardly repeat are amounts.
            return False
        # Any number of classes is accepted if they count up from 0 or 1, as integers or as one-hot rows.
        is_integer_or_one_hot = labels.dtype.kind != "f" or labels[0].size > 1
        is_consecutive = classes[0] in (0, 1) and classes[-1] - classes[0] == len(classes) - 1
        return bool(len(classes) <= _MAX_GUESSED_CLASSES or (is_integer_or_one_hot and is_consecutive))

    @classmethod
    def describe(cls, dataset: Dataset, findings: Findings) -> str:
        names, source = dataset.label_names, answer_source(dataset)
        first = sum(dataset.class_lengths[:-1])  # The training samples come after those of the other sets.
        labels = as_labels(np.asarray(dataset.answers))[first:]
        classes, indices, counts = np.unique(labels, return_index=True, return_counts=True)
        shown = [quoted(names[label]) if names else repr(label) for label in classes.tolist()]
        if len(labels) >= _MIN_SAMPLES and 2 * len(classes) > len(labels):
            advice = remedy(" If it holds numbers, set {}.", keyword("targets", "values"))
            findings.add_warning(
                f"There are {len(classes):,} classes in {len(labels):,} samples, such as {listed(shown, 3)}. "
                f"Is {source} what to predict?{advice}"
            )
        elif len(labels) >= _MIN_SAMPLES and len(single := np.flatnonzero(counts == 1)):
            where = [f"{shown[index]} ({dataset.name_of(first + int(indices[index]))})" for index in single]
            findings.add_warning(
                f"{counted(len(single), 'class has', 'classes have')} only one sample: {listed(where, 3)}."
            )
        words = f"{source} as one of {counted(len(classes), 'class', 'classes')}: {listed(shown)}"
        if not names and labels.dtype.kind in "ui" and len(classes) > 2:
            words += remedy(". If they are amounts, set {}", keyword("targets", "values"))
        return words

    @classmethod
    def encode(cls, given: Given) -> tuple[np.ndarray, list[Any]]:
        """Return each sample's index among the sorted training labels, and those labels."""
        labels, names = as_labels(given.values), given.names
        known = np.unique(labels[given.first_training :])
        if len(known) > MAX_CLASSES:
            raise LoaderError(f"The labels name {len(known):,} classes; the limit is {MAX_CLASSES:,}.")
        if missing := np.setdiff1d(labels[: given.first_training], known).tolist():
            shown = listed([repr(names[label] if names else label) for label in missing])
            raise LoaderError(
                f"No training sample has the class {shown}, which the validation or test samples have. "
                "Add some, or remove the class."
            )
        classes = [names[label] for label in known] if names else known.tolist()
        return np.searchsorted(known, labels).astype(np.int32), classes

    @classmethod
    def output_shape(cls, target_shape: Shape, class_count: int) -> Shape:
        return (class_count,)

    @classmethod
    def answer_shape(cls, output_shape: Shape, target_shape: Shape) -> Shape:
        return (int(np.prod(output_shape)),)

    def tally(self, training_mean: np.ndarray | None) -> Tally:
        return super().tally(training_mean) if self.METRICS else ClassTally(self.shape, training_mean)

    def has_threshold(self, is_weighted: bool) -> bool:
        return is_weighted and self.shape == (2,) and not self.METRICS

    def best_by(self, is_weighted: bool) -> str:
        if is_weighted and not self.METRICS:  # Plain accuracy would favour the common classes again.
            return self.tally(None).names[0]
        return super().best_by(is_weighted)

    def decode(self, answers: np.ndarray) -> np.ndarray:
        """Return a class number for each sample."""
        return likeliest(answers.reshape(len(answers), self.size), self.threshold)

    def columns(self) -> list[str]:
        return ["class", "probability"] if self._has_output_names else super().columns()

    def rows(self, answer: np.ndarray, frame: Frame | None) -> list[list[Cell]]:
        if not self._has_output_names:
            return super().rows(answer, frame)
        label = self.decode(answer[None])[0]
        return [[self.class_names[label], *cells_of(_all_probabilities(answer.reshape(1, -1))[0, label])]]

    def record(self, answer: np.ndarray, frame: Frame | None) -> dict[str, Any]:
        if not self._has_output_names:
            return super().record(answer, frame)
        probabilities = dict(
            zip(self.class_names, to_json_values(_all_probabilities(answer.reshape(1, -1))[0]), strict=True)
        )
        name = None if np.isnan(answer).any() else self.class_names[self.decode(answer[None])[0]]
        return {
            "class": name,
            "probability": None if name is None else probabilities[name],
            "probabilities": probabilities,
        }

    def description(self) -> dict[str, Any]:
        gives = counted(len(self.class_names), "class", "classes") if self.class_names else "numbers"
        return super().description() | {"gives": gives}

    def gallery(self, are_images: bool) -> Gallery | None:
        return Gallery("mistakes", "Most confident mistakes", Metric("Confidence", ".1%"))

    def judge(self, answers: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A misclassified sample's error is the highest probability that the net gives to a wrong class."""
        true, probabilities = np.floor(targets.reshape(-1) + 0.5).astype(int), _all_probabilities(answers)
        is_true_class = np.arange(probabilities.shape[1]) == true[:, None]
        best_wrong = np.where(is_true_class, -1, probabilities).max(1)
        # A decision threshold may still change, so in a model that has one, any sample may become a mistake.
        may_be_wrong = (probabilities.argmax(1) != true) | (self.threshold is not None)
        return np.where(may_be_wrong & (true >= 0), best_wrong, -1), true, answers

    def spelled(self, value: np.ndarray) -> str:
        return class_name(int(value), self.class_names)

    @property
    def _has_output_names(self) -> bool:
        """Whether there is a class name for each output, or two for a single output, which means yes.

        With a user's own loss, the net may have any number of outputs.
        """
        return len(self.class_names) == max(2, self.size)

    def _decoded_values(self, answer: np.ndarray, frame: Frame | None) -> np.ndarray:
        return answer


def class_name(label: int, class_names: list[str] | None) -> str:
    """Return the name of a class, shortened for display, or its number if it has no name."""
    if class_names and label < len(class_names):
        return shortened(class_names[label], _LONGEST_NAME)
    return str(label)


def as_labels(values: ArrayLike) -> np.ndarray:
    """Return one label for each sample, from a list, a column or one-hot rows."""
    labels = np.asarray(values)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels = labels.argmax(1)
    if labels.dtype.kind == "S":
        labels = np.char.decode(labels, "utf-8", "replace")
    if labels.ndim != 1 or (labels.dtype.kind == "f" and not are_whole(labels)):
        numbers = keyword("targets", "values")
        advice = remedy(
            "To predict numbers, set {} with {}.",
            numbers,
            keyword("loss_function", "mse"),
            otherwise=remedy("To predict numbers, set {}.", numbers),
        )
        raise LoaderError(
            f"Class labels are whole numbers or text, one for each sample, and these are not. {advice}"
        )
    return labels.astype(np.int64) if labels.dtype.kind == "f" else labels


def are_whole(values: np.ndarray) -> bool:
    """Return whether all values are whole numbers that fit into int64."""
    return bool(((np.abs(values) < np.float64(2**63)) & (values == np.floor(values))).all())


def _all_probabilities(answers: np.ndarray) -> np.ndarray:
    """Return the probabilities of all classes, from rows that may hold only the probability of yes."""
    return answers if answers.shape[1] > 1 else np.hstack([1 - answers, answers])
