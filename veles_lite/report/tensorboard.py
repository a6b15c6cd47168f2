"""The unit that logs a run for TensorBoard."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from veles_lite.loader import TEST
from veles_lite.support.extras import import_extra
from veles_lite.workflow import Workflow
from veles_lite.znicz.decision import Observer


class TensorBoardLogger(Observer):
    """A unit that logs each step's loss, each epoch's figures and the test's for TensorBoard.

    It writes to `folder`, with the training step as the x axis. It links itself into the workflow's loop, and
    needs the ``tensorboard`` extra.
    """

    def __init__(
        self, workflow: Workflow, *, folder: str | os.PathLike[str], name: str = "tensorboard", **kwargs: Any
    ) -> None:
        _library()
        super().__init__(workflow, name=name, **kwargs)
        self.folder = Path(folder).expanduser()

    def init_unpickled(self) -> None:
        super().init_unpickled()
        self._writer_: Any = None
        self._steps_ = self._epochs_ = 0

    def run(self) -> None:
        if self.peers.rank:
            return
        if self._writer_ is None:
            self._open()
        self._catch_up()

    def stop(self) -> None:
        if self._writer_ is None:
            return
        try:
            self._catch_up()
            if (test := self.decision.scores[TEST]) is not None:
                figures = {"loss": test.loss, "accuracy": test.accuracy, **test.metrics}
                self._add({f"{name}/test": value for name, value in figures.items()}, self._steps_)
        finally:
            self._writer_.close()
            self._writer_ = None

    def _open(self) -> None:
        """Open the log. If the folder has one already, go on from the step before the present one."""
        loader, history = self.loader, self.decision.history
        self._epochs_ = self._steps_ = 0
        has_log = any(self.folder.glob("events.out.tfevents.*"))
        if has_log:
            self._epochs_ = len(history) - bool(loader.epoch_ended)
            evaluator = self.decision.evaluator
            self._steps_ = evaluator.training_step_count - bool(loader.training)
        # TensorBoard forgets what an earlier run logged from `purge_step` on.
        self._writer_ = _library().SummaryWriter(
            str(self.folder.absolute()),
            purge_step=self._steps_ + 1 if has_log else None,
            flush_secs=10,
            filename_suffix=f".{len(list(self.folder.glob('events.*'))):03}",
        )

    def _catch_up(self) -> None:
        """Log the steps and the epochs that have ended since the last call."""
        if self.decision.evaluator.fetched_steps > self._steps_:
            last, losses = self.recent_losses()
            for step in range(max(self._steps_, last - len(losses)) + 1, last + 1):
                self._add({"loss/step": losses[step - last - 1]}, step)
            self._steps_ = last
        for epoch in self.decision.history[self._epochs_ :]:
            figures = {
                f"{figure}/{part}": epoch[f"{part}_{figure}"]
                for figure in ("loss", "accuracy")
                for part in ("train", "validation")
            }
            figures |= {
                f"{name}/validation": x for name, x in (epoch.get("validation_metrics") or {}).items()
            }
            figures |= {"epoch/number": epoch["epoch"], "epoch/train_seconds": epoch.get("train_seconds")}
            self._add(figures, epoch["epoch"] * self.loader.minibatches_per_epoch)
            self._epochs_ += 1

    def _add(self, figures: dict[str, float | None], step: int) -> None:
        for tag, value in figures.items():
            if value is not None:
                self._writer_.add_scalar(tag, value, step)


def _library() -> Any:
    return import_extra("tensorboardX", "tensorboard", "Logging for TensorBoard")
