"""Chooses a split that does not leak training data into validation, and reports the reason.

It respects duplicates, groups, dates, overlapping windows, and what earlier runs were trained on.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import numpy as np

from veles_lite.error import LoaderError
from veles_lite.loader.findings import Findings
from veles_lite.loader.formats.dataset import PART_TITLES, PARTS
from veles_lite.loader.schedule import TEST, TRAIN, VALID
from veles_lite.loader.splitting import Split, joined
from veles_lite.loader.splitting.windows import Windows
from veles_lite.support.remedies import remedy, setting
from veles_lite.support.text import counted, quoted

SPLITS = ("random", "time")
#: Rows count as sorted by a date if it changes at least this often, with this share of the changes in one
#: direction. The rest may be where a table of several shops or patients starts over.
_ENOUGH_CHANGES, _ORDERED_SHARE = 8, 0.9
#: With fewer recordings than this, each is cut in time instead of being held out whole.
_ENOUGH_RECORDINGS = 5


def choose(
    split: Split,
    asked: str | None,
    groups: np.ndarray | None,
    dates: Mapping[str, np.ndarray],
    windows: Windows | None,
    findings: Findings,
) -> Split:
    """Return `split` changed into a split by time, by group or by recording, if the data calls for one.

    `asked` is the setting ``split``, and `dates` is `Dataset.times`.
    """
    train = split.given[TRAIN]
    if groups is not None:  # A sample without a group gets its own.
        groups = np.where(groups < 0, -1 - np.arange(len(groups)), groups)
        _doubt_shared(split, groups, "are in groups that training has too", findings)
    if windows is not None:
        _doubt_shared(split, windows.recordings, "overlap windows that are trained on", findings)
    if not (split.validates or split.fold):
        return split
    ordered = next((name for name, times in dates.items() if _is_ordered(times[train])), None)
    if asked == "time" or (asked is None and groups is None and ordered is not None):
        name = ordered or next(iter(dates), None)
        times = np.arange(sum(split.lengths), dtype=float) if name is None else dates[name]
        order = "their place in the data" if name is None else quoted(name)
        opening = "Samples are split by" if asked else "The rows are in the order of"
        findings.say(f"{opening} {order}: {_in_time(split)}{'' if asked else _or_at_random()}")
        if name is None and windows is not None:
            times = windows.progress() if _count(windows.recordings[train]) == 1 else times
        return dataclasses.replace(split, times=_of_groups(times, groups), windows=windows)
    if groups is not None:
        keys = joined(split.keys, groups if windows is None else joined(windows.recordings, groups))
        return _by_groups(split, keys if _count(keys[train]) > 1 else groups, findings)
    return split if windows is None else _by_recordings(split, windows, asked, findings)


def _by_groups(split: Split, keys: np.ndarray, findings: Findings) -> Split:
    """Return a split that keeps samples with equal `keys` together, or raise if no group can be held out."""
    split, count = dataclasses.replace(split, keys=keys), _count(keys[split.given[TRAIN]])
    if split.validates and not len(split.members()[VALID]):
        advice = remedy("To train without validation, set {}.", setting("validation_ratio", 0))
        raise LoaderError(
            f"Of {counted(count, 'group')}, none can be held out and leave each class several to train on. "
            f"{advice}"
        )
    findings.say(f"Each of the {count:,} groups stays on one side of the split.")
    return split


def _by_recordings(split: Split, windows: Windows, asked: str | None, findings: Findings) -> Split:
    """Return a split for overlapping windows: by whole recordings if there are enough, or else by time."""
    train = split.given[TRAIN]
    whole = dataclasses.replace(split, keys=joined(split.keys, windows.recordings))
    count = _count(windows.recordings[train])
    opening = f"The samples are overlapping windows of {counted(count, 'recording')}"
    if _count(np.asarray(whole.keys)[train]) >= max(_ENOUGH_RECORDINGS, split.fold[1] if split.fold else 0):
        held, usual = (len(each.members()[VALID]) for each in (whole, split))
        if usual <= 2 * held <= len(train):
            findings.say(f"{opening}. Each recording stays on one side of the split.")
            return whole
    if asked == "random":
        findings.doubt(f"{opening}, and fall on both sides of the random split, which flatters the score.")
        return split
    findings.say(f"{opening}. They are cut in time: {_in_time(split)} Windows across a cut are left out.")
    if split.labels is not None and count == _count(
        windows.recordings[train] * len(train) + split.labels[train]
    ):
        findings.doubt(
            "Each recording has one class, so the score may only show that they can be told apart."
        )
    return dataclasses.replace(split, times=windows.progress(), windows=windows)


def _in_time(split: Split) -> str:
    if split.fold:
        return "each fold is tested on a later period than it learns from."
    return "the latest are held out for validation."


def _or_at_random() -> str:
    return remedy(" To hold out random ones, set {}.", setting("split", "random"))


def _is_ordered(times: np.ndarray) -> bool:
    """Return whether the rows are mostly sorted by these times, rising or falling."""
    steps = np.diff(times[~np.isnan(times)])
    rises, falls = np.count_nonzero(steps > 0), np.count_nonzero(steps < 0)
    return bool(rises + falls >= _ENOUGH_CHANGES and max(rises, falls) >= _ORDERED_SHARE * (rises + falls))


def _of_groups(times: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """Give all samples of a group the time of its latest sample."""
    if groups is None:
        return times
    places = np.unique_inverse(groups)[1]
    np.fmax.at(last := np.full(len(times), np.nan), places, times)
    return last[places]


def _doubt_shared(split: Split, keys: np.ndarray, fault: str, findings: Findings) -> None:
    """Warn if the data's own validation or test set shares `keys` with its training set."""
    given = split.given
    for kind in (TEST, VALID):
        if shared := np.count_nonzero(np.isin(keys[given[kind]], keys[given[TRAIN]])):
            findings.doubt(
                f"Of the {len(given[kind]):,} samples for {PART_TITLES[PARTS[kind]]}, {shared:,} {fault}, "
                "which flatters the score."
            )


def _count(keys: np.ndarray) -> int:
    return len(np.unique(keys))
