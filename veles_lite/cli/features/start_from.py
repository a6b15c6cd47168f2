"""``--start-from``: a new run, on any data, from the weights of an earlier one."""

import argparse
import logging
from pathlib import Path
from typing import Any

from veles_lite.cli.features import Feature

_log = logging.getLogger("veles_lite")
_MOST_LAYERS_TOLD = 5


class StartFrom(Feature):
    ORDER = 45
    _snapshot: Any = None

    @staticmethod
    def add_arguments(parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "--start-from",
            type=Path,
            metavar="SNAPSHOT",
            help="begin a new run with the weights of a snapshot, or of a run's best one",
        )

    def configured(self) -> None:
        # A run that is resumed has started already, so its command may stay as it was.
        if self.arguments.start_from is not None and self.arguments.snapshot is None:
            from veles_lite.snapshots.sources import snapshot_of

            self._snapshot = snapshot_of(self.arguments.start_from)

    def built(self) -> None:
        if self._snapshot is not None and self._snapshot.data is not None and self.job.loader is not None:
            self.job.loader.continue_after(self._snapshot.data)

    def initialized(self) -> None:
        if self._snapshot is None:
            return
        from veles_lite.snapshots.starting import start_from

        (taken, afresh, unused), path = start_from(self.job.workflow, self._snapshot), self._snapshot.path
        self._snapshot = None
        self.job.say(
            f"Starting from {path}, with its weights in {len(taken)} of {len(taken) + len(afresh)} layers."
        )
        if not self.job.is_leader:
            return
        for name, reason in list(afresh.items())[:_MOST_LAYERS_TOLD]:
            _log.warning("The layer %r starts afresh: %s.", name, reason)
        if unused:
            _log.warning("The workflow has no place for these layers of %s: %.200s.", path, ", ".join(unused))
