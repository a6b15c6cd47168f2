"""Names from users' files, made fit to show."""

import re
import shlex
import subprocess
import sys
from collections.abc import Sequence

#: Control codes but for tab and newline, what reorders or breaks a line, and bytes that were not text.
_UNRULY = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)
_LONGEST_LINE = 1000
_LONGEST_CELL = 120
_ROOM_FOR_A_CUT_CELL = 40
_MOST_CHARACTERS, _LONGEST_ITEM = 60, 160


def printable(text: object) -> str:
    """`text` such that no file or class name in it can drive a terminal or a page, or flood it."""
    return "\n".join(shortened(line, _LONGEST_LINE) for line in escaped(str(text)).split("\n"))


def escaped(text: str) -> str:
    """`text` with those characters spelled out that would act on what is shown around them."""
    return _UNRULY.sub(lambda found: ascii(found[0])[1:-1], text)


def shortened(text: str, most: int) -> str:
    """`text` in at most `most` characters. Names tend to differ at their ends, so the middle goes."""
    if len(text) <= most:
        return text
    head = (most - 3) // 2
    return f"{text[:head]}...{text[len(text) - (most - 3 - head) :]}"


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def listed(items: Sequence[object], most: int = 5) -> str:
    """The first few, and how many more there are."""
    shown = ", ".join(shortened(str(item), _LONGEST_ITEM) for item in items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def quoted(text: object) -> str:
    """A user's text in quotes, cut if it is long."""
    return repr(shortened(str(text), _MOST_CHARACTERS))


def for_shell(*words: object) -> str:
    """As one would type them on this system."""
    return (subprocess.list2cmdline if sys.platform == "win32" else shlex.join)(list(map(str, words)))


def first_line(error: BaseException) -> str:
    """What another library's error begins with."""
    return f"{type(error).__name__}: {shortened(str(error).strip().partition(chr(10))[0], 300)}"


def table(rows: Sequence[Sequence[object]], align: str) -> str:
    """`rows` in columns. `align` has ``<`` or ``>`` for each."""
    columns = [_column(cells, side) for cells, side in zip(zip(*rows, strict=True), align, strict=True)]
    return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))


def _column(cells: Sequence[object], side: str) -> list[str]:
    """An overlong cell is cut to the width of the others, so that it does not pad every line."""
    texts = [escaped(str(cell)).replace("\n", "\\n").replace("\t", "\\t") for cell in cells]
    width = max(len(text) if len(text) <= _LONGEST_CELL else _ROOM_FOR_A_CUT_CELL for text in texts)
    return [f"{shortened(text, width):{side}{width}}" for text in texts]
