"""What one cell holds: a gap, a number as people write it, a date, the path of an image, or words."""

from __future__ import annotations

import datetime
import math
import re
import unicodedata

from veles_lite.loader.formats.decoding import is_image

PADDING = " \t\r\n\xa0\u2007\u2009\u200b\u202f\u3000\ufeff\x1a"
#: What stands for a missing value in any column. Capitals count, since Na is sodium.
GAPS = frozenset(("", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NaT", "NULL", "null", "?"))
_GAPS_AMONG_NUMBERS = {gap.casefold() for gap in GAPS} | {"none", "missing", "n.a.", ".", "-", "--", "–", "—"}
DATE_FORMATS = (
    *(mark.join(("%Y", "%m", "%d")) for mark in "-/."),
    *(f"{day}{year}" for day in ("%d.%m.", "%d/%m/", "%m/%d/", "%d-%m-", "%m-%d-") for year in ("%Y", "%y")),
    *("%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%B %d, %Y", "%b %d %Y"),
    *("%b-%d-%Y", "%b-%d-%y"),
    *("%Y-%m", "%Y/%m", "%m/%Y", "%m-%Y", "%YM%m", "%Y %b", "%Y-%b", "%b %Y", "%B %Y", "%b-%Y", "%b-%y"),
)
_LONGEST_VALUE = 400
_EPOCH = datetime.date(1970, 1, 1).toordinal()


def _pattern(decimal: str, grouping: str) -> re.Pattern[str]:
    whole = rf"(?:[1-9]\d{{0,2}}(?:[{grouping} '’\xa0\u2009\u202f]\d{{3}})+|\d+)"
    return re.compile(rf"[-+−]?(?:{whole}(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][-+−]?\d+)?", re.ASCII)


_NUMBER = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_TO_PYTHON = {
    mark: str.maketrans({**dict.fromkeys(".,' ’\xa0\u2009\u202f"), mark: ".", "−": "-"}) for mark in ".,"
}
_CURRENCY = re.compile(r"[A-Z]{0,2}[$€£¥₹₽₩]|USD|EUR|GBP|CHF|JPY")
_QUANTITY = re.compile(
    rf"(?P<debt>\()?(?P<sign>[-+−])?(?P<before>{_CURRENCY.pattern})?\s?"
    r"(?P<digits>[-+−]?[.,]?\d(?:[\d.,'’\s]*\d)?(?:[eE][-+−]?\d+)?)"
    rf"\s?(?P<after>{_CURRENCY.pattern}|%|°[CF]?|[^\W\d_]{{1,10}})?(?(debt)\))"
)
_MONTH, _MONTH_NAME = "(?:0[1-9]|1[0-2])", "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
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


def plain(text: str) -> str:
    """Text without the differences that cannot be seen."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def lacks_value(cell: str) -> bool:
    """Whether a cell among numbers or dates is a gap."""
    return cell.casefold() in _GAPS_AMONG_NUMBERS


def is_number(cell: str) -> bool:
    return bool(_NUMBER["."].fullmatch(cell) or _NUMBER[","].fullmatch(cell))


def without_unit(cell: str) -> tuple[str, str]:
    """``("-1.5", "$")`` for ``-$1.5`` or ``($1.5)``. A cell that is no such quantity has no unit."""
    match = len(cell) < _LONGEST_VALUE and _QUANTITY.fullmatch(cell)
    if not match or (match["before"] and match["after"]):
        return cell, ""
    sign = ("-" if match["debt"] else "") + (match["sign"] or "")
    return sign + match["digits"], match["before"] or match["after"] or ""


def number(cell: str, decimal: str, unit: str = "") -> float:
    """NaN for a gap, and infinity for what is no number in this `unit`. A currency need not be written."""
    is_plain = _NUMBER[decimal].fullmatch(cell)
    digits, found = (cell, "") if is_plain else without_unit(cell)
    fits = found == unit or (not (found and unit) and _CURRENCY.fullmatch(found or unit))
    if fits and (is_plain or _NUMBER[decimal].fullmatch(digits)):
        return float(digits.translate(_TO_PYTHON[decimal]))
    return math.nan if lacks_value(cell) else math.inf


def day_and_time(cell: str) -> tuple[str, float]:
    """The text of a date, and the share of that day that has passed on the local clock."""
    match = _DATE.fullmatch(cell)
    period = None if match else _WITHOUT_A_DAY.fullmatch(cell)
    if period and period["quarter"]:
        return f"{period['year']}-{3 * int(period['quarter']) - 2:02}", 0.0
    if period and period["week"]:
        first = datetime.date.fromisocalendar(int(period["year"]), 1, 1)
        return str(first + datetime.timedelta(weeks=int(period["week"]) - 1)), 0.0
    if not match or not match["hour"]:
        return cell, 0.0
    hour = int(match["hour"]) % 12 + 12 * (match["half"] in "Pp") if match["half"] else int(match["hour"])
    return match["day"], (hour * 3600 + int(match["minute"]) * 60 + float(match["second"] or 0)) / 86400


def day_number(day: str, date_format: str) -> float:
    """Days since 1970; NaN for a gap, and infinity for what is no date in this format."""
    try:
        return datetime.datetime.strptime(day, date_format).toordinal() - _EPOCH
    except ValueError:
        return math.nan if lacks_value(day) else math.inf


def form_of(cell: str) -> str | None:
    """``"number"``, ``"date"``, ``"picture"`` or ``"words"``; None for a gap."""
    if lacks_value(cell):
        return None
    if is_number(cell):
        return "number"
    if _DATE.fullmatch(cell) or _WITHOUT_A_DAY.fullmatch(cell):
        return "date"
    return "number" if is_number(without_unit(cell)[0]) else "picture" if is_image(cell) else "words"
