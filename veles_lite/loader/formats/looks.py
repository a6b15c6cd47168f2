"""Tells masks from photographs by their pixels."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from veles_lite.loader.formats.decoding import UnreadableImage, undecorated

#: The appearance of a group of images is judged from this many files, scaled down to this side.
_FILES_TRIED, _LONGEST_SIDE = 5, 128
#: An image with at most `_FEW_COLOURS` colours looks like a mask. One with more needs flat areas, in which
#: values within `_NOISE` of the background count as background.
_FEW_COLOURS, _NOISE = 16, 16


class Look(enum.Enum):
    """What an image looks like, judging by its pixels."""

    MASK = enum.auto()
    PHOTO = enum.auto()
    #: It cannot be told, as with an empty mask, a drawing or a tiny image.
    EITHER = enum.auto()


def look_of(files: Sequence[Path]) -> Look:
    """Judge a few evenly spaced files. One photograph among them decides, and otherwise one mask does."""
    found = Look.EITHER
    for file in files[:: len(files) // _FILES_TRIED + 1]:
        look = _look_of(file)
        if look is Look.PHOTO:
            return look
        found = look if look is Look.MASK else found
    return found


def _look_of(file: Path) -> Look:
    """Judge one file: a photograph changes from most pixels to the next, and a mask has a few flat areas."""
    from PIL import Image

    try:
        image = undecorated(file, _LONGEST_SIDE)
    except UnreadableImage:  # Reading the data set will report or skip it.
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
