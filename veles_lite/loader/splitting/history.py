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


def settings_of(split: Split, requested: str | None) -> str:
    """Return a text of all that a split depends on, apart from the seed and the samples themselves."""
    ratios = float(split.validation_ratio), float(split.train_ratio)
    fold = split.fold and list(split.fold)
    return repr([split.lengths[TRAIN], split.needs_validation, requested, *ratios, fold])


def match_validation_source(split: Split, stored: StoredRun) -> Split:
    """Return `split`, set to ignore the data's validation set if the stored run did not use it."""
    stored_lengths = stored.class_lengths
    # If the stored run's two sets add up to the data's training set, it held out its own validation samples.
    held_out_its_own = stored_lengths[VALID] + stored_lengths[TRAIN] == split.lengths[TRAIN]
    is_unused = bool(split.lengths[VALID] and stored_lengths[VALID]) and held_out_its_own
    return dataclasses.replace(split, skips_given_validation=is_unused)


def stored_split(
    chosen: Split, random_split: Split, requested: str | None, stored: StoredRun
) -> Split | None:
    """Return the stored run's split, or None if it equals `chosen` or the settings have changed.

    `random_split` is the random split that keeps only duplicates together.
    """
    if stored.sets is None:  # A snapshot that does not record its sets stands for a random split.
        earlier = random_split if stored.copies_together else dataclasses.replace(random_split, keys=None)
    elif stored.split_settings == settings_of(chosen, requested):
        earlier = dataclasses.replace(random_split, stored_sets=stored.sets)
    else:
        return None
    return None if all(map(np.array_equal, earlier.members(), chosen.members())) else earlier


def short_digests(digests: np.ndarray) -> np.ndarray:
    """Cut the hashes to 32 bits for storage. A collision only keeps one more sample out of validation."""
    return digests.astype(np.uint32)


def may_share_samples(class_names: list[str] | None, earlier: Mapping[str, Any]) -> bool:
    """Return whether an earlier run may have had the same samples. It needs a class in common for that."""
    earlier_names = earlier.get("class_names")
    if class_names and earlier_names:
        return not set(class_names).isdisjoint(earlier_names)
    return class_names == earlier_names


def known_samples(
    split: Split, digests: np.ndarray | None, read_as: str, earlier: Mapping[str, Any], findings: Findings
) -> np.ndarray | None:
    """Return a mask of the samples that the `earlier` run was trained on, or None if none are known."""
    trained = earlier.get("trained")
    was_trained_on = None if digests is None or trained is None else np.isin(short_digests(digests), trained)
    if was_trained_on is None or earlier.get("read_as") != read_as:
        if trained is None:
            why = "The earlier run does not record its samples"
        elif digests is None:
            why = "The samples cannot be compared with those of the earlier run"
        else:
            why = "The earlier run read its samples in another way"
        findings.add_warning(
            f"{why}, so the net may have been trained on some that are now held out, which would flatter the "
            "score."
        )
    if was_trained_on is None or not was_trained_on.any():
        return None
    members = split.original_members
    for kind in (TEST, VALID):
        if count := np.count_nonzero(was_trained_on[members[kind]]):
            findings.add_warning(
                f"The earlier run was trained on {count:,} of the samples for {PART_TITLES[PARTS[kind]]}, "
                "which flatters the score."
            )
    if split.fold:
        findings.add_warning(
            "The earlier run was trained on samples of every fold, which flatters their scores."
        )
    if split.needs_validation:
        count = np.count_nonzero(was_trained_on[members[TRAIN]])
        findings.add_fact(
            f"The samples that the earlier run was trained on ({count:,}) stay out of validation."
        )
    return was_trained_on
