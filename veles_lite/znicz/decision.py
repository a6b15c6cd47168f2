"""The decision: the history of a run, which epoch was the best, and when training is over."""

from __future__ import annotations

import copy
import hashlib
import math
from collections.abc import Iterable, Mapping
from time import perf_counter
from typing import Any, Self

import numpy as np
from zope.interface import implementer

from veles_lite.engine.finding import first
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
from veles_lite.znicz.training.history import FIGURES, Archive, figure_of, history_in, with_dense, with_sparse

__all__ = ["Decision", "DecisionGD", "DecisionMSE"]

_FROM_LOADER = ("minibatch_class", "last_minibatch", "epoch_ended", "class_lengths")


@implementer(IResultProvider)
class Decision(Unit):
    """Takes the evaluator's score after each pass over a set, and sets the flags that steer the loop.

    Epochs are ranked on the validation set, by the metric `best_by` and then by the loss. If `best_by` is
    ``"last"``, or there is no validation set, the last epoch is the best. Without a validation set, early
    stopping watches the training set.
    """

    STATE = ("_open_epoch", "improved", "_stopped_by")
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
        #: A dict of figures for each finished epoch.
        self.history: list[dict[str, Any]] = []
        #: The latest `Score` of the test, validation and training set.
        self.scores: list[Score | None] = [None, None, None]
        self.class_names: list[str] | None = None
        #: Whether the epoch that ended last is the best so far.
        self.improved = Bool()
        #: True outside training steps. It is the ``gate_skip`` of the gradient units and the updater.
        self.gd_skip = Bool()
        #: Whether training is over. It is worked out when read, so raising a limit lets a finished run go on.
        self.complete = Bool(self.stop_condition)
        #: The figures of the epoch that has not ended yet.
        self._open_epoch: dict[str, Any] = {}
        #: The number of the last epoch that was better than all before it.
        self._last_gain = 0
        #: The limit that ended training. It is stored, since the net may be tested later under other limits.
        self._stopped_by = ""
        self.demand("evaluator", *_FROM_LOADER)

    def init_unpickled(self) -> None:
        super().init_unpickled()
        self._clock_: float | None = None
        self._in_training_pass_ = False
        self._archive_ = Archive()

    def watch(self, loader: Unit, evaluator: EvaluatorBase) -> Self:
        """Link everything that the decision reads from `loader` and `evaluator`."""
        self.evaluator = evaluator
        if isinstance(evaluator, EvaluatorBase) and isinstance(loader, Loader):
            evaluator.link_attrs(loader, "training_mean", ("_loader_is_training", "training"))
        return self.link_attrs(loader, *_FROM_LOADER, "class_names")

    @property
    def best_epoch(self) -> int | None:
        """The number of the best epoch so far, counted from 1."""
        is_chosen = self.class_lengths[VALID] and self.best_by != "last"
        return (self._last_gain if is_chosen else len(self.history)) or None

    def is_scored_in_open_epoch(self, part: int) -> bool:
        """Return whether the latest score of the set `part` is from the epoch that has not ended yet."""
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
        if ended := bool(self.last_minibatch):
            if part == VALID and isinstance(self.evaluator, EvaluatorBase):
                self.evaluator.choose_threshold()
            self._note_score(part, self.evaluator.take_score())
        if part == TRAIN:
            self.scores[TEST], self._stopped_by = None, ""
            self._count_time(self._open_epoch)
        else:
            self._clock_ = perf_counter()
        self._in_training_pass_ = part == TRAIN and not ended
        if ended and self.epoch_ended:
            self._close_epoch()

    def stop(self) -> None:
        self._clock_, self._in_training_pass_ = None, False

    def get_state(self) -> dict[str, Any]:
        state = super().get_state() | self._archive_.state_of(self.history)
        for part, score in enumerate(self.scores):
            if score is not None:
                fields = {name: value for name, value in vars(score).items() if value is not None}
                if score.confusion_matrix is not None:  # The counts follow from it.
                    fields.pop("counts", None)
                fields = with_sparse(fields, "confusion_matrix")
                state |= {f"{CLASS_NAME[part]}/{name}": value for name, value in fields.items()}
        return state

    def set_state(self, state: Mapping[str, Any]) -> None:
        super().set_state(state)
        if "history" in state:
            self.history = history_in(state)
        for part in (TEST, VALID, TRAIN):
            prefix = f"{CLASS_NAME[part]}/"
            fields = {
                key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)
            }
            self.scores[part] = Score(**with_dense(fields, "confusion_matrix")) if fields else None
        self._last_gain = min(self.history, key=self._rank)["epoch"] if self.history else 0

    def get_metric_names(self) -> set[str]:
        return set(self.get_metric_values())

    def get_metric_values(self) -> dict[str, Any]:
        test, validation, device = self.scores[TEST], self.scores[VALID], self.evaluator.device
        units = () if self.workflow is None else self.workflow.walk()
        return {
            "backend": device.backend,
            "device": device.name,
            "classes": self.class_names,
            "samples": {CLASS_NAME[part]: int(self.class_lengths[part]) for part in (TRAIN, VALID, TEST)},
            "epochs": copy.deepcopy(self.history),
            "best_epoch": self.best_epoch,
            "stopped_by": next(iter(self.reasons_to_stop()), self._stopped_by or None),
            "test_loss": test and test.loss,
            "test_accuracy": test and test.accuracy,
            "test_metrics": test and dict(test.metrics),
            "test_baseline": test and dict(test.baseline),
            "validation_baseline": validation and dict(validation.baseline),
            "best_by": self.ranking_metric,
            "threshold": self.best_threshold,
            "weights_sha256": _digest(unit for unit in units if isinstance(unit, Forward)),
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
        if self.fail_iterations is not None and done - self._last_gain > self.fail_iterations:
            reached["fail_iterations"] = (
                f"no epoch since epoch {self._last_gain:,} has brought a gain, "
                f"and fail_iterations is {self.fail_iterations:,}"
            )
        return reached

    def reasons_to_stop(self) -> dict[str, str]:
        """Return the settings that have ended training, each with an explanation, or none if it goes on."""
        if not self.complete:
            return {}
        return self._limits_reached() or {"stop_condition": "a condition of the workflow's own holds"}

    def _note_score(self, part: int, score: Score) -> None:
        self.scores[part] = score
        if part != TEST:
            name = CLASS_NAME[part]
            self._open_epoch |= {f"{name}_loss": score.loss, f"{name}_accuracy": score.accuracy}
        if part == VALID:
            self._open_epoch["validation_metrics"] = dict(score.metrics)
            if (threshold := getattr(self.evaluator, "current_threshold", None)) is not None:
                self._open_epoch["threshold"] = threshold

    def _close_epoch(self) -> None:
        history, gain = self.history, self._last_gain
        history.append(
            {"epoch": len(history) + 1} | dict.fromkeys((*FIGURES, "validation_metrics")) | self._open_epoch
        )
        self._open_epoch = {}
        if not 0 < gain < len(history) or self._rank(history[-1]) < self._rank(history[gain - 1]):
            self._last_gain = len(history)
        self.improved <<= self.best_epoch == len(self.history)
        self.complete <<= self.stop_condition
        self._stopped_by = next(iter(self._limits_reached()), "")

    @property
    def ranking_metric(self) -> str:
        """The metric that ranks the epochs: `best_by`, or the loss if the task has no accuracy."""
        has_accuracy = (
            not self.history or figure_of(self.history[-1], self._ranked_set, "accuracy") is not None
        )
        return "loss" if self.best_by == "accuracy" and not has_accuracy else self.best_by

    @property
    def _ranked_set(self) -> str:
        return CLASS_NAME[VALID if self.class_lengths[VALID] else TRAIN]

    @property
    def best_threshold(self) -> float | None:
        """The yes-or-no threshold of the best epoch, if the task has one."""
        present = getattr(self.evaluator, "current_threshold", None)
        return self.history[self.best_epoch - 1].get("threshold", present) if self.best_epoch else present

    def _rank(self, epoch: Mapping[str, Any]) -> tuple[float, float]:
        """Return a key that sorts the best epoch first."""
        name = "accuracy" if self.best_by == "last" else self.best_by
        value, loss = (figure_of(epoch, self._ranked_set, each) for each in (name, "loss"))
        if value is None:
            return math.inf, loss or 0
        return value if METRICS[name].is_error else -value, loss or 0

    def _count_time(self, epoch: dict[str, Any]) -> None:
        """Add the time since the last call to the training time of `epoch`."""
        now = perf_counter()
        epoch["train_seconds"] = epoch.get("train_seconds", 0.0) + now - (self._clock_ or now)
        self._clock_ = now

    # The decision runs in the middle of a step. The units at its two ends call these, for exact timing.

    def step_begins(self) -> None:
        """Start the clock, unless a training pass is under way."""
        if not self._in_training_pass_:
            self._clock_ = perf_counter()

    def training_pass_ends(self) -> None:
        """Wait for the device, and add the end of the last training step to the epoch's time."""
        self.evaluator.device.sync()
        self._count_time(self.history[-1] if self.epoch_ended else self._open_epoch)


#: These are Znicz's names. It has a decision for each loss, while here one class serves them all.
DecisionGD = DecisionMSE = Decision


def _digest(forwards: Iterable[Forward]) -> str:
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
        loader, decision = first(workflow, Loader), first(workflow, Decision)
        if loader is None or decision is None:
            raise ConfigError(f"{type(self).__name__} needs a Loader and a Decision, which {workflow} lacks.")
        home = decision.workflow
        super().__init__(home, **kwargs)
        # `watched` is the whole workflow, even where the loop is in a nested one.
        self.watched, self.loader, self.decision = workflow, loader, decision
        if hasattr(home, "link_after_step"):
            home.link_after_step(self)
        else:
            self.insert_after(decision)

    def recent_losses(self) -> tuple[int, list[float]]:
        """Return the number of the last step whose loss the host has, and the losses up to that step.

        Asking the evaluator for more would wait for the device and for the other processes.
        """
        return self.decision.evaluator.recent_losses()
