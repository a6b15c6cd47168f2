"""Cross-validation and ensembles. Both are a *series*: several runs of one workflow.

The series has a folder, with a sub-folder for each run. Its *record* is the ``run.json`` in that folder,
which holds what is needed to resume the series.
"""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar, cast

import numpy as np

from veles_lite import __version__, prng
from veles_lite.distributed import Team
from veles_lite.engine.finding import first_unit
from veles_lite.error import ConfigError
from veles_lite.loader import TEST
from veles_lite.loader.stored_run import StoredRun
from veles_lite.runs import (
    Callback,
    EnsembleResult,
    FoldsResult,
    Run,
    RunResult,
    SeriesResult,
    folders,
    require_count,
    spell_option,
)
from veles_lite.runs.job import Job
from veles_lite.runs.workflow_file import find_workflow
from veles_lite.snapshots import container
from veles_lite.snapshots.container import LAST
from veles_lite.snapshots.restore import stored_run_of
from veles_lite.snapshots.sources import FOLD, MEMBER, record_in, series_record
from veles_lite.support.files import RUN_RECORD, write_json
from veles_lite.tasks.tallies import Score
from veles_lite.znicz.best_weights import Tester

_log = logging.getLogger("veles_lite")
_Result = TypeVar("_Result", bound=SeriesResult)


class Series(Callback, Generic[_Result]):
    """Trains `count` runs one after the other. It is a callback of each, and so steers and watches them.

    If the run's ``snapshot`` is the folder of such a series, that one is resumed. Its complete runs are only
    tested again.
    """

    #: The option that asks for this kind of series. The folder's record has the count under this key.
    OPTION: ClassVar[str]
    #: What one of the runs is called, which is also the start of its folder's name.
    NOUN: ClassVar[str]

    def __init__(self, run: Run, count: int, callbacks: Sequence[Callback], team: Team) -> None:
        require_count(f"The number of {self.NOUN}s", count, 2)
        self.run, self.count, self._callbacks, self._team = run, int(count), callbacks, team
        #: The folder of the series, once `execute` has taken it.
        self.folder = Path()
        self._stored_record = {} if run.snapshot is None else series_record(Path(run.snapshot))
        self._refuse_misuse()
        self._path = find_workflow(run.workflow)
        self._seed: int | None = self._stored_record.get("seed", run.random_seed)
        self._reads_like: StoredRun | None = None
        #: The number, from 1, of the run that is under way.
        self._number = 0

    def execute(
        self, around: Callable[[Path], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    ) -> _Result:
        """Train all runs, and return their results. ``around(folder)`` surrounds all work in the folder."""
        is_leader = self._team.rank == 0
        with contextlib.ExitStack() as cleanup:
            # Under MPI the first process claims the folder, and the others learn its path from that one.
            self.folder = self._team.peers.gather(self._claim_folder(cleanup) if is_leader else None)[0]
            cleanup.enter_context(around(self.folder))
            notes, self._reads_like = self._notes_to_keep(), self._reading_to_keep()
            result = self._result_of([self._train(number, notes) for number in range(1, self.count + 1)])
            if is_leader:
                write_json(self.folder / folders.RESULTS, result.values, follows_link=False)
            self._update_record({"finished": True})
        return result

    def on_configured(self, job: Job) -> None:
        if self._seed is None:  # The workflow file may have set a seed.
            self._seed = prng.current_seed()

    def on_built(self, job: Job) -> None:
        if job.loader is None or job.decision is None:
            raise ConfigError(
                f"{spell_option(self.OPTION)} does not apply: {job.path} lacks a Loader or a Decision."
            )

    @contextlib.contextmanager
    def around_run(self, job: Job) -> Iterator[None]:
        # The settings are recorded only now, when they are known to fit what the folder holds.
        if self._number == 1:
            self._update_record({"finished": False, **job.configuration.record.to_notes()})
        yield

    def _seed_of(self, number: int) -> int | None:
        """Return the seed of the run with this number, or None to leave it to the workflow file."""
        raise NotImplementedError

    def _may_resume(self, stored: Mapping[str, int]) -> bool:
        """Whether this series can go on in a folder that holds the `stored` one, as `series_in` gives it."""
        return stored == {self.OPTION: self.count}

    def _result_of(self, runs: list[RunResult]) -> _Result:
        """Return what the finished `runs` come to together."""
        raise NotImplementedError

    def _refuse_misuse(self) -> None:
        run, stored = self.run, series_in(self.run.snapshot)
        if not run.keep_files:
            raise ConfigError(f"Each {self.NOUN} needs a folder, so keep_files must be True.")
        if run.snapshot is not None and not self._may_resume(stored):
            had = " ".join(spell_option(name, count) for name, count in stored.items()) or "a single run"
            raise ConfigError(
                f"{run.snapshot} is of {had}, and cannot go on with {spell_option(self.OPTION, self.count)}."
            )
        if run.snapshot is not None and run.out is not None:
            raise ConfigError(
                f"The runs of {spell_option(self.OPTION)} go on in their own folder: "
                f"drop {spell_option('out')}."
            )

    def _claim_folder(self, cleanup: contextlib.ExitStack) -> Path:
        folder = Path(self.run.snapshot or self.run.out or folders.new_folder(self._path.stem))
        if self.run.snapshot is None:
            cleanup.enter_context(folders.claiming(folder, self._record()))
        else:
            cleanup.enter_context(container.locked(folder))
        return folder

    def _notes_to_keep(self) -> tuple[Mapping[str, Any], Path] | None:
        """Return the stored settings with which all runs go on, also those that had not begun."""
        if "configuration" in self._stored_record:
            return self._stored_record, self.folder / RUN_RECORD
        # If the record has no settings, those in the first run's snapshot are kept.
        snapshot = self._folder_of(1) / LAST
        if not (self._stored_record and snapshot.is_file()):
            return None
        return container.read(snapshot).notes, snapshot

    def _reading_to_keep(self) -> StoredRun | None:
        """Return how the first run read and split its data, if the record says that all must do the same."""
        snapshot = self._folder_of(1) / LAST
        if not (self._stored_record.get("reads_like_first") and snapshot.is_file()):
            return None
        stored = stored_run_of(container.read(snapshot))
        # The first run's own split is dropped, since each run has another fold or seed.
        return stored and dataclasses.replace(stored, sets=None, trained=None, copies_together=True)

    def _folder_of(self, number: int) -> Path:
        return self.folder / f"{self.NOUN}-{number}"

    def _record(self) -> dict[str, Any]:
        record = {"version": __version__, "workflow": str(self._path), self.OPTION: self.count}
        if self._seed is not None:
            record["seed"] = self._seed
        if self._reads_like is not None:
            record["reads_like_first"] = True
        return record

    def _update_record(self, fields: dict[str, Any]) -> None:
        if self._team.rank == 0:
            record = record_in(self.folder) | self._record() | fields
            write_json(self.folder / RUN_RECORD, record, follows_link=False)

    def _train(self, number: int, notes: tuple[Mapping[str, Any], Path] | None) -> RunResult:
        """Train the run with this number, or resume it if it has begun."""
        self._number, folder = number, self._folder_of(number)
        if self._team.rank == 0:
            _log.info("%s%s %d of %d", "\n" if number > 1 else "", self.NOUN.capitalize(), number, self.count)
        has_begun = self._team.peers.gather((folder / LAST).is_file())[0]
        run = dataclasses.replace(
            self.run, out=folder, snapshot=folder if has_begun else None, random_seed=self._seed_of(number)
        )
        job = Job(run, [self, *self._callbacks], self._team)
        job.stored_notes, job.reads_like = notes, self._reads_like
        return cast(RunResult, job.execute())


class Folds(Series[FoldsResult]):
    """Cross-validates: each run takes another share of the training samples as its test set."""

    OPTION, NOUN = "folds", FOLD

    def on_built(self, job: Job) -> None:
        super().on_built(job)
        if first_unit(job.workflow, Tester) is None:
            raise ConfigError(
                f"{spell_option('folds')} does not apply: the loop of {job.path} has no Tester to score them."
            )
        assert job.loader is not None
        job.loader.fold, job.folds = (self._number, self.count), self.count

    def _seed_of(self, number: int) -> int | None:
        return self._seed  # The seed draws the folds, so all runs need the same one.

    def _result_of(self, runs: list[RunResult]) -> FoldsResult:
        mean, spread = _mean_and_spread([_scores_of(run) for run in runs])
        baseline, _ = _mean_and_spread([run.values.get("test_baseline") or {} for run in runs])
        values = {"mean": mean, "spread": spread, "baseline": baseline, "folds": [run.values for run in runs]}
        return FoldsResult(self.folder, runs, mean, spread, baseline, values)


class Ensemble(Series[EnsembleResult]):
    """Trains runs with consecutive seeds, and scores the mean of their predictions on the test set."""

    OPTION, NOUN = "ensemble", MEMBER

    def __init__(self, run: Run, count: int, callbacks: Sequence[Callback], team: Team) -> None:
        super().__init__(run, count, callbacks, team)
        #: For each minibatch of the test set, the sum of the members' predictions so far, and the targets.
        self._prediction_sums: list[np.ndarray] = []
        self._targets: list[np.ndarray] = []
        self._test_step = 0

    def on_initialized(self, job: Job) -> None:
        assert job.decision is not None
        self._scorer, self._test_step = job.decision.evaluator.scorer_, 0

    def on_step(self, job: Job) -> None:
        loader = job.loader
        if loader is None or loader.minibatch_class != TEST:
            return
        rows = (np.array(array[: loader.minibatch_size]) for array in self._scorer.arrays)
        predictions, targets = self._scorer.read(*rows)
        if self._number == 1:
            self._prediction_sums.append(predictions.astype(float))
            self._targets.append(targets)
        else:
            self._prediction_sums[self._test_step] += predictions
        self._test_step += 1

    def _seed_of(self, number: int) -> int | None:
        return None if self._seed is None else self._seed + number - 1

    def _may_resume(self, stored: Mapping[str, int]) -> bool:
        return self.OPTION in stored and self.count >= stored[self.OPTION]  # An ensemble may grow.

    def _result_of(self, runs: list[RunResult]) -> EnsembleResult:
        mean, spread = _mean_and_spread([_scores_of(run) for run in runs])
        thresholds = [run.values["threshold"] for run in runs if run.values.get("threshold") is not None]
        threshold = float(np.mean(thresholds)) if thresholds else None
        tally = self._scorer.new_tally()
        for total, targets in zip(self._prediction_sums, self._targets, strict=True):
            # Under MPI, each process has seen only its part of the minibatch.
            own_summary = tally.summarize(total / len(runs), targets, threshold)
            for summary in self._team.peers.gather(own_summary):
                tally.add(summary)
        score = tally.add_metrics_to(Score(runs[0].values["samples"]["test"], 0), threshold)
        values = {
            "test_accuracy": score.accuracy,
            "test_metrics": score.metrics,
            "test_baseline": score.baseline,
            "threshold": threshold,
            "mean": mean,
            "spread": spread,
            "members": [run.values for run in runs],
        }
        return EnsembleResult(self.folder, runs, mean, spread, score.baseline, values)


def series_in(folder: str | os.PathLike[str] | None) -> dict[str, int]:
    """Return ``{"folds": K}`` or ``{"ensemble": N}`` if `folder` holds a series, and otherwise ``{}``."""
    record = {} if folder is None else record_in(Path(folder))
    return {kind.OPTION: record[kind.OPTION] for kind in (Folds, Ensemble) if kind.OPTION in record}


def _scores_of(run: RunResult) -> dict[str, float]:
    return run.test or run.validation or run.training


def _mean_and_spread(runs: Sequence[Mapping[str, float]]) -> tuple[dict[str, float], dict[str, float]]:
    """Return the mean and the sample standard deviation of each metric that all `runs` have."""
    columns = {name: [run[name] for run in runs] for name in runs[0] if all(name in run for run in runs)}
    means = {name: float(np.mean(values)) for name, values in columns.items()}
    return means, {name: float(np.std(values, ddof=1)) for name, values in columns.items()}
