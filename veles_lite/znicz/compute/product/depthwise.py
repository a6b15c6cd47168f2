"""The passes of a convolution that has one filter for each channel; see ``ocl/product/depthwise.cl``.

They serve any window on any device. On a CPU, `depthwise_lines` takes the usual ones.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from veles_lite.kernels import Kernel
from veles_lite.memory import Array
from veles_lite.znicz.compute.product import depthwise_lines
from veles_lite.znicz.compute.product.geometry import Geometry
from veles_lite.znicz.compute.product.stages import Choice, SplitSum, Task, packed_filters, staged

#: Sums that an item keeps in registers.
_CPU_RUN, _GPU_RUN = 8, 4


def applies(g: Geometry) -> bool:
    return g.groups == g.channels == g.filters


def forward(task: Task, choice: Choice) -> Callable[..., None]:
    if task.kind == "forward" and depthwise_lines.applies(task):
        return depthwise_lines.Forward(task)
    g = task.geometry
    source, result = (g.input_shape, g.output_shape)[:: 1 if task.kind == "forward" else -1]
    kernel = _kernel(task, choice, "depthwise_images")
    runs = math.prod(result[:2]) * -(-result[2] // _run(task))
    kernel.spread(runs * (g.channels // choice.width), choice.width * g.taps * _run(task))
    stage, filters = staged(task, source), packed_filters(task, np.arange(g.filters)[None], 1)

    def run(images: Array, weights: Array, bias: Array | None, output: Array) -> None:
        kernel(stage(images), filters(weights), bias, output)

    return run


transposed = forward


def gradient(task: Task, choice: Choice) -> Callable[..., None]:
    g = task.geometry
    kernel = _kernel(task, choice, "depthwise_filters")
    runs = choice.splits * g.y.taps * -(-g.x.taps // _run(task))
    kernel.spread(runs * (g.channels // choice.width), choice.width * g.pixels * g.taps // runs)
    stage_images, stage_errors = staged(task, g.input_shape), staged(task, g.output_shape)
    total = SplitSum(task, choice.splits, g.taps * g.channels, g.channels)

    def run(images: Array, errors: Array, result: Array) -> None:
        kernel(stage_images(images), stage_errors(errors), total.target(result), choice.splits)
        total.finish(result)

    return run


def _run(task: Task) -> int:
    return _CPU_RUN if task.device.profile == "cpu" else _GPU_RUN


def _kernel(task: Task, choice: Choice, name: str) -> Kernel:
    g, y, x = task.geometry, task.geometry.y, task.geometry.x
    sizes = {"BATCH": g.batch, "CHANNELS": g.channels, "HEIGHT": y.size, "LENGTH": x.size}
    sizes |= {"OUT_HEIGHT": y.outputs, "OUT_LENGTH": x.outputs, "KY": y.taps, "KX": x.taps}
    sizes |= {"SLIDE_Y": y.stride, "SLIDE_X": x.stride, "DILATION_Y": y.dilation, "DILATION_X": x.dilation}
    sizes |= {"TOP": y.before, "LEFT": x.before}
    defines = {"WIDTH": choice.width, "RUN": _run(task), "TRANSPOSED": task.kind == "transposed"}
    defines |= task.activation.defines | task.hot_defines
    return task.kernel(name, defines, "depthwise", sizes=sizes, elements=g.pixels * g.channels)
