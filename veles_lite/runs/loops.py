"""Changes that a run makes to the training loop of its workflow, however that loop was wired."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from veles_lite.loader import Loader
from veles_lite.mutable import Bool
from veles_lite.units import Unit
from veles_lite.workflow import Workflow
from veles_lite.znicz.decision import Decision
from veles_lite.znicz.training.live_net import forward_pass


class _Hook(Unit):
    """A unit that calls a function."""

    def __init__(self, workflow: Workflow | None, function: Callable[[], None], **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.function_ = function  # The trailing underscore keeps it out of pickles and copies.

    def run(self) -> None:
        if self.function_ is not None:  # It is None in a copy of the workflow.
            self.function_()


def call_after_each_step(workflow: Workflow, last_unit: Unit | None, function: Callable[[], None]) -> None:
    """Have `function` called after each minibatch.

    A hand-wired loop has no marked end, so there the call follows the unit `last_unit`.
    """
    units = (workflow, *workflow.walk())
    loop: Any = next((unit for unit in units if hasattr(unit, "link_after_step")), None)
    if loop is not None:
        loop.link_after_step(_Hook(loop, function, name="progress"))
    elif last_unit is not None:
        _Hook(last_unit.workflow, function, name="progress").link_from(last_unit)


def turn_into_test(workflow: Workflow, loader: Loader, decision: Decision) -> None:
    """Gate a loop that has no `Tester`, so that its next run scores the test set and changes no weights."""
    needed = {loader, *forward_pass(workflow, decision.evaluator), decision}
    for container in (workflow, *workflow.walk()):
        if isinstance(container, Workflow):
            needed |= {container, container.start_point, container.end_point}
    for unit in workflow.walk():
        if unit not in needed:
            unit.gate_skip = Bool(True)

    def stop_after_last_minibatch() -> None:
        if loader.last_minibatch:
            # This restores the flag that is cleared below. ``<<=`` sets a shared `Bool` in place.
            decision.complete <<= decision.stop_condition
            workflow.stop()

    end_of_test = _Hook(decision.workflow, stop_after_last_minibatch, name="end_of_test")
    end_of_test.insert_after(decision).initialize()
    decision.complete <<= False  # A complete decision would end the loop after one minibatch.
    decision.evaluator.take_score()  # This drops the sums of a training pass that was under way.
    loader.begin_test()
