"""Finding the parts of a workflow that snapshots and prediction need, however it was wired."""

from __future__ import annotations

from typing import Any

from veles_lite.loader import Loader
from veles_lite.plumbing import Repeater
from veles_lite.units import Unit
from veles_lite.workflow import Workflow
from veles_lite.znicz._training.evaluator_base import EvaluatorBase
from veles_lite.znicz.forward_base import Forward


def first(workflow: Workflow, kind: type) -> Any:
    """The first unit of a class, in nested workflows too; or None."""
    return next((unit for unit in workflow.walk() if isinstance(unit, kind)), None)


def keyed_units(workflow: Workflow) -> dict[str, Unit]:
    """All units by name, which is ``name#2`` for a second one. The workflow itself is ``"."``."""
    units: dict[str, Unit] = {".": workflow}
    for unit in workflow.walk():
        key, number = unit.name, 1
        while key in units:
            number += 1
            key = f"{unit.name}#{number}"
        units[key] = unit
    return units


def output_unit(workflow: Workflow) -> Any:
    """The unit whose ``output`` the evaluator scores, else the layer that runs last; or None."""
    link = getattr(first(workflow, EvaluatorBase), "data_links", {}).get("output")
    if link is not None and isinstance(link.source, Unit) and link.name == "output":
        return link.source
    layers = [unit for unit in running_order(workflow) if isinstance(unit, Forward)]
    return layers[-1] if layers else None


def running_order(workflow: Workflow) -> list[Unit]:
    """The units that run, with those of a nested workflow in its place."""
    return [
        inner
        for unit in workflow.units_in_dependency_order
        for inner in (running_order(unit) if isinstance(unit, Workflow) else [unit])
    ]


def forward_pass(workflow: Workflow, last: Unit) -> list[Unit]:
    """The units that lead up to `last`, in order: from after the loader, or else from the first layer."""
    order = running_order(workflow)
    order = order[: order.index(last) + 1]
    needed = {last}
    for unit in reversed(order):
        if unit in needed and not isinstance(unit, Loader | Repeater):
            needed.update(_predecessors(unit))
    order = [unit for unit in order if unit in needed]
    loaders = [place for place, unit in enumerate(order) if isinstance(unit, Loader)]
    layers = [place for place, unit in enumerate(order) if isinstance(unit, Forward)]
    return order[loaders[-1] + 1 if loaders else min(layers, default=0) :]


def _predecessors(unit: Unit) -> list[Unit]:
    owner = unit.workflow
    sources = owner.links_from if owner is not None and unit is owner.start_point else unit.links_from
    return [source.end_point if isinstance(source, Workflow) else source for source in sources]
