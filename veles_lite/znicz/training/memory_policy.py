"""A training loop's ``keep``: which outputs and errors have memory of their own."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from veles_lite.engine.arena import Arena
from veles_lite.engine.finding import running_order
from veles_lite.error import ConfigError
from veles_lite.memory import Array
from veles_lite.net import Net
from veles_lite.net.plan import Recompute, defer, share_memory


class Keeping:
    """`keep` is ``"all"``, ``"needed"``, patterns of layers' names to keep as well, or None to be told."""

    def __init__(self, keep: Any) -> None:
        is_names = isinstance(keep, list | tuple | set) and all(isinstance(name, str) for name in keep)
        if not (is_names or keep is None or (isinstance(keep, str) and keep in ("all", "needed"))):
            raise ConfigError(f'keep is "all", "needed" or a list of layer names, not {keep!r:.60}.')
        self.keep = keep
        self._deferred: list[Array] = []
        self.arena: Arena | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Keeping, (self.keep,)

    def prepare(self, workflow: Any, units: Iterable[Any]) -> None:
        """Before `units` are initialized. An earlier plan is taken back."""
        for repeat in [unit for unit in workflow.units if isinstance(unit, Recompute)]:
            repeat.drop_out()
        if self.arena is not None:
            self.arena.dissolve()
        self.arena, self._deferred = None, [] if self.keep == "all" else defer(units)

    def plan(self, workflow: Any, net: Net) -> None:
        """Once all units are initialized."""
        if self.keep == "all":
            return
        top = workflow
        while top.workflow is not None:
            top = top.workflow
        order = list(dict.fromkeys([*running_order(top), *top.walk(), top]))
        self.arena = share_memory(order, self._deferred, self._asked_for(workflow, net), workflow.device)

    def _asked_for(self, workflow: Any, net: Net) -> Iterator[Array]:
        names = {node.name for node in net.matching(() if self.keep == "needed" else self.keep)}
        yield from (unit.output for name, unit in workflow.forwards_by_name.items() if name in names)
        for gd in (gd for gd in workflow.gds if gd.layer_name in names):
            yield from (getattr(gd, name) for name in ("err_output", *gd.written_errors()))
