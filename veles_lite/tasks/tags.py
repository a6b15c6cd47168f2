"""Multi-label classification: one or more yes/no tags, each with its own probability."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from veles_lite.error import LoaderError
from veles_lite.support.remedies import keyword, remedy
from veles_lite.support.text import counted, listed, quoted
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
from veles_lite.tasks.classes import Classes, class_name
from veles_lite.tasks.tallies import ClassTally, TagTally, Tally

if TYPE_CHECKING:
    from veles_lite.loader.findings import Findings
    from veles_lite.loader.formats.dataset import Dataset


class Tags(Classes):
    """The task ``"tags"``: each tag is yes or no. A single tag is shown as two classes."""

    NAME, PRIORITY = "tags", -2
    TAKES, HAS_LABELS = Takes.YES_OR_NO, False
    LOSS, ACTIVATION = "binary", "sigmoid"
    ALSO_CALLED = ("labels", "values", "masks")
    RECIPE = Recipe(weighs_classes=True)

    @classmethod
    def suits(cls, dataset: Dataset) -> bool:
        """Accept several columns of 0 and 1, unless they are one-hot classes."""
        labels = np.asarray(dataset.answers)
        if labels.ndim != 2 or labels.shape[1] < 2 or labels.dtype.kind not in "buif":
            return False
        is_one_hot = not dataset.label_names and (labels.sum(1) == 1).all()
        return bool(np.isin(labels, (0, 1)).all() and not is_one_hot)

    @classmethod
    def describe(cls, dataset: Dataset, findings: Findings) -> str:
        values, names = _as_tags(np.asarray(dataset.answers), dataset.label_names, dataset.name_of)
        opening = f"{answer_source(dataset)} as yes or no"
        if values.ndim > 2:
            return f"{opening} at each of {' x '.join(map(str, values.shape[1:]))} places"
        if len(shares := values.mean(0)) == 1:
            no, yes = map(quoted, names[:2])
            return f"{opening}, where {yes} is yes ({shares[0]:.1%}) and {no} is no"
        each = [f"{quoted(name)} ({share:.1%})" for name, share in zip(names, shares, strict=True)]
        return f"{opening} each, with these shares of yes: {listed(each)}"

    @classmethod
    def encode(cls, given: Given) -> tuple[np.ndarray, list[Any]]:
        return _as_tags(given.values, given.names, given.name_of)

    @classmethod
    def strata(cls, targets: np.ndarray) -> np.ndarray | None:
        """Stratify by each sample's rarest tag, with 0 for samples that have none."""
        if targets.ndim != 2:
            return None
        has_tag = targets[:, np.argsort(targets.sum(0), kind="stable")] >= 0.5
        return np.where(has_tag.any(1), 1 + has_tag.argmax(1), 0)

    @classmethod
    def output_shape(cls, target_shape: Shape, class_count: int) -> Shape:
        return target_shape

    @classmethod
    def answer_shape(cls, output_shape: Shape, target_shape: Shape) -> Shape:
        """A target with two axes is a grey image, and so has one tag at each pixel."""
        return (*target_shape, 1) if len(target_shape) == 2 else target_shape or (1,)

    def tally(self, training_mean: np.ndarray | None) -> Tally:
        if self.METRICS:
            return super().tally(training_mean)
        shares = None if training_mean is None else training_mean.reshape(-1, self.shape[-1]).mean(0)
        if self.shape[-1] > 1:
            return TagTally(self.shape, shares)
        # A single tag is scored as the two classes no and yes.
        return ClassTally(self.shape, None if shares is None else np.append(1 - shares, shares))

    def has_threshold(self, is_weighted: bool) -> bool:
        return True

    def best_by(self, is_weighted: bool) -> str:
        if self.METRICS:
            return super().best_by(is_weighted)
        return "micro_f1" if self.shape[-1] > 1 else self.tally(None).names[0]

    def decode(self, answers: np.ndarray) -> np.ndarray:
        """Return a boolean for each tag, or the class 0 or 1 if there is only one tag."""
        is_yes = answers >= (0.5 if self.threshold is None else self.threshold)
        return is_yes if self.size > 1 else is_yes.reshape(-1).astype(np.intp)

    def columns(self) -> list[str]:
        return ["tags", *self.class_names] if self._has_several_tags else super().columns()

    def rows(self, answer: np.ndarray, frame: Frame | None) -> list[list[Cell]]:
        if not self._has_several_tags:
            return super().rows(answer, frame)
        return [["; ".join(self._tags_present(answer)), *cells_of(answer)]]

    def record(self, answer: np.ndarray, frame: Frame | None) -> dict[str, Any]:
        if not self._has_several_tags:
            return super().record(answer, frame)
        probabilities = dict(zip(self.class_names, to_json_values(answer.reshape(-1)), strict=True))
        return {"tags": self._tags_present(answer), "probabilities": probabilities}

    def description(self) -> dict[str, Any]:
        if not self._has_several_tags:
            return super().description()
        return super().description() | {"gives": counted(self.size, "tag")}

    def gallery(self, are_images: bool) -> Gallery | None:
        if len(self.shape) > 1:  # The report shows tags for each pixel as plain numbers.
            return Task(self.shape).gallery(are_images)
        return super().gallery(are_images)

    def judge(self, answers: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        if len(self.shape) > 1:
            return Task(self.shape).judge(answers, targets)
        if self.size == 1:
            return super().judge(answers, targets)
        return np.abs(answers - targets).max(1), targets >= 0.5, answers

    def spelled(self, value: np.ndarray) -> str:
        if len(self.shape) > 1:
            return Task(self.shape).spelled(value)
        if self.size == 1:
            return super().spelled(value)
        return listed([class_name(tag, self.class_names) for tag in np.flatnonzero(value).tolist()]) or "none"

    @property
    def _has_several_tags(self) -> bool:
        """Whether there are several tags, each with a name."""
        return len(self.class_names) == self.size > 1

    def _tags_present(self, answer: np.ndarray) -> list[str]:
        return list(itertools.compress(self.class_names, self.decode(answer[None]).reshape(-1)))


def _as_tags(
    values: np.ndarray, names: list[str] | None, name_of: Callable[[int], str]
) -> tuple[np.ndarray, list[str]]:
    """Return a number from 0 to 1 for each tag of each sample, and the tags' names.

    A single tag has two names, for no and for yes. It may be given as any two classes, and then the class
    that sorts last means yes.
    """
    is_numeric = values.dtype.kind in "buif"
    is_wrong = ~((values >= 0) & (values <= 1)) if is_numeric else np.ones(values.shape, bool)
    if values[:1].size == 1 and (names or is_wrong.any() or values.dtype == bool):
        classes, firsts, indices, counts = np.unique(
            values, return_index=True, return_inverse=True, return_counts=True
        )
        shown = [names[label] if names else str(label) for label in classes.tolist()]
        if len(classes) == 2 and not (is_numeric and np.isnan(classes).any()):
            return indices.reshape(-1, 1).astype(np.float32), shown
        if names or not is_numeric:
            advice = remedy(
                "For more, set {}.",
                keyword("loss_function", "softmax"),
                otherwise=remedy("For more, set {}.", keyword("targets", "labels")),
            )
            raise LoaderError(
                f"Yes or no takes 2 classes, and the labels have {len(classes):,}, such as "
                f"{shown[counts.argmin()]!r:.60} at {name_of(int(firsts[counts.argmin()]))}. {advice}"
            )
    if is_wrong.any():
        index = np.unravel_index(is_wrong.argmax(), values.shape)
        raise LoaderError(
            f"The label {values[index].item()!r:.60} of {name_of(int(index[0]))} is neither yes nor no, "
            "which are 1 and 0."
        )
    values = values.reshape(-1, 1) if values.ndim == 1 else values
    count = 1 if values.ndim == 3 else values.shape[-1]  # Three axes are a batch of grey images.
    return values.astype(np.float32), names or list(map(str, range(max(2, count))))
