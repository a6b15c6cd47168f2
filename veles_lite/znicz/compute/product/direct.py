"""The direct algorithm, which computes a pass as one matrix product. It serves any shape on any device."""

from __future__ import annotations

import dataclasses
import math

from veles_lite.memory import Array
from veles_lite.znicz.activation_functions import Activation
from veles_lite.znicz.compute.product import index_maps, product_cpu, product_gpu
from veles_lite.znicz.compute.product.index_maps import IndexMap
from veles_lite.znicz.compute.product.spec import Choice, Launcher, PassSpec
from veles_lite.znicz.compute.product.split_sums import SplitSum, output_adder
from veles_lite.znicz.compute.product.stages import padding_stage, rounded_weights_stage, rounding_stage


def build(spec: PassSpec, choice: Choice) -> Launcher:
    """Build the forward or the transposed pass."""
    g, is_forward = spec.geometry, spec.kind == "forward"
    stage_source = rounding_stage(spec, "source", g.input_shape if is_forward else g.output_shape)
    stage_weights = rounded_weights_stage(spec)
    index_map = index_maps.forward(g) if is_forward else index_maps.transposed(g)
    if choice.splits == 1:
        product = build_product(spec, index_map, choice)
    else:
        product = _build_split_product(spec, index_map, choice)

    def launch(
        source: Array, weights: Array, bias: Array | None, result: Array, addend: Array | None = None
    ) -> None:
        product(stage_source(source), stage_weights(weights), bias, addend, result)

    return launch


def build_gradient(spec: PassSpec, choice: Choice) -> Launcher:
    """Build the filters' gradient.

    The algorithm ``"thin"``, for images with few channels, swaps the operands and so computes the
    gradient's transpose. The kernel that adds up the parts transposes it back.
    """
    g, is_thin = spec.geometry, choice.algorithm == "thin"
    index_map = index_maps.thin_gradient(g.with_padding_included()) if is_thin else index_maps.gradient(g)
    product = build_product(spec, index_map, choice)
    stage_images = padding_stage(spec) if is_thin else rounding_stage(spec, "images", g.input_shape)
    stage_errors = rounding_stage(spec, "errors", g.output_shape)
    total = SplitSum(spec, choice.splits, g.filters * g.depth, transposed_columns=g.filters if is_thin else 1)

    def launch(images: Array, errors: Array, result: Array) -> None:
        images, errors = stage_images(images), stage_errors(errors)
        a, b = (images, errors) if is_thin else (errors, images)
        product(a, b, None, None, total.target(result))
        total.finish(result)

    return launch


def build_product(spec: PassSpec, index_map: IndexMap, choice: Choice) -> Launcher:
    """Return a function of A, B, the bias or None, the addend or None, and C, that launches ``C = A @ B``.

    If the choice splits the sums, C receives all their parts, one whole result after another.
    """
    return (product_cpu if spec.device.profile == "cpu" else product_gpu).build(spec, index_map, choice)


def _build_split_product(spec: PassSpec, index_map: IndexMap, choice: Choice) -> Launcher:
    """Like `build_product`, but a second launch adds the parts, the bias and the addend into a single C."""
    product = build_product(dataclasses.replace(spec, activation=Activation()), index_map, choice)
    parts = spec.shared_scratch("parts", choice.splits, math.prod(spec.result_shape))
    add_parts = output_adder(spec, choice.splits)

    def launch(a: Array, b: Array, bias: Array | None, addend: Array | None, result: Array) -> None:
        product(a, b, None, None, parts)
        add_parts(parts, result, bias, addend)

    return launch
