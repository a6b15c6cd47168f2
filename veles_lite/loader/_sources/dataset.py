"""What every source gives: numbered samples, their answers, and how they divide into classes."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from veles_lite.error import LoaderError

PARTS = ("test", "valid", "train")
#: The most values in one sample, and the most samples.
MOST_SAMPLE_VALUES = 1 << 28
MOST_SAMPLES = 2**31 - 1
_CHUNK_BYTES = 1 << 22
_PART_NAMES = {"training": "train", "testing": "test", "val": "valid", "validation": "valid", "dev": "valid"}
_LITTER = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN")


class Samples:
    """Samples of one shape and type, read by number from any thread."""

    shape: tuple[int, ...]
    dtype: np.dtype
    #: Whether neighbouring samples are quicker to read than scattered ones.
    on_disk = False
    #: Whether to stream even what would fit the device.
    prefers_streaming = False
    #: The whole of a file, where that holds just these samples.
    mapping: np.memmap | None = None
    #: Whether reading is so slow that all samples are decoded once, before training.
    is_encoded = False
    #: The most samples that make one piece of work for a thread.
    chunk = MOST_SAMPLES

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def sample_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def read(self, indices: np.ndarray, out: np.ndarray) -> None:
        raise NotImplementedError


class ArraySamples(Samples):
    """The rows of several arrays, numbered through without joining them."""

    def __init__(self, parts: Sequence[Any]) -> None:
        self._parts = [np.asarray(part) if isinstance(part, np.ndarray | list) else part for part in parts]
        self._ends = np.cumsum([part.shape[0] for part in self._parts])
        self.shape = (int(self._ends[-1]), *self._parts[0].shape[1:])
        self.dtype = np.result_type(*(part.dtype for part in self._parts))
        self.on_disk = any(isinstance(part, np.memmap) for part in parts)
        self.prefers_streaming = not all(isinstance(part, np.ndarray) for part in self._parts)

    def read(self, indices: np.ndarray, out: np.ndarray) -> None:
        if not len(indices):
            return
        first, last = np.searchsorted(self._ends, (indices.min(), indices.max()), "right")
        for part, end in zip(self._parts[first : last + 1], self._ends[first : last + 1], strict=True):
            rows = indices - (end - part.shape[0])
            if first != last:
                mine = (rows >= 0) & (rows < part.shape[0])
                out[mine] = part[rows[mine]]
            elif isinstance(part, np.ndarray) and part.flags.c_contiguous and part.dtype == out.dtype:
                np.take(part, rows, 0, out, "clip")  # Any other mode would go through a temporary.
            else:
                out[...] = part[rows]


@dataclasses.dataclass
class Dataset:
    """Samples in the order TEST, VALID, TRAIN."""

    samples: Samples
    class_lengths: list[int]
    #: A label or target for each sample, if the source has any.
    answers: np.ndarray | None
    description: str
    #: The names of the labels 0, 1, ..., where the source has numbered them.
    label_names: list[str] | None = None
    #: What it takes to read further inputs alike, as plain values: a ``"kind"`` and its settings.
    reader: dict[str, Any] = dataclasses.field(default_factory=lambda: {"kind": "arrays"})
    #: What was left out or looks odd, for the user.
    notes: list[str] = dataclasses.field(default_factory=list)
    #: Files that were left out on request.
    skipped: list[str] = dataclasses.field(default_factory=list)


def visible(folder: str | Path) -> list[os.DirEntry[str]]:
    """What a folder holds, sorted, without what operating systems and editors leave there."""
    with os.scandir(folder) as entries:
        kept = [entry for entry in entries if not entry.name.startswith((".", *_LITTER))]
    return sorted(kept, key=lambda entry: entry.name)


def by_part(names: Mapping[Path, str]) -> dict[str, Path]:
    """The paths whose names mean "train", "valid" or "test"."""
    parts: dict[str, Path] = {}
    for path, name in names.items():
        part = _PART_NAMES.get(name.lower(), name.lower())
        if part in PARTS and parts.setdefault(part, path) != path:
            raise LoaderError(f"{parts[part]} and {path} are both for the same purpose. Keep one.")
    return parts


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def read_all(
    samples: Samples,
    out: np.ndarray,
    threads: int | None = None,
    advance: Callable[[int], None] | None = None,
) -> np.ndarray:
    """Copy all samples into `out`, in parallel. `advance` hears how many each finished piece held."""
    step = max(1, min(samples.chunk, _CHUNK_BYTES // samples.sample_bytes))

    def read(start: int) -> int:
        end = min(start + step, len(samples))
        with np.errstate(over="ignore"):  # What becomes infinite is refused later, by name.
            samples.read(np.arange(start, end), out[start:end])
        return end - start

    pool = ThreadPoolExecutor(threads or usable_cores())
    try:
        for count in pool.map(read, range(0, len(samples), step)):
            if advance is not None:
                advance(count)
    finally:
        pool.shutdown(cancel_futures=True)
    return out


def refuse_non_finite(samples: Samples, dtype: np.dtype, who: str) -> None:
    """Raise `LoaderError` for the first sample that holds NaN, or a number beyond `dtype`."""
    if samples.dtype.kind != "f" or samples.prefers_streaming:
        return
    step = max(1, _CHUNK_BYTES // samples.sample_bytes)
    chunk = np.empty((min(step, len(samples)), *samples.shape[1:]), dtype)
    for start in range(0, len(samples), step):
        rows = chunk[: len(samples) - start]
        with np.errstate(over="ignore"):
            samples.read(np.arange(start, start + len(rows)), rows)
        if not (finite := np.isfinite(rows).reshape(len(rows), -1).all(1)).all():
            raise LoaderError(f"{who}: sample {start + finite.argmin()} is not all finite {dtype} numbers.")
