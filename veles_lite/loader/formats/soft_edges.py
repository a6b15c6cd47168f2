"""Finds the classes of grey masks to which JPEG or smoothing has added other values. A class fills areas."""

from __future__ import annotations

import numpy as np

from veles_lite.error import LoaderError
from veles_lite.loader.formats.mask_files import NOISE, Mask
from veles_lite.tasks.masks import UNLABELLED

#: JPEG compression changes the values at an edge by up to this much.
_BLUR = 32
#: A value fills areas if more than this share of its pixels have equal neighbours. Otherwise it is "thin".
_LEAST_EVEN_SHARE = 0.2
#: More thin values than this are blurred edges, and not classes drawn as lines.
_MOST_THIN_CLASSES = 8


def counted_values(masks: list[Mask]) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct values of all masks, and the number of pixels that have each."""
    values = np.unique(np.concatenate([mask.values for mask in masks]))
    counts = np.zeros(len(values))
    for mask in masks:
        np.add.at(counts, np.searchsorted(values, mask.values), np.bincount(mask.places.ravel()))
    return values, counts


def levels_of(masks: list[Mask], values: np.ndarray, counts: np.ndarray) -> np.ndarray | None:
    """Return the true class values of grey masks with blurred edges, or None if all `values` are classes."""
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
    # A few classes may be thin lines. A blurred edge has many values, or lies between two other values.
    are_edges = is_thin.sum() > _MOST_THIN_CLASSES or 2 * on_slopes[is_thin].sum() > counts[is_thin].sum()
    is_soft = is_thin.any() if is_lossy else are_edges and is_thin.sum() > max(2, np.sum(~is_thin))
    if not is_soft or nearly_even.sum() <= _LEAST_EVEN_SHARE * counts.sum():
        return None
    levels: dict[int, float] = {}
    for area, value in sorted(zip(nearly_even[fills], values[fills].tolist(), strict=True))[::-1]:
        # The noise of a large class can fill small areas, so values near it are not new classes.
        near = (abs(value - level) <= (_BLUR if area < its / 4 else NOISE) for level, its in levels.items())
        if not any(near):
            levels[value] = area
    # A class of thin lines fills no area, but it shows as the lowest or the highest value.
    ends = [end for end in values[[0, -1]].tolist() if all(abs(end - level) > 2 * _BLUR for level in levels)]
    found = np.array([*levels, *ends])
    return np.unique(np.where(found <= NOISE, 0, np.where(abs(found - 255) <= NOISE, 255, found)))


def rounded(values: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Round `values` to the nearest level. With more than two levels, a value far from all becomes -1."""
    distances = np.abs(values[:, None] - levels)
    return np.where((distances.min(1) > _BLUR) & (len(levels) > 2), -1, levels[distances.argmin(1)])
