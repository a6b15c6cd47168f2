"""How a functional call runs on units, and what is cached between calls.

A call moves its operands to the device in the units' layout, runs the units, and brings the results back.
"""

from __future__ import annotations

import math
import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any, Generic, Protocol, Self, TypeVar

import numpy as np

from veles_lite.accelerated_units import AcceleratedUnit
from veles_lite.backends import Device, NumpyDevice
from veles_lite.error import BadFormatError
from veles_lite.memory import Array, aligned_zeros, refuse_oversized
from veles_lite.settings import REQUIRED, setting
from veles_lite.workflow import Workflow
from veles_lite.znicz.compute.moves import Copying

Shape = tuple[int, ...]
Tensor = np.ndarray | Array

#: The limits of the two caches. Each may hold `MAX_BYTES`.
MAX_UNITS = 64
MAX_TEMPORARIES = 128
MAX_BYTES = 256 << 20

#: A call holds this lock. Cached units and kernels remember their arguments, so threads must take turns.
lock = threading.RLock()


class _Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


_Item = TypeVar("_Item", bound=_Sized)


class Pool(Generic[_Item]):
    """A cache of idle items by key. Beyond `capacity` items or `MAX_BYTES`, it drops the oldest."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.nbytes = capacity, 0
        self._by_key: dict[Hashable, list[_Item]] = {}
        #: The key and the size of each item, by its id. The oldest comes first.
        self._by_age: OrderedDict[int, tuple[Hashable, int]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._by_age)

    def take(self, key: Hashable) -> _Item | None:
        """Remove and return the item that was put last under `key`, if there is one."""
        return self._remove(key, -1) if key in self._by_key else None

    def put(self, key: Hashable, item: _Item) -> None:
        size = item.nbytes
        self._by_key.setdefault(key, []).append(item)
        self._by_age[id(item)] = key, size
        self.nbytes += size
        while len(self) > self.capacity or (self.nbytes > MAX_BYTES and len(self) > 1):
            self._drop_oldest()

    def clear(self) -> None:
        while self:
            self._drop_oldest()

    def _drop_oldest(self) -> None:
        key, _ = next(iter(self._by_age.values()))
        self._remove(key, 0)

    def _remove(self, key: Hashable, index: int) -> _Item:
        item = self._by_key[key].pop(index)
        if not self._by_key[key]:
            del self._by_key[key]
        self.nbytes -= self._by_age.pop(id(item))[1]
        return item


layers: Pool[UnitPair] = Pool(MAX_UNITS)
temporaries: Pool[Array] = Pool(MAX_TEMPORARIES)


def take_temporary(device: Device, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """Return an uninitialized Array on `device`.

    Queued kernels may still read it, which is safe because the queue runs in order.
    """
    array = temporaries.take((device, shape, dtype))
    if array is None:
        refuse_oversized("An array", shape, dtype, device)
        array = Array(aligned_zeros(shape, dtype))
        array.initialize(device)
    return array


def return_temporary(device: Device, array: Array) -> None:
    temporaries.put((device, array.shape, array.dtype), array)


class UnitPair:
    """A cached forward unit, with its gradient unit once a call has needed one.

    The units own no results: each call lends them temporaries, whose shapes and types are noted here.
    """

    def __init__(self, forward: Any, device: Device, results: tuple[str, ...]) -> None:
        self.device, self.forward, self.gradient = device, forward, None
        self.results = self._initialize(forward, results)
        self.gradients: dict[str, tuple[Shape, np.dtype]] = {}
        #: Kernels hold on to the Arrays of their last launch, so the cache counts those too.
        self.nbytes = _bytes_held(forward)

    def add_gradient(self, unit_class: type, err_output: Array, results: tuple[str, ...]) -> None:
        gradient = unit_class(None, name=self.forward.name, apply_gradient=False).link_forward(self.forward)
        gradient.err_output = err_output
        self.gradients, self.gradient = self._initialize(gradient, results), gradient
        self.nbytes += _bytes_held(gradient)

    def _initialize(
        self, unit: AcceleratedUnit, results: tuple[str, ...]
    ) -> dict[str, tuple[Shape, np.dtype]]:
        """Initialize `unit`, give its `results` to the pool, and return their shapes and types."""
        unit.initialize(device=self.device)
        arrays = {name: array for name in results if (array := getattr(unit, name))}
        for array in arrays.values():
            return_temporary(self.device, array)
        return {name: (array.shape, array.dtype) for name, array in arrays.items()}


class Call:
    """A context that lends out cached layers and temporaries, and takes them back at its end.

    All results take the form of `input`: they are Arrays or ndarrays, with or without a batch axis.
    """

    def __init__(self, name: str, device: Device, layout: str, input: Tensor) -> None:
        self.name, self.device, self.channels_first = name, device, layout == "NCHW"
        self.input = self._check_operand("input", input)
        if self.input.ndim not in (3, 4):
            raise BadFormatError(
                f"'input' of {name} must have the axes {layout} or {layout[1:]}, not the shape "
                f"{self.input.shape}."
            )
        self.batched = self.input.ndim == 4
        self._layers: list[tuple[Hashable, UnitPair]] = []
        self._temporaries: list[Array] = []

    def __enter__(self) -> Self:
        lock.acquire()
        return self

    def __exit__(self, *failure: object) -> None:
        try:
            for key, layer in self._layers:
                layers.put(key, layer)
            for array in self._temporaries:
                return_temporary(self.device, array)
        finally:
            lock.release()

    def operand(self, name: str, value: Tensor) -> Tensor:
        """Return `value` as an Array or an ndarray, after checking that it has the input's type."""
        value = self._check_operand(name, value)
        if value.dtype != self.input.dtype:
            raise BadFormatError(f"{self.name} has a {self.input.dtype} input but a {value.dtype} {name}.")
        return value

    def on_device(self, value: Tensor) -> Array:
        """Return an operand as an Array on the device."""
        if isinstance(value, Array):
            value.initialize(None if isinstance(self.device, NumpyDevice) else self.device)
            return value
        if isinstance(self.device, NumpyDevice):
            return Array(value)
        array = self._temporary(value.shape, value.dtype)
        array.assign(value)
        return array

    def images(self) -> Array:
        """Return the input on the device, as NHWC images."""
        return self._to_units_layout(self.input, self._images_shape())

    def placeholder_images(self) -> Array:
        """Return an uninitialized Array like `images`, for a unit that needs only its shape."""
        return self._temporary(self._images_shape(), self.input.dtype)

    def errors(self, grad_output: Tensor, layer: UnitPair) -> Array:
        """Return `grad_output` on the device, in the layout of the layer's output."""
        grad_output, (shape, _) = self.operand("grad_output", grad_output), layer.results["output"]
        if grad_output.shape != self._in_callers_layout(shape):
            raise BadFormatError(
                f"'grad_output' of {self.name} has the shape {grad_output.shape}, but the output has "
                f"{self._in_callers_layout(shape)}."
            )
        return self._to_units_layout(grad_output, shape)

    def layer(self, unit_class: type, settings: dict[str, Any], *results: str, **inputs: Array) -> UnitPair:
        """Return an initialized unit that reads `inputs`. Its `output` and `results` are temporaries."""
        operands = tuple((name, array.shape, array.dtype) for name, array in inputs.items())
        key = self.device, unit_class, self.name, tuple(settings.items()), operands
        layer = layers.take(key)
        forward = layer.forward if layer else unit_class(None, name=self.name, **settings)
        for name, array in inputs.items():
            setattr(forward, name, array)
        layer = layer or UnitPair(forward, self.device, ("output", *results))
        self._layers.append((key, layer))
        self._lend(forward, layer.results)
        return layer

    def run(self, unit_class: type, settings: dict[str, Any], *results: str, **inputs: Array) -> Any:
        """Run the unit that `layer` gives for these arguments, and return it."""
        forward = self.layer(unit_class, settings, *results, **inputs).forward
        forward.run()
        return forward

    def run_gradient(self, layer: UnitPair, unit_class: type, err_output: Array, *results: str) -> Any:
        """Run and return the layer's gradient unit. It writes `err_input` and `results` to temporaries."""
        if layer.gradient is None:
            layer.add_gradient(unit_class, err_output, ("err_input", *results))
        gradient: Any = layer.gradient
        gradient.err_output = err_output
        self._lend(gradient, layer.gradients)
        gradient.run()
        return gradient

    def transpose(self, array: Array, rows: int, columns: int, shape: Shape) -> Array:
        """Transpose each `rows` by `columns` matrix of `array`, and return the result in `shape`."""
        if array.shape == shape and 1 in (rows, columns):
            return array
        return self.run(Transposer, {"rows": rows, "columns": columns, "shape": shape}, input=array).output

    def image_result(self, array: Array) -> Tensor:
        """Return an NHWC or (batch, channels) temporary as a result, in the caller's layout."""
        pixels = math.prod(array.shape[1:-1]) if self.channels_first else 1
        return self.result(
            self.transpose(array, pixels, array.shape[-1], self._in_callers_layout(array.shape))
        )

    def result(self, array: Array) -> Tensor:
        """Return a temporary as a result: either a copy, or its own memory, which then leaves the pool."""
        if not isinstance(self.input, Array) and array.device is not None:
            return np.array(array.mem)
        self._temporaries.remove(array)
        return array if isinstance(self.input, Array) else array.mem

    def _check_operand(self, name: str, value: Tensor) -> Tensor:
        if not isinstance(value, Array):
            value = np.asarray(value)
        elif not value:
            raise BadFormatError(f"{name!r} of {self.name} is an empty Array.")
        if value.dtype not in (np.float32, np.float64):
            raise BadFormatError(f"{name!r} of {self.name} must be float32 or float64, not {value.dtype}.")
        if not value.size:
            raise BadFormatError(f"{name!r} of {self.name} is empty: its shape is {value.shape}.")
        refuse_oversized(f"{name!r} of {self.name}", value.shape, value.dtype, self.device)
        return value

    def _images_shape(self) -> Shape:
        shape = self.input.shape if self.batched else (1, *self.input.shape)
        return (shape[0], *shape[2:], shape[1]) if self.channels_first else shape

    def _in_callers_layout(self, shape: Shape) -> Shape:
        shape = (shape[0], shape[-1], *shape[1:-1]) if self.channels_first else shape
        return shape if self.batched else shape[1:]

    def _to_units_layout(self, value: Tensor, shape: Shape) -> Array:
        # For NHWC the matrices have a single column, so transposing them changes nothing.
        pixels = math.prod(shape[1:-1]) if self.channels_first else 1
        return self.transpose(self.on_device(value), shape[-1], pixels, shape)

    def _lend(self, unit: AcceleratedUnit, results: dict[str, tuple[Shape, np.dtype]]) -> None:
        for name, (shape, dtype) in results.items():
            setattr(unit, name, self._temporary(shape, dtype))

    def _temporary(self, shape: Shape, dtype: np.dtype) -> Array:
        self._temporaries.append(array := take_temporary(self.device, shape, dtype))
        return array


def _bytes_held(unit: object) -> int:
    return sum(value.nbytes for value in vars(unit).values() if isinstance(value, Array))


class _Converter(AcceleratedUnit):
    """A unit that converts between PyTorch's conventions and those of the layers."""

    input: Array

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.output = Array()
        self.demand("input")


class Transposer(_Converter):
    """Transposes each matrix of its input, which converts between NCHW and NHWC."""

    rows: int = setting(REQUIRED, "The number of rows in each matrix of the input.")
    columns: int = setting(REQUIRED, "The number of columns in each matrix of the input.")
    shape: Shape = setting(REQUIRED, "The shape that the output is given.")

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        if super().initialize(device=device, **kwargs):
            return True  # This asks to be initialized again, once the input exists.
        self.batch = self.input.size // (self.rows * self.columns)
        self.allocate("output", self.shape, self.input.dtype)
        return None

    def numpy_run(self) -> None:
        self.output.map_invalidate()
        matrices = self.input.mem.reshape(self.batch, self.rows, self.columns)
        self.output.mem.reshape(self.batch, self.columns, self.rows)[...] = matrices.swapaxes(1, 2)

    def ocl_init(self) -> None:
        sides = self.rows, self.columns
        self.transpose_ = Copying(order=(0, 2, 1)).launcher(
            self, (self.batch, *sides), (self.batch, *sides[::-1])
        )

    def ocl_run(self) -> None:
        self.transpose_(self.input, self.output)


class PlaneIndexer(_Converter):
    """Converts max pooling's flat offsets in an NHWC batch to PyTorch's int64 indices, ``y * width + x``."""

    pixels: int = setting(REQUIRED, "The number of pixels in an image.")

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        if super().initialize(device=device, **kwargs):
            return True
        self.allocate("output", self.input.shape, np.int64)
        return None

    def numpy_run(self) -> None:
        self.output.assign(self.input.mem // self.input.shape[-1] % self.pixels)

    def ocl_init(self) -> None:
        self.build_program(dtype="f", sources=["layout"])
        self.index_ = self.get_kernel("plane_indices").spread(self.input.size)

    def ocl_run(self) -> None:
        self.index_(self.input, self.output, self.input.size, self.pixels, self.input.shape[-1])
