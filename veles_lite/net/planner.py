"""Works out the `Plan` of a forward pass or a training step, and has the units carry it out.

A *pinned* buffer has memory of its own, so it can be read at any time. The others may be fused away, or lie
in the *arena*, where buffers that are needed at different times use the same memory.

The planner works on units, and not on a net's nodes, because only then is every reader of a buffer known: a
workflow may have gradient units, a feature cache and units of the user's. Those units need shapes but no
kernels, so they may have been initialized for a `Target`, which only describes a device.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from veles_lite.backends import Device
from veles_lite.engine.arena import Arena, Lease, Request, lay_out
from veles_lite.memory import Array
from veles_lite.net.fusion import BufferFusion, Fusible, FusionTable, choose_fusions
from veles_lite.net.layer import Accesses
from veles_lite.net.plan import Buffer, Fused, Plan, Step
from veles_lite.units import Unit
from veles_lite.workflow import Workflow

#: A buffer is recomputed only for a gradient unit that does this many operations for each of its bytes.
_OPERATIONS_PER_RECOMPUTED_BYTE = 256
#: A large graphics card moves this many bytes in the time that the host takes for one more launch.
_GPU_LAUNCH_BYTES = 20_000_000


class Recompute(Unit):
    """Runs a cheap layer again, just before the one gradient unit that reads the layer's output."""

    view_group = "TRAINER"
    step_phase = "backward"

    def __init__(self, workflow: Workflow | None, *, layer: Any, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.layer = layer

    def run(self) -> None:
        arena = self.layer.arena_
        arena.is_open = True  # The arena's buffers may be accessed only while it is open.
        try:
            self.layer.recompute()
        finally:
            arena.is_open = False


class _UnitStep(NamedTuple):
    """A `Step`, with the unit and the Arrays in place of their names."""

    unit: Any
    #: What the fused unit reads and writes, or None if it does not declare that.
    access: Accesses | None
    recomputes: bool = False


class Planner:
    """Plans the buffers that `units` write. It has to be made before those units are initialized.

    The order of calls is: make the planner, initialize the units, `plan`, and `carry_out`. Until then the
    buffers stay off the device, whose memory may not hold all of them at once. Units that may be fused put
    off building their kernels, so that nothing is compiled twice.
    """

    def __init__(self, units: Iterable[Any]) -> None:
        #: The buffers that get no device memory before `carry_out`.
        self._deferred: list[Array] = []
        #: The units that build no kernels before `carry_out`.
        self._waiting: list[Any] = []
        self._in_arena: list[Array] = []
        self.arena: Arena | None = None
        for unit in units:
            vars(unit).pop("fusion_", None)
            if (access := accesses_of(unit)) is None:
                continue
            self._deferred += [x for x in access.writes if x.owner is None and x not in access.reads]
            if isinstance(unit, Fusible):
                unit.awaits_plan_ = True
                self._waiting.append(unit)
        for array in self._deferred:
            array.reset()
            array.is_deferred = True

    def plan(self, order: Sequence[Unit], pinned: Iterable[Array], device: Device) -> Plan:
        """Return the plan for the initialized units that run in `order`. No unit is changed.

        The `pinned` Arrays get memory of their own, and so does every Array that can be reached from a unit
        that does not declare its reads and writes.
        """
        graph = self._graph = _Graph(order)
        self._device = device
        # The root of a view is the Array that owns the memory.
        pinned_roots = {array.root for arrays in (pinned, *graph.reachable.values()) for array in arrays}
        unpinned = {array for array in self._deferred if array and array not in pinned_roots}
        fusions = choose_fusions(graph.accesses, unpinned)
        fused = {unit: fusions.of(unit).applied_to(access) for unit, access in graph.accesses.items()}
        runs = _with_recomputation([_UnitStep(unit, fused.get(unit)) for unit in order], unpinned)
        # The buffers that are fused away are never live, but get an offset, so that they keep their shapes.
        live: dict[Array, list[range]] = {x.array: [] for x in fusions.choices if x.kind != "sums"}
        live |= _live_ranges(runs)
        live_in_arena = {array: ranges for array, ranges in live.items() if array in unpinned}
        overwritten = _choose_in_place(runs, live_in_arena, fusions)
        blocks, locations = _lay_out_buffers(live_in_arena, overwritten, device)
        buffers = []
        for array, name in graph.buffer_names.items():
            block, offset = locations.get(array, (None, 0))
            in_place_of = graph.buffer_names[overwritten[array]] if array in overwritten else None
            steps = tuple(live.get(array, ()))
            buffers.append(Buffer(name, array.shape, array.dtype.name, steps, block, offset, in_place_of))
        return Plan(
            tuple(map(graph.step_of, runs)),
            tuple(map(graph.fused_of, fusions.choices)),
            tuple(buffers),
            blocks,
        )

    def carry_out(self, plan: Plan) -> None:
        """Link the recomputations, fill the arena and build the kernels, for the units last planned."""
        graph, device = self._graph, self._device
        units = {name: unit for unit, name in graph.unit_names.items()}
        arrays = {name: array for array, name in graph.buffer_names.items()}
        arena = self.arena = Arena(_link_recomputations(plan.steps, units), device)
        self._stop_waiting_for_memory()
        for buffer in plan.buffers:
            if buffer.block is not None:
                array = arrays[buffer.name]
                block = arena.block(buffer.block, plan.blocks[buffer.block], array.dtype)
                lease = Lease(arena, graph.descriptions[array], buffer.live)
                for each in (*graph.views[array], array):
                    each.move_into(block, buffer.offset // array.itemsize + each.offset, lease)
                    self._in_arena.append(each)
        arena.release_former_memory()
        for array in self._deferred:
            array.initialize(device)
        fusions = FusionTable(
            BufferFusion(
                each.kind, arrays[each.buffer], units[each.writer], [units[name] for name in each.readers]
            )
            for each in plan.fusions
        )
        waiting = self._stop_waiting_for_kernels()
        for unit in graph.accesses:
            unit.arena_ = arena
        for unit, fusion in fusions.by_unit.items():
            unit.fusion_ = fusion
        # The units go in running order, since the writer of `ChannelSums` allocates them for their reader.
        for unit in graph.unit_names:
            if unit in fusions.by_unit or (unit in waiting and unit.is_initialized):
                unit.init_backend()
        device.finish_builds()

    def release(self) -> None:
        """Leave each buffer an empty Array again, so that the units can be initialized and planned anew."""
        self._stop_waiting_for_memory()
        self._stop_waiting_for_kernels()
        while self._in_arena:
            self._in_arena.pop().move_out()

    def _stop_waiting_for_memory(self) -> None:
        for array in self._deferred:
            array.is_deferred = False

    def _stop_waiting_for_kernels(self) -> set[Any]:
        for unit in self._waiting:
            unit.awaits_plan_ = False
        return set(self._waiting)


def accesses_of(unit: Any) -> Accesses | None:
    """Return the buffers that `unit` reads and writes, or None if it does not declare them."""
    if not callable(getattr(unit, "accesses", None)) or getattr(unit, "force_numpy", False):
        return None
    return unit.accesses()


class _Graph:
    """The units of a pass and the buffers between them, with the names that they have in a plan."""

    def __init__(self, order: Sequence[Unit]) -> None:
        used_names: set[str] = set()
        self.unit_names: dict[Any, str] = {unit: _claim_name(unit.name, used_names) for unit in order}
        #: What each unit reads and writes before it is fused, for the units that declare it.
        self.accesses: dict[Any, Accesses] = {
            unit: access for unit in order if (access := accesses_of(unit)) is not None
        }
        #: The Arrays that each of the other units can reach.
        self.reachable = {
            unit: list(_arrays_reachable_from(unit)) for unit in order if unit not in self.accesses
        }
        self.buffer_names: dict[Array, str] = {}
        #: How an error message refers to each buffer.
        self.descriptions: dict[Array, str] = {}
        #: The views of each buffer that units read or write. The inner dict serves as an ordered set.
        self.views: dict[Array, dict[Array, None]] = defaultdict(dict)
        for unit, access in self.accesses.items():
            for array in filter(None, (*access.reads, *access.writes)):
                if array.owner is not None:
                    self.views[array.root][array] = None
                if array.root not in self.buffer_names:
                    attribute = _attribute_holding(unit, array)
                    self.buffer_names[array.root] = _claim_name(
                        f"{self.unit_names[unit]}.{attribute}", used_names
                    )
                    self.descriptions[array.root] = f"{attribute!r} of {unit}"

    def step_of(self, run: _UnitStep) -> Step:
        """Return `run` with names in place of its unit and buffers."""
        name = self.unit_names[run.unit]
        if run.access is None:
            return Step(
                name, run.unit.step_phase, self._names_of(self.reachable[run.unit]), is_declared=False
            )
        reads, writes = self._names_of(run.access.reads), self._names_of(run.access.writes)
        phase = "backward" if run.recomputes else run.unit.step_phase
        return Step(name, phase, reads, writes, recomputes=run.recomputes)

    def fused_of(self, choice: BufferFusion) -> Fused:
        """Return `choice` with names in place of its buffer and units."""
        readers = tuple(self.unit_names[reader] for reader in choice.readers)
        return Fused(choice.kind, self.buffer_names[choice.array], self.unit_names[choice.writer], readers)

    def _names_of(self, arrays: Iterable[Array]) -> tuple[str, ...]:
        roots = dict.fromkeys(array.root for array in arrays)
        return tuple(self.buffer_names[root] for root in roots if root in self.buffer_names)


def _with_recomputation(runs: list[_UnitStep], unpinned: Collection[Array]) -> list[_UnitStep]:
    """Add a second run of each cheap layer whose output only one costly gradient unit still needs.

    That output then takes no memory from its last use in the forward pass until the backward pass reaches it.
    """
    backward_readers: dict[Array, list[Any]] = defaultdict(list)
    for unit, access, _ in runs:
        if access is not None and unit.step_phase == "backward":
            for array in dict.fromkeys(array.root for array in access.reads):
                backward_readers[array].append(unit)
    reruns_before: dict[Any, list[_UnitStep]] = defaultdict(list)
    recomputed: set[Array] = set()
    for layer, access, _ in runs:
        if access is None or getattr(layer, "recompute", None) is None:
            continue
        output, sources = layer.output, [array.root for array in access.reads]
        if output not in unpinned or output.lengths or len(backward_readers[output]) != 1:
            continue
        # Nothing is gained unless the backward pass keeps the layer's inputs anyway.
        if not all(backward_readers[source] and source not in recomputed for source in sources):
            continue
        (gradient,) = backward_readers[output]
        launch_bytes = _GPU_LAUNCH_BYTES if getattr(gradient.device, "profile", None) == "gpu" else 0
        operations, _ = gradient.work()
        if operations >= _OPERATIONS_PER_RECOMPUTED_BYTE * (output.nbytes + launch_bytes):
            reruns_before[gradient].append(_UnitStep(layer, access, recomputes=True))
            recomputed.add(output)
    return [each for run in runs for each in (*reruns_before[run.unit], run)]


def _live_ranges(runs: Sequence[_UnitStep]) -> dict[Array, list[range]]:
    """Return the steps in which each buffer is needed: a range for each time that it is written."""
    live: dict[Array, list[range]] = {}
    for step, (_, access, recomputes) in enumerate(runs):
        if access is None:
            continue
        for array in (*access.reads, *access.writes):
            ranges = live.setdefault(array.root, [range(step, step)])
            if recomputes and array in access.writes:
                ranges.append(range(step, step))
            ranges[-1] = range(ranges[-1].start, step + 1)
    return live


def _choose_in_place(
    runs: Sequence[_UnitStep], live: Mapping[Array, list[range]], fusions: FusionTable
) -> dict[Array, Array]:
    """Map each result to the input that it overwrites in place. That memory is in the cache already."""
    spans = {array: ranges[0] for array, ranges in live.items() if len(ranges) == 1}
    result_over: dict[Array, Array] = {}  # For each overwritten input, the result that takes its place.
    for step, (unit, access, recomputes) in enumerate(runs):
        if access is None or recomputes:
            continue
        for result in dict.fromkeys(access.writes):
            if result not in spans or spans[result].start != step:
                continue
            inputs = (x for x in fusions.in_place_inputs(unit, result) if x in spans and x not in result_over)
            if read_last_here := [x for x in inputs if spans[x].stop == step + 1]:
                newest = max(read_last_here, key=lambda x: spans[x].start)
                result_over[newest] = result
    return {result: overwritten for overwritten, result in result_over.items()}


def _lay_out_buffers(
    live: Mapping[Array, list[range]], overwritten: Mapping[Array, Array], device: Device
) -> tuple[tuple[int, ...], dict[Array, tuple[int, int]]]:
    """Return the sizes of the arena's blocks, and the block and offset of each buffer."""
    # Buffers that overwrite each other in place form a chain, which gets a single place in the arena.
    chains: dict[Array, list[Array]] = {}
    first_of: dict[Array, Array] = {}
    for array in live:
        first = first_of[array] = first_of[overwritten[array]] if array in overwritten else array
        chains.setdefault(first, []).append(array)
    requests = [
        Request(first.size, first.dtype, [steps for array in chain for steps in live[array]])
        for first, chain in chains.items()
    ]
    blocks, locations = lay_out(requests, device)
    return blocks, {
        x: location for chain, location in zip(chains.values(), locations, strict=True) for x in chain
    }


def _link_recomputations(steps: Sequence[Step], units: Mapping[str, Any]) -> list[Unit]:
    """Return the unit of each step. For a recomputation, link a new unit in before its gradient unit."""
    order = []
    for number, step in enumerate(steps):
        unit = units[step.unit]
        if step.recomputes:
            gradient = next(units[later.unit] for later in steps[number:] if not later.recomputes)
            unit = Recompute(gradient.workflow, name=f"recompute_{unit.name}", layer=unit)
            unit.link_from(*gradient.links_from).gate_skip = gradient.gate_skip
            gradient.unlink_before().link_from(unit)
            unit.initialize()
        order.append(unit)
    return order


def _arrays_reachable_from(unit: Unit) -> Iterator[Array]:
    """Yield the Arrays among the unit's attributes and data links, also those in lists."""
    for value in (*vars(unit).values(), *(getattr(unit, name, None) for name in unit.data_links)):
        items = value if isinstance(value, list | tuple) else [value]
        yield from (item for item in items if isinstance(item, Array))


def _attribute_holding(unit: Unit, array: Array) -> str:
    """Return the name under which `unit` holds `array`."""
    names = (name for name in (*unit.data_links, *vars(unit)) if getattr(unit, name, None) is array)
    return next(names, "buffer").strip("_")


def _claim_name(name: str, used_names: set[str]) -> str:
    """Return `name`, or ``name#2`` and so on if it is among the `used_names`, and add it there."""
    unique, number = name, 1
    while unique in used_names:
        number += 1
        unique = f"{name}#{number}"
    used_names.add(unique)
    return unique
