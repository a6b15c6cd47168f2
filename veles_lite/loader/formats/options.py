"""The settings that say how to read a data set."""

from __future__ import annotations

import dataclasses
import math
import re
import time
from collections.abc import Mapping
from typing import Any

from veles_lite.error import ConfigError
from veles_lite.loader._settings import image_size, is_number, whole_number

_CHOICES: dict[str, tuple[Any, ...]] = {
    "channels": (1, 3, 4),
    "resize": ("crop", "stretch"),
    "layout": ("NHWC", "NCHW", "NTC", "NCT", "NT"),
    "decimal": (".", ","),
    "header": (True, False),
}
#: The kind of source to which each setting applies.
KIND_OF = {
    **dict.fromkeys(("image_size", "channels", "resize", "skip_corrupt", "splits", "value_range"), "images"),
    **dict.fromkeys(("label_column", "categorical_columns", "numeric_columns", "ignore_columns"), "table"),
    **dict.fromkeys(("header", "decimal", "encoding", "date_format", "weight_column"), "table"),
    "ignore_label": "masks",
    "layout": "arrays",
    "steps": "sequences",
}


@dataclasses.dataclass
class Options:
    """None leaves a setting to be found out from the data. Columns are names, or places from 0."""

    image_size: Any = None
    channels: int | None = None
    resize: str | None = None
    skip_corrupt: bool = False
    label_column: Any = None
    categorical_columns: Any = ()
    ignore_columns: Any = ()
    header: bool | None = None
    decimal: str | None = None
    encoding: str | None = None
    layout: str | None = None
    numeric_columns: Any = ()
    date_format: str | None = None
    #: A folder's name for each of "train", "valid" and "test"; or False, if the folders are the classes.
    splits: Any = None
    value_range: Any = None
    weight_column: str | int | None = None
    #: The value or colour of unlabelled pixels in masks; or False, if all are labelled.
    ignore_label: Any = None
    #: How many steps sequences are padded to, if not to the longest.
    steps: int | None = None

    @property
    def label_columns(self) -> list[str | int]:
        return _as_list(self.label_column)

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) is not None and value not in choices:
                raise ConfigError(f"{name} is {' or '.join(map(repr, choices))}, not {value!r}.")
        if self.steps is not None:
            self.steps = whole_number("steps", self.steps, 1)
        if self.image_size is not None:
            self.image_size = image_size("image_size", self.image_size)
        for name in ("categorical_columns", "numeric_columns", "ignore_columns"):
            setattr(self, name, _as_list(getattr(self, name)))
        void = self.ignore_label
        parts = void if isinstance(void, list | tuple) and len(void) == 3 else [void]
        if not (void is None or void is False or all(is_number(x) and x % 1 == 0 for x in parts)):
            raise ConfigError(f"ignore_label is a pixel's value, (red, green, blue) or False, not {void!r}.")
        if self.value_range is not None:
            ends = self.value_range if isinstance(self.value_range, list | tuple) else ()
            if (
                len(ends) != 2
                or not all(map(is_number, ends))
                or not -math.inf < ends[0] < ends[1] < math.inf
            ):
                raise ConfigError(f"value_range is (low, high), not {self.value_range!r}.")
            self.value_range = float(ends[0]), float(ends[1])
        if self.date_format is not None:
            try:
                time.strptime(time.strftime(self.date_format), self.date_format)
            except (TypeError, ValueError, re.error):
                raise ConfigError(f"date_format is like '%d/%m/%Y', not {self.date_format!r}.") from None
        if self.splits is not None and self.splits is not False:
            self.splits = _splits(self.splits)
        try:
            "".encode("utf-8" if self.encoding is None else self.encoding)
        except (LookupError, ValueError):
            raise ConfigError(f"There is no encoding {self.encoding!r}.") from None


def _as_list(columns: Any) -> list[str | int]:
    return [columns] if isinstance(columns, str | int) else [] if columns is None else list(columns)


def _splits(value: Any) -> dict[str, str]:
    named = {part: str(name) for part, name in value.items()} if isinstance(value, Mapping) else {}
    if (
        "train" not in named
        or set(named) - {"train", "valid", "test"}
        or len(set(named.values())) < len(named)
    ):
        raise ConfigError(
            f'splits is False, or names a folder each for "train", "valid" or "test", not {value!r}.'
        )
    return named
