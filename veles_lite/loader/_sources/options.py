"""The settings that say how to read a data set."""

from __future__ import annotations

import codecs
import dataclasses
from typing import Any

from veles_lite.error import ConfigError
from veles_lite.loader._settings import image_size

_CHOICES: dict[str, tuple[Any, ...]] = {
    "channels": (1, 3, 4),
    "resize": ("crop", "stretch"),
    "layout": ("NHWC", "NCHW"),
    "decimal": (".", ","),
    "header": (True, False),
}
#: The kind of source to which each setting applies.
KIND_OF = {
    **dict.fromkeys(("image_size", "channels", "resize", "skip_corrupt"), "images"),
    **dict.fromkeys(("label_column", "categorical_columns", "ignore_columns"), "table"),
    **dict.fromkeys(("header", "decimal", "encoding"), "table"),
    "layout": "arrays",
}


@dataclasses.dataclass
class Options:
    """None leaves a setting to be found out from the data. Columns are names, or places from 0."""

    image_size: Any = None
    channels: int | None = None
    resize: str | None = None
    skip_corrupt: bool = False
    label_column: str | int | None = None
    categorical_columns: Any = ()
    ignore_columns: Any = ()
    header: bool | None = None
    decimal: str | None = None
    encoding: str | None = None
    layout: str | None = None

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) is not None and value not in choices:
                raise ConfigError(f"{name} is {' or '.join(map(repr, choices))}, not {value!r}.")
        if self.image_size is not None:
            self.image_size = image_size("image_size", self.image_size)
        for name in ("categorical_columns", "ignore_columns"):
            value = getattr(self, name)
            setattr(self, name, [value] if isinstance(value, str | int) else list(value or ()))
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise ConfigError(f"There is no encoding {self.encoding!r}.") from None
