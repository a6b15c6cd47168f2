"""Layers that share arrays, and users' types that have the names of built-in ones."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import veles_lite
from tests.snapshots.support import new_run, trained
from tests.support import assert_close, device_for
from veles_lite.error import ConfigError, UserError
from veles_lite.net import Net, registry
from veles_lite.snapshots import resume, save_snapshot
from veles_lite.znicz.activation import ForwardRELU

CONV = {"type": "conv", "n_kernels": 2, "kx": 3, "ky": 3, "padding": 1, "include_bias": False}
NORM_ARRAYS = ("weights", "bias", "running_mean", "running_var")
TWICE = [
    CONV | {"name": "conv"},
    {"type": "batch_norm", "name": "norm"},
    CONV | {"name": "conv_again", "shares": {"weights": "conv/weights"}},
    {"type": "batch_norm", "name": "norm_again", "shares": {name: f"norm/{name}" for name in NORM_ARRAYS}},
]


@pytest.mark.parametrize("backend", ["numpy", "cpu"])
@pytest.mark.parametrize("training", [False, True])
def test_shared_arrays_act_as_a_module_that_is_called_twice(backend, training):
    net, random = Net.from_layers(TWICE, (6, 6, 2)), np.random.default_rng(0)
    net.load_state_dict({name: x + random.random(x.shape) / 2 for name, x in net.state_dict().items()})
    state = {
        name: torch.tensor(x, requires_grad="running" not in name) for name, x in net.state_dict().items()
    }
    assert list(state) == ["conv/weights", *(f"norm/{name}" for name in NORM_ARRAYS)]
    x, errors = random.normal(size=(2, 4, 6, 6, 2)).astype(np.float32)
    y = torch.tensor(x).permute(0, 3, 1, 2)
    for _ in range(2):
        y = F.conv2d(y, state["conv/weights"].view(2, 3, 3, 2).permute(0, 3, 1, 2), padding=1)
        y = F.batch_norm(y, *(state[f"norm/{NORM_ARRAYS[index]}"] for index in (2, 3, 0, 1)), training)
    y.permute(0, 2, 3, 1).backward(torch.tensor(errors))
    options = {"device": device_for(backend), "training": training}
    assert_close(net.run(x, **options), y.permute(0, 2, 3, 1).detach().numpy())
    gradients = net.gradients(x, err_output=errors, **options)
    assert len(gradients) == 3
    for name, gradient in gradients.items():
        assert_close(gradient, state[name].grad.numpy())


def test_shared_arrays_train_resume_and_predict(tmp_path):
    layers = [*TWICE, {"type": "softmax"}]
    unbroken, first = trained(new_run(layers, epochs=2)), trained(new_run(layers, epochs=1))
    assert unbroken["conv_again"].weights is unbroken["conv"].weights
    save_snapshot(first, tmp_path / "first.safetensors")
    second = new_run(layers, epochs=2)
    resume(second, tmp_path / "first.safetensors", device=device_for("numpy"))
    second.run()
    np.testing.assert_equal(second.net.state_dict(), unbroken.net.state_dict())
    x = np.random.default_rng(0).normal(size=(3, 6, 6, 2))
    again = veles_lite.import_model(tmp_path / "first.safetensors")
    assert np.array_equal(again.run(x, device="numpy"), first.net.run(x, device="numpy"))


@pytest.mark.parametrize(
    ("shares", "message"),
    [
        ({"filters": "conv/weights"}, "maps some of"),
        ({"weights": "conv"}, "maps some of"),
        ({"weights": "cnov/weights"}, "shares with 'cnov'"),
        ({"weights": "conv/filters"}, "has no such array"),
        ({"weights": "norm/weights"}, "must have the shape"),
    ],
)
def test_mistakes_in_sharing(shares, message):
    with pytest.raises(UserError, match=message):
        Net.from_layers([*TWICE[:2], CONV | {"shares": shares}], (6, 6, 2)).state_dict()


@pytest.fixture
def own_types(monkeypatch):
    registry.layer_types()
    for table in ("_forwards", "_gradients"):
        monkeypatch.setattr(registry, table, dict(getattr(registry, table)))


def test_a_stored_type_of_a_user_is_never_read_as_a_later_built_in_one(own_types, tmp_path):
    built_in = registry._forwards["layer_norm"]
    registry._forwards["layer_norm"] = type("Mine", (ForwardRELU,), {})  # As before the type was built in.
    veles_lite.save_model(Net.from_layers([{"type": "layer_norm"}], (2,)), path := tmp_path / "a.safetensors")
    registry._forwards["layer_norm"] = built_in
    with pytest.raises(UserError, match="'own_layer_norm'"):
        veles_lite.import_model(path)

    class Renamed(ForwardRELU):
        MAPPING = "own_layer_norm"

    assert_close(veles_lite.import_model(path).run(np.array([[-1.0, 3.0]]), device="numpy"), [[0, 3]])


def test_a_built_in_type_cannot_be_taken(own_types):
    with pytest.raises(ConfigError, match="which is the built-in Conv"):

        class Mine(ForwardRELU):
            MAPPING = "conv"
