"""Pooling as objects and functions."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

from veles_lite.backends import Device
from veles_lite.engine.fallback import with_fallback
from veles_lite.error import BadFormatError
from veles_lite.functional.layout import PlaneIndexer
from veles_lite.functional.operation import Operation, Padding, Pair, Place, Tensor
from veles_lite.znicz.gd_pooling import GDAvgPooling, GDMaxPooling
from veles_lite.znicz.global_pooling import GDGlobalAvgPooling, GlobalAvgPooling
from veles_lite.znicz.pooling import AvgPooling, MaxPooling


class _Pool2D(Operation):
    _UNITS: ClassVar[tuple[type, type]]
    _settings: dict[str, Any]

    @with_fallback
    def forward(self, input: Tensor) -> Any:
        """The pooled input."""
        self._operands = (input,)
        with self._call(input) as call:
            return call.image_result(call.run(self._UNITS[0], self._settings, input=call.images()).output)

    @with_fallback
    def backward(self, grad_output: Tensor, input: Tensor | None = None) -> Any:
        """The gradient at `input`, which by default is that of the last `forward`."""
        with self._call(self._last_operands()[0] if input is None else input) as call:
            # An average's gradient needs the input's shape alone.
            layer = call.layer(self._UNITS[0], self._settings, input=call.stand_in_images())
            gradient = call.run_gradient(layer, self._UNITS[1], call.errors(grad_output, layer))
            return call.image_result(gradient.err_input)

    def _geometry(
        self, kernel_size: Pair, stride: Pair | None, padding: Padding, dilation: Pair, ceil_mode: bool
    ) -> dict[str, Any]:
        kx, ky = self._xy("kernel_size", kernel_size)
        unset = stride is None or (isinstance(stride, tuple | list) and not stride)
        return {
            "kx": kx,
            "ky": ky,
            "sliding": (kx, ky) if unset else self._xy("stride", stride),
            "padding": self._sides(padding),
            "dilation": self._xy("dilation", dilation),
            "ceil_mode": bool(ceil_mode),
        }


class MaxPool2D(_Pool2D):
    """`max_pool2d` and its gradient, with the settings given once."""

    NAME = "max_pool2d"

    def __init__(
        self,
        kernel_size: Pair,
        stride: Pair | None = None,
        padding: Padding = 0,
        dilation: Pair = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
        *,
        layout: str = "NCHW",
        device: Place = None,
        stream: Device | None = None,
    ) -> None:
        super().__init__(layout, device, stream)
        self._settings = self._geometry(kernel_size, stride, padding, dilation, ceil_mode)
        self._return_indices = bool(return_indices)

    @with_fallback
    def forward(self, input: Tensor) -> Any:
        """The maxima, or with `return_indices` the pair of maxima and indices."""
        self._operands = (input,)
        with self._call(input) as call:
            settings = self._settings | {"keep_offsets": self._return_indices}
            pool = call.run(MaxPooling, settings, "input_offset", input=call.images())
            if not self._return_indices:
                return call.image_result(pool.output)
            indices = call.run(PlaneIndexer, {"pixels": pool.sy * pool.sx}, input=pool.input_offset).output
            return call.image_result(pool.output), call.image_result(indices)

    @with_fallback
    def backward(self, grad_output: Tensor, input: Tensor | None = None) -> Any:
        """The gradient at `input`, which by default is that of the last `forward`."""
        with self._call(self._last_operands()[0] if input is None else input) as call:
            settings = self._settings | {"keep_offsets": True}
            layer = call.layer(MaxPooling, settings, "input_offset", input=call.images())
            errors = call.errors(grad_output, layer)
            layer.forward.run()
            return call.image_result(call.run_gradient(layer, GDMaxPooling, errors).err_input)


class AvgPool2D(_Pool2D):
    """`avg_pool2d` and its gradient, with the settings given once."""

    NAME = "avg_pool2d"
    _UNITS = AvgPooling, GDAvgPooling

    def __init__(
        self,
        kernel_size: Pair,
        stride: Pair | None = None,
        padding: Padding = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
        *,
        dilation: Pair = 1,
        layout: str = "NCHW",
        device: Place = None,
        stream: Device | None = None,
    ) -> None:
        super().__init__(layout, device, stream)
        if not isinstance(divisor_override, int | np.integer | None):
            raise BadFormatError(f"'divisor_override' must be a whole number, not {divisor_override!r}.")
        self._settings = self._geometry(kernel_size, stride, padding, dilation, ceil_mode)
        self._settings |= {"count_include_pad": bool(count_include_pad), "divisor_override": divisor_override}


class GlobalAvgPool2D(_Pool2D):
    """`global_avg_pool2d` and its gradient."""

    NAME = "global_avg_pool2d"
    _UNITS = GlobalAvgPooling, GDGlobalAvgPooling

    def __init__(self, *, layout: str = "NCHW", device: Place = None, stream: Device | None = None) -> None:
        super().__init__(layout, device, stream)
        self._settings = {}


def max_pool2d(
    input: Tensor,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Padding = 0,
    dilation: Pair = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    layout: str = "NCHW",
    device: Place = None,
    stream: Device | None = None,
) -> Any:
    """The maximum of each window; with `return_indices`, also its int64 ``y * width + x``."""
    pool = MaxPool2D(
        kernel_size,
        stride,
        padding,
        dilation,
        ceil_mode,
        return_indices,
        layout=layout,
        device=device,
        stream=stream,
    )
    return pool.forward(input)


def max_pool2d_backward(
    grad_output: Tensor,
    input: Tensor,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Padding = 0,
    dilation: Pair = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    layout: str = "NCHW",
    device: Place = None,
    stream: Device | None = None,
) -> Any:
    """The gradient of `max_pool2d` at its input."""
    pool = MaxPool2D(
        kernel_size,
        stride,
        padding,
        dilation,
        ceil_mode,
        return_indices,
        layout=layout,
        device=device,
        stream=stream,
    )
    return pool.backward(grad_output, input)


def avg_pool2d(
    input: Tensor,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    dilation: Pair = 1,
    layout: str = "NCHW",
    device: Place = None,
    stream: Device | None = None,
) -> Any:
    """The mean of each window."""
    pool = AvgPool2D(
        kernel_size,
        stride,
        padding,
        ceil_mode,
        count_include_pad,
        divisor_override,
        dilation=dilation,
        layout=layout,
        device=device,
        stream=stream,
    )
    return pool.forward(input)


def avg_pool2d_backward(
    grad_output: Tensor,
    input: Tensor,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    dilation: Pair = 1,
    layout: str = "NCHW",
    device: Place = None,
    stream: Device | None = None,
) -> Any:
    """The gradient of `avg_pool2d` at its input."""
    pool = AvgPool2D(
        kernel_size,
        stride,
        padding,
        ceil_mode,
        count_include_pad,
        divisor_override,
        dilation=dilation,
        layout=layout,
        device=device,
        stream=stream,
    )
    return pool.backward(grad_output, input)


def global_avg_pool2d(
    input: Tensor,
    *,
    layout: str = "NCHW",
    device: Place = None,
    stream: Device | None = None,
) -> Any:
    """The mean of each plane, as (batch, channels)."""
    pool = GlobalAvgPool2D(layout=layout, device=device, stream=stream)
    return pool.forward(input)


def global_avg_pool2d_backward(
    grad_output: Tensor,
    input: Tensor,
    *,
    layout: str = "NCHW",
    device: Place = None,
    stream: Device | None = None,
) -> Any:
    """The gradient of `global_avg_pool2d` at its input."""
    pool = GlobalAvgPool2D(layout=layout, device=device, stream=stream)
    return pool.backward(grad_output, input)
