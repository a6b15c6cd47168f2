"""What the algorithms of the matrix product share.

A `PassSpec` says which pass a unit needs, and a `Choice` says how to compute it. A `Stage` converts an operand
into the form that a kernel reads: padded, rounded to float16, or *packed*, which means reordered so that the
kernel reads it in sequence. A `SplitSum` adds up a result that was computed in parts.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from veles_lite.accelerated_units import AcceleratedUnit
from veles_lite.backends import OpenCLDevice
from veles_lite.kernels import Kernel, Program
from veles_lite.memory import Array, aligned_zeros, refuse_oversized
from veles_lite.support.arithmetic import ceil_div
from veles_lite.znicz.activation_functions import Activation
from veles_lite.znicz.compute.product.geometry import Geometry

#: A function that launches the kernels of a pass.
Launcher = Callable[..., None]

#: For each workflow, its scratch Arrays by purpose, each with the version that it had when it was allocated.
_SHARED_SCRATCH: WeakKeyDictionary[object, dict[Hashable, tuple[Array, int | None]]] = WeakKeyDictionary()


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
class PassSpec:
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
