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
        # Attributes that end in an underscore are not pickled or copied. This method makes them afresh.
        super().init_unpickled()
        self._collector_: Collector | None = None
        #: The examples from the latest whole pass over the test set and over the validation set.
        self.examples_: dict[int, Examples] = {}
        #: How many epochs ``metrics.jsonl`` holds, or None until this run has written it.
        self._logged_epochs_: int | None = None
        #: When the page is next written, or None until this process has run a step.
        self._next_page_time_: float | None = None
        #: The names of the files that could not be written.
        self._failures_: set[str] = set()

    def run(self) -> None:
        if self.loader.minibatch_class != TRAIN:
            self._collect_examples()
        if self.peers.rank:  # Under MPI, only the first process writes.
            return
        if self._next_page_time_ is None:
            self._next_page_time_ = monotonic() + self.interval
        if self._logged_epochs_ != len(self.decision.history):
            self._write_or_warn(self._log_epochs, "metrics.jsonl")
        if monotonic() >= self._next_page_time_:
            self._write_or_warn(lambda: self._write_page("running"), "report.html")
            self._next_page_time_ = monotonic() + self.interval

    def stop(self) -> None:
        has_run, self._collector_ = self._next_page_time_ is not None, None
        error = sys.exception()  # The workflow stops its units while an exception passes through it.
        if has_run:
            self._write_or_warn(self._log_epochs, "metrics.jsonl")
            self._write_or_warn(lambda: self._write_page(*self._final_status(error)), "report.html")
        self._next_page_time_ = self._logged_epochs_ = None

    def write(self) -> None:
        """Write both files now, from the workflow as it stands."""
        if self.peers.rank == 0:
            self._log_epochs()
            self._write_page(*self._final_status(None))

    def _final_status(self, error: BaseException | None) -> tuple[str, str]:
        """Return the status and the reason that the page shows for a run that has ended with `error`."""
        if error is None:
            reasons = self.decision.reasons_to_stop()
            # The page shows the epochs and their limit anyway.
            why = "; ".join(text for setting, text in reasons.items() if setting != "max_epochs")
            status = "finished" if reasons else "stopped"
            return status, f"Training stopped early: {why}." if why else ""
        if isinstance(error, KeyboardInterrupt | SystemExit):
            return "interrupted", ""
        return "failed", str(error) or type(error).__name__

    def _collect_examples(self) -> None:
        loader, collector = self.loader, self._collector_
        is_first_of_pass = loader.minibatch_offset == loader.total_minibatch_size
        if collector is None or is_first_of_pass:
            collector = self._collector_ = Collector(loader, self.decision.evaluator)
        collector.take_minibatch()
        if loader.last_minibatch:
            self.examples_[loader.minibatch_class], self._collector_ = collector.finish(), None

    def _write_or_warn(self, write: Callable[[], None], name: str) -> None:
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
        history, logged, path = self.decision.history, self._logged_epochs_, self.folder / "metrics.jsonl"
        self._logged_epochs_ = len(history)
        can_append = logged is not None and logged <= len(history) and path.name not in self._failures_
        epochs = history[logged:] if can_append else history
        text = "".join(json.dumps(epoch | {"format_version": _FORMAT_VERSION}) + "\n" for epoch in epochs)
        if can_append:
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
