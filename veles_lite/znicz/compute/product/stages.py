"""What every algorithm builds on: the context of a pass, and the small kernels around a product."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from veles_lite.accelerated_units import AcceleratedUnit
from veles_lite.backends import OpenCLDevice
from veles_lite.kernels import Kernel
from veles_lite.memory import Array, aligned_zeros, refuse_oversized
from veles_lite.znicz.activation_functions import Activation
from veles_lite.znicz.compute.product.geometry import Geometry

_SHARED: WeakKeyDictionary[object, dict[Any, tuple[Array, int | None]]] = WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Choice:
    """How a pass is computed. With the device, this fixes every bit of the result."""

    algorithm: str
    #: The lanes of a vector, and the register block in rows and vectors.
    width: int = 1
    rows: int = 1
    columns: int = 1
    #: How much is summed or transformed in one go: steps of a product, or Winograd's tiles.
    chunk: int = 1
    #: The number of partial sums: of a gradient or, on a GPU, of any product.
    splits: int = 1
    #: The side of a Winograd tile.
    points: int = 0
    #: The filters in one task of its gradient, or the channels that its other passes transform as they go.
    band: int = 0
    #: The side of a GPU's work-group.
    side: int = 0

    def changed(self, **fields: Any) -> Choice:
        return dataclasses.replace(self, **fields)

    @property
    def block_defines(self) -> dict[str, int]:
        return {"WIDTH": self.width, "ROWS": self.rows, "COLUMNS": self.columns}


@dataclasses.dataclass(frozen=True)
class Task:
    """One pass that a unit needs: `kind` is ``"forward"``, ``"transposed"`` or ``"gradient"``."""

    unit: AcceleratedUnit
    kind: str
    geometry: Geometry
    dtype: np.dtype
    halves: bool = False
    activation: Activation = dataclasses.field(default_factory=Activation)
    #: Whether the weights are not expected to change, so that a packed copy of them is worth its memory.
    keeps_filters: bool = False
    #: Before its `kind`, this tells the pass from others of its unit.
    role: str = ""

    @property
    def key(self) -> str:
        return self.role + self.kind

    @property
    def device(self) -> OpenCLDevice:
        return self.unit.device

    @property
    def operand(self) -> np.dtype:
        return np.dtype(np.float16) if self.halves else self.dtype

    @property
    def result_shape(self) -> tuple[int, ...]:
        g = self.geometry
        return {"forward": g.output_shape, "transposed": g.input_shape}.get(self.kind, g.weights_shape)

    @property
    def hot_defines(self) -> dict[str, bool]:
        """For a program whose kernels call ``HOT`` functions."""
        return {"USE_AVX512": self.device.uses_avx512}

    def kernel(self, name: str, defines: dict[str, Any], source: str | None = None, **options: Any) -> Kernel:
        defines = {"HALF_OPERANDS": self.halves, **defines}
        program = self.unit.build_program(defines, dtype=self.dtype, sources=[source or name], **options)
        return program.kernel(name)

    def scratch(self, shape: tuple[int, ...], dtype: DTypeLike | None = None) -> Array:
        dtype = self.dtype if dtype is None else dtype
        refuse_oversized(f"The work space of {self.unit}", shape, dtype, self.device)
        array = Array(aligned_zeros(shape, dtype))
        array.initialize(self.device)
        return array

    def shared_scratch(self, purpose: str, *shape: int) -> Array:
        """Flat room that other units of the workflow use too, so that it is paid for once and stays in cache.

        Its contents last only while this unit runs.
        """
        owner, size = self.unit if self.unit.workflow is None else self.unit.workflow, math.prod(shape)
        spaces = _SHARED.setdefault(owner, {})
        array, unused_version = spaces.get(key := (purpose, self.dtype, self.device), (Array(), None))
        if array.size < size:
            refuse_oversized(f"The work space of {self.unit}", shape, self.dtype, self.device)
            if array.version != unused_version:  # Kernels that have run keep the room that they know.
                array = Array()
            array.reset(aligned_zeros(size, self.dtype))
            array.initialize(self.device)
            spaces[key] = array, array.version
        return array

    def table(self, values: ArrayLike) -> Array:
        array = Array(np.array(values, np.int32))
        array.initialize(self.device)
        return array


def panel_edges(length: int, width: int, most: int) -> list[int]:
    """Cut `length` columns into even panels of at most `most` vectors.

    The widest come last, so that the vector which steps back stays within its own panel.
    """
    vectors = -(-length // width)
    panels = -(-vectors // most)
    return [min(length, vectors * index // panels * width) for index in range(panels + 1)]


def vector_starts(edges: Sequence[int], choice: Choice) -> np.ndarray:
    """(panels, columns): the twin of ``COLUMN_START``."""
    offsets = np.arange(choice.columns) * choice.width
    return np.array(
        [np.minimum(first + offsets, end - choice.width) for first, end in itertools.pairwise(edges)]
    )


class Watch:
    """Tells whether an Array is another one, or has been written, since it was last asked."""

    _array: Array | None = None
    _version = -1

    def has_changed(self, array: Array) -> bool:
        changed = array is not self._array or array.version != self._version or array.is_being_written
        self._array, self._version = array, array.version
        return changed


Stage = Callable[[Array], Array]


def derived(
    kernel: Kernel, result: Array, before: Stage = lambda array: array, is_kept: bool = True
) -> Stage:
    """Gives the `result` of `kernel`. One that is kept is computed again only when its source has changed."""
    watch = Watch()

    def stage(source: Array) -> Array:
        if not is_kept or watch.has_changed(source):
            kernel(before(source), result)
        return result

    return stage


def derived_filters(task: Task, purpose: str, kernel: Kernel, shape: tuple[int, ...], before: Stage) -> Stage:
    """Filters that change with every step need no room of their own."""
    if task.keeps_filters or task.halves:
        return derived(kernel, task.scratch(shape, task.operand), before)
    return derived(kernel, task.shared_scratch(purpose, *shape), before, is_kept=False)


def staged(task: Task, shape: tuple[int, ...], border: Geometry | None = None) -> Stage:
    """Gives an operand as the product reads it: as halves if asked, and with the padding of `border`."""
    g = border or task.geometry
    has_border = border is not None and g.with_padding_included() != g
    if not (task.halves or has_border):
        return lambda array: array
    if has_border:
        lines = (g.batch, g.y.size, g.x.size * g.channels, g.y.before, g.x.before * g.channels)
        padded = (g.y.padded, g.x.padded * g.channels)
    else:
        padded = (1, int(np.prod(shape[1:])))
        lines = (shape[0], *padded, 0, 0)
    run = padded[1] if task.device.profile == "cpu" else 1
    kernel = task.kernel("stage_operand", {}).spread(lines[0] * padded[0] * padded[1] // run, run)
    return derived(kernel.bind_last(*lines, *padded), task.scratch((lines[0], *padded), task.operand))


def packed_filters(task: Task, filters: np.ndarray, lanes: int) -> Stage:
    """Gives the weights as (panels, depth, panel), where `filters` is (panels, panel), in runs of `lanes`."""
    panels, panel = filters.shape
    depth = task.geometry.depth
    width = 1 if task.halves else min(lanes, task.device.vector_width(task.dtype, depth))
    kernel = task.kernel("pack_filters", {"WIDTH": width} | task.hot_defines).spread(
        filters.size // width * (depth // width), width**2
    )
    kernel.bind_last(task.table(filters), panels, panel, depth)
    stage = staged(task, task.geometry.weights_shape)
    return derived_filters(task, "packed filters", kernel, (panels, depth, panel), stage)


def panel_filters(task: Task, edges: Sequence[int], choice: Choice) -> Stage:
    """`packed_filters` for the register block of `choice`, with the panels of each group in turn."""
    g = task.geometry
    columns = (vector_starts(edges, choice)[..., None] + np.arange(choice.width)).reshape(len(edges) - 1, -1)
    return packed_filters(
        task, np.concatenate([columns + i * g.group_filters for i in range(g.groups)]), choice.width
    )


def parts_adder(
    task: Task, count: int, size: int, columns: int = 1, activation: Activation | None = None
) -> Kernel:
    """``sum_parts``. With an `activation` the `columns` are the bias's; else they are transposed."""
    width = task.device.lanes(task.dtype, columns if activation else size)
    defines = {"WIDTH": width, "HALF_OPERANDS": False} | (activation or Activation()).defines
    kernel = task.kernel("sum_parts", defines).in_teams(size // width, count)
    return kernel.bind_last(None, None, count, size, columns, columns > 1 and not activation)


class SplitSum:
    """A result computed as `count` parts, which `parts_adder` joins."""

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
            self._kernel = parts_adder(task, count, size, columns, activation)

    def target(self, result: Array) -> Array:
        """Where to write the parts."""
        return result if self._parts is None else self._parts

    def finish(self, result: Array, bias: Array | None = None, addend: Array | None = None) -> None:
        if self._parts is not None:
            self._kernel(self._parts, result, bias, addend)
