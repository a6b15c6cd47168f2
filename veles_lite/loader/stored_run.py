"""What a stored run knew of its data, which holds for every loader that is opened while the run resumes."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np

    from veles_lite.loader.formats.base import Format


@dataclasses.dataclass(frozen=True)
class StoredRun:
    reader: Format
    targets: str
    #: Of the test, validation and training set, after the split.
    class_lengths: list[int]
    class_names: list[str] | None
    #: The set of each sample, or -1 for none, and the settings that split them so. Older runs lack both.
    sets: np.ndarray | None = None
    split_settings: str | None = None
    #: The short digests of all samples that the net has been trained on, and how those were read.
    trained: np.ndarray | None = None
    read_as: str | None = None
    #: Whether an older run kept copies on one side of its split, which was at random.
    copies_together: bool = False


_current = contextvars.ContextVar[StoredRun | None]("stored_run", default=None)


def stored_run() -> StoredRun | None:
    return _current.get()


@contextlib.contextmanager
def resuming(run: StoredRun | None) -> Iterator[None]:
    """A workflow file may describe its data before it builds a loader, so this surrounds both."""
    token = _current.set(run)
    try:
        yield
    finally:
        _current.reset(token)
