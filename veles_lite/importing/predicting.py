"""Anybody's model as a snapshot, which is what predicts and what is saved."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path
from typing import Any

from veles_lite.importing import import_net, is_foreign
from veles_lite.net import Net
from veles_lite.snapshots.container import Snapshot
from veles_lite.snapshots.sources import snapshot_of


def any_snapshot(source: Any) -> Snapshot:
    """Return any model as a snapshot. An imported one is marked to preprocess by its signature."""
    net = import_net(source, None) if is_foreign(source) else source
    snapshot = snapshot_of(net)
    if not (isinstance(net, Net) and net.source.inputs):
        return snapshot
    label = Path(source) if isinstance(source, str | os.PathLike) else snapshot.path
    return dataclasses.replace(snapshot, path=label, net=snapshot.require_net() | {"follows_signature": True})
