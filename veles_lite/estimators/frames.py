"""What an estimator has to know of a data frame's columns."""

from __future__ import annotations

import logging
from typing import Any

import numpy as np

from veles_lite.support.text import listed, quoted

_log = logging.getLogger("veles_lite")


def is_all_numbers(frame: Any, may_have_gaps: bool) -> bool:
    columns = (np.asarray(frame[name]) for name in frame.columns)
    return all(each.dtype.kind in "buif" and (may_have_gaps or np.isfinite(each).all()) for each in columns)


def constant_texts(frame: Any) -> list[int]:
    """Return the places of the columns that hold one text or truth value throughout."""
    columns = (np.asarray(frame[name]) for name in frame.columns)
    return [n for n, each in enumerate(columns) if each.dtype.kind in "OUb" and len(set(map(str, each))) == 1]


def with_empty_columns_at_0(frame: Any) -> Any:
    """Return a pandas frame whose empty columns of numbers hold 0, so that later batches can fill them."""
    columns = {name: np.asarray(frame[name]) for name in frame.columns}
    empty = [name for name, each in columns.items() if each.dtype.kind == "f" and np.isnan(each).all()]
    return frame.fillna(dict.fromkeys(empty, 0)) if empty and hasattr(frame, "fillna") else frame


def medians_of(rows: np.ndarray) -> np.ndarray:
    """Return the median of each column without its gaps, or 0 for a column that has nothing else."""
    known = (column[~np.isnan(column)] for column in rows.T)
    return np.array([np.median(values) if len(values) else 0.0 for values in known])


def without_gaps(rows: np.ndarray, medians: np.ndarray, names: Any) -> np.ndarray:
    """Fill the gaps in `rows` as a table's are filled."""
    if not (gaps := np.isnan(rows)).any():
        return rows
    columns = [quoted(str(name)) for name, has_gaps in zip(names, gaps.any(0), strict=True) if has_gaps]
    _log.warning("X has gaps in the columns %s. The training median stands in for each.", listed(columns))
    return np.where(gaps, medians, rows)
