"""The units of a layer that is a move, and the checks of their settings."""

from __future__ import annotations

import numbers
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from zope.interface import implementer

from veles_lite.accelerated_units import INumpyUnit, IOpenCLUnit
from veles_lite.backends import Device
from veles_lite.error import BadFormatError, ConfigError
from veles_lite.net.layer import STEPWISE, Padding, Shapes, Traits
from veles_lite.net.onnx import Builder, Port, natural
from veles_lite.net.value import Value
from veles_lite.support.spelling import nearest_hint
from veles_lite.workflow import Workflow
from veles_lite.znicz.compute.moves.copying import Launch, Shape
from veles_lite.znicz.forward_base import Forward
from veles_lite.znicz.gradient_base import GradientDescentBase


class Move(Protocol):
    def reversed(self) -> Move:
        """The move that takes errors back."""

    def apply(self, source: np.ndarray, target: np.ndarray) -> None: ...

    def launcher(self, unit: Any, source_shape: Shape, target_shape: Shape) -> Launch: ...


@implementer(IOpenCLUnit, INumpyUnit)
class Mover(Forward):
    """A layer whose output is a `Move` of its input. Subclasses define `shapes_for` and `_move_for`."""

    TRAITS = Traits(static=True, backward_reads=())

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.move: Any = None

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        if super().initialize(device=device, **kwargs):
            return True
        self.allocate_output()
        self.move = self._move_for(Value.of(self.input))
        return None

    def numpy_run(self) -> None:
        self.output.map_invalidate()
        self.move.apply(self.input.mem, self.output.mem)

    def ocl_init(self) -> None:
        self.launch_ = self.move.launcher(self, self.input.shape, self.output.shape)

    def ocl_run(self) -> None:
        self.launch_(self.input, self.output)

    def _move_for(self, x: Value) -> Move:
        raise NotImplementedError

    def _moved_axes(self, x: Value) -> Collection[int]:
        return self.move.tables

    def _resized(self, x: Value, sizes: Mapping[int, int]) -> tuple[Value, Shapes]:
        """What `shapes_for` gives if only some axes change their `sizes`."""
        return x.with_samples([sizes.get(axis, size) for axis, size in enumerate(x.shape)][1:], x.axes), {}

    def over_padding(self) -> Padding | None:
        return None if 1 in self._moved_axes(Value.of(self.input)) else STEPWISE


@implementer(IOpenCLUnit, INumpyUnit)
class GDMover(GradientDescentBase):
    """Takes `err_output` back the way that the values came. Errors that meet add up."""

    MAPPING = ("transpose", "slice", "split", "gather", "pad", "expand", "resize")
    TRAITS = Traits(static=True)

    move: Move

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.demand("move", "output")

    def numpy_init(self) -> None:
        self.back_ = self.move.reversed()

    def numpy_run(self) -> None:
        if self.need_err_input:
            self.err_input.map_invalidate()
            self.back_.apply(self.err_output.mem.reshape(self.output.shape), self.err_input.mem)

    def ocl_init(self) -> None:
        self.launch_ = self.move.reversed().launcher(self, self.output.shape, self.input.shape)

    def ocl_run(self) -> None:
        if self.need_err_input:
            self.launch_(self.err_output, self.err_input)


def integers(unit: object, name: str, value: Any) -> tuple[int, ...]:
    """The setting `value`, one whole number or several, as a tuple."""
    values = tuple(value) if isinstance(value, list | tuple | range) or np.ndim(value) else (value,)
    if not all(isinstance(each, int | np.integer) and not isinstance(each, bool) for each in values):
        raise BadFormatError(f"{name!r} of {unit} must be whole numbers, not {value!r:.80}.")
    return tuple(map(int, values))


def number(unit: object, name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real):
        raise BadFormatError(f"{name!r} of {unit} must be a number, not {value!r:.80}.")
    return float(value)


def choice(unit: object, name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ConfigError(f"{name!r} of {unit} cannot be {value!r:.80}. {nearest_hint(str(value), choices)}")
    return value


def for_each(unit: object, name: str, axes: Sequence[int]) -> tuple[Any, ...]:
    """The setting `name` for each of `axes`. One value stands for all."""
    value = getattr(unit, name)
    values = tuple(value) if isinstance(value, list | tuple | np.ndarray) else (value,) * len(axes)
    if len(values) != len(axes):
        raise BadFormatError(
            f"{name!r} of {unit} must have a value for each of the axes {axes}, not {value!r:.80}."
        )
    return values


def as_it_lies(graph: Builder, x: Port, axes: Iterable[int]) -> tuple[Port, list[int]]:
    """`x` in an exported graph, and where `axes` are in it. Planar images stay so, to spare transposes."""
    if x.is_planar and len(x.shape) == 3:
        return x, [(0, 2, 3, 1)[axis] for axis in axes]
    return Port(natural(graph, x), x.shape), list(axes)


def sample_axes(unit: object, given: Any, x: Value) -> tuple[int, ...]:
    """The `given` axes of `x`, counted from the front; for None, all but the batch and the channels."""
    rank = len(x.shape)
    axes = range(1, len(x.axes.removesuffix("C"))) if given is None else integers(unit, "axes", given)
    if not axes and (given is None or rank > 1):
        raise BadFormatError(f"{unit} has no axis of {x} to work along: name one in 'axes'.")
    for axis in axes:
        if not -rank <= axis < rank:
            raise BadFormatError(f"{unit} has an input of shape {x}, which has no axis {axis}.")
        if axis % rank == 0:
            raise BadFormatError(f"{unit} cannot work along the axis {axis} of {x}, which is the batch.")
    found = tuple(axis % rank for axis in axes)
    if len(set(found)) < len(found):
        raise BadFormatError(f"{unit} names an axis of {x} twice in {tuple(axes)}.")
    return found
