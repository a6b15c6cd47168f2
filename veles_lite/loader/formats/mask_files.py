"""Reads a mask's file as its different values, and each pixel's place among them."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from veles_lite.error import LoaderError
from veles_lite.loader.formats.decoding import Decoding, UnreadableImage, read_header, undecorated
from veles_lite.loader.formats.images import unreadable
from veles_lite.sizing import Sizing
from veles_lite.tasks.classes import are_whole
from veles_lite.tasks.masks import UNLABELLED

#: Multiplying a grey value by this gives its colour as 0xRRGGBB.
GREY = 0x010101
#: JPEG compression changes the values within a flat area by up to this much.
NOISE = 16


class Mask(NamedTuple):
    """One mask, stored as its distinct values and an index into them for each pixel."""

    #: The distinct values, and their colours as 0xRRGGBB.
    values: np.ndarray
    colours: np.ndarray
    #: Each pixel's index into `values`.
    places: np.ndarray
    #: ``"grey"``, ``"colour"``, or the bytes of the palette.
    kind: str | bytes
    #: The result of `_surroundings`, if the mask came from a file.
    surroundings: np.ndarray | None = None
    is_lossy: bool = False
    has_another_size: bool = False


def read_mask(photo: str, file: str, decoding: Decoding) -> Mask:
    """Read the mask `file` at the size to which `decoding` scales its `image`."""
    try:
        image, theirs = undecorated(file), read_header(photo).size
    except UnreadableImage as error:
        raise unreadable(error) from None
    (height, width), (high, wide) = image.size[::-1], theirs
    # The proportions may differ by the rounding of a side.
    if abs(height * wide - width * high) >= max(height, width, high, wide):
        hint = " The image's EXIF orientation counts." if (width, height) == theirs else ""
        raise LoaderError(
            f"The mask {file} is {height} x {width} pixels, and its image {photo} {high} x {wide}. Give "
            f"them the same proportions.{hint}"
        )
    mask = _mask_of(_fitted(image, decoding), file)
    # Upscaling would make every pixel look flat, so the smaller version is examined.
    small = mask if height * width >= mask.places.size else _mask_of(image, file)
    _, ours, its = np.intersect1d(mask.values, small.values, return_indices=True)
    surroundings = np.zeros((len(mask.values), 3))
    surroundings[ours] = _surroundings(small)[its]
    is_lossy = file.lower().endswith((".jpg", ".jpeg"))
    return mask._replace(
        surroundings=surroundings, is_lossy=is_lossy, has_another_size=(height, width) != theirs
    )


def _surroundings(mask: Mask) -> np.ndarray:
    """Return three shares of all pixels for each value, which tell classes from blurred edges.

    They count the pixels of that value whose four neighbours are equal, are nearly equal, and include both a
    lower and a higher value.
    """
    pixels, inner = mask.values[mask.places].astype(np.int32), mask.places[1:-1, 1:-1]
    steps = (
        np.array([pixels[:-2, 1:-1], pixels[2:, 1:-1], pixels[1:-1, :-2], pixels[1:-1, 2:]])
        - pixels[1:-1, 1:-1]
    )
    down, up = -steps.min(0), steps.max(0)
    kinds = (down == 0) & (up == 0), (down <= NOISE) & (up <= NOISE), (down > 0) & (up > 0)
    return (
        np.transpose([np.bincount(inner[kind], minlength=len(mask.values)) for kind in kinds]) / pixels.size
    )


def _fitted(image: Any, decoding: Decoding) -> Any:
    """Resize and crop a mask as `decoding` does its image, but by nearest neighbour."""
    from PIL import Image, ImageOps

    size, resize = decoding.image_size, decoding.resize
    assert size is not None
    if not isinstance(resize, Sizing):
        scale: Any = ImageOps.fit if resize == "crop" else Image.Image.resize
        return scale(image, size[::-1], Image.Resampling.NEAREST)
    top, left, bottom, right = resize.at(size).region((image.height, image.width))
    # Padding becomes class 0, since the image is blank there.
    return image.transform(
        size[::-1], Image.Transform.EXTENT, (left, top, right, bottom), Image.Resampling.NEAREST
    )


def _mask_of(image: Any, file: str) -> Mask:
    """Make a `Mask` of a PIL image with a palette, grey values or colours."""
    if image.mode == "P":
        palette = np.zeros((256, 3), np.uint8)
        entries = image.getpalette() or []
        palette.flat[: len(entries)] = entries
        values, places = distinct_values(np.asarray(image), file)
        return Mask(values.astype(np.int64), colour_codes(palette[values]), places, palette.tobytes())
    if image.mode[0] in "1LIF" and image.mode != "LA":
        values, places = distinct_values(np.asarray(image.convert("L") if image.mode == "1" else image), file)
        if not are_whole(values.astype(float)):
            raise LoaderError(f"The mask {file} holds fractions, which are no classes.")
        return Mask(values.astype(np.int64), values.astype(np.int64) * GREY, places, "grey")
    pixels = np.asarray(image.convert("RGBA"))
    # In a transparent layer that is painted only in black, the paint counts as white.
    painted = np.where(pixels[..., :3].any() or pixels[..., 3].all(), colour_codes(pixels), 255 * GREY)
    values, places = distinct_values(np.where(pixels[..., 3] < 128, 0, painted), file)
    return Mask(values, values, places, "colour")


def colour_codes(colours: np.ndarray) -> np.ndarray:
    """Return each RGB colour as the number 0xRRGGBB."""
    return colours[..., :3] @ np.array([1 << 16, 1 << 8, 1])


def distinct_values(pixels: np.ndarray, who: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct values of a mask, and each pixel's index into them."""
    values, places = np.unique(pixels, return_inverse=True)
    if len(values) > UNLABELLED + 1:
        raise LoaderError(
            f"{who} has {len(values):,} different values, and a mask at most {UNLABELLED} classes. Save "
            "masks as PNG, without smoothing."
        )
    return values, places.reshape(pixels.shape).astype(np.uint8)
