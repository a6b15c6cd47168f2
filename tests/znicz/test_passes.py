"""Single passes of a convolution, with choices that small layers would not make themselves."""

import dataclasses
import itertools

import numpy as np
import pytest

from tests.support import Layer, assert_close, device_for
from veles_lite.config import root
from veles_lite.memory import Array
from veles_lite.znicz.activation_functions import Activation
from veles_lite.znicz.compute.product import candidates, passes, product_cpu, winograd
from veles_lite.znicz.compute.product.geometry import Axis, Geometry
from veles_lite.znicz.compute.product.spec import Choice, PassSpec, panel_edges
from veles_lite.znicz.compute.product.split_sums import output_adder


def check_pass(device, kind, g, choice=None, keeps_packed_weights=False):
    """Compare a pass with NumPy. It runs twice, since the second run may use what the first has packed."""
    rng, unit = np.random.default_rng(0), Layer("activation_relu", device, np.ones((1, 4), "f4")).forward
    spec = PassSpec(unit, kind, g, np.dtype("f4"), keeps_packed_weights=keeps_packed_weights)
    choice = choice or passes.choose(spec, "direct")
    run = passes.build(spec, choice)
    first = g.output_shape if kind == "transposed" else g.input_shape
    second = Array(rng.standard_normal(g.output_shape if kind == "gradient" else g.weights_shape, "f4"))
    for _ in range(2):
        source = Array(rng.standard_normal(first, "f4"))
        expected = g.numpy_pass(kind, source.mem.astype(float), second.mem.astype(float))
        result = Array(np.full(expected.shape, np.nan, "f4"))
        if kind == "gradient":
            run(source, second, result)
        else:
            bias, addend = (rng.standard_normal(s, "f4") for s in (expected.shape[-1], expected.shape))
            expected = expected + bias + addend
            assert passes.takes_addend(spec, choice.algorithm)
            run(source, second, Array(bias), result, Array(addend))
        assert_close(result, expected)


@pytest.mark.parametrize("kind", ["forward", "transposed"])
def test_an_addend_joins_the_sum(ocl_device, kind):
    check_pass(ocl_device, kind, Geometry(2, 7, 7, Axis(5, 2, 3, 1, 1, 0), Axis(4, 3, 1, 1, 1, 1)))


#: These have edges, corners and phases of a stride. Only the second has channels in multiples of four, which
#: a GPU loads as vectors.
RAGGED = Geometry(2, 7, 9, Axis(7, 3, 2, 1, 1, 1), Axis(6, 3, 1, 1, 2, 0))
IN_FOURS = RAGGED._replace(channels=20, filters=36)


@pytest.mark.kernels
@pytest.mark.parametrize("kind", ["forward", "transposed", "gradient"])
def test_a_split_sum_of_vectors_on_a_gpu(kind):
    check_pass(device_for("gpu"), kind, IN_FOURS, Choice("direct", 1, 4, 4, 8, splits=3, side=4))


@pytest.mark.parametrize(
    ("kind", "g", "tile", "depth", "splits"),
    [
        ("forward", IN_FOURS._replace(batch=20, filters=132), (16, 8, 8), 8, 2),
        ("transposed", IN_FOURS, (16, 8, 4), 16, 40),
        ("gradient", IN_FOURS._replace(groups=2, channels=24, filters=40), (16, 4, 8), 16, 1),
        ("forward", RAGGED, (8, 2, 2), 16, 2),
        ("transposed", RAGGED._replace(filters=8), (8, 8, 4), 8, 1),
        ("gradient", RAGGED, (1, 4, 4), 1, 2),
    ],
)
def test_the_tiles_of_a_gpu(kind, g, tile, depth, splits):
    side, rows, columns = tile
    check_pass(device_for("gpu"), kind, g, Choice("direct", 1, rows, columns, depth, splits, side=side))


@pytest.mark.full
@pytest.mark.parametrize("kind", ["forward", "transposed", "gradient"])
@pytest.mark.parametrize("g", [RAGGED, IN_FOURS._replace(batch=20, filters=132)], ids=["ragged", "in fours"])
def test_every_tile_of_a_gpu(kind, g):
    for (side, rows, columns), depth in itertools.product(
        (*candidates._GPU_TILES, candidates._SMALL_GPU_TILE), (8, 16)
    ):
        check_pass(device_for("gpu"), kind, g, Choice("direct", 1, rows, columns, depth, 2, side=side))


@pytest.mark.parametrize(("count", "filters"), [(1, 1), (3, 8)])
def test_added_parts_get_the_bias_the_addend_and_the_activation(ocl_device, rng, count, filters):
    unit = Layer("activation_relu", ocl_device, np.ones((1, 4), "f4")).forward
    spec = PassSpec(unit, "forward", Geometry(5, 2, filters), np.dtype("f4"), activation=Activation("tanh"))
    parts = rng.standard_normal((count, 5, filters), "f4")
    bias, addend = rng.standard_normal(filters, "f4"), rng.standard_normal((5, filters), "f4")
    expected = spec.activation.value(parts.sum(0) + bias + addend)
    result = Array(np.full((5, filters), np.nan, "f4"))
    output_adder(spec, count)(Array(parts), result, Array(bias), Array(addend))
    assert_close(result, expected)


def test_the_last_panel_is_one_of_the_widest():
    assert panel_edges(38, 4, 3) == [0, 8, 20, 28, 38]
    for length, most_vectors in itertools.product(range(4, 100), (2, 3, 4)):
        vectors = np.ceil(np.diff(panel_edges(length, 4, most_vectors)) / 4)
        assert vectors[-1] == vectors.max() <= most_vectors


def test_a_recorded_split_is_kept_on_a_card_of_another_size():
    g, specs = Geometry(32, 512, 512, Axis(4, 3, 1, 1, 1, 1), Axis(4, 3, 1, 1, 1, 1)), []
    for cores in (132, 8):
        unit = Layer("activation_relu", device_for("gpu", cores=cores), np.ones((1, 4), "f4")).forward
        specs.append(PassSpec(unit, "forward", g, np.dtype("f4")))
    large, small = map(passes.choose, specs)
    assert large.splits > small.splits
    assert passes.choose(specs[1], recorded=dataclasses.asdict(large)).splits == large.splits


@pytest.mark.parametrize("cores", [1, 3, 7])
@pytest.mark.parametrize(
    ("kind", "settings", "keeps_packed_weights"),
    [
        ("forward", {}, False),
        ("forward", {}, True),
        ("transposed", {}, True),
        ("gradient", {}, False),
        ("gradient", {"splits": 3}, False),
        ("gradient", {"splits": 2, "algorithm": "thin"}, False),
    ],
)
def test_many_tiles_and_bands_on_any_number_of_cores(
    monkeypatch, cores, kind, settings, keeps_packed_weights
):
    monkeypatch.setattr(product_cpu, "_TILE_BYTES", 4096)
    monkeypatch.setattr(product_cpu, "_TURN_ROWS", 8)
    monkeypatch.setattr(product_cpu, "_MOST_A_STRIDE", 0 if cores > 1 else 768)
    g = Geometry(3, 37, 53, Axis(13, 3, 2, 1, 1, 1), Axis(12, 3, 2, 1, 2, 0))
    choice = Choice("direct", 4, 6, 2, chunk=50).changed(**settings)
    check_pass(device_for("cpu", vector_width=4, cores=cores), kind, g, choice, keeps_packed_weights)


@pytest.mark.kernels
@pytest.mark.parametrize("kind", ["forward", "transposed"])
def test_winograd_transforms_bands_of_filters_as_it_goes(kind):
    root.common.engine.specialise = "never"
    g = Geometry(1, 10, 15, Axis(7, 3, 1, 1, 1, 1), Axis(5, 3, 1, 1, 1, 1))
    choice = Choice("winograd", 4, 6, 2, chunk=6, points=4, band=5)
    check_pass(device_for("cpu", vector_width=4, cores=2), kind, g, choice)


@pytest.mark.parametrize(("taps", "points", "documented_error"), [(3, 6, 2e-6), (5, 8, 1e-5)])
def test_winograd_rounding_errors_are_as_documented(rng, taps, points, documented_error):
    root.common.engine.specialise = "never"
    unit = Layer("activation_relu", device_for("cpu", vector_width=4, cores=2), np.ones((1, 4), "f4")).forward
    g = Geometry(2, 256, 256, Axis(14, taps).same(), Axis(14, taps).same())
    images, weights = (rng.standard_normal(shape, "f4") for shape in (g.input_shape, g.weights_shape))
    expected = g.numpy_pass("forward", images.astype(float), weights.astype(float))
    result = Array(np.empty(expected.shape, "f4"))
    choice = Choice("winograd", 4, 6, 2, chunk=6, points=points)
    launch = passes.build(PassSpec(unit, "forward", g, np.dtype("f4")), choice)
    launch(Array(images), Array(weights), None, result)
    assert np.abs(result.mem - expected).max() <= 3 * documented_error * np.abs(expected).max()


@pytest.mark.parametrize("kept_bytes", [0, 1 << 20])
def test_winograd_gradient_over_several_bands_panels_and_chunks(monkeypatch, kept_bytes):
    monkeypatch.setattr(winograd, "_KEPT_ERROR_BYTES", kept_bytes)
    root.common.engine.specialise = "never"
    g = Geometry(2, 27, 21, Axis(7, 3, 1, 1, 1, 1), Axis(5, 3, 1, 1, 1, 1))
    choice = Choice("winograd", 4, 6, 2, chunk=5, splits=2, points=4, band=8)
    check_pass(device_for("cpu", vector_width=4, cores=5), "gradient", g, choice)


@pytest.mark.kernels
@pytest.mark.parametrize("filters", [197, 210])
def test_errors_in_long_lines_are_packed(filters):
    """The last register block is partial or full. Either way, its packed slot has to start early."""
    choice = Choice("direct", 8, 6, 2, chunk=4)
    check_pass(device_for("cpu", vector_width=8, cores=2), "gradient", Geometry(7, 9, filters), choice)


@pytest.mark.kernels
@pytest.mark.parametrize("group", [2, 8])
def test_narrow_groups_compute_each_pass_alone_when_tuned(group):
    device, axis = device_for("cpu", vector_width=4), Axis(4, 3, 1, 1, 1, 1)
    unit = Layer("activation_relu", device, np.ones((1, 4), "f4")).forward
    for kind in ("forward", "transposed", "gradient"):
        spec = PassSpec(unit, kind, Geometry(1, 16, 16, axis, axis, 16 // group), np.dtype("f4"))
        choice = passes.choose(spec)
        assert choice.algorithm == "depthwise" and passes.tune(spec, [choice]).winner == choice
