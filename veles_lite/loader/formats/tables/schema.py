"""A table's schema: the kind of each column, what is fitted to it, and how its cells are encoded."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from veles_lite.error import LoaderError
from veles_lite.loader.findings import Findings
from veles_lite.loader.formats.dataset import ArraySamples, Samples
from veles_lite.loader.formats.tables import cells
from veles_lite.loader.formats.tables.cells import MISSING
from veles_lite.loader.formats.tables.table import Table
from veles_lite.loader.formats.tables.text_column import Factors
from veles_lite.support.remedies import keyword, remedy
from veles_lite.support.text import counted, listed, quoted

if TYPE_CHECKING:
    from veles_lite.loader.formats.tables import TableFormat

#: The limit for the number of values in all samples of a table.
MAX_CELLS = 1 << 29
#: Samples are filled column by column in blocks of this many rows, which stay in the cache meanwhile.
_ROWS_AT_ONCE = 1 << 13
#: The cycles, in days, whose sine and cosine are inputs for each kind of date.
_YEAR = {"year": 365.2425}
_CYCLES = {"month": _YEAR, "date": _YEAR | {"week": 7}, "time": _YEAR | {"week": 7, "day": 1}}
#: How far outside the training range a value draws a warning, and an error, in widths of that range.
_WARNING_DISTANCE, _ERROR_DISTANCE = 100, 1e12
#: A parsed column: its numbers or days since 1970 with NaN where missing, its categories, or None if unused.
Cells = np.ndarray | Factors | None
#: A text column keeps only this many of its commonest categories, unless it is in ``categorical_columns``.
MAX_INFERRED_CATEGORIES = 100


@dataclasses.dataclass(frozen=True)
class Column:
    """One column of the training table, with the values that were fitted to it."""

    name: str
    #: "number", "category", "month", "date", or "time" for a date with a time of day. A numeric "constant" or
    #: "id" column is replaced by the constant `fill`, so that the other columns keep their positions. A
    #: numeric column that leaks the label has the kind "id" too.
    kind: str
    #: The categories of the one-hot encoding. The empty string stands for a missing value.
    categories: list[str] | None = None
    #: The value that replaces a missing one.
    fill: float | None = None
    #: Whether an extra input is 1 where the value was missing.
    flagged: bool = False
    #: The unit beside each number, such as "$", or the format of the dates.
    unit: str = ""
    #: The smallest and the largest value in training.
    range: Sequence[float] | None = None

    @property
    def is_read(self) -> bool:
        """Whether the column's cells are used at all."""
        return self.kind not in ("constant", "id")

    @property
    def width(self) -> int:
        """The number of values that the column adds to a sample."""
        if self.categories is not None:
            return len(self.categories)
        waves = 2 * len(_CYCLES.get(self.kind, ()))  # Each cycle has a sine and a cosine.
        return 1 + waves + int(self.flagged)

    def inputs(self) -> list[str]:
        """Return the names of the values that the column adds to a sample."""
        if self.categories is not None:
            return [f"{self.name}={category}" for category in self.categories]
        parts = [f"{wave} of {cycle}" for cycle in _CYCLES.get(self.kind, ()) for wave in ("sin", "cos")]
        if self.flagged:
            parts.append("is missing")
        return [self.name, *(f"{self.name}: {part}" for part in parts)]


def columns_to_stored(columns: Sequence[Column]) -> dict[str, Any]:
    """Return the columns as entries of a stored reader. `columns_from_stored` restores them."""
    rest = [field for field in dataclasses.fields(Column)[1:] if field.name != "categories"]
    return {
        "columns": [column.name for column in columns],
        "categories": [column.categories for column in columns],
        "schema": [
            {f.name: value for f in rest if (value := getattr(column, f.name)) != f.default}
            for column in columns
        ],
    }


def columns_from_stored(reader: Mapping[str, Any]) -> list[Column]:
    """Restore the columns of a stored reader.

    The reader of an old snapshot has no entry ``"schema"``. Its columns are all numbers or categories.
    """
    names, categories = reader["columns"], reader["categories"]
    schema = reader.get("schema") or [
        {"kind": "number" if known is None else "category"} for known in categories
    ]
    return [
        Column(name, categories=known, **rest)
        for name, known, rest in zip(names, categories, schema, strict=True)
    ]


def parse(
    table: Table,
    columns: Sequence[Column],
    names: Mapping[str, str],
    date_format: str | None,
    findings: Findings,
) -> list[Cells]:
    """Parse and check the cells of each column. `names` maps the schema's column names to the table's."""
    parsed: list[Cells] = []
    for column in columns:
        if not column.is_read:
            parsed.append(None)
        elif column.categories is not None:
            parsed.append(_parse_categories(table, names[column.name], column, findings))
        else:
            parsed.append(_parse_values(table, names[column.name], column, date_format, findings))
    return parsed


def encode(columns: Sequence[Column], parsed: Sequence[Cells], count: int, who: str) -> np.ndarray:
    """Encode the `parsed` columns of `count` rows as float64 samples."""
    if count * (width := sum(column.width for column in columns)) > MAX_CELLS:
        raise LoaderError(f"{who} would give more than the limit of {MAX_CELLS:,} values.")
    samples, places = np.zeros((count, width)), spans(columns)
    # The appended -1 is what the code -1, which means no category, looks up.
    categories = [
        np.append(category_indices(each.texts, column), -1) if isinstance(each, Factors) else None
        for column, each in zip(columns, parsed, strict=True)
    ]
    for start in range(0, count, _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        block = samples[rows]
        for column, parsed_cells, span, known in zip(columns, parsed, places, categories, strict=True):
            if parsed_cells is None:
                block[:, span] = column.fill
            elif isinstance(parsed_cells, Factors):
                assert known is not None
                indices = known[parsed_cells.codes[rows]]
                block[np.arange(len(block)), span.start + np.maximum(indices, 0)] = indices >= 0
            else:
                for index, values in enumerate(_with_cycles_and_flag(column, parsed_cells[rows]), span.start):
                    block[:, index] = values
    return samples


def spans(columns: Sequence[Column]) -> list[slice]:
    """Return the slice of a sample that each column fills."""
    ends = itertools.accumulate(column.width for column in columns)
    return [slice(end - column.width, end) for column, end in zip(columns, ends, strict=True)]


def category_indices(texts: Sequence[str], column: Column) -> np.ndarray:
    """Return the index of each text among the column's categories, or -1 if it is unknown."""
    known = {category: index for index, category in enumerate(column.categories or ())}
    alike = {_spelling_key(category): index for category, index in reversed(known.items())}
    return np.array([known[text] if text in known else alike.get(_spelling_key(text), -1) for text in texts])


def _parse_categories(table: Table, name: str, column: Column, findings: Findings) -> Factors:
    """Parse a categorical column, and warn of categories that training did not have."""
    table.require(name)
    texts, codes = factors = table.factorize(name)
    if (is_unseen := category_indices(texts, column) < 0).any():
        unseen, rows = list(map(quoted, itertools.compress(texts, is_unseen))), is_unseen[codes]
        findings.add_warning(
            f"{table.where(int(rows.argmax()), name)}: training had no category {listed(unseen)}. "
            f"That counts as none of the known ones, in {counted(int(rows.sum()), 'row')}."
        )
    return factors


def _spelling_key(text: str) -> object:
    """Return a key that is equal for all spellings of a category, such as TRUE and True, or 1.0 and 1."""
    if text in cells.MISSING:
        return ""
    value = cells.number(text, ".")
    return value if abs(value) < 2**53 else text.casefold()  # Floats cannot tell larger numbers apart.


def _parse_values(
    table: Table, name: str, column: Column, date_format: str | None, findings: Findings
) -> np.ndarray:
    """Parse a column into numbers or days since 1970, with NaN where the value is missing."""
    table.require(name)
    if column.kind == "number":
        values = table.numbers(name, column.unit)
    else:
        values, _ = read_dates(table, name, date_format or column.unit)
    if (is_invalid := np.isinf(values)).any():  # Infinity marks a cell that did not parse.
        refuse_cell(table, name, int(is_invalid.argmax()), column)
    if not column.flagged and (gaps := np.isnan(values)).any():
        where = table.where(int(gaps.argmax()), name)
        if column.fill is None:
            raise LoaderError(f"{where}: the value is missing. Fill it in, or remove the row.")
        findings.add_warning(
            f"{where}: the value is missing, which it never was in training. "
            f"The training median stands in for it, in {counted(int(gaps.sum()), 'row')}."
        )
    if column.range is not None:
        _check_range(table, name, values, column.range, findings)
    return values


def _check_range(
    table: Table, name: str, values: np.ndarray, ends: Sequence[float], findings: Findings
) -> None:
    """Warn of a value far outside the training range `ends`, and refuse an absurd one."""
    low, high = ends
    if not ((values < low).any() or (values > high).any()):
        return
    with np.errstate(over="ignore", invalid="ignore"):
        beyond = np.nan_to_num(np.maximum(low - values, values - high) / (high - low or abs(high) or 1))
    if beyond[index := int(beyond.argmax())] > _WARNING_DISTANCE:
        where = table.where(index, name)
        fault = f"{where}: {values[index]:g} is far outside the training range, {low:g} to {high:g}."
        if beyond[index] > _ERROR_DISTANCE:
            raise LoaderError(f"{fault} Correct it, or leave the cell empty.")
        findings.add_warning(fault)


def _with_cycles_and_flag(column: Column, values: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the inputs of a numeric column: its filled values, any sines and cosines, and any flag."""
    gaps = np.isnan(values)
    if gaps.any():
        values = np.where(gaps, column.fill or 0, values)
    yield values
    for days in _CYCLES.get(column.kind, {}).values():
        angles = values % days * (2 * math.pi / days)
        yield from (np.sin(angles), np.cos(angles))
    if column.flagged:
        yield gaps


def read_dates(table: Table, name: str, preferred: str | None) -> tuple[np.ndarray, str]:
    """Parse a column into days since 1970, and return them with the date format that fits best.

    The format `preferred` wins a tie. Any other tie that changes a date, such as 01/02/2024, is an error.
    """
    if (name, preferred) not in table.dates:
        days, best = _parse_dates(table, name, preferred)
        table.dates[name, preferred] = table.dates[name, best] = days, best
    return table.dates[name, preferred]


def _parse_dates(table: Table, name: str, preferred: str | None) -> tuple[np.ndarray, str]:
    texts, codes = table.factorize(name)
    days, times = zip(*map(cells.split_date_and_time, texts), strict=True)
    distinct = list(dict.fromkeys(days))
    # A format is tried on all dates only if it fits one of a few.
    sample = distinct[:: len(distinct) // 5 + 1]
    formats = ([preferred] if preferred else []) + [
        each
        for each in cells.DATE_FORMATS
        if any(math.isfinite(cells.day_number(day, each)) for day in sample)
    ]
    days_by_format = {
        str(each): [cells.day_number(day, str(each)) for day in distinct]
        for each in formats or cells.DATE_FORMATS[:1]
    }
    best, *others = sorted(days_by_format, key=lambda each: days_by_format[each].count(math.inf))
    if others and best != preferred:
        other = others[0]
        differs = np.nan_to_num(days_by_format[other]) != np.nan_to_num(days_by_format[best])
        if math.inf not in days_by_format[other] and differs.any():
            day = distinct[differs.argmax()]
            where = table.where(int((codes == days.index(day)).argmax()), name)
            terms = keyword("date_format", best), keyword("date_format", other)
            advice = remedy("Set {} or {}.", *terms, otherwise="Write dates as 2024-01-31.")
            raise LoaderError(f"{where}: {quoted(day)} may begin with the day or the month. {advice}")
    numbers = dict(zip(distinct, days_by_format[best], strict=True))
    return (np.array([numbers[day] for day in days], float) + times)[codes], best


def refuse_cell(table: Table, name: str, index: int, column: Column, advice: str = "") -> NoReturn:
    """Raise the `LoaderError` for a cell that does not fit its column."""
    cell = table.text(name, index)
    if column.kind != "number":
        fault = "is not a date like the others"
    elif cells.split_unit(cell)[1] == column.unit and cells.cell_type(cell) == "number":
        fault, advice = "is too large, or has another decimal mark", ""
    else:
        fault = f"is not a number in {column.unit}" if column.unit else "is not a number"
    raise LoaderError(f"{table.where(index, name)}: {quoted(cell)} {fault}. {advice}")


def fit_column(column: Column, parsed_cells: Cells) -> Column:
    """Return `column` with its categories, or its median, range and flag, fitted to `parsed_cells`."""
    if parsed_cells is None:
        return column
    if isinstance(parsed_cells, Factors):
        declared = set(column.categories or ())
        counts = category_counts(parsed_cells, declared)
        most = max(MAX_INFERRED_CATEGORIES, len(declared))
        commonest = sorted(counts, key=lambda text: (-counts[text], text))[:most]
        return dataclasses.replace(column, categories=sorted(commonest))
    known = parsed_cells[~np.isnan(parsed_cells)]
    if not len(known):
        return dataclasses.replace(column, fill=0.0, flagged=True, range=None)
    ends = [float(known.min()), float(known.max())] if column.kind == "number" else None
    known.partition(len(known) // 2)
    median = float(known[len(known) // 2])
    return dataclasses.replace(column, fill=median, flagged=len(known) < len(parsed_cells), range=ends)


def category_counts(parsed_cells: Factors, declared: set[str]) -> Counter[str]:
    """Count each category. All spellings of a missing value count as "", except those in `declared`."""
    counts = Counter[str]()
    for text, count in zip(parsed_cells.texts, np.bincount(parsed_cells.codes).tolist(), strict=False):
        if count:
            counts["" if text in MISSING and text not in declared else text] += count
    return counts


class Refit:
    """A table's `Dataset.refit`, which fits the columns to the training rows alone once the split is known.

    `parts` has the samples and the parsed cells of each table, the training table last. `keeps_inputs` keeps
    the categories and flags unchanged. An autoencoder needs that, since its inputs are also its targets.
    """

    def __init__(
        self,
        reader: TableFormat,
        parts: Sequence[tuple[np.ndarray, Sequence[Cells]]],
        who: str,
        keeps_inputs: bool = False,
    ) -> None:
        self._reader, self._who, self._keeps_inputs = reader, who, keeps_inputs
        self.samples = ArraySamples([samples for samples, _ in parts])
        self._counts = [len(samples) for samples, _ in parts]
        starts = [span.start for span in spans(reader.columns)]
        # A column without missing values is a view of the samples, which saves memory.
        self._cells = [
            [
                samples[:, start] if _is_complete(parsed_cells) else parsed_cells
                for parsed_cells, start in zip(parsed, starts, strict=True)
            ]
            for samples, parsed in parts
        ]

    def __call__(self, numbers: np.ndarray) -> tuple[Samples, TableFormat]:
        """Fit to the samples with these `numbers`, and return all samples encoded anew, with their reader."""
        rows = np.sort(numbers) - sum(self._counts[:-1])  # These count from the start of the training table.
        columns, has_changed = [], False
        for old, *parsed in zip(self._reader.columns, *self._cells, strict=True):
            new = fit_column(old, _select_rows(parsed[-1], rows))
            if self._keeps_inputs:
                new = dataclasses.replace(new, categories=old.categories, flagged=old.flagged)
            has_changed |= (new.categories, new.flagged) != (old.categories, old.flagged)
            has_changed |= new.fill != old.fill and not all(map(_is_complete, parsed))
            columns.append(new)
        reader = dataclasses.replace(self._reader, columns=columns)
        if not has_changed:
            return self.samples, reader
        parts = zip(self._cells, self._counts, strict=True)
        return ArraySamples([encode(columns, parsed, count, self._who) for parsed, count in parts]), reader


def decode(reader: TableFormat, samples: np.ndarray) -> list[Cells]:
    """Recover the parsed cells from encoded samples, which are all that a pack stores."""
    parsed: list[Cells] = []
    for column, span in zip(reader.columns, spans(reader.columns), strict=True):
        inputs = samples[:, span]
        if not column.is_read:
            parsed.append(None)
        elif column.categories is not None:
            parsed.append(Factors(column.categories, np.where(inputs.any(1), inputs.argmax(1), -1)))
        else:
            parsed.append(
                np.where(inputs[:, -1] == 1, np.nan, inputs[:, 0]) if column.flagged else inputs[:, 0]
            )
    return parsed


def _is_complete(parsed_cells: Cells) -> bool:
    """Return whether `parsed_cells` is a numeric column without missing values."""
    return isinstance(parsed_cells, np.ndarray) and not np.isnan(parsed_cells).any()


def _select_rows(parsed_cells: Cells, rows: np.ndarray) -> Cells:
    """Return the cells of these rows, leaving out those in no category."""
    if isinstance(parsed_cells, Factors):
        codes = parsed_cells.codes[rows]
        return Factors(parsed_cells.texts, codes[codes >= 0])
    return None if parsed_cells is None else parsed_cells[rows]
