"""Finds samples that are overlapping windows of longer recordings, in whatever order they come."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from veles_lite.loader.formats.dataset import Samples, chunks_of

#: Only if so many steps at the start of the data show overlaps is all of it searched, up to a limit.
_PROBED_STEPS, _MOST_STEPS = 1 << 19, 1 << 27
_CHUNK_STEPS = 1 << 20
#: The hash of a step that pads.
_PADDING = np.uint64(0)
_MIX = np.uint64(0x9E3779B97F4A7C15)


class Windows(NamedTuple):
    """For each sample: its recording, and the steps of that at which it starts and ends."""

    recordings: np.ndarray
    starts: np.ndarray
    ends: np.ndarray

    def end_before(self, samples: np.ndarray, others: np.ndarray) -> np.ndarray:
        """A mask of the `samples` that end before any of the `others` in their recording starts."""
        np.minimum.at(
            first := np.full(len(self.starts), np.inf), self.recordings[others], self.starts[others]
        )
        return self.ends[samples] <= first[self.recordings[samples]]

    def progress(self) -> np.ndarray:
        """How far into its recording each one starts, from 0 to 1."""
        np.maximum.at(last := np.ones(len(self.starts)), self.recordings, self.starts)
        return self.starts / last[self.recordings]


def find_windows(samples: Samples, step_axis: int, count: int) -> Windows | None:
    """Windows overlap if one ends with the steps that another begins with, and chance cannot explain it.

    `count` is how many of the last samples are for training.
    """
    steps = samples.shape[1 + step_axis]
    if len(samples) * steps > _MOST_STEPS:
        return None
    first = len(samples) - count
    probed = np.arange(first, first + min(count, max(64, _PROBED_STEPS // math.prod(samples.shape[1:]))))
    samples.read(probed, rows := np.empty((len(probed), *samples.shape[1:]), samples.dtype))
    hashes = _step_hashes(rows, step_axis)
    span = _telling_span(hashes, len(samples))
    if span >= steps or np.count_nonzero(_predecessors(hashes, span)[1]) < 2:
        return None
    hashes = np.concatenate([_step_hashes(rows, step_axis) for _, rows in chunks_of(samples, samples.dtype)])
    before, starts = _predecessors(hashes, span)
    for _ in range(len(samples).bit_length()):  # Each round doubles how far back the links reach.
        before, starts = before[before], starts + starts[before]
    # A periodic signal links in a circle, and has no first window.
    return Windows(before, starts, starts + (hashes != _PADDING).sum(1)) if not starts[before].any() else None


def _step_hashes(rows: np.ndarray, step_axis: int) -> np.ndarray:
    values = np.moveaxis(rows, 1 + step_axis, 1).astype(np.float64, order="C")
    values = values.reshape(*values.shape[:2], -1)
    bits = values.view(np.uint64)
    bits = (bits ^ (bits >> np.uint64(32))) * _MIX
    hashes = (bits ^ (bits >> np.uint64(29))) @ np.cumprod(np.full(bits.shape[2], _MIX))
    return np.where(np.isnan(values[..., 0]), _PADDING, hashes | np.uint64(1))


def _telling_span(hashes: np.ndarray, count: int) -> int:
    """How many steps in a row would agree by chance in only one of a thousand such data sets."""
    changed = hashes[:, 1:][(hashes[:, 1:] != hashes[:, :-1]) & (hashes[:, 1:] != _PADDING)]
    counts = np.unique_counts(changed[:: len(changed) // 50_000 + 1]).counts
    bits = -math.log2(np.square(counts / counts.sum()).sum()) if len(counts) > 1 else 1e-9
    return max(2, math.ceil(math.log2(1000 * count * count * hashes.shape[1]) / bits))


def _predecessors(hashes: np.ndarray, span: int) -> tuple[np.ndarray, np.ndarray]:
    """For each window the nearest that begins before it, and by how many steps; else itself and 0."""
    count, steps = hashes.shape
    openings, kinds = np.unique_inverse(_span_hashes(hashes[:, :span], span)[:, 0])
    nearest, rows = np.full(len(openings), steps * count), max(1, _CHUNK_STEPS // steps)
    for start in range(0, count, rows):
        later = _span_hashes(hashes[start : start + rows, 1:], span)
        places = np.searchsorted(openings, later).clip(max=len(openings) - 1)
        windows, offsets = np.nonzero(openings[places] == later)
        np.minimum.at(nearest, places[windows, offsets], (offsets + 1) * count + start + windows)
    offsets, before = np.divmod(nearest[kinds], count)
    # A signal at rest begins like many others.
    is_telling = 2 * (hashes[:, 1:span] != hashes[:, : span - 1]).sum(1) >= span
    offsets[(offsets == steps) | ~is_telling | (hashes[:, span - 1] == _PADDING)] = 0
    for offset in np.unique(offsets[offsets > 0]).tolist():
        own = np.flatnonzero(offsets == offset)
        ends, beginnings = hashes[before[own], offset:], hashes[own, : steps - offset]
        agree = (ends == beginnings) | (ends == _PADDING) | (beginnings == _PADDING)
        offsets[own[~agree.all(1)]] = 0
    return np.where(offsets > 0, before, np.arange(count)), offsets


def _span_hashes(hashes: np.ndarray, span: int) -> np.ndarray:
    """A hash of each `span` steps in a row."""
    total = np.zeros((len(hashes), width := hashes.shape[1] - span + 1), np.uint64)
    for step in range(span):
        total *= _MIX
        total += hashes[:, step : step + width]
    return total
