"""Reads the columns that are predicted: one of classes or of tags, or several of numbers or of yes and no."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from veles_lite.error import LoaderError
from veles_lite.loader.findings import Findings
from veles_lite.loader.formats.tables import cells
from veles_lite.loader.formats.tables.match_schema import Matched
from veles_lite.loader.formats.tables.schema import MOST_CELLS, Column, refuse_cell
from veles_lite.loader.formats.tables.table import Table
from veles_lite.support.remedies import remedy, setting
from veles_lite.support.text import counted, listed, quoted
from veles_lite.tasks import Takes

#: The words that a column of tags may use in place of 1 and 0.
_YES_AND_NO = {
    **dict.fromkeys(("yes", "y", "true", "t", "x", "ja", "wahr", "oui", "vrai", "sí", "si"), 1.0),
    **dict.fromkeys(("no", "n", "false", "f", "nein", "falsch", "non", "faux"), 0.0),
}


def unlabelled(table: Table, name: str, label: Column) -> np.ndarray:
    """Return a mask of the rows that have no label. In one of the ``categorical_columns``, NA is a class."""
    table.require(name)
    if label.kind in ("number", "tag"):
        return np.isnan(_numbers(table, name, label))
    texts, codes = table.factors(name)
    if label.kind == "tags":  # An empty cell means no tags, unless all cells are empty.
        return np.array([text in cells.GAPS and (bool(text) or len(texts) == 1) for text in texts])[codes]
    return np.array([text in cells.GAPS if label.categories is None else not text for text in texts])[codes]


def labelled_rows(table: Table, name: str, label: Column, findings: Findings) -> Table:
    """Return the table without the rows that have no label, and warn if there were any."""
    if not (gaps := unlabelled(table, name, label)).any():
        return table
    if gaps.all():
        advice = remedy("Set {} to what to predict.", setting("label_column"))
        raise LoaderError(f"The column {quoted(name)} of {table.who} is empty. {advice}")
    texts, advice = table.texts(name), ""
    if label.kind == "category" and (
        word := next(filter(None, map(texts.__getitem__, np.flatnonzero(gaps))), "")
    ):
        advice = remedy(f" If {word!r} is a class, set {{}}.", setting("categorical_columns", [name]))
    findings.doubt(
        f"Left out of {table.who}, having no {quoted(name)} to predict: {counted(int(gaps.sum()), 'row')} "
        f"({listed(table.rows[gaps].tolist())}).{advice}"
    )
    return table.only(~gaps)


def classes_or_values(table: Table, label: Column) -> np.ndarray:
    """Return integer codes if the label looks like classes, or else its values as floats."""
    if label.kind != "number":
        return table.factors(label.name).codes
    values = table.numbers(label.name, label.unit)
    distinct, codes = np.unique(values, return_inverse=True)
    return codes if 4 * len(distinct) <= len(values) and not (distinct % 1).any() else values


def answers_of(
    tables: Sequence[Matched], labels: list[Column], takes: Takes | None, findings: Findings
) -> tuple[np.ndarray, list[str] | None]:
    """Return the answers of all `tables`, and the names of their classes or tags if they have any.

    The answers are class numbers, a 0 or 1 for each tag, or the numbers to predict.
    """
    first = labels[0]
    if first.kind == "category":
        return _classes(tables, first.name, findings)
    if first.kind == "tags":
        return _listed_tags(tables, first)
    columns = [np.concatenate([_checked(table, own[x.name], x) for table, own in tables]) for x in labels]
    if len(labels) > 1:
        return np.column_stack(columns), [label.name for label in labels] if first.kind == "tag" else None
    values, given = columns[0], tables[-1][0].label_names
    are_classes = given and takes is not Takes.NUMBERS and np.isin(values, range(len(given))).all()
    return (values.astype(np.int32), given) if are_classes else (values, None)


def weights_of(table: Table, name: str) -> np.ndarray:
    """Return the sample weights in the column `name`, or ones if the table lacks that column."""
    if not table.has(name):
        return np.ones(len(table))
    return _checked(table, table.find(name), Column(name, "number"))


def groups_of(tables: Sequence[Table], name: str) -> np.ndarray:
    """Return a group number for each row of all `tables`.

    It is -1 where the cell or the whole column is missing.
    """
    numbers, parts = dict[str, int](), []
    for table in tables:
        if not table.has(name):
            parts.append(np.full(len(table), -1))
            continue
        table.require(own := table.find(name))
        texts, codes = table.factors(own)
        known = [-1 if text in cells.GAPS else numbers.setdefault(text, len(numbers)) for text in texts]
        parts.append(np.array(known)[codes])
    return np.concatenate(parts)


def tags_in(cell: str, separator: str) -> list[str]:
    """Return the tags that a cell lists. Brackets and quotes, as in a Python or JSON list, are stripped."""
    return [tag for part in cell.strip("[]").split(separator) if (tag := part.strip(" '\""))]


def _listed_tags(tables: Sequence[Matched], label: Column) -> tuple[np.ndarray, list[str]]:
    """Return a multi-hot row for each cell that lists tags, and the names of the tags."""
    factors = [table.factors(own[label.name]) for table, own in tables]
    lists = [[tags_in(text, label.unit) for text in texts] for texts, _ in factors]
    names = sorted({tag for part in lists for tags in part for tag in tags})
    if len(names) * sum(len(table) for table, _ in tables) > MOST_CELLS:
        raise LoaderError(f"The {len(names):,} tags would give more than the limit of {MOST_CELLS:,} values.")
    numbers, parts = {tag: number for number, tag in enumerate(names)}, []
    for part, (_, codes) in zip(lists, factors, strict=True):
        rows = np.zeros((len(part), len(names)), np.uint8)
        for row, tags in zip(rows, part, strict=True):
            row[[numbers[tag] for tag in tags]] = 1
        parts.append(rows[codes])
    return np.concatenate(parts), names


def _classes(tables: Sequence[Matched], name: str, findings: Findings) -> tuple[np.ndarray, list[str]]:
    """Return the class number of each row, and the sorted class names."""
    factors = [table.factors(own[name]) for table, own in tables]
    classes = sorted({text for texts, _ in factors for text in texts})
    if len({text.casefold() for text in classes}) < len(classes):
        findings.doubt(
            f"Some labels in {quoted(name)} differ only in capitals, and count as different classes."
        )
    numbers = {text: number for number, text in enumerate(classes)}
    answers = [np.array([numbers[text] for text in texts], np.int32)[codes] for texts, codes in factors]
    return np.concatenate(answers), classes


def yes_or_no(table: Table, name: str) -> np.ndarray:
    """Parse a column: 1 for yes, 0 for no, NaN for a missing value, and infinity for anything else."""
    texts, codes = table.factors(name)
    values = np.array([_YES_AND_NO.get(text.casefold(), cells.number(text, table.decimal)) for text in texts])
    return np.where(np.isin(values, (0, 1)) | np.isnan(values), values, np.inf)[codes]


def holds_yes_or_no(table: Table, name: str) -> bool:
    """Return whether a column holds yes and no.

    About 1% of other cells are allowed, and later refused by row.
    """
    values = yes_or_no(table, name)
    return not np.isnan(values).all() and np.isinf(values).sum() <= (len(values) >= 20) + 0.01 * len(values)


def _numbers(table: Table, name: str, label: Column) -> np.ndarray:
    """Parse a label column of numbers or of yes and no. In a flagged tag column, an empty cell means no."""
    if label.kind == "number":
        return table.numbers(name, label.unit)
    values = yes_or_no(table, name)
    return np.where(np.array(table.texts(name)) == "", 0, values) if label.flagged else values


def _checked(table: Table, name: str, label: Column) -> np.ndarray:
    """Return the values of a label column, or raise an error that names its first invalid cell."""
    table.require(name)
    if (wrong := np.isinf(values := _numbers(table, name, label))).any():
        index = int(wrong.argmax())
        if label.kind == "number":
            refuse_cell(table, name, index, label)
        raise LoaderError(
            f"{table.where(index, name)}: {quoted(table.texts(name)[index])} is neither yes nor no."
        )
    return values
