"""From a net's probabilities to a mask at its image's own size, and to a file like the training masks."""

from __future__ import annotations

import colorsys
import contextlib
import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from veles_lite.tasks.base import Frame

if TYPE_CHECKING:
    from veles_lite.loader.formats.base import Legend

#: The PNG text entry that marks the masks which we wrote. No other file is overwritten.
_MARK = "Software", "veles_lite"
#: To bound the memory, the probabilities of a large image are scaled in strips of about this many pixels.
_STRIP_PIXELS = 1 << 20


def at_own_size(answer: np.ndarray, frame: Frame) -> np.ndarray:
    """Return the class of each pixel of the original image. Whatever was cropped off is class 0."""
    from PIL import Image

    mask = np.zeros(frame.size, np.min_scalar_type(answer.shape[2] - 1))
    (top, bottom), (left, right) = (_pixels_seen(frame, axis) for axis in (0, 1))
    planes = [Image.fromarray(np.ascontiguousarray(plane, np.float32)) for plane in np.moveaxis(answer, 2, 0)]
    x0, x1 = _in_answer((left, right), frame, 1, answer.shape[1])
    rows = max(1, _STRIP_PIXELS // (right - left))
    for start in range(top, bottom, rows):
        strip = mask[start : min(start + rows, bottom), left:right]
        y0, y1 = _in_answer((start, start + len(strip)), frame, 0, answer.shape[0])
        best = np.full(strip.shape, -np.inf, np.float32)
        # Scaling the probabilities gives smoother borders than scaling the mask.
        for label, plane in enumerate(planes):
            chances = np.asarray(plane.resize(strip.shape[::-1], Image.Resampling.BILINEAR, (x0, y0, x1, y1)))
            strip[chances > best] = label
            np.maximum(best, chances, out=best)
    return mask


def working_bytes(pixels: int) -> int:
    """Estimate the bytes of a mask, its colours and Pillow's copy, plus three float planes of a strip."""
    return 8 * pixels + 13 * min(pixels, _STRIP_PIXELS)


def as_png(mask: np.ndarray, legend: Legend | None) -> bytes:
    """Encode a mask as PNG, with the values, the palette or the colours that the training masks had."""
    from PIL import Image, PngImagePlugin

    values = np.arange(int(mask.max()) + 1) if legend is None else np.array(legend.values)
    if legend is not None and legend.are_colours:
        values = values[:, None] >> np.array([16, 8, 0]) & 255
    image = Image.fromarray(values.astype(np.uint8 if values.max() < 256 else np.uint16)[np.atleast_2d(mask)])
    if legend is not None and legend.palette is not None:
        image.putpalette(bytes.fromhex(legend.palette))
    (notes := PngImagePlugin.PngInfo()).add_text(*_MARK)
    image.save(file := io.BytesIO(), "PNG", pnginfo=notes)
    return file.getvalue()


def palette_png(mask: np.ndarray, colours: np.ndarray) -> bytes:
    """Encode a mask as a PNG overlay: its pixels are the class numbers, and class 0 is transparent."""
    from PIL import Image

    image = Image.fromarray(np.atleast_2d(mask).astype(np.uint8, copy=False))
    image.putpalette(colours[:256].tobytes())
    image.save(file := io.BytesIO(), "PNG", transparency=0)
    return file.getvalue()


def class_colours(names: Sequence[object]) -> np.ndarray:
    """Return an RGB colour for each class.

    Classes of colour masks are named by their colours, and keep them.
    """
    if all(re.fullmatch("#[0-9a-f]{6}", str(name)) for name in names):
        return np.array([list(bytes.fromhex(str(name)[1:])) for name in names], np.uint8)
    # Steps of the golden ratio keep neighbours' hues far apart.
    hues = [colorsys.hsv_to_rgb((n - 1) * 0.618 % 1, 0.9, 255) for n in range(len(names))]
    return np.array(hues).astype(np.uint8)


def css_colours(colours: np.ndarray) -> list[str]:
    return [f"#{rgb.tobytes().hex()}" for rgb in colours]


def is_ours(path: Path) -> bool:
    """Return whether `as_png` made the file."""
    from PIL import Image

    with (
        contextlib.suppress(OSError, ValueError, Image.DecompressionBombError),
        Image.open(path, formats=["PNG"]) as image,
    ):
        return image.info.get(_MARK[0]) == _MARK[1]
    return False


def _pixels_seen(frame: Frame, axis: int) -> tuple[int, int]:
    """Return the start and the stop of the pixels that the net saw along `axis` of the image."""
    start = min(max(round(frame.region[axis]), 0), frame.size[axis] - 1)
    return start, max(min(round(frame.region[axis + 2]), frame.size[axis]), start + 1)


def _in_answer(edges: tuple[int, int], frame: Frame, axis: int, cells: int) -> list[float]:
    """Convert two pixel coordinates along `axis` to coordinates in an answer of `cells` cells."""
    return np.interp(edges, frame.region[axis::2], (0, cells)).tolist()
