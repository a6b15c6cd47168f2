"""Layers with several inputs: their sum, and their concatenation."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any, ClassVar, Self

from veles_lite.backends import Device
from veles_lite.error import BadFormatError, ConfigError
from veles_lite.memory import Array
from veles_lite.net.fusion import UNFUSED, Fusion, Residual
from veles_lite.net.layer import STEPWISE, Padding, Shapes, Traits, inherited_traits
from veles_lite.net.onnx import Builder, Port, in_unit_layout, planar
from veles_lite.net.value import Value
from veles_lite.settings import integer, setting
from veles_lite.workflow import Workflow
from veles_lite.znicz.activation_functions import Activation
from veles_lite.znicz.bases.activated import Activated
from veles_lite.znicz.compute.formula import terms
from veles_lite.znicz.compute.formula.kernels import Map
from veles_lite.znicz.compute.formula.producers import Elementwise, Producer, batch_argument
from veles_lite.znicz.compute.moves import Copying, index_of
from veles_lite.znicz.forward_base import Forward, require_real
from veles_lite.znicz.gradient_base import GradientDescentBase
from veles_lite.znicz.moves import NCHW_AXIS, sample_axes

__all__ = ["Add", "Concat", "GDAdd", "GDConcat", "GDJoin", "Join"]


class Join(Forward):
    """A layer that reads `input`, ``input_1``, ``input_2`` and so on, which `link_inputs` links."""

    TRAITS = Traits(static=True)

    _MIN_INPUTS: ClassVar[int] = 2

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.input_names = ["input"]

    @property
    def inputs(self) -> list[Array]:
        """All inputs of the layer, in order."""
        return [getattr(self, name) for name in self.input_names]

    def link_inputs(self, *sources: tuple[object, str]) -> Self:
        """Link the inputs, each given as ``(unit, attribute)``."""
        for name in self.input_names[1:]:
            self.undemand(name)
            delattr(self, name)
        self.input_names = ["input", *(f"input_{index}" for index in range(1, len(sources)))]
        for name, (unit, attribute) in zip(self.input_names, sources, strict=True):
            self.link_attrs(unit, (name, attribute))
        self.demand(*self.input_names)
        return self

    def check_input_arrays(self) -> None:
        self._check_input_count(self.inputs)
        for name, array in zip(self.input_names, self.inputs, strict=True):
            require_real(self, name, array)
        self.require_equal("types", [array.dtype for array in self.inputs])

    def require_equal(self, what: str, values: list[Any]) -> None:
        """Raise `BadFormatError`, naming the inputs, unless `values`, one for each, are all equal."""
        self._require(f"of equal {what}", len(set(values)) == 1, list(map(Value.of, self.inputs)))

    def work(self) -> tuple[int, int]:
        return 0, sum(array.nbytes for array in self.inputs) + self.output.nbytes

    def input_arrays(self) -> list[Array]:
        return self.inputs

    def _check_input_count(self, inputs: Sequence[Array | Value]) -> None:
        if len(inputs) < self._MIN_INPUTS:
            raise ConfigError(f'{self} joins two inputs or more: name them in "inputs", or use link_inputs.')

    def _require(self, what: str, holds: bool, inputs: Sequence[Value]) -> None:
        """Raise `BadFormatError` unless `holds`. `what` follows "needs inputs" in the message."""
        self._check_input_count(inputs)
        if not holds:
            node, links = self.provenance.node, (self.data_links[name] for name in self.input_names)
            sources = node.inputs if node else [link.source.name for link in links]
            given = (f"{name!r} gives {x} {x.dtype}" for name, x in zip(sources, inputs, strict=False))
            raise BadFormatError(f"{self} needs inputs {what}, but {' and '.join(given)}.")


class GDJoin(GradientDescentBase):
    """The gradient unit of a `Join`. It has `err_input`, ``err_input_1`` and so on, one for each input."""

    TRAITS = Traits(static=True)

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.input_names = ["input"]

    @property
    def inputs(self) -> list[Array]:
        """All inputs of the layer, in order."""
        return [getattr(self, name) for name in self.input_names]

    @property
    def err_input_names(self) -> list[str]:
        """The names of the attributes that hold `err_inputs`, for use with `link_attrs`."""
        return [f"err_{name}" for name in self.input_names]

    @property
    def err_inputs(self) -> list[Array]:
        """The gradient at each input, in order."""
        return [getattr(self, name) for name in self.err_input_names]

    def link_forward(self, forward: Any) -> Self:
        self.input_names = list(forward.input_names)
        self.demand(*self.input_names)
        for name in self.err_input_names:
            if not hasattr(self, name):
                setattr(self, name, Array(shallow_pickle=True))
        return super().link_forward(forward)

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        if super().initialize(device=device, **kwargs):
            return True
        if self.need_err_input:
            for name, array in zip(self.err_input_names, self.inputs, strict=True):
                self.allocate(name, array.shape, array.dtype)
        return None


class Add(Join, Activated, Elementwise):
    """Adds inputs of one shape, as a residual connection does, and passes the sum through `activation`."""

    MAPPING = "add"
    TRAITS = inherited_traits(stepwise=True)

    def shapes_for(self, *inputs: Value) -> tuple[Value, Shapes]:
        self._require("of equal shapes", len({x.shape for x in inputs}) == 1, inputs)
        return inputs[0], {}

    def numpy_run(self) -> None:
        first, *others = (array.mem for array in self.inputs)
        self.output.assign(self.activation.value(sum(others, first)))

    def ocl_init(self) -> None:
        if self.fusion_:  # The planner has fused the layer with a neighbour; see `veles_lite.net.fusion`.
            self.build_fused()
            return
        # Each launch adds one input. The running total alternates between `output` and a scratch array, in
        # such an order that the last one lands in `output`.
        count = len(self.inputs) - 1
        targets = [self.output]
        if count > 1:
            targets.append(self.allocate("partial_sum_", self.input.shape, self.input.dtype))
        pair = terms.call("+", terms.name("a"), terms.name("b"))
        last = terms.substituted(self.activation.term, {terms.name("x"): pair})
        self.steps_ = []
        for name, steps_left in zip(self.input_names[1:], reversed(range(count)), strict=True):
            term = pair if steps_left else last  # Only the last addition applies the activation.
            self.steps_.append((_elementwise_kernel(self, term, "a", "b"), name, targets[steps_left % 2]))

    def ocl_run(self) -> None:
        if self.fusion_:
            self.write_fused()
            return
        total, constants = self.input, self.activation.constants
        for add, name, target in self.steps_:
            add({"a": total, "b": getattr(self, name), **constants}, target)
            total = target

    def producers(self) -> dict[Array, Producer]:
        named = {name: batch_argument(self, name) for name in self.input_names}
        total = functools.reduce(functools.partial(terms.call, "+"), map(terms.name, named))
        return {self.output: Producer.of(self, total, self.output.shape, **named).activated(self.activation)}

    def residual_of(self, array: Array) -> Residual | None:
        others = [x for x in self.inputs if x is not array]
        if len(self.inputs) != 2 or len(others) != 1:
            return None
        return Residual(others[0], self.activation, self.output)

    def in_place_inputs(self, array: Array, fusion: Fusion) -> list[Array]:
        # With several launches, an early one could overwrite an input that a later one still needs.
        is_one_launch = fusion is not UNFUSED or len(self.inputs) == 2
        return super().in_place_inputs(array, fusion) if is_one_launch else []

    def kept_for_backward(self) -> Collection[str]:
        return () if self.activation.is_linear else ("output",)

    def to_onnx(self, graph: Builder, *inputs: Port) -> Port:
        is_planar = any(x.is_planar for x in inputs)
        names = (planar(graph, x) if is_planar else x.name for x in inputs)
        total = functools.reduce(functools.partial(graph.node, "Add"), names)
        return self._onnx_activation(graph, self.output_port(total, is_planar))


class GDAdd(GDJoin, Elementwise):
    """The gradient unit of `Add`. All inputs share one `err_input`.

    Without an activation, `err_input` is `err_output` itself, and the unit has no work.
    """

    MAPPING = "add"
    TRAITS = inherited_traits()

    activation = Activation()

    @property
    def err_input(self) -> Array:
        return self.err_output if self.activation.is_linear else self._err_input

    @err_input.setter
    def err_input(self, array: Array) -> None:
        self._err_input = array

    @property
    def err_input_names(self) -> list[str]:
        return ["err_input"] * len(self.input_names)

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        self.activation.require(self.activation.has_slope_from_output)
        # Allocating `err_input` must not replace an `err_output` that it stands for.
        if self.input and self.err_output and self.err_output.shape != self.input.shape:
            raise BadFormatError(
                f"'err_output' of {self} has the shape {self.err_output.shape}, not {self.input.shape}."
            )
        return super().initialize(device=device, **kwargs)

    @property
    def _has_work(self) -> bool:
        return self.need_err_input and not self.activation.is_linear

    def numpy_run(self) -> None:
        if self._has_work:
            self.err_input.assign(self.err_output.mem * self.activation.slope(None, self.output.mem))

    def ocl_init(self) -> None:
        if self.fusion_:
            self.build_fused()
            return
        term = terms.call("*", terms.name("g"), self.activation.slope_term)
        self.slope_ = _elementwise_kernel(self, term, "g", "y") if self._has_work else None

    def ocl_run(self) -> None:
        if self.fusion_:
            self.write_fused()
        elif self.slope_ is not None:
            self.slope_({"g": self.err_output, "y": self.output, **self.activation.constants}, self.err_input)

    def producers(self) -> dict[Array, Producer]:
        if not self._has_work:
            return {}
        y = Producer.of(self, "y", shape := self.input.shape, y=batch_argument(self, "output"))
        err_output = Producer.of(self, "g", shape, g=batch_argument(self, "err_output"))
        return {self.err_input: err_output.times(y.slope(self.activation, y))}

    def work(self) -> tuple[int, int]:
        return 0, (3 * self.output.nbytes if self._has_work else 0)


class Concat(Join):
    """Concatenates its inputs along `axis`, as ``torch.cat`` does. The default is the channels' axis."""

    MAPPING = "concat"
    TRAITS = inherited_traits(backward_reads=())

    axis: int | None = setting(
        None, "The axis along which to join; by default that of the channels.", integer()
    )

    def shapes_for(self, *inputs: Value) -> tuple[Value, Shapes]:
        if self.axis is not None:
            (axis,), shape = sample_axes(self, [self.axis], inputs[0]), list(inputs[0].shape)
            others = {(len(x.shape), x.shape[:axis], x.shape[axis + 1 :]) for x in inputs}
            self._require(f"of equal sizes in all but the axis {axis}", len(others) == 1, inputs)
            shape[axis] = sum(x.shape[axis] for x in inputs)
            return inputs[0].with_samples(shape[1:], inputs[0].axes), {}
        axes = inputs[0].axes.removesuffix("C")
        leading_axes = {(x.axes.removesuffix("C"), x.shape[: len(axes)]) for x in inputs}
        self._require("of equal sizes in all but the channels", len(leading_axes) == 1, inputs)
        channels = sum(x.channels for x in inputs)
        return inputs[0].with_samples((*inputs[0].shape[1 : len(axes)], channels), f"{axes}C"), {}

    def numpy_run(self) -> None:
        self.output.map_invalidate()
        for array, (move, shape) in zip(self.inputs, _input_copies(self), strict=True):
            move.apply(array.mem.reshape(shape), self.output.mem)

    def ocl_init(self) -> None:
        self.copies_ = [move.launcher(self, shape, self.output.shape) for move, shape in _input_copies(self)]

    def ocl_run(self) -> None:
        for copy, array in zip(self.copies_, self.inputs, strict=True):
            copy(array, self.output)

    def over_padding(self) -> Padding | None:
        return None if _joined_axis(self) == 1 else STEPWISE

    def to_onnx(self, graph: Builder, *inputs: Port) -> Port:
        axis, parts = _joined_axis(self), zip(inputs, _input_copies(self), strict=True)
        if Value.of(self.output).axes == "NHWC" and (self.axis is None or any(x.is_planar for x in inputs)):
            names = (planar(graph, x) for x in inputs)
            return self.output_port(graph.node("Concat", *names, axis=NCHW_AXIS[axis]), is_planar=True)
        names = (in_unit_layout(graph, x, *shape[1:]) for x, (_, shape) in parts)
        return self.output_port(graph.node("Concat", *names, axis=axis))


class GDConcat(GDJoin):
    """The gradient unit of `Concat`, which hands each input its part of `err_output`."""

    MAPPING = "concat"
    TRAITS = inherited_traits()
    LAYER = Concat

    axis: int | None = None

    def numpy_run(self) -> None:
        if self.need_err_input:
            joined = self.err_output.mem.reshape(_joined_shape(self))
            for err_input, (move, _) in zip(self.err_inputs, _input_copies(self), strict=True):
                err_input.assign(joined[move.target_index].reshape(err_input.shape))

    def ocl_init(self) -> None:
        joined = _joined_shape(self)
        self.copies_ = [move.reversed().launcher(self, joined, shape) for move, shape in _input_copies(self)]

    def ocl_run(self) -> None:
        if self.need_err_input:
            for copy, err_input in zip(self.copies_, self.err_inputs, strict=True):
                copy(self.err_output, err_input)

    def work(self) -> tuple[int, int]:
        return 0, 2 * self.err_output.nbytes


def _elementwise_kernel(unit: Add | GDAdd, term: terms.Term, *arrays: str) -> Map:
    """Return the kernel for `term`, whose names are the activation's constants and input-sized `arrays`."""
    shapes = dict.fromkeys(unit.activation.constants) | dict.fromkeys(arrays, unit.input.shape)
    return Map(unit, [term], shapes, unit.input.shape)


def _input_shapes(unit: Concat | GDConcat) -> list[tuple[int, ...]]:
    """Return the shapes of the inputs. A grey image gets an axis of channels, if it is joined along that."""
    values = map(Value.of, unit.inputs)
    return [x.shape if unit.axis is not None or x.axes.endswith("C") else (*x.shape, 1) for x in values]


def _joined_axis(unit: Concat | GDConcat) -> int:
    return (-1 if unit.axis is None else unit.axis) % len(_input_shapes(unit)[0])


def _joined_shape(unit: GDConcat) -> tuple[int, ...]:
    shapes, axis = _input_shapes(unit), _joined_axis(unit)
    return (*shapes[0][:axis], sum(shape[axis] for shape in shapes), *shapes[0][axis + 1 :])


def _input_copies(unit: Concat | GDConcat) -> Iterator[tuple[Copying, tuple[int, ...]]]:
    """Yield, for each input, the move that copies it into the output, and the input's shape."""
    start, axis = 0, _joined_axis(unit)
    for shape in _input_shapes(unit):
        yield Copying(target_index=index_of({axis: range(start, start + shape[axis])}), fill=None), shape
        start += shape[axis]
