"""One run of a workflow file: the few fixed steps, with the features' hooks between them."""

from __future__ import annotations

import argparse
import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from veles_lite import __version__, prng
from veles_lite.backends import Device, device_from, select_device
from veles_lite.cli import memory, outputs, run_folder
from veles_lite.cli.configuration import Configuration
from veles_lite.cli.features import Feature, feature_classes
from veles_lite.cli.interfaces import Options, Overrides
from veles_lite.cli.overrides import flat
from veles_lite.cli.terminal import Parser, at_least, say
from veles_lite.cli.workflow_file import find_workflow, imported_workflow
from veles_lite.config import root
from veles_lite.distributable import Peers
from veles_lite.engine.fallback import with_fallback
from veles_lite.error import ConfigError
from veles_lite.support.files import bundled_folder
from veles_lite.units import Unit
from veles_lite.workflow import Workflow

if TYPE_CHECKING:
    from veles_lite.loader.stored_run import StoredRun
    from veles_lite.snapshots.container import Snapshot


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The options that say what to run and where, without those of the features."""
    add = parser.add_argument
    add("workflow", metavar="WORKFLOW", help="a workflow file, or the name of a bundled workflow")
    add(
        "settings",
        nargs="*",
        default=[],
        metavar="CONFIG.py | root.a.b=VALUE",
        help="files that change the workflow's settings, and overrides of single ones",
    )
    add(
        "-a", "--backend", choices=("auto", "ocl", "numpy"), help="auto prefers a GPU, then OpenCL on the CPU"
    )
    add("-d", "--device", metavar="PLATFORM:DEVICE", help="an OpenCL device, as 'devices' lists them")
    add("-r", "--random-seed", type=at_least(0), metavar="N", help="the seed of all randomness (default: 0)")


def add_all_arguments(parser: argparse.ArgumentParser) -> None:
    """Every option of a run."""
    add_arguments(parser)
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="the run's folder (default: a new one in runs/)"
    )
    parser.add_argument(
        "--dry-run",
        choices=("load", "init", "exec"),
        help="stop before the workflow is built, initialized or run",
    )
    for feature in feature_classes():
        feature.add_arguments(parser)


def run_workflow(
    workflow: str | Path,
    *,
    overrides: Mapping[str, Any] | None = None,
    features: Iterable[Callable[[Job], Feature]] | None = None,
    **options: Any,
) -> Job:
    """Run a workflow file as the command line would. It may be called many times in a process.

    `options` are the command line's, by their argparse names, so ``**vars(arguments)`` will do.
    `overrides` maps paths such as ``"root.a.b[0]"`` to values, and is applied last. `features`
    replaces the usual ones, which `feature_classes` lists.
    """
    defaults = vars(_parser().parse_args(["--", str(workflow)])) | {"verbosity": "info"}
    job = Job(argparse.Namespace(**(defaults | options)), overrides, features)
    job.run()
    return job


def _parser() -> Parser:
    parser = Parser()
    add_all_arguments(parser)
    return parser


class _DryRunEnded(BaseException):
    """Leaves the workflow file's ``run``, past its ``except Exception``."""


class _Callback(Unit):
    def __init__(self, workflow: Workflow | None, callback: Callable[[], None], **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.callback_ = callback

    def run(self) -> None:
        if self.callback_ is not None:  # A copy of the workflow has no job.
            self.callback_()


class Job:
    """What the features of a run share."""

    def __init__(
        self,
        arguments: argparse.Namespace,
        overrides: Mapping[str, Any] | None = None,
        features: Iterable[Callable[[Job], Feature]] | None = None,
    ) -> None:
        self.arguments, self.overrides = arguments, dict(overrides or {})
        self.peers = Peers()
        #: The settings that the run was given, as nested dicts. `root` itself is put back afterwards.
        self.config: dict[str, Any] = {}
        #: The notes of the run whose settings are kept, and their file. By default they are the snapshot's.
        self.stored_run: tuple[Mapping[str, Any], Path] | None = None
        #: The run whose way of reading and splitting the data holds for this one, if it has no snapshot.
        self.reads_like: StoredRun | None = None
        self.workflow: Any = None
        #: What ``load`` tells the workflow file: whether the run goes on from a snapshot.
        self.restored = False
        #: Whether this is one run of several, so that its result is not the command's.
        self.is_part = False
        self.device: Device | None = None
        #: The keywords for `select_device`.
        self.device_options: dict[str, Any] = {"backend": arguments.backend, "spec": arguments.device}
        #: What is done once the workflow is initialized: by default, its ``run``.
        self.action: Callable[[], Any] = lambda: self.workflow.run()
        self.results: dict[str, Any] = {}
        self._keywords: dict[str, Any] = {}
        self._folder: Path | None = None
        self._has_run = False
        self._cleanup = contextlib.ExitStack()
        self.features = [make(self) for make in (feature_classes() if features is None else features)]

    @functools.cached_property
    def path(self) -> Path:
        """The workflow file. It is looked for late, so that of several processes one reports it missing."""
        return find_workflow(self.arguments.workflow)

    @functools.cached_property
    def snapshot(self) -> Snapshot | None:
        """The snapshot of ``-w``."""
        from veles_lite.snapshots.container import read

        return None if self.arguments.snapshot is None else read(self.arguments.snapshot)

    @property
    def is_leader(self) -> bool:
        """Whether this is the process that prints and writes."""
        return self.peers.rank == 0

    @property
    def shows_progress(self) -> bool:
        return self.is_leader and self.arguments.verbosity in ("debug", "info")

    def say(self, text: object) -> None:
        """Report progress."""
        if self.shows_progress:
            say(text)

    @property
    def folder(self) -> Path:
        """The run's own folder, made on first use. A run that goes on in an earlier one's assigns it.

        From then on it is locked, so whoever writes there through this property is the only writer.
        """
        if self._folder is None:
            folder = Path(self.arguments.out or run_folder.new_folder(self.path.stem))
            record = {"version": __version__, "workflow": str(self.path), "seed": prng.current_seed()}
            self._cleanup.enter_context(run_folder.claimed(folder, record | {"config": self.config}))
            self._folder = folder
        return self._folder

    @folder.setter
    def folder(self, folder: Path) -> None:
        from veles_lite.snapshots.lock import locked

        if self.is_leader and self.arguments.dry_run is None:
            self._cleanup.enter_context(locked(folder))
        self._folder = folder

    @property
    def loader(self) -> Any:
        """The workflow's first `Loader`, or None."""
        from veles_lite.loader import Loader

        return next(self.units_of(Loader), None)

    @property
    def decision(self) -> Any:
        """The workflow's first `Decision`, or None."""
        from veles_lite.znicz.decision import Decision

        return next(self.units_of(Decision), None)

    @property
    def inputs(self) -> list[Any]:
        """The files and folders that the run reads, as far as they are known by now."""
        units = () if self.workflow is None else self.workflow.walk()
        settings = flat(self.config) | flat(self._keywords, "load")
        return [
            self.path,
            *self.arguments.settings,
            getattr(self.arguments, "data", None),
            *(value for path, value in settings.items() if path.endswith("_path")),
            *(getattr(unit, "data_path", None) for unit in units),
        ]

    def check_output(self, option: str, path: Path) -> None:
        """Raise `ConfigError` if writing `path`, which the user gave as `option`, would lose something."""
        outputs.refuse_overwriting(option, path, self.inputs)
        if run_folder.is_file_of_a_run(Path(path), self.arguments.out):
            raise ConfigError(f"{option} would overwrite {path}, a run's own file. Give it another name.")

    def units_of(self, kind: type) -> Iterator[Any]:
        """The units of a class, in nested workflows too."""
        return (unit for unit in self.workflow.walk() if isinstance(unit, kind))

    def after_step(self, callback: Callable[[], None], name: str) -> None:
        """Add a unit that calls `callback` after each minibatch, if there are any. Use it in `Feature.built`.

        A hand-wired loop has no marked end. There the call follows the decision, or else the loader, and
        the workflow may end before the last one.
        """
        workflows = (
            unit for unit in (self.workflow, *self.workflow.walk()) if hasattr(unit, "link_after_step")
        )
        if (workflow := next(workflows, None)) is not None:
            workflow.link_after_step(_Callback(workflow, callback, name=name))
        elif (last := self.decision or self.loader) is not None:
            _Callback(last.workflow, callback, name=name).link_from(last)

    def run(self) -> None:
        if any(feature.take_over() for feature in self.features):
            return
        with self._cleanup, self._within("around_job"), contextlib.suppress(_DryRunEnded):
            prng.seed(self.arguments.random_seed or 0)
            own_file = None if self.path.parent == bundled_folder("workflows") else self.path
            self._cleanup.enter_context(Overrides(Options(_parser()), own_file).in_use())
            with imported_workflow(self.path) as module, memory.explained(self._how_to_save_memory):
                self._configure()
                module.run(self._load, self._main)
                if not self._has_run:
                    raise ConfigError(f"run(load, main) in {self.path} returned without calling main().")

    def _configure(self) -> None:
        if self.stored_run is None and self.snapshot is not None:
            self.stored_run = self.snapshot.notes, self.snapshot.path
        self.configuration = Configuration(self.path, *(self.stored_run or ()))
        self.configuration.apply(self.arguments.settings, self.overrides)
        self.configuration.resolve_data(self.arguments)
        if self.arguments.random_seed not in (None, prng.current_seed()):  # -r wins over the files' own.
            prng.seed(self.arguments.random_seed)
        self._notify("configured")
        self.config = root.__content__
        self.configuration.note_settings(self.arguments.data)

    def _load(self, workflow_class: type[Workflow], **keywords: Any) -> tuple[Any, bool]:
        if not (isinstance(workflow_class, type) and issubclass(workflow_class, Workflow)):
            raise ConfigError(f"load() takes a subclass of Workflow first, not {workflow_class!r}.")
        self._keywords = keywords
        self._stop_before("load")
        self._notify("before_build", workflow_class, keywords)
        self.workflow = workflow_class(None, **keywords)
        self.workflow.peers = self.peers
        self._notify("built")
        return self.workflow, self.restored

    def _main(self, **keywords: Any) -> None:
        if self.workflow is None:
            raise ConfigError(f"run(load, main) in {self.path} calls main() before load().")
        self._stop_before("init")
        if self.arguments.out is not None and self._folder is None and self.is_leader:
            run_folder.refuse_taken(Path(self.arguments.out))
            for name in run_folder.FILES:
                outputs.refuse_overwriting("--out", Path(self.arguments.out, name), self.inputs)
        self._notify("choose_device")
        device = self._initialize(keywords)
        self._notify("initialized")
        self._stop_before("exec")
        # A loss that overflows stops the run with a message of its own, which NumPy's warnings would bury.
        numpy_errors: Any = "ignore" if self.decision and self.arguments.verbosity != "debug" else None
        with self._within("around_run"), np.errstate(over=numpy_errors, invalid=numpy_errors):
            self.action()
            device.sync()
        self.results = {"backend": device.backend, "device": device.name}
        self.results |= self.workflow.gather_results()
        self._has_run = True
        self._notify("finished")

    @with_fallback
    def _initialize(self, keywords: Mapping[str, Any]) -> Device:
        self.device = device_from(self.device or select_device(**self.device_options))
        with self._within("around_initialize"):
            self.workflow.initialize(**{"device": self.device, **keywords})
        self.device.finish_builds()
        return self.device

    def _how_to_save_memory(self) -> str:
        remedy = memory.lower_settings(flat(self.config))
        if self.workflow is not None and getattr(self.device, "kind", "CPU") != "CPU":
            return f"{memory.need_of(self.device, list(self.units_of(Unit)))} {remedy}"
        return remedy

    def _stop_before(self, stage: str) -> None:
        if self.arguments.dry_run == stage:
            raise _DryRunEnded

    def _notify(self, hook: str, *arguments: Any) -> None:
        for feature in self.features:
            getattr(feature, hook)(*arguments)

    @contextlib.contextmanager
    def _within(self, hook: str) -> Iterator[None]:
        with contextlib.ExitStack() as contexts:
            for feature in self.features:
                contexts.enter_context(getattr(feature, hook)())
            yield
