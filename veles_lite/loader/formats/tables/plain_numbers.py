"""Parses numbers as programs write them, such as -1.25 or 3e-05, with NumPy and exactly as `float` would."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from veles_lite.loader.formats.tables.text_column import FEW_CELLS, Spans, TextColumn

#: A longer cell is not plain.
_MAX_LENGTH = 32
#: An unsigned integer of 64 bits holds any number of this many digits.
_MAX_DIGITS = 19


class _Decimals(NamedTuple):
    """Numbers without exponents. Each is its `digits` over 10 to the power of its `places`."""

    digits: np.ndarray
    places: np.ndarray
    is_negative: np.ndarray
    is_valid: np.ndarray


def plain_numbers(column: TextColumn, decimal: str) -> np.ndarray:
    """Return the value of each cell, or infinity for one that is left to `cells.number`."""
    values = np.empty(len(column))
    for rows in column.chunks():
        spans, chunk = column.spans(rows), values[rows]
        chunk[...] = _values(_decimals(spans, decimal))
        if np.count_nonzero(is_left := np.isinf(chunk) & (spans.starts < spans.ends)) >= FEW_CELLS:
            left = np.flatnonzero(is_left)
            chunk[left] = _with_spaces_or_exponents(
                Spans(spans.data, spans.starts[left], spans.ends[left]), decimal
            )
    return values


def _with_spaces_or_exponents(spans: Spans, decimal: str) -> np.ndarray:
    """Parse cells in the way that takes longer."""
    data, starts, ends = spans = spans.stripped()
    marks = starts + ((spans.windows(_MAX_LENGTH) | 0x20) == ord("e")).argmax(1)
    has_exponent = (starts < marks) & (marks < ends)
    number = _decimals(Spans(data, starts, np.where(has_exponent, marks, ends)), decimal)
    exponent = _decimals(Spans(data, np.where(has_exponent, marks + 1, ends), ends), decimal=None)
    size = np.minimum(exponent.digits, 255).astype(np.intp)  # So large an exponent is out of reach.
    places = number.places + np.where(exponent.is_negative, size, -size)
    is_valid = number.is_valid & (exponent.is_valid | ~has_exponent)
    return _values(number._replace(places=places, is_valid=is_valid))


def _decimals(spans: Spans, decimal: str | None) -> _Decimals:
    """Parse cells of digits, which may have a sign and, unless that is None, a `decimal` mark."""
    lengths = np.minimum(spans.ends - spans.starts, _MAX_LENGTH + 1).astype(np.uint8)
    width = min(_MAX_LENGTH, 1 << (max(2, int(lengths.max())) - 1).bit_length())
    # Each row of `chars` has the n-th byte of all cells, and 0 beyond a cell's end.
    positions = np.arange(width, dtype=np.uint8)[:, None]
    chars = np.ascontiguousarray(spans.windows(width).T)
    chars *= (positions < lengths).view(np.uint8)
    digits = chars - ord("0")
    is_digit = (digits < 10).view(np.uint8)
    is_mark = (chars == ord(decimal)).view(np.uint8) if decimal else np.zeros_like(chars)
    count, marks = is_digit.sum(0, np.uint8), is_mark.sum(0, np.uint8)
    is_negative = chars[0] == ord("-")
    has_sign = is_negative | (chars[0] == ord("+"))
    is_valid = (count > 0) & (marks <= 1) & (count + marks + has_sign == lengths)
    places = (lengths - 1 - (is_mark * positions).sum(0, np.uint8)) * marks
    digits *= is_digit
    if width > _MAX_DIGITS:  # Only zeros may precede the digits that fit.
        leading = width - ((digits > 0).view(np.uint8) * (width - positions)).max(0)
        is_valid &= (is_digit * (positions >= leading).view(np.uint8)).sum(0, np.uint8) <= _MAX_DIGITS
    # Neighbouring runs of digits are joined in pairs, in ever wider types. A run's factor is 10 to the power
    # of its number of digits.
    factors, size = is_digit * 9 + 1, 1
    while len(digits) > 1:
        later = factors[1::2].astype(f"u{size}", copy=False)
        digits, factors, size = digits[::2] * later + digits[1::2], factors[::2] * later, min(8, 2 * size)
    return _Decimals(digits[0], places, is_negative, is_valid)


def _values(numbers: _Decimals) -> np.ndarray:
    """Return the floats that are nearest to `numbers`, and infinity where one is invalid or in doubt.

    The quotient or product of two exact numbers is rounded correctly. Long numbers are exact only in a long
    double, and rounding a second time can go wrong only exactly halfway between two floats.
    """
    digits, places, is_negative, is_valid = numbers
    digits, sizes = digits * is_valid, np.abs(places) * is_valid
    are_short = int(digits.max()) <= 1 << 53 and sizes.max() < len(_exact_powers(np.float64))
    real = np.float64 if are_short else np.longdouble
    powers = _exact_powers(real)
    wide, scales = digits.astype(real), powers.take(sizes, mode="clip")
    wide = np.where(places < 0, wide * scales, wide / scales) if places.min() < 0 else wide / scales
    values = wide.astype(np.float64, copy=False)
    if not are_short:
        mirrored = wide + (wide - values)
        is_halfway = (mirrored == mirrored.astype(np.float64)) & (wide != values)
        is_exact = (sizes < len(powers)) & (digits <= (1 << min(64, np.finfo(real).nmant + 1)) - 1)
        is_valid = is_valid & is_exact & ~is_halfway
    values *= 1 - 2 * is_negative.view(np.int8)
    values[~is_valid] = np.inf
    return values


@functools.cache
def _exact_powers(real: type[np.floating]) -> np.ndarray:
    """Return the powers of 10 that the type `real` holds exactly, from 1 on."""
    count = int((np.finfo(real).nmant + 1) / np.log2(5)) + 1
    return np.cumprod(np.array([1] + [10] * (count - 1), real))
