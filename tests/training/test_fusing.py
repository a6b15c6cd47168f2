"""Under ``keep="needed"`` units take over their neighbours' work, and training computes the same."""

import copy

import numpy as np
import pytest

from tests.snapshots.support import new_run, pictures, trained
from tests.support import assert_close, device_for
from tests.training.test_keep import Watcher, poisoned, run_of
from veles_lite.error import ConfigError
from veles_lite.net import Net
from veles_lite.snapshots import resume, save_snapshot

WIDE = 19


def conv(name, kernels, size=1, **settings):
    window = {"kx": size, "ky": size, "padding": size // 2}
    return {"type": "conv", "name": name, "n_kernels": kernels, "include_bias": False, **window, **settings}


def block(function="silu", size=3, sliding=1):
    """An inverted residual with squeeze and excitation."""
    norm = {"type": "batch_norm", "activation": function}
    return [
        conv("stem", WIDE),
        conv("expand", WIDE),
        norm | {"name": "before"},
        conv("depthwise", WIDE, size, groups=WIDE, sliding=sliding),
        norm | {"name": "after"},
        {"type": "global_avg_pooling", "name": "squeeze"},
        {"type": "dense", "name": "excite", "output_sample_shape": WIDE, "activation": "sigmoid"},
        {"type": "expression", "name": "scale", "formula": "x0 * x1", "inputs": ["after", "excite"]},
        conv("project", WIDE),
        {"type": "batch_norm", "name": "last"},
        {
            "type": "add",
            "name": "sum",
            "activation": "relu",
            "inputs": ["last", "stem" if sliding == 1 else "project"],
        },
        {"type": "softmax"},
    ]


def fusions(workflow):
    """For each unit that writes less: whether it leaves out an array, and whether it is given its sums."""
    found = {unit.name: getattr(unit, "_fusion_", None) for unit in workflow}
    return {
        name: (bool(x.omitted), bool(x.taken)) for name, x in found.items() if x and (x.omitted or x.taken)
    }


def assert_alike(run, other):
    for name, values in other.net.state_dict().items():
        assert_close(run.net.state_dict()[name], values)


def follows(layers, device, **settings):
    fused = poisoned(run_of(layers, keep="needed", **settings), device)
    assert_alike(fused, trained(run_of(layers, keep="all", **settings), device_for("numpy")))
    return fusions(fused)


def test_a_block_is_fused_and_learns_the_same():
    vanishing = dict.fromkeys(("last", "gd_scale", "gd_squeeze"), (True, False))
    assert follows(block(), device_for("cpu")) == vanishing | {
        **{"before": (True, False), "after": (False, True)},
        **{"gd_after": (True, False), "gd_before": (False, True)},
    }


@pytest.mark.full
@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ({"vector_width": 8}, ("relu6", 5, 2)),
        ({"zero_copy": False}, ("hardswish", 7)),
        ({"cores": 7}, ("gelu", 3, 2)),
    ],
)
def test_other_windows_and_devices(options, settings):
    assert "before" in follows(block(*settings), device_for("cpu", **options))


@pytest.mark.full
def test_a_gpu_fuses_formulas():
    assert set(follows(block(), device_for("gpu"))) == {"last", "gd_scale", "gd_squeeze"}


@pytest.mark.parametrize("last_waiting", ["expand", "before", "depthwise", "after"])
def test_waiting_layers_and_their_cached_features(last_waiting):
    names = [layer["name"] for layer in block()[:-1]]
    waits = dict.fromkeys(names[: names.index(last_waiting) + 1], 2)
    assert follows(block(), device_for("cpu"), frozen_epochs=waits, epochs=3)


def test_frozen_layers_pass_errors_on():
    layers = [layer | {"frozen": layer.get("name") in ("before", "depthwise", "after")} for layer in block()]
    assert "gd_after" in follows(layers, device_for("cpu"))


def test_what_is_linked_or_listed_does_not_vanish():
    run = run_of(block(), keep=["last"])
    run.link_after_step(Watcher(run, name="watcher").link_attrs(run["before"], ("watched", "output")))
    found = fusions(trained(run, device_for("cpu")))
    assert not {"before", "last"} & set(found) and run["watcher"].seen.any() and run["last"].output.mem.any()
    with pytest.raises(ConfigError, match="was not kept"):
        np.array(run["gd_after"].err_input)


def test_a_run_goes_on_to_the_bit(tmp_path):
    device = device_for("cpu")
    whole, first = (trained(run_of(block(), keep="needed", epochs=n), device) for n in (2, 1))
    save_snapshot(first, tmp_path / "first.safetensors")
    for second in (run_of(block(), keep="needed"), copy.deepcopy(first), first):
        second.decision.max_epochs = 2
        second.initialize(device=device)
        resume(second, tmp_path / "first.safetensors", device=device)
        second.run()
        np.testing.assert_equal(second.net.state_dict(), whole.net.state_dict())
        assert fusions(second) == fusions(whole)


def test_a_net_on_its_own(rng):
    net, x = Net.from_layers(block()[:-1], (6, 6, 2)), rng.standard_normal((3, 6, 6, 2), np.float32)
    for training in (False, True):
        results = [net.run(x, device=device_for(name), training=training) for name in ("cpu", "numpy")]
        assert_close(*results)


@pytest.mark.kernels
@pytest.mark.parametrize("sliding", [1, 2])
def test_kernels(sliding):
    """Three samples in batches of two, so one is spare."""
    arrays = {key: x for key, x in pictures(train=3, test=0).items() if "train" in key}
    loader = {"validation_ratio": 0, "minibatch_size": 2}
    layers = [*block(sliding=sliding)[1:5], {"type": "softmax"}]
    runs = [
        trained(new_run(layers, 1, arrays, loader, keep="needed"), device_for(x)) for x in ("cpu", "numpy")
    ]
    assert "gd_after" in fusions(runs[0])
    assert_alike(*runs)
