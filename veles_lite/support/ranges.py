"""Checks of numeric settings."""

import math
import numbers
from typing import Any

from veles_lite.error import ConfigError


def require_number(
    unit: object,
    name: str,
    value: Any,
    least: float = 0,
    most: float = math.inf,
    *,
    whole: bool = False,
    above: bool = False,
    below: bool = False,
) -> None:
    """Refuse all but a finite number from `least` to `most`. `above` and `below` exclude those ends."""
    if (
        isinstance(value, numbers.Integral if whole else numbers.Real)
        and not isinstance(value, bool)
        and math.isfinite(number := float(value))
        and (number > least if above else number >= least)
        and (number < most if below else number <= most)
    ):
        return
    wanted = "a whole number" if whole else "a number"
    if least > -math.inf:
        wanted += f" {'above' if above else 'of at least'} {least:g}"
    if most < math.inf:
        wanted += f" and {'below' if below else 'at most'} {most:g}"
    raise ConfigError(f"{name!r} of {unit} must be {wanted}, not {value!r}.")
