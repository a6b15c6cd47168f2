"""The settings that say how to read a table."""

from __future__ import annotations

import dataclasses
import re
import time
from collections.abc import Sequence

from veles_lite.error import ConfigError
from veles_lite.loader.formats.options import Options, as_list, option


@dataclasses.dataclass
class TableOptions(Options):
    """The reading settings for tables.

    None means that the setting is inferred. Columns are given by name, or by index from 0.
    """

    TITLE = "tables"

    label_column: str | int | Sequence[str | int] | None = option(
        None, "what to predict, one column or several; usually the last", metavar="NAME", repeats=True
    )
    group_column: str | int | None = option(
        None, "rows with the same value, such as one patient's, stay on one side of a split", metavar="NAME"
    )
    weight_column: str | int | None = option(None, "how much each row counts in the loss", metavar="NAME")
    categorical_columns: Sequence[str | int] = option(
        (),
        "columns to make one-hot, although they hold numbers",
        flag="categorical-column",
        metavar="NAME",
        repeats=True,
    )
    numeric_columns: Sequence[str | int] = option(
        (),
        "columns to use as numbers, although they look like an ID",
        flag="numeric-column",
        metavar="NAME",
        repeats=True,
    )
    ignore_columns: Sequence[str | int] = option(
        (), "columns to leave out", flag="ignore-column", metavar="NAME", repeats=True
    )
    missing_values: Sequence[str] | None = option(
        None,
        "what else means a missing value, such as -999",
        flag="missing-value",
        metavar="VALUE",
        repeats=True,
    )
    sheet: str | None = option(None, "the sheet of a workbook to read", metavar="NAME", for_inputs=True)
    header: bool | None = option(
        None, "whether the first row names the columns", choices=(True, False), parse=bool, for_inputs=True
    )
    decimal: str | None = option(
        None, "the decimal mark, where it is in doubt", choices=(".", ","), metavar="MARK", for_inputs=True
    )
    encoding: str | None = option(
        None, "by default UTF-8, UTF-16, UTF-32 or Windows-1252, as found", metavar="NAME", for_inputs=True
    )
    date_format: str | None = option(
        None, "such as %d/%m/%Y, where day and month are in doubt", metavar="FORMAT", for_inputs=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("categorical_columns", "numeric_columns", "ignore_columns"):
            setattr(self, name, as_list(getattr(self, name)))
        if (marks := self.missing_values) is not None:
            self.missing_values = list(map(str, [marks] if isinstance(marks, float) else as_list(marks)))
        if self.date_format is not None:
            try:
                time.strptime(time.strftime(self.date_format), self.date_format)
            except (TypeError, ValueError, re.error):
                raise ConfigError(f"date_format is like '%d/%m/%Y', not {self.date_format!r}.") from None
        try:
            "".encode("utf-8" if self.encoding is None else self.encoding)
        except (LookupError, ValueError):
            raise ConfigError(f"There is no encoding {self.encoding!r}.") from None

    @property
    def label_columns(self) -> list[str | int]:
        return as_list(self.label_column)
