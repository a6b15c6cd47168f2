"""A StandardWorkflow gives an imported net what its signature asks for, and a resumed run keeps its net."""

import numpy as np
import pytest
from PIL import Image

from tests.support import device_for
from veles_lite import import_model, load_model
from veles_lite.estimators import Classifier
from veles_lite.sizing import Sizing
from veles_lite.snapshots import SnapshotError, resume, save_snapshot
from veles_lite.snapshots.container import read
from veles_lite.snapshots.restore import resuming_data
from veles_lite.znicz.standard_workflow import StandardWorkflow

torch = pytest.importorskip("torch")
NAMES = ("red", "green", "blue")
OWN_PIXELS = {
    "resize": Sizing((6, 6), (8, 8), "shortest_edge", "bicubic"),
    "channel_order": "BGR",
    "mean": (100, 120, 140),
    "std": (20, 30, 40),
}


def imported(*end, taken=OWN_PIXELS, **output):
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Conv2d(3, 3, 6), torch.nn.Flatten(), *end)
    net = import_model(module, torch.zeros(1, 3, 6, 6))
    return net.with_signature(net.signature.with_input(**taken).with_output(**output))


def workflow_of(net, backend="numpy", loader_name="file", **loading):
    workflow = StandardWorkflow(
        layers=net,
        loader_name=loader_name,
        loader_config={"validation_ratio": 0} | loading,
        gd_config={"learning_rate": 0},
        decision_config={"max_epochs": 1},
    )
    workflow.initialize(device=device_for(backend))
    return workflow


@pytest.fixture
def files(tmp_path, rng):
    paths = [tmp_path / "data" / NAMES[number % 3] / f"{number}.png" for number in range(9)]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (11, 17, 3), np.uint8)).save(path)
    return paths


@pytest.mark.parametrize("backend", ["numpy", "cpu"])
def test_a_folder_is_read_as_the_source_does_and_its_classes_match_by_name(backend, files, tmp_path):
    net = imported(meaning="logits", class_names=NAMES)
    expected = load_model(net, device="numpy").predict(files)
    workflow = workflow_of(net, backend, data_path=tmp_path / "data")
    workflow.run()
    model = load_model(workflow, device="numpy")
    assert model.class_names == ["blue", "green", "red"]
    np.testing.assert_allclose(model.predict(files), expected[:, ::-1], atol=1e-5)
    loss = -np.log(expected[np.arange(9), np.arange(9) % 3]).mean()
    assert workflow.decision.history[0]["train_loss"] == pytest.approx(loss, rel=1e-4)


@pytest.mark.parametrize(
    ("loading", "std"), [({}, 1), ({"pipeline": [{"type": "normalize", "mean": 0, "std": 7}]}, 7)]
)
def test_a_model_that_takes_bytes_gets_them_unless_the_user_normalises(loading, std, rng):
    arrays = {"x_train": rng.integers(0, 256, (6, 6, 6, 3), np.uint8), "y_train": np.arange(6) % 3}
    net = imported(taken={"dtype": "uint8", "mean": 0, "std": 1})
    known = workflow_of(net, loader_name="arrays", arrays=arrays, **loading).loader.preprocessing
    np.testing.assert_allclose(known.transform(arrays["x_train"]), arrays["x_train"] / std, rtol=1e-6)


@pytest.mark.parametrize(("meaning", "loss"), [("independent_logits", "binary"), ("numbers", "mse")])
def test_the_loss_follows_what_the_outputs_mean(meaning, loss, rng):
    arrays = {"x_train": rng.normal(size=(6, 6, 6, 3)), "y_train": np.eye(3)[np.arange(6) % 3]}
    assert workflow_of(imported(meaning=meaning), loader_name="arrays", arrays=arrays).loss_function == loss


def test_a_resumed_run_keeps_its_layers_and_its_pixels(files, tmp_path, caplog):
    earlier = workflow_of(imported(torch.nn.Tanh(), taken={}), data_path=tmp_path / "data", image_size=6)
    earlier.run()
    save_snapshot(earlier, path := tmp_path / "run.safetensors")
    expected = load_model(earlier, device="numpy").predict(files)
    today = imported(torch.nn.Linear(3, 3))
    with pytest.raises(SnapshotError, match="import_model"):
        resume(workflow_of(today, data_path=tmp_path / "data"), path)
    for _ in range(2):  # The second time it is the snapshot of the resumed run.
        with resuming_data(read(path)):
            resume(workflow := workflow_of(today, data_path=tmp_path / "data", image_size=6), path)
        np.testing.assert_array_equal(load_model(workflow, device="numpy").predict(files), expected)
        save_snapshot(workflow, path)
    assert "The run keeps its own" in caplog.text


def test_a_run_that_took_probabilities_for_logits_goes_on_so(files, tmp_path):
    net = imported(torch.nn.Softmax(1), torch.nn.Hardtanh(1e-3, 1), taken={}, meaning="logits")
    earlier = workflow_of(net, data_path=tmp_path / "data", image_size=6)
    earlier.run()
    save_snapshot(earlier, path := tmp_path / "run.safetensors")
    resume(workflow := workflow_of(import_model(path), data_path=tmp_path / "data", image_size=6), path)
    assert [unit.name for unit in workflow.forwards] == [unit.name for unit in earlier.forwards]


def test_a_net_that_learnt_from_arrays_still_reads_files_as_its_source_does(files):
    source = load_model(net := imported(meaning="logits", class_names=NAMES), device="numpy")
    x, y = source.read(files)[1], [file.parent.name for file in files]
    fitted = Classifier(net, epochs=1, learning_rate=0, device="numpy").fit(x, y)
    workflow = workflow_of(net, loader_name="arrays", arrays={"x_train": x, "y_train": y})
    for model in (fitted.model_, load_model(workflow, device="numpy")):
        assert np.array_equal(model.read(files)[1], x)
