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
_PLAIN = re.compile(r"(?:wide_)?resnex?t(\d+)(?:_2|_\d+x\d+d)?")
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


class Form(NamedTuple):
    """How a library names a ResNet's modules, and where it puts the strides. The defaults are torchvision's.

    Each pair of names is that of a convolution and of its batch norm.
    """

    stem: tuple[str, str] = ("conv1", "bn1")
    #: Stages, and the convolutions in a block, count from `first`.
    first: int = 1
    block: str = "layer{}.{}"
    step: tuple[str, str] = ("conv{}", "bn{}")
    shortcut: tuple[str, str] = ("downsample.0", "downsample.1")
    head: str = "fc"
    #: The names of the input and of the output.
    ends: tuple[str, str] = ("x", "output")
    #: The blocks in each stage, where a config states them.
    depths: Any = None
    first_stage_strides: bool = False
    bottleneck_strides_first: bool = False


def form_in(config: Mapping[str, Any]) -> Form | None:
    """Return the form of the ResNet that `config` describes, or None if it is not a plain ResNet."""
    if name := _PLAIN.fullmatch(str(config.get("architecture"))):
        is_plain = not config.get("model_args") and config.get("global_pool", "avg") == "avg"
        return Form(depths=_DEPTHS[name[1]]) if is_plain and name[1] in _DEPTHS else None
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


def form_of(checkpoint: Checkpoint) -> Form:
    """Return the form whose names the tensors of `checkpoint` have."""
    for form in (Form(), _of_transformers("resnet."), _of_transformers("")):
        if f"{form.stem[0]}.weight" in checkpoint.shapes:
            return form
    raise BadFormatError(
        f"{checkpoint.label} holds weights alone, and they are not a ResNet's. "
        "Give the model's hub name, its folder with config.json, or its .onnx file."
    )


def _of_transformers(prefix: str) -> Form:
    def pair(module: str) -> tuple[str, str]:
        return f"{module}.convolution", f"{module}.normalization"

    stem, block = pair(f"{prefix}embedder.embedder"), f"{prefix}encoder.stages.{{}}.layers.{{}}"
    ends = "pixel_values", "logits" if prefix else "pooler_output"
    return Form(stem, 0, block, pair("layer.{}"), pair("shortcut"), "classifier.1", ends)


def read_resnet(checkpoint: Checkpoint, form: Form, example: Any, usual_size: tuple[int, int]) -> Net:
    arrays = {name: checkpoint.read(name, whole=name.endswith(_BATCH_COUNTER)) for name in checkpoint.shapes}
    if spoiled := [name for name, array in arrays.items() if not np.isfinite(array).all()]:
        raise BadFormatError(f"The tensor {spoiled[0]!r} in {checkpoint.label} is not finite.")
    channels = checkpoint.shapes.get(f"{form.stem[0]}.weight", (0, 3))[1:2]
    batch, *others = batches_of(np.zeros((1, *channels, *usual_size)) if example is None else example)
    if others or batch.ndim != 4 or batch.shape[1:2] != channels:
        raise BadFormatError(
            f"{checkpoint.label} takes one example, of the shape (batch, {', '.join(map(str, channels))}, "
            f"height, width), not {batch.shape}{' and more' if others else ''}."
        )

    def read(graph: Graph) -> None:
        reader = _Reader(graph, form, arrays)
        try:
            reader.read(graph.input(form.ends[0], (graph.batch_size, *batch.shape[1:])))
        except (Unsupported, ArithmeticError, IndexError, ValueError) as misfit:
            raise BadFormatError(
                f"{checkpoint.label} does not fit a plain ResNet at {graph.scope!r}: {misfit}."
            ) from None

    return trials.build(read, {form.ends[0]: batch.shape[1:]}, trials.FREE_BATCH[:1], label=checkpoint.label)


class _Reader:
    """Adds a ResNet to the graph, and takes each tensor from the checkpoint exactly once."""

    def __init__(self, graph: Graph, form: Form, arrays: Mapping[str, np.ndarray]) -> None:
        self._graph, self._form = graph, form
        self._left = {
            name: graph.constant(array, name, learned=not name.endswith((*_STATISTICS, _BATCH_COUNTER)))
            for name, array in arrays.items()
        }
        graph.state = [x.base for x in self._left.values()]  # type: ignore[misc]

    def read(self, x: Tensor) -> None:
        graph, form = self._graph, self._form
        x = self._rectified(self._normalised(x, form.stem, 2), "relu")
        graph.scope = "maxpool"
        x = graph.node("MaxPool", x, kernel_shape=(3, 3), strides=(2, 2), pads=(1,) * 4)
        depths: list[int] = []
        for stage in itertools.count(form.first):
            names = (form.block.format(stage, number) for number in itertools.count())
            if not (blocks := list(itertools.takewhile(self._steps_of, names))):
                break
            for name in blocks:
                x = self._block(
                    x, name, 2 if name == blocks[0] and (depths or form.first_stage_strides) else 1
                )
            depths.append(len(blocks))
        if not depths or form.depths not in (None, depths):
            raise Unsupported(f"its stages have {depths} blocks, not {form.depths or 'some'!s:.100}")
        self._finish(x)
        if spare := [name for name in self._left if not name.endswith(_BATCH_COUNTER)]:
            raise Unsupported(f"it has no place for {spare[0]!r:.200}")

    def _finish(self, x: Tensor) -> None:
        graph, head, output = self._graph, self._form.head, self._form.ends[1]
        graph.scope = "global_pool"
        y = graph.node("GlobalAveragePool", x)
        if output == "pooler_output":
            graph.output("last_hidden_state", x)
        else:
            y = graph.node("Flatten", y)
        if f"{head}.weight" in self._left:
            y = graph.node("Linear", y, self._take(head, "weight"), self._take(head, "bias"))
        graph.output(output, y)

    def _steps_of(self, block: str) -> list[tuple[str, ...]]:
        numbers = range(self._form.first, self._form.first + 3)
        pairs = [tuple(f"{block}.{name.format(number)}" for name in self._form.step) for number in numbers]
        return [pair for pair in pairs if f"{pair[0]}.weight" in self._left]

    def _block(self, x: Tensor, name: str, stride: int) -> Tensor:
        y, steps = x, self._steps_of(name)
        strides_in_middle = len(steps) == 3 and not self._form.bottleneck_strides_first
        striding = steps[1] if strides_in_middle else steps[0]
        for step in steps:
            y = self._normalised(y, step, stride if step is striding else 1)
            y = y if step is steps[-1] else self._rectified(y, f"{step[1]}.relu")
        if y.shape != x.shape or stride > 1:
            x = self._normalised(x, tuple(f"{name}.{part}" for part in self._form.shortcut), stride)
        self._graph.scope = f"{name}.add"
        return self._rectified(self._graph.formula("x0 + x1", y, x), f"{name}.relu")

    def _normalised(self, x: Tensor, names: tuple[str, ...], stride: int) -> Tensor:
        weights = self._take(names[0], "weight")
        pads, group = [size // 2 for size in weights.shape[2:]] * 2, x.shape[1] // weights.shape[1]
        x = self._graph.node("Conv", x, weights, strides=(stride, stride), pads=pads, group=group)
        arrays = [self._take(names[1], name) for name in ("weight", "bias", *_STATISTICS)]
        return self._graph.node("BatchNormalization", x, *arrays)

    def _rectified(self, x: Tensor, name: str) -> Tensor:
        self._graph.scope = name
        return self._graph.formula("relu(x0)", x)

    def _take(self, module: str, name: str) -> Tensor:
        self._graph.scope = module
        if (key := f"{module}.{name}") not in self._left:
            raise Unsupported(f"it lacks {key!r}")
        return self._left.pop(key)
