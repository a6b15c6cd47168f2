"""``veles-lite predict``."""

from __future__ import annotations

import argparse
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from veles_lite.backends import select_device
from veles_lite.cli.arguments import (
    add_device_arguments,
    add_model_arguments,
    add_reading_arguments,
    at_least,
    reading_settings,
)
from veles_lite.cli.terminal import say
from veles_lite.error import ConfigError
from veles_lite.support.text import table

if TYPE_CHECKING:
    from veles_lite.prediction.results import Results
    from veles_lite.tasks.base import Cell

HELP = "Apply a trained net to images, folders of them, tables or .npy arrays."
READS_DATA = True

_MOST_VALUES_SHOWN = 8
_MOST_ROWS_OF_A_BLOCK, _SECONDS_BETWEEN_BLOCKS = 2000, 2.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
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
    add_device_arguments(parser)
    add_reading_arguments(parser, for_inputs=True)


def run(arguments: argparse.Namespace) -> int:
    from veles_lite.loader.findings import Findings
    from veles_lite.loader.formats.options import Settings
    from veles_lite.prediction import Model
    from veles_lite.prediction.results import SUFFIXES, Features, Results, write_files
    from veles_lite.runs.folders import refuse_overwriting
    from veles_lite.runs.models import open_members
    from veles_lite.snapshots.trained import ending_at

    output, wants_features = arguments.output, hasattr(arguments, "features")
    with open_members(arguments.snapshot, arguments.workflow_module, arguments.settings) as members:
        if wants_features:
            members = [(ending_at(snapshot, arguments.features), workflow) for snapshot, workflow in members]
        model = Model(members, select_device(arguments.backend, arguments.device), arguments.batch_size)
        has_files = not wants_features and model.task.SUFFIX is not None
        writes_files = has_files and output is not None and output.suffix.lower() not in SUFFIXES
        if (
            output is not None
            and not writes_files
            and (output.suffix.lower() not in SUFFIXES or output.is_dir())
        ):
            raise ConfigError(f"--output names a file that ends in {', '.join(SUFFIXES)}, not {output}.")
        files = [] if output is None else model.preprocessing.inputs.files(arguments.inputs, Findings())
        if output is not None and not writes_files:
            refuse_overwriting(
                "--output", output, [*files, arguments.workflow, *arguments.settings], SUFFIXES
            )
        settings = Settings(reading_settings(arguments), "predict")
        if wants_features:
            member, layer = model.only_member(), arguments.features
            pieces = model.feature_pieces(member, arguments.inputs, layer, settings=settings)
            results = Results(Features(member.feature_array(layer).shape[1:]), pieces)
        else:
            results = Results(
                model.task, model.answer_pieces(arguments.inputs, settings=settings), model.frames
            )
        if output is None:
            _show(results)
            return 0
        try:
            if writes_files:
                write_files(output, results, [file for file in files if isinstance(file, Path)])
            else:
                results.write(output)
        except OSError as error:
            raise ConfigError(f"Cannot write {output}: {error.strerror or error}.") from error
    if arguments.verbosity in ("debug", "info"):
        what = "features" if wants_features else results.task.NAME if writes_files else "predictions"
        say(f"Wrote the {what} for {results.count:,} samples to {output}.")
    return 0


def _show(results: Results) -> None:
    """Print the rows in blocks. A column is as wide as the rows so far have needed."""
    whole, end = results.heading(), 1 + _MOST_VALUES_SHOWN
    heading, align = whole[:end], ""
    for block in _in_blocks(row[:end] for row in results.rows()):
        is_first = not align
        align = align or "".join(_side(cells) for cells in zip(*block, strict=True)) or "<" * len(heading)
        texts = [[_text(cell, results.task.SPEC) for cell in row] for row in block]
        lines = table([heading, *texts], align).split("\n")
        print("\n".join(lines if is_first else lines[1:]), flush=True)
        heading = [max(cells, key=len) for cells in zip(heading, *texts, strict=True)]
    if len(whole) > end:
        count = f"{len(whole) - 1:,} {results.task.NOUN}s"
        say(f"These are the first {_MOST_VALUES_SHOWN} of {count}. --output writes all.")
    if footnote := results.task.footnote():
        say(footnote)


def _in_blocks(rows: Iterable[list[Cell]]) -> Iterator[list[list[Cell]]]:
    """There is at least one. A short job comes as a single block, and so as one even table."""
    block: list[list[Cell]] = []
    due = time.monotonic() + _SECONDS_BETWEEN_BLOCKS
    for row in rows:
        if block and (len(block) == _MOST_ROWS_OF_A_BLOCK or time.monotonic() > due):
            yield block
            block, due = [], time.monotonic() + _SECONDS_BETWEEN_BLOCKS
        block.append(row)
    yield block


def _side(cells: Iterable[Cell]) -> str:
    return "<" if any(isinstance(cell, str) for cell in cells) else ">"


def _text(cell: Cell, spec: str) -> str:
    return "" if cell is None else format(cell, spec) if isinstance(cell, float) else str(cell)
