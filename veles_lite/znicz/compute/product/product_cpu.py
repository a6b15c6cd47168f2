"""Cuts an index map into the jobs of ``product_cpu.cl``.

The product is blocked as in a BLAS. A *panel* is the columns of B that one register block spans. A *tile* is
some panels by a *chunk* of steps; a core packs it into the *workspace*, where it stays in the cache. A *job*
multiplies one tile by some rows of A, a *band* of rows at a time. Each core runs one list of jobs.

`_Schedule` first divides C into *sheets*, which can be computed independently. It shares those among the
cores, and then cuts each sheet into tiles and jobs. `index_maps` explains the words *row* and *step*.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from veles_lite.kernels import Kernel
from veles_lite.memory import Array
from veles_lite.support.arithmetic import ceil_div, round_up
from veles_lite.znicz.compute.product import pairs
from veles_lite.znicz.compute.product.index_maps import Block, IndexMap, clip_runs, merge_runs
from veles_lite.znicz.compute.product.spec import Choice, Launcher, PassSpec, panel_edges
from veles_lite.znicz.compute.product.stages import packed_copy

#: The rows of a band, which are multiplied by each panel of a tile in turn.
_BAND = 48
#: The size of a tile, which shares the second-level cache with the next tile and two bands of A and C.
_TILE_BYTES = 256 * 1024
#: If all of A is no larger than this, it stays in the cache, and reading it again for each tile is free.
_CACHED_A_BYTES = 256 * 1024
#: Steps of A that lie more bytes apart than this crowd into few sets of the cache, so A is then packed.
_MOST_A_STRIDE = 768
#: With few panels, a packed A is read too seldom to pay off. So below `_FEW_PANELS` panels, the higher limit
#: `_MOST_A_STRIDE_FOR_FEW` takes the place of `_MOST_A_STRIDE`.
_FEW_PANELS, _MOST_A_STRIDE_FOR_FEW = 3, 2048
#: The rows that one block computes before the next takes its turn; see `_Sheet.interleaved_blocks`.
_TURN_ROWS = 384
#: The rows of A that are packed together. It must equal the kernel's ``SLOT``.
_SLOT = 8
#: In pairs, this many zeros follow the shares of a tile.
_SPARE_SHARES = 4
#: The float32 values in a cache line.
_CACHE_LINE = 16
#: Where A stays in the cache, tiles are made narrower, but not narrower than this.
_LEAST_TILE_COLUMNS = 64
#: Fewer vector multiply-adds than this do not repay waking another thread.
_LEAST_CORE_COST = 12_000
#: With this many rows for each core, it costs little that each of them packs all of B. A product in pairs
#: comes back to C sooner, and so gains with half as many.
_LEAST_CORE_ROWS = 384
#: Starting and storing a register block costs as much as this many steps.
_STEPS_PER_BLOCK = 8
#: Fetching and packing a tile costs as much as multiplying it by this many rows.
_ROWS_PER_TILE = 12


class _Job(NamedTuple):
    """The fields of the struct ``Job``, in the same order. ``product_packing.cl`` explains them."""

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
    tile_offset: int = 0
    blocks_before: int = 0
    blocks: int = 0
    next_tile: int = 0
    strips_offset: int = 0
    shares_offset: int = 0


class _Run(NamedTuple):
    """The fields of the struct ``Run``: consecutive steps that a job sums over."""

    #: Where the steps start in the table of steps, and where in the tile.
    step: int
    line: int
    length: int


class _Sheet(NamedTuple):
    """A part of C that no other sheet writes: some panels of the `blocks` that share one B.

    A sheet has a tile for each of its `chunks` of steps.
    """

    #: The blocks, from the fewest rows to the most.
    blocks: list[Block]
    panels: range
    chunks: list[range]

    def with_rows(self, start: float, stop: float, multiple: int) -> _Sheet:
        """Return the sheet with the fraction `start` to `stop` of each block's rows.

        The rows are cut at multiples of `multiple`.
        """

        def share(rows: range) -> range:
            first, end = (round(ceil_div(len(rows), multiple) * part) * multiple for part in (start, stop))
            return rows[first:end]

        blocks = (block._replace(rows=share(block.rows)) for block in self.blocks)
        return self._replace(blocks=[block for block in blocks if block.rows])

    def interleaved_blocks(self, multiple: int) -> list[Block]:
        """Return the blocks, cut so that large ones take turns.

        In a strided transposed pass, the blocks read the same rows of A and write interleaved rows of C. If
        they take turns, those rows are still in the cache for the next block.
        """
        if len(self.blocks) < 2:
            return self.blocks
        second_largest = self.blocks[-2]
        turns = len(second_largest.rows) // _TURN_ROWS
        if turns < 2:
            return self.blocks
        return [x for i in range(turns) for x in self.with_rows(i / turns, (i + 1) / turns, multiple).blocks]


def build(spec: PassSpec, product: IndexMap, choice: Choice) -> Launcher:
    """Return a function of A, B, the bias, the addend and C that launches the product."""
    schedule = _Schedule(spec, product, choice)
    defines = choice.block_defines | spec.activation.defines | spec.hot_defines | {"BAND": schedule.band}
    program = spec.program("product_cpu", defines | pairs.defines(spec, choice))
    rows, steps = spec.table(product.rows.array()), spec.table(product.steps.array())
    runs, edges = spec.table(schedule.runs), spec.table(schedule.edges)
    strides = product.column_stride, schedule.adjacent_steps, schedule.packed_rows

    def kernel_for(jobs: list[_Job], job_edges: list[int], tiles: Array, packs_b: bool) -> Kernel:
        # A product in pairs has a second buffer, for its bands of A and its tiles in float32.
        buffers = (
            (spec.shared_scratch("bands", schedule.bands_size), tiles)
            if choice.is_in_pairs
            else (tiles, None)
        )
        tables = rows, steps, spec.table(jobs), spec.table(job_edges), runs, edges
        kernel = program.kernel("product_cpu").over([len(job_edges) - 1], [1])
        return kernel.bind_last(*tables, *buffers, *strides, packs_b)

    if not spec.keeps_packed_weights:
        workspace = spec.shared_scratch("tiles", schedule.workspace_size)
        return kernel_for(schedule.jobs, schedule.job_edges, workspace, packs_b=True)

    # The workspace is a packed copy of the weights, in which cores share tiles. A launch of its own fills
    # it, so that no core reads a tile while another writes it.
    copy = packed_copy(spec, schedule.kept_layout(), (schedule.workspace_size,), spec.dtype)
    pack = kernel_for(*schedule.packing_jobs(), copy.array, packs_b=True)
    multiply = kernel_for(schedule.jobs, schedule.job_edges, copy.array, packs_b=False)
    # Packing needs only B, so A, the bias, the addend and C are None.
    refresh = copy.as_stage(lambda b, workspace: pack(None, b, None, None, None))

    def launch(a: Array, b: Array, bias: Array | None, addend: Array | None, c: Array) -> None:
        refresh(b)
        multiply(a, b, bias, addend, c)

    return launch


class _Schedule:
    """The tables that drive the kernel. Each core gets one list of jobs, with an even share of the work."""

    def __init__(self, spec: PassSpec, product: IndexMap, choice: Choice) -> None:
        self._spec, self._product, self._choice = spec, product, choice
        self.band = _BAND // choice.rows * choice.rows
        self.edges = panel_edges(product.columns, choice.width, choice.columns)
        rows = len(product.blocks[0].rows)
        rows_are_adjacent = product.has_adjacent_rows and product.rows.adjacent_count() == rows
        #: How many steps lie side by side in A, or 0 if its rows do.
        self.adjacent_steps = 0 if rows_are_adjacent else product.steps.adjacent_count()
        first_steps = product.steps.array()[:2, 0]
        most_stride = _MOST_A_STRIDE_FOR_FEW if len(self.edges) - 1 < _FEW_PANELS else _MOST_A_STRIDE
        has_large_stride = np.ptp(first_steps) * spec.dtype.itemsize > most_stride
        packs_a = rows_are_adjacent and has_large_stride and rows >= _SLOT and not spec.rounds_to_float16
        #: The number of rows of A if the kernel packs them in float32, and otherwise 0.
        self.packed_rows = rows if packs_a and not choice.is_in_pairs else 0
        self.jobs: list[_Job] = []
        #: The first run is a dummy, because OpenCL has no empty buffers.
        self.runs = [_Run(0, 0, 0)]
        #: Core i runs the jobs from ``job_edges[i]`` to ``job_edges[i + 1]``.
        self.job_edges = [0]
        self.workspace_size = self.bands_size = 0
        #: Whether each core takes some rows of every sheet.
        self._divides_rows = self._is_quicker_by_rows()
        self._depth, self._tile_panels = self._tile_shape()
        sheets = list(self._sheets())
        if self.packed_rows:  # A packed band of A needs steps of its own in the table.
            self._band_steps = product.steps.add(np.arange(self._depth) * _SLOT, np.zeros(self._depth))
        self._kept_chunks = self._lay_out_kept_chunks(sheets) if spec.keeps_packed_weights else {}
        for share in self._share_among_cores(sheets):
            self._add_core(share)

    def kept_layout(self) -> Hashable:
        """Return a key that is equal for schedules that can share one packed copy of the weights."""
        spec, panels = self._spec, (tuple(self.edges), self._choice.form)
        return (
            "tiles",
            spec.kind,
            spec.geometry.taps,
            panels,
            tuple(self._kept_chunks),
        )

    def packing_jobs(self) -> tuple[list[_Job], list[int]]:
        """Return a job without rows for each tile, which only packs it, and where each core's jobs end."""
        if self._choice.is_in_pairs:  # A kept chunk has one set of shares, so it is narrowed as a whole.
            tiles = {(job.shares_offset, job.end_step): job for job in self.jobs if job.first_panel == 0}
            tiles = {key: job._replace(end_panel=len(self.edges) - 1) for key, job in tiles.items()}
        else:
            tiles = {(job.tile_offset, job.end_step): job for job in self.jobs}
        jobs = [job._replace(end_row=job.first_row, blocks_before=0) for job in tiles.values()]
        cores = min(len(jobs), len(self.job_edges) - 1)
        return jobs, [len(jobs) * core // cores for core in range(cores + 1)]

    def _lay_out_kept_chunks(self, sheets: list[_Sheet]) -> dict[tuple[int, int, int], int]:
        """Return the offset in the workspace of each chunk of each B, by (B's base, first step, end step).

        A chunk's panels lie one after another. So unlike the tiles, the offsets depend on neither the batch
        size nor the number of cores.
        """
        chunks = {(s.blocks[0].b_base, c.start, c.stop) for s in sheets for c in s.chunks or [range(0)]}
        vectors, offsets = self._vector_count(0, len(self.edges) - 1), {}
        for b_base, start, stop in sorted(chunks):
            offsets[b_base, start, stop] = self.workspace_size
            self.workspace_size += _round_to_cache_lines(self._packed_size(vectors, stop - start))
        self.workspace_size = max(1, self.workspace_size)
        return offsets

    def _packed_size(self, vectors: int, depth: int) -> int:
        """Return the room that the first `vectors` of a tile take. In pairs, its shares come before them."""
        if not self._choice.is_in_pairs:
            return vectors * self._choice.width * depth
        return _round_to_cache_lines(depth + _SPARE_SHARES) + vectors * self._strip_size(depth)

    def _strip_size(self, depth: int) -> int:
        """Return the room for a vector of rows or columns in pairs, with its line of units."""
        return (ceil_div(depth, 2) + 1) * self._choice.width

    def _vector_count(self, first_panel: int, end_panel: int) -> int:
        """Return how many vectors the panels from `first_panel` to `end_panel` have together."""
        return ceil_div(self.edges[end_panel] - self.edges[first_panel], self._choice.width)

    def _is_quicker_by_rows(self) -> bool:
        """Whether the cores should divide the rows, even where they could divide the columns.

        Cores that write to the same rows of C prefetch each other's cache lines. That is costly if the sums
        have many chunks, since each one adds to C again.
        """
        product, choice = self._product, self._choice
        has_one_b = product.repeats * choice.splits == len({block.b_base for block in product.blocks}) == 1
        rows = sum(len(block.rows) for block in product.blocks)
        has_many_chunks = product.steps.length > 2 * choice.chunk
        least_rows = _LEAST_CORE_ROWS // 2 if choice.is_in_pairs else _LEAST_CORE_ROWS
        return has_one_b and has_many_chunks and rows >= least_rows * self._spec.device.cores

    def _tile_shape(self) -> tuple[int, list[int]]:
        """Return the most steps that a tile has, and the panels at which the tiles begin and end."""
        spec, product, choice = self._spec, self._product, self._choice
        panels = len(self.edges) - 1
        steps = ceil_div(product.steps.length, choice.splits)
        # A chunk may grow to twice its size if all of B then makes a single tile.
        is_one_tile = (
            steps <= 2 * choice.chunk and steps * product.columns * spec.dtype.itemsize <= _TILE_BYTES
        )
        most = steps if is_one_tile and not choice.is_in_pairs else min(steps, choice.chunk)
        depth = ceil_div(steps, ceil_div(steps, most))
        rows = sum(len(block.rows) for block in product.blocks if block.b_base == product.blocks[0].b_base)
        columns = _TILE_BYTES // (2 if choice.is_in_pairs else spec.dtype.itemsize) // depth
        if rows * steps * spec.dtype.itemsize <= _CACHED_A_BYTES and not product.sums_over_pixels:
            columns = min(columns, max(_LEAST_TILE_COLUMNS, rows))
        count = ceil_div(panels, max(1, columns // choice.panel_width))
        # Cores that share a tile each pack it. With few rows it is cheaper for them to divide the columns.
        if rows < product.columns and product.repeats * choice.splits == 1 and not self._divides_rows:
            count = min(panels, round_up(count, spec.device.cores))
        return most, [panels * index // count for index in range(count + 1)]

    def _sheets(self) -> Iterator[_Sheet]:
        """Yield a sheet for each partial sum, each repeat, each B and each tile's worth of panels."""
        product, g = self._product, self._spec.geometry
        blocks_by_b = defaultdict(list)
        for block in sorted(product.blocks, key=lambda block: len(block.rows)):
            blocks_by_b[block.b_base].append(block)
        for split, part in enumerate(product.split_steps(self._choice.splits)):
            for repeat, blocks in itertools.product(range(product.repeats), blocks_by_b.values()):
                a, b, c = (repeat * stride for stride in product.repeat_strides)
                c += split * g.filters * g.depth  # On a CPU, only the filters' gradient is split.
                moved = [
                    Block(
                        block.rows,
                        clip_runs(block.steps, part),
                        block.a_base + a,
                        block.b_base + b,
                        block.c_base + c,
                        block.group,
                    )
                    for block in blocks
                ]
                needed = merge_runs(run for block in moved for run in block.steps)
                chunks = [cut for chunk in self._chunks(part) for cut in clip_runs(needed, chunk)]
                for first, end in itertools.pairwise(self._tile_panels):
                    yield _Sheet(moved, range(first, end), chunks)

    def _chunks(self, steps: range) -> Iterator[range]:
        """Cut `steps` into even chunks that fit a tile, at whole cache lines where possible."""
        count = ceil_div(len(steps), self._depth)
        size = min(self._depth, ceil_div(len(steps), _CACHE_LINE * count) * _CACHE_LINE) if count else 1
        return (steps[first : first + size] for first in range(0, len(steps), size))

    def _cost(self, sheet: _Sheet) -> int:
        """Return the work of a sheet in vector multiply-adds, including the work of packing its tiles."""
        vectors = self._vector_count(sheet.panels.start, sheet.panels.stop)
        sums = sum(
            len(block.rows) * (sum(map(len, block.steps)) + _STEPS_PER_BLOCK) for block in sheet.blocks
        )
        return vectors * (sums + _ROWS_PER_TILE * sum(map(len, sheet.chunks)))

    def _share_among_cores(self, sheets: list[_Sheet]) -> list[list[_Sheet]]:
        """Return each core's sheets, at even cost. A sheet that two cores share is cut between its rows."""
        costs = list(map(self._cost, sheets))
        count = max(1, min(self._spec.device.cores, sum(costs) // _LEAST_CORE_COST))
        shares: list[list[_Sheet]] = [[] for _ in range(count)]
        if self._divides_rows:
            for (index, share), sheet in itertools.product(enumerate(shares), sheets):
                if (part := sheet.with_rows(index / count, (index + 1) / count, self._choice.rows)).blocks:
                    share.append(part)
            return [share for share in shares if share]
        # The sheets' costs are laid end to end, and each core takes an equal length. `first` and `last` are
        # the cores that a sheet falls to, and `cuts` are the fractions of it at which the core changes.
        cost_per_core = sum(costs) / count
        for sheet, cost, end in zip(sheets, costs, itertools.accumulate(costs), strict=True):
            first, last = (min(count - 1, int(point / cost_per_core)) for point in (end - cost, end))
            borders = (index * cost_per_core for index in range(first + 1, last + 1))
            cuts = [0, *((border - end + cost) / cost for border in borders), 1]
            for index, (start, stop) in enumerate(itertools.pairwise(cuts), first):
                part = sheet if first == last else sheet.with_rows(start, stop, self._choice.rows)
                if part.blocks:
                    shares[index].append(part)
        return [share for share in shares if share]

    def _add_core(self, sheets: list[_Sheet]) -> None:
        """Append the jobs of one core."""
        tiles = [tile for sheet in sheets for tile in self._jobs_by_tile(sheet) if tile]
        if self._product.sums_over_pixels:  # All taps then use a chunk of pixels while it is in the cache.
            tiles.sort(key=lambda jobs: jobs[0].first_step)
        # Unless the tiles are kept between launches, a core packs all of its tiles at the same offset, just
        # after its packed band of A.
        slots = self.band // self._choice.rows if self.packed_rows else 0
        offset = self.workspace_size + _round_to_cache_lines(slots * (self._depth * _SLOT + _CACHE_LINE))
        floats_offset = self._add_room_for_floats() if self._choice.is_in_pairs else 0
        for jobs in tiles:
            job, skipped = jobs[0], 0
            depth = job.end_step - job.first_step
            if self._spec.keeps_packed_weights:
                offset = self._kept_chunks[job.b_base, job.first_step, job.end_step]
                skipped = self._vector_count(0, job.first_panel)
            else:
                size = self._packed_size(self._vector_count(job.first_panel, job.end_panel), depth)
                self.workspace_size = max(self.workspace_size, offset + _round_to_cache_lines(size), 1)
            start = offset + self._packed_size(skipped, depth)
            places = {"tile_offset": start}
            if self._choice.is_in_pairs:
                places = {"tile_offset": floats_offset, "strips_offset": start, "shares_offset": offset}
            self.jobs += self._complete_jobs(jobs, places, is_last=jobs is tiles[-1])
        self.job_edges.append(len(self.jobs))

    def _add_room_for_floats(self) -> int:
        """Make room for one core of a product in pairs, and return the offset of its tile in float32.

        Before that tile lie a table of rows and the strips of a band; see ``product_pairs.cl``.
        """
        choice = self._choice
        band = 2 * (self.band + choice.rows) + self.band // choice.width * self._strip_size(self._depth)
        offset = self.bands_size + _round_to_cache_lines(band)
        vectors = max(itertools.starmap(self._vector_count, itertools.pairwise(self._tile_panels)))
        self.bands_size = offset + _round_to_cache_lines(vectors * choice.width * self._depth)
        return offset

    def _complete_jobs(self, jobs: list[_Job], places: dict[str, Any], is_last: bool) -> Iterator[_Job]:
        """Yield a tile's jobs with its `places`, each with its share of prefetching the next tile."""
        done = [0, *itertools.accumulate(ceil_div(x.end_row - x.first_row, self._choice.rows) for x in jobs)]
        for index, job in enumerate(jobs):
            next_tile = 0 if is_last else len(jobs) - index
            yield job._replace(**places, blocks_before=done[index], blocks=done[-1], next_tile=next_tile)

    def _jobs_by_tile(self, sheet: _Sheet) -> list[list[_Job]]:
        """Return the jobs of each tile. A block with nothing to sum still gets a job, to write its zeros."""
        chunks = sheet.chunks or [range(0)]
        tiles: list[list[_Job]] = [[] for _ in chunks]
        for block in sheet.interleaved_blocks(self._choice.rows):
            parts = [(i, runs) for i, chunk in enumerate(chunks) if (runs := clip_runs(block.steps, chunk))]
            for number, (index, runs) in enumerate(parts or [(0, [])]):
                chunk, first_run = chunks[index], len(self.runs)
                for run in runs:
                    line = run.start - chunk.start
                    step = self._band_steps[line] if self.packed_rows else run.start
                    self.runs.append(_Run(step, line, len(run)))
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
                        starts=number == 0,
                        finishes=number >= len(parts) - 1,
                    )
                )
        return tiles


def _round_to_cache_lines(values: int) -> int:
    return round_up(values, _CACHE_LINE)
