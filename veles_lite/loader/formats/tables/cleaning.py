"""Finds what is not real data in a table: rows of totals, sentinels such as -999, and row counters."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from veles_lite.loader.findings import Findings
from veles_lite.loader.formats.tables import cells
from veles_lite.loader.formats.tables.table import Table
from veles_lite.support.remedies import keyword, remedy
from veles_lite.support.text import counted, listed, quoted

#: With fewer rows than this, a pattern in a column may well be chance.
MIN_ROWS = 10
#: Totals are looked for in at most this many last rows, and in this many first columns.
_MAX_TOTALS, _COLUMNS_SUMMED = 3, 50
_TOTAL = re.compile(r"(grand )?(totals?|sum|mean|average):?", re.IGNORECASE)
#: The tolerance for a sum, as a share of itself, and for a mean, as a share of its column's deviation.
_SUM_ROUNDING, _MEAN_ROUNDING = 1e-3, 0.02
_NINES = re.compile(r"-?9{2,}(\.9+)?")
#: A sentinel must occur at least this often, in a column with at least this many other distinct values.
_MIN_SENTINELS, _MIN_DISTINCT = 3, 8
#: A label follows the row order if it changes this many times less between neighbours than it would by
#: chance.
_SMOOTHER = 4
#: A row counter may have gaps where rows were removed, but its mean step is at most this.
_WIDEST_STEP = 4


def without_totals(table: Table, findings: Findings) -> Table:
    """Return the table without a first row, or last rows, that hold the sums or means of the others."""
    columns = [table.numbers(name) for name in table.names[:_COLUMNS_SUMMED] if table.form(name) == "number"]
    count = len(table)
    candidates = [(slice(end), range(end, count)) for end in range(max(3, count - _MAX_TOTALS), count)]
    for others, totals in [*candidates, (slice(1, None), range(1))]:
        if all(_sums_up(table, columns, row, others) for row in totals):
            rows = table.rows[totals].tolist()
            findings.say(
                f"Left out of {table.who}, being totals: {counted(len(rows), 'row')} ({listed(rows)})."
            )
            return table.only(~np.isin(np.arange(count), totals))
    first = table.names[0]
    names = table.texts(first) if table.form(first) == "words" else [""]
    if _TOTAL.fullmatch(names[-1]) and names.count(names[-1]) == 1:
        findings.doubt(
            f"{table.where(-1, first)}: this row looks like a sum of the others. If it is, remove it."
        )
    return table


def _sums_up(table: Table, columns: Sequence[np.ndarray], row: int, others: slice) -> bool:
    """Return whether `row` holds the sums or the means of the rows `others`.

    One match can be chance, so more evidence is required: several sums, a sum far above all other values, a
    word such as "Total", or a cell of another kind than the rest of its column.
    """
    filled = sums = means = 0
    stands_out = False
    for values in (values for values in columns if np.isfinite(values[row])):
        above, value, filled = values[others][np.isfinite(values[others])], values[row], filled + 1
        if np.count_nonzero(above) < 3:
            continue
        with np.errstate(over="ignore", invalid="ignore"):
            if value and abs(above.sum() - value) <= _SUM_ROUNDING * abs(value):
                sums += 1
                stands_out |= len(above) >= MIN_ROWS and abs(value) > 2 * np.abs(above).max()
            elif abs(above.mean() - value) < _MEAN_ROUNDING * above.std():
                means += 1
    if not sums + means:
        return False
    is_most = 2 * (sums + means) >= filled
    if is_most and (stands_out or sums > 1):
        return True
    texts = [table.texts(name) for name in table.names[:_COLUMNS_SUMMED]]
    odd = [each for each in texts if each[row] not in each[others] and not cells.is_number(each[row])]
    if any(_TOTAL.fullmatch(each[row]) for each in odd):
        return True
    is_marked = any(cells.form_of(each[row]) != cells.form_of(each[others][0]) for each in odd)
    return is_most and is_marked and (sums > 0 or means == filled > 1)


def find_sentinels(table: Table, names: Sequence[str], findings: Findings) -> dict[str, list[str]]:
    """Find numbers such as -200 or 9999 that stand for missing values, warn, and return them by column."""
    # For each outlying value, this counts its cells in each column. Once it is a sentinel, it is so in all.
    apart: dict[float, dict[str, int]] = {}
    marks = set()
    for name in (name for name in names if table.form(name) == "number"):
        values = table.numbers(name)
        known = values[np.isfinite(values)]
        if not len(known):
            continue
        for end in {float(known.min()), float(known.max())}:
            if not ((end < 0 and end.is_integer()) or _NINES.fullmatch(f"{end:.12g}")):
                continue
            others = known[known != end]
            if distinct := _values_apart_from(end, others):
                count = apart.setdefault(end, {})[name] = len(known) - len(others)
                if count >= _MIN_SENTINELS and distinct >= _MIN_DISTINCT:
                    marks.add(end)
    found: dict[str, list[str]] = {}
    for mark in sorted(marks):
        text, columns = repr(mark).removesuffix(".0"), listed(list(map(quoted, apart[mark])))
        for name in apart[mark]:
            found.setdefault(name, []).append(text)
        terms = keyword("missing_values", [text]), keyword("missing_values", ["NA"])
        advice = remedy("If it is one, set {}; if it is a real value, {}.", *terms)
        findings.doubt(
            f"{text} is taken for a missing value in {counted(sum(apart[mark].values()), 'cell')} "
            f"of {columns}, where it lies far from all other values. {advice}"
        )
    return found


def _values_apart_from(end: float, others: np.ndarray) -> int:
    """Count the distinct `others` if `end` is far from them or is the only negative value. Else return 0."""
    if not len(others) or (low := float(others.min())) == (high := float(others.max())):
        return 0
    distance = max(low - end, end - high)
    if distance > 2 * (high - low):
        return len(np.unique(others))
    if not end < 0 <= low:
        return 0
    steps = np.diff(np.unique(others))
    return len(steps) + 1 if distance > 3 * np.median(steps) else 0


def leaks_label_by_order(values: np.ndarray, label: np.ndarray, is_time: bool) -> bool:
    """Return whether a column only reflects the order of the rows, and that order gives away the `label`.

    `label` holds class numbers as integers, or else regression targets. A counter is found even if the rows
    were shuffled afterwards. Times and measurements may rightly predict a label, so they are suspect only if
    the table is sorted by class.
    """
    values, label = values[is_known := np.isfinite(values)], label[is_known]
    if (count := len(values)) < max(MIN_ROWS, len(is_known) / 2):
        return False
    is_whole, is_in_order = not (is_time or (values % 1).any()), _is_monotonic(values)
    # Whole numbers that fill their range this densely, without repeats, are a counter.
    is_dense = is_whole and count / 2 - 1 <= np.ptp(values) < count * np.clip(count / 20, 1, _WIDEST_STEP)
    if not (is_in_order or is_dense):
        return False
    order = np.argsort(values, kind="stable")
    steps, label = np.diff(values[order]), label[order]
    if 2 * np.count_nonzero(steps) < len(steps) or not (is_in_order or steps.all()):
        return False
    if label.dtype.kind == "i":
        shares, changes = np.bincount(label) / count, np.count_nonzero(np.diff(label))
        is_sorted, may_be_an_id = changes < np.count_nonzero(shares), is_dense or (is_whole and steps.all())
        return bool(
            (is_sorted or may_be_an_id) and 0 < _SMOOTHER * changes <= len(steps) * (1 - shares @ shares)
        )
    # In a random order, neighbours would differ by about the square root of 2 times the deviation.
    # A regression target may really depend on the sort column, so only a plain counter is suspect.
    is_counter = (is_whole and (steps == steps[0]).all()) or (is_dense and _is_monotonic(label))
    return bool(is_counter and _SMOOTHER * np.abs(np.diff(label)).mean() < np.sqrt(2) * label.std())


def _is_monotonic(values: np.ndarray) -> bool:
    steps = np.diff(values)
    return bool((steps >= 0).all() or (steps <= 0).all())
