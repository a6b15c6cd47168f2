"""The base of units that watch a training loop without changing it."""

from __future__ import annotations

from typing import Any

from veles_lite.engine.finding import first
from veles_lite.error import ConfigError
from veles_lite.loader import Loader
from veles_lite.units import Unit
from veles_lite.workflow import Workflow
from veles_lite.znicz.decision import Decision


class Observer(Unit):
    """Links itself in to run once in each step: at its end, or in a hand-wired loop after the decision."""

    view_group = "PLOTTER"

    def __init__(self, workflow: Workflow, **kwargs: Any) -> None:
        loader, decision = first(workflow, Loader), first(workflow, Decision)
        if loader is None or decision is None:
            raise ConfigError(f"{type(self).__name__} needs a Loader and a Decision, which {workflow} lacks.")
        home = decision.workflow
        super().__init__(home, **kwargs)
        self._whole, self._loader, self._decision = workflow, loader, decision
        if hasattr(home, "link_after_step"):
            home.link_after_step(self)
        else:
            self.insert_after(decision)

    def _step_losses(self) -> tuple[int, list[float]]:
        """The training losses that the host has so far, and the number of the last one's step.

        Asking the evaluator for more would wait for the device, and for the other processes.
        """
        evaluator = self._decision.evaluator
        return evaluator._training_steps, list(evaluator._step_losses)
