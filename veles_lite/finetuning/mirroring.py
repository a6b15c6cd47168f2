"""Measures whether mirroring an image keeps its class.

A linear classifier is fitted to the body's features of some training images. Each image is then classified
twice, unchanged and mirrored. If mirroring lowers the accuracy, the classes depend on left and right. The
scores are leave-one-out scores, which ridge regression gives in closed form.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from veles_lite import prng
from veles_lite.loader import TRAIN, Loader
from veles_lite.net import Net
from veles_lite.znicz.training.signatures import Probe

#: How many images of each class are measured, as far as their total stays in the range below.
_PER_CLASS, _MIN_PER_CLASS = 32, 8
_MIN_IMAGES, _MAX_IMAGES = 128, 2048
_BATCH = 32
#: The strength of the ridge penalty, for similarities that are scaled to 1.
_RIDGE = 0.3
#: Mirroring is harmful if it lowers the accuracy by this much, in one class or over all classes.
_MIN_CLASS_DROP, _MIN_OVERALL_DROP = 0.4, 0.15
#: To rule out chance, the drop must also be this many standard errors.
_DROP_STANDARD_ERRORS = 3
#: Two classes are told apart if the ranks of their scores differ by this many standard errors.
_RANK_STANDARD_ERRORS = 2.5
#: If a larger share of the classes cannot be told from another class, images are not mirrored.
_MAX_CONFUSED_SHARE = 0.4


class Verdict(NamedTuple):
    """Whether mirroring keeps the class of the training images."""

    keeps_class: bool
    #: What was found, as a clause for the log.
    reason: str


def measure(net: Net, layer: str, loader: Loader) -> Verdict:
    """Judge the training images of an initialized `loader` by the features that `net` has at `layer`."""
    chosen = _sample_each_class(loader)
    probe, plain, mirrored = Probe(net, layer, loader), list[np.ndarray](), list[np.ndarray]()
    for start in range(0, len(chosen), _BATCH):
        raw = loader.raw_samples(chosen[start : start + _BATCH])
        for features, images in ((plain, raw), (mirrored, raw[:, :, ::-1])):
            maps = probe(images)
            features.append(maps.reshape(len(raw), -1, maps.shape[-1]).mean(1, dtype=float))
    names = np.array(loader.class_names)[loader.labels_[chosen]]
    return judge(np.concatenate(plain), np.concatenate(mirrored), names)


def judge(plain: np.ndarray, mirrored: np.ndarray, class_names: np.ndarray) -> Verdict:
    """Judge by a row of features for each image, another for its mirror image, and the image's class."""
    names, labels = np.unique(class_names, return_inverse=True)
    count, targets = len(labels), np.eye(len(names))[labels]
    if len(names) < 2 or not (np.isfinite(plain).all() and np.isfinite(mirrored).all()):
        return Verdict(False, "the images cannot show whether that keeps their class")
    # The features are split into a part that mirroring keeps and a part that it negates. Many bodies have
    # learnt to ignore mirroring, so the second part is scaled up to count as much as the first.
    spread = np.sqrt(plain.var(0) + mirrored.var(0))
    spread = spread + (spread.mean() or 1)
    symmetric = _similarities((plain + mirrored - (plain + mirrored).mean(0)) / spread)
    antisymmetric = _similarities((plain - mirrored) / spread) if _differ(plain, mirrored) else 0
    # Mirroring the scored images flips the sign of the antisymmetric part.
    fitted = symmetric + antisymmetric
    is_right = _held_out_scores(fitted, fitted, targets).argmax(1) == labels
    is_right_mirrored = _held_out_scores(fitted, symmetric - antisymmetric, targets).argmax(1) == labels
    drops = is_right.astype(int) - is_right_mirrored
    groups = [("training images", np.ones(count, bool), _MIN_OVERALL_DROP)]
    groups += [(f"images of {str(name)!r:.60}", labels == n, _MIN_CLASS_DROP) for n, name in enumerate(names)]
    for title, members, min_drop in groups:
        drop = drops[members]
        if drop.mean() >= min_drop and drop.sum() >= _DROP_STANDARD_ERRORS * np.sqrt(np.abs(drop).sum()):
            return Verdict(False, _describe(title, is_right[members], is_right_mirrored[members]))
    # Two classes may be each other's mirror image even if no drop shows. A classifier that ignores mirroring
    # then cannot tell them apart.
    is_confused = _find_confused_classes(_held_out_scores(symmetric, symmetric, targets), labels)
    if is_confused.mean() > _MAX_CONFUSED_SHARE:
        return Verdict(False, f"{count:,} training images do not show that their classes differ otherwise")
    return Verdict(True, _describe("training images", is_right, is_right_mirrored))


def _sample_each_class(loader: Loader) -> np.ndarray:
    """Return the indices of a random choice of training images, balanced over the classes."""
    training = prng.generator("finetuning", "mirroring").permutation(loader.schedule_.members[TRAIN])
    labels, classes = loader.labels_[training], loader.unique_labels_count
    if classes * _PER_CLASS <= _MAX_IMAGES:
        each = max(_PER_CLASS, _MIN_IMAGES // classes)
    else:
        each = max(_MIN_PER_CLASS, _MAX_IMAGES // classes)
    order = np.argsort(labels, kind="stable")
    # An image's rank is its position among the images of its class.
    ranks = np.arange(len(order)) - np.searchsorted(labels[order], labels[order])
    return np.sort(training[order[ranks < each][:_MAX_IMAGES]])


def _differ(plain: np.ndarray, mirrored: np.ndarray) -> bool:
    """Return whether the features differ by more than rounding."""
    return bool(np.abs(plain - mirrored).max() > 1e-5 * np.abs(plain).max())


def _similarities(rows: np.ndarray) -> np.ndarray:
    """Return the dot products of all pairs of `rows`, scaled so that the diagonal's mean is 1."""
    products = rows @ rows.T
    return products / (products.diagonal().mean() or 1)


def _held_out_scores(fitted: np.ndarray, scored: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return each image's class scores from a kernel ridge regression on all the other images.

    `fitted` holds the similarities among the images that are fitted, and `scored` those between the images
    that are scored and the fitted ones. Adding 1 to both gives the regression an intercept.
    """
    inverse = np.linalg.inv(fitted + 1 + _RIDGE * np.eye(len(fitted)))
    weights = inverse @ targets
    # Subtracting each image's own contribution gives the score of a regression that was fitted without it.
    own_contribution = np.sum((scored + 1) * inverse, 1) / inverse.diagonal()
    return (scored + 1) @ weights - own_contribution[:, None] * weights


def _find_confused_classes(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return for each class whether the scores fail to tell it from the one that it is most taken for."""
    found = []
    for own in range(scores.shape[1]):
        means = scores[labels == own].mean(0)
        means[own] = -np.inf
        other = means.argmax()
        margins = scores[:, own] - scores[:, other]
        own_margins, other_margins = margins[labels == own], margins[labels == other]
        # This is the standard error of the Mann-Whitney statistic, which the next line computes.
        error = np.sqrt(
            (len(own_margins) + len(other_margins) + 1) / (12 * len(own_margins) * len(other_margins))
        )
        found.append(np.mean(own_margins[:, None] > other_margins) - 0.5 < _RANK_STANDARD_ERRORS * error)
    return np.array(found)


def _describe(title: str, is_right: np.ndarray, is_right_mirrored: np.ndarray) -> str:
    return (
        f"of {len(is_right):,} {title}, a linear classifier gets {is_right.mean():.0%} right, "
        f"and {is_right_mirrored.mean():.0%} of their mirror images"
    )
