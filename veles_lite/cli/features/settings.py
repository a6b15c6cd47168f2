"""``--epochs`` and ``--dump-config``."""

import argparse

from veles_lite.cli.features import Feature
from veles_lite.cli.terminal import at_least
from veles_lite.config import root
from veles_lite.error import ConfigError


class Settings(Feature):
    ORDER = 30

    @staticmethod
    def add_arguments(parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--epochs", type=at_least(1), metavar="N", help="how many epochs to train in all")
        parser.add_argument(
            "--dump-config", action="store_true", help="print the settings, after all overrides, and go on"
        )

    def configured(self) -> None:
        if self.arguments.dump_config and self.job.is_leader:
            root.print_()

    def built(self) -> None:
        arguments, decision = self.arguments, self.job.decision
        if decision is not None:
            arguments.epochs = self.job.configuration.resolve_epochs(arguments.epochs, decision.max_epochs)
            decision.max_epochs = arguments.epochs or decision.max_epochs
        elif arguments.epochs is not None:
            raise ConfigError(f"--epochs does not apply: the workflow of {self.job.path} has no Decision.")
