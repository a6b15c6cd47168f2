"""One call: its operands go to the device in the units' layout, units run, and results come back."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any, Self

import numpy as np

from veles_lite.backends import Device, NumpyDevice
from veles_lite.error import BadFormatError
from veles_lite.functional import caches
from veles_lite.functional.layout import Transposer
from veles_lite.memory import Array, refuse_oversized

Shape = tuple[int, ...]


class UnitPair:
    """A forward unit, and its gradient unit once one is needed. Each call lends them Arrays of its own."""

    def __init__(self, forward: Any, device: Device, results: tuple[str, ...]) -> None:
        self.device, self.forward, self.gradient = device, forward, None
        self.results = self._initialize(forward, results)
        self.gradients: dict[str, tuple[Shape, np.dtype]] = {}
        #: Kernels hold on to the Arrays of their last launch, so these count as the layer's.
        self.nbytes = _bytes_held(forward)

    def add_gradient(self, unit_class: type, err_output: Array, results: tuple[str, ...]) -> None:
        gradient = unit_class(None, name=self.forward.name, apply_gradient=False).link_forward(self.forward)
        gradient.err_output = err_output
        self.gradients, self.gradient = self._initialize(gradient, results), gradient
        self.nbytes += _bytes_held(gradient)

    def _initialize(self, unit: Any, results: tuple[str, ...]) -> dict[str, tuple[Shape, np.dtype]]:
        unit.initialize(device=self.device)
        arrays = {name: array for name in results if (array := getattr(unit, name))}
        for array in arrays.values():
            caches.return_temporary(self.device, array)
        return {name: (array.shape, array.dtype) for name, array in arrays.items()}


class Call:
    """A context that lends out cached layers and temporaries, and takes them back at its end.

    `input` sets the form of all results: Array or ndarray, and with or without a batch axis.
    """

    def __init__(self, name: str, device: Device, layout: str, input: Any) -> None:
        self.name, self.device, self.channels_first = name, device, layout == "NCHW"
        self.input = self._real("input", input)
        if self.input.ndim not in (3, 4):
            raise BadFormatError(
                f"'input' of {name} must have the axes {layout} or {layout[1:]}, not the shape "
                f"{self.input.shape}."
            )
        self.batched = self.input.ndim == 4
        self._layers: list[tuple[Hashable, UnitPair]] = []
        self._temporaries: list[Array] = []

    def __enter__(self) -> Self:
        caches.lock.acquire()
        return self

    def __exit__(self, *failure: object) -> None:
        try:
            for key, layer in self._layers:
                caches.layers.put(key, layer)
            for array in self._temporaries:
                caches.return_temporary(self.device, array)
        finally:
            caches.lock.release()

    def operand(self, name: str, value: Any) -> Any:
        """`value` as an Array or ndarray, checked to be of the input's type."""
        value = self._real(name, value)
        if value.dtype != self.input.dtype:
            raise BadFormatError(f"{self.name} has a {self.input.dtype} input but a {value.dtype} {name}.")
        return value

    def on_device(self, value: Any) -> Array:
        if isinstance(value, Array):
            value.initialize(None if isinstance(self.device, NumpyDevice) else self.device)
            return value
        if isinstance(self.device, NumpyDevice):
            return Array(value)
        array = self._temporary(value.shape, value.dtype)
        array.assign(value)
        return array

    def images(self) -> Array:
        """The input on the device, as NHWC."""
        return self._to_units(self.input, self._images_shape())

    def stand_in_images(self) -> Array:
        """An Array like `images`, for a unit that does not read it."""
        return self._temporary(self._images_shape(), self.input.dtype)

    def errors(self, grad_output: Any, layer: UnitPair) -> Array:
        """`grad_output` on the device, in the layout of the layer's output."""
        grad_output, (shape, _) = self.operand("grad_output", grad_output), layer.results["output"]
        if grad_output.shape != self._users_shape(shape):
            raise BadFormatError(
                f"'grad_output' of {self.name} has the shape {grad_output.shape}, but the output has "
                f"{self._users_shape(shape)}."
            )
        return self._to_units(grad_output, shape)

    def layer(self, unit_class: type, settings: dict[str, Any], *results: str, **inputs: Array) -> UnitPair:
        """A unit on these `inputs`, with temporaries as its `output` and the further `results`."""
        operands = tuple((name, array.shape, array.dtype) for name, array in inputs.items())
        key = self.device, unit_class, self.name, tuple(settings.items()), operands
        layer = caches.layers.take(key)
        forward = layer.forward if layer else unit_class(None, name=self.name, **settings)
        for name, array in inputs.items():
            setattr(forward, name, array)
        layer = layer or UnitPair(forward, self.device, ("output", *results))
        self._layers.append((key, layer))
        self._lend(forward, layer.results)
        return layer

    def run(self, unit_class: type, settings: dict[str, Any], *results: str, **inputs: Array) -> Any:
        """Run such a unit, and give it."""
        forward = self.layer(unit_class, settings, *results, **inputs).forward
        forward.run()
        return forward

    def run_gradient(self, layer: UnitPair, unit_class: type, err_output: Array, *results: str) -> Any:
        """Run the layer's gradient unit, with temporaries as `err_input` and `results`, and give it."""
        if layer.gradient is None:
            layer.add_gradient(unit_class, err_output, ("err_input", *results))
        gradient: Any = layer.gradient
        gradient.err_output = err_output
        self._lend(gradient, layer.gradients)
        gradient.run()
        return gradient

    def transposed(self, array: Array, rows: int, columns: int, shape: Shape) -> Array:
        """`array`, taken as a batch of `rows` by `columns` matrices, transposed and given `shape`."""
        if array.shape == shape and 1 in (rows, columns):
            return array
        return self.run(Transposer, {"rows": rows, "columns": columns, "shape": shape}, input=array).output

    def image_result(self, array: Array) -> Any:
        """An NHWC or (batch, channels) temporary as the caller gets it, in the caller's layout."""
        pixels = math.prod(array.shape[1:-1]) if self.channels_first else 1
        return self.result(self.transposed(array, pixels, array.shape[-1], self._users_shape(array.shape)))

    def result(self, array: Array) -> Any:
        """A temporary as the caller gets it. If the caller keeps its memory, it leaves the pool."""
        if not isinstance(self.input, Array) and array.device is not None:
            return np.array(array.mem)
        self._temporaries.remove(array)
        return array if isinstance(self.input, Array) else array.mem

    def _real(self, name: str, value: Any) -> Any:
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

    def _users_shape(self, shape: Shape) -> Shape:
        shape = (shape[0], shape[-1], *shape[1:-1]) if self.channels_first else shape
        return shape if self.batched else shape[1:]

    def _to_units(self, value: Any, shape: Shape) -> Array:
        pixels = math.prod(shape[1:-1]) if self.channels_first else 1
        return self.transposed(self.on_device(value), shape[-1], pixels, shape)

    def _lend(self, unit: Any, results: dict[str, tuple[Shape, np.dtype]]) -> None:
        for name, (shape, dtype) in results.items():
            setattr(unit, name, self._temporary(shape, dtype))

    def _temporary(self, shape: Shape, dtype: np.dtype) -> Array:
        self._temporaries.append(array := caches.take_temporary(self.device, shape, dtype))
        return array


def _bytes_held(unit: object) -> int:
    return sum(value.nbytes for value in vars(unit).values() if isinstance(value, Array))
