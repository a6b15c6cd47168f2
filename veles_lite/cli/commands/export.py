"""``veles-lite export``, which writes a trained model as an ONNX file."""

import argparse
from pathlib import Path

from veles_lite.cli.arguments import add_model_arguments
from veles_lite.cli.terminal import say
from veles_lite.error import ConfigError

HELP = "Write a trained net as an ONNX model, with its normalisation and class names."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("output", type=Path, metavar="FILE.onnx", help="the file to write")


def run(arguments: argparse.Namespace) -> int:
    from veles_lite.backends import NumpyDevice
    from veles_lite.export.model import write_onnx
    from veles_lite.runs.folders import refuse_overwriting
    from veles_lite.runs.models import open_members
    from veles_lite.snapshots.trained import build_trained

    if arguments.output.suffix.lower() != ".onnx":
        raise ConfigError(f"The file to write ends in .onnx, which {arguments.output} does not.")
    inputs = [arguments.snapshot, arguments.workflow, *arguments.settings]
    refuse_overwriting("The export", arguments.output, inputs, writes=[".onnx"])
    with open_members(arguments.snapshot, arguments.workflow, arguments.settings) as members:
        # The exporter reads built units. Those of NumPy, for a batch of one, are the cheapest to build.
        nets = [build_trained(snapshot, NumpyDevice(), [1], workflow) for snapshot, workflow in members]
        write_onnx(nets, arguments.output)
    if arguments.verbosity in ("debug", "info"):
        say(f"Wrote {arguments.output}.")
    return 0
