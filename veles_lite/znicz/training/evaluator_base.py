"""The base of all evaluators.

Reading the loss in every step, like ``loss.item()``, would make the host wait for the device. So in each step
an evaluator writes a record for every row of the minibatch into ``records_``, which has the shape
``(steps, rows, fields)`` and stays on the device. The host fetches the records of many steps at once.

As in all units, attributes whose names end in an underscore are not pickled.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Mapping
from time import perf_counter
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import DTypeLike

from veles_lite.accelerated_units import AcceleratedUnit
from veles_lite.backends import Device
from veles_lite.error import BadFormatError, ConfigError, UserError
from veles_lite.kernels import Program
from veles_lite.memory import Array, aligned_zeros
from veles_lite.mutable import Bool
from veles_lite.settings import boolean, setting
from veles_lite.support import remedies
from veles_lite.tasks import Task, task_named
from veles_lite.tasks.tallies import Score
from veles_lite.units import Unit
from veles_lite.workflow import Workflow
from veles_lite.znicz.forward_base import require_real
from veles_lite.znicz.training.nan_finder import NanFinder, build_scan_program
from veles_lite.znicz.training.scoring import Scorer, describe_weights

#: The first fields of a record. The mean loss is ``sum(weight * loss) / sum(weight * mass)``.
#: The mass is the row's part of the mean's divisor: 1, the weight of its class, or the number of its labelled
#: pixels. A negative mass marks a row that does not count. The weight is the user's sample weight.
MASS, WEIGHT, LOSS = range(3)

# Fetching records waits for the device, so it happens only when `records_` is full. Slow steps are fetched
# sooner, after the time and the number of steps below, so that a NaN does not go unnoticed for long.
_MAX_PENDING_STEPS = 128
_MIN_PENDING_STEPS = 8
_SECONDS_BETWEEN_FETCHES = 1.0
_STEP_LOSSES_KEPT = 10_000
_BATCH_LINKS = (("batch_size", "minibatch_size"), ("total_batch_size", "total_minibatch_size"), "training")
#: These attributes are linked only if the loader has them. The keys are the evaluator's names for them.
_OPTIONAL_LINKS = {
    "indices": "minibatch_indices",
    "normalizer": "target_normalizer",
    "sample_weights": "sample_weights",
    "training_mean": "training_mean",
    "class_names": "class_names",
}


class DivergenceError(UserError):
    """The loss is no longer a finite number."""


class EvaluatorBase(AcceleratedUnit):
    """Writes `err_output`, the loss's gradient at `output`, and adds up a `Score` until `take_score`.

    `link_net` links the net's output, and `link_loader` everything that the evaluator needs of the data.
    """

    #: The name of the task that the loss is made for, which decides what targets the loader serves.
    TARGETS: ClassVar[str] = "values"
    STATE: ClassVar[tuple[str, ...]] = ("_samples", "_loss_sum", "_mass", "_training_steps", "_cut")
    FIXED_STATE = True
    step_phase = "loss"
    view_group = "EVALUATOR"
    #: Whether `output` holds logits, and not probabilities, in a task that has classes.
    _TAKES_LOGITS = True

    mean: bool = setting(True, "Whether the gradient is of the minibatch's mean loss, not its sum.", boolean)
    #: The decision threshold for a probability. With None, it is chosen on the validation set.
    threshold: float | None = None
    #: The label of the pixels that do not count.
    ignore_label: int | None = None

    output: Array
    labels: Array
    target: Array
    records_: Array

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        #: The name of the task that is scored.
        self.targets = self.TARGETS
        self.err_output = Array(shallow_pickle=True)
        self.batch_size: int | None = None
        self.total_batch_size: int | None = None
        self.training: Bool | bool = True
        #: The loader's flag, which the decision links here. Metrics are computed if this or `training` is
        #: false, so they are also computed in a loop that has not linked `training`.
        self._loader_is_training: Bool | bool = True
        #: A weight for each row of the minibatch, or if `indices` is linked, for each sample of the data.
        self.sample_weights, self.indices = Array(), Array()
        #: The mean target of the training set, or for classes the frequency of each class.
        self.training_mean: np.ndarray | None = None
        self.class_names: list[str] | None = None
        #: The operation with which the loader has scaled the targets, if it has.
        self.normalizer: Any = None
        #: Sentences for the log about what the evaluator has decided by itself, such as class weights.
        self.log_facts: list[str] = []
        self._class_weights = Array()
        self._samples = self._training_steps = 0
        self._loss_sum = self._mass = 0.0
        #: The decision threshold that was chosen on the validation set.
        self._cut = 0.5
        self._step_losses: deque[float] = deque(maxlen=_STEP_LOSSES_KEPT)
        self.demand("output", "labels" if self.task_class.HAS_LABELS else "target")

    def init_unpickled(self) -> None:
        super().init_unpickled()
        self._nan_finder_: NanFinder | None = None
        #: The `Scorer` that computes the metrics. It is None until `initialize`.
        self.scorer_: Any = None
        self._weighted_mean_: WeightedMean | None = None
        #: For each step whose records are still on the device, whether it was a training step.
        self._pending_: list[bool] = []
        self._fetched_at_ = perf_counter()
        #: Whether a later unit calls `fetch_records` in training steps. With several processes, the unit that
        #: sums the gradients does, since it has to wait for the device anyway.
        self.fetches_after_backward_ = False

    def link_net(self, last: Unit) -> Self:
        """Link what the evaluator reads from the net's `last` layer."""
        return self.link_attrs(last, "output")

    def link_loader(self, loader: Any) -> Self:
        """Link the targets, the size of the minibatch, the sample weights and the names of the classes."""
        self.follow_task_of(loader)
        if self.task_class.HAS_LABELS:
            self.link_attrs(loader, ("labels", "minibatch_labels"))
        else:
            self.link_attrs(loader, ("target", "minibatch_targets"))
        optional = [(name, source) for name, source in _OPTIONAL_LINKS.items() if hasattr(loader, source)]
        return self.link_attrs(loader, *_BATCH_LINKS, *optional)

    @property
    def running_loss(self) -> float | None:
        """The mean loss since `take_score`, as far as it is known without waiting for the device."""
        return self._loss_sum / (self._mass or 1) if self._samples else None

    @property
    def step_losses(self) -> list[float]:
        """The mean loss of each of the last 10,000 training steps. Reading it waits for the device."""
        self.fetch_records()
        return list(self._step_losses)

    @property
    def training_step_count(self) -> int:
        """The number of training steps so far, including those whose losses are still on the device."""
        return self._training_steps + sum(self._pending_)

    @property
    def fetched_steps(self) -> int:
        """The number of training steps whose losses have reached the host."""
        return self._training_steps

    def recent_losses(self) -> tuple[int, list[float]]:
        """Return the number of the last step whose loss the host has, and the losses up to that step."""
        return self._training_steps, list(self._step_losses)

    def take_score(self) -> Score:
        """Return the score of all processes' samples since the last call. This waits for the device."""
        self.fetch_records()
        score = self._score()
        if self.scorer_:
            score = self.scorer_.tally.add_metrics_to(score, self.current_threshold)
        self._clear()
        return score

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        if super().initialize(device=device, **kwargs):
            return True  # This asks the workflow to try again later.
        self.fetch_records()
        self._nan_finder_ = None
        require_real(self, "output", self.output)
        if self.output.lengths and not self.task_class.PER_PIXEL:
            advice = remedies.remedy(
                "Set {}, or cut all sequences to one length.",
                remedies.keyword("loss_function", "pixels"),
                otherwise="Cut all sequences to one length.",
            )
            raise ConfigError(
                f"{self} would count the padding of sequences that differ in length. Their answers for each "
                f"step can only be classes. {advice}"
            )
        self._check_arrays()
        self.allocate("err_output", self.output.shape, self.output.dtype)
        self._allocate_records()
        normalizer = self.normalizer if self.task_class.IS_NORMALIZED else None
        self.scorer_ = Scorer(
            self.output,
            self.labels_or_target,
            self.make_task(),
            self.output_activation,
            self.training_mean,
            normalizer,
            self.ignore_label,
        )
        is_yes_or_no = self.scorer_.shape[-1] == 2 or self.scorer_.task.has_threshold(True)
        if self.threshold is not None and not is_yes_or_no:
            raise ConfigError(f"{self} has a threshold, which is for two classes.")
        return None

    def run(self) -> None:
        capacity = len(self.records_)
        if len(self._pending_) == capacity or self.scorer_.is_full:
            self.fetch_records()
        self._backend_run_()
        slot = len(self._pending_)  # This is the step's index in `records_`.
        size, training = self._row_count(), bool(self.training)
        if self._weighted_mean_ is not None:
            self._weighted_mean_(slot, size, self._unweighted_scale())
        # The finder is made in the first step, when the gradient units have their arrays too.
        if self._nan_finder_ is None:
            self._nan_finder_ = NanFinder(self)
        self._nan_finder_.scan(slot, size)
        self._pending_.append(training)
        if not (training and self._loader_is_training):
            self.scorer_.queue_step((self.output, self.labels_or_target), size)
        if training and self.fetches_after_backward_:
            return
        if slot + 1 == capacity or (
            slot + 1 >= _MIN_PENDING_STEPS and perf_counter() - self._fetched_at_ > _SECONDS_BETWEEN_FETCHES
        ):
            self.fetch_records()

    def work(self) -> tuple[int, int]:
        return 0, 2 * self.output.nbytes

    def get_state(self) -> dict[str, Any]:
        self.fetch_records()
        summary = (self.scorer_ and self.scorer_.tally.total()) or {}
        return super().get_state() | {f"tally/{name}": values for name, values in summary.items()}

    def set_state(self, state: Mapping[str, Any]) -> None:
        self._pending_.clear()
        # Old snapshots have no `_mass`. Every sample then had a mass of 1, so it equals `_samples`.
        super().set_state({"_mass": state.get("_samples", self._mass), **state})
        if self.scorer_ is not None:
            self.scorer_.clear()
            if summary := {key.partition("/")[2]: state[key] for key in state if key.startswith("tally/")}:
                self.scorer_.tally.add(summary)

    def __getstate__(self) -> dict[str, Any]:
        self.fetch_records()
        return super().__getstate__()

    # Methods that subclasses override

    def _check_arrays(self) -> None:
        """Refuse targets that do not fit `output`."""
        if self.task_class.HAS_LABELS:
            self._require("labels", len(self.output), np.int32)
        elif not self.task_class.PER_PIXEL:
            needed = self.task_class.output_shape(self.target.shape[1:], len(self.class_names or ()))
            if (len(self.target), math.prod(needed)) != (len(self.output), self.output.sample_size):
                raise BadFormatError(
                    f"{self} has targets of {self.target.shape}, but {self._describe_output()}."
                )
            self._require("target", self.target.size, self.output.dtype)

    def _field_count(self) -> int:
        """Return the length of a row's record, which begins with MASS, WEIGHT and LOSS."""
        return LOSS + 1

    def _add_records(self, records: np.ndarray) -> np.ndarray:
        """Add ``(steps, rows, fields)`` records to the subclass's own sums, and return each row's loss."""
        return records[..., LOSS]

    def _score(self) -> Score:
        """Return the score of the sums so far."""
        return Score(self._samples, self.running_loss or 0.0)

    def _clear(self) -> None:
        """Start the sums again."""
        self._samples, self._loss_sum, self._mass = 0, 0.0, 0.0
        if self.scorer_ is not None:
            self.scorer_.tally.clear()

    def _make_weighted_mean(self) -> WeightedMean | None:
        """Return the helper that weighs the gradients after each run, or None if the subclass scales them."""
        return WeightedMean(self, losses=None, masses=None) if self.has_row_weights else None

    @property
    def has_row_weights(self) -> bool:
        """Whether a row can count for more or less than 1."""
        return bool(self.sample_weights or self._class_weights)

    # What the rest of the loop reads

    @property
    def task_class(self) -> type[Task]:
        """The class of the task that is scored."""
        return task_named(self.targets)

    def make_task(self, threshold: float | None = None) -> Task:
        """Return the task for the linked output."""
        shape = self.task_class.answer_shape(self.output.shape[1:], self.labels_or_target.shape[1:])
        return self.task_class(shape, self.class_names, threshold)

    def follow_task_of(self, loader: Any) -> None:
        """Compute the metrics of the loader's task and not of `TARGETS`, if the loss suits that task."""
        if isinstance(name := getattr(loader, "targets", None), str) and self._can_score(task_named(name)):
            self.targets = name

    @classmethod
    def _can_score(cls, task: type[Task]) -> bool:
        return task.LOSS is cls or task.reads_outputs_like(task_named(cls.TARGETS))

    @property
    def labels_or_target(self) -> Array:
        """The labels or the targets, whichever the task has."""
        return self.labels if self.task_class.HAS_LABELS else self.target

    @property
    def output_activation(self) -> str | None:
        """The activation that prediction has to apply to the net's output, if any."""
        return self.task_class.ACTIVATION if self._TAKES_LOGITS else None

    @property
    def current_threshold(self) -> float | None:
        """The decision threshold for a probability, or None if the likeliest class is predicted."""
        is_chosen = self.scorer_ is not None and self.scorer_.task.has_threshold(bool(self._class_weights))
        return self._cut if self.threshold is None and is_chosen else self.threshold

    @property
    def step_weight(self) -> float | None:
        """The divisor of this step's weighted mean, or None without weights. It waits for the device."""
        weighted_mean = self._weighted_mean_
        return float(weighted_mean.total[0]) if weighted_mean is not None and weighted_mean.divides else None

    @property
    def ranking_metric(self) -> str:
        """The task's default metric for ranking epochs. It depends on whether classes have weights."""
        return self.scorer_.task.best_by(bool(self._class_weights))

    def choose_threshold(self) -> None:
        """Choose the threshold that does best on the samples since `take_score`, unless one was given."""
        if self.threshold is None and self.current_threshold is not None:
            self.fetch_records()
            self._cut = self.scorer_.tally.best_threshold() or self._cut

    def restore_threshold(self, threshold: float) -> None:
        """Go back to the threshold that an earlier epoch chose."""
        self._cut = threshold

    # Helpers for subclasses

    def _row_count(self) -> int:
        """Return how many rows hold samples."""
        return len(self.output) if (size := self.batch_size) is None else size

    def _size_and_scale(self) -> tuple[int, float]:
        """Return how many rows hold samples, and the factor by which the subclass scales their gradients."""
        return self._row_count(), self._unweighted_scale() if self._weighted_mean_ is None else 1.0

    def _unweighted_scale(self) -> float:
        """Return the factor of the gradients in a mean in which all samples count alike."""
        return 1 / (self.total_batch_size or self._row_count() or 1) if self.mean else 1.0

    def _clear_step_records(self) -> np.ndarray:
        """Mark all of this step's records as not counting, and return them for `numpy_run` to fill."""
        self.records_.map_write()
        records = self.records_[len(self._pending_)]
        records[:, MASS], records[:, WEIGHT], records[:, LOSS:] = -1, 1, 0
        return records

    def _require(self, name: str, size: int, dtype: DTypeLike) -> None:
        """Refuse the attribute `name` unless it is an Array of this `size` and `dtype`."""
        array = getattr(self, name)
        if not isinstance(array, Array) or (array.size, array.dtype) != (size, dtype):
            raise BadFormatError(
                f"{name!r} of {self} must be an Array of {size} {np.dtype(dtype)} values, not {array!r}."
            )

    def _describe_output(self) -> str:
        link = self.data_links.get("output")
        return f"{link.source if link else 'the net'} gives {self.output.shape}"

    def _set_class_weights(self, weights: np.ndarray | None, given: Any, names: list[str]) -> None:
        """Use `weights` for the classes `names`, and note them for the log. `given` is the user's setting."""
        if weights is None:
            self._class_weights.reset()
            self.log_facts = []
        else:
            self.allocate("_class_weights", weights.shape, self.output.dtype).assign(weights)
            self.log_facts = [describe_weights(given, names, weights)]

    def _class_names(self, count: int) -> list[str]:
        """Return the names of `count` classes, which are their numbers if the loader has no names."""
        if self.class_names and len(self.class_names) == count:
            return self.class_names
        return list(map(str, range(count)))

    def build_extra_program(self, stem: str, defines: Mapping[str, Any] | None = None) -> Program:
        """Build the kernel file `stem`, without replacing the program that `get_kernel` looks in."""
        main_program = self.program_
        program = self.build_program(defines, sources=[stem])
        self.program_ = main_program
        return program

    def program_dtype(self, dtype: DTypeLike | None) -> np.dtype:
        return super().program_dtype(self.output.dtype if dtype is None else dtype)

    def after_initialize(self) -> None:
        super().after_initialize()
        if self.sample_weights:
            size = self.sample_weights.size if self.indices else len(self.output)
            self._require("sample_weights", size, self.output.dtype)
        self._weighted_mean_ = self._make_weighted_mean()
        self.nan_scan_program_: Any = build_scan_program(self) if self.device.backend == "ocl" else None

    def fetch_records(self) -> None:
        """Wait for the device, and add the records of all pending steps, from all processes, to the sums."""
        if not self._pending_:
            return
        pending, self._pending_ = self._pending_, []
        own = self.records_[: len(pending)].astype(np.float64)
        records = own if self.peers.size == 1 else np.concatenate(self.peers.gather(own), axis=1)
        is_counted = records[..., MASS] >= 0
        weights = records[..., WEIGHT] * is_counted
        losses = (self._add_records(records) * weights).sum(1).tolist()
        masses = (records[..., MASS] * weights).sum(1).tolist()
        sizes = is_counted.sum(1).tolist()
        # Adding step by step makes the sums independent of when the records are fetched.
        for training, loss, mass, size in zip(pending, losses, masses, sizes, strict=True):
            self._training_steps += training
            if not math.isfinite(loss):
                self.scorer_.clear()
                raise DivergenceError(self._divergence_message(loss, training))
            self._loss_sum += loss
            self._mass += mass
            self._samples += size
            if training:
                self._step_losses.append(loss / (mass or 1))
        self.scorer_.add_queued_steps(self.current_threshold, self.peers)
        self._fetched_at_ = perf_counter()

    def _allocate_records(self) -> None:
        # Processes exchange their records in every step, so that each of them always has the whole state.
        steps = _MAX_PENDING_STEPS if self.peers.size == 1 else 1
        shape = (len(self.output), self._field_count())
        step_bytes = math.prod(shape) * self.output.itemsize
        while steps > 1 and steps * step_bytes > (self.device.max_allocation or math.inf):
            steps //= 2
        self.allocate("records_", (steps, *shape), self.output.dtype)

    def _divergence_message(self, loss: float, training: bool) -> str:
        """Return the message for a `loss` that is not finite."""
        assert self._nan_finder_ is not None
        what = "NaN" if np.isnan(loss) else "infinite"
        when = f"{'at' if training else 'in evaluation after'} training step {self._training_steps}"
        rate = remedies.remedy("{}", remedies.keyword("learning_rate"), otherwise="the learning rate")
        clipping = remedies.remedy(
            ", or clip gradients with {}", remedies.keyword("updater_config", {"clip_norm": 1})
        )
        return (
            f"The loss turned {what} {when}, so the run has stopped. {self._nan_finder_.diagnose()} "
            f"Lower {rate}, normalise the data or look for NaN in it{clipping}."
        )


class WeightedMean:
    """Scales each row's gradient, after the evaluator's run, into that of the minibatch's weighted mean.

    A subclass of `Evaluator` writes no records, only the plain Arrays `losses` and `masses`. This class then
    copies those into the records. For the other evaluators, both are None.
    """

    def __init__(self, evaluator: EvaluatorBase, losses: Array | None, masses: Array | None) -> None:
        self._evaluator, self._losses, self._masses = evaluator, losses, masses
        self._weights, self._indices = evaluator.sample_weights or None, evaluator.indices or None
        #: The sum of weight times mass, over all processes.
        self.total = Array(aligned_zeros(1, evaluator.output.dtype))
        #: Whether the gradient is divided by `total`, and not by the number of samples.
        self.divides = evaluator.mean and evaluator.has_row_weights
        if evaluator.device.backend != "ocl":
            return
        records, err_output, rows = evaluator.records_, evaluator.err_output, len(evaluator.output)
        program, fields = evaluator.build_extra_program("weighing"), records.shape[2]
        self._weigh = program.kernel("weigh_rows").in_groups(1, rows)
        self._weigh.bind_last(rows, fields, losses, masses, self._weights, self._indices, records, self.total)
        self._scale = program.kernel("scale_errors")
        if evaluator.device.profile == "cpu":
            self._scale.spread(rows, err_output.sample_size)
        else:
            self._scale.spread(err_output.size)
        self._scale.bind_last(
            rows, fields, err_output.sample_size, records, self.total if self.divides else None, err_output
        )

    def __call__(self, slot: int, size: int, scale: float) -> None:
        """Finish the step whose records are at `slot`. `scale` is used if all samples count alike."""
        evaluator = self._evaluator
        on_device = evaluator.device.backend == "ocl"
        (self._weigh if on_device else self._numpy_weigh)(slot, size)
        if self.divides and evaluator.peers.size > 1:
            self.total.map_write()
            evaluator.peers.sum(self.total.mem)
        (self._scale if on_device else self._numpy_scale)(slot, scale)

    def _numpy_weigh(self, slot: int, size: int) -> None:
        """Complete the records with the sample weights, and sum up `total`."""
        self._evaluator.records_.map_write()
        records = self._evaluator.records_[slot]
        if self._losses is not None:
            records[:, MASS], records[:, LOSS] = -1, 0
            records[:size, MASS] = 1 if self._masses is None else self._masses[:size]
            records[:size, LOSS] = self._losses[:size]
        rows = np.flatnonzero(records[:, MASS] >= 0)
        samples = rows if self._indices is None else self._indices[rows]
        records[:, WEIGHT] = 0
        records[rows, WEIGHT] = 1 if self._weights is None else self._weights[samples]
        self.total.assign(records[:, MASS] @ records[:, WEIGHT])

    def _numpy_scale(self, slot: int, scale: float) -> None:
        """Multiply each row's gradient by its weight in the mean. Rows that do not count get exact zeros."""
        err_output, weights = self._evaluator.err_output, self._evaluator.records_[slot][:, WEIGHT, None]
        if self.divides:
            scale = 1 / total if (total := self.total[0]) > 0 else 0
        with np.errstate(invalid="ignore"):
            factors = weights * scale
            scaled = np.where(factors == 0, 0, err_output.matrix * factors)
            err_output.assign(scaled.reshape(err_output.shape))
