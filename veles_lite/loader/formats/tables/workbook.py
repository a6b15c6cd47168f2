"""Reads Excel workbooks, with openpyxl. Rows are streamed, so that a small file cannot take much memory."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import itertools
import warnings
import zipfile
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from veles_lite.error import LoaderError
from veles_lite.loader.formats.files import File, Upload
from veles_lite.loader.formats.set_names import by_part
from veles_lite.loader.formats.tables.cells import MISSING
from veles_lite.loader.formats.tables.parsing import (
    Budget,
    Request,
    first_bytes,
    reporting_damage,
    require_within_limit,
)
from veles_lite.loader.formats.tables.sheet import ROWS_EXAMINED, Row, table_from_rows
from veles_lite.loader.formats.tables.table import Table
from veles_lite.loader.formats.tables.text_column import SEPARATOR
from veles_lite.support.extras import import_extra
from veles_lite.support.remedies import keyword, remedy
from veles_lite.support.spelling import nearest_hint
from veles_lite.support.text import listed, quoted

if TYPE_CHECKING:
    from openpyxl import Workbook
    from openpyxl.worksheet._read_only import ReadOnlyWorksheet

#: While it is read, a workbook takes about this many times its unzipped size.
_MEMORY_FACTOR = 40
#: Excel's own limit for the rows of a sheet, and the most lines that a sheet of notes has.
_MAX_ROWS, _MAX_NOTE_LINES = 1 << 20, 20
#: The first bytes of an old .xls file, and of a workbook with a password.
_COMPOUND_FILE = b"\xd0\xcf\x11\xe0"
_Sheets = dict[str, "ReadOnlyWorksheet"]


def read(file: File, request: Request) -> Table:
    """Read the sheet that the user named, or else the only sheet that holds a table."""
    with _open_workbook(file) as book:
        (sheets, notes), asked = _sheets_and_notes(book, file), request.options.sheet
        if asked is not None and (name := str(asked)) in sheets | notes:
            return _read_sheet((sheets | notes)[name], file, request, f"{file}, sheet {quoted(name)}")
        if len(sheets) == 1:
            if notes:
                names = listed(list(map(quoted, notes)))
                request.findings.add_fact(
                    f"Passed over in {file.name}, holding only a few lines of text: {names}."
                )
            return _read_sheet(next(iter(sheets.values())), file, request, str(file))
        if asked is not None:
            raise LoaderError(
                f"{file} has no sheet {quoted(name)} with any cells. {nearest_hint(name, sheets)}"
            )
        advice = remedy(
            "Set {}, or another of them.", keyword("sheet", next(iter(sheets))), otherwise="Keep one."
        )
        raise LoaderError(f"{file} has several sheets: {listed(list(map(quoted, sheets)))}. {advice}")


def parts_in(file: File) -> dict[str, str]:
    """Return the sheets for "train", "valid" and "test", or nothing if any table's sheet has another name."""
    with _open_workbook(file) as book:
        names = list(_sheets_and_notes(book, file)[0]) if len(book.worksheets) > 1 else []
    parts = by_part(names, file)
    return parts if "train" in parts and len(parts) == len(names) > 1 else {}


def working_bytes(upload: Upload) -> int:
    """Estimate the memory for reading `upload`."""
    return _MEMORY_FACTOR * _unpacked_size(upload)


def _unpacked_size(file: File) -> int:
    """Return the unzipped size that the archive declares. It can be trusted, since zipfile stops there."""
    if file.name.lower().endswith((".xls", ".xlsb", ".ods")) or first_bytes(file).startswith(_COMPOUND_FILE):
        raise LoaderError(
            f"{file} is a kind of workbook that is not read. Save it as .xlsx or CSV, without a password."
        )
    with reporting_damage(file, "workbook"), file.open("rb") as stream, zipfile.ZipFile(stream) as archive:
        return sum(member.file_size for member in archive.infolist())


@contextlib.contextmanager
def _open_workbook(file: File) -> Iterator[Workbook]:
    """Open a workbook for streaming, after checking its unzipped size."""
    with file.open("rb") as stream:
        require_within_limit(_unpacked_size(file), file)
        openpyxl = import_extra("openpyxl", "excel", "Reading a workbook")
        with warnings.catch_warnings():
            # These warnings are about styles that would be lost in saving, and we never save.
            warnings.filterwarnings("ignore", module="openpyxl")
            with reporting_damage(file, "workbook"):
                book = openpyxl.load_workbook(stream, read_only=True, data_only=True, keep_links=False)
            yield book


def _sheets_and_notes(book: Workbook, file: File) -> tuple[_Sheets, _Sheets]:
    """Return the sheets that may hold a table, and the sheets of notes: a few lines of text in one column."""
    budget, sheets, notes = Budget(file, working_bytes), _Sheets(), _Sheets()
    for sheet in book.worksheets:
        head = itertools.islice(_non_empty_rows(sheet, file, budget), _MAX_NOTE_LINES + 1)
        if rows := [[type(value) for value in values if value not in (None, "")] for _, values in head]:
            are_notes = len(rows) <= _MAX_NOTE_LINES and all(row == [str] for row in rows)
            (notes if are_notes else sheets)[sheet.title] = sheet
    if not (sheets or notes):
        raise LoaderError(f"{file} is empty.")
    return (sheets, notes) if sheets else (notes, {})  # With no other sheet, the notes are the table.


def _non_empty_rows(
    sheet: ReadOnlyWorksheet, file: File, budget: Budget
) -> Iterator[tuple[int, tuple[object, ...]]]:
    """Yield the number and the values of each row that is not empty."""
    sheet.reset_dimensions()  # Some programs declare a wrong size.
    with reporting_damage(file, "workbook"):
        for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
            if number > _MAX_ROWS:
                raise LoaderError(f"{file} is damaged: it has more rows than a sheet can hold.")
            budget.spend(len(values))
            if values.count(None) + values.count("") < len(values):
                yield number, values


def _read_sheet(sheet: ReadOnlyWorksheet, file: File, request: Request, who: str) -> Table:
    """Read one sheet into a `Table`."""
    budget, rows = Budget(file, working_bytes), list[Row]()
    # For each column, this is the last row that holds anything but a number.
    last_text: dict[int, int] = {}
    for number, values in _non_empty_rows(sheet, file, budget):
        cells = list(map(_cell_text, values))
        budget.spend(sum(map(len, cells)))
        for index, value in enumerate(values):
            if type(value) not in (int, float) and cells[index] not in MISSING:
                last_text[index] = number
        rows.append((number, cells))
        # Now and then, let the caller refuse a sheet that is too long. The first rows may be titles.
        if len(rows) % ROWS_EXAMINED == 1 and len(rows) > ROWS_EXAMINED:
            request.admit(len(rows) - ROWS_EXAMINED)
    width = max(len(cells) for _, cells in rows)
    budget.spend(8 * width * len(rows))
    padded = ((number, cells + [""] * (width - len(cells))) for number, cells in rows)
    description = f"The sheet {quoted(sheet.title)} of {file.name} is read"
    table = table_from_rows(padded, who, description, request.options.header, request.names, request.findings)
    # Columns that Excel types as numbers become arrays, so that their decimal mark is never in question.
    typed = {
        name: np.array([np.nan if text in MISSING else float(text) for text in table.texts(name)])
        for index, name in enumerate(table.columns)
        if last_text.get(index, 0) < table.rows[0] and name not in table.blank
    }
    return dataclasses.replace(table, columns=table.columns | typed)


def _cell_text(value: object) -> str:
    """Return a cell's value as a CSV export of the sheet would have it."""
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if isinstance(value, bool):
        return str(value).upper()
    return "" if value is None else str(value).replace(SEPARATOR, " ")
