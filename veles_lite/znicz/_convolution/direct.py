"""The passes as one matrix product each. This serves every geometry on every device."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from veles_lite.memory import Array
from veles_lite.znicz._convolution import index_maps, product_cpu, product_gpu
from veles_lite.znicz._convolution.index_maps import IndexMap
from veles_lite.znicz._convolution.stages import Choice, SplitSum, Stage, Task, packed_filters, staged


def build_product(task: Task, product: IndexMap, choice: Choice) -> Callable[..., None]:
    """A function of A, B, the bias or None, the addend or None, and C, which has a part for each split."""
    return (product_cpu if task.device.profile == "cpu" else product_gpu).build(task, product, choice)


def filters_as_columns(task: Task) -> tuple[Stage, bool]:
    """What turns the weights into a B, and whether it packs them. A CPU's product does that itself."""
    g = task.geometry
    if task.device.profile == "cpu":
        return staged(task, g.weights_shape), False
    return packed_filters(task, np.arange(g.filters).reshape(g.groups, g.group_filters), 1), True


def forward(task: Task, choice: Choice) -> Callable[..., None]:
    g = task.geometry
    if task.kind == "forward":
        filters, is_packed = filters_as_columns(task)
        stage, index_map = staged(task, g.input_shape), index_maps.forward(g, is_packed)
    else:
        filters = staged(task, g.weights_shape)
        stage, index_map = staged(task, g.output_shape), index_maps.transposed(g)
    product = build_product(task, index_map, choice)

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
