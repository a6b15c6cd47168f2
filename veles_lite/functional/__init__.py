"""Pooling and convolution as plain functions, with the arguments of ``torch.nn.functional``.

The functions run the units of `veles_lite.znicz`. Given an ndarray, they return an ndarray. Given an `Array`,
they return an Array that stays on the device, and do not wait for it.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, ClassVar

from veles_lite.backends import Device, NumpyDevice, device_from
from veles_lite.config import root
from veles_lite.engine.fallback import with_fallback
from veles_lite.error import BadFormatError, ConfigError
from veles_lite.functional import calls
from veles_lite.functional.calls import Call, PlaneIndexer, Tensor, UnitPair
from veles_lite.memory import Array
from veles_lite.settings import Check, integer, integers, one_of, optional
from veles_lite.znicz.conv import Conv
from veles_lite.znicz.gd_conv import GradientDescentConv
from veles_lite.znicz.gd_pooling import GDAvgPooling, GDMaxPooling
from veles_lite.znicz.global_pooling import GDGlobalAvgPooling, GlobalAvgPooling
from veles_lite.znicz.pooling import AvgPooling, MaxPooling

__all__ = [
    "AvgPool2D",
    "Conv2D",
    "GlobalAvgPool2D",
    "MaxPool2D",
    "avg_pool2d",
    "avg_pool2d_backward",
    "clear_cache",
    "conv2d",
    "conv2d_backward",
    "global_avg_pool2d",
    "global_avg_pool2d_backward",
    "max_pool2d",
    "max_pool2d_backward",
]

Pair = int | Sequence[int]
Padding = int | Sequence[int] | Sequence[Sequence[int]]
DeviceSpec = Device | str | None

#: The caches are keyed by the device, so all calls on NumPy use this one.
_NUMPY = NumpyDevice()
# Making a check takes longer than applying it.
_LAYOUT_CHECK = one_of("NCHW", "NHWC")
_pair_check = functools.cache(functools.partial(integers, 2))


class _Operation:
    """The base of the operations. `forward` remembers its operands for `backward`, without copying them."""

    NAME: ClassVar[str]

    def __init__(self, layout: str, device: DeviceSpec, stream: Device | None) -> None:
        self._layout = self._check_argument("layout", layout, _LAYOUT_CHECK)
        self._device = _chosen_device(device, stream)
        self._operands: tuple[Any, ...] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call `forward`."""
        return self.forward(*args, **kwargs)  # type: ignore[attr-defined]

    def _call(self, input: Tensor) -> Call:
        """Begin a call on the device that was asked for, or else on the input's, or else on the default."""
        device = self._device or (input.device if isinstance(input, Array) else None)
        device = device_from(device or _named_device(root.common.engine.backend))
        return Call(self.NAME, _NUMPY if isinstance(device, NumpyDevice) else device, self._layout, input)

    def _last_operands(self) -> tuple[Any, ...]:
        if self._operands is None:
            raise ConfigError(
                f"{type(self).__name__}.backward needs the input: pass it, or call forward first."
            )
        return self._operands

    def _check_argument(self, name: str, value: Any, check: Check) -> Any:
        """Return an argument's normal form. A wrong one raises `BadFormatError`, as a wrong shape does."""
        try:
            return check(value, name, self.NAME)
        except ConfigError as error:
            raise BadFormatError(str(error)) from None

    def _xy(self, name: str, value: Any, minimum: int = 1) -> tuple[int, ...]:
        """Convert one number, or PyTorch's (height, width), to the units' (x, y)."""
        if isinstance(value, tuple | list) and len(value) == 1:
            value = value[0]
        return self._check_argument(name, value, _pair_check(minimum))[::-1]

    def _sides(self, padding: Any) -> tuple[int, ...]:
        """Convert any form of padding to the units' (left, top, right, bottom)."""
        if not (isinstance(padding, tuple | list) and len(padding) == 2):
            return self._xy("padding", padding, minimum=0) * 2
        (top, bottom), (left, right) = (
            self._check_argument("padding", side, _pair_check(0)) for side in padding
        )
        return left, top, right, bottom


class _Pool2D(_Operation):
    """The base of the poolings. Its methods serve the averages, and `MaxPool2D` overrides them."""

    _FORWARD_CLASS: ClassVar[type]
    _GRADIENT_CLASS: ClassVar[type]
    _settings: dict[str, Any]

    @with_fallback
    def forward(self, input: Tensor) -> Tensor:
        """Return the pooled input."""
        self._operands = (input,)
        with self._call(input) as call:
            return call.image_result(
                call.run(self._FORWARD_CLASS, self._settings, input=call.images()).output
            )

    @with_fallback
    def backward(self, grad_output: Tensor, input: Tensor | None = None) -> Tensor:
        """Return the gradient at `input`, which by default is the input of the last `forward`."""
        with self._call(self._last_operands()[0] if input is None else input) as call:
            # An average's gradient needs the input's shape alone.
            layer = call.layer(self._FORWARD_CLASS, self._settings, input=call.placeholder_images())
            gradient = call.run_gradient(layer, self._GRADIENT_CLASS, call.errors(grad_output, layer))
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
    """Max pooling and its gradient, with the settings of `max_pool2d` given once."""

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
        device: DeviceSpec = None,
        stream: Device | None = None,
    ) -> None:
        super().__init__(layout, device, stream)
        self._settings = self._geometry(kernel_size, stride, padding, dilation, ceil_mode)
        self._return_indices = bool(return_indices)

    @with_fallback
    def forward(self, input: Tensor) -> Any:
        """Return the maxima, or with `return_indices` the pair of the maxima and their indices."""
        self._operands = (input,)
        with self._call(input) as call:
            settings = self._settings | {"keep_offsets": self._return_indices}
            pool = call.run(MaxPooling, settings, "input_offset", input=call.images())
            if not self._return_indices:
                return call.image_result(pool.output)
            indices = call.run(PlaneIndexer, {"pixels": pool.sy * pool.sx}, input=pool.input_offset).output
            return call.image_result(pool.output), call.image_result(indices)

    @with_fallback
    def backward(self, grad_output: Tensor, input: Tensor | None = None) -> Tensor:
        """Return the gradient at `input`, which by default is the input of the last `forward`."""
        with self._call(self._last_operands()[0] if input is None else input) as call:
            settings = self._settings | {"keep_offsets": True}
            layer = call.layer(MaxPooling, settings, "input_offset", input=call.images())
            errors = call.errors(grad_output, layer)
            layer.forward.run()  # The gradient needs the positions of the maxima.
            return call.image_result(call.run_gradient(layer, GDMaxPooling, errors).err_input)


class AvgPool2D(_Pool2D):
    """Average pooling and its gradient, with the settings of `avg_pool2d` given once."""

    NAME = "avg_pool2d"
    _FORWARD_CLASS, _GRADIENT_CLASS = AvgPooling, GDAvgPooling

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
        device: DeviceSpec = None,
        stream: Device | None = None,
    ) -> None:
        super().__init__(layout, device, stream)
        if self._check_argument("divisor_override", divisor_override, optional(integer())) == 0:
            raise BadFormatError(f"'divisor_override' of {self.NAME} cannot be 0.")
        self._settings = self._geometry(kernel_size, stride, padding, dilation, ceil_mode)
        self._settings |= {"count_include_pad": bool(count_include_pad), "divisor_override": divisor_override}


class GlobalAvgPool2D(_Pool2D):
    """Global average pooling, as `global_avg_pool2d` computes it, and its gradient."""

    NAME = "global_avg_pool2d"
    _FORWARD_CLASS, _GRADIENT_CLASS = GlobalAvgPooling, GDGlobalAvgPooling

    def __init__(
        self, *, layout: str = "NCHW", device: DeviceSpec = None, stream: Device | None = None
    ) -> None:
        super().__init__(layout, device, stream)
        self._settings = {}


class Conv2D(_Operation):
    """Convolution and its gradients, with the settings of `conv2d` given once."""

    NAME = "conv2d"

    def __init__(
        self,
        stride: Pair = 1,
        padding: Padding | str = 0,
        dilation: Pair = 1,
        groups: int = 1,
        *,
        input_precision: str = "ieee",
        layout: str = "NCHW",
        device: DeviceSpec = None,
        stream: Device | None = None,
    ) -> None:
        super().__init__(layout, device, stream)
        if isinstance(padding, str):
            self._check_argument("padding", padding, one_of("same", "valid"))
        self._groups = self._check_argument("groups", groups, integer(1))
        self._settings = {
            "sliding": self._xy("stride", stride),
            "padding": padding if isinstance(padding, str) else self._sides(padding),
            "dilation": self._xy("dilation", dilation),
            "groups": self._groups,
            "input_precision": input_precision,
        }

    @with_fallback
    def forward(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Convolve the input with `weight`, which is (out, in / groups, height, width) in either layout."""
        self._operands = input, weight, bias
        with self._call(input) as call:
            conv = self._layer(call, call.operand("weight", weight), bias).forward
            conv.run()
            return call.image_result(conv.output)

    @with_fallback
    def backward(
        self,
        grad_output: Tensor,
        input: Tensor | None = None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the gradients of input, weight and bias, which default to those of the last `forward`.

        Without a bias, the third result is None.
        """
        if input is None and weight is None and bias is None:
            input, weight, bias = self._last_operands()
        if input is None or weight is None:
            raise BadFormatError("Conv2D.backward takes both the input and the weight, or neither.")
        with self._call(input) as call:
            filters = call.operand("weight", weight)
            layer = self._layer(call, filters, bias)
            errors = call.errors(grad_output, layer)
            gradient = call.run_gradient(
                layer, GradientDescentConv, errors, "gradient_weights", "gradient_bias"
            )
            _, depth, height, width = filters.shape
            return (
                call.image_result(gradient.err_input),
                call.result(call.transpose(gradient.gradient_weights, height * width, depth, filters.shape)),
                None if bias is None else call.result(gradient.gradient_bias),
            )

    def _layer(self, call: Call, weight: Tensor, bias: Tensor | None) -> UnitPair:
        channels = call.input.shape[-3 if call.channels_first else -1]
        if weight.ndim != 4 or weight.shape[1] * self._groups != channels:
            raise BadFormatError(
                f"'weight' of conv2d must be (out, in / groups, height, width), but has the shape "
                f"{weight.shape} for {channels} input channels and groups={self._groups}."
            )
        count, depth, height, width = weight.shape
        parameters = {}
        if bias is not None:
            if (bias := call.operand("bias", bias)).shape != (count,):
                raise BadFormatError(f"'bias' of conv2d must have the shape {(count,)}, not {bias.shape}.")
            parameters["bias"] = call.on_device(bias)
        rows = (count, height * width * depth)
        parameters["weights"] = call.transpose(call.on_device(weight), depth, height * width, rows)
        sizes = {"n_kernels": count, "kx": width, "ky": height, "include_bias": bias is not None}
        return call.layer(Conv, self._settings | sizes, input=call.images(), **parameters)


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
    device: DeviceSpec = None,
    stream: Device | None = None,
) -> Any:
    """Return the maximum of each window, and with `return_indices` also its int64 index ``y * width + x``."""
    settings = kernel_size, stride, padding, dilation, ceil_mode, return_indices
    pool = MaxPool2D(*settings, layout=layout, device=device, stream=stream)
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
    device: DeviceSpec = None,
    stream: Device | None = None,
) -> Tensor:
    """Return the gradient of `max_pool2d` at its input."""
    settings = kernel_size, stride, padding, dilation, ceil_mode, return_indices
    pool = MaxPool2D(*settings, layout=layout, device=device, stream=stream)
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
    device: DeviceSpec = None,
    stream: Device | None = None,
) -> Tensor:
    """Return the mean of each window."""
    settings = kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    pool = AvgPool2D(*settings, dilation=dilation, layout=layout, device=device, stream=stream)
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
    device: DeviceSpec = None,
    stream: Device | None = None,
) -> Tensor:
    """Return the gradient of `avg_pool2d` at its input."""
    settings = kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    pool = AvgPool2D(*settings, dilation=dilation, layout=layout, device=device, stream=stream)
    return pool.backward(grad_output, input)


def global_avg_pool2d(
    input: Tensor,
    *,
    layout: str = "NCHW",
    device: DeviceSpec = None,
    stream: Device | None = None,
) -> Tensor:
    """Return the mean of each plane, as (batch, channels)."""
    pool = GlobalAvgPool2D(layout=layout, device=device, stream=stream)
    return pool.forward(input)


def global_avg_pool2d_backward(
    grad_output: Tensor,
    input: Tensor,
    *,
    layout: str = "NCHW",
    device: DeviceSpec = None,
    stream: Device | None = None,
) -> Tensor:
    """Return the gradient of `global_avg_pool2d` at its input."""
    pool = GlobalAvgPool2D(layout=layout, device=device, stream=stream)
    return pool.backward(grad_output, input)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Padding | str = 0,
    dilation: Pair = 1,
    groups: int = 1,
    *,
    input_precision: str = "ieee",
    layout: str = "NCHW",
    device: DeviceSpec = None,
    stream: Device | None = None,
) -> Tensor:
    """Convolve the input with `weight`, which is (out, in / groups, height, width) in either layout."""
    settings = stride, padding, dilation, groups
    conv = Conv2D(*settings, input_precision=input_precision, layout=layout, device=device, stream=stream)
    return conv.forward(input, weight, bias)


def conv2d_backward(
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Padding | str = 0,
    dilation: Pair = 1,
    groups: int = 1,
    *,
    input_precision: str = "ieee",
    layout: str = "NCHW",
    device: DeviceSpec = None,
    stream: Device | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the gradients of `conv2d` at its input, weight and bias. Without a bias, the third is None."""
    settings = stride, padding, dilation, groups
    conv = Conv2D(*settings, input_precision=input_precision, layout=layout, device=device, stream=stream)
    return conv.backward(grad_output, input, weight, bias)


def clear_cache() -> None:
    """Free the units and temporaries that are kept for later calls."""
    with calls.lock:
        calls.layers.clear()
        calls.temporaries.clear()


def _chosen_device(device: DeviceSpec, stream: Device | None) -> Device | None:
    """Return the device or the stream that the caller asked for, or None to decide at each call."""
    if not isinstance(stream, Device | None):
        raise ConfigError(f"A stream comes from device.stream(); {stream!r} is none.")
    if not isinstance(device, DeviceSpec):
        raise ConfigError(f"A device is 'numpy', 'ocl', 'ocl:PLATFORM:DEVICE' or a Device, not {device!r}.")
    if device == "ocl" and stream is not None and stream.backend == "ocl":
        return stream
    named = _named_device(device) if isinstance(device, str) else device
    if named and stream and getattr(named, "context", None) is not getattr(stream, "context", None):
        raise ConfigError(f"The stream belongs to {stream}, not to {named}.")
    return stream or named


#: Each name opens its device once, so that calls find their cached units again.
_named_device = functools.lru_cache(maxsize=16)(device_from)
