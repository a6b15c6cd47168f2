"""The bundled workflows, on real digits."""

import functools
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support import Layer, check_gradients, device_for
from veles_lite.datasets import MNIST
from veles_lite.runs import Callback, Run
from veles_lite.support.files import bundled_folder


@functools.cache
def first_steps(backend, **options):
    """The losses of MNIST's first 20 steps, and the digest of the weights after them."""

    losses = []

    class TwentySteps(Callback):
        def on_step(self, job):
            if job.loader.run_calls == 20:
                job.workflow.stop()

        def on_finished(self, job, result):
            losses.extend(job.workflow.evaluator.step_losses)

    result = Run("mnist", device=device_for(backend, **options), keep_files=False).train(TwentySteps())
    assert len(losses) == 20
    return losses, result.values["weights_sha256"]


def test_the_bundled_sample_trains_to_97_5_percent(cli):
    results = cli("mnist", "-a", "ocl").results
    assert results["samples"] == {"train": 9000, "validation": 1000, "test": 2000}
    assert len(results["epochs"]) <= 6 and results["test_accuracy"] >= 0.975


def test_numpy_and_opencl_agree_on_the_first_losses():
    np.testing.assert_allclose(first_steps("cpu", zero_copy=True)[0], first_steps("numpy")[0], rtol=1e-3)


def test_one_seed_gives_the_same_weights_with_and_without_zero_copy():
    assert first_steps("cpu", zero_copy=False) == first_steps("cpu", zero_copy=True)


def test_the_gpu_kernels_fit_small_work_groups(cli):
    with np.load(MNIST) as sample:
        np.savez("few.npz", x_train=sample["x_train"][:350], y_train=sample["y_train"][:350])
    words = ["mnist", "--data", "few.npz", "--epochs", "1"]
    environment = os.environ | {"VELES_LITE_KERNEL_PROFILE": "gpu", "POCL_MAX_WORK_GROUP_SIZE": "64"}
    command = [sys.executable, "-m", "veles_lite", *words, "-a", "ocl", "--result-file", "gpu.json"]
    subprocess.run(command, env=environment, check=True)
    (found,) = json.loads(Path("gpu.json").read_text())["epochs"]
    (expected,) = cli(*words, "-a", "numpy").results["epochs"]
    for figure in ("train_loss", "validation_loss"):
        assert found[figure] == pytest.approx(expected[figure], rel=1e-3)


def test_a_users_own_layer_trains_from_a_copy_of_its_files(cli):
    for name in ("own_layer.py", "softsign.cl"):
        Path(name).write_bytes((bundled_folder("workflows") / name).read_bytes())
    assert cli("own_layer.py", "-a", "ocl", "--epochs", 2).results["test_accuracy"] > 0.85
    Path("softsign.cl").unlink()
    assert "softsign.cl is in none of" in cli("own_layer.py", "-a", "ocl").refusal()


@pytest.mark.kernels
def test_the_own_layer_has_the_right_values_and_gradient(device, rng):
    runpy.run_path(str(bundled_folder("workflows") / "own_layer.py"))
    x = rng.standard_normal((3, 7))
    layer = Layer("softsign", device, x)
    np.testing.assert_allclose(layer.run(), x / (1 + abs(x)))
    check_gradients(layer)
