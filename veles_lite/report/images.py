"""Arrays as PNG images inside the page."""

from __future__ import annotations

import base64
import io
import math
from typing import Any

import numpy as np

from veles_lite.report.signals import lines

_LONGEST_SIDE = 128
#: Shorter flat samples are more likely to be measurements than squares of pixels.
_LEAST_FLAT_SIDE = 8


def image_shape(shape: tuple[int, ...], loader: Any) -> tuple[int, ...] | None:
    """``(height, width, channels)`` if the loader's samples of this shape look like images.

    Where its samples are sequences, ``(steps, channels)`` for what has their steps.
    """
    if loader.reader_.form and len(shape) < 3:
        return (shape[0], math.prod(shape[1:])) if shape[:1] == loader.sample_shape[:1] else None
    if len(shape) == 1 and loader.reader_.NAME != "table":
        side = math.isqrt(shape[0])
        return (side, side, 1) if side >= _LEAST_FLAT_SIDE and side * side == shape[0] else None
    if len(shape) in (2, 3) and min(shape[:2]) > 1:
        return shape[0], shape[1], math.prod(shape[2:])
    return None


def image(values: np.ndarray, low: float, high: float, longest_side: int = _LONGEST_SIDE) -> str:
    """A ``data:`` address for `values` of ``(height, width, channels)``, with `low` black and `high` white.

    Three or four channels are colours. Any other number is shown as its mean. A sequence is drawn as lines.
    """
    from PIL import Image

    if values.ndim == 2:
        return lines(values, low, high)
    values = np.nan_to_num(values.astype(np.float64), nan=low, posinf=high, neginf=low)
    values = values[..., :3] if values.shape[2] in (3, 4) else values.mean(axis=2)
    levels = ((values - low) / (high - low or 1)).clip(0, 1) * 255
    thumbnail = Image.fromarray(levels.round().astype(np.uint8))
    thumbnail.thumbnail((longest_side, longest_side))
    thumbnail.save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def span(values: np.ndarray) -> tuple[float, float]:
    """The values that should be black and white."""
    if values.dtype == np.uint8 and values.max(initial=0) > 127:
        return 0, 255
    finite = values[np.isfinite(values)]
    return (float(finite.min()), float(finite.max())) if finite.size else (0, 1)
