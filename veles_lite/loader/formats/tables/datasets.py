"""Builds a `Dataset` from a training table and any tables for validation and testing."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from veles_lite.error import LoaderError
from veles_lite.loader.findings import Findings
from veles_lite.loader.formats.arrays import ArrayFormat, dataset_of_arrays
from veles_lite.loader.formats.dataset import PARTS, ArraySamples, Dataset, RowNames, Samples
from veles_lite.loader.formats.images import ImageFormat, ImageOptions, image_dataset
from veles_lite.loader.formats.named_arrays import groups_in, weights_in
from veles_lite.loader.formats.source import Source
from veles_lite.loader.formats.tables import cells, cleaning, schema, sequence_rows
from veles_lite.loader.formats.tables.files import SetFile, has_ucr_name, image_files, read_table
from veles_lite.loader.formats.tables.infer_schema import (
    Inferred,
    apply_stored_schema,
    infer_schema,
    requested_layout,
)
from veles_lite.loader.formats.tables.labels import (
    answers_of,
    drop_unlabelled,
    groups_of,
    unlabelled_mask,
    weights_of,
)
from veles_lite.loader.formats.tables.match_schema import Matched, match_columns, read_like_training
from veles_lite.loader.formats.tables.options import TableOptions
from veles_lite.loader.formats.tables.parsing import Request
from veles_lite.loader.formats.tables.schema import Refit, decode
from veles_lite.loader.formats.tables.table import Table, frame_table
from veles_lite.loader.formats.tables.time_columns import times_of
from veles_lite.support.text import listed, quoted
from veles_lite.tasks import Classes, Tags, Takes, expected

if TYPE_CHECKING:
    from veles_lite.loader.formats.tables import TableFormat


def table_dataset(
    given: Mapping[str, SetFile | Table],
    source: Source,
    options: TableOptions,
    takes: Takes | None,
    format_class: type[TableFormat],
) -> Dataset:
    """Make a data set of tables.

    `given` has a file or a `Table` for "train", and perhaps for "valid" and "test". `takes` is the kind of
    target that the user asked for. `format_class` is `TableFormat`, which is passed in because its module
    imports this one.
    """
    findings, stored = source.findings, stored_table(source, format_class)
    train = given["train"]
    if stored is None:
        if isinstance(train, SetFile):
            train, found = source.cached(read_training_table, train)
            findings.facts += found.facts
            findings.warnings += found.warnings
        inferred = infer_schema(train, source, options, takes, format_class)
    else:
        train = _read_other_table(train, stored, options, findings)
        inferred = apply_stored_schema(train, stored, options, takes, findings)
    reader, labels, _ = inferred
    _mark_images_read(train, reader, source)
    parts: dict[str, Matched] = {}
    for part in (part for part in ("test", "valid") if part in given):
        table = _read_other_table(given[part], reader, options, findings)
        _mark_images_read(table, reader, source)
        if (matched := _labelled_part(table, inferred, options, findings)) is not None:
            parts[part] = matched
    parts["train"] = inferred.train  # A data set has its samples in the order test, validation, training.
    tables = [table for table, _ in parts.values()]
    kept = np.arange(sum(map(len, tables)))  # The rows that become samples. Corrupt images may drop out.
    lengths = [len(parts[part].table) if part in parts else 0 for part in PARTS]
    values, names = answers_of(list(parts.values()), labels, takes, findings) if labels else (None, None)
    if reader.columns[0].kind == "picture":
        dataset = _image_dataset(parts, lengths, reader, source)
        kept = np.asarray(dataset.answers)
    else:
        if reader.sequences is not None:
            dataset = _sequence_dataset(parts, reader, reader.sequences.layout, source)
        else:
            refit = _encode_parts(
                parts, reader, options, findings, keeps_inputs=expected(source.targets) is Takes.NOTHING
            )
            dataset = Dataset(refit.samples, None, reader, lengths, refit=None if stored else refit)
        dataset.name_of = RowNames([(table.who, table.rows) for table in tables])
    dataset.answers, dataset.label_names = None if values is None else values[kept], names
    dataset.times = {name: days[kept] for name, days in times_of(tables, options.date_format).items()}
    if options.weight_column is not None:
        name = train.find(options.weight_column)
        dataset.weights = np.concatenate([weights_of(table, name) for table in tables])[kept]
    if options.group_column is not None:
        dataset.groups = groups_of(tables, train.find(options.group_column))[kept]
    if labels:
        titles = listed([quoted(label.name) for label in labels])
        dataset.answer_source = f"the columns {titles}" if len(labels) > 1 else f"the column {titles}"
        dataset.targets = _declared_targets(inferred, np.asarray(values))
    return dataset


def frames_dataset(arrays: Mapping[str, Any], source: Source, format_class: type[TableFormat]) -> Dataset:
    """Make a data set of a data frame given as ``x_train``.

    A ``y_train`` of one column is appended to the table as its label. A wider one becomes the targets as it
    is. Without a ``y_train``, one of the frame's columns is predicted.
    """
    who, options, takes = str(source), source.options(TableOptions), expected(source.targets)
    given: dict[str, Any] = {
        part: (arrays[f"x_{part}"], arrays.get(f"y_{part}")) for part in PARTS if f"x_{part}" in arrays
    }
    x, y = given["train"]
    is_column = y is not None and np.shape(y)[1:] in ((), (1,))
    name = cells.normalise_text(str(getattr(y, "name", None) or "y"))
    taken = {cells.normalise_text(str(column)) for column in x.columns}
    while is_column and name in taken:
        name += " (to predict)"
    tables = {
        part: frame_table(x, f"x_{part} of {who}", {name: np.ravel(y)} if is_column else None)
        for part, (x, y) in given.items()
    }
    if is_column:
        options = dataclasses.replace(options, label_column=name)
        if np.asarray(y).dtype.kind not in "uif" and takes is not Takes.NUMBERS:
            options.categorical_columns = [*options.categorical_columns, name]
    dataset = table_dataset(
        tables, source, options, takes if y is None or is_column else Takes.NOTHING, format_class
    )
    if not (y is None or is_column):
        dataset.answers = np.concatenate([np.asarray(y) for _, y in given.values()])
        dataset.answer_source = "y_train"
    for field, values in (("weights", weights_in(arrays, who)), ("groups", groups_in(arrays, who))):
        if values is not None:
            if len(values) != len(dataset.samples):
                raise LoaderError(f"{who} has {field}, and rows without a label. Remove those rows.")
            setattr(dataset, field, values)
    return dataset


def fit_packed(
    dataset: Dataset, samples: np.ndarray, source: Source, format_class: type[TableFormat]
) -> None:
    """Prepare a table that was read from a pack, which holds only its encoded samples.

    A new run can refit them to its training rows. For a resumed run, they are encoded as that run did.
    """
    reader, stored, who = dataset.reader, stored_table(source, format_class), dataset.description
    if not isinstance(reader, format_class) or reader.sequences is not None:
        return

    def refit(numbers: np.ndarray) -> tuple[Samples, TableFormat]:
        keeps_inputs = expected(source.targets) is Takes.NOTHING
        fit = Refit(reader, [(samples, decode(reader, samples))], who, keeps_inputs)
        encoded, fitted = fit(numbers)
        return dataset.samples if encoded is fit.samples else encoded, fitted

    if stored is None:
        dataset.refit = refit
    elif stored != reader and stored.unfitted() == reader.unfitted():
        encoded = schema.encode(stored.columns, decode(reader, samples), len(samples), who)
        dataset.samples, dataset.reader = ArraySamples([encoded]), stored


def stored_table(source: Source, format_class: type[TableFormat]) -> TableFormat | None:
    """Return the table reader of the run that is being resumed, or None."""
    reader = source.stored.reader if source.stored else None
    reader = reader.table if isinstance(reader, ImageFormat) else reader
    return reader if isinstance(reader, format_class) else None


def read_training_table(source: Source, part: SetFile) -> tuple[Table, Findings]:
    """Read the training table, and return it with the findings about it."""
    options, findings = dataclasses.replace(source.settings.of(TableOptions), sheet=part.sheet), Findings()
    # The columns that the user named help to find the header.
    named = (
        *options.label_columns,
        *options.categorical_columns,
        *options.ignore_columns,
        options.group_column,
    )
    names = [name for name in named if isinstance(name, str)]
    request = Request(options, findings, names, has_sequences=requested_layout(source) is not None)
    return read_table(part.file, request), findings


def _read_other_table(
    given: SetFile | Table, reader: TableFormat, options: TableOptions, findings: Findings
) -> Table:
    """Read a table whose columns `reader` already knows, unless it has been read."""
    if isinstance(given, Table):
        return given
    return read_like_training(given.file, reader, dataclasses.replace(options, sheet=given.sheet), findings)


def _labelled_part(
    table: Table, inferred: Inferred, options: TableOptions, findings: Findings
) -> Matched | None:
    """Return the labelled rows of a validation or test table, or None, with a warning, if it has none."""
    reader, labels, _ = inferred
    for label in labels:
        if table.has_header and not table.has(label.name):
            findings.add_warning(f"{table.who} is left out: it has no column {quoted(label.name)}.")
            return None
    table, names = match_columns(table, reader, options, bool(labels))
    if reader.skips_totals:
        table = cleaning.without_totals(table, findings)
    for label in labels:
        if unlabelled_mask(table, names[label.name], label).all():
            findings.add_warning(f"{table.who} is left out: its column {quoted(label.name)} is empty.")
            return None
        table = drop_unlabelled(table, names[label.name], label, findings)
    return Matched(table, names)


def _mark_images_read(table: Table, reader: TableFormat, source: Source) -> None:
    """Mark every image that a table lists as read, including those of rows that are left out."""
    if source.is_folder and (column := reader.columns[0]).kind == "picture" and table.has(column.name):
        source.take(map(Path, image_files(table, table.find(column.name), allow_missing=True)))


def _image_dataset(
    parts: Mapping[str, Matched], lengths: list[int], reader: TableFormat, source: Source
) -> Dataset:
    """Make a data set of the images that the tables list.

    Its `answers` are the indices of the rows whose images were readable. The caller replaces them by labels.
    """
    name, allow_missing = reader.columns[0].name, source.options(ImageOptions).skip_corrupt
    files = [
        file
        for table, column_names in parts.values()
        for file in image_files(table, column_names[name], allow_missing)
    ]
    source.take(map(Path, files))
    dataset = image_dataset(files, lengths, np.arange(len(files)), source)
    assert isinstance(dataset.reader, ImageFormat)
    dataset.reader = dataclasses.replace(dataset.reader, table=reader)
    return dataset


def _sequence_dataset(
    parts: Mapping[str, Matched], reader: TableFormat, layout: str, source: Source
) -> Dataset:
    """Make a data set in which each row is a sequence."""
    is_resumed = source.stored is not None
    arrays = {
        f"x_{part}": sequence_rows.read_sequences(
            table, [column_names[x.name] for x in reader.columns], layout, source.findings, is_resumed
        )
        for part, (table, column_names) in parts.items()
    }
    dataset = dataset_of_arrays(arrays, str(source), source, layout)
    assert isinstance(dataset.reader, ArrayFormat)
    dataset.reader = dataclasses.replace(reader, sequences=dataset.reader)
    return dataset


def _encode_parts(
    parts: Mapping[str, Matched],
    reader: TableFormat,
    options: TableOptions,
    findings: Findings,
    keeps_inputs: bool,
) -> Refit:
    """Encode the tables, and return an object that holds their samples and can refit them."""
    encoded = []
    for part, (table, names) in parts.items():
        # An unseen category in the training table comes from a held-out row, and needs no warning.
        reported = Findings() if part == "train" else findings
        parsed = schema.parse(table, reader.columns, names, options.date_format, reported)
        encoded.append((schema.encode(reader.columns, parsed, len(table), table.who), parsed))
    return Refit(reader, encoded, table.who, keeps_inputs)


def _declared_targets(inferred: Inferred, values: np.ndarray) -> str | None:
    """Return the task's name if the table itself declares it, as a categorical label does, or else None."""
    reader, (label, *others), (table, names) = inferred
    if label.kind == "tags":
        return Tags.NAME
    is_declared = names[label.name] in table.categorical or (
        reader.sequences is not None and has_ucr_name(table.file) and not table.has_header
    )
    return Classes.NAME if is_declared and not others and not (values % 1).any() else None
