"""Finding units in a workflow, however it was wired and nested."""

from __future__ import annotations

from typing import Any

from veles_lite.units import Unit
from veles_lite.workflow import Workflow


def first_unit(workflow: Workflow, kind: type) -> Any:
    """Return the first unit of the class `kind`, looking in nested workflows too, or None."""
    return next((unit for unit in workflow.walk() if isinstance(unit, kind)), None)


def units_by_unique_name(workflow: Workflow) -> dict[str, Unit]:
    """Return all units by a unique name. A repeated name gets ``#2``, and the workflow itself is ``"."``."""
    units: dict[str, Unit] = {".": workflow}
    for unit in workflow.walk():
        key, number = unit.name, 1
        while key in units:
            number += 1
            key = f"{unit.name}#{number}"
        units[key] = unit
    return units


def running_order(workflow: Workflow) -> list[Unit]:
    """Return the units that run, in order, with those of each nested workflow in its place."""
    return [
        inner
        for unit in workflow.units_in_dependency_order
        for inner in (running_order(unit) if isinstance(unit, Workflow) else [unit])
    ]
