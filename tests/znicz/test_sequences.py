"""Convolution and pooling over time."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from tests.support import device_for
from tests.znicz.single_layer import assert_computes, net_of, on_opencl_in_full
from veles_lite.error import UserError
from veles_lite.net import Net
from veles_lite.testing import check_layer

CONV = {"type": "conv1d", "n_kernels": 9, "kx": 3}


def check_conv(device, shape, pads, **settings):
    layer = CONV | {"padding": pads} | settings
    window = {name: layer.get(name, 1) for name in ("dilation", "groups")} | {
        "stride": layer.get("sliding", 1)
    }

    def convolve(x, weights, bias):
        return F.conv1d(F.pad(x.mT, pads), weights.unflatten(1, (layer["kx"], -1)).mT, bias, **window).mT

    return assert_computes(convolve, layer, device, shape)


@on_opencl_in_full
@pytest.mark.parametrize(
    ("pads", "settings"),
    [
        ((1, 3), {"sliding": 2}),
        ((0, 0), {"padding": "valid", "dilation": 3}),
        ((1, 2), {"padding": "same", "kx": 4}),
        ((4, 0), {"padding": "causal", "dilation": 2}),
        ((2, 2), {"padding": 2, "groups": 9, "kx": 5, "sliding": 2}),
    ],
)
def test_conv1d(device, pads, settings):
    assert check_conv(device, (2, 11, 9), pads, **settings)["layer"].output.axes == "NTC"


@given(data=st.data())
def test_conv1d_sweep(data):
    kx, sliding, dilation, groups, channels, filters = (data.draw(st.integers(1, 3)) for _ in range(6))
    settings = {"kx": kx, "sliding": sliding, "dilation": dilation, "groups": groups}
    pads = data.draw(st.tuples(st.integers(0, 4), st.integers(0, 4)))
    check_conv(device_for("numpy"), (2, 8, groups * channels), pads, n_kernels=groups * filters, **settings)


@on_opencl_in_full
@given(data=st.data(), is_max=st.booleans(), ceil_mode=st.booleans())
def test_pooling1d_sweep(device, data, is_max, ceil_mode):
    kx, sliding = data.draw(st.integers(1, 5)), data.draw(st.integers(1, 4))
    padding, steps = data.draw(st.integers(0, kx // 2)), data.draw(st.integers(9, 14))
    own = (
        {"dilation": data.draw(st.integers(1, 2))}
        if is_max
        else {"count_include_pad": data.draw(st.booleans())}
    )
    kind, pool = ("max_pooling1d", F.max_pool1d) if is_max else ("avg_pooling1d", F.avg_pool1d)
    layer = {"type": kind, "kx": kx, "sliding": sliding, "padding": padding, "ceil_mode": ceil_mode, **own}
    assert_computes(
        lambda x: pool(x.mT, kx, sliding, padding, ceil_mode=ceil_mode, **own).mT,
        layer,
        device,
        (2, steps, 9),
    )


@pytest.mark.parametrize(
    "layer",
    [
        CONV | {"padding": "causal", "activation": "relu"},
        {"type": "max_pooling1d", "kx": 3, "padding": (2, 0), "dilation": 2},
        {"type": "avg_pooling1d", "kx": 3, "padding": (0, 1), "sliding": 2, "count_include_pad": True},
    ],
    ids=lambda layer: layer["type"],
)
def test_the_check_of_layers(layer):
    check_layer(layer, (3, 8, 9))


def test_steps_without_channels_have_one():
    net = Net.from_layers([{"type": "max_pooling1d", "kx": 2}], (5,), layout="NT")
    assert net.run(np.float32([[1, 3, 2, 0, 7]]), device="numpy").tolist() == [[[3], [2], [7]]]


@pytest.mark.parametrize(
    ("layer", "shape", "words"),
    [
        (CONV, (2, 5, 5, 3), r"needs sequences as \(batch, steps, channels\), not \(N, 5, 5, 3\)"),
        (CONV, (2, 2, 3), "the window spans 3 steps, but the input has 2"),
        (CONV | {"padding": "full"}, (2, 5, 3), "'same', 'valid' or 'causal', not 'full'"),
        (CONV | {"sliding": (1, 2)}, (2, 5, 3), "'sliding' .* must be a whole number"),
        (CONV | {"groups": 2}, (2, 5, 3), "2 groups, which must divide"),
        ({"type": "max_pooling1d"}, (2, 5, 3), "lacks 'kx'"),
        ({"type": "max_pooling1d", "kx": 2, "ky": 2}, (2, 5, 3), "takes no keyword 'ky'"),
        (
            {"type": "avg_pooling1d", "kx": 2, "padding": 2},
            (2, 5, 3),
            "5 steps: a window would hold only padding",
        ),
        ({"type": "avg_pooling1d", "kx": 2}, (2, 5), "needs sequences"),
    ],
)
def test_refusals(layer, shape, words):
    with pytest.raises(UserError, match=words):
        net_of(layer, shape)
