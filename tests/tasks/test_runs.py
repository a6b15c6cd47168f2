"""Each task resumes to the bit and exports, with and without a moving average."""

import json

import numpy as np
import onnxruntime
import pytest
import torch

from tests.support import assert_close, device_for
from tests.tasks.problems import TASKS, arrays_for, workflow_for
from tests.training.nets import Probe, blobs, results_of, trained, workflow_of
from veles_lite import load_model, save_model
from veles_lite.snapshots import resume, save_snapshot


@pytest.mark.parametrize(
    ("task", "backend"), [*((task, "numpy") for task in TASKS), ("masks", "cpu"), ("yes_no", "gpu")]
)
def test_a_run_resumes_to_the_bit_after_any_step(task, backend, tmp_path):
    def fresh():
        return workflow_for(task, batch=20, moving_average=0.9, updater_config={"accumulate_steps": 2})

    straight = fresh()

    def save():
        save_snapshot(straight, path := tmp_path / f"{straight.loader.run_calls}.safetensors")
        return path

    paths = straight.link_after_step(Probe(straight, save)).seen
    expected = results_of(trained(straight, device_for(backend)))
    assert len(paths) == 2 * (3 + 2) + 2
    for path in paths[:: 1 if backend == "numpy" else 3]:
        resume(workflow := fresh(), path, device=device_for(backend))
        workflow.run()
        assert results_of(workflow) == expected


@pytest.mark.parametrize("task", TASKS)
def test_onnx_gives_what_the_best_model_predicts(task, tmp_path):
    workflow = trained(workflow_for(task, epochs=3), device_for("numpy"))
    save_snapshot(workflow, best := tmp_path / "best.safetensors", best=True)
    save_model(best, tmp_path / "net.onnx")
    session, samples = onnxruntime.InferenceSession(tmp_path / "net.onnx"), arrays_for(task)["x_test"]
    model = load_model(best, device="numpy")
    assert_close(session.run(None, {"samples": samples.astype(np.float32)})[0], model.predict(samples))
    stored = json.loads(session.get_modelmeta().custom_metadata_map.get("threshold", "null"))
    assert stored == model.threshold == workflow.gather_results()["threshold"]


NORMED = [{"type": "all2all", "output_sample_shape": 37}, {"type": "batch_norm"}, {"type": "softmax"}]


def values_of(workflow):
    return np.concatenate([np.ravel(values) for values in workflow.net.state_dict().values()])


@pytest.mark.kernels
def test_the_moving_average_is_validated_and_leaves_training_alone(device):
    plain, averaged = (workflow_of(NORMED, epochs=3, moving_average=decay) for decay in (None, 0.3))
    steps = [
        w.link_after_step(Probe(w, lambda w=w: (bool(w.loader.training), values_of(w)))).seen
        for w in (plain, averaged)
    ]
    for workflow in (plain, averaged):
        trained(workflow, device)
    assert plain.evaluator.step_losses == averaged.evaluator.step_losses
    average, count, checked = 0, 0, 0
    for (is_training, own), (_, held) in list(zip(*steps, strict=True))[:-1]:
        if is_training:
            own, decay = torch.tensor(own), min(0.3, count / (count + 9))
            average, count = torch.lerp(own, average + 0 * own, decay), count + 1
        else:
            assert_close(held, average.numpy(), 1e-5)
            checked += 1
    assert checked == 3 and not np.allclose(values_of(plain), values_of(averaged), atol=1e-3)


def test_without_validation_the_average_is_what_is_tested():
    arrays = blobs(valid=0)
    workflow = trained(workflow_of(NORMED, arrays, moving_average=0.9), device_for("numpy"))
    probabilities = load_model(workflow, device="numpy").predict(arrays["x_test"])
    loss = -np.log(probabilities[np.arange(len(probabilities)), arrays["y_test"]]).mean()
    plain = trained(workflow_of(NORMED, arrays), device_for("numpy"))
    assert workflow.gather_results()["test_loss"] == pytest.approx(loss, rel=1e-4)
    assert plain.gather_results()["test_loss"] != pytest.approx(loss, rel=1e-3)
