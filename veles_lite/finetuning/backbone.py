"""Opens a pretrained net from any source, and finds out what images it takes."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from veles_lite.error import BadFormatError, ConfigError
from veles_lite.importing import import_net, is_foreign
from veles_lite.importing.hub import read_bare_resnet
from veles_lite.importing.onnx import declared_sample_shape
from veles_lite.loader import Normalize
from veles_lite.loader.formats.image_decoding import check_image_size
from veles_lite.net import Net, Value
from veles_lite.net.classifier import classifier_of
from veles_lite.net.shapes import with_shapes
from veles_lite.net.source import source_after_training
from veles_lite.pretrained.finding import find_weights, is_repository
from veles_lite.signature import Input
from veles_lite.snapshots.capture import describe_data
from veles_lite.snapshots.container import Snapshot, checksum_of, read
from veles_lite.snapshots.trained import stored_preprocessing
from veles_lite.workflow import Workflow
from veles_lite.znicz.blocks import resnet18

_log = logging.getLogger("veles_lite")
#: The size at which most models were trained, and a smaller one that keeps training from scratch quick.
_DEFAULT_SIZE, _SCRATCH_SIZE = (224, 224), (128, 128)
#: The numbers of channels that images have: grey, colour, and colour with alpha.
_CHANNELS = (1, 3, 4)


@dataclasses.dataclass(frozen=True)
class Backbone:
    """A net to fine-tune, with what is known about its input."""

    net: Net
    #: How images are prepared for it, as far as its source tells.
    input: Input
    #: The height and width at which images are read.
    size: tuple[int, ...]
    #: Whether neither the source nor the user gave the size.
    is_size_assumed: bool = False
    #: What the snapshot records of its data, if the net comes from a run.
    earlier_data: Mapping[str, Any] | None = None
    #: False for the untrained net that stands in when there are no weights.
    is_trained: bool = True


def open_backbone(source: Any, size: Any = None) -> Backbone:
    """Open `source` for images of `size`, or else of its own size. None gives an untrained ResNet-18."""
    size = None if size is None else check_image_size(size, "image_size")
    if source is None:
        net = Net.from_layers(resnet18(), (*(size or _SCRATCH_SIZE), 3))
        return Backbone(net, net.replace().signature.input, _size_of(net), is_trained=False)
    if isinstance(source, str | os.PathLike) and not is_foreign(source):
        file = find_weights(source)
        if checksum_of(file):  # A snapshot has a checksum, and a file of bare weights has none.
            source = read(file)
    net, has_own_size = _import_at_size(source, size)
    model_input = net.signature.input
    if size is not None and size != image_shape(net)[:2]:
        net = _with_input_size(net, size)
    is_size_known = size or has_own_size or model_input.resize is not None
    return Backbone(net, model_input, _size_of(net), not is_size_known, _training_data_of(source))


def resumed_backbone(snapshot: Snapshot, size: Any) -> Backbone:
    """Return the net of a run's `snapshot`, with that run's preparation of images."""
    net, preprocessing = import_net(snapshot, None), stored_preprocessing(snapshot)
    steps, reader = (preprocessing.pipeline, preprocessing.reader) if preprocessing else ([], None)
    # The signature's mean and std also cover any normalisation in the user's own pipeline, which the resumed
    # workflow applies again. So only the last normalisation, which fine-tuning added, is taken.
    last: dict[str, Any] = next((step for step in reversed(steps) if step["type"] == Normalize.MAPPING), {})
    model_input = dataclasses.replace(
        net.signature.input,
        mean=last.get("mean"),
        std=last.get("std"),
        resize=getattr(reader, "resize", None),
        value_range=getattr(reader, "value_range", None),
        refusal=None,
    )
    size = size or getattr(reader, "image_size", None) or image_shape(net)[:2]
    return Backbone(net, model_input, check_image_size(size, "image_size"))


def image_shape(net: Net) -> tuple[int, ...]:
    """Return the height and width of the net's input, and its channels if it has that axis."""
    x, *others = net.inputs.values()
    if others or x.axes not in ("NHW", "NHWC") or x.channels not in _CHANNELS:
        inputs = " and ".join(map(str, net.inputs.values()))
        raise ConfigError(f"Fine-tuning needs a model that takes one image, and this one takes {inputs}.")
    return x.sample_shape


def _size_of(net: Net) -> tuple[int, ...]:
    return next(iter(net.inputs.values())).sample_shape[:2]


def _import_at_size(source: Any, size: tuple[int, int] | None) -> tuple[Net, bool]:
    """Import `source` for images of `size` if it can take them. Also return whether it has a fixed size."""
    example = None if size is None else np.zeros((1, 3, *size), np.float32)
    if not isinstance(source, str | os.PathLike):
        if is_foreign(source):  # A PyTorch module has no size of its own.
            return import_net(source, np.zeros((1, 3, *(size or _DEFAULT_SIZE)), np.float32)), False
        return import_net(source, None), True
    if is_repository(source):
        if example is not None:
            # The example does not fit a model that is grey or of a fixed size. Any other error recurs below.
            with contextlib.suppress(BadFormatError):
                return import_net(source, example), False
        return import_net(source, None), False
    if not is_foreign(source):
        return read_bare_resnet(find_weights(source), example), False
    shape = declared_sample_shape(source)  # This is an ONNX file, in which None is a dynamic size.
    if len(shape) != 3 or None not in shape:
        return import_net(source, None), True
    default_shape = (*(size or _DEFAULT_SIZE), 3) if shape[-1] in _CHANNELS else (3, *(size or _DEFAULT_SIZE))
    sizes = [fixed or guess for fixed, guess in zip(shape, default_shape, strict=True)]
    return import_net(source, np.zeros((1, *sizes), np.float32)), False


def _with_input_size(net: Net, size: tuple[int, int]) -> Net:
    """Return `net` for images of another `size`. The head will be replaced, so its weights need not fit."""
    ((name, x),), head = net.inputs.items(), classifier_of(net)
    own = "{} x {}".format(*_size_of(net))
    refusal = f"The model works only on images of {own}: leave their size out."
    value = Value.of_samples((*size, *x.sample_shape[2:]), x.dtype, x.axes)
    try:
        resized = with_shapes(net.changed(inputs={name: value}))
    except BadFormatError as error:
        raise ConfigError(f"{refusal} {error}") from error
    if any(resized[node.name].parameters != node.parameters for node in net.nodes if node is not head):
        raise ConfigError(refusal)
    if net.is_imported:
        _log.warning("The model was made for %s. Its windows, crops and paddings stay as they are.", own)
    return resized.changed(source=source_after_training(net, resized))


def _training_data_of(source: Any) -> Mapping[str, Any] | None:
    """Return the record of the data that `source` was trained on, if it is a workflow or a snapshot."""
    if isinstance(source, Workflow):
        return describe_data(source)
    return source.data if isinstance(source, Snapshot) else None
