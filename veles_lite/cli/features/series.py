"""``--folds`` and ``--ensemble``: several runs of one workflow, in the folders of one folder."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from veles_lite import __version__, prng
from veles_lite.cli import run_folder
from veles_lite.cli.features import Feature, results
from veles_lite.cli.features.snapshots import telling_how_to_resume
from veles_lite.cli.terminal import at_least
from veles_lite.distributed import Team
from veles_lite.error import ConfigError
from veles_lite.snapshots.sources import FOLD, MEMBER, record_in
from veles_lite.support.files import RUN_RECORD, write_json

if TYPE_CHECKING:
    from veles_lite.loader.stored_run import StoredRun

_OPTIONS = ("folds", "ensemble")
_READS_LIKE_FIRST = "reads_like_first"


class Series(Feature):
    ORDER = 10
    #: In each of the runs: the feature of the whole series, and the run's number from 1.
    whole: Series | None = None
    number = 0
    _reading: StoredRun | None = None

    @staticmethod
    def add_arguments(parser: argparse.ArgumentParser) -> None:
        add = parser.add_mutually_exclusive_group().add_argument
        add(
            "--folds",
            type=at_least(2),
            metavar="K",
            help="cross-validate: score each of K shares of the training data",
        )
        add("--ensemble", type=at_least(2), metavar="N", help="train N members, which predict averages")

    def take_over(self) -> bool:
        stored = {} if self.arguments.snapshot is None else record_in(Path(self.arguments.snapshot))
        asked = {name: count for name in _OPTIONS if (count := getattr(self.arguments, name))}
        known = {name: stored[name] for name in _OPTIONS if name in stored}
        if self.whole is not None or self.arguments.dry_run is not None or not (asked or known):
            return False
        ((self._option, self._count),) = (asked or known).items()
        self._refuse_misuse(known)
        self._seed: int | None = stored.get("seed", self.arguments.random_seed)
        #: For each step of the test: the sum of the members' answers, and the truth.
        self._sums: list[list[np.ndarray]] = []
        with Team() as self._team, contextlib.ExitStack() as held:
            peers = self.job.peers = self._team.peers
            results.Results(self.job).configured()
            self._folder = peers.gather(self._take_folder(held) if self.job.is_leader else None)[0]
            self._stored_run, self._reading = self._settings_to_keep(stored), self._reading_to_keep(stored)
            with telling_how_to_resume(self.job, self._folder):
                self._conclude([self._train(number) for number in range(1, self._count + 1)])
        return True

    # In each of the runs

    def configured(self) -> None:
        if self.whole is not None and self.number == 1:
            self.whole._note_seed()

    def built(self) -> None:
        if self.whole is None:
            return
        from veles_lite.znicz.best_weights import Tester

        if self.job.loader is None or self.job.decision is None:
            raise ConfigError(
                f"--{self.whole._option} does not apply: {self.job.path} lacks a Loader or a Decision."
            )
        if self.whole._option == "folds":
            if next(self.job.units_of(Tester), None) is None:
                raise ConfigError(
                    f"--folds does not apply: the loop of {self.job.path} has no Tester to score them."
                )
            self.job.loader.fold = self.number, self.whole._count
        else:
            self._step = 0
            self.job.after_step(self._add_answers, "ensemble")

    @contextlib.contextmanager
    def around_run(self) -> Iterator[None]:
        # Only now is it certain that the settings fit what the folder holds.
        if self.whole is not None and self.number == 1:
            self.whole._update_record({"finished": False, **self.job.configuration.record.to_notes()})
        yield

    def _add_answers(self) -> None:
        from veles_lite.loader import TEST

        loader, scorer = self.job.loader, self.job.decision.evaluator.scorer_
        if loader.minibatch_class == TEST and self.whole is not None:
            sums, rows = (
                self.whole._sums,
                (np.array(array[: loader.minibatch_size]) for array in scorer.arrays),
            )
            answers, truth = scorer.read(*rows)
            if self.number == 1:
                sums.append([answers.astype(float), truth])
            else:
                sums[self._step][0] += answers
            self._step += 1

    # In the whole series

    def _refuse_misuse(self, known: dict[str, int]) -> None:
        arguments, option = self.arguments, f"--{self._option}"
        if given := [name for name in ("optimize", "test", "profile") if getattr(arguments, name)]:
            raise ConfigError(f"--{given[0]} is for a single run, and not for {option}.")
        may_grow = self._option == "ensemble" and self._count >= known.get("ensemble", np.inf)
        if arguments.snapshot is not None and known != {self._option: self._count} and not may_grow:
            had = " ".join(f"--{name} {count}" for name, count in known.items()) or "a single run"
            raise ConfigError(
                f"{arguments.snapshot} is of {had}, and cannot go on with {option} {self._count}."
            )
        if arguments.snapshot is not None and arguments.out is not None:
            raise ConfigError(f"The runs of {option} go on in their own folder: drop --out.")

    def _take_folder(self, held: contextlib.ExitStack) -> Path:
        from veles_lite.snapshots.lock import locked

        folder = Path(
            self.arguments.snapshot or self.arguments.out or run_folder.new_folder(self.job.path.stem)
        )
        if self.arguments.snapshot is None:
            held.enter_context(run_folder.claimed(folder, self._record()))
        else:
            held.enter_context(locked(folder))
        return folder

    def _settings_to_keep(self, record: dict[str, Any]) -> tuple[dict[str, Any], Path] | None:
        """All runs of a series go on with the same settings, also those that have not begun."""
        from veles_lite.snapshots.container import LAST, read

        if "configuration" in record:
            return record, self._folder / RUN_RECORD
        first = self._folder_of(1) / LAST
        return (read(first).notes, first) if record and first.is_file() else None

    def _reading_to_keep(self, record: dict[str, Any]) -> StoredRun | None:
        """The runs of a series that an older release began all read and split their data as that did.

        Otherwise its members could not be averaged, and its folds would overlap.
        """
        from veles_lite.snapshots.container import LAST, read
        from veles_lite.snapshots.restore import stored_run_of

        first = self._folder_of(1) / LAST
        if not (record.get(_READS_LIKE_FIRST, "finished" not in record) and first.is_file()):
            return None
        run = stored_run_of(read(first))
        return run and dataclasses.replace(run, sets=None, trained=None, copies_together=True)

    def _folder_of(self, number: int) -> Path:
        return self._folder / f"{self._kind}-{number}"

    @property
    def _kind(self) -> str:
        return FOLD if self._option == "folds" else MEMBER

    def _record(self) -> dict[str, Any]:
        record = {"version": __version__, "workflow": str(self.job.path), self._option: self._count}
        if self._seed is not None:
            record["seed"] = self._seed
        if self._reading is not None:
            record[_READS_LIKE_FIRST] = True
        return record

    def _note_seed(self) -> None:
        """The workflow file may have set one."""
        self._seed = prng.current_seed() if self._seed is None else self._seed

    def _update_record(self, fields: dict[str, Any]) -> None:
        if self.job.is_leader:
            record = record_in(self._folder) | self._record() | fields
            write_json(self._folder / RUN_RECORD, record, follows_link=False)

    def _train(self, number: int) -> Any:
        """Returns what the run came to. One that is complete already is only tested again."""
        from veles_lite.cli.features.distributed import Distributed
        from veles_lite.cli.job import Job
        from veles_lite.snapshots.container import LAST

        folder = self._folder_of(number)
        if number > 1:
            self.job.say("")
        self.job.say(f"{self._kind.capitalize()} {number} of {self._count}")
        has_begun = self.job.peers.gather((folder / LAST).is_file())[0]
        # Folds share their seed, which draws them.
        seed = self._seed if self._seed is None or self._option == "folds" else self._seed + number - 1
        own = {
            "out": folder,
            "snapshot": folder if has_begun else None,
            "random_seed": seed,
            "result_file": None,
        }
        job = Job(argparse.Namespace(**vars(self.arguments) | own), self.job.overrides)
        job.is_part, job.stored_run, job.reads_like = True, self._stored_run, self._reading
        for feature in job.features:
            if isinstance(feature, Series):
                feature.whole, feature.number = self, number
            elif isinstance(feature, Distributed):
                feature.join(self._team)
        job.run()
        self._scorer = job.decision.evaluator.scorer_
        return job.results

    def _conclude(self, runs: list[dict[str, Any]]) -> None:
        from veles_lite.cli.series_results import of_ensemble, of_folds

        if self._option == "folds":
            self.job.results, table, line = of_folds(runs)
        else:
            self.job.results, table, line = of_ensemble(runs, self._sums, self._scorer, self.job.peers)
        if not self.job.is_leader:
            return
        self.job.say(f"\n{table}")
        print(line, flush=True)
        write_json(self._folder / run_folder.RESULTS, self.job.results, follows_link=False)
        if self.arguments.result_file is not None:
            write_json(Path(self.arguments.result_file), self.job.results)
        self._update_record({"finished": True})
        self.job.say(f"The runs are in {self._folder}, which predict and export take as one model.")
