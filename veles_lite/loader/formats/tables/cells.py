"""Parses single cells: missing values, numbers as people write them, dates, image paths and words.

Throughout this package, a parsed number or date is NaN if it is missing, and infinity if it is invalid.
"""

from __future__ import annotations

import datetime
import math
import re
import unicodedata
from collections.abc import Collection, Iterable

from veles_lite.loader.formats.image_decoding import is_image

#: The invisible characters that are stripped from both ends of a cell.
WHITESPACE = " \t\r\n\xa0\u2007\u2009\u200b\u202f\u3000\ufeff\x1a"
#: The texts that mean a missing value in any column. Case matters, since Na is sodium.
MISSING = frozenset(("", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NaT", "NULL", "null", "?"))
#: The texts, in lower case, that mean a missing value in a column of numbers or dates.
_MISSING_AMONG_NUMBERS = {gap.casefold() for gap in MISSING} | {
    "none",
    "missing",
    "n.a.",
    ".",
    "-",
    "--",
    "–",
    "—",
}
#: The ``strptime`` formats that are tried for a column of dates.
DATE_FORMATS = (
    *(mark.join(("%Y", "%m", "%d")) for mark in "-/."),
    *(f"{day}{year}" for day in ("%d.%m.", "%d/%m/", "%m/%d/", "%d-%m-", "%m-%d-") for year in ("%Y", "%y")),
    *("%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%B %d, %Y", "%b %d %Y"),
    *("%b-%d-%Y", "%b-%d-%y"),
    *("%Y-%m", "%Y/%m", "%m/%Y", "%m-%Y", "%YM%m", "%Y %b", "%Y-%b", "%b %Y", "%B %Y", "%b-%Y", "%b-%y"),
)
#: A longer cell is not searched for a unit, which bounds the time that the pattern can take.
_MAX_QUANTITY_LENGTH = 400
_EPOCH = datetime.date(1970, 1, 1).toordinal()


def _pattern(decimal: str, grouping: str) -> re.Pattern[str]:
    """Return the pattern of a number with this decimal mark and this thousands separator."""
    integer_part = rf"(?:[1-9]\d{{0,2}}(?:[{grouping} '’\xa0\u2009\u202f]\d{{3}})+|\d+)"
    return re.compile(
        rf"[-+−]?(?:{integer_part}(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][-+−]?\d+)?", re.ASCII
    )


_NUMBER = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_PLAIN_NUMBERS = re.compile(r"(?:-?+\d++(?:[.,]\d++)?+(?:[eE][-+]?+\d++)?+\0)*+", re.ASCII)
#: For each decimal mark, the translation table that makes such a number readable for `float`.
_TO_PYTHON = {
    mark: str.maketrans({**dict.fromkeys(".,' ’\xa0\u2009\u202f"), mark: ".", "−": "-"}) for mark in ".,"
}
_CURRENCY = re.compile(r"[A-Z]{0,2}[$€£¥₹₽₩]|USD|EUR|GBP|CHF|JPY")
#: Matches a number with a currency or a unit. Accountants write negative amounts in parentheses.
_QUANTITY = re.compile(
    rf"(?P<debt>\()?(?P<sign>[-+−])?(?P<before>{_CURRENCY.pattern})?\s?"
    r"(?P<digits>[-+−]?[.,]?\d(?:[\d.,'’\s]*\d)?(?:[eE][-+−]?\d+)?)"
    rf"\s?(?P<after>{_CURRENCY.pattern}|%|°[CF]?|[^\W\d_]{{1,10}})?(?(debt)\))"
)
_MONTH, _MONTH_NAME = "(?:0[1-9]|1[0-2])", "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
#: Matches a month, a quarter or a week, such as 1949-01, 1970 Q1 or 2024-W07.
_WITHOUT_A_DAY = re.compile(
    rf"[12]\d{{3}}(?:[-/M]{_MONTH}|[- ]{_MONTH_NAME})|{_MONTH}[-/][12]\d{{3}}"
    rf"|{_MONTH_NAME}(?:[a-z]{{0,6}}[- ][12]\d{{3}}|-\d\d)"
    r"|(?P<year>[12]\d{3})[- ]?(?:Q(?P<quarter>[1-4])|W(?P<week>[0-5]\d))",
    re.ASCII,
)
_DATE = re.compile(
    r"(?P<day>\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?[-/]\d\d?[-/]\d\d|\d\d\.\d\d\.\d\d"
    r"|\d\d?[- ][A-Za-z]{3,9}[- ]\d\d(?:\d\d)?|[A-Za-z]{3,9} \d\d?,? \d{4}"
    rf"|{_MONTH_NAME}-\d\d?-\d\d(?:\d\d)?)"
    r"(?:(?:,? |T)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:\.\d+)?))?"
    r"(?: ?(?P<half>[AaPp])[Mm])?(?: ?(?:Z|UTC|[-+]\d\d:?\d\d))?)?",
    re.ASCII,
)


def normalise_text(text: str) -> str:
    """Normalise the accents and the white space in `text`, so that texts which look equal are equal."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def is_missing_number(cell: str) -> bool:
    """Return whether a cell in a column of numbers or dates is a missing value."""
    return cell.casefold() in _MISSING_AMONG_NUMBERS


def is_number(cell: str) -> bool:
    """Return whether a cell is a number without a unit, with either decimal mark."""
    return bool(_NUMBER["."].fullmatch(cell) or _NUMBER[","].fullmatch(cell))


def split_unit(cell: str) -> tuple[str, str]:
    """Split a cell into its number and its unit: ``-$1.5`` and ``($1.5)`` give ``("-1.5", "$")``.

    Any other cell is returned unchanged, with an empty unit.
    """
    match = len(cell) < _MAX_QUANTITY_LENGTH and _QUANTITY.fullmatch(cell)
    if not match or (match["before"] and match["after"]):
        return cell, ""
    sign = ("-" if match["debt"] else "") + (match["sign"] or "")
    return sign + match["digits"], match["before"] or match["after"] or ""


def number(cell: str, decimal: str, unit: str = "") -> float:
    """Parse a number that is written in `unit`. Return NaN if it is missing, and infinity if it is invalid.

    The cell's unit must be `unit`, except that a currency may be on one side only: "$5" and "5" mix.
    """
    is_plain = _NUMBER[decimal].fullmatch(cell)
    digits, found = (cell, "") if is_plain else split_unit(cell)
    fits = found == unit or (not (found and unit) and _CURRENCY.fullmatch(found or unit))
    if fits and (is_plain or _NUMBER[decimal].fullmatch(digits)):
        return float(digits.translate(_TO_PYTHON[decimal]))
    return math.nan if is_missing_number(cell) else math.inf


def split_date_and_time(cell: str) -> tuple[str, float]:
    """Split a cell into the text of its date and its local time of day, as a fraction of the day.

    A quarter is replaced by its first month, and a week by its Monday.
    """
    match = _DATE.fullmatch(cell)
    period = None if match else _WITHOUT_A_DAY.fullmatch(cell)
    if period and period["quarter"]:
        return f"{period['year']}-{3 * int(period['quarter']) - 2:02}", 0.0
    if period and period["week"]:
        first = datetime.date.fromisocalendar(int(period["year"]), 1, 1)
        return str(first + datetime.timedelta(weeks=int(period["week"]) - 1)), 0.0
    if not match or not match["hour"]:
        return cell, 0.0
    hour = int(match["hour"])
    if match["half"]:  # The time has AM or PM.
        hour = hour % 12 + (12 if match["half"] in "Pp" else 0)
    return match["day"], (hour * 3600 + int(match["minute"]) * 60 + float(match["second"] or 0)) / 86400


def day_number(day: str, date_format: str) -> float:
    """Parse a date into days since 1970. Return NaN if it is missing, and infinity if it is invalid."""
    try:
        return datetime.datetime.strptime(day, date_format).toordinal() - _EPOCH
    except ValueError:
        return math.nan if is_missing_number(day) else math.inf


def cell_type(cell: str) -> str | None:
    """Return what a cell holds: "number", "date", "picture" (an image path), "words", or None if missing."""
    if is_missing_number(cell):
        return None
    if is_number(cell):
        return "number"
    if _DATE.fullmatch(cell) or _WITHOUT_A_DAY.fullmatch(cell):
        return "date"
    digits, _ = split_unit(cell)
    if is_number(digits):
        return "number"
    return "picture" if is_image(cell) else "words"


def are_plain_numbers(texts: Iterable[str]) -> bool:
    """Return whether all `texts` are numbers such as -1.5 or 3e8. One search is quicker than one for each."""
    return bool(_PLAIN_NUMBERS.fullmatch("\0".join([*texts, ""])))


def cell_types(texts: Collection[str]) -> dict[str, str | None]:
    """Return the `cell_type` of each of `texts`."""
    if are_plain_numbers(texts):
        return dict.fromkeys(texts, "number")
    return {text: cell_type(text) for text in set(texts)}
