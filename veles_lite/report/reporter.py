"""The unit that keeps a run's metrics and its report."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from time import monotonic
from typing import Any

from veles_lite.loader import TRAIN
from veles_lite.report.examples import Collector, Examples
from veles_lite.settings import number
from veles_lite.support.files import replacing
from veles_lite.workflow import Workflow
from veles_lite.znicz.decision import Observer

_FORMAT_VERSION = 1


class Reporter(Observer):
    """A unit that keeps ``metrics.jsonl`` and ``report.html`` in `folder`. It links itself into the loop.

    The page is written every `interval` seconds and when the run ends, in whatever way. `title` heads it, and
    `command` is shown as the way to repeat the run.
    """

    def __init__(
        self,
        workflow: Workflow,
        *,
        folder: str | os.PathLike[str],
        interval: float = 30,
        title: str | None = None,
        command: str | None = None,
        name: str = "reporter",
        **kwargs: Any,
    ) -> None:
        number(0)(interval, "interval", "Reporter")
        super().__init__(workflow, name=name, **kwargs)
        self.folder, self.interval = Path(folder).expanduser(), interval
        self.title, self.command = title or workflow.name, command

    def init_unpickled(self) -> None:
        super().init_unpickled()
        self._collector_: Collector | None = None
        #: The examples from the latest whole pass over the test set and over the validation set.
        self.examples_: dict[int, Examples] = {}
        #: How many epochs ``metrics.jsonl`` holds, or None until this run has written it.
        self._logged_: int | None = None
        self._due_: float | None = None
        self._failures_: set[str] = set()

    def run(self) -> None:
        if self.loader.minibatch_class != TRAIN:
            self._collect()
        if self.peers.rank:
            return
        if self._due_ is None:
            self._due_ = monotonic() + self.interval
        if self._logged_ != len(self.decision.history):
            self._attempt(self._log_epochs, "metrics.jsonl")
        if monotonic() >= self._due_:
            self._attempt(lambda: self._write_page("running"), "report.html")
            self._due_ = monotonic() + self.interval

    def stop(self) -> None:
        has_run, self._collector_ = self._due_ is not None, None
        error = sys.exception()  # The workflow stops its units while an exception passes through it.
        if has_run:
            self._attempt(self._log_epochs, "metrics.jsonl")
            self._attempt(lambda: self._write_page(*self._ending(error)), "report.html")
        self._due_ = self._logged_ = None

    def write(self) -> None:
        """Write both files now, from the workflow as it stands."""
        if self.peers.rank == 0:
            self._log_epochs()
            self._write_page(*self._ending(None))

    def _ending(self, error: BaseException | None) -> tuple[str, str]:
        """Return the status and the reason that the page shows for a run that has ended with `error`."""
        if error is None:
            reasons = self.decision.reasons_to_stop()
            # The page shows the epochs and their limit anyway.
            why = "; ".join(text for setting, text in reasons.items() if setting != "max_epochs")
            return "finished" if reasons else "stopped", why and f"Training stopped early: {why}."
        if isinstance(error, KeyboardInterrupt | SystemExit):
            return "interrupted", ""
        return "failed", str(error) or type(error).__name__

    def _collect(self) -> None:
        loader, collector = self.loader, self._collector_
        if collector is None or loader.minibatch_offset == loader.total_minibatch_size:
            collector = self._collector_ = Collector(loader, self.decision.evaluator)
        collector.take_minibatch()
        if loader.last_minibatch:
            self.examples_[loader.minibatch_class], self._collector_ = collector.finish(), None

    def _attempt(self, write: Callable[[], None], name: str) -> None:
        """Call `write`, and only warn if it fails, once for each file.

        Training matters more than its report, and an error here must not hide the run's own.
        """
        try:
            write()
        except Exception as error:
            if name not in self._failures_:
                self._failures_.add(name)
                self.warning("%s could not be written: %s", self.folder / name, error)

    def _log_epochs(self) -> None:
        """Add the new epochs to ``metrics.jsonl``.

        Each run starts the file anew from the history, so resuming neither loses nor repeats an epoch.
        """
        history, logged, path = self.decision.history, self._logged_, self.folder / "metrics.jsonl"
        self._logged_ = len(history)
        is_whole = logged is not None and logged <= len(history) and path.name not in self._failures_
        epochs = history[logged:] if is_whole else history
        text = "".join(json.dumps(epoch | {"format_version": _FORMAT_VERSION}) + "\n" for epoch in epochs)
        if is_whole:
            with path.open("a", encoding="utf-8") as file:
                file.write(text)
        else:
            with replacing(path) as temporary:
                temporary.write_text(text, encoding="utf-8")

    def _write_page(self, status: str, reason: str = "") -> None:
        from veles_lite.report.page import render

        page = render(self, status, reason)
        with replacing(self.folder / "report.html") as temporary:
            temporary.write_text(page, encoding="utf-8", errors="backslashreplace")
