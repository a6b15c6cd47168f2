"""Error messages that point from a misspelt name to the intended one."""

import difflib
from collections.abc import Iterable

_MOST_LISTED = 12


def nearest_hint(name: object, valid: Iterable[str]) -> str:
    """Return a sentence that offers the valid name closest to `name`, or lists the valid names."""
    names = sorted(set(valid))
    if not names:
        return "There is nothing to choose from."
    close = difflib.get_close_matches(str(name), names, n=1, cutoff=0.5)
    if close:
        return f"Did you mean {close[0]!r}?"
    nearest = sorted(difflib.get_close_matches(str(name), names, n=_MOST_LISTED, cutoff=0))
    return f"Valid names: {', '.join(nearest)}{', ...' if len(names) > _MOST_LISTED else '.'}"
