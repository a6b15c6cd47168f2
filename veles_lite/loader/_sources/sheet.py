"""A delimited text file as people save it: finds its encoding, its delimiter, its header and its rows."""

from __future__ import annotations

import codecs
import csv
import gzip
import io
import itertools
import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from veles_lite._support.spelling import nearest_hint
from veles_lite.error import LoaderError
from veles_lite.loader._sources.options import Options

MOST_TABLE_BYTES = 1 << 30
_DELIMITERS = "\t;,| "
_ROWS_EXAMINED = 200
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_PADDING = " \t\r\n\xa0\u2007\u2009\u200b\u202f\u3000\ufeff\x1a"
Row = tuple[int, list[str]]


def _pattern(decimal: str, grouping: str) -> re.Pattern[str]:
    whole = rf"(?:[1-9]\d{{0,2}}(?:[{grouping} '’\xa0\u2009\u202f]\d{{3}})+|\d+)"
    return re.compile(rf"[-+−]?(?:{whole}(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][-+−]?\d+)?", re.ASCII)


_NUMBER = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_TO_PYTHON = {
    mark: str.maketrans({**dict.fromkeys(".,' ’\xa0\u2009\u202f"), mark: ".", "−": "-"}) for mark in ".,"
}


def number(cell: str, decimal: str) -> float | None:
    """The value of a cell, in which thousands may be grouped; None if it is no number."""
    return float(cell.translate(_TO_PYTHON[decimal])) if _NUMBER[decimal].fullmatch(cell) else None


def is_number(cell: str) -> bool:
    return any(pattern.fullmatch(cell) for pattern in _NUMBER.values())


def plain(text: str) -> str:
    """Text without the differences that cannot be seen."""
    return " ".join(unicodedata.normalize("NFC", text).split())


class Sheet:
    """`names` are those of the columns. A row that holds all of `expected` is known to be the header."""

    def __init__(self, path: Path, options: Options, expected: Iterable[str] = ()) -> None:
        self.path = path
        self._bytes = _read_bytes(path)
        self._encoding = _encoding_of(self._bytes, options.encoding, path)
        #: The number of the last row above the samples, from 1 as a spreadsheet counts.
        self._above = 0
        if told := re.fullmatch(r'"?sep=(.)"?[ ;,]*[\r\n]*', self._lines().readline(100)):
            self.delimiter, self._above = told[1], 1
        else:
            self.delimiter = max(_DELIMITERS, key=self._fitness)
        head = list(itertools.islice(self._rows(self.delimiter), _ROWS_EXAMINED))
        if not head:
            raise LoaderError(f"{path} is empty.")
        #: Names of the labels 0, 1, ..., if the file gives them.
        self.label_names = self._take_summary(head)
        self.width = _usual_width(head)
        header = self._find_header(head, options.header, {plain(name).casefold() for name in expected})
        self.has_header = header is not None
        self.width = max(self.width, len(header or ()))
        titles = [*map(plain, header or ()), *[""] * self.width][: self.width]
        #: The columns that hold anything: a spreadsheet may start or be divided by empty ones.
        self.places = [
            place
            for place, title in enumerate(titles)
            if title or any(cells[place] for _, cells in self.rows())
        ]
        self.untitled = {place for place in self.places if self.has_header and not titles[place]}
        self.names = {place: titles[place] or f"column {n}" for n, place in enumerate(self.places, 1)}
        for name, count in Counter(self.names.values()).items():
            if count > 1:
                raise LoaderError(f"{path} has {count} columns named {name!r}. Rename all but one.")

    def rows(self) -> Iterator[Row]:
        """The samples' rows with their numbers, stripped, and all `width` cells long."""
        for row, cells in self._rows(self.delimiter):
            if len(cells) > self.width:
                raise LoaderError(f"{self.path}, row {row}: {len(cells)} cells, in a table of {self.width}.")
            yield row, cells + [""] * (self.width - len(cells))

    def place_of(self, column: str | int) -> int:
        if isinstance(column, int) and -len(self.places) <= column < len(self.places):
            return self.places[column]
        for fold in (str, str.casefold):
            for place, name in self.names.items():
                if fold(name) == fold(plain(str(column))):
                    return place
        raise LoaderError(
            f"{self.path} has no column {column!r}. {nearest_hint(column, self.names.values())}"
        )

    def where(self, row: int, place: int) -> str:
        name = self.names[place]
        return f"{self.path}, row {row}, {name if name.startswith('column ') else f'column {name!r}'}"

    def _lines(self) -> io.TextIOWrapper:
        return io.TextIOWrapper(io.BytesIO(self._bytes), self._encoding, newline="")

    def _rows(self, delimiter: str) -> Iterator[Row]:
        """The rows that hold anything, without empty cells at the end."""
        row = 0
        try:
            reader = csv.reader(self._lines(), delimiter=delimiter, skipinitialspace=True)
            for row, cells in enumerate(reader, 1):
                cells = [cell.strip(_PADDING) for cell in cells]
                while cells and not cells[-1]:
                    cells.pop()
                if cells and row > self._above:
                    yield row, cells
        except csv.Error as error:
            raise LoaderError(
                f"{self.path}, row {row + 1}: {error}. Is a quotation mark left open?"
            ) from None

    def _fitness(self, delimiter: str) -> float:
        """How well `delimiter` cuts the first rows: into equally many cells, and into numbers."""
        try:
            head = list(itertools.islice(self._rows(delimiter), _ROWS_EXAMINED))
        except LoaderError:
            return -1
        if not head or (width := _usual_width(head)) == 1:
            return 0
        cells = [cell for _, cells in head[-20:] for cell in cells]
        fitness = sum(len(cells) == width for _, cells in head) / len(head)
        fitness += sum(map(is_number, cells)) / len(cells)
        return fitness / 100 if delimiter == " " else fitness  # Spaces divide only where nothing else does.

    def _take_summary(self, head: list[Row]) -> list[str] | None:
        """Skip the line ``samples,features,class names...`` with which scikit-learn's tables begin."""
        cells = head[0][1]
        is_summary = (
            len(head) > 1
            and len(cells) > 2
            and cells[1] == str(len(head[1][1]) - 1)
            and not any(map(is_number, cells[2:]))
            and cells[0] == str(sum(1 for _ in self._rows(self.delimiter)) - 1)
        )
        if not is_summary:
            return None
        self._above = head.pop(0)[0]
        return cells[2:]

    def _find_header(self, head: list[Row], asked: bool | None, expected: set[str]) -> list[str] | None:
        """Skip the titles and the header, and return the latter."""
        for row, cells in head if expected and asked is not False else ():
            if expected <= {plain(cell).casefold() for cell in cells} and len(cells) >= self.width:
                self._above = row
                return cells
        usual = Counter(_filled(cells) for _, cells in head[len(head) // 2 :]).most_common(1)[0][0]

        def is_title(cells: list[str]) -> bool:
            return cells[0].startswith("#") or (
                len(cells) < self.width and _filled(cells) <= max(1, usual / 2)
            )

        titles = len(list(itertools.takewhile(is_title, (cells for _, cells in head[:-1]))))
        if titles and len(head[titles - 1][1]) == self.width and any(map(is_number, head[titles][1])):
            titles -= 1  # NumPy writes the header as a comment.
        full = next(place for place, (_, cells) in enumerate(head) if len(cells) >= self.width)
        words_then_numbers = [any(map(is_number, cells)) for _, cells in head[full : full + 2]] == [
            False,
            True,
        ]
        titles = max(titles, full) if words_then_numbers else titles
        row, cells = head[titles]
        if self._is_header(row, cells, head[titles + 1 :]) if asked is None else asked:
            self._above = row
            return [cells[0].removeprefix("# "), *cells[1:]]
        # With no header to mark the start, a short row that holds numbers may be a sample: it stays.
        for row, cells in head[:titles]:
            if any(map(is_number, cells)):
                break
            self._above = row
        return None

    def _is_header(self, row: int, cells: list[str], below: Sequence[Row]) -> bool:
        if not any(map(is_number, cells)):
            return True
        is_word = not is_number(cells[-1])

        def is_new() -> bool:
            return is_word and sum(cells[-1] in other for _, other in self._rows(self.delimiter)) == 1

        counted = cells[: len(cells) - is_word]
        if len(counted) > 1 and counted == list(map(str, range(len(counted)))):  # As pandas names columns.
            has_fractions = all("." in "".join(other) for _, other in below)
            if is_new() or (len(counted) > 2 and not is_word and below and has_fractions):
                return True
        columns = list(itertools.zip_longest(cells, *(other for _, other in below), fillvalue=""))
        numeric = [first for first, *rest in columns if rest and 2 * sum(map(is_number, rest)) > len(rest)]
        if 2 * sum(bool(first) and not is_number(first) for first in numeric) > len(numeric):
            return True
        if len(set(columns[-1])) * 4 <= len(below) and is_new():
            raise LoaderError(
                f"{self.path}, row {row}: it is unclear whether this row, which ends in {cells[-1]!r}, "
                "names the columns. Set header=True or header=False."
            )
        return False


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _usual_width(head: list[Row]) -> int:
    counts = Counter(len(cells) for _, cells in head)
    return max(counts, key=lambda width: (counts[width], width))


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


def _encoding_of(data: bytes, asked: str | None, path: Path) -> str:
    guesses = [name for mark, name in _MARKS.items() if data.startswith(mark)][:1]
    if asked or guesses:
        guesses = guesses or [str(asked)]
    elif data[:200].count(0) > len(data[:200]) / 3:
        guesses = ["utf-16-le" if data[1:200:2].count(0) > data[:200:2].count(0) else "utf-16-be"]
    else:
        guesses = ["utf-8", "cp1252", "latin-1"]
    for encoding in guesses:
        try:
            text = data.decode(encoding)
        except UnicodeError:
            continue
        if "\0" in text:
            raise LoaderError(f"{path} is no text table. Save a spreadsheet as CSV first.")
        return encoding
    raise LoaderError(f"{path} is damaged, or not in the encoding {guesses[0]}.")
