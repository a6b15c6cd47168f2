"""What a reader decided and what it doubts, in sentences for the user."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from collections.abc import Iterator

from veles_lite.error import LoaderError


@dataclasses.dataclass
class Findings:
    """A run opens with the `facts`. Each of the `doubts` is a warning, so clean data has none.

    A doubt that would change what is learned is not kept here, but raised, with the setting that ends it.
    A sentence may end with advice that is empty, because the caller could not follow it.
    """

    facts: list[str] = dataclasses.field(default_factory=list)
    doubts: list[str] = dataclasses.field(default_factory=list)

    def say(self, fact: str) -> None:
        self.facts.append(fact.rstrip())

    def doubt(self, doubt: str) -> None:
        self.doubts.append(doubt.rstrip())

    def copy(self) -> Findings:
        return Findings(list(self.facts), list(self.doubts))

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Add the doubts so far to an error, which they may well have caused."""
        try:
            yield
        except LoaderError as error:
            for doubt in self.doubts:
                error.add_note(doubt)
            raise

    def warn(self) -> None:
        for doubt in self.doubts:
            logging.getLogger("veles_lite").warning("%s", doubt)


def sample_of(who: str, index: int) -> str:
    """`who` is a file, or opens a sentence, as "The input" does."""
    return f"sample {index} of {who.replace('The ', 'the ', 1) if who.startswith('The ') else who}"
