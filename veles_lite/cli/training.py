"""``veles-lite WORKFLOW``, the default command, which runs a workflow file.

It does a single run, a series of runs (``--folds`` or ``--ensemble``), or a search (``--optimize``).
"""

from __future__ import annotations

import argparse
import contextlib
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from veles_lite.cli import command_names
from veles_lite.cli.arguments import add_data_arguments, add_workflow_arguments, at_least, run_of
from veles_lite.cli.remedies import spelling_for_run
from veles_lite.cli.terminal import say
from veles_lite.distributed.launcher import discard_output
from veles_lite.error import ConfigError
from veles_lite.runs.workflow_file import find_workflow
from veles_lite.support.files import write_json

if TYPE_CHECKING:
    from veles_lite.distributed import Team

HELP = "Run a workflow: train its net on a GPU, on a CPU through OpenCL, or with NumPy."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_workflow_arguments(parser)
    add = parser.add_argument
    add("--out", type=Path, metavar="DIR", help="the run's folder (default: a new one in runs/)")
    add(
        "--dry-run",
        choices=("load", "init", "exec"),
        help="stop before the workflow is built, initialized or run",
    )
    add_series = parser.add_mutually_exclusive_group().add_argument
    add_series(
        "--folds",
        type=at_least(2),
        metavar="K",
        help="cross-validate: score each of K shares of the training data",
    )
    add_series("--ensemble", type=at_least(2), metavar="N", help="train N members, which predict averages")
    add(
        "--optimize",
        type=at_least(1),
        metavar="TRIALS",
        help="search the config's Range and Choice settings, until the study has this many trials",
    )
    add("--storage", metavar="URL", help="the study's database (default: SQLite in the search's folder)")
    add_data_arguments(parser)
    add(
        "--workflow-graph",
        type=Path,
        metavar="FILE",
        help="draw the units, links and gates: .dot, or with Graphviz .svg, .png or .pdf",
    )
    add("--epochs", type=at_least(1), metavar="N", help="how many epochs to train in all")
    add("--dump-config", action="store_true", help="print the settings, after all overrides, and go on")
    add("--tensorboard", action="store_true", help="also log for TensorBoard, in the run's folder")
    add("-w", "--snapshot", type=Path, metavar="FILE", help="go on from a snapshot, or from a run's folder")
    add("-t", "--test", action="store_true", help="only score the test set, with the net of --snapshot")
    add(
        "--snapshot-interval",
        type=at_least(0),
        default=300,
        metavar="SECONDS",
        help="how often to save within an epoch (default: 300)",
    )
    add(
        "--start-from",
        type=Path,
        metavar="SNAPSHOT",
        help="begin a new run with the weights of a snapshot, or of a run's best one",
    )
    add("--profile", action="store_true", help="print each unit's time, and write a trace for Perfetto")
    add("--result-file", type=Path, metavar="FILE", help="write the results there, as JSON")


def run(arguments: argparse.Namespace) -> int:
    from veles_lite.distributed import Team
    from veles_lite.runs.series import series_in

    asked = {name: count for name in ("folds", "ensemble") if (count := getattr(arguments, name))}
    # This is {"folds": K}, {"ensemble": N} or empty. Resuming the folder of a series needs neither option.
    series = {} if arguments.dry_run else asked or series_in(arguments.snapshot)
    if arguments.optimize and not (arguments.dry_run or series):
        _run_search(arguments)
        return 0
    # A `Team` is all processes under MPI. Options are checked within it, so that only one reports a mistake.
    with Team() as team, contextlib.ExitStack() as stack:
        if team.rank and arguments.verbosity != "debug":
            stack.enter_context(discard_output())
        stack.enter_context(spelling_for_run(arguments.parser, _checked_workflow(arguments)))
        results: dict[str, Any] | None
        if series:
            option, count = series.popitem()
            results = _run_series(arguments, team, option, count)
        else:
            results = _run_once(arguments, team)
        if results is not None and arguments.result_file is not None and team.rank == 0:
            write_json(arguments.result_file, results)
    return 0


def _checked_workflow(arguments: argparse.Namespace) -> Path:
    """Return the workflow file. Mistakes in the options are refused now, and not after hours of training."""
    workflow = find_workflow(arguments.workflow, command_names())
    if arguments.storage is not None and arguments.optimize is None:
        raise ConfigError("--storage is where a search keeps its study: add --optimize TRIALS.")
    if arguments.result_file is not None:
        path = arguments.result_file.absolute()
        folder = next(parent for parent in path.parents if parent.exists())
        if path.is_dir() or not (folder.is_dir() and os.access(path if path.exists() else folder, os.W_OK)):
            raise ConfigError(f"--result-file cannot write a file at {arguments.result_file}.")
    return workflow


def _refuse_options(arguments: argparse.Namespace, names: tuple[str, ...], mode: str) -> None:
    """Raise `ConfigError` if one of the options `names` is given together with the option `mode`."""
    for name in names:
        if getattr(arguments, name):
            raise ConfigError(f"--{name.replace('_', '-')} is for a single run, and not for --{mode}.")


def _run_once(arguments: argparse.Namespace, team: Team) -> dict[str, Any] | None:
    """Train or test one net, and return its results. A dry run has none."""
    from veles_lite.cli import progress
    from veles_lite.runs.job import Job

    outputs = progress.Outputs(arguments)
    with contextlib.closing(progress.Progress(is_in_series=False)) as display:
        callbacks = [progress.ResumeAdvice(arguments), outputs, display]
        job = Job(run_of(arguments), callbacks, team, test=arguments.test, stop_before=arguments.dry_run)
        result = job.execute()
    if arguments.dry_run == "init":  # The workflow file may have linked more units since ``load``.
        outputs.on_initialized(job)
    return None if result is None else result.values


def _run_series(arguments: argparse.Namespace, team: Team, option: str, count: int) -> dict[str, Any]:
    """Train the `count` runs of ``--folds`` or ``--ensemble``, as `option` says, and return their results."""
    from veles_lite.cli import progress
    from veles_lite.runs.series import Ensemble, Folds

    _refuse_options(arguments, ("optimize", "test", "profile"), option)
    with contextlib.closing(progress.Progress(is_in_series=True)) as display:
        kind = Folds if option == "folds" else Ensemble
        series = kind(run_of(arguments), count, [progress.Outputs(arguments), display], team)
        result = series.execute(lambda folder: progress.advising_how_to_resume(arguments, team, folder))
    if team.rank == 0:
        progress.print_series(result)
    return result.values


def _run_search(arguments: argparse.Namespace) -> None:
    """Carry out ``--optimize``."""
    from veles_lite.cli import progress
    from veles_lite.search.of_runs import RunSearch

    result_file = arguments.result_file
    with spelling_for_run(arguments.parser, _checked_workflow(arguments)):
        _refuse_options(
            arguments, ("snapshot", "test", "profile", "tensorboard", "workflow_graph"), "optimize"
        )
        search = RunSearch(run_of(arguments), arguments.storage, [progress.Outputs(arguments)])
        if result_file is not None:
            search.probe.check_output("--result-file", result_file)
            if result_file.resolve() in (search.config_file.resolve(), search.study_file.resolve()):
                raise ConfigError(f"--result-file would overwrite {result_file}, the search's own file.")
        try:
            best = search.execute(arguments.optimize)
        except KeyboardInterrupt:
            say(f"The study has {len(search.trials)} finished trials. The same command goes on with it.")
            raise
    progress.print_search(best, len(search.trials), search.command)
    if result_file is not None:
        results = {
            "study": best.study.study_name,
            "best_trial": best.trial,
            f"validation_{best.measure}": best.score,
            "config": str(search.config_file),
            "trials": search.trials,
        }
        write_json(result_file, results)
