"""The example workflows learn, when run by name. They run on NumPy, on little data."""

import dataclasses
import json
import re
import shlex
import struct
from pathlib import Path

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import veles_lite
from veles_lite import datasets
from veles_lite.cli import main
from veles_lite.support.files import bundled_folder

DOCS = Path(__file__).parents[2] / "docs"
EXAMPLES = (DOCS / "tutorial.rst").read_text(encoding="utf-8")
RESULTS = (DOCS / "performance.rst").read_text(encoding="utf-8")
CIFAR_CLASSES = ["airplane", "automobile", "bird"]


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*words, out="run"):
        assert main([*map(str, words), "-a", "numpy", "--out", out]) == 0
        return json.loads(Path(out, "results.json").read_text())

    with threadpool_limits(1):  # On a busy machine, BLAS's threads spend small products waiting.
        yield run


@pytest.fixture
def digits(tmp_path):
    with np.load(datasets.MNIST) as sample:
        counts = {"x_train": 800, "y_train": 800, "x_test": 200, "y_test": 200}
        arrays = {name: sample[name][:count] for name, count in counts.items()}
    np.savez(tmp_path / "digits.npz", **arrays)
    return arrays


def banded_images(count, size):
    """Noise, with a bright band whose height tells the class, so that flips and small shifts keep it."""
    labels = np.arange(count, dtype=np.uint8) % 3
    images = np.random.default_rng(count).integers(0, 80, (count, size, size), np.uint8)
    images[np.arange(size) < 4 + 10 * labels[:, None]] += 170
    return images, labels


def test_the_dense_net_learns_digits(train, digits):
    assert train("mnist_mlp", "--data", "digits.npz", "--epochs", 5)["test_accuracy"] > 0.8


def test_the_autoencoder_redraws_digits_better_than_their_mean_does(train, digits):
    brisk = ["root.mnist_autoencoder.minibatch_size=8", "root.mnist_autoencoder.gd.learning_rate=0.01"]
    results = train("mnist_autoencoder", *brisk, "--data", "digits.npz", "--epochs", 1)
    pixels = digits["x_test"] / 255
    redrawn = veles_lite.load_model("run", device="numpy").predict(digits["x_test"]).reshape(pixels.shape)
    assert results["test_loss"] == pytest.approx(np.mean((redrawn - pixels) ** 2), rel=1e-4)
    assert results["test_loss"] < pixels.var(axis=0).mean() / 2


def test_the_hand_wired_net_trains_as_its_layer_list_does(train, digits):
    Path("listed.py").write_text("""
from veles_lite.znicz.standard_workflow import StandardWorkflow

def run(load, main):
    layers = [
        {"type": "conv_relu", "name": "conv", "n_kernels": 16, "kx": 5, "ky": 5},
        {"type": "max_pooling", "kx": 2, "ky": 2},
        {"type": "softmax", "name": "head"},
    ]
    load(StandardWorkflow, layers=layers, loader_config={"data_path": None, "minibatch_size": 64})
    main(learning_rate=0.03, gradient_moment=0.9)
""")
    words = ["--data", "digits.npz", "--epochs", 2]
    by_hand, listed = train("mnist_by_hand", *words), train("listed.py", *words, out="listed")
    assert by_hand["test_accuracy"] > 0.7
    assert by_hand["test_loss"] == pytest.approx(listed["test_loss"], rel=1e-5)


def test_augmentation_reaches_the_mnist_net(train, digits):
    words = ["--data", "digits.npz", "--epochs", 1]
    plain = train("mnist", *words)
    moved = train(
        "mnist", "root.mnist.augmentation=[{'type': 'random_translate', 'padding': 6}]", *words, out="moved"
    )
    assert moved["epochs"][0]["train_loss"] > plain["epochs"][0]["train_loss"]


def test_fashion_mnist_trains_on_the_files_of_a_system_package(train, tmp_path, monkeypatch):
    files = []
    for part, count in (("train", 120), ("t10k", 30)):
        images, labels = banded_images(count, 28)
        files += [f"{part}-images-idx3-ubyte", f"{part}-labels-idx1-ubyte"]
        Path(files[-2]).write_bytes(struct.pack(">4I", 0x803, *images.shape) + images.tobytes())
        Path(files[-1]).write_bytes(struct.pack(">2I", 0x801, count) + labels.tobytes())
    stand_in = dataclasses.replace(
        datasets.FASHION_MNIST,
        files=[datasets.RemoteFile(name, 0, "") for name in files],
        system_folder=str(tmp_path),
    )
    monkeypatch.setattr(datasets, "FASHION_MNIST", stand_in)
    small = ["root.fashion_mnist.width=8", "root.fashion_mnist.minibatch_size=12"]
    results = train("fashion_mnist", *small, "--epochs", 5)
    assert results["samples"] == {"train": 114, "validation": 6, "test": 30}
    assert results["test_accuracy"] > 0.9


def test_cifar10_trains_on_files_in_its_format(train):
    Path("cifar").mkdir()
    Path("cifar/batches.meta.txt").write_text("\n".join(CIFAR_CLASSES) + "\n\n")
    for name, count in (("data_batch_1", 57), ("data_batch_2", 63), ("test_batch", 30)):
        images, labels = banded_images(count, 32)
        planes = np.zeros((count, 3, 32 * 32), np.uint8) + 40
        planes[np.arange(count), labels] = images.reshape(count, -1)
        np.column_stack([labels, planes.reshape(count, -1)]).tofile(f"cifar/{name}.bin")
    small = ["root.cifar10.width=4", "root.cifar10.minibatch_size=12"]
    results = train("cifar10", *small, "--data", "cifar", "--epochs", 5)
    assert results["classes"] == CIFAR_CLASSES
    assert results["test_accuracy"] > 0.9


def test_a_set_that_is_missing_says_how_to_get_it(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["cifar10", "-a", "numpy"]) == 2
    assert "CIFAR-10 has not been downloaded. Add --download" in capsys.readouterr().err


def test_the_page_has_a_command_for_each_workflow():
    shown = set(re.findall(r"veles-lite (\w+)", EXAMPLES))
    assert {path.stem for path in bundled_folder("workflows").glob("*.py")} <= shown


@pytest.mark.parametrize("command", re.findall(r"^ +veles-lite (.*root\..*)", RESULTS, re.MULTILINE))
def test_the_settings_on_the_page_are_accepted(command, digits, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = [word for word in shlex.split(command) if word != "--download"]
    assert main([*words, "--data", "digits.npz", "-a", "numpy", "--dry-run", "exec"]) == 0
