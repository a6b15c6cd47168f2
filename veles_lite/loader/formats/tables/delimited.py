"""Reads delimited text files such as CSV, finding out their delimiter."""

from __future__ import annotations

import contextlib
import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from veles_lite.loader.formats.files import File, Upload
from veles_lite.loader.formats.tables.cells import cell_type, is_number, number
from veles_lite.loader.formats.tables.parsing import Budget, Request, read_text
from veles_lite.loader.formats.tables.records import Lines, Records
from veles_lite.loader.formats.tables.sheet import (
    Row,
    commonest_width,
    filled_width,
    find_row_with,
    first_rows,
    table_from_rows,
)
from veles_lite.loader.formats.tables.table import Table

#: The delimiters, and what messages call them. In a tie the first is chosen, since commas and spaces also
#: occur within cells.
_DELIMITERS = {"\t": "tabs", ";": "semicolons", ",": "commas", "|": "bars", " ": "spaces"}
#: Matches the start of a cell that begins like a number.
_NUMBER_START = re.compile("[-+−]?[.,]?[0-9]")


def read(file: File, request: Request) -> Table:
    """Read a delimited file. Its delimiter is inferred, unless Excel's first line ``sep=;`` names it."""
    text, encoding = read_text(file, request)
    lines = Lines(text)
    if declared := re.fullmatch(r'"?sep=([^"\r\n])"?[ ;,]*[\r\n]*', next(Lines(text), "")):
        delimiter = declared[1]
    else:
        copies = itertools.tee(Lines(text), len(_DELIMITERS))
        evidence = {x: _evidence(own, x, request) for x, own in zip(_DELIMITERS, copies, strict=True)}
        delimiter = max(evidence, key=evidence.__getitem__)
    records = Records(file, lines, delimiter)
    if declared:
        records.skip_line()
    rows, start = records.rows(), lines.position
    head = first_rows(rows)
    # Short rows are padded to the usual width, so the cells can outnumber the delimiters.
    width = commonest_width([len(cells) for _, cells in head] or [0])
    Budget(file, working_bytes).spend(lines.count() * width)
    label_names, rows = _pop_sklearn_summary(head, Lines(text, start)), itertools.chain(head, rows)
    description = f"{file.name} is divided by {_DELIMITERS.get(delimiter, repr(delimiter))}"
    if encoding.lower() not in ("ascii", "utf-8", "utf-8-sig"):
        description += f", is read as {encoding}"
    if request.has_sequences:
        rows = _pad_rows(list(rows), file)
    table = table_from_rows(
        rows,
        str(file),
        description,
        request.options.header,
        request.names,
        request.findings,
        delimiter,
        None if request.has_sequences else records,
    )
    table.label_names = label_names
    return table


def working_bytes(upload: Upload) -> int:
    """Estimate the memory for reading `upload`.

    At worst, each cell briefly becomes a Python string of about 80 bytes. Finding a quotation mark's
    place takes up to 40.
    """
    cells = sum(upload.content.count(mark.encode()) for mark in (*_DELIMITERS, "\n", "\r"))
    return 80 * cells + 40 * upload.content.count(b'"') + 8 * len(upload.content)


class _Evidence(NamedTuple):
    """How well a delimiter fits a file. The best compares highest, and each field only breaks ties."""

    #: Whether some row contains all the column names that the user gave.
    has_names: bool = False
    #: Whether the file is one column of numbers with decimal commas, which this delimiter does not cut.
    keeps_decimal_commas: bool = False
    #: Whether there is a header of words above rows with numbers.
    has_header: bool = False
    #: The fraction of rows that have the commonest width, plus the fraction of numbers that are not cut.
    regularity: float = 0


def _evidence(lines: Iterable[str], delimiter: str, request: Request) -> _Evidence:
    """Split the first lines at `delimiter`, and judge the result."""
    if not (head := [cells for _, cells in first_rows(_rows_until_error(lines, delimiter))]):
        return _Evidence(regularity=-1)
    width = max(map(len, head)) if request.has_sequences else commonest_width(list(map(len, head)))
    has_names = find_row_with(request.names, head) is not None
    if width == 1:
        below = [cells[0] for cells in head[len(head) // 2 :]]
        has_commas = (request.options.decimal or request.decimal) == ","
        are_numbers = has_commas and all(number(cell, ",") != np.inf for cell in below)
        return _Evidence(has_names, keeps_decimal_commas=are_numbers)
    # A cell that begins like a number, but is neither a number nor a date, suggests a wrong delimiter.
    numeric = [cell for cells in head[-20:] for cell in cells[:50] if _NUMBER_START.match(cell)]
    valid_share = sum(is_number(cell) or cell_type(cell) == "date" for cell in numeric) / max(1, len(numeric))
    first = next(cells for cells in head if len(cells) == width)
    starts_with_words = all(first[: filled_width(first)]) and not any(map(_NUMBER_START.match, first))
    has_numbers = bool(valid_share or (numeric and delimiter != " "))
    even_share = 1 if request.has_sequences else sum(len(cells) == width for cells in head) / len(head)
    return _Evidence(
        has_names, has_header=starts_with_words and has_numbers, regularity=even_share + valid_share
    )


def _rows_until_error(lines: Iterable[str], delimiter: str) -> Iterator[Row]:
    """Yield the rows up to the first CSV error, which a wrong delimiter may well cause."""
    with contextlib.suppress(csv.Error):
        yield from enumerate(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))


def _pad_rows(rows: list[Row], file: File) -> Iterator[Row]:
    """Pad rows of sequences to one width with NaN, so that a short one is not mistaken for a title."""
    width = max((filled_width(cells) for _, cells in rows), default=0)
    Budget(file, working_bytes).spend(8 * width * len(rows))
    for row, cells in rows:
        end = filled_width(cells)
        yield row, cells[:end] + ["NaN" if any(map(is_number, cells)) else ""] * (width - end)


def _pop_sklearn_summary(head: list[Row], lines: Iterable[str]) -> list[str] | None:
    """Remove scikit-learn's line ``samples,features,class names...`` from `head`, and return the names."""
    if len(head) < 2:
        return None
    (_, cells), (_, first_sample) = head[:2]
    is_summary = (
        len(cells) > 2
        and cells[1] == str(len(first_sample) - 1)
        and not any(map(is_number, cells[2:]))
        and cells[0] == str(sum(not line.isspace() for line in lines) - 1)
    )
    if not is_summary:
        return None
    del head[0]
    return cells[2:]
