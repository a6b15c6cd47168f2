"""Other people's models in ``load_model``, ``save_model`` and the commands."""

import json
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import safetensors.numpy
from PIL import Image

import veles_lite
from tests.importing.test_building import net_of, numbers, small_operators
from tests.importing.test_heads import linear
from tests.importing.zoo import awake
from tests.snapshots.support import images, new_run, trained
from tests.support import assert_close
from veles_lite.cli import main
from veles_lite.znicz.standard_workflow import StandardWorkflow


def test_an_onnx_file_predicts_in_either_layout(tmp_path):
    net, x = net_of(small_operators, (3, 7, 5)), numbers(2, 3, 7, 5)
    veles_lite.save_model(net, tmp_path / "net.onnx")
    (expected,) = onnxruntime.InferenceSession(tmp_path / "net.onnx").run(None, {"x0": x})
    for source in (net, tmp_path / "net.onnx"):
        model = veles_lite.load_model(source, device="numpy")
        assert_close(model.predict(x), expected)
        assert_close(model.predict(np.moveaxis(x, 1, -1)), np.moveaxis(expected, 1, -1))
        assert np.array_equal(model.features(x), model.features(np.moveaxis(x, 1, -1)))


def test_an_export_is_not_written_over_its_source(tmp_path, capsys):
    veles_lite.save_model(net_of(linear, (2, 6, 6)), path := tmp_path / "net.onnx")
    before = path.read_bytes()
    assert main(["export", str(path), str(path)]) == 2
    assert path.read_bytes() == before and "net.onnx" in capsys.readouterr().err


@pytest.fixture
def folder(tmp_path):
    """A ResNet as timm publishes one."""
    import timm  # After the zoo, which makes torchvision importable.

    module = awake(timm.create_model("resnet18", num_classes=3))
    state = {name: tensor.numpy() for name, tensor in module.state_dict().items()}
    (folder := tmp_path / "model").mkdir()
    safetensors.numpy.save_file(state, folder / "model.safetensors")
    stated = {"input_size": [3, 32, 32], "crop_pct": 0.8, "mean": [0.5, 0.4, 0.3], "std": [0.2, 0.3, 0.4]}
    config = {"architecture": "resnet18", "label_names": ["ant", "bee", "cow"], "pretrained_cfg": stated}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_a_published_model_classifies_images_as_its_config_says(folder, tmp_path, capsys):
    pixels = np.random.default_rng(0).integers(0, 256, (40, 40, 3), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "photo.png")
    x = (pixels[None, 4:36, 4:36] / 255 - [0.5, 0.4, 0.3]) / [0.2, 0.3, 0.4]
    logits = veles_lite.import_model(folder).run(np.moveaxis(x, -1, 1), device="numpy")
    veles_lite.save_model(folder, tmp_path / "saved.safetensors")
    for source in (folder, tmp_path / "saved.safetensors"):
        model = veles_lite.load_model(source, device="numpy", batch_size=1)
        assert model.class_names == ["ant", "bee", "cow"]
        assert_close(
            model.predict(model.read(tmp_path / "photo.png")[1]), np.exp(logits) / np.exp(logits).sum()
        )
    assert main(["predict", str(folder), str(tmp_path / "photo.png"), "--backend", "numpy"]) == 0
    assert model.class_names[logits.argmax()] in capsys.readouterr().out


def test_a_saved_import_trains_and_predicts_without_torch_and_onnx(tmp_path):
    veles_lite.save_model(net_of(linear, (2, 6, 6)), tmp_path / "net.onnx")
    veles_lite.save_model(tmp_path / "net.onnx", tmp_path / "net.safetensors")
    program = f"""
import sys
sys.modules.update(dict.fromkeys(["torch", "onnx", "onnxruntime", "timm", "transformers", "huggingface_hub"]))
import numpy, veles_lite
from tests.snapshots.support import new_run, images, trained
run = trained(new_run(veles_lite.import_model({str(tmp_path / "net.safetensors")!r}).with_new_head(), 1))
answers = veles_lite.load_model(run, device="numpy").predict(images()["x_test"])
numpy.save({str(tmp_path / "answers.npy")!r}, answers)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    run = trained(new_run(veles_lite.import_model(tmp_path / "net.onnx").with_new_head(), 1))
    expected = veles_lite.load_model(run, device="numpy").predict(images()["x_test"])
    assert_close(np.load(tmp_path / "answers.npy"), expected)


def test_the_export_of_a_run_on_images_still_reads_them_and_names_their_classes(tmp_path):
    arrays = images((6, 6, 3))
    for number, (pixels, label) in enumerate(zip(arrays["x_train"], arrays["y_train"], strict=True)):
        (tmp_path / "photos" / label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / "photos" / label / f"{number}.png")
    settings = {"loader_config": {"data_path": tmp_path / "photos"}, "decision_config": {"max_epochs": 1}}
    run = trained(StandardWorkflow(layers=[{"type": "softmax"}], **settings))
    veles_lite.save_model(run, tmp_path / "run.onnx")
    ours, exported = (veles_lite.load_model(x, device="numpy") for x in (run, tmp_path / "run.onnx"))
    assert exported.class_names == ["ant", "bee", "cow"]
    assert_close(*(model.predict(model.read(tmp_path / "photos")[1]) for model in (exported, ours)))


def test_a_published_model_drafts_large_photos_only_if_told_to(folder, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (160, 160, 3), np.uint8)
    Image.fromarray(pixels).save(path := tmp_path / "photo.jpg")
    with Image.open(path) as image:
        exact = np.asarray(image.resize((40, 40), Image.Resampling.BICUBIC))[4:36, 4:36]
    model = veles_lite.load_model(folder, device="numpy", batch_size=1)
    assert np.array_equal(model.read(path)[1][0], exact)
    assert not np.array_equal(model.read(path, draft=True)[1][0], exact)
