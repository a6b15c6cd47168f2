"""Whole runs: results, best weights, stopping, and the places where users' units go."""

import hashlib
import json
import pickle

import numpy as np
import pytest

from tests.support import assert_close, device_for
from tests.training.nets import MLP, Probe, blobs, results_of, trained, workflow_of
from veles_lite.config import root
from veles_lite.error import ConfigError, GraphError, LoaderError
from veles_lite.loader import TEST, TRAIN, VALID
from veles_lite.znicz.evaluator import DivergenceError
from veles_lite.znicz.standard_workflow import StandardWorkflow

NUMPY = device_for("numpy")


def parameters(workflow):
    return [np.array(array) for unit in workflow.forwards for array in (unit.weights, unit.bias) if array]


def mlp_score(weights, x, y):
    w1, b1, w2, b2 = weights
    logits = 1.7159 * np.tanh(0.6666 * (x @ w1.T + b1)) @ w2.T + b2
    losses = np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(y)), y]
    return losses.mean(), (logits.argmax(axis=1) == y).mean()


def test_results_describe_the_run(device, tmp_path):
    arrays = blobs(noise=0.5)
    workflow = trained(workflow_of(arrays=arrays, epochs=3, result_file=tmp_path / "r.json"), device)
    results = json.loads((tmp_path / "r.json").read_text())
    assert (results["backend"], results["device"]) == (device.backend, device.name)
    assert results["classes"] == ["0", "1", "2"]
    assert results["samples"] == {"train": 40, "validation": 12, "test": 11}
    assert [epoch["epoch"] for epoch in results["epochs"]] == [1, 2, 3]
    last = results["epochs"][-1]
    expected = mlp_score(parameters(workflow), arrays["x_valid"], arrays["y_valid"])
    assert (last["validation_loss"], last["validation_accuracy"]) == pytest.approx(expected, rel=1e-4)
    assert last["train_loss"] == pytest.approx(np.dot(workflow.evaluator.step_losses[-3:], [16, 16, 8]) / 40)
    assert results["test_accuracy"] > 0.9
    assert results["weights_sha256"] == hashlib.sha256(b"".join(map(bytes, parameters(workflow)))).hexdigest()
    assert results_of(trained(workflow_of(arrays=arrays, epochs=3), device)) == results_of(workflow)
    assert_close(
        workflow.evaluator.step_losses,
        trained(workflow_of(MLP, arrays, 3), NUMPY).evaluator.step_losses,
        1e-4,
    )


@pytest.mark.parametrize("best_by", ["accuracy", "loss"])
def test_early_stop_scores_the_test_set_once_with_the_best_weights(device, best_by):
    arrays = blobs(noise=3)
    workflow = workflow_of(
        arrays=arrays, epochs=50, decision_config={"fail_iterations": 2, "best_by": best_by}
    )
    loader = workflow.loader
    probe = workflow.link_after_step(Probe(workflow, lambda: (loader.minibatch_class, parameters(workflow))))
    results = trained(workflow, device).gather_results()
    ranks = [
        (-epoch["validation_accuracy"] if best_by == "accuracy" else 0, epoch["validation_loss"])
        for epoch in results["epochs"]
    ]
    best = ranks.index(min(ranks))
    assert results["best_epoch"] == best + 1 == len(ranks) - 3
    assert [part for part, _ in probe.seen] == [TRAIN, TRAIN, TRAIN, VALID] * len(ranks) + [TEST]
    best_weights, last_weights = probe.seen[4 * best + 3][1], probe.seen[-2][1]
    expected = mlp_score(best_weights, arrays["x_test"], arrays["y_test"])
    assert (results["test_loss"], results["test_accuracy"]) == pytest.approx(expected, rel=1e-4)
    assert workflow.decision.scores[TEST].confusion_matrix.sum(axis=1).tolist() == [4, 4, 3]
    assert all(map(np.array_equal, parameters(workflow), last_weights))
    workflow.best_weights.restore()
    assert all(map(np.array_equal, parameters(workflow), best_weights))


def test_without_validation_the_last_weights_are_the_best():
    arrays = blobs(valid=0)
    workflow = trained(workflow_of(arrays=arrays), NUMPY)
    results = workflow.gather_results()
    assert workflow.updater.update_count == 6
    assert (results["best_epoch"], results["epochs"][0]["validation_loss"]) == (2, None)
    expected, _ = mlp_score(parameters(workflow), arrays["x_test"], arrays["y_test"])
    assert results["test_loss"] == pytest.approx(expected, rel=1e-4)


def test_without_validation_the_training_loss_stands_in_for_a_metric():
    config = {"best_by": "macro_f1", "fail_iterations": 1}
    workflow = trained(workflow_of(arrays=blobs(valid=0, noise=3), epochs=99, decision_config=config), NUMPY)
    results = workflow.gather_results()
    losses = [epoch["train_loss"] for epoch in results["epochs"]]
    assert results["stopped_by"] == "fail_iterations"
    assert results["best_epoch"] == len(losses) == np.argmin(losses) + 3


def test_without_a_test_set():
    workflow = trained(workflow_of(arrays=blobs(test=0)), NUMPY)
    assert workflow.gather_results()["test_accuracy"] is None
    with pytest.raises(LoaderError, match="no test samples"):
        workflow.evaluate()


def test_a_unit_can_end_training():
    workflow = workflow_of(epochs=9)
    complete = workflow.decision.complete
    workflow.link_after_step(
        Probe(workflow, lambda: workflow.decision.history and complete.__ilshift__(True))
    )
    results = trained(workflow, NUMPY).gather_results()
    assert len(results["epochs"]) == 1 and results["test_loss"] > 0


def test_units_before_the_update_see_and_change_the_gradients(device):
    workflow, order = workflow_of(epochs=1), []

    def silence():
        order.append("first")
        for gd in workflow.gds:
            assert np.any(gd.gradient_weights)
            gd.gradient_weights.assign(0)

    workflow.link_before_update(Probe(workflow, silence))
    workflow.link_before_update(Probe(workflow, lambda: order.append("second"), name="a"))
    workflow.initialize(device=device)
    before = np.array(workflow.forwards[0].weights)
    workflow.run()
    assert order == ["first", "second"] * 3
    assert np.array_equal(workflow.forwards[0].weights, before)


@pytest.mark.parametrize("first", ["link_before_update", "link_after_step"])
@pytest.mark.parametrize("second", ["link_before_update", "link_after_step"])
@pytest.mark.parametrize("layers", [MLP, lambda loader: MLP], ids=["list", "function"])
def test_linking_a_unit_into_the_loop_twice_is_refused(first, second, layers):
    workflow = workflow_of(layers, epochs=1)
    probe = getattr(workflow, first)(Probe(workflow, list))
    with pytest.raises(GraphError, match="in the loop already"):
        getattr(workflow, second)(probe)
    trained(workflow, NUMPY)
    assert len(probe.seen) == (3 if first == "link_before_update" else workflow.loader.run_calls)


def test_layers_may_be_a_function_of_the_loader(monkeypatch):
    workflow = workflow_of(
        lambda loader: [{"type": "all2all", "output_sample_shape": loader.sample_shape}, MLP]
    )
    probe, loads = workflow.link_after_step(Probe(workflow, list)), []
    load = workflow.loader.load_data
    monkeypatch.setattr(workflow.loader, "load_data", lambda: loads.append(load()))
    trained(workflow, NUMPY)
    assert [unit.output.shape for unit in workflow.forwards] == [(16, 6), (16, 8), (16, 3)]
    assert (len(loads), len(probe.seen)) == (1, 9)


def test_the_link_methods_serve_a_workflow_written_for_znicz():
    class Ported(StandardWorkflow):
        def create_workflow(self):
            self.link_repeater(self.start_point)
            self.link_loader(self.repeater)
            self.link_forwards(("input", "minibatch_data"), self.loader)
            self.link_evaluator(self.forwards[-1])
            last = self.link_lr_adjuster(self.link_gds(self.link_decision(self.evaluator)))
            self.link_loop(last)
            self.link_end_point(last)

    assert results_of(trained(workflow_of(cls=Ported), NUMPY)) == results_of(trained(workflow_of(), NUMPY))


def test_config_nodes_and_keywords_of_initialize():
    root.mine.update({"gd": {"learning_rate": 5, "optimizer": "adam"}})
    workflow = workflow_of(gd_config=root.mine.gd, evaluator_config=root.mine.unset)
    workflow.initialize(device=NUMPY, learning_rate=0.5)
    assert [(gd.learning_rate, gd.optimizer) for gd in workflow.gds] == [(0.5, "adam")] * 2


def test_regression_reports_the_loss_in_the_targets_units(device):
    arrays = blobs()
    arrays |= {f"y_{part}": 100 * arrays[f"x_{part}"][:, :2] + 7 for part in ("train", "valid", "test")}
    workflow = workflow_of(
        [{"type": "all2all"}], arrays, 15, loader={"target_normalization_type": "standard"}
    )
    results = trained(workflow, device).gather_results()
    layer = workflow.forwards[0]
    output = workflow.loader.target_normalizer.denormalize(
        arrays["x_valid"] @ layer.weights.mem.T + layer.bias.mem
    )
    losses = [epoch["validation_loss"] for epoch in results["epochs"]]
    assert losses[-1] == pytest.approx(((output - arrays["y_valid"]) ** 2).mean(), rel=1e-3)
    assert losses[-1] < losses[0] / 10 and results["test_accuracy"] is None


def test_nan_loss_stops_a_long_epoch_early(device):
    arrays = blobs(train=4000)
    workflow = workflow_of(arrays=arrays, batch=4, gd_config={"learning_rate": 1e30, "weights_decay": 1})
    with np.errstate(all="ignore"), pytest.raises(DivergenceError, match="Lower learning_rate"):
        trained(workflow, device)
    assert workflow.loader.run_calls <= 128


def test_a_pickled_workflow_keeps_its_net_and_history():
    workflow = trained(workflow_of(lr_adjuster_config={"lr_policy_name": "cosine"}), NUMPY)
    copy = pickle.loads(pickle.dumps(workflow))
    copy.initialize(device=NUMPY)
    assert copy.evaluate() == workflow.decision.scores[TEST]
    assert results_of(copy) == results_of(workflow)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss_function": "softmx"}, "Did you mean 'softmax'"),
        ({"loss_function": "mse"}, "'softmax_2' is a softmax layer"),
        ({"loss_function": "softmax", "layers": MLP[:1]}, "needs a last layer of the type 'softmax'"),
        ({"loss_function": "mse", "layers": MLP[:1], "loader": {"targets": "labels"}}, "needs a loader with"),
        ({"gd_config": {"lerning_rate": 1}}, "gd_config .* Did you mean 'learning_rate'"),
        ({"gd_config": {"clip_norm": 1}}, "belongs in updater_config"),
        ({"decision_config": {"max_epoch": 1}}, "Did you mean 'max_epochs'"),
        ({"epochs": "5"}, "'max_epochs' of .* whole number"),
        ({"epochs": None, "lr_adjuster_config": {"lr_policy_name": "cosine"}}, "needs the length of the run"),
        ({"updater_config": [1]}, "updater_config must be a dict"),
    ],
)
def test_mistakes_are_named(settings, message):
    with pytest.raises(ConfigError, match=message):
        workflow_of(**settings).initialize(device=NUMPY)
