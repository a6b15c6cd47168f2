"""What a task makes of a data set's answers, and what looks odd about them."""

from __future__ import annotations

import numpy as np

from veles_lite.error import LoaderError
from veles_lite.loader.digests import digests_of
from veles_lite.loader.findings import Findings
from veles_lite.loader.formats.dataset import Dataset
from veles_lite.loader.splitting.copies import are_observations
from veles_lite.support.remedies import remedy, setting
from veles_lite.tasks import Reconstruction, Takes, Task

#: A table needs this many rows to count as having repeated cases.
_LONG_TABLE = 5000


def has_repeated_cases(dataset: Dataset, task: type[Task]) -> bool:
    """Return whether most rows of a long table repeat others, often with another label.

    The hashes stay in ``dataset.samples.digests``, so the loader need not compute them again.
    """
    samples = dataset.samples
    is_long_table = dataset.reader.NAME == "table" and len(samples) >= _LONG_TABLE
    if (
        not is_long_table
        or task.TAKES not in (Takes.CLASS, Takes.YES_OR_NO)
        or np.ndim(answers := np.asarray(dataset.answers)) > 1
    ):
        return False
    digests = samples.digests = digests_of(samples) if samples.digests is None else samples.digests
    is_mostly = 2 * len(np.unique(digests)) < len(digests)
    return is_mostly and are_observations(digests, np.unique(answers, return_inverse=True)[1])


def findings_of(dataset: Dataset, task: type[Task]) -> Findings:
    """Return the findings of `dataset`, after a first sentence that says what `task` predicts."""
    findings = dataset.findings.copy()
    if dataset.reader.masks and task.TAKES not in (Takes.MASK, Takes.NOTHING):
        advice = remedy(
            "Set {}, as the workflow of 'veles-lite new' does.",
            setting("loss_function", "pixels"),
            otherwise=remedy("Set {}.", setting("targets", "masks"), otherwise="Use 'veles-lite new'."),
        )
        raise LoaderError(
            f"{dataset.description} holds images and their masks. {advice} "
            "If its folders are classes, rename them."
        )
    predicted = (Reconstruction if dataset.answers is None else task).describe(dataset, findings)
    if dataset.weights is not None:
        findings.say(
            f"Samples count by their weights, from {dataset.weights.min():g} to {dataset.weights.max():g}."
        )
    findings.facts.insert(0, f"Predicts {predicted}.")
    return findings
