"""Gives the members of an ensemble one common preprocessing.

Members that were trained on different rows of a table have different categories and fill values. The ensemble
reads a table into common samples, and a `Conversion` turns those into each member's own.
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

#: Marks a missing value in a common column that has no flag for it. Float32 represents it exactly.
_MISSING = -(2.0**127)


class Conversion(NamedTuple):
    """Turns common raw samples into those of one member.

    Its indices may point to a zero after the last input.
    """

    #: Input i of the member is the sum of the common inputs at ``sources[:, i]``.
    sources: np.ndarray
    #: If the common input at ``witnesses[i]`` equals ``marks[i]``, the value was missing, and input i is
    #: ``fills[i]`` instead.
    witnesses: np.ndarray
    marks: np.ndarray
    fills: np.ndarray

    def __call__(self, samples: np.ndarray) -> np.ndarray:
        padded = np.pad(samples, ((0, 0), (0, 1)))
        return np.where(padded[:, self.witnesses] == self.marks, self.fills, padded[:, self.sources].sum(1))


def in_common(members: Sequence[Preprocessing]) -> Preprocessing:
    """Return the preprocessing of an ensemble, or raise if its members were trained on different data.

    It is the first member's, with the mean of all thresholds. For tables it has the inputs of all members.
    """
    first = members[0]
    for number, other in enumerate(members[1:], 2):
        if _unfitted(other.reader) != _unfitted(first.reader):
            _refuse("reader", first.reader, other.reader, number)
        for name in ("targets", "class_names", *(["raw_shape"] if other.reader == first.reader else [])):
            if (ours := getattr(first, name)) != (theirs := getattr(other, name)):
                _refuse(name.replace("_", " "), ours, theirs, number)
    if (thresholds := [each.threshold for each in members if each.threshold is not None])[1:]:
        first = dataclasses.replace(first, threshold=float(np.mean(thresholds)))
    tables = [each.reader for each in members if isinstance(each.reader, TableFormat)]
    if all(each == tables[0] for each in tables):
        return first
    columns = [_union(alike) for alike in zip(*(each.columns for each in tables), strict=True)]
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
    """Return the conversion from `common`, which `in_common` gave, or None if the member needs none."""
    if common.reader == member.reader:
        return None
    assert isinstance(common.reader, TableFormat) and isinstance(member.reader, TableFormat)
    shared, own = common.reader.columns, member.reader.columns
    (zero,), (width,) = common.raw_shape, member.raw_shape
    sources: list[list[int]] = [[] for _ in range(width)]
    witnesses, marks, fills = np.full(width, zero), np.ones(width), np.zeros(width)
    for whole, source, column, span in zip(shared, spans(shared), own, spans(own), strict=True):
        if whole.categories is not None:
            # A category that the member does not know matches one of its own that is spelled alike.
            indices = category_indices(whole.categories, column).tolist()
        else:
            indices = [index if index < column.width else -1 for index in range(whole.width)]
            if column.is_read and column.fill is not None:
                witnesses[span], marks[span] = (
                    (source.stop - 1, 1) if whole.flagged else (source.start, _MISSING)
                )
                fills[span] = encode([column], [np.array([np.nan])], 1, "A gap")[0]
        for start, index in enumerate(indices, source.start):
            if index >= 0:
                sources[span.start + index].append(start)
    most = max(map(len, sources))
    return Conversion(
        np.array([each + [zero] * (most - len(each)) for each in sources]).T, witnesses, marks, fills
    )


def _unfitted(reader: Format) -> Format:
    """Return `reader` without what was fitted to its own training rows."""
    return reader.unfitted() if isinstance(reader, TableFormat) else reader


def _union(alike: Sequence[Column]) -> Column:
    """Return a column that has the categories, the flag and the range of all these versions of one column."""
    first = alike[0]
    if first.categories is not None:
        return dataclasses.replace(
            first, categories=sorted({x for each in alike for x in each.categories or ()})
        )
    flagged, ends = any(each.flagged for each in alike), [end for each in alike for end in each.range or ()]
    fill = first.fill if flagged or all(each.fill == first.fill for each in alike) else _MISSING
    return dataclasses.replace(
        first, fill=fill, flagged=flagged, range=[min(ends), max(ends)] if ends else None
    )


def _refuse(what: str, ours: object, theirs: object, number: int) -> NoReturn:
    raise BadFormatError(
        f"Only models of the same data can be averaged. The {what} of the first is {ours!s:.200}, "
        f"and that of number {number} {theirs!s:.200}."
    )
