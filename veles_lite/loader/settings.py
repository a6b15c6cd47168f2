"""Checks of the settings that users type."""

from typing import Any

import numpy as np

from veles_lite.error import ConfigError

#: The longest side to which an image can be scaled.
MOST_SIDE = 8192


def is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.integer | np.floating) and not isinstance(value, bool)


def whole_number(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise ConfigError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    return int(value)


def image_size(name: str, value: Any) -> tuple[int, int]:
    """(height, width), from itself or from the side of a square."""
    sides = list(value) if isinstance(value, list | tuple) else [value, value]
    if len(sides) != 2 or max(whole_number(name, side, 1) for side in sides) > MOST_SIDE:
        raise ConfigError(f"{name} is a number or (height, width), each at most {MOST_SIDE}, not {value!r}.")
    return int(sides[0]), int(sides[1])
