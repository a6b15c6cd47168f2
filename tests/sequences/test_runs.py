"""The tools around a run, on sequences that differ in length."""

import base64
import json
import urllib.request
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.model_selection import cross_val_score

from benchmarks.server import serving
from tests.cli.conftest import cli  # noqa: F401
from tests.seeing.helpers import page_in
from tests.sequences.rhythms import LAYERS, LSTM, rhythms, run_on, stacked, turned
from tests.serving.test_inference import client_of, infer
from tests.snapshots.support import AtStep, new_run, outcome, trained
from tests.support import assert_close, device_for
from veles_lite import load_model, prng
from veles_lite.error import UserError
from veles_lite.estimators import Classifier, Regressor
from veles_lite.snapshots import resume, save_snapshot

LISTS = rhythms()
ON_EACH_DEVICE = ["numpy", "cpu", pytest.param("gpu", marks=pytest.mark.full)]
TABLE = {"type": "embedding", "n_tokens": 7, "output_sample_shape": 2}
WORDS = LISTS | {name: [x[:, 1].astype(int) % 7 for x in LISTS[name]] for name in ("x_train", "x_test")}


@pytest.mark.parametrize("backend", ON_EACH_DEVICE)
@pytest.mark.parametrize("layout", ["NTC", pytest.param("NT", marks=pytest.mark.full)])
def test_resume_after_any_step(backend, layout, tmp_path):
    def run():
        arrays, layers = (LISTS, LAYERS) if layout == "NTC" else (WORDS, [TABLE, *LAYERS])
        return run_on(arrays, layers, gd_config={"optimizer": "adam"}, layout=layout)

    prng.seed(7)
    straight = run()
    AtStep(straight, lambda step: save_snapshot(straight, tmp_path / f"{step}.safetensors"))
    expected = outcome(trained(straight, device_for(backend))), straight.net.state_dict()
    files = sorted(tmp_path.iterdir())
    assert len(files) == 7
    for file in files:
        prng.seed(0)
        resume(workflow := run(), file, device=device_for(backend))
        workflow.run()
        np.testing.assert_equal((outcome(workflow), workflow.net.state_dict()), expected)


@pytest.mark.parametrize("backend", ON_EACH_DEVICE[1:])
@pytest.mark.parametrize(
    "settings", [{"keep": "needed"}, pytest.param({"frozen_epochs": 2}, marks=pytest.mark.full)]
)
def test_a_device_learns_what_numpy_does(backend, settings):
    def losses(backend):
        prng.seed(1)
        workflow = new_run(LAYERS, 3, LISTS, {"layout": "NTC", "pipeline": []}, **settings)
        return trained(workflow, device_for(backend)).evaluator.step_losses

    assert_close(np.float32(losses(backend)), np.float32(losses("numpy")))


def test_batch_norm_keeps_the_statistics_of_the_real_steps(device):
    layers = [{"type": "batch_norm"}, {"type": "global_avg_pooling"}, {"type": "softmax"}]
    whole = {"minibatch_size": 32, "validation_ratio": 0, "normalization_type": "none"}
    norm, expected = trained(run_on(LISTS, layers, 1, **whole), device).forwards[0], torch.nn.BatchNorm1d(2)
    expected(torch.tensor(np.concatenate(LISTS["x_train"])))
    assert_close(norm.running_mean.mem, expected.running_mean, 1e-6)
    assert_close(norm.running_var.mem, expected.running_var, 1e-5)


@pytest.fixture(scope="module")
def snapshot(tmp_path_factory):
    save_snapshot(
        trained(run_on(turned(LISTS), layout="NCT")), path := tmp_path_factory.mktemp("run") / "a.safetensors"
    )
    return path


@pytest.mark.parametrize("backend", ON_EACH_DEVICE)
def test_a_prediction_does_not_depend_on_its_neighbours(snapshot, backend):
    x, alone = turned(LISTS)["x_test"], load_model(snapshot, device="numpy", batch_size=1)
    expected = np.concatenate([alone.predict(each) for each in x])
    model = load_model(snapshot, device=device_for(backend), batch_size=3)
    assert len(np.unique(expected[:, 0])) == len(x)
    assert_close(model.predict(x), expected)
    assert_close(model.predict(turned(stacked(LISTS, steps=15))["x_test"]), expected)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (np.ones((2, 0)), "sample 1 of the input is empty"),
        (np.ones((2, 12)), "sample 1 of the input has the length 12, and the net takes at most 11"),
        (np.ones((3, 4)), "sample 1 of the input has 3 channels"),
        ([[1, np.nan, 1], [1, 1, 1]], "Step 1 of sample 1"),
    ],
)
def test_a_fault_in_what_is_predicted_is_named(snapshot, fault, message):
    with pytest.raises(UserError, match=f"(?i){message}"):
        load_model(snapshot, device="numpy").predict([np.ones((2, 5)), fault])


def test_an_unknown_token_is_named():
    model = load_model(trained(run_on(WORDS, [TABLE, *LSTM], 1, layout="NT")), device="numpy")
    with pytest.raises(UserError, match=r"index 7 in sample 2 "):
        model.predict([[1], [6, 0], [1, 7, 2]])


def test_serving(snapshot):
    x = turned(LISTS)["x_test"]
    expected = load_model(snapshot, device="numpy").predict(x)
    with serving(snapshot, "-a", "numpy") as server, client_of(server) as client:
        assert client.get_model_metadata("model")["inputs"][0]["shape"] == [-1, 2, -1]
        assert_close(infer(client, turned(stacked(LISTS))["x_test"]), expected)
        assert_close(infer(client, x[0][None], is_binary=False), expected[:1])
        body = json.dumps({"input": [each.tolist() for each in x]}).encode()
        with urllib.request.urlopen(f"http://127.0.0.1:{server.port}/predict", body) as reply:
            assert_close(np.float32(json.load(reply)["result"]), expected)


def test_estimators():
    arrays, settings = (
        rhythms(train=60),
        {"layout": "NTC", "epochs": 12, "device": "numpy", "random_state": 0},
    )
    assert cross_val_score(Classifier(**settings), arrays["x_train"], arrays["y_train"], cv=2).min() > 0.9
    x = stacked(arrays)["x_train"]
    means = np.nanmean(x[..., 1], 1)
    assert (
        Regressor(
            [{"type": "global_avg_pooling"}, {"type": "all2all"}],
            learning_rate=0.1,
            **settings | {"epochs": 60},
        )
        .fit(x, means)
        .score(x, means)
        > 0.99
    )


def drawings(outcome, section):
    assert outcome.code == 0, outcome.err
    (folder,) = Path("runs").iterdir()
    addresses = [image.attributes["src"].split(",") for image in page_in(folder)[section].all("img")]
    assert {kind for kind, _ in addresses} == {"data:image/svg+xml;base64"}
    return [base64.b64decode(content).decode() for _, content in addresses]


def new(cli, arrays, *words):  # noqa: F811
    np.savez("data.npz", **arrays)
    cli("new", "mine")
    return cli("mine.py", "--data", "data.npz", "-a", "numpy", "root.mine.epochs=8", *words)


def test_new_trains_and_the_report_draws_lines(cli):  # noqa: F811
    arrays = turned(stacked(rhythms(train=100, test=20), 0))
    arrays["y_test"][0] = "fast"  # For the report to have a mistake to show.
    ran = new(cli, arrays, "root.mine.reading.layout=NCT")
    assert "Sequences of 4 to 11 steps, with 2 channels" in ran.err
    assert "Test accuracy: 95.00% on 20 samples" in ran.out
    (mistake,) = drawings(ran, "mistakes")
    assert mistake.count("<path stroke") == 2 and mistake.count(",") == 2 * arrays["lengths_test"][0]
    assert len(drawings(ran, "filters")) > 8


def test_new_learns_a_class_for_each_step(cli):  # noqa: F811
    arrays = stacked(rhythms(train=100), 0)
    for part in ("train", "test"):
        is_real = np.arange(11) < arrays[f"lengths_{part}"][:, None]
        arrays[f"y_{part}"] = np.where(is_real, arrays[f"x_{part}"][..., 0] > 0, 9)
    ran = new(cli, arrays, "root.mine.reading.layout=NTC")
    assert "for each step" in ran.err and ran.results["test_metrics"]["mean_iou"] > 0.8
    assert drawings(ran, "reconstructions")
    (folder,) = Path("runs").iterdir()
    assert load_model(folder, device="numpy").predict(LISTS["x_test"]).shape == (8, 11, 2)
