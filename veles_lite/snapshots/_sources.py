"""Whatever holds a trained net, as a snapshot: a file, a run's folder, a workflow or a `Net`."""

from __future__ import annotations

import copy
import os
from pathlib import Path
from typing import Any

from veles_lite.error import ConfigError
from veles_lite.net import Net
from veles_lite.snapshots._capture import capture_net
from veles_lite.snapshots._container import BEST, Snapshot, read
from veles_lite.snapshots._stored_net import describe_net, unstorable
from veles_lite.workflow import Workflow


def snapshot_of(source: Any) -> Snapshot:
    """A run's folder stands for its best snapshot, and a workflow for its present weights."""
    if isinstance(source, Snapshot):
        return source
    if isinstance(source, Net):
        if cause := unstorable(source._complete()):
            raise ConfigError(f"The net cannot be stored, since {cause}.")
        states = {node.name: node.state for node in source.nodes}
        return Snapshot(Path("the net"), "", source.seed, {}, None, describe_net(source, states), {})
    if isinstance(source, Workflow):
        return Snapshot(Path("the workflow"), "", source._run_seed, {}, None, capture_net(source), {})
    if not isinstance(source, str | os.PathLike) or Path(source).suffix.lower() == ".onnx":
        given = (
            repr(os.fspath(source)) if isinstance(source, str | os.PathLike) else f"a {type(source).__name__}"
        )
        raise ConfigError(
            f"A model comes from a snapshot, a run's folder, a workflow or a Net, not from {given}."
        )
    return read(source, BEST)


def spare_workflow(source: Any, snapshot: Snapshot) -> Workflow | None:
    """A copy of `source` for prediction to use up, if it is a workflow whose net was wired by hand."""
    is_needed = isinstance(source, Workflow) and snapshot.net is not None and snapshot.net["layers"] is None
    return copy.deepcopy(source) if is_needed else None
