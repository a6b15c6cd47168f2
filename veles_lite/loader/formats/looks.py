"""Tells masks from photographs by their pixels."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from veles_lite.loader.formats.decoding import UnreadableImage, undecorated

_FILES_TRIED, _LONGEST_SIDE = 5, 128
#: An image with so few colours is a mask. With more, it needs large areas that are even within the noise.
_FEW_COLOURS, _NOISE = 16, 16


class Look(enum.Enum):
    MASK = enum.auto()
    PHOTO = enum.auto()
    #: Such as an empty mask, a drawing, or an image too small to tell.
    EITHER = enum.auto()


def look_of(files: Sequence[Path]) -> Look:
    """That of a few evenly spaced ones: one photograph decides, and else one mask."""
    found = Look.EITHER
    for file in files[:: len(files) // _FILES_TRIED + 1]:
        look = _look_of(file)
        if look is Look.PHOTO:
            return look
        found = look if look is Look.MASK else found
    return found


def _look_of(file: Path) -> Look:
    from PIL import Image

    try:
        image = undecorated(file, _LONGEST_SIDE)
    except UnreadableImage:  # Reading it will say so, or skip it.
        return Look.EITHER
    image = image.resize([min(side, _LONGEST_SIDE) for side in image.size], Image.Resampling.NEAREST)
    pixels = np.nan_to_num(np.atleast_3d(np.asarray(image)).astype(float))
    codes = pixels @ 256.0 ** np.arange(pixels.shape[2])
    _, firsts, counts = np.unique(codes, return_index=True, return_counts=True)
    if len(counts) <= _FEW_COLOURS:
        return Look.MASK if 1 < len(counts) <= codes.size // 8 else Look.EITHER
    steps = np.abs(np.diff(pixels, axis=1, append=pixels[:, -1:])).max(2)
    if np.mean(steps == 0) < 0.5:
        return Look.PHOTO
    background = pixels.reshape(codes.size, -1)[firsts[counts.argmax()]]
    in_front = np.abs(pixels - background).max(2) > _NOISE
    has_levels = np.sort(counts)[-_FEW_COLOURS:].sum() > 0.75 * codes.size
    is_even = not in_front.any() or np.mean(steps[in_front] <= 1) > 0.4
    return Look.MASK if has_levels and is_even else Look.EITHER
