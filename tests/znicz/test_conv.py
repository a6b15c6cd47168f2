"""Convolution and its transpose against PyTorch."""

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.nn import functional

from tests.support import Layer, assert_close, device_for, few_unless_full
from veles_lite.config import root

CHANNELS = st.sampled_from([1, 3, 7, 17, 50])
TORCH_ACTIVATIONS = {
    "conv": lambda x: x,
    "conv_relu": torch.relu,
    "conv_tanh": lambda x: 1.7159 * torch.tanh(0.6666 * x),
    "conv_sigmoid": torch.sigmoid,
    "conv_softplus": functional.softplus,
}


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def torch_layer(layer, x, weights, bias):
    """The layer in PyTorch, on NHWC images and our layout of the weights."""
    unit = layer.forward
    left, top, right, bottom = unit.resolved_padding
    x, weights = (
        x.permute(0, 3, 1, 2),
        weights.reshape(len(weights), unit.ky, unit.kx, -1).permute(0, 3, 1, 2),
    )
    window = {"stride": unit.sliding[::-1], "dilation": unit.dilation[::-1], "groups": unit.groups}
    if layer.type == "deconv":
        y = functional.conv_transpose2d(x, weights, bias, output_padding=unit.output_padding[::-1], **window)
        y = y[:, :, top : y.shape[2] - bottom, left : y.shape[3] - right]
    else:
        y = functional.conv2d(functional.pad(x, (left, right, top, bottom)), weights, bias, **window)
        y = TORCH_ACTIVATIONS[layer.type](y)
    return y.permute(0, 2, 3, 1)


def check(layer_type, device, shape, dtype=np.float32, rounded=lambda values: values, **settings):
    rng = np.random.default_rng(0)
    layer = Layer(layer_type, device, rng.standard_normal(shape).astype(dtype), bias_stddev=1, **settings)
    unit, output = layer.forward, layer.run()
    errors = rng.standard_normal(output.shape).astype(dtype)
    back = layer.backward(errors)

    def tensor(values):
        return torch.tensor(values, dtype=torch.float64, requires_grad=True)

    x, weights = tensor(rounded(unit.input.mem)), tensor(rounded(unit.weights.mem))
    bias = tensor(unit.bias.mem) if unit.bias else None
    expected = torch_layer(layer, x, weights, bias)
    expected.backward(tensor(rounded(errors)))
    assert_close(output, expected.detach())
    assert_close(back.err_input, x.grad)
    assert_close(back.gradient_weights, weights.grad)
    if bias is not None:
        assert_close(back.gradient_bias, bias.grad)
    return layer


@st.composite
def geometries(draw, groups, channels=CHANNELS):
    (kx, ky), dilation, group_count = draw(pairs(1, 5)), draw(pairs(1, 3)), draw(groups)
    padding = draw(st.tuples(*[st.integers(0, 3)] * 4))
    width = max(1, (kx - 1) * dilation[0] + 1 - padding[0] - padding[2]) + draw(st.integers(0, 8))
    height = max(1, (ky - 1) * dilation[1] + 1 - padding[1] - padding[3]) + draw(st.integers(0, 8))
    settings = {"kx": kx, "ky": ky, "sliding": draw(pairs(1, 4)), "dilation": dilation, "padding": padding}
    settings |= {"groups": group_count, "n_kernels": group_count * draw(channels)}
    settings |= {"include_bias": draw(st.booleans())}
    return (draw(st.integers(1, 4)), height, width, group_count * draw(channels)), settings


@given(geometry=geometries(st.sampled_from([1, 1, 2, 3])), algorithm=st.sampled_from(["direct", "thin"]))
def test_conv_sweep(device, geometry, algorithm):
    check("conv", device, geometry[0], algorithm=algorithm, **geometry[1])


@given(geometry=geometries(st.sampled_from([3, 7, 17, 50]), st.just(1)))
def test_depthwise_sweep(device, geometry):
    check("conv", device, geometry[0], algorithm="depthwise", **geometry[1])


@pytest.mark.parametrize("specialise", ["always", "never"])
@pytest.mark.parametrize(("kx", "sliding"), [(3, 2), (11, 3)])
def test_depthwise_over_several_runs_of_pixels_and_taps(ocl_device, specialise, kx, sliding):
    root.common.engine.specialise = specialise
    settings = {"kx": kx, "ky": 3, "sliding": sliding, "padding": 2, "n_kernels": 17, "groups": 17}
    check("conv", ocl_device, (2, 7, 61, 17), algorithm="depthwise", **settings)


@given(geometry=geometries(st.sampled_from([1, 1, 2])), extra=pairs(0, 3))
def test_deconv_sweep(device, geometry, extra):
    shape, settings = geometry
    extra = tuple(e % stride for e, stride in zip(extra, settings["sliding"], strict=True))
    for axis, (size, taps) in enumerate([(shape[2], settings["kx"]), (shape[1], settings["ky"])]):
        full = (size - 1) * settings["sliding"][axis] + (taps - 1) * settings["dilation"][axis] + 1
        assume(full + extra[axis] > sum(settings["padding"][axis::2]))
    check("deconv", device, shape, output_padding=extra, **settings)


@few_unless_full
@given(
    taps=st.sampled_from([3, 5]),
    size=pairs(5, 14),
    batch=st.integers(1, 5),
    padding=st.tuples(*[st.integers(0, 3)] * 4),
    channels=st.tuples(*[st.sampled_from([17, 50, 3, 7, 1])] * 2),
    algorithm=st.sampled_from(["winograd", "overlap"]),
)
def test_winograd_sweep(taps, size, batch, padding, channels, algorithm):
    root.common.engine.specialise = "never"
    settings = {"kx": taps, "ky": taps, "padding": padding, "n_kernels": channels[1], "algorithm": algorithm}
    check("conv", device_for("cpu"), (batch, *size, channels[0]), **settings)


@pytest.mark.parametrize("layer_type", list(TORCH_ACTIVATIONS)[1:])
def test_fused_activations(device, layer_type):
    check(layer_type, device, (2, 6, 5, 3), n_kernels=7, kx=2, ky=3, padding=1, algorithm="direct")


@pytest.mark.parametrize(
    "options", [{"vector_width": 4}, {"vector_width": 8}, {"vector_width": 16, "cores": 64}], ids=str
)
@pytest.mark.parametrize("algorithm", ["direct", "thin", "winograd", "overlap", "depthwise"])
def test_other_processors(options, algorithm):
    root.common.engine.specialise = "never"
    settings = {"n_kernels": 35, "groups": 35} if algorithm == "depthwise" else {"n_kernels": 70}
    device = device_for("cpu", **options)
    check("conv", device, (5, 13, 11, 35), kx=3, ky=3, padding=1, algorithm=algorithm, **settings)


def test_winograd_with_sizes_compiled_in():
    root.common.engine.specialise = "always"
    check(
        "conv_relu",
        device_for("cpu"),
        (1, 9, 7, 20),
        n_kernels=130,
        kx=3,
        ky=3,
        padding=1,
        algorithm="winograd",
    )


@pytest.mark.parametrize("algorithm", ["winograd", "overlap"])
def test_winograd_serves_deconv(algorithm):
    check("deconv", device_for("cpu"), (2, 7, 6, 17), n_kernels=50, kx=3, ky=3, algorithm=algorithm)


@pytest.mark.parametrize("shape", [(2, 3, 3, 300), (9, 24, 20, 3)], ids=["deep", "many pixels"])
def test_sums_longer_than_one_job(device, shape):
    check("conv", device, shape, n_kernels=70, kx=3, ky=3, padding=1, algorithm="direct")


def test_float64(device):
    check("conv", device, (2, 7, 6, 7), np.float64, n_kernels=17, kx=3, ky=2, sliding=(2, 1), padding=1)


def test_float64_winograd():
    check("conv", device_for("cpu"), (2, 7, 6, 9), np.float64, n_kernels=17, kx=3, ky=3, algorithm="winograd")


@pytest.mark.parametrize("groups", [1, 6])
def test_float16_rounds_the_operands_and_sums_in_float32(device, groups):
    settings = {"n_kernels": 6, "kx": 3, "ky": 3, "padding": 1, "groups": groups, "include_bias": False}
    settings["input_precision"] = "float16"
    check("conv", device, (2, 6, 5, 6), rounded=lambda values: values.astype(np.float16), **settings)
    with pytest.raises(AssertionError):
        check("conv", device, (2, 6, 5, 6), **settings)


@pytest.mark.parametrize("groups", [1, 32])
def test_float16_in_vectors_of_16(groups, monkeypatch):
    device, shape = device_for("cpu", vector_width=16), (2, 6, 5, 32)
    settings = {"n_kernels": 32, "kx": 3, "ky": 3, "groups": groups, "input_precision": "float16"}
    check("conv", device, shape, rounded=lambda v: v.astype(np.float16), include_bias=False, **settings)

    # Any processor can build the AVX-512 form, though it may not run it.
    monkeypatch.setattr(device, "has_avx512", True)
    layer = Layer("conv", device, np.zeros(shape, np.float32), **settings)
    assert layer.forward.kernel_choices["forward"]["width"] == 16


@pytest.mark.parametrize(("sliding", "expected"), [(1, (7, 6)), (2, (4, 3))])
def test_same_padding(device, sliding, expected):
    layer = check("conv", device, (2, 7, 6, 3), n_kernels=7, kx=4, ky=3, sliding=sliding, padding="same")
    assert layer.forward.output.shape[1:3] == expected
    assert layer.forward.resolved_padding == (1, 1, 2 if sliding == 1 else 1, 1)


@pytest.mark.full
@pytest.mark.parametrize(
    ("shape", "filters", "taps", "stride", "padding", "groups"),
    [
        pytest.param((2, 224, 224, 3), 192, 16, 16, 0, 1, id="patches of 16"),
        pytest.param((2, 230, 224, 3), 384, 14, 14, 0, 1, id="patches of 14, with a rest"),
        pytest.param((2, 224, 224, 3), 96, 4, 4, 0, 1, id="patches of 4"),
        pytest.param((2, 56, 56, 96), 192, 2, 2, 0, 1, id="patches of 2"),
        pytest.param((2, 224, 224, 3), 64, 7, 2, 3, 1, id="stem"),
        pytest.param((2, 56, 56, 144), 144, 5, 2, 2, 144, id="depthwise 5, strided"),
        pytest.param((2, 14, 14, 672), 672, 5, 2, (1, 1, 2, 2), 672, id="depthwise 5, as TensorFlow pads"),
        pytest.param((2, 7, 7, 768), 768, 7, 1, 3, 768, id="depthwise 7"),
        pytest.param((2, 29, 29, 58), 58, 7, 2, 3, 58, id="depthwise 7, strided"),
        pytest.param((2, 2, 2, 116), 116, 7, 1, 3, 116, id="depthwise 7 on less"),
        pytest.param((2, 28, 28, 48), 96, 7, 2, 3, 48, id="two filters for each channel"),
        pytest.param((2, 56, 56, 128), 128, 3, 1, 1, 32, id="groups of 4"),
        pytest.param((2, 14, 14, 1024), 1024, 3, 2, 1, 32, id="groups of 32, strided"),
        pytest.param((2, 28, 28, 58), 116, 1, 1, 0, 1, id="58 channels"),
        pytest.param((2, 14, 14, 116), 58, 3, 1, 1, 1, id="116 channels"),
        pytest.param((2, 14, 14, 1024), 2048, 1, 2, 0, 1, id="strided shortcut"),
        pytest.param((5, 1, 1, 1152), 48, 1, 1, 0, 1, id="squeeze"),
        pytest.param((5, 1, 1, 6), 144, 1, 1, 0, 1, id="excite"),
    ],
)
def test_what_real_nets_bring(device, shape, filters, taps, stride, padding, groups):
    window = {"kx": taps, "ky": taps, "sliding": stride, "padding": padding}
    check("conv", device, shape, n_kernels=filters, groups=groups, **window)
