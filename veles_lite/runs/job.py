"""One execution of a workflow file, from its settings to its results.

`Run`'s methods, a series and a search all do their work through a `Job`. The *stored run* is the one whose
snapshot is being resumed. Under MPI, the *leader* is the process of rank 0.
"""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from veles_lite import __version__, prng
from veles_lite.backends import Device, OpenCLDevice, device_from, select_device
from veles_lite.config import Config, root
from veles_lite.distributed import Team
from veles_lite.engine.fallback import with_fallback
from veles_lite.engine.finding import first_unit
from veles_lite.error import ConfigError
from veles_lite.loader import TEST, Loader
from veles_lite.loader.stored_run import StoredRun, resuming
from veles_lite.runs import Callback, Run, RunResult, folders, memory, spell_option
from veles_lite.runs.configuration import Configuration, changes_since
from veles_lite.runs.data import DataSource
from veles_lite.runs.loops import call_after_each_step, turn_into_test
from veles_lite.runs.workflow_file import find_workflow, flatten_settings, imported_workflow
from veles_lite.search.space import Pick, copy_containers, pick_default, resolve_tunables
from veles_lite.settings import keywords_of
from veles_lite.snapshots import Snapshotter, container
from veles_lite.snapshots.container import LAST, Snapshot
from veles_lite.snapshots.restore import restore, resuming_data
from veles_lite.snapshots.sources import snapshot_of
from veles_lite.support.files import RUN_RECORD, write_json
from veles_lite.support.text import for_shell, shortened
from veles_lite.workflow import Workflow
from veles_lite.znicz.best_weights import Tester
from veles_lite.znicz.decision import Decision

if TYPE_CHECKING:
    from veles_lite.report import Reporter, TensorBoardLogger

__all__ = ["Job"]

_log = logging.getLogger("veles_lite")
_LONGEST_SETTING_SHOWN, _MAX_LAYERS_SHOWN = 200, 5


class Job:
    """One execution of a `Run`, which is what the run's callbacks are given.

    The workflow file drives it: its ``run(load, main)`` calls ``load``, which builds the workflow, and then
    ``main``, which initializes and runs it. `team` is an entered `Team`; by default the job runs alone. With
    `test` it only scores the test set. `stop_before` names the stage before which a dry run ends.
    """

    workflow: Workflow
    configuration: Configuration

    def __init__(
        self,
        run: Run,
        callbacks: Sequence[Callback] = (),
        team: Team | None = None,
        *,
        test: bool = False,
        stop_before: Literal["load", "init", "exec"] | None = None,
    ) -> None:
        for callback in callbacks:
            if not isinstance(callback, Callback):
                raise ConfigError(f"A run's callbacks are instances of Callback, and {callback!r} is none.")
        #: The run's options. Those that a resumed run keeps, `data` and `epochs`, are filled in as it starts.
        self.run = run
        self.team, self.test, self.stop_before = team or Team(), test, stop_before
        self.path = find_workflow(run.workflow)
        self.snapshot = None if run.snapshot is None else container.read(run.snapshot)
        #: The settings as nested dicts. They stay here after the run, when ``root`` has been put back.
        self.config: dict[str, Any] = {}
        self.device: Device | None = None
        #: The keywords for `select_device`, which a callback may change until the device is chosen.
        self.device_options: dict[str, Any] = {"backend": run.backend, "spec": run.device}
        #: The workflow's first loader and decision, if it has them.
        self.loader: Loader | None = None
        self.decision: Decision | None = None
        #: The run's folder. Only the leader has one, from the start of training on.
        self.folder: Path | None = None

        # Folds and ensembles set these three before they execute the job.
        #: The notes of the stored run whose settings are kept, and the file that they come from.
        self.stored_notes: tuple[Mapping[str, Any], Path] | None = None
        #: The stored run whose way of reading and splitting data is copied, if the job has no snapshot.
        self.reads_like: StoredRun | None = None
        #: The number of folds, for the command that the report shows.
        self.folds: int | None = None

        # A search sets `pick` and `is_quiet`, and reads `space` and `seed`.
        #: The function that chooses a value for each `Range` and `Choice`.
        self.pick: Pick = pick_default
        self.is_quiet = False
        #: A copy of ``root`` that still has its ranges and choices.
        self.space = Config()
        #: The seed that the options and the files have set.
        self.seed = 0

        self._callbacks = list(callbacks)
        self._data = DataSource(self)
        self._load_keywords: dict[str, Any] = {}
        self._is_built = False
        #: Whether the path of the data comes from the stored run.
        self._keeps_data = False
        #: Whether the workflow takes each setting that is None from the stored run, as fine-tuning does.
        self._takes_stored_defaults = False
        #: The snapshot of the option `start_from`, until its weights have been loaded.
        self._starting_snapshot: Snapshot | None = None
        self._snapshotter: Snapshotter | None = None
        self._reporter: Reporter | None = None
        self._tensorboard: TensorBoardLogger | None = None
        self._epochs_seen = 0
        self._result: RunResult | None = None
        self._cleanup = contextlib.ExitStack()
        #: While this is open, data is read as the stored run read it. It closes after ``initialize``.
        self._stored_reading = contextlib.ExitStack()

    @property
    def is_leader(self) -> bool:
        """Whether this is the process that prints and writes."""
        return self.team.rank == 0

    @property
    def inputs(self) -> list[Any]:
        """The files and folders that the run reads, as far as they are known by now."""
        units = self.workflow.walk() if self._is_built else ()
        settings = flatten_settings(self.config) | flatten_settings(self._load_keywords, "load")
        return [
            self.path,
            *self.run.settings,
            self.run.data,
            *(value for path, value in settings.items() if path.endswith("_path")),
            *(getattr(unit, "data_path", None) for unit in units),
        ]

    def say(self, text: str) -> None:
        """Log a line of progress at the level INFO, from the leader only."""
        if self.is_leader and not self.is_quiet:
            _log.info("%s", text)

    def notify(self, hook: str, *arguments: Any) -> None:
        """Call the method `hook` of each callback."""
        for callback in self._callbacks:
            getattr(callback, hook)(self, *arguments)

    def check_output(self, name: str, path: Path) -> None:
        """Raise `ConfigError` if writing `path`, which was given as the option `name`, would lose data."""
        folders.refuse_overwriting(name, path, self.inputs)
        if folders.is_file_of_a_run(path, self.run.out):
            raise ConfigError(f"{name} would overwrite {path}, a run's own file. Give it another name.")

    def execute(self) -> RunResult | None:
        """Execute the workflow file, and return the results. A dry run has none."""
        with self._cleanup, self._stored_reading, contextlib.suppress(_DryRunEnded):
            prng.seed(self.run.random_seed or 0)
            with (
                imported_workflow(self.path) as module,
                memory.explaining_out_of_memory(self._how_to_save_memory),
            ):
                self._configure()
                module.run(self._load, self._main)
                if self._result is None:
                    raise ConfigError(f"run(load, main) in {self.path} returned without calling main().")
        return self._result

    # The three stages: the settings, the file's ``load``, and the file's ``main``

    def _configure(self) -> None:
        """Fill ``root`` with the run's settings, and prepare to resume or to start from an earlier run."""
        run, snapshot = self.run, self.snapshot
        if self.stored_notes is None and snapshot is not None:
            self.stored_notes = snapshot.notes, snapshot.path
        self.configuration = Configuration(self.path, *(self.stored_notes or ()))
        # As a setting, the precision is stored with the run.
        precision = {"root.common.engine.input_precision": run.input_precision} if run.input_precision else {}
        self.configuration.apply(run.settings, {**run.overrides, **precision})
        self.run = dataclasses.replace(run, data=self.configuration.resolve_data(run.data, run.download))
        if run.random_seed not in (None, prng.current_seed()):  # The option wins over a seed in the files.
            prng.seed(run.random_seed)
        self.space, self.seed = copy_containers(root), prng.current_seed()
        resolve_tunables(root, self.pick, "root")
        if self.run.data is not None:  # A workflow file may shape its net after the data.
            root.common.data_path = str(Path(self.run.data).expanduser())
        self._keeps_data = self.run.data != run.data
        self._say_what_is_kept()
        if snapshot is not None:
            self._begin_resuming(snapshot)
        elif self.test:
            raise ConfigError(
                f"{spell_option('test')} scores a trained net: "
                f"name its snapshot with {spell_option('snapshot', 'FILE')}."
            )
        else:
            self._stored_reading.enter_context(resuming(self.reads_like))
            # A resumed run ignores this option, so the command that started it can be repeated.
            self._starting_snapshot = None if run.start_from is None else snapshot_of(run.start_from)
        self.notify("on_configured")
        self.config = root.__content__
        self.configuration.record_settings(self.run.data)

    def _load(self, workflow_class: type[Workflow], **keywords: Any) -> tuple[Workflow, bool]:
        """Build the workflow, and return it with whether it is resumed. This is the file's ``load``."""
        if not (isinstance(workflow_class, type) and issubclass(workflow_class, Workflow)):
            raise ConfigError(f"load() takes a subclass of Workflow first, not {workflow_class!r}.")
        self._load_keywords = keywords
        self._stop_if_dry_run_ends_before("load")
        self._resolve_tunable_keywords(keywords)
        self._data.before_build(keywords)
        if (precision := root.common.engine.input_precision) is not None:
            if "input_precision" not in keywords_of(workflow_class):
                raise ConfigError(
                    f"{workflow_class.__name__} takes no input_precision, as a StandardWorkflow does. "
                    "Give that setting to its layers."
                )
            keywords["input_precision"] = precision
        if self.snapshot is not None:
            prng.seed(self.snapshot.seed)  # The file's ``run`` may have set a seed of its own.
            # A class with this keyword, such as that for fine-tuning, builds its net from the snapshot.
            if "resumed_from" in inspect.signature(workflow_class).parameters:
                keywords["resumed_from"], self._takes_stored_defaults = self.snapshot, True
        self.workflow, self._is_built = workflow_class(None, **keywords), True
        self.workflow.peers = self.team.peers
        self._find_loader_and_decision()
        self._data.after_build()
        self._set_epochs()
        start = self._starting_snapshot
        if start is not None and start.data is not None and self.loader is not None:
            self.loader.continue_after(start.data)
        self.notify("on_built")
        if self._callbacks:
            call_after_each_step(self.workflow, self.decision or self.loader, self._after_step)
        return self.workflow, self.snapshot is not None

    def _main(self, **keywords: Any) -> None:
        """Initialize and run the workflow. This is the file's ``main``."""
        if not self._is_built:
            raise ConfigError(f"run(load, main) in {self.path} calls main() before load().")
        self._stop_if_dry_run_ends_before("init")
        self._find_loader_and_decision()
        self._data.wait_for_download()
        if self.run.keep_files:
            self._add_writers()
        self.notify("on_linked")
        device = self._initialize(keywords)
        self._stored_reading.close()
        self._restore()
        self.notify("on_initialized")
        self._stop_if_dry_run_ends_before("exec")
        self._run_workflow(device)
        self._finish(device)

    # Before the workflow is initialized

    def _say_what_is_kept(self) -> None:
        kept = [shortened(word, _LONGEST_SETTING_SHOWN) for word in self.configuration.kept_as_overrides()]
        if self._keeps_data:
            kept.append(spell_option("data", str(self.run.data)))
        if kept:
            self.say("\n  ".join(["As in the stored run:", *kept]))

    def _begin_resuming(self, snapshot: Snapshot) -> None:
        """Take the seed, the way of reading data and, if possible, the folder of the stored run."""
        if self.run.random_seed not in (None, snapshot.seed):
            raise ConfigError(
                f"The run of {snapshot.path} has the seed {snapshot.seed}, and keeps it: "
                f"drop {spell_option('random_seed')}."
            )
        prng.seed(snapshot.seed)
        self._stored_reading.enter_context(resuming_data(snapshot))
        if self.is_leader and self.run.keep_files:
            self.folder = self._folder_to_resume_in(snapshot)
        if self.folder is not None and self.stop_before is None:
            self._cleanup.enter_context(container.locked(self.folder))

    def _folder_to_resume_in(self, snapshot: Snapshot) -> Path | None:
        """Return the existing folder in which the run goes on, or None if it needs a new one."""
        folder = Path(self.run.out or snapshot.path.parent)
        is_writable_run = not self.test and (folder / RUN_RECORD).is_file() and os.access(folder, os.W_OK)
        # Going on from any snapshot but the folder's latest would overwrite later work.
        is_latest = container.checksum_of(folder / LAST) == snapshot.checksum
        return folder if is_latest and (self.run.out or is_writable_run) else None

    def _resolve_tunable_keywords(self, keywords: dict[str, Any]) -> None:
        """Replace any range or choice that the file gives to ``load`` directly by its default."""
        found: dict[str, Any] = {}
        resolve_tunables(keywords, pick_default, chosen=found)
        if found and self.pick is not pick_default:
            raise ConfigError(
                f"{self.path} gives load() a Range or Choice in {next(iter(found))} that is not in "
                "root. Only settings in root are searched: move it there."
            )

    def _find_loader_and_decision(self) -> None:
        self.loader, self.decision = first_unit(self.workflow, Loader), first_unit(self.workflow, Decision)

    def _set_epochs(self) -> None:
        if self.decision is not None:
            epochs = self.configuration.resolve_epochs(self.run.epochs, self.decision.max_epochs)
            self.run = dataclasses.replace(self.run, epochs=epochs)
            self.decision.max_epochs = epochs or self.decision.max_epochs
        elif self.run.epochs is not None:
            raise ConfigError(
                f"{spell_option('epochs')} does not apply: the workflow of {self.path} has no Decision."
            )

    def _add_writers(self) -> None:
        """Add the units that write the report and the snapshots. They are told their folder later.

        Every process gets these units, because they gather their data from all processes.
        """
        from veles_lite.report import Reporter, TensorBoardLogger

        run, workflow = self.run, self.workflow
        if run.out is not None and self.folder is None and self.is_leader:
            folders.refuse_if_occupied(Path(run.out))
            for name in folders.FILES:
                folders.refuse_overwriting(spell_option("out"), Path(run.out, name), self.inputs)
        if self.loader is not None and self.decision is not None:
            self._reporter = Reporter(workflow, folder="", title=self.path.stem, command=self._command())
            self._tensorboard = TensorBoardLogger(workflow, folder="") if run.tensorboard else None
        elif run.tensorboard:
            raise ConfigError(
                f"{spell_option('tensorboard')} does not apply: {self.path} lacks a Loader or a Decision."
            )
        if not self.test:
            self._snapshotter = Snapshotter(workflow, folder="", interval=run.snapshot_interval)
            self._snapshotter.locks_folder = False
            self._snapshotter.notes = {"workflow": self.path.name, **self.configuration.to_notes(self.config)}

    def _command(self) -> str:
        """Return the command line that repeats this run, for its report."""
        settings = [*self.configuration.kept_as_overrides(), *self.run.settings]
        words = command_of(dataclasses.replace(self.run, settings=settings, random_seed=prng.current_seed()))
        if self.team.size > 1:
            words = ["mpiexec", "-n", self.team.size, *words]
        if self.folds:
            words += ["--folds", self.folds]
        if self.test:
            words += ["--test", "--snapshot", self.run.snapshot]
        return for_shell(*words)

    @with_fallback  # If a device's compiler refuses the kernels, this may start again on another device.
    def _initialize(self, keywords: Mapping[str, Any]) -> Device:
        team = self.team
        self.device = device = device_from(self.device or self._select_device())
        team.prepare(self.workflow)
        with self._callback_contexts("around_initialize"):
            self.workflow.initialize(**{"device": device, **keywords})
        team.connect(self.workflow)
        if (share := team.share) is not None:
            cores = f"{share.threads} of the cores each"
            if share.is_crowded:
                cores = "with fewer cores than processes"
            self.say(f"MPI: {team.size} processes share each minibatch, {cores}.")
        device.finish_builds()
        return device

    def _select_device(self) -> Device:
        options = self.device_options
        if isinstance(options["spec"], Device):
            return options["spec"]
        spec = self.team.own_spec(options["backend"], options["spec"])
        device = select_device(**options | {"spec": spec})
        if self.team.size > 1 and spec != options["spec"]:
            device.reason = "the processes of a host take its devices in turn"
        return device

    # Once the workflow is initialized

    def _restore(self) -> None:
        """Give the workflow the state of the resumed run, or else the weights that it starts from."""
        if self.snapshot is not None:
            restore(self.workflow, self.snapshot, self.test)
            if not self.test:
                self._say_resumed(self.snapshot)
        elif self._starting_snapshot is not None:
            self._start_from(self._starting_snapshot)
            self._starting_snapshot = None  # Its weights would otherwise stay in memory for the whole run.

    def _say_resumed(self, snapshot: Snapshot) -> None:
        """Say where the run resumes, and warn of each setting that differs from the stored run's."""
        changes = changes_since(snapshot.notes, self.config) if self.is_leader else ()
        for name, was, now in changes:
            is_filled_in = now == "null" and self._takes_stored_defaults
            if not (is_filled_in or (name == "root.common.data_path" and self._keeps_data)):
                _log.warning("%s was %.80s in the stored run, and is now %.80s.", name, was, now)
        done = f", with {len(self.decision.history)} of its epochs done" if self.decision else ""
        self.say(f"Resuming from {snapshot.path}{done}.")
        if self.decision is not None and self.decision.complete:
            self.say("Its training is complete, so no epoch is added.")

    def _start_from(self, snapshot: Snapshot) -> None:
        from veles_lite.snapshots.starting import start_from

        loaded, afresh, unused = start_from(self.workflow, snapshot)
        path, total = snapshot.path, len(loaded) + len(afresh)
        self.say(f"Starting from {path}, with its weights in {len(loaded)} of {total} layers.")
        if not self.is_leader:
            return
        for name, reason in list(afresh.items())[:_MAX_LAYERS_SHOWN]:
            _log.warning("The layer %r starts afresh: %s.", name, reason)
        if unused:
            _log.warning("The workflow has no place for these layers of %s: %.200s.", path, ", ".join(unused))

    def _claim_folder(self) -> None:
        """Claim and lock the run's folder, unless it resumes in one, and tell the writers about it."""
        if self.folder is None:
            folder = Path(self.run.out or folders.new_folder(self.path.stem))
            record = {"version": __version__, "workflow": str(self.path), "seed": prng.current_seed()}
            self._cleanup.enter_context(folders.claiming(folder, record | {"config": self.config}))
            self.folder = folder
        for writer in (self._reporter, self._snapshotter):
            if writer is not None:
                writer.folder = self.folder
        if self._tensorboard is not None:
            self._tensorboard.folder = self.folder / "tensorboard"
            self.say(f"Watch it with: tensorboard --logdir {for_shell(self._tensorboard.folder)}")

    def _run_workflow(self, device: Device) -> None:
        if self.run.keep_files and self.is_leader:
            self._claim_folder()
        self._epochs_seen = 0 if self.decision is None else len(self.decision.history)
        # A loss that overflows stops the run with a message of its own, which NumPy's warnings would bury.
        numpy_errors: Any = "ignore" if self.decision and not _log.isEnabledFor(logging.DEBUG) else None
        with self._callback_contexts("around_run"), np.errstate(over=numpy_errors, invalid=numpy_errors):
            if self.test:
                self._score_test_set()
            elif not self._has_nothing_to_do():
                self.workflow.run()
            device.sync()
            self._announce_epochs()
        if self._reporter is not None and not self._reporter.run_was_called:
            self._reporter.write()
        self.team.require_identical()

    def _has_nothing_to_do(self) -> bool:
        """Whether the resumed run is complete, and has no `Tester`. Its loop would take one more step."""
        is_complete = self.snapshot is not None and self.decision is not None and bool(self.decision.complete)
        return is_complete and first_unit(self.workflow, Tester) is None

    def _score_test_set(self) -> None:
        loader, decision, name = self.loader, self.decision, spell_option("test")
        if loader is None or decision is None:
            raise ConfigError(
                f"{name} does not apply: the workflow of {self.path} lacks a Loader or Decision."
            )
        if not loader.class_lengths[TEST]:
            raise ConfigError(f"{name} does not apply: {loader.description} has no test samples.")
        if (tester := first_unit(self.workflow, Tester)) is not None:
            tester.test_only = True
        else:
            turn_into_test(self.workflow, loader, decision)
        decision.scores[TEST] = None
        self.workflow.run()
        if decision.scores[TEST] is None:
            raise ConfigError(f"The loop of {self.path} ended before the test set did. Give it a Tester.")

    def _after_step(self) -> None:
        for callback in self._callbacks:
            callback.on_step(self)
        self._announce_epochs()

    def _announce_epochs(self) -> None:
        """Call ``on_epoch`` for each epoch that has ended since the last call."""
        while self.decision is not None and self._epochs_seen < len(self.decision.history):
            self._epochs_seen += 1
            self.notify("on_epoch", self.decision.history[self._epochs_seen - 1])

    def _finish(self, device: Device) -> None:
        """Gather the results, and write them into the run's folder."""
        values = {"backend": device.backend, "device": device.name} | self.workflow.gather_results()
        if self.test and first_unit(self.workflow, Tester) is None:
            values["best_epoch"] = None  # The test has scored the snapshot's own weights.
        elif not self.test and self.decision is not None:
            values["stopped_by"] = next(iter(self.decision.reasons_to_stop()), "workflow")
        self._result = RunResult(self.folder, values)
        self.notify("on_finished", self._result)
        if self.folder is not None:
            write_json(self.folder / folders.RESULTS, values, follows_link=False)
            self.say(f"The run's files are in {self.folder}.")

    def _how_to_save_memory(self) -> str:
        advice = memory.settings_to_lower(flatten_settings(self.config))
        if self._is_built and isinstance(self.device, OpenCLDevice) and self.device.kind != "CPU":
            return f"{memory.describe_memory_need(self.device, list(self.workflow.walk()))} {advice}"
        return advice

    def _stop_if_dry_run_ends_before(self, stage: str) -> None:
        if self.stop_before == stage:
            raise _DryRunEnded

    @contextlib.contextmanager
    def _callback_contexts(self, hook: str) -> Iterator[None]:
        """Enter the context that the method `hook` of each callback returns."""
        with contextlib.ExitStack() as contexts:
            for callback in self._callbacks:
                contexts.enter_context(getattr(callback, hook)(self))
            yield


def command_of(run: Run) -> list[Any]:
    """Return the words of a command line that has all options of `run` on which the trained net depends."""
    words = ["veles-lite", run.workflow, *run.settings]
    words += [f"{path}={value!r}" for path, value in run.overrides.items()]
    for name in ("data", "epochs", "start_from", "random_seed", "backend", "device"):
        if (value := getattr(run, name)) is not None and not isinstance(value, Device):
            words += [f"--{name.replace('_', '-')}", value]
    return [*words, "--download"] if run.download else words


class _DryRunEnded(BaseException):
    """Leaves the workflow file's ``run``, even if that catches every `Exception`."""
