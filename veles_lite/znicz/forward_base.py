"""The base of every layer's forward unit.

To write a layer, read ``docs/own-units.rst``; ``normalization.py`` is a short example. Three conventions
recur in the layers. An attribute that ends in an underscore is not pickled, and is made again by
``initialize``. An empty `Array` is false, so ``self.bias or None`` passes a kernel a null pointer if there is
no bias. And ``TRAITS`` declares what the planner may assume about a class (see
`veles_lite.net.layer.Traits`).
"""

from __future__ import annotations

import contextlib
import math
from typing import Any, TypeGuard

import numpy as np

from veles_lite import prng
from veles_lite.accelerated_units import AcceleratedUnit
from veles_lite.backends import Device
from veles_lite.error import BadFormatError, UserError
from veles_lite.memory import Array
from veles_lite.mutable import Bool
from veles_lite.net.layer import (
    STEPWISE,
    WITHOUT_STEPS,
    Accesses,
    Layer,
    Padding,
    Settings,
    Shapes,
    traits_of,
)
from veles_lite.net.onnx import Port
from veles_lite.net.provenance import Provenance, plain
from veles_lite.net.registry import mapping_of, register
from veles_lite.net.value import Value
from veles_lite.settings import boolean, integers, keywords_of, number, one_of, setting
from veles_lite.support.dtypes import INTEGER_TYPES, precision_of
from veles_lite.units import InterfaceError
from veles_lite.workflow import Workflow
from veles_lite.znicz.bases.padded import PaddedForward

__all__ = ["Forward"]

_FILLING = one_of("uniform", "gaussian", "constant")


class Forward(AcceleratedUnit, Layer):
    """The base of a layer's forward unit, which computes `output` from `input`.

    A subclass with a ``MAPPING`` is a layer type. `veles_lite.net.layer.Layer` lists what it can declare.

    `training`, `batch_size`, `batch_offset` and `total_batch_size` describe the current minibatch, and
    are meant to be linked from the loader.
    """

    include_bias: bool = setting(True, "Whether the layer has a bias, if it can have one.", boolean)
    weights_filling: str = setting(
        "uniform", "How the starting weights are drawn.", _FILLING, may_change=True
    )
    weights_stddev: float | None = setting(
        None,
        "The bound, deviation or constant of the starting weights; by default that of He's or Glorot's rule.",
        number(),
        may_change=True,
    )
    bias_filling: str | None = setting(
        None, "How the starting bias is drawn; by default it is zero.", _FILLING, may_change=True
    )
    bias_stddev: float | None = setting(
        None, "The bound, deviation or constant of the starting bias.", number(), may_change=True
    )
    rand: prng.RandomGenerator | None = setting(
        None, "A generator for the starting values, in place of the layer's own stream.", stored=False
    )

    step_phase = "forward"

    input: Array

    def __init__(self, workflow: Workflow | None, *, name: str | None = None, **kwargs: Any) -> None:
        super().__init__(workflow, name=name or self._default_name(workflow), **kwargs)
        self.output, self.weights, self.bias = Array(shallow_pickle=True), Array(), Array()
        for parameter in self.PARAMETERS:
            if not hasattr(self, parameter):
                setattr(self, parameter, Array())
        #: The node of the net that the layer was made from, and the settings that were changed since.
        self.provenance = Provenance()
        #: Whether the minibatch is trained on. It is false in validation, testing and prediction.
        self.training: bool | Bool = True
        #: The number of rows of `input` that hold samples, or None if all do.
        self.batch_size: int | None = None
        #: The position of the first row in the minibatch of all processes, and the size of that minibatch.
        self.batch_offset = 0
        self.total_batch_size: int | None = None
        self.demand("input")

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        register(cls, is_gradient=False)

    @property
    def current_batch_size(self) -> int:
        """The number of rows of `input` that hold samples now."""
        return len(self.input) if self.batch_size is None else self.batch_size

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        """Allocate what `shapes_for` describes, or return True to be called again when the inputs exist."""
        if super().initialize(device=device, **kwargs) or not self.can_initialize():
            return True
        self.check_input_arrays()
        if self._allocates_by_shapes():
            output, parameters = self.shapes_for(*map(Value.of, self.input_arrays()))
            self.allocate_output(output)
            self.allocate_arrays(parameters)
        return None

    def can_initialize(self) -> bool:
        """Return whether the layer can be initialized now. Override it to wait for more than the inputs."""
        return True

    def check_input_arrays(self) -> None:
        """Raise `BadFormatError` unless the linked inputs are Arrays of a type that the layer takes."""
        require_real(self, "input", self.input, or_integers=self.TRAITS.integer_input != "refused")

    def work(self) -> tuple[int, int]:
        """Return a run's floating-point operations and the bytes that it moves, for the profiler.

        The default counts no operations, and one pass over the input and the output.
        """
        return 0, self.input.nbytes + self.output.nbytes

    def allocate_output(self, value: Value | None = None) -> Array:
        """Allocate `output` to hold `value`, which is by default what `shapes_for` gives."""
        if value is None:
            value, _ = self.shapes_for(*map(Value.of, self.input_arrays()))
        self.allocate("output", value.shape, value.dtype).axes = value.axes
        return self.output

    def allocate_arrays(self, shapes: Shapes) -> None:
        """Allocate the parameters, whose `shapes` come from `shapes_for`, and the layer's other arrays."""
        if shapes and type(self).initialize is Forward.initialize:
            raise InterfaceError(
                f"{self} has the parameters {', '.join(shapes)}, but does not say how they start: "
                "write allocate_arrays(self, shapes), and call allocate_parameter there."
            )

    def allocate_weights(
        self, shape: tuple[int, ...], fan_in: int, fan_out: int, rectified: bool = False
    ) -> None:
        """Draw `weights`, unless they have values: by He's rule if `rectified`, and else by Glorot's."""
        deviation = math.sqrt(2 / (fan_in if rectified else fan_in + fan_out))
        default = deviation * math.sqrt(3) if self.weights_filling == "uniform" else deviation
        scale = default if self.weights_stddev is None else self.weights_stddev
        self.allocate_parameter("weights", shape, self.weights_filling, scale)

    def allocate_bias(self, count: int, *more_sizes: int) -> None:
        """Allocate and fill `bias`, by default with zeros, unless it has values or the layer has none."""
        if not self.include_bias:
            self.bias.reset()
            return
        self.allocate_parameter("bias", (count, *more_sizes), *self._bias_filling())

    def allocate_parameter(self, name: str, shape: tuple[int, ...], filling: str, scale: float) -> None:
        """Fill the Array `name` from the layer's own random stream, or check the values that it has.

        The Array is trained, unless `STATE` names it as one that the layer changes by itself.
        """
        if name not in (*self.PARAMETERS, *self.STATE, *super().state_names()):
            self.PARAMETERS = (*self.PARAMETERS, name)
        array, dtype = getattr(self, name, None), precision_of(self.input.dtype)
        if array:
            if array.shape != tuple(shape):
                raise BadFormatError(f"{name!r} of {self} must have the shape {shape}, not {array.shape}.")
            if array.dtype != dtype:
                array.reset(array.mem.astype(dtype))
            array.initialize(self.device)
            return
        array = self.allocate(name, shape, dtype)
        array.map_invalidate()
        random = self.rand or prng.generator(self.name, name, seed=self.run_seed)
        if filling == "uniform":
            random.fill(array.mem, -scale, scale)
        elif filling == "gaussian":
            random.fill_normal_real(array.mem, 0, scale)
        else:
            array.mem[...] = scale

    @classmethod
    def _allocates_by_shapes(cls) -> bool:
        """Return whether `initialize` allocates from `shapes_for`.

        It does not for a layer that has no `shapes_for`, or that allocates in an ``initialize`` of its own.
        """
        with_shapes_for = [base for base in cls.__mro__ if "shapes_for" in vars(base) and base is not Layer]
        if with_shapes_for and cls.allocate_arrays is not Forward.allocate_arrays:
            return True
        return any(
            getattr(base, "initialize", None) in (None, Forward.initialize) for base in with_shapes_for
        )

    def _bias_filling(self) -> tuple[str, float]:
        """Return the filling and scale of the bias. A filling without a scale takes that of the weights."""
        scale = self.bias_stddev
        if scale is None and self.bias_filling is not None:
            scale = self.weights_stddev
        return self.bias_filling or "uniform", scale or 0

    def over_padding(self) -> Padding | None:
        """Return how the layer treats padded sequences, or None to refuse them.

        A layer that declares neither the trait ``static`` nor ``stepwise`` reads zeros in the padding. It
        keeps the lengths if its output has as many steps as its input.
        """
        # A subclass may have lost `static`. It still counts as declared if a static base has a `numpy_run`.
        is_declared = any("numpy_run" in vars(base) and traits_of(base).static for base in type(self).__mro__)
        if is_declared or self.TRAITS.stepwise:
            return super().over_padding()
        return STEPWISE if self.output.shape[1:2] == self.input.shape[1:2] else WITHOUT_STEPS

    def input_arrays(self) -> list[Array]:
        """Return the Arrays that the layer reads, in the order of the arguments of `shapes_for`."""
        return [self.input]

    def accesses(self) -> Accesses | None:
        """Return what a run reads and writes, or None if the layer's memory cannot be planned."""
        gate = self.gate_skip
        # A layer that the user may skip has to keep its last output. The framework's own gates are subclasses
        # of Bool, and skip a layer only when another unit provides its output.
        is_gated = type(gate) is Bool and gate.may_be_true and is_layer(self)
        return Accesses(self.input_arrays(), [self.output]) if self.TRAITS.static and not is_gated else None

    def output_port(self, name: str, is_planar: bool = False) -> Port:
        """Return the layer's output as the tensor `name` of an ONNX graph. "Planar" means channels-first."""
        return Port(name, self.output.shape[1:], is_planar)

    def attribute_settings(self) -> Settings:
        """Return the present settings, read from the attributes of the same names.

        Override it if the layer keeps a setting in another form than the constructor takes.
        """
        found = {}
        for key in sorted(keywords_of(type(self)) - {"name", *self.state_names()}):
            with contextlib.suppress(AttributeError, TypeError, UserError):
                found[key] = plain(getattr(self, key))
        return found

    def state_names(self) -> list[str]:
        """Return the names of the layer's own parameters, and then those in ``STATE``."""
        own = (name for name in self.PARAMETERS if name not in self.data_links)
        return list(dict.fromkeys([*own, *super().state_names()]))

    def before_initialize(self, *args: Any, **kwargs: Any) -> None:
        super().before_initialize(*args, **kwargs)
        self.provenance.keep_changes(self)

    def after_initialize(self) -> None:
        """Name the output's axes, prepare the backend, and wrap the layer if it reads padded sequences."""
        source, output = self.input, self.output
        are_allocated = all(isinstance(array, Array) and array for array in (source, output))
        # A layer without `shapes_for` leaves its output's axes unnamed.
        if are_allocated and output.axes is None and output.shape == source.shape:
            output.axes = source.axes
        super().after_initialize()
        if are_allocated:
            is_padded = any(getattr(array, "lengths", None) for array in self.input_arrays())
            if output is not source:
                output.lengths = None
            self.wrapper_ = PaddedForward(self) if is_padded else None
        self.provenance.disregard_changes(self)

    @classmethod
    def _default_name(cls, workflow: Workflow | None) -> str:
        """Return an unused ``<type>_<n>``, since stored tensors and random streams go by a layer's name."""
        while workflow is not None and workflow.workflow is not None:
            workflow = workflow.workflow
        taken = (
            [] if workflow is None else [unit.name for unit in workflow.walk() if isinstance(unit, Forward)]
        )
        stem, number = (mapping_of(cls) or [cls.__name__])[0], len(taken) + 1
        while f"{stem}_{number}" in taken:
            number += 1
        return f"{stem}_{number}"


def is_layer(unit: object) -> TypeGuard[Forward]:
    """Return whether `unit` is a layer. Forward units that sum gradients in the backward pass are not."""
    return isinstance(unit, Forward) and unit.step_phase != "backward"


def layers_of(workflow: Workflow) -> list[Forward]:
    """Return the layers of a workflow and of its nested workflows."""
    return list(filter(is_layer, workflow.walk()))


def require_real(unit: object, name: str, array: Array, or_integers: bool = False) -> None:
    """Refuse anything but an Array of float32 or float64, or with `or_integers` also of int32 or int64."""
    if not isinstance(array, Array):
        raise BadFormatError(f"{name!r} of {unit} must be an Array, not {type(array).__name__}.")
    is_integer = array.dtype in INTEGER_TYPES
    if array.dtype not in (np.float32, np.float64) and not (is_integer and or_integers):
        raise BadFormatError(f"{name!r} of {unit} must be float32 or float64, not {array.dtype}.")


def store_rows(array: Array, values: np.ndarray) -> None:
    """Write `values` to the first rows of `array`, and clear the other rows."""
    array.map_invalidate()
    array.plain[: values.size].reshape(values.shape)[...] = values
    array.plain[values.size :] = 0


def image_shape(unit: object, array: Array) -> tuple[int, ...]:
    """Return the ``(batch, height, width, channels)`` of `array`, with 1 if it has no channels."""
    return Value.of(array).image_shape(unit)


def last_size(unit: Any, leading: tuple[int, ...]) -> int:
    """Return a layer's ``output_sample_shape`` as one number.

    A net's last layer is given the whole shape of a target as that setting. So the sizes of the `leading`
    axes, which the layer does not change, may come before the number.
    """
    size = unit.output_sample_shape
    if isinstance(size, tuple | list) and tuple(size[:-1]) == leading:
        size = size[-1:]
    return integers(1, least=1)(size, "output_sample_shape", unit)[0]
