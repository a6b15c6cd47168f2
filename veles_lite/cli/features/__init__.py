"""What a run does besides building, initializing and running a workflow.

Each module here defines one subclass of `Feature`, and is found by being here. All of them are imported
for every run, so they import slow libraries only inside the hooks that need them.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib
import pkgutil
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from veles_lite.cli.job import Job


class Feature:
    """Hooks into one run, in the order in which they are called. Each run has new instances."""

    #: Features with lower numbers are called first, and their contexts are the outer ones.
    ORDER: ClassVar[int] = 50

    def __init__(self, job: Job) -> None:
        self.job = job
        self.arguments = job.arguments

    @staticmethod
    def add_arguments(parser: argparse.ArgumentParser) -> None:
        """Declare the feature's options."""

    def take_over(self) -> bool:
        """Do something else in place of this run, such as many runs, and return True."""
        return False

    def around_job(self) -> AbstractContextManager[Any]:
        """Entered before the workflow file is read, and left last. The place to set ``job.peers``."""
        return contextlib.nullcontext()

    def configured(self) -> None:
        """The workflow file, the config files and the overrides have filled `root`."""

    def before_build(self, workflow_class: type, keywords: dict[str, Any]) -> None:
        """The file has called ``load``. The constructor's `keywords` may be changed."""

    def built(self) -> None:
        """``job.workflow`` exists, and units may be added to it."""

    def choose_device(self) -> None:
        """Change ``job.device_options``, or set ``job.device``. The file has called ``main``."""

    def around_initialize(self) -> AbstractContextManager[Any]:
        """Entered once ``job.device`` is known."""
        return contextlib.nullcontext()

    def initialized(self) -> None:
        """All units are ready. The place to restore state, or to replace ``job.action``."""

    def around_run(self) -> AbstractContextManager[Any]:
        """Surrounds ``job.action``, so it sees errors and interruptions too."""
        return contextlib.nullcontext()

    def finished(self) -> None:
        """The run has ended without an error, and ``job.results`` is filled."""


def feature_classes() -> list[type[Feature]]:
    """The features of this package, in their order."""
    modules = [
        importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)
    ]
    classes = [
        value
        for module in modules
        for value in vars(module).values()
        if isinstance(value, type) and issubclass(value, Feature) and value.__module__ == module.__name__
    ]
    return sorted(classes, key=lambda cls: cls.ORDER)
