"""Rates the tiles and splits of a GPU's product, so that the one chosen fills the card.

Costs are in multiply-adds of one compute unit. They are estimates, which ``veles-lite tune`` replaces by
timing.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator

from veles_lite.znicz.compute.product import index_maps
from veles_lite.znicz.compute.product.stages import Choice, Task

MOST_SPLITS = 512
#: The side of the work-group, and the rows and columns of a work-item.
_TILES = ((16, 8, 8), (16, 8, 4), (16, 4, 8), (16, 4, 4), (8, 8, 4), (8, 4, 4), (8, 2, 2))
#: The last loads a value for each multiply-add. It is for narrow products, and those with less work.
_LITTLE_WORK = 2**24
#: What a work-item's block may take of the registers, and a tile of the local memory that every GPU has.
_BLOCK_BYTES, _LOCAL_BYTES = 256, 32 * 1024
#: The fewest steps worth a split, and what starting and ending a tile costs in steps.
_LEAST_STEPS, _EDGE_STEPS = 128, 32
#: For a unit of 128 lanes: a launch takes the host 10 microseconds, and memory gives it 4 values in a cycle.
_LAUNCH_COST, _MEMORY_COST = 2_000_000, 32
#: With so few work-items, a unit spends half its time waiting for their loads.
_HALF_BUSY = 96


def rated(task: Task, shapes: Iterable[tuple[str, int, int, int, float]]) -> Iterator[tuple[float, Choice]]:
    """`shapes` give an algorithm; its blocks, with their rows and columns; and the steps of a row."""
    units, size, itemsize = task.device.group_slots, math.prod(task.result_shape), task.dtype.itemsize
    for algorithm, blocks, rows, columns, steps in shapes:
        classes = [(rows, steps)] if task.kind == "gradient" else _classes(task)
        most = max(1, min(int(steps) // _LEAST_STEPS, MOST_SPLITS))
        is_small = min(rows, columns) < 32 or blocks * rows * columns * steps < _LITTLE_WORK
        for side, down, across in _TILES if is_small else _TILES[:-1]:
            if down * across * itemsize > _BLOCK_BYTES:
                continue
            counts = [
                blocks * -(-own // (side * down)) * -(-columns // (side * across)) for own, _ in classes
            ]
            tiles = sum(counts)
            mean_steps = sum(count * own for count, (_, own) in zip(counts, classes, strict=True)) / tiles
            # The multiply-adds, the local loads, and a share of the global ones.
            step_cost = side**2 * (down * across + (down + across) * (1 + 16 / side))
            split_counts = sorted({max(1, min(most, turns * units // tiles)) for turns in (0, 1, 2, 4)})
            for splits, depth in itertools.product(split_counts, (8, 16)):
                if 2 * depth * (side * (down + across) + 8) * itemsize > _LOCAL_BYTES:
                    continue
                groups = -(-tiles * splits // units) + _HALF_BUSY / side**2
                cost = groups * step_cost * (mean_steps / splits + _EDGE_STEPS)
                if splits > 1 or algorithm == "thin":
                    cost += _LAUNCH_COST + _MEMORY_COST * 2 * splits * size / units
                # Deep slices spare barriers, and take registers that the largest block needs.
                cost *= 1 if depth == (8 if down * across > 32 else 16) else 1.05
                choice = Choice(algorithm, 1, down, across, depth, splits, side=side)
                yield cost * (1.2 if algorithm == "thin" else 1), choice


def _classes(task: Task) -> list[tuple[int, float]]:
    """The rows and steps of each class of pixels, since no tile spans two."""
    g, is_transposed = task.geometry, task.kind == "transposed"
    each = g.group_filters if is_transposed else g.group_channels
    return [(pixels, taps * each) for pixels, taps in index_maps.class_sizes(g, is_transposed)]
