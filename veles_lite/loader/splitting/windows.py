"""Finds samples that are overlapping windows of longer recordings, in whatever order they come.

Each step is hashed. A window follows another if its first steps occur within that one, and the rest agrees.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from veles_lite.loader.formats.dataset import Samples, chunks_of

#: The first `_PROBED_STEPS` values are probed, and all data is searched only if they overlap. Data with more
#: than `_MAX_STEPS` steps is never searched.
_PROBED_STEPS, _MAX_STEPS = 1 << 19, 1 << 27
_CHUNK_STEPS = 1 << 20
#: The hash of a padding step. All other hashes are odd.
_PADDING = np.uint64(0)
#: An odd multiplier that spreads bits well: 2**64 divided by the golden ratio.
_MIX = np.uint64(0x9E3779B97F4A7C15)


class Windows(NamedTuple):
    """Holds each sample's recording, and the steps of that recording at which it starts and ends."""

    recordings: np.ndarray
    starts: np.ndarray
    ends: np.ndarray

    def end_before(self, samples: np.ndarray, others: np.ndarray) -> np.ndarray:
        """Return a mask of the `samples` that end before any of the `others` in their recording starts."""
        np.minimum.at(
            first := np.full(len(self.starts), np.inf), self.recordings[others], self.starts[others]
        )
        return self.ends[samples] <= first[self.recordings[samples]]

    def progress(self) -> np.ndarray:
        """Return how far into its recording each window starts, from 0 to 1."""
        np.maximum.at(last := np.ones(len(self.starts)), self.recordings, self.starts)
        return self.starts / last[self.recordings]


def find_windows(samples: Samples, step_axis: int, count: int) -> Windows | None:
    """Return where each sample lies in its recording, or None if the samples do not overlap.

    The last `count` samples are the training set.
    """
    steps = samples.shape[1 + step_axis]
    if len(samples) * steps > _MAX_STEPS:
        return None
    first = len(samples) - count
    probed = np.arange(first, first + min(count, max(64, _PROBED_STEPS // math.prod(samples.shape[1:]))))
    samples.read(probed, rows := np.empty((len(probed), *samples.shape[1:]), samples.dtype))
    hashes = _step_hashes(rows, step_axis)
    span = _significant_span(hashes, len(samples))
    if span >= steps or np.count_nonzero(_predecessors(hashes, span)[1]) < 2:
        return None
    hashes = np.concatenate([_step_hashes(rows, step_axis) for _, rows in chunks_of(samples, samples.dtype)])
    before, starts = _predecessors(hashes, span)
    for _ in range(len(samples).bit_length()):  # Each round doubles how far back the links reach.
        before, starts = before[before], starts + starts[before]
    # A periodic signal links in a circle, and has no first window.
    return Windows(before, starts, starts + (hashes != _PADDING).sum(1)) if not starts[before].any() else None


def _step_hashes(rows: np.ndarray, step_axis: int) -> np.ndarray:
    """Return a 64-bit hash of each step of each sample."""
    values = np.moveaxis(rows, 1 + step_axis, 1).astype(np.float64, order="C")
    values = values.reshape(*values.shape[:2], -1)
    bits = values.view(np.uint64)
    bits = (bits ^ (bits >> np.uint64(32))) * _MIX
    hashes = (bits ^ (bits >> np.uint64(29))) @ np.cumprod(np.full(bits.shape[2], _MIX))
    return np.where(np.isnan(values[..., 0]), _PADDING, hashes | np.uint64(1))


def _significant_span(hashes: np.ndarray, count: int) -> int:
    """Return how many consecutive steps must agree, so that only one data set in 1,000 has a chance match."""
    changed = hashes[:, 1:][(hashes[:, 1:] != hashes[:, :-1]) & (hashes[:, 1:] != _PADDING)]
    counts = np.unique_counts(changed[:: len(changed) // 50_000 + 1]).counts
    bits = -math.log2(np.square(counts / counts.sum()).sum()) if len(counts) > 1 else 1e-9
    return max(2, math.ceil(math.log2(1000 * count * count * hashes.shape[1]) / bits))


def _predecessors(hashes: np.ndarray, span: int) -> tuple[np.ndarray, np.ndarray]:
    """Return for each window the nearest one that starts before it, and how many steps earlier that starts.

    A window without a predecessor gets itself and 0. `span` is the number of steps that are compared first.
    """
    count, steps = hashes.shape
    openings, kinds = np.unique_inverse(_span_hashes(hashes[:, :span], span)[:, 0])
    nearest, rows = np.full(len(openings), steps * count), max(1, _CHUNK_STEPS // steps)
    for start in range(0, count, rows):
        later = _span_hashes(hashes[start : start + rows, 1:], span)
        indices = np.searchsorted(openings, later).clip(max=len(openings) - 1)
        windows, offsets = np.nonzero(openings[indices] == later)
        np.minimum.at(nearest, indices[windows, offsets], (offsets + 1) * count + start + windows)
    offsets, before = np.divmod(nearest[kinds], count)
    # A window that starts nearly constant would match many others.
    is_telling = 2 * (hashes[:, 1:span] != hashes[:, : span - 1]).sum(1) >= span
    offsets[(offsets == steps) | ~is_telling | (hashes[:, span - 1] == _PADDING)] = 0
    for offset in np.unique(offsets[offsets > 0]).tolist():
        own = np.flatnonzero(offsets == offset)
        ends, beginnings = hashes[before[own], offset:], hashes[own, : steps - offset]
        agree = (ends == beginnings) | (ends == _PADDING) | (beginnings == _PADDING)
        offsets[own[~agree.all(1)]] = 0
    return np.where(offsets > 0, before, np.arange(count)), offsets


def _span_hashes(hashes: np.ndarray, span: int) -> np.ndarray:
    """Return a hash of every run of `span` consecutive steps."""
    total = np.zeros((len(hashes), width := hashes.shape[1] - span + 1), np.uint64)
    for step in range(span):
        total *= _MIX
        total += hashes[:, step : step + width]
    return total
