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

#: The runs of ``--ensemble`` and ``--folds`` have folders of these names, with their numbers.
MEMBER, FOLD = "member", "fold"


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
    if runs := _runs_within(Path(source).expanduser()):
        raise ConfigError(
            f"{source} holds {len(runs)} runs, and here only one net will do. Name one, such as {runs[0]}."
        )
    return read(source, BEST)


def members_of(source: Any) -> list[Any]:
    """Those of a list or of an ensemble's folder; else `source` alone."""
    if isinstance(source, list | tuple):
        if not source:
            raise ConfigError("The list of models to average is empty.")
        return [member for each in source for member in members_of(each)]
    return (
        _runs_within(Path(source).expanduser()) or [source]
        if isinstance(source, str | os.PathLike)
        else [source]
    )


def _runs_within(folder: Path) -> list[Path]:
    """Each fold is a model too."""
    if not os.path.isdir(folder) or (folder / BEST).exists():  # noqa: PTH112
        return []
    runs = [run for kind in (MEMBER, FOLD) for run in folder.glob(f"{kind}-[0-9]*") if run.is_dir()]
    return sorted(runs, key=lambda run: (len(run.name), run.name))


def spare_workflow(source: Any, snapshot: Snapshot) -> Workflow | None:
    """A copy of `source` for prediction to use up, if it is a workflow whose net was wired by hand."""
    is_needed = isinstance(source, Workflow) and snapshot.net is not None and snapshot.net["layers"] is None
    return copy.deepcopy(source) if is_needed else None
