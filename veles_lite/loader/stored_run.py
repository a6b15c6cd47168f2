"""Tells the loaders how a run that is being resumed read and split its data, so that they do the same.

The loaders are built by the user's workflow file, so this goes through a context variable, not an argument.
"""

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
    """How the run that is being resumed read and split its data."""

    reader: Format
    targets: str
    #: The sizes of the test, validation and training set, after the split.
    class_lengths: list[int]
    class_names: list[str] | None
    #: The result of `Split.set_of_each_sample`, and the settings of that split. A snapshot may lack both.
    sets: np.ndarray | None = None
    split_settings: str | None = None
    #: The short hashes of all samples that the net was trained on, and a hash of how they were read.
    trained: np.ndarray | None = None
    read_as: str | None = None
    #: For a snapshot without `sets`: whether its random split kept duplicates on one side.
    copies_together: bool = False


_current = contextvars.ContextVar[StoredRun | None]("stored_run", default=None)


def stored_run() -> StoredRun | None:
    """Return the run that is being resumed, or None outside a `resuming` block."""
    return _current.get()


@contextlib.contextmanager
def resuming(run: StoredRun | None) -> Iterator[None]:
    """Make `run` the stored run within the block.

    The block should include the workflow file, which may call `describe` before it builds a loader.
    """
    token = _current.set(run)
    try:
        yield
    finally:
        _current.reset(token)
