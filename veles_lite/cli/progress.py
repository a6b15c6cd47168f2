"""What the command line prints before, during and after a run.

The classes here are callbacks of a `Run`, and `training` gives them to it.
"""

from __future__ import annotations

import argparse
import contextlib
import logging
import sys
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from veles_lite.cli.terminal import ProgressBar, say
from veles_lite.config import root
from veles_lite.loader import TEST, TRAIN, VALID, Loader
from veles_lite.runs import Callback, EnsembleResult, RunResult, SeriesResult
from veles_lite.runs.folders import holds_a_run
from veles_lite.snapshots.container import LAST
from veles_lite.support.files import RUN_RECORD, is_disk_full
from veles_lite.support.text import for_shell, printable, table
from veles_lite.tasks import Takes
from veles_lite.tasks.metrics import METRICS, describe_baseline, headline_metrics

if TYPE_CHECKING:
    from veles_lite.datasets import Dataset
    from veles_lite.distributed import Team
    from veles_lite.runs.job import Job
    from veles_lite.search import Outcome
    from veles_lite.znicz.decision import Decision

_log = logging.getLogger("veles_lite")
#: If a start on OpenCL takes longer than this, the user is told that kernels are being compiled.
_SLOW_START_SECONDS = 2.0
#: The first steps may wait for the compiler, since some drivers finish a kernel only at its first launch.
_WARM_UP_STEPS = 2
_MAX_LAYERS_SHOWN, _ROWS_AT_EACH_END = 60, 8
#: The advice for training further, by the setting that has stopped the training.
_ADVICE_TO_TRAIN_LONGER = {
    "max_epochs": "raise --epochs",
    "fail_iterations": "give the workflow's decision_config a larger fail_iterations, or None",
}


class Progress(Callback):
    """Prints a run's device, data and layers, a progress bar, a line for each epoch, and the test's scores.

    `is_in_series` says that the run is a fold or a member, whose score is not the command's result.
    """

    def __init__(self, is_in_series: bool) -> None:
        self._is_in_series = is_in_series
        self._bar = ProgressBar("samples")
        self._download_bar: ProgressBar | None = None
        #: This is set when the wait for the compiler is over, which ends the thread that would explain it.
        self._has_started = threading.Event()

    def close(self) -> None:
        """Take any bar off the terminal."""
        self._bar.close()
        if self._download_bar is not None:
            self._download_bar.close()

    def on_configured(self, job: Job) -> None:
        self._shows_bar = job.is_leader and _log.isEnabledFor(logging.INFO)
        self._has_explained_delay = self._has_shown_baseline = False
        self._steps = 0
        #: The epoch and the set (TRAIN, VALID or TEST) that the bar stands for.
        self._current_pass: tuple[int, int] | None = None
        #: The number of training samples in all later epochs, for the estimate of the time left.
        self._samples_after = 0

    def on_download(self, job: Job, dataset: Dataset, done: int) -> None:
        if self._download_bar is None:
            self._download_bar = ProgressBar("MB")
            self._download_bar.start(dataset.title, dataset.size / 1e6)
        if done >= dataset.size:
            self._download_bar.close()
        elif self._shows_bar:
            self._download_bar.update(done / 1e6)

    @contextlib.contextmanager
    def around_initialize(self, job: Job) -> Iterator[None]:
        assert job.device is not None
        job.say(f"Device: {job.device}, because {job.device.reason.rstrip('.')}.")
        with self._explaining_delay(job):
            yield

    def on_initialized(self, job: Job) -> None:
        from veles_lite.znicz.training.live_net import all_layers_of

        if job.loader is not None:
            job.say("\n".join(about_data(job.loader)))
        net = all_layers_of(job.workflow)
        lines = str(net).split("\n")
        if len(net.nodes) > _MAX_LAYERS_SHOWN and job.stop_before is None:
            hidden = len(lines) - 2 * _ROWS_AT_EACH_END
            lines[_ROWS_AT_EACH_END:-_ROWS_AT_EACH_END] = [f"({hidden:,} more, which --dry-run exec lists)"]
        if net.nodes:
            job.say("\n".join(["", *lines, ""]))

    @contextlib.contextmanager
    def around_run(self, job: Job) -> Iterator[None]:
        explaining = contextlib.nullcontext() if job.loader is None else self._explaining_delay(job)
        with explaining, contextlib.closing(self._bar):
            yield

    def on_step(self, job: Job) -> None:
        self._steps += 1
        if self._steps == _WARM_UP_STEPS and job.device is not None:
            job.device.sync()
            self._has_started.set()
        if (loader := job.loader) is not None and self._shows_bar:
            # The bar starts again after each warm-up step, whose time says nothing about the speed.
            if self._steps <= _WARM_UP_STEPS or self._current_pass != (
                loader.epoch_number,
                loader.minibatch_class,
            ):
                self._begin_pass(loader, None if job.decision is None else job.decision.max_epochs)
            self._bar.update(loader.minibatch_offset, self._samples_after)

    def on_epoch(self, job: Job, epoch: Mapping[str, Any]) -> None:
        decision = job.decision
        assert decision is not None
        score = decision.scores[VALID]
        if not self._has_shown_baseline and score is not None and score.baseline:
            metrics = _metrics_line(score.baseline, decision.best_by)
            job.say(f"On validation, {describe_baseline(score.baseline)} gives: {metrics}.")
        self._has_shown_baseline = True
        parts = [
            _epoch_title(epoch["epoch"], decision.max_epochs),
            _epoch_score(epoch, "train"),
            _epoch_score(epoch, "validation"),
            _metrics_line(epoch.get("validation_metrics") or {}, decision.best_by),
        ]
        if seconds := epoch.get("train_seconds"):
            rate = f", {job.loader.class_lengths[TRAIN] / seconds:,.0f} samples/s" if job.loader else ""
            parts.append(f"{seconds:.1f} s{rate}")
        job.say("  ".join(filter(None, parts)))

    def on_finished(self, job: Job, result: RunResult) -> None:
        values, test = result.values, result.test
        if job.decision is not None and not job.test:
            reason = _why_training_stopped(job.decision)
            job.say(f"Training stopped after epoch {len(job.decision.history):,}: {reason}")
        if values.get("threshold") is not None:
            job.say(f"A probability of {values['threshold']:.4g} or more means yes.")
        if "loss" not in test or not job.is_leader:
            return
        loss = test.pop("loss")
        if values.get("test_metrics"):
            job.say(_metrics_table("On the test set", {"This net": test}, values["test_baseline"]))
        accuracy = values.get("test_accuracy")
        score = f"loss: {loss:.6g}" if accuracy is None else f"accuracy: {accuracy:.2%}"
        weights = f", with the weights of epoch {result.best_epoch}" if result.best_epoch else ""
        line = f"Test {score} on {values['samples']['test']:,} samples{weights}"
        if self._is_in_series:
            job.say(line)
        else:
            print(line, flush=True)

    def _begin_pass(self, loader: Loader, max_epochs: int | None) -> None:
        epoch, part = self._current_pass = loader.epoch_number, loader.minibatch_class
        name, length = _epoch_title(epoch, max_epochs), loader.class_lengths[part]
        title = {TRAIN: name, VALID: f"{name}, validation", TEST: "Test"}[part]
        self._samples_after = length * max((max_epochs or 0) - epoch, 0) if part == TRAIN else 0
        self._bar.start(title, length, loader.minibatch_offset)

    @contextlib.contextmanager
    def _explaining_delay(self, job: Job) -> Iterator[None]:
        """Within the block, have a thread tell the user if compiling kernels takes long."""
        self._has_started.clear()
        watcher = threading.Thread(target=self._explain_delay, args=[job], daemon=True)
        watcher.start()
        try:
            yield
        finally:
            self._has_started.set()
            watcher.join()

    def _explain_delay(self, job: Job) -> None:
        if self._has_explained_delay or getattr(job.device, "backend", None) != "ocl":
            return
        while job.loader is not None and not job.loader.is_initialized:  # So far the wait is for the data.
            if self._has_started.wait(0.1):
                return
        if not self._has_started.wait(_SLOW_START_SECONDS):
            self._has_explained_delay = True
            job.say("Compiling kernels. They are cached, so the next run of this net starts sooner.")


class Outputs(Callback):
    """Carries out ``--dump-config``, ``--workflow-graph`` and ``--profile``, and guards ``--result-file``."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments

    def on_configured(self, job: Job) -> None:
        if self._arguments.dump_config and job.is_leader:
            root.print_()
        if self._arguments.profile:
            job.device_options["profiling"] = True

    def on_built(self, job: Job) -> None:
        # The graph is drawn before `initialize`, so that it is there even if faulty links make that fail.
        self._draw(job)

    def on_linked(self, job: Job) -> None:
        if self._arguments.result_file is not None:  # By now all units are there, with the paths they read.
            job.check_output("--result-file", self._arguments.result_file)

    def on_initialized(self, job: Job) -> None:
        # It is drawn again, because some workflows make or drop units once they know their data.
        if self._draw(job):
            job.say(f"The workflow's graph is in {self._arguments.workflow_graph}.")

    @contextlib.contextmanager
    def around_run(self, job: Job) -> Iterator[None]:
        if not self._arguments.profile or job.folder is None:
            yield
            return
        from veles_lite.profiler import Profiler

        profiler = Profiler(job.workflow)
        try:
            with profiler:
                yield
        finally:
            if profiler.units:
                print(printable(f"\n{profiler.table()}\n"), flush=True)
                profiler.write_trace(trace := job.folder / "trace.json")
                job.say(f"Open {trace} in Perfetto to see each run of a unit on a timeline.")

    def _draw(self, job: Job) -> bool:
        """Write the workflow's graph if it was asked for, and return whether it was."""
        if self._arguments.workflow_graph is None or not job.is_leader:
            return False
        from veles_lite.drawing import dot

        path = self._arguments.workflow_graph.expanduser()
        dot.check_destination(path)
        job.check_output("--workflow-graph", path)
        job.workflow.generate_graph(path)
        return True


class ResumeAdvice(Callback):
    """Gives the command that resumes a single run, if a signal or a full disk stops it."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments

    def around_run(self, job: Job) -> contextlib.AbstractContextManager[None]:
        if job.test or job.folder is None:
            return contextlib.nullcontext()
        # A resumed run may have taken these two from its snapshot, and not from the command line.
        kept = {"data": job.run.data, "epochs": job.run.epochs}
        arguments = argparse.Namespace(**vars(self._arguments) | kept)
        return advising_how_to_resume(arguments, job.team, job.folder / LAST)


@contextlib.contextmanager
def advising_how_to_resume(arguments: argparse.Namespace, team: Team, snapshot: Path) -> Iterator[None]:
    """After a signal or a full disk, give the command that goes on from `snapshot`, a file or a folder."""
    try:
        yield
    except BaseException as error:
        has_begun = snapshot.is_file() or holds_a_run(snapshot)
        advice = f"Resume with:\n  {_resuming_command(arguments, team.size, snapshot)}"
        if is_disk_full(error):
            error.add_note(f"Make room first. {advice if has_begun else 'Then give the same command.'}")
        elif isinstance(error, KeyboardInterrupt | SystemExit) and has_begun and team.rank == 0:
            latest = f"The run's latest snapshot is {snapshot}. " if snapshot.is_file() else ""
            say(latest + advice, in_full=True)
        raise


def about_data(loader: Loader) -> list[str]:
    """Return the lines that say what an initialized loader has read, and what it has decided."""
    test, validation, train = loader.class_lengths
    classes = ""
    if loader.class_names and loader.task_class.TAKES is not Takes.YES_OR_NO:
        classes = f" in {len(loader.class_names):,} classes"
    return [
        f"Data: {loader.description}, with {train:,} training, {validation:,} validation "
        f"and {test:,} test samples{classes}.",
        *(f"  {fact}" for fact in loader.findings_.facts),
    ]


def print_series(result: SeriesResult) -> None:
    """Print the table of a cross-validation or an ensemble on stderr, and its leading metric on stdout."""
    count, first = len(result.runs), result.runs[0].values
    # An ensemble's own scores are those of its members' mean prediction.
    ensemble_scores = result.test if isinstance(result, EnsembleResult) else {}
    scores = ensemble_scores or result.mean
    best_by = first.get("best_by")
    name = best_by if best_by in scores and best_by != "loss" else next(iter(scores))
    metric, value = METRICS[name], METRICS[name].spelled(scores[name])
    columns = {"A member's mean": result.mean, "Spread": result.spread}
    if not isinstance(result, EnsembleResult):
        title, columns = f"Over {count} folds", {"Mean": result.mean, "Spread": result.spread}
        line = f"{title}: {metric.title} {value} ± {metric.spelled(result.spread[name])}"
    elif ensemble_scores:
        title, columns = "On the test set", {"Ensemble": ensemble_scores} | columns
        line = (
            f"Test {metric.title} of the ensemble of {count}: {value} on {first['samples']['test']:,} samples"
        )
    else:
        title = "On the test set" if result.runs[0].test else "On validation"
        line = f"A member's mean {metric.title}: {value}. Without a test set, the ensemble has no score."
    _log.info("\n%s", _metrics_table(title, columns, result.baseline))
    print(line, flush=True)
    _log.info("The runs are in %s, which predict and export take as one model.", result.folder)


def print_search(best: Outcome, trials: int, command: str) -> None:
    """Print the best trial of a search, and the `command` that trains with its settings."""
    from veles_lite.search.space import describe
    from veles_lite.search.study import score_in_words

    score = score_in_words(best.measure, best.score)
    print(f"The best of {trials} trials is trial {best.trial}, with a {score}:")
    for name, value in best.values.items():
        print(printable(f"  {name} = {describe(value)}"), flush=True)
    if _log.isEnabledFor(logging.INFO):
        say(f"Train it, and score the test set, with:\n  {command}", in_full=True)


def _resuming_command(arguments: argparse.Namespace, processes: int, snapshot: Path) -> str:
    """Return the command line that gave `arguments`, with `snapshot` to start from."""
    words: list[Any] = ["mpiexec", "-n", processes] if processes > 1 else []
    words += [sys.argv[0]] if Path(sys.argv[0]).stem == "veles-lite" else [sys.executable, "-m", "veles_lite"]
    for action in arguments.parser.actions:
        value = getattr(arguments, action.dest, action.default)
        if value == action.default or action.dest in ("out", "snapshot", "verbosity"):
            continue
        words += action.option_strings[-1:]
        if action.nargs != 0:
            words += value if isinstance(value, list) else [value]
    # A run resumes in its snapshot's folder only if that has a record, or if --out names it.
    if snapshot.is_file() and not (snapshot.parent / RUN_RECORD).is_file():
        words += ["--out", snapshot.parent]
    return for_shell(*words, "-w", snapshot)


def _why_training_stopped(decision: Decision) -> str:
    """Say what has ended training, and how to train on."""
    reasons = decision.reasons_to_stop() or {"workflow": "the workflow ended before its decision did"}
    remedies = " and ".join(
        _ADVICE_TO_TRAIN_LONGER[setting] for setting in reasons if setting in _ADVICE_TO_TRAIN_LONGER
    )
    return f"{'; '.join(reasons.values())}." + (f" To train on, {remedies}." if remedies else "")


def _epoch_title(epoch: int, max_epochs: int | None) -> str:
    return f"Epoch {epoch}/{max_epochs}" if max_epochs else f"Epoch {epoch}"


def _epoch_score(epoch: Mapping[str, Any], part: str) -> str | None:
    loss, accuracy = epoch.get(f"{part}_loss"), epoch.get(f"{part}_accuracy")
    if loss is None:
        return None
    return f"{part} loss {loss:.6g}" if accuracy is None else f"{part} {accuracy:.2%} (loss {loss:.4f})"


def _metrics_line(metrics: Mapping[str, float], ranked_by: str) -> str:
    names = headline_metrics(metrics, ranked_by)
    return ", ".join(f"{METRICS[name].title} {METRICS[name].spelled(metrics[name])}" for name in names)


def _metrics_table(
    title: str, columns: Mapping[str, Mapping[str, float]], baseline: Mapping[str, float] | None
) -> str:
    """Return a table with a row for each metric of the first of `columns`."""
    if baseline:
        columns = {**columns, describe_baseline(baseline).capitalize(): baseline}
    rows = [[title, *columns]]
    for name in next(iter(columns.values())):
        cells = (METRICS[name].spelled(each[name]) if name in each else "" for each in columns.values())
        rows.append([f"  {METRICS[name].title}", *cells])
    return table(rows, "<" + ">" * len(columns))
