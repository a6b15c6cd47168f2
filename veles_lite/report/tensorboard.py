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
        _import_tensorboardx()  # A missing extra is reported now, and not after the first step.
        super().__init__(workflow, name=name, **kwargs)
        self.folder = Path(folder).expanduser()

    def init_unpickled(self) -> None:
        # Attributes that end in an underscore are not pickled or copied. This method makes them afresh.
        super().init_unpickled()
        self._writer_: Any = None
        self._logged_steps_ = self._logged_epochs_ = 0

    def run(self) -> None:
        if self.peers.rank:  # Under MPI, only the first process writes.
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
                self._log_scalars(
                    {f"{name}/test": value for name, value in figures.items()}, self._logged_steps_
                )
        finally:
            self._writer_.close()
            self._writer_ = None

    def _open(self) -> None:
        """Open the log. If the folder has one already, go on from the step before the present one."""
        loader, history = self.loader, self.decision.history
        self._logged_epochs_ = self._logged_steps_ = 0
        has_log = any(self.folder.glob("events.out.tfevents.*"))
        if has_log:
            # This unit runs at the end of a step, so the counts include a step that is not logged yet.
            steps = self.decision.evaluator.training_step_count
            self._logged_epochs_ = len(history) - 1 if loader.epoch_ended else len(history)
            self._logged_steps_ = steps - 1 if loader.training else steps
        # TensorBoard forgets what an earlier run logged from `purge_step` on.
        self._writer_ = _import_tensorboardx().SummaryWriter(
            str(self.folder.absolute()),
            purge_step=self._logged_steps_ + 1 if has_log else None,
            flush_secs=10,
            # A number keeps the names apart if two runs start within a second.
            filename_suffix=f".{len(list(self.folder.glob('events.*'))):03}",
        )

    def _catch_up(self) -> None:
        """Log the steps and the epochs that have ended since the last call."""
        if self.decision.evaluator.fetched_steps > self._logged_steps_:
            last, losses = self.recent_losses()
            first = last - len(losses) + 1
            for step in range(max(self._logged_steps_ + 1, first), last + 1):
                self._log_scalars({"loss/step": losses[step - first]}, step)
            self._logged_steps_ = last
        for epoch in self.decision.history[self._logged_epochs_ :]:
            figures = {
                f"{figure}/{part}": epoch[f"{part}_{figure}"]
                for figure in ("loss", "accuracy")
                for part in ("train", "validation")
            }
            figures |= {
                f"{name}/validation": x for name, x in (epoch.get("validation_metrics") or {}).items()
            }
            figures |= {"epoch/number": epoch["epoch"], "epoch/train_seconds": epoch.get("train_seconds")}
            self._log_scalars(figures, epoch["epoch"] * self.loader.minibatches_per_epoch)
            self._logged_epochs_ += 1

    def _log_scalars(self, figures: dict[str, float | None], step: int) -> None:
        for tag, value in figures.items():
            if value is not None:
                self._writer_.add_scalar(tag, value, step)


def _import_tensorboardx() -> Any:
    return import_extra("tensorboardX", "tensorboard", "Logging for TensorBoard")
