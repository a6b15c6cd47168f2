"""`TextColumn`, which holds the cells of a column as spans of UTF-8 bytes.

A Python string for each cell would take ten times the memory, and a loop over them most of a table's reading
time. So NumPy works on the bytes, and only the distinct or the unusual cells are ever decoded.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from veles_lite.loader.formats.tables.cells import WHITESPACE
from veles_lite.support.arithmetic import round_up

#: No cell may contain this character.
SEPARATOR = "\0"
#: NumPy sees at most this many first bytes of a cell. A column's data ends with as many spare ones.
WINDOW = 64
#: With fewer cells than this, a loop in Python is quicker than NumPy's many calls.
FEW_CELLS = 64
#: NumPy works on this many cells at a time, which bounds its temporary arrays.
_CHUNK_CELLS = 1 << 16
#: A data frame's strings may hold lone surrogates, which have to come back unchanged.
_ERRORS = "surrogatepass"
#: For each count of bytes from 0 to 8, the mask of that many first bytes in a word.
_FIRST_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], "<u8")
_HASH_FACTOR = np.uint64(0x9E3779B97F4A7C15)


class Factors(NamedTuple):
    """A column's distinct texts, and each row's index into them or -1, as ``pandas.factorize`` gives."""

    texts: list[str]
    codes: np.ndarray


class Spans(NamedTuple):
    """Where some cells lie in `data`."""

    data: np.ndarray
    starts: np.ndarray
    ends: np.ndarray

    def windows(self, width: int) -> np.ndarray:
        """Return a row of `width` bytes from the start of each cell. It may reach beyond the cell's end."""
        overlapping = np.ndarray(len(self.data) - width + 1, f"V{width}", self.data, strides=(1,))
        return overlapping[self.starts].view(np.uint8).reshape(-1, width)

    def stripped(self) -> Spans:
        """Return the spans without spaces at their ends, up to `WINDOW` of them."""
        data, starts, ends = self.data, self.starts.copy(), self.ends.copy()
        for side, step, offset in ((starts, 1, 0), (ends, -1, -1)):
            for _ in range(WINDOW):
                if not (is_space := (data[side + offset] == ord(" ")) & (starts < ends)).any():
                    break
                side += step * is_space
        return Spans(data, starts, ends)


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class TextColumn:
    """The cells of a column."""

    #: The bytes of the cells, which all columns of a file share.
    data: np.ndarray
    #: Where each cell's row begins in `data`. The two others count from there, and so fit into a small type.
    origins: np.ndarray
    starts: np.ndarray
    #: Where the next cell would start, one byte after this cell's end.
    limits: np.ndarray

    @classmethod
    def of(cls, texts: Iterable[str]) -> TextColumn:
        """Return a column of one text or more."""
        data, limits = join_cells(texts)
        starts = np.zeros_like(limits)
        starts[1:] = limits[:-1]
        return cls(
            np.frombuffer(data + bytes(WINDOW), np.uint8), np.zeros(len(limits), np.uint8), starts, limits
        )

    def __len__(self) -> int:
        return len(self.origins)

    def take(self, rows: np.ndarray | slice) -> TextColumn:
        """Return the cells of some rows."""
        return TextColumn(self.data, self.origins[rows], self.starts[rows], self.limits[rows])

    def emptied(self, mask: np.ndarray) -> TextColumn:
        """Return the column with empty cells where `mask` is true."""
        return dataclasses.replace(self, starts=np.where(mask, self.limits - 1, self.starts))

    def spans(self, rows: np.ndarray | slice | list[int] = slice(None)) -> Spans:
        """Return where the cells of some rows lie."""
        origins = self.origins[rows].astype(np.intp)
        return Spans(self.data, origins + self.starts[rows], origins + self.limits[rows] - 1)

    def chunks(self) -> Iterator[slice]:
        """Yield the slices in which to work through the rows."""
        return (slice(start, start + _CHUNK_CELLS) for start in range(0, len(self), _CHUNK_CELLS))

    def texts(self, rows: np.ndarray | slice | list[int] = slice(None)) -> list[str]:
        """Return the cells of some rows as stripped text."""
        data, (_, starts, ends) = self.data.data, self.spans(rows)
        bounds = zip(starts.tolist(), ends.tolist(), strict=True)
        return [str(data[start:end], "utf-8", _ERRORS).strip(WHITESPACE) for start, end in bounds]

    def is_blank(self) -> bool:
        """Return whether no cell holds more than white space."""
        return not (
            any(self.texts([0])) or any(any(self.take(rows).factorize().texts) for rows in self.chunks())
        )

    def factorize(self) -> Factors:
        """Return the distinct stripped texts, in the order of their first appearance, and each cell's."""
        if len(self) < FEW_CELLS:
            return factorize_texts(self.texts())
        codes, distinct = np.empty(len(self), np.intp), dict[str, int]()
        for rows in self.chunks():
            firsts = _first_equals(self.spans(rows))
            own = np.flatnonzero(firsts == np.arange(len(firsts)))
            codes[rows][own] = [distinct.setdefault(x, len(distinct)) for x in self.texts(rows.start + own)]
            codes[rows] = codes[rows][firsts]
        return Factors(list(distinct), codes)


class Grid:
    """Gathers rows of `width` cells, and gives them as columns. It expects about `size` bytes."""

    def __init__(self, width: int, size: int) -> None:
        self._width, self._data, self._used = width, np.zeros(size + 2 * WINDOW, np.uint8), 0
        self._origins: list[np.ndarray] = []
        self._bounds: list[np.ndarray] = []

    def add(self, data: bytes, limits: np.ndarray) -> None:
        """Append the rows in `data`. One spare byte follows each cell, and `limits` are just after those."""
        limits = limits.reshape(-1, self._width)
        origins = np.concatenate([[0], limits[:-1, -1]])
        bounds = np.zeros((self._width + 1, len(limits)), _type_for((limits[:, -1] - origins).max()))
        bounds[1:] = (limits - origins[:, None]).T
        self._origins.append(origins + self._used)
        self._bounds.append(bounds)
        start, self._used = self._used, self._used + len(data)
        if self._used + WINDOW > len(self._data):
            self._data.resize(self._used + self._used // 4 + WINDOW, refcheck=False)
        self._data[start : self._used] = np.frombuffer(data, np.uint8)

    def columns(self) -> list[TextColumn]:
        """Return the columns, after which no rows may be added."""
        origins = np.concatenate(self._origins).astype(_type_for(len(self._data)))
        bounds = np.concatenate(self._bounds, axis=1)
        return [TextColumn(self._data, origins, *bounds[index : index + 2]) for index in range(self._width)]


def join_cells(texts: Iterable[str]) -> tuple[bytes, np.ndarray]:
    """Return the bytes of one text or more, and their limits, as `Grid.add` takes them."""
    data = (SEPARATOR.join(texts) + SEPARATOR).encode(errors=_ERRORS)
    limits = (np.frombuffer(data, np.uint8) == 0).nonzero()[0] + 1
    return data, limits.astype(_type_for(len(data)))


def factorize_texts(texts: list[str]) -> Factors:
    """Return the distinct `texts`, in the order of their first appearance, and the index of each text."""
    distinct = dict[str, int]()
    codes = np.array([distinct.setdefault(text, len(distinct)) for text in texts], np.intp)
    return Factors(list(distinct), codes)


def _type_for(largest: int) -> np.dtype:
    """Return the smallest type for positions up to `largest` that can be added to an index."""
    return np.min_scalar_type(largest) if largest < 1 << 32 else np.dtype(np.intp)


def _first_equals(spans: Spans) -> np.ndarray:
    """Return for each cell the index of the first with the same bytes, or its own if that is not found.

    It is not found for a cell that is longer than `WINDOW`, or whose hash an earlier, different cell has.
    """
    lengths, indices = spans.ends - spans.starts, np.arange(len(spans.starts))
    width = min(WINDOW, round_up(max(1, int(lengths.max())), 8))
    words = [
        word & _FIRST_BYTES.take(lengths - 8 * place, mode="clip")
        for place, word in enumerate(spans.windows(width).view("<u8").T)
    ]
    hashes = np.zeros(len(indices), np.uint64)
    for word in words:
        hashes = (hashes ^ word ^ (word >> 29)) * _HASH_FACTOR
    bits = len(indices).bit_length()
    slots, table = (hashes >> (64 - bits)).astype(np.intp), np.full(1 << bits, len(indices))
    np.minimum.at(table, slots, indices)
    firsts = table[slots]
    is_equal = (lengths <= width) & (lengths == lengths[firsts])
    for word in words:
        is_equal &= word == word[firsts]
    return np.where(is_equal, firsts, indices)
