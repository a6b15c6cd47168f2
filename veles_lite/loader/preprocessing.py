"""All that a trained net needs of its loader, in a form that can be stored and used without the data."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from veles_lite.accelerated_units import default_dtype
from veles_lite.backends import Device, NumpyDevice, OpenCLDevice
from veles_lite.distributable import Peers
from veles_lite.error import BadFormatError, ConfigError, LoaderError
from veles_lite.loader._chain import on_device
from veles_lite.loader._conversions import Convert
from veles_lite.loader._feed import Minibatch, NumpyFeed, OpenCLFeed, Store
from veles_lite.loader._findings import Findings, listed
from veles_lite.loader._normalization import Normalize
from veles_lite.loader._operation import Operation, State, as_operation, call_checked, settings_of
from veles_lite.loader._schedule import TEST, Position, Schedule
from veles_lite.loader._sources import arrays, folders, images, reading, tables
from veles_lite.loader._sources.dataset import ArraySamples, read_all, refuse_non_finite
from veles_lite.loader._sources.decoding import read_header
from veles_lite.loader._sources.options import Options
from veles_lite.loader._sources.tables import further
from veles_lite.loader._sources.tables.frames import frame_table, is_frame, is_frame_row
from veles_lite.loader._sources.tables.pictures import picture_files
from veles_lite.loader._sources.tables.schema import columns_of, encode
from veles_lite.loader._sources.tables.table import Table
from veles_lite.loader._stages import state_after
from veles_lite.memory import Array, aligned_zeros

__all__ = ["Preprocessing"]

_VERSION = 1
_TRANSFORM_VALUES = 1 << 22


@dataclasses.dataclass(frozen=True, eq=False)
class Preprocessing:
    """How files become raw samples, how those become the net's input, and what its outputs mean."""

    raw_shape: tuple[int, ...]
    #: ``"uint8"``, or the floating-point type in which samples entered the pipeline in training.
    raw_dtype: str
    #: The shape of one sample as the first layer gets it.
    sample_shape: tuple[int, ...]
    #: The ``"kind"`` of source, with its image size and channels, or its columns and categories.
    reader: Mapping[str, Any]
    #: The pipeline outside training, normalisers included, as ``{"type": ..., **arguments}``.
    pipeline: list[dict[str, Any]]
    targets: str = "labels"
    class_names: list[str] | None = None
    target_normalizer: Normalize | None = None
    #: The floating-point type of the net. The net stores it, so `to_stored` does not.
    dtype: DTypeLike = dataclasses.field(default_factory=default_dtype)

    @staticmethod
    def describe_operation(operation: Operation) -> dict[str, Any]:
        return {"type": operation.MAPPING, **settings_of(operation)}

    def to_stored(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """A dict that JSON can hold, and the ndarrays to which it refers by name."""
        tensors: dict[str, np.ndarray] = {}

        def plain(value: Any, name: str) -> Any:
            if isinstance(value, Operation):
                value = self.describe_operation(value)
            if isinstance(value, np.ndarray | np.generic) and not value.ndim:
                return value.item()
            if isinstance(value, np.ndarray):
                tensors[name] = value.copy()
                return {"ndarray": name}
            if isinstance(value, Mapping):
                return {key: plain(item, f"{name}.{key}") for key, item in value.items()}
            if isinstance(value, list | tuple):
                return [plain(item, f"{name}.{place}") for place, item in enumerate(value)]
            return (
                value if isinstance(value, str | int | float | None) else {"unstored": type(value).__name__}
            )

        fields = {name: value for name, value in vars(self).items() if name != "dtype"}
        return {"version": _VERSION, **plain(fields, "preprocessing")}, tensors

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any], tensors: Mapping[str, np.ndarray]) -> Preprocessing:
        """Take back what `to_stored` gave. A user's operations have to be defined only once they run."""

        def restored(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(restored, value))
            if not isinstance(value, Mapping):
                return value
            if set(value) == {"ndarray"}:
                return np.array(tensors[value["ndarray"]])
            return {key: restored(item) for key, item in value.items()}

        try:
            fields = restored(stored)
            if (version := fields.pop("version")) != _VERSION:
                raise LoaderError(
                    f"The preprocessing has version {version!r}; this veles_lite reads {_VERSION}."
                )
            for name in ("raw_shape", "sample_shape"):
                fields[name] = tuple(map(int, fields[name]))
            if fields["target_normalizer"] is not None:
                fields["target_normalizer"] = as_operation(fields["target_normalizer"])
            return cls(**fields)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise BadFormatError(f"The stored preprocessing is damaged: {error!r}.") from None

    def read(
        self, paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]], **options: Any
    ) -> tuple[list[str], np.ndarray]:
        """Names and raw samples, in order, of image files, folders of them, tables and .npy files.

        `options` end a doubt about a table: ``header``, ``decimal``, ``encoding`` and ``date_format``.
        """
        settings, findings = call_checked(Options, "read", options), Findings()
        names, parts = [], []
        pending: list[str] = []  # Images that follow each other are decoded together, in parallel.
        for path in map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths):
            with reading(path), findings.explaining():
                if path.is_dir() or not path.name.lower().endswith((".npy", *tables.TABLE_SUFFIXES)):
                    files = _pictures_in(path, findings) if path.is_dir() else [str(path)]
                    names += files
                    pending += files
                    continue
                parts += self._decode(pending)
                more, samples = (
                    self._read_npy(path)
                    if path.suffix.lower() == ".npy"
                    else self._read_table(path, settings, findings)
                )
                names, parts, pending = names + more, [*parts, samples], []
        parts += self._decode(pending)
        if not names:
            raise LoaderError("There are no samples to read.")
        findings.warn()
        return names, parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _fill(self, output: Array, samples: np.ndarray, device: Device) -> Iterator[int]:
        """Put raw `samples` into `output` as net input, a batch at a time. Yields its valid rows."""
        state = self._raw_state(len(output))
        operations = self._operations()
        if state_after(operations, state).dtype != output.dtype:
            operations.append(Convert(output.dtype))
        order = np.arange(len(samples), dtype=np.int32)
        schedule = Schedule([order, order[:0], order[:0]], len(output), 0)
        store = Store(ArraySamples([samples]), schedule, Array(), Array(order.copy()), Array(), Array())
        indices, labels = (Array(aligned_zeros(len(output), np.int32)) for _ in range(2))
        make = OpenCLFeed if isinstance(device, OpenCLDevice) else NumpyFeed
        feed = make(
            on_device(operations, state, device), state, store, Minibatch(output, indices, labels, Array()), 0
        )
        for start in range(0, len(samples), len(output)):
            count = min(len(output), len(samples) - start)
            feed.serve(Position(TEST, 0, start), start, count, Peers())
            yield count

    def transform(self, samples: ArrayLike, device: Device | None = None) -> np.ndarray:
        """Raw samples as net input, computed on `device` or else with NumPy."""
        samples = self._checked(samples, "The input")
        rows = max(1, min(len(samples), _TRANSFORM_VALUES // self._raw_state(1).size))
        batch = Array(aligned_zeros((rows, *self.sample_shape), self.dtype))
        result = np.empty((len(samples), *self.sample_shape), batch.dtype)
        for number, count in enumerate(self._fill(batch, samples, device or NumpyDevice())):
            result[number * rows :][:count] = batch.mem[:count]
        return result

    def restore_targets(self, outputs: ArrayLike) -> np.ndarray:
        """The net's outputs in the units of the data's targets."""
        outputs = np.asarray(outputs)
        return outputs if self.target_normalizer is None else self.target_normalizer.denormalize(outputs)

    def _raw_state(self, rows: int) -> State:
        precision = np.dtype(self.dtype)
        dtype = np.dtype(self.raw_dtype) if self.raw_dtype in ("uint8", "float64") else precision
        return State(self.raw_shape, dtype, rows, precision=precision)

    def _operations(self) -> list[Operation]:
        for settings in self.pipeline:
            for name, value in settings.items():
                if isinstance(value, dict) and set(value) == {"unstored"}:
                    raise ConfigError(f"{name!r} of the operation {settings['type']!r} could not be stored.")
        return list(map(as_operation, self.pipeline))

    def _checked(self, samples: Any, who: str) -> np.ndarray:
        """`samples` as a batch of the raw shape; a lone sample and a missing channel axis are taken too."""
        if self._table is not None and is_frame_row(samples):
            samples = samples.to_frame().T
        if self._table is not None and _has_cells(samples):
            samples = self._from_table(frame_table(samples, who), Options(), findings := Findings())
            findings.warn()
        given = arrays.checked_samples(samples, who)
        layouts = (str(self.reader.get("layout", "NHWC")), "NHWC")
        batches = (arrays.shaped(batch, layout) for batch in (given, given[None]) for layout in layouts)
        batch = next((b for b in (given, *batches, given[None]) if b.shape[1:] == self.raw_shape), None)
        if batch is None:
            raise BadFormatError(f"{who} has the shape {given.shape}, but a sample has {self.raw_shape}.")
        if self.raw_dtype == "uint8" and batch.dtype != np.uint8:
            if not ((batch >= 0) & (batch <= 255) & (batch % 1 == 0)).all():
                raise BadFormatError(f"{who} is {batch.dtype}, but the net learnt from bytes, 0 to 255.")
            batch = batch.astype(np.uint8)
        refuse_non_finite(ArraySamples([batch]), self._raw_state(1).dtype, who)
        return batch

    def _read_npy(self, path: Path) -> tuple[list[str], np.ndarray]:
        samples = self._checked(arrays.map_npy(path), str(path))
        return [f"{path}[{index}]" for index in range(len(samples))], samples

    @property
    def _table(self) -> Mapping[str, Any] | None:
        """How to read a table, if training read one."""
        return self.reader if self.reader["kind"] == "table" else self.reader.get("table")

    def _read_table(self, path: Path, options: Options, findings: Findings) -> tuple[list[str], np.ndarray]:
        if self._table is None and len(self.raw_shape) != 1:
            raise LoaderError(f"{path} is a table, but the net takes samples of {self.raw_shape}.")
        table = further.further_sheet(
            path, self._table or further.numbered_columns(*self.raw_shape), options, findings
        )
        samples = self._from_table(table, options, findings)
        return [f"{path}:{row}" for row in table.rows.tolist()], self._checked(samples, str(path))

    def _from_table(self, table: Table, options: Options, findings: Findings) -> np.ndarray:
        reader = self._table or further.numbered_columns(*self.raw_shape)
        names = further.match_columns(table, reader, options)
        if self.reader["kind"] == "images":
            return self._decode(picture_files(table, names[reader["columns"][0]]))[0]
        samples = encode(table, columns_of(reader), names, options.date_format, findings)
        with np.errstate(over="ignore"):
            too_large = np.isinf(
                samples.astype(self._raw_state(1).dtype if self.raw_dtype != "uint8" else float)
            )
        if too_large.any():
            raise LoaderError(
                f"{table.who}, row {table.rows[too_large.any(1).argmax()]}: "
                "a number is too large for the net."
            )
        return samples

    def _decode(self, files: list[str]) -> list[np.ndarray]:
        if not files:
            return []
        shape = self.raw_shape
        if len(shape) != 3 or shape[2] not in (1, 3, 4) or self.raw_dtype != "uint8":
            raise LoaderError(
                f"{files[0]} is no table or .npy file, and the net learnt from {shape} "
                f"{self.raw_dtype} samples, not from pictures."
            )
        options = Options(
            image_size=shape[:2],
            channels=shape[2],
            resize=self.reader.get("resize"),
            value_range=self.reader.get("value_range"),
        )
        if options.value_range and (shallow := [file for file in files if not read_header(file).is_deep]):
            Findings(doubts=[f"The net learnt from deep pictures, unlike {listed(shallow, 3)}."]).warn()
        samples = images.ImageSamples(files, options)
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
