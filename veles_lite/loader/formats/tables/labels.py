"""Chooses the columns of a table that are predicted, and reads them as classes, tags or numbers.

Among the parsed values of a column, NaN marks a missing cell, and infinity a cell that did not parse.
"""

from __future__ import annotations

import dataclasses
import re
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from veles_lite.error import LoaderError
from veles_lite.loader.findings import Findings
from veles_lite.loader.formats.tables import cells, sequence_rows
from veles_lite.loader.formats.tables.infer_columns import (
    MAX_MIXED_CATEGORIES,
    are_mixed_categories,
    is_named_like_an_id,
)
from veles_lite.loader.formats.tables.match_schema import Matched
from veles_lite.loader.formats.tables.schema import MAX_CELLS, Column, refuse_cell
from veles_lite.loader.formats.tables.table import Table
from veles_lite.support.remedies import keyword, remedy
from veles_lite.support.text import counted, listed, quoted
from veles_lite.tasks import Takes

#: A column with one of `_CERTAIN_NAMES` is the label. The other `_LABEL_NAMES` only suggest that.
_CERTAIN_NAMES = ("label", "labels", "target")
_LABEL_NAMES = (*_CERTAIN_NAMES, "class", "outcome", "diagnosis", "species", "survived")
_TAG_SEPARATORS = "|;, "
#: The words that a column of tags may use in place of 1 and 0.
_YES_AND_NO = {
    **dict.fromkeys(("yes", "y", "true", "t", "x", "ja", "wahr", "oui", "vrai", "sí", "si"), 1.0),
    **dict.fromkeys(("no", "n", "false", "f", "nein", "falsch", "non", "faux"), 0.0),
}


def choose_label(table: Table, names: list[str]) -> str:
    """Return the label column among `names`: one whose name says that it is the label, or else the last.

    Raise `LoaderError` if another column looks more like a label than the last, but is not certain.
    """
    *others, last = names
    folded = {name.casefold(): name for name in others}
    if last.casefold() in (*_CERTAIN_NAMES, "y"):
        return last
    certain = [folded[name] for name in _CERTAIN_NAMES if name in folded]
    if len(certain) == 1 and last.casefold() not in _LABEL_NAMES:
        return certain[0]
    if sequence_rows.has_ucr_layout(table) and names[0] == table.names[0]:
        return names[0]
    likely = [folded[name] for name in _LABEL_NAMES if name in folded]
    if "y" in folded and "x" not in folded:
        likely.append(folded["y"])
    first, *rest = [name for name in others if not is_named_like_an_id(name)] + [last]
    if _precedes_numbered_series(table, first, rest):
        likely.append(first)
    if likely and (certain or last.casefold() not in _LABEL_NAMES):
        terms = (
            keyword("label_column", x if table.has_header else table.names.index(x))
            for x in (likely[0], last)
        )
        advice = remedy("Set {} or {}.", *terms, otherwise="Name the one to predict label.")
        raise LoaderError(
            f"It is unclear what to predict in {table.who}: the last column, {quoted(last)}, or "
            f"{quoted(likely[0])}, which looks more like a label. {advice}"
        )
    return last


def joint_labels_for_images(table: Table, names: list[str], takes: Takes | None) -> list[str]:
    """Return the columns that are all predicted from a table's images, or nothing if just one is."""
    names = [name for name in names if not is_named_like_an_id(name)]
    if takes is Takes.CLASS or any(name.casefold() in _LABEL_NAMES for name in names):
        return []
    tags = [name for name in names if holds_yes_or_no(table, name)]
    if len(tags) > 1 and tags[-1] == names[-1]:
        return tags
    return names if len(names) > 1 and all(table.cell_type(name) == "number" for name in names) else []


def tag_separator(table: Table, name: str, takes: Takes | None, findings: Findings) -> str | None:
    """Return the separator if a label's cells list several tags, as "scab rust" does, or else None."""
    is_typed = isinstance(table.columns[name], np.ndarray)
    if takes is Takes.NUMBERS or is_typed or table.cell_type(name) in ("date", "picture"):
        return None
    if table.cell_type(name) == "number" and not np.isinf(table.numbers(name)).any():
        return None
    texts = [text for text in table.factorize(name).texts if text not in cells.MISSING]
    if not (mark := next((mark for mark in _TAG_SEPARATORS if any(mark in text for text in texts)), None)):
        return None
    lists = [split_tags(text, mark) for text in texts]
    tags, alone = {tag for each in lists for tag in each}, {each[0] for each in lists if len(each) == 1}
    # Class names share words too, as "very good" and "very bad" do, but those words never stand alone.
    combines = any(len(each) > 1 and alone.issuperset(each) for each in lists) and len(tags) <= len(texts)
    # Lists of tags also differ in length, and use few tags compared with the number of different lists.
    varies = len(set(map(len, lists))) > 1 and len(tags) * (2 if mark == " " else 1) < len(texts)
    is_asked = takes is Takes.YES_OR_NO and len(texts) > 2 and any(len(each) > 1 for each in lists)
    if not (is_asked or varies or combines):
        return None
    if takes is not Takes.CLASS and (is_asked or varies or mark != " " or not _has_a_phrase(lists)):
        return mark
    terms = keyword("targets", "tags"), keyword("categorical_columns", [name])
    findings.add_warning(
        f"The cells of {quoted(name)} seem to list tags, and each list counts as a class of its own. "
        f"{remedy('For tags, set {}; to silence this, {}.', *terms)}"
    )
    return None


def _has_a_phrase(lists: list[list[str]]) -> bool:
    """Return whether a cell's words occur in no other cell, as with "hip hop" beside "pop" and "pop rock"."""
    counts = Counter(word for each in lists for word in each)
    return any(len(each) > 1 and all(counts[word] == 1 for word in each) for each in lists)


def label_columns(
    table: Table, names: list[str], categorical: Collection[str], takes: Takes | None, separator: str | None
) -> list[Column]:
    """Return a `Column` for each label, of the kind "category", "number", "tag" or "tags".

    A "tag" column holds yes or no, and a "tags" column lists names. `separator` comes from `tag_separator`.
    """
    for name in names:
        table.require(name)
        if table.cell_type(name) == "picture" and name not in categorical:
            raise LoaderError(
                f"The column {quoted(name)} of {table.who} names images, which cannot be predicted. "
                "Masks go in a folder of their own, beside that of their images."
            )
    if len(names) == 1 and separator is not None:
        return [Column(names[0], "tags", unit=separator)]
    if len(names) == 1:
        label = _label_column(table, names[0], names[0] in categorical, takes)
        # An empty list of categories, in place of None, tells `unlabelled_mask` that NA is a class.
        return [dataclasses.replace(label, categories=[]) if names[0] in categorical else label]
    if takes is Takes.CLASS:
        advice = remedy("For several of yes and no, use {}.", keyword("loss_function", "binary"))
        raise LoaderError(
            f"Classes come from one column, not from {listed(list(map(quoted, names)))}. {advice}"
        )
    are_numbers = all(table.cell_type(name) == "number" for name in names)
    if takes is Takes.NUMBERS or (
        takes is None and are_numbers and not all(holds_yes_or_no(table, name) for name in names)
    ):
        return [_label_column(table, name, False, Takes.NUMBERS) for name in names]
    # If a column never says no, its empty cells mean no.
    return [Column(name, "tag", flagged=0 not in parse_yes_or_no(table, name)) for name in names]


def _label_column(table: Table, name: str, is_categorical: bool, takes: Takes | None) -> Column:
    """Return a single label as a number or a category. Codes stay text, so that 007 and 7 differ."""
    cell_type, unit = table.cell_type(name), table.unit(name)
    as_text = Column(name, "category")
    if takes is not Takes.NUMBERS and (is_categorical or cell_type != "number"):
        return as_text
    column, values = Column(name, "number", unit=unit), table.numbers(name, unit)
    # Whole numbers, and numbers with a unit such as "3rd", may be the names of classes.
    if takes is not Takes.NUMBERS and (unit or not (values > np.floor(values)).any()):
        texts, codes = table.factorize(name)
        are_few = takes is Takes.CLASS or len(texts) <= min(MAX_MIXED_CATEGORIES, len(table) / 2)
        # Floats hold only 15 digits exactly.
        too_long = any(text.lstrip("-").isdigit() and len(text) > 15 for text in texts)
        if any(re.fullmatch(r"0\d+", text) for text in texts) or (are_few and too_long):
            return as_text
        if are_mixed_categories(values, codes) or (are_few and unit and not np.isinf(values).any()):
            return as_text
    if np.isinf(values).any():
        advice = remedy(
            "Correct it, or if the labels are classes, set {}.", keyword("categorical_columns", [name])
        )
        refuse_cell(
            table, name, int(np.isinf(values).argmax()), column, "" if takes is Takes.NUMBERS else advice
        )
    return column


def _precedes_numbered_series(table: Table, first: str, rest: list[str]) -> bool:
    """Return whether `rest` is a numbered series, such as pixel0 to pixel783, and `first` is not."""
    if len(rest) < 3 or not sequence_rows.are_numbered(table, rest):
        return False
    if not table.has_header:
        is_word = table.cell_type(first) == "words"
        return table.holds_classes(first) and (is_word or not table.holds_classes(rest[-1]))
    is_value = table.cell_type(first) == "number" or table.holds_classes(first)
    return is_value and sequence_rows.letters_of(first) != sequence_rows.letters_of(rest[0])


def unlabelled_mask(table: Table, name: str, label: Column) -> np.ndarray:
    """Return a mask of the rows that have no label. In one of the ``categorical_columns``, NA is a class."""
    table.require(name)
    if label.kind in ("number", "tag"):
        return np.isnan(_numbers(table, name, label))
    texts, codes = table.factorize(name)
    if label.kind == "tags":  # An empty cell means no tags, unless all cells are empty.
        is_missing = [text in cells.MISSING and (bool(text) or len(texts) == 1) for text in texts]
    elif label.categories is None:
        is_missing = [text in cells.MISSING for text in texts]
    else:
        is_missing = [not text for text in texts]
    return np.array(is_missing)[codes]


def drop_unlabelled(table: Table, name: str, label: Column, findings: Findings) -> Table:
    """Return the table without the rows that have no label, and warn if there were any."""
    if not (gaps := unlabelled_mask(table, name, label)).any():
        return table
    if gaps.all():
        advice = remedy("Set {} to what to predict.", keyword("label_column"))
        raise LoaderError(f"The column {quoted(name)} of {table.who} is empty. {advice}")
    advice = ""
    if label.kind == "category" and (word := next(filter(None, table.texts(name, gaps)), "")):
        advice = remedy(f" If {word!r} is a class, set {{}}.", keyword("categorical_columns", [name]))
    findings.add_warning(
        f"Left out of {table.who}, having no {quoted(name)} to predict: {counted(int(gaps.sum()), 'row')} "
        f"({listed(table.rows[gaps].tolist())}).{advice}"
    )
    return table.select_rows(~gaps)


def codes_or_values(table: Table, label: Column) -> np.ndarray:
    """Return integer codes if the label looks like classes, or else its values as floats."""
    if label.kind != "number":
        return table.factorize(label.name).codes
    values = table.numbers(label.name, label.unit)
    distinct = np.unique(values)
    are_classes = 4 * len(distinct) <= len(values) and not (distinct % 1).any()
    return np.searchsorted(distinct, values) if are_classes else values


def answers_of(
    tables: Sequence[Matched], labels: list[Column], takes: Takes | None, findings: Findings
) -> tuple[np.ndarray, list[str] | None]:
    """Return the answers of all `tables`, and the names of their classes or tags if they have any.

    The answers are class numbers, a 0 or 1 for each tag, or the numbers to predict.
    """
    first = labels[0]
    if first.kind == "category":
        return _class_numbers(tables, first.name, findings)
    if first.kind == "tags":
        return _listed_tags(tables, first)
    columns = [
        np.concatenate([_valid_numbers(table, names[label.name], label) for table, names in tables])
        for label in labels
    ]
    if len(labels) > 1:
        return np.column_stack(columns), [label.name for label in labels] if first.kind == "tag" else None
    values, given = columns[0], tables[-1].table.label_names  # The training table is the last.
    are_classes = given and takes is not Takes.NUMBERS and np.isin(values, range(len(given))).all()
    return (values.astype(np.int32), given) if are_classes else (values, None)


def weights_of(table: Table, name: str) -> np.ndarray:
    """Return the sample weights in the column `name`, or ones if the table lacks that column."""
    if not table.has(name):
        return np.ones(len(table))
    return _valid_numbers(table, table.find(name), Column(name, "number"))


def groups_of(tables: Sequence[Table], name: str) -> np.ndarray:
    """Return a group number for each row of all `tables`, or -1 where the cell or the column is missing."""
    numbers, parts = dict[str, int](), []
    for table in tables:
        if not table.has(name):
            parts.append(np.full(len(table), -1))
            continue
        found = table.find(name)
        table.require(found)
        texts, codes = table.factorize(found)
        known = [-1 if text in cells.MISSING else numbers.setdefault(text, len(numbers)) for text in texts]
        parts.append(np.array(known)[codes])
    return np.concatenate(parts)


def split_tags(cell: str, separator: str) -> list[str]:
    """Return the tags that a cell lists. Brackets and quotes, as in a Python or JSON list, are stripped."""
    return [tag for part in cell.strip("[]").split(separator) if (tag := part.strip(" '\""))]


def _listed_tags(tables: Sequence[Matched], label: Column) -> tuple[np.ndarray, list[str]]:
    """Return a multi-hot row for each cell that lists tags, and the names of the tags."""
    factors = [table.factorize(column_names[label.name]) for table, column_names in tables]
    lists = [[split_tags(text, label.unit) for text in texts] for texts, _ in factors]
    names = sorted({tag for part in lists for tags in part for tag in tags})
    if len(names) * sum(len(table) for table, _ in tables) > MAX_CELLS:
        raise LoaderError(f"The {len(names):,} tags would give more than the limit of {MAX_CELLS:,} values.")
    numbers, parts = {tag: number for number, tag in enumerate(names)}, []
    for part, (_, codes) in zip(lists, factors, strict=True):
        rows = np.zeros((len(part), len(names)), np.uint8)
        for row, tags in zip(rows, part, strict=True):
            row[[numbers[tag] for tag in tags]] = 1
        parts.append(rows[codes])
    return np.concatenate(parts), names


def _class_numbers(tables: Sequence[Matched], name: str, findings: Findings) -> tuple[np.ndarray, list[str]]:
    """Return the class number of each row, and the sorted class names."""
    factors = [table.factorize(column_names[name]) for table, column_names in tables]
    classes = sorted({text for texts, _ in factors for text in texts})
    if len({text.casefold() for text in classes}) < len(classes):
        findings.add_warning(
            f"Some labels in {quoted(name)} differ only in capitals, and count as different classes."
        )
    numbers = {text: number for number, text in enumerate(classes)}
    answers = [np.array([numbers[text] for text in texts], np.int32)[codes] for texts, codes in factors]
    return np.concatenate(answers), classes


def parse_yes_or_no(table: Table, name: str) -> np.ndarray:
    """Parse a column: 1 for yes, 0 for no, NaN for a missing value, and infinity for anything else."""
    texts, codes = table.factorize(name)
    values = np.array([_YES_AND_NO.get(text.casefold(), cells.number(text, table.decimal)) for text in texts])
    return np.where(np.isin(values, (0, 1)) | np.isnan(values), values, np.inf)[codes]


def holds_yes_or_no(table: Table, name: str) -> bool:
    """Return whether a column holds yes and no.

    About 1% of its cells may be something else, so that a typo is later reported with its row.
    """
    values = parse_yes_or_no(table, name)
    allowed = 1 + len(values) // 100 if len(values) >= 20 else 0
    return not np.isnan(values).all() and np.isinf(values).sum() <= allowed


def _numbers(table: Table, name: str, label: Column) -> np.ndarray:
    """Parse a label column of numbers or of yes and no. In a flagged tag column, an empty cell means no."""
    if label.kind == "number":
        return table.numbers(name, label.unit)
    values = parse_yes_or_no(table, name)
    return np.where(table.is_among(name, [""]), 0, values) if label.flagged else values


def _valid_numbers(table: Table, name: str, label: Column) -> np.ndarray:
    """Return the values of a label column, or raise an error that names its first invalid cell."""
    table.require(name)
    if (is_invalid := np.isinf(values := _numbers(table, name, label))).any():
        index = int(is_invalid.argmax())
        if label.kind == "number":
            refuse_cell(table, name, index, label)
        raise LoaderError(
            f"{table.where(index, name)}: {quoted(table.text(name, index))} is neither yes nor no."
        )
    return values
