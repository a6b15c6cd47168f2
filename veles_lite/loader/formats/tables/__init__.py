"""Tables as data sets.

A file (`sheet`, `header`) or a data frame (`frames`) becomes a `Table`. The training table decides what each
column is (`learning`, `inference`), and that `schema` turns it and every `further` table into samples, beside
their `answers`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from veles_lite._support.text import table as as_text
from veles_lite.error import LoaderError
from veles_lite.loader._findings import listed, quoted
from veles_lite.loader.formats.base import Batch, Format, Reading
from veles_lite.loader.formats.dataset import Dataset
from veles_lite.loader.formats.files import File
from veles_lite.loader.formats.named_arrays import named_arrays, standard_name
from veles_lite.loader.formats.set_names import by_part, purposes
from veles_lite.loader.formats.source import Source
from veles_lite.loader.formats.tables import learning, schema
from veles_lite.loader.formats.tables.frames import frame_table, is_frame, is_frame_row
from veles_lite.loader.formats.tables.further import further_sheet, match_columns
from veles_lite.loader.formats.tables.options import TableOptions
from veles_lite.loader.formats.tables.picture_paths import picture_files
from veles_lite.loader.formats.tables.schema import Column
from veles_lite.loader.formats.tables.table import Table

_MOST_COLUMNS_SHOWN = 100


@dataclasses.dataclass(frozen=True)
class TableFormat(Format):
    NAME, TITLE, PRIORITY = "table", "tables", -4
    SUFFIXES = tuple(f".{name}{gz}" for name in ("csv", "tsv", "tab", "txt", "data") for gz in ("", ".gz"))
    ONE_CLASS_HINT = "Set label_column."

    #: Those that make a sample, in its order.
    columns: Sequence[Column]
    all_columns: Sequence[str]
    has_header: bool = False
    label_column: str | list[str] | None = None
    #: As the user set them.
    encoding: str | None = None
    decimal: str | None = None
    #: The ``"delimiter"`` and the ``"decimal"`` mark that the training table was found to have.
    dialect: Mapping[str, str | None] = dataclasses.field(default_factory=dict)

    @classmethod
    def recognises(cls, source: Source) -> bool:
        if source.arrays is not None:
            return any(is_frame(x) and standard_name(name) == "x_train" for name, x in source.arrays.items())
        return bool(cls._parts(source))

    @classmethod
    def open(cls, source: Source) -> Dataset:
        if source.arrays is not None:
            return learning.frames_dataset(named_arrays(source.arrays, str(source)), source, cls)
        parts = cls._parts(source) or {"train": source.path}
        source.take(parts.values())
        if source.is_folder:
            source.findings.say(f"Tables: {purposes({part: path.name for part, path in parts.items()})}.")
        return learning.table_dataset(parts, source, source.options(TableOptions), source.targets, cls)

    @classmethod
    def _parts(cls, source: Source) -> dict[str, Path]:
        """The file for "train", and any for "valid" and "test"; or nothing."""
        if not source.is_folder:
            return {"train": source.path} if cls.claims(source.path) else {}
        sheets = [file.name for file in source.beside() if cls.claims(file)]
        parts = by_part(sheets, source.path, has_suffix=True)
        if "train" in parts:
            return {part: source.path / name for part, name in parts.items()}
        if source.pictures and len(sheets) == 1:
            path, options = source.path / sheets[0], source.settings.of(TableOptions)
            return {"train": path} if learning.names_pictures(path, options) else {}
        return {}

    @classmethod
    def standing_in(cls, reader: Format, reading: Reading) -> Self | None:
        """A net that learnt from rows of numbers takes as many columns of numbers, in order."""
        if len(reading.shape) != 1:
            return None
        names = [f"column {number}" for number in range(1, reading.shape[0] + 1)]
        return cls([Column(name, "number") for name in names], names)

    def read(self, files: Sequence[File], reading: Reading) -> Iterator[Batch]:
        for file in files:
            table = further_sheet(file, self, reading.options(TableOptions), reading.findings)
            yield Batch([f"{file}:{row}" for row in table.rows.tolist()], self.encode(table, reading))

    def as_samples(self, given: Any, who: str, reading: Reading) -> Any:
        table = _as_table(given, who)
        return given if table is None else self.encode(table, reading)

    def encode(self, table: Table, reading: Reading) -> np.ndarray:
        reading.admit(len(table))
        options = reading.options(TableOptions)
        names = match_columns(table, self, options)
        samples = schema.encode(table, self.columns, names, options.date_format, reading.findings)
        with np.errstate(over="ignore"):
            too_large = np.isinf(samples.astype(float if reading.dtype == np.uint8 else reading.dtype))
        if too_large.any():
            row = table.rows[too_large.any(1).argmax()]
            raise LoaderError(f"{table.who}, row {row}: a number is too large for the net.")
        return samples

    def pictures_in(self, file: Path, reading: Reading) -> tuple[list[str], list[str]]:
        """The names of a table's rows, and the files of the pictures that they name."""
        table = further_sheet(file, self, reading.options(TableOptions), reading.findings)
        return [f"{file}:{row}" for row in table.rows.tolist()], self._picture_files(table, reading)

    def pictures_among(self, given: Any, who: str, reading: Reading) -> list[str] | None:
        """The files that a data frame names; None for anything else."""
        table = _as_table(given, who)
        return None if table is None else self._picture_files(table, reading)

    @property
    def normalization(self) -> str:
        return "standard"

    @property
    def target_normalization(self) -> str:
        return "standard"

    @property
    def value_names(self) -> list[str]:
        names = self.label_column
        return [names] if isinstance(names, str) else list(names or ())

    def details(self) -> str:
        known = {column.name: column for column in self.columns}
        rows = [("Column", "Used as", "Inputs", "Values")]
        for name in self.all_columns[:_MOST_COLUMNS_SHOWN]:
            column = known.get(name)
            if column is None or not column.is_read:
                rows.append((name, "label" if name in self.value_names else "left out", "", ""))
                continue
            values = listed([quoted(category) for category in column.categories or () if category], 4)
            values = (
                values or ("{:.6g} to {:.6g} ".format(*column.range) if column.range else "") + column.unit
            )
            has_gaps = column.flagged or "" in (column.categories or ())
            kind = f"{column.kind}, with gaps" if has_gaps else column.kind
            rows.append((name, kind, str(len(column.inputs())), values))
        more = len(self.all_columns) - _MOST_COLUMNS_SHOWN
        return as_text(rows, "<<><") + (f"\nand {more:,} more" if more > 0 else "")

    def metadata(self) -> dict[str, Any]:
        return ({"label_column": self.label_column} if self.label_column else {}) | {
            "input_names": [name for column in self.columns for name in column.inputs()],
            "columns": [
                {key: value for key, value in vars(column).items() if value not in (None, "")}
                for column in self.columns
            ],
        }

    def to_stored(self) -> dict[str, Any]:
        unset = dict.fromkeys(("label_column", "encoding", "decimal"))
        return unset | Format.to_stored(dataclasses.replace(self, columns=())) | schema.stored(self.columns)

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        lists = {name: stored[name] for name in ("all_columns", "label_column")}
        return dataclasses.replace(super().from_stored(stored), columns=schema.columns_of(stored), **lists)

    def _picture_files(self, table: Table, reading: Reading) -> list[str]:
        names = match_columns(table, self, reading.options(TableOptions))
        return picture_files(table, names[self.columns[0].name])


def _as_table(given: Any, who: str) -> Table | None:
    """None unless `given` is the rows of a table, and not yet the numbers that stand for them."""
    if is_frame_row(given):
        given = given.to_frame().T
    has_cells = is_frame(given) or (isinstance(given, np.ndarray) and given.dtype.kind in "OU")
    return frame_table(given, who) if has_cells else None
