"""Before training, a model's answers are its source's by every route; and a rate of 0 leaves them so."""

import itertools
import json
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn

from tests.support import device_for
from veles_lite import import_model, load_model
from veles_lite.estimators import Classifier, Regressor
from veles_lite.finetuning import FineTuning
from veles_lite.znicz.standard_workflow import StandardWorkflow

NAMES = ["red", "green", "blue"]
STILL = {"learning_rate": 0, "weights_decay": 0.5, "epochs": 2, "minibatch_size": 5, "device": "numpy"}
#: How a model ends, and what turns its outputs into the answers of a classifier or a regressor.
ENDS = {
    "logits": (nn.Flatten(), lambda y: y.softmax(1)),
    "softmax": (nn.Sequential(nn.Flatten(), nn.Softmax(1)), lambda y: y),
    "softmax of a map": (nn.Softmax(1), lambda y: y),
    "tag logits": (nn.Flatten(), torch.sigmoid),
    "sigmoid": (nn.Sequential(nn.Flatten(), nn.Sigmoid()), lambda y: y),
    "numbers": (nn.Flatten(), lambda y: y),
}
PROCESSOR = {"size": {"height": 6, "width": 5}, "image_mean": [0.2, 0.4, 0.6], "image_std": [0.5, 0.25, 0.4]}


class TakesBytes(nn.Module):
    def forward(self, x):
        return x.float().permute(0, 3, 1, 2) / 255


def body(outputs=3, seed=0):
    torch.manual_seed(seed)
    layers = nn.Conv2d(3, 4, 2), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(0.3), nn.Conv2d(4, outputs, 1)
    layers[1].running_mean.normal_(std=0.2), layers[1].running_var.uniform_(0.5, 2)
    layers[-1].weight.data *= 8
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1)).eval()


def exported(module, example, folder):
    folder.mkdir(exist_ok=True)
    with warnings.catch_warnings(action="ignore"):  # The older exporter is much quicker.
        torch.onnx.export(module.eval(), (example,), folder / "model.onnx", dynamo=False)
    return folder / "model.onnx"


def as_folder(module, folder, names=NAMES, processor=PROCESSOR):
    exported(module, torch.zeros(1, 3, 6, 5), folder)
    (folder / "config.json").write_text(json.dumps({"id2label": dict(enumerate(names))}))
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


def processed(images):
    scaled = (images / 255 - PROCESSOR["image_mean"]) / PROCESSOR["image_std"]
    return torch.tensor(scaled, dtype=torch.float32).permute(0, 3, 1, 2)


def case(kind, end, folder, rng):
    """Return an imported net, channels-last samples for it, and the answers that PyTorch gives for them."""
    module, images = nn.Sequential(body(), ENDS[end][0]), rng.integers(256, size=(12, 6, 5, 3), dtype="u1")
    samples, x = images, processed(images)
    if kind == "folder":
        net = import_model(as_folder(module, folder))
    elif kind == "uint8 file":
        module, x = nn.Sequential(TakesBytes(), module), torch.tensor(images)
        net = import_model(exported(module, x[:1], folder))
    else:
        samples = x.permute(0, 2, 3, 1).numpy()
        net = (
            import_model(module.eval(), x) if kind == "module" else import_model(exported(module, x, folder))
        )
    return net, samples, ENDS[end][1](module.eval()(x).flatten(1)).detach().numpy()


def targets_for(end, rng):
    if end == "numbers":
        return 300 + rng.standard_normal((12, 3))
    return np.arange(12) % 3 if "softmax" in end or end == "logits" else rng.integers(2, size=(12, 3))


KINDS = ("module", "float file", "uint8 file", "folder")
#: Each kind and each end twice or more. The full suite has all pairs.
QUICK = {(KINDS[(n + shift) % 4], end) for n, end in enumerate(ENDS) for shift in (0, 1)}
PAIRS = [
    pair if pair in QUICK else pytest.param(*pair, marks=pytest.mark.full)
    for pair in itertools.product(KINDS, ENDS)
]


@pytest.mark.parametrize(("kind", "end"), PAIRS)
def test_a_rate_of_0_leaves_the_sources_answers(kind, end, tmp_path, rng):
    net, samples, expected = case(kind, end, tmp_path, rng)
    y = targets_for(end, rng)
    for x in (samples, samples.transpose(0, 3, 1, 2)):
        model = (Regressor if end == "numbers" else Classifier)(net, **STILL).fit(x, y).partial_fit(x, y)
        answers = model.predict(x) if end == "numbers" else model.predict_proba(x)
        np.testing.assert_allclose(answers, expected, atol=1e-4)

    arrays = {"arrays": {"x_train": samples, "y_train": y}, "validation_ratio": 0}
    workflow = StandardWorkflow(
        layers=net,
        loader_name="arrays",
        loader_config=arrays | {"pipeline": net.signature.input.pipeline(), "normalization_type": "none"},
        loss_function="mse" if end == "numbers" else "softmax" if y.ndim == 1 else "binary",
        gd_config={"learning_rate": 0, "weights_decay": 0.5},
        decision_config={"max_epochs": 1},
    )
    workflow.initialize(device=device_for("numpy"))
    workflow.run()
    answers = load_model(workflow, device="numpy").predict(samples)
    np.testing.assert_allclose(answers.reshape(12, 3), expected, atol=1e-4)


def fine_tuned(weights, **loading):
    workflow = FineTuning(
        weights=weights,
        head_learning_rate=0,
        gd_config={"learning_rate": 0, "weights_decay": 0.5},
        decision_config={"max_epochs": 1},
        **loading,
    )
    workflow.initialize(device=device_for("numpy"))
    workflow.run()
    return load_model(workflow, device="numpy")


@pytest.mark.parametrize("end", ["logits", "softmax of a map"])
@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_fine_tuning_keeps_the_classes_that_a_model_knows_by_name(end, layout, tmp_path, rng):
    _, images, expected = case("folder", end, tmp_path, rng)
    x = images if layout == "NHWC" else images.transpose(0, 3, 1, 2)
    loading = {"arrays": {"x_train": x, "y_train": NAMES * 4}, "layout": layout}
    model = fine_tuned(tmp_path, loader_name="arrays", loader_config=loading)
    assert model.class_names == NAMES[::-1]
    np.testing.assert_allclose(model.predict(x), expected[:, ::-1], atol=1e-4)


def test_fine_tuning_gives_bytes_to_a_model_that_scales_them_itself(tmp_path, rng, caplog):
    images = rng.integers(256, size=(12, 6, 5, 3), dtype="u1")
    module = nn.Sequential(TakesBytes(), body()[:3], nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 9))
    np.savez(tmp_path / "data.npz", x_train=images, y_train=np.arange(12) % 2)
    path = exported(module, torch.tensor(images[:1]), tmp_path)
    caplog.clear()
    model = fine_tuned(path, loader_config={"data_path": tmp_path / "data.npz"})
    expected = module[:-1](torch.tensor(images)).detach()
    np.testing.assert_allclose(model.features(images).reshape(12, 4), expected, atol=1e-5)
    assert [record.message for record in caplog.records if record.levelname == "WARNING"] == []


def test_fine_tuning_reads_files_with_the_models_filter_crop_and_channel_order(tmp_path, rng):
    processor = {
        "image_processor_type": "MobileViTImageProcessor",
        "size": {"shortest_edge": 8},
        "crop_size": {"height": 6, "width": 5},
        "resample": 3,
    }
    module, crops = nn.Sequential(body(), nn.Flatten()), {}
    for number, name in enumerate(NAMES * 2):
        (path := tmp_path / "photos" / name / f"{number}.png").parent.mkdir(parents=True, exist_ok=True)
        (image := Image.fromarray(rng.integers(256, size=(16, 26, 3), dtype="u1"))).save(path)
        crops[path] = np.array(image.resize((13, 8), Image.Resampling.BICUBIC))[1:7, 4:9, ::-1]
    folder = as_folder(module, tmp_path / "model", processor=processor)
    model = fine_tuned(folder, loader_config={"data_path": tmp_path / "photos"})
    expected = module(torch.tensor(np.stack(list(crops.values()))).permute(0, 3, 1, 2) / 255).softmax(1)
    np.testing.assert_allclose(model.predict(list(crops)), expected.detach().flip(1), atol=1e-5)


@pytest.mark.parametrize(
    ("labels", "class_indices"),
    [
        (["red", "green", "blue"], [2, 1, 0]),
        (["Red", "BLUE"], [2, 0]),
        ([0, 1, 2], [0, 1, 2]),
        ([0.0, 2.0], [0, 2]),
    ],
)
def test_classes_match_by_name_or_else_by_number(labels, class_indices, tmp_path, rng):
    net, images, expected = case("folder", "softmax", tmp_path, rng)
    model = Classifier(net, **STILL).fit(images, np.resize(labels, 12))
    expected = expected[:, class_indices]
    np.testing.assert_allclose(model.predict_proba(images), expected / expected.sum(1)[:, None], atol=1e-4)


def test_a_further_class_leaves_the_known_ones_and_other_classes_get_a_new_head(tmp_path, rng):
    net, images, expected = case("folder", "logits", tmp_path, rng)
    probabilities = Classifier(net, **STILL).fit(images, ["red", "green", "pink"] * 4).predict_proba(images)
    np.testing.assert_allclose(
        probabilities[:, 2] / probabilities[:, 0], expected[:, 0] / expected[:, 1], rtol=1e-3
    )
    probabilities = Classifier(net, **STILL).fit(images, ["a", "b", "c"] * 4).predict_proba(images)
    assert np.abs(np.sort(probabilities) - np.sort(expected)).max() > 0.05


def test_tags_match_the_columns_of_a_data_frame_by_name(tmp_path, rng):
    net, images, expected = case("folder", "sigmoid", tmp_path, rng)
    tags = pd.DataFrame(rng.integers(2, size=(12, 2)), columns=["blue", "red"])
    probabilities = Classifier(net, **STILL).fit(images, tags).predict_proba(images)
    np.testing.assert_allclose(probabilities, expected[:, [2, 0]], atol=1e-4)


@pytest.mark.parametrize(("end", "names"), [("tag logits", None), ("sigmoid", ("well", "ill"))])
def test_a_lone_score_stands_for_two_classes(end, names, rng):
    module, x = nn.Sequential(body(1), ENDS[end][0]).eval(), torch.randn(12, 3, 6, 5)
    net, yes = import_model(module, x), ENDS[end][1](module(x)).detach().numpy()[:, 0]
    net = net.with_signature(net.signature.with_output(class_names=names))
    labels = np.array(names or (False, True))
    model = Classifier(net, class_weight={labels[1].item(): 3}, **STILL).fit(x.numpy(), np.resize(labels, 12))
    positive_index = model.classes_.tolist().index(labels[1])
    np.testing.assert_allclose(model.predict_proba(x.numpy())[:, positive_index], yes, atol=1e-5)
    assert model.predict(x.numpy()).tolist() == labels[(yes >= 0.5).astype(int)].tolist()


class Steps(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.dense = nn.LSTM(2, 4, batch_first=True), nn.Linear(4, 2)

    def forward(self, x):
        return self.dense(self.lstm(x)[0][:, -1])


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (Steps, (7, 2)),
        (lambda: nn.Sequential(nn.Conv1d(2, 3, 3), nn.Flatten(), nn.Linear(15, 2)), (2, 7)),
        (lambda: nn.Sequential(nn.Conv2d(3, 3, 2), nn.Flatten(), nn.Linear(12, 2)), (3, 3, 3)),
        (lambda: nn.Sequential(nn.Conv2d(1, 3, 2), nn.Flatten(), nn.Linear(18, 2)), (1, 3, 4)),
        (lambda: nn.Conv2d(2, 3, 3, padding=1), (2, 4, 5)),
        (lambda: nn.Sequential(nn.Linear(4, 2), nn.Softplus()), (4,)),
    ],
    ids=["lstm", "conv1d", "cube", "grey", "map", "softplus"],
)
def test_samples_in_the_sources_own_layout(make, shape):
    torch.manual_seed(0)
    module, x = make().eval(), 5 + 3 * torch.randn(9, *shape)
    expected = module(x).detach().numpy()
    model = Regressor(import_model(module, x), **STILL).fit(x.numpy(), 2 * expected + 1)
    np.testing.assert_allclose(model.predict(x.numpy()), expected, atol=1e-4)
    again = Regressor(import_model(module, x), epochs=1, device="numpy").fit(x.numpy(), expected)
    assert np.abs(again.predict(x.numpy()) - expected).max() < 0.2


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
@pytest.mark.parametrize("units", ["its own", "others", "untrained"])
def test_a_regressor_starts_in_the_units_of_its_targets(units, optimizer):
    torch.manual_seed(0)
    module, x = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 1)), torch.randn(96, 3)
    module[2].weight.data *= 200
    module[2].bias.data += 300
    y = module(x).detach().numpy()[:, 0]
    if units == "untrained":
        module[2].reset_parameters()
    y, rate = 1.8 * y + 32 if units == "others" else y, 0.03 if units == "untrained" else None
    settings = {"epochs": 25 if rate else 3, "optimizer": optimizer, "learning_rate": rate, "device": "numpy"}
    model = Regressor(import_model(module, x), **settings).fit(x.numpy(), y)
    assert model.score(x.numpy(), y) > (0.9 if rate else 0.999)


@pytest.mark.parametrize("shape", [(3,), (2, 2, 3)])
def test_the_net_of_a_run_keeps_its_scaling_of_samples_and_targets(shape, rng):
    x = rng.normal(50, 9, (40, *shape))
    y = x.reshape(40, -1)[:, :3] @ [3, -2, 1]
    workflow = StandardWorkflow(
        layers=[{"type": "all2all_tanh", "output_sample_shape": 4}, {"type": "all2all"}],
        loader_name="arrays",
        loader_config={"arrays": {"x_train": x, "y_train": y}, "targets": "values"}
        | dict.fromkeys(("normalization_type", "target_normalization_type"), "standard"),
        decision_config={"max_epochs": 2},
    )
    workflow.initialize(device=device_for("numpy"))
    workflow.run()
    model = Regressor(import_model(workflow), **STILL).fit(x[:9] + 20, y[:9] - 70)
    np.testing.assert_allclose(model.predict(x), load_model(workflow, device="numpy").predict(x)[:, 0], 1e-4)
