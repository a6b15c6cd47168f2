"""``--optimize``, and the defaults of ranges and choices in every other run."""

from __future__ import annotations

import argparse
import ast
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from veles_lite import prng
from veles_lite.cli.features import Feature, data, results, settings
from veles_lite.cli.features.report import repeating_options
from veles_lite.cli.outputs import refuse_overwriting
from veles_lite.cli.terminal import at_least, printable, say
from veles_lite.cli.workflow_file import imported_workflow
from veles_lite.config import root
from veles_lite.error import ConfigError
from veles_lite.search import study as _study
from veles_lite.search.config_file import assignments
from veles_lite.search.space import Pick, copied, describe, pick_default, settle
from veles_lite.support.files import replacing, write_json
from veles_lite.support.text import for_shell

if TYPE_CHECKING:
    from veles_lite.cli.job import Job

_FOR_ONE_RUN = ("snapshot", "test", "profile", "tensorboard", "workflow_graph")


class Search(Feature):
    ORDER = 15
    #: A trial is a run of its own, in which these two are set.
    pick: Pick = staticmethod(pick_default)
    watch: Callable[[Any], None] | None = None

    @staticmethod
    def add_arguments(parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "--optimize",
            type=at_least(1),
            metavar="TRIALS",
            help="search the config's Range and Choice settings, until the study has this many trials",
        )
        parser.add_argument(
            "--storage", metavar="URL", help="the study's database (default: SQLite in the search's folder)"
        )

    def configured(self) -> None:
        if self.arguments.storage is not None and self.arguments.optimize is None:
            raise ConfigError("--storage is where a search keeps its study: add --optimize TRIALS.")
        self.space, self.seed = copied(root), prng.current_seed()
        settle(root, self.pick, "root")

    def before_build(self, workflow_class: type, keywords: dict[str, Any]) -> None:
        outside: dict[str, Any] = {}
        settle(keywords, pick_default, chosen=outside)
        if outside and self.arguments.optimize is not None:
            raise ConfigError(
                f"{self.job.path} gives load() a Range or Choice in {next(iter(outside))} that is not in "
                "root. Only settings in root are searched: move it there."
            )

    def choose_device(self) -> None:
        if self.watch is not None:  # By now the workflow file has linked all of its own units.
            self.watch(self.job.workflow)

    def take_over(self) -> bool:
        arguments, job = self.arguments, self.job
        if arguments.optimize is None or arguments.dry_run is not None or self.watch is not None:
            return False
        if given := [name for name in _FOR_ONE_RUN if getattr(arguments, name)]:
            raise ConfigError(f"--{given[0].replace('_', '-')} is for a single run, and not for --optimize.")
        results.Results(job).configured()
        probe = self._run(dry_run="load", dump_config=arguments.dump_config)
        with imported_workflow(job.path):
            self._bare, self._space = copied(root), probe.space
        code = ast.unparse(ast.parse(job.path.read_bytes()))
        options = [str(arguments.data), arguments.download, arguments.epochs, probe.seed]
        self._folder = Path(arguments.out or Path("runs", f"{job.path.stem}-search"))
        storage = arguments.storage or self._folder / "study.db"
        self._check_outputs(probe.job, str(storage))
        identity = [code, describe(probe.space), *options]
        search = _study.Search(probe.space, "root", storage, job.path.stem, identity, probe.seed)
        try:
            search.run(self._train, arguments.optimize, lambda: self._write_config(search.best()))
        except KeyboardInterrupt:
            say(f"The study has {len(search.finished)} finished trials. The same command goes on with it.")
            raise
        self._conclude(search)
        return True

    def _check_outputs(self, probe: Job, storage: str) -> None:
        best, result_file = self._folder / "best.py", self.arguments.result_file
        refuse_overwriting("The search's best.py", best, probe.inputs, writes=[".py"])
        refuse_overwriting("--storage", study := Path(storage.removeprefix("sqlite:///")), probe.inputs)
        if result_file is not None:
            probe.check_output("--result-file", result_file)
            if Path(result_file).resolve() in (best.resolve(), study.resolve()):
                raise ConfigError(f"--result-file would overwrite {result_file}, the search's own file.")

    def _train(self, pick: Pick, watch: Callable[[Any], None]) -> None:
        self._run(pick, watch, verbosity="warning")

    def _run(self, pick: Pick = pick_default, watch: Any = lambda _: None, **changes: Any) -> Search:
        """Run the workflow file without output, and return that run's feature."""
        from veles_lite.cli.job import Job

        options = vars(self.arguments) | {"out": None, "dump_config": False} | changes
        features = [Search, data.Data, settings.Settings]
        job = Job(argparse.Namespace(**options), self.job.overrides, features)
        feature: Any = job.features[0]
        feature.pick, feature.watch = pick, watch
        job.run()
        return feature

    def _write_config(self, best: _study.Outcome | None) -> str | None:
        """Write the best trial's config file, and return the command that trains with it."""
        if best is None:
            return None
        arguments, path = self.arguments, self._folder / "best.py"
        words, changes = [arguments.workflow], dict(assignments(self._bare, best.settings))
        if None in changes.values():  # The user's config files made objects, so they are needed still.
            words, changes = words + arguments.settings, dict(assignments(self._space, best.settings))
        lost = [place for place, value in changes.items() if value is None]
        command = for_shell("veles-lite", *words, path, *repeating_options(arguments))
        lines = [
            f"# Trial {best.trial}, with a {_study.score_in_words(best.measure, best.score)}. Train it with:",
            f"#   {ascii(command)[1:-1] if not command.isprintable() else command}",
            *(f"# {place} cannot be written as a literal." for place in lost),
            "from veles_lite.config import root",
            "",
            *(f"{place} = {value}" for place, value in changes.items() if value is not None),
        ]
        with replacing(path) as temporary:
            temporary.write_text("\n".join([*lines, ""]), encoding="utf-8")
        return command

    def _conclude(self, search: _study.Search) -> None:
        best, finished = search.require_best(), search.finished
        command, score = self._write_config(best), _study.score_in_words(best.measure, best.score)
        print(f"The best of {len(finished)} trials is trial {best.trial}, with a {score}:")
        for name, value in best.values.items():
            print(printable(f"  {name} = {describe(value)}"), flush=True)
        if self.job.shows_progress:
            say(f"Train it, and score the test set, with:\n  {command}", whole=True)
        self.job.results = {
            "study": search.study.study_name,
            "best_trial": best.trial,
            f"validation_{best.measure}": best.score,
            "config": str(self._folder / "best.py"),
            "trials": [
                {"trial": t.number, "state": t.state.name.lower(), "value": t.value, "parameters": t.params}
                for t in finished
            ],
        }
        if self.arguments.result_file is not None:
            write_json(Path(self.arguments.result_file), self.job.results)
