"""Data frames as tables. Any object with ``columns`` that gives each by its name will do."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from veles_lite.error import LoaderError
from veles_lite.loader.formats.tables.cells import GAPS, plain
from veles_lite.loader.formats.tables.table import JOINT, Table, refuse_repeats

#: The limit for a table that is given as a list of dicts, as in a JSON request.
_MOST_CELLS_OF_ROWS = 1 << 24


def is_frame(value: Any) -> bool:
    """Return whether `value` is a data frame: any object that has ``columns`` and gives each by its name."""
    return hasattr(value, "columns") and hasattr(value, "__getitem__")


def is_frame_row(value: Any) -> bool:
    """Return whether `value` is one row of a pandas data frame."""
    return hasattr(value, "to_frame") and all(isinstance(name, str) for name in getattr(value, "index", [0]))


def frame_table(frame: Any, who: str, **more: Any) -> Table:
    """Make a `Table` of a data frame or a 2-D array, with `more` columns at the end.

    Its rows count from 0.
    """
    if is_frame(frame):
        keys = list(frame.columns)
        given = [(plain(str(key)) or f"column {n}", frame[key]) for n, key in enumerate(keys, 1)]
    elif np.ndim(frame) == 2:
        given, keys = [(f"column {n}", column) for n, column in enumerate(np.asarray(frame).T, 1)], []
    else:
        raise LoaderError(f"{who} must have rows and columns, like the training table.")
    given += more.items()
    refuse_repeats((name for name, _ in given), who)
    if not (given and len(frame)):
        raise LoaderError(f"{who} is empty.")
    return Table(
        who,
        {name: _cells(column) for name, column in given},
        np.arange(len(frame)),
        has_header=bool(keys),
        untitled=frozenset(name for name, _ in given[:1] if name == "Unnamed: 0"),
        categorical=frozenset(
            name for name, column in given if str(getattr(column, "dtype", "")) == "category"
        ),
    )


def rows_table(rows: Sequence[Mapping[str, Any]], who: str) -> Table:
    """Make a `Table` of a list of dicts. A key that a row lacks is a missing value."""
    names = {name: plain(name) for row in rows for name in row}
    if len(names) * len(rows) > _MOST_CELLS_OF_ROWS:
        raise LoaderError(f"{who} has more than the limit of {_MOST_CELLS_OF_ROWS:,} cells.")
    refuse_repeats(names.values(), who)
    columns: Any = {title: JOINT.join(_text(row.get(name)) for row in rows) for name, title in names.items()}
    return Table(who, columns, np.arange(len(rows)), has_header=True)


def _cells(column: Any) -> str | np.ndarray:
    values = np.asarray(column)
    if values.dtype.kind in "uif":
        return values
    values = values.astype(str) if values.dtype.kind in "MS" else values
    return JOINT.join(map(_text, values.tolist()))


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value.replace(JOINT, " ")
    return "" if value is None or str(value) in GAPS else str(value).replace(JOINT, " ")
