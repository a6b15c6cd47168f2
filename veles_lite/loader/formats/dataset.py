"""What every source gives: numbered samples, their answers, and how they divide into classes."""

from __future__ import annotations

import dataclasses
import math
import mmap
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from veles_lite.error import LoaderError
from veles_lite.loader.findings import Findings
from veles_lite.loader.formats.base import Format

PARTS = ("test", "valid", "train")
PART_TITLES = {"test": "testing", "valid": "validation", "train": "training"}
#: The most values in one sample, and the most samples.
MOST_SAMPLE_VALUES = 1 << 28
MOST_SAMPLES = 2**31 - 1
_CHUNK_BYTES = 1 << 22


class Samples:
    """Samples of one shape and type, read by number from any thread."""

    shape: tuple[int, ...]
    dtype: np.dtype
    #: Whether neighbouring samples are quicker to read than scattered ones.
    on_disk = False
    #: Whether to stream even what would fit the device.
    prefers_streaming = False
    #: The `digests_of` all samples, if the source has worked them out.
    digests: np.ndarray | None = None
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
        mapped = (part for part in parts if isinstance(part, np.memmap) and part.filename)
        self._files = [
            (part.filename, mapping, mapping.size()) for part in mapped if (mapping := _mapping_of(part))
        ]

    def read(self, indices: np.ndarray, out: np.ndarray) -> None:
        for file, mapping, size in self._files:  # Reading beyond a file's end would kill the process.
            if mapping.size() < size:
                raise LoaderError(f"{file} was cut short while it was in use.")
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


def _mapping_of(array: Any) -> mmap.mmap | None:
    while isinstance(array, np.ndarray):
        array = array.base
    return array if isinstance(array, mmap.mmap) else None


@dataclasses.dataclass
class Dataset:
    """What a format read for training. The samples are in the order test, validation, training."""

    #: An array will do.
    samples: Samples
    #: A label or target for each sample, if the data has any.
    answers: np.ndarray | None
    #: The record that reads further inputs alike.
    reader: Format
    #: How many samples each of the three sets has. By default all are for training.
    class_lengths: list[int] = dataclasses.field(default_factory=list)
    #: The names of the labels 0, 1, ..., where the format has numbered them; or of its yes/no columns.
    label_names: list[str] | None = None
    #: The task's name, where the format knows what kind of targets these are.
    targets: str | None = None
    #: By default the path.
    description: str = ""
    findings: Findings = dataclasses.field(default_factory=Findings)
    #: Files that were left out on request.
    skipped: list[str] = dataclasses.field(default_factory=list)
    #: Where the answers come from, such as "the column 'price'".
    answer_source: str = ""
    #: What the user calls a sample, by its number.
    name_of: Callable[[int], str] = "sample {}".format
    #: How much each sample counts in the loss, if not all alike.
    weights: np.ndarray | None = None
    #: Those of sequences, where the source has measured them.
    lengths: np.ndarray | None = None
    #: Equal for the samples that validation must keep together; -1 for a sample in no group.
    groups: np.ndarray | None = None
    #: When each sample was taken, by the name of each column that tells; NaN where it is not known.
    times: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    #: Where reading learns from the data, as a table's medians: gives the samples and their reader anew,
    #: having learnt from the samples of these numbers alone.
    refit: Callable[[np.ndarray], tuple[Samples, Format]] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.samples, Samples):
            self.samples = ArraySamples([self.samples])
        self.answers = None if self.answers is None else np.asarray(self.answers)
        self.class_lengths = list(self.class_lengths) or [0, 0, len(self.samples)]


@dataclasses.dataclass
class RowNames:
    """Names a sample by the file or array that it is from, and by its row there."""

    parts: list[tuple[str, np.ndarray | range]]
    form: str = "{who}, row {row}"

    def __call__(self, index: int) -> str:
        for who, rows in self.parts:
            if index < len(rows):
                return self.form.format(who=who, row=rows[index])
            index -= len(rows)
        raise IndexError(index)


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


def chunks_of(samples: Samples, dtype: np.dtype) -> Iterator[tuple[int, np.ndarray]]:
    """All samples as `dtype`, a few megabytes at a time, with the number of the first."""
    step = max(1, _CHUNK_BYTES // samples.sample_bytes)
    chunk = np.empty((min(step, len(samples)), *samples.shape[1:]), dtype)
    for start in range(0, len(samples), step):
        rows = chunk[: len(samples) - start]
        with np.errstate(over="ignore"):
            samples.read(np.arange(start, start + len(rows)), rows)
        yield start, rows


def spaced_rows(samples: Samples, indices: np.ndarray) -> np.ndarray:
    """As many of these samples, evenly spaced, as make a few megabytes."""
    some = indices[:: len(indices) * samples.sample_bytes // _CHUNK_BYTES + 1]
    samples.read(some, rows := np.empty((len(some), *samples.shape[1:]), samples.dtype))
    return rows


def refuse_non_finite(samples: Samples, dtype: np.dtype, who: str, is_padded: bool = False) -> None:
    """Raise `LoaderError` for the first sample with a number beyond `dtype`, or with NaN unless it pads."""
    if samples.dtype.kind != "f" or samples.prefers_streaming:
        return
    for start, rows in chunks_of(samples, dtype):
        is_allowed = ~np.isinf(rows) if is_padded else np.isfinite(rows)
        if not (finite := is_allowed.reshape(len(rows), -1).all(1)).all():
            raise LoaderError(f"{who}: sample {start + finite.argmin()} is not all finite {dtype} numbers.")
