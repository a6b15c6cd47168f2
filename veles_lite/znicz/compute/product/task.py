"""What the algorithms of the matrix product share.

A `Task` says which pass a unit needs, and a `Choice` says how to compute it. A `Stage` converts an operand
into the form that a kernel reads: padded, rounded to float16, or *packed*, which means reordered so that the
kernel reads it in sequence. A `SplitSum` adds up a result that was computed in parts.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from veles_lite.accelerated_units import AcceleratedUnit
from veles_lite.backends import OpenCLDevice
from veles_lite.kernels import Kernel, Program
from veles_lite.memory import Array, aligned_zeros, refuse_oversized
from veles_lite.support.arithmetic import ceil_div
from veles_lite.znicz.activation_functions import Activation
from veles_lite.znicz.compute.product.geometry import Geometry

#: A function that returns an operand in the form that a kernel reads. It may launch kernels to do so.
Stage = Callable[[Array], Array]
#: A function that launches the kernels of a pass.
Launcher = Callable[..., None]

#: For each workflow, its scratch Arrays by purpose, each with the version that it had when it was allocated.
_SHARED_SCRATCH: WeakKeyDictionary[object, dict[Hashable, tuple[Array, int | None]]] = WeakKeyDictionary()
#: The packed copies of weights, by the weights and the layout. A copy lives as long as some unit uses it.
_PACKED_WEIGHTS: WeakValueDictionary[tuple[Array, Hashable], DerivedArray] = WeakValueDictionary()


@dataclasses.dataclass(frozen=True)
class Choice:
    """How a pass is computed. Together with the device, a choice fixes every bit of the result.

    Snapshots and tuning records store these fields under their names.
    """

    #: A key of `passes.ALGORITHMS`.
    algorithm: str
    #: The number of values in a vector.
    width: int = 1
    #: The block of sums that stays in registers: its rows, and the vectors in each row.
    rows: int = 1
    columns: int = 1
    #: How much is handled in one go: terms of a product's sums, or Winograd tiles.
    chunk: int = 1
    #: The number of partial sums (split-K). A CPU splits only gradients, and a GPU any product.
    splits: int = 1
    #: The side of a Winograd tile, or 0 for other algorithms.
    points: int = 0
    #: For Winograd's gradient, the filters that a core takes at once. For its other passes, the channels
    #: of the filters that are transformed just before use, or 0 if all are transformed beforehand.
    band: int = 0
    #: The side of a GPU's square work-group, or 0 on a CPU.
    side: int = 0

    def changed(self, **fields: Any) -> Choice:
        return dataclasses.replace(self, **fields)

    @property
    def block_defines(self) -> dict[str, int]:
        """The macros that describe the register block to a kernel."""
        return {"WIDTH": self.width, "ROWS": self.rows, "COLUMNS": self.columns}


@dataclasses.dataclass(frozen=True)
class Task:
    """One pass that a unit needs, with helpers that build its kernels and allocate its buffers."""

    unit: AcceleratedUnit
    #: One of ``"forward"``, ``"transposed"`` and ``"gradient"``.
    kind: str
    geometry: Geometry
    dtype: np.dtype
    #: Whether both operands are rounded to float16 before they are multiplied.
    rounds_to_float16: bool = False
    #: The function that is applied to the result as it is stored.
    activation: Activation = dataclasses.field(default_factory=Activation)
    #: Whether the weights seldom change, so that a packed copy of them is worth its memory.
    keeps_filters: bool = False
    #: A prefix that tells this pass from another of the same kind in its unit.
    role: str = ""
    #: The weights that the pass will be given. Tasks that name the same Array share its packed copies.
    weights: Array | None = None

    @property
    def key(self) -> str:
        """The name of the pass in its unit's ``kernel_choices``."""
        return self.role + self.kind

    @property
    def device(self) -> OpenCLDevice:
        return self.unit.device

    @property
    def operand(self) -> np.dtype:
        """The type in which the kernels read their operands."""
        return np.dtype(np.float16) if self.rounds_to_float16 else self.dtype

    @property
    def result_shape(self) -> tuple[int, ...]:
        g = self.geometry
        if self.kind == "gradient":
            return g.weights_shape
        return g.output_shape if self.kind == "forward" else g.input_shape

    @property
    def hot_defines(self) -> dict[str, bool]:
        """The macros that a program needs if it has ``HOT`` functions; see ``vector.cl``."""
        return {"USE_AVX512": self.device.uses_avx512}

    def program(self, source: str, defines: dict[str, Any], **options: Any) -> Program:
        """Build the kernel file `source` for this task's operands. `options` go to ``build_program``."""
        defines = {"HALF_OPERANDS": self.rounds_to_float16, **defines}
        return self.unit.build_program(defines, dtype=self.dtype, sources=[source], **options)

    def kernel(self, name: str, defines: dict[str, Any], source: str | None = None, **options: Any) -> Kernel:
        """Build the kernel `name` from the file `source`, which by default has the kernel's name."""
        return self.program(source or name, defines, **options).kernel(name)

    def scratch(self, shape: tuple[int, ...], dtype: DTypeLike | None = None) -> Array:
        """Allocate a buffer that belongs to this pass alone."""
        dtype = self.dtype if dtype is None else dtype
        refuse_oversized(f"The work space of {self.unit}", shape, dtype, self.device)
        array = Array(aligned_zeros(shape, dtype))
        array.initialize(self.device)
        return array

    def shared_scratch(self, purpose: str, *shape: int) -> Array:
        """Return a flat buffer that is large enough for `shape`. Its contents last while this unit runs.

        All units of a workflow use the same buffer for a `purpose`, so it is paid for once and stays in
        the cache.
        """
        owner = self.unit if self.unit.workflow is None else self.unit.workflow
        buffers = _SHARED_SCRATCH.setdefault(owner, {})
        key, size = (purpose, self.dtype, self.device), math.prod(shape)
        array, initial_version = buffers.get(key, (Array(), None))
        if array.size < size:
            refuse_oversized(f"The work space of {self.unit}", shape, self.dtype, self.device)
            # The Array grows in place only until it is first used. After that, the kernels that have run
            # on it would refuse another size, so they keep it and a new one is made.
            if array.version != initial_version:
                array = Array()
            array.reset(aligned_zeros(size, self.dtype))
            array.initialize(self.device)
            buffers[key] = array, array.version
        return array

    def table(self, values: ArrayLike) -> Array:
        """Put a table of integers on the device."""
        array = Array(np.array(values, np.int32))
        array.initialize(self.device)
        return array


def panel_edges(length: int, width: int, most_vectors: int) -> list[int]:
    """Cut `length` columns evenly into *panels* of at most `most_vectors`, and return the panels' bounds.

    Where `width` does not divide `length`, the last vector starts early and overlaps its neighbour. The
    widest panels come last, so that this overlap stays within one panel.
    """
    vectors = ceil_div(length, width)
    panels = ceil_div(vectors, most_vectors)
    return [min(length, vectors * index // panels * width) for index in range(panels + 1)]


def vector_starts(edges: Sequence[int], choice: Choice) -> np.ndarray:
    """Return the first column of each vector, as (panels, vectors). ``COLUMN_START`` does so in kernels."""
    offsets = np.arange(choice.columns) * choice.width
    return np.array(
        [np.minimum(first + offsets, end - choice.width) for first, end in itertools.pairwise(edges)]
    )


def _unchanged(array: Array) -> Array:
    return array


class DerivedArray:
    """An Array that is computed from a source Array, and again only after that source has changed."""

    def __init__(self, array: Array) -> None:
        self.array = array
        self._source: Array | None = None
        self._version = -1

    def stage(self, compute: Callable[[Array, Array], object], before: Stage = _unchanged) -> Stage:
        """Return a stage that calls ``compute(before(source), array)`` whenever the Array is out of date."""

        def refresh(source: Array) -> Array:
            if source is not self._source or source.version != self._version or source.is_being_written:
                compute(before(source), self.array)
                self._source, self._version = source, source.version
            return self.array

        return refresh


def _cached_stage(kernel: Kernel, result: Array) -> Stage:
    """Return a stage that gives `result`, and first launches `kernel` into it if the source has changed."""
    return DerivedArray(result).stage(kernel)


def packed_copy(task: Task, layout: Hashable, shape: tuple[int, ...], dtype: np.dtype) -> DerivedArray:
    """Return the copy of the task's weights that is packed in `layout`, and allocate it if there is none.

    The copy belongs to the weights: all tasks with the same `weights` and `layout` share it, whatever their
    batch size or mode. So `layout` must name everything that decides the order of the packed values.
    """
    if task.weights is None:
        return DerivedArray(task.scratch(shape, dtype))
    key = task.weights, (layout, shape, dtype)
    if (packed := _PACKED_WEIGHTS.get(key)) is None:
        packed = _PACKED_WEIGHTS[key] = DerivedArray(task.scratch(shape, dtype))
    return packed


def packed_bytes(weights: Array) -> int:
    """Return the memory that all packed copies of `weights` take."""
    return sum(packed.array.nbytes for (source, _), packed in _PACKED_WEIGHTS.items() if source is weights)


def packed_weights(
    task: Task, purpose: str, layout: Hashable, pack: Kernel, shape: tuple[int, ...], before: Stage
) -> Stage:
    """Return a stage that passes the weights through the stage `before`, and then the kernel `pack`.

    Weights that change with every step are packed into shared scratch memory, and need no copy of their own.
    """
    if task.keeps_filters or task.rounds_to_float16:
        return packed_copy(task, (purpose, layout), shape, task.operand).stage(pack, before)
    scratch = task.shared_scratch(purpose, *shape)

    def repack(weights: Array) -> Array:
        pack(before(weights), scratch)
        return scratch

    return repack


def staged(task: Task, shape: tuple[int, ...]) -> Stage:
    """Return a stage that rounds an operand of `shape` to float16, if the task asks for that."""
    if not task.rounds_to_float16:
        return _unchanged
    length = math.prod(shape[1:])
    kernel = _staging_kernel(task, (shape[0], 1, length), corner=(0, 0), padded=(1, length))
    return _cached_stage(kernel, task.scratch(shape, task.operand))


def staged_weights(task: Task) -> Stage:
    """Return a stage that rounds the weights to float16, if the task asks for that."""
    if not task.rounds_to_float16:
        return _unchanged
    filters, depth = shape = task.geometry.weights_shape
    kernel = _staging_kernel(task, (filters, 1, depth), corner=(0, 0), padded=(1, depth))
    return packed_copy(task, "float16", shape, task.operand).stage(kernel)


def staged_with_padding(task: Task) -> Stage:
    """Return a stage that gives the images with their padding of zeros, in the task's `operand` type."""
    g = task.geometry
    if g.with_padding_included() == g:
        return staged(task, g.input_shape)
    shape = g.batch, g.y.size, g.x.size * g.channels
    padded = g.y.padded, g.x.padded * g.channels
    kernel = _staging_kernel(task, shape, corner=(g.y.before, g.x.before * g.channels), padded=padded)
    return _cached_stage(kernel, task.scratch((g.batch, *padded), task.operand))


def _staging_kernel(
    task: Task, shape: tuple[int, int, int], corner: tuple[int, int], padded: tuple[int, int]
) -> Kernel:
    """Build the kernel that copies each matrix of `shape` to `corner` in a zeroed one of shape `padded`."""
    values_each = padded[1] if task.device.profile == "cpu" else 1
    kernel = task.kernel("stage_operand", {}).spread(shape[0] * math.prod(padded) // values_each, values_each)
    return kernel.bind_last(*shape, *corner, *padded)


def packed_filters(task: Task, filters: np.ndarray, lanes: int) -> Stage:
    """Return a stage that gives the weights as (panels, depth, columns of a panel).

    `filters` has the number of the filter for each column of each panel. The kernel that transposes them
    takes at most `lanes` columns at once.
    """
    panels, panel = filters.shape
    depth = task.geometry.depth
    width = 1 if task.rounds_to_float16 else min(lanes, task.device.vector_width(task.dtype, depth))
    kernel = task.kernel("pack_filters", {"WIDTH": width} | task.hot_defines)
    kernel.spread(filters.size // width * (depth // width), width**2)
    kernel.bind_last(task.table(filters), panels, panel, depth)
    shape = panels, depth, panel
    return packed_weights(task, "packed filters", filters.tobytes(), kernel, shape, staged_weights(task))


def parts_adder(
    task: Task, count: int, size: int, columns: int = 1, activation: Activation | None = None
) -> Kernel:
    """Build the kernel that adds up `count` partial sums of `size` values, in rows of `columns`.

    With an `activation`, the kernel also adds a bias to each row and applies that function. Without one,
    it stores the total transposed.
    """
    width = task.device.lanes(task.dtype, columns if activation else size)
    defines = {"WIDTH": width, "HALF_OPERANDS": False} | (activation or Activation()).defines
    kernel = task.kernel("sum_parts", defines).in_teams(size // width, count)
    bias = addend = None  # A launch may pass these two.
    transposes = columns > 1 and not activation
    return kernel.bind_last(bias, addend, count, size, columns, transposes)


class SplitSum:
    """A result that a kernel writes as `count` partial sums, which `parts_adder` then adds in a fixed order.

    A single part that needs no transposing is written straight to the result.
    """

    def __init__(
        self,
        task: Task,
        count: int,
        size: int,
        columns: int = 1,
        purpose: str = "parts",
        activation: Activation | None = None,
    ) -> None:
        self._parts = None
        if count > 1 or columns > 1:
            self._parts = task.shared_scratch(purpose, count, size)
            self._add_parts = parts_adder(task, count, size, columns, activation)

    def target(self, result: Array) -> Array:
        """Return the Array into which the kernel has to write its partial sums."""
        return result if self._parts is None else self._parts

    def finish(self, result: Array, bias: Array | None = None, addend: Array | None = None) -> None:
        """Add the partial sums up into `result`."""
        if self._parts is not None:
            self._add_parts(self._parts, result, bias, addend)
