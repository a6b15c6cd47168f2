"""Which inputs each output of a resized axis reads, and with which weights."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from veles_lite.znicz.compute.moves.mixing import Table

MODES = ("nearest", "nearest-exact", "linear", "cubic")
COORDINATES = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"),
    *("tf_half_pixel_for_nn", "tf_crop_and_resize"),
)
#: How near to halfway between two places counts as a tie, as in onnxruntime.
_TIE = 1e-6
ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5 - _TIE),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5 + _TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}


class Stretch(NamedTuple):
    """An axis of `length` places, which becomes one of `size`."""

    length: int
    size: int
    #: What coordinates are scaled by, if not by the ratio of those two.
    scale: float | None = None
    #: The part that ``tf_crop_and_resize`` reads, as shares of the axis.
    region: tuple[float, float] = (0.0, 1.0)

    @property
    def factor(self) -> float:
        return self.scale or self.size / self.length


class Sampling(NamedTuple):
    """The settings of `Resize` that hold for all its axes."""

    mode: str
    coordinates: str | None
    rounding: str
    antialias: bool
    cubic_coefficient: float
    exclude_outside: bool

    def table(self, axis: Stretch) -> Table:
        is_nearest = self.mode.startswith("nearest")
        # Which of two neighbours is the nearest may hang on the last bit, so that takes the sources' float32.
        centres = self._centres(axis, np.float32 if is_nearest else np.float64).astype(np.float64)
        if is_nearest:
            places = ROUNDINGS[self.rounding if self.coordinates else "floor"](centres)[:, None]
            weights = np.ones(places.shape, bool)
        else:
            places, weights = self._taps(centres, axis)
        if self.coordinates == "tf_crop_and_resize":
            centres = self._centres(axis, np.float32)
            weights[(centres < 0) | (centres > axis.length - 1)] = 0
        return Table.of_taps(places.clip(0, axis.length - 1).astype(np.int64), weights, axis.length)

    def _centres(self, axis: Stretch, real: Any) -> np.ndarray:
        """Where each output lies among the inputs."""
        at, last, scale = np.arange(axis.size, dtype=real), axis.length - 1, real(axis.factor)
        match self.coordinates:
            case None if self.mode.startswith("nearest"):
                step = real(1 / axis.scale) if axis.scale else real(axis.length) / real(axis.size)
                return (at + 0.5 * (self.mode == "nearest-exact")) * step
            case "asymmetric":
                return at / scale
            case "tf_half_pixel_for_nn":
                return (at + 0.5) / scale
            case "align_corners":
                return at * last / max(axis.size - 1, 1)
            case "tf_crop_and_resize":
                start, end = map(real, axis.region)
                if axis.size == 1:
                    return at + (start + end) / 2 * last
                return start * last + at * (end - start) * last / (axis.size - 1)
            case "pytorch_half_pixel" if axis.size == 1:
                return at
            case "half_pixel_symmetric":
                offset = axis.length / 2 * (1 - axis.size / (scale * axis.length))
                return real(offset + (at.astype(np.float64) + 0.5) / scale - 0.5)
        return (at + 0.5) / scale - 0.5

    def _taps(self, centres: np.ndarray, axis: Stretch) -> tuple[np.ndarray, np.ndarray]:
        """Against aliasing, the filter widens as the axis shrinks."""
        narrowing = min(axis.factor, 1) if self.antialias else 1
        reach = math.ceil((1 if self.mode == "linear" else 2) / narrowing)
        centres = centres.clip(-reach - 1, axis.length + reach)
        places = np.floor(centres)[:, None] + np.arange(1 - reach, 1 + reach)
        away, a = np.abs(places - centres[:, None]) * narrowing, self.cubic_coefficient
        if self.mode == "linear":
            weights = np.maximum(1 - away, 0)
        else:
            near, far = (away - 1) * ((a + 2) * away**2 - away - 1), a * (away - 1) * (away - 2) ** 2
            weights = np.select([away <= 1, away < 2], [near, far])
        if self.exclude_outside:
            weights[(places < 0) | (places >= axis.length)] = 0
        totals = weights.sum(1, keepdims=True)
        return places, weights / np.where(totals, totals, 1)
