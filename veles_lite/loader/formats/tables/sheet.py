"""Turns rows of cells into a `Table`: it finds the header, and skips titles, comments and blank rows.

The parsers of delimited text and of workbooks both call `table_from_rows`.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from veles_lite.error import LoaderError
from veles_lite.loader.findings import Findings
from veles_lite.loader.formats.tables.cells import (
    WHITESPACE,
    cell_type,
    cell_types,
    is_number,
    normalise_text,
    number,
)
from veles_lite.loader.formats.tables.table import ColumnFault, Table, refuse_duplicate_names
from veles_lite.loader.formats.tables.text_column import Grid, TextColumn, join_cells
from veles_lite.support.remedies import keyword, remedy
from veles_lite.support.text import counted, quoted

#: The delimiter and the header are found from this many first rows.
ROWS_EXAMINED = 200
#: Rows are turned into bytes in blocks of about this many cells, so that few strings exist at once.
_BLOCK_CELLS = 1 << 13
#: The number of a row, counted from 1 as in a spreadsheet, and its cells.
Row = tuple[int, list[str]]
Rows = Sequence[list[str]]
#: In a wide table, only this many columns at each end vote on the header.
_VOTING_COLUMNS = 25
#: With this many numbers below it, a number far outside their range votes for being a column name.
_MIN_ROWS = 8
#: Whether a cell that begins with this byte may be nothing but white space.
_MAY_BE_BLANK = np.isin(np.arange(256), [char.encode()[0] for char in WHITESPACE])


class Block(NamedTuple):
    """Rows that all have the table's width: their numbers, and their cells as `Grid.add` takes them."""

    rows: np.ndarray
    data: bytes
    limits: np.ndarray


class BlockReader(Protocol):
    """The source of a table's rows, if it can give many of them at once."""

    #: About how many bytes all cells have.
    size: int

    def take_block(self, width: int) -> Block | None:
        """Consume and return the next rows if they all have `width` cells, or else return None."""


def first_rows(rows: Iterator[Row]) -> list[Row]:
    """Consume and return the first `ROWS_EXAMINED` rows that are not empty, with their cells stripped."""
    stripped = ((row, [cell.strip(WHITESPACE) for cell in cells]) for row, cells in rows)
    return list(itertools.islice((each for each in stripped if any(each[1])), ROWS_EXAMINED))


def table_from_rows(
    rows: Iterator[Row],
    who: str,
    description: str,
    has_header: bool | None,
    names: Collection[str],
    findings: Findings,
    delimiter: str | None = None,
    blocks: BlockReader | None = None,
) -> Table:
    """Make a `Table` of `rows`. A row that contains all `names` is the header.

    `has_header` is the user's setting. `description` begins the sentence that reports the header.
    """
    if not (head := first_rows(rows)):
        raise LoaderError(f"{who} is empty.")
    try:
        above, header = _find_header([cells for _, cells in head], has_header, names)
    except _UnclearHeader as unclear:
        row, cells = head[unclear.args[0]]
        terms = keyword("header", True), keyword("header", False)
        advice = remedy("Set {} or {}.", *terms, otherwise="Name the columns with words.")
        raise LoaderError(
            f"{who}, row {row}: it is unclear whether this row, which begins with {quoted(cells[0])}, "
            f"names the columns. {advice}"
        ) from None
    if above == len(head):
        raise LoaderError(f"{who} has no rows below its header.")
    fact = f"row {head[above - 1][0]} names its columns." if header else "has no header."
    if titles := above - 1 if header else above:
        fact += f" Passed over: {counted(titles, 'title row')}."
    findings.add_fact(f"{description}, and {fact}")
    body = _Body(who, delimiter, header, head[above:], blocks.size if blocks else 0)
    body.add(head[above:])
    while True:
        if blocks and (block := blocks.take_block(body.width)):
            body.add_block(block)
        elif some := list(itertools.islice(rows, max(16, _BLOCK_CELLS // body.width))):
            body.add(some)
        else:
            break
    table = body.table()
    if body.skipped_lines:
        findings.add_fact(
            f"Passed over in {who}: {counted(body.skipped_lines, 'comment or repeated header')}."
        )
    return table


class _Body:
    """Gathers the rows below the header into columns."""

    def __init__(
        self, who: str, delimiter: str | None, header: list[str] | None, head: list[Row], size: int
    ) -> None:
        self._who, self._delimiter, self._header = who, delimiter, header
        self.width = commonest_width([len(cells) for _, cells in head])
        self._titles = [] if header is None else self._column_titles(header, head)
        self.width = max(self.width, filled_width(self._titles))
        self._rows: list[np.ndarray] = []
        self._grid = Grid(self.width, size)
        #: For each width that is too small, the number of the first row of that width.
        self._first_row_of_width: dict[int, int] = {}
        self.skipped_lines = 0

    def add(self, rows: Iterable[Row]) -> None:
        """Append `rows`. Only an irregular row has its cells stripped and checked, which keeps this fast."""
        numbers, kept = [], []
        for row, cells in rows:
            if len(cells) == self.width or (
                cells := self._fit_to_width(row, [cell.strip(WHITESPACE) for cell in cells])
            ):
                numbers.append(row)
                kept += cells
        if kept:
            self.add_block(Block(np.array(numbers), *join_cells(kept)))

    def add_block(self, block: Block) -> None:
        self._rows.append(block.rows)
        self._grid.add(block.data, block.limits)

    def table(self) -> Table:
        if not self._rows:
            raise LoaderError(f"{self._who} has no rows below its header.")
        rows, own_columns = np.concatenate(self._rows), self._grid.columns()
        if not (is_sample := self._find_samples(own_columns)).any():
            raise LoaderError(f"{self._who} has no rows below its header.")
        if not is_sample.all():
            rows, own_columns = rows[is_sample], [column.take(is_sample) for column in own_columns]
        columns: dict[str, TextColumn | np.ndarray] = {}
        names, blank, untitled, faults = [], set[str](), set(), {}
        titles = itertools.chain(map(normalise_text, self._titles), itertools.repeat(""))
        short_row = None  # The number and the width of the earliest row that lacks the present column.
        for index, (title, column) in enumerate(zip(titles, own_columns, strict=False)):
            name = title or f"column {index + 1 - len(blank)}"
            if not title and column.is_blank():
                name = f"empty column {index + 1}"
                blank.add(name)
            if not title:
                untitled.add(name)
            if (row := self._first_row_of_width.get(index)) is not None:
                short_row = min(short_row or (row, index), (row, index))
            if short_row:
                row, width = short_row
                faults[name] = ColumnFault(row, self._wrong_width_message(row, width))
            names.append(name)
            columns[name] = column
        refuse_duplicate_names(names, self._who)
        return Table(
            self._who,
            columns,
            rows,
            self._header is not None,
            blank=frozenset(blank),
            untitled=frozenset(untitled),
            faults=faults,
            delimiter=self._delimiter,
        )

    def _find_samples(self, columns: list[TextColumn]) -> np.ndarray:
        """Return a mask of the rows that are neither blank nor the header again."""
        header = self._header if self._header is not None and len(self._header) == self.width else None
        # The first bytes of the first few cells clear nearly all rows.
        doubtful = np.arange(len(columns[0]))
        for column, name in zip(columns, header or itertools.repeat(""), strict=False):
            data, starts, ends = column.spans(doubtful).stripped()
            firsts = data[starts]
            doubtful = doubtful[(starts == ends) | _MAY_BE_BLANK[firsts] | (firsts == f"{name} ".encode()[0])]
            if not len(doubtful):
                return np.ones(len(column), bool)
        is_blank, is_header = np.ones(len(doubtful), bool), np.full(len(doubtful), header is not None)
        for column, name in zip(columns, header or itertools.repeat(""), strict=False):
            texts, codes = column.take(doubtful).factorize()
            is_blank &= np.array([not text for text in texts])[codes]
            is_header &= np.array([text == name for text in texts])[codes]
        self.skipped_lines += int(np.count_nonzero(is_header))
        return ~np.isin(np.arange(len(columns[0])), doubtful[is_blank | is_header])

    def _column_titles(self, header: list[str], head: list[Row]) -> list[str]:
        """Return a name for each column. R writes no name above its row names, so they get an empty one."""
        header = self._without_doubled_tabs(header)
        span = commonest_width([filled_width(cells) for _, cells in head])
        if len(header) >= span:
            return header
        firsts = [cells[0] for _, cells in head]
        are_names = all(first.isdigit() or not is_number(first) for first in firsts)
        if len(header) + 1 == span and are_names and len(set(firsts)) == len(firsts):
            return ["", *header]
        row = next(row for row, cells in head if filled_width(cells) == span)
        raise LoaderError(f"{self._who}, row {row}: {span} cells, under a header of {len(header)} names.")

    def _fit_to_width(self, row: int, cells: list[str]) -> list[str]:
        """Return an unusual row padded or cut to the table's width, or nothing if it is not a sample."""
        if not any(cells):
            return []
        if cells == self._header or (cells[0].startswith("#") and filled_width(cells) < self.width):
            self.skipped_lines += 1
            return []
        cells = self._without_doubled_tabs(cells)
        if filled_width(cells) > self.width:
            raise LoaderError(self._wrong_width_message(row, filled_width(cells)))
        if len(cells) < self.width:
            self._first_row_of_width.setdefault(len(cells), row)
        return (cells + [""] * self.width)[: self.width]

    def _without_doubled_tabs(self, cells: list[str]) -> list[str]:
        """Drop the empty cells that come from repeating tabs to line up columns."""
        is_lined_up = self._delimiter == "\t" and filled_width(cells) > self.width == sum(map(bool, cells))
        return list(filter(None, cells)) if is_lined_up else cells

    def _wrong_width_message(self, row: int, count: int) -> str:
        hint = " Is a tab doubled to line up the columns?" if self._delimiter == "\t" else ""
        return f"{self._who}, row {row}: {counted(count, 'cell')}, in a table of {self.width}.{hint}"


class _UnclearHeader(Exception):
    """A row may be the header or a sample. The exception's argument is the row's index."""


def filled_width(cells: list[str]) -> int:
    """Return the number of cells in a row, not counting empty ones at its end."""
    width = len(cells)
    while width and not cells[width - 1]:
        width -= 1
    return width


def commonest_width(sizes: Sequence[int]) -> int:
    """Return the commonest size in the second half of the rows, where there are no titles."""
    counts = Counter(sizes[len(sizes) // 2 :])
    return max(counts, key=lambda size: (counts[size], size))


def find_row_with(names: Collection[str], head: Rows) -> int | None:
    """Return the index of the first row that has all these names and about the table's width, or None."""
    wanted = {normalise_text(name).casefold() for name in names}
    if not wanted:
        return None
    width = commonest_width(list(map(filled_width, head)))
    least_width = width - 1 if width > 2 else width  # R writes no name above its row names.
    for index, cells in enumerate(head):
        is_wide = filled_width(cells) >= max(len(wanted), least_width)
        if is_wide and wanted <= {normalise_text(cell).casefold() for cell in _strip_comment_mark(cells)}:
            return index
    return None


def _find_header(head: Rows, has_header: bool | None, names: Collection[str]) -> tuple[int, list[str] | None]:
    """Return the number of rows above the samples, and the header, or None if there is no header.

    `head` has the first rows, `has_header` is the setting ``header``, and `names` are known column names.
    """
    # `span` is the typical width without empty cells at the end, and `filled` the typical number of non-empty
    # cells.
    width, span = commonest_width(list(map(len, head))), commonest_width(list(map(filled_width, head)))
    if has_header is not False and (index := find_row_with(names, head)) is not None:
        return index + 1, _strip_comment_mark(head[index], width)
    filled = commonest_width([sum(map(bool, cells)) for cells in head])

    def is_title(cells: list[str]) -> bool:
        is_comment = cells[0].partition(" ")[0] == "#" or (cells[0][:1] == "#" and len(cells) != width)
        return is_comment or filled_width(cells) < span or 2 * sum(map(bool, cells)) < filled

    start = next((index for index, cells in enumerate(head) if not is_title(cells)), 0)
    is_too_wide = filled_width(head[start]) > width and len(head) > start + 2
    if is_too_wide and _is_header(head[start + 1], head[start + 2 :]):
        start += 1  # That row was a title with commas in it.
    # The verdict is None if the row may equally be the header or a sample.
    verdict = has_header is not False and _is_header(head[start], head[start + 1 :])
    # The header may have looked like a title: NumPy writes it as a comment, and R omits one name.
    if start and not verdict and has_header is not False:
        above = _strip_comment_mark(head[start - 1], width)
        aligned = [""] * (span - len(above)) + above
        if max(2, span - 1) <= filled_width(above) <= width and _is_header(aligned, head[start:]):
            return start, above
    # A header would contain some of the known column names, so a row without any is a sample.
    if verdict is None and names and not set(names) & set(head[start]):
        verdict = False
    if verdict or has_header or (verdict is None and len(head) == 1):
        return start + 1, head[start]
    if verdict is None:
        raise _UnclearHeader(start)
    # With no header to mark the start, what looked like a title may be a sample with gaps.
    samples = (
        index for index in range(start) if head[index][0][:1] != "#" and _has_values(head[index], width)
    )
    return next(samples, start), None


def _has_values(cells: list[str], width: int) -> bool:
    """Return whether a row could be a sample, rather than a title."""
    return any(map(is_number, cells)) or (len(cells) == width and sum(map(bool, cells)) > 1)


def _strip_comment_mark(cells: list[str], width: int = 0) -> list[str]:
    """Remove the ``#`` that NumPy writes before a header."""
    return (
        cells[1:]
        if cells[0] == "#" and len(cells) == width + 1
        else [cells[0].removeprefix("# "), *cells[1:]]
    )


def _is_header(cells: list[str], below: Rows) -> bool | None:
    """Return whether `cells` is a header of the rows `below`, or None if that is unclear.

    Each column votes on whether its cell stands out from the cells below it.
    """
    if cells[1:] and cells == ["", *map(str, range(len(cells) - 1))] and all(row[0] for row in below):
        return True  # This is how pandas writes unnamed columns with an index.
    indices = [
        index for index in range(len(cells)) if not _VOTING_COLUMNS <= index < len(cells) - _VOTING_COLUMNS
    ]
    if below.count(cells) <= max(1, len(below) / 10):  # Files that were joined repeat their header.
        below = [row for row in below if row != cells]
    is_counting = _counts_up(cells) and not (below and _counts_up(below[0]))
    votes = [
        _vote(cells[index], [row[index] for row in below if index < len(row)], is_counting)
        for index in indices
    ]
    if score := sum(votes):
        return score > 0
    # In a tie, a row without numbers is a header. If no column voted, a row of ordinary numbers is a sample.
    has_numbers = any(is_number(cells[index]) for index in indices)
    if any(votes):
        return None if has_numbers else True
    return None if is_counting or not has_numbers else False


def _counts_up(cells: list[str]) -> bool:
    """Return whether a row's numbers rise in equal steps, as years and pandas' column numbers do."""
    values = [int(cell) for cell in cells if cell.isascii() and cell.isdigit() and len(cell) < 10]
    steps = set(np.diff(values).tolist())
    is_all = len(values) == sum(map(is_number, cells))
    return is_all and len(steps) == 1 and min(steps) > 0 and (len(values) > 2 or values == [0, 1])


def _vote(cell: str, column: list[str], is_counting: bool) -> float:
    """Return up to 1 if `cell` stands out from the `column` below it, -1 if it fits in, or 0 if unclear.

    `is_counting` says whether the cell's row counts up, which makes a number more likely to be a name.
    """
    types = cell_types(column) | {cell: cell_type(cell)}
    column = [text for text in column if types[text]]
    if not (column and types[cell]):
        return 0
    if cell in column and not is_counting:
        return -1
    commonest_type = Counter(types[text] for text in column).most_common(1)[0][0]
    if types[cell] != commonest_type:
        return 1
    if commonest_type == "words":  # A new word is weak evidence, and only if the other words repeat.
        singletons = sum(count == 1 for count in Counter(column).values())
        return 0.25 if 4 * max(1, singletons) <= len(column) else 0
    if not is_number(cell):
        return -1
    # The decimal mark is not known yet, so both are tried. The smaller wins, as invalid means infinite.
    value, *values = (min(number(text, "."), number(text, ","), key=abs) for text in (cell, *column))
    values = [other for other in values if np.isfinite(other)] or [value]
    low, high = min(values), max(values)
    beyond = max(low - value, value - high)
    lacks_decimals = cell.lstrip("-").isdigit() and not any(text.lstrip("-").isdigit() for text in column)
    is_far = beyond > 3 * (high - low) > 0
    if is_far and (lacks_decimals or len(values) >= _MIN_ROWS):
        return 1
    if is_counting and (is_far or lacks_decimals):
        return 1
    return 0 if is_counting or lacks_decimals else -1
