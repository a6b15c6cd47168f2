"""A `PassSpec` says which pass a unit needs, and a `Choice` says how to compute it.

Each algorithm takes one of each, builds its kernels, and returns a `Launcher`. The package's docstring
introduces the three passes.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from veles_lite.accelerated_units import AcceleratedUnit
from veles_lite.backends import OpenCLDevice
from veles_lite.error import BadFormatError
from veles_lite.kernels import Kernel, Program
from veles_lite.memory import Array, aligned_zeros, refuse_oversized
from veles_lite.support.arithmetic import ceil_div
from veles_lite.znicz.activation_functions import Activation
from veles_lite.znicz.compute.product.geometry import Geometry

#: A function that launches the kernels of a pass.
Launcher = Callable[..., None]

#: The precisions that round the operands, with their types.
ROUNDED_TYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}

#: For each workflow, its scratch Arrays by purpose, each with the version that it had when it was allocated.
_SHARED_SCRATCH: WeakKeyDictionary[object, dict[Hashable, tuple[Array, int | None]]] = WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Choice:
    """How a pass is computed. Together with the device, a choice fixes every bit of the result.

    Snapshots and tuning records store these fields under their names, so the names cannot change. An
    algorithm leaves the fields that it does not use at their defaults.
    """

    #: A key of `passes.ALGORITHMS`.
    algorithm: str
    #: The number of values in a vector.
    width: int = 1
    #: The height of the *register block*, which is the piece of the result that is summed in registers.
    rows: int = 1
    #: The width of the register block, in vectors. So it spans ``columns * width`` columns of the result.
    columns: int = 1
    #: How much is handled at a time: terms of the sums in a direct product, and tiles in Winograd's method.
    chunk: int = 1
    #: The number of parts into which each sum is cut (split-K). A CPU splits only the weights' gradient.
    splits: int = 1
    #: The side of an input tile of Winograd's method, in pixels. It is 0 for the other algorithms.
    points: int = 0
    #: This is only for Winograd's method. In the weights' gradient, it is how many filters a core takes at a
    #: time. In the other passes, it is how many channels of the filters are transformed at a time, just
    #: before use. There, 0 means that all are transformed beforehand.
    band: int = 0
    #: The direct product on a GPU has work-groups of ``side * side`` work-items. It is 0 for other kernels.
    side: int = 0
    #: ``"float"``, or ``"int16"`` or ``"bfloat16"`` for a direct product in pairs of 16-bit values.
    arithmetic: str = "float"

    @property
    def is_in_pairs(self) -> bool:
        """Whether the pass is computed by ``product_pairs.cl``."""
        return self.arithmetic != "float"

    @property
    def form(self) -> tuple[str, int]:
        """The arithmetic and the width, which together decide the instruction that multiplies."""
        return self.arithmetic, self.width

    @property
    def is_winograd(self) -> bool:
        """Whether the algorithm is ``"winograd"`` or its variant ``"overlap"``."""
        return self.points > 0

    @property
    def is_gpu_product(self) -> bool:
        """Whether the pass is computed by ``product_gpu.cl``."""
        return self.side > 0

    @property
    def panel_width(self) -> int:
        """The number of columns that a register block spans on a CPU; see `panel_edges`."""
        return self.columns * self.width

    def changed(self, **fields: Any) -> Choice:
        """Return a copy in which `fields` have other values."""
        return dataclasses.replace(self, **fields)

    @property
    def block_defines(self) -> dict[str, int]:
        """The macros that describe the register block to a kernel."""
        return {"WIDTH": self.width, "ROWS": self.rows, "COLUMNS": self.columns}


@dataclasses.dataclass(frozen=True)
class PassSpec:
    """One pass that a unit needs, with helpers that build its kernels and allocate its buffers."""

    unit: AcceleratedUnit
    #: ``"forward"``, ``"transposed"`` for the input's gradient, or ``"gradient"`` for the weights' gradient.
    kind: str
    geometry: Geometry
    dtype: np.dtype
    #: The layer's ``input_precision``.
    precision: str = "ieee"
    #: The function that is applied to the result as it is stored.
    activation: Activation = dataclasses.field(default_factory=Activation)
    #: Whether a packed copy of the weights is kept between launches. That pays where they seldom change, as
    #: in prediction. Otherwise they are packed anew for each launch; see `stages`.
    keeps_packed_weights: bool = False
    #: A prefix for `key`, where a unit has two passes of one kind. For example, an LSTM has a ``"gradient"``
    #: for the weights of its input, and a ``"recurrent gradient"`` for those of its state.
    role: str = ""
    #: The weights that the pass will be given. Passes that name the same Array share its packed copies.
    weights: Array | None = None

    @property
    def key(self) -> str:
        """The name of the pass in its unit's ``kernel_choices``."""
        return self.role + self.kind

    @property
    def device(self) -> OpenCLDevice:
        return self.unit.device

    @property
    def rounds_operands(self) -> bool:
        """Whether the kernels read rounded copies of both operands."""
        return self.precision in ROUNDED_TYPES

    @property
    def rounds_to_float16(self) -> bool:
        """Whether those copies are stored as float16. Values in bfloat16 are stored as float32."""
        return self.precision == "float16"

    @property
    def operand(self) -> np.dtype:
        """The dtype in which the kernels read their two operands."""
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
        """Build the kernel file `source` for this pass's dtypes. `options` go to ``build_program``."""
        defines = {"HALF_OPERANDS": self.rounds_to_float16, **defines}
        return self.unit.build_program(defines, dtype=self.dtype, sources=[source], **options)

    def kernel(self, name: str, defines: dict[str, Any], source: str | None = None, **options: Any) -> Kernel:
        """Build the kernel `name` from the file `source`, which by default has the kernel's name."""
        return self.program(source or name, defines, **options).kernel(name)

    def scratch(self, shape: tuple[int, ...], dtype: DTypeLike | None = None) -> Array:
        """Allocate a buffer of zeros that belongs to this pass alone."""
        dtype = self.dtype if dtype is None else dtype
        refuse_oversized(f"The work space of {self.unit}", shape, dtype, self.device)
        array = Array(aligned_zeros(shape, dtype))
        array.initialize(self.device)
        return array

    def shared_scratch(self, purpose: str, *shape: int, dtype: np.dtype | None = None) -> Array:
        """Return a flat buffer that is large enough for `shape`. Its contents last while this unit runs.

        All units of a workflow use the same buffer for a `purpose`, so it is paid for once and stays in
        the cache.
        """
        owner = self.unit if self.unit.workflow is None else self.unit.workflow
        buffers = _SHARED_SCRATCH.setdefault(owner, {})
        dtype = self.dtype if dtype is None else dtype
        key, size = (purpose, dtype, self.device), math.prod(shape)
        array, version_when_new = buffers.get(key, (Array(), None))
        if array.size < size:
            refuse_oversized(f"The work space of {self.unit}", shape, dtype, self.device)
            # An unused Array grows in place, so that the units that hold it go on sharing it. A used one must
            # be replaced instead, because a kernel refuses an Array whose size has changed since a launch.
            has_been_used = array.version != version_when_new
            if has_been_used:
                array = Array()
            array.reset(aligned_zeros(size, dtype))
            array.initialize(self.device)
            buffers[key] = array, array.version
        return array

    def table(self, values: ArrayLike) -> Array:
        """Put a table of integers on the device."""
        array = Array(np.array(values, np.int32))
        array.initialize(self.device)
        return array


def rounded(values: np.ndarray, precision: str) -> np.ndarray:
    """Return an operand with the rounding that `precision` asks for, in its own dtype.

    ``"fast"`` only allows a kernel to round, so NumPy does not.
    """
    if precision not in ROUNDED_TYPES:
        return values
    return values.astype(ROUNDED_TYPES[precision]).astype(values.dtype)


def require_float32_if_rounded(unit: AcceleratedUnit, precision: str, dtype: np.dtype) -> None:
    """Refuse a `precision` that rounds the operands, unless they are float32."""
    if precision in ROUNDED_TYPES and dtype != np.float32:
        raise BadFormatError(f"input_precision={precision!r} of {unit} needs float32, not {dtype}.")


def panel_edges(length: int, width: int, most_vectors: int) -> list[int]:
    """Cut the `length` columns of a product's result into panels, and return the bounds between the panels.

    A *panel* is a strip of neighbouring columns that one register block spans. It has at most `most_vectors`
    vectors of `width` values, and the vectors are spread evenly among the panels. For example,
    ``panel_edges(38, 4, 3)`` is ``[0, 8, 20, 28, 38]``: panels of 2, 3, 2 and 3 vectors.

    If `width` does not divide `length`, the last vector is moved back, and overlaps the one before. The last
    panel is always one of the widest, so that both of those vectors lie in it.
    """
    vector_count = ceil_div(length, width)
    panel_count = ceil_div(vector_count, most_vectors)
    return [min(length, vector_count * index // panel_count * width) for index in range(panel_count + 1)]


def vector_starts(edges: Sequence[int], choice: Choice) -> np.ndarray:
    """Return the first column of each vector of the panels between `edges`, as (panels, vectors).

    A vector that would run past the end of its panel is moved back. In kernels, ``COLUMN_START`` does this.
    """
    offsets = np.arange(choice.columns) * choice.width
    return np.array(
        [np.minimum(first + offsets, end - choice.width) for first, end in itertools.pairwise(edges)]
    )
