"""Each task is taken from ``veles-lite new`` to a prediction. Folds and ensembles are tested here too."""

import json
import shlex
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image

from tests.seeing.helpers import page_in, sideways_overflow
from tests.support import assert_close
from tests.tasks.folders import SAVERS, scene, write_masks, write_table
from veles_lite import load_model
from veles_lite.cli.progress import Progress
from veles_lite.error import BadFormatError


@pytest.fixture
def train_new_workflow(cli):
    """Runs the workflow that ``veles-lite new`` writes, on the folder ``data``."""
    cli("new", "mine")
    return lambda *words: cli("mine.py", "--data", "data", "-a", "numpy", "--out", "run", *words)


@pytest.mark.parametrize("kind", ["0 and 255", "palette", "colour"])
def test_masks_are_learnt_and_written_at_each_images_size(cli, train_new_workflow, kind):
    write_masks(Path("data"), kind, count=40)
    outcome = train_new_workflow("--epochs", 12, "root.mine.pipeline=['random_horizontal_flip']")
    assert (
        outcome.results["epochs"][-1]["validation_metrics"]["mean_iou"] > 0.9
        and "mean IoU 0.9" in outcome.err
    )
    classes, saver = SAVERS[kind]
    pixels, mask = (np.repeat(each, 3, 0).repeat(2, 1) for each in scene(np.random.default_rng(9), classes))
    Path("new/deep").mkdir(parents=True)
    Image.fromarray(pixels).save("new/deep/large.png")
    Image.fromarray(pixels[::3, ::2]).save("new/small.jpg")
    for _ in range(2):  # Its own masks may be replaced.
        assert cli("predict", "run", "new", "-a", "numpy", "-o", "found").code == 0
    written, wanted = Image.open("found/deep/large.png"), saver(mask)
    assert (written.mode, written.size, Image.open("found/small.png").size) == (
        wanted.mode,
        (40, 48),
        (20, 16),
    )
    assert (np.array(written.convert("RGB")) == np.array(wanted.convert("RGB"))).mean() > 0.95
    assert (
        "would overwrite data/masks/0.png"
        in cli("predict", "run", "data/images", "-o", "data/masks", "-a", "numpy").refusal()
    )
    (found,) = load_model("run", device="numpy").predict_classes(Image.fromarray(pixels))
    assert (found == mask).mean() > 0.95
    assert len(page_in(Path("run"))["masks"].all("img")) == 3 * (4 + 4)
    assert kind != "colour" or not sideways_overflow(Path("run/report.html"))


def test_tags_from_a_table_of_images(cli, train_new_workflow):
    columns = {"<b>red": lambda red, _: "yes" if red else "no", "=blue": lambda _, blue: int(blue)}
    for part in ("train", "test"):
        write_table(Path(f"data/{part}.csv"), columns)
    assert train_new_workflow().results["test_metrics"]["micro_f1"] == 1
    paths = [f"data/images/test{n}.png" for n in range(4)]
    cli("predict", "run", *paths, "-a", "numpy", "-o", "tags.json")
    assert [row["tags"] for row in json.loads(Path("tags.json").read_text())] == [
        [],
        ["<b>red"],
        ["=blue"],
        list(columns),
    ]
    cli("predict", "run", "data/test.csv", "-a", "numpy", "-o", "tags.csv")
    assert Path("tags.csv").read_text().startswith('"input","tags","<b>red","\'=blue"')
    model = load_model("run", device="numpy")
    assert_close(
        model.predict([Path(paths[1]), Image.open(paths[2]).resize((50, 50))]).round(), [[1, 0], [0, 1]]
    )
    assert [row[0] for row in page_in(Path("run"))["classes"].rows()] == ["Class", *columns]
    assert not sideways_overflow(Path("run/report.html"))


def test_numbers_from_a_table_of_images(cli, train_new_workflow):
    write_table(
        Path("data/train.csv"),
        {"price": lambda red, _: 1000.5 + 500 * red, "mass": lambda _, blue: blue / 4 + 0.1},
    )
    outcome = train_new_workflow("--epochs", 30)
    assert "guessing the mean gives: R²" in outcome.err
    assert outcome.results["epochs"][-1]["validation_metrics"]["r2"] > 0.9
    heading, row = cli("predict", "run", "data/images/train1.png", "-a", "numpy").out.splitlines()
    assert heading.split() == ["input", "price", "mass"] and float(row.split()[1]) == pytest.approx(
        1500, abs=80
    )
    assert not sideways_overflow(Path("run/report.html"))


def test_rare_classes_are_weighted_and_the_run_says_so(cli, train_new_workflow, rng):
    Path("data").mkdir()
    for part in ("train", "test"):
        is_sick = np.arange(1500) % 50 == 0
        rows = np.column_stack([rng.standard_normal((1500, 2)) + 1.3 * is_sick[:, None], is_sick])
        np.savetxt(f"data/{part}.csv", rows, "%g", ",", header="a,b,sick", comments="")
    outcome = train_new_workflow("--epochs", 5)
    assert "Rare classes are weighted up in the loss: '1' by 25" in outcome.err
    assert "guessing the majority gives: accuracy 98.00%" in outcome.err
    results = outcome.results
    assert results["test_metrics"]["balanced_accuracy"] > 0.75
    cli("predict", "run", "data/test.csv", "-a", "numpy", "-o", "found.json")
    found = np.array([row["class"] == "1" for row in json.loads(Path("found.json").read_text())])
    assert (found == is_sick).mean() == pytest.approx(results["test_accuracy"])
    assert page_in(Path("run"))["metrics"].rows()[2][:2] == ["Guessing the majority", "98.00%"]
    assert not sideways_overflow(Path("run/report.html"))


def test_the_check_of_a_pages_width_can_fail(tmp_path):
    (page := tmp_path / "wide.html").write_text(
        '<div id="box" style="overflow:auto"><p style="width:1300px">x'
    )
    assert sideways_overflow(page) == ["box"]


def results_in(folder):
    return json.loads(Path(folder, "results.json").read_text())


def test_folds_give_the_mean_and_spread_of_each_metric(tiny):
    outcome = tiny("--folds", 4, "--out", "folds", "--epochs", 1)
    results = results_in("folds")
    assert [fold["samples"]["test"] for fold in results["folds"]] == [25] * 4
    scores = [results_in(f"folds/fold-{k}")["test_metrics"]["macro_f1"] for k in range(1, 5)]
    assert (results["mean"]["macro_f1"], results["spread"]["macro_f1"]) == pytest.approx(
        (np.mean(scores), np.std(scores, ddof=1))
    )
    assert (
        outcome.out
        == f"Over 4 folds: accuracy {results['mean']['accuracy']:.2%} ± {results['spread']['accuracy']:.2%}\n"
    )


def test_an_ensemble_averages_its_members(cli, tiny):
    assert tiny("--ensemble", 3, "--out", "all", "--epochs", 1, "-r", 4).code == 0
    results, data = results_in("all"), np.load("my_data.npz")
    assert results["members"][1]["weights_sha256"] == tiny("--epochs", 1, "-r", 5).results["weights_sha256"]
    members = [f"all/member-{n}" for n in (1, 2, 3)]
    mean = np.mean([load_model(member, device="numpy").predict(data["x_test"]) for member in members], 0)
    for source in ("all", members):
        assert_close(load_model(source, device="numpy").predict(data["x_test"]), mean)
    assert results["test_accuracy"] == (mean.argmax(1) == data["y_test"]).mean()
    np.save("samples.npy", data["x_test"])
    assert (
        cli("predict", "all", "samples.npy", "-o", "out.npy", "-a", "numpy").code
        == cli("export", "all", "all.onnx").code
        == 0
    )
    assert_close(np.load("out.npy"), mean)
    session = onnxruntime.InferenceSession("all.onnx")
    assert_close(session.run(None, {"samples": data["x_test"][..., None].astype(np.float32)})[0], mean)


def test_models_of_other_classes_are_not_averaged(tiny):
    tiny("--out", "first")
    data = dict(np.load("my_data.npz"))
    np.savez("my_data.npz", **data | {name: data[name] + 1 for name in ("y_train", "y_test")})
    tiny("--out", "second")
    with pytest.raises(BadFormatError, match="class names of the first"):
        load_model(["first", "second"], device="numpy")


@pytest.mark.parametrize(("option", "key"), [("--folds", "folds"), ("--ensemble", "members")])
def test_a_series_resumes_to_the_bit(cli, tiny, monkeypatch, option, key):
    tiny(option, 3, "--out", "straight")
    step, calls = Progress.on_step, iter(range(1000))

    def interrupt(self, job):
        if next(calls) == 25:
            raise KeyboardInterrupt
        step(self, job)

    monkeypatch.setattr(Progress, "on_step", interrupt)
    outcome = tiny(option, 3, "--out", "broken")
    assert (
        outcome.code == 130
        and outcome.err.count("Resume with") == 1
        and len(list(Path("broken").glob("*-*"))) == 2
    )
    words = shlex.split(outcome.err.partition("Resume with:\n")[2].splitlines()[0])
    assert cli(*words[words.index("tiny.py") :]).code == 0
    straight, resumed = results_in("straight"), results_in("broken")
    assert [run["weights_sha256"] for run in resumed[key]] == [run["weights_sha256"] for run in straight[key]]
    assert resumed["mean"] == straight["mean"] and resumed.get("test_metrics") == straight.get("test_metrics")
    assert f"of {option} 3" in tiny("-w", "broken", "--folds", 2).refusal()
    assert "holds another run" in tiny(option, 3, "--out", "broken").refusal()
