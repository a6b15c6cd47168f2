"""A training workflow's ``keep`` setting, which says which outputs and gradients have memory of their own."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from veles_lite.accelerated_units import AcceleratedWorkflow
from veles_lite.engine.finding import running_order
from veles_lite.error import ConfigError, MissingAttributeError
from veles_lite.memory import Array
from veles_lite.net import Net
from veles_lite.net.plan import Plan
from veles_lite.net.planner import Planner, Recompute
from veles_lite.units import Unit
from veles_lite.workflow import Workflow
from veles_lite.znicz.forward_base import Forward
from veles_lite.znicz.gradient_base import GradientDescentBase


class MemoryPolicy:
    """Plans the step of a workflow as `keep` says.

    `keep` is ``"all"``, ``"needed"``, or a list of patterns for layer names. The buffers of the layers that
    match are pinned, so no other buffer reuses their memory. `keep` is None until the default is known.
    """

    def __init__(self, keep: str | Sequence[str] | None) -> None:
        is_names = isinstance(keep, list | tuple | set) and all(isinstance(name, str) for name in keep)
        if not (is_names or keep is None or (isinstance(keep, str) and keep in ("all", "needed"))):
            raise ConfigError(f'keep is "all", "needed" or a list of layer names, not {keep!r:.60}.')
        self.keep = keep
        self.planner = Planner(())
        self._plan: Callable[[], Plan] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a workflow is planned again when it is initialized, so only the setting is copied."""
        return MemoryPolicy, (self.keep,)

    @property
    def plan(self) -> Plan:
        """The plan of the workflow's step."""
        if self._plan is None:
            raise MissingAttributeError("The workflow has no plan yet: initialize it first.")
        return self._plan()

    def prepare(self, workflow: Workflow, units: Iterable[Unit]) -> None:
        """Undo any earlier plan. Call this before the forward and gradient `units` are initialized."""
        for unit in list(workflow.units):
            if isinstance(unit, Recompute):
                unit.leave_workflow()
        self.planner.release()
        self.planner, self._plan = Planner(() if self.keep == "all" else units), None

    def apply(
        self,
        workflow: AcceleratedWorkflow,
        net: Net,
        forwards: Mapping[str, Forward],
        gds: Mapping[str, GradientDescentBase],
    ) -> None:
        """Plan the step and apply the plan, once all units are initialized. Both dicts are by layer name."""
        top: Workflow = workflow
        while top.workflow is not None:
            top = top.workflow
        # Units that never run may still link to a buffer, so they are listed after those that run.
        order = list(dict.fromkeys([*running_order(top), *top.walk(), top]))
        pinned = list(self._pinned_arrays(net, forwards, gds))
        self._plan = functools.cache(functools.partial(self.planner.plan, order, pinned, workflow.device))
        # With keep="all" there is nothing to carry out, so the plan is only worked out if it is asked for.
        if self.keep != "all":
            self.planner.carry_out(self.plan)

    def _pinned_arrays(
        self, net: Net, forwards: Mapping[str, Forward], gds: Mapping[str, GradientDescentBase]
    ) -> Iterator[Array]:
        if self.keep is None or isinstance(self.keep, str):
            return
        for node in net.matching(self.keep):
            if node.name in forwards:
                yield forwards[node.name].output
            if (gd := gds.get(node.name)) is not None:
                yield from (getattr(gd, name) for name in ("err_output", *gd.written_errors()))
