"""``veles-lite tune``."""

import argparse

from veles_lite.cli.arguments import add_data_arguments, add_workflow_arguments, at_least, run_of
from veles_lite.cli.remedies import spelling_for_run
from veles_lite.cli.terminal import printable, say
from veles_lite.error import ConfigError, DeviceError
from veles_lite.runs.workflow_file import find_workflow
from veles_lite.support.files import cache_folder

HELP = "Find the fastest kernels for a workflow's layers on this device, and keep them for later runs."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_workflow_arguments(parser)
    add_data_arguments(parser)
    parser.add_argument(
        "--candidates",
        type=at_least(1),
        default=8,
        metavar="N",
        help="how many to try for each pass (default: 8)",
    )


def run(arguments: argparse.Namespace) -> int:
    from veles_lite.runs.job import Job
    from veles_lite.znicz.bases.filters import PassRunner
    from veles_lite.znicz.compute.product import passes

    if arguments.backend == "numpy":
        raise ConfigError("The NumPy backend has no kernels to tune.")
    arguments.backend = "ocl"
    with spelling_for_run(arguments.parser, find_workflow(arguments.workflow)):
        job = Job(run_of(arguments).without_files(), stop_before="exec")
        job.execute()
    say(f"Tuning on {job.device}. Keep the machine idle meanwhile.")
    tuned = set()
    layers = (unit for unit in job.workflow.walk() if isinstance(unit, PassRunner))
    for unit in (unit for unit in layers if unit.device is job.device):
        for task in unit.pass_tasks():
            if (key := (task.kind, task.geometry, task.operand)) in tuned:
                continue
            tuned.add(key)
            outcome = passes.tune(task, passes.shortlist(task, unit.algorithm, arguments.candidates))
            if outcome.winner is None:
                raise DeviceError(
                    f"No kernel computes the {task.kind} pass of {unit} right on {unit.device}."
                )
            line = (
                f"{unit.name:<28}{task.kind:<12}{outcome.winner.algorithm:<10}{outcome.seconds * 1e3:9.3f} ms"
            )
            if outcome.default_seconds is not None:
                line += f"  {outcome.default_seconds / outcome.seconds:.2f}x the default"
            if outcome.rejected:
                line += f"  ({len(outcome.rejected)} rejected for wrong results)"
            print(printable(line), flush=True)
    if not tuned:
        raise ConfigError(f"{job.path} has no convolutional or dense layer to tune.")
    say(f"Later runs of these shapes use the winners. To undo that, delete {cache_folder() / 'tuning'}.")
    return 0
