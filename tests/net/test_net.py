"""A net on its own: shapes, state, running, and files."""

import copy
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest

from tests.net.oracle import perturbed
from tests.support import assert_close
from veles_lite import import_model, load_model, prng, save_model
from veles_lite.config import root
from veles_lite.error import GraphError, UserError
from veles_lite.net import Net
from veles_lite.net.passes import drop_unused
from veles_lite.znicz.blocks import resnet18

LAYERS = [
    {"type": "conv", "name": "body.conv", "n_kernels": 4, "kx": 3, "ky": 3, "learning_rate": 0.5},
    {"type": "batch_norm", "name": "body.norm", "momentum": 0.3, "activation": "relu"},
    {"type": "dropout", "name": "drop", "dropout_ratio": 0.25},
    {"type": "all2all", "name": "head", "output_sample_shape": 3},
]


@pytest.fixture
def net(rng):
    return perturbed(Net.from_layers(LAYERS, (5, 5, 2)), rng)


@pytest.fixture
def x(rng):
    return rng.standard_normal((7, 5, 5, 2), np.float32)


def test_shapes_and_the_table_take_no_memory():
    Net.from_layers(LAYERS, (5, 5, 2))  # Imports the layers.
    tracemalloc.start()
    text = str(Net.from_layers(resnet18(1000), (224, 224, 3)))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2**21
    rows = [line.split() for line in text.splitlines()]
    assert rows[1] == ["conv1", "Conv", "112", "x", "112", "x", "64", "9,408"]
    assert rows[-1] == ["Total", "11,689,512"]


def test_starting_values_follow_the_seed_and_precision_of_the_call_and_change_neither():
    prng.seed(3)
    first, second = (Net.from_layers(LAYERS, (5, 5, 2)) for _ in range(2))
    expected = first.state_dict()
    prng.seed(4)
    root.common.engine.precision_type = "double"
    np.testing.assert_equal(second.state_dict(), expected)
    assert second.run(np.ones((1, 5, 5, 2)), device="ocl").dtype == np.float32
    assert (prng.current_seed(), root.common.engine.precision_type) == (4, "double")
    other = Net.from_layers(LAYERS, (5, 5, 2)).state_dict()["head/weights"]
    assert other.dtype == np.float64 and not np.allclose(other, expected["head/weights"])


def test_any_number_of_samples_from_any_thread(net, rng):
    x = rng.standard_normal((70, 5, 5, 2))
    expected = net.run(x, device="numpy")
    with ThreadPoolExecutor(3) as pool:
        for count, found in pool.map(lambda n: (n, net.run(x[:n], device="numpy")), [0, 1, 3, 3, 3, 65]):
            assert_close(found, expected[:count])


def test_training_draws_the_same_in_each_call_and_leaves_the_net_alone(net, x):
    before, first = net.state_dict(), net.run(x, device="numpy", training=True)
    assert_close(net.run(x, device="ocl", training=True), first)
    assert not np.allclose(first, net.run(x, device="numpy"))
    np.testing.assert_equal(net.state_dict(), before)


def test_a_state_goes_out_as_a_copy_and_comes_back_whole_or_not_at_all(net, x):
    state, before, frozen = net.state_dict(), net.run(x, device="numpy"), net.frozen("head")
    assert [key for key in state if "norm" in key] == [
        f"body.norm/{name}" for name in ("weights", "bias", "running_mean", "running_var")
    ]
    state["head/bias"] += 1
    for bad, message in (
        (state | {"head/bais": 1}, "Did you mean 'head/bias'"),
        (state | {"head/bias": [1, 2, np.nan]}, "not numbers"),
        (state | {"head/weights": np.ones(3)}, r"\(3,\), not \(3, 36\)"),
        ({key: state[key] for key in list(state)[1:]}, "lacks 'body.conv/weights'"),
    ):
        with pytest.raises(UserError, match=message):
            net.load_state_dict(bad)
    np.testing.assert_array_equal(net.run(x, device="numpy"), before)
    net.load_state_dict(state)
    state["head/bias"] += 1
    assert_close(net.run(x, device="numpy"), before + 1)
    for other in (frozen, pickle.loads(pickle.dumps(frozen)), copy.deepcopy(frozen)):
        np.testing.assert_array_equal(other.run(x, device="numpy"), before)


def test_frozen_layers_have_no_gradients(net, x):
    def learned(net):
        return sorted(
            {key.partition("/")[0] for key in net.gradients(x, err_output=np.ones((7, 3)), device="numpy")}
        )

    assert learned(net.frozen("body.*")) == ["head"] and learned(net.frozen("*")) == []
    assert learned(net.frozen("body.*").unfrozen("*norm")) == ["body.norm", "head"]
    assert learned(net) == ["body.conv", "body.norm", "head"]
    with pytest.raises(UserError, match=r"matches 'haed'\. Did you mean 'head'"):
        net.frozen("haed")


def test_tied_weights_have_one_gradient(rng):
    conv = {"type": "conv_tanh", "name": "conv", "n_kernels": 2, "kx": 2, "ky": 2}
    pool = {"type": "max_pooling", "name": "pool", "kx": 2, "ky": 2}
    decoder = [
        {"type": "depooling", "tied_to": "pool"},
        {"type": "deconv", "name": "back", "tied_to": "conv"},
    ]
    net = Net.from_layers([conv, pool, decoder], (5, 5), dtype=np.float64)
    (x, errors), state = rng.standard_normal((2, 3, 5, 5)), net.state_dict()
    gradients, direction = net.gradients(x, err_output=errors, device="numpy"), rng.standard_normal((2, 4))
    assert set(gradients) == set(state) == {"conv/weights", "conv/bias", "back/bias"}
    losses = []
    for step in (1e-6, -1e-6):
        net.load_state_dict(state | {"conv/weights": state["conv/weights"] + step * direction})
        losses.append((net.run(x, device="numpy") * errors).sum())
    assert (losses[0] - losses[1]) / 2e-6 == pytest.approx((gradients["conv/weights"] * direction).sum())


def test_the_graph_can_be_read_and_edited(net):
    assert "drop" in net and [node.name for node in net.users("body.norm")] == ["drop"]
    skipping = net.replace(net["head"].changed(inputs=("body.norm",))).check()
    assert [node.name for node in drop_unused(skipping).nodes] == ["body.conv", "body.norm", "head"]
    with pytest.raises(GraphError, match="'drop' needs 'head', which does not precede it"):
        net.replace(net["drop"].changed(inputs=("head",))).check()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda net, x: net.run(x[0]), r"shape \(N, 5, 5, 2\), not float32 in the shape \(5, 5, 2\)"),
        (lambda net, x: net.run(x, x), "was given 2"),
        (lambda net, x: net.run(x.astype(str)), "of numbers"),
        (lambda net, x: net.run(x, device=0.5), "A device is"),
        (lambda net, x: net.gradients(x, err_output=np.ones((2, 3))), r"equally long, and have \[7, 2\]"),
        (lambda net, x: net.with_new_head().run(x), "'head' has no size yet"),
        (lambda net, x: save_model(net.with_new_head(), "net.onnx"), "'head' has no size yet"),
        (lambda net, x: save_model(net, "net.pt"), "neither"),
        (lambda net, x: import_model("net.onnx"), "net.onnx"),
        (lambda net, x: import_model(x), "not from a ndarray"),
        (lambda net, x: import_model(net, example=x[..., :1]), "takes an example"),
        (lambda net, x: Net.from_layers(LAYERS, (5, 5), layout="NTC"), r"needs images .* \(N, 5, 5\) as NTC"),
        (lambda net, x: Net.from_layers(LAYERS, (5, 5), layout="NC"), "NHW or NTC, not 'NC'"),
        (lambda net, x: Net.from_layers(LAYERS, (5, 0)), "whole numbers above 0"),
        (lambda net, x: Net.from_layers(LAYERS, (2, 2)), "too large for its input"),
        (lambda net, x: Net.from_layers(LAYERS, (5, 5), outputs=["head", "haed"]), "'haed' is no layer"),
        (lambda net, x: Net.from_layers([{"type": "expression"}], (5,)), "lacks 'formula'"),
    ],
)
def test_mistakes(net, x, call, message):
    with pytest.raises(UserError, match=message):
        call(net, x)


def test_a_gradient_that_a_layer_does_not_have_is_refused(x):
    def gradients(*layers):
        net = Net.from_layers([LAYERS[0], *layers, LAYERS[-1]], (5, 5, 2))
        return net.gradients(x, err_output=np.ones((7, 3)), device="numpy")

    with pytest.raises(UserError, match="only with training=True"):
        gradients({"type": "stochastic_pooling", "kx": 2, "ky": 2})
    with pytest.raises(UserError, match="only as an output"):
        gradients({"type": "softmax", "output_sample_shape": 3})


def test_a_saved_net_comes_back_with_all_its_settings(net, x, tmp_path):
    save_model(net.frozen("body.conv"), path := tmp_path / "net.safetensors")
    prng.seed(9)
    back = import_model(path, example=x)
    np.testing.assert_equal(back.state_dict(), net.state_dict())
    assert [(dict(n.settings), dict(n.gradient_settings)) for n in back.nodes] == [
        (n.settings, n.gradient_settings) for n in net.nodes
    ]
    assert [node.frozen for node in back.nodes] == [True, False, False, False]
    np.testing.assert_array_equal(*(each.run(x, device="numpy", training=True) for each in (back, net)))
    for source in (path, net):
        assert_close(load_model(source, device="numpy").predict(x), net.run(x, device="numpy"))


def test_several_inputs_and_outputs_are_saved_and_exported(rng, tmp_path):
    layers = [
        {"type": "conv", "name": "conv", "inputs": ["image"], "n_kernels": 3, "kx": 1, "ky": 1},
        {"type": "activation_relu", "name": "features"},
        {
            "type": "expression",
            "name": "gated",
            "inputs": ["features", "gate", "mask"],
            "formula": "x0 * hardsigmoid(x1) + x2 * gain",
            "parameters": {"gain": [1, 2, 3]},
        },
    ]
    shapes = {"image": (4, 5, 2), "gate": (3,), "mask": (4, 5)}
    net = Net.from_layers(layers, shapes, outputs=["gated", "features"])
    inputs = {name: rng.standard_normal((2, *shape), np.float32) for name, shape in shapes.items()}
    for name in ("net.safetensors", "net.onnx"):
        save_model(net, tmp_path / name)
    expected = net.run(*inputs.values(), device="numpy")
    exported = onnxruntime.InferenceSession(tmp_path / "net.onnx").run(["gated", "features"], inputs)
    assert_close(exported, expected)
    assert_close(import_model(tmp_path / "net.safetensors").run(*inputs.values(), device="numpy"), expected)
    with pytest.raises(UserError, match=r"several inputs in the net, .* Use import_model"):
        load_model(net, device="numpy")


def test_every_function_exports(rng, tmp_path):
    from tests.net.test_against_torch import FORMS

    x = rng.standard_normal((3, 50), np.float32)
    for form in FORMS.values():
        net = Net.from_layers(
            [{"type": "expression", "formula": form.format("(3 * x)", "(x - 0.3)", "-x")}], 50
        )
        save_model(net, tmp_path / "net.onnx")
        (output,) = onnxruntime.InferenceSession(tmp_path / "net.onnx").run(None, {"samples": x})
        assert_close(output, net.run(x, device="numpy"), 1e-5)
