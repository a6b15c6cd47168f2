"""Turns rows of cells into a `Table`: it finds the header, and skips titles, comments and blank rows."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator

import numpy as np

from veles_lite.error import LoaderError
from veles_lite.loader.findings import Findings
from veles_lite.loader.formats.tables.cells import PADDING, is_number, plain
from veles_lite.loader.formats.tables.header import UnclearHeader, find_header, length, usual
from veles_lite.loader.formats.tables.table import JOINT, Fault, Table, refuse_repeats
from veles_lite.support.remedies import remedy, setting
from veles_lite.support.text import counted, quoted

#: The delimiter and the header are found from this many first rows.
ROWS_EXAMINED = 200
#: Rows are joined into columns in blocks of about this many cells, so that few strings exist at once.
_BLOCK_CELLS = 1 << 11
#: The number of a row, counted from 1 as in a spreadsheet, and its cells.
Row = tuple[int, list[str]]


def first_rows(rows: Iterator[Row]) -> list[Row]:
    """Consume and return the first `ROWS_EXAMINED` rows that are not empty, with their cells stripped."""
    stripped = ((row, [cell.strip(PADDING) for cell in cells]) for row, cells in rows)
    return list(itertools.islice((each for each in stripped if any(each[1])), ROWS_EXAMINED))


def table_of(
    rows: Iterator[Row],
    who: str,
    opening: str,
    has_header: bool | None,
    names: Collection[str],
    findings: Findings,
    delimiter: str | None = None,
) -> Table:
    """Make a `Table` of `rows`. A row that contains all `names` is the header.

    `has_header` is the user's setting. `opening` starts the fact that reports which row is the header.
    """
    if not (head := first_rows(rows)):
        raise LoaderError(f"{who} is empty.")
    try:
        above, header = find_header([cells for _, cells in head], has_header, names)
    except UnclearHeader as unclear:
        row, cells = head[unclear.args[0]]
        terms = setting("header", True), setting("header", False)
        advice = remedy("Set {} or {}.", *terms, otherwise="Name the columns with words.")
        raise LoaderError(
            f"{who}, row {row}: it is unclear whether this row, which begins with {quoted(cells[0])}, "
            f"names the columns. {advice}"
        ) from None
    if above == len(head):
        raise LoaderError(f"{who} has no rows below its header.")
    findings.say(
        f"{opening}, and "
        + (f"row {head[above - 1][0]} names its columns." if header else "has no header.")
        + (f" Passed over: {counted(titles, 'title row')}." if (titles := above - bool(header)) else "")
    )
    body = _Body(who, delimiter, header, head[above:])
    body.add(itertools.chain(head[above:], rows))
    if body.passed_over:
        findings.say(f"Passed over in {who}: {counted(body.passed_over, 'comment or repeated header')}.")
    return body.table()


class _Body:
    """Gathers the rows below the header into columns."""

    def __init__(self, who: str, delimiter: str | None, header: list[str] | None, head: list[Row]) -> None:
        self._who, self._delimiter, self._header = who, delimiter, header
        self._width = usual([len(cells) for _, cells in head])
        self._titles = [] if header is None else self._titles_over(header, head)
        self._width = max(self._width, length(self._titles))
        self._rows: list[int] = []
        self._blocks: list[list[str]] = []
        #: For each width that is too small, the number of the first row of that width.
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

    def table(self) -> Table:
        if not self._rows:
            raise LoaderError(f"{self._who} has no rows below its header.")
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
                faults[name] = Fault(short[0], self._wrong_width(*short))
            names.append(name)
            columns[name] = joined
        refuse_repeats(names, self._who)
        return Table(
            self._who,
            columns,
            np.array(self._rows),
            self._header is not None,
            blank=frozenset(blank),
            untitled=frozenset(untitled),
            faults=faults,
            delimiter=self._delimiter,
        )

    def _titles_over(self, header: list[str], head: list[Row]) -> list[str]:
        """Return a name for each column. R writes none above its row names, so that one is empty."""
        header = self._without_doubled_tabs(header)
        span = usual([length(cells) for _, cells in head])
        if len(header) >= span:
            return header
        firsts = [cells[0] for _, cells in head]
        are_names = all(first.isdigit() or not is_number(first) for first in firsts)
        if len(header) + 1 == span and are_names and len(set(firsts)) == len(firsts):
            return ["", *header]
        row = next(row for row, cells in head if length(cells) == span)
        raise LoaderError(f"{self._who}, row {row}: {span} cells, under a header of {len(header)} names.")

    def _mended(self, row: int, cells: list[str]) -> list[str]:
        """Return an unusual row padded or cut to the table's width, or nothing if it is not a sample."""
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
        """Drop the empty cells that come from repeating tabs to line up columns."""
        is_lined_up = self._delimiter == "\t" and length(cells) > self._width == sum(map(bool, cells))
        return list(filter(None, cells)) if is_lined_up else cells

    def _wrong_width(self, row: int, count: int) -> str:
        hint = " Is a tab doubled to line up the columns?" if self._delimiter == "\t" else ""
        return f"{self._who}, row {row}: {counted(count, 'cell')}, in a table of {self._width}.{hint}"
