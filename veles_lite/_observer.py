"""The base of units that watch a training loop without changing it."""

from __future__ import annotations

from typing import Any

from veles_lite.error import ConfigError
from veles_lite.loader import Loader
from veles_lite.units import Unit
from veles_lite.workflow import Workflow
from veles_lite.znicz.decision import Decision


def find_loop(workflow: Workflow) -> tuple[Any, Any] | None:
    """The workflow's first loader and decision, if it has both."""
    units = list(workflow.walk())
    loader, decision = (next((u for u in units if isinstance(u, kind)), None) for kind in (Loader, Decision))
    return None if loader is None or decision is None else (loader, decision)


class Observer(Unit):
    """Links itself in to run once in each step: at its end, or in a hand-wired loop after the decision."""

    view_group = "PLOTTER"

    def __init__(self, workflow: Workflow, **kwargs: Any) -> None:
        if (loop := find_loop(workflow)) is None:
            raise ConfigError(f"{type(self).__name__} needs a Loader and a Decision, which {workflow} lacks.")
        loader, decision = loop
        home = decision.workflow
        super().__init__(home, **kwargs)
        self._whole, self._loader, self._decision = workflow, loader, decision
        if hasattr(home, "link_after_step"):
            home.link_after_step(self)
            return
        for successor in list(decision.links_to):
            successor.unlink_from(decision).link_from(self)
        self.link_from(decision)

    def _step_losses(self) -> tuple[int, list[float]]:
        """The training losses that the host has so far, and the number of the last one's step.

        Asking the evaluator for more would wait for the device, and for the other processes.
        """
        evaluator = self._decision.evaluator
        return evaluator._training_steps, list(evaluator._step_losses)
