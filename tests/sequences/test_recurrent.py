"""The LSTM and the GRU against PyTorch's, which gets sequences of unequal lengths packed."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_sequence, unpack_sequence

from tests.sequences.oracle import assert_like, scrambled_net
from tests.support import Layer, assert_close, device_for, few_unless_full
from veles_lite.error import UserError
from veles_lite.net import Net
from veles_lite.testing import check_layer
from veles_lite.znicz.blocks import recurrent_stack

KINDS = ("lstm", "gru")
NAMES = {
    "weights": "weight_ih",
    "recurrent_weights": "weight_hh",
    "bias": "bias_ih",
    "recurrent_bias": "bias_hh",
}


def in_pytorch(kind, layers, leaves, sequences, *first):
    """Run PyTorch's module with the parameters of `layers`, and return the result for each ``returns``."""
    state = {
        f"{torch_name}_l{level}{suffix}": leaves[f"{layer}/{prefix}{name}"]
        for level, layer in enumerate(layers)
        for prefix, suffix in (("", ""), ("reverse_", "_reverse"))
        for name, torch_name in NAMES.items()
        if f"{layer}/{prefix}{name}" in leaves
    }
    module = getattr(torch.nn, kind.upper())(
        *(state[name].shape[1] for name in ("weight_ih_l0", "weight_hh_l0")),
        len(layers),
        bias="bias_ih_l0" in state,
        bidirectional="weight_ih_l0_reverse" in state,
        dtype=torch.float64,
    )
    packed = pack_sequence(sequences, enforce_sorted=False)
    every, last = torch.func.functional_call(module, state, (packed, *first), strict=True)
    hidden, cell = last if kind == "lstm" else (last, None)
    directions = len(hidden) // len(layers)
    ends = {"last": hidden, "cell": cell}
    return {"all": [each.clone() for each in unpack_sequence(every)]} | {
        name: torch.cat(list(each[-directions:]), 1) for name, each in ends.items() if each is not None
    }


def check(device, kind, lengths, channels, units, depth=1, dtype=np.float64, bias=True, **settings):
    layers = [each | {"include_bias": bias} for each in recurrent_stack(kind, units, depth, **settings)]
    names, returns = [each["name"] for each in layers], settings.get("returns", "last")
    net = scrambled_net(layers, (max(lengths), channels), dtype)
    assert_like(net, lambda x, leaves: in_pytorch(kind, names, leaves, x)[returns], lengths, device)


def draw_and_check(device, data):
    kind, steps, batch = data.draw(st.sampled_from(KINDS)), *(data.draw(st.integers(1, n)) for n in (12, 21))
    returns = ["last", "all", "cell"] if kind == "lstm" else ["last", "all"]
    some = st.lists(st.integers(1, steps), min_size=batch, max_size=batch)
    check(
        device,
        kind,
        data.draw(some | st.just([steps] * batch)),
        channels=data.draw(st.integers(1, 20)),
        units=data.draw(st.integers(1, 40)),
        depth=data.draw(st.integers(1, 3)),
        dtype=data.draw(st.sampled_from([np.float32, np.float64])),
        bias=data.draw(st.booleans()),
        returns=data.draw(st.sampled_from(returns)),
        bidirectional=data.draw(st.booleans()),
    )


@given(data=st.data())
def test_sweep_on_numpy(data):
    draw_and_check(device_for("numpy"), data)


@pytest.mark.full
@few_unless_full
@given(data=st.data())
def test_sweep_on_opencl(ocl_device, data):
    draw_and_check(ocl_device, data)


@pytest.mark.parametrize(("kind", "returns", "units"), [("lstm", "last", 19), ("gru", "all", 32)])
def test_both_ways_over_unequal_lengths(device, kind, returns, units):
    lengths = [3, 7, 1, 7, 5, 2, 6, 4, 1, 7, 3]
    check(device, kind, lengths, 5, units, dtype=np.float32, returns=returns, bidirectional=True)


@pytest.mark.kernels
@pytest.mark.parametrize(("kind", "returns"), [("lstm", "all"), ("gru", "last")])
@pytest.mark.parametrize("units", [3, 4])
def test_tiny(ocl_device, kind, returns, units):
    check(ocl_device, kind, [3, 1], 2, units, dtype=np.float32, returns=returns)


@pytest.mark.full
@pytest.mark.parametrize("kind", KINDS)
def test_the_size_of_the_benchmark(device, kind):
    net = Net.from_layers(recurrent_stack(kind, 128, 1), (128, 32), layout="NTC")
    assert_like(net, lambda x, leaves: in_pytorch(kind, [kind], leaves, x)["last"], [128] * 64, device)


@pytest.mark.parametrize("kind", KINDS)
def test_in_reverse(kind):
    net = scrambled_net([{"type": kind, "name": "r", "output_sample_shape": 3, "reverse": True}], (5, 2))
    assert_like(
        net,
        lambda x, leaves: in_pytorch(kind, ["r"], leaves, [each.flip(0) for each in x])["last"],
        [5, 2],
        "numpy",
    )


@pytest.mark.parametrize("backend", ["numpy", "cpu", pytest.param("gpu", marks=pytest.mark.full)])
def test_first_states_and_lengths_as_inputs(backend, rng):
    shapes = {"x": (4, 2), "hidden": (6,), "cell": (6,), "lengths": ()}
    layer = {
        "type": "lstm",
        "name": "r",
        "inputs": list(shapes),
        "output_sample_shape": 3,
        "bidirectional": True,
    }
    net, lengths = scrambled_net([layer], shapes, layout={"x": "NTC"}), np.array([2, 4, 1])
    given = {name: rng.standard_normal((3, *shape)) for name, shape in shapes.items()} | {"lengths": lengths}
    leaves = {
        name: torch.tensor(each, dtype=torch.float64).requires_grad_()
        for name, each in (net.state_dict() | given).items()
    }
    first = tuple(leaves[name].reshape(3, 2, 3).transpose(0, 1) for name in ("hidden", "cell"))
    sequences = [row[:length] for row, length in zip(leaves["x"], lengths, strict=True)]
    expected, errors = (
        in_pytorch("lstm", ["r"], leaves, sequences, first)["last"],
        rng.standard_normal((3, 6)),
    )
    expected.backward(torch.tensor(errors))
    assert_close(net.run(*given.values(), device=device_for(backend)), expected.detach())
    gradients = net._gradients(list(given.values()), errors, device_for(backend), False, of_inputs=True)
    for name in leaves.keys() - {"lengths"}:
        assert_close(gradients[name], leaves[name].grad)
    with pytest.raises(UserError, match=r"length 5 in sample 1 .* from 1 to 4"):
        net.run(*list(given.values())[:3], [2, 5, 1], device="numpy")


@pytest.mark.parametrize("kind", KINDS)
def test_saturated_gates_stay_finite(device, kind, rng):
    x = (1e4 * rng.standard_normal((2, 3, 2))).astype(np.float32)
    net = scrambled_net(recurrent_stack(kind, 3, 1), (3, 2), np.float32)
    leaves = {name: torch.tensor(each, dtype=torch.float64) for name, each in net.state_dict().items()}
    expected = in_pytorch(kind, [kind], leaves, list(torch.tensor(x).double()))["last"]
    assert_close(net.run(x, device=device), expected)
    assert all(
        np.isfinite(each).all()
        for each in net.gradients(x, err_output=np.ones((2, 3)), device=device).values()
    )


@pytest.mark.full
@pytest.mark.parametrize("kind", KINDS)
def test_the_check_for_users_layers_passes(kind):
    check_layer({"type": kind, "output_sample_shape": 5, "bidirectional": True, "returns": "all"}, (3, 4, 2))


def test_the_first_weights_are_pytorchs_kind(rng):
    unit = Layer("lstm", device_for("numpy"), rng.random((2, 3, 50)), output_sample_shape=100).forward
    for weights in (unit.weights.mem, unit.recurrent_weights.mem):
        assert 0.099 < np.abs(weights).max() <= 0.1


@pytest.mark.parametrize(
    ("settings", "shape", "message"),
    [
        ({"type": "gru", "returns": "cell"}, (4, 2), "'returns'"),
        ({"bidirectional": True, "reverse": True}, (4, 2), "Leave 'reverse' out"),
        ({"bidirectional": "no"}, (4, 2), "True or False"),
        ({"output_sample_shape": 0}, (4, 2), "output_sample_shape"),
        ({}, (4, 2, 3), r"\(batch, steps, channels\)"),
    ],
)
def test_mistakes(settings, shape, message):
    with pytest.raises(UserError, match=message):
        Net.from_layers([{"type": "lstm", "output_sample_shape": 3} | settings], shape)
