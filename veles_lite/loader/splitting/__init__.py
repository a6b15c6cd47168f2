"""Splits the samples into training, validation and test sets.

`Split` is a rule, and applies it. The module `choosing` decides which rule suits a data set.
"""

from __future__ import annotations

import dataclasses

import numpy as np

from veles_lite import prng
from veles_lite.error import ConfigError
from veles_lite.loader.schedule import TEST, TRAIN, VALID
from veles_lite.loader.splitting.windows import Windows
from veles_lite.support.text import counted


@dataclasses.dataclass
class Split:
    """A rule for holding out some of the data's training samples. `members` applies it.

    The *members* of a set are the indices of its samples. The arrays among the fields have an entry for every
    sample of all three sets, except for `stored_sets`.
    """

    #: The sizes of the test, validation and training set as the data gives them.
    lengths: list[int]
    #: The classes by which a random split is stratified.
    labels: np.ndarray | None
    #: The fraction of the training samples that is held out for validation.
    validation_ratio: float
    #: The fraction of the remaining training samples that is trained on. The others are not used at all.
    train_ratio: float
    #: ``(k, count)`` cuts the training samples into `count` folds, and tests on fold k, counted from 1.
    fold: tuple[int, int] | None = None
    #: The id of each sample's group. Samples with equal keys stay on the same side of the split.
    keys: np.ndarray | None = None
    #: If these are given, the latest samples are held out instead of random ones. NaN counts as earliest.
    times: np.ndarray | None = None
    #: If the samples are overlapping windows, only those that end before the held-out ones are trained on.
    windows: Windows | None = None
    #: A mask of the samples that the net was trained on before, which must not be used for validation.
    was_trained_on: np.ndarray | None = None
    #: Whether to hold samples out even though the data has a validation set.
    skips_given_validation: bool = False
    #: The result of `set_of_each_sample` in a resumed run. If it is given, it decides the split alone.
    stored_sets: np.ndarray | None = None

    @property
    def original_members(self) -> list[np.ndarray]:
        """The sample indices of the TEST, VALID and TRAIN sets as the data gives them, before the split."""
        return np.split(np.arange(sum(self.lengths), dtype=np.int32), np.cumsum(self.lengths)[:-1])

    @property
    def needs_validation(self) -> bool:
        """Whether samples are held out for validation."""
        return bool(self.validation_ratio) and (self.skips_given_validation or not self.lengths[VALID])

    def members(self) -> list[np.ndarray]:
        """Return the sample indices of the TEST, VALID and TRAIN sets after the split."""
        members = self.original_members
        if self.stored_sets is not None:
            train = members[TRAIN]
            if self.fold is not None:
                members[TEST] = train[self.stored_sets == TEST]
            if self.needs_validation:
                members[VALID] = train[self.stored_sets == VALID]
            members[TRAIN] = train[self.stored_sets == TRAIN]
            return members
        if self.fold is not None:
            members[TEST], members[TRAIN] = self._split_off_fold(members[TRAIN], *self.fold)
        if self.needs_validation:
            members[VALID], members[TRAIN] = self._split_off_validation(members[TRAIN])
        if self.train_ratio < 1:
            train = members[TRAIN]
            members[TRAIN] = train[~_hold_out(self._strata(train, None), 1 - self.train_ratio)]
        return members

    def set_of_each_sample(self, members: list[np.ndarray]) -> np.ndarray:
        """Return for each original training sample where it went: TEST, VALID or TRAIN, or -1 if unused."""
        sets = np.full(sum(self.lengths), -1, np.int8)
        for kind, indices in enumerate(members):
            sets[indices] = kind
        return sets[sum(self.lengths[:TRAIN]) :]

    def _split_off_validation(self, samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Divide `samples` into those for validation and those for training."""
        keys = None if self.keys is None else self.keys[samples]
        trained_on = None if self.was_trained_on is None else self.was_trained_on[samples]
        if keys is not None and trained_on is not None:  # A group is known if any of its samples is.
            trained_on = np.isin(keys, keys[trained_on])
        if self.times is not None:
            quantiles = _quantiles(self.times[samples])
            # The latest time is always held out, and the earliest never is.
            held = (quantiles >= min(1 - self.validation_ratio, quantiles.max())) & (quantiles > 0)
            return self._remove_held_out(samples, held if trained_on is None else held & ~trained_on, samples)
        held = _hold_out(self._strata(samples, keys), self.validation_ratio, keys, trained_on)
        if keys is not None and self.labels is not None:
            # The held-out groups may contain all samples of a class. Those groups go back to training.
            is_untrained_class = ~np.isin(self.labels[samples], self.labels[samples[~held]])
            held &= ~np.isin(keys, keys[is_untrained_class])
        if self.fold is not None and keys is not None and not held.any():  # The fold left too few groups.
            held = _smallest_dispensable_group(keys, self._strata(samples, None))
        return samples[held], samples[~held]

    def _split_off_fold(self, samples: np.ndarray, fold: int, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Divide `samples` into the test set of this fold and the rest.

        Groups are dealt to the folds in turn, class by class. With `times`, the rest is only what came
        earlier.
        """
        keys = self.times if self.times is not None else self.keys  # Samples of equal times are a group.
        _, first_indices, groups = np.unique(
            samples if keys is None else keys[samples], return_index=True, return_inverse=True
        )
        if self.times is not None:
            noun = "different time"
        else:
            noun = "different training sample" if keys is None else "different group"
        refusal = f"There is no fold {fold} of {count} in {counted(len(first_indices), noun)}."
        if not 1 <= fold <= count <= len(first_indices) or count < 2:
            raise ConfigError(refusal)
        if self.times is not None:
            # There is one period more than folds, because period 0 is only ever trained on.
            periods = (_quantiles(self.times[samples]) * (count + 1)).astype(int)
            held, earlier = self._remove_held_out(samples, periods == fold, samples[periods < fold])
            if not len(held) or not len(earlier):
                raise ConfigError(refusal)
            return held, earlier
        order = prng.generator("loader", "folds").permutation(len(first_indices))
        if self.labels is not None:
            order = order[np.argsort(self.labels[samples[first_indices[order]]], kind="stable")]
        is_held = np.isin(groups, order[fold - 1 :: count])
        return samples[is_held], samples[~is_held]

    def _remove_held_out(
        self, samples: np.ndarray, is_held: np.ndarray, candidates: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the held-out samples, and the `candidates` that remain for training.

        A window remains only if it ends before the first held-out window of its recording starts.
        """
        held, rest = samples[is_held], np.setdiff1d(candidates, samples[is_held])
        return held, rest if self.windows is None else rest[self.windows.end_before(rest, held)]

    def _strata(self, samples: np.ndarray, keys: np.ndarray | None) -> np.ndarray:
        """Return the labels to stratify by. All samples of a group get the group's rarest label."""
        if self.labels is None:
            return np.zeros(len(samples), np.int32)
        labels = self.labels[samples]
        if keys is None:
            return labels
        # With the samples sorted by the size of their class, each group's first sample has its rarest label.
        by_rarity = np.argsort(np.bincount(labels)[labels], kind="stable")
        _, rarest, groups = np.unique(keys[by_rarity], return_index=True, return_inverse=True)
        strata = np.empty_like(labels)
        strata[by_rarity] = labels[by_rarity[rarest]][groups]
        return strata


def merge_groups(one: np.ndarray | None, other: np.ndarray) -> np.ndarray:
    """Merge two groupings: samples get equal keys if either links them, directly or through other samples."""
    if one is None:
        return other
    # These are the connected components of a graph. Each sample starts with its own index as its key, and
    # takes the lowest key in either of its groups until nothing changes.
    groupings = [np.unique_inverse(keys).inverse_indices for keys in (one, other)]
    keys = np.arange(len(other))
    while True:
        previous = keys.copy()
        for groups in groupings:
            lowest = np.full(len(keys), len(keys))
            np.minimum.at(lowest, groups, keys)
            # A key is the index of a sample. That sample gets the lower key too ("hooking"), and then each
            # key is replaced by its own sample's key ("pointer jumping"). So long chains converge fast.
            np.minimum.at(keys, keys.copy(), lowest[groups])
            keys = np.minimum(keys, lowest[groups])[keys]
        if np.array_equal(keys, previous):
            return keys


def _quantiles(times: np.ndarray) -> np.ndarray:
    """Return the quantile of each time among all.

    Equal times share their middle rank, and the earliest gets 0.
    """
    _, indices, counts = np.unique(np.nan_to_num(times, nan=-np.inf), return_inverse=True, return_counts=True)
    quantiles = (np.cumsum(counts) - counts / 2) / len(times)
    quantiles[0] = 0
    return quantiles[indices]


def _hold_out(
    labels: np.ndarray, ratio: float, keys: np.ndarray | None = None, is_excluded: np.ndarray | None = None
) -> np.ndarray:
    """Return a mask that holds out `ratio` of each label's samples at random, but never all of them.

    Samples with equal `keys` are held out together, and those in `is_excluded` never are. The quotas are
    rounded down, and the labels with the largest remainders then get one more sample, to reach the total.
    """
    count, sizes = len(labels), np.bincount(labels)
    quotas = np.minimum((sizes * ratio).astype(int), (sizes - 1).clip(0))
    by_remainder = np.argsort(quotas - sizes * ratio, kind="stable")
    open_labels = by_remainder[quotas[by_remainder] < sizes[by_remainder] - 1]
    quotas[open_labels[: max(0, round(count * ratio) - quotas.sum())]] += 1
    shuffled = prng.generator("loader", "split").permutation(count)
    grouped = shuffled[np.argsort(labels[shuffled], kind="stable")]
    held = np.zeros(count, bool)
    for indices, quota in zip(np.split(grouped, np.cumsum(sizes)[:-1]), quotas.tolist(), strict=True):
        if is_excluded is not None:
            indices = indices[~is_excluded[indices]]
        held[indices[:quota] if keys is None else indices[_groups_within_quota(keys[indices], quota)]] = True
    return held


def _smallest_dispensable_group(keys: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return a mask of the smallest group whose labels all occur in other groups too. It may be empty."""
    _, _, groups, sizes = np.unique_all(keys)
    for group in np.argsort(sizes, kind="stable"):
        if np.isin(labels[held := groups == group], labels[~held]).all():
            return held
    return np.zeros(len(keys), bool)


def _groups_within_quota(keys: np.ndarray, quota: int) -> np.ndarray:
    """Return a mask of the first groups that fit into `quota` samples.

    If none fits, the first one is taken anyway, provided that at least two other groups remain for training.
    """
    _, first_indices, groups, sizes = np.unique(
        keys, return_index=True, return_inverse=True, return_counts=True
    )
    is_chosen, order = np.zeros(len(sizes), bool), np.argsort(first_indices)
    for group in order:
        if not quota:
            break
        if sizes[group] <= quota:
            is_chosen[group], quota = True, quota - sizes[group]
    if not is_chosen.any() and quota and len(sizes) > 2:
        is_chosen[order[0]] = True
    return is_chosen[groups]
