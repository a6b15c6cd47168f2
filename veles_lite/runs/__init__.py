"""Runs of workflow files: training, resuming, testing, cross-validation, ensembles and searches.

The command line is a thin layer over this package. Importing it is quick, because each method of `Run`
imports what it needs when it is called.
"""

from __future__ import annotations

import contextlib
import dataclasses
import numbers
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from veles_lite.error import ConfigError
from veles_lite.support.remedies import keyword, remedy

if TYPE_CHECKING:
    from veles_lite.backends import Device
    from veles_lite.datasets import Dataset
    from veles_lite.runs.job import Job
    from veles_lite.search import Outcome
    from veles_lite.workflow import Workflow

__all__ = ["Callback", "EnsembleResult", "FoldsResult", "Run", "RunResult"]

PathLike = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True)
class Run:
    """A workflow file with the options to run it with. The fields are named after the command line's options.

    Making a `Run` starts nothing. Each method executes the file afresh and puts ``root`` back afterwards, so
    one process can make any number of runs, one after the other.
    """

    #: The path of a workflow file, or the name of a bundled workflow.
    workflow: PathLike
    #: Config files, and overrides as text, such as ``"root.mnist.epochs=3"``.
    settings: Sequence[PathLike] = ()
    _: dataclasses.KW_ONLY
    #: Values by the paths of their settings, such as ``{"root.mnist.epochs": 3}``. They are applied last.
    overrides: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    #: The data to use in place of the workflow's ``data_path``.
    data: PathLike | None = None
    #: Whether to fetch the workflow's public data set, if it is not here yet.
    download: bool = False
    #: How many epochs to train in all, counting those of a resumed run.
    epochs: int | None = None
    random_seed: int | None = None
    #: ``"auto"``, ``"ocl"`` or ``"numpy"``.
    backend: str | None = None
    #: A `Device`, or an OpenCL device as ``"PLATFORM:DEVICE"``.
    device: Device | str | None = None
    #: The workflow's keyword of this name, such as ``"fast"``. A resumed run keeps it.
    input_precision: str | None = None
    #: The snapshot, or the folder of an earlier run, to resume or to test.
    snapshot: PathLike | None = None
    #: The snapshot, or the folder of an earlier run, whose weights a new run starts with.
    start_from: PathLike | None = None
    #: The run's folder. By default it is a new one in ``runs/``.
    out: PathLike | None = None
    #: Whether the run gets a folder for its snapshots, report and results. If not, it writes none of them.
    keep_files: bool = True
    #: The seconds between two snapshots within an epoch.
    snapshot_interval: float = 300
    #: Whether to log for TensorBoard too, in the run's folder.
    tensorboard: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.settings, str | os.PathLike | Mapping):
            raise ConfigError(
                f"settings is a list of config files and overrides, not {self.settings!r:.80}. "
                "A dict of values goes in overrides."
            )
        for name, minimum in (("epochs", 1), ("random_seed", 0)):
            if (value := getattr(self, name)) is not None:
                require_count(name, value, minimum)
        if self.data is not None and self.download:
            raise ConfigError(
                f"{spell_option('data')} and {spell_option('download')} both say where the data is: "
                "give one of them."
            )
        if not self.keep_files and (self.out is not None or self.tensorboard):
            raise ConfigError(
                "A run with keep_files=False writes nothing, so it takes no out or tensorboard."
            )

    def train(self, *callbacks: Callback) -> RunResult:
        """Train the net, or resume from `snapshot`, and then score the test set."""
        return self._execute(callbacks, test=False)

    def test(self, *callbacks: Callback) -> RunResult:
        """Score the test set with the net of `snapshot`, and train nothing."""
        return self._execute(callbacks, test=True)

    def prepare(self, *callbacks: Callback) -> Workflow:
        """Return the workflow, initialized but not yet run. It has no folder, and so writes no files."""
        from veles_lite.runs.job import Job

        job = Job(self.without_files(), callbacks, stop_before="exec")
        job.execute()
        return job.workflow

    def cross_validate(self, folds: int, *callbacks: Callback) -> FoldsResult:
        """Train `folds` runs, each of which is tested on another share of the training samples."""
        from veles_lite.distributed import Team
        from veles_lite.runs.series import Folds

        with Team() as team:
            return Folds(self, folds, callbacks, team).execute()

    def train_ensemble(self, members: int, *callbacks: Callback) -> EnsembleResult:
        """Train `members` runs with consecutive seeds, and score the mean of their predictions."""
        from veles_lite.distributed import Team
        from veles_lite.runs.series import Ensemble

        with Team() as team:
            return Ensemble(self, members, callbacks, team).execute()

    def optimize(self, trials: int, storage: PathLike | None = None) -> Outcome:
        """Search the `Range` and `Choice` settings until the study has `trials` trials, and return the best.

        `storage` is an SQLite file or a database URL. By default the study lies in the folder `out`, beside
        ``best.py``, a config file with the best settings.
        """
        from veles_lite.search.of_runs import RunSearch

        return RunSearch(self, storage).execute(trials)

    def without_files(self) -> Run:
        """Return a copy of this run that gets no folder and writes nothing."""
        return dataclasses.replace(self, keep_files=False, out=None, tensorboard=False)

    def _execute(self, callbacks: Sequence[Callback], test: bool) -> RunResult:
        from veles_lite.distributed import Team
        from veles_lite.runs.job import Job

        with Team() as team:
            return cast(RunResult, Job(self, callbacks, team, test=test).execute())


class Callback:
    """Watches or steers a run. Override any of these methods, which are listed in the order of their calls.

    Each is given the `Job`, which has the workflow, its loader and decision, the device and the folder. Under
    MPI they are called in every process, and ``job.is_leader`` tells which one should print and write.
    """

    def on_configured(self, job: Job) -> None:
        """Called once the workflow file, the config files and the overrides have filled ``root``."""

    def on_download(self, job: Job, dataset: Dataset, done: int) -> None:
        """Called now and then during a download, with the number of bytes that are `done`."""

    def on_built(self, job: Job) -> None:
        """Called once the file's ``load`` has made ``job.workflow``. The file may still add units to it."""

    def on_linked(self, job: Job) -> None:
        """Called when the file calls ``main``, by which time it has linked all of its units."""

    def around_initialize(self, job: Job) -> contextlib.AbstractContextManager[Any]:
        """Return a context that surrounds the workflow's ``initialize``. By then ``job.device`` is known."""
        return contextlib.nullcontext()

    def on_initialized(self, job: Job) -> None:
        """Called once all units are initialized and have the state of any snapshot."""

    def around_run(self, job: Job) -> contextlib.AbstractContextManager[Any]:
        """Return a context that surrounds the workflow's ``run``, and so sees errors and interruptions."""
        return contextlib.nullcontext()

    def on_step(self, job: Job) -> None:
        """Called after each minibatch. In a hand-wired loop it is called after the decision."""

    def on_epoch(self, job: Job, epoch: Mapping[str, Any]) -> None:
        """Called after each epoch, with its entry in the decision's history."""

    def on_finished(self, job: Job, result: RunResult) -> None:
        """Called if the run has ended without an error, just before its results are written."""


@dataclasses.dataclass(frozen=True)
class RunResult:
    """The results of one run."""

    #: The run's folder, which `load_model` takes. It is None if the run, or this process, wrote no files.
    folder: Path | None
    #: All results by name, as ``results.json`` holds them.
    values: dict[str, Any] = dataclasses.field(repr=False)

    @property
    def epochs(self) -> list[dict[str, Any]]:
        """The losses and metrics of each finished epoch."""
        return self.values.get("epochs") or []

    @property
    def best_epoch(self) -> int | None:
        """The number, from 1, of the epoch whose weights were tested."""
        return self.values.get("best_epoch")

    @property
    def test(self) -> dict[str, float]:
        """The metrics and the loss on the test set, by name. The dict is empty if there is no test set."""
        return _scores(self.values, "test")

    @property
    def validation(self) -> dict[str, float]:
        """The metrics and the loss on the validation set in the best epoch, or an empty dict."""
        return _scores(self.epochs[self.best_epoch - 1], "validation") if self.best_epoch else {}

    @property
    def training(self) -> dict[str, float]:
        """The accuracy and the loss on the training set in the best epoch, or an empty dict."""
        return _scores(self.epochs[self.best_epoch - 1], "train") if self.best_epoch else {}


@dataclasses.dataclass(frozen=True)
class SeriesResult:
    """The part of their results that folds and ensembles have in common."""

    #: The folder that holds the folders of all runs. `load_model` takes it, and averages the runs.
    folder: Path
    runs: list[RunResult]
    #: Each metric's mean over the runs: on the test set, or on validation if there is no test set.
    mean: dict[str, float]
    #: Each metric's sample standard deviation over the runs.
    spread: dict[str, float]
    #: What guessing would score.
    baseline: dict[str, float]
    #: All results by name, as the folder's ``results.json`` holds them.
    values: dict[str, Any] = dataclasses.field(repr=False)


@dataclasses.dataclass(frozen=True)
class FoldsResult(SeriesResult):
    """The results of a cross-validation: its `runs`, and the `mean` and `spread` of their metrics."""


@dataclasses.dataclass(frozen=True)
class EnsembleResult(SeriesResult):
    """The results of an ensemble: its `runs`, their `mean` and `spread`, and its own `test` metrics."""

    @property
    def test(self) -> dict[str, float]:
        """The metrics of the members' mean prediction on the test set, or an empty dict."""
        return _scores(self.values, "test")


def spell_option(name: str, value: object = ...) -> str:
    """Return an option of a run for a message: ``epochs=3`` in Python, ``--epochs 3`` on the command line.

    Without a `value`, only the name is given.
    """
    return remedy("{}", keyword(name, value), otherwise=name)


def require_count(name: str, value: object, minimum: int) -> None:
    """Raise `ConfigError` unless the option `name` is a whole number of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ConfigError(f"{name} must be a whole number, {minimum} or more, not {value!r}.")


def _scores(values: Mapping[str, Any], part: str) -> dict[str, float]:
    """Return the accuracy, the other metrics and the loss that `values` has for a set, such as "test"."""
    scores = {
        "accuracy": values.get(f"{part}_accuracy"),
        **(values.get(f"{part}_metrics") or {}),
        "loss": values.get(f"{part}_loss"),
    }
    return {name: value for name, value in scores.items() if value is not None}
