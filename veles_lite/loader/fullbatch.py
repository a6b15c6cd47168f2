"""The loader of a whole data set, which it keeps on the device or streams to it through a pipeline."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from veles_lite.accelerated_units import default_dtype
from veles_lite.backends import OpenCLDevice
from veles_lite.error import ConfigError, LoaderError
from veles_lite.loader._chain import complete, for_evaluation, on_device, split_tail
from veles_lite.loader._conversions import ToDevice, ToTensor
from veles_lite.loader._feed import Feed, Minibatch, NumpyFeed, OpenCLFeed, Store
from veles_lite.loader._normalization import Normalize, check_type, fit
from veles_lite.loader._operation import Operation, State, as_operation
from veles_lite.loader._schedule import TEST, TRAIN, VALID, Position
from veles_lite.loader._settings import whole_number
from veles_lite.loader._sources.arrays import memory_budget, scratch_array
from veles_lite.loader._sources.dataset import ArraySamples, Samples, read_all, refuse_non_finite
from veles_lite.loader._stages import HostStages, plan, state_after
from veles_lite.loader.base import Loader
from veles_lite.memory import MAX_ELEMENTS, Array, aligned_zeros
from veles_lite.workflow import Workflow

__all__ = ["FullBatchLoader"]

#: Normalisers are fitted to evenly spaced samples where the training set has more values than this.
_MOST_VALUES_FITTED = 1 << 28
#: The share of a device's memory that a data set may take.
_DEVICE_SHARE = 0.25


class FullBatchLoader(Loader):
    """The base of loaders of a whole data set.

    A subclass defines ``load_data``, which sets `class_lengths`, `original_data`, and `original_labels`
    or `original_targets`.

    `original_data` is an Array or an ndarray, or anything else with ``shape`` and ``dtype`` that can be
    indexed by an array of sample numbers. The last kind is streamed, and read from several threads.
    """

    original_data: Any
    original_labels: Any
    original_targets: Any

    def __init__(
        self,
        workflow: Workflow | None,
        *,
        pipeline: Sequence[Operation | Mapping[str, Any] | str] | None = None,
        streaming: bool | None = None,
        threads: int = 1,
        target_normalization_type: str = "auto",
        target_normalization_parameters: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(workflow, **kwargs)
        if not isinstance(pipeline, list | tuple | None):
            raise ConfigError(f"pipeline is a list of operations, not {pipeline!r}.")
        self.pipeline = [as_operation(item) for item in pipeline or ()]
        self.streaming, self.threads = streaming, whole_number("threads", threads, 0)
        self.target_normalization_type = check_type(target_normalization_type or "auto")
        self.target_normalization_parameters = dict(target_normalization_parameters or {})
        self._epochs_iterated = 0
        self._is_streaming = False

    def init_unpickled(self) -> None:
        super().init_unpickled()
        self._forget_originals()
        self._samples_: Any = None
        self._store_: Any = None
        self._feeds_: list[Any] = []
        self._targets_: Any = None
        self._ordered_epoch_ = 0
        self._class_starts_ = [0, 0, 0]
        #: Names for the labels 0, 1, ..., where a source has numbered them.
        self._label_names_: list[str] | None = None
        self._raw_targets_: Any = None

    def create_originals(self, sample_shape: Sequence[int], dtype: DTypeLike | None = None) -> None:
        """Allocate `original_data` and `original_labels` for `class_lengths`."""
        self.original_data = Array(
            aligned_zeros((self.total_samples, *sample_shape), dtype or default_dtype())
        )
        self.original_labels = [None] * self.total_samples

    @property
    def is_streaming(self) -> bool:
        """Whether samples travel batch by batch, rather than stay where the device reads them."""
        return self._is_streaming

    def ocl_run(self) -> None:
        kind, epoch, offset = position = self._position_
        if kind == TRAIN and epoch != self._ordered_epoch_:
            order, self._ordered_epoch_ = self._store_.order, epoch
            order.map_write()
            order.mem[self._class_starts_[TRAIN] :] = self._schedule_.order(TRAIN, epoch)
        start = self._class_starts_[kind] + offset + self.minibatch_start
        self._feeds_[kind].serve(position, start, self.minibatch_size, self.peers)

    def numpy_run(self) -> None:
        self._feeds_[self.minibatch_class].serve(self._position_, 0, self.minibatch_size, self.peers)

    def work(self) -> tuple[int, int]:
        return 0, self.minibatch_data.nbytes + self.max_minibatch_size * self._samples_.sample_bytes

    def stop(self) -> None:
        for feed in filter(None, self._feeds_):
            feed.stop()

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return self.batches()

    def batches(self, minibatch_class: int = TRAIN, epoch: int | None = None) -> Iterator[tuple[Any, Any]]:
        """``(samples, labels or targets)`` for one pass over a class; each pair is good until the next.

        Without `epoch`, every pass over TRAIN is the next epoch.
        """
        if not self.is_initialized:
            self.initialize()
        if epoch is None:
            self._epochs_iterated += minibatch_class == TRAIN
            epoch = max(1, self._epochs_iterated)
        data, tail = self.minibatch_data, split_tail(self.pipeline)[1]
        views = HostStages(plan(tail, State(data.shape[1:], data.dtype, len(data))))
        wrap = HostStages(
            plan([step for step in tail if isinstance(step, ToTensor)], State((), np.dtype(np.int64)))
        )
        known = self._labels_ if self.has_labels else self._targets_
        answers = None if known is None else np.empty((len(data), *known.shape[1:]), known.dtype)
        if self.has_labels:
            answers = np.empty(len(data), np.int64)
        try:
            for offset in range(0, self.class_lengths[minibatch_class], self.max_total_minibatch_size):
                self._move_to(Position(minibatch_class, epoch, offset))
                self._backend_run_()
                if not len(indices := self._schedule_.indices(self._position_, self.peers)):
                    continue
                data.map_write()
                batch = views(data.mem[: len(indices)], indices)
                if answers is not None:
                    answers[: len(indices)] = known[indices]
                yield batch, batch if answers is None else wrap(answers[: len(indices)], indices)
        finally:
            self.stop()

    def raw_samples(self, indices: Any) -> np.ndarray:
        indices = self._checked_indices(indices)
        raw = np.empty((len(indices), *self._raw_state_.shape), self._raw_state_.dtype)
        self._samples_.read(indices, raw)
        return raw

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value for name, value in super().__getstate__().items() if not name.startswith("original_")
        }

    def _forget_originals(self) -> None:
        self.original_data, self.original_labels, self.original_targets = Array(), [], Array()

    def _prepare(self) -> None:
        samples = self._samples_ = self._checked_samples()
        on_disk = samples.sample_bytes if samples.on_disk or samples.is_encoded else None
        self._split(self.original_labels, self._label_names_, on_disk)
        dtype = np.uint8 if samples.dtype == np.uint8 else default_dtype()
        state = self._raw_state_ = State(samples.shape[1:], np.dtype(dtype), self.max_minibatch_size)
        operations, tail = split_tail(self.pipeline)
        plan(self.pipeline, state)  # A broken chain is refused before any data is read.
        self._is_streaming = self._should_stream(on_device(operations, state, self.device))
        resident = self._gather_samples()
        if not samples.on_disk or not self._is_streaming:
            refuse_non_finite(self._samples_, state.dtype, self.description)
        normalization = self.normalization_type
        if (
            normalization == "auto"
            and self._reader_["kind"] == "table"
            and not any(isinstance(o, Normalize) for o in operations)
        ):
            normalization = "standard"
        train = self._schedule_.members[TRAIN]
        fitted = train[:: -(-len(train) * state.size // _MOST_VALUES_FITTED)]
        self._operations_ = complete(
            list(map(copy.copy, operations)),
            state,
            normalization,
            self.normalization_parameters,
            lambda: self._read(fitted),
            keeps_type=any(isinstance(step, ToTensor) for step in tail),
        )
        self._fit_targets()
        order = Array(np.concatenate(self._schedule_.members))
        labels = Array(self._labels_.copy() if self.has_labels else None)
        self._store_ = Store(self._samples_, self._schedule_, resident, order, labels, Array())
        self._class_starts_ = [sum(self.class_lengths[:kind]) for kind in (TEST, VALID, TRAIN)]
        self._ordered_epoch_ = 0
        self._forget_originals()
        self._connect()

    def _checked_samples(self) -> Samples:
        data = self.original_data
        if isinstance(data, Array):
            data = data.mem
        if data is None:
            raise LoaderError(f"load_data of {self} must set original_data.")
        samples = data if isinstance(data, Samples) else ArraySamples([data])
        counts = {"samples": len(samples)}
        if self.targets != "input":
            answers = self.original_labels if self.has_labels else self.original_targets
            counts["labels" if self.has_labels else "targets"] = 0 if answers is None else len(answers)
        for name, count in counts.items():
            if count != self.total_samples:
                raise LoaderError(
                    f"{self.description} has {count:,} {name} for {self.total_samples:,} samples."
                )
        return samples

    def _gather_samples(self) -> Array:
        """Decode the samples, and join them if the device is to hold them. Returns what it holds."""
        samples, dtype = self._samples_, self._raw_state_.dtype
        is_resident = not self._is_streaming and isinstance(self.device, OpenCLDevice)
        if not (is_resident or samples.is_encoded):
            return Array()
        if self._reads_in_place():  # An Array has to be writable; unwritten private pages stay the file's.
            mapping = samples.mapping
            return Array(np.asarray(np.memmap(mapping.filename, dtype, "c", mapping.offset, mapping.shape)))
        if samples.is_encoded:
            self.info(
                "Decoding %s images. The pack command does this once for all runs.", f"{len(samples):,}"
            )
        whole = (
            aligned_zeros(samples.shape, dtype)
            if is_resident
            else scratch_array(samples.shape, dtype, self.description)
        )
        self._samples_ = ArraySamples([read_all(samples, whole)])
        return Array(whole if is_resident else None)

    def _should_stream(self, operations: list[Operation]) -> bool:
        samples, device = self._samples_, self.device
        if not isinstance(operations[0], ToDevice):  # The host has work to do on every batch.
            return True
        if self.streaming is not None:
            return bool(self.streaming)
        if samples.prefers_streaming and not self._reads_in_place():
            return True
        size = len(samples) * self._raw_state_.size
        nbytes = size * self._raw_state_.dtype.itemsize
        if not isinstance(device, OpenCLDevice):
            return samples.on_disk or nbytes > memory_budget()
        room = memory_budget() if self._reads_in_place() else device.memory * _DEVICE_SHARE
        return size > MAX_ELEMENTS or nbytes > min(room, device.max_allocation or room)

    def _reads_in_place(self) -> bool:
        """Whether kernels can read the samples' file through its memory map, which saves two copies."""
        mapping, device = self._samples_.mapping, self.device
        if mapping is None or not (isinstance(device, OpenCLDevice) and device.kind == "CPU"):
            return False
        is_aligned = mapping.offset % device.alignment == 0
        return device.zero_copy and is_aligned and mapping.dtype == self._raw_state_.dtype

    def _fit_targets(self) -> None:
        if self.targets != "values":
            return
        values = np.asarray(self.original_targets)
        if values.dtype.kind not in "buif":
            raise LoaderError(f'The targets of {self.description} are no numbers: use targets="labels".')
        values = values.reshape(len(values), 1) if values.ndim == 1 else values
        refuse_non_finite(ArraySamples([values]), default_dtype(), f"The targets of {self.description}")
        name = self.target_normalization_type
        if name == "auto":
            name = "standard" if self._reader_["kind"] == "table" else "none"
        training = [values[self._schedule_.members[TRAIN]]]
        self.target_normalizer = fit(name, self.target_normalization_parameters, training)
        if not isinstance(self.target_normalizer, Normalize | None):
            raise ConfigError(f"Targets cannot be normalised by {name!r}, which cannot be undone.")
        self._raw_targets_ = values

    def _connect(self) -> None:
        self.stop()
        state, store, device = self._raw_state_, self._store_, self.device
        chain = on_device(self._operations_, state, device)
        result = state_after(chain, state)
        self.allocate("minibatch_data", (state.batch_size, *result.shape), result.dtype)
        if self.targets == "values":
            values, normalizer = self._raw_targets_, self.target_normalizer
            self._targets_ = (normalizer.normalize(values) if normalizer else values).astype(default_dtype())
            store.targets.reset(self._targets_.copy())
            self.allocate("minibatch_targets", (state.batch_size, *values.shape[1:]), default_dtype())
        self.init_vectors(store.resident, store.order, store.labels, store.targets)
        targets = self.minibatch_targets if store.targets else Array()
        minibatch = Minibatch(self.minibatch_data, self.minibatch_indices, self.minibatch_labels, targets)
        make: type[Feed] = OpenCLFeed if isinstance(device, OpenCLDevice) else NumpyFeed
        threads = self.threads if self._is_streaming else 0
        evaluating = None
        if self.class_lengths[TEST] or self.class_lengths[VALID]:
            evaluating = make(for_evaluation(chain), state, store, minibatch, threads)
        self._feeds_ = [evaluating, evaluating, make(chain, state, store, minibatch, threads)]

    def _read(self, indices: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for start in range(0, len(indices), self.max_total_minibatch_size):
            chunk = indices[start : start + self.max_total_minibatch_size]
            raw = np.empty((len(chunk), *self._raw_state_.shape), self._raw_state_.dtype)
            self._samples_.read(chunk, raw)
            yield raw, chunk
