"""From a user's data through ``new`` to predictions, and what is said on the way."""

import json
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest

import veles_lite
from benchmarks.server import serving
from tests.loader.helpers import image_folder, images
from tests.support import assert_close
from veles_lite.backends import NumpyDevice
from veles_lite.loader.formats.tables import parsing as table_text
from veles_lite.znicz.standard_workflow import StandardWorkflow


@pytest.fixture
def train(cli):
    cli("new", "mine")
    return lambda data, *words, epochs=20: cli(
        "mine.py", "--data", data, "-a", "numpy", "--epochs", epochs, "--out", "run", *words
    )


@pytest.fixture
def flats(cli, rng):
    frame = pd.DataFrame(
        {"id": range(200), "size": rng.uniform(30, 200, 200), "town": rng.choice(["Ulm", "<b>Kiel"], 200)}
    )
    frame["kind"] = np.where(frame["size"] + 80 * (frame["town"] == "Ulm") > 150, "dear", "cheap")
    frame.loc[5, "size"] = None
    frame.to_csv("flats.csv", index=False)
    return frame


def test_what_was_read_opens_the_run_and_is_kept(cli, train, flats, monkeypatch):
    read, read_bytes = [], table_text._read_bytes
    monkeypatch.setattr(table_text, "_read_bytes", lambda path: read.append(path) or read_bytes(path))
    outcome = train("flats.csv", epochs=1)
    facts, (warning,) = outcome.results["data"].values()
    assert len(read) == 1 and "'kind' as one of 2 classes" in facts[0] and "'id' is left out" in warning
    inspected, page = cli("inspect", "flats.csv"), Path("run/report.html").read_text("utf-8")
    for text in (outcome.err, inspected.err + inspected.out):
        assert "180 training, 20 validation" in text and f"warning: {warning.partition(' To ')[0]}" in text
        assert all(f"  {fact}\n" in text for fact in facts)
    assert "left out as an ID" in page and "Missing values filled" in page
    assert inspected.out.splitlines()[-2].split() == ["town", "category", "2", "'<b>Kiel',", "'Ulm'"]
    assert cli("inspect", "flats.csv", "--ignore-column", "id").err == ""
    assert "no column 'prize'" in cli("inspect", "flats.csv", "--label-column", "prize").refusal()


def test_a_tables_model_finds_columns_by_name_and_exports_them(cli, train, flats):
    train("flats.csv")
    model, backwards = veles_lite.load_model("run", device="numpy"), flats[flats.columns[::-1]]
    expected = model.predict(backwards)
    assert (np.array(model.class_names)[expected.argmax(1)] == flats["kind"]).mean() > 0.95
    backwards.drop(columns="id").to_csv("new.csv", index=False, sep=";", decimal=",")
    assert cli("predict", "run", "new.csv", "-a", "numpy", "-o", "p.npy").code == 0
    np.testing.assert_array_equal(np.load("p.npy"), expected)
    Path("new.csv").write_text("size;town\n1.200;Rome\n")
    assert "--decimal ','" in cli("predict", "run", "new.csv", "-a", "numpy").refusal()
    answered = cli("predict", "run", "new.csv", "-a", "numpy", "--decimal", ",")
    assert "dear" in answered.out and "row 2, column 'town': training had no category 'Rome'" in answered.err
    assert cli("export", "run", "net.onnx").code == 0
    entries = {entry.key: json.loads(entry.value) for entry in onnx.load("net.onnx").metadata_props}
    assert entries["input_names"] == ["id", "size", "size: is missing", "town=<b>Kiel", "town=Ulm"]
    assert (
        entries["columns"][1]["fill"] == model.read("flats.csv")[1][5, 1]
        and entries["label_column"] == "kind"
    )


@pytest.mark.parametrize("option", ["--ensemble", "--folds"])
def test_a_series_of_runs_on_a_table_answers_as_the_mean_of_its_members(cli, train, flats, option):
    assert train("flats.csv", option, 3, "-r", 1, epochs=1).code == 0
    members = [veles_lite.load_model(path, device="numpy") for path in sorted(Path("run").glob("*-[123]"))]
    rows = flats.loc[:9, ["size", "town"]]
    rows.to_parquet("new.parquet")
    rows.to_excel("new.xlsx", index=False)
    assert len({member.read("new.xlsx")[1][5, 1] for member in members}) > 1  # They fill the gap differently.
    mean = np.mean([member.predict(rows) for member in members], 0)
    assert cli("predict", "run", "new.xlsx", "-a", "numpy", "-o", "p.npy").code == 0
    assert_close(np.load("p.npy"), mean)
    with serving(Path("run").resolve(), "-a", "numpy") as server:
        for body in (
            json.loads(rows.to_json(orient="records")),
            *(x.read_bytes() for x in Path().glob("new.*")),
        ):
            answers = server.ask("/predict", body).json["predictions"]
            assert_close([list(each["probabilities"].values()) for each in answers], mean, 1e-5)


def test_a_table_of_sequences_is_trained_on_predicted_from_and_served(cli, train):
    walks = np.cumsum(np.random.default_rng(0).normal(size=(24, 12)), 1).round(2)
    rows = [",".join(map(str, walk[: 12 - n % 4])) for n, walk in enumerate(walks)]
    Path("walks.csv").write_text("".join(f"{'ab'[n % 2]},{row}\n" for n, row in enumerate(rows)))
    reading = "root.mine.reading.label_column=0", "root.mine.reading.layout=NTC"
    assert (
        cli("mine.py", *reading, "--data", "walks.csv", "-a", "numpy", "--epochs", 1, "--out", "run").code
        == 0
    )
    expected = veles_lite.load_model("run", device="numpy").predict([walks[1, :11], walks[2, :10]])
    Path("new.csv").write_text("\n".join(rows[1:3]))
    Path("new.ts").write_text("@classLabel false\n@data\n" + "\n".join(rows[1:3]))
    with serving(Path("run").resolve(), "-a", "numpy") as server:
        for path in (Path("new.csv"), Path("new.ts")):
            assert cli("predict", "run", path, "-a", "numpy", "-o", "p.npy").code == 0
            assert_close(np.load("p.npy"), expected)
            answers = server.ask("/predict", path.read_bytes()).json["predictions"]
            assert_close([list(each["probabilities"].values()) for each in answers], expected, 1e-5)


def test_the_onnx_file_of_a_net_for_images_says_how_to_resize(cli, train):
    folder = image_folder(Path("photos"), images())
    train(
        folder,
        "root.mine.reading.resize=stretch",
        "root.mine.pipeline=[{'type': 'center_crop', 'size': 4}]",
        epochs=1,
    )
    assert cli("export", "run", "net.onnx").code == 0
    entries = {entry.key: json.loads(entry.value) for entry in onnx.load("net.onnx").metadata_props}
    assert entries["images"] == {"image_size": [5, 6], "channels": 3, "resize": "stretch"}
    assert entries["sizing"] == [{"type": "center_crop", "size": [4, 4]}]


@pytest.mark.parametrize("source", ["data.csv", "data.npz"])
@pytest.mark.parametrize(("offset", "scale"), [(0, 1e-23), (0, 1e19), (2e5, 1e4), (9e8, 5), (300, None)])
def test_numbers_of_any_scale_are_learned(train, rng, source, offset, scale):
    x = rng.normal(500, 100, (1000, 2))
    y = (x - 500) @ [0.008, -0.006]
    y = (offset + 50 * y).round().astype(int) if scale is None else offset + scale * y
    np.savez("data.npz", x_train=x, y_train=y)
    np.savetxt("data.csv", np.c_[x, y], delimiter=",")
    results = train(source, epochs=3).results
    predicted = veles_lite.load_model("run", device="numpy").predict(x)[:, 0]
    assert 1 - np.mean((predicted - y) ** 2) / y.var() > 0.98
    assert 0 < results["epochs"][-1]["validation_loss"] < 0.02 * y.var()


def test_a_sample_that_overflows_gets_no_class(cli, train, rng):
    np.savez("data.npz", x_train=rng.normal(0, 0.01, (40, 2)), y_train=np.arange(40) % 2)
    train("data.npz", epochs=1)
    np.save("new.npy", [[0, 0], [3e38, 0]])
    outcome = cli("predict", "run", "new.npy", "-a", "numpy")
    assert [len(line.split()) for line in outcome.out.splitlines()] == [3, 3, 1]
    assert outcome.err.startswith("warning: No answer for new.npy[1]")
    cli("predict", "run", "new.npy", "-a", "numpy", "-o", "p.json")
    assert [row["class"] is None for row in json.loads(Path("p.json").read_text())] == [False, True]


def test_one_class_is_blamed_on_its_folder_or_column(cli, train):
    for part in ("train", "test"):
        image_folder(Path("photos", part, "images"), images())
    Path("zeros.csv").write_text("size,sold\n1.5,0\n2.5,0\n3.5,0\n")
    assert f"the folder in {Path('photos/train')} is 'images'" in train("photos").refusal()
    for outcome in (train("zeros.csv"), cli("inspect", "zeros.csv")):
        assert "the column 'sold' is '0' for every" in outcome.refusal()


@pytest.mark.parametrize("count", [64, 65, 66])
def test_a_tiny_last_minibatch_does_not_upset_batch_norm(rng, count):
    x = rng.normal(1000, 1, (count, 3))
    workflow = StandardWorkflow(
        layers=[{"type": "batch_norm"}, {"type": "all2all"}],
        loader_name="arrays",
        loader_config={
            "arrays": {"x_train": x, "y_train": x[:, 0] - 1000},
            "minibatch_size": 32,
            "validation_ratio": 0,
        },
        gd_config={"learning_rate": 0.1},
        decision_config={"max_epochs": 10},
    )
    workflow.initialize(device=NumpyDevice())
    workflow.run()
    assert max(epoch["train_loss"] for epoch in workflow.decision.history[5:]) < 0.3
