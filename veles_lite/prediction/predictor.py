"""One trained net on a device, which computes outputs for raw samples. A `Model` has one for each member."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from veles_lite.backends import Device, OpenCLDevice, device_from
from veles_lite.engine.fallback import with_fallback
from veles_lite.error import BadFormatError, ConfigError
from veles_lite.loader import Preprocessing
from veles_lite.loader.pipeline.chain import at_input_size
from veles_lite.loader.pipeline.normalization import would_blur
from veles_lite.memory import Array
from veles_lite.prediction.intake import Intake, passes_integers
from veles_lite.snapshots.container import Snapshot
from veles_lite.snapshots.stored_net import missing_types, stored_inputs
from veles_lite.snapshots.trained import Folded, Trained, build_trained, ending_at, feature_layer
from veles_lite.support.remedies import code, keyword, remedy
from veles_lite.support.text import listed, quoted
from veles_lite.workflow import Workflow

_T = TypeVar("_T")
#: A function from a sample's index in a batch to what messages call that sample.
Namer = Callable[[int], str]

_MAX_BATCH_SIZE = 1 << 20
_USUAL_BATCH_SIZE = 64
#: A CPU gains hardly any speed from a batch whose `_bytes_per_sample` come to more than this for each core.
_BATCH_BYTES_PER_CORE = 1 << 24
_FLOAT32_BYTES = 4


class Predictor:
    """The net of a snapshot, built for each of `batch_sizes`. All sizes share one copy of the weights."""

    @with_fallback
    def __init__(
        self, snapshot: Snapshot, workflow: Workflow | None, device: Device, batch_sizes: Sequence[int]
    ) -> None:
        self.device = device = device_from(device)
        self._batch_size = max(batch_sizes)
        _refuse_huge_batches(snapshot, device, self._batch_size)
        self.trained = trained = build_trained(snapshot, device, batch_sizes, workflow)
        _require_one_input_and_output(trained, snapshot)
        #: An imported net with the names and layouts of its source model, and without any preprocessing.
        self.source = None if trained.imported is None else trained.for_tensors()
        self._is_hand_wired = missing_types(snapshot) is None
        #: The net for `features` is built from the snapshot, in which no layers are folded together.
        is_unfolded = not (self._is_hand_wired or isinstance(snapshot, Folded))
        self._snapshot = dataclasses.replace(snapshot, units={}) if is_unfolded else None
        #: The layer whose features were asked for last, and the predictor that ends there.
        self._truncated: tuple[str | None, Predictor] | None = None
        self._lock = threading.Lock()
        self._intakes: dict[Preprocessing, dict[int, Intake]] = {}
        with snapshot.errors_as_damage():
            self._add_intakes(trained.preprocessing)
            # Images may also come at the net's input size, unless the pipeline needs them uncropped.
            with contextlib.suppress(BadFormatError):
                without_resizing = at_input_size(trained.preprocessing)
                if without_resizing.raw_shape != trained.preprocessing.raw_shape:
                    self._add_intakes(without_resizing)
        #: Raw samples may come as the loader read them, or resized and cropped already.
        self.preprocessings = list(self._intakes)
        #: The preprocessing of tensors in the source model's own form, if those differ from raw samples.
        self.tensor_preprocessing = None
        if self.source is not None and not trained.is_bare:
            self.tensor_preprocessing = self.source.preprocessing
            self._add_intakes(self.tensor_preprocessing)
        device.finish_builds()
        self._input_checks = trained.executable.input_checks
        self._has_checks = bool(self._input_checks)

    def check(self, batch: np.ndarray, preprocessing: Preprocessing, name_of: Namer) -> None:
        """Refuse sequences that are too short for the net, and indices that are out of its range."""
        if not self._has_checks:
            return
        if not passes_integers(preprocessing, self.trained.input):
            # Unlike float32, float64 holds every token exactly.
            batch = preprocessing.transform(
                batch, dtype=np.float64 if self.trained.input.dtype.kind == "i" else None
            )
        self._input_checks.check([batch], name_of)

    def sample_dtype(self, preprocessing: Preprocessing) -> np.dtype:
        """Return the type in which raw samples of `preprocessing` are best given."""
        is_integer = passes_integers(preprocessing, self.trained.input)
        return np.dtype(np.int64) if is_integer else preprocessing.inputs.dtype

    def answer(self, batch: np.ndarray, name_of: Namer, batch_size: int | None = None) -> np.ndarray:
        """Return the answers for raw samples, in the units of the targets."""
        outputs, preprocessing = self._compute(batch, name_of, batch_size or self._batch_size)
        return in_target_units(outputs, preprocessing)

    def ending_at(self, layer: str | None) -> Predictor:
        """Return a predictor whose `features` are the output of `layer`. It is built on first use."""
        if self._snapshot is None:
            return self
        with self._lock:
            if self._truncated is None or self._truncated[0] != layer:
                snapshot = ending_at(self._snapshot, layer)
                self._truncated = layer, Predictor(snapshot, None, self.device, [self._batch_size])
            return self._truncated[1]

    def features(self, batch: np.ndarray, name_of: Namer, layer: str | None) -> np.ndarray:
        """Return the output of `layer`. Call this on the predictor that `ending_at` gives for that layer."""
        return self._compute(batch, name_of, self._batch_size, self.feature_array(layer))[0]

    def feature_array(self, layer: str | None) -> Array:
        """Return the Array that `features` reads."""
        if not self._is_hand_wired:
            return self.trained.output
        executable = self.trained.executable
        name = feature_layer(executable.graph, layer)
        return executable.units[name].output if name in executable.units else self.trained.input

    def release_snapshot(self) -> None:
        """Free the host's copy of the weights, which only `ending_at` needs."""
        self._snapshot = None

    def _add_intakes(self, preprocessing: Preprocessing) -> None:
        self._intakes[preprocessing] = {
            size: Intake(preprocessing, executable, self.device)
            for size, executable in self.trained.executables.items()
        }

    def _compute(
        self, batch: np.ndarray, name_of: Namer, size: int, output: Array | None = None
    ) -> tuple[np.ndarray, Preprocessing]:
        """Run the net on `batch`, `size` samples at a time. Return the outputs and the preprocessing."""
        for preprocessing in self._intakes:
            if _accepts(preprocessing, batch):
                break
        else:  # The samples are in the form of another member of the ensemble, and must be converted.
            batch, preprocessing = as_raw_samples(self.preprocessings, batch, "The input")
        intake = self._intakes[preprocessing][size]
        if output is None:
            output = self.trained.executables[size].outputs[0]
        with self._lock, np.errstate(over="ignore", invalid="ignore"):
            self.check(batch, preprocessing, name_of)
            output.initialize(self.device)
            results = np.empty((len(batch), *output.shape[1:]), output.dtype)
            for start in range(0, len(batch), size):
                intake(batch[start : start + size], output, results[start : start + size])
        _mark_overflows(results, name_of)
        return results, preprocessing


def first_that_fits(preprocessings: Sequence[Preprocessing], attempt: Callable[[Preprocessing], _T]) -> _T:
    """Return the result of `attempt` for the first preprocessing with which it raises no `BadFormatError`."""
    faults = []
    for preprocessing in preprocessings:
        try:
            return attempt(preprocessing)
        except BadFormatError as error:
            faults.append(error)
    raise faults[0]


def as_raw_samples(
    preprocessings: Sequence[Preprocessing], samples: Any, who: str, lengths: ArrayLike | None = None
) -> tuple[np.ndarray, Preprocessing]:
    """Return `samples` as a checked batch, with the first preprocessing that takes them."""
    return first_that_fits(preprocessings, lambda each: (each.inputs.checked(samples, who, lengths), each))


def in_target_units(outputs: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
    """Return the net's outputs in the units of the targets, as doubles if floats would lose digits."""
    if (scale := preprocessing.target_normalizer) is None:
        return preprocessing.restore_targets(outputs)
    dtype = np.float64 if would_blur(scale.mean, scale.std, outputs.dtype) else outputs.dtype
    return preprocessing.restore_targets(outputs).astype(dtype, copy=False)


def _accepts(preprocessing: Preprocessing, batch: np.ndarray) -> bool:
    needs_bytes = preprocessing.raw_dtype == "uint8"
    return batch.shape[1:] == preprocessing.raw_shape and (not needs_bytes or batch.dtype == np.uint8)


def _mark_overflows(outputs: np.ndarray, name_of: Namer) -> None:
    """Fill each row that is not all finite with NaN, and warn of it."""
    if np.isfinite(outputs).all():
        return
    overflowed = np.flatnonzero(~np.isfinite(outputs).reshape(len(outputs), -1).all(1))
    outputs[overflowed] = np.nan
    names = listed([name_of(index) for index in overflowed.tolist()])
    logging.getLogger("veles_lite").warning("No answer for %s: the net overflows on values so large.", names)


def default_batch_size(snapshot: Snapshot, device: Device) -> int:
    """Return the usual batch size or, on a CPU, the smaller power of two that suits a large net."""
    size = _USUAL_BATCH_SIZE
    if isinstance(device, OpenCLDevice) and device.kind == "CPU":
        while size > 1 and size * _bytes_per_sample(snapshot) > device.cores * _BATCH_BYTES_PER_CORE:
            size //= 2
    return size


def _bytes_per_sample(snapshot: Snapshot) -> int:
    """Return the size of a sample's inputs together with its largest output of any layer."""
    with snapshot.errors_as_damage():
        stored = snapshot.require_net()
        inputs = sum(math.prod(value.sample_shape) for value in stored_inputs(stored).values())
        outputs = [
            stored["output_shape"],
            *(layer.get("output_shape") or () for layer in stored["layers"] or ()),
        ]
        return (inputs + max(map(math.prod, outputs))) * _FLOAT32_BYTES


def _refuse_huge_batches(snapshot: Snapshot, device: Device, batch_size: int) -> None:
    """Refuse, before anything is allocated, a batch whose input and largest output cannot fit in memory."""
    advice = remedy("Lower {}.", keyword("batch_size"))
    if batch_size > _MAX_BATCH_SIZE:
        raise ConfigError(
            f"A batch of {batch_size:,} samples is above the limit of {_MAX_BATCH_SIZE:,}. {advice}"
        )
    needed = batch_size * _bytes_per_sample(snapshot)
    if batch_size > 1 and needed > (memory := _memory_of(device)):
        raise ConfigError(
            f"A batch of {batch_size:,} samples takes more than {needed / 2**30:,.1f} GiB, and {device.name} "
            f"has {memory / 2**30:,.1f} GiB. {advice}"
        )


def _memory_of(device: Device) -> int:
    if isinstance(device, OpenCLDevice):
        return device.memory
    import psutil

    return psutil.virtual_memory().total


def _require_one_input_and_output(trained: Trained, snapshot: Snapshot) -> None:
    """Refuse a net with several inputs or outputs."""
    for side, tensors in (("inputs", trained.inputs), ("outputs", trained.outputs)):
        if len(tensors) > 1:
            advice = remedy(
                "Use {} for it.", code("import_model(...).run"), otherwise="Only the Python API can run it."
            )
            names = listed([quoted(tensor.name) for tensor in tensors])
            raise BadFormatError(
                f"There are several {side} in {snapshot.path}, {names}, "
                f"and prediction takes one. {advice} {trained.preprocessing.refusal or ''}".strip()
            )
