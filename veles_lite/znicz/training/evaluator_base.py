"""What all evaluators share: records of each sample on the device, and their sums on the host."""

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
from veles_lite.support.ranges import require_number
from veles_lite.support.remedies import remedy, setting
from veles_lite.tasks import Task, task_named
from veles_lite.tasks.tallies import Score
from veles_lite.units import Unit
from veles_lite.workflow import Workflow
from veles_lite.znicz.forward_base import require_real
from veles_lite.znicz.training.nan_finder import NanFinder, watch_program
from veles_lite.znicz.training.scoring import Scorer

# Fetching records waits for the device, so it happens only when there is no room for more, or when slow
# steps would otherwise hide a NaN for long.
_MOST_WAITING_STEPS = 128
_FEWEST_WAITING_STEPS = 8
_SECONDS_BETWEEN_FETCHES = 1.0
_STEP_LOSSES_KEPT = 10_000
_OF_THE_BATCH = (("batch_size", "minibatch_size"), ("total_batch_size", "total_minibatch_size"), "training")


class DivergenceError(UserError):
    """The loss is no longer a finite number."""


class EvaluatorBase(AcceleratedUnit):
    """Writes `err_output`, the loss's gradient at `output`, and adds up a `Score` until `take_score`.

    `link_loader` links all that it needs to know of the data.
    """

    #: The name of the task that the loss is made for, and so what the loader has to serve.
    TARGETS: ClassVar[str] = "values"
    STATE: ClassVar[tuple[str, ...]] = ("_samples", "_loss_sum", "_mass", "_training_steps", "_cut")
    view_group = "EVALUATOR"
    #: Whether `output` holds logits where it stands for classes.
    _TAKES_LOGITS = True

    output: Array
    labels: Array
    target: Array
    _records_: Array

    def __init__(self, workflow: Workflow | None, *, mean: bool = True, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.mean = mean
        #: The name of the task that is scored.
        self.targets = self.TARGETS
        self.err_output = Array(shallow_pickle=True)
        self.batch_size: int | None = None
        self.total_batch_size: int | None = None
        self.training: Any = True
        #: Linked by the decision, so that a loop which was wired by hand has metrics too.
        self._loader_is_training: Any = True
        #: A weight for each row; or with `indices`, for each sample of the data.
        self.sample_weights, self.indices = Array(), Array()
        self.training_mean: np.ndarray | None = None
        self.class_names: list[str] | None = None
        self.normalizer: Any = None
        #: The threshold of yes that was asked for; None to choose one on the validation set.
        self.threshold: float | None = None
        self.ignore_label: int | None = None
        #: What it has decided by itself, in sentences.
        self.facts: list[str] = []
        self._class_weights = Array()
        self._samples = self._training_steps = 0
        self._loss_sum = self._mass = 0.0
        self._cut = 0.5
        self._step_losses: deque[float] = deque(maxlen=_STEP_LOSSES_KEPT)
        self.demand("output", "labels" if self.task_class.HAS_LABELS else "target")

    def init_unpickled(self) -> None:
        super().init_unpickled()
        self._nan_finder_: Any = None
        self.scorer_: Any = None
        self._weighing_: Weighing | None = None
        #: For each step whose records are still on the device, whether it trained.
        self._waiting_: list[bool] = []
        self._fetched_at_ = perf_counter()
        #: Set by a unit that waits for the other processes anyway, so that a step has one such wait.
        self.fetches_after_backward_ = False

    def link_net(self, last: Unit) -> Self:
        """Link what it reads of the net's `last` layer."""
        return self.link_attrs(last, "output")

    def link_loader(self, loader: Any) -> Self:
        """Link the answers, the size of the minibatch, the weights, and what is known of the classes."""
        self.follow_task_of(loader)
        answers = (
            ("labels", "minibatch_labels") if self.task_class.HAS_LABELS else ("target", "minibatch_targets")
        )
        known = {"indices": "minibatch_indices", "normalizer": "target_normalizer"}
        known |= {name: name for name in ("sample_weights", "training_mean", "class_names")}
        present = (pair for pair in known.items() if hasattr(loader, pair[1]))
        return self.link_attrs(loader, answers, *_OF_THE_BATCH, *present)

    @property
    def running_loss(self) -> float | None:
        """The mean loss since `take_score`, as far as it is known without waiting for the device."""
        return self._loss_sum / (self._mass or 1) if self._samples else None

    @property
    def step_losses(self) -> list[float]:
        """The mean loss of each of the last 10,000 training steps. It waits for the device."""
        self.fetch_records()
        return list(self._step_losses)

    @property
    def training_steps(self) -> int:
        """The number of training steps so far, including those whose losses are still on the device."""
        return self._training_steps + sum(self._waiting_)

    @property
    def fetched_steps(self) -> int:
        """The number of training steps whose losses have reached the host."""
        return self._training_steps

    def recent_losses(self) -> tuple[int, list[float]]:
        """Return the number of the last step whose loss the host has, and the losses up to that step."""
        return self._training_steps, list(self._step_losses)

    def take_score(self) -> Score:
        """The score of all samples since the last call, over all processes. It waits for the device."""
        self.fetch_records()
        score = self._score()
        score = self.scorer_.tally.completed(score, self.current_threshold) if self.scorer_ else score
        self._clear()
        return score

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        if super().initialize(device=device, **kwargs):
            return True
        self.fetch_records()
        self._nan_finder_ = None
        require_real(self, "output", self.output)
        if self.output.lengths and not self.task_class.PER_PIXEL:
            advice = remedy(
                "Set {}, or cut all sequences to one length.",
                setting("loss_function", "pixels"),
                otherwise="Cut all sequences to one length.",
            )
            raise ConfigError(
                f"{self} would count the padding of sequences that differ in length. Their answers for each "
                f"step can only be classes. {advice}"
            )
        self._check_arrays()
        self.allocate("err_output", self.output.shape, self.output.dtype)
        # Processes exchange every step's records, so that each holds the whole state at any time.
        steps, shape = (
            _MOST_WAITING_STEPS if self.peers.size == 1 else 1,
            (len(self.output), self._field_count()),
        )
        while steps > 1 and steps * math.prod(shape) * self.output.itemsize > (
            self.device.max_allocation or math.inf
        ):
            steps //= 2
        self.allocate("_records_", (steps, *shape), self.output.dtype)
        normalizer = self.normalizer if self.task_class.IS_NORMALIZED else None
        self.scorer_ = Scorer(
            self.output,
            self.truth,
            self.task(),
            self.output_activation,
            self.training_mean,
            normalizer,
            self.ignore_label,
        )
        if self.threshold is not None:
            require_number(self, "threshold", self.threshold, 0, 1)
            if not self.task().has_threshold(True) and self.scorer_.shape[-1] != 2:
                raise ConfigError(f"{self} has a threshold, which is for two classes.")
        return None

    def run(self) -> None:
        if len(self._waiting_) == len(self._records_) or self.scorer_.is_full:
            self.fetch_records()
        self._backend_run_()
        slot, size = len(self._waiting_), self._batch()[0]
        if self._weighing_ is not None:
            self._weighing_(slot, size, self._even_scale())
        # Made at the first run, when the gradient units have their arrays too.
        self._nan_finder_ = self._nan_finder_ or NanFinder(self)
        self._nan_finder_.look(slot, size)
        self._waiting_.append(bool(self.training))
        if not (self.training and self._loader_is_training):
            self.scorer_.note((self.output, self.truth), size)
        if self.training and self.fetches_after_backward_:
            return
        if slot + 1 == len(self._records_) or (
            slot + 1 >= _FEWEST_WAITING_STEPS
            and perf_counter() - self._fetched_at_ > _SECONDS_BETWEEN_FETCHES
        ):
            self.fetch_records()

    def work(self) -> tuple[int, int]:
        return 0, 2 * self.output.nbytes

    def get_state(self) -> dict[str, Any]:
        self.fetch_records()
        tallied = (self.scorer_ and self.scorer_.tally.whole()) or {}
        return super().get_state() | {f"tally/{name}": values for name, values in tallied.items()}

    def set_state(self, state: Mapping[str, Any]) -> None:
        self._waiting_.clear()
        super().set_state({"_mass": state.get("_samples", self._mass), **state})
        if self.scorer_ is not None:
            self.scorer_.forget()
            if tallied := {key.partition("/")[2]: state[key] for key in state if key.startswith("tally/")}:
                self.scorer_.tally.add(tallied)

    def __getstate__(self) -> dict[str, Any]:
        self.fetch_records()
        return super().__getstate__()

    # What subclasses define

    def _check_arrays(self) -> None:
        """Refuse answers that do not fit `output`."""
        if self.task_class.HAS_LABELS:
            self._require("labels", len(self.output), np.int32)
        elif not self.task_class.PER_PIXEL:
            needed = self.task_class.output_shape(self.target.shape[1:], len(self.class_names or ()))
            if (len(self.target), math.prod(needed)) != (len(self.output), self.output.sample_size):
                raise BadFormatError(f"{self} has targets of {self.target.shape}, but {self.source()}.")
            self._require("target", self.target.size, self.output.dtype)

    def _field_count(self) -> int:
        """The length of a row's record, which begins with MASS, WEIGHT and LOSS."""
        return 3

    def _tally(self, records: np.ndarray) -> np.ndarray:
        """Add ``(steps, rows, fields)`` records to the subclass's own sums, and return each row's loss."""
        return records[..., LOSS]

    def _score(self) -> Score:
        return Score(self._samples, self.running_loss or 0.0)

    def _clear(self) -> None:
        self._samples, self._loss_sum, self._mass = 0, 0.0, 0.0
        if self.scorer_ is not None:
            self.scorer_.tally.clear()

    def _make_weighing(self) -> Weighing | None:
        return Weighing(self, None, None) if self._has_weights else None

    @property
    def _has_weights(self) -> bool:
        """Whether rows can count for more or less than one."""
        return bool(self.sample_weights or self._class_weights)

    # What others ask

    @property
    def task_class(self) -> type[Task]:
        return task_named(self.targets)

    def task(self, threshold: float | None = None) -> Task:
        """The task for the linked output."""
        shape = self.task_class.answer_shape(self.output.shape[1:], self.truth.shape[1:])
        return self.task_class(shape, self.class_names, threshold)

    def follow_task_of(self, loader: Any) -> None:
        """Score the loader's task in place of the loss's own, if the loss serves that."""
        if isinstance(name := getattr(loader, "targets", None), str) and self._serves(task_named(name)):
            self.targets = name

    @classmethod
    def _serves(cls, task: type[Task]) -> bool:
        return task.LOSS is cls or task.reads_outputs_like(task_named(cls.TARGETS))

    @property
    def truth(self) -> Array:
        return self.labels if self.task_class.HAS_LABELS else self.target

    @property
    def output_activation(self) -> str | None:
        """What prediction has to apply to the net's output."""
        return self.task_class.ACTIVATION if self._TAKES_LOGITS else None

    @property
    def current_threshold(self) -> float | None:
        """The one in force, if the answers are yes or no. Two classes have one once they are weighted."""
        is_chosen = self.scorer_ is not None and self.scorer_.task.has_threshold(bool(self._class_weights))
        return self._cut if self.threshold is None and is_chosen else self.threshold

    @property
    def step_weight(self) -> float | None:
        """The divisor of this step's mean, if that is not the number of samples. It waits for the device."""
        weighing = self._weighing_
        return float(weighing.total[0]) if weighing is not None and weighing.divides else None

    @property
    def criterion(self) -> str:
        """What epochs are best ranked by."""
        return self.scorer_.task.best_by(bool(self._class_weights))

    def choose_threshold(self) -> None:
        """On the samples since `take_score`."""
        if self.threshold is None and self.current_threshold is not None:
            self.fetch_records()
            self._cut = self.scorer_.tally.best_threshold() or self._cut

    # What subclasses use

    def _batch(self) -> tuple[int, float]:
        """How many rows hold samples, and what their gradients are multiplied by before any weighing."""
        size = len(self.output) if self.batch_size is None else self.batch_size
        return size, self._even_scale() if self._weighing_ is None else 1.0

    def _even_scale(self) -> float:
        size = len(self.output) if self.batch_size is None else self.batch_size
        return 1 / (self.total_batch_size or size or 1) if self.mean else 1.0

    def _blank_records(self) -> np.ndarray:
        """This step's records, for `numpy_run` to fill."""
        self._records_.map_write()
        records = self._records_[len(self._waiting_)]
        records[:, MASS], records[:, WEIGHT], records[:, LOSS:] = -1, 1, 0
        return records

    def _require(self, name: str, size: int, dtype: DTypeLike) -> None:
        array = getattr(self, name)
        if not isinstance(array, Array) or (array.size, array.dtype) != (size, dtype):
            raise BadFormatError(
                f"{name!r} of {self} must be an Array of {size} {np.dtype(dtype)} values, not {array!r}."
            )

    def _source(self) -> str:
        link = self.data_links.get("output")
        return f"{link.source if link else 'the net'} gives {self.output.shape}"

    def _set_class_weights(self, weights: np.ndarray | None) -> None:
        if weights is None:
            self._class_weights.reset()
        else:
            self.allocate("_class_weights", weights.shape, self.output.dtype).assign(weights)

    def _names(self, count: int) -> list[str]:
        return (
            self.class_names
            if self.class_names and len(self.class_names) == count
            else list(map(str, range(count)))
        )

    def _build_aside(self, stem: str, defines: Mapping[str, Any] | None = None) -> Program:
        """Without disturbing the program whose kernels a subclass fetches."""
        own, program = self.program_, self.build_program(defines, sources=[stem])
        self.program_ = own
        return program

    def program_dtype(self, dtype: DTypeLike | None) -> np.dtype:
        return super().program_dtype(self.output.dtype if dtype is None else dtype)

    def after_initialize(self) -> None:
        super().after_initialize()
        if self.sample_weights:
            self._require(
                "sample_weights",
                self.sample_weights.size if self.indices else len(self.output),
                self.output.dtype,
            )
        self._weighing_ = self._make_weighing()
        self._watch_program_: Any = watch_program(self) if self.device.backend == "ocl" else None

    def fetch_records(self) -> None:
        if not self._waiting_:
            return
        waiting, self._waiting_ = self._waiting_, []
        own = self._records_[: len(waiting)].astype(np.float64)
        records = own if self.peers.size == 1 else np.concatenate(self.peers.gather(own), axis=1)
        counts = records[..., MASS] >= 0
        weights = records[..., WEIGHT] * counts
        sums = (self._tally(records) * weights, records[..., MASS] * weights, counts)
        # Adding step by step makes the sum the same whenever the records are fetched.
        for training, loss, mass, count in zip(
            waiting, *(each.sum(1).tolist() for each in sums), strict=True
        ):
            self._training_steps += training
            if loss - loss != 0:
                self.scorer_.forget()
                raise DivergenceError(self._divergence(loss, training))
            self._loss_sum, self._mass, self._samples = (
                self._loss_sum + loss,
                self._mass + mass,
                self._samples + count,
            )
            if training:
                self._step_losses.append(loss / (mass or 1))
        self.scorer_.catch_up(self.current_threshold, self.peers)
        self._fetched_at_ = perf_counter()

    def _divergence(self, loss: float, training: bool) -> str:
        what = "NaN" if np.isnan(loss) else "infinite"
        when = f"{'at' if training else 'in evaluation after'} training step {self._training_steps}"
        rate = remedy("{}", setting("learning_rate"), otherwise="the learning rate")
        clipping = remedy(", or clip gradients with {}", setting("updater_config", {"clip_norm": 1}))
        return (
            f"The loss turned {what} {when}, so the run has stopped. {self._nan_finder_.verdict()} "
            f"Lower {rate}, normalise the data or look for NaN in it{clipping}."
        )


#: The first fields of a row's record. A row's mass is what it counts for by its labels, and is negative
#: where it does not count at all. Its loss is the sum that the mass divides.
MASS, WEIGHT, LOSS = range(3)


class Weighing:
    """Follows each run of `evaluator`. `losses` and `masses` are its Arrays of those, if it has any."""

    def __init__(self, evaluator: EvaluatorBase, losses: Array | None, masses: Array | None) -> None:
        self._evaluator, self._losses, self._masses = evaluator, losses, masses
        self._weights, self._indices = evaluator.sample_weights or None, evaluator.indices or None
        #: The sum of weight times mass, over all processes.
        self.total = Array(aligned_zeros(1, evaluator.output.dtype))
        self.divides = evaluator.mean and evaluator._has_weights
        if evaluator.device.backend != "ocl":
            return
        records, errors, rows = evaluator._records_, evaluator.err_output, len(evaluator.output)
        program, fields = evaluator._build_aside("weighing"), records.shape[2]
        self._weigh = program.kernel("weigh_rows").in_groups(1, rows)
        self._weigh.bind_last(rows, fields, losses, masses, self._weights, self._indices, records, self.total)
        self._scale = program.kernel("scale_errors")
        self._scale.spread(
            *((rows, errors.sample_size) if evaluator.device.profile == "cpu" else (errors.size,))
        )
        self._scale.bind_last(
            rows, fields, errors.sample_size, records, self.total if self.divides else None, errors
        )

    def __call__(self, slot: int, size: int, scale: float) -> None:
        """`scale` is for a mean in which all samples count alike."""
        evaluator = self._evaluator
        on_device = evaluator.device.backend == "ocl"
        (self._weigh if on_device else self._numpy_weigh)(slot, size)
        if self.divides and evaluator.peers.size > 1:
            self.total.map_write()
            evaluator.peers.sum(self.total.mem)
        (self._scale if on_device else self._numpy_scale)(slot, scale)

    def _numpy_weigh(self, slot: int, size: int) -> None:
        self._evaluator._records_.map_write()
        records = self._evaluator._records_[slot]
        if self._losses is not None:
            records[:, MASS], records[:, LOSS] = -1, 0
            records[:size, MASS] = 1 if self._masses is None else self._masses[:size]
            records[:size, LOSS] = self._losses[:size]
        rows = np.flatnonzero(records[:, MASS] >= 0)
        places = rows if self._indices is None else self._indices[rows]
        records[:, WEIGHT] = 0
        records[rows, WEIGHT] = 1 if self._weights is None else self._weights[places]
        self.total.assign(records[:, MASS] @ records[:, WEIGHT])

    def _numpy_scale(self, slot: int, scale: float) -> None:
        errors, weights = self._evaluator.err_output, self._evaluator._records_[slot][:, WEIGHT, None]
        if self.divides:
            scale = 1 / total if (total := self.total[0]) > 0 else 0
        with np.errstate(invalid="ignore"):
            errors.assign(
                np.where(weights * scale == 0, 0, errors.matrix * (weights * scale)).reshape(errors.shape)
            )
