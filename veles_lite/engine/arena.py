"""The arena: the memory that a plan's buffers share.

A step is one unit's run within a pass through the net. A buffer is live from the step that writes it to the
last step that reads it, and buffers that are never live together may overlap. ``net/planner.py`` works out
the live ranges, and this module assigns the offsets and allocates the memory.
"""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from veles_lite.backends import Device
from veles_lite.error import ConfigError
from veles_lite.memory import MAX_ELEMENTS, Array, aligned_zeros, view_alignment
from veles_lite.support.arithmetic import round_up
from veles_lite.support.process import release_free_memory

#: Buffers have host memory of their own until they move into the arena. If the arena is at least this large,
#: that freed memory is handed back to the operating system.
_BYTES_WORTH_RELEASING = 32 << 20


class Request(NamedTuple):
    """A buffer of `size` elements of `dtype`, which is needed during the `live` ranges of steps."""

    size: int
    dtype: np.dtype
    live: Sequence[range]


def lay_out(requests: Sequence[Request], device: Device) -> tuple[tuple[int, ...], list[tuple[int, int]]]:
    """Return the size of each block, and the block and offset of each request, all in bytes.

    Requests that are never live together may overlap. The largest are placed first. A block holds one dtype,
    and is no larger than what the device can allocate and a kernel can index.
    """
    blocks: list[int] = []
    locations: dict[int, tuple[int, int]] = {}
    waiting = sorted(range(len(requests)), key=lambda index: -requests[index].size)
    while waiting:
        dtype = requests[waiting[0]].dtype
        capacity = MAX_ELEMENTS
        if device.max_allocation is not None:
            capacity = min(capacity, device.max_allocation // dtype.itemsize)
        same_dtype = {index: requests[index] for index in waiting if requests[index].dtype == dtype}
        offsets = _first_fit(same_dtype, capacity, view_alignment(dtype, device))
        locations |= {index: (len(blocks), offset * dtype.itemsize) for index, offset in offsets.items()}
        block_size = max(offset + requests[index].size for index, offset in offsets.items())
        blocks.append(block_size * dtype.itemsize)
        waiting = [index for index in waiting if index not in offsets]
    return tuple(blocks), [locations[index] for index in range(len(requests))]


def _first_fit(requests: dict[int, Request], capacity: int, alignment: int) -> dict[int, int]:
    """Return the lowest free offset of each request, in elements. Leave out any that pass `capacity`."""
    offsets: dict[int, int] = {}
    placed: list[tuple[int, int, int]] = []  # The start, end and steps of each placed request, lowest first.
    for index, (size, _, live) in requests.items():
        offset, steps = 0, _bit_mask(live)
        for start, end, other_steps in placed:
            if steps & other_steps:
                if offset + size <= start:
                    break
                offset = max(offset, end)
        # The first request is placed even if it is too large, so that `lay_out` always makes progress.
        if offset + size <= capacity or not offsets:
            offsets[index] = offset
            bisect.insort(placed, (offset, round_up(offset + size, alignment), steps))
    return offsets


def _bit_mask(live: Sequence[range]) -> int:
    """Return a number with one bit set for each step, which makes the test for an overlap one operation."""
    mask = 0
    for steps in live:
        mask |= (1 << steps.stop) - (1 << steps.start)
    return mask


class Arena:
    """The blocks of memory for a pass whose steps are run by the units in `order`."""

    def __init__(self, order: Sequence[object], device: Device) -> None:
        #: The number of each unit's step, by the unit's ``id``.
        self.steps = {id(unit): step for step, unit in enumerate(order)}
        #: Whether one of the arena's units is running. Only then may its buffers be accessed.
        self.is_open = False
        self.blocks: dict[int, Array] = {}
        self._device = device

    def block(self, number: int, nbytes: int, dtype: np.dtype) -> Array:
        """Return the block with this number, which is allocated when it is first asked for."""
        if number not in self.blocks:
            self.blocks[number] = Array(aligned_zeros(nbytes // dtype.itemsize, dtype), shallow_pickle=True)
            self.blocks[number].initialize(self._device)
        return self.blocks[number]

    def release_former_memory(self) -> None:
        """Hand the memory that the buffers had before the arena back to the system, before the first pass."""
        if sum(block.nbytes for block in self.blocks.values()) >= _BYTES_WORTH_RELEASING:
            release_free_memory()


class Lease(NamedTuple):
    """A buffer's right to its memory in the `arena`, which holds only during the `live` ranges of steps."""

    arena: Arena
    #: How an error message refers to the buffer.
    description: str
    live: Sequence[range]

    def is_live_at(self, unit: object) -> bool:
        """Whether the buffer's memory holds its own values while `unit` runs."""
        return any(self.arena.steps.get(id(unit)) in steps for steps in self.live)

    def require_access(self) -> None:
        """Raise `ConfigError` unless one of the units that were planned is running."""
        if not self.arena.is_open:
            raise ConfigError(
                f"{self.description} was not kept: its memory serves other arrays too. Give the workflow "
                'keep="all" or keep=[the layer\'s name], or link a unit to the array before initializing.'
            )
