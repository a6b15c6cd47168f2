"""Reads tables other than the training one, for validation, testing and prediction, by its schema."""

from __future__ import annotations

from typing import TYPE_CHECKING

from veles_lite.error import LoaderError
from veles_lite.loader._findings import Findings, counted, listed, quoted
from veles_lite.loader.formats.tables.options import TableOptions
from veles_lite.loader.formats.tables.sheet import TableFile, read_sheet
from veles_lite.loader.formats.tables.table import Table

if TYPE_CHECKING:
    from veles_lite.loader.formats.tables import TableFormat


def further_sheet(path: TableFile, reader: TableFormat, options: TableOptions, findings: Findings) -> Table:
    names = [column.name for column in reader.columns if column.is_read] * reader.has_header
    decimal = reader.decimal or reader.dialect.get("decimal")
    aside = Findings(doubts=findings.doubts)  # How each further file is divided would only be noise.
    return read_sheet(path, options, aside, names, reader.encoding, decimal)


def match_columns(
    table: Table, reader: TableFormat, options: TableOptions, label: bool = False
) -> dict[str, str]:
    """The table's own name for each column that is read, and for the `label`. Settles its decimal mark."""
    columns = [column for column in reader.columns if column.is_read]
    wanted = [column.name for column in columns] + reader.value_names * label
    is_numbered = table.delimiter is None and table.names == list(map(str, range(len(table.names))))
    if table.has_header and reader.has_header and not (is_numbered and set(wanted) - set(table.names)):
        names = {name: table.find(name) for name in wanted}
    else:
        names = _by_place(table, reader, wanted)
    dialect = reader.dialect
    if decimal := options.decimal or reader.decimal:
        table.decimal = decimal if table.delimiter else "."
    else:
        is_alike = table.delimiter and (
            table.delimiter == dialect.get("delimiter") or len(table.columns) == 1
        )
        numeric = [column.name for column in columns if column.kind == "number"] + wanted[len(columns) :]
        table.settle_decimal(map(names.__getitem__, numeric), dialect.get("decimal") if is_alike else None)
    return names


def _by_place(table: Table, reader: TableFormat, wanted: list[str]) -> dict[str, str]:
    """Without names, a table may lack the label, or what was no input, if that leaves but one reading."""
    every, labels = reader.all_columns, set(reader.value_names)
    inputs = {*(column.name for column in reader.columns), *labels}
    ids = {column.name for column in reader.columns if column.kind == "id"}
    readings: dict[tuple[str, ...], list[str]] = {}
    for kept in (set(every), inputs, inputs - ids):
        for layout in ([name for name in every if name in names] for names in (kept, kept - labels)):
            for own in (table.names, list(table.columns)):
                if len(own) == len(layout) and set(wanted) <= set(layout):
                    names = dict(zip(layout, own, strict=True))
                    readings.setdefault(tuple(names[name] for name in wanted), layout)
    if not readings:
        raise LoaderError(
            f"{table.who} has {counted(len(table.names), 'column')}, but the training table had {len(every)}."
        )
    if len(readings) > 1:
        one, other, *_ = (listed(list(map(quoted, layout))) for layout in readings.values())
        remedy = "Add a header" if reader.has_header else f"Give all {len(every)} columns"
        raise LoaderError(f"{table.who} is ambiguous: its columns may be {one}; or {other}. {remedy}.")
    return dict(zip(wanted, next(iter(readings)), strict=True))
