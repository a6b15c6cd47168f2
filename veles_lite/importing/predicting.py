"""Wraps a model from any source in a snapshot, since `load_model` and `save_model` work on snapshots."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path
from typing import Any

from veles_lite.importing import import_net, is_foreign
from veles_lite.net import Net
from veles_lite.snapshots.container import Snapshot
from veles_lite.snapshots.sources import snapshot_of


def snapshot_of_any_model(source: Any) -> Snapshot:
    """Return any model as a snapshot.

    An imported model has no preprocessing from a training run, so its snapshot is marked to take that from
    the net's signature.
    """
    net = import_net(source, None) if is_foreign(source) else source
    snapshot = snapshot_of(net)
    if not (isinstance(net, Net) and net.source.inputs):
        return snapshot
    label = Path(source) if isinstance(source, str | os.PathLike) else snapshot.path
    return dataclasses.replace(snapshot, path=label, net=snapshot.require_net() | {"follows_signature": True})
