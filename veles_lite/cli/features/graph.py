"""``--workflow-graph``."""

import argparse
import contextlib
from collections.abc import Iterator
from pathlib import Path

from veles_lite.cli.features import Feature


class Graph(Feature):
    ORDER = 25

    @staticmethod
    def add_arguments(parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "--workflow-graph",
            type=Path,
            metavar="FILE",
            help="draw the units, links and gates: .dot, or with Graphviz .svg, .png or .pdf",
        )

    @contextlib.contextmanager
    def around_job(self) -> Iterator[None]:
        yield
        if self.arguments.dry_run == "init":  # The workflow file may link more units after ``load``.
            self.initialized()

    def built(self) -> None:
        # Drawn now for a run that never gets further, as when its graph is what is wrong with it.
        self._draw()

    def initialized(self) -> None:
        # Some workflows make or drop units only once they know their data.
        if self._draw():
            self.job.say(f"The workflow's graph is in {self.arguments.workflow_graph}.")

    def _draw(self) -> bool:
        if is_wanted := self.arguments.workflow_graph is not None and self.job.is_leader:
            from veles_lite.drawing import dot

            dot.check_destination(path := Path(self.arguments.workflow_graph).expanduser())
            self.job.check_output("--workflow-graph", path)
            self.job.workflow.generate_graph(path)
        return is_wanted
