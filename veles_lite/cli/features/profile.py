"""``--profile``."""

import argparse
import contextlib
from collections.abc import Iterator

from veles_lite.cli.features import Feature
from veles_lite.cli.terminal import printable


class Profile(Feature):
    ORDER = 65

    @staticmethod
    def add_arguments(parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "--profile", action="store_true", help="print each unit's time, and write a trace for Perfetto"
        )

    def configured(self) -> None:
        if self.arguments.profile:
            self.job.device_options["profiling"] = True

    @contextlib.contextmanager
    def around_run(self) -> Iterator[None]:
        if not (self.arguments.profile and self.job.is_leader):
            yield
            return
        from veles_lite.profiler import Profiler

        profiler = Profiler(self.job.workflow)
        try:
            with profiler:
                yield
        finally:
            if profiler.units:
                print(printable(f"\n{profiler.table()}\n"), flush=True)
                profiler.write_trace(trace := self.job.folder / "trace.json")
                self.job.say(f"Open {trace} in Perfetto to see each run of a unit on a timeline.")
