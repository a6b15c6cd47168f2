"""Functions that return lists of layers. Those of ResNets have the names of PyTorch's modules."""

import math
from collections.abc import Sequence
from typing import Any

from veles_lite.error import ConfigError

__all__ = ["residual_block", "resnet18", "small_net", "unet", "waves"]

Layer = dict[str, Any]


def residual_block(
    name: str, source: str, n_kernels: int, *, sliding: int = 1, project: bool | None = None
) -> list[Layer]:
    """Two 3x3 convolutions of the layer `source`, added to it. The last layer, the sum, is called `name`.

    With `project`, the shortcut is a 1x1 convolution. It must be one if the block changes the number of
    channels, and by default is one if `sliding` is above 1.
    """
    if project is None:
        project = sliding > 1
    if sliding > 1 and not project:
        raise ConfigError(f"The block {name!r} shrinks its input, so its shortcut needs project=True.")
    layers = [
        _conv(f"{name}.conv1", n_kernels, 3, sliding) | {"inputs": [source]},
        _batch_norm(f"{name}.bn1", "relu"),
        _conv(f"{name}.conv2", n_kernels, 3, 1),
        _batch_norm(f"{name}.bn2", "linear"),
    ]
    if project:
        layers.append(_conv(f"{name}.downsample.0", n_kernels, 1, sliding) | {"inputs": [source]})
        layers.append(_batch_norm(f"{name}.downsample.1", "linear"))
    inputs = [f"{name}.bn2", f"{name}.downsample.1" if project else source]
    return [*layers, {"type": "add", "name": name, "inputs": inputs, "->": {"activation": "relu"}}]


def resnet18(classes: int | None = None, *, width: int = 64) -> list[Layer]:
    """ResNet-18, with `width` channels in its first stage. Without `classes`, the data sizes its head."""
    layers: list[Layer] = [
        _conv("conv1", width, 7, 2),
        _batch_norm("bn1", "relu"),
        {"type": "max_pooling", "name": "maxpool", "->": {"kx": 3, "ky": 3, "sliding": 2, "padding": 1}},
    ]
    for stage in range(4):
        for block in range(2):
            sliding = 2 if stage > 0 and block == 0 else 1
            layers += residual_block(
                f"layer{stage + 1}.{block}", layers[-1]["name"], width << stage, sliding=sliding
            )
    head = {} if classes is None else {"output_sample_shape": classes}
    return [
        *layers,
        {"type": "global_avg_pooling", "name": "avgpool"},
        {"type": "softmax", "name": "fc", "->": head},
    ]


def small_net(sample_shape: Sequence[int]) -> list[Layer]:
    """A first net for such samples, up to its head. It halves pictures until they are small."""
    layers: list[Layer] = []
    side, kernels = min(sample_shape[:2]) if len(sample_shape) == 3 else 0, 16
    while side >= 8:
        layers += [
            {"type": "conv_relu", "->": {"n_kernels": kernels, "kx": 3, "ky": 3, "padding": 1}},
            {"type": "max_pooling", "->": {"kx": 2, "ky": 2}},
        ]
        side, kernels = side // 2, min(2 * kernels, 128)
    return [*layers, {"type": "all2all_relu", "->": {"output_sample_shape": 128}}]


def waves(columns: int, *, count: int = 64, frequency: float = 30.0) -> list[Layer]:
    """Each of a row's standardised `columns`, beside `count` fixed sine waves of about that `frequency`.

    With them a net can tell exact values apart, as trees do. That pays where the same values come back.
    """
    filling = {"weights_filling": "gaussian", "weights_stddev": frequency, "bias_filling": "uniform"}
    phases = {"output_sample_shape": count, "bias_stddev": math.pi, **filling}
    return [
        {"type": "reshape", "name": "waves.columns", "->": {"shape": (columns, 1)}},
        {"type": "dense", "name": "waves.phases", "frozen": True, "->": phases},
        {"type": "expression", "name": "waves.sines", "->": {"formula": "sin(x)"}},
        {"type": "concat", "name": "waves", "inputs": ["waves.columns", "waves.sines"]},
    ]


def unet(sample_shape: Sequence[int], *, width: int = 16, depth: int = 3) -> list[Layer]:
    """A U-Net for pictures of `sample_shape`, which it halves `depth` times, doubling `width` channels.

    It ends in a logit for each class at each pixel. The data sizes that last layer.
    """
    sizes = [(-(-sample_shape[0] // 2**level), -(-sample_shape[1] // 2**level)) for level in range(depth + 1)]
    sizes = [size for size in sizes if min(size) > 1] or sizes[:1]

    def stage(name: str, level: int) -> list[Layer]:
        pairs = (
            (_conv(f"{name}.conv{n}", width << level, 3, 1), _batch_norm(f"{name}.bn{n}", "relu"))
            for n in (1, 2)
        )
        return [layer for pair in pairs for layer in pair]

    layers = stage("down0", 0)
    for level in range(1, len(sizes)):
        layers += [
            {"type": "max_pooling", "name": f"down{level}.pool", "kx": 2, "ky": 2},
            *stage(f"down{level}", level),
        ]
    for level in reversed(range(len(sizes) - 1)):
        name = f"up{level}"
        layers += [
            _conv(f"{name}.narrow", width << level, 1, 1),
            {"type": "resize", "name": f"{name}.resize", "size": sizes[level]},
            {"type": "concat", "name": f"{name}.join", "inputs": [f"{name}.resize", f"down{level}.bn2"]},
            *stage(name, level),
        ]
    return [*layers, {"type": "dense", "name": "head"}]


def _conv(name: str, n_kernels: int, size: int, sliding: int) -> Layer:
    """A convolution without the bias that the batch normalisation after it would take away."""
    geometry = {"kx": size, "ky": size, "sliding": sliding, "padding": size // 2}
    return {"type": "conv", "name": name, "->": {"n_kernels": n_kernels, **geometry, "include_bias": False}}


def _batch_norm(name: str, activation: str) -> Layer:
    return {"type": "batch_norm", "name": name, "->": {"activation": activation}}
