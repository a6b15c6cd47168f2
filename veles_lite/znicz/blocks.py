"""Functions that return layer lists for common nets and their parts.

In a layer's dictionary, ``"->"`` holds the settings of its forward unit. The layers of a ResNet have the
names of PyTorch's modules.
"""

import math
from collections.abc import Sequence
from typing import Any

from veles_lite.error import ConfigError
from veles_lite.settings import integer
from veles_lite.support.arithmetic import ceil_div

__all__ = [
    "attention",
    "recurrent_stack",
    "residual_block",
    "resnet18",
    "sequence_net",
    "small_net",
    "unet",
    "waves",
]

Layer = dict[str, Any]

#: The range of the number of convolutions in `sequence_net`.
_MIN_LEVELS, _MAX_LEVELS = 2, 6


def residual_block(
    name: str, source: str, n_kernels: int, *, sliding: int = 1, project: bool | None = None
) -> list[Layer]:
    """Return two 3x3 convolutions of the layer `source`, and their sum with it, which is called `name`.

    With `project`, the shortcut is a 1x1 convolution. It must be one if the block changes the number of
    channels, and by default is one if the stride `sliding` is above 1.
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
    """Return a ResNet-18 with `width` channels in its first stage. Without `classes`, the data sizes it."""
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
    """Return a small net, without a head, for samples of `sample_shape`.

    Images are halved, by a convolution and a pooling layer each time, until a side is shorter than 8.
    """
    layers: list[Layer] = []
    side = min(sample_shape[:2]) if len(sample_shape) == 3 else 0  # Only images get convolutions.
    kernels = 16
    while side >= 8:
        layers += [
            {"type": "conv_relu", "->": {"n_kernels": kernels, "kx": 3, "ky": 3, "padding": 1}},
            {"type": "max_pooling", "->": {"kx": 2, "ky": 2}},
        ]
        side, kernels = side // 2, min(2 * kernels, 128)
    return [*layers, {"type": "all2all_relu", "->": {"output_sample_shape": 128}}]


def sequence_net(
    sample_shape: Sequence[int], *, n_tokens: int | None = None, pools: bool = True
) -> list[Layer]:
    """Return a small net, without a head, for sequences: convolutions whose dilation doubles each time.

    With `n_tokens` it begins with an embedding. With `pools` it ends in the mean and the maximum over the
    steps, and otherwise it gives features for each step.
    """
    layers: list[Layer] = []
    if n_tokens is not None:
        layers.append(
            {"type": "embedding", "name": "embedding", "n_tokens": n_tokens, "output_sample_shape": 32}
        )
    receptive_field = 1
    for level in range(_MAX_LEVELS):
        if level >= _MIN_LEVELS and 2 * receptive_field >= sample_shape[0]:
            break
        window: Layer = {"kx": 7, "dilation": 2**level, "padding": "same", "include_bias": False}
        layers.append({"type": "conv1d", "name": f"conv{level + 1}", "n_kernels": 48, **window})
        layers.append(_batch_norm(f"bn{level + 1}", "relu"))
        receptive_field += (window["kx"] - 1) * window["dilation"]
    if not pools:
        return layers
    poolings = {
        kind: {"type": f"global_{kind}_pooling", "name": kind, "inputs": [layers[-1]["name"]]}
        for kind in ("avg", "max")
    }
    return [*layers, *poolings.values(), {"type": "concat", "name": "features", "inputs": list(poolings)}]


def recurrent_stack(
    kind: str,
    units: int,
    depth: int,
    *,
    name: str | None = None,
    dropout: float = 0,
    returns: str = "last",
    bidirectional: bool = False,
) -> list[Layer]:
    """Return `depth` layers of the type `kind`, ``"lstm"`` or ``"gru"``, with any `dropout` between them.

    The last one is called `name`, and `returns` is its setting.
    """
    integer(1)(depth, "depth", "a recurrent stack")
    name, layers = name or kind, list[Layer]()
    each = {"type": kind, "output_sample_shape": units, "bidirectional": bidirectional}
    for level in range(depth - 1):
        layers.append(each | {"name": f"{name}.l{level}", "returns": "all"})
        if dropout:
            layers.append({"type": "dropout", "name": f"{name}.dropout{level}", "dropout_ratio": dropout})
    return [*layers, each | {"name": name, "returns": returns}]


def attention(name: str, source: str, channels: int, *, heads: int = 1, causal: bool = False) -> list[Layer]:
    """Return self-attention (Vaswani and others, 2017) over the steps of the layer `source`.

    No step attends to padding, nor if `causal` to a later step. The last layer is called `name`, and has
    `channels` channels.
    """
    integer(1)(heads, "heads", f"the block {name!r}")
    if channels % heads:
        raise ConfigError(f"The block {name!r} has {heads} heads, which must divide its {channels} channels.")

    def layer(kind: str, suffix: str, *inputs: str, **settings: Any) -> Layer:
        """Return the layer ``name + suffix``. Its `inputs` are suffixes too, or else `source`."""
        names = [each if each == source else f"{name}{each}" for each in inputs]
        return {"type": kind, "name": f"{name}{suffix}", "->": settings} | (
            {"inputs": names} if names else {}
        )

    def by_head(role: str) -> list[Layer]:
        """Return layers that project `source` to (heads, steps, channels of a head)."""
        return [
            layer("dense", f".{role}", source, output_sample_shape=channels),
            layer("reshape", f".{role}.parts", shape=(-1, heads, channels // heads), layout="NHWC"),
            layer("transpose", f".{role}.heads", axes=(2, 1, 3)),
        ]

    # Padding is 0 in every layer's output, so ".real" is 1 at real steps and 0 at padding. For a causal mask,
    # its running sum numbers the steps from 1.
    mask_layers = [
        layer("slice", ".channel", source, axes=-1, stops=1),
        layer("expression", ".real", formula="0 * detach(x) + 1"),
    ]
    keys = layer("reshape", ".keys", shape=(1, 1, -1), layout="NHWC")
    if causal:
        queries = layer("reshape", ".queries", ".places", shape=(1, -1, 1), layout="NHWC")
        mask_layers += [layer("cumulative_sum", ".places", axis=1), keys, queries]
        is_visible, mask_inputs = "(x1 > 0) * (x1 <= x2)", [".keys", ".queries"]
    else:
        mask_layers.append(keys)
        is_visible, mask_inputs = "x1 > 0", [".keys"]
    # This scales the scores, and gives hidden steps a score whose softmax is 0.
    formula = f"where({is_visible}, x0 * {(channels // heads) ** -0.5!r}, -1e30)"
    return [
        *(each for role in ("query", "key", "value") for each in by_head(role)),
        *mask_layers,
        layer("matmul", ".scores", ".query.heads", ".key.heads", transpose_b=True),
        layer("expression", ".masked", ".scores", *mask_inputs, formula=formula),
        layer("activation_softmax", ".shares"),
        layer("matmul", ".mixed", ".shares", ".value.heads"),
        layer("transpose", ".by_step", axes=(2, 1, 3)),
        layer("reshape", ".joined", shape=(-1, channels)),
        layer("dense", ".output", output_sample_shape=channels),
        layer("expression", "", ".output", ".real", formula="x0 * x1"),
    ]


def waves(columns: int, *, count: int = 64, frequency: float = 30.0) -> list[Layer]:
    """Return layers that give each of a row's `columns`, and `count` fixed sine waves of it.

    The columns should be standardised, and `frequency` is the deviation of the waves' random frequencies.
    These Fourier features let a net tell exact values apart, as trees do. That helps where values recur.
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
    """Return a U-Net for images of `sample_shape`, which it halves `depth` times.

    It starts with `width` channels, and doubles them at each level. It ends in a logit for each class at each
    pixel, and the data sizes that last layer.
    """
    sizes = [
        (ceil_div(sample_shape[0], 2**level), ceil_div(sample_shape[1], 2**level))
        for level in range(depth + 1)
    ]
    # Levels at which the images would be a single pixel wide or high are left out.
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
    """Return a convolution without a bias, since the batch normalisation after it would cancel that."""
    geometry = {"kx": size, "ky": size, "sliding": sliding, "padding": size // 2}
    return {"type": "conv", "name": name, "->": {"n_kernels": n_kernels, **geometry, "include_bias": False}}


def _batch_norm(name: str, activation: str) -> Layer:
    return {"type": "batch_norm", "name": name, "->": {"activation": activation}}
