"""The units that keep the best epoch's weights, and that score the test set with them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from veles_lite.loader import TEST, TRAIN, VALID
from veles_lite.mutable import Bool
from veles_lite.units import Unit
from veles_lite.workflow import Workflow
from veles_lite.znicz.decision import Decision
from veles_lite.znicz.forward_base import Forward

__all__ = ["BestWeights", "Tester"]


class _StateKeeper(Unit):
    """Keeps a copy of other units' state, which snapshots store under the keys ``<unit>/<attribute>``."""

    FIXED_STATE = True
    step_phase = "control"
    view_group = "TRAINER"

    def __init__(self, workflow: Workflow, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self._saved: dict[str, Any] = {}

    def get_state(self) -> dict[str, Any]:
        return dict(self._saved)

    def set_state(self, state: Mapping[str, Any]) -> None:
        self._saved = dict(state)

    def _save_state_of(self, units: Iterable[Unit]) -> None:
        self._saved = {f"{u.name}/{name}": value for u in units for name, value in u.get_state().items()}

    def _restore_state_of(self, units: Iterable[Unit]) -> None:
        for unit in units:
            prefix = f"{unit.name}/"
            if state := {k.removeprefix(prefix): v for k, v in self._saved.items() if k.startswith(prefix)}:
                unit.set_state(state)

    def _forwards(self) -> list[Forward]:
        units = () if self.workflow is None else self.workflow.walk()
        return [unit for unit in units if isinstance(unit, Forward)]


class BestWeights(_StateKeeper):
    """Copies the state of the workflow's forward units after each best epoch.

    It runs after the update, so it also stops the decision's clock at the end of an epoch's training.
    """

    def __init__(self, workflow: Workflow, *, decision: Decision, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.decision = decision

    def run(self) -> None:
        decision = self.decision
        if not decision.last_minibatch:
            return
        if decision.minibatch_class == TRAIN:
            decision.stop_clock()
        elif decision.minibatch_class == VALID and decision.improved:
            self._save_state_of(self._forwards())

    def restore(self) -> None:
        """Put the best weights into the net. Without a validation set, the net stays as it is."""
        self._restore_state_of(self._forwards())
        if (threshold := self.decision.best_threshold) is not None:
            self.decision.evaluator.restore_threshold(threshold)


class Tester(_StateKeeper):
    """Runs the test set with the best weights when training has ended.

    Training has ended when ``decision.complete`` is set. After the test, this unit puts everything back as
    training left it, so that training can be continued. Then it sets its own `complete`, which ends the run.

    It runs first in each step, before the loader, so it also starts the decision's clock.
    """

    def __init__(self, workflow: Workflow, *, loader: Any, best_weights: BestWeights, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.loader, self.best_weights, self.decision = loader, best_weights, best_weights.decision
        #: Whether the next run of the workflow skips training.
        self.test_only = False
        #: True while the test set is scored. A Bool is a flag that units share, and it is set with ``<<=``.
        self.testing = Bool()
        #: True once training and the test are both over, which ends the workflow's run.
        self.complete = Bool()

    def run(self) -> None:
        if self.testing:
            if self.loader.last_minibatch:
                self._end_test()
                self.complete <<= True
            return
        if self._saved:  # The run was resumed from a snapshot that was taken during a test.
            self._end_test()
        if not (self.test_only or self.decision.complete):
            self.decision.start_clock()
        elif self.decision.class_lengths[TEST]:
            self._begin_test()
        else:
            self.complete <<= True

    def stop(self) -> None:
        if self.testing:
            self._end_test()
        self.test_only = False
        self.complete <<= False

    def _units_changed_by_test(self) -> list[Unit]:
        return [self.loader, self.decision.evaluator, *self._forwards()]

    def _begin_test(self) -> None:
        self._save_state_of(self._units_changed_by_test())
        self.testing <<= True
        self.decision.evaluator.take_score()  # This clears the sums of any unfinished pass.
        self.best_weights.restore()
        self.loader.begin_test()

    def _end_test(self) -> None:
        self._restore_state_of(self._units_changed_by_test())
        self._saved = {}
        self.testing <<= False
