"""Under ``keep="needed"`` units take over their neighbours' work, and training computes the same."""

import copy

import numpy as np
import pytest

from tests.snapshots.support import images, new_run, trained
from tests.support import assert_close, device_for
from tests.training.test_keep import Watcher, assert_alike, poisoned, run_of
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
    found = {unit.name: getattr(unit, "fusion_", None) for unit in workflow}
    return {
        name: (bool(x.omitted), bool(x.sums_read))
        for name, x in found.items()
        if x and (x.omitted or x.sums_read)
    }


def checked_fusions(layers, device, **settings):
    """Assert that fused training on `device` matches unfused training on NumPy, and return the fusions."""
    fused = poisoned(run_of(layers, keep="needed", **settings), device)
    assert_alike(fused, trained(run_of(layers, keep="all", **settings), device_for("numpy")))
    return fusions(fused)


def test_a_block_is_fused_and_learns_the_same():
    vanishing = dict.fromkeys(("last", "gd_scale", "gd_squeeze"), (True, False))
    assert checked_fusions(block(), device_for("cpu")) == vanishing | {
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
    assert "before" in checked_fusions(block(*settings), device_for("cpu", **options))


#: Whole vectors, so that formulas take sums too, and write over what they read.
EVEN = [
    conv("stem", 16, activation="relu", include_bias=True),
    conv("depthwise", 16, 3, groups=16, activation="relu6", include_bias=True),
    conv("inner", 16),
    {"type": "batch_norm", "name": "norm"},
    {"type": "drop_path", "name": "drop", "dropout_ratio": 0.3},
    {"type": "add", "name": "sum", "activation": "relu", "inputs": ["drop", "depthwise"]},
    {"type": "batch_norm", "name": "last", "activation": "silu"},
    {"type": "dense", "name": "wide", "output_sample_shape": 16, "inputs": ["last"]},
    {"type": "activation_gelu", "name": "gelu"},
    {"type": "expression", "name": "gate", "formula": "x0 * x1", "inputs": ["gelu", "last"]},
    conv("top", 16, activation="tanh"),
    {"type": "global_avg_pooling"},
    {"type": "softmax"},
]


def test_writers_of_errors_take_their_readers_sums():
    found = checked_fusions(EVEN, device_for("cpu"))
    assert {name for name, (_, is_given) in found.items() if is_given} == {
        "gd_stem",
        "gd_last",
        "gd_wide",
        "gd_top",
    }
    assert found["norm"] == found["drop"] == (True, False)


def test_a_result_overwrites_a_buffer_that_is_no_longer_needed():
    for layers, name, is_even in ((EVEN, "gd_norm", True), (block(), "gd_before", False)):
        unit = trained(run_of(layers, keep="needed"), device_for("cpu"))[name]
        assert (unit.err_input.offset == unit.err_output.offset) == is_even


@pytest.mark.full
def test_a_gpu_fuses_formulas():
    assert set(checked_fusions(block(), device_for("gpu"))) == {"last", "gd_scale", "gd_squeeze"}


@pytest.mark.parametrize(
    "last_waiting",
    ["depthwise", *(pytest.param(x, marks=pytest.mark.full) for x in ("expand", "before", "after"))],
)
def test_frozen_layers_and_their_cached_features(last_waiting):
    names = [layer["name"] for layer in block()[:-1]]
    waits = dict.fromkeys(names[: names.index(last_waiting) + 1], 2)
    assert checked_fusions(block(), device_for("cpu"), frozen_epochs=waits, epochs=3)


@pytest.mark.full
def test_frozen_layers_pass_errors_on():
    layers = [layer | {"frozen": layer.get("name") in ("before", "depthwise", "after")} for layer in block()]
    assert "gd_after" in checked_fusions(layers, device_for("cpu"))


def test_what_is_linked_or_listed_does_not_vanish():
    run = run_of(block(), keep=["last"])
    run.link_after_step(Watcher(run, name="watcher").link_attrs(run["before"], ("watched", "output")))
    found = fusions(trained(run, device_for("cpu")))
    assert not {"before", "last"} & set(found) and run["watcher"].seen.any() and run["last"].output.mem.any()
    with pytest.raises(ConfigError, match="was not kept"):
        np.array(run["gd_after"].err_input)


def test_a_run_goes_on_to_the_bit(tmp_path):
    device = device_for("cpu")
    uninterrupted, first = (trained(run_of(block(), keep="needed", epochs=n), device) for n in (2, 1))
    save_snapshot(first, tmp_path / "first.safetensors")
    for second in (run_of(block(), keep="needed"), copy.deepcopy(first), first):
        second.decision.max_epochs = 2
        second.initialize(device=device)
        resume(second, tmp_path / "first.safetensors", device=device)
        second.run()
        np.testing.assert_equal(second.net.state_dict(), uninterrupted.net.state_dict())
        assert fusions(second) == fusions(uninterrupted)


@pytest.mark.parametrize("training", [False, pytest.param(True, marks=pytest.mark.full)])
def test_a_net_on_its_own(rng, training):
    """Outside training batch norm is folded, and the convolution before it takes the residual sum."""
    net, x = Net.from_layers(block()[:-1], (6, 6, 2)), rng.standard_normal((3, 6, 6, 2), np.float32)
    device, launchers = device_for("cpu"), set()
    device.on_launch = lambda kernel, event: launchers.add(kernel.owner)
    assert_close(*(net.run(x, device=each, training=training) for each in (device, "numpy")))
    assert "project" in launchers and ("sum" in launchers) == training


@pytest.mark.parametrize("activation", [pytest.param("linear", marks=pytest.mark.full), "relu"])
def test_the_later_of_two_convolutions_adds_the_other(activation):
    total = {"type": "add", "name": "sum", "inputs": ["first", "second"], "activation": activation}
    layers = [
        conv("stem", WIDE),
        conv("first", WIDE),
        conv("second", WIDE, inputs=["stem"]),
        total,
        {"type": "softmax"},
    ]
    assert checked_fusions(layers, device_for("cpu")) == {"sum": (True, False)}


@pytest.mark.kernels
@pytest.mark.parametrize(
    "layers",
    [block()[1:5], block(sliding=2)[1:5], [*EVEN[:2], *EVEN[-3:-1]]],
    ids=["block", "strided", "sums"],
)
def test_kernels(layers):
    """Three samples in batches of two, so one is spare."""
    arrays = {key: x for key, x in images(train=3, test=0).items() if "train" in key}
    loader = {"validation_ratio": 0, "minibatch_size": 2}
    layers = [*layers, {"type": "softmax"}]
    runs = [
        trained(new_run(layers, 1, arrays, loader, keep="needed"), device_for(x)) for x in ("cpu", "numpy")
    ]
    assert len(fusions(runs[0])) > 1
    assert_alike(*runs)
