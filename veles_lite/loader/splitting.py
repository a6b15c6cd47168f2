"""The validation split, and what it does about samples that are copies of each other."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import numpy as np

from veles_lite import prng
from veles_lite.error import ConfigError
from veles_lite.loader._findings import Findings, counted
from veles_lite.loader._schedule import TEST, TRAIN, VALID
from veles_lite.loader.formats.dataset import PART_TITLES, PARTS, Samples, spaced_rows

#: Copies are a doubt from this share of a set on.
_WORRYING_SHARE = 0.05
_ENOUGH_REPEATS = 20


@dataclasses.dataclass
class Split:
    #: Of the sets as the source gives them.
    lengths: list[int]
    #: Each part of a split gets its share of each.
    labels: np.ndarray | None
    validation_ratio: float
    train_ratio: float
    #: Which share of the training samples, from 1, of how many, stands in for the test set.
    fold: tuple[int, int] | None = None
    #: Equal for samples that must stay on one side.
    keys: np.ndarray | None = None

    def members(self) -> list[np.ndarray]:
        """The numbers of the TEST, VALID and TRAIN samples."""
        members = np.split(np.arange(sum(self.lengths), dtype=np.int32), np.cumsum(self.lengths)[:-1])

        def held(ratio: float, keys: np.ndarray | None) -> np.ndarray:
            train = members[TRAIN]
            labels = np.zeros(len(train), np.int32) if self.labels is None else self.labels[train]
            return _hold_out(labels, ratio, None if keys is None else keys[train])

        if self.fold is not None:
            mask = self._in_fold(members[TRAIN], *self.fold)
            members[TEST], members[TRAIN] = members[TRAIN][mask], members[TRAIN][~mask]
        if self.validation_ratio and not self.lengths[VALID]:
            mask = held(self.validation_ratio, self.keys)
            members[VALID:] = members[TRAIN][mask], members[TRAIN][~mask]
        if self.train_ratio < 1:
            members[TRAIN] = members[TRAIN][~held(1 - self.train_ratio, None)]
        return members

    def _in_fold(self, samples: np.ndarray, fold: int, count: int) -> np.ndarray:
        """Samples, each with its copies, are dealt out in turn, one class after the other."""
        keys = samples if self.keys is None else self.keys[samples]
        _, firsts, groups = np.unique(keys, return_index=True, return_inverse=True)
        if not 1 <= fold <= count <= len(firsts) or count < 2:
            raise ConfigError(
                f"There is no fold {fold} of {count} in {len(firsts):,} different training samples."
            )
        order = prng.generator("loader", "folds").permutation(len(firsts))
        if self.labels is not None:
            order = order[np.argsort(self.labels[samples[firsts[order]]], kind="stable")]
        return np.isin(groups, order[fold - 1 :: count])

    def find_copies(self, samples: Samples, digests: np.ndarray, findings: Findings) -> None:
        """Set `keys` if there are copies to keep together, and count them aloud."""
        keys = digests if self.labels is None else digests + self.labels.astype(np.uint64)
        if not (repeats := _count_repeats(keys)):
            return
        if _repeat_by_chance(samples, digests):
            findings.say(
                f"{counted(repeats, 'sample repeats', 'samples repeat')} others, "
                "as rows with so few possible values must."
            )
            return
        if self.labels is not None and are_observations(digests, self.labels):
            findings.say(
                f"{counted(repeats, 'sample repeats', 'samples repeat')} others. Equal inputs often differ "
                "in their labels, so they count as separate cases, not as copies."
            )
            return
        *others, train = np.split(keys, np.cumsum(self.lengths)[:-1])
        for part in (TEST, VALID):
            shared = int(np.isin(others[part], train).sum())
            _tell(
                findings,
                shared,
                len(others[part]),
                f"for {PART_TITLES[PARTS[part]]}",
                "training samples, which flatters the score.",
            )
        copies, fate = _count_repeats(train), ""
        if copies and (self.fold or (self.validation_ratio and not self.lengths[VALID])):
            usual, self.keys = len(self.members()[VALID]), keys
            fate = " They stay on one side of the validation split."
            if 2 * len(self.members()[VALID]) < usual:
                self.keys, fate = (
                    None,
                    " Too few differ to keep them out of validation, which flatters its score.",
                )
        _tell(findings, copies, len(train), "to train on", f"others.{fate}")


def _count_repeats(keys: np.ndarray) -> int:
    return int((np.diff(np.sort(keys)) == 0).sum())


def are_observations(digests: np.ndarray, labels: np.ndarray) -> bool:
    """Whether repeated inputs, outside the commonest class, mostly come with other labels too.

    Holding out one label's repeats would then leave training only their contradictions.
    """
    groups = (np.unique(keys, False, True, True) for keys in (digests, digests + labels.astype(np.uint64)))
    alike, agreeing = (counts[places] for _, places, counts in groups)
    repeated = (alike > 1) & (labels != np.bincount(labels).argmax())
    return bool(2 * np.sum((alike > agreeing) & repeated) > max(repeated.sum(), _ENOUGH_REPEATS))


def _tell(findings: Findings, copies: int, total: int, purpose: str, of_what: str) -> None:
    if copies:
        (findings.doubt if copies > _WORRYING_SHARE * total else findings.say)(
            f"Of the {total:,} samples {purpose}, {counted(copies, 'is a copy', 'are copies')} of {of_what}"
        )


def _hold_out(labels: np.ndarray, ratio: float, keys: np.ndarray | None) -> np.ndarray:
    """A mask of the training samples that go to validation: `ratio` of each label, but never its last."""
    count, sizes = len(labels), np.bincount(labels)
    quotas = np.minimum((sizes * ratio).astype(int), (sizes - 1).clip(0))
    by_claim = np.argsort(quotas - sizes * ratio, kind="stable")
    open_labels = by_claim[quotas[by_claim] < sizes[by_claim] - 1]
    quotas[open_labels[: max(0, round(count * ratio) - quotas.sum())]] += 1
    shuffled = prng.generator("loader", "split").permutation(count)
    grouped = shuffled[np.argsort(labels[shuffled], kind="stable")]
    held = np.zeros(count, bool)
    for own, quota in zip(np.split(grouped, np.cumsum(sizes)[:-1]), quotas.tolist(), strict=True):
        held[own[:quota] if keys is None else own[_whole_groups(keys[own], quota)]] = True
    return held


def _whole_groups(keys: np.ndarray, quota: int) -> np.ndarray:
    """A mask of the first groups of equal keys that fit into `quota`, or else of one that nearly does."""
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


def _repeat_by_chance(samples: Samples, digests: np.ndarray) -> bool:
    """Whether rows have so few possible values that new ones would repeat the known ones too.

    Holding out all the repeats of a row would then hide a case from training, and not a copy.
    """
    if len(samples.shape) != 2:
        return False
    distinct = np.sort(np.unique(digests, return_index=True)[1])
    matches = float(len(distinct))  # Expected for a new row, if the columns are independent.
    for column in _variables(spaced_rows(samples, distinct)):
        matches *= np.square(np.unique(column, return_counts=True)[1] / len(column)).sum()
        if matches < 0.5:
            return False
    return True


def _variables(rows: np.ndarray) -> Iterator[np.ndarray]:
    """The columns of `rows`, with the neighbours that make one one-hot code taken together."""
    code = np.zeros(len(rows))
    for place, column in enumerate(rows.T, 1):
        if not np.isin(column, (0, 1)).all():
            yield column
            continue
        if code[column == 1].any():
            yield code
            code = np.zeros(len(rows))
        code[column == 1] = place
    yield code
