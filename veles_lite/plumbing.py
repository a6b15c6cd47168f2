"""Units that only shape the flow of control."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from veles_lite.units import TrivialUnit, Unit

if TYPE_CHECKING:
    from veles_lite.workflow import Workflow

__all__ = ["EndPoint", "FireStarter", "Repeater", "StartPoint"]


class StartPoint(TrivialUnit):
    """The unit at which a workflow's run begins."""


class EndPoint(TrivialUnit):
    """The unit at which a workflow's run ends."""


class Repeater(TrivialUnit):
    """The first unit of a loop. It runs after any one predecessor, where other units wait for all."""

    def __init__(self, workflow: Workflow, **kwargs: Any) -> None:
        super().__init__(workflow, **{"ignore_gate": True, **kwargs})


class FireStarter(Unit):
    """A unit that clears ``stopped`` on the given `units`, so that they can run again."""

    def __init__(self, workflow: Workflow, *, units: Iterable[Unit] = (), **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.units = set(units)

    def run(self) -> None:
        for unit in self.units:
            unit.stopped = False
