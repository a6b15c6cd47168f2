"""The passes of a depthwise convolution, which has one filter for each channel.

The *general kernels* of ``depthwise.cl`` serve any window on any device. Those of `depthwise_lines` are
faster where they apply, and also serve groups of a few channels.
"""

from __future__ import annotations

import numpy as np

from veles_lite.kernels import Kernel
from veles_lite.memory import Array
from veles_lite.net.fusion import UNFUSED
from veles_lite.support.arithmetic import ceil_div
from veles_lite.znicz.compute.product.depthwise_lines import (
    LinesBackward,
    LinesForward,
    has_line_kernels,
    image_sizes,
)
from veles_lite.znicz.compute.product.spec import Choice, Launcher, PassSpec
from veles_lite.znicz.compute.product.split_sums import SplitSum
from veles_lite.znicz.compute.product.stages import filter_panels_stage, rounding_stage

#: A *run* is the neighbouring sums that a work-item keeps in registers. This is its length in the general
#: kernels, by kernel profile.
_RUN_LENGTHS = {"cpu": 8, "gpu": 4}


def applies(spec: PassSpec) -> bool:
    """Whether this algorithm can compute the pass."""
    return spec.geometry.is_depthwise or has_line_kernels(spec)


def build(spec: PassSpec, choice: Choice) -> Launcher:
    """Build the forward or the transposed pass."""
    g = spec.geometry
    if spec.kind == "forward" and has_line_kernels(spec):
        return LinesForward(spec, getattr(spec.unit, "fusion_", None) or UNFUSED)
    if not g.is_depthwise:
        lines = LinesBackward(spec, UNFUSED)
        return lambda errors, weights, _, result: lines(
            {"err_output": errors, "weights": weights}, g.batch, result
        )
    source_shape, result_shape = g.input_shape, g.output_shape
    if spec.kind == "transposed":
        source_shape, result_shape = result_shape, source_shape
    batch, height, length, _ = result_shape
    run = _RUN_LENGTHS[spec.device.profile]
    runs = batch * height * ceil_div(length, run)
    kernel = _general_kernel(spec, choice, "depthwise_images")
    kernel.spread(runs * (g.channels // choice.width), choice.width * g.taps * run)
    stage_source = rounding_stage(spec, "source", source_shape)
    # One panel with all filters as its columns gives the layout (taps, channels).
    stage_weights = filter_panels_stage(spec, np.arange(g.filters)[None], most_lanes=1)

    def launch(images: Array, weights: Array, bias: Array | None, output: Array) -> None:
        kernel(stage_source(images), stage_weights(weights), bias, output)

    return launch


def build_gradient(spec: PassSpec, choice: Choice) -> Launcher:
    """Build the filters' gradient."""
    g = spec.geometry
    if not g.is_depthwise:
        lines = LinesBackward(spec, UNFUSED)
        return lambda x, errors, result: lines({"input": x, "err_output": errors}, g.batch, None, result)
    kernel = _general_kernel(spec, choice, "depthwise_filters")
    runs = choice.splits * g.y.taps * ceil_div(g.x.taps, _RUN_LENGTHS[spec.device.profile])
    kernel.spread(runs * (g.channels // choice.width), choice.width * g.pixels * g.taps // runs)
    stage_images = rounding_stage(spec, "images", g.input_shape)
    stage_errors = rounding_stage(spec, "errors", g.output_shape)
    total = SplitSum(spec, choice.splits, g.taps * g.channels, transposed_columns=g.channels)

    def launch(images: Array, errors: Array, result: Array) -> None:
        kernel(stage_images(images), stage_errors(errors), total.target(result), choice.splits)
        total.finish(result)

    return launch


def _general_kernel(spec: PassSpec, choice: Choice, name: str) -> Kernel:
    g, y, x = spec.geometry, spec.geometry.y, spec.geometry.x
    sizes = image_sizes(g) | {"KY": y.taps, "KX": x.taps, "SLIDE_Y": y.stride, "SLIDE_X": x.stride}
    sizes |= {"DILATION_Y": y.dilation, "DILATION_X": x.dilation, "TOP": y.before, "LEFT": x.before}
    defines = {"WIDTH": choice.width, "RUN": _RUN_LENGTHS[spec.device.profile]}
    defines |= {"TRANSPOSED": spec.kind == "transposed"} | spec.activation.defines | spec.hot_defines
    return spec.kernel(name, defines, "depthwise", sizes=sizes, elements=g.pixels * g.channels)
