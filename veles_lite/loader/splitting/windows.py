"""Finds samples that are overlapping windows of longer recordings, in whatever order they come.

Overlapping windows on both sides of a split would inflate the score. To find them, each time step is hashed.
A window follows another if its first few steps occur within that one, and the rest of the overlap agrees too.
Following these links back gives each window's recording, which is numbered by its first window.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from veles_lite.loader.formats.dataset import Samples, chunks_of

#: All data is searched only if the first training samples, with about this many values, overlap.
_PROBED_VALUES = 1 << 19
#: Data with more steps than this is not searched.
_MAX_STEPS = 1 << 27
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
        first = np.full(len(self.starts), np.inf)
        np.minimum.at(first, self.recordings[others], self.starts[others])
        return self.ends[samples] <= first[self.recordings[samples]]

    def progress(self) -> np.ndarray:
        """Return how far into its recording each window starts, from 0 to 1."""
        last = np.ones(len(self.starts))
        np.maximum.at(last, self.recordings, self.starts)
        return self.starts / last[self.recordings]


def find_windows(samples: Samples, step_axis: int, count: int) -> Windows | None:
    """Return where each sample lies in its recording, or None if the samples do not overlap.

    The last `count` samples are the training set.
    """
    steps = samples.shape[1 + step_axis]
    if len(samples) * steps > _MAX_STEPS:
        return None
    first = len(samples) - count
    probed = np.arange(first, first + min(count, max(64, _PROBED_VALUES // math.prod(samples.shape[1:]))))
    rows = np.empty((len(probed), *samples.shape[1:]), samples.dtype)
    samples.read(probed, rows)
    hashes = _step_hashes(rows, step_axis)
    span = _significant_span(hashes, len(samples))
    if span >= steps:
        return None
    _, offsets = _predecessors(hashes, span)
    if np.count_nonzero(offsets) < 2:
        return None
    hashes = np.concatenate([_step_hashes(rows, step_axis) for _, rows in chunks_of(samples, samples.dtype)])
    predecessors, starts = _predecessors(hashes, span)
    for _ in range(len(samples).bit_length()):  # Each round doubles how far back the links reach.
        predecessors, starts = predecessors[predecessors], starts + starts[predecessors]
    if starts[predecessors].any():  # A periodic signal links in a circle, and has no first window.
        return None
    return Windows(recordings=predecessors, starts=starts, ends=starts + (hashes != _PADDING).sum(1))


def _step_hashes(rows: np.ndarray, step_axis: int) -> np.ndarray:
    """Return a 64-bit hash of each step of each sample."""
    values = np.moveaxis(rows, 1 + step_axis, 1).astype(np.float64, order="C")
    values = values.reshape(*values.shape[:2], -1)
    bits = values.view(np.uint64)
    # Each value's bits are scrambled, and the channels are then summed, weighted by powers of `_MIX`.
    bits = (bits ^ (bits >> np.uint64(32))) * _MIX
    hashes = (bits ^ (bits >> np.uint64(29))) @ np.cumprod(np.full(bits.shape[2], _MIX))
    return np.where(np.isnan(values[..., 0]), _PADDING, hashes | np.uint64(1))


def _significant_span(hashes: np.ndarray, count: int) -> int:
    """Return how many consecutive steps must agree, so that only one data set in 1,000 has a chance match."""
    # `bits` estimates the information in one step, from the chance that two random steps are equal. Repeats
    # of the previous step are left out. Every step of every window is compared with every window's start.
    changed = hashes[:, 1:][(hashes[:, 1:] != hashes[:, :-1]) & (hashes[:, 1:] != _PADDING)]
    counts = np.unique_counts(changed[:: len(changed) // 50_000 + 1]).counts
    bits = -math.log2(np.square(counts / counts.sum()).sum()) if len(counts) > 1 else 1e-9
    return max(2, math.ceil(math.log2(1000 * count * count * hashes.shape[1]) / bits))


def _predecessors(hashes: np.ndarray, span: int) -> tuple[np.ndarray, np.ndarray]:
    """Return for each window the nearest one that starts before it, and how many steps earlier that starts.

    A window without a predecessor gets itself and 0. `span` is the number of steps that are compared first.
    """
    count, steps = hashes.shape
    prefixes, prefix_of_window = np.unique_inverse(_span_hashes(hashes[:, :span], span)[:, 0])
    # For each distinct prefix, `nearest` encodes the window in which it occurs earliest as the single number
    # offset * count + window, so that a minimum finds it. The offset `steps` means that there is none.
    nearest, rows = np.full(len(prefixes), steps * count), max(1, _CHUNK_STEPS // steps)
    for start in range(0, count, rows):
        later = _span_hashes(hashes[start : start + rows, 1:], span)
        indices = np.searchsorted(prefixes, later).clip(max=len(prefixes) - 1)
        windows, offsets = np.nonzero(prefixes[indices] == later)
        np.minimum.at(nearest, indices[windows, offsets], (offsets + 1) * count + start + windows)
    offsets, predecessors = np.divmod(nearest[prefix_of_window], count)
    # A window that starts nearly constant would match many others.
    is_distinctive = 2 * (hashes[:, 1:span] != hashes[:, : span - 1]).sum(1) >= span
    offsets[(offsets == steps) | ~is_distinctive | (hashes[:, span - 1] == _PADDING)] = 0
    # Only the prefixes have been compared so far. Now the whole overlap must agree.
    for offset in np.unique(offsets[offsets > 0]).tolist():
        shifted = np.flatnonzero(offsets == offset)
        ends, beginnings = hashes[predecessors[shifted], offset:], hashes[shifted, : steps - offset]
        agree = (ends == beginnings) | (ends == _PADDING) | (beginnings == _PADDING)
        offsets[shifted[~agree.all(1)]] = 0
    return np.where(offsets > 0, predecessors, np.arange(count)), offsets


def _span_hashes(hashes: np.ndarray, span: int) -> np.ndarray:
    """Return a hash of every run of `span` consecutive steps."""
    width = hashes.shape[1] - span + 1
    total = np.zeros((len(hashes), width), np.uint64)
    for step in range(span):
        total *= _MIX
        total += hashes[:, step : step + width]
    return total
