"""A delimited text file as people save it: finds its delimiter and its rows, and gives them as a table."""

from __future__ import annotations

import contextlib
import csv
import gzip
import io
import itertools
import re
import zlib
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np

from veles_lite.error import LoaderError
from veles_lite.loader._findings import Findings, counted, quoted
from veles_lite.loader.formats.files import Upload
from veles_lite.loader.formats.tables.cells import PADDING, form_of, is_number, number, plain
from veles_lite.loader.formats.tables.header import UnclearHeader, find_header, length, row_with, usual
from veles_lite.loader.formats.tables.options import TableOptions
from veles_lite.loader.formats.tables.table import JOINT, Table

MOST_TABLE_BYTES = 1 << 30
_UNICODE = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32"]
_DELIMITERS = {"\t": "tabs", ";": "semicolons", ",": "commas", "|": "bars", " ": "spaces"}
_FIGURE = re.compile("[-+−]?[.,]?[0-9]")
_ROWS_EXAMINED = 200
_BLOCK_CELLS = 1 << 11
#: The number of a row, from 1 as a spreadsheet counts, and its cells.
Row = tuple[int, list[str]]
TableFile = Path | Upload


def read_sheet(
    path: TableFile,
    options: TableOptions,
    findings: Findings,
    names: Collection[str] = (),
    code_page: str | None = None,
    decimal: str | None = None,
) -> Table:
    """A row with all these `names` is the header. `code_page` and `decimal` are those of a like file."""
    lines = _read_lines(path, options.encoding, code_page, findings)
    if told := re.fullmatch(r'"?sep=([^"\r\n])"?[ ;,]*[\r\n]*', lines[0]):
        delimiter, lines[0] = told[1], ""
    else:
        delimiter = max(
            _DELIMITERS, key=lambda mark: _fitness(lines, mark, names, options.decimal or decimal)
        )
    rows = _rows(path, lines, delimiter)
    head = list(itertools.islice(_filled(rows), _ROWS_EXAMINED))
    if not head:
        raise LoaderError(f"{path} is empty.")
    label_names = _take_summary(head, lines)
    try:
        above, header = find_header([cells for _, cells in head], options.header, names)
    except UnclearHeader as unclear:
        row, cells = head[unclear.args[0]]
        raise LoaderError(
            f"{path}, row {row}: it is unclear whether this row, which begins with {quoted(cells[0])}, "
            "names the columns. Set header=True or header=False."
        ) from None
    if above == len(head):
        raise LoaderError(f"{path} has no rows below its header.")
    findings.say(
        f"{path.name} is divided by {_DELIMITERS.get(delimiter, repr(delimiter))}, and "
        + (f"row {head[above - 1][0]} names its columns." if header else "has no header.")
        + (f" Passed over: {counted(titles, 'title row')}." if (titles := above - bool(header)) else "")
    )
    body = _Body(path, delimiter, header, head[above:])
    body.add(itertools.chain(head[above:], rows))
    if body.passed_over:
        findings.say(
            f"Passed over in {path.name}: {counted(body.passed_over, 'comment or repeated header')}."
        )
    return body.table(label_names)


class _Body:
    """Gathers the rows below the header into columns."""

    def __init__(self, path: TableFile, delimiter: str, header: list[str] | None, head: list[Row]) -> None:
        self._path, self._delimiter, self._header = path, delimiter, header
        self._width = usual([len(cells) for _, cells in head])
        self._titles = [] if header is None else self._titles_over(header, head)
        self._width = max(self._width, length(self._titles))
        self._rows: list[int] = []
        self._blocks: list[list[str]] = []
        #: For each count of cells that is too small, the first row with it.
        self._short: dict[int, int] = {}
        self.passed_over = 0

    def add(self, rows: Iterator[Row]) -> None:
        width, header = self._width, self._header
        while block := list(itertools.islice(rows, max(16, _BLOCK_CELLS // width))):
            kept = []
            for row, cells in block:
                is_usual = len(cells) == width and cells[0].strip(PADDING) and cells != header
                if is_usual or (cells := self._mended(row, [cell.strip(PADDING) for cell in cells])):
                    self._rows.append(row)
                    kept.append(cells)
            if kept:
                self._blocks.append(list(map(JOINT.join, zip(*kept, strict=True))))

    def table(self, label_names: list[str] | None) -> Table:
        if not self._rows:
            raise LoaderError(f"{self._path} has no rows below its header.")
        columns: dict[str, str | np.ndarray] = {}
        names, blank, untitled, faults = [], set[str](), set(), {}
        titles = itertools.chain(map(plain, self._titles), itertools.repeat(""))
        short = None
        for place, (title, blocks) in enumerate(zip(titles, zip(*self._blocks, strict=True), strict=False)):
            joined = JOINT.join(blocks)
            name = title or f"column {place + 1 - len(blank)}"
            if not title and not joined.strip(PADDING + JOINT):
                blank.add(name := f"empty column {place + 1}")
            if not title:
                untitled.add(name)
            if place in self._short and (short is None or self._short[place] < short[0]):
                short = self._short[place], place
            if short:
                faults[name] = self._wrong_width(*short)
            names.append(name)
            columns[name] = joined
        for name, count in Counter(names).items():
            if count > 1:
                raise LoaderError(
                    f"{self._path} has {count} columns named {quoted(name)}. Rename all but one."
                )
        return Table(
            str(self._path),
            columns,
            np.array(self._rows),
            self._header is not None,
            blank=frozenset(blank),
            untitled=frozenset(untitled),
            faults=faults,
            label_names=label_names,
            delimiter=self._delimiter,
        )

    def _titles_over(self, header: list[str], head: list[Row]) -> list[str]:
        """A title for each column. R writes none over the names of the rows."""
        header = self._without_doubled_tabs(header)
        span = usual([length(cells) for _, cells in head])
        if len(header) >= span:
            return header
        firsts = [cells[0] for _, cells in head]
        are_names = all(first.isdigit() or not is_number(first) for first in firsts)
        if len(header) + 1 == span and are_names and len(set(firsts)) == len(firsts):
            return ["", *header]
        row = next(row for row, cells in head if length(cells) == span)
        raise LoaderError(f"{self._path}, row {row}: {span} cells, under a header of {len(header)} names.")

    def _mended(self, row: int, cells: list[str]) -> list[str]:
        """The cells of an unusual row at the table's width, or none if it is no sample."""
        if not any(cells):
            return []
        if cells == self._header or (cells[0].startswith("#") and length(cells) < self._width):
            self.passed_over += 1
            return []
        cells = self._without_doubled_tabs(cells)
        if length(cells) > self._width:
            raise LoaderError(self._wrong_width(row, length(cells)))
        if len(cells) < self._width:
            self._short.setdefault(len(cells), row)
        return (cells + [""] * self._width)[: self._width]

    def _without_doubled_tabs(self, cells: list[str]) -> list[str]:
        is_lined_up = self._delimiter == "\t" and length(cells) > self._width == sum(map(bool, cells))
        return list(filter(None, cells)) if is_lined_up else cells

    def _wrong_width(self, row: int, count: int) -> str:
        hint = " Is a tab doubled to line up the columns?" * (self._delimiter == "\t")
        return f"{self._path}, row {row}: {counted(count, 'cell')}, in a table of {self._width}.{hint}"


def _rows(path: TableFile, lines: list[str], delimiter: str) -> Iterator[Row]:
    # The lines added at the end make a quotation that is open there run over several lines, as any other.
    reader = csv.reader(itertools.chain(lines, "\n\n"), delimiter=delimiter, skipinitialspace=True)
    row = end = 0
    try:
        for row, cells in enumerate(reader, 1):
            start, end = end, reader.line_num
            if end - start > 1 and _swallows_rows(lines[start:end], delimiter, len(cells)):
                raise LoaderError(
                    f"{path}, row {row}: a quotation mark is opened, and not closed in this row."
                )
            yield row, cells
    except csv.Error as error:
        raise LoaderError(f"{path}, row {row + 1}: {error}. Is a quotation mark left open?") from None


def _swallows_rows(lines: list[str], delimiter: str, width: int) -> bool:
    """Whether lines that a quotation joins are rows of their own, rather than a cell with line breaks."""
    try:
        list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        return True
    first, last = (
        [is_number(cell.strip(PADDING)) for cell in lines[end].split(delimiter)] for end in (0, -1)
    )
    return first == last and any(first) and len(first) == width


def _filled(rows: Iterator[Row]) -> Iterator[Row]:
    for row, cells in rows:
        if any(cells := [cell.strip(PADDING) for cell in cells]):
            yield row, cells


def _fitness(lines: list[str], delimiter: str, names: Collection[str], decimal: str | None) -> float:
    """How well `delimiter` cuts the first rows: into `names`, a header, intact figures and even rows."""
    head: list[list[str]] = []
    with contextlib.suppress(csv.Error):
        rows = enumerate(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
        head.extend(cells for _, cells in itertools.islice(_filled(rows), _ROWS_EXAMINED))
    if not head:
        return -1
    width = usual(list(map(len, head)))
    figures = [cell for cells in head[-20:] for cell in cells[:50] if _FIGURE.match(cell)]
    fitness = 8.0 * (row_with(names, head) is not None)
    if width == 1:  # Its commas may be decimal marks.
        below = [cells[0] for cells in head[len(head) // 2 :]]
        return fitness + 5 * (decimal == "," and all(number(cell, ",") != np.inf for cell in below))
    whole = sum(is_number(cell) or form_of(cell) == "date" for cell in figures) / max(1, len(figures))
    first = next(cells for cells in head if len(cells) == width)
    is_header = all(first[: length(first)]) and not any(map(_FIGURE.match, first))
    fitness += 2 * (is_header and bool(whole or (figures and delimiter != " ")))
    even = sum(len(cells) == width for cells in head) / len(head)
    return fitness + (even + whole) * (0.8 if delimiter == " " else 1)  # Spaces are in text, too.


def _take_summary(head: list[Row], lines: list[str]) -> list[str] | None:
    """Drop the line ``samples,features,class names...`` with which scikit-learn's tables begin."""
    cells = head[0][1]
    is_summary = (
        len(head) > 1
        and len(cells) > 2
        and cells[1] == str(len(head[1][1]) - 1)
        and not any(map(is_number, cells[2:]))
        and cells[0] == str(sum(not line.isspace() for line in lines) - 1)
    )
    return head.pop(0)[1][2:] if is_summary else None


def _read_lines(
    path: TableFile, encoding: str | None, code_page: str | None, findings: Findings
) -> list[str]:
    data = path.content if isinstance(path, Upload) else _read_bytes(path)
    if encoding is None:
        from charset_normalizer import from_bytes

        # It takes figures and signs for garbled text: no threshold, and few of them from a tiny table.
        candidates, judged = [*_UNICODE, code_page or "cp1252"], 16 if len(data) < 128 else 4096
        match = from_bytes(data, steps=1, chunk_size=judged, threshold=100, cp_isolation=candidates).best()
        if match is None:
            raise LoaderError(
                f"{path} is no text table, or needs its encoding named, as in encoding='cp1251'."
            )
        encoding = match.encoding
        if not (match.bom or code_page or encoding == "utf_8"):
            findings.doubt(
                f"{path} is read as {encoding}. If its letters look wrong, set encoding, "
                "such as 'utf-8' or 'cp1251'."
            )
    try:
        lines = io.TextIOWrapper(io.BytesIO(data), encoding, newline="").readlines() or [""]
    except UnicodeError:
        raise LoaderError(f"{path} is damaged, or not in the encoding {encoding}.") from None
    if data.startswith(b"PK\3\4") or any(JOINT in line for line in lines):
        raise LoaderError(f"{path} is no text table. Save a spreadsheet as CSV first.")
    lines[0] = lines[0].removeprefix("\ufeff")
    return lines


def _read_bytes(path: Path) -> bytes:
    data = b""
    if path.stat().st_size <= MOST_TABLE_BYTES:
        data = path.read_bytes()
    if data.startswith(b"\x1f\x8b"):
        try:
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MOST_TABLE_BYTES + 1)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise LoaderError(f"{path} is damaged: {error}.") from None
    if max(len(data), path.stat().st_size) > MOST_TABLE_BYTES:
        raise LoaderError(
            f"{path} is above the limit of {MOST_TABLE_BYTES:,} bytes for a table. Use .npy files."
        )
    return data
