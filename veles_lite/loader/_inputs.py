"""Reads new inputs as the training data was read: pictures, tables and arrays become raw samples."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from veles_lite.error import BadFormatError, LoaderError
from veles_lite.loader._findings import Findings, listed
from veles_lite.loader.formats import arrays, folders, pictures, reading, tables
from veles_lite.loader.formats.dataset import ArraySamples, read_all, refuse_non_finite
from veles_lite.loader.formats.decoding import Picture, is_in_memory, read_header
from veles_lite.loader.formats.options import Options
from veles_lite.loader.formats.sequences.form import Form, is_padded
from veles_lite.loader.formats.sequences.given import further_sequences
from veles_lite.loader.formats.tables import further
from veles_lite.loader.formats.tables.frames import frame_table, is_frame, is_frame_row
from veles_lite.loader.formats.tables.picture_paths import picture_files
from veles_lite.loader.formats.tables.schema import columns_of, encode
from veles_lite.loader.formats.tables.table import Table

_NO_PICTURES = (".npy", *tables.TABLE_SUFFIXES)


def named_inputs(samples: Any) -> list[Any] | None:
    """`samples` as a list of paths and pictures, if they are such and no numbers."""
    items = samples if isinstance(samples, list | tuple) else [samples]
    if not items or not all(isinstance(item, str | os.PathLike) or is_in_memory(item) for item in items):
        return None
    return [item if is_in_memory(item) else Path(item) for item in items]


def pictures_among(samples: Any) -> list[Picture] | None:
    """The picture of each sample that `Inputs.read` makes of `samples`, if all are pictures."""
    found: list[Picture] = []
    for item in named_inputs(samples) or ():
        if isinstance(item, Path) and item.is_dir():
            found += folders.find_images(item)
        elif isinstance(item, Path) and item.name.lower().endswith(_NO_PICTURES):
            return None
        else:
            found.append(item)
    return found or None


@dataclasses.dataclass(frozen=True)
class Inputs:
    """`shape` and `dtype` are those of a raw sample."""

    reader: Mapping[str, Any]
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def table(self) -> Mapping[str, Any] | None:
        """How to read a table, if training read one."""
        return self.reader if self.reader["kind"] == "table" else self.reader.get("table")

    @property
    def takes_pictures(self) -> bool:
        return len(self.shape) == 3 and self.shape[2] in (1, 3, 4) and self.dtype == np.uint8

    def read(self, items: Iterable[Path | Picture], options: Options) -> tuple[list[str], np.ndarray]:
        findings, names, parts = Findings(), list[str](), list[np.ndarray]()
        pending: list[Picture] = []  # Images that follow each other are decoded together, in parallel.
        for item in items:
            if not isinstance(item, Path):
                names, pending = [*names, str(item)], [*pending, item]
                continue
            with reading(item), findings.explaining():
                if item.is_dir() or not item.name.lower().endswith(_NO_PICTURES):
                    files = _pictures_in(item, findings) if item.is_dir() else [str(item)]
                    names += files
                    pending += files
                    continue
                parts += self.decode(pending, findings)
                is_array = item.suffix.lower() == ".npy"
                more, samples = (
                    self._read_npy(item) if is_array else self._read_table(item, options, findings)
                )
                names, parts, pending = names + more, [*parts, samples], []
        parts += self.decode(pending, findings)
        if not names:
            raise LoaderError("There are no samples to read.")
        findings.warn()
        return names, parts[0] if len(parts) == 1 else np.concatenate(parts)

    def checked(self, samples: Any, who: str) -> np.ndarray:
        """`samples` as a batch of the raw shape; a lone sample and a missing channel axis are taken too."""
        if self.table is not None and is_frame_row(samples):
            samples = samples.to_frame().T
        if self.table is not None and _has_cells(samples):
            samples = self.from_table(frame_table(samples, who), Options(), findings := Findings())
            findings.warn()
        form = Form.of(self.reader)
        batch = further_sequences(samples, form, self.shape, who) if form else self._shaped(samples, who)
        if self.dtype == np.uint8 and batch.dtype != np.uint8:
            if not (is_byte := (batch >= 0) & (batch <= 255) & (batch == np.trunc(batch))).all():
                raise BadFormatError(
                    f"{who} is {batch.dtype}, but the net learnt from bytes, 0 to 255. "
                    f"Sample {is_byte.argmin() // batch[0].size} holds {batch.flat[is_byte.argmin()]!s}."
                )
            batch = batch.astype(np.uint8)
        refuse_non_finite(ArraySamples([batch]), self.dtype, who, is_padded(self.reader))
        return batch

    def _shaped(self, samples: Any, who: str) -> np.ndarray:
        given = arrays.checked_samples(samples, who)
        layouts = (str(self.reader.get("layout", "NHWC")), "NHWC")
        batches = (arrays.shaped(batch, layout) for batch in (given, given[None]) for layout in layouts)
        batch = next((b for b in (given, *batches, given[None]) if b.shape[1:] == self.shape), None)
        if batch is None:
            raise BadFormatError(f"{who} has the shape {given.shape}, but a sample has {self.shape}.")
        return batch

    def from_table(self, table: Table, options: Options, findings: Findings) -> np.ndarray:
        reader = self.table_reader(table.who)
        names = further.match_columns(table, reader, options)
        if self.reader["kind"] == "images":
            return self.decode(picture_files(table, names[reader["columns"][0]]), findings)[0]
        samples = encode(table, columns_of(reader), names, options.date_format, findings)
        with np.errstate(over="ignore"):
            too_large = np.isinf(samples.astype(float if self.dtype == np.uint8 else self.dtype))
        if too_large.any():
            row = table.rows[too_large.any(1).argmax()]
            raise LoaderError(f"{table.who}, row {row}: a number is too large for the net.")
        return samples

    def table_reader(self, who: object) -> Mapping[str, Any]:
        if self.table is None and len(self.shape) != 1:
            raise LoaderError(f"{who} is a table, but the net takes samples of {self.shape}.")
        return self.table or further.numbered_columns(*self.shape)

    def _read_npy(self, path: Path) -> tuple[list[str], np.ndarray]:
        samples = self.checked(arrays.map_npy(path), str(path))
        return [f"{path}[{index}]" for index in range(len(samples))], samples

    def _read_table(self, path: Path, options: Options, findings: Findings) -> tuple[list[str], np.ndarray]:
        table = further.further_sheet(path, self.table_reader(path), options, findings)
        samples = self.from_table(table, options, findings)
        return [f"{path}:{row}" for row in table.rows.tolist()], self.checked(samples, str(path))

    def decode(self, files: list[Picture], findings: Findings) -> list[np.ndarray]:
        if not files:
            return []
        shape = self.shape
        if not self.takes_pictures:
            raise LoaderError(
                f"{files[0]} is no table or .npy file, and the net learnt from {shape} "
                f"{self.dtype} samples, not from pictures."
            )
        resize = self.reader.get("resize", "stretch" if "masks" in self.reader else None)
        options = Options(shape[:2], shape[2], resize, value_range=self.reader.get("value_range"))
        if options.value_range and (shallow := [file for file in files if not read_header(file).is_deep]):
            findings.doubt(f"The net learnt from deep pictures, unlike {listed(shallow, 3)}.")
        samples = pictures.ImageSamples(files, options)
        return [read_all(samples, arrays.scratch_array(samples.shape, np.uint8, "The images"))]


def _has_cells(samples: Any) -> bool:
    """Whether `samples` are the rows of a table, and not yet the numbers that stand for them."""
    return is_frame(samples) or (isinstance(samples, np.ndarray) and samples.dtype.kind in "OU")


def _pictures_in(folder: Path, findings: Findings) -> list[str]:
    files = list(folders.find_images(folder, others := list[str]()))
    if not files:
        raise LoaderError(f"{folder} holds no images.")
    folders.tell_of_others(others, folder, findings)
    return files
