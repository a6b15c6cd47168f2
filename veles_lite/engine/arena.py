"""Arrays that take turns in one memory, each for the part of a step in which it is needed."""

from __future__ import annotations

import bisect
import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from veles_lite.backends import Device
from veles_lite.error import ConfigError
from veles_lite.memory import MAX_ELEMENTS, Array, _View, _zeroed, aligned_zeros, view_step
from veles_lite.support.heap import release_free_memory

_WORTH_RELEASING = 32 << 20


@dataclasses.dataclass(eq=False)
class Tenant:
    """An Array, the views of it, and the `spans` of a step in which it holds something, by units' places."""

    array: Array
    label: str
    spans: list[range]
    views: list[Array] = dataclasses.field(default_factory=list)
    #: One that is written over this one, place by place, by the last unit that reads this one.
    heir: Tenant | None = None

    @property
    def line(self) -> list[Tenant]:
        """Itself and its heirs."""
        line = [self]
        while line[-1].heir is not None:
            line.append(line[-1].heir)
        return line

    @property
    def places(self) -> int:
        """A bit for each place in its spans, and in those of its heirs."""
        spans = (span for tenant in self.line for span in tenant.spans)
        return functools.reduce(operator.or_, ((1 << x.stop) - (1 << x.start) for x in spans), 0)


class Arena:
    """Moves `tenants` into as little memory as their spans allow. They keep their identity, so links hold."""

    def __init__(self, tenants: Sequence[Tenant], order: Sequence[object], device: Device) -> None:
        self.tenants, self.places = list(tenants), {id(unit): place for place, unit in enumerate(order)}
        #: Whether a unit that was planned for is running. Anybody else would read another value's numbers.
        self.is_open = False
        self.blocks: list[Array] = []
        heirs = {tenant.heir for tenant in tenants}
        waiting = sorted((t for t in tenants if t not in heirs), key=lambda tenant: -tenant.array.size)
        while waiting:
            dtype = waiting[0].array.dtype
            room = min(MAX_ELEMENTS, (device.max_allocation or 8 * MAX_ELEMENTS) // dtype.itemsize)
            alike = [tenant for tenant in waiting if tenant.array.dtype == dtype]
            offsets = _first_fit(alike, room, view_step(dtype, device))
            block = Array(aligned_zeros(max(at + t.array.size for t, at in offsets.items()), dtype), True)
            block.initialize(device)
            for tenant, offset in [(each, at) for first, at in offsets.items() for each in first.line]:
                for array in (*tenant.views, tenant.array):
                    self._move_in(array, tenant, block, offset + getattr(array, "_offset", 0))
            self.blocks.append(block)
            waiting = [tenant for tenant in waiting if tenant not in offsets]
        if sum(block.nbytes for block in self.blocks) >= _WORTH_RELEASING:
            release_free_memory()  # The tenants' own, before the blocks are first written.

    def dissolve(self) -> None:
        """Leave each tenant an empty Array again."""
        for array in (array for tenant in self.tenants for array in (tenant.array, *tenant.views)):
            vars(array).clear()
            array.__class__ = Array
            Array.__init__(array, shallow_pickle=True)

    def _move_in(self, array: Any, tenant: Tenant, block: Array, offset: int) -> None:
        shape, axes, lengths = array.shape, array.axes, array.lengths
        vars(array).clear()
        array.__class__ = Transient
        _View.__init__(array, block, shape, offset)
        array.axes, array.lengths, array.arena, array.tenant = axes, lengths, self, tenant


class Transient(_View):
    """An Array in an `Arena`."""

    arena: Arena
    tenant: Tenant

    @property
    def mem(self) -> np.ndarray:
        self._require_open()
        return self._cut(self.owner.mem)

    @mem.setter
    def mem(self, value: np.ndarray | None) -> None:
        self._require_open()
        _View.mem.fset(self, value)  # type: ignore[attr-defined]

    @property
    def devmem(self) -> Any:
        self._require_open()
        return super().devmem

    def is_held_at(self, unit: object) -> bool:
        return any(self.arena.places.get(id(unit)) in span for span in self.tenant.spans)

    def unguarded(self) -> Array:
        """For a unit that it `is_held_at`."""
        return self.owner.view(self.shape, self._offset)

    def __reduce__(self) -> tuple[Any, ...]:
        return _zeroed, (self.shape, self.dtype)

    def _require_open(self) -> None:
        if not self.arena.is_open:
            raise ConfigError(
                f"{self.tenant.label} was not kept: its memory serves other arrays too. Give the workflow "
                'keep="all" or keep=[the layer\'s name], or link a unit to the array before initializing.'
            )


def _first_fit(tenants: list[Tenant], room: int, step: int) -> dict[Tenant, int]:
    """The lowest multiple of `step` at which each is in nobody's way, if it ends within `room` there."""
    offsets: dict[Tenant, int] = {}
    taken: list[tuple[int, int, int]] = []  # Start, end and places, the lowest first.
    for tenant in tenants:
        offset, size, places = 0, tenant.array.size, tenant.places
        for start, end, others in taken:
            if places & others:
                if offset + size <= start:
                    break
                offset = max(offset, end)
        if offset + size <= room or not offsets:
            offsets[tenant] = offset
            bisect.insort(taken, (offset, -(-(offset + size) // step) * step, places))
    return offsets
