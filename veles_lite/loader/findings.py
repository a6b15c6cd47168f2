"""Collects the facts and the warnings that reading a data set produces, as sentences for the user."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from collections.abc import Iterator

from veles_lite.error import LoaderError


@dataclasses.dataclass
class Findings:
    """What was found out about some data: `facts`, which a run prints, and `doubts`, which are warnings.

    Clean data has no doubts. An ambiguity that would change what is learned is raised as an error instead.
    Trailing spaces are stripped, because a sentence may end with advice that is empty in this interface.
    """

    facts: list[str] = dataclasses.field(default_factory=list)
    doubts: list[str] = dataclasses.field(default_factory=list)

    def say(self, fact: str) -> None:
        """Add a fact."""
        self.facts.append(fact.rstrip())

    def doubt(self, doubt: str) -> None:
        """Add a warning."""
        self.doubts.append(doubt.rstrip())

    def add(self, text: str, *, is_warning: bool) -> None:
        """Add a warning or a fact."""
        (self.doubts if is_warning else self.facts).append(text.rstrip())

    def copy(self) -> Findings:
        return Findings(list(self.facts), list(self.doubts))

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Attach the warnings so far to any `LoaderError` in the block, since they often explain it."""
        try:
            yield
        except LoaderError as error:
            for doubt in self.doubts:
                error.add_note(doubt)
            raise

    def warn(self) -> None:
        """Log all warnings."""
        for doubt in self.doubts:
            logging.getLogger("veles_lite").warning("%s", doubt)


def sample_of(who: str, index: int) -> str:
    """Return "sample 3 of ..." for a message. `who` is a file's name, or a phrase such as "The input"."""
    return f"sample {index} of {who.replace('The ', 'the ', 1) if who.startswith('The ') else who}"
