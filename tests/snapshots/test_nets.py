"""Training a `Net`, what a snapshot knows of the live units, and starting from stored weights."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from tests.snapshots.support import LAYERS, AtStep, forge, images, new_run, opened, outcome, trained
from tests.support import assert_close, device_for
from veles_lite import import_model, load_model, prng, save_model
from veles_lite.error import UserError
from veles_lite.net import Net
from veles_lite.pretrained import load_pretrained
from veles_lite.runs import Run
from veles_lite.snapshots import SnapshotError, resume, save_snapshot
from veles_lite.znicz.blocks import residual_block

NUMPY, SHAPE, X_TEST = device_for("numpy"), (6, 6, 2), images()["x_test"]
CONV, NORM, HEAD = LAYERS[0], {"type": "batch_norm", "name": "bn"}, LAYERS[-1]
LOGITS = {"type": "all2all", "name": "head", "output_sample_shape": 3}
SWISH = {
    "type": "expression",
    "name": "swish",
    "formula": "x * sigmoid(beta * x)",
    "parameters": {"beta": 1.0},
}


def loss_of(probabilities):
    return -np.log(probabilities[np.arange(10), np.arange(40, 50) % 3]).mean()


def exported(path):
    return onnxruntime.InferenceSession(path).run(None, {"samples": X_TEST.astype(np.float32)})[0]


def test_a_net_trains_as_its_list_does_and_is_left_as_it_was():
    net = Net.from_layers(LAYERS, SHAPE)
    before = net.state_dict()
    assert outcome(trained(new_run(net))) == outcome(trained(new_run()))
    assert outcome(trained(new_run(lambda loader: net))) == outcome(trained(new_run()))
    np.testing.assert_equal(net.state_dict(), before)


def test_logits_are_enough_for_the_softmax_loss(device, tmp_path):
    workflow = trained(new_run(Net.from_layers([CONV, LOGITS], SHAPE)), device)
    assert outcome(workflow) == outcome(trained(new_run([CONV, HEAD]), device))
    logits = workflow.net.run(X_TEST / 255, device="numpy")
    probabilities = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    for name in ("net.safetensors", "net.onnx"):
        save_model(workflow, tmp_path / name)
    assert_close(import_model(tmp_path / "net.safetensors").run(X_TEST / 255, device="numpy"), logits)
    assert_close(load_model(workflow, device="numpy").predict(X_TEST), probabilities)
    assert_close(exported(tmp_path / "net.onnx"), probabilities)


def test_a_new_head_on_a_frozen_body_for_other_data():
    source, arrays = trained(new_run([CONV, NORM, HEAD])).net, images()
    two = {key: value == "ant" if key[0] == "y" else value for key, value in arrays.items()}
    with pytest.raises(UserError, match=r"gives 3 values, and the data needs 2.*with_new_head"):
        trained(new_run(source, arrays=two))
    net = source.frozen("*").with_new_head()
    before, after = source.state_dict(), trained(new_run(net, arrays=two)).net.state_dict()
    assert [key for key in before if not np.array_equal(before[key], after[key])] == [
        "head/weights",
        "head/bias",
    ]
    assert after["head/bias"].shape == (2,) and after["head/bias"].all()
    numbers = {key: np.arange(len(value)) / 7 if key[0] == "y" else value for key, value in arrays.items()}
    assert trained(new_run(net, 1, numbers, loss_function="mse")).net["head"].output.shape == (None, 1)
    with pytest.raises(UserError, match="must have the shape") as caught:
        trained(new_run(source, arrays=images(shape=(9, 6, 2))))
    assert "(6, 6, 2), the data's (9, 6, 2)" in caught.value.__notes__[0]


def test_a_net_of_sequences_is_never_fed_images(path):
    net, arrays = Net.from_layers([NORM, HEAD], (6, 4), layout="NTC"), images(shape=(6, 4))
    with pytest.raises(UserError, match="Set layout='NTC'"):
        trained(new_run(net, 1, arrays))
    workflow = trained(new_run(net, 1, arrays, {"pipeline": [{"type": "view", "shape": (6, 4)}]}))
    save_snapshot(workflow, path)
    assert import_model(path)["bn"].parameters["weights"] == (4,)
    probabilities = load_model(path, device="numpy").predict(arrays["x_test"])
    assert loss_of(probabilities) == pytest.approx(workflow.evaluate().loss, 1e-4)


def test_a_net_resumes_to_the_bit(path):
    net = Net.from_layers([CONV, NORM, SWISH, LOGITS], SHAPE)
    straight = new_run(net)
    AtStep(straight, lambda step: step == 6 and save_snapshot(straight, path))
    resumed = new_run(net)
    expected = outcome(trained(straight))
    resume(resumed, path, device=NUMPY)
    resumed.run()
    assert outcome(resumed) == expected


@pytest.mark.parametrize("backend", ["numpy", "ocl"])
def test_a_learned_swish_trains_resumes_predicts_without_its_file_and_exports(cli, backend):
    Path("swish.py").write_text(Path("listed.py").read_text().replace(str(LAYERS), str([CONV, SWISH, HEAD])))
    straight = cli("swish.py", "-a", backend, "--out", "straight").results
    cli("swish.py", "-a", backend, "--out", "run", "--epochs", 1)
    resumed = cli("swish.py", "-a", backend, "-w", "run", "--epochs", 3).results
    assert resumed["weights_sha256"] == straight["weights_sha256"]
    Path("swish.py").unlink()
    betas = import_model("run").state_dict()["swish/beta"]
    assert len(set(betas)) == 4 and 1 not in betas
    np.save("test.npy", X_TEST)
    assert cli("predict", "run", "test.npy", "-a", backend, "-o", "p.npy").code == 0
    assert loss_of(np.load("p.npy")) == pytest.approx(straight["test_loss"], 1e-3)
    assert cli("export", "run", "net.onnx").code == 0
    assert_close(exported("net.onnx"), np.load("p.npy"))


@pytest.mark.parametrize("formula", ["x; #error", "x) + (1", "__import__('os')", ["x"]])
def test_a_stored_formula_is_checked_as_a_typed_one(path, formula):
    save_model(Net.from_layers([SWISH], (3,)), path)
    forge(path, lambda document, _: document["net"]["layers"][0]["settings"].update(formula=formula))
    with pytest.raises(SnapshotError, match="formula of Expression 'swish'"):
        load_model(path, device="numpy")


@pytest.mark.parametrize(
    ("layer", "attribute", "value", "when"),
    [
        (NORM, "epsilon", 1.0, "before"),
        (NORM, "epsilon", 1.0, "during"),
        (CONV | {"name": "bn"}, "sliding", (2, 2), "before"),
        ({"type": "norm", "name": "bn"}, "alpha", 2.0, "during"),
        ({"type": "avg_pooling", "name": "bn", "kx": 2, "ky": 2}, "divisor_override", 1, "before"),
    ],
)
def test_a_setting_assigned_to_the_live_unit_is_the_one_stored(path, layer, attribute, value, when):
    def make():
        workflow = new_run([CONV, layer, HEAD], 1)
        if when == "before":
            setattr(workflow["bn"], attribute, value)
        AtStep(workflow, lambda step: setattr(workflow["bn"], attribute, value))
        return workflow

    save_snapshot(workflow := trained(make()), path)
    assert import_model(path)["bn"].settings[attribute] == value
    assert loss_of(load_model(path, device="numpy").predict(X_TEST)) == pytest.approx(
        workflow.evaluate().loss, 1e-4
    )
    resume(make(), path, device=NUMPY)


def test_a_run_keeps_and_stores_its_own_seed(path):
    prng.seed(1)
    expected, workflow = outcome(trained(new_run())), new_run()
    AtStep(workflow, lambda step: (prng.seed(2), step == 6 and save_snapshot(workflow, path)))
    assert outcome(trained(workflow)) == expected
    resume(resumed := new_run(), path, device=NUMPY)
    resumed.run()
    assert outcome(resumed) == expected


@pytest.mark.parametrize("frozen_first", [True, False])
def test_a_net_with_a_skip_connection_resumes_frozen_or_unfrozen(path, frozen_first):
    def make(frozen, epochs):
        body = [CONV, *residual_block("block", "conv", 4)]
        return new_run([*(layer | {"frozen": frozen} for layer in body), HEAD], epochs)

    save_snapshot(first := trained(make(frozen_first, 1)), path)
    resume(second := make(not frozen_first, 2), path, device=NUMPY)
    second.run()
    assert np.array_equal(second["conv"].weights, first["conv"].weights) != frozen_first
    assert len(second.decision.history) == 2


def test_version_1_required_the_sums_of_a_skip_connection(tmp_path):
    fixture = Path(__file__).with_name("version_1.safetensors")
    path = shutil.copy(fixture, tmp_path)
    forge(path, lambda document, _: document["units"].update(err_sum_conv={"required": True, "state": {}}))
    resume(
        workflow := new_run(**json.loads(fixture.with_suffix(".json").read_text())["settings"]),
        path,
        device=NUMPY,
    )
    assert workflow.updater.update_count == 5


VERSION_2 = Path(__file__).with_name("version_2.safetensors")


def test_version_2_opens_for_ever(tmp_path):
    """Never regenerate these fixtures: they stand for the files that an earlier release wrote."""
    expected = json.loads(VERSION_2.with_suffix(".json").read_text())
    assert opened(VERSION_2)[0]["format_version"] == "2"
    assert_close(load_model(VERSION_2, device="numpy").predict(X_TEST[:2]), expected["probabilities"], 1e-5)
    net = import_model(VERSION_2)
    assert net["bn"].frozen and net["drop"].settings == {"dropout_ratio": 0.2}
    resume(workflow := new_run(**expected["settings"]), shutil.copy(VERSION_2, tmp_path), device=NUMPY)
    workflow.run()
    assert_close([epoch["train_loss"] for epoch in workflow.decision.history], expected["train_losses"], 1e-4)


def test_a_net_of_built_in_layers_that_was_wired_by_hand_needs_no_workflow(cli, path):
    np.savez("digits.npz", x_train=images()["x_train"], y_train=np.arange(40) % 10)
    workflow = Run("mnist_by_hand", data="digits.npz", backend="numpy").prepare()
    workflow.run()
    save_snapshot(workflow, path)
    assert [node.type for node in import_model(path).nodes] == ["conv_relu", "max_pooling", "softmax"]
    loader = workflow["FileLoader"]
    samples = loader.raw_samples(loader.minibatch_indices[: (rows := loader.minibatch_size)])
    assert_close(load_model(path, device="numpy").predict(samples), workflow["head"].output[:rows])


def test_a_saved_model_is_small_is_no_run_and_replaces_none(cli):
    cli("listed.py", "--out", "run")
    save_model("run", "model.safetensors")
    save_model("run", "model.safetensors")
    assert not [name for name in opened("model.safetensors")[1] if "moment" in name]
    model, best = load_model("model.safetensors", device="numpy"), load_model("run", device="numpy")
    assert model.class_names == ["ant", "bee", "cow"]
    np.testing.assert_array_equal(model.predict(X_TEST), best.predict(X_TEST))
    assert "--start-from" in cli("listed.py", "-w", "model.safetensors").refusal()
    with pytest.raises(UserError, match="snapshot of a run"):
        save_model("run", "run/last.safetensors")


def test_our_own_snapshot_serves_as_pretrained_weights(cli):
    cli("listed.py", "--out", "run")
    stored = import_model("run").state_dict()
    for source in ("run", "run/best.safetensors"):
        workflow = new_run([LAYERS[0] | {"name": "stem"}, *LAYERS[1:]])
        workflow.initialize(device=NUMPY)
        load_pretrained(workflow, source, names={"stem": "conv"}, skip="head")
        state = {key.replace("stem", "conv"): value for key, value in workflow.net.state_dict().items()}
        assert [key for key in state if not np.array_equal(state[key], stored[key])] == [
            "head/weights",
            "head/bias",
        ]
    other = new_run([*residual_block("block", "input", 2), HEAD])
    other.initialize(device=NUMPY)
    with pytest.raises(UserError, match="architecture differs") as caught:
        load_pretrained(other, "run")
    assert "skip" not in str(caught.value)


@pytest.mark.parametrize(
    ("arrays", "reason"),
    [
        (images(train=30), None),
        (images(shape=(9, 6, 2)), "its 'weights' has the shape (3, 36) there and (3, 60) here"),
        (
            {k: np.char.upper(v) if k[0] == "y" else v for k, v in images().items()},
            "trained on other classes",
        ),
    ],
)
def test_a_run_starts_from_the_weights_that_fit(cli, arrays, reason):
    cli("listed.py", "--out", "first")
    np.savez("other.npz", **arrays)
    words = ("listed.py", "--data", "other.npz", "--start-from", "first", "-r", 5, "root.job.rate=0")
    second = cli(*words, "--out", "second", "--epochs", 1)
    assert len(second.results["epochs"]) == 1 and f"in {2 if reason else 3} of 3 layers" in second.err
    assert ("starts afresh" in second.err) == bool(reason) and (reason or "") in second.err
    before, after = import_model("first").state_dict(), import_model("second").state_dict()
    same = [key for key in before if "running" not in key and np.array_equal(before[key], after[key])]
    assert len(same) == (4 if reason else 6)
    assert "Starting from" not in (resumed := cli(*words, "-w", "second", "--epochs", 2)).err
    assert len(resumed.results["epochs"]) == 2


def test_a_start_that_gives_nothing_is_refused(cli):
    cli("wired.py", "--out", "wired")
    assert "No layer of" in cli("listed.py", "--start-from", "wired").refusal()
    assert "There is no snapshot" in cli("listed.py", "--start-from", "gone.safetensors").refusal()
    assert "in 2 of 2 layers" in cli("wired.py", "--start-from", "wired").err
