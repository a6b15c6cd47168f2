"""Named columns of cells, whether they come from a file or from a data frame."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

from veles_lite._support.spelling import nearest_hint
from veles_lite.error import LoaderError
from veles_lite.loader._findings import quoted
from veles_lite.loader.formats.tables import cells
from veles_lite.loader.formats.tables.cells import PADDING, plain

#: Between the cells of a column. One long string takes a tenth of the memory of many short ones.
JOINT = "\0"
_CELLS_EXAMINED, _SHORT_STEP = 200, 100
_BARE_NUMBERS = {mark: re.compile(rf"[-+\deE{mark}{JOINT}]*", re.ASCII) for mark in ".,"}
_NEXT_CELL = re.compile(f"{JOINT}([^{JOINT}]*)")


@dataclasses.dataclass
class Table:
    who: str
    #: The cells joined by `JOINT`, or the numbers of a data frame.
    columns: dict[str, str | np.ndarray]
    #: What the user calls each row.
    rows: np.ndarray
    has_header: bool
    #: Columns that have neither a name nor a value. They count only where columns go by their places.
    blank: frozenset[str] = frozenset()
    #: Columns for which the header has no name.
    untitled: frozenset[str] = frozenset()
    #: Columns that a data frame declares to be categories.
    categorical: frozenset[str] = frozenset()
    #: For each column that some row is too short to reach, what to say if it is used.
    faults: dict[str, str] = dataclasses.field(default_factory=dict)
    #: Names of the labels 0, 1, ..., if the file gives them.
    label_names: list[str] | None = None
    delimiter: str | None = None
    decimal: str = "."

    def __post_init__(self) -> None:
        self.names = [name for name in self.columns if name not in self.blank]
        self._numbers: dict[tuple[str, str], np.ndarray] = {}
        self._forms: dict[str, tuple[str | None, str]] = {}

    def __len__(self) -> int:
        return len(self.rows)

    def find(self, column: str | int) -> str:
        """The name of the column that a user means by a name, or by a place from 0."""
        if isinstance(column, int) and -len(self.names) <= column < len(self.names):
            return self.names[column]
        name = plain(str(column))
        if found := name if name in self.columns else self._by_folded_name.get(name.casefold()):
            return found
        raise LoaderError(f"{self.who} has no column {quoted(column)}. {nearest_hint(column, self.names)}")

    def where(self, index: int, name: str) -> str:
        column = f"column {quoted(name)}" if self.has_header and name not in self.untitled else name
        return f"{self.who}, row {self.rows[index]}, {column}"

    def require(self, name: str) -> None:
        if name in self.faults:
            raise LoaderError(self.faults[name])

    def only(self, kept: np.ndarray) -> Table:
        """The table with the rows of a mask."""
        mask = kept.tolist()
        columns = {
            name: JOINT.join(itertools.compress(held.split(JOINT), mask))
            if isinstance(held, str)
            else held[kept]
            for name, held in self.columns.items()
        }
        return dataclasses.replace(self, columns=columns, rows=self.rows[kept])

    def texts(self, name: str) -> list[str]:
        held = self.columns[name]
        if isinstance(held, str):
            texts, is_padded = held.split(JOINT), any(space in held for space in PADDING)
            return [text.strip(PADDING) for text in texts] if is_padded else texts
        return [text.removesuffix(".0") for text in held.astype(str).tolist()]

    def factors(self, name: str) -> tuple[list[str], np.ndarray]:
        """A column's different texts in the order in which they appear, and each row's place among them."""
        texts, distinct = self.texts(name), dict[str, int]()
        places = {text: distinct.setdefault(plain(text), len(distinct)) for text in dict.fromkeys(texts)}
        return list(distinct), np.fromiter(map(places.__getitem__, texts), np.intp, len(texts))

    def numbers(self, name: str, unit: str = "") -> np.ndarray:
        """As `cells.number` reads them: NaN for a gap, and infinity for what is no number."""
        if (name, unit) not in self._numbers:
            self._numbers[name, unit] = self._parse(name, unit)
        return self._numbers[name, unit]

    def form(self, name: str) -> tuple[str | None, str]:
        """The `cells.form_of` most of a column's cells, and the usual unit of its numbers."""
        if name not in self._forms:
            self._forms[name] = self._find_form(name)
        return self._forms[name]

    def settle_decimal(self, names: Iterable[str], usual: str | None = None) -> None:
        """Find the decimal mark of these columns. `usual` is that of a table known to be written alike."""
        self.decimal = usual or ("," if self.delimiter == ";" else ".")
        other, names = ",."[self.decimal == ","], list(names)
        suspect = next(self._marked_numbers(names, other), None)
        if suspect is None:  # Only the mark that goes with the delimiter appears.
            return
        for *_, digits in self._marked_numbers(names, ".,"):
            marks = [mark for mark in ".," if cells.number(digits, mark) != np.inf]
            if len(marks) == 1:
                self.decimal = marks[0]
                self._numbers.clear()
                return
        if usual is None:
            name, index, digits = suspect
            raise LoaderError(
                f"{self.where(index, name)}: {digits!r} may have decimals or thousands. "
                'Set decimal="." or decimal=",".'
            )

    @functools.cached_property
    def _by_folded_name(self) -> dict[str, str]:
        return {name.casefold(): name for name in reversed(self.names)}

    def _marked_numbers(self, names: list[str], marks: str) -> Iterator[tuple[str, int, str]]:
        for name in names:
            held = self.columns[name]
            if (
                isinstance(held, str)
                and any(mark in held for mark in marks)
                and self.form(name)[0] == "number"
            ):
                for index, text in enumerate(self.texts(name)):
                    digits = any(mark in text for mark in marks) and cells.without_unit(text)[0]
                    if digits and cells.is_number(digits):
                        yield name, index, digits

    def _find_form(self, name: str) -> tuple[str | None, str]:
        if not isinstance(held := self.columns[name], str):
            return "number", ""
        some = [text for text in _some_cells(held) if text not in cells.GAPS]
        if len(some) < min(len(self), _CELLS_EXAMINED / 2):  # A sparse column needs a closer look.
            filled = [text for text in self.texts(name) if text not in cells.GAPS]
            some = filled[:: len(filled) // _CELLS_EXAMINED + 1]
        forms = Counter(filter(None, map(cells.form_of, some)))
        form = next((form for form, count in forms.items() if 2 * count > forms.total()), "words")
        if form != "number" or all(map(cells.is_number, some)):
            return (form if some else None), ""
        units = Counter(cells.without_unit(text)[1] for text in some if not cells.lacks_value(text))
        return form, units.most_common(1)[0][0]

    def _parse(self, name: str, unit: str) -> np.ndarray:
        if not isinstance(held := self.columns[name], str):
            return held.astype(float)
        if not unit and _BARE_NUMBERS[self.decimal].fullmatch(held.replace("NA", "")):
            texts = held.replace(",", ".").replace("NA", "nan").split(JOINT)
            with contextlib.suppress(ValueError):  # The quick way, for numbers as programs write them.
                return np.array([float(text or "nan") for text in texts])
        texts = self.texts(name)
        values = {text: cells.number(text, self.decimal, unit) for text in set(texts)}
        return np.fromiter(map(values.__getitem__, texts), float, len(self))


def _some_cells(joined: str) -> list[str]:
    """Cells from all over a column, without taking it apart."""
    step = len(joined) // _CELLS_EXAMINED
    if step < _SHORT_STEP:
        texts = joined.split(JOINT)
        return [text.strip(PADDING) for text in texts[:: len(texts) // _CELLS_EXAMINED + 1]]
    found = (_NEXT_CELL.search(joined, start) for start in range(0, len(joined), step))
    return [match[1].strip(PADDING) for match in found if match]
