"""Units that only shape the flow of control."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from veles_lite.units import TrivialUnit, Unit

if TYPE_CHECKING:
    from veles_lite.workflow import Workflow

__all__ = ["EndPoint", "FireStarter", "Repeater", "StartPoint"]


class StartPoint(TrivialUnit):
    """Where a workflow begins."""


class EndPoint(TrivialUnit):
    """Where a workflow ends."""


class Repeater(TrivialUnit):
    """The head of a loop: a signal on the entry edge or on the back edge is enough."""

    def __init__(self, workflow: Workflow, **kwargs: Any) -> None:
        super().__init__(workflow, **{"ignore_gate": True, **kwargs})


class FireStarter(Unit):
    """Lets stopped `units` run again."""

    def __init__(self, workflow: Workflow, *, units: Iterable[Unit] = (), **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.units = set(units)

    def run(self) -> None:
        for unit in self.units:
            unit.stopped = False
