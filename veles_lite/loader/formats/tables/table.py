"""`Table`, which holds named columns of cells from any kind of file, and its conversion from data frames."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from veles_lite.error import LoaderError
from veles_lite.loader.formats.dataset import usable_cores
from veles_lite.loader.formats.files import File
from veles_lite.loader.formats.tables import cells
from veles_lite.loader.formats.tables.cells import MISSING, normalise_text
from veles_lite.loader.formats.tables.plain_numbers import plain_numbers
from veles_lite.loader.formats.tables.text_column import (
    FEW_CELLS,
    SEPARATOR,
    Factors,
    TextColumn,
    factorize_texts,
)
from veles_lite.support.remedies import keyword, remedy
from veles_lite.support.spelling import nearest_hint
from veles_lite.support.text import quoted
from veles_lite.tasks.classes import are_whole

#: A column's type is judged from a sample of about this many cells.
_CELLS_EXAMINED = 200
#: With shorter columns, or with more threads, they would mostly wait for Python's lock.
_MIN_ROWS_FOR_THREADS, _MAX_THREADS = 1 << 15, 4
#: A column with more distinct values does not look like classes.
_MAX_CLASSES = 100
_OTHER_MARK = {".": ",", ",": "."}
#: What ``pandas.read_csv`` calls a first column without a name, which holds the row names.
_PANDAS_INDEX = "Unnamed: 0"
#: The limit for a table that is given as a list of dicts, as in a JSON request.
_MAX_CELLS_OF_ROWS = 1 << 24


class ColumnFault(NamedTuple):
    """Why a column cannot be used."""

    #: The first row that is too short to have the column, or None if the column's type is unreadable.
    row: int | None
    message: str


@dataclasses.dataclass
class Table:
    """Named columns of cells. It parses a column only when that is asked for, and caches the result."""

    #: What messages call the table, such as its path.
    who: str
    #: Each column as text, or as an array if the source types it as numbers.
    columns: dict[str, TextColumn | np.ndarray]
    #: The number that messages give for each row.
    rows: np.ndarray
    has_header: bool
    #: The columns without a name or any value. They matter only when columns are matched by position.
    blank: frozenset[str] = frozenset()
    #: The columns that have no name in the header.
    untitled: frozenset[str] = frozenset()
    #: The columns that the source declares categorical.
    categorical: frozenset[str] = frozenset()
    #: The columns that cannot be used, with the reason. Each is an error only if it is needed.
    faults: dict[str, ColumnFault] = dataclasses.field(default_factory=dict)
    #: The names of the classes 0, 1, ..., if the file gives them.
    label_names: list[str] | None = None
    delimiter: str | None = None
    decimal: str = "."
    #: The table's file, or None for a data frame.
    file: File | None = None
    #: The results of `numbers` that are already known, by column and unit.
    parsed: dataclasses.InitVar[Mapping[tuple[str, str], np.ndarray] | None] = None

    def __post_init__(self, parsed: Mapping[tuple[str, str], np.ndarray] | None) -> None:
        self.names = [name for name in self.columns if name not in self.blank]
        self._numbers = dict(parsed or {})
        #: The columns in which `numbers` has met the mark that is not `decimal`.
        self._with_other_mark: set[str] = set()
        self._factors: dict[str, Factors] = {}
        #: The results of `schema.read_dates`, by column and preferred format.
        self.dates: dict[tuple[str, str | None], tuple[np.ndarray, str]] = {}
        self._cell_types: dict[str, str | None] = {}
        self._units: dict[str, str] = {}

    def __len__(self) -> int:
        return len(self.rows)

    def find(self, column: str | int) -> str:
        """Return the exact name of a column that is given by its name, in any case, or by its index."""
        if isinstance(column, int) and -len(self.names) <= column < len(self.names):
            return self.names[column]
        name = normalise_text(str(column))
        if found := name if name in self.columns else self._by_folded_name.get(name.casefold()):
            return found
        raise LoaderError(f"{self.who} has no column {quoted(column)}. {nearest_hint(column, self.names)}")

    def has(self, name: str) -> bool:
        """Return whether there is a column `name`, in any case."""
        return name.casefold() in self._by_folded_name

    def where(self, index: int, name: str) -> str:
        """Return a cell's file, row and column, for a message."""
        column = f"column {quoted(name)}" if self.has_header and name not in self.untitled else name
        return f"{self.who}, row {self.rows[index]}, {column}"

    def require(self, name: str) -> None:
        """Raise `LoaderError` if the column cannot be used."""
        if name in self.faults:
            raise LoaderError(self.faults[name].message)

    def select_rows(self, kept: np.ndarray) -> Table:
        """Return the table with only the rows in which the mask `kept` is true."""
        columns = {
            name: column.take(kept) if isinstance(column, TextColumn) else column[kept]
            for name, column in self.columns.items()
        }
        rows = self.rows[kept]
        # A fault is forgotten if it concerns only rows after the last one that is kept.
        faults = {name: fault for name, fault in self.faults.items() if (fault.row or 0) <= rows[-1]}
        numbers = {key: values[kept] for key, values in self._numbers.items()}
        return dataclasses.replace(self, columns=columns, rows=rows, faults=faults, parsed=numbers)

    def with_missing(self, marks: Mapping[str, Sequence[str]]) -> Table:
        """Return the table with some cells emptied. `marks` has each column's values to remove, such as -999.

        A mark matches as text, and also as a number, so that -999.0 is found too.
        """
        emptied: dict[str, TextColumn | np.ndarray] = {}
        for name, column_marks in marks.items():
            values = [value for mark in column_marks if np.isfinite(value := cells.number(mark, "."))]
            is_gap = np.zeros(len(self), bool)
            if values and self.cell_type(name) == "number":
                is_gap = np.isin(self.numbers(name), values)
            if isinstance(column := self.columns[name], TextColumn):
                if (is_gap := is_gap | self.is_among(name, column_marks)).any():
                    emptied[name] = column.emptied(is_gap)
            elif is_gap.any():
                emptied[name] = np.where(is_gap, np.nan, column)
        if not emptied:
            return self
        numbers = {key: values for key, values in self._numbers.items() if key[0] not in emptied}
        return dataclasses.replace(self, columns=self.columns | emptied, parsed=numbers)

    def texts(self, name: str, rows: np.ndarray | slice | list[int] = slice(None)) -> list[str]:
        """Return the cells of a column as stripped text, by default in all rows."""
        if isinstance(column := self.columns[name], TextColumn):
            return column.texts(rows)
        texts = column[rows].astype(str).tolist()
        return ["" if text == "nan" else text.removesuffix(".0") for text in texts]

    def text(self, name: str, index: int) -> str:
        """Return one cell as stripped text."""
        return self.texts(name, [index])[0]

    def is_among(self, name: str, texts: Collection[str]) -> np.ndarray:
        """Return a mask of the rows in which a column's stripped cell is one of `texts`."""
        if not isinstance(column := self.columns[name], TextColumn):
            return np.isin(self.texts(name), list(texts))
        mask = np.ones(len(self), bool)
        if self.cell_type(name) == "number":  # This spares making a string of each distinct number.
            values = plain_numbers(column, ".")
            mask = ~np.isfinite(values) | np.isin(values, [cells.number(text, ".") for text in texts])
        distinct, codes = column.take(mask).factorize()
        mask[mask] = np.array([text in texts for text in distinct], bool)[codes]
        return mask

    def factorize(self, name: str) -> Factors:
        """Factorise a column. The texts are in the order of their first appearance."""
        if name in self._factors:
            return self._factors[name]
        column = self.columns[name]
        raw = column.factorize() if isinstance(column, TextColumn) else factorize_texts(self.texts(name))
        texts, codes = factorize_texts(list(map(normalise_text, raw.texts)))
        factors = Factors(texts, raw.codes if len(texts) == len(raw.texts) else codes[raw.codes])
        if 2 * len(texts) <= len(self):  # The strings of IDs or of free text would take much memory.
            self._factors[name] = factors
        return factors

    def numbers(self, name: str, unit: str | None = None) -> np.ndarray:
        """Parse a column as numbers in `unit`, which is by default the column's commonest unit.

        Missing cells become NaN, and invalid ones infinity.
        """
        unit = self.unit(name) if unit is None else unit
        if (name, unit) not in self._numbers:
            self._numbers[name, unit] = self._parse(name, unit)
        return self._numbers[name, unit]

    def numbers_of(self, names: Sequence[str]) -> list[np.ndarray]:
        """Return the `numbers` of several columns. Long ones are parsed on several cores."""
        if len(self) < _MIN_ROWS_FOR_THREADS:
            return list(map(self.numbers, names))
        with ThreadPoolExecutor(min(_MAX_THREADS, usable_cores())) as pool:
            return list(pool.map(self.numbers, names))

    def cell_type(self, name: str) -> str | None:
        """Return what most cells of a column hold, in the terms of `cells.cell_type`."""
        if name not in self._cell_types:
            self._cell_types[name], self._units[name] = self._infer_type_and_unit(name)
        return self._cell_types[name]

    def unit(self, name: str) -> str:
        """Return the commonest unit beside a column's numbers, or ""."""
        return self._units[name] if self.cell_type(name) == "number" else ""

    def holds_integers(self, name: str) -> bool:
        """Return whether a column holds a whole number in every row."""
        return self.cell_type(name) == "number" and are_whole(self.numbers(name))

    def holds_classes(self, name: str) -> bool:
        """Return whether a column holds a few words or whole numbers that repeat."""
        if not (self.cell_type(name) == "words" or self.holds_integers(name)):
            return False
        return 1 < len(self.factorize(name).texts) <= min(_MAX_CLASSES, len(self) / 2)

    def infer_decimal_mark(self, names: Iterable[str], default: str | None = None) -> None:
        """Set `decimal` from the numbers in these columns, or raise if they are all ambiguous, like 1.200.

        `default` is the decimal mark of a table that is known to be written in the same way.
        """
        self.decimal = default or ("," if self.delimiter == ";" else ".")
        self._numbers.clear()
        names = [name for name in names if self.cell_type(name) == "number"]
        self.numbers_of(names)
        candidates = [name for name in names if name in self._with_other_mark]
        suspect = next(self._numbers_containing(candidates, _OTHER_MARK[self.decimal]), None)
        if suspect is None:  # The other mark does not occur.
            return
        for *_, digits in self._numbers_containing(names, ".,"):
            marks = [mark for mark in ".," if cells.number(digits, mark) != np.inf]
            if len(marks) == 1:  # Only one mark makes this number valid, which settles it.
                self.decimal = marks[0]
                self._numbers.clear()
                return
        if default is None:
            name, index, digits = suspect
            terms = keyword("decimal", "."), keyword("decimal", ",")
            advice = remedy("Set {} or {}.", *terms, otherwise="Write it without a thousands separator.")
            raise LoaderError(
                f"{self.where(index, name)}: {digits!r} may have decimals or thousands. {advice}"
            )

    @functools.cached_property
    def _by_folded_name(self) -> dict[str, str]:
        return {name.casefold(): name for name in reversed(self.names)}

    def _numbers_containing(self, names: list[str], marks: str) -> Iterator[tuple[str, int, str]]:
        """Yield the column, the row index and the digits of each number that contains one of `marks`."""
        for name in names:
            if not isinstance(column := self.columns[name], TextColumn):
                continue
            for chunk in column.chunks():
                texts, codes = column.take(chunk).factorize()
                for code, text in enumerate(texts):
                    digits = any(mark in text for mark in marks) and cells.split_unit(text)[0]
                    if digits and cells.is_number(digits):
                        yield name, chunk.start + int((codes == code).argmax()), digits

    def _infer_type_and_unit(self, name: str) -> tuple[str | None, str]:
        """Return the type of most of a column's cells, and their unit, judged from a sample."""
        if not isinstance(column := self.columns[name], TextColumn):
            return "number", ""
        step = len(self) // _CELLS_EXAMINED + 1
        sample = [text for text in column.texts(slice(None, None, step)) if text not in MISSING]
        if step > 1 and len(sample) < _CELLS_EXAMINED / 2:  # A sparse column needs a closer look.
            texts, codes = column.factorize()
            filled = codes[np.array([text not in MISSING for text in texts])[codes]]
            sample = [texts[code] for code in filled[:: len(filled) // _CELLS_EXAMINED + 1]]
        if sample and cells.are_plain_numbers(sample):
            return "number", ""
        kinds = Counter(filter(None, map(cells.cell_types(sample).get, sample)))
        kind = next((kind for kind, count in kinds.items() if 2 * count > kinds.total()), "words")
        if kind != "number" or all(map(cells.is_number, sample)):
            return (kind if sample else None), ""
        units = Counter(cells.split_unit(text)[1] for text in sample if not cells.is_missing_number(text))
        return kind, units.most_common(1)[0][0]

    def _parse(self, name: str, unit: str) -> np.ndarray:
        if not isinstance(column := self.columns[name], TextColumn):
            return column.astype(float)
        if len(self) < FEW_CELLS:
            return self._parse_each(name, column.texts(), unit)
        values = np.full(len(self), np.inf) if unit else plain_numbers(column, self.decimal)
        if (is_left := np.isinf(values)).any():
            texts, codes = column.take(is_left).factorize()
            values[is_left] = self._parse_each(name, texts, unit)[codes]
        return values

    def _parse_each(self, name: str, texts: list[str], unit: str) -> np.ndarray:
        """Parse some cells of the column `name` one by one."""
        if _OTHER_MARK[self.decimal] in "".join(texts):
            self._with_other_mark.add(name)
        elif not unit and cells.are_plain_numbers(texts):
            return np.array([float(text.replace(",", ".")) for text in texts])
        return np.array([cells.number(text, self.decimal, unit) for text in texts])


def refuse_duplicate_names(names: Iterable[str], who: object) -> None:
    """Raise `LoaderError` if two columns have the same name."""
    for name, count in Counter(names).items():
        if count > 1:
            raise LoaderError(f"{who} has {count} columns named {quoted(name)}. Rename all but one.")


def is_frame(value: object) -> bool:
    """Return whether `value` is a data frame: any object that has ``columns`` and gives each by its name."""
    return hasattr(value, "columns") and hasattr(value, "__getitem__")


def is_frame_row(value: object) -> bool:
    """Return whether `value` is one row of a pandas data frame."""
    return hasattr(value, "to_frame") and all(isinstance(name, str) for name in getattr(value, "index", [0]))


def frame_table(frame: Any, who: str, extra_columns: Mapping[str, ArrayLike] | None = None) -> Table:
    """Make a `Table` of a data frame or a 2-D array, with any `extra_columns` at the end.

    Its rows count from 0.
    """
    if is_frame(frame):
        keys = list(frame.columns)
        given = [(normalise_text(str(key)) or f"column {n}", frame[key]) for n, key in enumerate(keys, 1)]
    elif np.ndim(frame) == 2:
        given, keys = [(f"column {n}", column) for n, column in enumerate(np.asarray(frame).T, 1)], []
    else:
        raise LoaderError(f"{who} must have rows and columns, like the training table.")
    given += (extra_columns or {}).items()
    refuse_duplicate_names((name for name, _ in given), who)
    if not (given and len(frame)):
        raise LoaderError(f"{who} is empty.")
    return Table(
        who,
        {name: _stored_column(column) for name, column in given},
        np.arange(len(frame)),
        has_header=bool(keys),
        untitled=frozenset({given[0][0]} & {_PANDAS_INDEX}),
        categorical=frozenset(
            name for name, column in given if str(getattr(column, "dtype", "")) == "category"
        ),
    )


def rows_table(rows: Sequence[Mapping[str, Any]], who: str, numeric: Collection[str] = ()) -> Table:
    """Make a `Table` of a list of dicts. A key that a row lacks is a missing value.

    The columns `numeric` will be read as plain numbers, so their numbers need not become text first.
    """
    names = {name: normalise_text(name) for name in dict.fromkeys(itertools.chain.from_iterable(rows))}
    if len(names) * len(rows) > _MAX_CELLS_OF_ROWS:
        raise LoaderError(f"{who} has more than the limit of {_MAX_CELLS_OF_ROWS:,} cells.")
    refuse_duplicate_names(names.values(), who)
    columns = {
        title: _column_of_values([row.get(name) for row in rows], title in numeric)
        for name, title in names.items()
    }
    return Table(who, columns, np.arange(len(rows)), has_header=True)


def _column_of_values(values: list[Any], is_numeric: bool) -> TextColumn | np.ndarray:
    if is_numeric and set(map(type, values)) <= {int, float, type(None)}:
        with contextlib.suppress(OverflowError):  # As text, a huge integer is refused with its row.
            return np.array(values, float)
    return TextColumn.of(map(_cell_text, values))


def _stored_column(column: ArrayLike) -> TextColumn | np.ndarray:
    """Return a data frame's column as `Table.columns` holds it: an array of numbers, or text."""
    values = np.asarray(column)
    if values.dtype.kind in "uif":
        return values
    values = values.astype(str) if values.dtype.kind in "MS" else values
    return TextColumn.of(map(_cell_text, values.tolist()))


def _cell_text(value: object) -> str:
    """Return a value as the text of a cell, which is empty if the value is missing."""
    if isinstance(value, str):
        return value.replace(SEPARATOR, " ")
    return "" if value is None or str(value) in MISSING else str(value).replace(SEPARATOR, " ")
