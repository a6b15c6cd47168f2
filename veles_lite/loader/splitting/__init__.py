"""Splits the samples into training, validation and test sets."""

from __future__ import annotations

import dataclasses

import numpy as np

from veles_lite import prng
from veles_lite.error import ConfigError
from veles_lite.loader.schedule import TEST, TRAIN, VALID
from veles_lite.loader.splitting.windows import Windows


@dataclasses.dataclass
class Split:
    """A rule for holding out some of the data's training samples. `members` applies it.

    Its arrays have an entry for every sample of all three sets, except for `stored_sets`.
    """

    #: The sizes of the test, validation and training set as the data gives them.
    lengths: list[int]
    #: The classes by which a random split is stratified.
    labels: np.ndarray | None
    validation_ratio: float
    train_ratio: float
    #: ``(k, count)`` makes the k-th share of the training samples, counted from 1, the test set.
    fold: tuple[int, int] | None = None
    #: Samples with equal keys stay on the same side of the split.
    keys: np.ndarray | None = None
    #: If these are given, the latest samples are held out instead of random ones. NaN counts as earliest.
    times: np.ndarray | None = None
    #: If the samples are overlapping windows, those that overlap a later held-out one are not trained on.
    windows: Windows | None = None
    #: A mask of the samples that the net was trained on before, which must not be used for validation.
    is_known: np.ndarray | None = None
    #: Whether to hold samples out even though the data has a validation set.
    skips_given_validation: bool = False
    #: The result of `sets` in a stored run. If it is given, it decides the split alone.
    stored_sets: np.ndarray | None = None

    @property
    def given(self) -> list[np.ndarray]:
        """The sample indices of the data's own three sets."""
        return np.split(np.arange(sum(self.lengths), dtype=np.int32), np.cumsum(self.lengths)[:-1])

    @property
    def validates(self) -> bool:
        """Whether samples are held out for validation."""
        return bool(self.validation_ratio) and (self.skips_given_validation or not self.lengths[VALID])

    def members(self) -> list[np.ndarray]:
        """Return the sample indices of the TEST, VALID and TRAIN sets after the split."""
        members = self.given
        if self.stored_sets is not None:
            train = members[TRAIN]
            for kind, is_split_off in ((TEST, self.fold), (VALID, self.validates), (TRAIN, True)):
                if is_split_off:
                    members[kind] = train[self.stored_sets == kind]
            return members
        if self.fold is not None:
            members[TEST], members[TRAIN] = self._fold_of(members[TRAIN], *self.fold)
        if self.validates:
            members[VALID], members[TRAIN] = self._validation_of(members[TRAIN])
        if self.train_ratio < 1:
            train = members[TRAIN]
            members[TRAIN] = train[~_hold_out(self._strata(train, None), 1 - self.train_ratio)]
        return members

    def sets(self, members: list[np.ndarray]) -> np.ndarray:
        """Return the set in `members` of each of the data's training samples, or -1 if it is in none."""
        sets = np.full(sum(self.lengths), -1, np.int8)
        for kind, own in enumerate(members):
            sets[own] = kind
        return sets[sum(self.lengths[:TRAIN]) :]

    def _validation_of(self, samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Divide `samples` into those for validation and those for training."""
        keys = None if self.keys is None else self.keys[samples]
        known = None if self.is_known is None else self.is_known[samples]
        if keys is not None and known is not None:
            known = np.isin(keys, keys[known])
        if self.times is not None:
            shares = _quantiles(self.times[samples])
            held = (shares >= min(1 - self.validation_ratio, shares.max())) & (shares > 0)
            return self._apart(samples, held if known is None else held & ~known, samples)
        held = _hold_out(self._strata(samples, keys), self.validation_ratio, keys, known)
        if keys is not None and self.labels is not None:  # A group may hold all samples of a class.
            lost = ~np.isin(self.labels[samples], self.labels[samples[~held]])
            held &= ~np.isin(keys, keys[lost])
        if self.fold is not None and keys is not None and not held.any():  # The fold left too few groups.
            held = _smallest_spare_group(keys, self._strata(samples, None))
        return samples[held], samples[~held]

    def _fold_of(self, samples: np.ndarray, fold: int, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Divide `samples` into the test set of this fold and the rest.

        Groups are dealt to the folds in turn, class by class. With `times`, the rest is only what came
        earlier.
        """
        keys = self.times if self.times is not None else self.keys
        _, firsts, groups = np.unique(
            samples if keys is None else keys[samples], return_index=True, return_inverse=True
        )
        units = "times" if self.times is not None else "training samples" if keys is None else "groups"
        refusal = f"There is no fold {fold} of {count} in {len(firsts):,} different {units}."
        if not 1 <= fold <= count <= len(firsts) or count < 2:
            raise ConfigError(refusal)
        if self.times is not None:
            periods = (_quantiles(self.times[samples]) * (count + 1)).astype(int)
            held, earlier = self._apart(samples, periods == fold, samples[periods < fold])
            if not len(held) or not len(earlier):
                raise ConfigError(refusal)
            return held, earlier
        order = prng.generator("loader", "folds").permutation(len(firsts))
        if self.labels is not None:
            order = order[np.argsort(self.labels[samples[firsts[order]]], kind="stable")]
        is_held = np.isin(groups, order[fold - 1 :: count])
        return samples[is_held], samples[~is_held]

    def _apart(
        self, samples: np.ndarray, is_held: np.ndarray, rest: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the held-out samples, and those of `rest` that are not held out and overlap none that is."""
        held, rest = samples[is_held], np.setdiff1d(rest, samples[is_held])
        return held, rest if self.windows is None else rest[self.windows.end_before(rest, held)]

    def _strata(self, samples: np.ndarray, keys: np.ndarray | None) -> np.ndarray:
        """Return the labels to stratify by. All samples of a group get the group's rarest label."""
        if self.labels is None:
            return np.zeros(len(samples), np.int32)
        labels = self.labels[samples]
        if keys is None:
            return labels
        by_rarity = np.argsort(np.bincount(labels)[labels], kind="stable")
        _, rarest, groups = np.unique(keys[by_rarity], return_index=True, return_inverse=True)
        strata = np.empty_like(labels)
        strata[by_rarity] = labels[by_rarity[rarest]][groups]
        return strata


def merge_groups(one: np.ndarray | None, other: np.ndarray) -> np.ndarray:
    """Merge two groupings: samples get equal keys if either links them, directly or through other samples."""
    if one is None:
        return other
    sides = [np.unique_inverse(keys)[1] for keys in (one, other)]
    keys, before = np.arange(len(other)), None
    while not np.array_equal(keys, before):  # type: ignore[arg-type]
        before = keys.copy()
        for groups in sides:
            np.minimum.at(least := np.full(len(keys), len(keys)), groups, keys)
            # Updating the roots makes long chains converge fast.
            np.minimum.at(keys, keys.copy(), least[groups])
            keys = np.minimum(keys, least[groups])[keys]
    return keys


def _quantiles(times: np.ndarray) -> np.ndarray:
    """Return the quantile of each time among all.

    Equal times share their middle rank, and the earliest gets 0.
    """
    _, indices, counts = np.unique(np.nan_to_num(times, nan=-np.inf), return_inverse=True, return_counts=True)
    shares = (np.cumsum(counts) - counts / 2) / len(times)
    shares[0] = 0
    return shares[indices]


def _hold_out(
    labels: np.ndarray, ratio: float, keys: np.ndarray | None = None, is_barred: np.ndarray | None = None
) -> np.ndarray:
    """Return a mask that holds out `ratio` of each label's samples at random, but never all of them.

    Samples with equal `keys` are held out together, and those in `is_barred` never are. Rounding is settled
    by largest remainder.
    """
    count, sizes = len(labels), np.bincount(labels)
    quotas = np.minimum((sizes * ratio).astype(int), (sizes - 1).clip(0))
    by_claim = np.argsort(quotas - sizes * ratio, kind="stable")
    open_labels = by_claim[quotas[by_claim] < sizes[by_claim] - 1]
    quotas[open_labels[: max(0, round(count * ratio) - quotas.sum())]] += 1
    shuffled = prng.generator("loader", "split").permutation(count)
    grouped = shuffled[np.argsort(labels[shuffled], kind="stable")]
    held = np.zeros(count, bool)
    for own, quota in zip(np.split(grouped, np.cumsum(sizes)[:-1]), quotas.tolist(), strict=True):
        own = own if is_barred is None else own[~is_barred[own]]
        held[own[:quota] if keys is None else own[_whole_groups(keys[own], quota)]] = True
    return held


def _smallest_spare_group(keys: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return a mask of the smallest group whose labels all occur in other groups too. It may be empty."""
    _, _, groups, sizes = np.unique_all(keys)
    for group in np.argsort(sizes, kind="stable"):
        if np.isin(labels[held := groups == group], labels[~held]).all():
            return held
    return np.zeros(len(keys), bool)


def _whole_groups(keys: np.ndarray, quota: int) -> np.ndarray:
    """Return a mask of the first groups that fit into `quota` samples.

    If none fits and there are more than two groups, the first one is taken anyway.
    """
    _, firsts, groups, sizes = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    taken, order = np.zeros(len(sizes), bool), np.argsort(firsts)
    for group in order:
        if not quota:
            break
        if sizes[group] <= quota:
            taken[group], quota = True, quota - sizes[group]
    if not taken.any() and quota and len(sizes) > 2:
        taken[order[0]] = True
    return taken[groups]
