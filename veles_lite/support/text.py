"""Formatting for messages and tables, which keeps names from users' files safe to print."""

import re
import shlex
import subprocess
import sys
from collections.abc import Sequence

#: Control codes other than tab and newline, marks that reorder or break a line, and undecodable bytes.
_UNSAFE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)
_LONGEST_LINE = 1000
_LONGEST_CELL = 120
_WIDTH_OF_A_CUT_CELL = 40
_LONGEST_QUOTE = 60
_LONGEST_ITEM = 160
_LONGEST_ERROR = 300


def printable(text: object) -> str:
    """Return `text` escaped and with its lines cut, so that no name in it can control or flood a terminal."""
    return "\n".join(shortened(line, _LONGEST_LINE) for line in escaped(str(text)).split("\n"))


def escaped(text: str) -> str:
    """Return `text` with escape sequences in place of the characters that would disturb a display."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def shortened(text: str, most: int) -> str:
    """Return `text` in at most `most` characters. The middle is cut, since names differ at their ends."""
    if len(text) <= most:
        return text
    head = (most - 3) // 2
    return f"{text[:head]}...{text[len(text) - (most - 3 - head) :]}"


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """Return a count with its noun, such as "1 file" or "2,000 files"."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def listed(items: Sequence[object], most: int = 5) -> str:
    """Return the first `most` items with commas between them, and say how many more there are."""
    shown = ", ".join(shortened(str(item), _LONGEST_ITEM) for item in items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def quoted(text: object) -> str:
    """Return a user's text in quotes, cut if it is long."""
    return repr(shortened(str(text), _LONGEST_QUOTE))


def for_shell(*words: object) -> str:
    """Return `words` as a command line, quoted for this system's shell."""
    return (subprocess.list2cmdline if sys.platform == "win32" else shlex.join)(list(map(str, words)))


def first_line(error: BaseException) -> str:
    """Return the type of another library's error, and the first line of its message."""
    line, _, _ = str(error).strip().partition("\n")
    return f"{type(error).__name__}: {shortened(line, _LONGEST_ERROR)}"


def table(rows: Sequence[Sequence[object]], align: str) -> str:
    """Return `rows` as text in columns. `align` has ``<`` or ``>`` for each column."""
    columns = [
        _padded_column(cells, side) for cells, side in zip(zip(*rows, strict=True), align, strict=True)
    ]
    return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))


def _padded_column(cells: Sequence[object], side: str) -> list[str]:
    """Return the cells at one width. An overlong cell is cut, so that it does not widen every line."""
    texts = [escaped(str(cell)).replace("\n", "\\n").replace("\t", "\\t") for cell in cells]
    width = max(len(text) if len(text) <= _LONGEST_CELL else _WIDTH_OF_A_CUT_CELL for text in texts)
    return [f"{shortened(text, width):{side}{width}}" for text in texts]
