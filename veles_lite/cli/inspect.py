"""``veles-lite inspect``."""

import argparse
from typing import Any

from veles_lite._support.text import printable, table
from veles_lite.cli import _reading

HELP = "Say what a data set or a model holds, and what training would make of it."

_MOST_COLUMNS_SHOWN = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="DATA | MODEL",
        help="any data that --data takes; or a hub name, an .onnx file, a snapshot or a run",
    )
    parser.add_argument(
        "--targets",
        choices=("labels", "values", "tags", "masks", "input"),
        help="default: what suits the data",
    )
    _reading.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    from veles_lite.cli._model_overview import about_model, is_model

    lines = (
        about_model(arguments.source, arguments.image_size)
        if is_model(arguments.source)
        else _about_data(arguments)
    )
    print(printable("\n".join(lines)))
    return 0


def _about_data(arguments: argparse.Namespace) -> list[str]:
    """The lines with which a run would open. Its warnings are logged, as a run's are."""
    from veles_lite.backends import NumpyDevice
    from veles_lite.cli._features.data import opening_lines
    from veles_lite.loader import FileLoader, describe

    source = {"data_path": arguments.source, **_reading.settings(arguments)}
    summary = describe(**source, targets=arguments.targets)
    loader = FileLoader(None, **source, summary=summary, targets=summary.targets, threads=0)
    loader.initialize(device=NumpyDevice())
    loader._require_classes()
    lines = [*opening_lines(loader), f"  A sample has {' x '.join(map(str, summary.sample_shape))} values."]
    return [*lines, "", _columns(loader._reader_)] if summary.kind == "table" else lines


def _columns(reader: Any) -> str:
    from veles_lite.loader._findings import listed, quoted
    from veles_lite.loader.formats.tables.further import predicted_columns
    from veles_lite.loader.formats.tables.schema import columns_of

    known = {column.name: column for column in columns_of(reader)}
    rows = [("Column", "Used as", "Inputs", "Values")]
    for name in reader["all_columns"][:_MOST_COLUMNS_SHOWN]:
        column = known.get(name)
        if column is None or not column.is_read:
            rows.append((name, "label" if name in predicted_columns(reader) else "left out", "", ""))
            continue
        values = listed([quoted(category) for category in column.categories or () if category], 4)
        has_gaps = column.flagged or "" in (column.categories or ())
        values = values or ("{:.6g} to {:.6g} ".format(*column.range) if column.range else "") + column.unit
        rows.append((name, column.kind + ", with gaps" * has_gaps, str(len(column.inputs())), values))
    more = len(reader["all_columns"]) - _MOST_COLUMNS_SHOWN
    return table(rows, "<<><") + f"\nand {more:,} more" * (more > 0)
