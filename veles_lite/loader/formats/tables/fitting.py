"""What a column learns from the training rows: its categories, or its range and what fills its gaps."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from veles_lite.loader.formats.dataset import ArraySamples, Samples
from veles_lite.loader.formats.tables.cells import GAPS
from veles_lite.loader.formats.tables.schema import Cells, Column, encode, spans
from veles_lite.loader.formats.tables.table import Factors

if TYPE_CHECKING:
    from veles_lite.loader.formats.tables import TableFormat

#: A text column keeps only this many of its commonest categories, unless it is in ``categorical_columns``.
MOST_FOUND_CATEGORIES = 100


def fitted(column: Column, held: Cells) -> Column:
    """Return `column` with its categories, or its median, range and flag, fitted to the cells `held`."""
    if held is None:
        return column
    if isinstance(held, Factors):
        declared = set(column.categories or ())
        counts = category_counts(held, declared)
        most = max(MOST_FOUND_CATEGORIES, len(declared))
        commonest = sorted(counts, key=lambda text: (-counts[text], text))[:most]
        return dataclasses.replace(column, categories=sorted(commonest))
    known = held[~np.isnan(held)]
    if not len(known):
        return dataclasses.replace(column, fill=0.0, flagged=True, range=None)
    ends = [float(known.min()), float(known.max())] if column.kind == "number" else None
    median = float(np.partition(known, len(known) // 2)[len(known) // 2])
    return dataclasses.replace(column, fill=median, flagged=len(known) < len(held), range=ends)


def category_counts(held: Factors, declared: set[str]) -> Counter[str]:
    """Count each category. All spellings of a missing value count as "", except those in `declared`."""
    counts = Counter[str]()
    for text, count in zip(held.texts, np.bincount(held.codes).tolist(), strict=False):
        if count:
            counts["" if text in GAPS and text not in declared else text] += count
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
                samples[:, start] if _is_whole(held) else held
                for held, start in zip(parsed, starts, strict=True)
            ]
            for samples, parsed in parts
        ]

    def __call__(self, numbers: np.ndarray) -> tuple[Samples, TableFormat]:
        rows, columns, has_changed = np.sort(numbers) - sum(self._counts[:-1]), [], False
        for old, *cells in zip(self._reader.columns, *self._cells, strict=True):
            new = fitted(old, _only(cells[-1], rows))
            if self._keeps_inputs:
                new = dataclasses.replace(new, categories=old.categories, flagged=old.flagged)
            has_changed |= (new.categories, new.flagged) != (old.categories, old.flagged)
            has_changed |= new.fill != old.fill and not all(map(_is_whole, cells))
            columns.append(new)
        reader = dataclasses.replace(self._reader, columns=columns)
        if not has_changed:
            return self.samples, reader
        parts = zip(self._cells, self._counts, strict=True)
        return ArraySamples([encode(columns, cells, count, self._who) for cells, count in parts]), reader


def decoded(reader: TableFormat, samples: np.ndarray) -> list[Cells]:
    """Recover the parsed cells from encoded samples, using their flags and one-hot codes.

    A pack has only samples.
    """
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


def _is_whole(held: Cells) -> bool:
    """Return whether `held` is a numeric column without missing values."""
    return isinstance(held, np.ndarray) and not np.isnan(held).any()


def _only(held: Cells, rows: np.ndarray) -> Cells:
    """Return the cells of these rows, leaving out those in no category."""
    if isinstance(held, Factors):
        codes = held.codes[rows]
        return Factors(held.texts, codes[codes >= 0])
    return None if held is None else held[rows]
