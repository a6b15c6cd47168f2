"""Regression: one number for each sample, several, or an image of them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from veles_lite.error import LoaderError
from veles_lite.support.remedies import keyword, remedy
from veles_lite.tasks.base import Given, Task, answer_source
from veles_lite.tasks.classes import are_whole

if TYPE_CHECKING:
    from veles_lite.loader.findings import Findings
    from veles_lite.loader.formats.dataset import Dataset


class Numbers(Task):
    """Regression, which users choose with ``targets="values"``. The loader may standardise the numbers."""

    NAME, PRIORITY = "values", -4
    IS_NORMALIZED = True

    @classmethod
    def suits(cls, dataset: Dataset) -> bool:
        """Accept any labelled data. This task is the fallback, which is tried last."""
        return True

    @classmethod
    def describe(cls, dataset: Dataset, findings: Findings) -> str:
        """Return the end of the sentence "Predicts ...", with a hint if the targets look like classes."""
        targets = np.asarray(dataset.answers)
        amount = "a number" if targets[:1].size == 1 else f"{' x '.join(map(str, targets.shape[1:]))} numbers"
        words = f"{answer_source(dataset)} as {amount}"
        if targets.dtype.kind not in "uif" or not targets.size:
            return words
        if not (is_finite := np.isfinite(targets).reshape(len(targets), -1).all(1)).all():
            findings.add_warning(
                f"The target of {dataset.name_of(int(is_finite.argmin()))} is NaN or infinite."
            )
            return words
        words += f", from {targets.min():.6g} to {targets.max():.6g}"
        if targets.ndim == 1 and are_whole(targets):
            return words + remedy(". If they are classes, set {}", keyword("targets", "labels"))
        has_pixels = targets.ndim > 2 and targets.shape[1:3] == dataset.samples.shape[1:3]
        if has_pixels and targets.dtype.kind != "f":
            return words + remedy(". If they are masks, set {}", keyword("targets", "masks"))
        return words

    @classmethod
    def encode(cls, given: Given) -> tuple[np.ndarray, list[Any]]:
        if given.names and given.values.ndim == 1:
            advice = remedy("Set {}.", keyword("targets", "labels"))
            raise LoaderError(f"{given.who} has classes, not numbers to predict. {advice}")
        return super().encode(given)

    def description(self) -> dict[str, Any]:
        """Return what the server tells a client about the model's output."""
        return super().description() | {"gives": "numbers"}
