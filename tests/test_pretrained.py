import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from tests.support import assert_close, device_for
from veles_lite import net as nets
from veles_lite.accelerated_units import AcceleratedWorkflow
from veles_lite.dummy import DummyUnit
from veles_lite.error import BadFormatError, ConfigError, LoaderError, MissingExtraError
from veles_lite.memory import Array
from veles_lite.net.layer_list import node_of, resolve_layers
from veles_lite.net.lowering import link_in_turn, make_forwards
from veles_lite.pretrained import PretrainedWeights, load_pretrained
from veles_lite.znicz.blocks import residual_block, resnet18

HUB_MODEL = "timm/resnet18.a1_in1k"


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        projection = [nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)]
        self.downsample = nn.Sequential(*(projection if stride > 1 else []))

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


class ResNet18(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.layer1 = nn.Sequential(Block(64, 64, 1), Block(64, 64, 1))
        self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Block(n // 2, n, 2), Block(n, n, 1)) for n in (128, 256, 512)
        )
        self.fc = nn.Linear(512, 1000)

    def forward(self, x):
        x = nn.functional.max_pool2d(self.bn1(self.conv1(x)).relu(), 3, 2, 1)
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


class Net(AcceleratedWorkflow):
    """The forward units of a layer list, outside training."""

    def __init__(self, layers, images):
        super().__init__(None)
        source = DummyUnit(images=Array(images.copy())), "images"
        net = nets.Net({"input": None}, map(node_of, resolve_layers(layers)), [])
        self.forwards = list(make_forwards(self, net, {"input": source}).values())
        link_in_turn([*self.forwards, self.end_point], [self.start_point])
        for unit in self.forwards:
            unit.training = False

    def result(self, attribute="output"):
        self.run()
        return np.array(getattr(self.forwards[-1], attribute))


def by_torch(model, images):
    with torch.no_grad():
        y = model.eval()(torch.from_numpy(images).movedim(3, 1))
    return (y.movedim(1, 3) if y.ndim == 4 else y).numpy()


def saved(tensors, folder):
    save_file(tensors, folder / "model.safetensors")
    return folder / "model.safetensors"


@pytest.fixture(autouse=True)
def seeded_torch():
    torch.manual_seed(0)


@pytest.fixture
def images(rng):
    return rng.standard_normal((2, 6, 5, 3), np.float32)


@pytest.fixture
def model():
    return nn.Sequential(nn.Conv2d(3, 4, (3, 2)), nn.ReLU(), nn.Flatten(), nn.Linear(64, 7))


@pytest.fixture
def net(images):
    conv = {"type": "conv_relu", "name": "0", "n_kernels": 4, "kx": 2, "ky": 3}
    net = Net([conv, {"type": "all2all", "name": "3", "output_sample_shape": 7}], images)
    net.initialize(device=device_for("numpy"))
    return net


@pytest.mark.parametrize("backend", ["numpy", "cpu"])
def test_resnet18_with_generated_weights(backend, rng, tmp_path):
    model, images = ResNet18(), rng.standard_normal((2, 37, 45, 3), np.float32)
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1:
            tensor.uniform_(*((0.5, 1.5) if name.endswith(("weight", "var")) else (-0.1, 0.1)))
    net = Net(resnet18(1000), images)
    PretrainedWeights(net, source=saved(model.state_dict(), tmp_path))
    net.initialize(device=device_for(backend))
    assert_close(net.result("logits"), by_torch(model, images), 1e-5)


def test_resnet18_with_the_real_weights(rng):
    hub = pytest.importorskip("huggingface_hub")
    try:
        file = hub.hf_hub_download(HUB_MODEL, "model.safetensors")
    except hub.errors.LocalEntryNotFoundError as error:
        pytest.skip(f"The hub cannot be reached for {HUB_MODEL}: {error!r}")
    model, images = ResNet18(), rng.standard_normal((2, 37, 45, 3), np.float32)
    model.load_state_dict(load_file(file))
    net = Net(resnet18(1000), images)
    net.initialize(device=device_for("cpu"))
    load_pretrained(net, HUB_MODEL)
    np.testing.assert_allclose(
        net.result("logits"), by_torch(model, images), rtol=0, atol=1e-3, equal_nan=False
    )


def test_layouts_of_grouped_dense_and_transposed_layers(images, tmp_path):
    model = nn.Sequential(
        nn.Conv2d(3, 6, (3, 2), groups=3),
        nn.Flatten(),
        nn.Linear(96, 24),
        nn.Unflatten(1, (4, 3, 2)),
        nn.ConvTranspose2d(4, 5, (2, 3)),
    )
    dense = {"output_sample_shape": (3, 2, 4), "weights_transposed": True}
    layers = [
        {"type": "conv", "name": "encode", "n_kernels": 6, "kx": 2, "ky": 3, "groups": 3},
        {"type": "all2all", "name": "2", **dense},
        {"type": "deconv", "name": "4", "n_kernels": 5, "kx": 3, "ky": 2},
    ]
    net = Net(layers, images)
    net.initialize(device=device_for("numpy"))
    load_pretrained(net, saved(model.state_dict(), tmp_path).parent, names={"encode": "0"})
    assert_close(net.result(), by_torch(model, images), 1e-5)


@pytest.mark.parametrize(
    ("prefix", "dtype"),
    [("", torch.float64), ("module.", torch.float16), ("_orig_mod.module.", torch.bfloat16)],
)
def test_files_as_people_save_them(net, model, images, tmp_path, prefix, dtype):
    tensors = {prefix + name: tensor for name, tensor in model.to(dtype).state_dict().items()}
    load_pretrained(net, str(saved(tensors, tmp_path)))
    assert_close(net.result(), by_torch(model.float(), images), 1e-5)


def test_skipped_layers_keep_their_own_weights(net, model, tmp_path):
    head = np.array(net["3"].weights)
    tensors = model.state_dict() | {"3.weight": torch.ones(2, 2), "extra.a.bias": torch.ones(1)}
    load_pretrained(net, saved(tensors, tmp_path), skip=["3", "extra.*"])
    np.testing.assert_array_equal(net["3"].weights, head)
    np.testing.assert_array_equal(net["0"].bias, model[0].bias.detach())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"3.bias": None, "3.bais": torch.ones(7)}, r"lacks the tensor '3.bias'.*Did you mean '3.bais'"),
        ({"3.weight": torch.ones(64, 7)}, r"'3.weight' .* has the shape \(64, 7\), .* needs \(7, 64\)"),
        ({"5.weight": torch.ones(1)}, "no place for the tensor '5.weight'"),
        ({"3.bias": torch.ones(7, dtype=torch.int8)}, "'3.bias' .* is I8"),
        ({"3.bias": torch.full((7,), torch.nan)}, "'3.bias' .* holds NaN"),
    ],
)
def test_a_bad_tensor_is_named_and_nothing_changes(net, model, tmp_path, change, message):
    tensors = {name: tensor for name, tensor in (model.state_dict() | change).items() if tensor is not None}
    before = net.result()
    with pytest.raises(BadFormatError, match=message):
        load_pretrained(net, saved(tensors, tmp_path))
    np.testing.assert_array_equal(net.result(), before)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda file: file.write_bytes(file.read_bytes()[:-9]), "cut short"),
        (lambda file: file.write_bytes(b""), "cut short"),
        (lambda file: torch.save({}, file), "safetensors.torch.save_file"),
        (lambda file: file.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
    ],
)
def test_other_files_are_explained(net, model, tmp_path, spoil, message):
    spoil(file := saved(model.state_dict(), tmp_path))
    with pytest.raises(BadFormatError, match=message):
        load_pretrained(net, file)


@pytest.mark.parametrize("keywords", [{"skip": "fc"}, {"names": {"fc": "3"}}])
def test_an_unknown_layer_name_is_refused(net, model, tmp_path, keywords):
    with pytest.raises(ConfigError, match="'fc', which is no layer"):
        load_pretrained(net, saved(model.state_dict(), tmp_path), **keywords)


def test_only_a_hub_name_goes_to_the_hub(net, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    (tmp_path / "models").mkdir()
    for path in ("models/resnet", "modles/resnet.safetensors", "resnet", "models", "a/b/c"):
        with pytest.raises(LoaderError, match="no file of weights"):
            load_pretrained(net, path)
    with pytest.raises(MissingExtraError, match=r"\[hub\]"):
        load_pretrained(net, HUB_MODEL)


def test_a_failed_download_names_the_model(net, monkeypatch):
    def refuse(repo_id, filename, revision):
        raise OSError(f"no route for {revision}")

    monkeypatch.setitem(sys.modules, "huggingface_hub", DummyUnit(hf_hub_download=refuse))
    with pytest.raises(LoaderError, match="'owner/model': no route for v2"):
        load_pretrained(net, "owner/model@v2")


def test_initializing_again_keeps_what_was_learnt(net, model, tmp_path):
    PretrainedWeights(net, source=saved(model.state_dict(), tmp_path))
    net.initialize()
    assert net["3"].bias.mem.any()
    net["3"].bias.assign(0)
    net.initialize()
    assert not net["3"].bias.mem.any()


def test_a_block_that_changes_channels_needs_a_projection(images):
    net = Net(residual_block("wide", "input", 8, project=True), images)
    net.initialize(device=device_for("numpy"))
    assert net.result().shape == (2, 6, 5, 8)
    with pytest.raises(BadFormatError, match=r"'wide' needs .* 'wide.bn2' gives \(2, 6, 5, 8\)"):
        Net(residual_block("wide", "input", 8), images).initialize(device=device_for("numpy"))


def test_resnet18_of_another_width(images):
    net = Net(resnet18(10, width=4), images)
    net.initialize(device=device_for("numpy"))
    assert (net["avgpool"].output.shape, net.result().shape) == ((2, 32), (2, 10))
