"""The units of a layer that is a move, and the checks of their settings."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, Protocol

import numpy as np
from zope.interface import implementer

from veles_lite.accelerated_units import INumpyUnit, IOpenCLUnit
from veles_lite.backends import Device
from veles_lite.error import BadFormatError
from veles_lite.net._value import Value
from veles_lite.workflow import Workflow
from veles_lite.znicz._moving.copying import Launch
from veles_lite.znicz.forward_base import Forward
from veles_lite.znicz.gradient_base import GradientDescentBase


class Move(Protocol):
    def reversed(self) -> Move:
        """The move that takes errors back."""

    def apply(self, source: np.ndarray, target: np.ndarray) -> None: ...

    def launcher(self, unit: Any, source: np.ndarray, target: np.ndarray) -> Launch: ...


@implementer(IOpenCLUnit, INumpyUnit)
class Mover(Forward):
    """A layer whose output is a `Move` of its input. Subclasses define `shapes_for` and `_move_for`."""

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
        self.launch_ = self.move.launcher(self, self.input._data(), self.output._data())

    def ocl_run(self) -> None:
        self.launch_(self.input, self.output)

    def _move_for(self, x: Value) -> Move:
        raise NotImplementedError

    def _kept_for_backward(self) -> Collection[str]:
        return ()


@implementer(IOpenCLUnit, INumpyUnit)
class GDMover(GradientDescentBase):
    """Takes `err_output` back the way that the values came. Errors that meet add up."""

    MAPPING = ("transpose",)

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
        self.launch_ = self.move.reversed().launcher(self, self.output._data(), self.input._data())

    def ocl_run(self) -> None:
        if self.need_err_input:
            self.launch_(self.err_output, self.err_input)


def integers(unit: object, name: str, value: Any) -> tuple[int, ...]:
    """The setting `value`, one whole number or several, as a tuple."""
    values = tuple(value) if isinstance(value, list | tuple | range) or np.ndim(value) else (value,)
    if not all(isinstance(each, int | np.integer) and not isinstance(each, bool) for each in values):
        raise BadFormatError(f"{name!r} of {unit} must be whole numbers, not {value!r:.80}.")
    return tuple(map(int, values))


def sample_axes(unit: object, axes: Sequence[int], x: Value) -> tuple[int, ...]:
    """`axes` of `x`, counted from the front. They must differ, and leave the batch alone."""
    rank = len(x.shape)
    for axis in axes:
        if not -rank <= axis < rank:
            raise BadFormatError(f"{unit} has an input of shape {x}, which has no axis {axis}.")
        if axis % rank == 0:
            raise BadFormatError(f"{unit} cannot work along the axis {axis} of {x}, which is the batch.")
    found = tuple(axis % rank for axis in axes)
    if len(set(found)) < len(found):
        raise BadFormatError(f"{unit} names an axis of {x} twice in {tuple(axes)}.")
    return found
