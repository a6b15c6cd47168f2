"""The loader of a whole data set, which it keeps on the device or streams to it."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from veles_lite.backends import OpenCLDevice
from veles_lite.engine.lengths import PaddingOps
from veles_lite.error import ConfigError, LoaderError
from veles_lite.loader.base import UNSET, Loader
from veles_lite.loader.feed import (
    Minibatch,
    NumpyFeed,
    OpenCLFeed,
    Store,
    feed_class,
    load_samples,
    should_stream,
)
from veles_lite.loader.formats.base import Format, is_padded
from veles_lite.loader.formats.dataset import ArraySamples, Samples, fingerprint, refuse_non_finite
from veles_lite.loader.pipeline.chain import (
    complete,
    for_evaluation,
    mark_sequences,
    on_device,
    raw_state,
    split_tail,
    with_final_type,
)
from veles_lite.loader.pipeline.conversions import ToDevice, ToLayout, ToTensor
from veles_lite.loader.pipeline.normalization import Normalize, check_type, fit
from veles_lite.loader.pipeline.operation import Operation, State, as_operation
from veles_lite.loader.pipeline.stages import HostStages, plan, state_after
from veles_lite.loader.schedule import TEST, TRAIN, VALID, Position
from veles_lite.loader.splitting import Split, history
from veles_lite.loader.splitting.choosing import SplitChooser, digests_within_limits
from veles_lite.loader.targets import Targets, checked_targets, checked_weights, make_targets
from veles_lite.memory import Array
from veles_lite.settings import boolean, integer, setting
from veles_lite.support.declarations import RUN_METHODS, still_holds
from veles_lite.support.dtypes import integers_like
from veles_lite.support.text import counted, listed
from veles_lite.workflow import Workflow

__all__ = ["FullBatchLoader"]

#: If the training set has more values than this, normalisers are fitted to an evenly spaced subset.
_MAX_VALUES_FITTED = 1 << 28


class _FeedArguments(NamedTuple):
    """The arguments of a `Feed`. A feed for training and a feed for evaluation are built from them."""

    operations: list[Operation]
    state: State
    store: Store
    minibatch: Minibatch
    threads: int


class FullBatchLoader(Loader):
    """The base of loaders that have random access to a whole data set. It splits, augments and serves it.

    A subclass defines ``load_data``, which sets `class_lengths`, `original_data`, and `original_labels` or
    `original_targets`. It may also set `original_weights`, the weight of each sample in the loss, and
    `original_groups`, which are equal for samples that the split must keep together.

    `original_data` is an Array, an ndarray, or any object with ``shape`` and ``dtype`` that an array of
    sample numbers can index. Such an object is streamed, and may be read from several threads.
    """

    FIXED_STATE = True

    #: Whether a raw sample is the same each time that it is read, which lets training cache the outputs of
    #: frozen layers. A subclass that overrides ``load_data`` or a method that runs a step must set it again.
    SAMPLES_ARE_FIXED: ClassVar[bool] = False

    # Subclasses give these as Arrays, ndarrays or lists.
    original_data: Any
    original_labels: Any
    original_targets: Any
    original_weights: ArrayLike | None
    original_groups: ArrayLike | None

    pipeline: list[Operation] = setting(
        None, "The operations between the samples and the net, as objects, dicts or the names of their types."
    )
    streaming: bool | None = setting(
        None,
        "Whether to send the samples to the device batch by batch. By default their size decides.",
        boolean,
    )
    threads: int = setting(1, "The number of threads that prefetch streamed batches.", integer(0))
    target_normalization_type: str = setting("auto", "The name of the normaliser of regression targets.")
    target_normalization_parameters: Mapping[str, Any] = setting(None, "The arguments of that normaliser.")

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self._epochs_iterated = 0
        self._is_streaming = False

    def check_setting_values(self) -> None:
        super().check_setting_values()
        if not isinstance(self.pipeline, list | tuple | None):
            raise ConfigError(f"pipeline is a list of operations, not {self.pipeline!r}.")
        self.pipeline = [as_operation(item) for item in self.pipeline or ()]
        self.target_normalization_type = check_type(self.target_normalization_type or "auto")
        self.target_normalization_parameters = dict(self.target_normalization_parameters or {})

    def init_unpickled(self) -> None:
        """Reset the attributes that end in an underscore, which pickling and copying drop."""
        super().init_unpickled()
        self._forget_originals()
        self.samples_: Samples = UNSET
        self._store_: Store = UNSET
        #: The feeds of each set. The last serves the samples, and any other serves augmented targets.
        self._feeds_: list[list[NumpyFeed | OpenCLFeed]] = []
        self._targets_: Targets | None = None
        #: The epoch whose order the device holds, and where each set starts in that order.
        self._ordered_epoch_, self._set_starts_ = 0, [0, 0, 0]
        #: The names of the classes 0, 1, ..., if the format has numbered them.
        self._class_names_: list[str] | None = None
        self.split_: Split = UNSET
        self._split_record_: dict[str, Any] = {}
        #: All samples on the device, or an empty Array if they are not kept there.
        self._resident_ = Array()
        #: The size of one sample if the samples come from files, which are shuffled in blocks.
        self._bytes_on_disk_: int | None = None
        #: A hash of the samples and answers, by which a resumed run notices that its data has changed.
        self._fingerprint_ = ""
        #: This finds where each padded sequence of a minibatch ends.
        self._sequence_ends_: PaddingOps | None = None

    @property
    def is_streaming(self) -> bool:
        """Whether samples are sent to the device batch by batch, rather than kept there."""
        return self._is_streaming

    def ocl_run(self) -> None:
        kind, epoch, offset = position = self.position_
        if kind == TRAIN and epoch != self._ordered_epoch_:  # The device needs the new epoch's order.
            order, self._ordered_epoch_ = self._store_.order, epoch
            order.map_write()
            order.mem[self._set_starts_[TRAIN] :][: self.class_lengths[TRAIN]] = self.schedule_.order(
                TRAIN, epoch
            )
        start = self._set_starts_[kind] + offset + self.minibatch_start
        for feed in self._feeds_[kind]:
            feed.serve(position, start, self.minibatch_size, self.peers)
        self._measure_lengths()

    def numpy_run(self) -> None:
        for feed in self._feeds_[self.minibatch_class]:
            feed.serve(self.position_, start=0, count=self.minibatch_size, peers=self.peers)
        self._measure_lengths()

    def work(self) -> tuple[int, int]:
        """Return the arithmetic operations and the bytes moved in one run, for the profiler."""
        return 0, self.minibatch_data.nbytes + self.max_minibatch_size * self.samples_.sample_bytes

    def stop(self) -> None:
        for feed in itertools.chain(*self._feeds_):
            feed.stop()

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return self.batches()

    def batches(self, minibatch_class: int = TRAIN, epoch: int | None = None) -> Iterator[tuple[Any, Any]]:
        """Yield ``(samples, labels or targets)`` for one pass over a set. Each pair is valid until the next.

        Without `epoch`, each pass over TRAIN is the next epoch.
        """
        if not self.is_initialized:
            self.initialize()
        if epoch is None:
            if minibatch_class == TRAIN:
                self._epochs_iterated += 1
            epoch = max(1, self._epochs_iterated)
        # A final ToLayout or ToTensor applies only here, and not to the minibatch that a net reads.
        data, (_, tail) = self.minibatch_data, split_tail(self.pipeline)
        convert_samples = HostStages(plan(tail, State(data.shape[1:], data.dtype, len(data))))
        to_tensor = [step for step in tail if isinstance(step, ToTensor)]
        convert_answers = HostStages(plan(to_tensor, State((), np.dtype(np.int64))))
        labels = np.empty(len(data), np.int64)
        position = Position(minibatch_class, epoch, 0)
        try:
            while position.epoch == epoch and self.class_lengths[minibatch_class]:
                self.serve_at(position)
                indices = self.schedule_.indices(position, self.peers)
                position = self.schedule_.next_of_kind(position)
                if not (count := len(indices)):
                    continue
                data.map_write()
                batch = convert_samples(data.mem[:count], indices)
                if self.has_labels:
                    labels[:count] = self.labels_[indices]
                    yield batch, convert_answers(labels[:count], indices)
                elif self._takes_answers:
                    self.minibatch_targets.map_write()
                    yield batch, convert_answers(self.minibatch_targets.mem[:count], indices)
                else:
                    yield batch, batch
        finally:
            self.stop()

    def raw_samples(self, indices: ArrayLike) -> np.ndarray:
        indices = self._checked_indices(indices)
        raw = np.empty((len(indices), *self.raw_state_.shape), self.raw_state_.dtype)
        self.samples_.read(indices, raw)
        return raw

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {"fingerprint": self._fingerprint_}

    def set_state(self, state: Mapping[str, Any]) -> None:
        # A state without a position is restored only to test the net, and that may well be on other data.
        resumes_training = "next_minibatch" in state and self.split_ is not None
        if resumes_training and state.get("fingerprint", self._fingerprint_) != self._fingerprint_:
            self.warning(
                "The samples or labels of %s are not those that the stored run had.", self.description
            )
        super().set_state(state)

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value for name, value in super().__getstate__().items() if not name.startswith("original_")
        }

    def serve_at(self, position: Position) -> None:
        """Serve the minibatch at `position`, without changing where the next `run` continues."""
        self._move_to(position)
        self._backend_run_()

    def _measure_lengths(self) -> None:
        """Record the length of each padded sequence in the minibatch."""
        if self._sequence_ends_ is not None:
            self._sequence_ends_.measure_lengths(self.minibatch_data)

    def repeats_its_samples(self) -> bool:
        """Return whether each sample is sure to reach the net with the same values in every epoch."""
        is_declared = still_holds(type(self), "SAMPLES_ARE_FIXED", "load_data", *RUN_METHODS)
        return (
            is_declared
            and self.SAMPLES_ARE_FIXED
            and all(each.repeats_its_results() for each in self.operations_)
        )

    def _forget_originals(self) -> None:
        """Drop the references to what `load_data` set, so that its memory can be freed."""
        self.original_data, self.original_labels, self.original_targets = Array(), [], Array()
        self.original_weights = self.original_groups = None
        #: These two hold `Dataset.times` and `Dataset.refit`.
        self._times_: Mapping[str, np.ndarray] = {}
        self._refit_: Callable[[np.ndarray], tuple[Samples, Format]] | None = None

    def _prepare(self) -> None:
        """Check, split and load the samples, fit the pipeline to the training ones, and build the feeds."""
        samples = self.samples_ = self._checked_samples()
        self.split_ = self._number_labels(self.original_labels, self._class_names_)
        operations, tail = split_tail(self.pipeline)
        self._update_raw_state()
        if self.raw_state_.layout == "NCT":
            operations = [ToLayout("NTC"), *operations]
        plan([*operations, *tail], self.raw_state_)  # This refuses a broken chain before any data is read.
        if samples.is_encoded:  # The split compares samples, so they must be decoded first.
            self._load_or_stream(operations)
        values = self._encode_targets()
        self._bytes_on_disk_ = samples.sample_bytes if samples.on_disk or samples.is_encoded else None
        self._split_samples(self.labels_ if values is None else values)
        if not samples.is_encoded:
            self._update_raw_state()  # The split may have refitted a table, which changes its samples.
            self._load_or_stream(operations)
        self._fit_pipeline(operations, keeps_type=any(isinstance(step, ToTensor) for step in tail))
        if values is not None:
            self._prepare_targets(make_targets(self.task_class, values, operations, self.raw_state_))
        self._forget_originals()
        self.rebuild_feeds()
        form = self.reader_.form
        self._sequence_ends_ = mark_sequences(
            self, self.minibatch_data, form, self.operations_, self.raw_state_
        )

    @property
    def _has_own_normalizer(self) -> bool:
        return any(isinstance(operation, Normalize) for operation in self.pipeline)

    @property
    def _normalization(self) -> str:
        """The ``normalization_type`` to use. For "auto" the format chooses, unless `pipeline` normalises."""
        if self.normalization_type == "auto" and not self._has_own_normalizer:
            return self.reader_.normalization
        return self.normalization_type

    def _update_raw_state(self) -> None:
        """Set `raw_state_` from the samples."""
        is_normalized = self._has_own_normalizer or self._normalization not in ("auto", "none")
        self.raw_state_ = raw_state(
            self.samples_, self.max_minibatch_size, is_normalized, self.reader_.form, self.reader_.n_tokens
        )

    def _fit_pipeline(self, operations: list[Operation], keeps_type: bool) -> None:
        """Set `operations_` to a copy of `operations` and a last normaliser, fitted to the training set."""
        state, train = self.raw_state_, self.schedule_.members[TRAIN]
        # In a large training set, only every n-th sample is used for fitting.
        fitted_indices = train[:: math.ceil(len(train) * state.size / _MAX_VALUES_FITTED)]
        # A column can be dropped as constant only in rows of features, and only if all rows were examined.
        drops_constants = (
            len(state.shape) == 1 and len(fitted_indices) == len(train) and not self.reader_.reads_sequences
        )
        self.operations_ = complete(
            list(map(copy.copy, operations)),
            state.replace(batch_size=self.max_total_minibatch_size),
            self._normalization,
            self.normalization_parameters,
            lambda: self._raw_batches(fitted_indices),
            keeps_type=keeps_type,
            drops_constants=drops_constants,
            is_padded=is_padded(self.reader_),
        )
        if self.reader_.NAME == "table":  # A table's constant columns are reported already, by name.
            return
        for normalizer in self._normalizers().values():
            # A constant column has an infinite std, so that it normalises to 0.
            if constant := np.flatnonzero(np.isinf(normalizer.std)).tolist():
                self.findings_.add_fact(
                    f"Left out, being constant in training: the columns at {listed(constant)}."
                )

    def _encode_targets(self) -> np.ndarray | None:
        """Check and store the sample weights. Return the encoded targets, unless there are only labels."""
        self._targets_ = None
        self.sample_weights.reset()
        if self.original_weights is not None:
            weights = checked_weights(
                self.original_weights, self.total_samples, self.description, self.name_of_
            )
            self.allocate("sample_weights", weights.shape, self.raw_state_.precision).assign(weights)
        if self.has_labels or not self._takes_answers:
            return None
        values, names = checked_targets(
            self.task_class, self._answers_for_task(self.original_targets, self._class_names_)
        )
        self.reversed_labels_mapping, self.split_.labels = list(names), self.task_class.strata(values)
        return values

    def _split_samples(self, answers: np.ndarray | None) -> None:
        """Split the samples, and refit the reader to the training ones if it has fitted values."""
        samples, test_count, earlier = self.samples_, self.class_lengths[TEST], self._earlier_run
        if earlier is not None and not history.may_share_samples(self.class_names, earlier):
            earlier = None
        chooser = SplitChooser(samples, self.reader_, self.split, earlier, self.findings_)
        split = self.split_ = chooser.choose(self.split_, self._checked_groups(), self._times_)
        self._apply_split(split, self._bytes_on_disk_)
        members, digests = self.schedule_.members, chooser.digests
        self._split_record_ = chooser.record(split, members)
        if self._refit_ is not None and len(members[TRAIN]) < split.lengths[TRAIN]:
            self.samples_, self.reader_ = self._refit_(members[TRAIN])
            digests = digests if self.samples_ is samples else digests_within_limits(self.samples_)
        # The test set is left out, since changing it does not affect training.
        self._fingerprint_ = fingerprint(
            *(each[test_count:] for each in (digests, answers) if each is not None)
        )

    def _checked_groups(self) -> np.ndarray | None:
        if self.original_groups is None:
            return None
        groups = np.asarray(self.original_groups)
        if groups.shape != (self.total_samples,):
            raise LoaderError(
                f"{self.description} has groups of the shape {groups.shape}, "
                "but needs one group for each sample."
            )
        return groups if groups.dtype.kind == "i" else np.unique_inverse(groups).inverse_indices

    def split_record(self) -> dict[str, Any]:
        return self._split_record_

    def _checked_samples(self) -> Samples:
        """Return `original_data` as `Samples`, after checking the numbers of samples and of labels."""
        data = self.original_data
        if isinstance(data, Array):
            data = data.mem
        if data is None:
            raise LoaderError(f"load_data of {self} must set original_data.")
        samples = data if isinstance(data, Samples) else ArraySamples([data])
        counts = {"sample": len(samples)}
        if self._takes_answers:
            answers = self.original_labels if self.has_labels else self.original_targets
            counts["label" if self.has_labels else "target"] = 0 if answers is None else len(answers)
        for name, count in counts.items():
            if count != self.total_samples:
                expected = counted(self.total_samples, "sample")
                raise LoaderError(f"{self.description} has {counted(count, name)} for {expected}.")
        return samples

    def _load_or_stream(self, operations: list[Operation]) -> None:
        """Decide whether to stream, and decode the samples or copy them for the device as needed."""
        samples, state, device = self.samples_, self.raw_state_, self.device
        has_host_work = not isinstance(on_device(operations, state, device)[0], ToDevice)
        if has_host_work:
            self._is_streaming = True
        elif self.streaming is None:
            self._is_streaming = should_stream(samples, state, device)
        else:
            self._is_streaming = bool(self.streaming)
        if samples.is_encoded:
            self.info(
                "Decoding %s images. The pack command does this once for all runs.", f"{len(samples):,}"
            )
        is_resident = not self._is_streaming and isinstance(device, OpenCLDevice)
        self.samples_, self._resident_ = load_samples(samples, state.dtype, is_resident, self.description)
        if not samples.on_disk or not self._is_streaming:
            refuse_non_finite(self.samples_, state.dtype, self.description, is_padded(self.reader_))

    def _prepare_targets(self, targets: Targets) -> None:
        """Fit the targets' normaliser, and set `training_mean`."""
        self._targets_, mean = targets, targets.mean(self.schedule_.members[TRAIN])
        if self.task_class.PER_PIXEL:
            mean = mean[: self.unique_labels_count]
        elif targets.operations:
            self.findings_.add_fact(targets.AUGMENTATION_FACT)
        normalizer = self.target_normalizer = (
            self._fit_targets(targets) if self.task_class.IS_NORMALIZED else None
        )
        self.training_mean = mean if normalizer is None else normalizer.normalize(mean)

    def _fit_targets(self, targets: Targets) -> Normalize | None:
        """Return a normaliser that is fitted to the training targets, or None to leave them unchanged."""
        name = self.target_normalization_type
        if name == "auto":
            name = self.reader_.target_normalization
        normalizer = fit(
            name, self.target_normalization_parameters, targets.chunks(self.schedule_.members[TRAIN])
        )
        if not isinstance(normalizer, Normalize | None):
            raise ConfigError(f"Targets cannot be normalised by {name!r}, which cannot be undone.")
        return normalizer

    def rebuild_feeds(self) -> None:
        """Allocate the minibatch, and build the feeds of the three sets from the fitted pipeline."""
        self.stop()
        state, device, targets = self.raw_state_, self.device, self._targets_
        self._set_starts_ = [sum(self.class_lengths[:kind]) for kind in (TEST, VALID, TRAIN)]
        self._ordered_epoch_ = 0
        order = Array(np.concatenate(self.schedule_.members))
        labels = Array(self.labels_.copy() if self.has_labels else None)
        store = self._store_ = Store(self.samples_, self.schedule_, self._resident_, order, labels, Array())
        operations = self.operations_
        if self.gives_indices:
            operations = with_final_type(operations, state, integers_like(state.precision))
        chain = on_device(operations, state, device)
        result = state_after(chain, state)
        self.allocate("minibatch_data", (state.batch_size, *result.shape), result.dtype)
        minibatch = Minibatch(self.minibatch_data, self.minibatch_indices, self.minibatch_labels, Array())
        feeds: list[_FeedArguments] = []
        if targets is not None:
            served = self.allocate("minibatch_targets", (state.batch_size, *targets.shape), state.precision)
            if targets.operations:  # Augmented targets get a feed of their own, as if they were samples.
                target_chain, target_store = targets.feed_inputs(self.target_normalizer, store, device)
                outputs = minibatch._replace(data=served)
                feeds.append(_FeedArguments(target_chain, targets.state, target_store, outputs, threads=0))
            else:
                store.targets.reset(targets.normalized(self.target_normalizer))
                minibatch = minibatch._replace(targets=served)
        feeds.append(
            _FeedArguments(chain, state, store, minibatch, self.threads if self._is_streaming else 0)
        )
        self.init_vectors(order, labels, store.targets, *(each.store.resident for each in feeds))
        make_feed, evaluation_feeds = feed_class(device), []
        if self.class_lengths[TEST] or self.class_lengths[VALID]:
            evaluation_feeds = [
                make_feed(*each._replace(operations=for_evaluation(each.operations))) for each in feeds
            ]
        # The list is indexed by TEST, VALID and TRAIN.
        self._feeds_ = [evaluation_feeds, evaluation_feeds, [make_feed(*each) for each in feeds]]

    def _raw_batches(self, indices: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for start in range(0, len(indices), self.max_total_minibatch_size):
            chunk = indices[start : start + self.max_total_minibatch_size]
            raw = np.empty((len(chunk), *self.raw_state_.shape), self.raw_state_.dtype)
            self.samples_.read(chunk, raw)
            yield raw, chunk
