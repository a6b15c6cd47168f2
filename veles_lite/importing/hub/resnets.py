"""Building a ResNet from its tensors alone, whose shapes give the widths, kernels and groups."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from veles_lite.error import BadFormatError
from veles_lite.importing.builder import Graph, Tensor, Unsupported, trials
from veles_lite.importing.builder.trials import batches_of
from veles_lite.net import Net
from veles_lite.pretrained.checkpoints import Checkpoint

#: The names of the timm architectures that compute exactly what torchvision's ResNets do.
_PLAIN_ARCHITECTURES = re.compile(r"(?:wide_)?resnex?t(\d+)(?:_2|_\d+x\d+d)?")
_DEPTHS = {
    "18": [2, 2, 2, 2],
    "26": [2, 2, 2, 2],
    "34": [3, 4, 6, 3],
    "50": [3, 4, 6, 3],
    "101": [3, 4, 23, 3],
    "152": [3, 8, 36, 3],
    "200": [3, 24, 36, 3],
}
_BATCH_COUNTER = "num_batches_tracked"
_STATISTICS = ("running_mean", "running_var")
_CLASSIFIER, _BODY = "ResNetForImageClassification", "ResNetModel"


class Variant(NamedTuple):
    """How a library names a ResNet's modules, and where it puts the strides. The defaults are torchvision's.

    Each pair of names is that of a convolution and of its batch norm.
    """

    stem: tuple[str, str] = ("conv1", "bn1")
    #: The number of the first stage, and of the first convolution in a block.
    first: int = 1
    #: A block's name, with the numbers of its stage and of the block.
    block: str = "layer{}.{}"
    numbered_pair: tuple[str, str] = ("conv{}", "bn{}")
    shortcut: tuple[str, str] = ("downsample.0", "downsample.1")
    head: str = "fc"
    input_name: str = "x"
    output_name: str = "output"
    #: The number of blocks in each stage, if a config gives that.
    depths: list[int] | None = None
    first_stage_strides: bool = False
    #: Whether a bottleneck block has its stride in the first convolution, and not in the middle one.
    bottleneck_strides_first: bool = False


def variant_in_config(config: Mapping[str, Any]) -> Variant | None:
    """Return the variant of the ResNet that `config` describes, or None if it is not a plain ResNet."""
    if name := _PLAIN_ARCHITECTURES.fullmatch(str(config.get("architecture"))):
        # When timm saves a model, it repeats the pooling among the arguments.
        has_usual_arguments = (config.get("model_args") or {}) in ({}, {"global_pool": "avg"})
        is_plain = has_usual_arguments and config.get("global_pool", "avg") == "avg"
        return Variant(depths=_DEPTHS[name[1]]) if is_plain and name[1] in _DEPTHS else None
    kinds = config.get("architectures")
    if config.get("model_type") != "resnet" or kinds not in ([_CLASSIFIER], [_BODY]):
        return None
    if config.get("hidden_act", "relu") != "relu" or config.get("output_hidden_states"):
        return None
    return _of_transformers("resnet." if kinds == [_CLASSIFIER] else "")._replace(
        depths=config.get("depths", _DEPTHS["50"]),
        first_stage_strides=bool(config.get("downsample_in_first_stage")),
        bottleneck_strides_first=bool(config.get("downsample_in_bottleneck")),
    )


def variant_of_weights(checkpoint: Checkpoint) -> Variant:
    """Return the variant whose names the tensors of `checkpoint` have."""
    for variant in (Variant(), _of_transformers("resnet."), _of_transformers("")):
        if f"{variant.stem[0]}.weight" in checkpoint.shapes:
            return variant
    raise BadFormatError(
        f"{checkpoint.label} holds weights alone, and they are not a ResNet's. "
        "Give the model's hub name, its folder with config.json, or its .onnx file."
    )


def _of_transformers(prefix: str) -> Variant:
    def pair(module: str) -> tuple[str, str]:
        return f"{module}.convolution", f"{module}.normalization"

    return Variant(
        stem=pair(f"{prefix}embedder.embedder"),
        first=0,
        block=prefix + "encoder.stages.{}.layers.{}",
        numbered_pair=pair("layer.{}"),
        shortcut=pair("shortcut"),
        head="classifier.1",
        input_name="pixel_values",
        output_name="logits" if prefix else "pooler_output",
    )


def read_resnet(checkpoint: Checkpoint, variant: Variant, example: Any, default_size: tuple[int, int]) -> Net:
    arrays = {
        name: checkpoint.read(name, allow_integers=name.endswith(_BATCH_COUNTER))
        for name in checkpoint.shapes
    }
    if not_finite := [name for name, array in arrays.items() if not np.isfinite(array).all()]:
        raise BadFormatError(f"The tensor {not_finite[0]!r} in {checkpoint.label} is not finite.")
    channels = checkpoint.shapes.get(f"{variant.stem[0]}.weight", (0, 3))[1:2]
    batch, *others = batches_of(np.zeros((1, *channels, *default_size)) if example is None else example)
    if others or batch.ndim != 4 or batch.shape[1:2] != channels:
        raise BadFormatError(
            f"{checkpoint.label} takes one example, of the shape (batch, {', '.join(map(str, channels))}, "
            f"height, width), not {batch.shape}{' and more' if others else ''}."
        )

    def read(graph: Graph) -> None:
        reader = _Reader(graph, variant, arrays)
        try:
            reader.read(graph.input(variant.input_name, (graph.batch_size, *batch.shape[1:])))
        except (Unsupported, ArithmeticError, IndexError, ValueError) as error:
            raise BadFormatError(
                f"{checkpoint.label} does not fit a plain ResNet at {graph.scope!r}: {error}."
            ) from None

    # A ResNet cannot depend on the batch size, so one size is enough.
    return trials.build(
        read, {variant.input_name: batch.shape[1:]}, trials.TRIAL_BATCH_SIZES[:1], label=checkpoint.label
    )


class _Reader:
    """Adds a ResNet to the graph, and takes each tensor from the checkpoint exactly once."""

    def __init__(self, graph: Graph, variant: Variant, arrays: Mapping[str, np.ndarray]) -> None:
        self._graph, self._variant = graph, variant
        self._unused = {
            name: graph.constant(array, name, learned=not name.endswith((*_STATISTICS, _BATCH_COUNTER)))
            for name, array in arrays.items()
        }
        graph.state = [x.base for x in self._unused.values()]  # type: ignore[misc]

    def read(self, x: Tensor) -> None:
        graph, variant = self._graph, self._variant
        x = self._relu(self._conv_and_norm(x, variant.stem, stride=2), "relu")
        graph.scope = "maxpool"
        x = graph.node("MaxPool", x, kernel_shape=(3, 3), strides=(2, 2), pads=(1,) * 4)
        depths: list[int] = []
        for stage in itertools.count(variant.first):
            names = (variant.block.format(stage, number) for number in itertools.count())
            if not (blocks := list(itertools.takewhile(self._convolutions_of, names))):
                break
            downsamples = bool(depths) or variant.first_stage_strides
            for name in blocks:
                x = self._block(x, name, stride=2 if downsamples and name == blocks[0] else 1)
            depths.append(len(blocks))
        if not depths or variant.depths not in (None, depths):
            raise Unsupported(f"its stages have {depths} blocks, not {variant.depths or 'some'!s:.100}")
        self._add_head(x)
        if spare := [name for name in self._unused if not name.endswith(_BATCH_COUNTER)]:
            raise Unsupported(f"it has no place for {spare[0]!r:.200}")

    def _add_head(self, x: Tensor) -> None:
        graph, head, output = self._graph, self._variant.head, self._variant.output_name
        graph.scope = "global_pool"
        y = graph.node("GlobalAveragePool", x)
        if output == "pooler_output":
            graph.output("last_hidden_state", x)
        else:
            y = graph.node("Flatten", y)
        if f"{head}.weight" in self._unused:
            y = graph.node("Linear", y, self._take(head, "weight"), self._take(head, "bias"))
        graph.output(output, y)

    def _convolutions_of(self, block: str) -> list[tuple[str, ...]]:
        """Return the names of each convolution in `block` and of its batch norm. There are up to three."""
        numbers = range(self._variant.first, self._variant.first + 3)
        pairs = [
            tuple(f"{block}.{name.format(number)}" for name in self._variant.numbered_pair)
            for number in numbers
        ]
        return [pair for pair in pairs if f"{pair[0]}.weight" in self._unused]

    def _block(self, x: Tensor, name: str, stride: int) -> Tensor:
        y, convolutions = x, self._convolutions_of(name)
        strides_in_middle = len(convolutions) == 3 and not self._variant.bottleneck_strides_first
        strided = convolutions[1] if strides_in_middle else convolutions[0]
        for pair in convolutions:
            y = self._conv_and_norm(y, pair, stride if pair is strided else 1)
            if pair is not convolutions[-1]:
                y = self._relu(y, f"{pair[1]}.relu")
        if y.shape != x.shape or stride > 1:
            x = self._conv_and_norm(x, tuple(f"{name}.{part}" for part in self._variant.shortcut), stride)
        self._graph.scope = f"{name}.add"
        return self._relu(self._graph.formula("x0 + x1", y, x), f"{name}.relu")

    def _conv_and_norm(self, x: Tensor, names: tuple[str, ...], stride: int) -> Tensor:
        weights = self._take(names[0], "weight")
        pads, group = [size // 2 for size in weights.shape[2:]] * 2, x.shape[1] // weights.shape[1]
        x = self._graph.node("Conv", x, weights, strides=(stride, stride), pads=pads, group=group)
        arrays = [self._take(names[1], name) for name in ("weight", "bias", *_STATISTICS)]
        return self._graph.node("BatchNormalization", x, *arrays)

    def _relu(self, x: Tensor, name: str) -> Tensor:
        self._graph.scope = name
        return self._graph.formula("relu(x0)", x)

    def _take(self, module: str, name: str) -> Tensor:
        self._graph.scope = module
        if (key := f"{module}.{name}") not in self._unused:
            raise Unsupported(f"it lacks {key!r}")
        return self._unused.pop(key)
