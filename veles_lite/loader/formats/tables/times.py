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

_NAME = re.compile(r"time|date|year|month|period|epoch|unix|^(ts|dt|day|yr)$|_at$", re.IGNORECASE)
#: The range of years, and that of Unix times in seconds, which are from 1985 to 2096.
_YEARS, _SECONDS = (1500, 2200), (5e8, 4e9)
#: The parts of a date that have columns of their own: their first value, and about how many days one takes.
_OF_A_YEAR = {"month": (1, 365.2425 / 12), "day": (1, 365.2425 / 372)}
_OF_A_DAY = {"hour": (0, 1 / 24), "minute": (0, 1 / 1440)}


def times_of(tables: Sequence[Table], date_format: str | None) -> dict[str, np.ndarray]:
    """Days since 1970, or NaN, for the rows of all `tables`, by the columns of the last."""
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
    """Whether a column of numbers tells the time."""
    return bool(_NAME.search(name)) and _counted_days(values) is not None


def _days_in(table: Table, name: str, date_format: str | None) -> tuple[np.ndarray, str | None] | None:
    """The days of a column that tells the time, and the format of its dates; None for another column."""
    form = table.form(name)
    if form == "date":
        with contextlib.suppress(LoaderError):  # A column that is no input may be in doubt.
            days, date_format = read_dates(table, name, date_format)
            return _refined(table, np.where(np.isfinite(days), days, np.nan), is_year=False), date_format
    if form != "number" or table.unit(name) or not _NAME.search(name):
        return None
    if (counted := _counted_days(values := table.numbers(name))) is None:
        return None
    return _refined(table, counted, is_year=bool(np.nanmin(values) <= _YEARS[1])), None


def _refined(table: Table, days: np.ndarray, is_year: bool) -> np.ndarray:
    """Add what other columns tell: the month and the day of a year, and the time of a day."""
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
    """The days that numbers stand for, if they are years, such as 202401 or 20240131, or Unix times."""
    values = np.where(np.isfinite(values), values, np.nan)
    if np.isnan(values).all():
        return None
    low, high = np.nanmin(values), np.nanmax(values)
    if _YEARS[0] <= low and high <= _YEARS[1]:
        return (values - 1970) * 365.2425
    for per_year, date_format in ((1e2, "%Y%m"), (1e4, "%Y%m%d")):
        if _YEARS[0] <= low / per_year and high / per_year <= _YEARS[1]:
            distinct, places = np.unique(values, return_inverse=True)
            days = np.array([cells.day_number(f"{value:.0f}", date_format) for value in distinct], float)
            return None if np.isinf(days).any() else days[places]
    for per_second in (1, 1e3, 1e6, 1e9):
        if _SECONDS[0] <= low / per_second and high / per_second <= _SECONDS[1]:
            return values / (per_second * 86400)
    return None
