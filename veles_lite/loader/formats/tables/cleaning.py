"""Finds what is not real data in a table: rows of totals, sentinels such as -999, and row counters."""

from __future__ import annotations

import math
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
_SUM_TOLERANCE, _MEAN_TOLERANCE = 1e-3, 0.02
_NINES = re.compile(r"-?9{2,}(\.9+)?")
#: A sentinel must occur at least this often, in a column with at least this many other distinct values.
_MIN_SENTINELS, _MIN_DISTINCT = 3, 8
#: A label follows the row order if it changes between neighbours this many times less than by chance.
_ORDER_FACTOR = 4
#: A row counter may have gaps where rows were removed, but its mean step is at most this.
_MAX_COUNTER_STEP = 4


class _Summed:
    """A column of numbers, which gives its known values in a slice of rows without copying them."""

    def __init__(self, values: np.ndarray) -> None:
        self.values, self._is_known = values, np.isfinite(values)
        self._known = values if self._is_known.all() else values[self._is_known]
        #: No deviation of the values is larger than this.
        self.half_range = self._known.max() / 2 - self._known.min() / 2 if len(self._known) else 0

    def known_in(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(len(self.values))
        before, after = np.count_nonzero(self._is_known[:start]), np.count_nonzero(self._is_known[stop:])
        return self._known[before : len(self._known) - after]


def without_totals(table: Table, findings: Findings) -> Table:
    """Return the table without a first row, or last rows, that hold the sums or means of the others."""
    names = [name for name in table.names[:_COLUMNS_SUMMED] if table.cell_type(name) == "number"]
    columns = list(map(_Summed, table.numbers_of(names)))
    count = len(table)
    # Each candidate is a slice of the data rows and a range of the rows that may be their totals.
    candidates = [(slice(end), range(end, count)) for end in range(max(3, count - _MAX_TOTALS), count)]
    for others, totals in [*candidates, (slice(1, None), range(1))]:
        if all(_is_row_of_totals(table, columns, row, others) for row in totals):
            rows = table.rows[totals].tolist()
            findings.add_fact(
                f"Left out of {table.who}, being totals: {counted(len(rows), 'row')} ({listed(rows)})."
            )
            return table.select_rows(~np.isin(np.arange(count), totals))
    first = table.names[0]
    last = table.text(first, -1) if table.cell_type(first) == "words" else ""
    if _TOTAL.fullmatch(last) and np.count_nonzero(table.is_among(first, [last])) == 1:
        findings.add_warning(
            f"{table.where(-1, first)}: this row looks like a sum of the others. If it is, remove it."
        )
    return table


def _is_row_of_totals(table: Table, columns: Sequence[_Summed], row: int, others: slice) -> bool:
    """Return whether `row` holds the sums or the means of the rows `others`.

    One match can be chance, so more evidence is required: several sums, a sum far above all other values, a
    word such as "Total", or a cell of another kind than the rest of its column.
    """
    filled = sums = means = 0
    stands_out = False
    with np.errstate(over="ignore", invalid="ignore"):
        for column in columns:
            if not math.isfinite(value := column.values[row]):
                continue
            filled += 1
            if not len(known := column.known_in(others)):
                continue
            total = known.sum()
            is_sum = value and abs(total - value) <= _SUM_TOLERANCE * abs(value)
            distance = abs(total / len(known) - value) / _MEAN_TOLERANCE
            if not (is_sum or distance <= column.half_range) or np.count_nonzero(known) < 3:
                continue
            if is_sum:
                sums += 1
                stands_out |= len(known) >= MIN_ROWS and abs(value) > 2 * np.abs(known).max()
            elif distance < known.std():
                means += 1
    if not sums + means:
        return False
    most_match = 2 * (sums + means) >= filled
    if most_match and (stands_out or sums > 1):
        return True
    may_be_totals = most_match and (sums > 0 or means == filled > 1)
    # The row needs a text that is not a number and occurs in no other row.
    for name in table.names[:_COLUMNS_SUMMED]:
        if cells.is_number(text := table.text(name, row)):
            continue
        has_other_type = cells.cell_type(text) != cells.cell_type(table.text(name, others.start or 0))
        is_telling = _TOTAL.fullmatch(text) or (may_be_totals and has_other_type)
        if is_telling and not table.is_among(name, [text])[others].any():
            return True
    return False


def find_sentinels(table: Table, names: Sequence[str], findings: Findings) -> dict[str, list[str]]:
    """Find numbers such as -200 or 9999 that stand for missing values, warn, and return them by column."""
    # For each outlying value, this counts its cells in each column. A value that proves to be a sentinel in
    # any column is treated as missing in all the columns where it is an outlier.
    outliers: dict[float, dict[str, int]] = {}
    sentinels = set()
    for name in (name for name in names if table.cell_type(name) == "number"):
        values = table.numbers(name)
        known = values if (is_known := np.isfinite(values)).all() else values[is_known]
        if not len(known):
            continue
        for extreme in {float(known.min()), float(known.max())}:
            if not ((extreme < 0 and extreme.is_integer()) or _NINES.fullmatch(f"{extreme:.12g}")):
                continue
            others = known[known != extreme]
            if distinct := _distinct_if_outlier(extreme, others):
                count = outliers.setdefault(extreme, {})[name] = len(known) - len(others)
                if count >= _MIN_SENTINELS and distinct >= _MIN_DISTINCT:
                    sentinels.add(extreme)
    found: dict[str, list[str]] = {}
    for sentinel in sorted(sentinels):
        text, columns = repr(sentinel).removesuffix(".0"), listed(list(map(quoted, outliers[sentinel])))
        for name in outliers[sentinel]:
            found.setdefault(name, []).append(text)
        terms = keyword("missing_values", [text]), keyword("missing_values", ["NA"])
        advice = remedy("If it is one, set {}; if it is a real value, {}.", *terms)
        findings.add_warning(
            f"{text} is taken for a missing value in {counted(sum(outliers[sentinel].values()), 'cell')} "
            f"of {columns}, where it lies far from all other values. {advice}"
        )
    return found


def _distinct_if_outlier(extreme: float, others: np.ndarray) -> int:
    """Return the number of distinct `others` if `extreme` is an outlier among them, and otherwise 0.

    An outlier is far beyond their range, or is the only negative value and several of their steps away.
    """
    if not len(others) or (low := float(others.min())) == (high := float(others.max())):
        return 0
    distance = max(low - extreme, extreme - high)
    if distance > 2 * (high - low):
        return len(np.unique(others))
    if not extreme < 0 <= low:
        return 0
    steps = np.diff(np.unique(others))
    return len(steps) + 1 if distance > 3 * np.median(steps) else 0


def leaks_label_by_order(values: np.ndarray, label: np.ndarray, is_time: bool) -> bool:
    """Return whether a column only reflects the order of the rows, and that order gives away the `label`.

    `label` holds class numbers as integers, or else regression targets. A counter is found even if the rows
    were shuffled afterwards. Times and measurements may rightly predict a label, so they are suspect only if
    the table is sorted by class.
    """
    if not (is_known := np.isfinite(values)).all():
        values, label = values[is_known], label[is_known]
    if (count := len(values)) < max(MIN_ROWS, len(is_known) / 2):
        return False
    are_integers, is_in_order = not (is_time or (values != np.floor(values)).any()), _is_monotonic(values)
    # Whole numbers that fill their range this densely, without repeats, are a counter.
    widest_step = np.clip(count / 20, 1, _MAX_COUNTER_STEP)
    is_dense = are_integers and count / 2 - 1 <= np.ptp(values) < count * widest_step
    if not (is_in_order or is_dense):
        return False
    order = np.argsort(values, kind="stable")
    steps, label = np.diff(values[order]), label[order]
    # A column that mostly repeats its values is not a counter. A shuffled counter has no repeats at all.
    if 2 * np.count_nonzero(steps) < len(steps) or not (is_in_order or steps.all()):
        return False
    if label.dtype.kind == "i":
        shares, changes = np.bincount(label) / count, np.count_nonzero(np.diff(label))
        is_sorted = changes < np.count_nonzero(shares)  # Each class is then one run of rows.
        may_be_an_id = is_dense or (are_integers and steps.all())
        changes_by_chance = len(steps) * (1 - shares @ shares)
        return bool((is_sorted or may_be_an_id) and 0 < _ORDER_FACTOR * changes <= changes_by_chance)
    # In a random order, neighbours would differ by about the square root of 2 times the deviation.
    # A regression target may really depend on the sort column, so only a plain counter is suspect.
    is_counter = (are_integers and (steps == steps[0]).all()) or (is_dense and _is_monotonic(label))
    return bool(is_counter and _ORDER_FACTOR * np.abs(np.diff(label)).mean() < np.sqrt(2) * label.std())


def _is_monotonic(values: np.ndarray) -> bool:
    return bool((values[1:] >= values[:-1]).all() or (values[1:] <= values[:-1]).all())
