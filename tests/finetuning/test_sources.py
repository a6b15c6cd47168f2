"""ONNX files and hub folders, whose images and features are their own."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper

from tests.support import assert_close, device_for
from veles_lite import load_model
from veles_lite.dummy import DummyUnit
from veles_lite.finetuning import FineTuning

WEIGHTS = np.linspace(-1, 1, 12, dtype=np.float32).reshape(4, 3, 1, 1)


def write_backbone(shape, operators=("Relu",), path="body.onnx"):
    """A convolution with no head, on either layout."""
    is_planar = shape[0] == 3
    nodes = [] if is_planar else [helper.make_node("Transpose", ["x"], ["t"], perm=[0, 3, 1, 2])]
    nodes.append(helper.make_node("Conv", ["x" if is_planar else "t", "w"], ["y0"], name="conv"))
    nodes += [helper.make_node(kind, [f"y{n}"], [f"y{n + 1}"]) for n, kind in enumerate(operators)]
    ends = (("x", ["N", *shape]), (f"y{len(operators)}", None))
    x, y = ([helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, sizes)] for name, sizes in ends)
    graph = helper.make_graph(nodes, "body", x, y, [numpy_helper.from_array(WEIGHTS, "w")])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), path)


@pytest.mark.parametrize(
    ("shape", "asked", "size", "warning"),
    [
        ((3, 6, 5), None, (6, 5), "its mean and std"),
        ((3, 6, 5), 8, (8, 8), "made for 6 x 5"),
        ((3, "H", "W"), 7, (7, 7), "its mean and std"),
        (("H", "W", 3), None, (224, 224), "its image_size, mean and std"),
    ],
)
def test_an_onnx_file_without_a_head(finetune, shape, asked, size, warning):
    write_backbone(shape)
    outcome = finetune("--out", "run", weights="body.onnx", image_size=asked, freeze=True, epochs=1)
    assert outcome.code == 0 and warning in outcome.err
    model = load_model("run", device="numpy", batch_size=2)
    _, samples = model.read(["photos/red/0.png", "photos/blue/2.png"])
    assert samples.shape == (2, *size, 3)
    x = (samples / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    assert_close(model.features(samples), np.maximum(x @ WEIGHTS[..., 0, 0].T, 0).mean((1, 2)))


def test_a_run_resumes_and_predicts_without_onnx_or_torch(finetune):
    write_backbone((3, 6, 5))
    assert finetune("--out", "run", weights="body.onnx", epochs=1).code == 0
    Path("body.onnx").unlink()
    script = (
        "import sys; sys.modules.update(onnx=None, torch=None, huggingface_hub=None)\n"
        "from veles_lite.cli import main\n"
        "for words in ('finetune --data photos -w run --epochs 2', 'predict run photos --features'):\n"
        "    assert main([*words.split(), '-a', 'numpy']) == 0"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0 and "Epoch 2/2" in done.stderr and "feature_3" in done.stdout, done.stderr


def test_a_models_config_tells_its_images(cli, finetune):
    Path("model").mkdir()
    write_backbone((3, "H", "W"), path="model/model.onnx")
    Path("model/config.json").write_text("{}")
    processor = {"size": {"height": 9, "width": 7}, "image_mean": [0.5] * 3, "image_std": [0.25] * 3}
    Path("model/preprocessor_config.json").write_text(json.dumps(processor))
    told = "images of 9 x 7, normalised with the mean [0.5, 0.5, 0.5] and std [0.25, 0.25, 0.25]"
    outcome = finetune("--dry-run", "exec", weights="model")
    assert told in outcome.err and "warning" not in outcome.err
    text = cli("inspect", "model").out
    assert told in text and "adds a head, which reads 4 features" in text
    assert [
        "Input",
        "x",
        *["N", "x", "3", "x", "9", "x", "7", "N", "x", "9", "x", "7", "x", "3", "(NHWC)"],
    ] in map(str.split, text.splitlines())


def test_a_module_is_trained_as_a_copy_that_fits_it_again(rng):
    nn, images = torch.nn, rng.integers(256, size=(8, 5, 5, 3), dtype=np.uint8)
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(36, 2))
    loading = {
        "loader_name": "arrays",
        "loader_config": {"arrays": {"x_train": images, "y_train": [0, 1] * 4}},
    }
    workflow = FineTuning(
        weights=module, image_size=5, mean=0, std=1, decision_config={"max_epochs": 3}, **loading
    )
    workflow.initialize(device=device_for("numpy"))
    workflow.run()
    module.load_state_dict({name: torch.tensor(x) for name, x in workflow.net.state_dict().items()})
    expected = module.eval()(torch.tensor(images).permute(0, 3, 1, 2) / 255).softmax(1).detach().numpy()
    assert_close(load_model(workflow, device="numpy").predict(images), expected)


def test_inspect_says_when_it_took_a_path_for_a_hub_name(cli, monkeypatch):
    def refuse(*arguments, **keywords):
        raise OSError("404 Client Error.")

    monkeypatch.setitem(
        sys.modules, "huggingface_hub", DummyUnit(hf_hub_download=refuse, list_repo_files=refuse)
    )
    assert "There is no file or folder" in cli("inspect", "absent/photos").refusal()
    assert "There is no file or folder" in cli("inspect", "absent/table.csv").refusal()


def test_inspect_lists_all_that_is_unsupported(cli):
    write_backbone((3, 6, 5), ("Det", "Relu", "NonZero"))
    message = cli("inspect", "body.onnx").refusal()
    assert "Det" in message and "NonZero" in message
