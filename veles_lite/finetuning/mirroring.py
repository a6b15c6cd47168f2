"""Measures whether mirroring an image keeps its class.

A linear classifier is fitted to the body's features of some training images. Each image is classified as
it is and mirrored, by the classifier of all the others, which ridge regression gives in closed form.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from veles_lite import prng
from veles_lite.loader import TRAIN, Loader
from veles_lite.net import Net
from veles_lite.znicz.training.signatures import Probe

#: So many images of each class are measured, or more or fewer to bring their number into this range.
_PER_CLASS, _FEWEST, _MOST = 32, 128, 2048
_BATCH, _RIDGE = 32, 0.3
#: A loss of accuracy counts if it is this share of one class, or of all, and so many standard errors.
_SHARE_OF_ONE, _SHARE_OF_ALL, _ERRORS_OF_A_LOSS = 0.4, 0.15, 3
#: Two classes are told apart if their ranks differ by so many standard errors. A few may be look-alikes.
_ERRORS_OF_A_DIFFERENCE, _SHARE_OF_LOOK_ALIKES = 2.5, 0.4


class Verdict(NamedTuple):
    keeps_class: bool
    #: What was found, as a clause.
    reason: str


def measure(net: Net, layer: str, loader: Loader) -> Verdict:
    """Judge the training images of an initialized `loader` by the features that `net` has at `layer`."""
    chosen = _some_of_each_class(loader)
    probe, plain, mirrored = Probe(net, layer, loader), list[np.ndarray](), list[np.ndarray]()
    for start in range(0, len(chosen), _BATCH):
        raw = loader.raw_samples(chosen[start : start + _BATCH])
        for features, images in ((plain, raw), (mirrored, raw[:, :, ::-1])):
            maps = probe(images)
            features.append(maps.reshape(len(raw), -1, maps.shape[-1]).mean(1, dtype=float))
    names = np.array(loader.class_names)[loader.labels_[chosen]]
    return judge(np.concatenate(plain), np.concatenate(mirrored), names)


def judge(plain: np.ndarray, mirrored: np.ndarray, class_names: np.ndarray) -> Verdict:
    """Judge by a row of features for each image, the same for its mirror image, and its class."""
    names, labels = np.unique(class_names, return_inverse=True)
    count, targets = len(labels), np.eye(len(names))[labels]
    if len(names) < 2 or not (np.isfinite(plain).all() and np.isfinite(mirrored).all()):
        return Verdict(False, "the images cannot show whether that keeps their class")
    # Many bodies have learnt to ignore mirroring, so what changes with it gets as much weight as the rest.
    spread = np.sqrt(plain.var(0) + mirrored.var(0))
    spread = spread + (spread.mean() or 1)
    steady = _similarities((plain + mirrored - (plain + mirrored).mean(0)) / spread)
    turning = _similarities((plain - mirrored) / spread) if _differ(plain, mirrored) else 0
    as_it_is, as_mirrored = (
        _held_out_scores(steady + turning, steady + sign * turning, targets).argmax(1) == labels
        for sign in (1, -1)
    )
    losses = as_it_is.astype(int) - as_mirrored
    groups = [("training images", np.ones(count, bool), _SHARE_OF_ALL)]
    groups += [(f"images of {str(name)!r:.60}", labels == n, _SHARE_OF_ONE) for n, name in enumerate(names)]
    for title, among, share in groups:
        loss = losses[among]
        if loss.mean() >= share and loss.sum() >= _ERRORS_OF_A_LOSS * np.sqrt(np.abs(loss).sum()):
            return Verdict(False, _in_words(title, as_it_is[among], as_mirrored[among]))
    # A class and its mirror image look alike to a classifier that ignores mirroring, even if no loss shows.
    if _look_alikes(_held_out_scores(steady, steady, targets), labels).mean() > _SHARE_OF_LOOK_ALIKES:
        return Verdict(False, f"{count:,} training images do not show that their classes differ otherwise")
    return Verdict(True, _in_words("training images", as_it_is, as_mirrored))


def _some_of_each_class(loader: Loader) -> np.ndarray:
    training = prng.generator("finetuning", "mirroring").permutation(loader.schedule_.members[TRAIN])
    labels, classes = loader.labels_[training], loader.unique_labels_count
    each = max(_PER_CLASS, _FEWEST // classes) if classes * _PER_CLASS <= _MOST else max(8, _MOST // classes)
    order = np.argsort(labels, kind="stable")
    ranks = np.arange(len(order)) - np.searchsorted(labels[order], labels[order])
    return np.sort(training[order[ranks < each][:_MOST]])


def _differ(plain: np.ndarray, mirrored: np.ndarray) -> bool:
    """Whether the features differ by more than rounding."""
    return bool(np.abs(plain - mirrored).max() > 1e-5 * np.abs(plain).max())


def _similarities(rows: np.ndarray) -> np.ndarray:
    products = rows @ rows.T
    return products / (products.diagonal().mean() or 1)


def _held_out_scores(fitted: np.ndarray, asked: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the scores of each row of `asked`, by a ridge regression on all rows of `fitted` but its own."""
    inverse = np.linalg.inv(fitted + 1 + _RIDGE * np.eye(len(fitted)))
    weights = inverse @ targets
    own_share = np.sum((asked + 1) * inverse, 1) / inverse.diagonal()
    return (asked + 1) @ weights - own_share[:, None] * weights


def _look_alikes(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return for each class whether the scores fail to tell it from the one that it is most taken for."""
    found = []
    for own in range(scores.shape[1]):
        means = scores[labels == own].mean(0)
        means[own] = -np.inf
        margins = scores[:, own] - scores[:, other := means.argmax()]
        ours, theirs = margins[labels == own], margins[labels == other]
        error = np.sqrt((len(ours) + len(theirs) + 1) / (12 * len(ours) * len(theirs)))  # Mann and Whitney's.
        found.append(np.mean(ours[:, None] > theirs) - 0.5 < _ERRORS_OF_A_DIFFERENCE * error)
    return np.array(found)


def _in_words(title: str, as_it_is: np.ndarray, as_mirrored: np.ndarray) -> str:
    return (
        f"of {len(as_it_is):,} {title}, a linear classifier gets {as_it_is.mean():.0%} right, "
        f"and {as_mirrored.mean():.0%} of their mirror images"
    )
