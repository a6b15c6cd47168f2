"""``veles-lite inspect``, which describes a data set or a model."""

import argparse

from veles_lite.cli.arguments import add_reading_arguments, reading_settings
from veles_lite.support.text import printable

HELP = "Say what a data set or a model holds, and what training would make of it."
READS_DATA = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    from veles_lite.loader.splitting.choosing import SPLITS
    from veles_lite.tasks import tasks

    parser.add_argument(
        "source",
        metavar="DATA | MODEL",
        help="any data that --data takes; or a hub name, an .onnx file, a snapshot or a run",
    )
    parser.add_argument(
        "--targets",
        choices=sorted(task.NAME for task in tasks()),
        help="default: what suits the data",
    )
    parser.add_argument(
        "--split", choices=SPLITS, help="how to hold samples out; by default by time if they are in order"
    )
    add_reading_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    from veles_lite.cli.model_overview import about_model, is_model

    if is_model(arguments.source):
        lines = about_model(arguments.source, arguments.image_size)
    else:
        lines = _about_data(arguments)
    print(printable("\n".join(lines)))
    return 0


def _about_data(arguments: argparse.Namespace) -> list[str]:
    """Return the lines with which a run on this data would open. Warnings are logged, as in a run."""
    from veles_lite.backends import NumpyDevice
    from veles_lite.cli.progress import about_data
    from veles_lite.loader import FileLoader, describe

    source = {"data_path": arguments.source, **reading_settings(arguments)}
    summary = describe(**source, targets=arguments.targets)
    loader = FileLoader(
        None, **source, summary=summary, targets=summary.targets, split=arguments.split, threads=0
    )
    loader.initialize(device=NumpyDevice())
    loader.require_classes()
    lines = [*about_data(loader), f"  A sample has {' x '.join(map(str, summary.sample_shape))} values."]
    return [*lines, "", details] if (details := loader.reader_.details()) else lines
