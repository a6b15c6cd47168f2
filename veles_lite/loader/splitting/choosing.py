"""Chooses a split that does not leak training data into validation, and reports the reason.

It respects duplicates, groups, dates, overlapping windows, and what earlier runs were trained on.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from veles_lite.error import LoaderError
from veles_lite.loader.findings import Findings
from veles_lite.loader.formats.base import Format
from veles_lite.loader.formats.dataset import PART_TITLES, PARTS, Samples, digests_of, fingerprint
from veles_lite.loader.schedule import TEST, TRAIN, VALID
from veles_lite.loader.splitting import Split, history, merge_groups
from veles_lite.loader.splitting.duplicates import find_duplicates
from veles_lite.loader.splitting.windows import Windows, find_windows
from veles_lite.loader.stored_run import stored_run
from veles_lite.support.remedies import keyword, remedy
from veles_lite.support.text import counted, quoted

#: A larger data set is not hashed, and so not searched for duplicates.
_MAX_BYTES_EXAMINED = 1 << 32
SPLITS = ("random", "time")
#: Rows count as sorted by a date if it changes at least this often, with this fraction of the changes in one
#: direction. The other changes may be where a table of several shops or patients starts over.
_MIN_CHANGES, _ORDERED_SHARE = 8, 0.9
#: With fewer recordings than this, each is cut in time instead of being held out whole.
_MIN_RECORDINGS = 5


def digests_within_limits(samples: Samples) -> np.ndarray | None:
    """Return the hash of each sample, or None if computing them would take too long."""
    if samples.digests is not None or samples.prefers_streaming:
        return samples.digests
    return digests_of(samples) if len(samples) * samples.sample_bytes <= _MAX_BYTES_EXAMINED else None


class SplitChooser:
    """Examines the samples once, chooses their split, and describes it for the snapshot.

    `requested` is the setting ``split``. `earlier` is the ``data`` entry of the snapshot that the run starts
    from.
    """

    def __init__(
        self,
        samples: Samples,
        reader: Format,
        requested: str | None,
        earlier: Mapping[str, Any] | None,
        findings: Findings,
    ) -> None:
        self._samples, self._form, self._requested, self._findings = samples, reader.form, requested, findings
        self._stored = stored_run()
        self._earlier = earlier if self._stored is None else None
        self.digests = digests_within_limits(samples)
        if self.digests is None and not samples.prefers_streaming:
            findings.add_fact("The samples are too large to be searched for copies, overlaps or changes.")
        # The hashes of two runs are comparable only if both read their samples in the same way.
        reading = json.dumps(reader.to_stored(), sort_keys=True).encode()
        self._read_as = fingerprint(np.frombuffer(reading, np.uint8), samples.shape[1:])

    def choose(self, split: Split, groups: np.ndarray | None, dates: Mapping[str, np.ndarray]) -> Split:
        """Return the split that suits the data, starting from the plain random `split`."""
        stored, findings = self._stored, self._findings
        split = split if stored is None else history.match_validation_source(split, stored)
        if self.digests is not None:
            find_duplicates(split, self._samples, self.digests, findings)
        # The facts about a new split are held back, because a resumed run may not use it. Warnings are not.
        reasons = Findings(warnings=findings.warnings)
        windows = self._find_windows(split)
        chosen = choose_split(split, self._requested, reasons, groups=groups, dates=dates, windows=windows)
        if stored and (as_before := history.stored_split(chosen, split, self._requested, stored)):
            if chosen.keys is None and chosen.times is None:
                findings.add_fact("The samples stay split as in the stored run.")
            else:
                findings.add_warning(
                    "The samples stay split as in the stored run. A new run would be stricter."
                )
            return as_before
        findings.facts += reasons.facts
        if self._earlier is not None:
            chosen.was_trained_on = history.known_samples(
                chosen, self.digests, self._read_as, self._earlier, findings
            )
        return chosen

    def record(self, split: Split, members: list[np.ndarray]) -> dict[str, Any]:
        """Return the description of the split that a snapshot stores."""
        trained, read_as = None, self._read_as
        if self._stored is not None and self._stored.trained is not None:
            trained, read_as = self._stored.trained, self._stored.read_as or read_as
        elif self.digests is not None:
            trained = np.sort(history.short_digests(self.digests[members[TRAIN]]))
            if self._earlier is not None and split.was_trained_on is not None:
                trained = np.union1d(trained, self._earlier["trained"])
        settings = history.settings_of(split, self._requested)
        return {
            "sets": split.set_of_each_sample(members),
            "split_settings": settings,
            "trained": trained,
            "read_as": read_as,
        }

    def _find_windows(self, split: Split) -> Windows | None:
        """Return the overlapping windows among the samples, if they may be signals and have any."""
        samples, form = self._samples, self._form
        if not (split.needs_validation or split.fold or split.lengths[TEST] or split.lengths[VALID]):
            return None  # Nothing is held out, so no overlap can flatter a score.
        # Arrays without a layout may still be signals that were read as vectors or as grey images.
        may_be_signals = form or (samples.dtype != np.uint8 and samples.shape[3:] in ((), (1,)))
        if self.digests is None or not may_be_signals or len(samples.shape) < 2:
            return None
        return find_windows(samples, form.step_axis if form else 0, split.lengths[TRAIN])


def choose_split(
    split: Split,
    requested: str | None,
    findings: Findings,
    *,
    groups: np.ndarray | None,
    dates: Mapping[str, np.ndarray],
    windows: Windows | None,
) -> Split:
    """Return `split` changed into a split by time, by group or by recording, if the data calls for one.

    `requested` is the setting ``split``, and `dates` is `Dataset.times`.
    """
    train = split.original_members[TRAIN]
    if groups is not None:  # A sample without a group gets its own.
        groups = np.where(groups < 0, -1 - np.arange(len(groups)), groups)
        _warn_if_shared(split, groups, "a group", findings)
    if windows is not None:
        _warn_if_shared(split, windows.recordings, "a recording", findings)
    if not (split.needs_validation or split.fold):
        return split
    sorted_by = next((name for name, times in dates.items() if _is_ordered(times[train])), None)
    if requested == "time" or (requested is None and groups is None and sorted_by is not None):
        name = sorted_by or next(iter(dates), None)
        times = np.arange(sum(split.lengths), dtype=float) if name is None else dates[name]
        column = "their order in the data" if name is None else quoted(name)
        if requested:
            whole = "" if groups is None else "Each group stays whole, and has the time of its latest sample."
            findings.add_fact(f"Samples are split by {column}: {_explain_time_split(split)} {whole}")
        else:
            advice = remedy("To hold out random ones, set {}.", keyword("split", "random"))
            findings.add_fact(f"The rows are in the order of {column}: {_explain_time_split(split)} {advice}")
        if name is None and windows is not None:
            times = windows.progress() if _count_distinct(windows.recordings[train]) == 1 else times
        split = dataclasses.replace(split, times=_latest_in_group(times, groups), windows=windows)
        _warn_if_times_tie(split, "samples have" if groups is None else "groups end at", findings)
        return split
    if groups is not None:
        if requested is None and sorted_by is not None:
            advice = remedy("To hold out the latest groups, set {}.", keyword("split", "time"))
            findings.add_fact(
                f"The rows are in the order of {quoted(sorted_by)}, but groups are held out at random. "
                + advice
            )
        linked = groups if windows is None else merge_groups(windows.recordings, groups)
        keys = merge_groups(split.keys, linked)
        # If duplicates or overlaps link all groups into one, only the user's groups can be kept apart.
        return _split_by_groups(split, keys if _count_distinct(keys[train]) > 1 else groups, findings)
    return split if windows is None else _split_by_recordings(split, windows, requested, findings)


def _split_by_groups(split: Split, keys: np.ndarray, findings: Findings) -> Split:
    """Return a split that keeps samples with equal `keys` together, or raise if no group can be held out."""
    split, count = dataclasses.replace(split, keys=keys), _count_distinct(keys[split.original_members[TRAIN]])
    if split.needs_validation and not len(split.members()[VALID]):
        advice = remedy("To train without validation, set {}.", keyword("validation_ratio", 0))
        raise LoaderError(
            f"Of {counted(count, 'group')}, none can be held out and leave each class several to train on. "
            f"{advice}"
        )
    findings.add_fact(f"Each of the {count:,} groups stays on one side of the split.")
    return split


def _split_by_recordings(split: Split, windows: Windows, requested: str | None, findings: Findings) -> Split:
    """Return a split for overlapping windows: by whole recordings if there are enough, or else by time."""
    train = split.original_members[TRAIN]
    by_recording = dataclasses.replace(split, keys=merge_groups(split.keys, windows.recordings))
    count = _count_distinct(windows.recordings[train])
    opening = f"The samples are overlapping windows of {counted(count, 'recording')}"
    needed = max(_MIN_RECORDINGS, split.fold[1]) if split.fold else _MIN_RECORDINGS  # Each fold needs one.
    if _count_distinct(np.asarray(by_recording.keys)[train]) >= needed:
        held_count, random_count = (len(each.members()[VALID]) for each in (by_recording, split))
        # Whole recordings must give at least half the requested validation set, and at most half the data.
        if random_count <= 2 * held_count <= len(train):
            findings.add_fact(f"{opening}. Each recording stays on one side of the split.")
            return by_recording
    if requested == "random":
        findings.add_warning(
            f"{opening}, and fall on both sides of the random split, which flatters the score."
        )
        return split
    findings.add_fact(
        f"{opening}. They are cut in time: {_explain_time_split(split)} Windows across a cut are left out."
    )
    if split.labels is not None:
        recording_and_class = windows.recordings[train] * len(train) + split.labels[train]
        if _count_distinct(recording_and_class) == count:
            findings.add_warning(
                "Each recording has one class, so the score may only show that they can be told apart."
            )
    return dataclasses.replace(split, times=windows.progress(), windows=windows)


def _warn_if_times_tie(split: Split, subject: str, findings: Findings) -> None:
    """Warn if equal times make a split by time hold out nothing, or most of the samples."""
    if split.fold:
        return
    held, count = len(split.members()[VALID]), split.lengths[TRAIN]
    advice = remedy("To ignore the times, set {}.", keyword("split", "random"))
    if count > 1 and not held:
        findings.add_warning(f"All {subject} the same time, so none is held out for validation. {advice}")
    elif held > max(count / 2, 2 * split.validation_ratio * count):
        findings.add_warning(
            f"Most {subject} the same time, so {held:,} of the {count:,} samples are held out for "
            f"validation. {advice}"
        )


def _explain_time_split(split: Split) -> str:
    """Return the words that explain a split by time."""
    if split.fold:
        return "each fold is tested on a later period than it learns from."
    return "the latest are held out for validation."


def _is_ordered(times: np.ndarray) -> bool:
    """Return whether the rows are mostly sorted by these times, rising or falling."""
    steps = np.diff(times[~np.isnan(times)])
    rises, falls = np.count_nonzero(steps > 0), np.count_nonzero(steps < 0)
    return bool(rises + falls >= _MIN_CHANGES and max(rises, falls) >= _ORDERED_SHARE * (rises + falls))


def _latest_in_group(times: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """Give all samples of a group the time of its latest sample."""
    if groups is None:
        return times
    group_indices, latest = np.unique_inverse(groups).inverse_indices, np.full(len(times), np.nan)
    np.fmax.at(latest, group_indices, times)
    return latest[group_indices]


def _warn_if_shared(split: Split, keys: np.ndarray, what: str, findings: Findings) -> None:
    """Warn if the data's own validation or test set shares `keys` with its training set."""
    members = split.original_members
    for kind in (TEST, VALID):
        if shared := int(np.isin(keys[members[kind]], keys[members[TRAIN]]).sum()):
            findings.add_warning(
                f"Of the {counted(len(members[kind]), 'sample')} for {PART_TITLES[PARTS[kind]]}, "
                f"{counted(shared, 'shares', 'share')} {what} with the training set, "
                "which flatters the score."
            )


def _count_distinct(keys: np.ndarray) -> int:
    """Return the number of distinct keys."""
    return len(np.unique(keys))
