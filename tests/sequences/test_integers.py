"""Tokens are integers from a net's input to its embedding."""

import numpy as np
import pytest

from tests.support import Layer, device_for
from veles_lite import import_model, load_model, save_model
from veles_lite.error import UserError
from veles_lite.net import Net
from veles_lite.net.integers import integer_inputs
from veles_lite.znicz.standard_workflow import StandardWorkflow

#: The first whole number that float32 cannot hold.
ODD = 2**24 + 1
MOVES = [
    {"type": "reshape", "shape": (2, 3, 1)},
    {"type": "expand", "axes": 3, "size": 2},
    {"type": "transpose", "axes": (2, 1, 3)},
    {"type": "pad", "axes": 1, "pads": 1, "value": 3},
    {"type": "pad", "axes": 2, "pads": 1, "mode": "reflect"},
    {"type": "gather", "axis": 1, "indices": (4, 1, 1, 3)},
    {"type": "slice", "axes": 2, "steps": -1},
    {"type": "split", "parts": 2, "part": 1},
]


def moved(x):
    """Do in NumPy what the layers `MOVES` do."""
    x = x.reshape(-1, 2, 3, 1).transpose(0, 2, 1, 3)
    x = np.pad(x, [(0, 0), (1, 1), (0, 0), (0, 0)], constant_values=3)
    return np.pad(x, [(0, 0), (0, 0), (1, 1), (0, 0)], "reflect")[:, [4, 1, 1, 3], ::-1]


def embedding(n_tokens, **settings):
    return {"type": "embedding", "name": "table", "n_tokens": n_tokens, "output_sample_shape": 1, **settings}


def numbered(layers, shape, n_tokens, dtype=np.float32, **keywords):
    """Return a net that ends in an embedding whose rows hold their own numbers, modulo 1000."""
    table = embedding(n_tokens, weights_filling="constant")
    net = Net.from_layers([*layers, table], shape, dtype=dtype, **keywords)
    net.load_state_dict(
        {"table/weights": (np.arange(n_tokens, dtype=np.int32) % 1000).astype(dtype)[:, None]}
    )
    return net


@pytest.mark.kernels
@pytest.mark.parametrize(("real", "whole"), [(np.float32, np.int32), (np.float64, np.int64)])
def test_moves_keep_integers(device, rng, real, whole):
    net, x = numbered(MOVES, 6, 50, real), rng.integers(0, 50, (3, 6))
    assert [node.output.dtype for node in net.nodes] == [whole] * len(MOVES) + [real]
    np.testing.assert_array_equal(net.run(x, device=device)[..., 0], moved(x))


def test_a_token_that_float32_lacks_comes_through(device):
    net, x = numbered(MOVES, 6, ODD + 2), np.array([[ODD, ODD - 1, ODD + 1, 0, ODD, 7]])
    y = net.run(x, device=device)
    np.testing.assert_array_equal(y[..., 0], moved(x) % 1000)
    gradient = net.gradients(x, err_output=np.ones_like(y), device=device)["table/weights"]
    rows, counts = np.unique(moved(x), return_counts=True)
    assert (
        np.flatnonzero(gradient).tolist() == rows.tolist() and gradient[rows, 0].tolist() == counts.tolist()
    )


def test_the_export_to_onnx_takes_tokens_unless_it_would_round_them(tmp_path):
    net, x = numbered(MOVES, 6, 50), np.array([[48, 1, 2, 3, 4, 49]])
    save_model(net, path := tmp_path / "net.onnx")
    np.testing.assert_array_equal(import_model(path).run(x, device="numpy")[..., 0], moved(x))
    with pytest.raises(UserError, match="more than 16,777,216 tokens"):
        save_model(numbered([], 1, ODD), path)


def test_a_large_table_refuses_float32_tokens():
    with pytest.raises(UserError, match="exactly only up to 16,777,216"):
        Layer(
            "embedding",
            device_for("numpy"),
            np.zeros((1, 2), np.float32),
            n_tokens=ODD,
            output_sample_shape=1,
        )


@pytest.mark.parametrize("token", [2**32 + 1, -1, 1.5, np.nan])
def test_a_bad_token_is_refused_before_it_is_cast(token):
    with pytest.raises(UserError, match=r"in sample 1 .* 'table' .* from 0 to 3"):
        numbered([], 2, 4).run(np.array([[0, 1], [token, 2]]), device="numpy")


def test_an_input_that_is_also_computed_with_stays_a_float():
    mask = {"type": "expression", "name": "mask", "formula": "x > 0"}
    layers = [mask, embedding(4, inputs="input")]
    net = Net.from_layers(layers, 3, outputs=["mask", "table"])
    assert not integer_inputs(net) and net.inputs["input"].dtype == np.float32
    assert not integer_inputs(Net.from_layers(MOVES, 6))
    assert not integer_inputs(Net.from_layers([{"type": "resize", "axes": 1, "size": 2}, embedding(4)], 3))


@pytest.mark.kernels
def test_tokens_stay_integers_beside_a_table_of_positions(device, tmp_path):
    positions = {
        "type": "parameter",
        "name": "positions",
        "shape": (3, 1),
        "layout": "NTC",
        "inputs": "input",
    }
    layers = [embedding(4), positions, {"type": "add", "inputs": ["table", "positions"]}]
    net, x = Net.from_layers(layers, 3, layout="NT"), np.array([[3, 0, 3], [1, 1, 2]])
    net.load_state_dict({"table/weights": np.arange(4)[:, None], "positions/weights": [[10], [20], [30]]})
    assert net.inputs["input"].dtype == np.int32 and net.value_of("positions").dtype == np.float32
    expected = [[13, 20, 33], [11, 21, 32]]
    assert net.run(x, device=device)[..., 0].tolist() == expected
    gradients = net.gradients(x, err_output=np.ones((2, 3, 1)), device=device, training=True)
    assert [each.ravel().tolist() for each in gradients.values()] == [[1, 2, 1, 2], [2, 2, 2]]
    save_model(net, path := tmp_path / "net.onnx")
    assert import_model(path).run(x, device=device)[..., 0].tolist() == expected


def test_padded_tokens(device):
    net, x = (
        numbered([{"type": "slice", "axes": 1, "starts": -1}], 4, 9, layout="NT"),
        [[1, 2, 3, 4], [5, 6, 99, -1]],
    )
    assert net.run(x, lengths=[4, 2], device=device).ravel().tolist() == [4, 6]


def test_a_saved_net_takes_integers_again(tmp_path, device):
    save_model(numbered(MOVES[:1], 6, 9), path := tmp_path / "net.safetensors")
    x = np.arange(6)[None]
    assert import_model(path).inputs["input"].dtype == np.int32
    assert load_model(path, device=device).predict(x).ravel().tolist() == x.ravel().tolist()


@pytest.mark.parametrize("highest", [8, ODD + 2])
def test_a_loader_gives_integers(device, highest):
    x = [[highest, 2, 3][: 1 + n % 3] for n in range(6)]
    table = embedding(highest + 1, weights_filling="constant", frozen=True)
    workflow = StandardWorkflow(
        layers=[table, {"type": "global_max_pooling"}, {"type": "softmax"}],
        loader_name="arrays",
        loader_config={
            "arrays": {"x_train": x, "y_train": np.arange(6) % 2},
            "layout": "NT",
            "minibatch_size": 6,
            "validation_ratio": 0,
        },
        decision_config={"max_epochs": 1},
    )
    workflow.initialize(device=device)
    workflow.run()
    batch, order = workflow.loader.minibatch_data, workflow.loader.minibatch_indices.mem
    assert batch.dtype == np.int32 and batch.lengths.values.tolist() == [len(x[n]) for n in order]
    assert batch.mem.tolist() == [[*x[n], 0, 0][:3] for n in order]
    assert load_model(workflow, device=device).predict(x).shape == (6, 2)
    assert np.isfinite(load_model(workflow, device=device).predict(x[:2])).all()
