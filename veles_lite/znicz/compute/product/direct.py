"""The passes as one matrix product each. This serves every geometry on every device."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable

from veles_lite.memory import Array
from veles_lite.znicz.activation_functions import Activation
from veles_lite.znicz.compute.product import index_maps, product_cpu, product_gpu
from veles_lite.znicz.compute.product.index_maps import IndexMap
from veles_lite.znicz.compute.product.stages import Choice, SplitSum, Task, staged


def build_product(task: Task, product: IndexMap, choice: Choice) -> Callable[..., None]:
    """A function of A, B, the bias or None, the addend or None, and C, which has a part for each split."""
    return (product_cpu if task.device.profile == "cpu" else product_gpu).build(task, product, choice)


def _in_parts(task: Task, index_map: IndexMap, choice: Choice) -> Callable[..., None]:
    """The same, where the launch that adds up the parts also ends the sum."""
    product = build_product(dataclasses.replace(task, activation=Activation()), index_map, choice)
    *_, channels = task.result_shape
    total = SplitSum(task, choice.splits, math.prod(task.result_shape), channels, activation=task.activation)

    def run(a: Array, b: Array, bias: Array | None, addend: Array | None, result: Array) -> None:
        product(a, b, None, None, total.target(result))
        total.finish(result, bias, addend)

    return run


def forward(task: Task, choice: Choice) -> Callable[..., None]:
    g = task.geometry
    is_forward = task.kind == "forward"
    stage, filters = (
        staged(task, g.input_shape if is_forward else g.output_shape),
        staged(task, g.weights_shape),
    )
    index_map = index_maps.forward(g) if is_forward else index_maps.transposed(g)
    product = (build_product if choice.splits == 1 else _in_parts)(task, index_map, choice)

    def run(
        source: Array, weights: Array, bias: Array | None, result: Array, addend: Array | None = None
    ) -> None:
        product(stage(source), filters(weights), bias, addend, result)

    return run


transposed = forward


def gradient(task: Task, choice: Choice) -> Callable[..., None]:
    g, is_thin = task.geometry, choice.algorithm == "thin"
    index_map = index_maps.thin_gradient(g.with_padding_included()) if is_thin else index_maps.gradient(g)
    product = build_product(task, index_map, choice)
    stage_images, stage_errors = (
        staged(task, g.input_shape, g if is_thin else None),
        staged(task, g.output_shape),
    )
    total = SplitSum(task, choice.splits, g.filters * g.depth, g.filters if is_thin else 1)

    def run(images: Array, errors: Array, result: Array) -> None:
        images, errors = stage_images(images), stage_errors(errors)
        product(*((images, errors) if is_thin else (errors, images)), None, None, total.target(result))
        total.finish(result)

    return run
