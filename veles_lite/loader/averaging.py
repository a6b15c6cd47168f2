"""Gives the members of an ensemble one common preprocessing, for prediction and export.

Members that were trained on different rows of a table have different categories, and different fill values
for missing cells. So the ensemble reads a table once into *common samples*, which have the inputs of all
members, and a `Conversion` turns those into the samples that one member expects.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import numpy as np

from veles_lite.error import BadFormatError
from veles_lite.loader.formats.base import Format
from veles_lite.loader.formats.tables import TableFormat
from veles_lite.loader.formats.tables.schema import Column, category_indices, encode, spans
from veles_lite.loader.preprocessing import Preprocessing

#: Marks a missing value in a common column that has no "is missing" input. Float32 represents it exactly.
_MISSING = -(2.0**127)


class Conversion(NamedTuple):
    """Turns common raw samples into those of one member.

    A column of zeros is appended to the common samples first, and unused indices point to that column.
    """

    #: Input i of the member is the sum of the common inputs at ``sources[:, i]``.
    sources: np.ndarray
    #: The three other fields handle missing values. The common input at ``missing_indicators[i]`` shows
    #: whether the cell was empty: it then equals ``marks[i]``, and the member's input i gets ``fills[i]``.
    missing_indicators: np.ndarray
    marks: np.ndarray
    fills: np.ndarray

    def __call__(self, samples: np.ndarray) -> np.ndarray:
        padded = np.pad(samples, ((0, 0), (0, 1)))
        return np.where(
            padded[:, self.missing_indicators] == self.marks, self.fills, padded[:, self.sources].sum(1)
        )


def common_preprocessing(members: Sequence[Preprocessing]) -> Preprocessing:
    """Return the preprocessing of an ensemble, or raise if its members were trained on different data.

    It is the first member's, with the mean of all thresholds. For tables it has the inputs of all members.
    """
    first = members[0]
    for number, other in enumerate(members[1:], 2):
        if _without_fitted_values(other.reader) != _without_fitted_values(first.reader):
            _refuse_difference("reader", first.reader, other.reader, number)
        compared = ["targets", "class_names"]
        if other.reader == first.reader:  # Otherwise different categories may explain different shapes.
            compared.append("raw_shape")
        for name in compared:
            if getattr(first, name) != getattr(other, name):
                _refuse_difference(name.replace("_", " "), getattr(first, name), getattr(other, name), number)
    thresholds = [each.threshold for each in members if each.threshold is not None]
    if len(thresholds) > 1:
        first = dataclasses.replace(first, threshold=float(np.mean(thresholds)))
    tables = [each.reader for each in members if isinstance(each.reader, TableFormat)]
    if all(each == tables[0] for each in tables):
        return first
    columns = [_merge_column(versions) for versions in zip(*(each.columns for each in tables), strict=True)]
    shape = (sum(column.width for column in columns),)
    return dataclasses.replace(
        first,
        reader=dataclasses.replace(tables[0], columns=columns),
        raw_shape=shape,
        sample_shape=shape,
        pipeline=[],  # Each member has its own.
        raw_dtype=np.result_type(*(each.raw_dtype for each in members)).name,
    )


def conversion(common: Preprocessing, member: Preprocessing) -> Conversion | None:
    """Return the conversion from the result of `common_preprocessing`, or None if the member needs none."""
    if common.reader == member.reader:
        return None
    assert isinstance(common.reader, TableFormat) and isinstance(member.reader, TableFormat)
    common_columns, columns = common.reader.columns, member.reader.columns
    (zero_column,), (width,) = common.raw_shape, member.raw_shape
    sources: list[list[int]] = [[] for _ in range(width)]
    # The column of zeros never equals 1, so by default no input counts as missing.
    missing_indicators, marks, fills = np.full(width, zero_column), np.ones(width), np.zeros(width)
    for common_column, common_span, column, span in zip(
        common_columns, spans(common_columns), columns, spans(columns), strict=True
    ):
        # For each common input of this column, `indices` has the member's input that it goes to, or -1.
        if common_column.categories is not None:
            indices = category_indices(common_column.categories, column).tolist()
        else:
            indices = [index if index < column.width else -1 for index in range(common_column.width)]
            if column.is_read and column.fill is not None:
                if common_column.flagged:  # The last input of such a column is 1 for a missing value.
                    missing_indicators[span], marks[span] = common_span.stop - 1, 1
                else:
                    missing_indicators[span], marks[span] = common_span.start, _MISSING
                fills[span] = encode([column], [np.array([np.nan])], 1, "A gap")[0]
        for common_index, index in enumerate(indices, common_span.start):
            if index >= 0:
                sources[span.start + index].append(common_index)
    longest = max(map(len, sources))
    padded_sources = [each + [zero_column] * (longest - len(each)) for each in sources]
    return Conversion(np.array(padded_sources).T, missing_indicators, marks, fills)


def _without_fitted_values(reader: Format) -> Format:
    """Return `reader` without what was fitted to its own training rows."""
    return reader.unfitted() if isinstance(reader, TableFormat) else reader


def _merge_column(versions: Sequence[Column]) -> Column:
    """Merge the members' versions of one column into one that loses nothing that any of them needs."""
    first = versions[0]
    if first.categories is not None:
        return dataclasses.replace(
            first, categories=sorted({x for each in versions for x in each.categories or ()})
        )
    flagged = any(each.flagged for each in versions)
    ends = [end for each in versions for end in each.range or ()]
    fill = first.fill if flagged or all(each.fill == first.fill for each in versions) else _MISSING
    return dataclasses.replace(
        first, fill=fill, flagged=flagged, range=[min(ends), max(ends)] if ends else None
    )


def _refuse_difference(what: str, of_first: object, of_other: object, number: int) -> NoReturn:
    raise BadFormatError(
        f"Only models of the same data can be averaged. Compare the {what} of the first model, "
        f"{of_first!s:.200}, with the {what} of model {number}, {of_other!s:.200}."
    )
