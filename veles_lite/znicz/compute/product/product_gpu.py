"""Cuts an index map into the jobs of ``product_gpu.cl``.

A work-group computes one *tile* of C. The tile has a *job* for each run of steps that it sums over.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from veles_lite.kernels import Kernel
from veles_lite.support.arithmetic import ceil_div, round_up
from veles_lite.znicz.compute.product.index_maps import IndexMap
from veles_lite.znicz.compute.product.spec import Choice, Launcher, PassSpec

#: The number of values in a GPU's vector load.
_QUAD = 4
#: Sums are cut at multiples of this, so that their order does not depend on the depth of a slice.
_GRAIN = 16


class _Job(NamedTuple):
    """The fields of the kernel's struct ``Job``, in the same order."""

    first_row: int
    end_row: int
    first_step: int
    end_step: int
    first_column: int
    end_column: int
    a_base: int
    b_base: int
    c_base: int
    bias_base: int
    #: How many slices of steps pass through local memory, over all jobs of the tile.
    slices: int


def build(spec: PassSpec, product: IndexMap, choice: Choice) -> Launcher:
    """Return a function of A, B, the bias, the addend and C that launches the product."""
    kernel, choice = _build_kernel(spec, product, choice)
    tiles = list(_tiles(spec, product, choice))
    job_counts = list(map(len, tiles)) * product.repeats
    kernel.over([len(job_counts) * choice.side**2], [choice.side**2])
    # Each repeat has a copy of all jobs, in which only the three bases have moved on.
    strides = dict(zip(("a_base", "b_base", "c_base"), product.repeat_strides, strict=True))
    shifts = np.outer(range(product.repeats), [strides.get(field, 0) for field in _Job._fields])
    jobs = np.array([job for tile in tiles for job in tile]) + shifts[:, None]
    tables = product.rows.array(), product.steps.array(), jobs, np.cumsum([0, *job_counts])
    return kernel.bind_last(*map(spec.table, tables), product.column_stride)


def defines(product: IndexMap, choice: Choice) -> dict[str, Any]:
    """Return the kernel's macros: the tile's shape, and the vector loads that the offsets allow."""
    rows, steps, blocks = product.rows.array(), product.steps.array(), product.blocks
    row_runs, step_runs = {b.rows for b in blocks}, {run for b in blocks for run in b.steps}
    # These are all the offsets of which an address in A, B or C is a sum, in contiguous runs of the tables.
    a_rows, c_rows = ([rows[run.start : run.stop, side] for run in row_runs] for side in (0, 1))
    a_steps, b_steps = ([steps[run.start : run.stop, side] for run in step_runs] for side in (0, 1))
    a_bases, b_bases, c_bases = (
        [np.array([stride, *(getattr(block, name) for block in blocks)])]
        for name, stride in zip(("a_base", "b_base", "c_base"), product.repeat_strides, strict=True)
    )
    # An operand is loaded along whichever lie side by side in memory: its steps, or its rows or columns.
    a_by_steps, b_by_steps = not product.has_adjacent_rows, product.column_stride != 1
    columns = [np.arange(product.columns) * product.column_stride]
    a_along, a_across = (a_steps, a_rows) if a_by_steps else (a_rows, a_steps)
    b_along, b_across = (b_steps, columns) if b_by_steps else (columns, b_steps)
    fits_vectors = min(choice.chunk, choice.side * min(choice.rows, choice.columns)) >= _QUAD
    return choice.block_defines | {
        "SIDE": choice.side,
        "DEPTH": choice.chunk,
        "A_BY_STEPS": a_by_steps,
        "B_BY_STEPS": b_by_steps,
        "A_WIDTH": _access_width(a_along, a_across + a_bases) if fits_vectors else 1,
        "B_WIDTH": _access_width(b_along, b_across + b_bases) if fits_vectors else 1,
        "WIDTH": _access_width([np.arange(product.columns)], c_rows + c_bases)
        if choice.columns >= _QUAD
        else 1,
    }


def _access_width(along: list[np.ndarray], across: list[np.ndarray]) -> int:
    """Return 4 if an operand can be accessed in aligned vectors, and otherwise 1.

    An address is the sum of one offset `along` the vectors and of some offsets `across` them.
    """
    if any(len(offsets) % _QUAD for offsets in along) or any((offsets % _QUAD).any() for offsets in across):
        return 1
    # Each group of four offsets must count up from a multiple of four.
    quads = (offsets.reshape(-1, _QUAD) for offsets in along)
    return _QUAD if all((q == q[:, :1] // _QUAD * _QUAD + range(_QUAD)).all() for q in quads) else 1


def _build_kernel(spec: PassSpec, product: IndexMap, choice: Choice) -> tuple[Kernel, Choice]:
    """Build the kernel, with a smaller work-group if the chosen one is too large for it.

    A kernel's own limit is known only once it is built. A smaller tile does not change the order of sums.
    """
    while True:
        if choice.side**2 <= spec.device.max_group_size:
            kernel = spec.kernel("product_gpu", defines(product, choice) | spec.activation.defines)
            if choice.side**2 <= kernel.max_group_size:
                return kernel, choice
        side = choice.side // 2
        choice = choice.changed(side=side, chunk=min(choice.chunk, side**2))


def _split_runs(runs: list[range], count: int) -> Iterator[list[range]]:
    """Divide the steps of `runs` evenly among `count` partial sums, and yield the runs of each."""
    # The runs are laid end to end, each rounded up to whole grains, and that line is cut evenly.
    starts = [0, *itertools.accumulate(round_up(len(run), _GRAIN) for run in runs)]
    cuts = (starts[-1] // _GRAIN * index // count * _GRAIN for index in range(count + 1))
    for first, end in itertools.pairwise(cuts):
        pieces = (run[max(0, first - at) : max(0, end - at)] for run, at in zip(runs, starts, strict=False))
        yield list(filter(None, pieces))


def _tiles(spec: PassSpec, product: IndexMap, choice: Choice) -> Iterator[list[_Job]]:
    """Yield the jobs of each tile of C, for each partial sum in turn."""
    rows, columns = choice.side * choice.rows, choice.side * choice.columns
    split_runs = [list(_split_runs(block.steps, choice.splits)) for block in product.blocks]
    for split, (block, runs_by_split) in itertools.product(
        range(choice.splits), zip(product.blocks, split_runs, strict=True)
    ):
        runs = runs_by_split[split]
        slices = sum(ceil_div(len(run), choice.chunk) for run in runs)
        for row, column in itertools.product(block.rows[::rows], range(0, product.columns, columns)):
            yield [
                _Job(
                    first_row=row,
                    end_row=min(row + rows, block.rows.stop),
                    first_step=run.start,
                    end_step=run.stop,
                    first_column=column,
                    end_column=min(column + columns, product.columns),
                    a_base=block.a_base,
                    b_base=block.b_base,
                    c_base=block.c_base + split * math.prod(spec.result_shape),
                    bias_base=block.group * product.columns,
                    slices=slices,
                )
                for run in runs
                or [range(0)]  # A tile with nothing to sum still needs a job, to store itself.
            ]
