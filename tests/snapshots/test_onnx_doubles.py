"""An exported model takes or gives doubles where float32 would blur its data."""

import numpy as np
import onnxruntime
import pytest

import veles_lite
from tests.snapshots.support import new_run, trained
from veles_lite.config import root
from veles_lite.export import export_onnx

SECONDS = 1.7e9
NOISE = np.random.default_rng(0).normal(size=(48, 3))
LAYERS = [{"type": "all2all_tanh", "output_sample_shape": 4}, {"type": "all2all"}]


def model_of(x, y, **loader):
    loader |= {"pipeline": [], "normalization_type": "standard", "target_normalization_type": "standard"}
    return trained(new_run(LAYERS, 1, {"x_train": x, "y_train": y}, loader, loss_function="mse"))


def session_of(source, path):
    export_onnx(model := veles_lite.load_model(source, device="numpy"), path)
    return model, onnxruntime.InferenceSession(path)


@pytest.mark.parametrize("precision", ["float32", "float64"])
@pytest.mark.parametrize(("x_offset", "y_offset"), [(0, 0), (SECONDS, 0), (0, SECONDS), (SECONDS, SECONDS)])
def test_the_export_equals_predict(x_offset, y_offset, precision, tmp_path):
    root.common.engine.precision_type = precision
    x, y = NOISE + np.array([x_offset, 0, 0]), NOISE[:, :1] + y_offset
    model, session = session_of(model_of(x, y), tmp_path / "model.onnx")
    types = [end.type for end in (*session.get_inputs(), *session.get_outputs())]
    assert types == ["tensor(double)" if offset else "tensor(float)" for offset in (x_offset, y_offset)]
    given, expected = x if x_offset else x.astype(np.float32), model.predict(x)
    assert expected.std() > 0.1
    assert np.abs(session.run(None, {"samples": given})[0] - expected).max() < 1e-4
    again = veles_lite.import_model(tmp_path / "model.onnx")
    assert again.signature.input.dtype == given.dtype
    assert np.abs(again.run(given, device="numpy") - expected).max() < 1e-4


def test_an_ensemble_and_sequences_have_doubles_too(tmp_path):
    x, y = NOISE.reshape(24, 2, 3) + SECONDS, NOISE[:24, :1] + SECONDS
    members = [model_of(x, y + shift, layout="NTC") for shift in (0, 1)]
    model, session = session_of(members, tmp_path / "model.onnx")
    assert np.abs(session.run(None, {"samples": x})[0] - model.predict(x)).max() < 1e-4
