"""Finds duplicate samples. A copy of a training sample in the validation set would inflate the score."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from veles_lite.loader.findings import Findings
from veles_lite.loader.formats.dataset import PART_TITLES, PARTS, Samples, spaced_rows
from veles_lite.loader.schedule import TEST, TRAIN, VALID
from veles_lite.loader.splitting import Split
from veles_lite.support.text import counted

#: Duplicates draw a warning if they are more than this share of a set.
_WARNING_SHARE = 0.05
#: Fewer repeats than this are treated as this many, so that a few wrong labels cannot make a majority.
_MIN_REPEATS = 20


def find_duplicates(split: Split, samples: Samples, digests: np.ndarray, findings: Findings) -> None:
    """Report duplicates in `findings`, and set ``split.keys`` if they are to stay on one side."""
    # Samples are duplicates only if their labels are equal too, so the label is added to the hash.
    keys = digests if split.labels is None else digests + split.labels.astype(np.uint64)
    if not (repeats := _count_repeats(keys)):
        return
    if _repeat_by_chance(samples, digests):
        findings.add_fact(
            f"{counted(repeats, 'sample repeats', 'samples repeat')} others, "
            "as rows with so few possible values must."
        )
        return
    if split.labels is not None and are_separate_observations(digests, split.labels):
        findings.add_fact(
            f"{counted(repeats, 'sample repeats', 'samples repeat')} others. Equal inputs often differ "
            "in their labels, so they count as separate cases, not as copies."
        )
        return
    keys_by_set = np.split(keys, np.cumsum(split.lengths)[:-1])
    train = keys_by_set[TRAIN]
    for kind in (TEST, VALID):
        shared = int(np.isin(keys_by_set[kind], train).sum())
        purpose = f"for {PART_TITLES[PARTS[kind]]}"
        _report(
            findings, shared, len(keys_by_set[kind]), purpose, "training samples, which flatters the score."
        )
    copies, outcome = _count_repeats(train), ""
    if copies and (split.fold or split.needs_validation):
        plain_size = len(split.members()[VALID])
        split.keys = keys
        outcome = " They stay on one side of the validation split."
        if len(split.members()[VALID]) < plain_size / 2:  # The groups of copies are too large to hold out.
            split.keys = None
            outcome = " Too few differ to keep them out of validation, which flatters its score."
    _report(findings, copies, len(train), "to train on", f"others.{outcome}")


def _count_repeats(keys: np.ndarray) -> int:
    """Return how many keys are equal to an earlier one."""
    return int((np.diff(np.sort(keys)) == 0).sum())


def are_separate_observations(digests: np.ndarray, labels: np.ndarray) -> bool:
    """Return whether equal inputs mostly differ in their labels, not counting the commonest class.

    They are then separate observations, and not duplicates. Holding out all repeats with one label would
    leave only the contradicting labels to train on.
    """
    # For each sample, these count the samples with its input, and those with its input and its label.
    groups = (np.unique_all(keys) for keys in (digests, digests + labels.astype(np.uint64)))
    same_input, same_input_and_label = (each.counts[each.inverse_indices] for each in groups)
    repeated = (same_input > 1) & (labels != np.bincount(labels).argmax())
    contradicted = repeated & (same_input > same_input_and_label)
    return bool(contradicted.sum() > max(repeated.sum(), _MIN_REPEATS) / 2)


def _report(findings: Findings, copies: int, total: int, purpose: str, of_what: str) -> None:
    """Report `copies` duplicates among `total` samples, as a warning if they are many."""
    if copies:
        findings.add(
            f"Of the {counted(total, 'sample')} {purpose}, "
            f"{counted(copies, 'is a copy', 'are copies')} of {of_what}",
            is_warning=copies > _WARNING_SHARE * total,
        )


def _repeat_by_chance(samples: Samples, digests: np.ndarray) -> bool:
    """Return whether rows have so few possible values that new data would repeat the known rows too.

    Holding out all repeats of a row would then hide a legitimate case from training.
    """
    if len(samples.shape) != 2:
        return False
    distinct = np.sort(np.unique(digests, return_index=True)[1])
    # If the columns were independent, a new row would equal this many known rows. Each column multiplies it
    # by the probability that two rows agree in that column.
    expected_matches = float(len(distinct))
    for column in _merge_one_hot_columns(spaced_rows(samples, distinct)):
        expected_matches *= np.square(np.unique(column, return_counts=True)[1] / len(column)).sum()
        if expected_matches < 0.5:
            return False
    return True


def _merge_one_hot_columns(rows: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the columns of `rows`, with each run of one-hot columns merged into one column of codes."""
    code = np.zeros(len(rows))
    for index, column in enumerate(rows.T, 1):
        if not np.isin(column, (0, 1)).all():
            yield column
            continue
        if code[column == 1].any():  # A second 1 in a row means that the next one-hot variable has begun.
            yield code
            code = np.zeros(len(rows))
        code[column == 1] = index
    yield code
