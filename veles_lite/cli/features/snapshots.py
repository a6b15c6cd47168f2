"""A run's snapshots, and ``--snapshot`` and ``--test``, which start from one."""

from __future__ import annotations

import argparse
import contextlib
import inspect
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from veles_lite import prng
from veles_lite.cli import run_folder
from veles_lite.cli.features import Feature
from veles_lite.cli.overrides import flat
from veles_lite.cli.stored_settings import as_text
from veles_lite.cli.terminal import Parser, at_least, say
from veles_lite.error import ConfigError
from veles_lite.support.files import RUN_RECORD
from veles_lite.support.mistakes import is_disk_full
from veles_lite.support.text import for_shell, shortened

if TYPE_CHECKING:
    from veles_lite.cli.job import Job

_log = logging.getLogger("veles_lite")
_NOT_FOR_RESUMING = ("out", "snapshot")
_LONGEST_SETTING = 200


class Snapshots(Feature):
    ORDER = 40
    _snapshot: Any = None
    _snapshotter: Any = None
    _tests_present_weights = False
    #: Whether the workflow takes a setting that is None from the stored run.
    _fills_in_settings = False

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._given_data = job.arguments.data
        #: Open while data is to be read and split as the stored run had it.
        self._reading = contextlib.ExitStack()

    @staticmethod
    def add_arguments(parser: argparse.ArgumentParser) -> None:
        add = parser.add_argument
        add(
            "-w",
            "--snapshot",
            type=Path,
            metavar="FILE",
            help="go on from a snapshot, or from a run's folder",
        )
        add("-t", "--test", action="store_true", help="only score the test set, with the net of --snapshot")
        add(
            "--snapshot-interval",
            type=at_least(0),
            default=300,
            metavar="SECONDS",
            help="how often to save within an epoch (default: 300)",
        )

    def around_job(self) -> contextlib.ExitStack:
        return self._reading

    def configured(self) -> None:
        from veles_lite.loader.stored_run import resuming

        arguments = self.arguments
        self._tell_what_is_kept()
        if (snapshot := self.job.snapshot) is None:
            if arguments.test:
                raise ConfigError("--test scores a trained net: name its snapshot with -w FILE.")
            self._reading.enter_context(resuming(self.job.reads_like))
            return
        from veles_lite.snapshots.container import LAST, checksum_of
        from veles_lite.snapshots.restore import resuming_data

        self._snapshot = snapshot
        if arguments.random_seed not in (None, snapshot.seed):
            raise ConfigError(
                f"The run of {snapshot.path} has the seed {snapshot.seed}, and keeps it: drop -r."
            )
        prng.seed(snapshot.seed)
        self.job.restored = True
        self._reading.enter_context(resuming_data(snapshot))
        # Only a run's latest snapshot goes on in its folder. Any other would overwrite later work.
        folder = Path(arguments.out or snapshot.path.parent)
        is_usable = arguments.out or ((folder / RUN_RECORD).is_file() and os.access(folder, os.W_OK))
        if (
            is_usable
            and checksum_of(folder / LAST) == snapshot.checksum
            and (arguments.out or not arguments.test)
        ):
            self.job.folder = folder

    def before_build(self, workflow_class: type, keywords: dict[str, Any]) -> None:
        if self._snapshot is not None:  # The file's ``run`` may have set a seed of its own.
            prng.seed(self._snapshot.seed)
            if "_resumed" in inspect.signature(workflow_class).parameters:  # It makes its net from that.
                keywords["_resumed"], self._fills_in_settings = self._snapshot, True

    def choose_device(self) -> None:
        # By now the workflow file has linked all of its own units, which a snapshot has to follow.
        if not self.arguments.test:
            from veles_lite.snapshots import Snapshotter

            self._snapshotter = Snapshotter(
                self.job.workflow, folder="", interval=self.arguments.snapshot_interval
            )
            self._snapshotter._locks_folder = False
            self._snapshotter._notes = {
                "workflow": self.job.path.name,
                "settings": self._settings_as_text(),
                **self.job.configuration.record.to_notes(),
            }

    def initialized(self) -> None:
        self._reading.close()
        if (snapshot := self._snapshot) is None:
            return
        from veles_lite.snapshots.restore import restore

        job, decision = self.job, self.job.decision
        restore(job.workflow, snapshot, self.arguments.test)
        if self.arguments.test:
            job.action = self._test
            return
        if job.is_leader:
            self._warn_of_changed_settings(snapshot.notes.get("settings"))
        done = f", with {len(decision.history)} of its epochs done" if decision else ""
        job.say(f"Resuming from {snapshot.path}{done}.")
        if decision is not None and decision.complete:
            job.say("Its training is complete, so no epoch is added.")
            if self._tester is None:  # The loop would take a step before it asked the decision.
                job.action = lambda: None

    @contextlib.contextmanager
    def around_run(self) -> Iterator[None]:
        if self._snapshotter is None or not self.job.is_leader:
            yield
            return
        from veles_lite.snapshots.container import LAST

        self._snapshotter.folder = self.job.folder
        last = self.job.folder / LAST
        with contextlib.nullcontext() if self.job.is_part else telling_how_to_resume(self.job, last):
            yield

    def finished(self) -> None:
        if self._tests_present_weights:
            self.job.results["best_epoch"] = None

    @property
    def _tester(self) -> Any:
        from veles_lite.znicz.best_weights import Tester

        return next(self.job.units_of(Tester), None)

    def _test(self) -> None:
        from veles_lite.loader import TEST
        from veles_lite.znicz.training.live_net import forward_pass

        workflow, loader, decision = self.job.workflow, self.job.loader, self.job.decision
        if loader is None or decision is None:
            raise ConfigError(
                f"--test does not apply: the workflow of {self.job.path} lacks a Loader or Decision."
            )
        if not loader.class_lengths[TEST]:
            raise ConfigError(f"--test does not apply: {loader.description} has no test samples.")
        if self._tester is not None:
            self._tester.test_only = True
            workflow.run()
            return
        units = [loader, *forward_pass(workflow, decision.evaluator)]
        decision.evaluator.take_score()
        loader.begin_test()
        with contextlib.ExitStack() as stops:
            stops.callback(loader.stop)
            while decision.evaluator.run_calls == 0 or not loader.last_minibatch:
                for unit in (unit for unit in units if not unit.gate_skip):
                    unit.run()
        decision.scores[TEST] = decision.evaluator.take_score()
        self._tests_present_weights = True

    def _settings_as_text(self) -> dict[str, str]:
        return {path: as_text(value) for path, value in flat(self.job.config).items()}

    def _tell_what_is_kept(self) -> None:
        kept = [shortened(word, _LONGEST_SETTING) for word in self.job.configuration.kept_as_overrides()]
        if self.arguments.data != self._given_data:
            kept.append(for_shell("--data", self.arguments.data))
        if kept:
            self.job.say("\n  ".join(["As in the stored run:", *kept]))

    def _warn_of_changed_settings(self, stored: Any) -> None:
        for name, value in self._settings_as_text().items() if isinstance(stored, dict) else ():
            if value == "null" and self._fills_in_settings:
                continue
            if name == "root.common.data_path" and self.arguments.data != self._given_data:
                continue
            if isinstance(was := stored.get(name), str) and was != value:
                _log.warning("%s was %.80s in the stored run, and is now %.80s.", name, was, value)


@contextlib.contextmanager
def telling_how_to_resume(job: Job, snapshot: Path) -> Iterator[None]:
    """After a signal or a full disk, give the command that goes on from `snapshot`, a file or a folder."""
    try:
        yield
    except BaseException as error:
        has_begun = snapshot.is_file() or run_folder.holds_a_run(snapshot)
        advice = f"Resume with:\n  {command_for(job, snapshot)}"
        if is_disk_full(error):
            error.add_note(f"Make room first. {advice if has_begun else 'Then give the same command.'}")
        elif isinstance(error, KeyboardInterrupt | SystemExit) and has_begun and job.is_leader:
            latest = f"The run's latest snapshot is {snapshot}. " if snapshot.is_file() else ""
            say(latest + advice, whole=True)
        raise


def command_for(job: Job, snapshot: Path) -> str:
    """The job's command line, with `snapshot` to start from."""
    from veles_lite.cli.job import add_all_arguments

    parser = Parser()
    add_all_arguments(parser)
    is_script = Path(sys.argv[0]).stem == "veles-lite"
    words = ["mpiexec", "-n", job.peers.size] if job.peers.size > 1 else []
    words += [sys.argv[0]] if is_script else [sys.executable, "-m", "veles_lite"]
    for action in parser._actions:
        value = getattr(job.arguments, action.dest, action.default)
        if value == action.default or action.dest in _NOT_FOR_RESUMING:
            continue
        values = [] if action.nargs == 0 else value if isinstance(value, list) else [value]
        words += [*action.option_strings[-1:], *values]
    if snapshot.is_file() and not (snapshot.parent / RUN_RECORD).is_file():
        words += ["--out", snapshot.parent]
    return for_shell(*words, "-w", snapshot)
