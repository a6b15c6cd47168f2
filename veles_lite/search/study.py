"""Runs the trials of a study that may be interrupted, resumed and shared.

Each trial keeps some ``user_attrs`` in Optuna's storage: "defaults" marks the trial with the default values,
"measure" names its metric, "verdict" says in words how it ended, and "repeats" has the number of the
interrupted trial that it repeats.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import logging
import os
import signal
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from veles_lite import prng
from veles_lite.error import ConfigError, DeviceError, LoaderError, MissingExtraError, UserError
from veles_lite.search.space import (
    Choice,
    Pick,
    Range,
    copy_containers,
    describe,
    pick_default,
    resolve_tunables,
)
from veles_lite.support.extras import import_extra
from veles_lite.tasks.metrics import METRICS, as_error

if TYPE_CHECKING:
    from optuna import Study
    from optuna.trial import FrozenTrial, Trial

    from veles_lite.backends import Device
    from veles_lite.workflow import Workflow

_log = logging.getLogger("veles_lite")
_FORMAT_VERSION = 1
#: This many trials are drawn at random before the sampler starts to learn from their scores.
_RANDOM_TRIALS = 5
#: This many trials must be complete before any is pruned, which means stopped early for a poor score.
_UNPRUNED_TRIALS = 3

#: A function that trains once with the values of a `Pick`. Before its workflow runs, it calls its second
#: argument with that workflow.
Train = Callable[[Pick, Callable[["Workflow"], None]], None]


@dataclasses.dataclass(frozen=True)
class Outcome:
    """The best trial of a search."""

    #: A copy of the settings, with this trial's values in place of the ranges and choices.
    settings: Any
    #: The trial's values alone, by their paths in the settings.
    values: dict[str, Any]
    #: The trial's number in the study.
    trial: int
    #: The metric that ranks epochs, such as ``"accuracy"``, and its best value on validation.
    measure: str
    score: float
    #: The ``optuna.Study``, with all trials.
    study: Study = dataclasses.field(repr=False)


def optimize(
    build: Callable[[Any], Workflow],
    settings: Any,
    *,
    trials: int,
    storage: str | os.PathLike[str] | None = None,
    name: str = "search",
    device: Device | None = None,
) -> Outcome:
    """Train ``build(values)`` for different values of the ranges and choices in `settings`.

    `storage` is an SQLite file or a database URL. A study that is there with the same `name`, settings and
    seed goes on until it has `trials` trials in all. Without `storage` it lives in memory.
    """
    seed = prng.current_seed()

    def train(pick: Pick, watch: Callable[[Workflow], None]) -> None:
        prng.seed(seed)
        workflow = build(resolve_tunables(copy_containers(settings), pick))
        watch(workflow)
        workflow.initialize(**({} if device is None else {"device": device}))
        with np.errstate(over="ignore", invalid="ignore"):
            workflow.run()

    search = Search(settings, "", storage, name, [seed, describe(settings)], seed)
    search.run(train, trials)
    return search.require_best()


class Search:
    """An Optuna study of `settings`, whose paths start with `path`.

    The study's name includes a digest of `identity`, so a storage keeps different searches apart.
    """

    def __init__(
        self,
        settings: Any,
        path: str,
        storage: str | os.PathLike[str] | None,
        name: str,
        identity: list[Any],
        seed: int,
    ) -> None:
        self._optuna = optuna = import_extra("optuna", "search", "Searching for settings")
        self._settings, self._path, self.run_seed = settings, path, seed
        self._interrupts = _Interrupts()
        #: The default parameter of each range and choice, by its path.
        self._defaults: dict[str, Any] = {}

        def record_default(name: str, tunable: Range | Choice) -> Any:
            return self._defaults.setdefault(name, pick_default(name, tunable))

        resolve_tunables(copy_containers(settings), record_default, path)
        if not self._defaults:
            raise ConfigError(
                "There is nothing to search: no setting is a Range(default, low, high) or a Choice(...), "
                "which are in veles_lite.search."
            )
        digest = hashlib.sha256(ascii([_FORMAT_VERSION, *identity]).encode()).hexdigest()
        from veles_lite.search.storage import explaining_failures, open_storage

        with self._silencing_optuna(), explaining_failures():
            self.study = optuna.create_study(
                storage=None if storage is None else open_storage(storage),
                study_name=f"{name}-{digest[:8]}",
                direction="minimize",
                pruner=optuna.pruners.MedianPruner(n_startup_trials=_UNPRUNED_TRIALS),
                load_if_exists=True,
            )

    @property
    def finished(self) -> list[FrozenTrial]:
        """The trials that count, which are those that have ended without being interrupted."""
        return [t for t in self.study.trials if t.state.is_finished() and not _was_interrupted(t)]

    def run(self, train: Train, trials: int, after_trial: Callable[[], object] = lambda: None) -> None:
        """Run trials until the study has `trials` finished ones. `after_trial` is called after each."""
        from veles_lite.search.storage import explaining_failures

        if isinstance(trials, bool) or not isinstance(trials, int) or trials < 1:
            raise ConfigError(f"trials is a whole number of at least 1, not {trials!r}.")
        if done := len(self.finished):
            _log.info("The study %s has %d of its %d trials.", self.study.study_name, done, trials)
        with self._silencing_optuna(), explaining_failures(), self._interrupts.deferred():
            if not self.study.trials:
                self.study.enqueue_trial(self._defaults, {"defaults": True}, skip_if_exists=True)
            while len(self.finished) < trials:
                self._repeat_interrupted()
                self.study.optimize(
                    lambda trial: self._run_trial(trial, train), n_trials=1, gc_after_trial=True
                )
                after_trial()
                self._interrupts.raise_pending()

    def best(self) -> Outcome | None:
        """Return the best complete trial, or None if there is none yet."""
        complete = [trial for trial in self.finished if trial.state.name == "COMPLETE"]
        if not complete:
            return None
        trial = min(complete, key=lambda trial: trial.value)
        values: dict[str, Any] = {}
        settings = resolve_tunables(
            copy_containers(self._settings), lambda name, _: trial.params[name], self._path, values
        )
        measure = trial.user_attrs["measure"]
        score = as_error(measure, trial.value)  # `as_error` is its own inverse.
        return Outcome(settings, values, trial.number, measure, score, self.study)

    def require_best(self) -> Outcome:
        """Return the best complete trial, or raise `ConfigError` if there is none."""
        if (best := self.best()) is None:
            raise ConfigError(f"No trial came to an end. The last {self.finished[-1].user_attrs['verdict']}")
        return best

    def _run_trial(self, trial: Trial, train: Train) -> float:
        """Run one trial, and return its best validation score as an error, for which lower is better."""
        from veles_lite.search.judge import Judge
        from veles_lite.znicz.evaluator import DivergenceError

        # Each trial has its own seed. With one for all, a resumed study and each worker would repeat draws.
        seed = int(np.random.SeedSequence([self.run_seed, trial.number]).generate_state(1)[0])
        self.study.sampler = self._optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=seed)
        judges: list[Judge] = []
        values: dict[str, Any] = {}

        def pick(name: str, tunable: Range | Choice) -> Any:
            return tunable.suggest(trial, name)

        def conclude(verdict: str) -> None:
            trial.set_user_attr("verdict", verdict)
            _log.info("Trial %d %s\n  %s", trial.number, verdict, _format_values(values))

        resolve_tunables(copy_containers(self._settings), pick, self._path, values)
        try:
            with self._interrupts.allowed():
                train(pick, lambda workflow: judges.append(Judge(workflow, trial=trial)))
        except UserError as error:
            # Values that do not fit the net fail only their trial. An error of the data or the device, or
            # one with the default values, would fail every trial, and so ends the search.
            is_general = isinstance(error, LoaderError | DeviceError | MissingExtraError)
            if not isinstance(error, DivergenceError) and (is_general or "defaults" in trial.user_attrs):
                raise
            # The advice to lower the learning rate is cut off, since the search chooses the rate.
            conclude(f"failed. {str(error).partition(' Lower learning_rate')[0]}")
            return float("nan")  # This makes Optuna fail the trial and go on.
        judge = judges[-1]
        if not judge.scores:
            raise ConfigError("The workflow ended before its first epoch did, so it cannot be scored.")
        best = min(judge.scores)
        figure = score_in_words(judge.measure, as_error(judge.measure, best))
        trial.set_user_attr("measure", judge.measure)
        if judge.is_pruned:
            conclude(f"was pruned after epoch {len(judge.scores)}, at a {figure}.")
            raise self._optuna.TrialPruned
        conclude(f"reached a {figure}.")
        return best

    def _repeat_interrupted(self) -> None:
        """Queue the parameters of each interrupted or killed trial again, once."""
        self._optuna.storages.fail_stale_trials(self.study)
        trials = self.study.trials
        repeated = {trial.user_attrs.get("repeats") for trial in trials}
        for trial in trials:
            if _was_interrupted(trial) and trial.number not in repeated:
                parameters = self._defaults if "defaults" in trial.user_attrs else trial.params
                self.study.enqueue_trial(parameters, trial.user_attrs | {"repeats": trial.number})

    @contextlib.contextmanager
    def _silencing_optuna(self) -> Iterator[None]:
        """Silence Optuna, which would log each trial a second time, and add a traceback to each Ctrl-C."""
        optuna = self._optuna
        pool = logging.getLogger("sqlalchemy.pool")
        level, pool_level = optuna.logging.get_verbosity(), pool.level
        pool.setLevel(logging.CRITICAL)
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
                yield
        finally:
            optuna.logging.set_verbosity(level)
            pool.setLevel(pool_level)


class _Interrupts:
    """Keeps Ctrl-C out of Optuna's bookkeeping, where it would lose a finished trial.

    Within `deferred`, a first Ctrl-C is put off until `allowed` is entered or `raise_pending` is called. A
    second one is raised at once, and so is any within `allowed`.
    """

    def __init__(self) -> None:
        self._is_allowed = self._is_pending = False

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        is_main = threading.current_thread() is threading.main_thread()
        with contextlib.ExitStack() as undo:
            if is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                undo.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, self._on_signal))
            yield

    @contextlib.contextmanager
    def allowed(self) -> Iterator[None]:
        self._is_allowed = True
        try:
            self.raise_pending()
            yield
        finally:
            self._is_allowed = False

    def raise_pending(self) -> None:
        if self._is_pending:
            self._is_pending = False
            raise KeyboardInterrupt

    def _on_signal(self, number: int, frame: object) -> None:
        is_urgent, self._is_pending = self._is_allowed or self._is_pending, True
        if is_urgent:
            self.raise_pending()


def _was_interrupted(trial: FrozenTrial) -> bool:
    """Whether the trial was stopped from outside. Optuna calls that a failure, but it has no verdict."""
    return trial.state.name == "FAIL" and not trial.user_attrs.get("verdict", "").startswith("failed")


def score_in_words(measure: str, score: float) -> str:
    """Return a phrase such as "validation accuracy of 97.00%"."""
    return f"validation {METRICS[measure].title} of {METRICS[measure].spelled(score)}"


def _format_values(values: dict[str, Any]) -> str:
    texts = (f"{value:.4g}" if isinstance(value, float) else describe(value) for value in values.values())
    return "  ".join(f"{name}={text:.200}" for name, text in zip(values, texts, strict=True))
