"""What ``predict``, ``export`` and `load_model` start from: a snapshot, and perhaps its workflow file."""

from __future__ import annotations

import argparse
import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from veles_lite.error import ConfigError
from veles_lite.workflow import Workflow

if TYPE_CHECKING:
    from veles_lite.snapshots._container import Snapshot


class _Built(BaseException):
    """Leaves the workflow file's ``run``, past its ``except Exception``."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "snapshot", type=Path, metavar="SNAPSHOT", help="a snapshot, or a run's folder for its best one"
    )
    parser.add_argument(
        "--workflow",
        metavar="FILE",
        help="the workflow file, if it has units of your own or is wired by hand",
    )
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        dest="settings",
        metavar="CONFIG.py | root.a.b=VALUE",
        help="a setting that a hand-wired workflow was trained with; may be repeated",
    )


@contextlib.contextmanager
def opened(
    path: str | os.PathLike[str],
    workflow: str | os.PathLike[str] | Workflow | None,
    settings: Sequence[str] = (),
) -> Iterator[tuple[Snapshot, Workflow | None]]:
    """The snapshot, with the types of its layers defined, and with a new workflow if it needs one."""
    from veles_lite.prediction._net import missing_types
    from veles_lite.snapshots._container import BEST, read

    snapshot = read(path, BEST)
    if workflow is None or isinstance(workflow, Workflow):
        if settings:
            raise ConfigError("--set changes the settings of a workflow file: give it with --workflow.")
        yield snapshot, workflow
        return
    from veles_lite.cli._overrides import apply_override, is_override
    from veles_lite.cli._workflow_file import apply_config_file, find_workflow, imported_workflow

    with imported_workflow(find_workflow(os.fspath(workflow))) as module:
        for word in sorted(settings, key=is_override):
            apply_override(word) if is_override(word) else apply_config_file(Path(word))
        yield snapshot, None if missing_types(snapshot) == [] else _build(module)


def _build(module: Any) -> Workflow:
    """Run a workflow file up to its call of ``main``."""
    built: list[Workflow] = []

    def load(workflow_class: type[Workflow], **keywords: Any) -> tuple[Workflow, bool]:
        built.append(workflow_class(None, **keywords))
        return built[-1], True

    def main(**keywords: Any) -> None:
        raise _Built

    with contextlib.suppress(_Built):
        module.run(load, main)
    if not built:
        raise ConfigError(f"run(load, main) in {module.__file__} does not call load().")
    return built[-1]
