"""Recognises and reads tables whose rows are sequences, with a column for each time step.

The UCR and UEA archives are the usual collections of time series for classification. Their files have names
such as ``GunPoint_TRAIN.tsv``, and are recognised without any setting.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

import numpy as np

from veles_lite.error import LoaderError
from veles_lite.loader.findings import Findings
from veles_lite.loader.formats.tables.files import has_ucr_name
from veles_lite.loader.formats.tables.schema import Column, refuse_cell
from veles_lite.loader.formats.tables.table import Table
from veles_lite.support.remedies import keyword, remedy
from veles_lite.support.text import counted

#: A table with fewer columns is not taken for sequences unless the user says so.
_MIN_STEPS = 8
#: Columns are taken for the steps of a signal if the median correlation between neighbours exceeds this.
_MIN_CORRELATION = 0.8


def letters_of(name: str) -> str:
    """Return the letters of a column's name, such as ``pixel`` for ``pixel_12``."""
    return re.sub(r"[\d\W_]+", "", name)


def are_numbered(table: Table, names: Sequence[str]) -> bool:
    """Return whether these are numeric columns whose names differ only in their numbers."""
    return len(set(map(letters_of, names))) == 1 and all(
        table.cell_type(name) in ("number", None) for name in names
    )


def look_like_steps(table: Table, names: Sequence[str]) -> bool:
    """Return whether these columns seem to be the time steps of a signal.

    They must be numbered columns of an ARFF file, or of a file that is named as in the UCR archive.
    """
    is_arff = table.file is not None and table.file.name.lower().endswith(".arff")
    if not (is_arff or has_ucr_name(table.file)) or len(names) < _MIN_STEPS or not are_numbered(table, names):
        return False
    if has_ucr_name(table.file):
        return True
    # An ARFF file may be a plain table. Its columns are steps only if neighbours are correlated.
    values = np.nan_to_num(np.column_stack([table.numbers(name) for name in names]), posinf=0, neginf=0)
    values -= values.mean(0)
    values /= np.maximum(values.std(0), np.finfo(float).tiny)
    return bool(np.median((values[:, 1:] * values[:, :-1]).mean(0)) > _MIN_CORRELATION)


def has_ucr_layout(table: Table) -> bool:
    """Return whether the table has the UCR layout: no header, and an integer class before each signal."""
    first, *rest = table.names
    if table.has_header or not has_ucr_name(table.file) or not look_like_steps(table, rest):
        return False
    # The first column is the class, unless the last one looks more like it.
    return table.holds_integers(first) and (table.holds_classes(first) or not table.holds_classes(rest[-1]))


def label_beside_steps(table: Table) -> str | None:
    """Return the label column of a table of sequences: the first or last, if it clearly is not a step."""
    if len(table.names) < 3:
        return None
    first, *between, last = table.names
    if not are_numbered(table, between):
        return None
    if has_ucr_layout(table):
        return first
    return next((name for name in (first, last) if not are_numbered(table, [name, between[0]])), None)


def read_sequences(
    table: Table, names: Sequence[str], layout: str, findings: Findings, is_resumed: bool = False
) -> np.ndarray:
    """Return the rows as sequences of one channel. Missing values at a row's end stay NaN, as padding.

    Any other missing value is interpolated in a signal, and is an error among tokens. A resumed run
    interpolates tokens too, because a run of an earlier release may have been trained on the result.
    """
    values = np.empty((len(table), len(names)))
    for step, name in enumerate(names):
        values[:, step] = table.numbers(name)
        if (is_wrong := np.isinf(values[:, step])).any():
            advice = remedy("If the column is not a step, set {}.", keyword("ignore_columns", [name]))
            refuse_cell(
                table, name, int(is_wrong.argmax()), Column(name, "number", unit=table.unit(name)), advice
            )
    if layout == "NT" and not is_resumed:
        _refuse_missing_tokens(table, names, values)
    sequences = list(values[:, None])  # Each is a view of one row, so `values` is filled in place.
    interpolate_missing(sequences, lambda index: f"{table.who}, row {table.rows[index]}", findings)
    return values if layout == "NT" else np.expand_dims(values, layout.index("C"))


def _refuse_missing_tokens(table: Table, names: Sequence[str], tokens: np.ndarray) -> None:
    """Raise `LoaderError` if a token is missing before the end of its row."""
    is_missing = np.isnan(tokens)
    if (precedes_a_token := is_missing[:, :-1] & ~is_missing[:, 1:]).any():
        row = int(precedes_a_token.any(1).argmax())
        where = table.where(row, names[is_missing[row].argmax()])
        raise LoaderError(
            f"{where}: a token is missing, and only the end of a row may be empty. "
            "Fill in a token that stands for an unknown one, or remove the row."
        )


def interpolate_missing(
    sequences: Sequence[np.ndarray], name_of: Callable[[int], str], findings: Findings
) -> None:
    """Interpolate missing values in place, up to each sequence's last known step.

    Each sequence has the shape (channels, steps).
    """
    filled, first = 0, None
    for index, sequence in enumerate(sequences):
        if not (gaps := np.isnan(sequence)).any():
            continue
        if gaps.all():
            raise LoaderError(f"{name_of(index)}: the sequence has no values. Remove it.")
        end = np.flatnonzero(~gaps.all(0))[-1] + 1
        for channel, is_gap in zip(sequence[:, :end], gaps[:, :end], strict=True):
            if is_gap.any():
                known = np.flatnonzero(~is_gap)
                channel[is_gap] = (
                    np.interp(np.flatnonzero(is_gap), known, channel[known]) if len(known) else 0
                )
                filled, first = filled + int(is_gap.sum()), first or name_of(index)
    if filled:
        findings.add_warning(
            f"Interpolated from their neighbours: {counted(filled, 'missing value')}, the first in {first}."
        )
