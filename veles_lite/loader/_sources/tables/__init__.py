"""Tables as data sets.

A file (`sheet`, `header`) or a data frame (`frames`) becomes a `Table`. The training table decides what each
column is (`inference`), and that `schema` turns it and every `further` table into samples.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from veles_lite.error import LoaderError
from veles_lite.loader._findings import Findings, counted, listed, quoted
from veles_lite.loader._sources.dataset import PARTS, ArraySamples, Dataset
from veles_lite.loader._sources.images import picture_dataset
from veles_lite.loader._sources.options import Options
from veles_lite.loader._sources.tables import cells, inference
from veles_lite.loader._sources.tables.frames import frame_table
from veles_lite.loader._sources.tables.further import further_sheet, match_columns
from veles_lite.loader._sources.tables.pictures import folder_of_pictures, picture_files
from veles_lite.loader._sources.tables.schema import Column, columns_of, encode, refuse_cell, stored
from veles_lite.loader._sources.tables.sheet import read_sheet
from veles_lite.loader._sources.tables.table import Table

TABLE_SUFFIXES = tuple(f".{name}{gz}" for name in ("csv", "tsv", "tab", "txt", "data") for gz in ("", ".gz"))
_SUMS = ("total", "totals", "grand total", "sum", "mean", "average")


def table_dataset(sources: Mapping[str, Any], who: str, options: Options, targets: str | None) -> Dataset:
    """`sources` has a path or a `Table` for "train", and perhaps for "valid" and "test"."""
    with (findings := Findings()).explaining():
        return _read(sources, who, options, targets, findings)


def _read(
    sources: Mapping[str, Any], who: str, options: Options, targets: str | None, findings: Findings
) -> Dataset:
    train = sources["train"]
    if isinstance(train, Path):
        named = (options.label_column, *options.categorical_columns, *options.ignore_columns)
        train = read_sheet(train, options, findings, [name for name in named if isinstance(name, str)])
    reader, label, train = _learn_schema(train, options, targets, findings)
    parts = {"train": (train, {name: name for name in train.names})}
    for part in (part for part in ("valid", "test") if part in sources):
        table = sources[part]
        table = further_sheet(table, reader, options, findings) if isinstance(table, Path) else table
        if label and table.has_header and label.name.casefold() not in map(str.casefold, table.names):
            findings.doubt(f"{table.who} is left out: it has no column {quoted(label.name)}.")
            continue
        names = match_columns(table, reader, options, label is not None)
        if label and _unlabelled(table, names[label.name], label).all():
            findings.doubt(f"{table.who} is left out: its column {quoted(label.name)} is empty.")
        else:
            parts[part] = _labelled_rows(table, names[label.name], label, findings) if label else table, names
    ordered = [parts[part] for part in PARTS if part in parts]
    lengths = [len(parts[part][0]) if part in parts else 0 for part in PARTS]
    answers, label_names = _answers(ordered, label, targets, findings) if label else (None, None)
    columns = columns_of(reader)
    if columns[0].kind == "picture":
        name = columns[0].name
        files = [
            file
            for table, names in ordered
            for file in picture_files(table, names[name], options.skip_corrupt)
        ]
        dataset = picture_dataset(files, lengths, answers, label_names, who, options, findings)
        dataset.reader["table"] = reader
    else:
        samples = [
            # What the training table holds has been said already.
            encode(table, columns, names, options.date_format, Findings() if table is train else findings)
            for table, names in ordered
        ]
        dataset = Dataset(ArraySamples(samples), lengths, answers, who, label_names, reader, findings)
        dataset.name_of = _RowNames([(table.who, table.rows) for table, _ in ordered])
    dataset.answer_source = f"the column {quoted(label.name)}" if label else ""
    return dataset


def frames_dataset(arrays: Mapping[str, Any], who: str, options: Options, targets: str | None) -> Dataset:
    """From a data frame as ``x_train``. Without a ``y_train``, one of its columns is predicted."""
    given: dict[str, Any] = {
        part: (arrays[f"x_{part}"], arrays.get(f"y_{part}")) for part in PARTS if f"x_{part}" in arrays
    }
    x, y = given["train"]
    is_column = y is not None and np.shape(y)[1:] in ((), (1,))
    name = cells.plain(str(getattr(y, "name", None) or "y"))
    if is_column and name in map(str, x.columns):
        name += " (to predict)"
    tables = {
        part: frame_table(x, f"x_{part} of {who}", **({name: np.ravel(y)} if is_column else {}))
        for part, (x, y) in given.items()
    }
    if y is None:
        return table_dataset(tables, who, options, targets)
    if is_column:
        is_text = [name] * (np.asarray(y).dtype.kind not in "uif" and targets != "values")
        options = dataclasses.replace(
            options, label_column=name, categorical_columns=[*options.categorical_columns, *is_text]
        )
        return table_dataset(tables, who, options, targets)
    dataset = table_dataset(tables, who, options, "input")
    dataset.answers, dataset.answer_source = (
        np.concatenate([np.asarray(y) for _, y in given.values()]),
        "y_train",
    )
    return dataset


def names_pictures(path: Path, options: Options) -> bool:
    """Whether a file that lies beside pictures is a table of them."""
    try:
        table = read_sheet(path, options, Findings())
    except LoaderError:
        return False
    return any(table.form(name)[0] == "picture" for name in table.names)


def _learn_schema(
    table: Table, options: Options, targets: str | None, findings: Findings
) -> tuple[dict[str, Any], Column | None, Table]:
    """The reader of further tables, the column to predict, and the table without rows that lack it."""
    ignored, categorical = (
        {*map(table.find, each)} for each in (options.ignore_columns, options.categorical_columns)
    )
    label_name = None if options.label_column is None else table.find(options.label_column)
    first, asked_for = (
        table.names[0],
        {label_name, *ignored, *categorical, *map(table.find, options.numeric_columns)},
    )
    if table.has_header and first in table.untitled - asked_for:
        are_names = len(table.factors(first)[0]) == len(table)
        (findings.say if are_names else findings.doubt)(
            "The first column has no name, and is left out as row names."
        )
        ignored.add(first)
    names = [name for name in table.names if name not in ignored and name != label_name]
    pictures = _picture_column(table, [name for name in names if name not in categorical], findings)
    if label_name is None and targets != "input" and (others := [name for name in names if name != pictures]):
        names.remove(label_name := inference.choose_label(table, others, findings))
    if options.decimal:
        table.decimal = options.decimal
    else:
        table.settle_decimal(name for name in table.names if name not in ignored and name not in categorical)
    label = None
    if label_name is not None:
        if table.form(label_name)[0] == "picture" and label_name not in categorical:
            raise LoaderError(
                f"The column {quoted(label_name)} of {table.who} names pictures, which cannot be predicted."
            )
        label = inference.label_column(table, label_name, label_name in categorical, targets)
        label = dataclasses.replace(label, categories=[]) if label_name in categorical else label
        table = _labelled_rows(table, label_name, label, findings)
    if table.form(first)[0] == "words" and _ends_in_a_sum(table.texts(first)):
        findings.doubt(
            f"{table.where(-1, first)}: this row looks like a sum of the others. If it is, remove it."
        )
    if pictures is None:
        columns = inference.input_columns(table, names, options, findings)
    else:
        columns = [Column(pictures, "picture")]
        if others := [quoted(name) for name in names if name != pictures]:
            findings.doubt(
                f"The net learns from the pictures alone, without {listed(others)}. "
                "To learn from those columns "
                f"instead, set ignore_columns=[{pictures!r}]."
            )
    reader = {
        "kind": "table",
        "all_columns": table.names,
        "has_header": table.has_header,
        **stored(columns),
        "label_column": label_name,
        "encoding": options.encoding,
        "decimal": options.decimal,
        "dialect": {"delimiter": table.delimiter, "decimal": table.decimal},
    }
    return reader, label, table


def _ends_in_a_sum(names: list[str]) -> bool:
    return names[-1].casefold().rstrip(":") in _SUMS and names.count(names[-1]) == 1


def _picture_column(table: Table, names: list[str], findings: Findings) -> str | None:
    for name in (name for name in names if table.form(name)[0] == "picture"):
        if folder := folder_of_pictures(table, name):
            findings.say(f"The inputs are the pictures that the column {quoted(name)} names, in {folder}.")
            return name
        if len(names) <= 2:  # There is nothing else to learn from, so the first one missing is the fault.
            picture_files(table, name)
        findings.doubt(f"The pictures that the column {quoted(name)} names are not found beside {table.who}.")
    return None


def _unlabelled(table: Table, name: str, label: Column) -> np.ndarray:
    """A mask of the rows without a label. In one of the ``categorical_columns``, NA is a class."""
    table.require(name)
    if label.kind == "number":
        return np.isnan(table.numbers(name, label.unit))
    texts, codes = table.factors(name)
    return np.array([text in cells.GAPS if label.categories is None else not text for text in texts])[codes]


def _labelled_rows(table: Table, name: str, label: Column, findings: Findings) -> Table:
    if not (gaps := _unlabelled(table, name, label)).any():
        return table
    if gaps.all():
        raise LoaderError(
            f"The column {quoted(name)} of {table.who} is empty. Set label_column to what to predict."
        )
    texts = table.texts(name)
    word = next(filter(None, (texts[index] for index in np.flatnonzero(gaps))), "") * (label.kind != "number")
    findings.doubt(
        f"Left out of {table.who}, having no {quoted(name)} to predict: {counted(int(gaps.sum()), 'row')} "
        f"({listed(table.rows[gaps].tolist())})."
        + f" If {word!r} is a class, set categorical_columns=[{name!r}]."
        * bool(word)
    )
    return table.only(~gaps)


def _answers(
    tables: list[tuple[Table, dict[str, str]]], label: Column, targets: str | None, findings: Findings
) -> tuple[np.ndarray, list[str] | None]:
    """The numbers to predict, or the numbers of the classes and their names."""
    if label.kind == "number":
        for table, names in tables:
            if (wrong := np.isinf(table.numbers(names[label.name], label.unit))).any():
                refuse_cell(table, names[label.name], int(wrong.argmax()), label)
        values = np.concatenate([table.numbers(names[label.name], label.unit) for table, names in tables])
        given = tables[-1][0].label_names
        are_classes = given and targets != "values" and np.isin(values, range(len(given))).all()
        return (values.astype(np.int32), given) if are_classes else (values, None)
    factors = [table.factors(names[label.name]) for table, names in tables]
    classes = sorted({text for texts, _ in factors for text in texts})
    if len({name.casefold() for name in classes}) < len(classes):
        findings.doubt(
            f"Some labels in {quoted(label.name)} differ only in capitals, and count as different classes."
        )
    numbers = {name: number for number, name in enumerate(classes)}
    answers = [np.array([numbers[text] for text in texts], np.int32)[codes] for texts, codes in factors]
    return np.concatenate(answers), classes


@dataclasses.dataclass
class _RowNames:
    """Names a sample by its table and row, without keeping the table."""

    parts: list[tuple[str, np.ndarray]]

    def __call__(self, index: int) -> str:
        for who, rows in self.parts:
            if index < len(rows):
                return f"{who}, row {rows[index]}"
            index -= len(rows)
        raise IndexError(index)
