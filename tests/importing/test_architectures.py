"""Whole architectures, from PyTorch and from its ONNX exports: small ones, and in a full run the real."""

import copy
import functools
import itertools
import warnings

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.importing.families import FAMILIES, of_timm, of_torchvision
from tests.importing.zoo import assert_like_module, awake
from tests.support import assert_close, device_for
from veles_lite import import_model, prng, save_model
from veles_lite.snapshots import resume, save_snapshot
from veles_lite.znicz.standard_workflow import StandardWorkflow


class UNet(nn.Module):
    """It goes up by a transposed convolution and by interpolation, in turns."""

    def __init__(self, widths, channels=3, classes=2):
        super().__init__()
        self.first, self.last = self.block(channels, widths[0]), nn.Conv2d(widths[0], classes, 1)
        self.down, self.up, self.merge = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        for level, (outer, inner) in enumerate(itertools.pairwise(widths)):
            smooth = nn.Sequential(nn.Upsample(None, 2, "bilinear", True), nn.Conv2d(inner, outer, 1))
            self.down.append(self.block(outer, inner))
            self.up.append(smooth if level % 2 else nn.ConvTranspose2d(inner, outer, 2, 2))
            self.merge.append(self.block(2 * outer, outer))

    @staticmethod
    def block(inputs, outputs):
        steps = (
            (nn.Conv2d(n, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs))
            for n in (inputs, outputs)
        )
        return nn.Sequential(*(layer for step in steps for layer in (*step, nn.ReLU(inplace=True))))

    def forward(self, x):
        levels = [self.first(x)]
        for down in self.down:
            levels.append(down(F.max_pool2d(levels[-1], 2)))
        x = levels.pop()
        for up, merge in zip(self.up[::-1], self.merge[::-1], strict=True):
            x = merge(torch.cat([levels.pop(), up(x)], 1))
        return self.last(x)


def mobilenet(models):
    block = functools.partial(models.mobilenetv3.InvertedResidualConfig, dilation=1, width_mult=1)
    blocks = [block(8, 3, 8, 8, False, "RE", 1), block(8, 5, 16, 8, True, "HS", 2)]
    return functools.partial(models.MobileNetV3, blocks, 16)


def efficientnet(models):
    blocks = [models.efficientnet.MBConvConfig(*row) for row in ((1, 3, 1, 8, 8, 1), (2, 5, 2, 8, 8, 2))]
    return functools.partial(models.EfficientNet, blocks, 0.2)


def convnext(models):
    stages = [models.convnext.CNBlockConfig(8, 16, 1), models.convnext.CNBlockConfig(16, None, 1)]
    return functools.partial(models.ConvNeXt, stages, 0.1)


SMALL = {
    "ResNet-50": of_timm("resnet50", 48, layers=(2, 1, 1, 1), channels=(4, 4, 8, 8)),
    "MobileNetV3": of_torchvision(mobilenet, 16),
    "EfficientNet-B0": of_torchvision(efficientnet, 16),
    "DenseNet-121": of_torchvision(lambda m: functools.partial(m.DenseNet, 4, (2, 1), 8, 2), 16),
    "ShuffleNetV2": of_torchvision(lambda m: functools.partial(m.ShuffleNetV2, [2, 1, 1], [8] * 5), 48),
    "ConvNeXt-T": of_torchvision(convnext, 16),
    "ViT-Ti": of_timm("vit_tiny_patch16_224", img_size=32, depth=2, embed_dim=12, drop_path_rate=0.1),
    "U-Net": (lambda: UNet([4, 4, 8]), (3, 8, 8)),
}
REAL = {
    "ResNet-50": of_torchvision("resnet50", 224),
    "MobileNetV3": of_torchvision("mobilenet_v3_large", 224),
    "EfficientNet-B0": of_torchvision("efficientnet_b0", 224),
    "DenseNet-121": of_torchvision("densenet121", 224),
    "ShuffleNetV2": of_torchvision("shufflenet_v2_x1_0", 224),
    "ConvNeXt-T": of_torchvision("convnext_tiny", 224),
    "ViT-Ti": of_timm("vit_tiny_patch16_224", 224, drop_path_rate=0.1),
    "U-Net": (lambda: UNet([32, 64, 128, 256, 512]), (3, 128, 128)),
}
#: Attention transposes to separate its heads, and a channel shuffle is a transpose. Other nets may have none.
MOST_TRANSPOSES = {
    "ViT-Ti": lambda net: 4 * count(net, "activation_softmax"),
    "ShuffleNetV2": lambda net: count(net, "concat"),
}


def count(net, layer_type):
    return sum(node.type == layer_type for node in net.nodes)


def made(make, shape, samples):
    """Return a module and a batch. Its batch norms get real statistics, so that values keep their scale."""
    torch.manual_seed(0)
    module, x = make(), torch.randn(samples, *shape)
    norms = {part: part.momentum for part in module.modules() if isinstance(part, nn.BatchNorm2d)}
    with torch.no_grad():
        for part in norms:
            part.momentum = 1
        awake(module).train()(torch.randn(4, *shape))
        for part, momentum in norms.items():
            part.momentum = momentum
            part.running_var += 0.1 * part.running_var.mean()
    return module.eval(), x


def cases(quick=SMALL):
    """Only a full run takes the real ones, and the small ones that are not `quick`."""
    full = pytest.mark.full
    small = [pytest.param((n, SMALL), id=f"small {n}", marks=() if n in quick else full) for n in SMALL]
    real = [pytest.param((name, REAL), id=f"real {name}", marks=full) for name in REAL]
    return pytest.mark.parametrize("case", small + real, indirect=True)


@pytest.fixture
def case(request):
    name, table = request.param
    samples, backend = (3, "numpy") if table is SMALL else (2, "cpu")
    return name, *made(*table[name], samples), device_for(backend)


def assert_is_usable(net, name, module, x, device, folder):
    """It gives the module's outputs, trains, resumes to the bit, and is exported again."""
    with torch.no_grad():
        expected = module(x).numpy()
    assert_close(net.run(x, device=device), expected, 1e-3)
    assert count(net, "transpose") <= MOST_TRANSPOSES.get(name, lambda _: 0)(net)

    def workflow(epochs):
        samples = np.moveaxis(x.numpy(), 1, -1)
        answers = np.arange(len(x)) % 2 if expected.ndim == 2 else samples[..., :2]
        prng.seed(0)
        return StandardWorkflow(
            layers=net.with_new_head() if expected.ndim == 2 else net,
            loss_function="softmax" if expected.ndim == 2 else "mse",
            loader_name="arrays",
            loader_config={"arrays": {"x_train": samples, "y_train": answers}, "validation_ratio": 0},
            gd_config={"optimizer": "adam", "learning_rate": 1e-4},
            decision_config={"max_epochs": epochs},
        )

    def finished(run):
        run.run()
        return run.net.state_dict()

    (run := workflow(1)).initialize(device=device)
    early = finished(run)
    save_snapshot(run, folder / "early.safetensors")
    run.decision.max_epochs = 2
    straight = finished(run)
    resume(run := workflow(2), folder / "early.safetensors", device=device)
    assert all(np.array_equal(values, straight[key]) for key, values in finished(run).items())
    moved = [key for key in straight if (straight[key] != early[key]).any()]
    assert len(moved) > 0.7 * len(straight) and all(np.isfinite(straight[key]).all() for key in moved)

    save_model(trained := run.net, folder / "ours.onnx")
    session = onnxruntime.InferenceSession(folder / "ours.onnx")
    (found,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    assert_close(found, trained.run(x, device=device), 1e-3)


@cases()
def test_from_pytorch(case, tmp_path):
    _, module, x, _ = case
    assert_is_usable(import_model(module, x[:1]), *case, tmp_path)


@cases()
def test_gradients(case):
    """This uses float64, since rounding in float32 may flip a ReLU, which changes a gradient a lot."""
    _, module, x, device = case
    module, x = copy.deepcopy(module).double(), x.double()
    net = import_model(module, x)
    for training in (False, True):
        assert_like_module(net, module, [x], device, training, 1e-6)


def through_onnx(case, path, dynamo):
    _, module, x, _ = case
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (x[:1],), path, dynamo=dynamo, verbose=False)
    return import_model(path)


@cases()
def test_from_the_tracing_exporter(case, tmp_path):
    assert_is_usable(through_onnx(case, tmp_path / "theirs.onnx", dynamo=False), *case, tmp_path)


@cases(quick=["ViT-Ti", "ConvNeXt-T"])
def test_from_the_dynamo_exporter(case, tmp_path):
    assert_is_usable(through_onnx(case, tmp_path / "theirs.onnx", dynamo=True), *case, tmp_path)


@pytest.mark.full
@pytest.mark.parametrize("name", FAMILIES)
def test_other_families(name):
    torch.manual_seed(0)
    make, shape = FAMILIES[name]
    module, x = awake(make()).double(), torch.randn(2, *shape, dtype=torch.float64)
    assert_like_module(import_model(module, x), module, [x], tolerance=1e-5)
