"""Anybody's model as a snapshot, which is what predicts and what is saved."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path
from typing import Any

import numpy as np

from veles_lite._importing import import_net, is_foreign
from veles_lite._importing._hub import is_repository
from veles_lite.loader import Preprocessing
from veles_lite.loader.formats.pictures import PictureFormat
from veles_lite.net import Net
from veles_lite.net._heads import classifier_of, main_output, new_node
from veles_lite.net._passes import drop_unused
from veles_lite.net._shapes import with_shapes
from veles_lite.snapshots._container import Snapshot
from veles_lite.snapshots._sources import snapshot_of
from veles_lite.znicz._common.softmax import APPENDED


def any_snapshot(source: Any) -> Snapshot:
    """A model that describes its pictures gets the preprocessing for them, and gives probabilities."""
    if not is_foreign(source):
        return snapshot_of(source)
    net, preprocessing = import_net(source, None), None
    x, pictures = next(iter(net.inputs.values())), net._source.pictures or {}
    if {"mean", "std"} <= set(pictures) and len(net.inputs) == 1 and x.axes == "NHWC":
        net = drop_unused(net._changed(outputs=[main_output(net)]))
        gives_logits = is_repository(source) and net.nodes[-1] is classifier_of(net)
        gives_logits = gives_logits and net._value(net.outputs[0]).channels > 1
        preprocessing = _for_pictures(net, gives_logits or _names_its_outputs(net))
        if gives_logits:
            last = new_node(net, APPENDED, APPENDED, net.outputs[0], {})
            net = with_shapes(net._changed(nodes=[*net.nodes, last], outputs=[last.name]))
    snapshot = snapshot_of(net)
    stored = preprocessing and dict(zip(("description", "tensors"), preprocessing.to_stored(), strict=True))
    label = Path(source) if isinstance(source, str | os.PathLike) else snapshot.path
    return dataclasses.replace(snapshot, path=label, net=snapshot.require_net() | {"preprocessing": stored})


def _names_its_outputs(net: Net) -> bool:
    names = (net._source.pictures or {}).get("class_names") or ()
    return net._value(net.outputs[0]).sample_shape == (len(names),) and classifier_of(net) is not None


def _for_pictures(net: Net, classifies: bool) -> Preprocessing:
    (x,), pictures = net.inputs.values(), net._source.pictures or {}
    *size, channels = x.sample_shape
    fraction = pictures.get("crop_fraction")
    whole = [max(side, int(side / (fraction or 1))) for side in size]
    mean, std = (np.multiply(255, pictures[name]).tolist() for name in ("mean", "std"))
    pipeline = [{"type": "center_crop", "size": size}] * (whole != size)
    reader = PictureFormat((whole[0], whole[1]), channels, "crop" if fraction else "stretch")
    count, names = net._value(net.outputs[0]).channels, pictures.get("class_names") or ()
    return Preprocessing(
        (*whole, channels),
        "uint8",
        x.sample_shape,
        reader,
        [*pipeline, {"type": "normalize", "mean": mean, "std": std}],
        "labels" if classifies else "values",
        [str(name) for name in (names if len(names) == count else range(count))] if classifies else None,
        dtype=net.dtype,
    )
