"""Finds duplicate samples, which the split keeps on one side."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from veles_lite.loader.findings import Findings
from veles_lite.loader.formats.dataset import PART_TITLES, PARTS, Samples, spaced_rows
from veles_lite.loader.schedule import TEST, VALID
from veles_lite.loader.splitting import Split
from veles_lite.support.text import counted

#: Duplicates draw a warning if they are more than this share of a set.
_WORRYING_SHARE = 0.05
#: `are_observations` counts at least this many repeats, so that a few wrong labels do not decide it.
_MIN_REPEATS = 20


def find_duplicates(split: Split, samples: Samples, digests: np.ndarray, findings: Findings) -> None:
    """Report duplicates in `findings`, and set ``split.keys`` if they are to stay on one side."""
    keys = digests if split.labels is None else digests + split.labels.astype(np.uint64)
    if not (repeats := _count_repeats(keys)):
        return
    if _repeat_by_chance(samples, digests):
        findings.say(
            f"{counted(repeats, 'sample repeats', 'samples repeat')} others, "
            "as rows with so few possible values must."
        )
        return
    if split.labels is not None and are_observations(digests, split.labels):
        findings.say(
            f"{counted(repeats, 'sample repeats', 'samples repeat')} others. Equal inputs often differ "
            "in their labels, so they count as separate cases, not as copies."
        )
        return
    *others, train = np.split(keys, np.cumsum(split.lengths)[:-1])
    for part in (TEST, VALID):
        shared = int(np.isin(others[part], train).sum())
        _report(
            findings,
            shared,
            len(others[part]),
            f"for {PART_TITLES[PARTS[part]]}",
            "training samples, which flatters the score.",
        )
    copies, fate = _count_repeats(train), ""
    if copies and (split.fold or split.validates):
        usual, split.keys = len(split.members()[VALID]), keys
        fate = " They stay on one side of the validation split."
        if 2 * len(split.members()[VALID]) < usual:
            split.keys = None
            fate = " Too few differ to keep them out of validation, which flatters its score."
    _report(findings, copies, len(train), "to train on", f"others.{fate}")


def _count_repeats(keys: np.ndarray) -> int:
    """Return how many keys are equal to an earlier one."""
    return int((np.diff(np.sort(keys)) == 0).sum())


def are_observations(digests: np.ndarray, labels: np.ndarray) -> bool:
    """Return whether equal inputs mostly differ in their labels, not counting the commonest class.

    They are then separate observations, and not duplicates. Holding out all repeats with one label would
    leave only the contradicting labels to train on.
    """
    # For each sample, these count the samples with its input, and those with its input and its label.
    groups = (np.unique_all(keys) for keys in (digests, digests + labels.astype(np.uint64)))
    alike, agreeing = (each.counts[each.inverse_indices] for each in groups)
    repeated = (alike > 1) & (labels != np.bincount(labels).argmax())
    return bool(2 * np.sum((alike > agreeing) & repeated) > max(repeated.sum(), _MIN_REPEATS))


def _report(findings: Findings, copies: int, total: int, purpose: str, of_what: str) -> None:
    """Report `copies` duplicates among `total` samples, as a warning if they are many."""
    if copies:
        findings.add(
            f"Of the {total:,} samples {purpose}, {counted(copies, 'is a copy', 'are copies')} of {of_what}",
            is_warning=copies > _WORRYING_SHARE * total,
        )


def _repeat_by_chance(samples: Samples, digests: np.ndarray) -> bool:
    """Return whether rows have so few possible values that new data would repeat the known rows too.

    Holding out all repeats of a row would then hide a legitimate case from training.
    """
    if len(samples.shape) != 2:
        return False
    distinct = np.sort(np.unique(digests, return_index=True)[1])
    matches = float(len(distinct))  # The expected matches of a new row, for independent columns.
    for column in _variables(spaced_rows(samples, distinct)):
        matches *= np.square(np.unique(column, return_counts=True)[1] / len(column)).sum()
        if matches < 0.5:
            return False
    return True


def _variables(rows: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the columns of `rows`, with each run of one-hot columns merged into one column of codes."""
    code = np.zeros(len(rows))
    for index, column in enumerate(rows.T, 1):
        if not np.isin(column, (0, 1)).all():
            yield column
            continue
        if code[column == 1].any():
            yield code
            code = np.zeros(len(rows))
        code[column == 1] = index
    yield code
