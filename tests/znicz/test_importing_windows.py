"""Importing convolutions and pooling."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from tests.znicz.importing_support import assert_imports, fewer_examples, imported
from veles_lite.error import BadFormatError

RANKS = pytest.mark.parametrize("rank", [1, 2])
SIZES = (11, 12)


def numbers(data, count, least, most):
    return [data.draw(st.integers(least, most)) for _ in range(count)]


def draw_window(data, rank):
    """Runtimes take no dilation with an automatic padding, and no padding as large as the window."""
    kernel = numbers(data, rank, 1, 4)
    window = {"kernel_shape": kernel, "strides": numbers(data, rank, 1, 3)}
    auto_pad = data.draw(st.sampled_from(["NOTSET"] * 3 + ["VALID", "SAME_UPPER", "SAME_LOWER"]))
    if auto_pad != "NOTSET":
        return window | {"auto_pad": auto_pad, "strides": list(map(min, kernel, window["strides"]))}
    pads = [data.draw(st.integers(0, taps - 1)) for taps in kernel * 2]
    return window | {"pads": pads, "dilations": numbers(data, rank, 1, 2)}


@RANKS
@fewer_examples
@given(data=st.data(), group=st.sampled_from([1, 2, 4]), has_bias=st.booleans())
def test_conv(rank, data, group, has_bias):
    window = draw_window(data, rank)
    parameters = {"w": (8, 4 // group, *window["kernel_shape"])} | ({"b": (8,)} if has_bias else {})
    types = assert_imports(
        lambda node, **all: node("Conv", *all.values(), group=group, **window),
        {"x": (4, *SIZES[:rank])},
        parameters,
    )
    assert types == [("conv1d", "conv")[rank - 1]]


@RANKS
@fewer_examples
@given(data=st.data(), group=st.sampled_from([1, 2, 4]), has_shape=st.booleans())
def test_conv_transpose(rank, data, group, has_shape):
    window = draw_window(data, rank)
    if "pads" in window:
        window["output_padding"] = [data.draw(st.integers(0, stride - 1)) for stride in window["strides"]]
    if has_shape and window.get("auto_pad") != "VALID":
        window.pop("pads", None)
        wanted = zip(SIZES, window["strides"], numbers(data, rank, 0, 4), strict=False)
        window["output_shape"] = [size * stride - less for size, stride, less in wanted]
    assert_imports(
        lambda node, x, w, b: node("ConvTranspose", x, w, b, group=group, **window),
        {"x": (4, *SIZES[:rank])},
        {"w": (4, 3, *window["kernel_shape"]), "b": (3 * group,)},
    )


@RANKS
@fewer_examples
@given(data=st.data(), operator=st.sampled_from(["Conv", "Conv", "MaxPool", "GlobalAveragePool"]))
def test_samples_of_several_images(rank, data, operator):
    window = {} if "Global" in operator else draw_window(data, rank)

    def program(node, x, **parameters):
        y = node(operator, node("Reshape", x, [-1, 3, *SIZES[:rank]]), *parameters.values(), **window)
        return node("Reshape", y, [x.shape[0], -1])

    parameters = {"w": (4, 3, *window["kernel_shape"]), "b": (4,)} if operator == "Conv" else {}
    assert_imports(program, {"x": (6, *SIZES[:rank])}, parameters)


def test_a_computed_bias_still_learns():
    def program(node, x, w, b):
        return node("Conv", x, w, node("Add", b, b))

    assert_imports(program, {"x": (3, 5, 6)}, {"w": (4, 3, 2, 2), "b": (4,)})


@RANKS
@fewer_examples
@given(data=st.data(), operator=st.sampled_from(["MaxPool", "AveragePool"]), ceil_mode=st.integers(0, 1))
def test_pooling(rank, data, operator, ceil_mode):
    window = draw_window(data, rank) | {"ceil_mode": ceil_mode}
    if operator == "AveragePool":
        window["count_include_pad"] = data.draw(st.integers(0, 1))
    assert len(assert_imports(lambda node, x: node(operator, x, **window), {"x": (3, *SIZES[:rank])})) == 1


@pytest.mark.parametrize("name", ["Max", "Average"])
@pytest.mark.parametrize("sizes", [(7,), (5, 6), (5, 6, 7)], ids=len)
def test_global_pooling(name, sizes):
    assert "transpose" not in assert_imports(lambda node, x: node(f"Global{name}Pool", x), {"x": (3, *sizes)})


def test_a_window_over_all_is_global_pooling():
    types = assert_imports(lambda node, x: node("AveragePool", x, kernel_shape=[5, 6]), {"x": (3, 5, 6)})
    assert types == ["global_avg_pooling"]


@pytest.mark.parametrize(("name", "kind"), [("Max", "max"), ("Average", "avg")])
@pytest.mark.parametrize(
    ("shape", "size", "layer_type"),
    [
        ((3, 6, 8), (1, 1), "global_{}_pooling"),
        ((3, 6, 8), (3, 2), "{}_pooling"),
        ((3, 6, 8), (4, 11), "adaptive_{}_pooling"),
        ((6, 8), (4, 1), "adaptive_{}_pooling"),
        ((3, 8), (1,), "global_{}_pooling"),
        ((3, 8), (4,), "{}_pooling1d"),
        ((3, 8), (3,), "adaptive_{}_pooling"),
        ((8,), (3,), "adaptive_{}_pooling"),
        ((3, 6, 7, 8), (1, 1, 1), "global_{}_pooling"),
    ],
)
def test_adaptive_pooling(name, kind, shape, size, layer_type):
    def oracle(operator, x, output_size):
        return getattr(F, f"adaptive_{kind}_pool{len(size)}d")(torch.tensor(x), output_size).numpy()

    types = assert_imports(
        lambda node, x: node(f"Adaptive{name}Pool", x, output_size=size), {"x": shape}, {}, oracle
    )
    assert set(types) - {"reshape"} == {layer_type.format(kind)}


def test_lrn():
    types = assert_imports(
        lambda node, x: node("LRN", x, size=3, alpha=0.7, beta=0.6, bias=2.0), {"x": (6, 5, 7)}
    )
    assert types == ["norm"]


@pytest.mark.parametrize(
    ("operator", "shape", "weights", "attributes", "words"),
    [
        ("Conv", (3, 5, 5, 5), (2, 3, 1, 1, 1), {}, "with 3 space axes"),
        ("Conv", (3, 5, 5), (2, 4, 1, 1), {}, r"weights of the shape \(2, 4, 1, 1\)"),
        ("Conv", (3, 5, 5), (2, 3, 1, 1), {"kernel_shape": [3, 3]}, r"kernel_shape \[3, 3\]"),
        ("Conv", (3, 5, 5), (2, 3, 1, 1), {"strides": [1]}, r"strides \[1\] for an input of 4 axes"),
        ("Conv", (3, 5, 5), (2, 3, 1, 1), {"pads": [0, -1, 0, 0]}, "pads"),
        ("Conv", (3, 5, 5), (2, 3, 1, 1), {"auto_pad": "SAME"}, "auto_pad 'SAME'"),
        ("Conv", (3, 5, 5), (2, 3, 7, 7), {}, "too large for its input"),
        (
            "Conv",
            (3, 5, 5),
            (2, 3, 1, 1),
            {"pads": [10**6] * 4, "strides": [10**6] * 2},
            "a padding that gives",
        ),
        ("ConvTranspose", (3, 5), (3, 2, 2), {"output_shape": [7]}, "beyond its last window"),
        ("MaxPool", (3, 5, 5), None, {"kernel_shape": [2, 2], "pads": [2] * 4}, "only padding"),
        ("MaxPool", (3, 5), None, {"kernel_shape": [10**8], "pads": [10**8 - 1] * 2}, "with the pads"),
        ("AdaptiveMaxPool", (3, 5, 5, 5), None, {"output_size": [2, 2, 2]}, "with 3 space axes"),
        ("LRN", (3, 5, 5), None, {"size": 4}, "of the even size 4"),
    ],
)
def test_refusals(operator, shape, weights, attributes, words):
    constants = [] if weights is None else [np.ones(weights, np.float32)]
    with pytest.raises(BadFormatError, match=words):
        imported(lambda node, x: node(operator, x, *constants, **attributes), {"x": shape})


@pytest.mark.parametrize("through_a_layer", [False, True])
def test_filters_from_the_data_are_refused_in_a_batch_of_one(through_a_layer):
    def program(node, x):
        source = node("Conv", x, np.ones((3, 3, 1, 1))) if through_a_layer else x
        return node("Conv", x, node("Reshape", source, [4, 3, 2, 2]))

    with pytest.raises(BadFormatError, match="weights that are computed from the data"):
        imported(program, {"x": (3, 4, 4)}, batch_sizes=[1])
