"""Functions that return lists of layers, named as PyTorch's ResNets name their modules."""

from typing import Any

from veles_lite.error import ConfigError

__all__ = ["residual_block", "resnet18"]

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


def _conv(name: str, n_kernels: int, size: int, sliding: int) -> Layer:
    """A convolution without the bias that the batch normalisation after it would take away."""
    geometry = {"kx": size, "ky": size, "sliding": sliding, "padding": size // 2}
    return {"type": "conv", "name": name, "->": {"n_kernels": n_kernels, **geometry, "include_bias": False}}


def _batch_norm(name: str, activation: str) -> Layer:
    return {"type": "batch_norm", "name": name, "->": {"activation": activation}}
