"""The workflow: a unit that holds a graph of units and runs it."""

from __future__ import annotations

import contextlib
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from veles_lite.distributable import Peers
from veles_lite.error import GraphError
from veles_lite.memory import Array
from veles_lite.plumbing import EndPoint, Repeater, StartPoint
from veles_lite.result_provider import IResultProvider
from veles_lite.support.files import write_json
from veles_lite.support.spelling import nearest_hint
from veles_lite.units import Unit

__all__ = ["Repeater", "Workflow"]


class Workflow(Unit):
    """A unit that runs its units from `start_point` to `end_point`, in one thread and a fixed order.

    Inside another workflow it is one node, and each run is a whole pass.
    """

    _MAY_CHANGE_DEVICE = True

    def __init__(
        self, workflow: Workflow | None = None, *, result_file: str | Path | None = None, **kwargs: Any
    ) -> None:
        self.units: list[Unit] = []
        super().__init__(workflow, **kwargs)
        self.result_file = result_file
        self.start_point = StartPoint(self, name="start_point")
        self.end_point = EndPoint(self, name="end_point")

    def init_unpickled(self) -> None:
        super().init_unpickled()
        self._peers_: Peers | None = None

    @property
    def is_main(self) -> bool:
        """Whether this is the outermost workflow."""
        return self.workflow is None

    @property
    def peers(self) -> Peers:
        return self._peers_ or super().peers

    @peers.setter
    def peers(self, value: Peers) -> None:
        self._peers_ = value

    def add_ref(self, unit: Unit) -> None:
        """Add `unit` to the workflow. The unit's constructor calls this."""
        if unit not in self.units:
            self.units.append(unit)
        unit.workflow = self

    def del_ref(self, unit: Unit) -> None:
        """Remove `unit` from the workflow, with its control links."""
        self.units.remove(unit.unlink_all())

    def index_of(self, unit: Unit) -> int:
        """Return the position of `unit` in `units`."""
        return self.units.index(unit)

    def __getitem__(self, key: str | int) -> Any:
        """Return the unit at an index or with a name, or a list if several units share the name."""
        if not isinstance(key, str):
            return self.units[key]
        found = [unit for unit in self.units if unit.name == key]
        if not found:
            raise KeyError(f"{self} has no unit {key!r}. {nearest_hint(key, (u.name for u in self.units))}")
        return found[0] if len(found) == 1 else found

    def __iter__(self) -> Iterator[Unit]:
        return iter(self.units)

    def __len__(self) -> int:
        return len(self.units)

    def walk(self) -> Iterator[Unit]:
        """Yield all units, including those of nested workflows."""
        for unit in self.units:
            yield unit
            if isinstance(unit, Workflow):
                yield from unit.walk()

    @property
    def units_in_dependency_order(self) -> list[Unit]:
        """The units that the start point leads to, in topological order, ignoring links that close loops."""
        # This is a depth-first search without recursion, which a deep net would overflow. Each unit on the
        # path has an iterator over its successors. The reverse of the order of finishing is topological.
        finished: list[Unit] = []
        seen: set[Unit] = {self.start_point}
        path: list[tuple[Unit, Iterator[Unit]]] = [(self.start_point, reversed(self.start_point.links_to))]
        while path:
            current, successors = path[-1]
            successor = next((unit for unit in successors if unit not in seen), None)
            if successor is None:
                finished.append(current)
                path.pop()
            else:
                seen.add(successor)
                path.append((successor, reversed(successor.links_to)))
        return finished[::-1]

    def initialize(self, **kwargs: Any) -> bool | None:
        """Initialize every reachable unit with `kwargs`, retrying those that wait for others."""
        for unit in self.units:
            unit.is_initialized = False
        self._initialize_the_rest(kwargs)
        return None

    def run(self) -> None:
        """Signal the start point's successors, and go on until the end point runs or `stop` is called."""
        for unit in self.units:
            unit.stopped = False
        try:
            for unit in self.units:
                unit.before_run()
            self._schedule()
        finally:
            self._stop_units()
        self.on_workflow_finished()

    def stop(self) -> None:
        """End the run once the current unit has returned, also where that is inside a nested workflow."""
        self.stopped = True
        for unit in self.units:
            if isinstance(unit, Workflow):
                unit.stop()

    def on_workflow_finished(self) -> None:
        """Write the `result_file`, if there is one. It is called after each run that raised no error."""
        if self.result_file is not None and self.peers.rank == 0:
            self.write_results()

    def gather_results(self) -> dict[str, Any]:
        """Return the metrics of all units that provide `IResultProvider`."""
        results: dict[str, Any] = {}
        units: list[Any] = [self, *self.walk()]
        for unit in filter(IResultProvider.providedBy, units):
            unit.verify_interface(IResultProvider)
            results.update(unit.get_metric_values())
        return results

    def write_results(self, file: str | Path | None = None) -> None:
        """Write `gather_results` as JSON to `file`, by default the workflow's `result_file`."""
        path = file or self.result_file
        if path is None:
            raise ValueError(f"{self} has no result_file, and none was given.")
        write_json(Path(path), self.gather_results())

    def get_unit_run_time_stats(self, by_name: bool = False) -> list[tuple[str, float]]:
        """Return the host's seconds by unit class or name, the largest first, without the kernels' time."""
        seconds: dict[str, float] = defaultdict(float)
        for unit in self.units:
            seconds[unit.name if by_name else type(unit).__name__] += unit.total_run_time
        return sorted(seconds.items(), key=lambda item: -item[1])

    def print_stats(self, by_name: bool = False, top_number: int = 5) -> None:
        """Log where the host's time went."""
        stats = self.get_unit_run_time_stats(by_name)
        total = sum(seconds for _, seconds in stats)
        for name, seconds in stats[:top_number]:
            self.info("%-28s %5.1f%% %9.3f s", name, 100 * seconds / (total or 1), seconds)
        self.info("Units took %.3f s of the workflow's %.3f s.", total, self.total_run_time)

    def generate_graph(
        self,
        filename: str | Path | None = None,
        write_on_disk: bool = True,
        with_data_links: bool = True,
        background: str = "white",
    ) -> tuple[str, str | None]:
        """Return the units, links and gates as DOT text, and the path of the file that was written, if any.

        `filename` ends in ``.dot``, or, where Graphviz is installed, in ``.svg``, ``.png`` or ``.pdf``.
        """
        from veles_lite.drawing import dot

        text = dot.to_dot(self, with_data_links, background)
        if filename is None or not write_on_disk:
            return text, None
        dot.write(text, path := Path(filename).expanduser())
        return text, str(path)

    def _repr_svg_(self) -> str:
        """Return the drawing that a notebook shows for the workflow."""
        from veles_lite.drawing.svg import to_svg

        return to_svg(self)

    def __getstate__(self) -> dict[str, Any]:
        # The links are stored here and not in the units, or pickling would recurse along the whole graph.
        links = [(unit, unit.links_from, unit.links_to) for unit in self.units]
        return super().__getstate__() | {"control_links": links}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for unit, links_from, links_to in state.pop("control_links"):
            unit.links_from, unit.links_to = links_from, links_to
        super().__setstate__(state)

    def dismantle(self) -> None:
        """Free the data and the arrays of a workflow that will not be used again.

        Its units refer to each other, so their memory would otherwise wait for a full garbage collection.
        """
        for unit in [*self.walk(), self]:
            vars(unit).clear()

    def units_in_order(self) -> list[Unit]:
        """Return the units in running order, then those that never run, and the end point last."""
        units = dict.fromkeys([*self.units_in_dependency_order, *self.units])
        return sorted(units, key=lambda unit: unit is self.end_point)

    def walk_in_order(self) -> Iterator[Unit]:
        """Yield the units in running order, with the units of each nested workflow in its place."""
        for unit in self.units_in_order():
            yield from unit.walk_in_order() if isinstance(unit, Workflow) else [unit]

    def _initialize_the_rest(self, kwargs: dict[str, Any]) -> None:
        """Initialize the reachable units that are not initialized yet, and warn of the unreachable ones."""
        reachable = self.units_in_dependency_order
        for unit in self.units:
            if unit not in reachable and unit is not self.end_point:
                self.warning("No control link leads to %s, so it will not run.", unit)
        self._initialize_units(reachable, kwargs)

    def _initialize_units(self, wanted: Iterable[Unit], kwargs: dict[str, Any]) -> None:
        """Initialize units in running order, and stop as soon as all of `wanted` are initialized.

        A unit that lacks a linked value, or whose ``initialize`` returns True, is tried again later.
        """
        waiting = [unit for unit in self.units_in_dependency_order if not unit.is_initialized]
        remaining = set(waiting).intersection(wanted)
        while remaining:
            waiting_before = len(waiting)
            for unit in list(waiting):
                if not remaining:
                    break
                must_retry = _awaits_link(unit) or unit.initialize(**kwargs)
                if not must_retry:
                    waiting.remove(unit)
                    remaining.discard(unit)
            if len(waiting) == waiting_before:
                raise GraphError(
                    f"{self} cannot be initialized: {'; '.join(map(_describe_wait, waiting[:3]))}."
                )

    def _may_run(self) -> bool:
        self.stopped = False  # A workflow that has ended starts a new pass.
        return self.is_initialized or super()._may_run()

    def _schedule(self) -> None:
        """Run each unit once all its predecessors have run, until the end point is reached."""
        # For each unit with several predecessors, those that have run since it last did.
        arrived: dict[Unit, set[Unit]] = defaultdict(set)
        ready: deque[Unit] = deque([self.start_point])
        unit: Unit = self.start_point
        while ready:
            unit = ready.popleft()
            if not unit.gate_skip:
                unit.run()
            if self.stopped or unit is self.end_point:
                return
            for successor in unit.links_to:
                if successor.gate_block:
                    continue
                if len(successor.links_from) > 1 and not successor.ignores_gate:
                    arrived[successor].add(unit)
                    if len(arrived[successor]) < len(successor.links_from):
                        continue
                    del arrived[successor]
                ready.append(successor)
        raise GraphError(f"{self} stalled before its end point: {_describe_stall(unit, arrived)}.")

    def _stop_units(self) -> None:
        self.stopped = True
        with contextlib.ExitStack() as stops:  # One failing hook must not keep the others from running.
            for unit in reversed(self.units):
                unit.stopped = True
                stops.callback(unit.stop)


def _awaits_link(unit: Unit) -> bool:
    """Return whether `unit` has unmet demands that are all linked, so that other units may yet meet them."""
    missing = unit.unmet_demands()
    return bool(missing) and all(name in unit.data_links for name in missing)


def _describe_wait(unit: Unit) -> str:
    """Return a clause that says why `unit` cannot be initialized."""
    needs = []
    for name in sorted(unit.demanded):
        value, link = getattr(unit, name), unit.data_links.get(name)
        if value is None or (isinstance(value, Array) and not value):
            needs.append(f"{name!r} from {link.source}" if link else f"data in {name!r}")
    return f"{unit} waits for {' and '.join(needs)}" if needs else f"{unit} keeps asking for a retry"


def _describe_stall(last: Unit, arrived: dict[Unit, set[Unit]]) -> str:
    """Return clauses that say why no unit can run after `last`."""
    causes = [
        f"{unit} waits for {' and '.join(str(s) for s in unit.links_from if s not in sources)}"
        for unit, sources in arrived.items()
    ]
    causes += [f"{unit} is held by its gate_block" for unit in last.links_to if unit.gate_block]
    return "; ".join(causes) or f"no control link leads on from {last}"
