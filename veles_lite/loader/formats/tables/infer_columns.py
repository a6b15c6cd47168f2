"""Infers the kind of each input column of a training table: number, category, date, constant or ID.

Among the parsed values of a column, NaN marks a missing cell, and infinity a cell that did not parse.
"""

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
#: A column that mixes numbers and words holds serials, such as ticket numbers, if it has at least this many
#: distinct words, and a word in at least one row out of `_ROWS_PER_SERIAL`.
_MIN_SERIALS, _ROWS_PER_SERIAL = 10, 10
#: Matches names such as id, user_id, id_user, customerId, uuid, index, no., # and row_number.
_ID_NAME = re.compile(
    r"(?i:(.*[\W_])?(id|uuid)|index|idx|id[\W_].*|no\.?|nr\.?|#|row([\W_]?n\w*)?)|.*[a-z](Id|ID)"
)
#: Two values of `LeftOut.reason`, and what the warning says after "is left out" for each.
_AN_ID, _ROW_ORDER = "an ID", "the order of the rows"
_EXPLANATIONS = {
    _AN_ID: " as an ID",
    _ROW_ORDER: ": it follows the order of the rows, and that order gives the label away",
}


class LeftOut(NamedTuple):
    """A column that is not learnt from, with the reason."""

    name: str
    reason: str
    #: For a numeric column, the constant input that takes its place, so that the other columns keep their
    #: positions in a sample. Any other column gives no input at all.
    placeholder: Column | None = None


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
    categorical = {*map(table.find, options.categorical_columns)}
    numeric = {*map(table.find, options.numeric_columns)}
    if both := sorted(categorical & numeric):
        raise LoaderError(
            f"The column {quoted(both[0])} is in both categorical_columns and numeric_columns. "
            "Remove it from one."
        )
    categorical |= table.categorical - numeric  # The user's setting overrules what the file declares.
    found: list[Column | LeftOut] = []
    for name in names:
        # A column of an unreadable type is an error at once. A column that some rows are too short to have is
        # an error only if it is used.
        if name in table.faults and table.faults[name].row is None:
            table.require(name)
        cell_type = table.cell_type(name)
        must_keep = name in numeric or len(names) == 1
        if name in categorical:
            found.append(_declared_categories(table, name))
        elif cell_type == "date":
            found.append(_date_column(table, name, labels, options, findings, must_keep=must_keep))
        elif name in numeric or (cell_type == "number" and not _has_meaningful_words(table, name)):
            found.append(_numeric_column(table, name, labels, findings, must_keep=must_keep))
        else:
            found.append(_text_column(table, name, findings))
    _report_columns(found, findings)
    inputs = (each if isinstance(each, Column) else each.placeholder for each in found)
    columns = [column for column in inputs if column is not None]
    if not columns:
        reasons = listed(
            [f"{quoted(each.name)} is {each.reason}" for each in found if isinstance(each, LeftOut)]
        )
        hint = f": {reasons}." if found else ". Are its cells divided by , ; or tabs?"
        raise LoaderError(f"{table.who} has no column to learn from{hint}")
    if not any(column.is_read for column in columns):  # Only placeholders remain, but a net can run on those.
        findings.add_warning(f"No column of {table.who} is left to learn from.")
    return columns


def step_columns(
    table: Table, names: list[str], labels: Sequence[np.ndarray], options: TableOptions, findings: Findings
) -> list[Column]:
    """Return a `Column` for each time step of a table whose rows are sequences.

    The first column is left out if it is an ID or leaks the label, unless it is in ``numeric_columns``.
    """
    if not names:
        raise LoaderError(f"{table.who} has no column to learn from. Are its cells divided by , ; or tabs?")
    first, *rest = names
    if rest and first not in map(table.find, options.numeric_columns):
        if is_named_like_an_id(first):
            findings.add_fact(f"Left out: {quoted(first)} ({_AN_ID}).")
            names = rest
        elif table.cell_type(first) == "number" and _leaks_label(first, table.numbers(first), labels):
            findings.add_fact(f"Left out: {quoted(first)} ({_ROW_ORDER}).")
            findings.add_warning(_left_out_warning(first, _EXPLANATIONS[_ROW_ORDER], "numeric_columns"))
            names = rest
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


def _has_meaningful_words(table: Table, name: str) -> bool:
    """Return whether the words in a column of mostly numbers are categories or serials, and not typos."""
    values = table.numbers(name)
    if not (is_word := np.isinf(values)).any():
        return False
    texts, codes = table.factorize(name)
    words = {texts[code] for code in np.unique(codes[is_word])}
    if any(map(cells.is_number, words)):  # This number is too large, or has another decimal mark.
        return False
    look_like_serials = len(words) >= _MIN_SERIALS and _ROWS_PER_SERIAL * is_word.sum() >= len(table)
    return bool(look_like_serials or are_mixed_categories(values, codes))


def _numeric_column(
    table: Table, name: str, labels: Sequence[np.ndarray], findings: Findings, *, must_keep: bool
) -> Column | LeftOut:
    """Return what becomes of a column of numbers. `must_keep` skips the checks for an ID and for a leak."""
    column, values = Column(name, "number", unit=table.unit(name)), table.numbers(name)
    if (is_invalid := np.isinf(values)).any():
        index, terms = int(is_invalid.argmax()), _keep_or_ignore("categorical_columns", name)
        advice = remedy("Correct it, or if the column is not one of numbers, set {} or {}.", *terms)
        if index == 0 and not table.has_header:
            advice += remedy(" If this row names the columns, set {}.", keyword("header", True))
        refuse_cell(table, name, index, column, advice)
    column = fit_column(column, values)
    if column.range is None:
        return LeftOut(name, "empty")
    if column.range[0] == column.range[1] and not column.flagged:
        return LeftOut(name, "constant", Column(name, "constant", fill=column.fill))
    if must_keep:
        return column
    is_id = is_named_like_an_id(name) and len(np.unique(values)) == len(values) and are_whole(values)
    if is_id or _leaks_label(name, values, labels):
        reason = _AN_ID if is_id else _ROW_ORDER
        findings.add_warning(_left_out_warning(name, _EXPLANATIONS[reason], "numeric_columns"))
        return LeftOut(name, reason, Column(name, "id", fill=column.fill))
    _warn_if_id_like(name, values, findings)
    return column


def _leaks_label(name: str, values: np.ndarray, labels: Sequence[np.ndarray]) -> bool:
    """Return whether a numeric column follows the order of the rows, and so gives a label away."""
    return any(leaks_label_by_order(values, label, time_columns.is_time(name, values)) for label in labels)


def _warn_if_id_like(name: str, values: np.ndarray, findings: Findings) -> None:
    """Warn if a column that is kept as a number may be an ID."""
    counts_up = len(values) >= MIN_ROWS and values[0] in (0, 1) and (np.diff(values) == 1).all()
    if counts_up or (is_named_like_an_id(name) and name.casefold().endswith("id")):
        advice = remedy("If it is a quantity, set {}; if not, {}.", *_keep_or_ignore("numeric_columns", name))
        findings.add_warning(
            f"The column {quoted(name)} {'counts up' if counts_up else 'is named like an ID'}, "
            f"and is learned from as a number. {advice}"
        )


def _date_column(
    table: Table,
    name: str,
    labels: Sequence[np.ndarray],
    options: TableOptions,
    findings: Findings,
    *,
    must_keep: bool,
) -> Column | LeftOut:
    """Return what becomes of a column that mostly holds dates. `must_keep` skips the check for a leak."""
    days, date_format = read_dates(table, name, options.date_format)
    known, has_days = days[np.isfinite(days)], "%d" in date_format or "%j" in date_format
    if (is_invalid := np.isinf(days)).any():
        # The season 2011-12 parses as a month but 2012-13 does not. Such a column is text, and has no typo.
        if not (len(known) and has_days) and name not in map(table.find, options.numeric_columns):
            return _text_column(table, name, findings)
        terms = keyword("date_format"), keyword("ignore_columns", [name])
        advice = remedy("Correct it, or set {}, or {}.", *terms)
        refuse_cell(table, name, int(is_invalid.argmax()), Column(name, "date"), advice)
    if known.min() == known.max() and len(known) == len(days):
        return LeftOut(name, "constant")
    if not must_keep and any(leaks_label_by_order(days, label, is_time=True) for label in labels):
        findings.add_warning(_left_out_warning(name, _EXPLANATIONS[_ROW_ORDER], "numeric_columns"))
        return LeftOut(name, _ROW_ORDER)
    kind = "time" if (known % 1).any() else "date" if has_days else "month"
    return fit_column(Column(name, kind, unit=date_format), days)


def _text_column(table: Table, name: str, findings: Findings) -> Column | LeftOut:
    """Return a text column as categories, unless it is constant, an ID or free text."""
    factors = table.factorize(name)
    counts = category_counts(factors, declared=set())
    if len(counts) == 1:
        return LeftOut(name, "empty" if "" in counts else "constant")
    distinct, filled = len(counts.keys() - {""}), len(table) - counts[""]
    if is_named_like_an_id(name) and distinct == filled:
        return LeftOut(name, _AN_ID)
    if distinct > max(MIN_ROWS, filled / 2):
        example = quoted(next(filter(None, counts)))
        reason = f": it has {distinct:,} different texts, such as {example}, in {filled:,} rows"
        findings.add_warning(_left_out_warning(name, reason, "categorical_columns"))
        return LeftOut(name, "free text")
    # Short codes, such as a and A, may well differ only in case.
    if len({text.casefold() for text in counts}) < len(counts) and max(map(len, counts)) > 2:
        findings.add_warning(
            f"Some categories of {quoted(name)} differ only in capitals, and count as different ones."
        )
    if len(counts) > MAX_INFERRED_CATEGORIES:
        findings.add_fact(
            f"The column {quoted(name)} has {len(counts):,} categories. "
            f"Only the {MAX_INFERRED_CATEGORIES} commonest are used."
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
    gaps_heading = "Missing values filled with the training median, and flagged"

    def add(heading: str, name: str, remark: str = "") -> None:
        groups.setdefault(heading, []).append(f"{quoted(name)} ({remark})" if remark else quoted(name))

    for column in found:
        if isinstance(column, LeftOut):
            add("Left out", column.name, column.reason)
        elif column.categories is not None:
            gaps = ", one for missing values" if "" in column.categories else ""
            add("One-hot", column.name, counted(len(column.categories), "category", "categories") + gaps)
        else:
            add("Numbers" if column.kind == "number" else "Dates", column.name, column.unit)
            if column.flagged:
                add(gaps_heading, column.name)
    for heading in ("Numbers", "One-hot", "Dates", gaps_heading, "Left out"):
        if heading in groups:
            findings.add_fact(f"{heading}: {listed(groups[heading], 8)}.")
