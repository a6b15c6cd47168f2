import numpy as np
import pytest
from hypothesis import given

from tests.support import Layer, assert_close, check_gradients, device_for
from tests.znicz.pooling_support import (
    AWKWARD,
    each_window,
    geometries,
    image,
    pick_by_loop,
    plane,
    pooled_shape,
    scatter_by_loop,
)
from veles_lite import prng
from veles_lite.config import root
from veles_lite.error import BadFormatError

KINDS = [
    "stochastic_pooling",
    "stochastic_abs_pooling",
    "stochastic_pool_depool",
    "stochastic_abs_pool_depool",
]


def weights_of(kind, values):
    return np.abs(values) if "abs" in kind else np.maximum(values, 0)


def draw_by_loop(kind, x, settings, name, step):
    shape = pooled_shape(x.shape, settings)
    draws = prng.uniform(prng.stream_key(name), step, 0, np.prod(shape)).reshape(shape)

    def choose(values, output):
        weights = weights_of(kind, values)
        ends = np.cumsum(weights if weights.any() else np.ones_like(weights))
        return np.searchsorted(ends, draws[output] * ends[-1], side="right")

    return pick_by_loop(x, settings, choose)


def expectation_by_loop(kind, x, settings):
    means, missed = np.zeros(pooled_shape(x.shape, settings)), np.ones(x.shape)
    for position, cells, _ in each_window(x.shape, settings):
        total = sum(weights_of(kind, x[:, *cell]) for cell in cells)
        for cell in cells:
            chance = weights_of(kind, x[:, *cell]) / np.where(total, total, 1)
            means[:, *position] += chance * x[:, *cell]
            missed[:, *cell] *= 1 - chance
    return x * (1 - missed) if "depool" in kind else means


def check_layer(kind, device, x, settings):
    layer = Layer(kind, device, x, {"step": 3}, **settings)
    output, offsets = layer.run(), draw_by_loop(kind, x, settings, layer.forward.name, 3)
    np.testing.assert_array_equal(layer.forward.input_offset.mem, offsets, strict=True)
    errors = np.random.default_rng(2).standard_normal(output.shape).astype(x.dtype)
    if "depool" in kind:
        drawn = np.isin(np.arange(x.size).reshape(x.shape), offsets)
        expected = x * drawn, errors * drawn
    else:
        expected = x.take(offsets), scatter_by_loop(errors, offsets, x.shape)
    np.testing.assert_array_equal(output, expected[0], strict=True)
    np.testing.assert_array_equal(layer.backward(errors).err_input, expected[1])

    layer.forward.training = False
    assert_close(layer.run(), expectation_by_loop(kind, x, settings))
    likeliest = pick_by_loop(x, settings, lambda values, _: weights_of(kind, values).argmax())
    np.testing.assert_array_equal(layer.forward.input_offset.mem, likeliest)
    assert layer.forward.step == 4


@pytest.mark.parametrize("kind", KINDS)
@given(case=geometries())
def test_sweep_against_a_loop(device, kind, case):
    check_layer(kind, device, *case)


@pytest.mark.kernels
@pytest.mark.parametrize("kind", ["stochastic_pooling", "stochastic_abs_pool_depool"])
def test_kernels_agree_with_a_loop(ocl_device, kind, rng):
    check_layer(kind, ocl_device, rng.standard_normal((2, 4, 5, 5), np.float32), AWKWARD)


def test_kernels_with_their_sizes_compiled_in(rng):
    root.common.engine.specialise = "always"
    x = rng.standard_normal((2, 4, 5, 11), np.float32)
    check_layer(
        "stochastic_pool_depool", device_for("cpu", vector_width=8), x, AWKWARD | {"dilation": (1, 1)}
    )


@pytest.mark.parametrize("kind", ["stochastic_pooling", "stochastic_abs_pool_depool"])
def test_gradients_match_differences(device, kind, rng):
    check_gradients(Layer(kind, device, rng.standard_normal((2, 5, 6, 3)), **AWKWARD))


@pytest.mark.parametrize(
    ("kind", "window", "chances"),
    [
        ("stochastic_pooling", [1, -5, 3, 6], [0.1, 0, 0.3, 0.6]),
        ("stochastic_abs_pooling", [-1, 0, 3, -6], [0.1, 0, 0.3, 0.6]),
        ("stochastic_pooling", [-1, -2, 0, -4], [0.25] * 4),
    ],
)
def test_frequencies_follow_the_weights(device, kind, window, chances):
    layer = Layer(kind, device, np.tile(image([window]), (4000, 1, 1, 1)), kx=4, ky=1)
    outputs = np.concatenate([layer.run() for _ in range(10)])
    frequencies, chances = np.array([(outputs == value).mean() for value in window]), np.array(chances)
    assert (np.abs(frequencies - chances) <= 4 * np.sqrt(chances * (1 - chances) / outputs.size)).all()


@pytest.mark.parametrize(("window", "mean"), [([0, 0, 0, 0], 0), ([1, 3], 2.5), ([-np.inf, 2], 2)])
def test_outside_training_it_is_the_weighted_mean(device, window, mean):
    layer = Layer("stochastic_pooling", device, image([window]), {"training": False}, kx=len(window), ky=1)
    assert plane(layer.run()) == [[mean]]


def test_draws_depend_on_the_step_and_the_place_in_the_whole_minibatch(device, rng):
    x = rng.random((4, 6, 6, 7), np.float32)
    whole = Layer("stochastic_pooling", device, x, kx=2, ky=2)
    first, state, second = whole.run(), whole.forward.get_state(), whole.run()
    assert (first != second).mean() > 0.5
    part = Layer("stochastic_pooling", device, x[1:], {"batch_offset": 1}, kx=2, ky=2)
    part.forward.set_state(state)
    np.testing.assert_array_equal(part.run(), second[1:])


def test_the_gradient_of_pool_depool_needs_errors_like_the_input(device):
    layer = Layer("stochastic_pool_depool", device, image([[1, 2], [3, 4]]), kx=2, ky=2)
    with pytest.raises(BadFormatError, match="err_output"):
        layer.backward(image([[1]]))
