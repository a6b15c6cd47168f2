"""Finds out from a training table what each of its columns is."""

from __future__ import annotations

import re
from typing import NamedTuple

import numpy as np

from veles_lite.error import LoaderError
from veles_lite.loader._findings import Findings, counted, listed, quoted
from veles_lite.loader.formats.tables import cells
from veles_lite.loader.formats.tables.options import TableOptions
from veles_lite.loader.formats.tables.schema import Column, read_dates, refuse_cell
from veles_lite.loader.formats.tables.table import Table

#: Of a column in ``categorical_columns``, and of any other.
MOST_CATEGORIES, _MOST_FOUND_CATEGORIES = 1000, 100
#: Numbers and words together are categories, such as 1, 2 and 3+, if there are no more different ones.
_MOST_GRADES = 20
_ENOUGH_ROWS = 10
_ID_NAME = re.compile(
    r"(?i:(.*[\W_])?(id|uuid)|index|idx|id[\W_].*|no\.?|nr\.?|#|row([\W_]?n\w*)?)|.*[a-z](Id|ID)"
)
_LABEL_NAMES = ("label", "labels", "target", "class", "outcome", "diagnosis", "species", "survived", "y")


class LeftOut(NamedTuple):
    name: str
    reason: str


def is_named_like_an_id(name: str) -> bool:
    return bool(_ID_NAME.fullmatch(name))


def is_named_like_a_label(name: str) -> bool:
    return name.casefold() in _LABEL_NAMES and name.casefold() != "y"


def choose_label(table: Table, names: list[str], findings: Findings) -> str:
    """The last column, with a warning if another is likelier."""
    *others, last = names
    folded = {name.casefold(): name for name in others}
    likelier = [
        folded[name] for name in _LABEL_NAMES if name in folded and not (name == "y" and "x" in folded)
    ]
    stems = [name.rstrip("0123456789") for name in (names[0], *names[-3:])]
    if len(names) > 3 and stems[0] != stems[1] == stems[2] == stems[3] and table.has_header:
        likelier.append(names[0])  # The last is one of a series, such as pixel783.
    if likelier and last.casefold() not in _LABEL_NAMES:
        findings.doubt(
            f"The last column, {quoted(last)}, is predicted, but {quoted(likelier[0])} looks more like the "
            f"label. If it is, set label_column={likelier[0]!r}."
        )
    return last


def label_column(table: Table, name: str, is_text: bool, targets: str | None) -> Column:
    """The column to predict, as a number or a category. Labels are not retyped: 007 is not 7."""
    table.require(name)
    form, unit = table.form(name)
    as_text = Column(name, "category")
    if targets != "values" and (is_text or form != "number"):
        return as_text
    column, values = Column(name, "number", unit=unit), table.numbers(name, unit)
    if targets != "values" and (unit or not (values > np.floor(values)).any()):
        texts, codes = table.factors(name)
        are_few = targets == "labels" or len(texts) <= min(_MOST_GRADES, len(table) / 2)
        too_long = any(text.lstrip("-").isdigit() and len(text) > 15 for text in texts)
        if any(re.fullmatch(r"0\d+", text) for text in texts) or (are_few and too_long):
            return as_text
        if _are_grades(values, codes) or (are_few and unit and not np.isinf(values).any()):
            return as_text
    if np.isinf(values).any():
        remedy = f" Mend it, or if the labels are classes, set categorical_columns=[{name!r}]."
        refuse_cell(table, name, int(np.isinf(values).argmax()), column, remedy * (targets != "values"))
    return column


def input_columns(table: Table, names: list[str], options: TableOptions, findings: Findings) -> list[Column]:
    categorical = {*map(table.find, options.categorical_columns)}
    numeric = {*map(table.find, options.numeric_columns)}
    found: list[Column | LeftOut] = []
    for name in names:
        form, unit = ("number", table.form(name)[1]) if name in numeric else table.form(name)
        if name in categorical or name in table.categorical:
            found.append(_asked_categories(table, name))
        elif form == "number":
            found.append(_numbers(table, name, unit, name in numeric or len(names) == 1, findings))
        elif form == "date":
            found.append(_dates(table, name, options.date_format, findings))
        else:
            found.append(_words(table, name, findings))
    columns = [column for column in found if isinstance(column, Column)]
    _tell(found, findings)
    if not columns:
        reasons = listed(
            [f"{quoted(each.name)} is {each.reason}" for each in found if isinstance(each, LeftOut)]
        )
        hint = f": {reasons}." if found else ". Are its cells divided by , ; or tabs?"
        raise LoaderError(f"{table.who} has no column to learn from{hint}")
    if not any(column.is_read for column in columns):
        findings.doubt(f"No column of {table.who} is left to learn from.")
    return columns


def _asked_categories(table: Table, name: str) -> Column:
    categories = sorted(table.factors(name)[0])
    if len(categories) > MOST_CATEGORIES:
        raise LoaderError(
            f"The column {quoted(name)} of {table.who} has {len(categories):,} categories; "
            f"the limit is {MOST_CATEGORIES:,}. If it is an ID, put it in ignore_columns."
        )
    return Column(name, "category", categories)


def _numbers(table: Table, name: str, unit: str, is_wanted: bool, findings: Findings) -> Column | LeftOut:
    values = table.numbers(name, unit)
    if (wrong := np.isinf(values)).any():
        texts, codes = table.factors(name)
        odd = {texts[code] for code in np.unique(codes[wrong])}
        are_codes = len(odd) >= _ENOUGH_ROWS and 10 * wrong.sum() >= len(table)  # Such as ticket numbers.
        if (are_codes or _are_grades(values, codes)) and not any(map(cells.is_number, odd)):
            return _words(table, name, findings)
        index = int(wrong.argmax())
        remedy = (
            f" Mend it, or if the column is not one of numbers, set categorical_columns=[{name!r}] or "
            f"ignore_columns=[{name!r}]."
            + " If this row names the columns, set header=True."
            * (index == 0 and not table.has_header)
        )
        refuse_cell(table, name, index, Column(name, "number", unit=unit), remedy)
    known = np.sort(values[~np.isnan(values)])
    if not len(known):
        return LeftOut(name, "empty")
    fill, flagged = float(known[len(known) // 2]), len(known) < len(table)
    if known[0] == known[-1] and not flagged:
        return Column(name, "constant", fill=fill)
    if not is_wanted and not flagged and _is_id(name, values, known, findings):
        return Column(name, "id", fill=fill)
    return Column(name, "number", None, fill, flagged, unit, [float(known[0]), float(known[-1])])


def _are_grades(values: np.ndarray, codes: np.ndarray) -> bool:
    """Whether the words among these numbers come back, as a slip of the pen would not."""
    counts, words = np.bincount(codes), np.unique(codes[np.isinf(values)])
    return bool(len(words)) and len(counts) <= _MOST_GRADES and counts[words].min() > 1


def _is_id(name: str, values: np.ndarray, ordered: np.ndarray, findings: Findings) -> bool:
    is_named = is_named_like_an_id(name)
    counts_up = len(values) >= _ENOUGH_ROWS and values[0] in (0, 1) and (np.diff(values) == 1).all()
    if is_named and np.diff(ordered).all() and not (ordered % 1).any():
        findings.doubt(
            f"The column {quoted(name)} is left out as an ID. To learn from it, "
            f"set numeric_columns=[{name!r}]; "
            f"to silence this, ignore_columns=[{name!r}]."
        )
        return True
    if counts_up or (is_named and name.casefold().endswith("id")):
        findings.doubt(
            f"The column {quoted(name)} {'counts up' if counts_up else 'is named like an ID'}, "
            "and is learned from "
            f"as a number. If it is no quantity, set ignore_columns=[{name!r}]; if it is, numeric_columns."
        )
    return False


def _dates(table: Table, name: str, date_format: str | None, findings: Findings) -> Column | LeftOut:
    days, date_format = read_dates(table, name, date_format)
    known = np.sort(days[np.isfinite(days)])
    if (wrong := np.isinf(days)).any():
        if not len(known):
            return _words(table, name, findings)
        remedy = f" Mend it, or set date_format, or ignore_columns=[{name!r}]."
        refuse_cell(table, name, int(wrong.argmax()), Column(name, "date"), remedy)
    if known[0] == known[-1] and len(known) == len(days):
        return LeftOut(name, "constant")
    kind = "time" if (known % 1).any() else "date"
    return Column(name, kind, None, float(known[len(known) // 2]), len(known) < len(days), date_format)


def _words(table: Table, name: str, findings: Findings) -> Column | LeftOut:
    texts, codes = table.factors(name)
    counts: dict[str, int] = {}
    for text, count in zip(texts, np.bincount(codes).tolist(), strict=True):
        text = "" if text in cells.GAPS else text
        counts[text] = counts.get(text, 0) + count
    if len(counts) == 1:
        return LeftOut(name, "empty" if "" in counts else "constant")
    distinct, filled = len(counts) - ("" in counts), len(table) - counts.get("", 0)
    if is_named_like_an_id(name) and distinct == filled:
        return LeftOut(name, "an ID")
    if distinct > max(_ENOUGH_ROWS, filled / 2):
        findings.doubt(
            f"The column {quoted(name)} is left out: it has {distinct:,} different texts, such as "
            f"{quoted(next(filter(None, counts)))}, in {filled:,} rows. To learn from them, set "
            f"categorical_columns=[{name!r}]; to silence this, ignore_columns=[{name!r}]."
        )
        return LeftOut(name, "free text")
    if len({text.casefold() for text in counts}) < len(counts) and max(map(len, counts)) > 2:
        findings.doubt(
            f"Some categories of {quoted(name)} differ only in capitals, and count as different ones."
        )
    if len(counts) > _MOST_FOUND_CATEGORIES:
        findings.say(
            f"Of the {len(counts):,} categories of {quoted(name)}, "
            f"the {_MOST_FOUND_CATEGORIES} commonest count."
        )
    commonest = sorted(counts, key=lambda text: (-counts[text], text))[:_MOST_FOUND_CATEGORIES]
    return Column(name, "category", sorted(commonest))


def _tell(found: list[Column | LeftOut], findings: Findings) -> None:
    groups: dict[str, list[str]] = {}

    def add(heading: str, name: str, remark: str = "") -> None:
        groups.setdefault(heading, []).append(quoted(name) + f" ({remark})" * bool(remark))

    for column in found:
        if isinstance(column, LeftOut):
            add("Left out", *column)
        elif not column.is_read:
            add("Left out", column.name, column.kind.replace("id", "an ID"))
        elif column.categories is not None:
            gaps = ", one for gaps" * ("" in column.categories)
            add("One-hot", column.name, counted(len(column.categories), "category", "categories") + gaps)
        else:
            add("Numbers" if column.kind == "number" else "Dates", column.name, column.unit)
            if column.flagged:
                add("Gaps filled with the training median, and flagged", column.name)
    for heading in sorted(groups, key=lambda heading: "NODGL".index(heading[0])):
        findings.say(f"{heading}: {listed(groups[heading], 8)}.")
