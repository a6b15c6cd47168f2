"""Hub names and model folders. The hub is a stand-in that serves a folder."""

import json
import pickle
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.importing.zoo import awake
from tests.support import assert_close, device_for
from veles_lite import import_model, load_model
from veles_lite.dummy import DummyUnit
from veles_lite.error import BadFormatError, LoaderError, MissingExtraError, UserError
from veles_lite.importing.hub import read_bare_resnet, resnets
from veles_lite.signature import Input, Output
from veles_lite.sizing import Sizing

IMAGES = {"input_size": [3, 32, 40], "mean": [0.1, 0.2, 0.3], "std": [0.4, 0.5, 0.6], "crop_pct": 0.9}


def write(folder, tensors, **files):
    folder.mkdir(exist_ok=True)
    if tensors is not None:
        save_file({name: x.contiguous() for name, x in tensors.items()}, folder / "model.safetensors")
    for name, settings in files.items():
        (folder / f"{name}.json").write_text(json.dumps(settings))
    return folder


def timm_folder(folder, architecture="resnet18", **more):
    """Save a model as timm does. A ResNet can be narrow, since its widths are read from its tensors."""
    import timm

    narrow = {"channels": (16, 16, 32, 32)} if "res" in architecture and not more else {}
    module = awake(timm.create_model(architecture, num_classes=3, **narrow, **more.get("model_args", {})))
    config = {"architecture": architecture, "num_classes": 3, "label_names": list("abc")}
    return module.eval(), write(
        folder, module.state_dict(), config=config | {"pretrained_cfg": IMAGES} | more
    )


def transformers_folder(folder, kind, processor=None, **settings):
    import transformers

    model_class = getattr(transformers, kind)
    module = awake(model_class(model_class.config_class(**settings))).eval()
    module.save_pretrained(folder)
    return module, write(folder, None, preprocessor_config=processor or {"size": 32, "crop_size": 32})


def assert_gives(net, module, size, device="numpy", **keywords):
    x = torch.randn(2, 3, *size)
    expected, found = module(x, **keywords), net.run(x, device=device)
    expected = [expected] if torch.is_tensor(expected) else expected.to_tuple()
    for found_array, expected_array in zip(
        found if isinstance(found, tuple) else [found], expected, strict=True
    ):
        assert_close(found_array, expected_array.detach().numpy())


def assert_has_the_state_of(net, module):
    state = net.state_dict()
    assert state.keys() == module.state_dict().keys()
    for name, tensor in module.state_dict().items():
        np.testing.assert_array_equal(state[name], tensor.numpy(), strict=True)


@pytest.fixture
def without_libraries(monkeypatch):
    def take_away():
        for name in ("timm", "transformers", "onnx"):
            monkeypatch.setitem(sys.modules, name, None)

    return take_away


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves the folder "served" under any name, and notes what is fetched."""
    fetched = []

    def download(repo_id, filename, revision):
        fetched.append((repo_id, filename, revision))
        return str(tmp_path / "served" / filename)

    def listing(repo_id, revision):
        return [str(path.relative_to(tmp_path / "served")) for path in (tmp_path / "served").rglob("*.*")]

    stand_in = DummyUnit(hf_hub_download=download, list_repo_files=listing, fetched=fetched)
    monkeypatch.setattr("veles_lite.pretrained.finding.import_extra", lambda *_: stand_in)
    return stand_in


@pytest.mark.parametrize("architecture", ["resnet18", "resnext50_32x4d"])
def test_a_resnet_of_timm(architecture, tmp_path, without_libraries):
    module, folder = timm_folder(tmp_path, architecture)
    without_libraries()
    net = import_model(folder)
    assert_gives(net, module, (32, 40))
    assert_has_the_state_of(net, module)
    assert set(net.gradients(np.ones((1, 3, 32, 40)), err_output=np.ones((1, 3)), device="numpy")) == set(
        dict(module.named_parameters())
    )
    sizing = Sizing((32, 40), (35, 44), "cover", "bicubic", "round")
    statistics = {"mean": (25.5, 51, 76.5), "std": (102, 127.5, 153)}
    assert net.signature.input == Input("x", (3, 32, 40), "NCHW", "float32", sizing, **statistics)
    assert net.signature.output == Output("output", "fc", (3,), "NC", "logits", ("a", "b", "c"))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ResNetForImageClassification", {}),
        (
            "ResNetForImageClassification",
            {"downsample_in_bottleneck": True, "downsample_in_first_stage": True},
        ),
        ("ResNetModel", {"layer_type": "basic"}),
    ],
)
def test_a_resnet_of_transformers(kind, settings, tmp_path, without_libraries):
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [2, 1]}
    module, folder = transformers_folder(tmp_path, kind, **sizes, **settings)
    without_libraries()
    assert_gives(net := import_model(folder), module, (32, 32))
    assert_has_the_state_of(net, module)
    assert_gives(import_model(folder, np.zeros((5, 3, 20, 24))), module, (20, 24))


def test_a_resnet_needs_neither_torch_nor_onnx(tmp_path):
    script = """
import sys, PIL.Image, veles_lite
veles_lite.load_model(sys.argv[1], device="numpy", batch_size=1).predict(PIL.Image.new("RGB", (50, 40)))
print({"torch", "onnx", "timm"} & {*sys.modules})
"""
    run = subprocess.run(
        [sys.executable, "-c", script, timm_folder(tmp_path)[1]], capture_output=True, text=True
    )
    assert run.stdout == "set()\n", run.stderr


def test_bare_weights(tmp_path):
    module, _ = timm_folder(tmp_path / "whole")
    folder = write(tmp_path / "bare", {f"module.{name}": x for name, x in module.state_dict().items()})
    assert_gives(read_bare_resnet(folder / "model.safetensors", np.zeros((1, 3, 16, 16))), module, (16, 16))
    assert import_model(folder).inputs["x"].sample_shape == (224, 224, 3)
    with pytest.raises(BadFormatError, match="not a ResNet's"):
        import_model(write(tmp_path / "other", {"stem.weight": torch.ones(1)}))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda state: state.update({"layer1.0.se.fc1.bias": torch.ones(2)}), "no place for 'layer1.0.se"),
        (lambda state: state.pop("layer2.0.bn1.bias"), "lacks 'layer2.0.bn1.bias'"),
        (
            lambda state: [state.pop(name) for name in list(state) if "layer4.1" in name],
            r"\[2, 2, 2, 1\] blocks",
        ),
        (lambda state: state["fc.bias"].fill_(np.inf), "'fc.bias' .* is not finite"),
        (lambda state: state.update({"bn1.running_var": torch.ones(5)}), "at 'bn1'"),
        (lambda state: state.update({"layer1.0.conv2.weight": torch.ones(5)}), "at 'layer1.0.conv2'"),
    ],
)
def test_every_tensor_of_a_resnet_must_fit(spoil, message, tmp_path):
    state = load_file(timm_folder(tmp_path / "whole")[1] / "model.safetensors")
    spoil(state)
    with pytest.raises(BadFormatError, match=message):
        import_model(write(tmp_path / "spoiled", state, config={"architecture": "resnet18"}))


@pytest.mark.parametrize(
    ("config", "extra"),
    [
        ({"architecture": "resnet50d"}, "timm"),
        ({"architecture": "resnet18", "model_args": {"act_layer": "gelu"}}, "timm"),
        ({"architecture": "resnet18", "global_pool": "max"}, "timm"),
        ({"model_type": "resnet", "architectures": ["ResNetModel"], "hidden_act": "silu"}, "transformers"),
    ],
)
def test_other_models_name_their_extra(config, extra, tmp_path, without_libraries):
    without_libraries()
    with pytest.raises(MissingExtraError, match=rf"pip install .*\[{extra}\]"):
        import_model(write(tmp_path, {}, config=config))


@pytest.mark.parametrize(
    "text",
    [
        "{",
        "[]",
        *(
            json.dumps({"architecture": "resnet18", "pretrained_cfg": each})
            for each in (
                5,
                {"input_size": [3, 10**9, 10**9]},
                {"std": [0, 1, 1]},
                {"mean": [1, 2]},
                {"mean": "grey"},
            )
        ),
    ],
)
def test_a_damaged_config(text, tmp_path):
    (write(tmp_path, {}) / "config.json").write_text(text)
    with pytest.raises(
        BadFormatError, match=r"config\.json .* cannot be read|config .* has an invalid setting"
    ):
        import_model(tmp_path)


def test_a_name_fetches_only_what_it_needs(hub, tmp_path):
    module, folder = timm_folder(tmp_path / "served")
    (folder / "pytorch_model.bin").touch()
    assert_gives(import_model("owner/model@v2"), module, (32, 40))
    assert set(hub.fetched) == {("owner/model", name, "v2") for name in ("config.json", "model.safetensors")}


def test_offline_the_cache_is_the_folder(hub, tmp_path):
    def refuse(*_, **__):
        raise OSError("offline")

    module, _ = timm_folder(tmp_path / "served")
    hub.list_repo_files = refuse
    assert_gives(import_model("owner/model"), module, (32, 40))
    hub.hf_hub_download = refuse
    with pytest.raises(LoaderError, match="'owner/model': offline"):
        import_model("owner/model")


def test_a_mistyped_path_does_not_go_to_the_hub(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    hub.list_repo_files = lambda **_: hub.fetched.append("a listing")
    for path in ("models/resnet", "modles/a.safetensors", "modles/a.onnx", "modles/a.pt", "resnet", "a/b/c"):
        with pytest.raises(UserError):
            import_model(path)
    assert not hub.fetched


class Trap:
    """Unpickling it makes a folder."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return type(self.path).mkdir, (self.path,)


@pytest.mark.parametrize("config", [{"architecture": "resnet18"}, {"model_type": "vit"}])
def test_pickles_are_never_opened(config, tmp_path):
    folder = write(tmp_path / "model", None, config=config)
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps(Trap(tmp_path / "sprung")))
    with pytest.raises(BadFormatError, match=r"pytorch_model\.bin' is a pickle"):
        import_model(folder)
    write(folder, None, **{"model.safetensors.index": {"weight_map": {"a": "pytorch_model.bin"}}})
    with pytest.raises(BadFormatError, match="not a safetensors file"):
        import_model(folder)
    assert not (tmp_path / "sprung").exists()


VIT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
VIT |= {"image_size": 32, "patch_size": 16}


def with_traps(folder, **settings):
    """Adds a pickle and code that leave a mark, and `settings` that point to them."""
    mark = folder / "sprung"
    for name in ("pytorch_model.bin", "adapter_model.bin"):
        (folder / name).write_bytes(pickle.dumps(Trap(mark)))
    (folder / "own.py").write_text(f"import os; os.mkdir({str(mark)!r})")
    write(folder, None, config=json.loads((folder / "config.json").read_text()) | settings)
    return mark


def test_timm_makes_other_models_and_opens_nothing(tmp_path):
    settings = {"img_size": (32, 40), "patch_size": 8, "depth": 1, "embed_dim": 12}
    module, folder = timm_folder(tmp_path, "vit_tiny_patch16_224", model_args=settings)
    mark = with_traps(folder, model_args=settings | {"checkpoint_path": str(folder / "pytorch_model.bin")})
    assert_gives(net := import_model(folder), module, (32, 40))
    assert_has_the_state_of(net, module)
    assert net.signature.input.mean == (25.5, 51, 76.5) and not mark.exists()
    module.set_input_size((16, 16))
    assert_gives(import_model(folder, np.zeros((1, 3, 16, 16))), module, (16, 16))


def test_transformers_makes_other_models_and_runs_nothing(tmp_path):
    module, folder = transformers_folder(tmp_path, "ViTForImageClassification", **VIT)
    own = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    mark = with_traps(folder, auto_map=own, transformers_weights="adapter_model.bin")
    net = import_model(folder, np.zeros((1, 3, 48, 16)))
    assert_gives(net, module, (48, 16), interpolate_pos_encoding=True)
    assert_has_the_state_of(net, module)
    with_traps(folder, backbone="other/model")
    with pytest.raises(BadFormatError, match="from elsewhere"):
        import_model(folder)
    with_traps(folder, backbone=None, model_type="own")
    with pytest.raises(BadFormatError, match="own code is never run"):
        import_model(folder)
    assert not mark.exists()


def test_weights_in_several_files_and_missing_ones(tmp_path):
    module, _ = transformers_folder(tmp_path / "whole", "ViTModel", **VIT)
    module.pooler = None
    module.save_pretrained(tmp_path / "parts", max_shard_size="10KB")
    assert_gives(import_model(tmp_path / "parts"), module, (32, 32))
    tensors = load_file(tmp_path / "whole" / "model.safetensors")
    del tensors["layernorm.bias"]
    with pytest.raises(BadFormatError, match=r"lacks 1 tensors, such as 'layernorm\.bias'"):
        import_model(write(tmp_path / "whole", tensors))


def test_only_the_image_half_of_clip_is_imported(tmp_path, caplog):
    text = {key: VIT[key] for key in list(VIT)[:4]} | {"vocab_size": 4}
    module, folder = transformers_folder(tmp_path, "CLIPModel", vision_config=VIT, text_config=text)
    assert_gives(import_model(folder), module.vision_model, (32, 32))
    assert "only the half that reads images" in caplog.text


def test_an_onnx_file_is_imported(hub, tmp_path):
    folder = write(tmp_path / "served", None, config={"model_type": "own"}, preprocessor_config={"size": 6})
    (folder / "onnx").mkdir()
    module, sizes = torch.nn.Conv2d(3, 2, 3), {"x": {0: "batch", 2: "height", 3: "width"}}
    for name in ("model.onnx", "model_quantized.onnx"):
        with warnings.catch_warnings(action="ignore"):
            example, path = (torch.zeros(1, 3, 4, 4),), folder / "onnx" / name
            torch.onnx.export(module, example, path, input_names=["x"], dynamic_axes=sizes, dynamo=False)
    assert_gives(import_model("owner/model"), module, (6, 6))
    assert {file for _, file, _ in hub.fetched if "onnx" in file} == {"onnx/model.onnx"}
    (folder / "onnx/model.onnx").rename(folder / "other.onnx")
    with pytest.raises(BadFormatError, match="several ONNX files"):
        import_model(folder)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "kind", "mean"),
    [
        ("timm/resnet50.a1_in1k", None, 0.485),
        ("microsoft/resnet-50", "ResNetForImageClassification", 0.485),
        ("google/vit-base-patch16-224", "ViTForImageClassification", 0.5),
        ("facebook/dinov2-small", "Dinov2Model", 0.485),
    ],
)
def test_real_models(name, kind, mean):
    import timm
    import transformers

    net = import_model(name)
    assert net.signature.input.size == (224, 224) and net.signature.input.mean[0] == pytest.approx(255 * mean)
    module = (
        getattr(transformers, kind).from_pretrained(name)
        if kind
        else timm.create_model(f"hf-hub:{name}", True)
    )
    assert_gives(net, module.eval(), (224, 224), device_for("cpu"))


@pytest.mark.full
@pytest.mark.parametrize(
    "name", ["timm/resnet50.a1_in1k", "microsoft/resnet-50", "google/vit-base-patch16-224"]
)
def test_real_models_answer_for_photos_as_their_libraries_do(name):
    import timm
    import transformers
    from PIL import Image
    from sklearn.datasets import load_sample_images

    boxes = [
        (0, 0, 640, 427),
        (0, 0, 300, 427),
        (330, 0, 640, 427),
        (0, 0, 640, 230),
        (0, 190, 640, 427),
        (150, 80, 500, 330),
    ]
    views = [Image.fromarray(photo).crop(box) for photo in load_sample_images().images for box in boxes]
    if name.startswith("timm/"):
        module = timm.create_model(f"hf-hub:{name}", True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(module))
        with torch.no_grad():
            logits = module(torch.stack(list(map(transform, views))))
    else:
        module = transformers.AutoModelForImageClassification.from_pretrained(name)
        with torch.no_grad():
            logits = module(
                **transformers.AutoImageProcessor.from_pretrained(name)(views, return_tensors="pt")
            ).logits
    model = load_model(name, device=device_for("cpu"), batch_size=4)
    found, expected = model.predict(views), logits.softmax(1).numpy()
    print(f"{name}: at most {np.abs(found - expected).max():.2g} off")
    assert np.array_equal(found.argmax(1), expected.argmax(1)) and np.abs(found - expected).max() < 0.02
    assert model.class_names[442] == "bell cote, bell cot"


def test_a_resnet_as_timm_saves_it_needs_no_library():
    assert resnets.variant_in_config({"architecture": "resnet18", "model_args": {"global_pool": "avg"}})
    assert not resnets.variant_in_config({"architecture": "resnet18", "model_args": {"global_pool": "max"}})
