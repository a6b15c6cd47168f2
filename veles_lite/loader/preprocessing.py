"""`Preprocessing`: what a trained net needs from its loader, in a form that works without the data."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from veles_lite.accelerated_units import default_dtype
from veles_lite.backends import Device, NumpyDevice
from veles_lite.distributable import Peers
from veles_lite.error import BadFormatError, ConfigError, LoaderError
from veles_lite.loader.feed import Minibatch, Store, feed_class
from veles_lite.loader.findings import Findings
from veles_lite.loader.formats.base import Format, as_json, stored_reader
from veles_lite.loader.formats.dataset import ArraySamples
from veles_lite.loader.formats.files import Upload
from veles_lite.loader.formats.options import Settings
from veles_lite.loader.inputs import Inputs, Item
from veles_lite.loader.pipeline.chain import on_device, with_final_type
from veles_lite.loader.pipeline.normalization import Normalize
from veles_lite.loader.pipeline.operation import Operation, State, as_operation, settings_of
from veles_lite.loader.schedule import TEST, Position, Schedule
from veles_lite.memory import Array, aligned_zeros
from veles_lite.tasks.metrics import apply_activation

__all__ = ["Preprocessing"]

_VERSION = 1
#: The fields that are left out of the stored form when they are None.
_OPTIONAL = ("activation", "threshold", "refusal")
#: `Preprocessing.transform` works on batches of about this many values.
_TRANSFORM_VALUES = 1 << 22


@dataclasses.dataclass(frozen=True, eq=False)
class Preprocessing:
    """How files become raw samples, how those become the net's input, and what its outputs mean."""

    #: The shape of a raw sample, which is a sample as it is read, before the pipeline.
    raw_shape: tuple[int, ...]
    #: ``"uint8"``, or the floating-point type in which samples entered the pipeline in training.
    raw_dtype: str
    #: The shape of one sample as the first layer gets it.
    sample_shape: tuple[int, ...]
    #: The reader of the training data, which knows the image size or the table's columns, for example.
    reader: Format
    #: The operations used outside training, including normalisers, each as ``{"type": ..., **arguments}``.
    pipeline: list[dict[str, Any]]
    targets: str = "labels"
    class_names: list[str] | None = None
    target_normalizer: Normalize | None = None
    #: The floating-point type of the net. It is stored with the net, so `to_stored` leaves it out.
    dtype: DTypeLike = dataclasses.field(default_factory=default_dtype)
    #: ``"sigmoid"`` or ``"softmax"`` if the net's outputs are logits, and otherwise None.
    activation: str | None = None
    #: For a yes/no task, the lowest probability that means yes.
    threshold: float | None = None
    #: The error for any input but arrays, if an imported model needs an unsupported preprocessing.
    refusal: str | None = None

    @staticmethod
    def describe_operation(operation: Operation) -> dict[str, Any]:
        """Return an operation in the form that `pipeline` holds."""
        return {"type": operation.MAPPING, **settings_of(operation)}

    def to_stored(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Return a dict for JSON, and the ndarrays to which it refers by name."""
        tensors: dict[str, np.ndarray] = {}

        def convert(value: object, path: str) -> Any:
            if isinstance(value, Operation):
                return as_json(self.describe_operation(value), convert, path)
            if isinstance(value, np.ndarray):
                tensors[path] = value.copy()
                return {"ndarray": path}
            return {"unstored": type(value).__name__}

        # "inputs" is not a field, but the cached property below.
        fields = {name: value for name, value in vars(self).items() if name not in ("dtype", "inputs")}
        fields = {name: value for name, value in fields.items() if value is not None or name not in _OPTIONAL}
        return {"version": _VERSION, **as_json(fields, convert, "preprocessing")}, tensors

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any], tensors: Mapping[str, np.ndarray]) -> Preprocessing:
        """Restore the result of `to_stored`. A user's own operations need not be defined until they run."""

        def restore(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(restore, value))
            if not isinstance(value, Mapping):
                return value
            if set(value) == {"ndarray"}:
                return np.array(tensors[value["ndarray"]])
            return {key: restore(item) for key, item in value.items()}

        try:
            fields = restore(stored)
            if (version := fields.pop("version")) != _VERSION:
                raise LoaderError(
                    f"The preprocessing has version {version!r}; this veles_lite reads {_VERSION}."
                )
            for name in ("raw_shape", "sample_shape"):
                fields[name] = tuple(map(int, fields[name]))
            fields["reader"] = stored_reader(fields["reader"])
            if fields["target_normalizer"] is not None:
                fields["target_normalizer"] = as_operation(fields["target_normalizer"])
            if (
                fields.get("activation") not in (None, "sigmoid", "softmax")
                or not 0 <= fields.get("threshold", 0) <= 1
            ):
                raise ValueError("the activation or the threshold is invalid")
            return cls(**fields)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise BadFormatError(f"The stored preprocessing is damaged: {error!r}.") from None

    def read(
        self, paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]], **options: Any
    ) -> tuple[list[str], np.ndarray]:
        """Return the names and the raw samples of image files, folders, tables or .npy files, in order.

        `options` are settings for tables: ``sheet``, ``header``, ``decimal``, ``encoding`` and
        ``date_format``.
        """
        paths = [paths] if isinstance(paths, str | os.PathLike) else paths
        batch = self.inputs.read(map(Path, paths), Settings(options, "read"))
        return batch.names, batch.samples

    def _transform_batches(self, output: Array, samples: np.ndarray, device: Device) -> Iterator[int]:
        """Preprocess raw `samples` into `output` batch by batch, yielding each batch's size."""
        state = self.raw_state(len(output))
        operations = with_final_type(self.operations(), state, output.dtype)
        # The samples go through a feed like the loader's, as its test set, so the arithmetic is the same.
        order = np.arange(len(samples), dtype=np.int32)
        schedule = Schedule([order, order[:0], order[:0]], len(output), shuffles=0)
        store = Store(
            ArraySamples([samples]),
            schedule,
            resident=Array(),
            order=Array(order.copy()),
            labels=Array(),
            targets=Array(),
        )
        indices, labels = (Array(aligned_zeros(len(output), np.int32)) for _ in range(2))
        minibatch = Minibatch(output, indices, labels, targets=Array())
        feed = feed_class(device)(on_device(operations, state, device), state, store, minibatch, threads=0)
        for start in range(0, len(samples), len(output)):
            count = min(len(output), len(samples) - start)
            feed.serve(Position(TEST, 0, start), start, count, Peers())
            yield count

    def transform(
        self, samples: ArrayLike, device: Device | None = None, dtype: DTypeLike | None = None
    ) -> np.ndarray:
        """Turn raw samples into the net's input, on `device` or else with NumPy. Any padding stays NaN.

        The result has the net's precision, unless another `dtype` is given.
        """
        samples = self.inputs.checked(samples, "The input")
        rows = max(1, min(len(samples), _TRANSFORM_VALUES // self.raw_state(1).size))
        batch = Array(aligned_zeros((rows, *self.sample_shape), np.dtype(dtype or self.dtype)))
        result = np.empty((len(samples), *self.sample_shape), batch.dtype)
        for number, count in enumerate(self._transform_batches(batch, samples, device or NumpyDevice())):
            result[number * rows :][:count] = batch.mem[:count]
        return result

    def restore_targets(self, outputs: ArrayLike) -> np.ndarray:
        """Convert the net's outputs to the units of the original targets, or its logits to probabilities."""
        outputs = apply_activation(np.asarray(outputs), self.activation)
        return outputs if self.target_normalizer is None else self.target_normalizer.denormalize(outputs)

    def raw_state(self, rows: int) -> State:
        """Return the pipeline's `State` for a batch of `rows` raw samples."""
        precision = np.dtype(self.dtype)
        dtype = np.dtype(self.raw_dtype) if self.raw_dtype in ("uint8", "float64") else precision
        form = self.reader.form
        return State(self.raw_shape, dtype, rows, layout=form.layout if form else "NHWC", precision=precision)

    def operations(self) -> list[Operation]:
        """Return new `Operation` objects for the stored pipeline."""
        for settings in self.pipeline:
            for name, value in settings.items():
                if isinstance(value, dict) and set(value) == {"unstored"}:
                    raise ConfigError(f"{name!r} of the operation {settings['type']!r} could not be stored.")
        return list(map(as_operation, self.pipeline))

    @functools.cached_property
    def inputs(self) -> Inputs:
        """The object that reads and checks the inputs of prediction."""
        if self.refusal is not None:
            return _ArraysOnlyInputs(self.reader, self.raw_shape, self.raw_state(1).dtype, self.refusal)
        return Inputs(self.reader, self.raw_shape, self.raw_state(1).dtype)


@dataclasses.dataclass(frozen=True)
class _ArraysOnlyInputs(Inputs):
    """The inputs of a model with a `Preprocessing.refusal`, which accepts no files but arrays."""

    refusal: str

    def files(self, items: Iterable[Item], findings: Findings) -> list[Item]:
        items = list(items)
        if not all(isinstance(item, Path | Upload) and self.reader.claims(item) for item in items):
            raise BadFormatError(self.refusal)
        return items
