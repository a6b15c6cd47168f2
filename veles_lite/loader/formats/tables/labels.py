"""Chooses the columns of a table that are predicted, and reads them as classes, tags or numbers."""

from __future__ import annotations

import dataclasses
import re
from collections import Counter
from collections.abc import Collection

import numpy as np

from veles_lite.error import LoaderError
from veles_lite.loader.findings import Findings
from veles_lite.loader.formats.tables import answers, cells, steps
from veles_lite.loader.formats.tables.inference import MOST_GRADES, are_grades, is_named_like_an_id
from veles_lite.loader.formats.tables.schema import Column, refuse_cell
from veles_lite.loader.formats.tables.table import Table
from veles_lite.support.remedies import remedy, setting
from veles_lite.support.text import listed, quoted
from veles_lite.tasks import Takes

#: A column with one of `_SURE_NAMES` is the label. One with another of `_LABEL_NAMES` may also be an input.
_SURE_NAMES = ("label", "labels", "target")
_LABEL_NAMES = (*_SURE_NAMES, "class", "outcome", "diagnosis", "species", "survived")
_TAG_SEPARATORS = "|;, "


def choose_label(table: Table, names: list[str]) -> str:
    """Return the label column: one that is surely the label, or else the last.

    Raise if another is merely likely.
    """
    *others, last = names
    folded = {name.casefold(): name for name in others}
    if last.casefold() in (*_SURE_NAMES, "y"):
        return last
    sure = [folded[name] for name in _SURE_NAMES if name in folded]
    if len(sure) == 1 and last.casefold() not in _LABEL_NAMES:
        return sure[0]
    if steps.has_its_class_first(table) and names[0] == table.names[0]:
        return names[0]
    likely = [folded[name] for name in _LABEL_NAMES if name in folded]
    if "y" in folded and "x" not in folded:
        likely.append(folded["y"])
    first, *rest = [name for name in others if not is_named_like_an_id(name)] + [last]
    if _stands_apart(table, first, rest):
        likely.append(first)
    if likely and (sure or last.casefold() not in _LABEL_NAMES):
        terms = (
            setting("label_column", x if table.has_header else table.names.index(x))
            for x in (likely[0], last)
        )
        advice = remedy("Set {} or {}.", *terms, otherwise="Name the one to predict label.")
        raise LoaderError(
            f"It is unclear what to predict in {table.who}: the last column, {quoted(last)}, or "
            f"{quoted(likely[0])}, which looks more like a label. {advice}"
        )
    return last


def beside_images(table: Table, names: list[str], takes: Takes | None) -> list[str]:
    """Return the columns of a table of image paths that are predicted together, or nothing if only one is."""
    names = [name for name in names if not is_named_like_an_id(name)]
    if takes is Takes.CLASS or any(name.casefold() in _LABEL_NAMES for name in names):
        return []
    tags = [name for name in names if answers.holds_yes_or_no(table, name)]
    if len(tags) > 1 and tags[-1] == names[-1]:
        return tags
    return names if len(names) > 1 and all(table.form(name) == "number" for name in names) else []


def tag_separator(table: Table, name: str, takes: Takes | None, findings: Findings) -> str | None:
    """Return the separator if a label's cells list several tags, as "scab rust" does, or else None."""
    held = table.columns[name]
    if takes is Takes.NUMBERS or not isinstance(held, str) or table.form(name) in ("date", "picture"):
        return None
    if not any(mark in held for mark in _TAG_SEPARATORS):
        return None
    if table.form(name) == "number" and not np.isinf(table.numbers(name)).any():
        return None
    texts = [text for text in table.factors(name).texts if text not in cells.GAPS]
    mark = next((mark for mark in _TAG_SEPARATORS if any(mark in text for text in texts)), " ")
    lists = [answers.tags_in(text, mark) for text in texts]
    tags, alone = {tag for each in lists for tag in each}, {each[0] for each in lists if len(each) == 1}
    # Class names share words too, as "very good" and "very bad" do, but those words never stand alone.
    combines = any(len(each) > 1 and alone.issuperset(each) for each in lists) and len(tags) <= len(texts)
    varies = len(set(map(len, lists))) > 1 and len(tags) * (2 if mark == " " else 1) < len(texts)
    is_asked = takes is Takes.YES_OR_NO and len(texts) > 2 and any(len(each) > 1 for each in lists)
    if not (is_asked or varies or combines):
        return None
    if takes is not Takes.CLASS and (is_asked or varies or mark != " " or not _has_a_phrase(lists)):
        return mark
    terms = setting("targets", "tags"), setting("categorical_columns", [name])
    findings.doubt(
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
        if table.form(name) == "picture" and name not in categorical:
            raise LoaderError(
                f"The column {quoted(name)} of {table.who} names images, which cannot be predicted. "
                "Masks go in a folder of their own, beside that of their images."
            )
    if len(names) == 1 and separator is not None:
        return [Column(names[0], "tags", unit=separator)]
    if len(names) == 1:
        label = _label_column(table, names[0], names[0] in categorical, takes)
        return [dataclasses.replace(label, categories=[]) if names[0] in categorical else label]
    if takes is Takes.CLASS:
        advice = remedy("For several of yes and no, use {}.", setting("loss_function", "binary"))
        raise LoaderError(
            f"Classes come from one column, not from {listed(list(map(quoted, names)))}. {advice}"
        )
    are_numbers = all(table.form(name) == "number" for name in names)
    if takes is Takes.NUMBERS or (
        takes is None and are_numbers and not all(answers.holds_yes_or_no(table, name) for name in names)
    ):
        return [_label_column(table, name, False, Takes.NUMBERS) for name in names]
    # If a column never says no, its empty cells mean no.
    return [Column(name, "tag", flagged=0 not in answers.yes_or_no(table, name)) for name in names]


def _label_column(table: Table, name: str, is_text: bool, takes: Takes | None) -> Column:
    """Return a single label as a number or a category. Codes stay text, so that 007 and 7 differ."""
    form, unit = table.form(name), table.unit(name)
    as_text = Column(name, "category")
    if takes is not Takes.NUMBERS and (is_text or form != "number"):
        return as_text
    column, values = Column(name, "number", unit=unit), table.numbers(name, unit)
    if takes is not Takes.NUMBERS and (unit or not (values > np.floor(values)).any()):
        texts, codes = table.factors(name)
        are_few = takes is Takes.CLASS or len(texts) <= min(MOST_GRADES, len(table) / 2)
        too_long = any(text.lstrip("-").isdigit() and len(text) > 15 for text in texts)
        if any(re.fullmatch(r"0\d+", text) for text in texts) or (are_few and too_long):
            return as_text
        if are_grades(values, codes) or (are_few and unit and not np.isinf(values).any()):
            return as_text
    if np.isinf(values).any():
        advice = remedy(
            "Mend it, or if the labels are classes, set {}.", setting("categorical_columns", [name])
        )
        refuse_cell(
            table, name, int(np.isinf(values).argmax()), column, "" if takes is Takes.NUMBERS else advice
        )
    return column


def _stands_apart(table: Table, first: str, rest: list[str]) -> bool:
    """Return whether `rest` is a numbered series, such as pixel0 to pixel783, and `first` is not."""
    if len(rest) < 3 or not steps.are_numbered(table, rest):
        return False
    if not table.has_header:
        is_word = table.form(first) == "words"
        return table.holds_classes(first) and (is_word or not table.holds_classes(rest[-1]))
    is_value = table.form(first) == "number" or table.holds_classes(first)
    return is_value and steps.stem(first) != steps.stem(rest[0])
