"""Layer lists: how they are read, the graphs that they give, and their mistakes."""

import json

import numpy as np
import pytest
from zope.interface import implementer

from tests.support import assert_close, device_for
from tests.training.nets import MLP, Probe, blobs, state_of, trained, workflow_of
from veles_lite.accelerated_units import INumpyUnit
from veles_lite.config import root
from veles_lite.error import GraphError, UserError
from veles_lite.loader import TRAIN, VALID
from veles_lite.net import Net, registry
from veles_lite.net.layer_list import resolve_layers
from veles_lite.znicz.nn_units import Forward

NUMPY = device_for("numpy")
SOFTMAX = {"type": "softmax"}


def dense(name, size=6, **keys):
    return {"type": "all2all_tanh", "name": name, "output_sample_shape": size, **keys}


def test_lists_are_flattened_named_ordered_and_sorted_into_arrows():
    first = {"type": "add", "name": "sum", "inputs": ["late", "input"]}
    late = dense("late", np.int64(6), inputs="input", learning_rate=0.5) | {"<-": {"learning_rate": 9}}
    workflow = workflow_of([[first, [late]], SOFTMAX | {"inputs": ["sum"]}], gd_config={"learning_rate": 0.1})
    workflow.initialize(device=NUMPY)
    layers = json.loads(json.dumps(workflow.layers))
    assert [(layer["name"], layer["inputs"], layer["->"], layer["<-"]) for layer in layers] == [
        ("late", ["input"], {"output_sample_shape": 6}, {"learning_rate": 0.5}),
        ("sum", ["late", "input"], {}, {}),
        ("softmax_3", ["sum"], {"output_sample_shape": 3}, {}),
    ]
    assert resolve_layers(layers) == layers
    assert [gd.learning_rate for gd in workflow.gds] == [0.5, 0.1, 0.1]
    assert "->" not in late and "->" not in SOFTMAX


@pytest.mark.parametrize(
    "edit",
    [
        lambda layers: layers[0]["->"].update(output_sample_shape=4),
        lambda layers: layers.insert(0, dense("a")),
    ],
    ids=["setting", "layer"],
)
def test_editing_the_workflows_copy_of_its_layers_is_an_error(edit):
    workflow = workflow_of()
    edit(workflow.layers)
    with pytest.raises(UserError, match="is only a copy"):
        workflow.initialize(device=NUMPY)
    workflow[workflow.layers[0]["name"]].output_sample_shape = 5  # This is what the error advises.
    workflow.initialize(device=NUMPY)
    assert [unit.output.shape for unit in workflow.forwards] == [(16, 5), (16, 3)]


def test_a_stored_list_gives_the_forward_pass_without_a_loader():
    arrays = blobs()
    source = trained(workflow_of(arrays=arrays, epochs=1), NUMPY)
    net = Net.from_layers(source.layers, (6,))
    net.load_state_dict(source.net.state_dict())
    assert_close(net.run(arrays["x_test"], device=NUMPY), source.forwards[-1].output[:11])


def test_gradients_add_up_where_values_are_used_more_than_once():
    root.common.engine.precision_type = "double"
    layers = [
        dense("a"),
        dense("b"),
        {"type": "add", "name": "c", "inputs": ["a", "b", "a", "input"]},
        {"type": "concat", "inputs": ["c", "a", "b"]},
        SOFTMAX,
    ]
    workflow = workflow_of(layers, blobs(train=9, valid=0, test=0), 1, gd_config={"learning_rate": 0})
    trained(workflow, NUMPY)
    gradient, weights = np.array(workflow["gd_a"].gradient_weights), np.array(workflow["a"].weights)
    direction = np.random.default_rng(0).standard_normal(weights.shape)
    for sign in (1, -1):
        workflow["a"].weights.assign(weights + sign * 1e-6 * direction)
        workflow.decision.max_epochs += 1
        workflow.run()
    _, above, below = workflow.evaluator.step_losses
    assert (above - below) / 2e-6 == pytest.approx((gradient * direction).sum(), rel=1e-6)


def test_frozen_layers_stay_and_cost_no_gradient_work(device):
    layers = [
        dense("body", frozen=True),
        {"type": "batch_norm", "name": "bn", "frozen": True},
        {"type": "add", "name": "sum", "inputs": ["bn", "body"]},
        dense("learns"),
        dense("passes", frozen=True),
        SOFTMAX | {"name": "head"},
    ]
    workflow = workflow_of(layers, gd_config={"weights_decay": 0.1}, lr_adjuster_config={"warmup_steps": 2})
    workflow.initialize(device=device)
    before = state_of(workflow)
    workflow.run()
    after, names = state_of(workflow), [layer["name"] for layer in layers]
    changed = [n for n in names if not all(map(np.array_equal, before[n].values(), after[n].values()))]
    assert changed == ["learns", "head"]
    assert [(gd.name, bool(gd.gradient_weights), bool(gd.err_input)) for gd in workflow.gds] == [
        ("gd_learns", True, False),
        ("gd_passes", False, True),
        ("gd_head", True, True),
    ]
    assert "err_sum_body" not in after


def test_a_net_with_nothing_to_learn_still_runs(device):
    workflow = trained(workflow_of([layer | {"frozen": True} for layer in MLP]), device)
    first, second = workflow.decision.history
    assert not workflow.gds and first["validation_loss"] == second["validation_loss"]


def test_one_sample_over_a_minibatch_counts_once_and_spare_rows_touch_nothing(device):
    layers = [dense("a", include_bias=False), {"type": "batch_norm", "name": "bn"}, SOFTMAX]
    arrays, runs = blobs(train=65, valid=65), []
    for filler in (0, 1e3):
        workflow = workflow_of(layers, arrays, 1, 64)
        loader = workflow.loader

        def fill(loader=loader, filler=filler):
            loader.minibatch_data.map_write()
            loader.minibatch_data[loader.minibatch_size :] = filler

        workflow["a"].unlink_before().link_from(Probe(workflow, fill, name="fill").link_from(loader))
        states = workflow.link_after_step(Probe(workflow, workflow["bn"].get_state)).seen
        runs.append(trained(workflow, device))
        assert np.any(states[0]["running_mean"])
        # Training takes 33 and 32 samples, and validation 64 and 1, which leave the statistics alone.
        means = [state["running_mean"] for state in states]
        assert [np.array_equal(mean, means[1]) for mean in means[:4]] == [False, True, True, True]
        assert not np.array_equal(states[0]["weights"], states[1]["weights"])
    clean, filled = (run.decision for run in runs)
    assert clean.scores == filled.scores
    assert clean.get_metric_values()["weights_sha256"] == filled.get_metric_values()["weights_sha256"]
    for part in (TRAIN, VALID):
        assert clean.scores[part].confusion_matrix.sum(axis=1).tolist() == [22, 22, 21]
    assert clean.scores[TRAIN].loss == pytest.approx(np.dot(runs[0].evaluator.step_losses, [33, 32]) / 65)


def test_a_layer_without_a_gradient_unit_may_only_precede_all_learning(monkeypatch):
    monkeypatch.setattr(registry, "_forwards", dict(registry._forwards))

    @implementer(INumpyUnit)
    class Sign(Forward):
        MAPPING = "sign"

        def initialize(self, device=None, **kwargs):
            super().initialize(device=device, **kwargs)
            self.allocate("output", self.input.shape, self.input.dtype)

        def numpy_run(self):
            self.output.assign(np.sign(self.input.mem))

    assert len(trained(workflow_of([{"type": "sign"}, MLP]), NUMPY).decision.history) == 2
    with pytest.raises(GraphError, match="'sign_2' has no gradient unit"):
        workflow_of([dense("a"), {"type": "sign"}, SOFTMAX]).initialize(device=NUMPY)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([dense("a", inputs=["b"]), dense("b")], "cycle: 'a' > 'b' > 'a'"),
        ([dense("a", inputs=["a"])], "cycle: 'a' > 'a'"),
        ([dense("first"), dense("b", inputs=["frist"])], "'b' takes the input 'frist'.*Did you mean 'first'"),
        (
            [dense("a"), dense("b", 5), {"type": "add", "inputs": ["a", "b"]}],
            r"'a' gives \(16, 6\).*'b' gives",
        ),
        ([dense("a"), dense("b", inputs=["input"])], "No layer takes the output of 'a'"),
        ([dense("a"), dense("b", inputs=["a", "input"])], "'b' takes one input"),
        ([dense("a"), {"type": "add"}], "'add_2' joins two inputs or more"),
        ([dense("a"), dense("a")], "Two layers are called 'a'"),
        ([dense("input")], "cannot be called 'input'"),
        ([dense("decision")], "cannot be called 'decision'"),
        ([dense("a", inputs=[0])], "list of layer names"),
        ([dense("a", frozen="no")], "True or False"),
        ([dense("a"), {"type": "deconv", "tied_to": "A"}], "is tied to 'A'"),
        ([dense("a"), {"type": "dropout", "tied_to": "a"}], "cannot be tied"),
        ([{"type": "conv_rleu"}], "Layer 1: .*Did you mean 'conv_relu'"),
        ([{"name": "a"}], 'Layer 1 needs a "type"'),
        (["softmax"], "list of dicts"),
        ([dense("a", lerning_rate=1)], "'a' takes no keyword 'lerning_rate'. Did you mean 'learning_rate'"),
        ([dense("a", input="input")], "Did you mean 'inputs'"),
        ([dense("a") | {"->": {"learning_rate": 1}}], 'belongs under "<-"'),
        ([dense("a") | {"<-": {"frozen": True}}], 'belongs beside "type"'),
        ([{"type": "conv", "->": {"n_kernel": 1}}], "'conv_1' takes no 'n_kernel'.*Did you mean 'n_kernels'"),
        ([{"type": "all2all"}], "'all2all_1' demands 'output_sample_shape'"),
        ([{"type": "max_pooling"}], "'max_pooling_1'.*'kx'"),
    ],
)
def test_mistakes_name_the_layers(layers, message):
    with pytest.raises(UserError, match=message):
        workflow_of([layers, SOFTMAX]).initialize(device=NUMPY)
