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

from veles_lite.engine.finding import first, running_order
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

#: Several processes agree on signals and on the clock once in so many steps.
_STEPS_BETWEEN_VOTES = 4
#: A launcher may repeat a Ctrl-C that the process has had already. Only a later one counts as a second.
_ECHO_SECONDS = 1.0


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
        home, place = _find_loop(workflow)
        super().__init__(home, name=name, **kwargs)
        self.folder, self.interval, self.handle_signals = Path(folder).expanduser(), interval, handle_signals
        self._saved_workflow = workflow
        #: Plain data that each snapshot keeps beside the state, such as the run's settings.
        self.notes: dict[str, Any] = {}
        #: The checksum of the snapshot that this run read or wrote last, by which it knows its own folder.
        self._checksum: str | None = None
        self._saved_epochs = 0
        #: Whether this unit locks the folder. A caller that holds the lock itself sets it to False.
        self.locks_folder = True
        self._is_in_loop = place is not None
        self._link_in(home, place)

    def init_unpickled(self) -> None:
        super().init_unpickled()
        self._held_ = contextlib.ExitStack()
        self._has_begun_ = False
        #: The number of the signal that has asked the run to stop, or 0, and the time when it came.
        self._signal_, self._signalled_at_ = 0, 0.0
        self._next_save_at_, self._steps_, self._end_point_runs_ = 0.0, 0, 0
        self._decision_: Decision | None = None
        self._loader_: Loader | None = None

    def initialize(self, **kwargs: Any) -> bool | None:
        self._decision_, self._loader_ = (
            first(self._saved_workflow, Decision),
            first(self._saved_workflow, Loader),
        )
        self._saved_epochs = self._epochs
        return None

    def run(self) -> None:
        if not self._has_begun_:
            self._begin()
        received, is_due = self._signal_, monotonic() >= self._next_save_at_
        if self.peers.size > 1:
            received, is_due = self._vote(received, is_due)
        # Nothing is saved during the test, when the net holds the best weights and not the last ones.
        if (is_due or received or self._epochs != self._saved_epochs) and not self._is_testing:
            self._save()
        if received:
            self.peers.gather(None)  # If a process left now, the launcher would kill the writing one.
            raise KeyboardInterrupt if received == signal.SIGINT else SystemExit(128 + received)

    def stop(self) -> None:
        has_begun, self._has_begun_ = self._has_begun_, False
        with self._held_:
            # A hand-wired loop can reach its end without coming round to this unit again.
            has_ended = self._home.end_point.run_calls > self._end_point_runs_
            if has_begun and has_ended and not hasattr(self._home, "link_after_step"):
                self._save()

    @property
    def _home(self) -> Workflow:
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

    def _link_in(self, home: Any, place: Any) -> None:
        """Link this unit between two steps of the loop, at the `place` that `_find_loop` has found."""
        if place is home:
            home.link_after_step(self)
        elif isinstance(place, Loader):
            self.link_from(*place.links_from).ignores_gate = place.ignores_gate
            place.unlink_before().link_from(self)
        else:
            self.insert_after(place or home.start_point)

    def _begin(self) -> None:
        """Start a run: make a snapshot due at once, and take over the signals until the run stops."""
        self._signal_, self._next_save_at_, self._steps_, self._has_begun_ = 0, 0.0, 0, True
        self._end_point_runs_ = self._home.end_point.run_calls
        if self.handle_signals and self._is_in_loop and threading.current_thread() is threading.main_thread():
            for kind in (signal.SIGINT, signal.SIGTERM):
                if (previous := signal.getsignal(kind)) is not None:
                    signal.signal(kind, self._note_signal)
                    self._held_.callback(signal.signal, kind, previous)

    def before_run(self) -> None:
        """Take the folder, before any unit can write to it."""
        if self.peers.rank:
            return
        folder = self.folder
        if self.locks_folder:
            self._held_.enter_context(locked(folder))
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
        elif kind == signal.SIGINT and monotonic() > self._signalled_at_ + _ECHO_SECONDS:
            raise KeyboardInterrupt

    def _vote(self, received: int, is_due: bool) -> tuple[int, bool]:
        """Agree with all processes on the signal that was received, and on whether a snapshot is due."""
        self._steps_ += 1
        if self._steps_ % _STEPS_BETWEEN_VOTES != 1:
            return 0, False
        votes = np.array([received == signal.SIGINT, received == signal.SIGTERM, is_due], np.float64)
        self.peers.sum(votes)
        return signal.SIGINT if votes[0] else signal.SIGTERM if votes[1] else 0, bool(votes[2])

    def _save(self) -> None:
        decision, epochs = self._decision_, self._epochs
        is_best = decision is None or (epochs != self._saved_epochs and decision.best_epoch == epochs)
        # The first save of a run that resumes in a new folder also writes its earlier best weights.
        brings_best = (
            not self._next_save_at_ and not is_best and epochs and first(self._saved_workflow, BestWeights)
        )
        earlier_best = capture(self._saved_workflow, True, self.notes) if brings_best else None
        document = capture(self._saved_workflow, False, self.notes)
        if self.peers.rank == 0:
            pieces = container.serialise(document)
            # The best file is written first, so that a crash between the two only repeats the epoch.
            # In a new folder it comes second, since a folder without a last snapshot cannot be resumed.
            if is_best and (self.folder / LAST).exists():
                container.write(self.folder / BEST, pieces)
                is_best = False
            container.write(self.folder / LAST, pieces)
            self._checksum = bytes(pieces[1]).decode()
            if is_best:
                container.write(self.folder / BEST, pieces)
            elif earlier_best is not None and not (self.folder / BEST).exists():
                container.write(self.folder / BEST, container.serialise(earlier_best))
        self._saved_epochs, self._next_save_at_ = epochs, monotonic() + self.interval


def _find_loop(workflow: Workflow) -> tuple[Workflow, Unit | None]:
    """Return the workflow that holds the loop, and the unit that marks the start of a step, if any."""
    for unit in (workflow, *workflow.walk()):
        if isinstance(unit, Workflow) and hasattr(unit, "link_after_step"):
            return unit, unit
    order = running_order(workflow)
    loaders = [place for place, unit in enumerate(order) if isinstance(unit, Loader)]
    repeaters = [unit for unit in order[: min(loaders, default=None)] if isinstance(unit, Repeater)]
    head = repeaters[-1] if repeaters else order[loaders[0]] if loaders else None
    return (workflow, None) if head is None or head.workflow is None else (head.workflow, head)
