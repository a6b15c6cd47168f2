"""Works out the geometry of charts, which the page's template draws as SVG."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

#: The size of a chart, and the edges of its plotting area, in the units of its SVG.
WIDTH, HEIGHT = 350, 230
LEFT, RIGHT, TOP, BOTTOM = 50, 336, 10, 194
_MAX_MARKED_POINTS = 40
#: Positive values that span this factor get a logarithmic axis.
_LOGARITHMIC_FROM = 30
#: An axis has at most so many steps between ticks, and this share of its range as a margin at each end.
_MAX_TICK_STEPS, _MARGIN = 6, 0.04
#: Larger values are left out, as NaN is, since their differences could overflow.
_LARGEST = 1e300


class Series(NamedTuple):
    """One line or cloud of points in a chart. Points that hold None are left out.

    `style` is its CSS class, and `kind` is ``"line"`` or ``"dots"``.
    """

    name: str
    style: str
    points: Sequence[tuple[Any, Any]]
    kind: str = "line"


class _Axis:
    """An axis for `values`, which runs from the SVG coordinate `start` to `end`, with ticks at round numbers.

    With `integer_ticks`, no tick is a fraction.
    """

    def __init__(
        self,
        values: np.ndarray,
        start: int,
        end: int,
        *,
        integer_ticks: bool = False,
        may_be_log: bool = False,
    ) -> None:
        low, high = float(values.min()), float(values.max())
        self.is_log = may_be_log and low > 0 and high / low >= _LOGARITHMIC_FROM
        if self.is_log:
            low, high = math.log10(low), math.log10(high)
        if high - low <= 1e-9 * abs(high):  # All values are the same.
            margin = 1 if integer_ticks else abs(high) * _MARGIN / 2 or 1
        else:
            margin = (high - low) * _MARGIN
        self._low, self._high, self._start, self._end = low - margin, high + margin, start, end
        # The step between ticks is the smallest of 1, 2, 5 or 10 times a power of ten that is large enough.
        min_step = (self._high - self._low) / _MAX_TICK_STEPS
        power = 10.0 ** math.floor(math.log10(min_step))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= min_step)
        self.step = max(step, 1) if integer_ticks or self.is_log else step
        multiples = range(math.ceil(self._low / self.step), math.floor(self._high / self.step) + 1)
        self.ticks = [10.0 ** (n * self.step) if self.is_log else n * self.step for n in multiples]
        if self.is_log and len(self.ticks) < 3:  # Add ticks halfway between the powers of ten.
            between = (3 * 10.0**n for n in range(math.floor(low) - 1, math.ceil(high)))
            self.ticks += [tick for tick in between if self._low <= math.log10(tick) <= self._high]

    def coordinate(self, value: float) -> float:
        """Return the SVG coordinate of `value`."""
        fraction = ((math.log10(value) if self.is_log else value) - self._low) / (self._high - self._low)
        return round(self._start + fraction * (self._end - self._start), 1)


def chart(
    title: str, x_title: str, series: Sequence[Series], *, percent: bool = False, square: bool = False
) -> dict[str, Any] | None:
    """Return what the template needs to draw a chart, or None if there is no point to draw.

    `percent` shows the values as percentages, and `square` gives both axes the same range.
    """
    tables = [np.array(each.points, np.float64).reshape(-1, 2) for each in series]
    tables = [table[(np.abs(table) < _LARGEST).all(axis=1)] for table in tables]
    if not len(points := np.concatenate(tables)):
        return None
    x = _Axis(points if square else points[:, 0], LEFT, RIGHT, integer_ticks=not square)
    y = _Axis(points if square else points[:, 1], BOTTOM, TOP, may_be_log=not (percent or square))

    def format_y(value: float) -> str:
        return f"{value * 100:.4g}%" if percent else _format_number(value)

    drawn = []
    for each, table in zip(series, tables, strict=True):
        plotted = [
            (x.coordinate(a), y.coordinate(b), f"{each.name}, {_format_number(a)}: {format_y(b)}")
            for a, b in table
        ]
        if plotted:
            path = "M" + "L".join(f"{a} {b}" for a, b, _ in plotted) if each.kind == "line" else None
            marks = plotted if each.kind == "dots" or len(plotted) <= _MAX_MARKED_POINTS else []
            drawn.append({"name": each.name, "style": each.style, "path": path, "marks": marks})
    return {
        "title": title + (" (log scale)" if y.is_log else ""),
        "x_title": x_title,
        "x_ticks": [(x.coordinate(tick), _format_number(tick)) for tick in x.ticks],
        # The margin may reach above 100%, where a tick would make no sense.
        "y_ticks": [
            (y.coordinate(tick), format_y(tick)) for tick in y.ticks if not (percent and tick > 1.0001)
        ],
        "series": drawn,
    }


def downsample(values: Sequence[float], last_step: int, max_points: int = 250) -> list[tuple[float, float]]:
    """Average `values` over equal windows, and return at most `max_points` points ``(step, mean)``.

    `values` has a number for each training step, and the last one is that of `last_step`.
    """
    steps = np.arange(last_step - len(values), last_step) + 1
    window = max(1, math.ceil(len(values) / max_points))
    ends = range(len(values), window - 1, -window)
    return [(steps[end - 1], float(np.mean(values[end - window : end]))) for end in reversed(ends)]


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e6 and value == round(value) else f"{value:.5g}"
