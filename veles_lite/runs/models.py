"""Opens trained models for prediction and export, with the help of their workflow file if they need it.

A snapshot holds no code. So a net with units of the user's own, or one that was wired by hand in a way that
no layer list can describe, needs the file that defined it.
"""

from __future__ import annotations

import contextlib
import copy
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from veles_lite.error import ConfigError, UserError
from veles_lite.importing.predicting import snapshot_of_any_model
from veles_lite.runs import spell_option
from veles_lite.runs.workflow_file import find_workflow, imported_workflow
from veles_lite.snapshots.container import Snapshot
from veles_lite.snapshots.sources import copy_if_hand_wired, members_of
from veles_lite.snapshots.stored_net import missing_types
from veles_lite.snapshots.trained import with_input_precision
from veles_lite.workflow import Workflow

#: A model's snapshot, and a new workflow to take the units from if the snapshot cannot make them.
Member = tuple[Snapshot, Workflow | None]


@contextlib.contextmanager
def open_members(
    source: Any,
    workflow: str | os.PathLike[str] | ModuleType | Workflow | None,
    settings: Sequence[str] = (),
    input_precision: str | None = None,
) -> Iterator[list[Member]]:
    """Yield the one model of `source`, or each member if it is an ensemble.

    `workflow` is a workflow file, the module that `imported_workflow` has made of one, or a new workflow.
    Within the block, the file's layer types are defined and ``root`` has its settings. An `input_precision`
    replaces that of all layers.
    """
    with contextlib.ExitStack() as stack:
        if workflow is None or isinstance(workflow, Workflow):
            if settings:
                raise ConfigError(
                    f"{spell_option('settings')} changes the settings of a workflow file: "
                    f"give it with {spell_option('workflow')}."
                )
            members = _members_with_workflow(members_of(source), workflow)
        else:
            if not isinstance(workflow, ModuleType):
                workflow = stack.enter_context(imported_workflow(find_workflow(workflow)))
            members = _members_with_file(members_of(source), workflow, settings)
        members = [(with_input_precision(snapshot, input_precision), own) for snapshot, own in members]
        yield members


def _members_with_workflow(sources: list[Any], workflow: Workflow | None) -> list[Member]:
    snapshots = list(map(snapshot_of_any_model, sources))
    if workflow is None:
        workflows = list(map(copy_if_hand_wired, sources, snapshots))
    else:  # A model takes over the units of its workflow, so each member needs a copy.
        workflows = [*(copy.deepcopy(workflow) for _ in sources[1:]), workflow]
    return list(zip(snapshots, workflows, strict=True))


def _members_with_file(sources: list[Any], module: ModuleType, settings: Sequence[str]) -> list[Member]:
    from veles_lite.runs.configuration import Configuration

    snapshots = list(map(snapshot_of_any_model, sources))
    # Importing the file has defined its layer types, so only a hand-wired net still needs its units.
    # For such a net `missing_types` gives None, and for a net that the snapshot can rebuild an empty list.
    needs_units = [missing_types(snapshot) != [] for snapshot in snapshots]
    if settings or any(needs_units):
        Configuration(Path(str(module.__file__)), snapshots[0].notes, snapshots[0].path).apply(settings)
    workflows = [_build_without_training(module) if needs else None for needs in needs_units]
    return list(zip(snapshots, workflows, strict=True))


class _NoTraining(UserError):
    """Raised by ``main`` in a workflow file that is run only for its units."""


def _build_without_training(module: ModuleType) -> Workflow:
    """Run a workflow file up to its call of ``main``, and return the workflow that it has built."""
    built: list[Workflow] = []

    def load(workflow_class: type[Workflow], **keywords: Any) -> tuple[Workflow, bool]:
        built.append(workflow_class(None, **keywords))
        return built[-1], True

    def main(**keywords: Any) -> None:
        raise _NoTraining("The workflow was built to predict or to be exported, and is not trained.")

    with contextlib.suppress(_NoTraining):
        module.run(load, main)
    if not built:
        raise ConfigError(f"run(load, main) in {module.__file__} does not call load().")
    return built[-1]
