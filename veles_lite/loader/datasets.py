"""Data sets on their own: finding out what one holds, and packing it."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from veles_lite.error import LoaderError
from veles_lite.loader._labels import are_whole, as_labels
from veles_lite.loader._operation import call_checked
from veles_lite.loader._settings import whole_number
from veles_lite.loader._sources import open_dataset
from veles_lite.loader._sources.dataset import Dataset
from veles_lite.loader._sources.options import Options
from veles_lite.loader._sources.packs import claim_destination, write_pack

__all__ = ["Summary", "describe", "pack"]

#: A table's whole numbers are taken for classes if there are at most this many different ones.
_MOST_GUESSED_CLASSES = 30


@dataclasses.dataclass(frozen=True)
class Summary:
    """What a data set holds."""

    #: ``"images"``, ``"table"`` or ``"arrays"``; for a pack, that of its source.
    kind: str
    sample_shape: tuple[int, ...]
    #: Test, validation and training samples, before any are held out for validation.
    class_lengths: tuple[int, ...]
    #: The loader's ``targets`` that suit the data.
    targets: str
    #: What was left out or looks odd, in sentences.
    notes: tuple[str, ...]


def describe(data_path: str | os.PathLike[str] | None, **options: Any) -> Summary:
    """Look at a data set without decoding it. `options` are the ``"file"`` loader's reading settings."""
    return _summary(open_dataset(data_path, call_checked(Options, "describe", options)))


def pack(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    threads: int | None = None,
    progress: Callable[[int, int], None] | None = None,
    **options: Any,
) -> Summary:
    """Decode `source` once into the new folder `destination`. `progress` gets samples done and in all."""
    threads = None if threads is None else whole_number("threads", threads, 1)
    folder, done = Path(destination).expanduser(), 0

    def advance(count: int) -> None:
        nonlocal done
        done += count
        if progress is not None:
            progress(done, len(dataset.samples))

    try:
        claim_destination(folder)
        dataset = open_dataset(source, call_checked(Options, "pack", options))
        if not dataset.class_lengths[-1]:
            raise LoaderError(f"{source} has no training samples.")
        write_pack(dataset, folder, threads, advance)
    except OSError as error:
        raise LoaderError(f"The pack {folder} cannot be written: {error.strerror or error}.") from None
    return _summary(dataset)


def _summary(dataset: Dataset) -> Summary:
    shape, lengths = dataset.samples.shape[1:], tuple(dataset.class_lengths)
    return Summary(dataset.reader["kind"], shape, lengths, _suitable_targets(dataset), tuple(dataset.notes))


def _suitable_targets(dataset: Dataset) -> str:
    answers = dataset.answers
    if answers is None:
        return "input"
    if dataset.label_names or answers.dtype.kind not in "uif":
        return "labels"
    if not are_whole(answers):
        return "values"
    try:
        classes = len(np.unique(as_labels(answers)))
    except LoaderError:  # Several numbers for each sample.
        return "values"
    is_typed = answers.dtype.kind != "f" or answers.ndim > 1
    return (
        "labels"
        if 2 * classes <= len(answers) and (is_typed or classes <= _MOST_GUESSED_CLASSES)
        else "values"
    )
