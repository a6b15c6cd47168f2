"""The dense layer on the last axis, and the product of two values."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from tests.support import device_for
from tests.znicz.single_layer import assert_computes, net_of, on_opencl_in_full
from veles_lite.backends import NumpyDevice
from veles_lite.error import BadFormatError, ConfigError
from veles_lite.net import Net
from veles_lite.net.passes import for_inference
from veles_lite.testing import check_layer
from veles_lite.znicz.standard_workflow import StandardWorkflow

DENSE = {"type": "dense", "output_sample_shape": 9}
TRANSPOSES = list(itertools.product([False, True], repeat=2))


def check_product(device, a, b, transpose_a=False, transpose_b=False, **options):
    """Compare the matmul layer with PyTorch. `a` and `b` are the operands' shapes after any transposing."""

    def product(a, b):
        a, b = (x.reshape(len(x), *[1] * (max(a.ndim, b.ndim) - x.ndim), *x.shape[1:]) for x in (a, b))
        return (a.mT if transpose_a else a) @ (b.mT if transpose_b else b)

    shapes = [
        (*s[:-2], s[-1], s[-2]) if is_transposed else s
        for s, is_transposed in ((a, transpose_a), (b, transpose_b))
    ]
    layer = {"type": "matmul", "transpose_a": transpose_a, "transpose_b": transpose_b}
    return assert_computes(product, layer, device, *shapes, **options)


@on_opencl_in_full
@pytest.mark.parametrize("shape", [(3, 10), (3, 5, 10), (2, 3, 4, 10), (2, 2, 1, 3, 10)], ids=len)
def test_dense_keeps_the_axes_before_the_last(device, shape):
    net = assert_computes(lambda x, weights, bias: F.linear(x, weights, bias), DENSE, device, shape)
    assert net["layer"].output.axes == ("NC", "NTC", "NHWC", "NDHWC")[len(shape) - 2]


def test_dense_passes_the_check_of_layers():
    check_layer(DENSE | {"activation": "relu"}, (3, 5, 10))


def test_dense_takes_over_what_follows_it(rng):
    layers = [DENSE | {"include_bias": False}, {"type": "batch_norm"}, {"type": "activation_relu"}]
    net, x = Net.from_layers(layers, (5, 10), layout="NTC"), rng.standard_normal((3, 5, 10), np.float32)
    net.load_state_dict(
        {key: rng.uniform(-0.9, 1, v.shape) + ("var" in key) for key, v in net.state_dict().items()}
    )
    simple = for_inference(net)
    assert [node.type for node in simple.nodes] == ["dense"]
    np.testing.assert_allclose(simple.run(x, device="numpy"), net.run(x, device="numpy"), atol=1e-5)


def test_the_targets_size_a_last_dense_layer(rng):
    arrays = {"x_train": rng.random((8, 2, 5, 4)), "targets_train": rng.random((8, 2, 5, 3))}
    workflow = StandardWorkflow(
        layers=[{"type": "dense", "name": "head"}],
        loss_function="mse",
        loader_name="arrays",
        loader_config={"arrays": arrays},
    )
    workflow.initialize(device=NumpyDevice())
    assert workflow["head"].weights.shape == (3, 4)


@pytest.mark.parametrize("size", [0, 2.5, (4, 3), "9"])
def test_dense_refuses_anything_but_one_size(size):
    with pytest.raises(ConfigError, match=r"'output_sample_shape' .* must be (a|one) whole number"):
        net_of(DENSE | {"output_sample_shape": size}, (3, 5, 10))


@pytest.mark.kernels
@pytest.mark.parametrize(("transpose_a", "transpose_b"), TRANSPOSES)
def test_matmul_transposes_either_operand(device, transpose_a, transpose_b):
    check_product(device, (1, 2, 1, 9, 10), (1, 1, 2, 10, 11), transpose_a, transpose_b)


def test_matmul_passes_the_check_of_layers():
    check_layer({"type": "matmul", "transpose_b": True}, [(2, 2, 9, 10), (2, 11, 10)])


@st.composite
def products(draw, sizes):
    rows, depth, columns = (draw(sizes) for _ in range(3))
    batch, leading = draw(st.integers(1, 3)), draw(st.lists(st.integers(1, 3), max_size=3))
    a, b = ([draw(st.sampled_from([size, 1])) for size in leading][draw(st.integers(0, 1)) :] for _ in "ab")
    return (batch, *a, rows, depth), (batch, *b, depth, columns), *draw(st.sampled_from(TRANSPOSES))


@given(product=products(st.integers(1, 5)))
def test_matmul_broadcasts(product):
    check_product(device_for("numpy"), *product, dtype=np.float64)


@pytest.mark.full
@given(
    product=products(st.sampled_from([1, 3, 7, 17, 50, 130])), dtype=st.sampled_from([np.float32, np.float64])
)
def test_matmul_sweep(ocl_device, product, dtype):
    check_product(ocl_device, *product, dtype=dtype)


@pytest.mark.full
@pytest.mark.parametrize(
    ("leading", "tokens", "depth"), [((2, 3), 197, 64), ((2, 64, 3), 49, 32), ((1,), 9, 5000)]
)
def test_the_products_of_attention(ocl_device, leading, tokens, depth):
    check_product(ocl_device, (*leading, tokens, depth), (*leading, depth, tokens), transpose_b=True)
    check_product(ocl_device, (*leading, tokens, tokens), (*leading, tokens, depth))


def test_a_value_times_itself(device):
    layer = {"type": "matmul", "inputs": ["x0", "x0"], "transpose_b": True}
    assert_computes(lambda x: torch.einsum("nik,njk->nij", x, x), layer, device, (2, 9, 10))


@pytest.mark.parametrize(
    ("shapes", "error", "words"),
    [
        ([(2, 3, 4)], ConfigError, "multiplies two inputs, not 1"),
        ([(2, 4, 4)] * 3, ConfigError, "multiplies two inputs, not 3"),
        ([(2, 4), (2, 4, 3)], BadFormatError, r"two axes or more, but 'x0' gives \(N, 4\)"),
        ([(2, 3, 4), (2, 3, 4)], BadFormatError, "as many columns in the first as rows"),
        ([(2, 2, 3, 4), (2, 3, 4, 5)], BadFormatError, "equal or 1"),
    ],
)
def test_matmul_refuses_what_does_not_fit(shapes, error, words):
    with pytest.raises(error, match=words):
        net_of({"type": "matmul"}, *shapes)


@on_opencl_in_full
def test_attention_trains_alike_in_shared_memory(device, rng):
    layers = [
        {"type": "adaptive_max_pooling", "size": (3, 4)},
        {"type": "reshape", "shape": (12, 9), "layout": "NTC"},
        {"type": "conv1d", "n_kernels": 9, "kx": 2, "padding": "causal"},
        {"type": "avg_pooling1d", "name": "x", "kx": 2, "sliding": 1},
        *(DENSE | {"name": name, "inputs": ["x"]} for name in "qkv"),
        {"type": "matmul", "inputs": ["q", "k"], "transpose_b": True},
        {"type": "activation_softmax", "name": "shares"},
        {"type": "matmul", "inputs": ["shares", "v"]},
        {"type": "softmax", "output_sample_shape": 2},
    ]
    net = Net.from_layers(layers, (5, 5, 9))
    arrays = {"x_train": rng.random((7, 5, 5, 9), np.float32), "y_train": np.arange(7) % 2}
    states = []
    for keep in ("all", "needed"):
        workflow = StandardWorkflow(
            layers=net,
            keep=keep,
            loader_name="arrays",
            loader_config={"arrays": arrays, "minibatch_size": 4},
            decision_config={"max_epochs": 2},
        )
        workflow.initialize(device=device)
        workflow.run()
        states.append(workflow.net.state_dict())
    np.testing.assert_equal(*states)
    assert not np.array_equal(states[0]["q/weights"], net.state_dict()["q/weights"])
