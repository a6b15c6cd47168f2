"""The format ``"series"``: the .ts and relational ARFF files of the UCR and UEA time-series archives.

These archives are the usual collections of time series for classification. Their flat ARFF, .tsv and .txt
files are read as tables whose rows are sequences.
"""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from veles_lite.error import LoaderError
from veles_lite.loader.findings import Findings
from veles_lite.loader.formats.arrays import ArrayOptions, dataset_of_arrays
from veles_lite.loader.formats.base import Batch, Format, Reading
from veles_lite.loader.formats.dataset import PARTS, Dataset, RowNames
from veles_lite.loader.formats.files import File, Upload
from veles_lite.loader.formats.sequence_samples import Form
from veles_lite.loader.formats.source import Source
from veles_lite.loader.formats.tables import arff, cells, files
from veles_lite.loader.formats.tables.options import TableOptions
from veles_lite.loader.formats.tables.parsing import Request, read_lines
from veles_lite.loader.formats.tables.schema import MAX_CELLS
from veles_lite.loader.formats.tables.sequence_rows import interpolate_missing
from veles_lite.support.text import counted, listed, quoted
from veles_lite.tasks import Classes, Numbers

#: Matches ``(timestamp,value)`` in a .ts file, and captures the value.
_TIMESTAMPED_VALUE = re.compile(r"\([^()]*,([^(),]*)\)")


class _Case(NamedTuple):
    """One row of a file, which the archives call a case: a series and its label."""

    line: int
    #: For each channel, its values as comma-separated text.
    channels: list[str]
    label: str | None


class _Contents(NamedTuple):
    """The contents of one file."""

    cases: list[_Case]
    #: The classes that the header declares, or None if the labels are numbers or absent.
    classes: list[str] | None


@dataclasses.dataclass(frozen=True)
class SeriesFormat(Format):
    """Time-series files. Training on them gives an `ArrayFormat` as the reader.

    An instance of this class reads such files for prediction, for any model that was trained on signals.
    """

    NAME, TITLE, SUFFIXES, PRIORITY = "series", "time series", (".ts",), -3

    layout: str = "NTC"

    @classmethod
    def claims(cls, file: File) -> bool:
        return files.holds_series(file)

    @classmethod
    def recognises(cls, source: Source) -> bool:
        if source.arrays is not None or (source.stored and source.stored.reader.NAME != "arrays"):
            return False
        parts = cls._files_by_set(source)
        return "train" in parts and cls.claims(parts["train"])

    @classmethod
    def open(cls, source: Source) -> Dataset:
        parts = cls._files_by_set(source)
        files.mark_set_files_read(source, parts)
        layout = source.options(ArrayOptions).layout or "NTC"
        if layout not in ("NTC", "NCT"):
            raise LoaderError(f"{source} holds signals, whose layout is NTC or NCT, and not {layout}.")
        request = Request(source.settings.of(TableOptions), source.findings)
        source.used.add("encoding")
        contents = {part: _read(parts[part], request) for part in PARTS if part in parts}
        classes = contents["train"].classes
        has_labels = contents["train"].cases[0].label is not None
        cases = {}
        for part, content in contents.items():
            if has_labels and content.cases[0].label is None:
                source.findings.add_warning(f"{parts[part]} is left out: it has no labels.")
            else:
                cases[part] = content.cases
        arrays = {
            f"x_{part}": _stack_cases(cases[part], parts[part], Form(layout), source.findings)
            for part in cases
        }
        dataset = dataset_of_arrays(arrays, str(source), source, layout)
        dataset.name_of = RowNames(
            [(str(parts[part]), np.array([case.line for case in cases[part]])) for part in cases]
        )
        if has_labels:
            labels = [case.label or "" for part in cases for case in cases[part]]
            dataset.answers = _check_labels(labels, classes, dataset)
            dataset.targets = Numbers.NAME if classes is None else Classes.NAME
            dataset.answer_source = "the label"
        return dataset

    @classmethod
    def for_model_of(cls, reader: Format, reading: Reading) -> Self | None:
        return None if reader.form is None or reader.form.layout == "NT" else cls(reader.form.layout)

    def working_bytes(self, upload: Upload) -> int:
        """Estimate the memory from the numbers of values (commas) and of channels (colons)."""
        return 80 * upload.content.count(b",") + 400 * upload.content.count(b":") + 8 * len(upload.content)

    def read(self, files: Sequence[File], reading: Reading) -> Iterator[Batch]:
        for file in files:
            cases, _ = _read(file, Request(reading.options(TableOptions), reading.findings))
            reading.admit(len(cases))
            sequences = _stack_cases(cases, file, Form(self.layout), reading.findings, reading.shape)
            yield Batch([f"{file}:{case.line}" for case in cases], sequences)

    @classmethod
    def _files_by_set(cls, source: Source) -> dict[str, Path]:
        if not source.is_folder:
            return {"train": source.path}
        if not any(file.suffix.lower() in (".ts", ".arff") for file in source.top_files()):
            return {}
        return files.find_set_files(source, (".ts", *files.SUFFIXES))


def _read(file: File, request: Request) -> _Contents:
    """Parse a .ts or an ARFF file, whichever its content shows it to be."""
    lines = read_lines(file, request)
    is_arff = any(line.lstrip().lower().startswith("@attribute") for line in lines)
    found = _parse_arff(lines, file) if is_arff else _parse_ts(lines, file)
    if not found.cases:
        raise LoaderError(f"{file} has no series below its line @data.")
    return found


def _parse_ts(lines: list[str], file: File) -> _Contents:
    """Parse a .ts file: ``@`` settings, then rows of channels and a label that are separated by colons."""
    rows = (
        (n, text)
        for n, line in enumerate(lines, 1)
        if (text := line.strip(cells.WHITESPACE)) and text[0] not in "#%"
    )
    header: dict[str, list[str]] = {}
    for number, text in rows:
        key, *words = text.split()
        if key.lower() == "@data":
            break
        if not key.startswith("@"):
            raise LoaderError(
                f"{file}, row {number}: {quoted(text)} is above the line @data, and is not a setting."
            )
        header[key[1:].lower()] = words

    def is_true(key: str) -> bool:
        return [word.lower() for word in header.get(key, [])[:1]] == ["true"]

    cases = []
    for number, text in rows:
        channels = (_TIMESTAMPED_VALUE.sub(r"\1", text) if is_true("timestamps") else text).split(":")
        label = channels.pop().strip() if is_true("classlabel") or is_true("targetlabel") else None
        if not channels:
            raise LoaderError(
                f"{file}, row {number}: there is no label after a colon. Is the file cut short?"
            )
        cases.append(_Case(number, channels, label))
    return _Contents(cases, header["classlabel"][1:] if is_true("classlabel") else None)


def _parse_arff(lines: list[str], file: File) -> _Contents:
    """Parse an ARFF file whose first attribute is a relation that holds the channels."""
    attributes, rows = arff.parse(lines, file)
    first, *others = attributes
    if first.kind != "relational" or len(others) > 1:
        names = listed([quoted(each.name) for each in attributes])
        raise LoaderError(f"{file} must have a relation of series and then a label, and has {names}.")
    cases = [_Case(number, row[0].splitlines(), row[1] if others else None) for number, row in rows]
    return _Contents(cases, others[0].categories if others else None)


def _stack_cases(
    cases: list[_Case], file: File, form: Form, findings: Findings, shape: tuple[int, ...] | None = None
) -> np.ndarray:
    """Return the cases as one array, padded with NaN.

    In prediction, `shape` is that of the model's raw samples.
    """
    channels = len(cases[0].channels)
    steps = max(text.count(",") + 1 for case in cases for text in case.channels or [""])
    if shape is not None and (channels != shape[1 - form.step_axis] or steps > form.steps_of(shape)):
        raise LoaderError(
            f"{file} has {counted(channels, 'channel')} and up to {counted(steps, 'step')}, "
            f"and the net takes {shape[1 - form.step_axis]:,} and {form.steps_of(shape):,}."
        )
    if len(cases) * channels * steps > MAX_CELLS:
        raise LoaderError(f"{file} would give more than the limit of {MAX_CELLS:,} values.")
    values = np.full((len(cases), channels, steps), np.nan)
    for case, into in zip(cases, values, strict=True):
        where = f"{file}, row {case.line}"
        if len(case.channels) != channels:
            raise LoaderError(
                f"{where}: {counted(len(case.channels), 'channel')}, where the first row has {channels}."
            )
        for text, channel in zip(case.channels, into, strict=True):
            numbers = _parse_values(text.split(","), where)
            channel[: len(numbers)] = numbers
    interpolate_missing(list(values), lambda index: f"{file}, row {cases[index].line}", findings)
    return values if form.layout == "NCT" else np.ascontiguousarray(values.swapaxes(1, 2))


def _parse_values(texts: list[str], where: str) -> np.ndarray:
    """Parse the values of one channel, with NaN for those that are missing.

    `where` names the row in errors.
    """
    with contextlib.suppress(ValueError):  # This is quicker, and works if no value is missing.
        if np.isfinite(values := np.array(texts, float)).all():
            return values
    # `cells.number` gives NaN for a missing value, and infinity for text that is not a number.
    values = np.array([cells.number(text.strip(cells.WHITESPACE), ".") for text in texts])
    if (is_wrong := np.isinf(values)).any():
        raise LoaderError(f"{where}: {quoted(texts[is_wrong.argmax()])} is not a number.")
    return values


def _check_labels(labels: list[str], classes: list[str] | None, dataset: Dataset) -> np.ndarray:
    """Check the labels and return them as an array.

    Whole-number classes stay integers, as they do in tables.
    """
    numbers = np.array([cells.number(label, ".") for label in labels])
    if classes is None:
        is_wrong, fault = ~np.isfinite(numbers), "is not a number"
    else:
        declared = {name.casefold() for name in classes}
        is_wrong = np.array([label.casefold() not in declared if declared else not label for label in labels])
        fault = f"is none of the declared classes, {listed(classes)}"
    if is_wrong.any():
        index = int(is_wrong.argmax())
        raise LoaderError(f"{dataset.name_of(index)}: the label {quoted(labels[index])} {fault}.")
    if classes is None:
        return numbers
    are_integers = all(re.fullmatch(r"0|-?[1-9]\d{0,8}", label) for label in labels)
    return numbers.astype(int) if are_integers else np.array(labels)
