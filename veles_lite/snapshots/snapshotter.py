"""The unit that keeps a run's last and best snapshots, and that turns a signal into a clean stop."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from pathlib import Path
from time import monotonic
from typing import Any

import numpy as np

from veles_lite.engine.finding import first_unit, running_order
from veles_lite.loader import TEST, Loader
from veles_lite.plumbing import Repeater
from veles_lite.settings import number
from veles_lite.snapshots import container
from veles_lite.snapshots.capture import capture
from veles_lite.snapshots.container import BEST, LAST, SnapshotError, locked
from veles_lite.units import Unit
from veles_lite.workflow import Workflow
from veles_lite.znicz.best_weights import BestWeights
from veles_lite.znicz.decision import Decision

#: In a data-parallel run, the processes compare their signals and clocks once in this many steps.
_STEPS_BETWEEN_SYNCS = 4
#: An MPI launcher forwards a Ctrl-C that the process has had already. A repeat within this time is ignored.
_REPEATED_SIGNAL_SECONDS = 1.0


class Snapshotter(Unit):
    """A unit that keeps ``last.safetensors`` and ``best.safetensors`` in `folder`.

    Make it after all other units, since it links itself into the loop. It saves as a run begins, after each
    epoch, every `interval` seconds, and at the end. With `handle_signals`, Ctrl-C or SIGTERM saves after the
    step under way, and then raises `KeyboardInterrupt` or `SystemExit`. A folder that holds the snapshots of
    another run is refused.
    """

    def __init__(
        self,
        workflow: Workflow,
        *,
        folder: str | os.PathLike[str],
        interval: float = 300,
        handle_signals: bool = True,
        name: str = "snapshotter",
        **kwargs: Any,
    ) -> None:
        number(0)(interval, "interval", "Snapshotter")
        loop_workflow, loop_start = _find_loop(workflow)
        super().__init__(loop_workflow, name=name, **kwargs)
        self.folder, self.interval, self.handle_signals = Path(folder).expanduser(), interval, handle_signals
        self._saved_workflow = workflow
        #: Plain data that each snapshot keeps beside the state, such as the run's settings.
        self.notes: dict[str, Any] = {}
        #: The checksum of the snapshot that this run read or wrote last. A folder whose last snapshot has
        #: another checksum belongs to another run.
        self._checksum: str | None = None
        #: The number of finished epochs at the time of that snapshot.
        self._saved_epochs = 0
        #: Whether this unit locks the folder. A caller that holds the lock itself sets it to False.
        self.locks_folder = True
        self._is_in_loop = loop_start is not None
        self._link_in(loop_workflow, loop_start)

    def init_unpickled(self) -> None:
        super().init_unpickled()
        # Attributes that end in an underscore are left out of copies, and are made anew here.
        #: Releases the folder's lock and restores the signal handlers when the run stops.
        self._cleanup_ = contextlib.ExitStack()
        self._has_begun_ = False
        #: The number of the signal that has asked the run to stop, or 0, and the time when it came.
        self._signal_, self._signalled_at_ = 0, 0.0
        #: The time when the next snapshot is due, or None before the first one of this run.
        self._next_save_at_: float | None = None
        self._steps_ = 0
        #: How often the workflow had reached its end point before this run.
        self._end_point_runs_ = 0
        self._decision_: Decision | None = None
        self._loader_: Loader | None = None

    def initialize(self, **kwargs: Any) -> bool | None:
        self._decision_ = first_unit(self._saved_workflow, Decision)
        self._loader_ = first_unit(self._saved_workflow, Loader)
        self._saved_epochs = self._epochs
        return None

    def run(self) -> None:
        if not self._has_begun_:
            self._begin()
        received = self._signal_
        is_due = self._next_save_at_ is None or monotonic() >= self._next_save_at_
        if self.peers.size > 1:
            received, is_due = self._agree_with_peers(received, is_due)
        # Nothing is saved during the test, when the net holds the best weights and not the last ones.
        if (is_due or received or self._epochs != self._saved_epochs) and not self._is_testing:
            self._save()
        if received:
            # All processes wait here, since the launcher would kill the writing one if another exited.
            self.peers.gather(None)
            raise KeyboardInterrupt if received == signal.SIGINT else SystemExit(128 + received)

    def stop(self) -> None:
        has_begun, self._has_begun_ = self._has_begun_, False
        with self._cleanup_:
            # A hand-wired loop can reach its end without coming round to this unit again.
            has_ended = self._loop_workflow.end_point.run_calls > self._end_point_runs_
            if has_begun and has_ended and not hasattr(self._loop_workflow, "link_after_step"):
                self._save()

    @property
    def _loop_workflow(self) -> Workflow:
        assert self.workflow is not None
        return self.workflow

    @property
    def _epochs(self) -> int:
        return 0 if self._decision_ is None else len(self._decision_.history)

    @property
    def _is_testing(self) -> bool:
        return self._loader_ is not None and self._loader_.minibatch_class == TEST

    def continue_from(self, checksum: str) -> None:
        """Note that the workflow now has the state of the snapshot with this `checksum`."""
        self._checksum, self._saved_epochs = checksum, self._epochs

    def _link_in(self, loop_workflow: Any, loop_start: Any) -> None:
        """Link this unit between two steps of the loop. The arguments are the result of `_find_loop`."""
        if loop_start is loop_workflow:
            loop_workflow.link_after_step(self)
        elif isinstance(loop_start, Loader):  # The loop has no repeater, so this unit goes before the loader.
            self.link_from(*loop_start.links_from).ignores_gate = loop_start.ignores_gate
            loop_start.unlink_before().link_from(self)
        else:
            self.insert_after(loop_start or loop_workflow.start_point)

    def _begin(self) -> None:
        """Start a run: make a snapshot due at once, and take over the signals until the run stops."""
        self._has_begun_ = True
        self._signal_ = self._steps_ = 0
        self._next_save_at_ = None
        self._end_point_runs_ = self._loop_workflow.end_point.run_calls
        if self.handle_signals and self._is_in_loop and threading.current_thread() is threading.main_thread():
            for kind in (signal.SIGINT, signal.SIGTERM):
                if (previous := signal.getsignal(kind)) is not None:
                    signal.signal(kind, self._note_signal)
                    self._cleanup_.callback(signal.signal, kind, previous)

    def before_run(self) -> None:
        """Lock the folder and check that it is this run's own, before any unit can write to it."""
        if self.peers.rank != 0:  # Only the first process writes.
            return
        folder = self.folder
        if self.locks_folder:
            self._cleanup_.enter_context(locked(folder))
        is_used = (folder / LAST).exists() or (folder / BEST).exists()
        if is_used and not (self._checksum and container.checksum_of(folder / LAST) == self._checksum):
            raise SnapshotError(
                f"{folder} holds the snapshots of another run, or later ones of this run. "
                f"Resume from its {LAST}, or choose a new folder."
            )
        for name in (LAST, BEST):
            for left_by_a_crash in folder.glob(f".{name}.*.partial"):
                left_by_a_crash.unlink(missing_ok=True)

    def _note_signal(self, kind: int, frame: object) -> None:
        if not self._signal_:
            self._signal_, self._signalled_at_ = kind, monotonic()
        elif kind == signal.SIGINT and monotonic() > self._signalled_at_ + _REPEATED_SIGNAL_SECONDS:
            raise KeyboardInterrupt

    def _agree_with_peers(self, received: int, is_due: bool) -> tuple[int, bool]:
        """Agree with all processes on the signal that was received, and on whether a snapshot is due."""
        self._steps_ += 1
        if self._steps_ % _STEPS_BETWEEN_SYNCS != 1:
            return 0, False
        flags = np.array([received == signal.SIGINT, received == signal.SIGTERM, is_due], np.float64)
        self.peers.sum(flags)
        any_interrupted, any_terminated, any_due = map(bool, flags)
        if any_interrupted:
            return signal.SIGINT, any_due
        return (signal.SIGTERM if any_terminated else 0), any_due

    def _save(self) -> None:
        """Capture the workflow, and write the last snapshot and perhaps the best one."""
        decision, epochs = self._decision_, self._epochs
        epoch_has_ended = epochs != self._saved_epochs
        is_best = decision is None or (epoch_has_ended and decision.best_epoch == epochs)
        # A run that resumes in a new folder has no best file there, so it writes its earlier best weights.
        has_just_resumed = self._next_save_at_ is None and epochs > 0
        earlier_best = None
        if has_just_resumed and not is_best and first_unit(self._saved_workflow, BestWeights):
            earlier_best = capture(self._saved_workflow, best=True, notes=self.notes)
        # Every process captures, because the evaluator's state is gathered from all of them.
        present = capture(self._saved_workflow, notes=self.notes)
        if self.peers.rank == 0:
            self._write(container.serialise(present), is_best)
            if earlier_best is not None and not (self.folder / BEST).exists():
                container.write(self.folder / BEST, container.serialise(earlier_best))
        self._saved_epochs, self._next_save_at_ = epochs, monotonic() + self.interval

    def _write(self, content: container.Content, is_best: bool) -> None:
        """Write `content` to the last file, and with `is_best` to the best file too."""
        last, best = self.folder / LAST, self.folder / BEST
        is_new_folder = not last.exists()
        # With the best file first, a crash between the two files only repeats the epoch.
        if is_best and not is_new_folder:
            container.write(best, content)
        container.write(last, content)
        self._checksum = content.checksum.decode()
        # In a new folder the last file comes first, since the run could not be resumed without it.
        if is_best and is_new_folder:
            container.write(best, content)


def _find_loop(workflow: Workflow) -> tuple[Workflow, Unit | None]:
    """Return the workflow that holds the training loop, and the unit at which each step starts.

    A workflow with ``link_after_step``, such as a `StandardWorkflow`, is returned as both. In a hand-wired
    one, a step starts at the last repeater before the loader, or else at the loader. None means no loop.
    """
    for unit in (workflow, *workflow.walk()):
        if isinstance(unit, Workflow) and hasattr(unit, "link_after_step"):
            return unit, unit
    order = running_order(workflow)
    loader = next((unit for unit in order if isinstance(unit, Loader)), None)
    before_loader = order if loader is None else order[: order.index(loader)]
    repeaters = [unit for unit in before_loader if isinstance(unit, Repeater)]
    start = repeaters[-1] if repeaters else loader
    return (workflow, None) if start is None or start.workflow is None else (start.workflow, start)
