"""The passes as one matrix product each. This serves every geometry on every device."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from veles_lite.memory import Array
from veles_lite.znicz._convolution import index_maps
from veles_lite.znicz._convolution.product import Packing, build_product, column_edges
from veles_lite.znicz._convolution.stages import (
    Choice,
    SplitSum,
    Stage,
    Task,
    packed_filters,
    panel_filters,
    staged,
)


def packed(task: Task, choice: Choice) -> tuple[Stage, Packing]:
    """What turns the weights into a B whose columns are the filters, and how that then lies."""
    g = task.geometry
    if task.device.profile == "gpu":
        filters = np.arange(g.filters).reshape(g.groups, g.group_filters)
        return packed_filters(task, filters, 1), Packing(g.group_filters, 0, g.depth * g.group_filters)
    edges, panel = column_edges(task, g.group_filters, choice), choice.columns * choice.width
    packing = Packing(panel, g.depth * panel, (len(edges) - 1) * g.depth * panel)
    return panel_filters(task, edges, choice), packing


def forward(task: Task, choice: Choice) -> Callable[..., None]:
    g = task.geometry
    filters, packing = packed(task, choice)
    product = build_product(task, index_maps.forward(g, packing.step), choice, packing)
    stage = staged(task, g.input_shape)

    def run(images: Array, weights: Array, bias: Array | None, output: Array) -> None:
        product(stage(images), filters(weights), bias, output)

    return run


def transposed(task: Task, choice: Choice) -> Callable[..., None]:
    g = task.geometry
    product = build_product(task, index_maps.transposed(g), choice)
    stage_outputs, stage_weights = staged(task, g.output_shape), staged(task, g.weights_shape)

    def run(outputs: Array, weights: Array, bias: Array | None, images: Array) -> None:
        product(stage_outputs(outputs), stage_weights(weights), bias, images)

    return run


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
        product(*((images, errors) if is_thin else (errors, images)), None, total.target(result))
        total.finish(result)

    return run
