"""The format ``"table"``: delimited text, workbooks, Parquet, ARFF and data frames.

1. `files` picks the module that parses a file into a `Table` of cells.
2. `infer_schema` decides from the training table which columns are predicted and what the others are.
3. `schema` fits medians and categories to the training rows, and encodes cells as samples.
4. `match_schema` finds the same columns in the tables for validation, testing and prediction.

`datasets` runs these steps for training, and `TableFormat` records the result.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from veles_lite.error import LoaderError
from veles_lite.loader.formats.arrays import ArrayFormat
from veles_lite.loader.formats.base import Batch, Format, Reading
from veles_lite.loader.formats.dataset import Dataset
from veles_lite.loader.formats.files import File, Upload
from veles_lite.loader.formats.named_arrays import named_arrays, standard_name
from veles_lite.loader.formats.sequence_samples import Form, is_ragged
from veles_lite.loader.formats.set_names import by_part
from veles_lite.loader.formats.source import Source
from veles_lite.loader.formats.tables import datasets, files, schema, sequence_rows
from veles_lite.loader.formats.tables.files import image_files
from veles_lite.loader.formats.tables.match_schema import match_columns, read_like_training
from veles_lite.loader.formats.tables.options import TableOptions
from veles_lite.loader.formats.tables.schema import Column
from veles_lite.loader.formats.tables.table import Table, frame_table, is_frame, is_frame_row
from veles_lite.support.text import listed, quoted
from veles_lite.support.text import table as as_text
from veles_lite.tasks import expected

#: ``inspect`` lists at most this many columns.
_MAX_COLUMNS_SHOWN = 100


@dataclasses.dataclass(frozen=True)
class TableFormat(Format):
    """Tables. An instance records the training table's columns, and encodes other tables in the same way."""

    NAME, TITLE, PRIORITY = "table", "tables", -4
    SUFFIXES = files.SUFFIXES
    ONE_CLASS_HINT = "Set label_column."

    #: The input columns, in their order in a sample.
    columns: Sequence[Column]
    #: The names of all columns of the training table, including labels and ignored ones.
    all_columns: Sequence[str]
    has_header: bool = False
    label_column: str | list[str] | None = None
    #: The encoding and the decimal mark, if the user set them.
    encoding: str | None = None
    decimal: str | None = None
    #: The ``"delimiter"`` and the ``"decimal"`` mark that the training table was found to have.
    dialect: Mapping[str, str | None] = dataclasses.field(default_factory=dict)
    #: For each column, the extra values that mean "missing", such as -999.
    missing_values: Mapping[str, Sequence[str]] | None = None
    #: The separator within the label's cells, if those list several tags.
    tag_separator: str | None = None
    #: Whether rows of totals are left out in training. It is False in old snapshots, whose runs kept them.
    skips_totals: bool = False
    #: If each row is a sequence, the reader that describes those sequences.
    sequences: ArrayFormat | None = dataclasses.field(default=None, metadata={"record": Format})

    @classmethod
    def claims(cls, file: File) -> bool:
        """Return whether `file` is a table, by its suffix or, for an upload, by its first bytes."""
        return super().claims(file) or (isinstance(file, Upload) and file.content.startswith(files.MAGIC))

    def takes(self, file: File) -> bool:
        """Return whether `file` is a table, and not an ARFF file that the format ``"series"`` reads."""
        return self.claims(file) and not files.holds_series(file)

    @classmethod
    def recognises(cls, source: Source) -> bool:
        """Return whether the training data is a data frame, a table file, or a folder of such files."""
        if source.arrays is not None:
            return any(is_frame(x) and standard_name(name) == "x_train" for name, x in source.arrays.items())
        return bool(source.cached(cls._find_set_files))

    @classmethod
    def open(cls, source: Source) -> Dataset:
        if source.arrays is not None:
            return datasets.frames_dataset(named_arrays(source.arrays, str(source), source), source, cls)
        # With format="table", a file of any name is the training table.
        paths = source.cached(cls._find_set_files) or {"train": source.path}
        files.mark_set_files_read(source, paths)
        options, target_kind = source.options(TableOptions), expected(source.targets)
        given = files.set_files(paths, options, source.findings)
        return datasets.table_dataset(given, source, options, target_kind, cls)

    @classmethod
    def _find_set_files(cls, source: Source) -> dict[str, Path]:
        """Return the files for "train", "valid" and "test", or nothing if the data is not a table."""
        if not source.is_folder:
            return {"train": source.path} if cls.claims(source.path) else {}
        # A resumed run must choose the same files as it did before.
        is_resumed, stored_reader = source.stored is not None, datasets.stored_table(source, cls)
        if is_resumed and stored_reader is None and source.images:  # It learnt from images without a table.
            return {}
        suffixes = files.TEXT_SUFFIXES if stored_reader and stored_reader.was_text else cls.SUFFIXES
        parts = files.find_set_files(source, suffixes)
        if parts and (stored_reader or len({image.parent for image in source.images}) < 2):
            return parts
        if not parts and _has_classes_to_train_on(source):
            return {}
        # What remains is a table beside several folders of images, which may be classes, or a table that is
        # not named for training. Either is the data only if it lists the images.
        tables = (
            [parts["train"]]
            if parts
            else [x for x in source.top_files() if x.name.lower().endswith(suffixes)]
        )
        if source.images and len(tables) == 1 and _lists_images(tables[0], source):
            return parts or {"train": tables[0]}
        return {}

    @classmethod
    def for_model_of(cls, reader: Format, reading: Reading) -> Self | None:
        """Return a reader of tables for a model that was trained on vectors or on one-channel signals.

        `reader` read that model's training data, which had no column names, so columns go by position.
        """
        form, size = reader.form, int(np.prod(reading.shape))
        if not (len(reading.shape) == 1 or (form is not None and form.steps_of(reading.shape) == size)):
            return None
        names = [f"column {number}" for number in range(1, size + 1)]
        sequences = None if form is None else ArrayFormat(form.layout, form.is_padded)
        return cls([Column(name, "number") for name in names], names, sequences=sequences)

    def working_bytes(self, upload: Upload) -> int:
        return files.working_bytes(upload)

    def read(self, files: Sequence[File], reading: Reading) -> Iterator[Batch]:
        for file in files:
            table = self._read_file(file, reading)
            yield Batch([f"{file}:{row}" for row in table.rows.tolist()], self.encode(table, reading))

    def as_samples(self, given: Any, who: str, reading: Reading) -> Any:
        table = None if self.sequences and is_ragged(given) else _as_table(given, who)
        return given if table is None else self.encode(table, reading)

    def encode(self, table: Table, reading: Reading) -> np.ndarray:
        """Turn the rows of a table into raw samples for prediction."""
        reading.admit(len(table))  # This raises if the rows are more than a server's request may have.
        options = reading.options(TableOptions)
        table, names = match_columns(table, self, options)
        if self.sequences is not None:
            samples = sequence_rows.read_sequences(
                table, list(names.values()), self.sequences.layout, reading.findings
            )
        else:
            parsed = schema.parse(table, self.columns, names, options.date_format, reading.findings)
            samples = schema.encode(self.columns, parsed, len(table), table.who)
        # A net that learnt from arrays of bytes takes tables too. Its range of values is checked later.
        with np.errstate(over="ignore"):
            too_large = np.isinf(samples.astype(float if reading.dtype == np.uint8 else reading.dtype))
        if too_large.any():
            row = table.rows[too_large.reshape(len(table), -1).any(1).argmax()]
            raise LoaderError(f"{table.who}, row {row}: a number is too large for the net.")
        return samples

    def unfitted(self) -> Self:
        """Return the reader without the medians, ranges and categories that were fitted in training."""
        columns = [Column(x.name, x.kind, unit=x.unit) if x.is_read else x for x in self.columns]
        return dataclasses.replace(self, columns=columns)

    def images_of_file(self, file: Path, reading: Reading) -> tuple[list[str], list[str]]:
        """Return a name for each row of a table file, and the path of the image that the row lists."""
        table = self._read_file(file, reading)
        return [f"{file}:{row}" for row in table.rows.tolist()], self._image_files(table, reading)

    def images_of_frame(self, given: Any, who: str, reading: Reading) -> list[str] | None:
        """Return the image paths that a data frame lists, or None if `given` is not a table."""
        table = _as_table(given, who)
        return None if table is None else self._image_files(table, reading)

    @property
    def was_text(self) -> bool:
        """Whether the training table was delimited text. Snapshots without a `dialect` count as text."""
        return bool(self.dialect.get("delimiter", ","))

    @property
    def form(self) -> Form | None:
        return None if self.sequences is None else self.sequences.form

    @property
    def n_tokens(self) -> int | None:
        return None if self.sequences is None else self.sequences.n_tokens

    @property
    def normalization(self) -> str:
        return "standard" if self.sequences is None else self.sequences.normalization

    @property
    def target_normalization(self) -> str:
        return "standard"

    @property
    def value_names(self) -> list[str]:
        names = self.label_column
        return [names] if isinstance(names, str) else list(names or ())

    def details(self) -> str:
        if self.sequences is not None:
            return f"The steps are in {quoted(self.columns[0].name)} to {quoted(self.columns[-1].name)}."
        known = {column.name: column for column in self.columns}
        rows = [("Column", "Used as", "Inputs", "Values")]
        for name in self.all_columns[:_MAX_COLUMNS_SHOWN]:
            column = known.get(name)
            if column is None or not column.is_read:
                rows.append((name, "label" if name in self.value_names else "left out", "", ""))
                continue
            values = listed([quoted(category) for category in column.categories or () if category], 4)
            if not values:
                span = "{:.6g} to {:.6g} ".format(*column.range) if column.range else ""
                values = span + column.unit
            has_gaps = column.flagged or "" in (column.categories or ())
            kind = f"{column.kind}, with missing values" if has_gaps else column.kind
            rows.append((name, kind, str(column.width), values))
        more = len(self.all_columns) - _MAX_COLUMNS_SHOWN
        return as_text(rows, align="<<><") + (f"\nand {more:,} more" if more > 0 else "")

    def metadata(self) -> dict[str, Any]:
        entries: dict[str, Any] = {"label_column": self.label_column} if self.label_column else {}
        if self.missing_values:
            entries["missing_values"] = self.missing_values
        if self.sequences is not None:
            return entries | self.sequences.metadata()
        return entries | {
            "input_names": [name for column in self.columns for name in column.inputs()],
            "columns": [
                {key: value for key, value in vars(column).items() if value not in (None, "")}
                for column in self.columns
            ],
        }

    def to_stored(self) -> dict[str, Any]:
        # A stored reader has these keys even if they are None.
        unset = dict.fromkeys(("label_column", "encoding", "decimal"))
        entries = Format.to_stored(dataclasses.replace(self, columns=()))
        return unset | entries | schema.columns_to_stored(self.columns)

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        lists = {name: stored[name] for name in ("all_columns", "label_column")}
        return dataclasses.replace(
            super().from_stored(stored), columns=schema.columns_from_stored(stored), **lists
        )

    def _read_file(self, file: File, reading: Reading) -> Table:
        return read_like_training(file, self, reading.options(TableOptions), reading.findings, reading.admit)

    def _image_files(self, table: Table, reading: Reading) -> list[str]:
        table, names = match_columns(table, self, reading.options(TableOptions))
        return image_files(table, names[self.columns[0].name])


def _has_classes_to_train_on(source: Source) -> bool:
    """Return whether a training folder has class folders, in which case a table beside it is not the data."""
    depth = len(source.path.parts)
    # For each image, these are the first two folders of its path within the data, such as ("train", "cat").
    folders = {image.parts[depth:-1][:2] for image in source.images}
    train = by_part({each[0] for each in folders if each}, source.path).get("train")
    return sum(len(each) == 2 and each[0] == train for each in folders) > 1


def _lists_images(path: Path, source: Source) -> bool:
    """Return whether `path` is a table with a column of image paths."""
    try:
        part = files.SetFile(path, source.settings.of(TableOptions).sheet)
        table, _ = source.cached(datasets.read_training_table, part)
    except LoaderError:
        return False
    return any(table.cell_type(name) == "picture" for name in table.names)


def _as_table(given: Any, who: str) -> Table | None:
    """Return a data frame, one of its rows or an array of text as a `Table`, and anything else as None."""
    if is_frame_row(given):
        given = given.to_frame().T
    has_cells = is_frame(given) or (isinstance(given, np.ndarray) and given.dtype.kind in "OU")
    return frame_table(given, who) if has_cells else None
