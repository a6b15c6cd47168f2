"""When each row was taken, by each column that tells, so that validation can hold out the latest."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence

import numpy as np

from veles_lite.error import LoaderError
from veles_lite.loader.formats.tables import cells
from veles_lite.loader.formats.tables.schema import read_dates
from veles_lite.loader.formats.tables.table import Table

_NAME = re.compile(r"time|date|year|epoch|unix|^(ts|dt|day)$|_at$", re.IGNORECASE)
#: The range of years, and that of Unix times in seconds, which are from 1985 to 2096.
_YEARS, _SECONDS = (1500, 2200), (5e8, 4e9)


def times_of(tables: Sequence[Table], date_format: str | None) -> dict[str, np.ndarray]:
    """Days since 1970, or NaN, for the rows of all `tables`, by the columns of the last."""
    *others, train = tables
    times = {}
    for name in train.names:
        if (found := _days_in(train, name, date_format)) is None:
            continue
        days, usual = found
        further = [_days_in(table, table.find(name), usual) if table.has(name) else None for table in others]
        parts = [np.full(len(t), np.nan) if x is None else x[0] for t, x in zip(others, further, strict=True)]
        times[name] = np.concatenate([*parts, days])
    return times


def is_time(name: str, values: np.ndarray) -> bool:
    """Whether a column of numbers tells the time."""
    return bool(_NAME.search(name)) and _counted_days(values) is not None


def _days_in(table: Table, name: str, date_format: str | None) -> tuple[np.ndarray, str | None] | None:
    """The days of a column that tells the time, and the format of its dates; None for another column."""
    form, unit = table.form(name)
    if form == "date":
        with contextlib.suppress(LoaderError):  # A column that is no input may be in doubt.
            days, date_format = read_dates(table, name, date_format)
            return np.where(np.isfinite(days), days, np.nan), date_format
    if form == "number" and not unit and _NAME.search(name):
        counted = _counted_days(table.numbers(name))
        return None if counted is None else (counted, None)
    return None


def _counted_days(values: np.ndarray) -> np.ndarray | None:
    """The days that numbers stand for, if they are years, dates such as 20240131, or Unix times."""
    values = np.where(np.isfinite(values), values, np.nan)
    if np.isnan(values).all():
        return None
    low, high = np.nanmin(values), np.nanmax(values)
    if _YEARS[0] <= low and high <= _YEARS[1]:
        return (values - 1970) * 365.2425
    if _YEARS[0] <= low / 1e4 and high / 1e4 <= _YEARS[1]:
        distinct, places = np.unique(values, return_inverse=True)
        days = np.array([cells.day_number(f"{value:.0f}", "%Y%m%d") for value in distinct], float)
        return None if np.isinf(days).any() else days[places]
    for per_second in (1, 1e3, 1e6, 1e9):
        if _SECONDS[0] <= low / per_second and high / per_second <= _SECONDS[1]:
            return values / (per_second * 86400)
    return None
