"""The base of every layer's gradient unit."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any, ClassVar, Self

from zope.interface import implementer

from veles_lite.accelerated_units import AcceleratedUnit
from veles_lite.backends import Device
from veles_lite.distributable import IDistributable
from veles_lite.error import BadFormatError
from veles_lite.memory import Array
from veles_lite.workflow import Workflow
from veles_lite.znicz.forward_base import Forward, require_real
from veles_lite.znicz.layer_types import register

__all__ = ["GradientDescentBase"]

_SHARED_WITH_FORWARD = ("input", "output", "weights", "bias", "input_offset", "mask", "batch_size")


@implementer(IDistributable)
class GradientDescentBase(AcceleratedUnit):
    """From `err_output`, the loss's gradient at a layer's output, to `err_input` and the parameters' own.

    Subclasses write `err_input` if `need_err_input`, and `gradient_weights` and `gradient_bias` if
    `need_gradient_weights`. They never change `err_output`.
    """

    MAPPING: ClassVar[str | Collection[str]] = ()
    #: Settings that `link_forward` takes from the forward unit, besides its arrays and all that is demanded.
    FORWARD_ATTRS: ClassVar[tuple[str, ...]] = ()
    view_group = "TRAINER"

    input: Array
    err_output: Array

    def __init__(
        self,
        workflow: Workflow | None,
        *,
        need_err_input: bool = True,
        need_gradient_weights: bool = True,
        apply_gradient: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(workflow, **kwargs)
        self.need_err_input, self.need_gradient_weights = need_err_input, need_gradient_weights
        self.apply_gradient = apply_gradient
        self.output, self.weights, self.bias = Array(), Array(), Array()
        self.err_input = Array(shallow_pickle=True)
        self.gradient_weights, self.gradient_bias = Array(shallow_pickle=True), Array(shallow_pickle=True)
        #: How many rows of `err_output` belong to samples; None for all.
        self.batch_size: int | None = None
        self.demand("input", "err_output")

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        register(cls, is_gradient=True)

    @property
    def current_batch_size(self) -> int:
        """How many rows of `err_output` belong to samples now."""
        return len(self.err_output) if self.batch_size is None else self.batch_size

    def link_forward(self, forward: Forward) -> Self:
        """Link all that this unit shares with its forward unit. Only `err_output` is then left to link."""
        names = dict.fromkeys((*_SHARED_WITH_FORWARD, *self.FORWARD_ATTRS, *sorted(self.demanded)))
        return self.link_attrs(forward, *(name for name in names if hasattr(forward, name)))

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        """Allocate `err_input` like `input`, and a gradient like each parameter."""
        if super().initialize(device=device, **kwargs):
            return True
        require_real(self, "input", self.input)
        require_real(self, "err_output", self.err_output)
        if self.err_output.dtype != self.input.dtype:
            raise BadFormatError(
                f"{self} has a {self.input.dtype} input but a {self.err_output.dtype} err_output."
            )
        if self.output:
            self.require_size("err_output", self.output.shape)
        if self.need_err_input:
            self.allocate("err_input", self.input.shape, self.input.dtype)
        for name in ("weights", "bias"):
            if self.need_gradient_weights and (parameter := getattr(self, name)):
                self.allocate(f"gradient_{name}", parameter.shape, parameter.dtype)
        return None

    def require_size(self, name: str, shape: tuple[int, ...]) -> None:
        """Raise `BadFormatError` unless the Array `name` has as many elements as `shape`."""
        array = getattr(self, name)
        if array.size != math.prod(shape):
            raise BadFormatError(
                f"{name!r} of {self} has the shape {array.shape}, where the layer needs {shape}."
            )

    def arrays_to_sum(self) -> list[Array]:
        return [array for array in (self.gradient_weights, self.gradient_bias) if array]

    def work(self) -> tuple[int, int]:
        return 0, self.err_output.nbytes + self.err_input.nbytes
