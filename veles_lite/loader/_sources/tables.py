"""Tables as samples: columns of numbers, one-hot columns of categories, and a column of labels."""

from __future__ import annotations

import array
import dataclasses
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from veles_lite._support.spelling import nearest_hint
from veles_lite.error import LoaderError
from veles_lite.loader._sources.dataset import PARTS, ArraySamples, Dataset
from veles_lite.loader._sources.options import Options
from veles_lite.loader._sources.sheet import Sheet, is_number, number, plain

TABLE_SUFFIXES = tuple(f".{name}{gz}" for name in ("csv", "tsv", "tab", "txt", "data") for gz in ("", ".gz"))
MOST_CATEGORIES = 1000
MOST_CELLS = 1 << 29
_MISSING = {"na", "n/a", "#n/a", "nan", "null", "?"}
_UNGROUPED = {mark: re.compile(rf"[-+\deE{mark}\t]*", re.ASCII) for mark in ".,"}


class _BadCell(Exception):
    """Arguments: the row, the place and the cell."""


@dataclasses.dataclass
class _Cells:
    """A sheet's numbers under one decimal mark, and the text of its other columns."""

    decimal: str
    rows: list[int]
    numbers: np.ndarray
    texts: dict[int, list[str]]
    #: The first cell with a point, and the first with a comma, as (row, place, cell).
    marked: dict[str, tuple[int, int, str]]


def _parse(sheet: Sheet, numeric: list[int], textual: list[int], decimal: str) -> _Cells:
    found = _Cells(decimal, [], np.empty(0), {place: [] for place in textual}, {})
    values = array.array("d")
    for row, cells in sheet.rows():
        found.rows.append(row)
        for place, texts in found.texts.items():
            texts.append(plain(cells[place]))
        joined = "\t".join([cells[place] for place in numeric])
        for mark in ".,":
            if mark not in found.marked and mark in joined:
                found.marked[mark] = next((row, p, cells[p]) for p in numeric if mark in cells[p])
        try:
            is_plain = _UNGROUPED[decimal].fullmatch(joined)
            parsed: list[Any] = list(map(float, joined.replace(",", ".").split("\t"))) if is_plain else []
        except ValueError:
            parsed = []
        if len(parsed) != len(numeric) or not math.isfinite(sum(parsed)):
            parsed = [number(cells[place], decimal) for place in numeric]
            for place, value in zip(numeric, parsed, strict=True):
                if value is None or not math.isfinite(value):
                    raise _BadCell(row, place, cells[place])
        values.extend(parsed)
    found.numbers = np.array(values).reshape(len(found.rows), len(numeric))
    return found


def _read_cells(sheet: Sheet, numeric: list[int], textual: list[int], decimal: str | None) -> _Cells:
    """Read the sheet under the one decimal mark that fits all of its numbers."""
    readings, faults = [], []
    for mark in decimal or (",." if sheet.delimiter == ";" else ".,"):
        try:
            readings.append(_parse(sheet, numeric, textual, mark))
        except _BadCell as fault:
            faults.append(fault.args)
            continue
        if set(readings[0].marked) <= {readings[0].decimal}:  # The mark that goes with the delimiter.
            break
    if len(readings) == 1:
        return readings[0]
    if readings:
        row, place, cell = min(readings[0].marked.values())
        raise LoaderError(
            f"{sheet.where(row, place)}: {cell!r} may have decimals or thousands. "
            'Set decimal="." or decimal=",".'
        )
    row, place, cell = max(faults)
    if not cell:
        raise LoaderError(f"{sheet.where(row, place)}: the cell is empty. Fill it in, or remove the row.")
    if is_number(cell):
        raise LoaderError(f"{sheet.where(row, place)}: {cell!r} is too large, or has another decimal mark.")
    name = sheet.names[place]
    raise LoaderError(
        f"{sheet.where(row, place)}: {cell!r} is not a number. Mend it, or if the column is not one of "
        f"numbers, set categorical_columns=[{name!r}] or ignore_columns=[{name!r}]; "
        f"if it is what to predict, label_column={name!r}."
    )


def _refuse_empty(sheet: Sheet, cells: _Cells) -> None:
    if not cells.rows:
        raise LoaderError(f"{sheet.path} has no rows below its header.")
    for place, texts in cells.texts.items():
        if "" in texts:
            where = sheet.where(cells.rows[texts.index("")], place)
            raise LoaderError(f"{where}: the cell is empty. Fill it in, or remove the row.")


def _encode(sheet: Sheet, cells: _Cells, places: Sequence[int], categories: Sequence[Any]) -> np.ndarray:
    """The columns at `places` side by side, with one column for each of their `categories` if any."""
    widths = [1 if known is None else len(known) for known in categories]
    if len(cells.rows) * sum(widths) > MOST_CELLS:
        raise LoaderError(f"{sheet.path} would give more than the limit of {MOST_CELLS:,} values.")
    starts = np.cumsum([0, *widths])
    samples = np.zeros((len(cells.rows), starts[-1]))
    numeric = [start for start, known in zip(starts, categories, strict=False) if known is None]
    samples[:, numeric] = cells.numbers[:, : len(numeric)]
    for place, start, known in zip(places, starts, categories, strict=False):
        columns = {category: column for column, category in enumerate(known or (), start)}
        for index, text in enumerate(cells.texts[place] if known else ()):
            if text not in columns:
                where = sheet.where(cells.rows[index], place)
                raise LoaderError(f"{where}: training had no category {text!r}. {nearest_hint(text, known)}")
            samples[index, columns[text]] = 1
    return samples


def _label_is_numeric(sheet: Sheet, place: int) -> bool:
    """Whether most labels are numbers, so that the others are faults. Codes such as 007 are text."""
    counts = Counter(cells[place] for _, cells in sheet.rows())
    if any(re.fullmatch(r"0\d+", label) for label in counts):
        return False
    return 2 * sum(count for label, count in counts.items() if is_number(label)) > counts.total()


def _describe_columns(sheet: Sheet, options: Options, has_label: bool, notes: list[str]) -> dict[str, Any]:
    """What each column is for, by name."""
    ignored = set(map(sheet.place_of, options.ignore_columns))
    categorical = set(map(sheet.place_of, options.categorical_columns))
    label = None if options.label_column is None else sheet.place_of(options.label_column)
    if sheet.places[0] in sheet.untitled - categorical - ignored - {label}:
        notes.append(f"The first column of {sheet.path} has no name: it is left out, as row numbers.")
        ignored.add(sheet.places[0])
    places = [place for place in sheet.places if place not in ignored]
    if label is None and has_label and places:
        label = places[-1]
    features = [place for place in places if place != label]
    if not features:
        raise LoaderError(f"{sheet.path} has no column to learn from. Are its cells divided by , ; or tabs?")
    for name in (sheet.names[place] for place in features):
        if name.casefold() in ("id", "index"):
            notes.append(f"The column {name!r} is an input. If it is an ID, set ignore_columns=[{name!r}].")
    return {
        "kind": "table",
        "all_columns": list(sheet.names.values()),
        "has_header": sheet.has_header,
        "columns": [sheet.names[place] for place in features],
        "categories": [[] if place in categorical else None for place in features],
        "label_column": None if label is None else sheet.names[label],
        "label": "none" if label is None else "text" if label in categorical else "unknown",
        "encoding": options.encoding,
    }


def _places_in(sheet: Sheet, reader: Mapping[str, Any], wanted: list[str]) -> list[int]:
    """Where a further table has the training table's columns: by name, or without names by position."""
    if sheet.has_header and reader["has_header"]:
        return list(map(sheet.place_of, wanted))
    every = reader["all_columns"]
    for names in (every, [name for name in every if name != reader["label_column"]], reader["columns"]):
        if len(names) == len(sheet.places) and set(wanted) <= set(names):
            return [sheet.places[names.index(name)] for name in wanted]
    raise LoaderError(
        f"{sheet.path} has {len(sheet.places)} columns, but the training table had {len(every)}."
    )


def _read(sheet: Sheet, reader: dict[str, Any], decimal: str | None, label: str) -> tuple[Any, Any, _Cells]:
    """Samples, and labels if `label` is "text" or "number". Categories not yet in `reader` are added."""
    places = _places_in(sheet, reader, reader["columns"] + [reader["label_column"]] * (label != "none"))
    is_text = [known is not None for known in reader["categories"]] + [label == "text"]
    numeric, textual = ([p for p, t in zip(places, is_text, strict=False) if t == kind] for kind in (0, 1))
    cells = _read_cells(sheet, numeric, textual, decimal)
    _refuse_empty(sheet, cells)
    for place, known in zip(places, reader["categories"], strict=False):
        if known == []:
            known += sorted(set(cells.texts[place]))
            if len(known) > MOST_CATEGORIES:
                raise LoaderError(
                    f"The column {sheet.names[place]!r} of {sheet.path} has {len(known):,} categories; "
                    f"the limit is {MOST_CATEGORIES:,}. If it is an ID, put it in ignore_columns."
                )
    labels = cells.numbers[:, -1].copy() if label == "number" else cells.texts.get(places[-1])
    return _encode(sheet, cells, places, reader["categories"]), labels, cells


def table_dataset(paths: Mapping[str, Path], who: str, options: Options, targets: str | None) -> Dataset:
    """`paths` has a table for "train", and perhaps for "valid" and "test"."""
    notes: list[str] = []
    named = [options.label_column, *options.categorical_columns, *options.ignore_columns]
    train = Sheet(paths["train"], options, [name for name in named if isinstance(name, str)])
    reader = _describe_columns(train, options, targets != "input", notes)
    label = asked = reader.pop("label")
    if label == "unknown":
        is_numeric = targets == "values" or _label_is_numeric(train, train.place_of(reader["label_column"]))
        label = "number" if is_numeric else "text"
    parts = {}
    for part in (part for part in reversed(PARTS) if part in paths):
        sheet = train if part == "train" else _further_sheet(paths[part], reader, options)
        if label != "none" and sheet.has_header and reader["label_column"] not in sheet.names.values():
            notes.append(f"{sheet.path} is left out: it has no column {reader['label_column']!r}.")
            continue
        samples, labels, cells = _read(sheet, reader, options.decimal, label)
        for row, text in zip(cells.rows, labels if label == "text" != asked else (), strict=False):
            if text.casefold() in _MISSING:
                raise LoaderError(
                    f"{sheet.path}, row {row}, column {reader['label_column']!r}: {text!r} looks like "
                    "a missing label. Remove the row or, if it is a class, put the column in "
                    "categorical_columns."
                )
        parts[part] = samples, labels
    ordered = [parts[part] for part in PARTS if part in parts]
    answers, names = None, None
    if label == "text":
        names = sorted({text for _, labels in ordered for text in labels})
        numbers = {name: number for number, name in enumerate(names)}
        answers = np.array([numbers[text] for _, labels in ordered for text in labels], np.int32)
        if len({name.casefold() for name in names}) < len(names):
            notes.append(f"Some labels of {who} differ only in capitals, and count as different classes.")
    elif label == "number":
        answers = np.concatenate([labels for _, labels in ordered])
        if (
            train.label_names
            and np.isin(answers, range(len(train.label_names))).all()
            and targets != "values"
        ):
            answers, names = answers.astype(np.int32), train.label_names
    reader["decimal"] = options.decimal
    lengths = [len(parts[part][0]) if part in parts else 0 for part in PARTS]
    return Dataset(
        ArraySamples([samples for samples, _ in ordered]), lengths, answers, who, names, reader, notes
    )


def _further_sheet(path: Path, reader: Mapping[str, Any], options: Options) -> Sheet:
    return Sheet(path, options, reader["columns"] if reader["has_header"] else ())


def read_further(path: Path, reader: Mapping[str, Any]) -> tuple[list[int], np.ndarray]:
    """The row numbers and samples of a table like the one in training. It needs no labels."""
    sheet = _further_sheet(path, reader, Options(encoding=reader["encoding"]))
    samples, _, cells = _read(sheet, dict(reader), reader["decimal"], "none")
    return cells.rows, samples


def numbered_columns(count: int) -> dict[str, Any]:
    """The reader of tables for a net that learnt from arrays: `count` columns of numbers, in order."""
    names = [f"column {number}" for number in range(1, count + 1)]
    unknown = dict.fromkeys(("label_column", "encoding", "decimal"))
    return {
        "all_columns": names,
        "columns": names,
        "categories": [None] * count,
        "has_header": False,
        **unknown,
    }
