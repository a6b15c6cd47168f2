"""A run's ``metrics.jsonl`` and ``report.html``, and ``--tensorboard``."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Iterator
from typing import Any

from veles_lite import prng
from veles_lite.cli.features import Feature
from veles_lite.error import ConfigError
from veles_lite.support.text import for_shell

_SHAPING_THE_RESULT = ("data", "epochs", "random_seed", "backend", "device")


def repeating_options(arguments: argparse.Namespace) -> list[Any]:
    """The options among `arguments` on which the trained net depends."""
    given = ((name, getattr(arguments, name)) for name in _SHAPING_THE_RESULT)
    words = [
        word for name, value in given if value is not None for word in (f"--{name.replace('_', '-')}", value)
    ]
    return words + ["--download"] * arguments.download


class Report(Feature):
    ORDER = 35
    _reporter: Any = None
    _logger: Any = None

    @staticmethod
    def add_arguments(parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "--tensorboard", action="store_true", help="also log for TensorBoard, in the run's folder"
        )

    def choose_device(self) -> None:
        # By now the workflow file has linked all of its own units. Every process gets ours: they gather.
        job = self.job
        if job.loader is None or job.decision is None:
            if self.arguments.tensorboard:
                raise ConfigError(f"--tensorboard does not apply: {job.path} lacks a Loader or a Decision.")
            return
        from veles_lite.report import Reporter, TensorBoardLogger

        self._reporter = Reporter(job.workflow, folder="", title=job.path.stem, command=self._command())
        if self.arguments.tensorboard:
            self._logger = TensorBoardLogger(job.workflow, folder="")

    @contextlib.contextmanager
    def around_run(self) -> Iterator[None]:
        if self._reporter is None or not self.job.is_leader:
            yield
            return
        self._reporter.folder = self.job.folder
        if self._logger is not None:
            self._logger.folder = self.job.folder / "tensorboard"
            self.job.say(f"Watch it with: tensorboard --logdir {for_shell(self._logger.folder)}")
        yield
        if not self._reporter.run_was_called:  # A resumed run may have had nothing left to do.
            self._reporter.write()

    def _command(self) -> str:
        arguments = argparse.Namespace(**vars(self.arguments) | {"random_seed": prng.current_seed()})
        words: list[Any] = ["mpiexec", "-n", self.job.peers.size] if self.job.peers.size > 1 else []
        settings = [*self.job.configuration.kept_as_overrides(), *arguments.settings]
        words += ["veles-lite", arguments.workflow, *settings, *repeating_options(arguments)]
        if arguments.folds:
            words += ["--folds", arguments.folds]
        if arguments.test:
            words += ["--test", "--snapshot", arguments.snapshot]
        return for_shell(*words)
