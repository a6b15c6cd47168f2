"""Finds the classes of grey masks to which JPEG or smoothing has added other values. A class fills areas."""

from __future__ import annotations

import numpy as np

from veles_lite.error import LoaderError
from veles_lite.loader.formats.mask_files import NOISE, Mask
from veles_lite.tasks.masks import UNLABELLED

#: JPEG moves the values at an edge by up to this much.
_BLUR = 32
#: Of the pixels of a class at least this share lie amid their like. Those of a soft edge do not.
_LEAST_EVEN_SHARE = 0.2
_MOST_THIN_CLASSES = 8


def counted_values(masks: list[Mask]) -> tuple[np.ndarray, np.ndarray]:
    """All values, and how many pixels have each."""
    values = np.unique(np.concatenate([mask.values for mask in masks]))
    counts = np.zeros(len(values))
    for mask in masks:
        np.add.at(counts, np.searchsorted(values, mask.values), np.bincount(mask.places.ravel()))
    return values, counts


def levels_of(masks: list[Mask], values: np.ndarray, counts: np.ndarray) -> np.ndarray | None:
    """The values of the classes; or None if all `values` are classes."""
    if masks[0].surroundings is None:
        return None
    is_lossy = any(mask.is_lossy for mask in masks)
    if values[(values != UNLABELLED) | is_lossy].max(initial=0) < _BLUR:
        if is_lossy and len(values) > 1:
            raise LoaderError("The masks are class numbers, which JPEG has not kept apart. Save them as PNG.")
        return None
    sums = np.zeros((len(values), 3))
    for mask in masks:
        np.add.at(
            sums, np.searchsorted(values, mask.values), np.asarray(mask.surroundings) * mask.places.size
        )
    even, nearly_even, on_slopes = sums.T
    is_thin, fills = even <= _LEAST_EVEN_SHARE * counts, nearly_even > _LEAST_EVEN_SHARE * counts
    # A few classes may be thin lines. An edge has many values, or lies between two others.
    are_edges = is_thin.sum() > _MOST_THIN_CLASSES or 2 * on_slopes[is_thin].sum() > counts[is_thin].sum()
    is_soft = is_thin.any() if is_lossy else are_edges and is_thin.sum() > max(2, np.sum(~is_thin))
    if not is_soft or nearly_even.sum() <= _LEAST_EVEN_SHARE * counts.sum():
        return None
    levels: dict[int, float] = {}
    for area, value in sorted(zip(nearly_even[fills], values[fills].tolist(), strict=True))[::-1]:
        # Beside a large class, its own noise fills small areas.
        near = (abs(value - level) <= (_BLUR if area < its / 4 else NOISE) for level, its in levels.items())
        if not any(near):
            levels[value] = area
    # Thin lines fill no area, but reach an end of the scale.
    ends = [end for end in values[[0, -1]].tolist() if all(abs(end - level) > 2 * _BLUR for level in levels)]
    found = np.array([*levels, *ends])
    return np.unique(np.where(found <= NOISE, 0, np.where(abs(found - 255) <= NOISE, 255, found)))


def rounded(values: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Among more than two classes, a value that is near to none may mix any two, and becomes -1."""
    distances = np.abs(values[:, None] - levels)
    return np.where((distances.min(1) > _BLUR) & (len(levels) > 2), -1, levels[distances.argmin(1)])
