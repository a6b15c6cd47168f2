"""Each padded sequence gets what PyTorch gives it alone, in values and in all gradients."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from tests.sequences.oracle import assert_like, scrambled_net
from tests.support import assert_close, device_for
from veles_lite.error import UserError
from veles_lite.net import Net
from veles_lite.znicz.blocks import attention, sequence_net

LENGTHS, SHAPE = [9, 4, 6, 3], (9, 4)
#: The layer before the one under test. Its bias is not 0, so padding that is not cleared would show.
FRONT = {"type": "dense", "name": "front", "output_sample_shape": 4}
ON_EACH_DEVICE = ["numpy", *(pytest.param(name, marks=pytest.mark.full) for name in ("cpu", "gpu"))]


def front(x, leaves):
    return F.linear(x, leaves["front/weights"], leaves["front/bias"])


def over_time(function, **settings):
    return lambda x, *_: function(x.T, **settings).T


def convolved(pads, **window):
    def convolve(x, weights, bias):
        filters = weights.unflatten(1, (-1, x.shape[1])).mT
        return F.conv1d(F.pad(x.T, pads), filters, bias, **window).T

    return convolve


def check(layer, function, device, lengths=LENGTHS, dtype=np.float64):
    """`function` takes one sequence, and the layer's parameters."""
    net = scrambled_net([FRONT, layer | {"name": "layer"}], (max(lengths), SHAPE[1]), dtype)

    def reference(sequences, leaves):
        own = [leaves[f"layer/{name}"] for name in ("weights", "bias") if f"layer/{name}" in leaves]
        results = [function(front(x, leaves), *own) for x in sequences]
        return results if results[0].ndim == 2 else torch.stack(results)

    assert_like(net, reference, lengths, device)


CONV = {"type": "conv1d", "n_kernels": 3, "kx": 3}
CASES = {
    "conv": (CONV, convolved((0, 0))),
    "conv same": (CONV | {"padding": "same", "dilation": 2}, convolved((2, 2), dilation=2)),
    "conv causal": (CONV | {"padding": "causal", "sliding": 2}, convolved((2, 0), stride=2)),
    "max pooling": (
        {"type": "max_pooling1d", "kx": 2},
        over_time(F.max_pool1d, kernel_size=2, ceil_mode=True),
    ),
    "mean pooling": (
        {"type": "avg_pooling1d", "kx": 2},
        over_time(F.avg_pool1d, kernel_size=2, ceil_mode=True),
    ),
    "global mean": ({"type": "global_avg_pooling"}, lambda x: x.mean(0)),
    "global max": ({"type": "global_max_pooling"}, lambda x: x.amax(0)),
    "mean of all": ({"type": "reduce"}, lambda x: x.mean()),
    **{
        name: ({"type": "reduce", "operation": name, "axes": 1}, lambda x, f=function: f(x, 0))
        for name, function in {"sum": torch.sum, "min": torch.amin, "product": torch.prod}.items()
    },
    "softmax": ({"type": "activation_softmax", "axis": 1}, lambda x: x.softmax(0)),
    "log softmax": ({"type": "activation_log_softmax", "axis": 1}, lambda x: x.log_softmax(0)),
    "softmax of channels": ({"type": "activation_softmax"}, lambda x: x.softmax(1)),
    "sum so far": ({"type": "cumulative_sum", "axis": 1}, lambda x: x.cumsum(0)),
    "sum from the end": (
        {"type": "cumulative_sum", "axis": 1, "reverse": True},
        lambda x: x.flip(0).cumsum(0).flip(0),
    ),
    "sigmoid": ({"type": "activation_sigmoid"}, torch.sigmoid),
    "no value at 0": ({"type": "expression", "formula": "log(abs(x)) / x"}, lambda x: x.abs().log() / x),
    "layer norm": ({"type": "layer_norm"}, lambda x, *own: F.layer_norm(x, (4,), *own)),
    "last step": ({"type": "slice", "axes": 1, "starts": -1}, lambda x: x[-1:]),
    "all but the last": ({"type": "slice", "axes": 1, "stops": -1}, lambda x: x[:-1]),
    "every other": ({"type": "slice", "axes": 1, "starts": 1, "steps": 2}, lambda x: x[1::2]),
    "pad": ({"type": "pad", "pads": (1, 2), "value": 3}, over_time(F.pad, pad=(1, 2), value=3)),
    "pad edge": (
        {"type": "pad", "pads": (1, 2), "mode": "edge"},
        over_time(F.pad, pad=(1, 2), mode="replicate"),
    ),
    "twice": ({"type": "concat", "inputs": ["front", "front"]}, lambda x: x.repeat(1, 2)),
    "all2all": (
        {"type": "all2all", "output_sample_shape": 2},
        lambda x, *own: F.linear(F.pad(x, (0, 0, 0, 9 - len(x))).flatten(), *own),
    ),
}


@pytest.mark.parametrize("backend", ON_EACH_DEVICE)
@pytest.mark.parametrize("name", CASES)
def test_as_if_alone(name, backend):
    check(*CASES[name], device_for(backend))


@pytest.mark.kernels
@pytest.mark.parametrize("name", ["mean pooling", "global max", "no value at 0"])
def test_the_kernels(ocl_device, name):
    check(*CASES[name], ocl_device, [5, 2], np.float32)


@given(data=st.data(), is_max=st.booleans(), ceil_mode=st.booleans(), counts_padding=st.booleans())
def test_pooling_sweep(data, is_max, ceil_mode, counts_padding):
    kx, sliding = data.draw(st.integers(1, 5)), data.draw(st.integers(1, 4))
    padding, lengths = (
        data.draw(st.integers(0, kx // 2)),
        data.draw(st.lists(st.integers(kx, 13), min_size=2)),
    )
    both = {"padding": padding, "ceil_mode": ceil_mode} | (
        {} if is_max else {"count_include_pad": counts_padding}
    )
    layer = {"type": "max_pooling1d" if is_max else "avg_pooling1d", "kx": kx, "sliding": sliding, **both}
    pool = over_time(F.max_pool1d if is_max else F.avg_pool1d, kernel_size=kx, stride=sliding, **both)
    check(layer, pool, "numpy", lengths)


@given(data=st.data())
def test_convolution_sweep(data):
    kx, sliding, dilation = (data.draw(st.integers(1, 3)) for _ in range(3))
    pads = data.draw(st.tuples(st.integers(0, 4), st.integers(0, 4)))
    lengths = data.draw(st.lists(st.integers(dilation * (kx - 1) + 1, 13), min_size=2))
    layer = CONV | {"kx": kx, "sliding": sliding, "dilation": dilation, "padding": pads}
    check(layer, convolved(pads, stride=sliding, dilation=dilation), "numpy", lengths)


@pytest.mark.kernels
def test_batch_norm_learns_from_the_real_steps(device):
    net = scrambled_net(
        [FRONT, {"type": "batch_norm", "name": "norm", "activation": "tanh", "alpha": 1, "beta": 1}],
        (5, 4),
        np.float32,
    )

    def reference(sequences, leaves):
        own = leaves["norm/weights"], leaves["norm/bias"]
        rows = F.batch_norm(front(torch.cat(sequences), leaves), None, None, *own, training=True)
        return list(rows.tanh().split([5, 2, 3]))

    assert_like(net, reference, [5, 2, 3], device, training=True)


@pytest.mark.parametrize("backend", ON_EACH_DEVICE)
def test_more_padding_changes_nothing(backend, rng):
    layers = [*sequence_net(SHAPE), {"type": "all2all", "output_sample_shape": 2}]
    short, long = (Net.from_layers(layers, (steps, 4), layout="NTC", dtype=np.float64) for steps in (9, 14))
    x, errors = rng.standard_normal((4, 14, 4)), rng.standard_normal((4, 2))
    given = {"lengths": LENGTHS, "device": device_for(backend), "training": True, "err_output": errors}
    expected, found = short.gradients(x[:, :9], **given), long.gradients(x, **given)
    assert len(expected) == 8
    for name, gradient in expected.items():
        assert_close(found[name], gradient)


@pytest.mark.parametrize("backend", ON_EACH_DEVICE)
@pytest.mark.parametrize("lengths", [LENGTHS, [9, 9]])
@pytest.mark.parametrize(("heads", "causal"), [(1, False), (2, True), (4, False)])
def test_attention(backend, lengths, heads, causal):
    net = scrambled_net([FRONT, attention("a", "front", 8, heads=heads, causal=causal)], SHAPE)

    def alone(x, leaves):
        def dense(x, role):
            return F.linear(x, leaves[f"a.{role}/weights"], leaves[f"a.{role}/bias"])

        parts = (
            dense(x, role).unflatten(1, (heads, -1)).transpose(0, 1) for role in ("query", "key", "value")
        )
        return dense(
            F.scaled_dot_product_attention(*parts, is_causal=causal).transpose(0, 1).flatten(1), "output"
        )

    assert_like(
        net,
        lambda rows, leaves: [alone(front(x, leaves), leaves) for x in rows],
        lengths,
        device_for(backend),
    )


@pytest.mark.parametrize(
    "layer",
    [
        {"type": "instance_norm"},
        {"type": "transpose", "axes": (2, 1)},
        {"type": "slice", "axes": 1, "steps": -1},
        {"type": "pad", "pads": 1, "mode": "reflect"},
        {"type": "layer_norm", "axis": 1},
        {"type": "concat", "inputs": ["input", "input"], "axis": 1},
    ],
)
def test_a_layer_that_would_see_the_padding_is_refused(layer):
    with pytest.raises(UserError, match=r"'mine'.* cannot leave out the padding"):
        Net.from_layers([layer | {"name": "mine"}], SHAPE, layout="NTC").run(
            np.ones((4, *SHAPE)), lengths=LENGTHS, device="numpy"
        )


@pytest.mark.parametrize(
    ("lengths", "message"),
    [
        ([9, 0, 3], "sample 1 is empty"),
        ([9, 3, 10], "length of sample 2 is 10, beyond the 9 steps"),
        ([9, 3.5, 3], "length of sample 1 is 3.5"),
        ([9, 3], "a number for each of 3 samples"),
        ([2, 9, 3], "sample 0 has the length 2, of which the layer 'conv' leaves nothing.* from 3 on"),
        ({"other": [9, 9, 9]}, "'other'"),
    ],
)
def test_wrong_lengths_are_named(lengths, message):
    with pytest.raises(UserError, match=message):
        Net.from_layers([CONV | {"name": "conv"}], SHAPE, layout="NTC").run(
            np.ones((3, *SHAPE)), lengths=lengths, device="numpy"
        )
