"""`Dataset`, which a format returns for training, and `Samples`, which gives random access to its samples.

In the formats, a *part* is one of the three sets, and a sample's *answer* is its label or its target.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import itertools
import math
import mmap
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from veles_lite.error import LoaderError
from veles_lite.loader.findings import Findings
from veles_lite.loader.formats.base import Format

#: The names of the sets in files and arrays, indexed by TEST, VALID and TRAIN.
PARTS = ("test", "valid", "train")
PART_TITLES = {"test": "testing", "valid": "validation", "train": "training"}
#: The limits for the number of values in one sample, and for the number of samples.
MAX_SAMPLE_VALUES = 1 << 28
MAX_SAMPLES = 2**31 - 1
#: A pass over all samples reads about this many bytes at a time.
_CHUNK_BYTES = 1 << 22


class Samples:
    """Samples of one shape and type, which any thread can read by index. ``shape[0]`` counts them."""

    shape: tuple[int, ...]
    dtype: np.dtype
    #: Whether the samples are in a file, so that neighbours are quicker to read than scattered ones.
    on_disk = False
    #: Whether to stream the samples even if they would fit on the device.
    prefers_streaming = False
    #: The result of `digests_of`, if it has been computed already.
    digests: np.ndarray | None = None
    #: Whether reading is so slow that all samples are decoded once, before training.
    is_encoded = False
    #: The most samples that a thread reads at a time.
    chunk = MAX_SAMPLES

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def sample_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def read(self, indices: np.ndarray, out: np.ndarray) -> None:
        """Copy the samples at `indices` into `out`."""
        raise NotImplementedError


class ArraySamples(Samples):
    """The rows of several arrays, indexed as if they were concatenated, but without a copy."""

    def __init__(self, parts: Sequence[Any]) -> None:
        self._parts = [np.asarray(part) if isinstance(part, np.ndarray | list) else part for part in parts]
        self._ends = np.cumsum([part.shape[0] for part in self._parts])
        self.shape = (int(self._ends[-1]), *self._parts[0].shape[1:])
        self.dtype = np.result_type(*(part.dtype for part in self._parts))
        self.on_disk = any(isinstance(part, np.memmap) for part in parts)
        self.prefers_streaming = not all(isinstance(part, np.ndarray) for part in self._parts)
        mapped = (part for part in parts if isinstance(part, np.memmap) and part.filename)
        #: The name, the memory map and the original size of each mapped file.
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
                is_in_part = (rows >= 0) & (rows < part.shape[0])
                out[is_in_part] = part[rows[is_in_part]]
            elif isinstance(part, np.ndarray) and part.flags.c_contiguous and part.dtype == out.dtype:
                np.take(part, rows, 0, out, "clip")  # Any other mode would go through a temporary.
            else:
                out[...] = part[rows]


def _mapping_of(array: object) -> mmap.mmap | None:
    """Return the memory map that holds the data of `array`, if there is one."""
    while isinstance(array, np.ndarray):
        array = array.base
    return array if isinstance(array, mmap.mmap) else None


@dataclasses.dataclass
class Dataset:
    """What a format read for training. The samples are in the order test, validation, training."""

    #: The samples of all three sets. A plain array is accepted too.
    samples: Samples
    #: The label or target of each sample, or None if the data has none. These are the true answers, whereas
    #: the `answers` that a `Task` scores are the net's.
    answers: np.ndarray | None
    #: The reader that will read the inputs of prediction in the same way.
    reader: Format
    #: The numbers of test, validation and training samples. By default all are for training.
    class_lengths: list[int] = dataclasses.field(default_factory=list)
    #: The names of the classes, if `answers` are their numbers; or the names of the yes/no columns.
    label_names: list[str] | None = None
    #: The name of the task, such as "labels" or "values", if the format knows it.
    targets: str | None = None
    #: What messages call the data. By default it is the path.
    description: str = ""
    findings: Findings = dataclasses.field(default_factory=Findings)
    #: The unreadable files that ``skip_corrupt`` left out.
    skipped: list[str] = dataclasses.field(default_factory=list)
    #: Where the answers come from, such as "the column 'price'".
    answer_source: str = ""
    #: Returns what messages call the sample with a given index, such as its file name.
    name_of: Callable[[int], str] = "sample {}".format
    #: The weight of each sample in the loss, or None if all count equally.
    weights: np.ndarray | None = None
    #: The length of each sequence, if the samples are sequences.
    lengths: np.ndarray | None = None
    #: A group number for each sample, or -1 for none. The split keeps each group on one side.
    groups: np.ndarray | None = None
    #: For each date column, when each sample was taken, in days since 1970. Unknown times are NaN.
    times: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    #: For a format that fits something to the data, such as a table's medians. Called with the indices of the
    #: training samples, it fits to those alone, and returns all samples and the reader again.
    refit: Callable[[np.ndarray], tuple[Samples, Format]] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.samples, Samples):
            self.samples = ArraySamples([self.samples])
        self.answers = None if self.answers is None else np.asarray(self.answers)
        self.class_lengths = list(self.class_lengths) or [0, 0, len(self.samples)]


@dataclasses.dataclass
class RowNames:
    """A `Dataset.name_of` that names a sample by its file or array and its row."""

    #: For each set, the name of its file or array, and the row number of each of its samples.
    parts: list[tuple[str, np.ndarray | range]]
    #: The template of a name.
    form: str = "{who}, row {row}"

    def __call__(self, index: int) -> str:
        for who, rows in self.parts:
            if index < len(rows):
                return self.form.format(who=who, row=rows[index])
            index -= len(rows)
        raise IndexError(index)


def usable_cores() -> int:
    """Return the number of cores on which this process may run."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def read_all(
    samples: Samples,
    out: np.ndarray,
    threads: int | None = None,
    advance: Callable[[int], None] | None = None,
) -> np.ndarray:
    """Copy all samples into `out` in parallel. `advance` is called with the size of each finished chunk."""
    with thread_pool(threads) as pool:
        for count in _start_reading(samples, out, pool):
            if advance is not None:
                advance(count)
    return out


def read_ahead(parts: Iterable[Samples]) -> Iterator[np.ndarray]:
    """Yield each of `parts` as an array. Threads read the next one while the caller works."""
    with thread_pool() as pool:

        def start(samples: Samples) -> tuple[np.ndarray, Iterator[int]]:
            out = np.empty(samples.shape, samples.dtype)
            return out, _start_reading(samples, out, pool)

        # Taking a pair starts its second part.
        for (out, counts), _ in itertools.pairwise(itertools.chain(map(start, parts), [(None, ())])):
            sum(counts)  # This waits for the threads, and raises their errors.
            yield cast(np.ndarray, out)


@contextlib.contextmanager
def thread_pool(threads: int | None = None) -> Iterator[ThreadPoolExecutor]:
    """Yield a pool, by default with a thread for each core. Work that has not begun ends with the block."""
    pool = ThreadPoolExecutor(threads or usable_cores())
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def _start_reading(samples: Samples, out: np.ndarray, pool: ThreadPoolExecutor) -> Iterator[int]:
    """Have `pool` copy all samples into `out`. The result waits for each chunk, and gives its size."""
    step = max(1, min(samples.chunk, _CHUNK_BYTES // samples.sample_bytes))

    def read(start: int) -> int:
        end = min(start + step, len(samples))
        with np.errstate(over="ignore"):  # A later check names any sample that overflowed.
            samples.read(np.arange(start, end), out[start:end])
        return end - start

    return pool.map(read, range(0, len(samples), step))


def chunks_of(samples: Samples, dtype: np.dtype) -> Iterator[tuple[int, np.ndarray]]:
    """Yield all samples as `dtype`, a few megabytes at a time, as (first index, chunk)."""
    step = max(1, _CHUNK_BYTES // samples.sample_bytes)
    chunk = np.empty((min(step, len(samples)), *samples.shape[1:]), dtype)
    for start in range(0, len(samples), step):
        rows = chunk[: len(samples) - start]
        with np.errstate(over="ignore"):
            samples.read(np.arange(start, start + len(rows)), rows)
        yield start, rows


def spaced_rows(samples: Samples, indices: np.ndarray) -> np.ndarray:
    """Return an evenly spaced subset of the samples at `indices`, of a few megabytes at most."""
    chosen = indices[:: len(indices) * samples.sample_bytes // _CHUNK_BYTES + 1]
    rows = np.empty((len(chosen), *samples.shape[1:]), samples.dtype)
    samples.read(chosen, rows)
    return rows


def refuse_non_finite(samples: Samples, dtype: np.dtype, who: str, is_padded: bool = False) -> None:
    """Raise `LoaderError` for the first sample that is not finite in `dtype`.

    If `is_padded`, NaN is allowed. Samples that prefer streaming are not checked, since that would be slow.
    """
    if samples.dtype.kind != "f" or samples.prefers_streaming:
        return
    for start, rows in chunks_of(samples, dtype):
        is_allowed = ~np.isinf(rows) if is_padded else np.isfinite(rows)
        if not (finite := is_allowed.reshape(len(rows), -1).all(1)).all():
            raise LoaderError(f"{who}: sample {start + finite.argmin()} is not all finite {dtype} numbers.")


def digests_of(samples: Samples) -> np.ndarray:
    """Return a 64-bit hash of each sample's bytes. Equal hashes mean duplicate samples."""
    digests = np.empty(len(samples), "<u8")
    for start, chunk in chunks_of(samples, samples.dtype.newbyteorder("<")):
        rows = chunk.reshape(len(chunk), -1).view(np.uint8)
        joined = b"".join([hashlib.sha1(row.data, usedforsecurity=False).digest()[:8] for row in rows])
        digests[start : start + len(chunk)] = np.frombuffer(joined, "<u8")
    return digests


def fingerprint(*arrays: ArrayLike | None) -> str:
    """Return one hash of all the arrays that are not None, as 32 hexadecimal digits."""
    digest = hashlib.sha256()
    for array in (np.asarray(array) for array in arrays if array is not None):
        digest.update(
            np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1).view(np.uint8).data
        )
    return digest.hexdigest()[:32]
