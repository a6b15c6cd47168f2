"""The command that has no name: run a workflow."""

import argparse

from veles_lite.cli.job import Job, add_all_arguments

HELP = "Run a workflow: train its net on a GPU, on a CPU through OpenCL, or with NumPy."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_all_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    Job(arguments).run()
    return 0
