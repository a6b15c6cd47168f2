"""A pretrained net from any source, with what is known of the pictures that it takes."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path
from typing import Any

import numpy as np

from veles_lite._importing import import_net
from veles_lite.backends import NumpyDevice
from veles_lite.error import BadFormatError, ConfigError
from veles_lite.loader import Preprocessing
from veles_lite.loader._settings import image_size
from veles_lite.net import Net, Value
from veles_lite.net._lowering import Plan, lower
from veles_lite.net._shapes import with_shapes
from veles_lite.net._state import described
from veles_lite.pretrained import load_pretrained
from veles_lite.snapshots._container import BEST, Snapshot, checksum_of, read
from veles_lite.znicz.blocks import resnet18

#: The size at which most models are trained, and one at which training from scratch is bearable.
_USUAL_SIZE, _SCRATCH_SIZE = (224, 224), (128, 128)
#: On the scale from 0 to 1.
IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


@dataclasses.dataclass(frozen=True)
class Backbone:
    net: Net
    #: ``mean`` and ``std`` on the scale from 0 to 1, as far as the source tells them.
    statistics: dict[str, Any]
    #: That at which pictures are read.
    size: tuple[int, ...]
    is_size_assumed: bool = False


def open_backbone(source: Any, size: Any = None) -> Backbone:
    """For pictures of `size`, or else of the model's own. None stands for an untrained ResNet-18."""
    size = None if size is None else image_size("image_size", size)
    if source is None:
        return Backbone(
            Net.from_layers(resnet18(), (*(size or _SCRATCH_SIZE), 3)), IMAGENET, size or _SCRATCH_SIZE
        )
    file = _safetensors_of(source)
    if file is not None and not checksum_of(file):
        return Backbone(_resnet18_from(source, size or _USUAL_SIZE), {}, size or _USUAL_SIZE, size is None)
    source = source if file is None else read(file)
    net = import_net(source, None)
    if size is not None and size != picture_shape(net)[:2]:
        shape = (*size, *picture_shape(net)[2:])
        is_ours = isinstance(source, Snapshot | Net)
        net = _resized(net, shape) if is_ours else import_net(source, net._source.example_for(shape))
    pictures = net._source.pictures or {}
    known = {key: pictures[key] for key in IMAGENET if pictures.get(key) is not None}
    known = (_statistics_of(source) if isinstance(source, Snapshot) else None) or known
    return Backbone(net, known, _size_of(net))


def resumed_backbone(snapshot: Snapshot, size: Any) -> Backbone:
    """The net of a run as it stands, so that resuming needs neither its source nor what read that."""
    net, preprocessing = import_net(snapshot, None), _preprocessing_of(snapshot)
    size = size or (preprocessing and preprocessing.reader.get("image_size")) or picture_shape(net)[:2]
    return Backbone(net, _statistics_of(snapshot) or IMAGENET, image_size("image_size", size))


def picture_shape(net: Net) -> tuple[int, ...]:
    """Height, width and, unless the net does without that axis, channels."""
    x, *others = net.inputs.values()
    if others or x.axes not in ("NHW", "NHWC") or x.channels not in (1, 3, 4):
        taken = " and ".join(map(str, net.inputs.values()))
        raise ConfigError(f"Fine-tuning needs a model that takes one picture, and this one takes {taken}.")
    return x.sample_shape


def _size_of(net: Net) -> tuple[int, ...]:
    return next(iter(net.inputs.values())).sample_shape[:2]


def _safetensors_of(source: Any) -> Path | None:
    """The file of a source that is weights alone, or ours. A model's folder has a config beside them."""
    if not isinstance(source, str | os.PathLike):
        return None
    path = Path(source).expanduser()
    if not path.is_dir():
        return path if path.is_file() and path.suffix.lower() != ".onnx" else None
    names = [BEST] if (path / "config.json").exists() else [BEST, "model.safetensors"]
    return next((path / name for name in names if (path / name).is_file()), None)


def _resnet18_from(source: Any, size: tuple[int, int]) -> Net:
    net = Net.from_layers(resnet18(1000), (*size, 3))
    units = lower(Plan(net), 1, NumpyDevice()).units
    try:
        load_pretrained(units["fc"].workflow, source, skip=["fc"])
    except BadFormatError as error:
        error.add_note("Bare weights must be a ResNet-18's. Give another model by its hub name, or as .onnx.")
        raise
    return net.replace(*(described(node, units[node.name], with_state=True) for node in net.nodes))


def _resized(net: Net, shape: tuple[int, ...]) -> Net:
    ((name, x),) = net.inputs.items()
    refusal = f"The model works only on pictures of {x.shape[1]} x {x.shape[2]}: leave image_size out."
    try:
        resized = with_shapes(net._changed(inputs={name: Value._of_samples(shape, x.dtype, x.axes)}))
    except BadFormatError as error:
        raise ConfigError(f"{refusal} {error}") from error
    *body, _ = (node for node in net.nodes if node.parameters)  # The head is about to be replaced.
    if any(resized[node.name].parameters != node.parameters for node in body):
        raise ConfigError(refusal)
    return resized


def _preprocessing_of(snapshot: Snapshot) -> Preprocessing | None:
    with snapshot.trusting():
        stored = snapshot.require_net()["preprocessing"]
        return stored and Preprocessing.from_stored(stored["description"], stored["tensors"])


def _statistics_of(snapshot: Snapshot) -> dict[str, Any] | None:
    """What the run's normalisers amount to, unless it did more to pictures than size and normalise them."""
    if (preprocessing := _preprocessing_of(snapshot)) is None or preprocessing.raw_dtype != "uint8":
        return None
    mean, std = np.zeros(()), np.ones(())
    with snapshot.trusting():
        for step in preprocessing.pipeline:
            if step["type"] == "normalize":
                mean, std = mean + std * step["mean"], std * step["std"]
            elif step["type"] not in ("resize", "center_crop", "convert"):
                return None
    return {"mean": mean / 255, "std": std / 255}
