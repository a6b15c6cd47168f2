"""Infers from the training table how it and all other tables are read."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from veles_lite.error import LoaderError
from veles_lite.loader.findings import Findings
from veles_lite.loader.formats.arrays import ArrayFormat, ArrayOptions
from veles_lite.loader.formats.sequence_samples import LAYOUTS
from veles_lite.loader.formats.source import Source, SourceOptions
from veles_lite.loader.formats.tables import cleaning, infer_columns, labels, sequence_rows
from veles_lite.loader.formats.tables.files import folder_of_images, image_files
from veles_lite.loader.formats.tables.labels import codes_or_values, drop_unlabelled
from veles_lite.loader.formats.tables.match_schema import Matched, match_columns
from veles_lite.loader.formats.tables.options import TableOptions
from veles_lite.loader.formats.tables.schema import Column
from veles_lite.loader.formats.tables.table import Table
from veles_lite.support.remedies import keyword, remedy
from veles_lite.support.text import listed, quoted
from veles_lite.tasks import Takes

if TYPE_CHECKING:
    from veles_lite.loader.formats.tables import TableFormat


class Inferred(NamedTuple):
    """The result of reading the training table."""

    reader: TableFormat
    #: The columns to predict.
    labels: list[Column]
    #: The rows of the training table that are samples.
    train: Matched


def requested_layout(source: Source) -> str | None:
    """Return the sequence layout that the user set, if any."""
    return source.options(ArrayOptions).layout if source.settings.of(ArrayOptions).layout in LAYOUTS else None


def infer_schema(
    table: Table, source: Source, options: TableOptions, takes: Takes | None, format_class: type[TableFormat]
) -> Inferred:
    """Choose the labels and the inputs of a training table, and drop its rows that are not samples.

    `takes` is the kind of target that the user asked for. `format_class` is `TableFormat`, which is passed in
    because its module imports this one.
    """
    findings, categorical = source.findings, {*map(table.find, options.categorical_columns)}
    predicted = list(dict.fromkeys(map(table.find, options.label_columns)))
    names = _usable_columns(table, options, predicted, findings)
    images = _find_image_column(table, [name for name in names if name not in categorical], findings)
    if options.decimal:
        table.decimal = options.decimal
    else:
        used = {*names, *predicted} - categorical
        table.infer_decimal_mark(name for name in table.names if name in used)
    missing_values: Mapping[str, Sequence[str]] = {}
    if options.missing_values:
        missing_values = dict.fromkeys(table.names, options.missing_values)
    table = cleaning.without_totals(table.with_missing(missing_values), findings)

    # The labels are chosen first, since the other columns are checked for leaking them.
    others = [name for name in names if name != images]
    if others and not predicted and takes is not Takes.NOTHING:
        if images and (predicted := labels.joint_labels_for_images(table, others, takes)):
            advice = remedy("To choose among them, set {}.", keyword("label_column"))
            findings.add_fact(f"Several columns are predicted at once. {advice}")
        else:
            predicted = [labels.choose_label(table, others)]
        names = [name for name in names if name not in predicted]
    layout = None if images else requested_layout(source) or _inferred_layout(table, names, source)
    if options.missing_values is None and layout is None:
        measured = [name for name in (predicted if images else names + predicted) if name not in categorical]
        missing_values = cleaning.find_sentinels(table, measured, findings)
        table = table.with_missing(missing_values)
    separator = None
    if len(predicted) == 1 and predicted[0] not in categorical:
        separator = labels.tag_separator(table, predicted[0], takes, findings)
    label_columns = labels.label_columns(table, predicted, categorical, takes, separator) if predicted else []
    for label in label_columns:
        table = drop_unlabelled(table, label.name, label, findings)

    if images is not None:
        columns = _image_input(images, names, findings)
    else:
        label_values = [codes_or_values(table, label) for label in label_columns]
        if layout is None:
            columns = infer_columns.input_columns(table, names, label_values, options, findings)
        else:
            columns = infer_columns.step_columns(table, names, label_values, options, findings)
    reader = format_class(
        columns,
        table.names,
        table.has_header,
        label_column=predicted if len(predicted) > 1 else next(iter(predicted), None),
        encoding=options.encoding,
        decimal=options.decimal,
        dialect={"delimiter": table.delimiter, "decimal": table.decimal},
        missing_values=missing_values or None,
        tag_separator=separator,
        skips_totals=True,
        sequences=None if layout is None else ArrayFormat(layout),
    )
    return Inferred(reader, label_columns, Matched(table, {name: name for name in table.names}))


def apply_stored_schema(
    table: Table, reader: TableFormat, options: TableOptions, takes: Takes | None, findings: Findings
) -> Inferred:
    """Read the training table as the resumed run did, even if inference would now decide otherwise."""
    table, names = match_columns(table, reader, options, label=True)
    predicted = [names[name] for name in reader.value_names]
    asked = list(dict.fromkeys(map(table.find, options.label_columns)))
    if asked and asked != predicted:
        raise LoaderError(
            f"The stored run predicts {listed(list(map(quoted, predicted))) or 'no column'}, and not "
            f"{listed(list(map(quoted, asked)))}. Start a new run for that."
        )
    if ignored := sorted({*map(table.find, options.ignore_columns)} & set(names.values()) - set(predicted)):
        raise LoaderError(
            f"The stored run learns from {listed(list(map(quoted, ignored)))}, so that cannot be ignored. "
            "Start a new run for that."
        )
    if reader.skips_totals:
        table = cleaning.without_totals(table, findings)
    categorical = {*map(table.find, options.categorical_columns)}
    own_labels = (
        labels.label_columns(table, predicted, categorical, takes, reader.tag_separator) if predicted else []
    )
    for label in own_labels:
        table = drop_unlabelled(table, label.name, label, findings)
    findings.add_fact("The columns are read as in the stored run.")
    label_columns = [
        dataclasses.replace(x, name=name) for x, name in zip(own_labels, reader.value_names, strict=True)
    ]
    return Inferred(reader, label_columns, Matched(table, names))


def _usable_columns(
    table: Table, options: TableOptions, predicted: list[str], findings: Findings
) -> list[str]:
    """Return the columns that may be inputs. Labels, weights, groups, row names and ignored ones may not."""
    roles = [each for each in (options.weight_column, options.group_column) if each is not None]
    excluded = {*map(table.find, (*options.ignore_columns, *roles)), *predicted}
    wanted = {*map(table.find, (*options.categorical_columns, *options.numeric_columns))}
    first = table.names[0]
    if table.has_header and first in table.untitled - excluded - wanted:
        are_names = len(table.factorize(first).texts) == len(table)
        findings.add("The first column has no name, and is left out as row names.", is_warning=not are_names)
        excluded.add(first)
    return [name for name in table.names if name not in excluded]


def _inferred_layout(table: Table, names: list[str], source: Source) -> str | None:
    """Return ``"NTC"`` if the rows look like the signals of the UCR and UEA archives, or else None."""
    if source.options(SourceOptions).format == "table" or not sequence_rows.look_like_steps(table, names):
        return None
    advice = remedy("To read it as a plain table, set {}.", keyword("format", "table"))
    source.findings.add_fact(f"Each row is a sequence, as in the time-series archives. {advice}")
    return "NTC"


def _find_image_column(table: Table, names: list[str], findings: Findings) -> str | None:
    """Return the first column of image paths whose files exist, or None."""
    for name in (name for name in names if table.cell_type(name) == "picture"):
        if folder := folder_of_images(table, name):
            findings.add_fact(f"The inputs are the images that the column {quoted(name)} names, in {folder}.")
            return name
        if len(names) <= 2:  # No other input exists, so this raises for the first missing file.
            image_files(table, name)
        findings.add_warning(
            f"The images that the column {quoted(name)} names are not found beside {table.who}."
        )
    return None


def _image_input(images: str, names: list[str], findings: Findings) -> list[Column]:
    """Return the column of image paths as the only input, and warn if there are other columns."""
    if others := [quoted(name) for name in names if name != images]:
        advice = remedy("To learn from those columns instead, set {}.", keyword("ignore_columns", [images]))
        findings.add_warning(f"The net learns from the images alone, without {listed(others)}. {advice}")
    return [Column(images, "picture")]
