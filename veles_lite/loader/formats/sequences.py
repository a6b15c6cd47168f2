"""Makes data sets of sequences: signals, which have channels at each step, and tokens."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from veles_lite.engine.lengths import unpadded_mask
from veles_lite.error import BadFormatError, LoaderError
from veles_lite.loader.findings import Findings
from veles_lite.loader.formats import named_arrays as arrays
from veles_lite.loader.formats.dataset import PARTS, ArraySamples, Dataset, chunks_of
from veles_lite.loader.formats.options import Options, option
from veles_lite.loader.formats.sequence_samples import (
    MAX_STEPS,
    Form,
    Sequences,
    is_ragged,
    zero_padding_warning,
)
from veles_lite.loader.formats.source import Source
from veles_lite.settings import integer
from veles_lite.support.remedies import keyword, remedy
from veles_lite.support.text import counted
from veles_lite.tasks import Masks, Takes

if TYPE_CHECKING:
    from veles_lite.loader.formats.arrays import ArrayFormat

#: Sequences of at most this many steps, with over four times as many channels, are probably transposed.
_FEW_STEPS = 16
#: Padding costs time and memory. So the setting ``steps`` is refused as a typing error if it is above the
#: first number, and also above the longest sequence's length times the second.
_ALWAYS_ALLOWED_STEPS, _MAX_PADDING_FACTOR = 1 << 14, 16
#: Integer answers that are as long as the sequences are taken for a class for each step, if there are at
#: least this many steps and at most this many classes.
_MIN_STEPS, _MAX_GUESSED_CLASSES = 8, 30
#: The largest vocabulary whose size fits into int32.
_MAX_TOKENS = 2**31 - 1


@dataclasses.dataclass
class SequenceOptions(Options):
    """The reading setting for sequences."""

    TITLE = "sequences"

    steps: int | None = option(
        None, "the steps that sequences are padded to; by default the longest one's", parse=int, metavar="N"
    )

    def __post_init__(self) -> None:
        if self.steps is not None:
            self.steps = integer(1)(self.steps, "steps")


def sequence_dataset(named: Mapping[str, Any], who: str, reader: ArrayFormat, source: Source) -> Dataset:
    """Make a data set of sequences from arrays with standard names, in the layout of `reader`."""
    options, form = source.options(SequenceOptions), Form(reader.layout)
    try:
        parts = _check_sets(named, form)
        lengths = np.concatenate([each.lengths for each in parts.values()])
        counts = {part: len(each.lengths) for part, each in parts.items()}
        steps = options.steps or int(lengths.max(initial=1))
        if steps > MAX_STEPS:
            raise BadFormatError(f"Sequences have at most {MAX_STEPS:,} steps, not {steps:,}.")
        if steps > max(_ALWAYS_ALLOWED_STEPS, _MAX_PADDING_FACTOR * lengths.max(initial=0)):
            raise BadFormatError(
                f"steps is {steps:,}, and the longest sequence has {lengths.max(initial=0):,}. Beyond "
                f"{_ALWAYS_ALLOWED_STEPS:,} steps, it may be at most {_MAX_PADDING_FACTOR} times that."
            )
        if lengths.max(initial=0) > steps:
            name = arrays.sample_namer(counts)(int(lengths.argmax()))
            raise BadFormatError(
                f"The sequence of {name} has the length {lengths.max():,}, and steps is {steps:,}."
            )
        arrays.require_within_limits((len(lengths), steps, parts["train"].channels), who)
        dtype = np.result_type(np.float32, *(each.dtype for each in parts.values()))
        raw = [each.as_raw(steps, dtype) for each in parts.values()]
        step_classes = {}
        if any(is_ragged(named.get(f"y_{part}")) for part in parts):  # Answers differ in length too.
            for part, each in parts.items():
                step_classes[f"y_{part}"] = _pad_step_classes(named[f"y_{part}"], each, steps)
    except BadFormatError as error:
        raise LoaderError(f"In {who}: {error}") from None
    form = form._replace(is_padded=options.steps is not None or bool((lengths != steps).any()))
    reader = dataclasses.replace(reader, is_padded=form.is_padded)
    dataset = arrays.build_dataset(ArraySamples(raw), counts, {**named, **step_classes}, who, reader)
    dataset.lengths = lengths
    tokens = _token_count(dataset) if form.layout == "NT" else None
    dataset.reader = dataclasses.replace(
        reader, n_tokens=tokens, padding=parts["train"].padding() if form.is_padded else None
    )
    if counts["train"]:
        _report_findings(lengths, form, form.steps_first(raw[-1]), parts["train"], tokens, source.findings)
    return dataset


def has_a_class_for_each_step(dataset: Dataset, takes: Takes | None) -> bool:
    """Return whether the answers look like a class for each step. It is False if the user named a task.

    `takes` is what that task needs, or None. A task that cannot use such answers is an error.
    """
    answers, lengths = dataset.answers, dataset.lengths
    if answers is None or lengths is None or answers.ndim != 2 or answers.dtype.kind not in "bui":
        return False
    if answers.shape[1] < lengths.max(initial=0):
        return False
    is_padded_with_minus_one = np.unique(answers[~unpadded_mask(lengths, answers.shape[1])]).tolist() == [-1]
    if is_padded_with_minus_one and takes not in (None, Takes.MASK, Takes.NOTHING):
        advice = remedy("Set {}.", keyword("targets", Masks.NAME))
        raise LoaderError(
            f"The answers of {dataset.description} are as long as their sequences. They can only be "
            f"a class for each step. {advice}"
        )
    is_one_hot = np.isin(answers, (0, 1)).all() and (answers.sum(1) == 1).all()
    form = dataset.reader.form
    padded_steps = form.steps_of(dataset.samples.shape[1:]) if form else None
    is_as_long = answers.shape[1] in (lengths.max(initial=0), padded_steps) or len(set(lengths.tolist())) > 1
    is_likely = is_as_long and not is_one_hot and lengths.max(initial=0) >= _MIN_STEPS
    is_likely = is_likely and len(np.unique(answers)) <= _MAX_GUESSED_CLASSES
    return takes is None and (is_padded_with_minus_one or is_likely)


def mask_padding_steps(dataset: Dataset) -> np.ndarray | None:
    """Return the class of each step, padded to the samples' steps, with -1 after each sequence's end."""
    answers, lengths, form = dataset.answers, dataset.lengths, dataset.reader.form
    if answers is None or lengths is None or form is None or answers.dtype.kind not in "buif":
        return answers
    if answers.shape[2:] not in ((), (1,)) or answers.ndim < 2 or answers.shape[1] < lengths.max():
        raise LoaderError(
            f"{dataset.description} has up to {lengths.max():,} steps, and for each sample answers of the "
            f"shape {answers.shape[1:]}. Give a class number for each step."
        )
    steps, longest = form.steps_of(dataset.samples.shape[1:]), lengths.max()
    classes = np.full((len(answers), steps), -1, np.result_type(np.int8, answers.dtype))
    classes[:, :longest] = answers.reshape(answers.shape[:2])[:, :longest]
    return np.where(unpadded_mask(lengths, steps), classes, -1)


def _check_sets(named: Mapping[str, Any], form: Form) -> dict[str, Sequences]:
    """Return the checked sequences of each set."""
    parts = {}
    for part in PARTS:
        if f"x_{part}" in named:
            parts[part] = Sequences(named[f"x_{part}"], named.get(f"lengths_{part}"), form, f"x_{part}")
        elif f"lengths_{part}" in named:
            raise BadFormatError(f"There is lengths_{part} but no x_{part}.")
    for part, each in parts.items():
        if each.channels != (channels := parts["train"].channels):
            raise BadFormatError(
                f"x_{part} has {counted(each.channels, 'channel')}, and x_train {channels}. "
                + form.advice_if_steps()
            )
    return parts


def _pad_step_classes(answers: Any, sequences: Sequences, steps: int) -> np.ndarray:
    """Pad lists of a class for each step to `steps` with -1."""
    padded = np.full((len(answers), steps), -1)
    for index, (row, length) in enumerate(zip(map(np.asarray, answers), sequences.lengths, strict=True)):
        if row.shape != (length,) or row.dtype.kind not in "bui":
            raise BadFormatError(
                "Answers that differ in length are a class number for each step, but "
                f"{sequences.namer()(index)} has {counted(length, 'step')}, and answers of {row.shape} "
                f"{row.dtype}."
            )
        padded[index, :length] = row
    return padded


def _token_count(dataset: Dataset) -> int:
    """Check that all values are tokens, and return one more than the highest."""
    highest = 0
    for start, rows in chunks_of(dataset.samples, np.dtype(np.float64)):
        if (is_wrong := (rows < 0) | (rows > np.floor(rows)) | (rows >= _MAX_TOKENS)).any():
            index, step = np.argwhere(is_wrong)[0].tolist()
            name = f"{dataset.name_of(start + index)} of {dataset.description}"
            raise LoaderError(
                f"The layout NT is for tokens, from 0 to {_MAX_TOKENS - 1:,}, but {name} holds "
                f"{rows[index, step]:g}. " + remedy("For a signal, set {}.", keyword("layout", "NTC"))
            )
        highest = max(highest, int(np.nanmax(rows)))
    return highest + 1


def _report_findings(
    lengths: np.ndarray,
    form: Form,
    samples: np.ndarray,
    train: Sequences,
    tokens: int | None,
    findings: Findings,
) -> None:
    """Report the lengths and the channels, and warn of likely mistakes.

    `samples` are the padded training sequences, with their steps before their channels.
    """
    shortest, longest = lengths.min(), lengths.max()
    span = counted(longest, "step") if shortest == longest else f"{shortest:,} to {longest:,} steps"
    content = (
        f"of tokens from 0 to {tokens - 1:,}" if tokens else f"with {counted(train.channels, 'channel')}"
    )
    padding = f", padded to {samples.shape[1]:,}" if form.is_padded else ""
    findings.add_fact(f"Sequences of {span}, {content}{padding}.")
    if longest <= _FEW_STEPS < train.channels and train.channels > 4 * longest:
        findings.add_warning(
            f'The sequences have far more channels than steps. Is the layout "{form.other_layout}"?'
        )
    if warning := zero_padding_warning(samples, train.lengths, "the training sequences"):
        findings.add_warning(
            f"{warning} If that is padding, it belongs at the end, with the lengths in lengths_train."
        )
