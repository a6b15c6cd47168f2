"""Turns users' sequences into raw samples.

Users give a list of sequences, an array padded with NaN, or an array padded with anything plus the lengths.
Raw samples keep the user's order of axes, and are always padded with NaN. So packs, input files and exported
models need not carry lengths.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from veles_lite.engine.lengths import (
    checked_lengths,
    count_steps,
    pad_with_nan,
    refuse_non_finite_steps,
    unpadded_mask,
)
from veles_lite.error import BadFormatError
from veles_lite.loader.findings import sample_of
from veles_lite.loader.formats.npy import scratch_array
from veles_lite.support.remedies import code, keyword, remedy
from veles_lite.support.text import counted

#: The orders of axes: N is the sample, T the step and C the channel. "NT" is for tokens.
LAYOUTS = ("NTC", "NCT", "NT")
#: The limit for lengths, which the device holds as floats. Float32 holds whole numbers exactly up to here.
MAX_STEPS = 1 << 24
_CHUNK_VALUES = 1 << 20


class Form(NamedTuple):
    """The layout of raw sequences, and whether they may be shorter than the samples that hold them."""

    layout: str
    is_padded: bool = False

    @property
    def axes(self) -> str:
        """The layout in which the net gets the sequences, which has its channels last."""
        return "NT" if self.layout == "NT" else "NTC"

    @property
    def other_layout(self) -> str:
        return "NTC" if self.layout == "NCT" else "NCT"

    def advice_if_steps(self) -> str:
        """Return the advice for channels that may really be steps."""
        return remedy("If those are steps, set {}.", keyword("layout", self.other_layout))

    @property
    def step_axis(self) -> int:
        """The axis of the steps in one raw sample."""
        return 1 if self.layout == "NCT" else 0

    def steps_first(self, samples: np.ndarray) -> np.ndarray:
        """Return a view of raw samples with the steps before the channels.

        Applied again, it turns them back.
        """
        return samples.swapaxes(-1, -2) if self.step_axis else samples

    def steps_of(self, raw_shape: Sequence[int]) -> int:
        return raw_shape[self.step_axis]


def real_rows(samples: np.ndarray) -> np.ndarray:
    """Return the steps of a steps-first batch that are not padding, one in each row."""
    rows = samples.reshape(math.prod(samples.shape[:2]), -1)
    return rows[~np.isnan(rows[:, 0])]


@dataclasses.dataclass(frozen=True)
class Padding:
    """How the training sequences were padded. Prediction infers lengths from it where none are given."""

    #: The padding value, or None if it was NaN or there were several.
    value: float | None
    #: Whether the padding reveals the lengths: it was only NaN, or no real sequence ended in `value`.
    is_telling: bool


def _detect_padding(sequences: Sequence[np.ndarray], lengths: np.ndarray) -> Padding | None:
    """Return how these steps-first sequences are padded.

    The result is None if the padding is only NaN and no sequence ends in a run of zeros.
    """
    values: set[float] = set()
    for sequence, length in zip(sequences, lengths.tolist(), strict=True):
        if (tail := sequence[length:]).size and not np.isnan(low := tail.min()):
            values |= {float(low), float(tail.max())}
        if len(values) > 1:
            return Padding(None, False)
    if not values:
        return Padding(None, True) if (_count_trailing(0, sequences, lengths) > 1).any() else None
    (value,) = values
    return Padding(value, bool(np.isfinite(value)) and not _count_trailing(value, sequences, lengths).any())


def _lengths_without_padding(
    sequences: Sequence[np.ndarray], lengths: np.ndarray, padding: Padding | None, who: str
) -> np.ndarray:
    """Return `lengths` without any padding like that of training. Raise if the true ends are ambiguous."""
    if padding is not None and padding.is_telling:
        if padding.value is None:
            return lengths
        return np.maximum(1, lengths - _count_trailing(padding.value, sequences, lengths))
    if len(set(lengths.tolist())) > 1:  # Sequences that differ in length have not been padded to one size.
        return lengths
    if padding is None:  # Zeros are the common padding, so it is suspicious if most sequences end in several.
        may_be_padded = bool(np.mean(_count_trailing(0, sequences, lengths) > 1) > 0.5)
    else:
        may_be_padded = padding.value is None or bool(
            _count_trailing(padding.value, sequences, lengths).any()
        )
    if may_be_padded:
        advice = remedy("Give {}, or pad", code("lengths=[...]"), otherwise="Pad")
        raise BadFormatError(
            f"{who} may be padded, and the net cannot tell where its sequences end. {advice} with NaN, or "
            "cut the padding off."
        )
    return lengths


def _count_trailing(value: float, sequences: Sequence[np.ndarray], lengths: np.ndarray) -> np.ndarray:
    """Return for each sequence how many of its last steps hold only `value`."""
    counts = np.zeros(len(lengths), int)
    for index, (sequence, length) in enumerate(zip(sequences, lengths.tolist(), strict=True)):
        if (sequence[length - 1] == value).all():
            others = np.flatnonzero((sequence[:length] != value).reshape(length, -1).any(1))
            counts[index] = length - 1 - others[-1] if len(others) else length
    return counts


class Sequences:
    """Checked sequences with their lengths, held with the steps first. `who` names them in messages."""

    def __init__(self, sequences: Any, lengths: ArrayLike | None, form: Form, who: str) -> None:
        self._form, self._who = form, who
        #: Whether all that follows each sequence's end is known to be NaN already.
        self._is_nan_padded = lengths is None
        #: The sequences, as a list of arrays if they differ in length, and otherwise as one array.
        self._items: Any = (
            self._check_list(sequences) if is_ragged(sequences) else self._check_array(sequences, who)
        )
        #: The steps that are stored, padding included: a list with each sequence's, or one number for all.
        self._sizes: list[int] | int
        if isinstance(self._items, list):
            batches, self._sizes = [x[None] for x in self._items], list(map(len, self._items))
        else:
            batches, self._sizes = [self._items[rows] for rows in _chunks(self._items)], self._items.shape[1]
        self.dtype = np.result_type(*{x.dtype for x in batches})
        self.channels = math.prod(batches[0].shape[2:])
        if lengths is None:
            lengths = np.concatenate(list(map(_lengths_before_nan, batches)))
        self.lengths = checked_lengths(lengths, len(self._items), self._sizes, self.namer())

    def namer(self, first: int = 0) -> Callable[[int], str]:
        """Return a function that names a sequence for messages, given its index counted from `first`."""
        return lambda index: sample_of(self._who, first + index)

    def padding(self) -> Padding | None:
        return _detect_padding(self._items, self.lengths)

    def trim(self, padding: Padding | None) -> None:
        """Shorten the lengths by any trailing steps that equal the `padding` of the training sequences."""
        lengths = _lengths_without_padding(self._items, self.lengths, padding, self._who)
        self.lengths, self._is_nan_padded = lengths, np.array_equal(lengths, self.lengths)

    def as_raw(self, steps: int, dtype: np.dtype) -> np.ndarray:
        """Return raw samples of `steps` steps, padded with NaN. They are copied only if they must change."""
        if self._sizes == steps and (self._is_nan_padded or (self.lengths == steps).all()):
            if self.dtype.kind == "f":
                for rows in _chunks(self._items):
                    refuse_non_finite_steps(
                        self._items[rows], unpadded_mask(self.lengths[rows], steps), self.namer(rows.start)
                    )
            return self._form.steps_first(self._items)
        shape = [steps if axis == "T" else self.channels for axis in self._form.layout[1:]]
        raw = scratch_array((len(self.lengths), *shape), dtype, self._who)
        padded = self._form.steps_first(raw)
        for into, item, length in zip(padded, self._items, self.lengths, strict=True):
            into[:length] = item[:length]
        for rows in _chunks(padded):
            pad_with_nan(padded[rows], self.lengths[rows], self.namer(rows.start))
        return raw

    def _check_array(self, given: ArrayLike, who: str, is_single: bool = False) -> np.ndarray:
        """Check a batch, or one sequence if `is_single`, and return it with the steps before the channels."""
        x, layout = np.asanyarray(given), self._form.layout
        ranks = [2] if layout == "NT" else [2, 3]  # A signal of one channel may lack that axis.
        if is_single:
            ranks = [rank - 1 for rank in ranks]
        if x.dtype.kind not in "buif" or x.ndim not in ranks:
            axes = counted(ranks[0], "axis", "axes") if len(ranks) == 1 else f"{ranks[0]} or {ranks[1]} axes"
            raise BadFormatError(
                f"In the layout {layout}, {who} must be numbers with {axes}, not {x.shape} {x.dtype}."
            )
        if layout == "NT":
            return x
        x = x[..., None] if x.ndim == ranks[0] else self._form.steps_first(x)
        if not x.shape[-1]:
            raise BadFormatError(f"In the layout {layout}, {who} has no channels.")
        return x

    def _check_list(self, given: Any) -> list[np.ndarray]:
        """Check sequences of different lengths, and return each with its steps first."""
        items: list[np.ndarray] = []
        for index, item in enumerate(given):
            name = self.namer()(index)
            if is_ragged(item):
                raise BadFormatError(f"The rows of {name} differ in length.")
            if not np.size(item):
                raise BadFormatError(f"The sequence of {name} is empty.")
            items.append(self._check_array(item, name, is_single=True))
            if items[-1].shape[1:] != items[0].shape[1:]:
                raise BadFormatError(
                    f"The sequence of {name} has {counted(items[-1].shape[1], 'channel')}, and the first "
                    f"{items[0].shape[1]}. {self._form.advice_if_steps()}"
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
    is_single = given.ndim == len(shape) == 2 and (shape[channel_axis] > 1 or given.shape[channel_axis] == 1)
    return given[None] if is_single or given.ndim == 1 else given


def sequences_for_prediction(
    sequences: Any,
    lengths: ArrayLike | None,
    form: Form,
    padding: Padding | None,
    shape: tuple[int, ...],
    who: str,
) -> np.ndarray:
    """Return raw samples of `shape` for prediction, from a batch of sequences or a single one."""
    given, steps = Sequences(as_batch(sequences, form, shape), lengths, form, who), form.steps_of(shape)
    if given.channels != (channels := math.prod(shape) // steps):
        raise BadFormatError(
            f"{who} has {counted(given.channels, 'channel')} in the layout {form.layout}, "
            f"and the net takes {channels}."
        )
    if form.is_padded and lengths is None:
        given.trim(padding)
    is_wrong = given.lengths > steps if form.is_padded else given.lengths != steps
    if is_wrong.any():
        index = int(is_wrong.argmax())
        raise BadFormatError(
            f"The sequence of {sample_of(who, index)} has the length {given.lengths[index]:,}, and the net "
            f"takes {'at most' if form.is_padded else 'exactly'} {steps:,} steps. "
            "A net that is trained with the setting steps=N takes any length up to N."
        )
    return given.as_raw(steps, np.result_type(np.float32, given.dtype))


def zero_padding_warning(samples: np.ndarray, lengths: np.ndarray, who: str) -> str | None:
    """Return a warning if most steps-first sequences have zeros at one end only, as padding does."""
    firsts, lasts = samples[:, 0], samples[np.arange(len(samples)), lengths - 1]
    starts, ends = (np.mean(~np.any(x.reshape(len(x), -1), 1)) for x in (firsts, lasts))
    if max(starts, ends) > 0.5 and min(starts, ends) < 0.1:
        return f"{max(starts, ends):.0%} of {who} {'end' if ends > starts else 'start'} with 0."
    return None


def _chunks(samples: np.ndarray) -> Iterator[slice]:
    """Yield slices that divide `samples` into chunks of about `_CHUNK_VALUES` values."""
    size = max(1, _CHUNK_VALUES // max(1, math.prod(samples.shape[1:])))
    return (slice(start, start + size) for start in range(0, max(len(samples), 1), size))


def _lengths_before_nan(samples: np.ndarray) -> np.ndarray:
    """Return the length of each sequence without its trailing steps of all NaN."""
    if samples.dtype.kind != "f" or not samples.size:
        return np.full(len(samples), samples.shape[1])
    return count_steps(np.fmax.reduce(samples, tuple(range(2, samples.ndim))))
