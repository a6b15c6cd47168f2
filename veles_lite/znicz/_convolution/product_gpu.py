"""Cuts an index map into the jobs of ``ocl/product_gpu.cl``."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from veles_lite.kernels import Kernel
from veles_lite.znicz._convolution.index_maps import IndexMap, within
from veles_lite.znicz._convolution.stages import Choice, Task

_DEPTH = 16


class _Job(NamedTuple):
    """The twin of ``Job``."""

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


def build(task: Task, product: IndexMap, choice: Choice) -> Callable[..., None]:
    """A function of A, B, the bias, the addend and C. The columns of B have to be adjacent."""
    defines = choice.block_defines | task.activation.defines | {"ROWS_ADJACENT": product.has_adjacent_rows}
    kernel, choice = _kernel(task, defines, choice)
    tiles = list(_tiles(task, product, choice))
    lengths = list(map(len, tiles)) * product.repeats
    kernel.over([len(lengths) * choice.side**2], [choice.side**2])
    distances = dict(zip(("a_base", "b_base", "c_base"), product.distances, strict=True))
    moves = np.outer(range(product.repeats), [distances.get(field, 0) for field in _Job._fields])
    jobs = np.array([job for tile in tiles for job in tile]) + moves[:, None]
    tables = product.rows.array(), product.steps.array(), jobs, np.cumsum([0, *lengths])
    return kernel.bind_last(*map(task.table, tables))


def _kernel(task: Task, defines: dict[str, int], choice: Choice) -> tuple[Kernel, Choice]:
    """A kernel's own limit is known only once it is built; the side does not change the order of sums."""
    while True:
        if choice.side**2 <= task.device.handle.max_work_group_size:
            kernel = task.kernel("product_gpu", defines | {"SIDE": choice.side, "DEPTH": _DEPTH})
            if choice.side**2 <= kernel.max_group_size:
                return kernel, choice
        choice = choice.changed(side=choice.side // 2)


def _tiles(task: Task, product: IndexMap, choice: Choice) -> Iterator[list[_Job]]:
    """For each tile of each split of C, the jobs that add up to it."""
    rows, columns = choice.side * choice.rows, choice.side * choice.columns
    part_size = task.geometry.filters * task.geometry.depth
    for (split, part), block in itertools.product(enumerate(product.parts(choice.splits)), product.blocks):
        runs = within(block.steps, part) or [range(0)]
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
                    c_base=block.c_base + split * part_size,
                    bias_base=block.group * product.columns,
                )
                for run in runs
            ]
