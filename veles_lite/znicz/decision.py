"""The unit that records each epoch's scores, picks the best epoch, and decides when training stops.

The loader's sets are numbered `TEST`, `VALID` and `TRAIN`. As in VELES, the loader calls them classes: its
``minibatch_class`` is the set that is being served, and its ``class_lengths`` are the sizes of the sets.
This module also has `Observer`, the base of the units that report on a run.
"""

from __future__ import annotations

import copy
import hashlib
import math
from collections.abc import Iterable, Mapping
from time import perf_counter
from typing import Any, Self

import numpy as np
from zope.interface import implementer

from veles_lite.engine.finding import first_unit
from veles_lite.error import ConfigError
from veles_lite.loader import CLASS_NAME, TEST, TRAIN, VALID, Loader
from veles_lite.mutable import Bool
from veles_lite.net.state import own_parameters
from veles_lite.result_provider import IResultProvider
from veles_lite.settings import integer, optional, setting
from veles_lite.support.spelling import nearest_hint
from veles_lite.tasks.metrics import METRICS
from veles_lite.tasks.tallies import Score
from veles_lite.units import Unit
from veles_lite.workflow import Workflow
from veles_lite.znicz.forward_base import Forward
from veles_lite.znicz.training.evaluator_base import EvaluatorBase
from veles_lite.znicz.training.history import (
    FIGURES,
    Epoch,
    HistoryCompressor,
    figure_of,
    read_history,
    with_dense,
    with_sparse,
)

__all__ = ["Decision", "DecisionGD", "DecisionMSE"]

_LOADER_ATTRIBUTES = ("minibatch_class", "last_minibatch", "epoch_ended", "class_lengths")


@implementer(IResultProvider)
class Decision(Unit):
    """Takes the evaluator's score after each pass over a set, and sets the flags that steer the loop.

    It runs in every step, after the evaluator and before the gradient units. Epochs are ranked on the
    validation set, by the metric `best_by` and then by the loss. If `best_by` is ``"last"``, or there is no
    validation set, the last epoch is the best. Without a validation set, early stopping watches the training
    set. That set has no metric but accuracy, so its loss stands in for any other `best_by`.
    """

    STATE = ("_open_epoch", "improved", "_stopped_by")
    FIXED_STATE = True
    step_phase = "control"
    view_group = "TRAINER"

    max_epochs: int | None = setting(None, "The total number of epochs. None means no limit.", integer(0))
    fail_iterations: int | None = setting(
        100, "Training stops after more than this many epochs without improvement.", optional(integer(0))
    )
    best_by: str = setting("accuracy", 'The metric that ranks the epochs, or "last".')

    evaluator: EvaluatorBase
    minibatch_class: int
    last_minibatch: Bool
    epoch_ended: Bool
    class_lengths: list[int]

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        #: The losses and metrics of each finished epoch.
        self.history: list[Epoch] = []
        #: The latest `Score` of each set, indexed by `TEST`, `VALID` and `TRAIN`.
        self.scores: list[Score | None] = [None, None, None]
        self.class_names: list[str] | None = None
        #: Whether the epoch that ended last is the best so far. A Bool is a shared flag, set with ``<<=``.
        self.improved = Bool()
        #: True outside training steps. It is the ``gate_skip`` of the gradient units and the updater.
        self.gd_skip = Bool()
        #: Whether training is over. Reading it calls `stop_condition`, so a higher limit lets a run go on.
        self.complete = Bool(self.stop_condition)
        #: The record of the epoch in progress, which joins `history` when the epoch ends.
        self._open_epoch: Epoch = {}
        #: The number of the last epoch that was better than all before it, or 0 before the first.
        self._last_improved_epoch = 0
        #: The limit that ended training. It is stored, since the net may be tested later under other limits.
        self._stopped_by = ""
        self.demand("evaluator", *_LOADER_ATTRIBUTES)

    def init_unpickled(self) -> None:
        super().init_unpickled()
        # Attributes that end in an underscore are not pickled.
        #: The moment from which time counts towards the epoch's ``train_seconds``.
        self._clock_: float | None = None
        self._in_training_pass_ = False
        self._compressor_ = HistoryCompressor()

    def watch(self, loader: Unit, evaluator: EvaluatorBase) -> Self:
        """Link everything that the decision reads from `loader` and `evaluator`."""
        self.evaluator = evaluator
        if isinstance(evaluator, EvaluatorBase) and isinstance(loader, Loader):
            # The evaluator needs these two for its metrics, and a loop that is wired by hand may omit them.
            evaluator.link_attrs(loader, "training_mean", ("_loader_is_training", "training"))
        return self.link_attrs(loader, *_LOADER_ATTRIBUTES, "class_names")

    @property
    def best_epoch(self) -> int | None:
        """The number of the best epoch so far, counted from 1."""
        if not self.class_lengths[VALID] or self.best_by == "last":
            return len(self.history) or None
        return self._last_improved_epoch or None

    def is_scored_in_open_epoch(self, part: int) -> bool:
        """Return whether the latest score of the set `part`, such as `VALID`, is from the current epoch."""
        return f"{CLASS_NAME[part]}_loss" in self._open_epoch

    def stop_condition(self) -> bool:
        """Return whether training is over. Subclasses may add conditions of their own."""
        return bool(self._limits_reached())

    def initialize(self, **kwargs: Any) -> bool | None:
        scorer = getattr(self.evaluator, "scorer_", None)
        if scorer is not None and self.best_by not in ("accuracy", "loss", "last", *scorer.tally.names):
            raise ConfigError(
                f"{self} cannot rank this task by {self.best_by!r}. It has {', '.join(scorer.tally.names)} "
                "and loss."
            )
        return None

    def run(self) -> None:
        part = self.minibatch_class
        self.gd_skip <<= part != TRAIN
        pass_ended = bool(self.last_minibatch)
        if pass_ended:
            if part == VALID and isinstance(self.evaluator, EvaluatorBase):
                self.evaluator.choose_threshold()
            self._record_score(part, self.evaluator.take_score())
        if part == TRAIN:
            # If a finished run is continued, its test score and its reason to stop no longer hold.
            self.scores[TEST], self._stopped_by = None, ""
            self._add_training_time(self._open_epoch)
        else:  # Evaluation does not count as training time.
            self._clock_ = perf_counter()
        self._in_training_pass_ = part == TRAIN and not pass_ended
        if pass_ended and self.epoch_ended:
            self._finish_epoch()

    def stop(self) -> None:
        self._clock_, self._in_training_pass_ = None, False

    def get_state(self) -> dict[str, Any]:
        state = super().get_state() | self._compressor_.state_of(self.history)
        for part, score in enumerate(self.scores):
            if score is not None:
                fields = {name: value for name, value in vars(score).items() if value is not None}
                if score.confusion_matrix is not None:  # The matrix implies the counts of each class.
                    fields.pop("counts", None)
                fields = with_sparse(fields, "confusion_matrix")
                state |= {f"{CLASS_NAME[part]}/{name}": value for name, value in fields.items()}
        return state

    def set_state(self, state: Mapping[str, Any]) -> None:
        super().set_state(state)
        if "history" in state:
            self.history = read_history(state)
        for part in (TEST, VALID, TRAIN):
            prefix = f"{CLASS_NAME[part]}/"
            fields = {
                key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)
            }
            self.scores[part] = Score(**with_dense(fields, "confusion_matrix")) if fields else None
        self._last_improved_epoch = min(self.history, key=self._sort_key)["epoch"] if self.history else 0

    def get_metric_names(self) -> set[str]:
        return set(self.get_metric_values())

    def get_metric_values(self) -> dict[str, Any]:
        test, validation, device = self.scores[TEST], self.scores[VALID], self.evaluator.device
        units = () if self.workflow is None else self.workflow.walk()
        reasons = list(self.reasons_to_stop())
        return {
            "backend": device.backend,
            "device": device.name,
            "classes": self.class_names,
            "samples": {CLASS_NAME[part]: int(self.class_lengths[part]) for part in (TRAIN, VALID, TEST)},
            "epochs": copy.deepcopy(self.history),
            "best_epoch": self.best_epoch,
            "stopped_by": reasons[0] if reasons else self._stopped_by or None,
            "test_loss": test and test.loss,
            "test_accuracy": test and test.accuracy,
            "test_metrics": test and dict(test.metrics),
            "test_baseline": test and dict(test.baseline),
            "validation_baseline": validation and dict(validation.baseline),
            "best_by": self.ranking_metric,
            "threshold": self.best_threshold,
            "weights_sha256": _hash_parameters(unit for unit in units if isinstance(unit, Forward)),
        }

    def check_setting_values(self) -> None:
        super().check_setting_values()
        if self.best_by not in (criteria := (*METRICS, "last")):
            raise ConfigError(
                f"{self} cannot rank by {self.best_by!r}. {nearest_hint(self.best_by, criteria)}"
            )

    def _limits_reached(self) -> dict[str, str]:
        """Return the settings whose limits have been reached, each with an explanation."""
        reached, done = {}, len(self.history)
        if self.max_epochs is not None and done >= self.max_epochs:
            reached["max_epochs"] = f"it has reached its limit of epochs, {self.max_epochs:,}"
        if self.fail_iterations is not None and done - self._last_improved_epoch > self.fail_iterations:
            reached["fail_iterations"] = (
                f"no epoch since epoch {self._last_improved_epoch:,} has brought a gain, "
                f"and fail_iterations is {self.fail_iterations:,}"
            )
        return reached

    def reasons_to_stop(self) -> dict[str, str]:
        """Return the settings that have ended training, each with an explanation. It is empty until then."""
        if not self.complete:
            return {}
        return self._limits_reached() or {"stop_condition": "a condition of the workflow's own holds"}

    def _record_score(self, part: int, score: Score) -> None:
        self.scores[part] = score
        if part != TEST:
            name = CLASS_NAME[part]
            self._open_epoch |= {f"{name}_loss": score.loss, f"{name}_accuracy": score.accuracy}
        if part == VALID:
            self._open_epoch["validation_metrics"] = dict(score.metrics)
            if (threshold := getattr(self.evaluator, "current_threshold", None)) is not None:
                self._open_epoch["threshold"] = threshold

    def _finish_epoch(self) -> None:
        """Add the epoch in progress to the history, and update the flags."""
        number, best = len(self.history) + 1, self._last_improved_epoch
        blanks = dict.fromkeys((*FIGURES, "validation_metrics"))  # A figure that does not apply is None.
        epoch = {"epoch": number} | blanks | self._open_epoch
        self.history.append(epoch)
        self._open_epoch = {}
        has_earlier_best = 0 < best < number  # A user may have shortened the history.
        if not has_earlier_best or self._sort_key(epoch) < self._sort_key(self.history[best - 1]):
            self._last_improved_epoch = number
        self.improved <<= self.best_epoch == len(self.history)
        self.complete <<= self.stop_condition  # This undoes any value that a unit has forced on it.
        self._stopped_by = next(iter(self._limits_reached()), "")

    @property
    def ranking_metric(self) -> str:
        """The metric that ranks the epochs: `best_by`, or the loss if the task has no accuracy."""
        if self.best_by != "accuracy" or not self.history:
            return self.best_by
        return "loss" if figure_of(self.history[-1], self._ranked_set, "accuracy") is None else "accuracy"

    @property
    def _ranked_set(self) -> str:
        """The name of the set whose scores rank the epochs."""
        return CLASS_NAME[VALID if self.class_lengths[VALID] else TRAIN]

    @property
    def best_threshold(self) -> float | None:
        """The decision threshold of the best epoch, if the task has one."""
        current = getattr(self.evaluator, "current_threshold", None)
        return self.history[self.best_epoch - 1].get("threshold", current) if self.best_epoch else current

    def _sort_key(self, epoch: Mapping[str, Any]) -> tuple[float, float]:
        """Return a key by which the best epoch is the smallest: its metric, and then its loss.

        An epoch without the metric comes after all that have it. A metric that was NaN is not recorded.
        """
        name = "accuracy" if self.best_by == "last" else self.best_by  # Early stopping still needs a metric.
        value = figure_of(epoch, self._ranked_set, name)
        loss = figure_of(epoch, self._ranked_set, "loss") or 0
        if value is None:
            return math.inf, loss
        return (value if METRICS[name].is_error else -value), loss

    def _add_training_time(self, epoch: Epoch) -> None:
        """Add the time since the clock was last read to the training time of `epoch`."""
        now = perf_counter()
        epoch["train_seconds"] = epoch.get("train_seconds", 0.0) + now - (self._clock_ or now)
        self._clock_ = now

    # The decision runs in the middle of a step, so by itself it would miss the start of a training pass and
    # the last update. `Tester` and `BestWeights` run at the two ends of a step, and call these methods.

    def start_clock(self) -> None:
        """Start the clock, unless a training pass is under way."""
        if not self._in_training_pass_:
            self._clock_ = perf_counter()

    def stop_clock(self) -> None:
        """Wait for the device, and add the end of the last training step to the epoch's time."""
        self.evaluator.device.sync()
        self._add_training_time(self.history[-1] if self.epoch_ended else self._open_epoch)


#: VELES has a decision class for each loss. Its names remain so that its workflows can be ported.
DecisionGD = DecisionMSE = Decision


def _hash_parameters(forwards: Iterable[Forward]) -> str:
    """Return the SHA-256 of the layers' parameters."""
    digest = hashlib.sha256()
    for forward in forwards:
        for array in own_parameters(forward).values():
            digest.update(np.ascontiguousarray(array.mem).data)
    return digest.hexdigest()


class Observer(Unit):
    """The base of units that watch a training loop without changing it.

    An observer links itself in to run once in each step: at the end of the step in a `StandardWorkflow`, and
    after the decision in a loop that was wired by hand.
    """

    step_phase = "control"
    view_group = "PLOTTER"

    def __init__(self, workflow: Workflow, **kwargs: Any) -> None:
        loader, decision = first_unit(workflow, Loader), first_unit(workflow, Decision)
        if loader is None or decision is None:
            raise ConfigError(f"{type(self).__name__} needs a Loader and a Decision, which {workflow} lacks.")
        owner = decision.workflow
        super().__init__(owner, **kwargs)
        # `watched` is the whole workflow, even where the loop is in a nested one.
        self.watched, self.loader, self.decision = workflow, loader, decision
        if hasattr(owner, "link_after_step"):
            owner.link_after_step(self)
        else:
            self.insert_after(decision)

    def recent_losses(self) -> tuple[int, list[float]]:
        """Return the number of the last step whose loss the host has, and the losses up to that step.

        Asking the evaluator for more would wait for the device and for the other processes.
        """
        return self.decision.evaluator.recent_losses()
