"""Convolution as an object and as functions."""

from __future__ import annotations

from typing import Any

from veles_lite.backends import Device
from veles_lite.engine.fallback import with_fallback
from veles_lite.error import BadFormatError
from veles_lite.functional.call import Call, UnitPair
from veles_lite.functional.operation import Operation, Padding, Pair, Place, Tensor
from veles_lite.support.spelling import nearest_hint
from veles_lite.znicz.conv import Conv
from veles_lite.znicz.forward_base import whole_numbers
from veles_lite.znicz.gd_conv import GradientDescentConv

_NAMED_PADDINGS = {"valid": 0, "same": "same"}


class Conv2D(Operation):
    """`conv2d` and its gradients, with the settings given once."""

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
        device: Place = None,
        stream: Device | None = None,
    ) -> None:
        super().__init__(layout, device, stream)
        if isinstance(padding, str) and padding not in _NAMED_PADDINGS:
            raise BadFormatError(
                f"conv2d has no padding {padding!r}. {nearest_hint(padding, _NAMED_PADDINGS)}"
            )
        (self._groups,) = whole_numbers(self.NAME, "groups", groups, 1, 1)
        self._settings = {
            "sliding": self._xy("stride", stride),
            "padding": _NAMED_PADDINGS[padding] if isinstance(padding, str) else self._sides(padding),
            "dilation": self._xy("dilation", dilation),
            "groups": self._groups,
            "input_precision": input_precision,
        }

    @with_fallback
    def forward(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
        """The input convolved with `weight`, which is (out, in / groups, height, width) in either layout."""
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
    ) -> tuple[Any, Any, Any]:
        """The gradients of input, weight and bias; by default of those of the last `forward`.

        The last is None without a bias.
        """
        if input is None and weight is None and bias is None:
            input, weight, bias = self._last_operands()
        if input is None or weight is None:
            raise BadFormatError("Conv2D.backward takes both the input and the weight, or neither.")
        with self._call(input) as call:
            filters = call.operand("weight", weight)
            layer = self._layer(call, filters, bias)
            errors = call.errors(grad_output, layer)
            back = call.run_gradient(layer, GradientDescentConv, errors, "gradient_weights", "gradient_bias")
            _, depth, height, width = filters.shape
            return (
                call.image_result(back.err_input),
                call.result(call.transposed(back.gradient_weights, height * width, depth, filters.shape)),
                None if bias is None else call.result(back.gradient_bias),
            )

    def _layer(self, call: Call, weight: Any, bias: Any) -> UnitPair:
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
        parameters["weights"] = call.transposed(call.on_device(weight), depth, height * width, rows)
        sizes = {"n_kernels": count, "kx": width, "ky": height, "include_bias": bias is not None}
        return call.layer(Conv, self._settings | sizes, input=call.images(), **parameters)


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
    device: Place = None,
    stream: Device | None = None,
) -> Any:
    """The input convolved with `weight`, which is (out, in / groups, height, width) in either layout."""
    conv = Conv2D(
        stride,
        padding,
        dilation,
        groups,
        input_precision=input_precision,
        layout=layout,
        device=device,
        stream=stream,
    )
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
    device: Place = None,
    stream: Device | None = None,
) -> tuple[Any, Any, Any]:
    """The gradients of `conv2d` at its input, weight and bias. The last is None without a bias."""
    conv = Conv2D(
        stride,
        padding,
        dilation,
        groups,
        input_precision=input_precision,
        layout=layout,
        device=device,
        stream=stream,
    )
    return conv.backward(grad_output, input, weight, bias)
