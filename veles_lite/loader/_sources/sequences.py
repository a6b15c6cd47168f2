"""Arrays as sequences. Raw samples keep the user's order of axes, and their padding is NaN.

So lengths need no place of their own in packs, in files to predict from, or in an exported model.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from veles_lite._engine.lengths import checked_lengths, count_steps, pad_with_nan, real_steps, refuse_gaps
from veles_lite.error import BadFormatError, LoaderError
from veles_lite.loader._findings import Findings, counted, sample_of
from veles_lite.loader._sources import arrays
from veles_lite.loader._sources.dataset import PARTS, ArraySamples, Dataset, chunks_of

LAYOUTS = ("NTC", "NCT", "NT")
#: Lengths are counted in the net's type.
MOST_STEPS = 1 << 24
_CHUNK_VALUES = 1 << 20
#: So few steps, with four times as many channels, look like the other layout.
_FEW_STEPS = 16

NameOf = Callable[[int], str]


class Form(NamedTuple):
    """How the raw samples of a data set are sequences."""

    layout: str
    is_padded: bool = False

    @classmethod
    def of(cls, reader: Mapping[str, Any]) -> Form | None:
        layout = reader.get("layout")
        return cls(layout, is_padded(reader)) if layout in LAYOUTS else None

    @property
    def axes(self) -> str:
        """As the net gets them."""
        return "NT" if self.layout == "NT" else "NTC"

    @property
    def step_axis(self) -> int:
        """That of a raw sample."""
        return int(self.layout == "NCT")

    def turned(self, samples: np.ndarray) -> np.ndarray:
        """A view of raw samples with their steps first, or the other way."""
        return samples.swapaxes(-1, -2) if self.layout == "NCT" else samples

    def steps_of(self, raw_shape: Sequence[int]) -> int:
        return raw_shape[self.step_axis]


def is_padded(reader: Mapping[str, Any]) -> bool:
    return bool(reader.get("is_padded"))


def real_rows(samples: np.ndarray) -> np.ndarray:
    """The real steps of a batch whose steps come first, a row each."""
    rows = samples.reshape(math.prod(samples.shape[:2]), -1)
    return rows[~np.isnan(rows[:, 0])]


class _Part:
    """Sequences as they were given, steps first: in one array, or in a list of arrays."""

    def __init__(self, given: Any, lengths: Any, form: Form, who: str, name_of: NameOf) -> None:
        self._name_of, self._is_marked = name_of, lengths is None
        self.items: Any = _listed(given, form, name_of) if _is_ragged(given) else _stacked(given, form, who)
        if isinstance(self.items, list):
            self.dtype, self.step_shape = (
                np.result_type(*{x.dtype for x in self.items}),
                self.items[0].shape[1:],
            )
            sizes = np.array(list(map(len, self.items)))
            found = [_real_lengths(x[None])[0] for x in self.items] if lengths is None else lengths
        else:
            self.dtype, self.step_shape = self.items.dtype, self.items.shape[2:]
            sizes = np.full(len(self.items), self.items.shape[1])
            found = (
                np.concatenate([_real_lengths(self.items[rows]) for rows in self._chunks(sizes[:1].sum())])
                if lengths is None
                else lengths
            )
        self.lengths = checked_lengths(found, len(sizes), sizes, name_of)

    def as_raw(self, form: Form, steps: int, dtype: np.dtype, who: str) -> np.ndarray:
        """With `steps`. An array that has them, and no other padding than NaN, is not copied."""
        is_whole = self._is_marked or (self.lengths == steps).all()
        is_kept = not isinstance(self.items, list) and self.items.shape[1] == steps and is_whole
        shape = (steps, *self.step_shape)[:: -1 if form.layout == "NCT" else 1]
        result = (
            self.items
            if is_kept
            else form.turned(arrays.scratch_array((len(self.lengths), *shape), dtype, who))
        )
        for rows in self._chunks(steps):
            name_of = functools.partial(_from, rows.start, self._name_of)
            if is_kept:
                if self.dtype.kind == "f":
                    refuse_gaps(result[rows], real_steps(self.lengths[rows], steps), name_of)
                continue
            for index in range(rows.start, rows.stop):
                result[index, : self.lengths[index]] = self.items[index][: self.lengths[index]]
            pad_with_nan(result[rows], self.lengths[rows], name_of)
        return form.turned(result)

    def _chunks(self, steps: int) -> list[slice]:
        size, count = max(1, _CHUNK_VALUES // max(1, steps * math.prod(self.step_shape))), len(self.items)
        return [slice(start, min(start + size, count)) for start in range(0, max(count, 1), size)]


def sequence_dataset(
    given: Mapping[str, Any], who: str, layout: str, steps: int | None, findings: Findings
) -> Dataset:
    """With `steps`, all are padded to so many, and else to the longest."""
    named, form = arrays.named_arrays(given, who), Form(layout)
    try:
        parts = {
            part: _Part(
                named[f"x_{part}"],
                named.get(f"lengths_{part}"),
                form,
                f"x_{part} of {who}",
                f"sample {{}} of x_{part}".format,
            )
            for part in PARTS
            if f"x_{part}" in named
        }
        counts = {part: len(each.lengths) for part, each in parts.items()}
        name_of, train = arrays.namer(counts), parts["train"]
        lengths = np.concatenate([each.lengths for each in parts.values()])
        longest = int(lengths.max(initial=1))
        _refuse_misfits(parts, named, min(steps or longest, MOST_STEPS), lengths, name_of)
        form = Form(layout, steps is not None or bool((lengths != longest).any()))
        if (steps or 0) > MOST_STEPS:
            raise BadFormatError(f"steps is {steps:,}, and the limit is {MOST_STEPS:,}.")
        steps, dtype = steps or longest, np.result_type(np.float32, *(each.dtype for each in parts.values()))
        arrays.require_holdable((len(lengths), steps, *train.step_shape), who)
        raw = [each.as_raw(form, steps, dtype, who) for each in parts.values()]
    except BadFormatError as error:
        raise LoaderError(f"{who}: {error}") from None
    reader: dict[str, Any] = {"kind": "arrays", "layout": layout, "is_padded": form.is_padded}
    if layout == "NT":
        reader["n_tokens"] = _token_count(ArraySamples(raw), who, name_of)
    _describe(form, form.turned(raw[-1]), lengths, reader.get("n_tokens"), findings)
    named |= {name: _by_step(y, steps) for name, y in named.items() if name[0] == "y" and _is_ragged(y)}
    dataset = arrays.with_answers(ArraySamples(raw), counts, named, who, reader, findings)
    dataset.lengths = lengths
    return dataset


def unlabelled_beyond_the_ends(dataset: Dataset) -> np.ndarray | None:
    """Its answers, which are a class for each step."""
    answers, lengths = dataset.answers, dataset.lengths
    if answers is None or lengths is None or answers.ndim < 2 or answers.dtype.kind not in "buif":
        return answers
    form = Form(dataset.reader["layout"])
    steps = form.steps_of(dataset.samples.shape[1:])
    if (
        answers.shape[1:] not in ((answers.shape[1],), (answers.shape[1], 1))
        or answers.shape[1] < lengths.max()
    ):
        raise LoaderError(
            f"{dataset.description} has up to {lengths.max():,} steps, and for each sample classes of the "
            f"shape {answers.shape[1:]}. Give a class number for each step."
        )
    classes = _by_step([row.ravel()[:length] for row, length in zip(answers, lengths, strict=True)], steps)
    return np.where(real_steps(lengths, steps), classes, -1)


def further_sequences(given: Any, form: Form, shape: tuple[int, ...], who: str) -> np.ndarray:
    """Raw samples of `shape`, from sequences to predict from, or from a lone one."""

    def name_of(index: int) -> str:
        return sample_of(who, index)

    steps = form.steps_of(shape)
    step_shape = (shape[::-1] if form.layout == "NCT" else shape)[1:]
    part = _Part(as_batch(given, form, shape), None, form, who, name_of)
    if part.step_shape != step_shape:
        raise BadFormatError(
            f"{who} has {counted(math.prod(part.step_shape), 'channel')} in the layout {form.layout}, "
            f"and the net takes {math.prod(step_shape)}."
        )
    for index in np.flatnonzero((part.lengths > steps) | ((part.lengths < steps) & (not form.is_padded)))[:1]:
        limit = "at most" if form.is_padded else "exactly"
        raise BadFormatError(
            f"The sequence of {name_of(index)} has the length {part.lengths[index]:,}, and the net takes "
            f"{limit} {steps:,} steps. One that is trained with the setting steps=N takes any length up to N."
        )
    return part.as_raw(form, steps, np.result_type(np.float32, part.dtype), who)


def as_batch(given: Any, form: Form, shape: tuple[int, ...]) -> Any:
    """Two axes are one sequence, unless the net has one channel, and they are a batch without that axis."""
    if _is_ragged(given):
        return given
    given = np.asanyarray(given)
    channel_axis = 0 if form.layout == "NCT" else -1
    is_lone = given.ndim == len(shape) == 2 and (shape[channel_axis] > 1 or given.shape[channel_axis] == 1)
    return given[None] if is_lone or given.ndim == 1 else given


def _is_ragged(given: Any) -> bool:
    if isinstance(given, np.ndarray):
        return given.dtype.hasobject and given.ndim == 1 and len(given) > 0 and np.ndim(given[0]) > 0
    try:
        return isinstance(given, list | tuple) and len(set(map(np.shape, given))) > 1
    except ValueError:  # A sample is ragged itself.
        return True


def _stacked(given: Any, form: Form, who: str) -> np.ndarray:
    x = np.asanyarray(given)
    ranks = (2,) if form.layout == "NT" else (2, 3)
    if x.dtype.kind not in "buif" or x.ndim not in ranks or 0 in x.shape[2:]:
        raise BadFormatError(
            f"{who} must be numbers with {' or '.join(map(str, ranks))} axes for the layout {form.layout}, "
            f"not {x.shape} {x.dtype}."
        )
    return x if form.layout == "NT" else x[..., None] if x.ndim == 2 else form.turned(x)


def _listed(given: Any, form: Form, name_of: NameOf) -> list[np.ndarray]:
    items: list[np.ndarray] = []
    for index, item in enumerate(given):
        try:
            x = np.asarray(item)
        except ValueError:
            raise BadFormatError(f"The rows of {name_of(index)} differ in length.") from None
        if not x.size:
            raise BadFormatError(f"The sequence of {name_of(index)} is empty.")
        items.append(_stacked(x[None], form, f"A batch of {name_of(index)}")[0])
        if items[-1].shape[1:] != items[0].shape[1:]:
            other = "NTC" if form.layout == "NCT" else "NCT"
            raise BadFormatError(
                f"The sequence of {name_of(index)} has {counted(items[-1].shape[1], 'channel')}, and the "
                f'first {items[0].shape[1]}. If those are steps, set layout="{other}".'
            )
    return items


def _real_lengths(samples: np.ndarray) -> np.ndarray:
    """Up to the last step that is not NaN throughout."""
    if samples.dtype.kind != "f" or not samples.size:
        return np.full(len(samples), samples.shape[1])
    return count_steps(np.fmax.reduce(samples, tuple(range(2, samples.ndim))))


def _from(first: int, name_of: NameOf, index: int) -> str:
    return name_of(first + index)


def _refuse_misfits(
    parts: Mapping[str, _Part], named: Mapping[str, Any], steps: int, lengths: np.ndarray, name_of: NameOf
) -> None:
    train = parts["train"]
    for part, each in parts.items():
        if each.step_shape != train.step_shape:
            raise BadFormatError(
                f"x_{part} has {counted(*each.step_shape, 'channel')}, and x_train {train.step_shape[0]}."
            )
    for part in (part for part in PARTS if f"lengths_{part}" in named and part not in parts):
        raise BadFormatError(f"There is lengths_{part} but no x_{part}.")
    for index in np.flatnonzero(lengths > steps)[:1].tolist():
        raise BadFormatError(
            f"The sequence of {name_of(index)} has {lengths[index]:,} steps, beyond {steps:,}."
        )


def _by_step(answers: Sequence[Any], steps: int) -> np.ndarray:
    """Answers for each step, padded with -1."""
    rows = [np.asarray(each) for each in answers]
    if any(row.ndim != 1 or row.dtype.kind not in "buif" or len(row) > steps for row in rows):
        raise LoaderError(
            "Answers that differ in length must be a class number for each step of their sequence."
        )
    padded = np.full((len(rows), steps), -1, np.result_type(np.int8, *{row.dtype for row in rows}))
    for into, row in zip(padded, rows, strict=True):
        into[: len(row)] = row
    return padded


def _token_count(samples: ArraySamples, who: str, name_of: NameOf) -> int:
    highest = 0
    for start, rows in chunks_of(samples, np.dtype(np.float64)):
        for index, step in np.argwhere((rows < 0) | (rows > np.floor(rows)) | (rows >= MOST_STEPS))[
            :1
        ].tolist():
            raise LoaderError(
                f"{who}: The layout NT is for tokens, from 0 to {MOST_STEPS - 1:,}, and "
                f'{name_of(start + index)} holds {rows[index, step]:g}. For a signal, set layout="NTC".'
            )
        highest = max(highest, int(np.nanmax(rows)))
    return highest + 1


def _describe(
    form: Form, train: np.ndarray, lengths: np.ndarray, tokens: int | None, findings: Findings
) -> None:
    """`train` has its steps first."""
    if not len(train):
        return
    steps, channels = train.shape[1], math.prod(train.shape[2:])
    shortest, longest = lengths.min(), lengths.max()
    span = counted(longest, "step") if shortest == longest else f"{shortest:,} to {longest:,} steps"
    content = f"of tokens from 0 to {tokens - 1:,}" if tokens else f"with {counted(channels, 'channel')}"
    findings.say(f"Sequences of {span}, {content}{f', padded to {steps:,}' * form.is_padded}.")
    if longest <= _FEW_STEPS and channels > 4 * longest and channels > _FEW_STEPS:
        other = "NTC" if form.layout == "NCT" else "NCT"
        findings.doubt(f'The sequences have far more channels than steps. Is the layout "{other}"?')
    last = train[np.arange(len(train)), lengths[-len(train) :] - 1]
    starts, ends = (np.mean(~np.any(x.reshape(len(x), -1), 1)) for x in (train[:, 0], last))
    if max(starts, ends) > 0.5 and min(starts, ends) < 0.1:
        findings.doubt(
            f"{max(starts, ends):.0%} of the training sequences {'end' if ends > starts else 'start'} "
            "with 0. If that is padding, it belongs at the end, with the real lengths in lengths_train."
        )
