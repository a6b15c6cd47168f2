"""Searches the settings of a workflow file, and writes the best ones as a config file.

This is behind ``--optimize`` and `Run.optimize`. The search itself is in `study`.
"""

from __future__ import annotations

import ast
import dataclasses
import os
import pprint
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from veles_lite.config import Config, root
from veles_lite.distributed import Team
from veles_lite.distributed.launcher import launch
from veles_lite.error import ConfigError
from veles_lite.runs import Callback, Run, spell_option
from veles_lite.runs.folders import refuse_overwriting
from veles_lite.runs.job import Job, command_of
from veles_lite.runs.workflow_file import imported_workflow
from veles_lite.search.space import Choice, Pick, children, copy_containers, describe
from veles_lite.search.study import Outcome, Search, score_in_words
from veles_lite.support.files import replacing
from veles_lite.support.text import for_shell
from veles_lite.workflow import Workflow


class RunSearch:
    """A search in which each trial is a run of a workflow file that writes no files.

    The constructor executes the file up to its ``load``, to find the ranges and choices. `callbacks` are
    called for that dry run only, and not for the trials.
    """

    def __init__(
        self, run: Run, storage: str | os.PathLike[str] | None = None, callbacks: Sequence[Callback] = ()
    ) -> None:
        _refuse_misuse(run)
        self._run = run
        #: The dry run that has found the settings, and that knows which files the trials read.
        self.probe = Job(run.without_files(), callbacks, stop_before="load")
        self.probe.execute()
        with imported_workflow(self.probe.path):
            self._file_settings = copy_containers(root)
        folder = Path(run.out or Path("runs", f"{self.probe.path.stem}-search"))
        self._storage = storage or folder / "study.db"
        self.config_file = folder / "best.py"
        self.study_file = Path(str(self._storage).removeprefix("sqlite:///"))
        refuse_overwriting("The search's best.py", self.config_file, self.probe.inputs, writes=[".py"])
        refuse_overwriting(spell_option("storage"), self.study_file, self.probe.inputs)
        self._search: Search | None = None
        #: The command line that trains with the best settings so far.
        self.command = ""

    @property
    def trials(self) -> list[dict[str, Any]]:
        """The number, state, score and parameters of each finished trial."""
        return [
            {"trial": t.number, "state": t.state.name.lower(), "value": t.value, "parameters": t.params}
            for t in (() if self._search is None else self._search.finished)
        ]

    def execute(self, trials: int) -> Outcome:
        """Run trials until the study has `trials` in all, and return the best one."""
        run, probe = self._run, self.probe
        # A study goes on only with the same code, settings and options. Comments in the code may change.
        code = ast.unparse(ast.parse(probe.path.read_bytes()))
        data = run.data and Path(run.data)
        identity = [code, describe(probe.space), str(data), run.download, run.epochs, probe.seed]
        self._search = search = Search(
            probe.space, "root", self._storage, probe.path.stem, identity, probe.seed
        )
        search.run(self._train, trials, lambda: self._write_config(search.best()))
        best = search.require_best()
        self._write_config(best)
        return best

    def _train(self, pick: Pick, watch: Callable[[Workflow], None]) -> None:
        job = Job(self._run.without_files(), [_WatchWhenLinked(watch)])
        job.pick, job.is_quiet = pick, True
        job.execute()

    def _write_config(self, best: Outcome | None) -> None:
        """Write the settings of the `best` trial to ``best.py``, and set `command`."""
        if best is None:
            return
        # If possible, best.py holds every difference from the workflow file, and so stands alone.
        settings, changes = [self.config_file], dict(assignments(self._file_settings, best.settings))
        run = dataclasses.replace(self._run, settings=settings, overrides={})
        if None in changes.values():
            # The user's config files have set objects that are no literals, so those files are still needed.
            changes = dict(assignments(self.probe.space, best.settings))
            run = dataclasses.replace(self._run, settings=[*self._run.settings, *settings])
        self.command = command = for_shell(*command_of(run))
        unwritable = [setting_path for setting_path, value in changes.items() if value is None]
        lines = [
            f"# Trial {best.trial}, with a {score_in_words(best.measure, best.score)}. Train it with:",
            f"#   {command if command.isprintable() else ascii(command)[1:-1]}",
            *(f"# {setting_path} cannot be written as a literal." for setting_path in unwritable),
            "from veles_lite.config import root",
            "",
            *(f"{setting_path} = {value}" for setting_path, value in changes.items() if value is not None),
        ]
        with replacing(self.config_file) as temporary:
            temporary.write_text("\n".join([*lines, ""]), encoding="utf-8")


class _WatchWhenLinked(Callback):
    """Hands a trial's workflow to the search, once the file has linked all of its units."""

    def __init__(self, watch: Callable[[Workflow], None]) -> None:
        self._watch = watch

    def on_linked(self, job: Job) -> None:
        self._watch(job.workflow)


def _refuse_misuse(run: Run) -> None:
    name = spell_option("optimize")
    if launch().size > 1:
        with Team():  # Within a team, only one process reports the mistake.
            raise ConfigError(
                f"{name} does not train data-parallel. To make each process a worker of the search, "
                f"give all the same {spell_option('storage')} and set VELES_LITE_MPI=0."
            )
    for given in ("snapshot", "tensorboard"):
        if getattr(run, given):
            raise ConfigError(f"{spell_option(given)} is for a single run, and not for {name}.")


def assignments(before: Any, after: Any, path: str = "root") -> Iterator[tuple[str, str | None]]:
    """Yield the assignments that turn the settings `before` into `after`, each as a path and a value.

    The value is Python code, or None if it cannot be written as code.
    """
    if isinstance(after, Config):
        old_items: dict[Any, Any] = vars(before) if isinstance(before, Config) else {}
    elif isinstance(after, dict) and isinstance(before, dict) and set(before) <= set(after):
        old_items = before
    elif isinstance(after, list) and isinstance(before, list) and len(before) == len(after):
        old_items = dict(enumerate(before))
    else:
        if describe(before) != describe(after):
            yield path, _literal(after) or _choice_expression(before, after, path)
        return
    for key, item, setting_path in children(after, path):
        # An empty node stands for a setting that `before` lacks.
        yield from assignments(old_items.get(key, Config()), item, setting_path)


def _literal(value: Any) -> str | None:
    """Return `value` as a Python literal, or None if it cannot be written as one."""
    text = pprint.pformat(value, width=100, sort_dicts=False)
    try:
        ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return None
    return text


def _choice_expression(before: Any, after: Any, path: str) -> str | None:
    """Return code that picks `after` from the choice at `path`, or None if it is not one of its values."""
    options = list(map(describe, before.values)) if isinstance(before, Choice) else []
    return f"{path}.values[{options.index(describe(after))}]" if describe(after) in options else None
