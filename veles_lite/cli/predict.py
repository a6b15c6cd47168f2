"""``veles-lite predict``."""

import argparse
from pathlib import Path
from typing import Any

from veles_lite._support.text import table
from veles_lite.backends import select_device
from veles_lite.cli import _net_source, _reading
from veles_lite.cli._outputs import refuse_overwriting
from veles_lite.cli._terminal import at_least, say
from veles_lite.error import ConfigError

HELP = "Apply a trained net to images, folders of them, tables or .npy arrays."

_MOST_VALUES_SHOWN = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _net_source.add_arguments(parser)
    add = parser.add_argument
    add(
        "inputs", nargs="+", type=Path, metavar="INPUT", help="raw samples, as in training but without labels"
    )
    add(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="write a .csv, .json or .npy file, or masks into a folder, and print nothing",
    )
    add(
        "--features",
        nargs="?",
        const=None,
        default=argparse.SUPPRESS,
        metavar="LAYER",
        help="give that layer's output, by default that before the head, in place of predictions",
    )
    add("--batch-size", type=at_least(1), default=64, metavar="N", help="samples in one pass (default: 64)")
    _net_source.add_device_arguments(parser)
    _reading.add_arguments(parser, for_inputs=True)


def run(arguments: argparse.Namespace) -> int:
    from veles_lite.prediction._ensemble import model_of
    from veles_lite.prediction._features import ending_at
    from veles_lite.prediction._masks import write_masks
    from veles_lite.prediction._results import SUFFIXES, Results, results_of

    output, wants_features = arguments.output, hasattr(arguments, "features")
    with _net_source.opened(arguments.snapshot, arguments.workflow, arguments.settings) as members:
        if wants_features:
            members = [(ending_at(snapshot, arguments.features), workflow) for snapshot, workflow in members]
        model = model_of(members, select_device(arguments.backend, arguments.device), arguments.batch_size)
        gives_masks = model._preprocessing.targets == "masks" and not wants_features
        writes_masks = gives_masks and output is not None and output.suffix.lower() not in SUFFIXES
        if output is not None and not writes_masks:
            if output.suffix.lower() not in SUFFIXES or output.is_dir():
                raise ConfigError(f"--output names a file that ends in {', '.join(SUFFIXES)}, not {output}.")
            files = [
                path for path in arguments.inputs if not path.is_dir()
            ]  # Of folders, only images are read.
            refuse_overwriting(
                "--output", output, [*files, arguments.workflow, *arguments.settings], SUFFIXES
            )
        names, samples = model.read(arguments.inputs, **_reading.settings(arguments))
        if wants_features:
            features = model._features(samples, names.__getitem__, arguments.features)
            results = Results(names, features, [], noun="feature")
        else:
            results = results_of(names, model._answer(samples, names.__getitem__), model._preprocessing)
    if output is None:
        _show(results)
        if gives_masks:
            say("These are the classes' shares of each picture. --output FOLDER writes the masks.")
        return 0
    try:
        write_masks(output, names, results.outputs, model._preprocessing) if writes_masks else results.write(
            output
        )
    except OSError as error:
        raise ConfigError(f"Cannot write {output}: {error.strerror or error}.") from error
    if arguments.verbosity in ("debug", "info"):
        what = "features" if wants_features else "masks" if writes_masks else "predictions"
        say(f"Wrote the {what} for {len(names):,} samples to {output}.")
    return 0


def _show(results: Any) -> None:
    heading, end = results.heading, 1 + _MOST_VALUES_SHOWN

    def cell(value: Any) -> str:
        return "" if value is None else value if isinstance(value, str) else format(value, results.spec)

    rows = [list(map(cell, row[:end])) for row in (heading, *results.rows())]
    print(table(rows, "".join("<" if name in ("input", "class", "tags") else ">" for name in rows[0])))
    if len(heading) > end:
        whole = f"{len(heading) - 1:,} {results.noun}s"
        say(f"These are the first {_MOST_VALUES_SHOWN} of {whole}. --output writes all.")
