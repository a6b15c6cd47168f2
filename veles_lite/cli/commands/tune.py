"""``veles-lite tune``, which times rival kernels for a workflow's layers, and caches the fastest.

A *pass* is one matrix product of a convolutional, dense or recurrent layer: the forward pass, the gradient
for the input ("transposed"), or the gradient for the weights ("gradient"). A `PassSpec` describes one pass,
and `passes.tune` does the timing. The cache keeps one winner for each kind and shape of pass on each device.
"""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from veles_lite.cli.arguments import add_data_arguments, add_workflow_arguments, at_least, run_of
from veles_lite.cli.remedies import spelling_for_run
from veles_lite.cli.terminal import printable, say
from veles_lite.error import ConfigError, DeviceError
from veles_lite.runs.workflow_file import find_workflow
from veles_lite.support.files import cache_folder

if TYPE_CHECKING:
    from veles_lite.runs.job import Job
    from veles_lite.znicz.bases.filters import PassRunner
    from veles_lite.znicz.compute.product.spec import PassSpec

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

    if arguments.backend == "numpy":
        raise ConfigError("The NumPy backend has no kernels to tune.")
    arguments.backend = "ocl"
    with spelling_for_run(arguments.parser, find_workflow(arguments.workflow)):
        # A dry run builds and initializes the layers, which is enough to know their shapes.
        job = Job(run_of(arguments).without_files(), stop_before="exec")
        job.execute()
    if not (groups := _passes_by_shape(job)):
        raise ConfigError(f"{job.path} has no convolutional or dense layer to tune.")
    say(f"Tuning on {job.device}. Keep the machine idle meanwhile.")
    for group in groups:
        _tune_shape(group, arguments.candidates)
    say(f"Later runs of these shapes use the winners. To undo that, delete {cache_folder() / 'tuning'}.")
    return 0


def _passes_by_shape(job: Job) -> list[list[tuple[PassRunner, PassSpec]]]:
    """Return the workflow's passes with their units, in groups that share one entry of the cache."""
    from veles_lite.znicz.bases.filters import PassRunner

    groups: dict[object, list[tuple[PassRunner, PassSpec]]] = {}
    for unit in job.workflow.walk():
        if isinstance(unit, PassRunner) and unit.device is job.device:  # A unit may be kept on NumPy.
            for spec in unit.pass_specs():
                groups.setdefault((spec.kind, spec.geometry, spec.dtype, spec.precision), []).append(
                    (unit, spec)
                )
    return list(groups.values())


def _tune_shape(group: list[tuple[PassRunner, PassSpec]], candidates: int) -> None:
    """Find, cache and print the winner for a group of passes of one kind and shape."""
    from veles_lite.znicz.compute.product import passes

    # A layer with algorithm="auto" uses any cached winner, so that winner must have beaten all algorithms.
    unit, spec = next(((unit, spec) for unit, spec in group if unit.algorithm == "auto"), group[0])
    outcome = passes.tune(spec, passes.shortlist(spec, unit.algorithm, candidates))
    if outcome.winner is None:
        raise DeviceError(f"No kernel computes the {spec.kind} pass of {unit} right on {unit.device}.")
    line = f"{unit.name:<28}{spec.kind:<12}{outcome.winner.algorithm:<10}{outcome.seconds * 1e3:9.3f} ms"
    if outcome.default_seconds is not None:
        line += f"  {outcome.default_seconds / outcome.seconds:.2f}x the default"
    if outcome.rejected:
        line += f"  ({len(outcome.rejected)} rejected for wrong results)"
    print(printable(line), flush=True)
    for unit, spec in group:
        if outcome.winner not in passes.allowed_choices(spec, unit.algorithm):
            say(
                f"The {spec.kind} pass of {unit.name} keeps its default: it has the same shape, "
                f"but its algorithm {unit.algorithm!r} rules the winner out."
            )
