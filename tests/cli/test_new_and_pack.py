from pathlib import Path

import numpy as np
import pytest

from tests.loader.helpers import image_folder


@pytest.fixture
def stripes(cli):
    """A folder of noisy images whose class is the place of a bright stripe."""
    labels = np.arange(150) % 3
    images = np.random.default_rng(0).integers(0, 100, (150, 9, 8, 3), np.uint8)
    images[np.arange(150), 3 * labels] += 150
    return image_folder(Path("stripes"), {"x_train": images, "y_train": labels})


def train(cli, data, *words):
    if not Path("mine.py").exists():
        assert "veles-lite mine.py --data PATH" in cli("new", "mine").err
    return cli("mine.py", "--data", data, "-a", "numpy", *words)


def test_a_new_workflow_learns_an_image_folder_and_its_pack_alike(cli, stripes):
    results = train(cli, stripes).results
    assert results["classes"] == ["cat", "dog", "emu"] and results["epochs"][-1]["validation_accuracy"] == 1
    packing = cli("pack", stripes, "packed")
    assert packing.code == 0 and "Packed 150 train samples of 9x8x3" in packing.err
    assert train(cli, "packed").results["weights_sha256"] == results["weights_sha256"]


def test_a_new_workflow_learns_the_classes_of_a_real_table(cli):
    from sklearn import datasets

    results = train(cli, Path(datasets.__file__).parent / "data/breast_cancer.csv", "--epochs", 10).results
    assert (
        results["classes"] == ["malignant", "benign"] and results["epochs"][-1]["validation_accuracy"] > 0.9
    )


def test_a_new_workflow_learns_numbers_and_takes_settings(cli, rng):
    rows = [(f"A{n}", size, 1e5 + 2e3 * size) for n, size in enumerate(rng.uniform(30, 200, 200))]
    Path("flats.csv").write_text(
        "id;size;price\n" + "".join("{};{:.1f};{:.2f}\n".format(*row) for row in rows).replace(".", ",")
    )
    epochs = train(cli, "flats.csv", "root.mine.reading.ignore_columns=['id']", "--epochs", 30).results[
        "epochs"
    ]
    assert epochs[-1]["validation_accuracy"] is None
    assert epochs[-1]["validation_loss"] < epochs[0]["train_loss"] / 100


def test_new_overwrites_nothing_and_its_workflow_asks_for_data(cli):
    before = Path("tiny.py").read_text()
    assert "exists already" in cli("new", "tiny").refusal() and Path("tiny.py").read_text() == before
    assert "no name" in cli("new", "").refusal()
    assert cli("new", "nets/2 cats.py").code == 0
    assert "--data PATH" in cli("nets/2 cats.py").refusal()


def test_pack_resizes_and_skips_only_on_request(cli, stripes):
    (stripes / "cat/broken.jpg").write_text("no image")
    assert "broken.jpg" in cli("pack", stripes, "packed", "--size", 4).refusal()
    assert "48x64" in cli("pack", stripes, "packed", "--size", "big").refusal()
    outcome = cli("pack", stripes, "packed", "--size", "4x6", "--channels", 1, "--skip-corrupt")
    assert "Skipped 1 unreadable" in outcome.err and np.load("packed/samples.npy").shape == (150, 4, 6, 1)
    assert "a pack already" in cli("pack", stripes, "packed").refusal()
