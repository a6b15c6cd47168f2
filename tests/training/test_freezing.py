"""Layers that are frozen for their first epochs, and the cache of their features."""

import copy
import logging
import math

import numpy as np
import pytest
import torch

from tests.support import assert_close, device_for
from tests.training.nets import Probe, blobs, results_of, state_of, trained, workflow_of
from veles_lite import load_model
from veles_lite.config import root
from veles_lite.dummy import DummyUnit
from veles_lite.error import ConfigError
from veles_lite.loader import Operation
from veles_lite.memory import Array
from veles_lite.net import Net, registry
from veles_lite.znicz.all2all import All2All
from veles_lite.znicz.training.feature_cache import FeatureCache

NUMPY = device_for("numpy")
LAYERS = [
    {"type": "all2all", "name": "stem", "output_sample_shape": 8, "include_bias": False},
    {"type": "batch_norm", "name": "norm", "activation": "relu"},
    {"type": "dropout", "name": "drop", "dropout_ratio": 0.3},
    {"type": "all2all_tanh", "name": "branch", "output_sample_shape": 8},
    {"type": "add", "name": "sum", "inputs": ["drop", "branch"]},
    {"type": "softmax", "name": "head"},
]
ADAMW = {"optimizer": "adamw", "learning_rate": 0.05, "weights_decay": 0.1}
RECIPE = {
    "gd_config": ADAMW,
    "updater_config": {"accumulate_steps": 2, "clip_norm": 0.5},
    "lr_adjuster_config": {"lr_policy_name": "cosine", "warmup_steps": 2},
}
#: The steps of an epoch on `blobs`, and those of the test.
TRAINING, VALIDATION, TESTING = 3, 1, 1


def fresh(layers=LAYERS, epochs=4, **settings):
    """Return a new workflow, and the list that will collect its state after each step."""
    workflow = workflow_of(layers, epochs=epochs, **RECIPE | settings)
    return workflow, workflow.link_after_step(Probe(workflow, lambda: state_of(workflow))).seen


def frozen(*names):
    return [layer | {"frozen": layer["name"] in names} for layer in LAYERS]


def test_a_frozen_body_costs_no_gradients_and_keeps_all_its_state(device):
    workflow, states = fresh(frozen_epochs=2)
    workflow.initialize(device=device)
    start = state_of(workflow)
    workflow.run()
    at_unfreezing, after = states[2 * (TRAINING + VALIDATION) - 1], states[-1]
    for name in ("stem", "norm", "drop", "branch"):
        np.testing.assert_equal(at_unfreezing[name], start[name])
        assert workflow[f"gd_{name}"].run_calls == 2 * TRAINING
    assert not any(value.any() for key, value in at_unfreezing["updater"].items() if key.startswith("stem/"))
    assert at_unfreezing["head"]["bias"].any() and after["norm"]["running_mean"].any()
    assert after["updater"]["adam_steps"] == {"head": 8, "stem": 4, "norm": 4, "branch": 4}
    assert workflow["err_sum_drop"].run_calls == workflow["drop"].step == 2 * TRAINING


@pytest.mark.parametrize("frozen_names", [("stem", "norm"), ("norm",)], ids=["first", "middle"])
def test_against_torch(frozen_names):
    root.common.engine.precision_type = "double"
    layers, arrays = [LAYERS[0], LAYERS[1], LAYERS[-1]], blobs(valid=0, test=0)
    recipe = RECIPE | {"updater_config": {"clip_norm": 0.05}, "frozen_epochs": dict.fromkeys(frozen_names, 3)}
    workflow = workflow_of(layers, arrays, epochs=9, batch=40, **recipe)
    workflow.initialize(device=NUMPY)
    nn = torch.nn
    modules = {"stem": nn.Linear(6, 8, False), "norm": nn.BatchNorm1d(8), "head": nn.Linear(8, 3)}
    groups = []
    for name, module in modules.items():
        for attribute, tensor in zip(("weights", "bias"), module.double().parameters(), strict=False):
            tensor.data = torch.tensor(getattr(workflow[name], attribute).mem)
            decay = 0.1 if attribute == "weights" else 0
            groups.append({"params": [tensor], "weight_decay": decay, "start": 3 * (name in frozen_names)})
    net = nn.Sequential(modules["stem"], modules["norm"], nn.ReLU(), modules["head"])
    optimizer = torch.optim.AdamW(groups)
    for step in range(9):
        for name in frozen_names:
            modules[name].train(step >= 3).requires_grad_(step >= 3)
        for group in optimizer.param_groups:
            own, length = step - group["start"], 9 - group["start"] - 2
            group["lr"] = 0.05 * ((own + 1) if own < 2 else 1 + math.cos(math.pi * (own - 2) / length)) / 2
        optimizer.zero_grad()
        logits = net(torch.tensor(arrays["x_train"]))
        nn.functional.cross_entropy(logits, torch.tensor(arrays["y_train"])).backward()
        nn.utils.clip_grad_norm_(net.parameters(), 0.05)
        optimizer.step()
    workflow.run()
    for name, module in modules.items():
        assert_close(workflow[name].weights.mem, module.weight.detach().numpy(), 1e-8)
    assert_close(workflow["norm"].running_var.mem, modules["norm"].running_var.numpy(), 1e-8)


def test_gradients_pass_through_a_frozen_layer_on_a_device(ocl_device):
    on_device, wanted = (trained(fresh(frozen_epochs={"[nb]*": 2})[0], each) for each in (ocl_device, NUMPY))
    assert_close(on_device.evaluator.step_losses, wanted.evaluator.step_losses, 1e-4)


@pytest.mark.parametrize("frozen_epochs", [3, {"*": 2, "stem": math.inf, "branch": 3, "head": 0}])
def test_resume_after_any_step(device, frozen_epochs):
    straight, states = fresh(frozen_epochs=frozen_epochs)
    expected = results_of(trained(straight, device))
    assert straight["feature_cache"].run_calls
    workflow, _ = fresh(frozen_epochs=frozen_epochs)
    workflow.initialize(device=device)
    for state in states:
        for unit in workflow:
            unit.set_state(state[unit.name])
        workflow.run()
        assert results_of(workflow) == expected


@pytest.mark.kernels
def test_rows_are_cached_by_sample_and_unused_ones_are_cleared(device):
    rows = np.arange(15, dtype=np.float32).reshape(3, 5)
    layer = DummyUnit(output=Array(rows.copy()))
    cache = FeatureCache(None, frozen_layers=[], cached_layers=[layer], samples=range(4, 7))
    cache.indices = Array(np.array([6, 4, -1], np.int32))
    cache.initialize(device=device)
    cache.run()
    cache.indices.assign([4, 6, -1])
    cache.reading <<= True
    cache.run()
    assert np.array_equal(layer.output.mem, [rows[1], rows[0], np.zeros(5)])


@pytest.mark.parametrize("streaming", [False, True])
def test_a_frozen_body_runs_once_and_the_results_are_the_same(device, streaming):
    settings = {"frozen_epochs": math.inf, "epochs": 3, "loader": {"streaming": streaming}}
    cached, plain = (trained(fresh(feature_cache_mb=mb, **settings)[0], device) for mb in (None, 0))
    assert cached["stem"].run_calls == TRAINING + VALIDATION + TESTING
    assert plain["stem"].run_calls == 3 * (TRAINING + VALIDATION) + TESTING
    assert [gd.name for gd in cached.gds] == ["gd_head"] and not cached["drop"].step
    assert_close(cached.evaluator.step_losses, plain.evaluator.step_losses, 1e-6)
    if device.backend == "ocl":  # NumPy's products round a sample by its row.
        assert results_of(cached) == results_of(plain)


def test_each_frozen_output_that_is_read_is_cached():
    """The net reads the last frozen layer, and a user's unit reads the first."""
    losses, seen = [], []
    for mb in (1, 0):
        workflow, _ = fresh(frozen_epochs={"stem": 9, "norm": 9, "drop": 9}, feature_cache_mb=mb)
        probe = workflow.link_after_step(Probe(workflow, None, name="reader"))
        probe.link_attrs(workflow["stem"], "output").look = lambda probe=probe: probe.output[:8].copy()
        losses.append(trained(workflow, NUMPY).evaluator.step_losses)
        seen.append(probe.seen)
        assert (workflow["stem"].run_calls < workflow["head"].run_calls) == bool(mb)
    assert_close(*losses, 1e-5)
    assert_close(*seen, 1e-5)


def test_dropout_that_is_only_marked_frozen_still_draws_and_is_not_cached():
    layers = frozen("stem", "norm", "drop", "branch")
    plain, cached = trained(fresh(layers)[0], NUMPY), trained(fresh(layers, feature_cache_mb=1)[0], NUMPY)
    assert plain["stem"].run_calls == cached["drop"].run_calls > cached["norm"].run_calls
    assert cached["drop"].step == 4 * TRAINING
    assert_close(cached.evaluator.step_losses, plain.evaluator.step_losses, 1e-5)


@pytest.mark.parametrize("overrides", [False, True])
def test_a_subclass_is_cached_unless_it_overrides_the_computation(monkeypatch, overrides):
    monkeypatch.setattr(registry, "_forwards", dict(registry._forwards))
    methods = {"numpy_run": lambda self: All2All.numpy_run(self)} if overrides else {}
    type("Mine", (All2All,), {"MAPPING": "mine", **methods})
    layers = [LAYERS[0] | {"type": "mine", "frozen": True}, LAYERS[-1]]
    workflow = trained(fresh(layers, feature_cache_mb=1)[0], NUMPY)
    assert (workflow["stem"].run_calls == workflow["head"].run_calls) == overrides


def test_a_net_caches_features_by_default_and_can_still_be_stored_and_copied():
    net = Net.from_layers(LAYERS, (6,)).frozen("stem", "norm")
    workflow = trained(workflow_of(net, epochs=3, arrays=blobs(test=0)), NUMPY)
    assert workflow["stem"].run_calls == TRAINING + VALIDATION and workflow["stem"].gate_skip
    samples = blobs()["x_test"]
    assert_close(load_model(workflow, device=NUMPY).predict(samples), workflow.net.run(samples, device=NUMPY))
    twin = copy.deepcopy(workflow)
    twin.initialize(device=NUMPY)
    for each in (workflow, twin):
        each.decision.max_epochs = 5
        each.run()
    assert results_of(twin) == results_of(workflow) and len(twin) == len(workflow)


class Noise(Operation):
    MAPPING = "_noise"

    def generate_code(self):
        return lambda batch, destination, context: batch + context.draws[:, :1, None, None]


@pytest.mark.parametrize("operation", ["random_horizontal_flip", Noise()], ids=["flip", "own"])
def test_augmented_samples_are_not_cached(operation):
    settings = {"arrays": blobs((3, 3, 1)), "loader": {"pipeline": [operation]}, "frozen_epochs": math.inf}
    workflow = trained(fresh(**settings)[0], NUMPY)
    assert workflow["stem"].run_calls == workflow["head"].run_calls


def test_weights_that_are_changed_from_outside_outdate_the_features():
    losses = []
    for mb in (1, 0):
        workflow, _ = fresh(frozen_epochs=math.inf, feature_cache_mb=mb)

        def meddle(workflow=workflow):
            if workflow.loader.epoch_number == 3:
                workflow["norm"].running_var.assign(4)

        workflow.link_after_step(Probe(workflow, meddle, name="meddler"))
        losses.append(trained(workflow, NUMPY).evaluator.step_losses)
    assert_close(*losses, 1e-5)


def test_features_past_the_limit_are_not_cached_and_the_log_says_so(caplog):
    caplog.set_level(logging.INFO, "veles_lite")
    workflow = trained(fresh(frozen_epochs=3, feature_cache_mb=52 * 8 * 4 / 2**20 * 0.99)[0], NUMPY)
    assert workflow["stem"].run_calls == workflow["head"].run_calls and "the limit is" in caplog.text


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"frozen_epochs": -1}, "whole number"),
        ({"frozen_epochs": {"stem": 1.5}}, "whole number"),
        ({"frozen_epochs": {"stam": 1}}, "'stem'"),
        ({"feature_cache_mb": "1 GB"}, "feature_cache_mb"),
    ],
)
def test_refusals(settings, words):
    with pytest.raises(ConfigError, match=words):
        fresh(**settings)[0].initialize(device=NUMPY)


def test_the_last_epoch_may_count_as_the_best():
    arrays = blobs()
    arrays["y_valid"] = (arrays["y_valid"] + 1) % 3  # Learning makes these ever less likely.
    chosen, last = (
        trained(workflow_of(arrays=arrays, epochs=4, decision_config={"best_by": by}), NUMPY)
        for by in ("loss", "last")
    )
    assert chosen.decision.best_epoch < last.decision.best_epoch == 4
    assert np.array_equal(last.best_weights.get_state()["softmax_2/bias"], last["softmax_2"].bias.mem)
