"""Builds the kernels of pipeline operations, from the files in ``ocl/loader``."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from veles_lite.accelerated_units import AcceleratedUnit
from veles_lite.kernels import Kernel
from veles_lite.loader.pipeline.operation import State

#: The types in which samples can live on a device.
C_TYPES: dict[np.dtype, str] = {np.dtype("u1"): "uchar", np.dtype("f4"): "float", np.dtype("f8"): "double"}
_INDEX_TYPES = {np.dtype("i4"): "int", np.dtype("i8"): "long"}
_IMAGE_SIZES = ("IN_HEIGHT", "IN_WIDTH", "CHANNELS", "OUT_HEIGHT", "OUT_WIDTH")


class _Builder(AcceleratedUnit):
    """An empty unit. Only units can build programs, and an operation is not one."""

    def ocl_init(self) -> None:
        pass

    def ocl_run(self) -> None:
        pass


def arithmetic_type(state: State, *results: DTypeLike) -> np.dtype:
    """Return the floating-point type in which to compute values of the types `results` from `state`."""
    dtypes = (state.precision, state.dtype, *results)
    return np.result_type(*(dtype for dtype in dtypes if np.dtype(dtype).kind == "f"))


def _build(
    source: str, name: str, state: State, result: DTypeLike, sizes: dict[str, int], **options: Any
) -> Kernel:
    """Return a kernel that reads batches like `state` and writes values of the type `result`."""
    builder = _Builder(None, name="pipeline")
    builder.initialize(device=state.device)
    types = C_TYPES | _INDEX_TYPES
    defines = {
        "SOURCE": types[state.dtype],
        "RESULT": types[np.dtype(result)],
        "GIVES_INDICES": np.dtype(result) in _INDEX_TYPES,
        "TARGET": C_TYPES[state.precision],
    }
    real = arithmetic_type(state, result)
    sizes = {"ROWS": state.batch_size, **sizes}
    return builder.build_program(defines, dtype=real, sources=[source], sizes=sizes, **options).kernel(name)


def over_runs(kernel: Kernel, lines: int, length: int) -> Kernel:
    """Set the work size of a kernel that loops with ``FOR_EACH_RUN`` over `lines` of `length` values."""
    return kernel.spread(lines, length) if kernel.device.profile == "cpu" else kernel.spread(lines * length)


def image_kernel(name: str, state: State, shape: tuple[int, ...], output_size: tuple[int, ...]) -> Kernel:
    """Return a kernel of ``augment.cl`` that reads each sample as an image of `shape`."""
    sizes = dict(zip(_IMAGE_SIZES, (*shape, *output_size), strict=True))
    return _build("augment", name, state, state.dtype, sizes, elements=state.batch_size * state.size)


def moving_gather_kernel(state: State, result: DTypeLike, target_length: int) -> Kernel:
    """Return the kernel of ``gather_moved.cl``, set to run over the images of a batch."""
    sizes = dict(zip(_IMAGE_SIZES, (*state.shape, *state.shape[:2]), strict=True))
    sizes |= {"LENGTH": state.size, "TARGET_LENGTH": target_length}
    kernel = _build(
        "gather_moved", "gather_moved", state, result, sizes, elements=state.batch_size * state.size
    )
    return kernel.spread(state.batch_size, state.size)


def minibatch_kernel(name: str, state: State, result: DTypeLike, target_length: int = 0) -> Kernel:
    """Return a kernel of ``minibatch.cl``, set to run over the values of a batch."""
    sizes = {"LENGTH": state.size, "TARGET_LENGTH": target_length}
    return over_runs(_build("minibatch", name, state, result, sizes), state.batch_size, state.size)
