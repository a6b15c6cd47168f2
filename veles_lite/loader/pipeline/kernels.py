"""Builds the kernels of pipeline steps, which are no units themselves."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from zope.interface import implementer

from veles_lite.accelerated_units import AcceleratedUnit, IOpenCLUnit
from veles_lite.kernels import Kernel
from veles_lite.loader.pipeline.operation import State

#: The types in which samples can live on a device.
C_TYPES: dict[np.dtype, str] = {np.dtype("u1"): "uchar", np.dtype("f4"): "float", np.dtype("f8"): "double"}
_IMAGE_SIZES = ("IN_HEIGHT", "IN_WIDTH", "CHANNELS", "OUT_HEIGHT", "OUT_WIDTH")


@implementer(IOpenCLUnit)
class _Builder(AcceleratedUnit):
    def ocl_init(self) -> None:
        pass

    def ocl_run(self) -> None:
        pass


def arithmetic_type(state: State, *results: DTypeLike) -> np.dtype:
    """The floating-point type in which batches like `state` become values of the types `results`."""
    dtypes = (state.precision, state.dtype, *results)
    return np.result_type(*(dtype for dtype in dtypes if np.dtype(dtype).kind == "f"))


def _build(
    stem: str, name: str, state: State, result: DTypeLike, sizes: dict[str, int], **options: Any
) -> Kernel:
    """A kernel that reads batches like `state` and writes values of the type `result`."""
    builder = _Builder(None, name="pipeline")
    builder.initialize(device=state.device)
    defines = {
        "SOURCE": C_TYPES[state.dtype],
        "RESULT": C_TYPES[np.dtype(result)],
        "ANSWER": C_TYPES[state.precision],
    }
    real = arithmetic_type(state, result)
    sizes = {"ROWS": state.batch_size, **sizes}
    return builder.build_program(defines, dtype=real, sources=[stem], sizes=sizes, **options).kernel(name)


def over_runs(kernel: Kernel, lines: int, length: int) -> Kernel:
    """Set the work size for a ``FOR_EACH_RUN``."""
    return kernel.spread(lines, length) if kernel.device.profile == "cpu" else kernel.spread(lines * length)


def image_kernel(name: str, state: State, shape: tuple[int, ...], output_size: tuple[int, ...]) -> Kernel:
    """A kernel of ``augment.cl``, for samples read as `shape`."""
    sizes = dict(zip(_IMAGE_SIZES, (*shape, *output_size), strict=True))
    return _build("augment", name, state, state.dtype, sizes, elements=state.batch_size * state.size)


def moving_gather_kernel(state: State, result: DTypeLike, target_length: int) -> Kernel:
    """The kernel of ``gather_moved.cl``, set to run over the images of a batch."""
    sizes = dict(zip(_IMAGE_SIZES, (*state.shape, *state.shape[:2]), strict=True))
    sizes |= {"LENGTH": state.size, "TARGET_LENGTH": target_length}
    kernel = _build(
        "gather_moved", "gather_moved", state, result, sizes, elements=state.batch_size * state.size
    )
    return kernel.spread(state.batch_size, state.size)


def minibatch_kernel(name: str, state: State, result: DTypeLike, target_length: int = 0) -> Kernel:
    """A kernel of ``minibatch.cl``, set to run over the values of a batch."""
    sizes = {"LENGTH": state.size, "TARGET_LENGTH": target_length}
    return over_runs(_build("minibatch", name, state, result, sizes), state.batch_size, state.size)
