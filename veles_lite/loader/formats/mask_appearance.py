"""Guesses from an image's pixels whether it is a segmentation mask or a photograph."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from veles_lite.loader.formats.image_decoding import UnreadableImage, read_raw_image

#: A group of images is judged from at most this many files, each scaled down to this side.
_FILES_TRIED, _LONGEST_SIDE = 5, 128
#: A mask has at most this many colours, apart from those of smoothed edges.
_FEW_COLOURS = 16
#: Values that differ from the background by at most this much are compression noise, not foreground.
_NOISE = 16


class Appearance(enum.Enum):
    """What an image looks like, judging by its pixels."""

    MASK = enum.auto()
    PHOTO = enum.auto()
    #: It cannot be told, as with an empty mask, a drawing or a tiny image.
    EITHER = enum.auto()


def appearance_of(files: Sequence[Path]) -> Appearance:
    """Judge a few evenly spaced files: PHOTO if any looks like one, or else MASK if any looks like one."""
    verdict = Appearance.EITHER
    for file in files[:: len(files) // _FILES_TRIED + 1]:
        appearance = _appearance_of_file(file)
        if appearance is Appearance.PHOTO:
            return appearance
        if appearance is Appearance.MASK:
            verdict = appearance
    return verdict


def _appearance_of_file(file: Path) -> Appearance:
    """Judge one file: a photograph changes from most pixels to the next, and a mask has a few flat areas."""
    from PIL import Image

    try:
        image = read_raw_image(file, _LONGEST_SIDE)
    except UnreadableImage:  # Reading the data set will report or skip it.
        return Appearance.EITHER
    image = image.resize([min(side, _LONGEST_SIDE) for side in image.size], Image.Resampling.NEAREST)
    pixels = np.nan_to_num(np.atleast_3d(np.asarray(image)).astype(float))
    # Each colour becomes one number.
    codes = pixels @ 256.0 ** np.arange(pixels.shape[2])
    _, firsts, counts = np.unique(codes, return_index=True, return_counts=True)
    if len(counts) <= _FEW_COLOURS:
        # A blank image says nothing, and a tiny one has few colours whatever it shows.
        return Appearance.MASK if 1 < len(counts) <= codes.size // 8 else Appearance.EITHER
    # In a photograph, most pixels differ from their right neighbours.
    differences = np.abs(np.diff(pixels, axis=1, append=pixels[:, -1:])).max(2)
    if np.mean(differences == 0) < 0.5:
        return Appearance.PHOTO
    # In a smoothed mask, a few colours cover most pixels, and much of the foreground is flat.
    background = pixels.reshape(codes.size, -1)[firsts[counts.argmax()]]
    is_foreground = np.abs(pixels - background).max(2) > _NOISE
    has_levels = np.sort(counts)[-_FEW_COLOURS:].sum() > 0.75 * codes.size
    is_flat = not is_foreground.any() or np.mean(differences[is_foreground] <= 1) > 0.4
    return Appearance.MASK if has_levels and is_flat else Appearance.EITHER
