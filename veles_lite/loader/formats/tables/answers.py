"""The columns of a table that are predicted: one of classes, or any number of numbers or of yes and no."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence

import numpy as np

from veles_lite.error import LoaderError
from veles_lite.loader._findings import Findings, counted, listed, quoted
from veles_lite.loader.formats.tables import cells, inference
from veles_lite.loader.formats.tables.schema import Column, refuse_cell
from veles_lite.loader.formats.tables.table import Table

#: A table, and its own name for each column of the training table.
Matched = tuple[Table, dict[str, str]]
_YES_AND_NO = {
    **dict.fromkeys(("yes", "y", "true", "t", "x", "ja", "wahr", "oui", "vrai", "sí", "si"), 1.0),
    **dict.fromkeys(("no", "n", "false", "f", "nein", "falsch", "non", "faux"), 0.0),
}


def beside_pictures(table: Table, names: list[str], targets: str | None) -> list[str]:
    """Which of the other columns in a table of pictures are predicted together. Often none are."""
    names = [name for name in names if not inference.is_named_like_an_id(name)]
    if targets == "labels" or any(map(inference.is_named_like_a_label, names)):
        return []
    tags = [name for name in names if _holds_tags(table, name)]
    if len(tags) > 1 and tags[-1] == names[-1]:
        return tags
    return names if len(names) > 1 and all(table.form(name)[0] == "number" for name in names) else []


def label_columns(
    table: Table, names: list[str], categorical: Collection[str], targets: str | None
) -> list[Column]:
    for name in names:
        table.require(name)
        if table.form(name)[0] == "picture" and name not in categorical:
            raise LoaderError(
                f"The column {quoted(name)} of {table.who} names pictures, which cannot be predicted. "
                "Masks go in a folder of their own, beside that of their pictures."
            )
    if len(names) == 1:
        label = inference.label_column(table, names[0], names[0] in categorical, targets)
        return [dataclasses.replace(label, categories=[]) if names[0] in categorical else label]
    if targets == "labels":
        raise LoaderError(
            f"Classes come from one column, not from {listed(list(map(quoted, names)))}. For several of yes "
            'and no, use loss_function="binary".'
        )
    are_numbers = all(table.form(name)[0] == "number" for name in names)
    if targets == "values" or (
        targets is None and are_numbers and not all(_holds_tags(table, n) for n in names)
    ):
        return [inference.label_column(table, name, False, "values") for name in names]
    # Where a column never says no, that is what its empty cells mean.
    return [Column(name, "tag", flagged=0 not in _tags(table, name)) for name in names]


def unlabelled(table: Table, name: str, label: Column) -> np.ndarray:
    """A mask of the rows without a label. In one of the ``categorical_columns``, NA is a class."""
    table.require(name)
    if label.kind != "category":
        return np.isnan(_numbers(table, name, label))
    texts, codes = table.factors(name)
    return np.array([text in cells.GAPS if label.categories is None else not text for text in texts])[codes]


def labelled_rows(table: Table, name: str, label: Column, findings: Findings) -> Table:
    if not (gaps := unlabelled(table, name, label)).any():
        return table
    if gaps.all():
        raise LoaderError(
            f"The column {quoted(name)} of {table.who} is empty. Set label_column to what to predict."
        )
    texts = table.texts(name)
    word = next(filter(None, (texts[index] for index in np.flatnonzero(gaps))), "") * (
        label.kind == "category"
    )
    findings.doubt(
        f"Left out of {table.who}, having no {quoted(name)} to predict: {counted(int(gaps.sum()), 'row')} "
        f"({listed(table.rows[gaps].tolist())})."
        + f" If {word!r} is a class, set categorical_columns=[{name!r}]."
        * bool(word)
    )
    return table.only(~gaps)


def answers_of(
    tables: Sequence[Matched], labels: list[Column], targets: str | None, findings: Findings
) -> tuple[np.ndarray, list[str] | None]:
    """The numbers to predict; or the numbers of the classes, or the yeses and noes, and their names."""
    first = labels[0]
    if first.kind == "category":
        return _classes(tables, first.name, findings)
    columns = [np.concatenate([_checked(table, own[x.name], x) for table, own in tables]) for x in labels]
    if len(labels) > 1:
        return np.column_stack(columns), [label.name for label in labels] if first.kind == "tag" else None
    values, given = columns[0], tables[-1][0].label_names
    are_classes = given and targets != "values" and np.isin(values, range(len(given))).all()
    return (values.astype(np.int32), given) if are_classes else (values, None)


def weights_of(table: Table, name: str) -> np.ndarray:
    """A table for validation or testing need not have any."""
    if name.casefold() not in map(str.casefold, table.names):
        return np.ones(len(table))
    return _checked(table, table.find(name), Column(name, "number"))


def _classes(tables: Sequence[Matched], name: str, findings: Findings) -> tuple[np.ndarray, list[str]]:
    factors = [table.factors(own[name]) for table, own in tables]
    classes = sorted({text for texts, _ in factors for text in texts})
    if len({text.casefold() for text in classes}) < len(classes):
        findings.doubt(
            f"Some labels in {quoted(name)} differ only in capitals, and count as different classes."
        )
    numbers = {text: number for number, text in enumerate(classes)}
    answers = [np.array([numbers[text] for text in texts], np.int32)[codes] for texts, codes in factors]
    return np.concatenate(answers), classes


def _tags(table: Table, name: str) -> np.ndarray:
    """1, 0, NaN for a gap, and infinity for anything else."""
    texts, codes = table.factors(name)
    values = np.array([_YES_AND_NO.get(text.casefold(), cells.number(text, table.decimal)) for text in texts])
    return np.where(np.isin(values, (0, 1)) | np.isnan(values), values, np.inf)[codes]


def _holds_tags(table: Table, name: str) -> bool:
    """A few slips do not change what a column is. They are refused by their rows."""
    values = _tags(table, name)
    return not np.isnan(values).all() and np.isinf(values).sum() <= (len(values) >= 20) + 0.01 * len(values)


def _numbers(table: Table, name: str, label: Column) -> np.ndarray:
    if label.kind == "number":
        return table.numbers(name, label.unit)
    values = _tags(table, name)
    return np.where(np.array(table.texts(name)) == "", 0, values) if label.flagged else values


def _checked(table: Table, name: str, label: Column) -> np.ndarray:
    table.require(name)
    if (wrong := np.isinf(values := _numbers(table, name, label))).any():
        index = int(wrong.argmax())
        if label.kind == "number":
            refuse_cell(table, name, index, label)
        raise LoaderError(
            f"{table.where(index, name)}: {quoted(table.texts(name)[index])} is neither yes nor no."
        )
    return values
