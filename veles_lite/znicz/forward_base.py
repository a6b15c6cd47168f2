"""The base of every layer's forward unit."""

from __future__ import annotations

import contextlib
import math
from typing import Any, ClassVar, TypeGuard

import numpy as np

from veles_lite import prng
from veles_lite.accelerated_units import AcceleratedUnit
from veles_lite.backends import Device
from veles_lite.engine.keywords import keywords_of
from veles_lite.error import BadFormatError, ConfigError, UserError
from veles_lite.memory import Array
from veles_lite.mutable import Bool
from veles_lite.net.layer import STEPWISE, WITHOUT_STEPS, Accesses, Layer, Padding, Settings
from veles_lite.net.onnx import Port
from veles_lite.net.provenance import Origin, plain
from veles_lite.net.registry import mapping_of, register
from veles_lite.net.value import Value
from veles_lite.support.origin import is_built_in
from veles_lite.support.spelling import nearest_hint
from veles_lite.workflow import Workflow
from veles_lite.znicz.bases.padded import PaddedForward

__all__ = ["Forward"]

_FILLINGS = ("uniform", "gaussian", "constant")


class Forward(AcceleratedUnit, Layer):
    """Computes `output` from `input`. Setting ``MAPPING`` makes a subclass a layer type.

    `training`, `batch_size`, `batch_offset` and `total_batch_size` describe the current minibatch, and
    are meant to be linked from the loader.
    """

    TRAINING_SETTINGS: ClassVar[tuple[str, ...]] = (
        *("weights_filling", "weights_stddev", "bias_filling", "bias_stddev"),
        "force_numpy",
    )

    input: Array

    def __init__(
        self,
        workflow: Workflow | None,
        *,
        name: str | None = None,
        include_bias: bool = True,
        weights_filling: str = "uniform",
        weights_stddev: float | None = None,
        bias_filling: str | None = None,
        bias_stddev: float | None = None,
        rand: prng.RandomGenerator | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(workflow, name=name or self._default_name(workflow), **kwargs)
        for filling in (weights_filling, bias_filling or "uniform"):
            if filling not in _FILLINGS:
                raise ConfigError(f"{self} has no filling {filling!r}. {nearest_hint(filling, _FILLINGS)}")
        self.include_bias = include_bias
        self.weights_filling, self.weights_stddev = weights_filling, weights_stddev
        self.bias_filling, self.bias_stddev = bias_filling, bias_stddev
        self.rand = rand
        self.output, self.weights, self.bias = Array(shallow_pickle=True), Array(), Array()
        for parameter in self.PARAMETERS:
            if not hasattr(self, parameter):
                setattr(self, parameter, Array())
        self.provenance = Origin()
        self.training: Any = True
        #: How many rows of `input` hold samples; None for all.
        self.batch_size: int | None = None
        #: The place of the first row in the whole minibatch, and that minibatch's size over all processes.
        self.batch_offset = 0
        self.total_batch_size: int | None = None
        self.demand("input")

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        register(cls, is_gradient=False)

    @property
    def current_batch_size(self) -> int:
        """How many rows of `input` hold samples now."""
        return len(self.input) if self.batch_size is None else self.batch_size

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        if super().initialize(device=device, **kwargs):
            return True
        require_real(self, "input", self.input)
        return None

    def work(self) -> tuple[int, int]:
        return 0, self.input.nbytes + self.output.nbytes

    def allocate_output(self) -> Array:
        """Allocate `output` as `shapes_for` describes it."""
        value, _ = self.shapes_for(*map(Value.of, self.input_arrays()))
        self.allocate("output", value.shape, value.dtype).axes = value.axes
        return self.output

    def allocate_weights(
        self, shape: tuple[int, ...], fan_in: int, fan_out: int, rectified: bool = False
    ) -> None:
        """Fill `weights`, unless they were assigned: by He's rule if `rectified`, else by Glorot's."""
        deviation = math.sqrt(2 / (fan_in if rectified else fan_in + fan_out))
        default = deviation * math.sqrt(3) if self.weights_filling == "uniform" else deviation
        scale = default if self.weights_stddev is None else self.weights_stddev
        self.allocate_parameter("weights", shape, self.weights_filling, scale)

    def allocate_bias(self, count: int, *more_sizes: int) -> None:
        """Fill `bias`, unless it was assigned or the layer has none: with zeros, if no filling is given."""
        if not self.include_bias:
            self.bias.reset()
            return
        self.allocate_parameter("bias", (count, *more_sizes), *self._bias_filling())

    def allocate_parameter(self, name: str, shape: tuple[int, ...], filling: str, scale: float) -> None:
        """Fill the Array `name` from the layer's own random stream, or check the values that it has.

        It is learned, unless `STATE` names it, which is for what the layer changes by itself.
        """
        if name not in (*self.PARAMETERS, *self.STATE, *super().state_names()):
            self.PARAMETERS = (*self.PARAMETERS, name)
        array, dtype = getattr(self, name, None), self.input.dtype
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

    def _bias_filling(self) -> tuple[str, float]:
        scale = self.bias_stddev
        if scale is None and self.bias_filling is not None:
            scale = self.weights_stddev
        return self.bias_filling or "uniform", scale or 0

    def over_padding(self) -> Padding | None:
        """A user's layer reads zeros there, and keeps the lengths if it keeps the steps."""
        if any("numpy_run" in vars(cls) and is_built_in(cls) for cls in type(self).__mro__):
            return None
        return STEPWISE if self.output.shape[1:2] == self.input.shape[1:2] else WITHOUT_STEPS

    def input_arrays(self) -> list[Array]:
        """What `shapes_for` takes the values of."""
        return [self.input]

    def accesses(self) -> Accesses | None:
        """A layer that the user may skip has to leave its last output standing."""
        gate = self.gate_skip
        is_gated = type(gate) is Bool and (gate or gate._source is not None) and is_layer(self)
        return None if is_gated else Accesses(self.input_arrays(), [self.output])

    def output_port(self, name: str, is_planar: bool = False) -> Port:
        """The output, as the value `name` of an ONNX graph."""
        return Port(name, self.output.shape[1:], is_planar)

    def attribute_settings(self) -> Settings:
        """The plain values of the attributes that are named like keywords."""
        found = {}
        for key in sorted(keywords_of(type(self)) - {"name", *self.state_names()}):
            with contextlib.suppress(AttributeError, TypeError, UserError):
                found[key] = plain(getattr(self, key))
        return found

    def state_names(self) -> list[str]:
        own = (name for name in self.PARAMETERS if name not in self.data_links)
        return list(dict.fromkeys([*own, *super().state_names()]))

    def before_initialize(self, *args: Any, **kwargs: Any) -> None:
        super().before_initialize(*args, **kwargs)
        self.provenance.keep_changes(self)

    def after_initialize(self) -> None:
        source, output = self.input, self.output
        is_filled = all(isinstance(array, Array) and array for array in (source, output))
        if is_filled and output.axes is None and output.shape == source.shape:  # No rule says otherwise.
            output.axes = source.axes
        super().after_initialize()
        if is_filled:
            is_padded = any(getattr(array, "lengths", None) for array in self.input_arrays())
            if output is not source:
                output.lengths = None
            self.wrapper_ = PaddedForward(self) if is_padded else None
        self.provenance.disregard_changes(self)

    @classmethod
    def _default_name(cls, workflow: Workflow | None) -> str:
        """``<type>_<n>`` for the n-th layer. Names key stored tensors and random streams, so must differ."""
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
    """The forward units that sum gradients in a backward pass are no layers."""
    return isinstance(unit, Forward) and unit.view_group != "TRAINER"


def layers_of(workflow: Workflow) -> list[Forward]:
    return list(filter(is_layer, workflow.walk()))


def require_real(unit: object, name: str, array: Array) -> None:
    """Refuse anything but an Array of float32 or float64."""
    if not isinstance(array, Array):
        raise BadFormatError(f"{name!r} of {unit} must be an Array, not {type(array).__name__}.")
    if array.dtype not in (np.float32, np.float64):
        raise BadFormatError(f"{name!r} of {unit} must be float32 or float64, not {array.dtype}.")


def store_rows(array: Array, values: np.ndarray) -> None:
    """Write the first rows of `array`, and clear the spare ones."""
    array.map_invalidate()
    array.plain[: values.size].reshape(values.shape)[...] = values
    array.plain[values.size :] = 0


def image_shape(unit: object, array: Array) -> tuple[int, ...]:
    """``(batch, height, width, channels)`` of a layer's input. Images without that axis have one channel."""
    return Value.of(array).as_images(unit)


def whole_numbers(unit: object, name: str, value: Any, count: int, least: int) -> tuple[int, ...]:
    """`value` as `count` ints of at least `least`. One int stands for all."""
    values = tuple(value) if isinstance(value, tuple | list | np.ndarray) else (value,) * count
    if len(values) != count or not all(isinstance(v, int | np.integer) and v >= least for v in values):
        wanted = "a whole number" if count == 1 else f"one whole number or {count}, each"
        raise BadFormatError(f"{name!r} of {unit} must be {wanted} of at least {least}, not {value!r}.")
    return tuple(map(int, values))


def last_size(unit: Any, leading: tuple[int, ...]) -> int:
    """Its ``output_sample_shape``, after any `leading` sizes: the data gives a last layer the whole shape."""
    size = unit.output_sample_shape
    if isinstance(size, tuple | list) and tuple(size[:-1]) == leading:
        size = size[-1:]
    return whole_numbers(unit, "output_sample_shape", size, 1, 1)[0]
