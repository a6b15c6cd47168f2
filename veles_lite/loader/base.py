"""The base of all loaders: units that serve each epoch's training and then validation minibatches."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from zope.interface import Interface

from veles_lite.accelerated_units import AcceleratedUnit
from veles_lite.backends import Device
from veles_lite.error import BadFormatError, ConfigError, LoaderError
from veles_lite.loader.findings import Findings
from veles_lite.loader.formats.arrays import ArrayFormat
from veles_lite.loader.formats.base import Format
from veles_lite.loader.pipeline.chain import for_evaluation, with_final_type
from veles_lite.loader.pipeline.conversions import ToDevice
from veles_lite.loader.pipeline.normalization import Normalize, check_type, fit
from veles_lite.loader.pipeline.operation import Operation, State
from veles_lite.loader.pipeline.stages import HostStages, plan
from veles_lite.loader.preprocessing import Preprocessing
from veles_lite.loader.schedule import TEST, TRAIN, VALID, Position, Schedule
from veles_lite.loader.splitting import Split
from veles_lite.loader.splitting.choosing import SPLITS, choose_split
from veles_lite.memory import Array
from veles_lite.mutable import Bool
from veles_lite.settings import integer, number, one_of, setting
from veles_lite.support.arithmetic import ceil_div
from veles_lite.support.spelling import nearest_hint
from veles_lite.support.text import listed, quoted
from veles_lite.tasks import Given, Takes, Task, task_named
from veles_lite.workflow import Workflow

__all__ = ["ILoader", "Loader", "loader_class"]

#: The value of an attribute until `initialize` sets it. Type checkers take it for the attribute's real type.
UNSET: Any = None
_loaders: dict[str, type[Loader]] = {}


def loader_class(name: str) -> type[Loader]:
    """Return the loader class whose ``MAPPING`` is `name`."""
    if name not in _loaders:
        raise ConfigError(f"There is no loader {name!r}. {nearest_hint(name, _loaders)}")
    return _loaders[name]


class ILoader(Interface):
    """The methods that a subclass of `Loader` must define."""

    def load_data():  # type: ignore[no-untyped-def, misc]
        """Set `class_lengths`."""

    def create_minibatch_data():  # type: ignore[no-untyped-def, misc]
        """Allocate `minibatch_data` and any `minibatch_targets`, with `max_minibatch_size` rows."""

    def fill_minibatch():  # type: ignore[no-untyped-def, misc]
        """Write the first `minibatch_size` rows, and `raw_minibatch_labels`, for `minibatch_indices`."""


class Loader(AcceleratedUnit):
    """A loader whose subclass makes each minibatch on the host, by the methods of `ILoader`.

    As in Veles, a "class" in `class_lengths` and `minibatch_class` is one of the sets TEST, VALID and TRAIN.
    Samples are numbered through the sets in that order. If there are no VALID samples, `validation_ratio` of
    the TRAIN samples are held out, and keep their numbers.

    The keyword `minibatch_size` is the batch size. The attribute of that name is the number of samples in the
    current minibatch, which may be fewer.
    """

    MAPPING: ClassVar[str]
    _MAY_CHANGE_DEVICE = True
    #: The attributes that a snapshot stores.
    STATE = (
        "epoch_number",
        "minibatch_class",
        "minibatch_offset",
        "training",
        "last_minibatch",
        "train_ended",
        "epoch_ended",
    )
    FIXED_STATE = True
    view_group = "LOADER"

    targets: str = setting("labels", "The name of the task, which says what the net learns from the data.")
    validation_ratio: float = setting(
        0.1,
        "The share of the training samples to hold out, if the data has no validation set.",
        number(0, 1, below=True),
    )
    train_ratio: float = setting(1.0, "The share of each class to train on.", number(0, 1, above=True))
    split: str | None = setting(
        None,
        "Whether to hold out random samples or the latest. By default the data decides.",
        one_of(*SPLITS),
    )
    fold: tuple[int, int] | None = setting(
        None, "A pair (k, count) that makes part k of the training samples, counted from 1, the test set."
    )
    shuffle_limit: int | None = setting(
        None, "The number of epochs that get a new random order. By default all do.", integer(0)
    )
    normalization_type: str = setting("auto", "The name of the normaliser that ends the pipeline.")
    normalization_parameters: Mapping[str, Any] = setting(None, "The arguments of that normaliser.")

    def __init__(self, workflow: Workflow | None, *, minibatch_size: int = 100, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self._batch_size = integer(1)(minibatch_size, "minibatch_size", self)
        #: The number of rows in this process's minibatch Arrays, and the batch size over all processes.
        self.max_minibatch_size = self.max_total_minibatch_size = self._batch_size
        #: Whether a `FullBatchLoader` serves integer tokens in place of floats. Set it before ``initialize``.
        self.gives_indices = False
        #: The sizes of the TEST, VALID and TRAIN sets.
        self.class_lengths: list[int] = [0, 0, 0]
        #: The label of each class, by the class's number.
        self.reversed_labels_mapping: list[Any] = []
        self.description = type(self).__name__
        #: The normaliser that scaled `minibatch_targets`, or None if they are in their own units.
        self.target_normalizer: Normalize | None = None
        #: The weight of each sample in the loss, by its number. It is empty if all count equally.
        self.sample_weights = Array()
        #: The mean of the training targets as they are served, or each class's share; None if unknown.
        self.training_mean: np.ndarray | None = None
        self.minibatch_data = Array(shallow_pickle=True)
        self.minibatch_labels = Array(shallow_pickle=True)
        #: The number of the sample in each row, or -1 for a row that is not in use.
        self.minibatch_indices = Array(shallow_pickle=True)
        #: For an autoencoder, this is `minibatch_data` itself.
        self.minibatch_targets = Array(shallow_pickle=True) if self._takes_answers else self.minibatch_data
        self.raw_minibatch_labels: list[Any] = []
        self.minibatch_class, self.epoch_number = TRAIN, 1
        #: The number of samples in the current minibatch, in this process and over all processes.
        self.minibatch_size = self.total_minibatch_size = 0
        #: Several processes divide each minibatch. This is where this process's rows start within it.
        self.minibatch_start = 0
        #: How many samples of the current set have been served in this epoch, including the minibatch.
        self.minibatch_offset = 0
        # Other units share these flags, so they are changed in place, with "<<=".
        self.training, self.last_minibatch = Bool(True), Bool()
        self.train_ended, self.epoch_ended = Bool(), Bool()
        #: Where training continues, and where the pass over the test set does while one is under way.
        self._next = Position(TRAIN, 1, 0)
        self._next_test: Position | None = None
        self._earlier_run: Mapping[str, Any] | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "MAPPING" in vars(cls):
            _loaders[cls.MAPPING] = cls

    def check_setting_values(self) -> None:
        if self.validation_ratio is None:  # Workflow files pass None for a setting that they leave open.
            self.validation_ratio = Loader.validation_ratio
        super().check_setting_values()
        self.normalization_type = check_type(self.normalization_type or "auto")
        self.normalization_parameters = dict(self.normalization_parameters or {})

    def init_unpickled(self) -> None:
        """Reset the attributes that end in an underscore, which pickling and copying drop."""
        super().init_unpickled()
        #: The set and the value of `last_minibatch` for which the flags were last assigned. Assigning them in
        #: each step would be slow.
        self._flags_set_for_: tuple[int, bool] | None = None
        #: The class number of each sample, if the task has labels.
        self.labels_: np.ndarray = UNSET
        self.schedule_: Schedule = UNSET
        #: Where the current minibatch starts.
        self.position_: Position = UNSET
        #: The shape and the type of the samples before the pipeline.
        self.raw_state_: State = UNSET
        #: The whole pipeline, with its normalisers fitted.
        self.operations_: list[Operation] = []
        self._stages_: HostStages = UNSET
        #: The reader that will read the inputs of prediction as the training data was read.
        self.reader_: Format = ArrayFormat()
        self.findings_ = Findings()
        #: Where the labels come from, such as "the column 'price'", for messages.
        self._answer_source_ = ""
        #: Returns what messages call the sample with a given index.
        self.name_of_: Callable[[int], str] = "sample {}".format

    @property
    def class_names(self) -> list[str] | None:
        """The name of each class or tag, or None if the task has none."""
        return list(map(str, self.reversed_labels_mapping)) or None

    @property
    def unique_labels_count(self) -> int:
        return len(self.reversed_labels_mapping)

    @property
    def has_labels(self) -> bool:
        """Whether the loader serves class numbers in `minibatch_labels`."""
        return self.task_class.HAS_LABELS

    @property
    def total_samples(self) -> int:
        return sum(self.class_lengths)

    @property
    def sample_shape(self) -> tuple[int, ...] | None:
        """The shape of a row of `minibatch_data`."""
        return self.minibatch_data.shape[1:] if self.minibatch_data else None

    @property
    def targets_shape(self) -> tuple[int, ...] | None:
        """The shape of a row of `minibatch_targets`."""
        return self.minibatch_targets.shape[1:] if self.minibatch_targets else None

    @property
    def minibatches_per_epoch(self) -> int:
        """The number of training minibatches in an epoch."""
        return ceil_div(self.class_lengths[TRAIN], self.max_total_minibatch_size)

    @property
    def preprocessing(self) -> Preprocessing | None:
        """The reader and the pipeline that prediction needs, or None before the loader is initialized."""
        if self.raw_state_ is None:
            return None
        operations = (step for step in for_evaluation(self.operations_) if not isinstance(step, ToDevice))
        return Preprocessing(
            self.raw_state_.shape,
            self.raw_state_.dtype.name,
            self.minibatch_data.shape[1:],
            self.reader_,
            list(map(Preprocessing.describe_operation, operations)),
            self.targets,
            self.class_names,
            self.target_normalizer,
            self.raw_state_.precision,
        )

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        if super().initialize(device=device, **kwargs):
            return True  # The unit is not ready yet, and the workflow will call it again.
        if not hasattr(self, "load_data"):
            raise LoaderError(f"{self} does not define load_data.")
        self.stop()
        self.class_lengths, self.findings_ = [0, 0, 0], Findings()
        self._set_batch_size(self._batch_size)
        self.load_data()
        self.class_lengths = [integer(0)(length, "class_lengths", self) for length in self.class_lengths]
        if len(self.class_lengths) != 3 or not self.class_lengths[TRAIN]:
            raise LoaderError(f"{self.description} has no training samples.")
        self._set_batch_size(min(self._batch_size, max(self.class_lengths)))
        for name in ("minibatch_labels", "minibatch_indices"):
            self.allocate(name, [self.max_minibatch_size], np.int32).assign(-1)
        try:
            self._prepare()
        finally:  # The warnings often explain an error.
            self.findings_.log_warnings()
        return None

    def continue_after(self, data: Mapping[str, Any] | None) -> None:
        """Keep the samples that an earlier run was trained on out of the validation set.

        `data` is the ``data`` entry of that run's snapshot. Call this before ``initialize``. It has an effect
        only in a `FullBatchLoader`, which can recognise samples by their hashes.
        """
        self._earlier_run = data

    def begin_test(self) -> None:
        """Serve the TEST samples once, from the next run on, and then continue where training stopped."""
        if not self.class_lengths[TEST]:
            raise LoaderError(f"{self.description} has no test samples.")
        self._next_test = Position(TEST, self.epoch_number, 0)

    def run(self) -> None:
        kind, epoch, _ = position = self._next_test or self._next
        last = self._move_to(position)
        if kind == TEST:
            self._next_test = None if last else Position(kind, epoch, self.minibatch_offset)
        elif not last:
            self._next = Position(kind, epoch, self.minibatch_offset)
        else:
            self._next = Position(TRAIN, epoch + 1, 0) if self.epoch_ended else Position(VALID, epoch, 0)
        self._backend_run_()

    def numpy_run(self) -> None:
        indices = self.schedule_.indices(self.position_, self.peers)
        count, batch = len(indices), self._fill_rows(indices)
        batch[...] = self._stages_(batch, indices)
        self.minibatch_labels.assign(-1)
        if self.has_labels:
            self.minibatch_labels.mem[:count] = self.labels_[indices]

    def ocl_init(self) -> None:
        pass

    def ocl_run(self) -> None:
        self.numpy_run()  # The subclass makes its samples on the host.

    def raw_samples(self, indices: ArrayLike) -> np.ndarray:
        """Return samples as they are before the pipeline. `indices` are values of `minibatch_indices`."""
        indices = self._checked_indices(indices)
        arrays = list(filter(None, (self.minibatch_data, self.minibatch_targets, self.minibatch_indices)))
        # The subclass can only write into the minibatch's Arrays, so they are saved and restored.
        saved, size = [np.array(array) for array in arrays], self.minibatch_size
        no_samples = saved[0][:0]
        chunks = [raw.copy() for raw, _ in self._raw_batches(indices)] or [no_samples]
        for array, values in zip(arrays, saved, strict=True):
            array.assign(values)
        self.minibatch_size = size
        return np.concatenate(chunks)

    def get_state(self) -> dict[str, Any]:
        state = super().get_state() | {"next_minibatch": list(self._next)}
        for name, normalizer in self._normalizers().items():
            state |= {f"{name}_mean": normalizer.mean.copy(), f"{name}_std": normalizer.std.copy()}
        return state

    def set_state(self, state: Mapping[str, Any]) -> None:
        super().set_state(state)
        position = Position(*map(int, state.get("next_minibatch", self._next)))
        if position.offset >= self.class_lengths[position.kind]:
            raise BadFormatError(f"The stored position lies beyond the samples of {self.description}.")
        self._next, self._next_test, self._flags_set_for_ = position, None, None
        refitted = False
        for name, normalizer in self._normalizers().items():
            for part in ("mean", "std"):
                stored = np.array(state.get(f"{name}_{part}", getattr(normalizer, part)), np.float64)
                refitted |= not np.array_equal(stored, getattr(normalizer, part))
                setattr(normalizer, part, stored)
        if refitted:
            self.rebuild_feeds()

    def split_record(self) -> dict[str, Any]:
        """Return the description of the split that a snapshot stores."""
        return {}

    @property
    def task_class(self) -> type[Task]:
        """The class of the task that the setting ``targets`` names."""
        return task_named(self.targets)

    @property
    def _takes_answers(self) -> bool:
        """Whether the task needs labels or targets. An autoencoder does not."""
        return self.task_class.TAKES is not Takes.NOTHING

    def _answers_for_task(self, answers: ArrayLike, names: list[str] | None) -> Given:
        """Wrap the labels or targets of all samples for `Task.encode`."""
        training_start = self.class_lengths[TEST] + self.class_lengths[VALID]
        return Given(np.asarray(answers), names, self.description, self.name_of_, training_start)

    def prepare_for_prediction(
        self, rows: int, class_names: list[str] | None, targets: tuple[int, ...], dtype: DTypeLike
    ) -> None:
        """Act as a loader of full test minibatches without any data, so that prediction can feed the net."""
        self.reversed_labels_mapping = list(class_names or ())
        self.max_minibatch_size = self.minibatch_size = self.total_minibatch_size = rows
        self.minibatch_class = TEST
        self.training <<= False
        if self.minibatch_targets is not self.minibatch_data and not self.has_labels:
            self.minibatch_targets.reset(np.zeros((rows, *targets), dtype))

    def require_classes(self) -> None:
        """Raise `LoaderError` if all labels are one class, and say where the labels came from."""
        if self.has_labels and self.unique_labels_count == 1:
            raise LoaderError(
                f"A classifier needs at least 2 classes, but {self._answer_source_ or 'the label'} is "
                f"{quoted(self.reversed_labels_mapping[0])} for every training sample of {self.description}. "
                + (getattr(self.reader_, "table", None) or self.reader_).ONE_CLASS_HINT
            )

    def _set_batch_size(self, total: int) -> None:
        """Set the batch size. The Arrays hold only one process's share, since layers compute every row."""
        self.max_total_minibatch_size, self.max_minibatch_size = total, ceil_div(total, self.peers.size)

    def _move_to(self, position: Position) -> bool:
        """Set the attributes that describe the minibatch at `position`.

        Return whether it is the last of its set.
        """
        kind, self.epoch_number, offset = self.position_ = position
        total = self.total_minibatch_size = self.schedule_.size_at(position)
        last = offset + total == self.class_lengths[kind]
        share = self.peers.share(total)
        self.minibatch_class, self.minibatch_offset = kind, offset + total
        self.minibatch_start, self.minibatch_size = share.start, len(share)
        if self._flags_set_for_ != (kind, last):
            self._flags_set_for_ = kind, last
            self.training <<= kind == TRAIN
            self.last_minibatch <<= last
            self.train_ended <<= last and kind == TRAIN
            self.epoch_ended <<= last and kind == (VALID if self.class_lengths[VALID] else TRAIN)
        return last

    def _prepare(self) -> None:
        """Number the labels, split the samples, fit the normaliser and allocate, after `load_data`."""
        for name in ILoader.names():
            if not hasattr(self, name):
                raise LoaderError(f"{self} does not define {name}.")
        self.raw_minibatch_labels = [None] * self.max_minibatch_size
        self.create_minibatch_data()  # type: ignore[attr-defined]
        data = self.minibatch_data
        if len(data) != self.max_minibatch_size or data.dtype.kind != "f":
            raise LoaderError(f"{self} must give minibatch_data max_minibatch_size rows of floats.")
        self.init_vectors(data, self.minibatch_targets)
        labels: list[Any] = []
        for raw, _ in self._raw_batches(np.arange(self.total_samples if self.has_labels else 0)):
            labels += self.raw_minibatch_labels[: len(raw)]
        if None in labels:
            raise LoaderError(f"fill_minibatch of {self} must set raw_minibatch_labels.")
        split = self._number_labels(labels)
        self._apply_split(
            choose_split(split, self.split, self.findings_, groups=None, dates={}, windows=None)
        )
        self.raw_state_ = State(data.shape[1:], data.dtype, len(data))
        chunks = (raw for raw, _ in self._raw_batches(self.schedule_.members[TRAIN]))
        name = "none" if self.normalization_type == "auto" else self.normalization_type
        normalizer = fit(name, self.normalization_parameters, chunks)
        self.operations_ = [] if normalizer is None else [normalizer]
        self.rebuild_feeds()

    def rebuild_feeds(self) -> None:
        """Build the stages that run the pipeline. Call it again after a fitted value has changed."""
        self._stages_ = HostStages(plan(self.operations_, self.raw_state_))

    def _number_labels(self, labels: Any, names: list[str] | None = None) -> Split:
        """Turn the labels into class numbers, and return a plain random split for `_apply_split`."""
        if self.has_labels:
            numbers, self.reversed_labels_mapping = self.task_class.encode(
                self._answers_for_task(labels, names)
            )
            self.labels_ = np.asarray(numbers, np.int32)
        return Split(
            list(self.class_lengths), self.labels_, self.validation_ratio, self.train_ratio, self.fold
        )

    def _apply_split(self, split: Split, sample_bytes: int | None = None) -> None:
        """Make the schedule from `split`, and set `class_lengths` to the sizes of its sets."""
        shuffles = math.inf if self.shuffle_limit is None else self.shuffle_limit
        self.schedule_ = Schedule(split.members(), self.max_total_minibatch_size, shuffles, sample_bytes)
        self.class_lengths = list(self.schedule_.lengths)
        if not self.class_lengths[TRAIN]:
            raise LoaderError(
                f"{self.description} has no training samples left beside those that are held out."
            )
        if self.has_labels:
            labels = self.labels_[self.schedule_.members[TRAIN]]
            self.training_mean = np.bincount(labels, minlength=self.unique_labels_count) / len(labels)
            if split.times is not None:
                self._warn_of_time_split(labels, self.labels_[self.schedule_.members[VALID]])

    def _warn_of_time_split(self, train_labels: np.ndarray, valid_labels: np.ndarray) -> None:
        """Warn if a split by time leaves a class out of training, or leaves only one class in validation."""
        names = self.reversed_labels_mapping
        if late := [quoted(names[label]) for label in np.setdiff1d(self.labels_, train_labels)]:
            self.findings_.add_warning(
                f"No sample before those that are held out has the class {listed(late)}."
            )
        if len(valid_labels) and (valid_labels == valid_labels[0]).all():
            self.findings_.add_warning(
                f"All samples for validation have the class {quoted(names[valid_labels[0]])}, so their score "
                "says nothing about the others."
            )

    def _fill_rows(self, indices: np.ndarray) -> np.ndarray:
        """Have the subclass write these samples into `minibatch_data`, and return their rows."""
        self.minibatch_size = len(indices)
        self.minibatch_indices.assign(-1)
        self.minibatch_indices.mem[: len(indices)] = indices
        for array in filter(None, (self.minibatch_data, self.minibatch_targets)):
            array.assign(0)
        if len(indices):
            self.fill_minibatch()  # type: ignore[attr-defined]
        return self.minibatch_data.mem[: len(indices)]

    def _raw_batches(self, indices: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield batches of raw samples with their indices. Each batch is valid until the next one."""
        for start in range(0, len(indices), self.max_minibatch_size):
            chunk = indices[start : start + self.max_minibatch_size]
            yield self._fill_rows(chunk), chunk

    def net_inputs(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield all samples as validation would serve them, with their indices. Any padding is still NaN."""
        state = self.raw_state_.replace(batch_size=self.max_total_minibatch_size)
        operations = for_evaluation(self.operations_)
        if self.gives_indices:  # Unlike float32, float64 holds every token exactly.
            operations = with_final_type(operations, state, np.dtype(np.float64))
        stages = HostStages(plan(operations, state))
        for raw, indices in self._raw_batches(np.sort(np.concatenate(self.schedule_.members))):
            yield stages(raw, indices), indices

    def _checked_indices(self, indices: ArrayLike) -> np.ndarray:
        """Return `indices` as a flat array, or raise an error if one is not the index of a sample."""
        indices = np.array(indices, np.int64).reshape(-1)
        end = max(members.max(initial=-1) for members in self.schedule_.members) + 1
        if len(wrong := indices[(indices < 0) | (indices >= end)]):
            raise BadFormatError(f"{self.description} has no sample {wrong[0]}.")
        return indices

    def _normalizers(self) -> dict[str, Normalize]:
        """Return the normalisers by the names under which the state stores their fitted values."""
        in_pipeline = (operation for operation in self.operations_ if isinstance(operation, Normalize))
        normalizers = {f"normalizer_{index}": operation for index, operation in enumerate(in_pipeline)}
        if self.target_normalizer:
            normalizers["target_normalizer"] = self.target_normalizer
        return normalizers
