"""Cuts an index map into the jobs of ``ocl/product_cpu.cl`` or ``ocl/product_gpu.cl``."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from veles_lite.kernels import Kernel
from veles_lite.znicz._convolution.index_maps import Block, IndexMap
from veles_lite.znicz._convolution.stages import Choice, Task, panel_edges

_MOST_JOB_ROWS = 96
_TASKS_PER_CORE = 8
_LEAST_TASK_STEPS = 512  # of a register block: less does not repay waking another thread
_STEPS_PER_BLOCK = 8  # what starting and storing a block costs, in steps
_CACHED_B_BYTES = 512 * 1024
_GPU_DEPTH = 16


class _Job(NamedTuple):
    """The twin of ``Job`` in ``ocl/product_job.cl``."""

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
    starts: bool
    finishes: bool


class Packing(NamedTuple):
    """How far apart the steps, the panels and the groups of a packed B are."""

    step: int
    panel: int
    group: int


def column_edges(task: Task, columns: int, choice: Choice) -> list[int]:
    if task.device.profile == "cpu":
        return panel_edges(columns, choice.width, choice.columns)
    return [*range(0, columns, choice.side * choice.columns), columns]


def build_product(task: Task, product: IndexMap, choice: Choice, packing: Packing | None = None) -> Kernel:
    """The kernel, to be called with A, B, the bias or None, and C, which has a part for each split."""
    defines = choice.block_defines | task.activation.defines
    if task.device.profile == "cpu":
        kernel = task.kernel("product_cpu", defines | task.hot_defines)
        tasks, group = _cpu_tasks(task, product, choice, packing), 1
    else:
        kernel, choice = _gpu_kernel(task, defines | {"ROWS_ADJACENT": product.has_adjacent_rows}, choice)
        tasks, group = list(_tiles(task, product, choice, packing, choice.side * choice.rows)), choice.side**2
    lengths = list(map(len, tasks)) * product.repeats
    kernel.over([len(lengths) * group], [group])
    jobs = _repeated([job for jobs in tasks for job in jobs], product)
    tables = product.rows.array(), product.steps.array(), jobs, np.cumsum([0, *lengths])
    flags = [packing is not None] if task.device.profile == "cpu" else []
    return kernel.bind_last(*map(task.table, tables), *flags)


def _repeated(jobs: list[_Job], product: IndexMap) -> np.ndarray:
    distances = dict(zip(("a_base", "b_base", "c_base"), product.distances, strict=True))
    moves = np.outer(range(product.repeats), [distances.get(field, 0) for field in _Job._fields])
    return np.array(jobs) + moves[:, None]


def _gpu_kernel(task: Task, defines: dict[str, int], choice: Choice) -> tuple[Kernel, Choice]:
    """A kernel's own limit is known only once it is built; the side does not change the order of sums."""
    while True:
        if choice.side**2 <= task.device.handle.max_work_group_size:
            kernel = task.kernel("product_gpu", defines | {"SIDE": choice.side, "DEPTH": _GPU_DEPTH})
            if choice.side**2 <= kernel.max_group_size:
                return kernel, choice
        choice = choice.changed(side=choice.side // 2)


def _tiles(
    task: Task, product: IndexMap, choice: Choice, packing: Packing | None, rows: int, by_panel: bool = False
) -> Iterator[list[_Job]]:
    """For each tile of each split of C, the jobs that add up to it."""
    panels = list(enumerate(itertools.pairwise(column_edges(task, product.columns, choice))))
    cuts = [product.steps.length * index // choice.splits for index in range(choice.splits + 1)]
    part_size = task.geometry.filters * task.geometry.depth
    for split, (start, stop) in enumerate(itertools.pairwise(cuts)):
        bands = [
            (block, first, runs)
            for block in product.blocks
            for runs in [_runs(block, start, stop, choice.chunk)]
            for first in block.rows[::rows]
        ]
        pairs = ((b, p) for p in panels for b in bands) if by_panel else itertools.product(bands, panels)
        for (block, first, runs), (panel, (first_column, end_column)) in pairs:
            b_base = block.b_base if packing is None else block.group * packing.group + panel * packing.panel
            yield [
                _Job(
                    first_row=first,
                    end_row=min(first + rows, block.rows.stop),
                    first_step=first_step,
                    end_step=end_step,
                    first_column=first_column,
                    end_column=end_column,
                    a_base=block.a_base,
                    b_base=b_base,
                    c_base=block.c_base + split * part_size,
                    bias_base=block.group * product.columns,
                    starts=index == 0,
                    finishes=index == len(runs) - 1,
                )
                for index, (first_step, end_step) in enumerate(runs)
            ]


def _runs(block: Block, start: int, stop: int, chunk: int) -> Sequence[tuple[int, int]]:
    """The block's steps between `start` and `stop`, in even runs of at most `chunk`; at least one run."""
    runs: list[tuple[int, int]] = []
    for steps in block.steps:
        first = max(steps.start, start)
        length = min(steps.stop, stop) - first
        if length > 0:
            count = -(-length // chunk)
            runs += itertools.pairwise(first + length * index // count for index in range(count + 1))
    return runs or [(0, 0)]


def _cpu_tasks(task: Task, product: IndexMap, choice: Choice, packing: Packing | None) -> list[list[_Job]]:
    """Tiles gathered into tasks of even cost: several for each core, so that a slow core is made up for."""
    g, cores = task.geometry, task.device.cores
    panels = len(column_edges(task, product.columns, choice)) - 1
    all_rows = sum(len(block.rows) for block in product.blocks) * panels * choice.splits * product.repeats
    rows = -(-min(_MOST_JOB_ROWS, -(-all_rows // (2 * cores))) // choice.rows) * choice.rows
    # Whichever operand is too large for the cache is the one to walk through only once.
    b_bytes = g.group_filters * g.depth * task.dtype.itemsize
    by_panel = not product.sums_over_pixels and b_bytes > _CACHED_B_BYTES
    tiles = list(_tiles(task, product, choice, packing, rows, by_panel))

    def cost(job: _Job) -> int:
        blocks = -(-(job.end_row - job.first_row) // choice.rows)
        return blocks * (job.end_step - job.first_step + _STEPS_PER_BLOCK)

    costs = np.array([sum(map(cost, tile)) for tile in tiles])
    count = max(1, min(-(-cores * _TASKS_PER_CORE // product.repeats), int(costs.sum()) // _LEAST_TASK_STEPS))
    if product.sums_over_pixels and choice.splits >= cores:
        count = choice.splits
    tasks: list[list[_Job]] = [[] for _ in range(count)]
    for tile, middle in zip(tiles, costs.cumsum() - costs / 2, strict=True):
        tasks[int(middle * count / costs.sum())] += tile
    if product.sums_over_pixels:  # All taps use a run of pixels while it is in cache.
        tasks = [sorted(jobs, key=lambda job: job.first_step) for jobs in tasks]
    return [jobs for jobs in tasks if jobs]
