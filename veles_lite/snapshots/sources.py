"""Makes a `Snapshot` of whatever holds a trained net: a file, a run's folder, a workflow or a `Net`.

Prediction, export and import take any of these. A series is the runs of an ensemble or a cross-validation.
"""

from __future__ import annotations

import contextlib
import copy
import json
import os
from pathlib import Path
from typing import Any

from veles_lite.error import ConfigError
from veles_lite.net import Net
from veles_lite.snapshots.capture import capture_net
from veles_lite.snapshots.container import BEST, Snapshot, read
from veles_lite.snapshots.stored_net import describe_net, unstorable
from veles_lite.snapshots.upgrades import upgraded_series_record
from veles_lite.support.files import RUN_RECORD
from veles_lite.support.text import for_shell
from veles_lite.workflow import Workflow

#: The runs of an ensemble and of a cross-validation have folders such as ``member-1`` and ``fold-1``.
MEMBER, FOLD = "member", "fold"


def snapshot_of(source: Any) -> Snapshot:
    """Return the snapshot of `source`: the best one of a run's folder, the present weights of a workflow."""
    if isinstance(source, Snapshot):
        return source
    if isinstance(source, Net):
        if cause := unstorable(source.require_complete()):
            raise ConfigError(f"The net cannot be stored, since {cause}.")
        states = {node.name: node.state for node in source.nodes}
        return _in_memory("the net", source.seed, describe_net(source, states))
    if isinstance(source, Workflow):
        return _in_memory("the workflow", source.run_seed, capture_net(source))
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


def _in_memory(label: str, seed: int, net: dict[str, Any] | None) -> Snapshot:
    """Return a snapshot that has only a net, and no file. Messages show `label` in place of a path."""
    return Snapshot(Path(label), checksum="", seed=seed, units={}, data=None, net=net, notes={})


def members_of(source: Any) -> list[Any]:
    """Return the models in a list or in the folder of a series, or else `source` alone."""
    if isinstance(source, list | tuple):
        if not source:
            raise ConfigError("The list of models to average is empty.")
        return [member for each in source for member in members_of(each)]
    if not isinstance(source, str | os.PathLike):
        return [source]
    runs = _runs_within(folder := Path(source).expanduser())
    _require_finished(folder, runs)
    return runs or [source]


def record_in(folder: Path, name: str = RUN_RECORD) -> dict[str, Any]:
    """Return the dict in a JSON file of a run's folder, or an empty one if it is missing or damaged."""
    with contextlib.suppress(OSError, ValueError):
        if isinstance(found := json.loads((folder / name).read_bytes()), dict):
            return found
    return {}


def series_record(folder: Path) -> dict[str, Any]:
    """Return the ``run.json`` of a cross-validation or an ensemble, in its present form."""
    return upgraded_series_record(record_in(folder), record_in(folder, "results.json"))


def _require_finished(folder: Path, runs: list[Path]) -> None:
    """Refuse an unfinished series, whose missing or half-trained runs would spoil the average."""
    record = series_record(folder)
    option, noun = ("folds", "folds") if "folds" in record else ("ensemble", "members")
    if (count := record.get(option)) is None:
        return
    is_finished = record["finished"]
    if is_finished and len(runs) == count:
        return
    command = for_shell("veles-lite", record.get("workflow", "WORKFLOW"), "-w", folder)
    trained = [run for run in runs if (run / "results.json").is_file()]
    cause = (
        f"holds {len(runs)} of its {count} {noun}" if is_finished else f"is an unfinished --{option} {count}"
    )
    alone = f"Or name one of its {noun} alone, such as {trained[0]}." if trained else ""
    raise ConfigError(f"{folder} {cause}. Finish it with:\n  {command}\n{alone}".strip())


def _runs_within(folder: Path) -> list[Path]:
    """Return the folders of the members or folds within `folder`, in order."""
    # Unlike Path.is_dir, os.path.isdir does not raise for a name that is too long or may not be read.
    if not os.path.isdir(folder) or (folder / BEST).exists():  # noqa: PTH112
        return []
    runs = [run for kind in (MEMBER, FOLD) for run in folder.glob(f"{kind}-[0-9]*") if run.is_dir()]
    return sorted(runs, key=lambda run: (len(run.name), run.name))  # This puts fold-10 after fold-9.


def copy_if_hand_wired(source: Any, snapshot: Snapshot) -> Workflow | None:
    """Return a copy of `source` if it is a hand-wired workflow, whose units prediction takes over."""
    is_needed = isinstance(source, Workflow) and snapshot.net is not None and snapshot.net["layers"] is None
    return copy.deepcopy(source) if is_needed else None
