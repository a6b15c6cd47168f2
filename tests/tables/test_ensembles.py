"""An ensemble answers with its members' mean, even if they fitted different medians and categories."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest

from tests.support import assert_close, device_for
from veles_lite import load_model, prng, save_model
from veles_lite.error import BadFormatError
from veles_lite.export import export_onnx
from veles_lite.znicz.standard_workflow import StandardWorkflow

NEW = pd.DataFrame(
    {
        "size": [1.5, None, 2.5, None, 3.5],
        "age": [None, 40, 50, None, 20],
        "day": ["2024-02-01", None, "2024-03-05", "2024-01-09", None],
        "town": ["Ulm", "ULM", "Rome", None, "Kiel"],
    }
)


def trained(folder, fold, **settings):
    prng.seed(0)
    workflow = StandardWorkflow(
        layers=[{"type": "all2all", "->": {"output_sample_shape": 1, "weights_stddev": 1}}],
        loss_function="mse",
        loader_name="file",
        loader_config={"data_path": folder / "flats.csv", "fold": (fold, 3), "split": "random", **settings},
        decision_config={"max_epochs": 1},
    )
    workflow.initialize(device=device_for("numpy"))
    workflow.run()
    save_model(workflow, path := folder / f"{fold}-{len(settings)}.safetensors")
    return path


@pytest.fixture(scope="module")
def members(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("members"), np.random.default_rng(0)
    flats = pd.DataFrame(
        {
            "size": rng.uniform(1, 4, 30),
            "floor": 1,
            "age": [None, *rng.uniform(10, 90, 29)],
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.permutation(90)[:30], "D"),
            "town": [*rng.choice(["Ulm", "Kiel"], 27), "ULM", "Rome", None],
            "price": rng.normal(size=30),
        }
    )
    flats.to_csv(folder / "flats.csv", index=False)
    return [trained(folder, fold) for fold in (1, 2, 3)]


@pytest.fixture(scope="module")
def mean(members):
    models = [load_model(member, device="numpy") for member in members]
    assert len({model.sample_shape for model in models}) > 1
    return np.mean([model.predict(NEW) for model in models], 0)


def test_frames_files_and_raw_samples(members, mean, tmp_path, device):
    ensemble = load_model(members, device=device)
    NEW.to_csv(path := tmp_path / "new.csv", index=False)
    for given in (NEW, path, ensemble.read(path)[1], np.float32(ensemble.read(path)[1])):
        assert_close(ensemble.predict(given), mean)


def test_the_exported_mean(members, mean, tmp_path):
    export_onnx(ensemble := load_model(members, device="numpy"), tmp_path / "all.onnx")
    NEW.to_csv(path := tmp_path / "new.csv", index=False)
    session = onnxruntime.InferenceSession(tmp_path / "all.onnx")
    samples = ensemble.read(path)[1].astype(float if "double" in session.get_inputs()[0].type else np.float32)
    assert_close(session.run(None, {"samples": samples})[0], mean)


def test_nets_of_other_columns_are_not_averaged(members):
    other = trained(members[0].parent, 1, ignore_columns="age")
    with pytest.raises(BadFormatError, match="reader of the first"):
        load_model([members[0], other], device="numpy")
