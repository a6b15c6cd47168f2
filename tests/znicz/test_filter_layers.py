"""Dense layers, and what they share with convolutions: gradients, edge cases, refusals and kernel choices."""

import copy
import pickle

import numpy as np
import pytest

from tests.support import Layer, assert_close, check_gradients, device_for
from veles_lite.dummy import DummyWorkflow
from veles_lite.error import BadFormatError, ConfigError
from veles_lite.memory import Array
from veles_lite.znicz.all2all import All2AllTanh
from veles_lite.znicz.conv import Conv
from veles_lite.znicz.deconv import Deconv
from veles_lite.znicz.gd import GDTanh
from veles_lite.znicz.gd_conv import GradientDescentConv

ACTIVATIONS = {
    "": lambda x: x,
    "_relu": lambda x: np.maximum(x, 0),
    "_tanh": lambda x: 1.7159 * np.tanh(0.6666 * x),
    "_sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "_softplus": lambda x: np.log(1 + np.exp(x)),
}
WINDOW = {"n_kernels": 7, "kx": 3, "ky": 3, "padding": 1}


def noise(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def results(layer):
    output = layer.run()
    back = layer.backward(noise(np.random.default_rng(2), *output.shape))
    return [output, *map(np.array, (back.err_input, back.gradient_weights, back.gradient_bias))]


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("layer_type", "shape", "settings"),
    [
        ("softmax", (3, 17), {"output_sample_shape": 7}),
        ("conv_relu", (2, 7, 5, 7), {**WINDOW, "algorithm": "direct"}),
        ("conv", (1, 4, 5, 3), {**WINDOW, "algorithm": "thin", "sliding": (2, 1)}),
        ("conv", (1, 5, 4, 7), {**WINDOW, "groups": 7, "sliding": (1, 2), "algorithm": "depthwise"}),
        ("deconv", (1, 3, 2, 7), {**WINDOW, "sliding": 2}),
    ],
)
def test_kernels_agree_with_numpy(ocl_device, rng, layer_type, shape, settings):
    x = noise(rng, *shape)
    actual, expected = (
        Layer(layer_type, d, x, bias_stddev=1, **settings) for d in (ocl_device, device_for("numpy"))
    )
    for pair in zip(results(actual), results(expected), strict=True):
        assert_close(*pair)


@pytest.mark.kernels
@pytest.mark.parametrize(("taps", "algorithm"), [(3, "winograd"), (5, "overlap")])
def test_winograd_kernels_agree_with_numpy(rng, taps, algorithm):
    x, settings = noise(rng, 2, 6, 5, 7), {**WINDOW, "kx": taps, "ky": taps, "algorithm": algorithm}
    devices = device_for("cpu", vector_width=4, cores=2), device_for("numpy")
    actual, expected = (Layer("conv", device, x, bias_stddev=1, **settings) for device in devices)
    for pair in zip(results(actual), results(expected), strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("suffix", ACTIVATIONS)
def test_dense_is_a_matrix_product(device, rng, suffix):
    x = noise(rng, 9, 3, 5)
    layer = Layer(f"all2all{suffix}", device, x, output_sample_shape=7, bias_stddev=1)
    unit = layer.forward
    sums = x.reshape(9, 15).astype(float) @ unit.weights.mem.T + unit.bias.mem
    assert_close(layer.run(), ACTIVATIONS[suffix](sums))


def test_dense_with_transposed_weights_and_a_shaped_output(device, rng):
    x = noise(rng, 9, 17)
    layer = Layer("all2all", device, x, output_sample_shape=(2, 3), weights_transposed=True)
    assert_close(layer.run(), (x @ layer.forward.weights.mem).reshape(9, 2, 3))


def test_softmax_survives_large_logits(device):
    weights = {"weights": np.eye(3, dtype=np.float32)}
    x = np.array([[1000, 1000, -1000], [0, np.log(3), -200]], np.float32)
    layer = Layer("softmax", device, x, weights, output_sample_shape=3)
    assert_close(layer.run(), [[0.5, 0.5, 0], [0.25, 0.75, 0]], 1e-6)
    assert layer.forward.max_idx.mem.tolist() == [0, 1]


@pytest.mark.parametrize("suffix", ACTIVATIONS)
@pytest.mark.parametrize(("family", "settings"), [("all2all", {"output_sample_shape": 7}), ("conv", WINDOW)])
def test_gradients_of_each_activation(rng, family, settings, suffix):
    check_gradients(
        Layer(family + suffix, device_for("numpy"), rng.standard_normal((2, 5, 4, 7)), **settings)
    )


@pytest.mark.parametrize(
    ("layer_type", "settings"),
    [
        ("all2all_tanh", {"output_sample_shape": 7, "alpha": 1, "beta": 1}),
        ("all2all", {"output_sample_shape": 7, "weights_transposed": True}),
        ("conv", {**WINDOW, "sliding": (2, 1), "dilation": (1, 2)}),
        ("deconv", {**WINDOW, "sliding": (2, 1)}),
    ],
)
def test_gradients(device, rng, layer_type, settings):
    check_gradients(Layer(layer_type, device, rng.standard_normal((2, 5, 4, 7)), **settings))


def test_softmax_takes_its_gradient_at_the_logits(device, rng):
    layer = Layer("softmax", device, rng.standard_normal((4, 7)), output_sample_shape=7)
    run = layer.run
    layer.run = lambda: (run(), np.array(layer.forward.logits))[1]
    check_gradients(layer)


def test_cells_that_no_window_reads_get_a_written_zero(device):
    ones = {"weights": np.ones((1, 9), np.float32)}
    layer = Layer("conv", device, np.ones((1, 6, 6, 1), np.float32), ones, n_kernels=1, kx=3, ky=3, sliding=2)
    back = layer.backward(np.ones_like(layer.run()))
    line = [1, 1, 2, 1, 1, 0]
    np.testing.assert_array_equal(back.err_input.mem[0, :, :, 0], np.outer(line, line))


def test_spare_rows_reach_no_gradient(device, rng):
    x, errors = noise(rng, 5, 4, 4, 7), noise(rng, 5, 4, 4, 7)
    errors[3:] = np.nan
    short, exact = (
        Layer("conv", device, x, {"batch_size": 3}, **WINDOW),
        Layer("conv", device, x[:3], **WINDOW),
    )
    short.run(), exact.run()
    actual, expected = short.backward(errors), exact.backward(errors[:3])
    assert_close(actual.gradient_weights, expected.gradient_weights)
    assert_close(actual.gradient_bias, expected.gradient_bias)
    assert not actual.err_input.mem[3:].any()


@pytest.mark.parametrize("training", [True, False])
def test_a_host_write_to_the_weights_refreshes_packed_copies(device, rng, training):
    layer = Layer("conv", device, noise(rng, 2, 5, 4, 7), {"training": training}, **WINDOW)
    np.testing.assert_array_equal(layer.run(), layer.run())
    before, weights = layer.run(), layer.forward.weights
    weights.map_write()
    weights.mem[...] *= 2
    assert_close(layer.run(), 2 * before)
    layer.forward.weights = Array(-weights.mem)
    assert_close(layer.run(), -2 * before)


def test_hand_linked_units_take_their_settings_from_the_forward_unit(device, rng):
    workflow, x = DummyWorkflow(), noise(rng, 9, 15)
    forward = All2AllTanh(workflow, output_sample_shape=7, alpha=1, beta=1)
    forward.input = Array(x)
    back = GDTanh(workflow, apply_gradient=False).link_attrs(forward, "input", "output", "weights", "bias")
    back.err_output = Array(np.ones((9, 7), np.float32))
    for unit in (forward, back):
        unit.initialize(device=device)
        unit.run()
    assert_close(back.gradient_bias, (1 - np.tanh(x @ forward.weights.mem.T) ** 2).sum(axis=0))


def test_a_tied_deconv_is_the_input_gradient_of_its_conv(device, rng):
    layer = Layer("conv", device, noise(rng, 2, 8, 7, 3), **WINDOW, sliding=2)
    output = layer.run()
    deconv = Deconv(layer.workflow).tie_to(layer.forward)
    deconv.input = Array(output.copy())
    deconv.initialize(device=device)
    deconv.run()
    assert deconv.weights is layer.forward.weights
    assert_close(deconv.output, layer.backward(output).err_input)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda unit: pickle.loads(pickle.dumps(unit))])
def test_a_copy_computes_the_same(device, rng, duplicate):
    layer = Layer("conv", device, noise(rng, 2, 5, 4, 7), **WINDOW)
    expected, twin = layer.run(), duplicate(layer.forward)
    twin.initialize(device=device)
    twin.run()
    np.testing.assert_array_equal(twin.output.mem, expected)


def test_state_carries_the_kernel_choices(rng):
    x, device = noise(rng, 2, 5, 4, 7), device_for("cpu")
    source, target = (
        Layer("conv", device, x, **WINDOW, algorithm="winograd"),
        Layer("conv", device, x, **WINDOW),
    )
    assert not np.array_equal(target.run(), source.run())
    target.forward.set_state(source.forward.get_state())
    np.testing.assert_array_equal(target.run(), source.run())


@pytest.mark.parametrize("choices", [{"forward": {"algorithm": "direct", "rows": "1;", "splits": 1}}, [], {}])
def test_choices_that_do_not_fit_the_device_are_ignored(device, rng, choices):
    layer = Layer("conv", device, noise(rng, 2, 5, 4, 7), **WINDOW)
    expected = layer.run()
    layer.forward.set_state({"kernel_choices": choices})
    np.testing.assert_array_equal(layer.run(), expected)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kx": 3, "ky": 3}, r"conv_1.*too large.*3x3.*2x2"),
        ({"kx": 2, "ky": 1, "dilation": 2}, r"spans 1x3"),
        ({"kx": 1, "ky": 1, "groups": 2}, r"2 groups.*3 and 4"),
    ],
)
def test_bad_geometry_is_refused_with_the_sizes(device, settings, message):
    with pytest.raises(BadFormatError, match=message):
        Layer("conv", device, np.zeros((1, 2, 2, 3), np.float32), n_kernels=4, **settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kx": 0, "ky": 1}, r"'kx'.*at least 1, not 0"),
        ({"kx": 1, "ky": 1, "sliding": (1, 2, 3)}, "'sliding'"),
        ({"kx": 1, "ky": 1, "padding": "full"}, "'same' or 'valid'"),
    ],
)
def test_bad_settings_are_refused_by_name(settings, message):
    with pytest.raises(ConfigError, match=message):
        Conv(DummyWorkflow(), n_kernels=4, **settings)


def test_an_output_too_large_to_index_is_refused_before_allocating(device):
    with pytest.raises(BadFormatError, match=r"'output' of Conv.*2,147,483,647"):
        Layer("conv", device, np.zeros((1, 256, 256, 1), np.float32), n_kernels=2**15, kx=1, ky=1)


def test_an_algorithm_that_does_not_apply_is_refused(rng):
    with pytest.raises(ConfigError, match=r"cannot use the algorithm 'winograd'.*'direct'"):
        Layer("conv", device_for("cpu"), noise(rng, 1, 5, 5, 3), **WINDOW, sliding=2, algorithm="winograd")


def test_errors_of_the_wrong_size_are_refused(device, rng):
    conv = Conv(DummyWorkflow(), **WINDOW)
    conv.input = Array(noise(rng, 2, 5, 4, 7))
    conv.initialize(device=device)
    back = GradientDescentConv(conv.workflow).link_attrs(conv, "input", "weights").link_conv_attrs(conv)
    back.err_output = Array(noise(rng, 2, 3, 4, 7))
    with pytest.raises(BadFormatError, match=r"err_output.*\(2, 3, 4, 7\).*\(2, 5, 4, 7\)"):
        back.initialize(device=device)
