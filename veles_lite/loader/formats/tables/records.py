"""Cuts delimited text into rows and cells.

Python's `csv` module defines the result. Most lines of most files are plain, though, and NumPy finds their
cells in whole blocks, without making a string of each.
"""

from __future__ import annotations

import csv
import itertools
import re
from collections.abc import Iterator

import numpy as np

from veles_lite.error import LoaderError
from veles_lite.loader.formats.files import File
from veles_lite.loader.formats.tables.cells import WHITESPACE, is_number
from veles_lite.loader.formats.tables.sheet import Block, Row

#: A block has about this many bytes, so that the arrays made of it stay in the cache.
_BLOCK_BYTES = 1 << 19
_REST_OF_LINE = re.compile(rb"[^\r\n]*+\r?\n?")
_NEWLINE, _QUOTE = b'\n"'


class Lines(Iterator[str]):
    """The lines of UTF-8 `text` with their line breaks, from the byte `position` on."""

    def __init__(self, text: bytes, position: int = 0) -> None:
        self.text, self.position = text, position

    def __next__(self) -> str:
        if self.position >= len(self.text):
            raise StopIteration
        start, self.position = self.position, self.end_of_line(self.position)
        return self.text[start : self.position].decode()

    def count(self) -> int:
        """Return about how many lines the whole text has."""
        codes = np.frombuffer(self.text, np.uint8)
        blocks = [codes[start : start + _BLOCK_BYTES] for start in range(0, len(codes), _BLOCK_BYTES)]
        counts = (sum(np.count_nonzero(x == mark) for x in blocks) for mark in b"\r\n" if mark in self.text)
        return int(max(counts, default=1))

    def end_of_line(self, position: int) -> int:
        """Return the position after the line break that follows `position`."""
        found = _REST_OF_LINE.match(self.text, position)
        assert found is not None
        return found.end()


class Records:
    """Reads the numbered rows of `lines`, one by one from `rows`, or many at once with `take_block`."""

    def __init__(self, file: File, lines: Lines, delimiter: str) -> None:
        self._file, self._lines, self._delimiter = file, lines, delimiter
        self.size, self._last_row = len(lines.text), 0
        #: The end of the last block that was not plain. Its rows have to be read one by one.
        self._irregular_until = 0

    def skip_line(self) -> None:
        """Pass over a line, which counts as a row."""
        next(self._lines)
        self._last_row += 1

    def rows(self) -> Iterator[Row]:
        """Yield the next rows, and raise `LoaderError` for a quotation mark that is never closed."""
        file, delimiter, record = self._file, self._delimiter, list[str]()

        def noting(line: str) -> str:
            record.append(line)
            return line

        # With two extra lines, a quote that is still open at the end also spans lines, and is caught below.
        lines = map(noting, itertools.chain(self._lines, "\n\n"))
        try:
            for cells in csv.reader(lines, delimiter=delimiter, skipinitialspace=True):
                row = self._last_row = self._last_row + 1
                if len(record) > 1 and _swallows_rows(record, delimiter, len(cells)):
                    raise LoaderError(
                        f"{file}, row {row}: a quotation mark is opened, and not closed in this row."
                    )
                record.clear()
                yield row, cells
        except csv.Error as error:
            row = self._last_row + 1
            raise LoaderError(f"{file}, row {row}: {error}. Is a quotation mark left open?") from None

    def take_block(self, width: int) -> Block | None:
        """Return the next rows if each is one plain line of `width` cells, and otherwise None."""
        lines, start = self._lines, self._lines.position
        if not (self._irregular_until <= start < len(lines.text) and self._delimiter.isascii()):
            return None
        end = lines.end_of_line(start + _BLOCK_BYTES)
        if (cut := _cut_plain_lines(lines.text[start:end], ord(self._delimiter), width)) is None:
            self._irregular_until = end
            return None
        data, limits = cut
        rows = self._last_row + np.arange(1, len(limits) // width + 1)
        lines.position, self._last_row = end, int(rows[-1])
        return Block(rows, data, limits)


def _cut_plain_lines(data: bytes, delimiter: int, width: int) -> tuple[bytes, np.ndarray] | None:
    """Return the cells of whole lines as `Grid.add` takes them, or None if any line is not plain.

    A plain line has `width` cells. Its quotation marks enclose whole cells, or are doubled within those.
    """
    if len(data) > 2 * _BLOCK_BYTES:  # The arrays for one endless line could exhaust the memory.
        return None
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    data = data if data.endswith(b"\n") else data + b"\n"
    codes = np.frombuffer(data, np.uint8)
    is_newline = codes == _NEWLINE
    is_mark, count = is_newline | (codes == delimiter), np.count_nonzero(is_newline)
    if _QUOTE in data:
        if (unquoted := _unquote(codes, is_mark)) is None:
            return None
        codes, marks = unquoted
        data = codes.tobytes()
    else:
        marks = np.flatnonzero(is_mark)
    line_ends = marks[width - 1 :: width]
    if len(marks) != count * width or (codes[line_ends] != _NEWLINE).any():
        return None
    if np.diff(line_ends, prepend=0).max() >= csv.field_size_limit():
        return None
    if delimiter == ord(" ") and np.diff(marks, prepend=-1).min() == 1:  # A run of spaces is one delimiter.
        return None
    return data, marks + 1


def _unquote(codes: np.ndarray, is_mark: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the bytes without the quotation marks that are not text, and where the cells end in them.

    `is_mark` is true at delimiters and line breaks. The result is None if a quotation mark is out of place.
    """
    is_special = is_mark | (codes == _QUOTE)
    specials = np.flatnonzero(is_special)
    is_quote = codes[specials] == _QUOTE
    quotes = specials[is_quote]
    opening, closing = quotes[::2], quotes[1::2]
    if len(quotes) % 2 or not (is_special[opening - 1].all() and is_special[closing + 1].all()):
        return None
    is_dropped = is_quote.copy()
    is_dropped[np.flatnonzero(is_quote)[1::2]] = codes[closing + 1] != _QUOTE  # One of a pair is text.
    is_outside = ~(np.logical_xor.accumulate(is_quote) | is_quote)
    return np.delete(codes, specials[is_dropped]), (specials - np.cumsum(is_dropped))[is_outside]


def _swallows_rows(lines: list[str], delimiter: str, width: int) -> bool:
    """Return whether lines that a quote joins are separate rows, rather than a cell with line breaks."""
    try:
        list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        return True
    # Two stray quotes are likely if the first and the last line each look like a whole row, with numbers in
    # the same columns.
    first, last = (
        [is_number(cell.strip(WHITESPACE)) for cell in lines[end].split(delimiter)] for end in (0, -1)
    )
    return first == last and any(first) and len(first) == width
