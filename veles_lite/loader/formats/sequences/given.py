"""Turns users' sequences into raw samples.

Users give a list of sequences, an array padded with NaN, or an array padded with anything plus the lengths.
Raw samples keep the user's order of axes, and are always padded with NaN. So packs, input files and exported
models need not carry lengths.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from veles_lite.engine.lengths import checked_lengths, count_steps, pad_with_nan, real_steps, refuse_gaps
from veles_lite.error import BadFormatError
from veles_lite.loader.findings import sample_of
from veles_lite.loader.formats.npy import scratch_array
from veles_lite.loader.formats.sequences.form import Form
from veles_lite.loader.formats.sequences.padding import Padding, padding_of, real_lengths
from veles_lite.support.text import counted

_CHUNK_VALUES = 1 << 20


class Given:
    """Checked sequences with their lengths, held with the steps first. `who` names them in messages."""

    def __init__(self, sequences: Any, lengths: Any, form: Form, who: str) -> None:
        self._form, self._who, self._is_marked = form, who, lengths is None
        self._items: Any = self._listed(sequences) if is_ragged(sequences) else self._stacked(sequences, who)
        if isinstance(self._items, list):
            blocks, self._sizes = [x[None] for x in self._items], list(map(len, self._items))
        else:
            blocks, self._sizes = [self._items[rows] for rows in _chunks(self._items)], self._items.shape[1]
        self.dtype, self.channels = np.result_type(*{x.dtype for x in blocks}), math.prod(blocks[0].shape[2:])
        lengths = np.concatenate(list(map(_up_to_the_padding, blocks))) if lengths is None else lengths
        self.lengths = checked_lengths(lengths, len(self._items), self._sizes, self.namer())

    def namer(self, first: int = 0) -> Callable[[int], str]:
        return lambda index: sample_of(self._who, first + index)

    def padding(self) -> Padding | None:
        return padding_of(self._items, self.lengths)

    def trim(self, padding: Padding | None) -> None:
        """Shorten the lengths by any trailing steps that equal the `padding` of the training sequences."""
        lengths = real_lengths(self._items, self.lengths, padding, self._who)
        self.lengths, self._is_marked = lengths, np.array_equal(lengths, self.lengths)

    def as_raw(self, steps: int, dtype: np.dtype) -> np.ndarray:
        """Return raw samples of `steps` steps, padded with NaN. An array that is so already is not copied."""
        if self._sizes == steps and (self._is_marked or (self.lengths == steps).all()):
            for rows in _chunks(self._items) if self.dtype.kind == "f" else ():
                refuse_gaps(self._items[rows], real_steps(self.lengths[rows], steps), self.namer(rows.start))
            return self._form.turned(self._items)
        shape = [steps if axis == "T" else self.channels for axis in self._form.layout[1:]]
        raw = scratch_array((len(self.lengths), *shape), dtype, self._who)
        padded = self._form.turned(raw)
        for into, item, length in zip(padded, self._items, self.lengths, strict=True):
            into[:length] = item[:length]
        for rows in _chunks(padded):
            pad_with_nan(padded[rows], self.lengths[rows], self.namer(rows.start))
        return raw

    def _stacked(self, given: Any, who: str, is_lone: bool = False) -> np.ndarray:
        """Check a batch, or one sequence if `is_lone`, and return it with the steps before the channels."""
        x, layout = np.asanyarray(given), self._form.layout
        ranks = [rank - is_lone for rank in ((2,) if layout == "NT" else (2, 3))]
        if x.dtype.kind not in "buif" or x.ndim not in ranks:
            raise BadFormatError(
                f"In the layout {layout}, {who} must be numbers with {' or '.join(map(str, ranks))} axes, "
                f"not {x.shape} {x.dtype}."
            )
        x = x if layout == "NT" else x[..., None] if x.ndim == ranks[0] else self._form.turned(x)
        if layout != "NT" and not x.shape[-1]:
            raise BadFormatError(f"In the layout {layout}, {who} has no channels.")
        return x

    def _listed(self, given: Any) -> list[np.ndarray]:
        """Check sequences of different lengths, and return each with its steps first."""
        items: list[np.ndarray] = []
        for index, item in enumerate(given):
            name = self.namer()(index)
            if is_ragged(item):
                raise BadFormatError(f"The rows of {name} differ in length.")
            if not np.size(item):
                raise BadFormatError(f"The sequence of {name} is empty.")
            items.append(self._stacked(item, name, is_lone=True))
            if items[-1].shape[1:] != items[0].shape[1:]:
                raise BadFormatError(
                    f"The sequence of {name} has {counted(items[-1].shape[1], 'channel')}, and the first "
                    f"{items[0].shape[1]}. {self._form.if_steps()}"
                )
        return items


def is_ragged(given: Any) -> bool:
    """Return whether `given` is a list or an object array of sequences that may differ in length."""
    if isinstance(given, np.ndarray):
        return given.dtype.hasobject and given.ndim == 1 and len(given) > 0 and np.ndim(given[0]) > 0
    try:
        return isinstance(given, list | tuple) and len(set(map(np.shape, given))) > 1
    except ValueError:  # An item is ragged itself.
        return True


def as_batch(given: Any, form: Form, shape: tuple[int, ...]) -> Any:
    """Add a batch axis if `given` is a single sequence.

    An array with two axes is one sequence, unless the net has one channel and the array lacks that axis.
    """
    if is_ragged(given):
        return given
    given, channel_axis = np.asanyarray(given), 1 - form.step_axis
    is_lone = given.ndim == len(shape) == 2 and (shape[channel_axis] > 1 or given.shape[channel_axis] == 1)
    return given[None] if is_lone or given.ndim == 1 else given


def further_sequences(
    sequences: Any, lengths: Any, form: Form, padding: Padding | None, shape: tuple[int, ...], who: str
) -> np.ndarray:
    """Return raw samples of `shape` for prediction, from a batch of sequences or a single one."""
    given, steps = Given(as_batch(sequences, form, shape), lengths, form, who), form.steps_of(shape)
    if given.channels != (channels := math.prod(shape) // steps):
        raise BadFormatError(
            f"{who} has {counted(given.channels, 'channel')} in the layout {form.layout}, "
            f"and the net takes {channels}."
        )
    if form.is_padded and lengths is None:
        given.trim(padding)
    is_unfit = given.lengths > steps if form.is_padded else given.lengths != steps
    if is_unfit.any():
        index = int(is_unfit.argmax())
        raise BadFormatError(
            f"The sequence of {sample_of(who, index)} has the length {given.lengths[index]:,}, and the net "
            f"takes {'at most' if form.is_padded else 'exactly'} {steps:,} steps. "
            "One that is trained with the setting steps=N takes any length up to N."
        )
    return given.as_raw(steps, np.result_type(np.float32, given.dtype))


def zeros_like_padding(samples: np.ndarray, lengths: np.ndarray, who: str) -> str | None:
    """Return a warning if most steps-first sequences have zeros at one end only, or else None."""
    firsts, lasts = samples[:, 0], samples[np.arange(len(samples)), lengths - 1]
    starts, ends = (np.mean(~np.any(x.reshape(len(x), -1), 1)) for x in (firsts, lasts))
    if max(starts, ends) > 0.5 and min(starts, ends) < 0.1:
        return f"{max(starts, ends):.0%} of {who} {'end' if ends > starts else 'start'} with 0."
    return None


def _chunks(samples: np.ndarray) -> Iterator[slice]:
    """Yield slices that divide `samples` into chunks of about `_CHUNK_VALUES` values."""
    size = max(1, _CHUNK_VALUES // max(1, math.prod(samples.shape[1:])))
    return (slice(start, start + size) for start in range(0, max(len(samples), 1), size))


def _up_to_the_padding(samples: np.ndarray) -> np.ndarray:
    """Return the length of each sequence without its trailing steps of all NaN."""
    if samples.dtype.kind != "f" or not samples.size:
        return np.full(len(samples), samples.shape[1])
    return count_steps(np.fmax.reduce(samples, tuple(range(2, samples.ndim))))
