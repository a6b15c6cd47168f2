"""Turns arrays into images that lie inside the page: PNG for pixels, and SVG for sequences."""

from __future__ import annotations

import base64
import io
import itertools
import math

import numpy as np

from veles_lite.loader import Loader

_LONGEST_SIDE = 128
#: A flat sample is drawn as a square image if its side is at least this long. A shorter one is more likely a
#: row of measurements.
_MIN_FLAT_SIDE = 8

# These are for the drawing of a sequence.
_SIDE, _MARGIN = 100, 6
_COLOURS = ("#2568c8", "#dd6b14", "#1a8049", "#c0362c", "#7a4fb5", "#5f6b7a")
_MAX_LINES = 12
#: A long signal is cut into this many segments, and drawn by the minimum and maximum of each to keep spikes.
_MAX_SEGMENTS = 100


def image_shape(shape: tuple[int, ...], loader: Loader) -> tuple[int, ...] | None:
    """Return the shape in which to draw samples of `shape`, or None if they cannot be drawn.

    That is ``(height, width, channels)`` for what looks like an image, and ``(steps, channels)`` for what has
    the steps of the loader's sequences.
    """
    if loader.reader_.form and len(shape) < 3:  # Only sequences have a form.
        return (shape[0], math.prod(shape[1:])) if shape[:1] == (loader.sample_shape or ())[:1] else None
    if len(shape) == 1 and loader.reader_.NAME != "table":
        side = math.isqrt(shape[0])
        return (side, side, 1) if side >= _MIN_FLAT_SIDE and side * side == shape[0] else None
    if len(shape) in (2, 3) and min(shape[:2]) > 1:
        return shape[0], shape[1], math.prod(shape[2:])
    return None


def data_url(values: np.ndarray, low: float, high: float, longest_side: int = _LONGEST_SIDE) -> str:
    """Return a ``data:`` URL with an image of `values`, in which `low` is black and `high` is white.

    `values` has a shape that `image_shape` gave. Three or four channels are colours, and any other number is
    shown as their mean. A sequence is drawn as lines.
    """
    from PIL import Image

    if values.ndim == 2:
        return _sequence_url(values, low, high)
    values = np.nan_to_num(values.astype(np.float64), nan=low, posinf=high, neginf=low)
    values = values[..., :3] if values.shape[2] in (3, 4) else values.mean(axis=2)
    levels = ((values - low) / (high - low or 1)).clip(0, 1) * 255
    thumbnail = Image.fromarray(levels.round().astype(np.uint8))
    thumbnail.thumbnail((longest_side, longest_side))
    thumbnail.save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def value_range(values: np.ndarray) -> tuple[float, float]:
    """Return the values that should be drawn as black and as white."""
    if values.dtype == np.uint8 and values.max(initial=0) > 127:  # Darker images are stretched.
        return 0, 255
    finite = values[np.isfinite(values)]
    return (float(finite.min()), float(finite.max())) if finite.size else (0, 1)


def _sequence_url(values: np.ndarray, low: float, high: float) -> str:
    """Return a ``data:`` URL with a line for each channel of a sequence. NaN is left out."""
    values = values.astype(np.float64)
    if high > low:
        heights = (1 - (values - low) / (high - low)).clip(0, 1)  # In SVG, y grows downwards.
    else:
        heights = np.where(np.isfinite(values), 0.5, np.nan)
    xs = np.linspace(0, 1, len(values))
    paths = (
        f'<path stroke="{colour}" d="{_svg_path(xs, line)}"/>'
        for line, colour in zip(heights.T[:_MAX_LINES], itertools.cycle(_COLOURS), strict=False)
    )
    drawing = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_SIDE} {_SIDE}" fill="none" '
        f'stroke-linejoin="round" stroke-linecap="round"><path fill="#f4f6f8" d="M0 0H{_SIDE}V{_SIDE}H0z"/>'
        f"{''.join(paths)}</svg>"
    )
    return f"data:image/svg+xml;base64,{base64.b64encode(drawing.encode()).decode()}"


def _svg_path(xs: np.ndarray, heights: np.ndarray) -> str:
    """Return the SVG path through the finite points, whose coordinates run from 0 to 1."""
    kept = np.flatnonzero(np.isfinite(heights))
    if len(kept) > 2 * _MAX_SEGMENTS:
        segments = np.array_split(kept, _MAX_SEGMENTS)
        kept = np.unique([part[pick(heights[part])] for part in segments for pick in (np.argmin, np.argmax)])
    points = _MARGIN + np.column_stack([xs[kept], heights[kept]]) * (_SIDE - 2 * _MARGIN)
    # The closing "h0" is a line of no length, which makes a single point visible.
    return "M" + " ".join(f"{x:.1f},{y:.1f}" for x, y in points) + "h0" if len(points) else ""
