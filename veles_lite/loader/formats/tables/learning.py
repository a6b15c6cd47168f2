"""From the training table, and those for validation and testing, to a data set."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from veles_lite.error import LoaderError
from veles_lite.loader._findings import Findings, listed, quoted
from veles_lite.loader.formats.dataset import PARTS, ArraySamples, Dataset
from veles_lite.loader.formats.named_arrays import groups_in, weights_in
from veles_lite.loader.formats.pictures import PictureOptions, picture_dataset
from veles_lite.loader.formats.source import Source
from veles_lite.loader.formats.tables import answers, cells, inference
from veles_lite.loader.formats.tables.frames import frame_table
from veles_lite.loader.formats.tables.further import further_sheet, match_columns
from veles_lite.loader.formats.tables.options import TableOptions
from veles_lite.loader.formats.tables.picture_paths import folder_of_pictures, picture_files
from veles_lite.loader.formats.tables.schema import Column, encode
from veles_lite.loader.formats.tables.sheet import read_sheet
from veles_lite.loader.formats.tables.table import Table

if TYPE_CHECKING:
    from veles_lite.loader.formats.tables import TableFormat

_SUMS = ("total", "totals", "grand total", "sum", "mean", "average")


def table_dataset(
    sources: Mapping[str, Any],
    source: Source,
    options: TableOptions,
    targets: str | None,
    record: type[TableFormat],
) -> Dataset:
    """`sources` has a path or a `Table` for "train", and perhaps for "valid" and "test"."""
    findings = source.findings
    train = sources["train"]
    if isinstance(train, Path):
        named = (*options.label_columns, *options.categorical_columns, *options.ignore_columns)
        train = read_sheet(train, options, findings, [name for name in named if isinstance(name, str)])
    reader, labels, train = _learn_schema(train, options, targets, findings, record)
    parts = {"train": (train, {name: name for name in train.names})}
    for part in (part for part in ("valid", "test") if part in sources):
        table = sources[part]
        table = further_sheet(table, reader, options, findings) if isinstance(table, Path) else table
        if (matched := _labelled(table, reader, labels, options, findings)) is not None:
            parts[part] = matched
    ordered = [parts[part] for part in PARTS if part in parts]
    lengths = [len(parts[part][0]) if part in parts else 0 for part in PARTS]
    values, label_names = answers.answers_of(ordered, labels, targets, findings) if labels else (None, None)
    name_of, kept = _RowNames([(table.who, table.rows) for table, _ in ordered]), np.arange(sum(lengths))
    columns = reader.columns
    if columns[0].kind == "picture":
        name = columns[0].name
        files = [
            file
            for table, names in ordered
            for file in picture_files(table, names[name], source.options(PictureOptions).skip_corrupt)
        ]
        source.take(map(Path, files))
        dataset = picture_dataset(files, lengths, kept, source)
        dataset.reader = dataclasses.replace(dataset.reader, table=reader)  # type: ignore[call-arg]
        kept = np.asarray(dataset.answers)
    else:
        samples = [
            # What the training table holds has been said already.
            encode(table, columns, names, options.date_format, Findings() if table is train else findings)
            for table, names in ordered
        ]
        dataset = Dataset(ArraySamples(samples), None, reader, lengths, name_of=name_of)
    dataset.label_names = label_names
    dataset.answers = None if values is None else values[kept]
    if options.weight_column is not None:
        name = train.find(options.weight_column)
        dataset.weights = np.concatenate([answers.weights_of(table, name) for table, _ in ordered])[kept]
    names = listed([quoted(label.name) for label in labels])
    dataset.answer_source = f"the column{'s' * (len(labels) > 1)} {names}" if labels else ""
    return dataset


def _labelled(
    table: Table, reader: TableFormat, labels: list[Column], options: TableOptions, findings: Findings
) -> answers.Matched | None:
    """The rows of a further table that have their labels; None if it has none."""
    for label in labels if table.has_header else ():
        if label.name.casefold() not in map(str.casefold, table.names):
            findings.doubt(f"{table.who} is left out: it has no column {quoted(label.name)}.")
            return None
    names = match_columns(table, reader, options, bool(labels))
    for label in labels:
        if answers.unlabelled(table, names[label.name], label).all():
            findings.doubt(f"{table.who} is left out: its column {quoted(label.name)} is empty.")
            return None
        table = answers.labelled_rows(table, names[label.name], label, findings)
    return table, names


def frames_dataset(arrays: Mapping[str, Any], source: Source, record: type[TableFormat]) -> Dataset:
    """From a data frame as ``x_train``. Without a ``y_train``, one of its columns is predicted."""
    who, options, targets = str(source), source.options(TableOptions), source.targets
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
    if is_column:
        is_text = [name] * (np.asarray(y).dtype.kind not in "uif" and targets != "values")
        options = dataclasses.replace(
            options, label_column=name, categorical_columns=[*options.categorical_columns, *is_text]
        )
    dataset = table_dataset(tables, source, options, targets if y is None or is_column else "input", record)
    if not (y is None or is_column):
        dataset.answers = np.concatenate([np.asarray(y) for _, y in given.values()])
        dataset.answer_source = "y_train"
    if (weights := weights_in(arrays, who)) is not None:
        if len(weights) != len(dataset.samples):
            raise LoaderError(f"{who} has weights, and rows without a label. Remove those rows.")
        dataset.weights = weights
    if (groups := groups_in(arrays, who)) is not None:
        if len(groups) != len(dataset.samples):
            raise LoaderError(f"{who} has groups, and rows without a label. Remove those rows.")
        dataset.groups = groups
    return dataset


def names_pictures(path: Path, options: TableOptions) -> bool:
    """Whether a file that lies beside pictures is a table of them."""
    try:
        table = read_sheet(path, options, Findings())
    except LoaderError:
        return False
    return any(table.form(name)[0] == "picture" for name in table.names)


def _learn_schema(
    table: Table, options: TableOptions, targets: str | None, findings: Findings, record: type[TableFormat]
) -> tuple[TableFormat, list[Column], Table]:
    """The reader of further tables, the columns to predict, and the table without rows that lack them."""
    ignored, categorical = (
        {*map(table.find, each)} for each in (options.ignore_columns, options.categorical_columns)
    )
    if options.weight_column is not None:
        ignored.add(table.find(options.weight_column))
    predicted = list(dict.fromkeys(map(table.find, options.label_columns)))
    first = table.names[0]
    asked_for = {*predicted, *ignored, *categorical, *map(table.find, options.numeric_columns)}
    if table.has_header and first in table.untitled - asked_for:
        are_names = len(table.factors(first)[0]) == len(table)
        (findings.say if are_names else findings.doubt)(
            "The first column has no name, and is left out as row names."
        )
        ignored.add(first)
    names = [name for name in table.names if name not in ignored and name not in predicted]
    pictures = _picture_column(table, [name for name in names if name not in categorical], findings)
    if options.decimal:
        table.decimal = options.decimal
    else:
        table.settle_decimal(name for name in table.names if name not in ignored and name not in categorical)
    if not predicted and targets != "input" and (others := [name for name in names if name != pictures]):
        if predicted := answers.beside_pictures(table, others, targets) if pictures else []:
            findings.say("Several columns are predicted at once. To choose among them, set label_column.")
        predicted = predicted or [inference.choose_label(table, others, findings)]
        names = [name for name in names if name not in predicted]
    labels = answers.label_columns(table, predicted, categorical, targets) if predicted else []
    for label in labels:
        table = answers.labelled_rows(table, label.name, label, findings)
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
    reader = record(
        columns,
        table.names,
        table.has_header,
        predicted if len(predicted) > 1 else next(iter(predicted), None),
        options.encoding,
        options.decimal,
        {"delimiter": table.delimiter, "decimal": table.decimal},
    )
    return reader, labels, table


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
