"""A model's signature is worked out at import and saved, so that the model predicts as in its own library."""

import json
import warnings
from importlib.machinery import ModuleSpec
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from torch import nn

from benchmarks.server import form, serving
from tests.importing.test_hub import IMAGES, VIT, timm_folder, transformers_folder, write
from tests.importing.test_pixels import PHOTOS
from tests.snapshots.support import images, trained
from tests.support import assert_close, device_for
from veles_lite import import_model, load_model, save_model
from veles_lite.cli import main
from veles_lite.error import BadFormatError
from veles_lite.net import Net
from veles_lite.signature import Input, Signature
from veles_lite.sizing import Sizing
from veles_lite.znicz.standard_workflow import StandardWorkflow

RESNET = {"embedding_size": 4, "hidden_sizes": [4], "depths": [1]}
NAMES = {"id2label": {0: "red", 1: "green", 2: "blue"}}


class Ending(nn.Module):
    """Two convolutions of 3 classes, whose maps `end` turns into the output."""

    def __init__(self, end):
        super().__init__()
        self.one, self.two, self.end = nn.Conv2d(3, 3, 1), nn.Conv2d(3, 3, 1), end

    def forward(self, x):
        return self.end(self.one(x.float()), self.two(x.float()))


def pooled(y):
    return y.mean((2, 3))


def exported(module, example, path):
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module.eval(), (example,), path, dynamo=False)
    return path


GROUPS = torch.tensor([[1.0, 0], [1, 0], [0, 1]])


@pytest.mark.parametrize(
    ("end", "meaning"),
    [
        (lambda a, b: pooled(a), None),
        (lambda a, b: pooled(a).relu(), None),
        (lambda a, b: pooled(a).tanh(), None),
        (lambda a, b: pooled(a).softmax(1) * 2, None),
        (lambda a, b: pooled(a).log_softmax(1), "logits"),
        (lambda a, b: a.mean((2, 3), keepdim=True).softmax(1), "probabilities"),
        (lambda a, b: a.softmax(1), "probabilities"),
        (lambda a, b: pooled(a).exp() / pooled(a).exp().sum(1, keepdim=True), "probabilities"),
        (lambda a, b: (pooled(a).softmax(1) + pooled(b).softmax(1)) / 2, "probabilities"),
        (lambda a, b: pooled(a).softmax(1) @ GROUPS, "probabilities"),
        (lambda a, b: pooled(a).sigmoid().clamp(1e-6, 1 - 1e-6), "independent_probabilities"),
        (lambda a, b: (pooled(a)[:, :1] / 2).tanh() / 2 + 0.5, "independent_probabilities"),
    ],
)
def test_outputs_are_judged_by_what_they_do(end, meaning, tmp_path):
    torch.manual_seed(0)
    output = import_model(
        exported(Ending(end), torch.zeros(1, 3, 4, 4), tmp_path / "a.onnx")
    ).signature.output
    assert (output.meaning, output.activation) == (meaning, "softmax" if meaning == "logits" else None)


def test_a_model_that_takes_bytes_is_given_them_as_they_are(tmp_path):
    module, example = Ending(lambda a, b: a), torch.zeros(1, 3, 4, 5, dtype=torch.uint8)
    for net in (import_model(module, example), import_model(exported(module, example, tmp_path / "a.onnx"))):
        taken = net.signature.input
        assert (taken.dtype, taken.layout, taken.size, taken.mean, taken.std) == (
            "uint8",
            "NCHW",
            (4, 5),
            0,
            1,
        )
        assert net.signature.output.is_map
    assert import_model(module, example.float()).signature.input.pipeline() == []


def of_timm(folder):
    import timm

    module, _ = timm_folder(folder, pretrained_cfg=(stated := IMAGES | {"crop_mode": "border"}))
    module.pretrained_cfg = stated | {"label_names": list("abc")}
    transform = timm.data.create_transform(**timm.data.resolve_data_config(pretrained_cfg=stated))
    return module, module(torch.stack(list(map(transform, PHOTOS)))).softmax(1)


def of_transformers(processor, activation, file="preprocessor_config", **settings):
    def make(folder):
        import transformers

        module, _ = transformers_folder(folder, "ResNetForImageClassification", **RESNET, **NAMES, **settings)
        (folder / "preprocessor_config.json").unlink()
        write(
            folder,
            None,
            **{file: {"image_processor": processor} if file == "processor_config" else processor},
        )
        x = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")(
            PHOTOS, return_tensors="pt"
        )
        return None, activation(module(**x).logits)

    return make


MOBILEVIT = {"image_processor_type": "MobileViTImageProcessor", "size": 36, "crop_size": 32}
OBLONG = {"image_processor_type": "ViTImageProcessor", "size": {"height": 24, "width": 40}}
MODELS = {
    "timm": of_timm,
    "bgr": of_transformers(MOBILEVIT, lambda y: y.softmax(1)),
    "tags": of_transformers(
        OBLONG, torch.sigmoid, "processor_config", problem_type="multi_label_classification"
    ),
    "numbers": of_transformers({"size": 32}, lambda y: y, problem_type="regression"),
}


@pytest.mark.parametrize("kind", MODELS)
def test_by_any_route_the_answers_are_the_librarys(kind, tmp_path):
    module, expected = MODELS[kind](folder := tmp_path / "model")
    expected, net = expected.detach().numpy(), import_model(folder)
    assert np.ptp(expected, axis=0).max() > 1e-3  # The images matter.
    sources = [folder, net, *([module] if module else [])]
    for name, source in (("net", net), ("folder", folder)):
        for suffix in (".safetensors", ".onnx"):
            save_model(source, path := tmp_path / f"{name}{suffix}")
            sources += [path] if module else [path, import_model(path)]  # timm's is slow to import.
    names = {"timm": list("abc"), "numbers": None}.get(kind, ["red", "green", "blue"])
    for source in sources:
        model = load_model(source, device="numpy", batch_size=3)
        assert_close(model.predict(PHOTOS), expected)
        assert model.class_names == names
    assert import_model(tmp_path / "net.safetensors").signature == net.signature
    samples = np.stack([np.asarray(net.signature.input.resize.apply(photo)) for photo in PHOTOS])
    session = onnxruntime.InferenceSession(tmp_path / "folder.onnx")
    assert_close(session.run(None, {"samples": samples.astype("f")})[0], expected)


def test_reversed_channels_on_a_device(tmp_path):
    _, expected = MODELS["bgr"](tmp_path)
    assert_close(load_model(tmp_path, device=device_for("cpu")).predict(PHOTOS), expected.detach().numpy())


def test_the_commands_and_the_server_give_the_librarys_answers(tmp_path):
    expected = MODELS["tags"](folder := tmp_path / "model")[1].detach().numpy()[:1]
    PHOTOS[0].save(photo := tmp_path / "photo.png")
    assert main(["export", str(folder), str(tmp_path / "net.onnx")]) == 0
    for source in (folder, tmp_path / "net.onnx"):
        assert main(["predict", str(source), str(photo), "-a", "numpy", "-o", str(tmp_path / "y.npy")]) == 0
        assert_close(np.load(tmp_path / "y.npy"), expected)
    with serving(folder, "-a", "numpy") as server:
        (record,) = server.ask("/predict", *form({"photo.png": photo.read_bytes()})).json["predictions"]
    assert_close(np.float32([[record["probabilities"][name] for name in ("red", "green", "blue")]]), expected)


def test_a_refused_preprocessing_still_leaves_tensors(tmp_path, capsys):
    processor = {
        "image_processor_type": "DetrImageProcessor",
        "size": {"shortest_edge": 32, "longest_edge": 64},
    }
    module, _ = transformers_folder(tmp_path, "ResNetForImageClassification", processor, **RESNET)
    x = torch.randn(2, 3, 32, 32)
    expected, model = module(x).logits.detach().numpy(), load_model(tmp_path, device="numpy")
    assert_close(import_model(tmp_path).run(x, device="numpy"), expected)
    assert_close(model.predict(x.numpy()), expected)
    with pytest.raises(BadFormatError, match="DetrImageProcessor"):
        model.predict(PHOTOS[0])
    PHOTOS[0].save(tmp_path / "photo.png")
    assert main(["predict", str(tmp_path), str(tmp_path / "photo.png"), "-a", "numpy"]) == 2
    assert "image_processor_type='DetrImageProcessor'" in capsys.readouterr().err


def test_a_backbone_gives_its_pooled_features_and_no_classes(tmp_path):
    module, _ = transformers_folder(tmp_path, "ViTModel", {"size": 32}, **VIT)
    model = load_model(tmp_path, device="numpy")
    x = (
        np.asarray(PHOTOS[0].resize((32, 32), Image.Resampling.BILINEAR), "f").transpose(2, 0, 1)[None]
        / 127.5
        - 1
    )
    assert_close(model.predict(PHOTOS[0]), module(torch.tensor(x)).pooler_output.detach().numpy())
    assert model.class_names is None


def test_a_net_that_has_lost_an_output_is_stored(tmp_path):
    from veles_lite.net.passes import drop_unused

    net = import_model(exported(Ending(lambda a, b: (a, b)), torch.zeros(1, 3, 4, 4), tmp_path / "a.onnx"))
    save_model(drop_unused(net.changed(outputs=net.outputs[:1])), tmp_path / "a.safetensors")
    assert len(import_model(tmp_path / "a.safetensors").signature.outputs) == 1


def test_timm_names_the_classes_of_imagenet():
    import timm

    from veles_lite.importing.configs import _IMAGENET_LISTS, read_config

    for count in _IMAGENET_LISTS:
        subset = timm.data.infer_imagenet_subset({"num_classes": count})
        names = read_config({"architecture": "a", "num_classes": count}, {}, "It").class_names
        assert list(names) == timm.data.ImageNetInfo(subset).label_descriptions()


@pytest.mark.parametrize(
    "spec", [None, ModuleSpec("timm", None, is_package=True)], ids=["absent", "a folder"]
)
def test_without_timm_no_class_names_come_from_the_working_folder(spec, tmp_path, monkeypatch):
    from veles_lite.importing.configs import read_config

    (folder := tmp_path / "data" / "_info").mkdir(parents=True)
    (folder / "imagenet_synset_to_lemma.txt").write_text("n1\tstray")
    (folder / "imagenet_synsets.txt").write_text("n1\n" * 1000)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: spec)
    assert read_config({"architecture": "a", "num_classes": 1000}, {}, "It").class_names is None


def test_a_new_head_forgets_the_old_ones_classes(tmp_path):
    timm_folder(tmp_path)
    net = import_model(tmp_path, np.zeros((1, 3, 16, 20)))
    headless = net.with_new_head().signature
    assert headless.output.class_names is None and headless.output.shape is None
    assert headless.input == net.signature.input and headless.input.resize.scaled == (17, 22)


def test_the_signature_of_a_run_follows_from_its_preprocessing(tmp_path):
    arrays = images((8, 8, 3))
    for number, (pixels, label) in enumerate(zip(arrays["x_train"], arrays["y_train"], strict=True)):
        (tmp_path / "photos" / label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / "photos" / label / f"{number}.png")
    halved = {"type": "normalize", "mean": 1, "std": 2}
    pipeline = [
        {"type": "center_crop", "size": 6},
        {"type": "normalize", "mean": [1, 2, 3], "std": 10},
        halved,
    ]
    loader = {"data_path": tmp_path / "photos", "pipeline": pipeline}
    run = trained(
        StandardWorkflow(
            layers=[{"type": "softmax"}], loader_config=loader, decision_config={"max_epochs": 1}
        )
    )
    save_model(run, tmp_path / "run.safetensors")
    save_model(import_model(run), tmp_path / "net.safetensors")
    for source in (run, tmp_path / "run.safetensors", tmp_path / "net.safetensors"):
        signature = import_model(source).signature
        sizing = Sizing((6, 6), (8, 8), "cover")
        assert signature.input == Input("input", (6, 6, 3), "NHWC", resize=sizing, mean=(11, 12, 13), std=20)
        assert (signature.output.meaning, signature.output.class_names) == (
            "probabilities",
            ("ant", "bee", "cow"),
        )


def test_the_signature_of_a_regression_has_the_targets_units():
    x, y = np.random.default_rng(0).normal(size=(40, 2)), np.linspace(290, 310, 40)[:, None]
    loader = {"arrays": {"x_train": x, "y_train": y}, "target_normalization_type": "standard"}
    settings = {"loader_name": "arrays", "loader_config": loader, "decision_config": {"max_epochs": 1}}
    run = trained(StandardWorkflow(layers=[{"type": "all2all"}], loss_function="mse", **settings))
    net = import_model(run)
    output = net.signature.output
    assert output.meaning == "numbers"
    answers = (net.run(x, device="numpy") * output.std + output.mean).astype(np.float32)
    assert_close(answers, load_model(run, device="numpy").predict(x))


@pytest.mark.parametrize(
    "spoiled",
    [
        {"resize": "fold"},
        {"mean": 0, "std": 0},
        {"colour": 1},
        {"shape": ["a"]},
        {"refusal": 1},
        {"threshold": 2},
        {"value_range": [1]},
    ],
)
@pytest.mark.parametrize("end", ["inputs", "outputs"])
def test_a_damaged_signature(end, spoiled):
    stored = Net.from_layers([{"type": "softmax", "output_sample_shape": 2}], 3).signature.to_stored()
    assert Signature.from_stored(json.loads(json.dumps(stored))).to_stored() == stored
    with pytest.raises(BadFormatError, match="signature is damaged"):
        Signature.from_stored(stored | {end: [stored[end][0] | spoiled]})


#: These files are never made again. Those of version 2 were written by a release.
STORED = Path(__file__).parents[1] / "snapshots"


@pytest.mark.parametrize(
    ("name", "expected"),
    [("version_2_hub_model", [0.338934, 0.387753, 0.273313]), ("version_3", [0.340476, 0.381663, 0.277861])],
)
def test_a_stored_import_keeps_its_pixels_and_answers(name, expected):
    places = np.arange(21 * 34 * 3).reshape(21, 34, 3)
    photo = Image.fromarray((places * places * 7919 % 10007 % 256).astype(np.uint8))
    model = load_model(STORED / f"{name}.safetensors", device="numpy")
    assert_close(model.predict(photo)[0], expected, 1e-5)
    assert model.class_names == ["ant", "bee", "cow"]


def test_a_net_of_version_2_still_takes_tensors_and_knows_its_statistics():
    path = STORED / "version_2_hub_net.safetensors"
    answer = load_model(path, device="numpy").predict(np.ones((1, 8, 8, 3), np.float32))
    assert_close(answer[0], [-0.358364, 0.293987, 0.182181], 1e-5)
    signature = import_model(path).signature
    assert signature.input.mean == (127.5, 102, 76.5) and signature.input.resize is None
    assert signature.output.class_names == ("ant", "bee", "cow")


def test_inspect_says_what_the_output_means(tmp_path, capsys):
    MODELS["tags"](tmp_path)
    assert main(["inspect", str(tmp_path)]) == 0
    assert "'logits' holds independent logits: 'red', 'green', 'blue'." in capsys.readouterr().out


@pytest.mark.parametrize("seed", range(20))
def test_a_lone_output_is_judged_alike_whatever_its_weights(seed):
    meanings = []
    for kind in ("all2all", "all2all_relu", "all2all_sigmoid"):
        net = Net.from_layers([{"type": kind, "output_sample_shape": 1}], 1 + seed % 4).changed(seed=seed)
        meanings.append(net.with_state().signature.output.meaning)
    assert meanings == [None, None, "independent_probabilities"]


@pytest.mark.parametrize("by_name", [True, False])
def test_a_net_for_images_still_takes_its_sources_tensors(by_name, tmp_path):
    MODELS["bgr"](tmp_path)
    net, x = import_model(tmp_path), np.random.default_rng(0).standard_normal((2, 3, 32, 32), np.float32)
    assert_close(
        load_model(tmp_path if by_name else net, device="numpy").predict(x), net.run(x, device="numpy")
    )


def test_a_published_segmentation_model_gives_masks_at_the_images_size(tmp_path):
    module = Ending(lambda a, b: a)
    module.one.weight.data, module.one.bias.data = torch.eye(3)[..., None, None], torch.zeros(3)
    config = NAMES | {"model_type": "segformer", "architectures": ["SegformerForSemanticSegmentation"]}
    write(tmp_path, None, config=config, preprocessor_config={"size": 16})
    exported(module, torch.zeros(1, 3, 16, 16), tmp_path / "model.onnx")
    classes = np.repeat([[2] * 16 + [1] * 48], 20, 0)
    model = load_model(tmp_path, device="numpy")
    (mask,) = model.predict_classes(Image.fromarray(255 * np.eye(3, dtype=np.uint8)[classes]))
    assert model.class_names == ["red", "green", "blue"] and np.array_equal(mask, classes)
