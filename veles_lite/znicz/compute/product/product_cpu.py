"""Cuts an index map into the jobs of ``ocl/product/product_cpu.cl``."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from veles_lite.kernels import Kernel
from veles_lite.memory import Array
from veles_lite.znicz.compute.product.index_maps import Block, IndexMap, joined, within
from veles_lite.znicz.compute.product.stages import Choice, Task, Watch, panel_edges

#: The rows that are multiplied by all panels of a tile in turn.
_BAND = 48
#: A tile of B, which shares the second-level cache with the next one and with two bands of A and C.
_TILE_BYTES = 256 * 1024
#: Where all of A is no larger than this, reading it again costs nothing.
_CACHED_A_BYTES = 256 * 1024
#: Steps of A that lie more bytes apart than this crowd into few sets of the cache, so are packed.
_MOST_A_STRIDE = 768
#: Packing has to be repaid, so for fewer panels than this the steps may lie further apart.
_FEW_PANELS, _MOST_A_STRIDE_FOR_FEW = 3, 2048
_TURN_ROWS = 384  # of each phase of a strided pass
_SLOT = 8  # the twin of ``SLOT``
_LEAST_TILE_COLUMNS = 64
_LEAST_TASK_COST = 12_000  # in vector multiply-adds: less does not repay waking another thread
_STEPS_PER_BLOCK = 8  # what starting and storing a block costs, in steps
_ROWS_PER_TILE = 12  # what fetching and packing a tile costs, in rows


class _Job(NamedTuple):
    """The twin of ``Job``."""

    first_row: int
    end_row: int
    first_step: int
    end_step: int
    first_panel: int
    end_panel: int
    first_run: int
    end_run: int
    a_base: int
    b_base: int
    c_base: int
    bias_base: int
    starts: bool
    finishes: bool
    tile_at: int = 0
    blocks_before: int = 0
    blocks: int = 0
    next_tile: int = 0


class _Sheet(NamedTuple):
    """Some columns of C that no other sheet adds to: the `blocks` that share a B, over some of its steps."""

    blocks: list[Block]  # from the fewest rows to the most
    panels: range
    chunks: list[range]

    def with_rows(self, start: float, stop: float, together: int) -> _Sheet:
        """With that share of each block's rows, which go `together`."""

        def share(rows: range) -> range:
            first, end = (round(-(-len(rows) // together) * part) * together for part in (start, stop))
            return rows[first:end]

        blocks = (block._replace(rows=share(block.rows)) for block in self.blocks)
        return self._replace(blocks=[block for block in blocks if block.rows])

    def in_turns(self, together: int) -> list[Block]:
        """The phases of a strided pass read the same A and write between each other, so they take turns."""
        turns = len(self.blocks[-2].rows) // _TURN_ROWS if len(self.blocks) > 1 else 0
        if turns < 2:
            return self.blocks
        return [x for i in range(turns) for x in self.with_rows(i / turns, (i + 1) / turns, together).blocks]


def build(task: Task, product: IndexMap, choice: Choice) -> Callable[..., None]:
    """A function of A, B, the bias, the addend and C."""
    plan = _Plan(task, product, choice)
    defines = choice.block_defines | task.activation.defines | task.hot_defines | {"BAND": plan.band}
    kernel = task.kernel("product_cpu", defines).over([len(plan.ends) - 1], [1])
    tables: list[Any] = [
        product.rows.array(),
        product.steps.array(),
        plan.jobs,
        plan.ends,
        plan.runs,
        plan.edges,
    ]
    room = task.scratch((plan.room,)) if task.keeps_filters else task.shared_scratch("tiles", plan.room)
    kernel.bind_last(
        *map(task.table, tables), room, product.column_stride, plan.a_run, plan.packed_rows, True
    )
    return _keeping_tiles(kernel) if task.keeps_filters else kernel


def _keeping_tiles(kernel: Kernel) -> Callable[..., None]:
    """Packs B only when it has changed."""
    watch, packs_b = Watch(), True

    def run(a: Array, b: Array, *others: Array | None) -> None:
        nonlocal packs_b
        if watch.has_changed(b) != packs_b:
            kernel.bind_last(packs_b := not packs_b)
        kernel(a, b, *others)

    return run


class _Plan:
    """The tables of a product. Each core gets one task, and an even share of the work."""

    def __init__(self, task: Task, product: IndexMap, choice: Choice) -> None:
        self._task, self._product, self._choice = task, product, choice
        self.band = _BAND // choice.rows * choice.rows
        self.edges = panel_edges(product.columns, choice.width, choice.columns)
        rows = len(product.blocks[0].rows)
        lies_across = product.has_adjacent_rows and product.rows.adjacent() == rows
        self.a_run = 0 if lies_across else product.steps.adjacent()
        first_steps = product.steps.array()[:2, 0]
        most_stride = _MOST_A_STRIDE_FOR_FEW if len(self.edges) - 1 < _FEW_PANELS else _MOST_A_STRIDE
        is_spread = np.ptp(first_steps) * task.dtype.itemsize > most_stride
        self.packed_rows = rows if lies_across and is_spread and rows >= _SLOT and not task.halves else 0
        self.jobs: list[_Job] = []
        self.runs = [(0, 0, 0)]  # OpenCL has no empty buffers.
        self.ends, self.room = [0], 0
        self._depth, self._tile_panels = self._tile_shape()
        tasks = self._shared_out(list(self._sheets()))
        if self.packed_rows:  # The steps of a packed band.
            self._band_steps = product.steps.add(np.arange(self._depth) * _SLOT, np.zeros(self._depth))
        for sheets in tasks:
            self._add_task(sheets)

    def _tile_shape(self) -> tuple[int, list[int]]:
        """The most steps in a tile, and where the tiles' panels begin."""
        task, product, choice = self._task, self._product, self._choice
        panels, panel = len(self.edges) - 1, choice.columns * choice.width
        steps = -(-product.steps.length // choice.splits)
        is_one_tile = (
            steps <= 2 * choice.chunk and steps * product.columns * task.dtype.itemsize <= _TILE_BYTES
        )
        most = steps if is_one_tile else min(steps, choice.chunk)
        depth = -(-steps // -(-steps // most))
        rows = sum(len(block.rows) for block in product.blocks if block.b_base == product.blocks[0].b_base)
        columns = _TILE_BYTES // task.dtype.itemsize // depth
        if rows * steps * task.dtype.itemsize <= _CACHED_A_BYTES and not product.sums_over_pixels:
            columns = min(columns, max(_LEAST_TILE_COLUMNS, rows))
        count = -(-panels // max(1, columns // panel))
        # Cores that share a tile each pack it, so those with few rows rather share out the columns.
        if rows < product.columns and product.repeats * choice.splits == 1:
            count = min(panels, -(-count // task.device.cores) * task.device.cores)
        return most, [panels * index // count for index in range(count + 1)]

    def _sheets(self) -> Iterator[_Sheet]:
        product, g = self._product, self._task.geometry
        families = defaultdict(list)
        for block in sorted(product.blocks, key=lambda block: len(block.rows)):
            families[block.b_base].append(block)
        for split, part in enumerate(product.parts(self._choice.splits)):
            for repeat, blocks in itertools.product(range(product.repeats), families.values()):
                a, b, c = (repeat * distance for distance in product.distances)
                c += split * g.filters * g.depth
                moved = [
                    Block(x.rows, within(x.steps, part), x.a_base + a, x.b_base + b, x.c_base + c, x.group)
                    for x in blocks
                ]
                needed = joined(run for block in moved for run in block.steps)
                chunks = [cut for chunk in self._chunks(part) for cut in within(needed, chunk)]
                for first, end in itertools.pairwise(self._tile_panels):
                    yield _Sheet(moved, range(first, end), chunks)

    def _chunks(self, steps: range) -> Iterator[range]:
        count = -(-len(steps) // self._depth)
        size = min(self._depth, -(-len(steps) // (16 * count)) * 16) if count else 1
        return (steps[first : first + size] for first in range(0, len(steps), size))

    def _cost(self, sheet: _Sheet) -> int:
        vectors = -(-(self.edges[sheet.panels.stop] - self.edges[sheet.panels.start]) // self._choice.width)
        sums = sum(len(x.rows) * (sum(map(len, x.steps)) + _STEPS_PER_BLOCK) for x in sheet.blocks)
        return vectors * (sums + _ROWS_PER_TILE * sum(map(len, sheet.chunks)))

    def _shared_out(self, sheets: list[_Sheet]) -> list[list[_Sheet]]:
        """Runs of even cost. A sheet that two cores share is cut between its rows."""
        costs = list(map(self._cost, sheets))
        count = max(1, min(self._task.device.cores, sum(costs) // _LEAST_TASK_COST))
        tasks: list[list[_Sheet]] = [[] for _ in range(count)]
        each = sum(costs) / count
        for sheet, cost, end in zip(sheets, costs, itertools.accumulate(costs), strict=True):
            first, last = (min(count - 1, int(at / each)) for at in (end - cost, end))
            cuts = [0, *((index * each - end + cost) / cost for index in range(first + 1, last + 1)), 1]
            for index, (start, stop) in enumerate(itertools.pairwise(cuts), first):
                part = sheet if first == last else sheet.with_rows(start, stop, self._choice.rows)
                tasks[index] += [part] * bool(part.blocks)
        return [sheets for sheets in tasks if sheets]

    def _add_task(self, sheets: list[_Sheet]) -> None:
        tiles = [tile for sheet in sheets for tile in self._tiles(sheet) if tile]
        if self._product.sums_over_pixels:  # All taps use a chunk of pixels while it is in cache.
            tiles.sort(key=lambda jobs: jobs[0].first_step)
        slots = self.band // self._choice.rows if self.packed_rows else 0  # They lie just before the tile.
        at = self.room + _in_whole_lines(slots * (self._depth * _SLOT + 16))
        for jobs in tiles:
            self.jobs += self._placed(jobs, at, is_last=jobs is tiles[-1])
            job, width = jobs[0], self._choice.width
            vectors = -(-(self.edges[job.end_panel] - self.edges[job.first_panel]) // width)
            end = at + _in_whole_lines(vectors * width * (job.end_step - job.first_step))
            self.room = max(self.room, end, 1)
            at = end if self._task.keeps_filters else at
        self.ends.append(len(self.jobs))

    def _placed(self, jobs: list[_Job], at: int, is_last: bool) -> Iterator[_Job]:
        """The jobs of one tile, which fetch the next one between them."""
        done = [0, *itertools.accumulate(-(-(x.end_row - x.first_row) // self._choice.rows) for x in jobs)]
        for index, job in enumerate(jobs):
            next_tile = 0 if is_last else len(jobs) - index
            yield job._replace(tile_at=at, blocks_before=done[index], blocks=done[-1], next_tile=next_tile)

    def _tiles(self, sheet: _Sheet) -> list[list[_Job]]:
        """The jobs of each tile. A block with nothing to sum still gets one, which writes its zeros."""
        chunks = sheet.chunks or [range(0)]
        tiles: list[list[_Job]] = [[] for _ in chunks]
        for block in sheet.in_turns(self._choice.rows):
            parts = [(i, runs) for i, chunk in enumerate(chunks) if (runs := within(block.steps, chunk))]
            for place, (index, runs) in enumerate(parts or [(0, [])]):
                chunk, first_run = chunks[index], len(self.runs)
                for run in runs:
                    line = run.start - chunk.start
                    self.runs.append(
                        (self._band_steps[line] if self.packed_rows else run.start, line, len(run))
                    )
                tiles[index].append(
                    _Job(
                        first_row=block.rows.start,
                        end_row=block.rows.stop,
                        first_step=chunk.start,
                        end_step=chunk.stop,
                        first_panel=sheet.panels.start,
                        end_panel=sheet.panels.stop,
                        first_run=first_run,
                        end_run=len(self.runs),
                        a_base=block.a_base,
                        b_base=block.b_base,
                        c_base=block.c_base,
                        bias_base=block.group * self._product.columns,
                        starts=place == 0,
                        finishes=place >= len(parts) - 1,
                    )
                )
        return tiles


def _in_whole_lines(values: int) -> int:
    return -(-values // 16) * 16
