"""Which values of a step are needed when, so that they can take turns in memory.

It is planned on the units, with the backward pass and the user's own among them: only then is every reader
known. So `defer` comes before they are initialized, and `share_memory` after.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from veles_lite.backends import Device
from veles_lite.engine.arena import Arena, Tenant
from veles_lite.memory import Array
from veles_lite.net.fusion import fuse, overwritable
from veles_lite.net.layer import Accesses
from veles_lite.support.origin import is_built_in
from veles_lite.units import Unit
from veles_lite.workflow import Workflow

#: A value is computed again for a gradient that does this many operations for each of its bytes.
_WORTH_REPEATING = 256
#: A large card moves so many bytes while the host makes one launch.
_GPU_LAUNCH_BYTES = 20_000_000


class Recompute(Unit):
    """Has a cheap layer write its output again, just before the one gradient that reads it."""

    view_group = "TRAINER"

    def __init__(self, workflow: Workflow | None, *, layer: Any, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.layer = layer

    def run(self) -> None:
        arena = self.layer.arena_
        arena.is_open = True
        try:
            self.layer.recompute()
        finally:
            arena.is_open = False

    def accesses(self) -> Accesses | None:
        return accesses_of(self.layer)


def defer(units: Iterable[Unit]) -> list[Array]:
    """Keep what `units` will write off the device, which may not have room for all of it at once."""
    units = list(units)
    for unit in units:
        vars(unit).pop("fusion_", None)
    traffics = filter(None, map(accesses_of, units))
    arrays = [x for reads, writes in traffics for x in writes if x.owner is None and x not in reads]
    for array in arrays:
        array.reset()
        array.is_deferred = True
    return arrays


def share_memory(
    order: list[Unit], deferred: Sequence[Array], kept: Iterable[Array], device: Device
) -> Arena:
    """`order` is a step's units. Of the `deferred` arrays, the `kept` ones get memory of their own."""
    kept = {_root(array) for unit in order for array in _pinned_by(unit)} | set(map(_root, kept))
    shared = {array for array in deferred if array and array not in kept}
    vanished = fuse({unit: traffic for unit in order if (traffic := accesses_of(unit))}, shared)
    order = _with_repeats(order, shared)
    tenants = {array: Tenant(array, _label(writer, array), []) for writer, array in vanished}
    for place, unit in enumerate(order):
        reads, writes = accesses_of(unit) or ((), ())
        for array in (array for array in (*reads, *writes) if _root(array) in shared):
            root = _root(array)
            tenant = tenants.setdefault(root, Tenant(root, _label(unit, root), [range(place, place)]))
            if isinstance(unit, Recompute) and array in writes:
                tenant.spans.append(range(place, place))
            tenant.spans[-1] = range(tenant.spans[-1].start, place + 1)
            if array is not root and array not in tenant.views:
                tenant.views.append(array)
    _name_heirs(order, tenants)
    for array in deferred:
        array.is_deferred = False
        array.initialize(None if array in tenants else device)
    arena = Arena(list(tenants.values()), order, device)
    for unit in filter(accesses_of, order):
        unit.arena_ = arena  # type: ignore[attr-defined]
    return arena


def _name_heirs(order: list[Unit], tenants: dict[Array, Tenant]) -> None:
    """A result that is written over a spent value finds its memory in the cache, and need not fetch it."""
    once = {array: tenant for array, tenant in tenants.items() if len(tenant.spans) == 1}
    for place, unit in enumerate(order):
        for array in dict.fromkeys((accesses_of(unit) or Accesses([], [])).writes):
            if array not in once or once[array].spans[0].start != place:
                continue
            sources = (once[x] for x in overwritable(unit, array) if x in once)
            if spent := [x for x in sources if x.spans[0].stop == place + 1 and x.heir is None]:
                max(spent, key=lambda tenant: tenant.spans[0].start).heir = once[array]


def _with_repeats(order: list[Unit], shared: Collection[Array]) -> list[Unit]:
    """Linked in where a value would wait through the forward pass for one costly gradient."""
    backward = [unit for unit in order if unit.view_group == "TRAINER"]
    readers: dict[Array, list[Any]] = defaultdict(list)
    for unit in backward:
        for array in dict.fromkeys(map(_root, (accesses_of(unit) or [()])[0])):
            readers[array].append(unit)
    order, repeated = list(order), set[Array]()
    for layer in [unit for unit in order if getattr(unit, "recompute", None) and accesses_of(unit)]:
        sources, output = accesses_of(layer).reads, layer.output  # type: ignore[union-attr, attr-defined]
        are_at_hand = all(readers[x] and x not in repeated for x in map(_root, sources))
        if output not in shared or len(readers[output]) != 1 or not are_at_hand or output.lengths:
            continue
        (gradient,) = readers[output]
        launch = _GPU_LAUNCH_BYTES if getattr(gradient.device, "profile", None) == "gpu" else 0
        if gradient.work()[0] >= _WORTH_REPEATING * (output.nbytes + launch):
            repeat = Recompute(gradient.workflow, name=f"repeat_{layer.name}", layer=layer)
            repeat.link_from(*gradient.links_from).gate_skip = gradient.gate_skip
            gradient.unlink_before().link_from(repeat)
            repeat.initialize()
            order.insert(order.index(gradient), repeat)
            repeated.add(output)
    return order


def accesses_of(unit: Any) -> Accesses | None:
    """None for a unit that may read anything that it can reach, at any time."""
    is_ours = is_built_in(type(unit)) and hasattr(unit, "accesses")
    traffic = unit.accesses() if is_ours and not getattr(unit, "force_numpy", False) else None
    return fusion.changed(traffic) if traffic and (fusion := getattr(unit, "fusion_", None)) else traffic


def _pinned_by(unit: Unit) -> Iterator[Array]:
    if accesses_of(unit) is None:
        for value in (*vars(unit).values(), *(getattr(unit, name, None) for name in unit.data_links)):
            items = value if isinstance(value, list | tuple) else [value]
            yield from (item for item in items if isinstance(item, Array))


def _root(array: Array) -> Array:
    return array if array.owner is None else array.owner


def _label(writer: Unit, array: Array) -> str:
    name = next((name for name, value in vars(writer).items() if value is array), "output")
    return f"{name.lstrip('_')!r} of {writer}"
