"""Stand-ins for testing a unit on its own."""

from typing import Any

from veles_lite.units import TrivialUnit
from veles_lite.workflow import Workflow

__all__ = ["DummyUnit", "DummyWorkflow"]


class DummyWorkflow(Workflow):
    """A workflow for units that are initialized and run by hand. Its start is linked to its end."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(None, **kwargs)
        self.end_point.link_from(self.start_point)


class DummyUnit(TrivialUnit):
    """A unit that only holds the attributes that it is given, for other units to link to."""

    def __init__(self, **attributes: Any) -> None:
        super().__init__(None)
        for name, value in attributes.items():
            setattr(self, name, value)
