"""Where a sheet's samples begin, and whether the row above them names the columns."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from veles_lite.loader.formats.tables.cells import form_of, is_number, number, plain

Rows = Sequence[list[str]]
#: In a wide table, only this many columns at each end vote on the header.
_VOTERS = 25
#: With this many numbers below it, a number far outside their range votes for being a column name.
_ENOUGH_ROWS = 8


class UnclearHeader(Exception):
    """A row may be the header or a sample. The exception's argument is the row's index."""


def length(cells: list[str]) -> int:
    """Return the number of cells in a row, not counting empty ones at its end."""
    return next((place for place in range(len(cells), 0, -1) if cells[place - 1]), 0)


def usual(sizes: Sequence[int]) -> int:
    """Return the commonest size in the second half of the rows, where there are no titles."""
    counts = Counter(sizes[len(sizes) // 2 :])
    return max(counts, key=lambda size: (counts[size], size))


def row_with(names: Collection[str], head: Rows) -> int | None:
    """Return the index of the first row that has all these names and about the table's width, or None."""
    wanted, width = {plain(name).casefold() for name in names}, usual(list(map(length, head)))
    for place, cells in enumerate(head if wanted else ()):
        is_wide = length(cells) >= max(len(wanted), width - (width > 2))
        if is_wide and wanted <= {plain(cell).casefold() for cell in _uncommented(cells)}:
            return place
    return None


def find_header(head: Rows, asked: bool | None, names: Collection[str]) -> tuple[int, list[str] | None]:
    """Return the number of rows above the samples, and the header, or None if there is no header.

    `head` has the first rows, `asked` is the setting ``header``, and `names` are known column names.
    """
    width, span = usual(list(map(len, head))), usual(list(map(length, head)))
    if asked is not False and (place := row_with(names, head)) is not None:
        return place + 1, _uncommented(head[place], width)
    filled = usual([sum(map(bool, cells)) for cells in head])

    def is_title(cells: list[str]) -> bool:
        is_comment = cells[0].partition(" ")[0] == "#" or (cells[0][:1] == "#" and len(cells) != width)
        return is_comment or length(cells) < span or 2 * sum(map(bool, cells)) < filled

    start = next((place for place, cells in enumerate(head) if not is_title(cells)), 0)
    if (
        length(head[start]) > width
        and head[start + 2 :]
        and _names_columns(head[start + 1], head[start + 2 :])
    ):
        start += 1  # That row was a title with commas in it.
    verdict = asked is not False and _names_columns(head[start], head[start + 1 :])
    # The header may have looked like a title: NumPy writes it as a comment, and R omits one name.
    if start and not verdict and asked is not False:
        above = _uncommented(head[start - 1], width)
        aligned = [""] * (span - len(above)) + above
        if max(2, span - 1) <= length(above) <= width and _names_columns(aligned, head[start:]):
            return start, above
    # A header would contain some of the names.
    if verdict is None and names and not set(names) & set(head[start]):
        verdict = False
    if verdict or asked or (verdict is None and len(head) == 1):
        return start + 1, head[start]
    if verdict is None:
        raise UnclearHeader(start)
    # With no header to mark the start, what looked like a title may be a sample with gaps.
    samples = (
        place for place in range(start) if head[place][0][:1] != "#" and _has_values(head[place], width)
    )
    return next(samples, start), None


def _has_values(cells: list[str], width: int) -> bool:
    """Return whether a row could be a sample, rather than a title."""
    return any(map(is_number, cells)) or (len(cells) == width and sum(map(bool, cells)) > 1)


def _uncommented(cells: list[str], width: int = 0) -> list[str]:
    """Remove the ``#`` that NumPy writes before a header."""
    return (
        cells[1:]
        if cells[0] == "#" and len(cells) == width + 1
        else [cells[0].removeprefix("# "), *cells[1:]]
    )


def _names_columns(cells: list[str], below: Rows) -> bool | None:
    """Return whether `cells` is a header, or None for a tie.

    Each column votes on whether its cell stands out.
    """
    if cells[1:] and cells == ["", *map(str, range(len(cells) - 1))] and all(row[0] for row in below):
        return True  # This is how pandas writes unnamed columns with an index.
    places = [place for place in range(len(cells)) if not _VOTERS <= place < len(cells) - _VOTERS]
    if below.count(cells) <= max(1, len(below) / 10):  # Files that were joined repeat their header.
        below = [row for row in below if row != cells]
    counts = _counts_up(cells) and not (below and _counts_up(below[0]))
    votes = [
        _vote(cells[place], [row[place] for row in below if place < len(row)], counts) for place in places
    ]
    if score := sum(votes):
        return score > 0
    has_numbers = any(is_number(cells[place]) for place in places)
    if any(votes):
        return None if has_numbers else True
    return None if counts or not has_numbers else False


def _counts_up(cells: list[str]) -> bool:
    """Return whether a row's numbers rise in equal steps, as years and pandas' column numbers do."""
    values = [int(cell) for cell in cells if cell.isascii() and cell.isdigit() and len(cell) < 10]
    steps = set(np.diff(values).tolist())
    is_all = len(values) == sum(map(is_number, cells))
    return is_all and len(steps) == 1 and min(steps) > 0 and (len(values) > 2 or values == [0, 1])


def _vote(cell: str, column: list[str], counts: bool) -> float:
    """Return up to 1 if `cell` stands out from the `column` below it, -1 if it fits in, or 0 if unclear.

    `counts` says whether the cell's row counts up, which makes a number more likely to be a name.
    """
    forms = {text: form_of(text) for text in {cell, *column}}
    column = [text for text in column if forms[text]]
    if not (column and forms[cell]):
        return 0
    if cell in column and not counts:
        return -1
    form = Counter(forms[text] for text in column).most_common(1)[0][0]
    if forms[cell] != form:
        return 1
    if form == "words":  # A new word is weak evidence, and only if the other words repeat.
        lone = sum(count == 1 for count in Counter(column).values())
        return 0.25 if 4 * max(1, lone) <= len(column) else 0
    if not is_number(cell):
        return -1
    value, *values = (min(number(text, "."), number(text, ","), key=abs) for text in (cell, *column))
    values = [other for other in values if np.isfinite(other)] or [value]
    low, high = min(values), max(values)
    beyond = max(low - value, value - high)
    lacks_decimals = cell.lstrip("-").isdigit() and not any(text.lstrip("-").isdigit() for text in column)
    is_far = beyond > 3 * (high - low) > 0
    if (is_far and (lacks_decimals or len(values) >= _ENOUGH_ROWS)) or (
        counts and (is_far or lacks_decimals)
    ):
        return 1
    return 0 if counts or lacks_decimals else -1
