"""Names from users' files, made fit to show."""

import re

#: Control codes but for tab and newline, what reorders or breaks a line, and bytes that were not text.
_UNRULY = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)
_LONGEST_LINE = 1000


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
