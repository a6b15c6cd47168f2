"""Finds the columns that tell when each row was recorded, so that the split can hold out the latest rows."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence

import numpy as np

from veles_lite.error import LoaderError
from veles_lite.loader.formats.tables import cells
from veles_lite.loader.formats.tables.schema import read_dates
from veles_lite.loader.formats.tables.table import Table

#: A numeric column can be a time only if its name matches this.
_NAME = re.compile(r"time|date|year|month|period|epoch|unix|^(ts|dt|day|yr)$|_at$", re.IGNORECASE)
#: The plausible range of years, and that of Unix times in seconds (1985 to 2096).
_YEARS, _SECONDS = (1500, 2200), (5e8, 4e9)
#: The parts of a date that may have their own columns: the first value of each, and its length in days. A day
#: is shortened so that 31 of them fit into a month.
_OF_A_YEAR = {"month": (1, 365.2425 / 12), "day": (1, 365.2425 / 372)}
_OF_A_DAY = {"hour": (0, 1 / 24), "minute": (0, 1 / 1440)}


def times_of(tables: Sequence[Table], date_format: str | None) -> dict[str, np.ndarray]:
    """Return days since 1970, or NaN, for all rows of `tables`, by each time column of the last table."""
    *others, train = tables
    times = {}
    for name in train.names:
        if (found := _days_in(train, name, date_format)) is None or np.isnan(found[0]).all():
            continue
        days, usual = found
        further = [_days_in(table, table.find(name), usual) if table.has(name) else None for table in others]
        parts = [np.full(len(t), np.nan) if x is None else x[0] for t, x in zip(others, further, strict=True)]
        times[name] = np.concatenate([*parts, days])
    return times


def is_time(name: str, values: np.ndarray) -> bool:
    """Return whether a numeric column holds times."""
    return bool(_NAME.search(name)) and _counted_days(values) is not None


def _days_in(table: Table, name: str, date_format: str | None) -> tuple[np.ndarray, str | None] | None:
    """Return a time column's days since 1970 and its date format, or None for any other column."""
    form = table.form(name)
    if form == "date":
        with contextlib.suppress(LoaderError):  # Ambiguous dates are no error in an ignored column.
            days, date_format = read_dates(table, name, date_format)
            return _refined(table, np.where(np.isfinite(days), days, np.nan), is_year=False), date_format
    if form != "number" or table.unit(name) or not _NAME.search(name):
        return None
    if (counted := _counted_days(values := table.numbers(name))) is None:
        return None
    return _refined(table, counted, is_year=bool(np.nanmin(values) <= _YEARS[1])), None


def _refined(table: Table, days: np.ndarray, is_year: bool) -> np.ndarray:
    """Add to `days` what other columns tell: the month and the day if `is_year`, and the time of day."""
    if not is_year and np.nan_to_num(days % 1).any():
        return days
    for name, (first, length) in (_OF_A_YEAR | _OF_A_DAY if is_year else _OF_A_DAY).items():
        if table.has(name) and table.is_whole(own := table.find(name)):
            days = days + (table.numbers(own) - first) * length
    if table.has("time") and table.form(own := table.find("time")) in ("words", "date"):
        texts, codes = table.factors(own)
        shares = [cells.day_and_time(f"2000-01-01 {text.replace('.', ':', 2)}")[1] for text in texts]
        days = days + np.array(shares)[codes]
    return days


def _counted_days(values: np.ndarray) -> np.ndarray | None:
    """Convert years, numbers such as 202401 or 20240131, or Unix times to days since 1970.

    Otherwise return None.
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
    for per_second in (1, 1e3, 1e6, 1e9):
        if _SECONDS[0] <= low / per_second and high / per_second <= _SECONDS[1]:
            return values / (per_second * 86400)
    return None
