"""Infers the kind of each input column of a training table: number, category, date, constant or ID."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from veles_lite.error import LoaderError
from veles_lite.loader.findings import Findings
from veles_lite.loader.formats.tables import cells, time_columns
from veles_lite.loader.formats.tables.cleaning import MIN_ROWS, leaks_label_by_order
from veles_lite.loader.formats.tables.options import TableOptions
from veles_lite.loader.formats.tables.schema import (
    MAX_INFERRED_CATEGORIES,
    Column,
    category_counts,
    fit_column,
    read_dates,
    refuse_cell,
)
from veles_lite.loader.formats.tables.table import Table
from veles_lite.support.remedies import Term, keyword, remedy
from veles_lite.support.text import counted, listed, quoted
from veles_lite.tasks.classes import are_whole

#: The limit for a column in ``categorical_columns``.
_MAX_CATEGORIES = 1000
#: A column that mixes numbers and words, such as 1, 2 and 3+, is categorical up to this many distinct values.
MAX_MIXED_CATEGORIES = 20
_ID_NAME = re.compile(
    r"(?i:(.*[\W_])?(id|uuid)|index|idx|id[\W_].*|no\.?|nr\.?|#|row([\W_]?n\w*)?)|.*[a-z](Id|ID)"
)
#: The reason given for leaving out a column that leaks the label.
_LEAK_REASON = ": it follows the order of the rows, and that order gives the label away"


class LeftOut(NamedTuple):
    """A column that gives no input at all, with the reason."""

    name: str
    reason: str


def is_named_like_an_id(name: str) -> bool:
    """Return whether a column has a name such as ``id``, ``user_id``, ``customerId`` or ``index``."""
    return bool(_ID_NAME.fullmatch(name))


def are_mixed_categories(values: np.ndarray, codes: np.ndarray) -> bool:
    """Return whether the words in a column of numbers repeat, and so are categories rather than typos.

    `values` are the parsed cells, with infinity for words, and `codes` are those of `Table.factorize`.
    """
    counts, words = np.bincount(codes), np.unique(codes[np.isinf(values)])
    return bool(len(words)) and len(counts) <= MAX_MIXED_CATEGORIES and counts[words].min() > 1


def input_columns(
    table: Table, names: list[str], labels: Sequence[np.ndarray], options: TableOptions, findings: Findings
) -> list[Column]:
    """Return a `Column` for each of `names` that is not left out, and report what each became.

    `labels` has an array for each label column, in the form that `leaks_label_by_order` takes.
    """
    categorical = {*map(table.find, options.categorical_columns), *table.categorical}
    numeric = {*map(table.find, options.numeric_columns)}
    found: list[Column | LeftOut] = []
    for name in names:
        # A column of an unreadable type is an error at once. One that short rows lack is so only if used.
        if name in table.faults and table.faults[name].row is None:
            table.require(name)
        cell_type = table.cell_type(name)
        must_keep = name in numeric or len(names) == 1
        if name in categorical:
            found.append(_declared_categories(table, name))
        elif cell_type == "date":
            found.append(
                _date_column(table, name, () if must_keep else labels, options.date_format, findings)
            )
        elif cell_type == "number" or name in numeric:
            found.append(_numeric_column(table, name, None if must_keep else labels, findings))
        else:
            found.append(_text_column(table, name, findings))
    columns = [column for column in found if isinstance(column, Column)]
    _report_columns(found, findings)
    if not columns:
        reasons = listed(
            [f"{quoted(each.name)} is {each.reason}" for each in found if isinstance(each, LeftOut)]
        )
        hint = f": {reasons}." if found else ". Are its cells divided by , ; or tabs?"
        raise LoaderError(f"{table.who} has no column to learn from{hint}")
    if not any(column.is_read for column in columns):
        findings.add_warning(f"No column of {table.who} is left to learn from.")
    return columns


def step_columns(
    table: Table, names: list[str], labels: Sequence[np.ndarray], findings: Findings
) -> list[Column]:
    """Return a `Column` for each step of a table of sequences, leaving out a first column of IDs."""
    if names[1:] and (
        is_named_like_an_id(first := names[0])
        or (table.cell_type(first) == "number" and _is_id(first, table.numbers(first), labels, Findings()))
    ):
        findings.add_fact(f"Left out: {quoted(first)} (an ID).")
        names = names[1:]
    if not names:
        raise LoaderError(f"{table.who} has no column to learn from. Are its cells divided by , ; or tabs?")
    return [Column(name, "number") for name in names]


def _declared_categories(table: Table, name: str) -> Column:
    """Return a column that the user or the file declared categorical."""
    categories = sorted(table.factorize(name).texts)
    if len(categories) > _MAX_CATEGORIES:
        advice = remedy("If it is an ID, set {}.", keyword("ignore_columns", [name]))
        raise LoaderError(
            f"The column {quoted(name)} of {table.who} has {len(categories):,} categories; "
            f"the limit is {_MAX_CATEGORIES:,}. {advice}"
        )
    return Column(name, "category", categories)


def _numeric_column(
    table: Table, name: str, labels: Sequence[np.ndarray] | None, findings: Findings
) -> Column | LeftOut:
    """Return what becomes of a column that mostly holds numbers.

    If `labels` is None, the column is kept even if it looks like an ID.
    """
    column, values = Column(name, "number", unit=table.unit(name)), table.numbers(name)
    if (is_invalid := np.isinf(values)).any():
        texts, codes = table.factorize(name)
        words = {texts[code] for code in np.unique(codes[is_invalid])}
        are_codes = len(words) >= MIN_ROWS and 10 * is_invalid.sum() >= len(table)  # Such as ticket numbers.
        if (are_codes or are_mixed_categories(values, codes)) and not any(map(cells.is_number, words)):
            return _text_column(table, name, findings)
        index, terms = int(is_invalid.argmax()), _keep_or_ignore("categorical_columns", name)
        advice = remedy("Correct it, or if the column is not one of numbers, set {} or {}.", *terms)
        if index == 0 and not table.has_header:
            advice += remedy(" If this row names the columns, set {}.", keyword("header", True))
        refuse_cell(table, name, index, column, advice)
    column = fit_column(column, values)
    if column.range is None:
        return LeftOut(name, "empty")
    if column.range[0] == column.range[1] and not column.flagged:
        return Column(name, "constant", fill=column.fill)
    if labels is not None and _is_id(name, values, labels, findings):
        return Column(name, "id", fill=column.fill)
    return column


def _is_id(name: str, values: np.ndarray, labels: Sequence[np.ndarray], findings: Findings) -> bool:
    """Return whether a numeric column is an ID or leaks the label, and warn if so.

    It also warns of a column that only might be an ID, and returns False for that.
    """
    is_named = is_named_like_an_id(name)
    if is_named and len(np.unique(values)) == len(values) and are_whole(values):
        findings.add_warning(_left_out_warning(name, " as an ID", "numeric_columns"))
        return True
    if any(leaks_label_by_order(values, label, time_columns.is_time(name, values)) for label in labels):
        findings.add_warning(_left_out_warning(name, _LEAK_REASON, "numeric_columns"))
        return True
    counts_up = len(values) >= MIN_ROWS and values[0] in (0, 1) and (np.diff(values) == 1).all()
    if counts_up or (is_named and name.casefold().endswith("id")):
        advice = remedy("If it is a quantity, set {}; if not, {}.", *_keep_or_ignore("numeric_columns", name))
        findings.add_warning(
            f"The column {quoted(name)} {'counts up' if counts_up else 'is named like an ID'}, "
            f"and is learned from as a number. {advice}"
        )
    return False


def _date_column(
    table: Table, name: str, labels: Sequence[np.ndarray], date_format: str | None, findings: Findings
) -> Column | LeftOut:
    """Return what becomes of a column that mostly holds dates."""
    days, date_format = read_dates(table, name, date_format)
    known, has_days = days[np.isfinite(days)], "%d" in date_format or "%j" in date_format
    if (is_invalid := np.isinf(days)).any():
        if not (len(known) and has_days):  # Seasons such as 2011-12 and 2012-13 only look like months.
            return _text_column(table, name, findings)
        terms = keyword("date_format"), keyword("ignore_columns", [name])
        advice = remedy("Correct it, or set {}, or {}.", *terms)
        refuse_cell(table, name, int(is_invalid.argmax()), Column(name, "date"), advice)
    if known.min() == known.max() and len(known) == len(days):
        return LeftOut(name, "constant")
    if any(leaks_label_by_order(days, label, is_time=True) for label in labels):
        findings.add_warning(_left_out_warning(name, _LEAK_REASON, "numeric_columns"))
        return LeftOut(name, "the order of the rows")
    kind = "time" if (known % 1).any() else "date" if has_days else "month"
    return fit_column(Column(name, kind, unit=date_format), days)


def _text_column(table: Table, name: str, findings: Findings) -> Column | LeftOut:
    """Return a text column as categories, unless it is constant, an ID or free text."""
    counts = category_counts(factors := table.factorize(name), set())
    if len(counts) == 1:
        return LeftOut(name, "empty" if "" in counts else "constant")
    distinct, filled = len(counts.keys() - {""}), len(table) - counts[""]
    if is_named_like_an_id(name) and distinct == filled:
        return LeftOut(name, "an ID")
    if distinct > max(MIN_ROWS, filled / 2):
        example = quoted(next(filter(None, counts)))
        reason = f": it has {distinct:,} different texts, such as {example}, in {filled:,} rows"
        findings.add_warning(_left_out_warning(name, reason, "categorical_columns"))
        return LeftOut(name, "free text")
    if len({text.casefold() for text in counts}) < len(counts) and max(map(len, counts)) > 2:
        findings.add_warning(
            f"Some categories of {quoted(name)} differ only in capitals, and count as different ones."
        )
    if len(counts) > MAX_INFERRED_CATEGORIES:
        findings.add_fact(
            f"Of the {len(counts):,} categories of {quoted(name)}, "
            f"the {MAX_INFERRED_CATEGORIES} commonest count."
        )
    return fit_column(Column(name, "category"), factors)


def _keep_or_ignore(keeping: str, name: str) -> tuple[Term, Term]:
    """Return the setting that keeps a column, and the setting that leaves it out."""
    return keyword(keeping, [name]), keyword("ignore_columns", [name])


def _left_out_warning(name: str, reason: str, keeping: str) -> str:
    """Return the warning that a column is left out. `keeping` is the setting that would keep it."""
    advice = remedy("To learn from it, set {}; to silence this, {}.", *_keep_or_ignore(keeping, name))
    return f"The column {quoted(name)} is left out{reason}. {advice}"


def _report_columns(found: list[Column | LeftOut], findings: Findings) -> None:
    """Report what became of the columns, with one sentence for each kind."""
    groups: dict[str, list[str]] = {}
    filled = "Missing values filled with the training median, and flagged"

    def add(heading: str, name: str, remark: str = "") -> None:
        groups.setdefault(heading, []).append(f"{quoted(name)} ({remark})" if remark else quoted(name))

    for column in found:
        if isinstance(column, LeftOut):
            add("Left out", *column)
        elif not column.is_read:
            add("Left out", column.name, "an ID" if column.kind == "id" else column.kind)
        elif column.categories is not None:
            gaps = ", one for missing values" if "" in column.categories else ""
            add("One-hot", column.name, counted(len(column.categories), "category", "categories") + gaps)
        else:
            add("Numbers" if column.kind == "number" else "Dates", column.name, column.unit)
            if column.flagged:
                add(filled, column.name)
    for heading in ("Numbers", "One-hot", "Dates", filled, "Left out"):
        if heading in groups:
            findings.add_fact(f"{heading}: {listed(groups[heading], 8)}.")
