"""Operations that change where a batch lives, or how its values are typed and arranged."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from veles_lite.error import BadFormatError, ConfigError, MissingExtraError
from veles_lite.loader.pipeline.kernels import C_TYPES, image_kernel, minibatch_kernel, over_runs
from veles_lite.loader.pipeline.operation import (
    AllocationQuery,
    Code,
    Context,
    Operation,
    PortableOperation,
    State,
    declare_buffer,
)
from veles_lite.memory import Array

#: Maps each channels-first layout to its channels-last one. ``layout in CHANNELS_LAST`` is therefore true for
#: a layout that has its channels first.
CHANNELS_LAST = {"NCHW": "NHWC", "NCT": "NTC"}


def _unchanged(batch: Any, destination: Any, context: Context) -> Any:
    return batch


def _numeric_type(dtype: DTypeLike) -> str:
    try:
        if np.dtype(dtype).kind in "uif":
            return np.dtype(dtype).name
    except TypeError:
        pass
    raise ConfigError(f"{dtype!r} is no numeric type of NumPy's.")


def store_rounded(values: np.ndarray, destination: np.ndarray) -> np.ndarray:
    """Copy floats into `destination`, rounded and saturated for integers. `values` is overwritten."""
    if destination.dtype.kind != "f":
        limits = np.iinfo(destination.dtype)
        np.clip(values, limits.min, limits.max, out=values)
        np.floor(np.add(values, 0.5, out=values), out=values)
    np.copyto(destination, values, casting="unsafe")
    return destination


class ToDevice(Operation):
    """Marks where batches move to the loader's device. The operations after it run as kernels."""

    IS_DETERMINISTIC = True

    def __init__(self) -> None:
        self.device: Any = None

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, AllocationQuery | None]:
        if self.device is None:
            return previous_state, None
        return previous_state.replace(device=self.device, contiguous=True), None

    def generate_code(self) -> Code:
        return _unchanged  # The loader does the copying, since it may upload the whole data set just once.


class Convert(PortableOperation):
    """Changes the type of the values without scaling them. Integers are rounded and saturated."""

    IS_DETERMINISTIC = True

    def __init__(self, dtype: DTypeLike) -> None:
        self.dtype = _numeric_type(dtype)

    def runs_on_device(self) -> bool:
        return np.dtype(self.dtype) in C_TYPES

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, AllocationQuery | None]:
        return declare_buffer(previous_state, dtype=self.dtype)

    def kernel_tables(self) -> tuple[Array | None, Array | None]:
        """Return the kernels' arguments ``mean`` and ``scale``. A plain conversion has neither."""
        return None, None

    def _numpy_code(self) -> Code:
        # Values that may need rounding or saturating pass through a float64 buffer.
        is_direct = np.dtype(self.dtype).kind == "f" or np.can_cast(self.state.dtype, self.dtype)
        scratch = np.empty((0 if is_direct else self.state.batch_size, *self.state.shape))

        def convert(batch: np.ndarray, destination: np.ndarray, context: Context) -> np.ndarray:
            values = destination if is_direct else scratch[: len(batch)]
            np.copyto(values, batch, casting="unsafe")
            return destination if is_direct else store_rounded(values, destination)

        return convert

    def _ocl_code(self) -> Code:
        kernel, tables = minibatch_kernel("convert", self.state, self.dtype), self.kernel_tables()
        return lambda batch, destination, context: kernel(batch, destination, *tables)


class ToIndices(Convert):
    """Ends the pipeline of a net that takes integer tokens. NaN, which marks padding, becomes -1.

    The loader adds this step itself, so it is not in a stored pipeline.
    """

    MAPPING = "_to_indices"
    IS_DETERMINISTIC = True

    def runs_on_device(self) -> bool:
        return True

    def _numpy_code(self) -> Code:
        def convert(batch: np.ndarray, destination: np.ndarray, context: Context) -> np.ndarray:
            destination.fill(-1)
            np.copyto(destination, batch, casting="unsafe", where=batch >= 0)
            return destination

        return convert


class View(PortableOperation):
    """Reads a sample's bytes as another type or shape, without a copy if they are contiguous.

    One length in `shape` may be -1.
    """

    IS_DETERMINISTIC = True

    def __init__(self, dtype: DTypeLike | None = None, shape: Sequence[int] | None = None) -> None:
        self.dtype = None if dtype is None else _numeric_type(dtype)
        self.shape = None if shape is None else tuple(np.atleast_1d(shape).tolist())

    def runs_on_device(self) -> bool:
        return self.dtype is None or np.dtype(self.dtype) in C_TYPES

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, AllocationQuery | None]:
        state = previous_state
        dtype = np.dtype(self.dtype or state.dtype)
        try:
            flat = np.empty(state.size, state.dtype).view(dtype)
            shape = flat.reshape(self.shape or (*state.shape[:-1], -1)).shape
        except (ValueError, TypeError):
            raise BadFormatError(f"{self} does not fit samples of {state.shape} {state.dtype}.") from None
        self._result = state.replace(shape=shape, dtype=dtype, contiguous=True, layout="NHWC")
        # Only contiguous bytes can be read as another type or shape, so others are first copied to a buffer.
        return self._result, None if state.contiguous else AllocationQuery(state.shape, state.dtype)

    def _numpy_code(self) -> Code:
        def view(batch: np.ndarray, destination: np.ndarray | None, context: Context) -> np.ndarray:
            if destination is not None:
                destination[...] = batch
                batch = destination
            return batch.reshape(-1).view(self._result.dtype).reshape(len(batch), *self._result.shape)

        return view

    def _ocl_code(self) -> Code:
        return _unchanged


class ToLayout(PortableOperation):
    """Puts images in ``"NHWC"`` or ``"NCHW"`` order, or sequences in ``"NTC"`` or ``"NCT"``.

    On the host the result is a view. On a device, samples of several channels are copied.
    """

    IS_DETERMINISTIC = True

    def __init__(self, layout: str) -> None:
        if layout not in (*CHANNELS_LAST, *CHANNELS_LAST.values()):
            raise ConfigError(
                f"A layout is 'NHWC' or 'NCHW', or for sequences 'NTC' or 'NCT', not {layout!r}."
            )
        self.layout = layout

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, AllocationQuery | None]:
        state = previous_state
        if (rank := len(state.shape)) != len(self.layout) - 1:
            needed = "sequences" if "T" in self.layout else "images"
            raise BadFormatError(f"{self} needs {needed}, but samples have the shape {state.shape}.")
        was_channels_first = state.layout in CHANNELS_LAST
        is_channels_first = self.layout in CHANNELS_LAST
        #: How many leading axes of a sample move to its end. Seen as a matrix whose rows are those axes, the
        #: sample is then transposed.
        self.split = 0
        if was_channels_first != is_channels_first:
            self.split = rank - 1 if is_channels_first else 1
        #: The new order of a batch's axes.
        self.axes = (0, *(1 + (axis + self.split) % rank for axis in range(rank)))
        self._height = math.prod(state.shape[: self.split])
        # A matrix with one row or one column is the same in memory as its transpose.
        self._reorders_values = self._height not in (1, state.size)
        state = state.replace(shape=state.shape[self.split :] + state.shape[: self.split], layout=self.layout)
        if self._reorders_values and state.device is not None:
            return declare_buffer(state)
        return state.replace(contiguous=state.contiguous and not self._reorders_values), None

    def _numpy_code(self) -> Code:
        return lambda batch, destination, context: batch.transpose(self.axes)

    def _ocl_code(self) -> Code:
        if not self._reorders_values:
            return _unchanged
        state, width = self.state, self.state.size // self._height
        kernel = image_kernel("transpose", state, (self._height, width, 1), (width, self._height))
        over_runs(kernel, state.batch_size * width, self._height)
        return lambda batch, destination, context: kernel(batch, destination)


class ReverseChannels(Operation):
    """Turns RGB images into BGR, on the host. A fourth channel stays last."""

    IS_DETERMINISTIC = True

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, AllocationQuery | None]:
        state = previous_state
        if state.layout != "NHWC" or len(state.shape) != 3 or state.shape[2] not in (3, 4):
            raise BadFormatError(f"{self} needs colour images, but samples have the shape {state.shape}.")
        self._order = [2, 1, 0, 3][: state.shape[2]]
        return declare_buffer(state)

    def generate_code(self) -> Code:
        return lambda batch, destination, context: np.take(batch, self._order, -1, destination)

    def export_onnx(self, graph: Any, x: str) -> str:
        return graph.node("Gather", x, self._order, axis=3)


class ToTensor(Operation):
    """Ends a pipeline that feeds PyTorch: iterating gives tensors that share the loader's memory."""

    IS_DETERMINISTIC = True

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, AllocationQuery | None]:
        return previous_state, None

    def generate_code(self) -> Code:
        try:
            import torch
        except ImportError as error:
            raise MissingExtraError("ToTensor needs PyTorch. Install it with: pip install torch") from error
        return lambda batch, destination, context: torch.from_numpy(batch)
