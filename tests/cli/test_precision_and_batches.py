"""The options and defaults that say how a net computes: its products' precision, and its batch size."""

import gc
import types
import weakref
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

from tests.support import device_for
from veles_lite import import_model, load_model
from veles_lite.cli import arguments
from veles_lite.cli.commands import predict
from veles_lite.error import ConfigError
from veles_lite.loader.formats import images
from veles_lite.net.layer import INPUT_PRECISIONS
from veles_lite.prediction import predictor


def precisions_of(run):
    return {node.settings.get("input_precision") for node in import_model(run).nodes if node.parameters}


def test_the_option_offers_every_precision():
    assert arguments.INPUT_PRECISIONS == INPUT_PRECISIONS


def test_a_run_has_the_precision_and_keeps_it_when_resumed(tiny):
    assert tiny("--input-precision", "float16", "--epochs", 1, "--out", "run").code == 0
    assert tiny("-w", "run", "--epochs", 2).code == 0
    assert precisions_of("run/last.safetensors") == {"float16"}
    assert tiny("--epochs", 1, "--out", "next").code == 0
    assert "float16" not in precisions_of("next")


def test_a_workflow_without_the_keyword_refuses_the_option(cli):
    Path("bare.py").write_text(
        "from veles_lite.workflow import Workflow\ndef run(load, main): load(Workflow)"
    )
    assert "takes no input_precision" in cli("bare.py", "--input-precision", "fast").refusal()


def test_prediction_takes_another_precision(cli, tiny):
    tiny("--epochs", 1, "--out", "run")
    np.save("x.npy", x := np.load("my_data.npz")["x_test"])
    own, rounded = (load_model("run", device="numpy", input_precision=name) for name in (None, "bfloat16"))
    assert 0 < np.abs(own.predict(x) - rounded.predict(x)).max() < 0.05
    assert not np.array_equal(own.features(x), rounded.features(x))
    cli("predict", "run", "x.npy", "-a", "numpy", "--input-precision", "bfloat16", "-o", "y.npy")
    assert np.array_equal(np.load("y.npy"), rounded.predict(x))
    with pytest.raises(ConfigError, match="input_precision"):
        load_model("run", device="numpy", input_precision="quick")


@pytest.fixture
def photos(tiny):
    """Three images for the model in the folder ``run``."""
    tiny("--epochs", 1, "--out", "run")
    Path("photos").mkdir()
    for number, pixels in enumerate(np.load("my_data.npz")["x_test"][:3]):
        Image.fromarray(pixels).save(f"photos/{number}.png")
    return sorted(Path("photos").iterdir())


def test_a_few_images_go_singly_and_the_stored_weights_are_freed(cli, photos, monkeypatch):
    sizes, read, stored = [], safetensors.numpy.load_file, []

    def remember(path):
        stored.append(weakref.ref((tensors := read(path))["conv_relu_1/weights"]))
        return tensors

    def note(results):
        assert stored[-1]() is None
        sizes.append(results.frames_of.__self__.batch_size)

    monkeypatch.setattr(safetensors.numpy, "load_file", remember)
    monkeypatch.setattr(predict, "_print_table", note)
    gc.disable()
    try:
        for words in (photos, ["photos"], [*photos, "--batch-size", 2]):
            assert cli("predict", "run", *words, "-a", "numpy").code == 0
    finally:
        gc.enable()
    assert sizes == [1, 64, 2]


def test_a_large_net_gets_a_smaller_batch_on_a_cpu(monkeypatch):
    device = device_for("cpu")
    monkeypatch.setattr(device, "cores", 2)
    for kind, size, expected in (
        ("CPU", 10**3, 64),
        ("CPU", 10**6, 8),
        ("CPU", 10**9, 1),
        ("GPU", 10**6, 64),
    ):
        monkeypatch.setattr(device, "kind", kind)
        monkeypatch.setattr(predictor, "_bytes_per_sample", lambda snapshot, size=size: 4 * size)
        assert predictor.default_batch_size(types.SimpleNamespace(), device) == expected


def test_images_that_are_decoded_ahead_keep_their_order_and_their_errors(photos, monkeypatch):
    model = load_model("run", device="numpy", batch_size=1)
    expected = model.predict(photos)
    monkeypatch.setattr(images, "_BATCH_BYTES", 1)
    assert np.array_equal(model.predict(photos), expected)
    photos[-1].write_bytes(b"no image")
    with pytest.raises(images.UnreadableImage, match=r"2\.png"):
        model.predict(photos)
