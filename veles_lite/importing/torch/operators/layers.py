"""Translators of PyTorch's products, convolutions, pooling, normalisations, interpolation and attention."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from veles_lite.importing.builder import Call, Tensor, Unsupported, known, translates
from veles_lite.importing.torch.operators.elementwise import variance_and_mean
from veles_lite.importing.torch.operators.moves import swap_axes, unfold

_INTERPOLATIONS: dict[str, dict[str, Any]] = {
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d": {"mode": "nearest"},
    "_upsample_nearest_exact1d _upsample_nearest_exact2d": {"mode": "nearest-exact"},
    "upsample_linear1d upsample_bilinear2d upsample_trilinear3d": {"mode": "linear"},
    "upsample_bicubic2d": {"mode": "cubic"},
    "_upsample_bilinear2d_aa": {"mode": "linear", "antialias": 1, "exclude_outside": 1},
    "_upsample_bicubic2d_aa": {"mode": "cubic", "antialias": 1, "exclude_outside": 1, "cubic_coeff_a": -0.5},
}

translates("linear")(lambda call, x, weight, bias: call.node("Linear", x, weight, bias))
translates("matmul mm bmm mv dot")(lambda call, a, b: call.node("MatMul", a, b))
translates("einsum")(lambda call, text, tensors, path: call.node("Einsum", *tensors, equation=text))


@translates("addmm baddbmm")
def _product_and_sum(call: Call, c: Tensor, a: Tensor, b: Tensor, *, beta: float, alpha: float) -> Any:
    if a.ndim == 2 and alpha == beta == 1:
        return call.node("Gemm", a, b, c)
    return call.formula("x0 * x1 + x2 * x3" if beta else "x0 * x1", call.node("MatMul", a, b), alpha, c, beta)


def _for_axes(values: Sequence[int], count: int) -> list[int]:
    """Repeat `values` to `count` numbers, since PyTorch lets one number stand for all axes."""
    return [*values] * (count // len(values))


@translates("conv1d conv2d conv3d")
def _convolution(
    call: Call, x: Tensor, weights: Tensor, bias: Any, strides: Any, pads: Any, dilations: Any, groups: int
) -> Any:
    kernel = weights.shape[2:]
    strides, dilations = _for_axes(strides, len(kernel)), _for_axes(dilations, len(kernel))
    if isinstance(pads, str):
        reaches = [(size - 1) * step for size, step in zip(kernel, dilations, strict=True)]
        totals = reaches if pads == "same" else [0] * len(kernel)
        pads = [total // 2 for total in totals] + [total - total // 2 for total in totals]
    pads = _for_axes(pads, 2 * len(kernel))
    if weights.is_constant:
        return call.node(
            "Conv", x, weights, bias, strides=strides, pads=pads, dilations=dilations, group=groups
        )
    # A convolution layer owns its weights, so it cannot pass a gradient on to computed ones, such as
    # standardised weights. Those multiply the unfolded windows (im2col) in a matrix product instead.
    x = call.node("Pad", x, pads, 0, list(range(2, x.ndim)))
    for axis, window in enumerate(zip(kernel, strides, dilations, strict=True), 2):
        x = unfold(call, x, axis, *window)
    rank, (count, _, *output_size) = len(kernel), call.shape
    rows = x.reshaped((count, groups, -1, math.prod(output_size), math.prod(kernel))).transposed(
        (0, 1, 3, 4, 2)
    )
    columns = weights.reshaped((groups, -1, weights.shape[1], math.prod(kernel))).transposed((0, 3, 2, 1))
    rows, columns = rows.reshaped((*rows.shape[:3], -1)), columns.reshaped((groups, -1, columns.shape[-1]))
    y = call.node("MatMul", rows, columns).moved(-1, 2).reshaped(call.shape)
    return y if bias is None else call.formula("x0 + x1", y, bias.reshaped((-1, *[1] * rank)))


@translates("conv_transpose1d conv_transpose2d conv_transpose3d")
def _transposed_convolution(call: Call, x: Tensor, weights: Tensor, bias: Any, *settings: Any) -> Any:
    strides, pads, output_padding, groups, dilations = settings
    lists = {"strides": strides, "output_padding": output_padding, "dilations": dilations}
    lists = {name: _for_axes(values, x.ndim - 2) for name, values in lists.items()}
    pads = _for_axes(pads, 2 * (x.ndim - 2))
    return call.node("ConvTranspose", x, weights, bias, pads=pads, group=groups, **lists)


@translates("convolution")
def _any_convolution(call: Call, *arguments: Any) -> Any:
    x, weights, bias, strides, pads, dilations, is_transposed, output_padding, groups = arguments
    if is_transposed:
        return _transposed_convolution(
            call, x, weights, bias, strides, pads, output_padding, groups, dilations
        )
    return _convolution(call, x, weights, bias, strides, pads, dilations, groups)


def _add_pooling(operator: str, rank: int, call: Call, x: Tensor, window: Sequence[Any], **more: Any) -> Any:
    """Add an ONNX pooling `operator` over `rank` axes. Unlike ONNX, PyTorch allows `x` to lack channels."""
    kernel, strides, pads = window
    more |= {"kernel_shape": _for_axes(kernel, rank), "strides": _for_axes(strides or kernel, rank)}
    # PyTorch writes local response normalisation as a 3-D pooling along the first axis only. With the other
    # two axes merged, that is a 2-D pooling.
    if rank == 3 and [*more["kernel_shape"], *more["strides"]] == [kernel[0], 1, 1, more["strides"][0], 1, 1]:
        flat = {name: values[:2] if isinstance(values, list) else values for name, values in more.items()}
        rows = _with_channels(x, 3)
        rows = rows.reshaped((*rows.shape[:3], -1))
        return call.node(operator, rows, pads=[pads[0], 0] * 2, **flat).reshaped(call.shape)
    y = call.node(operator, _with_channels(x, rank), pads=_for_axes(pads, 2 * rank), **more)
    return y.reshaped(call.shape) if x.ndim == rank + 1 else y


def _with_channels(x: Tensor, rank: int) -> Tensor:
    return x.reshaped((x.shape[0], 1, *x.shape[1:])) if x.ndim == rank + 1 else x


def _max_pooling(rank: int, call: Call, x: Tensor, *settings: Any) -> Any:
    *window, dilations, ceil_mode = settings
    return _add_pooling(
        "MaxPool", rank, call, x, window, dilations=_for_axes(dilations, rank), ceil_mode=ceil_mode
    )


def _average_pooling(rank: int, call: Call, x: Tensor, *settings: Any) -> Any:
    kernel, strides, pads, ceil_mode, counts_padding, *divisor = settings  # In 1-D there is no divisor.
    if divisor and divisor[0] is not None:
        raise Unsupported("with divisor_override")
    return _add_pooling(
        "AveragePool",
        rank,
        call,
        x,
        (kernel, strides, pads),
        ceil_mode=ceil_mode,
        count_include_pad=counts_padding,
    )


def _adaptive_pooling(kind: str, rank: int, call: Call, x: Tensor, _: Any) -> Any:
    y = call.node(f"Adaptive{kind}Pool", _with_channels(x, rank), output_size=list(call.shape[-rank:]))
    # Max pooling gives (values, indices). The list leaves the indices out, so any use of them is refused.
    return [y.reshaped(call.shape)] if kind == "Max" else y.reshaped(call.shape)


for _rank in (1, 2, 3):
    translates(f"max_pool{_rank}d")(functools.partial(_max_pooling, _rank))
    translates(f"max_pool{_rank}d_with_indices")(lambda *given, rank=_rank: [_max_pooling(rank, *given)])
    translates(f"avg_pool{_rank}d")(functools.partial(_average_pooling, _rank))
    translates(f"adaptive_max_pool{_rank}d")(functools.partial(_adaptive_pooling, "Max", _rank))
    translates(f"adaptive_avg_pool{_rank}d _adaptive_avg_pool{_rank}d")(
        functools.partial(_adaptive_pooling, "Average", _rank)
    )


def _interpolate(settings: dict[str, Any], call: Call, x: Tensor, _: Any, *more: Any) -> Any:
    """Add a ``Resize``. Depending on the overload, the scales come as one list or one by one."""
    aligns_corners = "nearest" not in settings["mode"] and more[0]
    if aligns_corners and "antialias" in settings:
        raise Unsupported("with align_corners")
    scales = more[-1] if isinstance(more[-1], list) else more[-(x.ndim - 2) :]
    sizes = call.shape[2:]
    by_scale = not aligns_corners and None not in scales
    return call.node(
        "Resize",
        x,
        None,  # There is no region of interest.
        np.array(scales, float) if by_scale else None,
        None if by_scale else sizes,
        axes=list(range(2, x.ndim)),
        coordinate_transformation_mode="align_corners" if aligns_corners else None,
        **settings,
    )


for _names, _settings in _INTERPOLATIONS.items():
    translates(_names)(functools.partial(_interpolate, _settings))


@translates("batch_norm")
def _batch_norm(call: Call, x: Tensor, *arguments: Any) -> Any:
    weight, bias, mean, variance, uses_batch_statistics, momentum, epsilon = arguments[:7]
    if not uses_batch_statistics:
        return call.node(
            "BatchNormalization", x, weight, bias, mean, variance, epsilon=epsilon, momentum=1 - momentum
        )
    if x.view.has_batch:
        raise Unsupported("that uses the batch's statistics in evaluation too, and so mixes its samples")
    return _normalise_by(call, x, *variance_and_mean(call, x, [0, *range(2, x.ndim)]), epsilon, weight, bias)


translates("native_batch_norm _native_batch_norm_legit")(lambda *arguments: [_batch_norm(*arguments)])
translates("_native_batch_norm_legit.no_stats")(
    lambda call, x, weight, bias, *more: [_batch_norm(call, x, weight, bias, None, None, *more)]
)
translates("_native_batch_norm_legit_no_training")(
    lambda call, *arguments: [_batch_norm(call, *arguments[:5], False, *arguments[5:])]
)


def _normalise_by(call: Call, x: Tensor, variance: Tensor, mean: Tensor, epsilon: float, *affine: Any) -> Any:
    """Normalise `x` by given statistics for each channel. `affine` is the weight and the bias."""
    channels = (-1, *[1] * (x.ndim - 2))
    y = call.formula(
        "(x0 - x1) / sqrt(x2 + x3)", x, mean.reshaped(channels), variance.reshaped(channels), epsilon
    )
    for text, values in zip(("x0 * x1", "x0 + x1"), affine, strict=True):
        y = y if values is None else call.formula(text, y, values.reshaped(channels))
    return y


@translates("instance_norm")
def _instance_norm(call: Call, x: Tensor, *arguments: Any) -> Any:
    weight, bias, mean, variance, uses_batch_statistics, momentum, epsilon = arguments[:7]
    if uses_batch_statistics:
        return call.node("InstanceNormalization", x, weight, bias, epsilon=epsilon)
    if mean.is_constant and variance.is_constant and epsilon and math.prod(x.shape[2:]) > 1:
        return call.node(
            "TrackedInstanceNormalization",
            x,
            weight,
            bias,
            mean,
            variance,
            epsilon=epsilon,
            momentum=momentum,
        )
    return _normalise_by(call, x, variance, mean, epsilon, weight, bias)


@translates("layer_norm")
def _layer_norm(call: Call, x: Tensor, shape: Any, weight: Any, bias: Any, epsilon: float, *_: Any) -> Any:
    return call.node("LayerNormalization", x, weight, bias, axis=-len(shape), epsilon=epsilon)


@translates("rms_norm")
def _rms_norm(call: Call, x: Tensor, shape: Any, weight: Any, epsilon: float | None) -> Any:
    epsilon = float(np.finfo(call.dtype).eps) if epsilon is None else epsilon
    return call.node("RMSNormalization", x, weight, axis=-len(shape), epsilon=epsilon)


@translates("group_norm")
def _group_norm(call: Call, x: Tensor, groups: int, weight: Any, bias: Any, epsilon: float, *_: Any) -> Any:
    return call.node("GroupNormalization", x, weight, bias, num_groups=groups, epsilon=epsilon)


@translates("_weight_norm")
def _weight_norm(call: Call, direction: Tensor, length: Tensor, axis: int) -> Any:
    others = [other for other in range(direction.ndim) if other != axis]
    return call.formula("x0 * x1 / x2", direction, length, call.node("ReduceL2", direction, others))


@translates("scaled_dot_product_attention")
def _attention(
    call: Call, queries: Tensor, keys: Tensor, values: Tensor, *settings: Any, scale: Any, enable_gqa: bool
) -> Any:
    mask, dropout, is_causal = settings
    if enable_gqa:
        heads = queries.shape[-3]
        keys, values = (
            call.node("Gather", x, np.arange(heads) * x.shape[-3] // heads, axis=-3) for x in (keys, values)
        )
    queries = call.formula("x0 * x1", queries, queries.shape[-1] ** -0.5 if scale is None else scale)
    scores = call.node("MatMul", queries, swap_axes(call, keys, -1, -2))
    if is_causal:
        mask = call.graph.constant(np.tri(*scores.shape[-2:], dtype=bool))
    weights = call.node("Softmax", scores, axis=-1) if mask is None else _masked_softmax(call, scores, mask)
    return call.node("MatMul", call.node("Dropout", weights, dropout), values)


def _masked_softmax(call: Call, scores: Tensor, mask: Tensor) -> Any:
    """Return the attention weights. As in PyTorch, a query whose keys are all masked gets zeros."""
    mask = call.formula("where(x0, 0, x1)", mask, -math.inf) if mask.dtype.kind == "b" else mask
    # A mask that is learned or computed, but the same for all samples, is taken for a position bias. That
    # leaves each query some key.
    may_mask_all_keys = not np.isfinite(known(mask)).any(-1).all() if mask.is_fixed else mask.view.has_batch
    if not may_mask_all_keys:
        return call.node("Softmax", call.formula("x0 + x1", scores, mask), axis=-1)
    has_any_key = call.node("ReduceMax", call.formula("x0 > x1", mask, -math.inf), [-1])
    weights = call.node("Softmax", call.formula("where(x2, x0 + x1, 0)", scores, mask, has_any_key), axis=-1)
    return call.formula("x0 * x1", weights, has_any_key)
