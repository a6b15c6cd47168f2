"""Keeps a split consistent with an earlier run: one that is resumed, or one whose net is trained further."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from veles_lite.loader.findings import Findings
from veles_lite.loader.formats.dataset import PART_TITLES, PARTS
from veles_lite.loader.schedule import TEST, TRAIN, VALID
from veles_lite.loader.splitting import Split
from veles_lite.loader.stored_run import StoredRun


def settings_of(split: Split, asked: str | None) -> str:
    """Return a text of all that a split depends on, apart from the seed and the samples themselves."""
    settings = asked, float(split.validation_ratio), float(split.train_ratio), split.fold and list(split.fold)
    return repr([split.lengths[TRAIN], split.validates, *settings])


def with_its_sets(split: Split, stored: StoredRun) -> Split:
    """Return `split`, set to ignore the data's validation set if the stored run did not use it."""
    had = stored.class_lengths
    is_unused = bool(split.lengths[VALID] and had[VALID]) and had[VALID] + had[TRAIN] == split.lengths[TRAIN]
    return dataclasses.replace(split, skips_given_validation=is_unused)


def as_stored(chosen: Split, with_copies: Split, asked: str | None, stored: StoredRun) -> Split | None:
    """Return the stored run's split, or None if it equals `chosen` or the settings have changed.

    `with_copies` is the random split that keeps only duplicates together.
    """
    if stored.sets is None:  # Snapshots without sets were always split at random.
        earlier = with_copies if stored.copies_together else dataclasses.replace(with_copies, keys=None)
    elif stored.split_settings == settings_of(chosen, asked):
        earlier = dataclasses.replace(with_copies, stored_sets=stored.sets)
    else:
        return None
    return None if all(map(np.array_equal, earlier.members(), chosen.members())) else earlier


def short_digests(digests: np.ndarray) -> np.ndarray:
    """Cut the hashes to 32 bits for storage. A collision only keeps one more sample out of validation."""
    return digests.astype(np.uint32)


def may_share_samples(class_names: list[str] | None, earlier: Mapping[str, Any]) -> bool:
    """Return whether an earlier run may have had the same samples. One without a class in common had not."""
    theirs = earlier.get("class_names")
    return not set(class_names).isdisjoint(theirs) if class_names and theirs else class_names == theirs


def known_samples(
    split: Split, digests: np.ndarray | None, read_as: str, earlier: Mapping[str, Any], findings: Findings
) -> np.ndarray | None:
    """Return a mask of the samples that the `earlier` run was trained on, or None if none are known."""
    trained = earlier.get("trained")
    is_known = None if digests is None or trained is None else np.isin(short_digests(digests), trained)
    if is_known is None or earlier.get("read_as") != read_as:
        why = "does not record its samples" if trained is None else "read its samples in another way"
        findings.doubt(
            f"The earlier run {why}, so it may have been trained on some that are now held out, which would "
            "flatter the score."
        )
    if is_known is None or not is_known.any():
        return None
    given = split.given
    for kind in (TEST, VALID):
        if count := np.count_nonzero(is_known[given[kind]]):
            findings.doubt(
                f"The earlier run was trained on {count:,} of the samples for {PART_TITLES[PARTS[kind]]}, "
                "which flatters the score."
            )
    if split.fold:
        findings.doubt("The earlier run was trained on samples of every fold, which flatters their scores.")
    if split.validates:
        count = np.count_nonzero(is_known[given[TRAIN]])
        findings.say(f"The {count:,} samples that the earlier run was trained on stay out of validation.")
    return is_known
