"""Saves a net without the state of its run, as a .safetensors or an .onnx file."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path
from typing import Any

from veles_lite import __version__
from veles_lite.backends import NumpyDevice
from veles_lite.error import ConfigError
from veles_lite.export.model import write_onnx
from veles_lite.importing.predicting import snapshot_of_any_model
from veles_lite.net import Net
from veles_lite.snapshots import container
from veles_lite.snapshots.sources import copy_if_hand_wired, members_of
from veles_lite.snapshots.trained import Trained, build_trained


def save(source: Any, target: str | os.PathLike[str]) -> None:
    """Do the work of `veles_lite.save_model`."""
    path = Path(target).expanduser()
    if (suffix := path.suffix.lower()) not in (".safetensors", ".onnx"):
        raise ConfigError(f"A model is saved as a .safetensors or an .onnx file, and {path} is neither.")
    members = [(member, snapshot_of_any_model(member)) for member in members_of(source)]
    if suffix == ".onnx":
        write_onnx([_build_for_export(member, each) for member, each in members], path)
        return
    if len(members) > 1:
        raise ConfigError(
            "A .safetensors file holds one net. Save an ensemble as .onnx, or each of its members."
        )
    [(_, snapshot)] = members
    net = snapshot.require_net()
    if container.checksum_of(path) and not container.read(path).holds_only_a_model:
        raise ConfigError(
            f"{path} is the snapshot of a run, which could not be resumed afterwards. Choose another name."
        )
    units = {key: {"required": False, "state": state} for key, state in net["states"].items()}
    document = {
        "written_by": __version__,
        "seed": snapshot.seed,
        "notes": {"only_a_model": True},
        "data": None,
    }
    container.write(path, container.serialise(document | {"net": net, "units": units}))


def _build_for_export(source: Any, snapshot: container.Snapshot) -> Trained:
    """Return the net to export. A `Net` is exported as `Net.run` computes it, without any preprocessing."""
    if isinstance(source, Net):
        snapshot = dataclasses.replace(snapshot, net=snapshot.require_net() | {"follows_signature": False})
    return build_trained(
        snapshot, NumpyDevice(), batch_sizes=[1], workflow=copy_if_hand_wired(source, snapshot)
    )
