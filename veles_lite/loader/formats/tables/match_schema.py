"""Reads the tables for validation, testing and prediction, and matches their columns to the schema."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from veles_lite.error import LoaderError
from veles_lite.loader.findings import Findings
from veles_lite.loader.formats.base import is_padded
from veles_lite.loader.formats.files import File
from veles_lite.loader.formats.tables.files import read_table
from veles_lite.loader.formats.tables.options import TableOptions
from veles_lite.loader.formats.tables.parsing import Request
from veles_lite.loader.formats.tables.sequence_rows import label_beside_steps
from veles_lite.loader.formats.tables.table import Table
from veles_lite.support.text import counted, listed, quoted

if TYPE_CHECKING:
    from veles_lite.loader.formats.tables import TableFormat


class Matched(NamedTuple):
    """A table, together with its names for the columns of the training table."""

    table: Table
    #: This table's name for each needed column, by that column's name in the training table.
    names: dict[str, str]


def read_like_training(
    file: File,
    reader: TableFormat,
    options: TableOptions,
    findings: Findings,
    admit: Callable[[int], None] = lambda count: None,
) -> Table:
    """Read a table, using the training table's column names, encoding and decimal mark as hints.

    `admit` is called with a lower bound on the number of rows, and raises if they are too many.
    """
    names = [column.name for column in reader.columns if column.is_read and reader.has_header]
    decimal = reader.decimal or reader.dialect.get("decimal")
    # Only warnings are kept, since the facts would repeat those about the training table.
    warnings_only = Findings(warnings=findings.warnings)
    has_sequences = reader.sequences is not None
    return read_table(
        file, Request(options, warnings_only, names, reader.encoding, decimal, has_sequences, admit)
    )


def match_columns(table: Table, reader: TableFormat, options: TableOptions, label: bool = False) -> Matched:
    """Find the input columns of `reader` in `table`, and with `label` also the label columns.

    It also settles the table's decimal mark, and empties the cells that hold the reader's missing values.
    """
    columns, labels = (
        [column for column in reader.columns if column.is_read],
        reader.value_names if label else [],
    )
    wanted = [column.name for column in columns] + labels
    # A data frame that was made from an array has the column names 0, 1, 2 and so on, which name nothing.
    is_numbered = table.delimiter is None and table.names == list(map(str, range(len(table.names))))
    if table.has_header and reader.has_header and not (is_numbered and set(wanted) - set(table.names)):
        names = {name: table.find(name) for name in wanted}
    else:
        table = table if reader.sequences is None else _pad_to_training_width(table, reader, label)
        names = _match_by_position(table, reader, wanted)
    dialect = reader.dialect
    if decimal := options.decimal or reader.decimal:
        # The setting is meant for text files. It holds for another file only if it is given for this reading.
        table.decimal = decimal if table.delimiter or (table.file and options.decimal) else "."
    else:
        is_alike = table.delimiter and (
            table.delimiter == dialect.get("delimiter") or len(table.columns) == 1
        )
        numeric = [column.name for column in columns if column.kind == "number"] + labels
        table.infer_decimal_mark(
            map(names.__getitem__, numeric), dialect.get("decimal") if is_alike else None
        )
    marks = {names[name]: own for name, own in (reader.missing_values or {}).items() if name in names}
    return Matched(table.with_missing(marks), names)


def _pad_to_training_width(table: Table, reader: TableFormat, needs_label: bool) -> Table:
    """Pad a table of sequences with empty columns to the training width, so that positions can be matched."""
    label = None if needs_label else label_beside_steps(table)
    if label is not None:
        table = dataclasses.replace(table, columns={k: x for k, x in table.columns.items() if k != label})
    all_columns, labels = list(reader.all_columns), reader.value_names
    width = len(all_columns) if needs_label else len(reader.columns)
    is_plain = all_columns == [*labels, *(column.name for column in reader.columns)]
    if not (is_padded(reader) and (is_plain or label is not None) and len(table.names) < width):
        return table
    if labels and not needs_label and label is None and table.holds_integers(table.names[0]):
        raise LoaderError(
            f"{table.who} is ambiguous: its first column may be the label or a step. "
            f"Fill the rows up with NaN to {len(all_columns)} columns, or without the label to {width}."
        )
    lacking = {f"step {n}": np.full(len(table), np.nan) for n in range(len(table.names), width)}
    return dataclasses.replace(table, columns={name: table.columns[name] for name in table.names} | lacking)


def _match_by_position(table: Table, reader: TableFormat, wanted: list[str]) -> dict[str, str]:
    """Match columns by position. The table may lack the labels or unused columns, if that is unambiguous."""
    all_columns, labels = reader.all_columns, set(reader.value_names)
    inputs = {*(column.name for column in reader.columns), *labels}
    ids = {column.name for column in reader.columns if column.kind == "id"}
    # Try each set of columns that the table may have, with and without its blank columns. Sets that put the
    # wanted columns in the same positions count as one match.
    matches: dict[tuple[str, ...], list[str]] = {}
    for kept in (set(all_columns), inputs, inputs - ids):
        for layout in ([name for name in all_columns if name in names] for names in (kept, kept - labels)):
            for own in (table.names, list(table.columns)):
                if len(own) == len(layout) and set(wanted) <= set(layout):
                    names = dict(zip(layout, own, strict=True))
                    matches.setdefault(tuple(names[name] for name in wanted), layout)
    if not matches:
        raise LoaderError(
            f"{table.who} has {counted(len(table.names), 'column')}, "
            f"but the training table had {len(all_columns)}."
        )
    if len(matches) > 1:
        one, other, *_ = (listed(list(map(quoted, layout))) for layout in matches.values())
        advice = "Add a header" if reader.has_header else f"Give all {len(all_columns)} columns"
        raise LoaderError(f"{table.who} is ambiguous: its columns may be {one}; or {other}. {advice}.")
    return dict(zip(wanted, next(iter(matches)), strict=True))
