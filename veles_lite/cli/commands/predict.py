"""``veles-lite predict``, which applies a trained model to files, and prints or writes its answers."""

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
    add_precision_argument,
    add_reading_arguments,
    at_least,
    reading_settings,
)
from veles_lite.cli.terminal import say
from veles_lite.error import ConfigError
from veles_lite.support.process import release_free_memory
from veles_lite.support.text import table

if TYPE_CHECKING:
    from veles_lite.prediction import Model
    from veles_lite.prediction.results import Results
    from veles_lite.runs.models import Member
    from veles_lite.tasks.base import Cell

HELP = "Apply a trained net to images, folders of them, tables or .npy arrays."
READS_DATA = True

_MAX_VALUES_SHOWN = 8
#: Rows are printed in blocks, so that columns can be aligned without holding or awaiting all of the rows.
_MAX_ROWS_PER_BLOCK, _SECONDS_BETWEEN_BLOCKS = 2000, 2.0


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
    add(
        "--batch-size",
        type=at_least(1),
        metavar="N",
        help="samples in one pass (default: up to 64, and 1 for a few images)",
    )
    add_device_arguments(parser)
    add_precision_argument(parser)
    add_reading_arguments(parser, for_inputs=True)


def run(arguments: argparse.Namespace) -> int:
    from veles_lite.loader.findings import Findings
    from veles_lite.loader.formats.options import Settings
    from veles_lite.prediction.results import SUFFIXES, Features, Results, write_files
    from veles_lite.runs.folders import refuse_overwriting
    from veles_lite.runs.models import open_members

    # Without --features the attribute is missing, since None stands for the default layer.
    output, wants_features = arguments.output, hasattr(arguments, "features")
    workflow, precision = arguments.workflow_module, arguments.input_precision
    with open_members(arguments.snapshot, workflow, arguments.settings, precision) as members:
        model = _build_model(members, arguments)
        # A task with a SUFFIX, such as masks, can write a file for each answer in place of one table.
        has_files = not wants_features and model.task.SUFFIX is not None
        writes_files = has_files and output is not None and output.suffix.lower() not in SUFFIXES
        writes_table = output is not None and not writes_files
        if writes_table and (output.suffix.lower() not in SUFFIXES or output.is_dir()):
            raise ConfigError(f"--output names a file that ends in {', '.join(SUFFIXES)}, not {output}.")
        files = [] if output is None else model.preprocessing.inputs.files(arguments.inputs, Findings())
        if writes_table:
            inputs = [*files, arguments.workflow, *arguments.settings]
            refuse_overwriting("--output", output, inputs, writes=SUFFIXES)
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
            _print_table(results)
            return 0
        try:
            if writes_files:
                write_files(output, results, [file for file in files if isinstance(file, Path)])
            else:
                results.write(output)
        except OSError as error:
            raise ConfigError(f"Cannot write {output}: {error.strerror or error}.") from error
    if arguments.verbosity in ("debug", "info"):
        what = "features" if wants_features else "predictions"
        if writes_files:
            what = results.task.NAME
        say(f"Wrote the {what} for {results.count:,} samples to {output}.")
    return 0


def _build_model(members: list[Member], arguments: argparse.Namespace) -> Model:
    """Return the model. Each step empties or overwrites `members`, to free a copy of the weights."""
    from veles_lite.loader.formats.image_decoding import is_image
    from veles_lite.prediction import Model
    from veles_lite.prediction.predictor import default_batch_size
    from veles_lite.snapshots.trained import ending_at, folded

    if hasattr(arguments, "features"):
        members[:] = [(ending_at(snapshot, arguments.features), workflow) for snapshot, workflow in members]
    members[:] = [(folded(snapshot), workflow) for snapshot, workflow in members]
    device = select_device(arguments.backend, arguments.device)
    if (batch_size := arguments.batch_size) is None:
        batch_size = default_batch_size(members[0][0], device)
        # There are no sizes in between, since each size has kernels of its own to compile.
        if len(arguments.inputs) < batch_size and all(is_image(path.name) for path in arguments.inputs):
            batch_size = 1
    model = Model(members, device, batch_size)
    members.clear()
    release_free_memory()
    return model


def _print_table(results: Results) -> None:
    """Print the rows in blocks. A column is as wide as the rows so far have needed."""
    all_titles, columns_shown = results.heading(), 1 + _MAX_VALUES_SHOWN  # The first column names the input.
    heading, align = all_titles[:columns_shown], ""
    for block in _in_blocks(row[:columns_shown] for row in results.rows()):
        is_first = not align
        align = (
            align or "".join(_alignment(cells) for cells in zip(*block, strict=True)) or "<" * len(heading)
        )
        texts = [[_format_cell(cell, results.task.SPEC) for cell in row] for row in block]
        lines = table([heading, *texts], align).split("\n")
        print("\n".join(lines if is_first else lines[1:]), flush=True)
        # Only the first block prints its heading. In later ones it just keeps the columns from shrinking.
        heading = [max(cells, key=len) for cells in zip(heading, *texts, strict=True)]
    if len(all_titles) > columns_shown:
        count = f"{len(all_titles) - 1:,} {results.task.NOUN}s"
        say(f"These are the first {_MAX_VALUES_SHOWN} of {count}. --output writes all.")
    if footnote := results.task.footnote():
        say(footnote)


def _in_blocks(rows: Iterable[list[Cell]]) -> Iterator[list[list[Cell]]]:
    """Yield `rows` in blocks, of which there is at least one. Few and quick rows make a single block."""
    block: list[list[Cell]] = []
    due = time.monotonic() + _SECONDS_BETWEEN_BLOCKS
    for row in rows:
        if block and (len(block) == _MAX_ROWS_PER_BLOCK or time.monotonic() > due):
            yield block
            block, due = [], time.monotonic() + _SECONDS_BETWEEN_BLOCKS
        block.append(row)
    yield block


def _alignment(cells: Iterable[Cell]) -> str:
    return "<" if any(isinstance(cell, str) for cell in cells) else ">"


def _format_cell(cell: Cell, spec: str) -> str:
    if cell is None:
        return ""
    return format(cell, spec) if isinstance(cell, float) else str(cell)
