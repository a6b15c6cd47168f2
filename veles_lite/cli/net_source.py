"""What ``predict``, ``export`` and `load_model` start from: a snapshot, and perhaps its workflow file."""

from __future__ import annotations

import argparse
import contextlib
import copy
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from veles_lite.error import ConfigError, UserError
from veles_lite.workflow import Workflow

if TYPE_CHECKING:
    from veles_lite.snapshots.container import Snapshot


class _NoTraining(UserError):
    """What ``main`` answers a workflow file that is run only for its units."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "snapshot",
        metavar="SNAPSHOT",
        help="a snapshot, a run's folder for its best one, an ensemble's, an .onnx file or a hub name",
    )
    parser.add_argument(
        "--workflow",
        metavar="FILE",
        help="the workflow file, if it has units, a format or a task of your own, or is wired by hand",
    )
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        dest="settings",
        metavar="CONFIG.py | root.a.b=VALUE",
        help="a setting of a hand-wired workflow that its snapshot lacks; may be repeated",
    )


def add_device_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "-a", "--backend", choices=("auto", "ocl", "numpy"), help="auto prefers a GPU, then OpenCL on the CPU"
    )
    add("-d", "--device", metavar="PLATFORM:DEVICE", help="an OpenCL device, as 'devices' lists them")


@contextlib.contextmanager
def opened(
    source: Any,
    workflow: str | os.PathLike[str] | Workflow | None,
    settings: Sequence[str] = (),
) -> Iterator[list[tuple[Snapshot, Workflow | None]]]:
    """Each member's snapshot, with its layer types defined, and with a new workflow if it needs one."""
    from veles_lite.importing.predicting import any_snapshot
    from veles_lite.snapshots.sources import members_of, spare_workflow
    from veles_lite.snapshots.stored_net import missing_types

    members = [(member, any_snapshot(member)) for member in members_of(source)]
    if workflow is None or isinstance(workflow, Workflow):
        if settings:
            raise ConfigError("--set changes the settings of a workflow file: give it with --workflow.")
        given = [*(copy.deepcopy(workflow) for _ in members[1:]), workflow]  # Each model uses one up.
        yield [
            (each, own if own is not None else spare_workflow(member, each))
            for (member, each), own in zip(members, given, strict=True)
        ]
        return
    from veles_lite.cli.configuration import Configuration
    from veles_lite.cli.workflow_file import find_workflow, imported_workflow

    with imported_workflow(path := find_workflow(os.fspath(workflow))) as module:
        if settings or any(missing_types(each) != [] for _, each in members):
            first = members[0][1]
            Configuration(path, first.notes, first.path).apply(settings)
        yield [(each, None if missing_types(each) == [] else _build(module)) for _, each in members]


def _build(module: Any) -> Workflow:
    """Run a workflow file up to its call of ``main``."""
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
