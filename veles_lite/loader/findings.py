"""Collects the facts and the warnings that reading a data set produces, as sentences for the user."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from collections.abc import Iterator

from veles_lite.error import LoaderError


@dataclasses.dataclass
class Findings:
    """The messages about some data that a run prints before it trains: plain `facts`, and warnings.

    An ambiguity that would change what is learned is raised as an error instead. Trailing spaces are
    stripped, because a message may end with a `remedy`, which is empty where the user could not follow it.
    """

    #: What was decided about the data, such as how it is split.
    facts: list[str] = dataclasses.field(default_factory=list)
    #: The warnings about anything that was left out or looks odd. Clean data has none.
    warnings: list[str] = dataclasses.field(default_factory=list)

    def add_fact(self, fact: str) -> None:
        """Add a fact."""
        self.facts.append(fact.rstrip())

    def add_warning(self, warning: str) -> None:
        """Add a warning. It is only collected here, and logged later."""
        self.warnings.append(warning.rstrip())

    def add(self, text: str, *, is_warning: bool) -> None:
        """Add a warning or a fact."""
        (self.warnings if is_warning else self.facts).append(text.rstrip())

    def copy(self) -> Findings:
        return Findings(list(self.facts), list(self.warnings))

    @contextlib.contextmanager
    def attaching_warnings(self) -> Iterator[None]:
        """Attach the warnings so far to any `LoaderError` in the block, since they often explain it."""
        try:
            yield
        except LoaderError as error:
            for warning in self.warnings:
                error.add_note(warning)
            raise

    def log_warnings(self) -> None:
        """Log all warnings."""
        for warning in self.warnings:
            logging.getLogger("veles_lite").warning("%s", warning)


def sample_of(who: str, index: int) -> str:
    """Return "sample 3 of ..." for a message. `who` is a file's name, or a phrase such as "The input"."""
    if who.startswith("The "):
        who = who.replace("The ", "the ", 1)
    return f"sample {index} of {who}"
