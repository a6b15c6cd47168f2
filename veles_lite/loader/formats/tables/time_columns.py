"""Finds the columns that tell when each row was recorded, so that the split can hold out the latest rows."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from veles_lite.error import LoaderError
from veles_lite.loader.formats.tables import cells
from veles_lite.loader.formats.tables.schema import read_dates
from veles_lite.loader.formats.tables.table import Table

#: A numeric column can be a time only if its name matches this.
_TIME_NAME = re.compile(r"time|date|year|month|period|epoch|unix|^(ts|dt|day|yr)$|_at$", re.IGNORECASE)
#: The plausible range of years, and that of Unix times in seconds (1985 to 2096).
_YEARS, _SECONDS = (1500, 2200), (5e8, 4e9)
#: The parts of a date that may have their own columns: the first value of each, and its length in days. A day
#: is shortened so that 31 of them fit into a month.
_OF_A_YEAR = {"month": (1, 365.2425 / 12), "day": (1, 365.2425 / 372)}
_OF_A_DAY = {"hour": (0, 1 / 24), "minute": (0, 1 / 1440)}


class _TimeColumn(NamedTuple):
    """A column's times in days since 1970, and its date format unless it holds numbers."""

    days: np.ndarray
    date_format: str | None


def times_of(tables: Sequence[Table], date_format: str | None) -> dict[str, np.ndarray]:
    """Return, for each time column of the training table, the days since 1970 of the rows of all `tables`.

    The training table is the last. A time that is missing, or whose table lacks the column, is NaN.
    """
    *others, train = tables
    times = {}
    for name in train.names:
        column = _read_time_column(train, name, date_format)
        if column is None or np.isnan(column.days).all():
            continue
        parts = []
        for table in others:
            other = (
                _read_time_column(table, table.find(name), column.date_format) if table.has(name) else None
            )
            parts.append(np.full(len(table), np.nan) if other is None else other.days)
        times[name] = np.concatenate([*parts, column.days])
    return times


def is_time(name: str, values: np.ndarray) -> bool:
    """Return whether a numeric column holds times."""
    return bool(_TIME_NAME.search(name)) and _numbers_as_days(values) is not None


def _read_time_column(table: Table, name: str, date_format: str | None) -> _TimeColumn | None:
    """Parse a column of dates, or of numbers that are times. Return None for any other column."""
    cell_type = table.cell_type(name)
    if cell_type == "date":
        with contextlib.suppress(LoaderError):  # Ambiguous dates are no error in an ignored column.
            dates, date_format = read_dates(table, name, date_format)
            dates = np.where(np.isfinite(dates), dates, np.nan)
            return _TimeColumn(_add_finer_columns(table, dates, is_year=False), date_format)
    if cell_type != "number" or table.unit(name) or not _TIME_NAME.search(name):
        return None
    if (days := _numbers_as_days(values := table.numbers(name))) is None:
        return None
    is_year = bool(np.nanmin(values) <= _YEARS[1])
    return _TimeColumn(_add_finer_columns(table, days, is_year), date_format=None)


def _add_finer_columns(table: Table, days: np.ndarray, is_year: bool) -> np.ndarray:
    """Add to `days` what other columns tell: the month and the day if `is_year`, and the time of day."""
    if not is_year and np.nan_to_num(days % 1).any():  # The column has times of day itself.
        return days
    for name, (first, length) in (_OF_A_YEAR | _OF_A_DAY if is_year else _OF_A_DAY).items():
        if table.has(name) and table.holds_integers(found := table.find(name)):
            days = days + (table.numbers(found) - first) * length
    if table.has("time") and table.cell_type(found := table.find("time")) in ("words", "date"):
        texts, codes = table.factorize(found)
        # A time such as 18.00.00 is given colons and an arbitrary date, so that the parser of dates takes it.
        day_fractions = [
            cells.split_date_and_time(f"2000-01-01 {text.replace('.', ':', 2)}")[1] for text in texts
        ]
        days = days + np.array(day_fractions)[codes]
    return days


def _numbers_as_days(values: np.ndarray) -> np.ndarray | None:
    """Convert years, numbers such as 202401 or 20240131, or Unix times to days since 1970.

    Return None if the values are none of those.
    """
    values = np.where(np.isfinite(values), values, np.nan)
    if np.isnan(values).all():
        return None
    low, high = np.nanmin(values), np.nanmax(values)
    if _YEARS[0] <= low and high <= _YEARS[1]:
        return (values - 1970) * 365.2425
    for per_year, date_format in ((1e2, "%Y%m"), (1e4, "%Y%m%d")):
        if _YEARS[0] <= low / per_year and high / per_year <= _YEARS[1]:
            distinct, indices = np.unique(values, return_inverse=True)
            days = np.array([cells.day_number(f"{value:.0f}", date_format) for value in distinct], float)
            return None if np.isinf(days).any() else days[indices]
    for per_second in (1, 1e3, 1e6, 1e9):  # Unix times may count seconds, or down to nanoseconds.
        if _SECONDS[0] <= low / per_second and high / per_second <= _SECONDS[1]:
            return values / (per_second * 86400)
    return None
