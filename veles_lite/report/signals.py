"""Sequences as small drawings inside the page, with a line for each channel."""

from __future__ import annotations

import base64
import itertools

import numpy as np

_SIDE, _MARGIN = 100, 6
_COLOURS = ("#2568c8", "#dd6b14", "#1a8049", "#c0362c", "#7a4fb5", "#5f6b7a")
_MOST_LINES = 12
#: A longer signal is drawn by the extremes of so many stretches, which keeps its spikes.
_MOST_STRETCHES = 100


def lines(values: np.ndarray, low: float, high: float) -> str:
    """A ``data:`` address for `values` of ``(steps, channels)``. NaN, such as padding, is left blank."""
    values = values.astype(np.float64)
    heights = (1 - (values - low) / (high - low)).clip(0, 1) if high > low else values * 0 + 0.5
    places = np.linspace(0, 1, len(values))
    paths = (
        f'<path stroke="{colour}" d="{_path(places, line)}"/>'
        for line, colour in zip(heights.T[:_MOST_LINES], itertools.cycle(_COLOURS), strict=False)
    )
    drawing = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_SIDE} {_SIDE}" fill="none" '
        f'stroke-linejoin="round" stroke-linecap="round"><path fill="#f4f6f8" d="M0 0H{_SIDE}V{_SIDE}H0z"/>'
        f"{''.join(paths)}</svg>"
    )
    return f"data:image/svg+xml;base64,{base64.b64encode(drawing.encode()).decode()}"


def _path(places: np.ndarray, heights: np.ndarray) -> str:
    kept = np.flatnonzero(np.isfinite(heights))
    if len(kept) > 2 * _MOST_STRETCHES:
        stretches = np.array_split(kept, _MOST_STRETCHES)
        kept = np.unique([part[pick(heights[part])] for part in stretches for pick in (np.argmin, np.argmax)])
    points = _MARGIN + np.column_stack([places[kept], heights[kept]]) * (_SIDE - 2 * _MARGIN)
    return "M" + " ".join(f"{x:.1f},{y:.1f}" for x, y in points) + "h0" if len(points) else ""
