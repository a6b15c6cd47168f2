"""Reads delimited text files such as CSV, finding out their delimiter."""

from __future__ import annotations

import contextlib
import csv
import itertools
import re
from collections.abc import Iterator

import numpy as np

from veles_lite.error import LoaderError
from veles_lite.loader.formats.files import File, Upload
from veles_lite.loader.formats.tables.cells import WHITESPACE, form_of, is_number, number
from veles_lite.loader.formats.tables.parsing import Budget, Request, read_lines
from veles_lite.loader.formats.tables.sheet import (
    Row,
    filled_width,
    first_rows,
    row_with,
    table_of,
    usual_width,
)
from veles_lite.loader.formats.tables.table import Table

#: The delimiters and their names. In a tie the earlier one wins, since the later ones also occur within
#: cells.
_DELIMITERS = {"\t": "tabs", ";": "semicolons", ",": "commas", "|": "bars", " ": "spaces"}
#: Matches the start of a cell that begins like a number.
_FIGURE = re.compile("[-+−]?[.,]?[0-9]")


def read(file: File, request: Request) -> Table:
    """Read a delimited file. Its delimiter is inferred, unless Excel's first line ``sep=;`` names it."""
    lines, encoding = read_lines(file, request)
    if told := re.fullmatch(r'"?sep=([^"\r\n])"?[ ;,]*[\r\n]*', lines[0]):
        delimiter, lines[0] = told[1], ""
    else:
        delimiter = max(_DELIMITERS, key=lambda mark: _evidence(lines, mark, request))
    rows = _rows(file, lines, delimiter)
    head = first_rows(rows)
    # Short rows are padded to the usual width, so the cells can outnumber the delimiters.
    Budget(file, working_bytes).spend(len(lines) * usual_width([len(cells) for _, cells in head] or [0]))
    label_names, rows = _take_summary(head, lines), itertools.chain(head, rows)
    opening = f"{file.name} is divided by {_DELIMITERS.get(delimiter, repr(delimiter))}"
    if encoding.lower() not in ("ascii", "utf-8", "utf-8-sig"):
        opening += f", is read as {encoding}"
    if request.has_sequences:
        rows = _padded(list(rows), file)
    table = table_of(
        rows, str(file), opening, request.options.header, request.names, request.findings, delimiter
    )
    table.label_names = label_names
    return table


def working_bytes(upload: Upload) -> int:
    """Estimate the memory for reading `upload`.

    Each cell briefly becomes a Python string of about 80 bytes.
    """
    cells = sum(upload.content.count(mark.encode()) for mark in (*_DELIMITERS, "\n", "\r"))
    return 80 * cells + 8 * len(upload.content)


def _evidence(lines: list[str], delimiter: str, request: Request) -> tuple[bool, bool, bool, float]:
    """Return a sort key that is highest for the right `delimiter`.

    Each item only breaks ties in those before it.

    1. Some row contains all the column names that the user gave.
    2. The file is one column of numbers with decimal commas, and this delimiter leaves them whole.
    3. There is a header of words above rows with numbers.
    4. The share of rows that have the usual width, plus the share of numbers that are not cut in two.
    """
    if not (head := [cells for _, cells in first_rows(_until_a_fault(lines, delimiter))]):
        return False, False, False, -1
    width = max(map(len, head)) if request.has_sequences else usual_width(list(map(len, head)))
    has_names = row_with(request.names, head) is not None
    if width == 1:
        below = [cells[0] for cells in head[len(head) // 2 :]]
        has_commas = (request.options.decimal or request.decimal) == ","
        return has_names, has_commas and all(number(cell, ",") != np.inf for cell in below), False, 0
    figures = [cell for cells in head[-20:] for cell in cells[:50] if _FIGURE.match(cell)]
    whole = sum(is_number(cell) or form_of(cell) == "date" for cell in figures) / max(1, len(figures))
    first = next(cells for cells in head if len(cells) == width)
    is_header = all(first[: filled_width(first)]) and not any(map(_FIGURE.match, first))
    even = 1 if request.has_sequences else sum(len(cells) == width for cells in head) / len(head)
    return has_names, False, is_header and bool(whole or (figures and delimiter != " ")), even + whole


def _until_a_fault(lines: list[str], delimiter: str) -> Iterator[Row]:
    """Yield the rows up to the first CSV error, which a wrong delimiter may well cause."""
    with contextlib.suppress(csv.Error):
        yield from enumerate(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))


def _padded(rows: list[Row], file: File) -> Iterator[Row]:
    """Pad rows of sequences to one width with NaN, so that a short one is not mistaken for a title."""
    width = max((filled_width(cells) for _, cells in rows), default=0)
    Budget(file, working_bytes).spend(8 * width * len(rows))
    for row, cells in rows:
        end = filled_width(cells)
        yield row, cells[:end] + ["NaN" if any(map(is_number, cells)) else ""] * (width - end)


def _rows(file: File, lines: list[str], delimiter: str) -> Iterator[Row]:
    """Yield the numbered rows, and raise `LoaderError` for a quotation mark that is never closed."""
    # With two extra lines, a quote that is still open at the end also spans lines, and is caught below.
    reader = csv.reader(itertools.chain(lines, "\n\n"), delimiter=delimiter, skipinitialspace=True)
    row = end = 0
    try:
        for row, cells in enumerate(reader, 1):
            start, end = end, reader.line_num
            if end - start > 1 and _swallows_rows(lines[start:end], delimiter, len(cells)):
                raise LoaderError(
                    f"{file}, row {row}: a quotation mark is opened, and not closed in this row."
                )
            yield row, cells
    except csv.Error as error:
        raise LoaderError(f"{file}, row {row + 1}: {error}. Is a quotation mark left open?") from None


def _swallows_rows(lines: list[str], delimiter: str, width: int) -> bool:
    """Return whether lines that a quote joins are separate rows, rather than a cell with line breaks."""
    try:
        list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        return True
    first, last = (
        [is_number(cell.strip(WHITESPACE)) for cell in lines[end].split(delimiter)] for end in (0, -1)
    )
    return first == last and any(first) and len(first) == width


def _take_summary(head: list[Row], lines: list[str]) -> list[str] | None:
    """Remove scikit-learn's line ``samples,features,class names...`` from `head`, and return the names."""
    cells = head[0][1] if head else []
    is_summary = (
        len(head) > 1
        and len(cells) > 2
        and cells[1] == str(len(head[1][1]) - 1)
        and not any(map(is_number, cells[2:]))
        and cells[0] == str(sum(not line.isspace() for line in lines) - 1)
    )
    return head.pop(0)[1][2:] if is_summary else None
