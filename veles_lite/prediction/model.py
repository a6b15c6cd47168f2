"""A trained model that is ready to use: it reads what users give, and answers with one net or an ensemble.

A *raw sample* is one as the loader read it in training, such as the bytes of a decoded image, before any
cropping or normalisation. The *source* of an imported net is the ONNX or PyTorch model that it came from. Its
tensors are already preprocessed, and may have their channels first.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from veles_lite.backends import Device, device_from
from veles_lite.error import BadFormatError, ConfigError, LoaderError
from veles_lite.loader import Batch, Preprocessing
from veles_lite.loader.averaging import common_preprocessing, conversion
from veles_lite.loader.findings import Findings, sample_of
from veles_lite.loader.formats.options import Settings
from veles_lite.loader.inputs import Item, named_inputs
from veles_lite.net.input_checks import sample_name
from veles_lite.prediction.pieces import Answers, Piece, concatenate_parts, frame_of, frames_of, in_pieces
from veles_lite.prediction.predictor import (
    Namer,
    Predictor,
    as_raw_samples,
    default_batch_size,
    first_that_fits,
)
from veles_lite.settings import integer
from veles_lite.snapshots.container import Snapshot
from veles_lite.tasks import Frame, Task, task_named
from veles_lite.workflow import Workflow

#: Answers are handed on in pieces of about this many values, unless one batch has more.
_VALUES_PER_PIECE = 1 << 20


class Model:
    """A trained net with its preprocessing, or the mean of several, as `veles_lite.load_model` gives it."""

    def __init__(
        self,
        members: Sequence[tuple[Snapshot, Workflow | None]],
        device: Device | str | None,
        batch_size: int | None,
        smaller_batch_sizes: Sequence[int] = (),
    ) -> None:
        device = device_from(device)
        if batch_size is None:
            batch_size = default_batch_size(members[0][0], device)
        self.batch_size = integer(1)(batch_size, "batch_size", "a model")
        sizes = [self.batch_size, *smaller_batch_sizes]
        self.members = [Predictor(snapshot, workflow, device, sizes) for snapshot, workflow in members]
        first = self.members[0]
        self.device = first.device
        #: The first member's net. The other members have outputs of the same shape.
        self.trained = first.trained
        #: An imported net with the names and layouts of its source, or None if the net was trained here.
        self.source = first.source
        own = [member.trained.preprocessing for member in self.members]
        # Members that learnt from different rows of a table know different categories, and fill in missing
        # values differently. A raw sample then holds what any of them needs, and is converted for each.
        self.preprocessing = own[0] if len(own) == 1 else common_preprocessing(own)
        self._conversions = [conversion(self.preprocessing, each) for each in own] if len(own) > 1 else [None]
        #: A preprocessing for each size that samples may have: the raw one, and perhaps the net's input size.
        self.preprocessings = [self.preprocessing] if any(self._conversions) else first.preprocessings
        self._task_class = task_named(self.preprocessing.targets)
        if len(shapes := {member.trained.output.shape[1:] for member in self.members}) > 1:
            raise BadFormatError(
                f"Only models of the same data can be averaged, and these give {sorted(shapes)}."
            )

    @property
    def class_names(self) -> list[str] | None:
        """The name of each class, or None. A single output is the probability of the second class."""
        return self.preprocessing.class_names

    @property
    def threshold(self) -> float | None:
        """The decision threshold, which is the lowest probability that means yes, or None."""
        return self.preprocessing.threshold

    @property
    def sample_shape(self) -> tuple[int, ...]:
        """The shape of one raw sample."""
        return self.preprocessing.raw_shape

    def read(
        self, paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]], **options: Any
    ) -> tuple[list[str], np.ndarray]:
        """Return the names and raw samples of image files, folders of them, tables and .npy files, in order.

        `options` say how to read a table: ``header``, ``decimal``, ``encoding`` and ``date_format``.
        """
        paths = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
        return first_that_fits(self.preprocessings, lambda each: each.read(paths, **options))

    def predict(self, samples: Any, *, lengths: ArrayLike | None = None) -> np.ndarray:
        """Return a row for each raw sample: its classes' probabilities, or values in the targets' units.

        Samples may also be one or several paths, PIL images of any size, or a list of sequences. Give
        `lengths` for sequences that are padded with anything but NaN.
        A net that learnt from a table also takes a data frame, whose columns it finds by their names.
        An imported net that has not been trained here also takes its source's tensors, and then answers in
        its source's layout.
        """
        if (tensors := self.as_tensors(samples, lengths)) is not None:
            return self.in_source_layout(self.answer(tensors, sample_name))
        if isinstance(samples, np.ndarray):  # Cutting an array into pieces would slow a small net.
            return self.answer(self._as_raw(samples, "The input", lengths)[0], sample_name)
        return concatenate_parts(answers.values for answers in self.answer_pieces(samples, lengths))

    def predict_classes(self, samples: Any, *, lengths: ArrayLike | None = None) -> Any:
        """Return each sample's class number, or a truth value for each of its tags, by `threshold`.

        Masks come as a list, with a class number for each pixel. For files and PIL images they have the size
        of the image. For a task of your own, the result is whatever that task decodes.
        """
        if not (task := self.task).decodes:
            raise ConfigError("This model gives numbers, not classes: use predict.")
        pieces = self.answer_pieces(samples, lengths)
        if not task.LOCATES:
            return concatenate_parts(task.decode(answers.values) for answers in pieces)
        return [
            task.in_image(answer, frame)
            for answers in pieces
            for answer, frame in zip(answers.values, self.frames(answers), strict=True)
        ]

    def features(
        self, samples: Any, layer: str | None = None, *, lengths: ArrayLike | None = None
    ) -> np.ndarray:
        """Return the output of `layer` for each raw sample, with channels last.

        The default is the layer before the head. The first call for a layer builds the net that ends there.
        """
        predictor = self.only_member().ending_at(layer)
        if (tensors := self.as_tensors(samples, lengths)) is not None:
            return predictor.features(tensors, sample_name, layer)
        return concatenate_parts(
            answers.values for answers in self.feature_pieces(predictor, samples, layer, lengths)
        )

    # The rest is for the command line and the server.

    @property
    def task(self) -> Task:
        """The task that decodes and presents the answers."""
        preprocessing = self.preprocessing
        shape = self.trained.output.shape[1:]
        return self._task_class(
            shape, preprocessing.class_names, preprocessing.threshold, preprocessing.reader
        )

    def only_member(self) -> Predictor:
        """Return the model's one net, to ask it for features."""
        if len(self.members) > 1:
            raise ConfigError("Each member of an ensemble has features of its own. Load one of them.")
        return self.members[0]

    def frame(self, size: tuple[int, int] | None) -> Frame | None:
        """Return where the net's input lies in an image of `size`, if the task locates things in images."""
        return frame_of(size, self.preprocessing) if self._task_class.LOCATES else None

    def frames(self, answers: Answers) -> Sequence[Frame | None]:
        """Return the `frame` for each of `answers`."""
        unknown = [None] * len(answers.values)
        if not self._task_class.LOCATES:
            return unknown
        return frames_of(answers.images or unknown, self.preprocessing)

    def answer(self, batch: np.ndarray, name_of: Namer, batch_size: int | None = None) -> np.ndarray:
        """Return the answers for raw samples that have been checked, in one of the model's batch sizes."""
        if len(self.members) == 1:
            return self.members[0].answer(batch, name_of, batch_size)
        answers = [
            member.answer(convert(batch) if convert else batch, name_of, batch_size)
            for member, convert in zip(self.members, self._conversions, strict=True)
        ]
        return np.mean(answers, axis=0)

    def answer_pieces(
        self, samples: Any, lengths: ArrayLike | None = None, settings: Settings | None = None
    ) -> Iterator[Answers]:
        """Yield the answers for anything that `predict` takes, a few megabytes at a time.

        `settings` say how to read files.
        """
        max_batches = max(1, _VALUES_PER_PIECE // self.trained.output.size)
        for piece in self._pieces(samples, lengths, settings, max_batches):
            yield piece.with_answers(self.answer(piece.samples, piece.name_of))

    def feature_pieces(
        self,
        predictor: Predictor,
        samples: Any,
        layer: str | None,
        lengths: ArrayLike | None = None,
        settings: Settings | None = None,
    ) -> Iterator[Answers]:
        """Yield the features of a `predictor` that ends at `layer`, one batch at a time."""
        for piece in self._pieces(samples, lengths, settings, max_batches=1):
            yield piece.with_answers(predictor.features(piece.samples, piece.name_of, layer))

    def checked(self, samples: Any, who: str) -> tuple[np.ndarray, np.dtype]:
        """Check `samples`, and return them as a batch for `answer`, with the type to convert that batch to.

        `who` names the samples in error messages.
        """
        batch, preprocessing = self._as_raw(samples, who)
        self.members[0].check(batch, preprocessing, functools.partial(sample_of, who))
        return batch, self.members[0].sample_dtype(preprocessing)

    def has_source_layout(self, samples: ArrayLike) -> bool:
        """Return whether `samples` have the shape that an imported net's source takes."""
        if self.source is None:
            return False
        with contextlib.suppress(ValueError):  # Images of several sizes have no common shape.
            return np.shape(samples)[1:] == self.source.inputs[0].shape
        return False

    def as_tensors(self, samples: Any, lengths: ArrayLike | None) -> np.ndarray | None:
        """Return `samples` as a batch in the net's layout if they are its source's tensors, or else None."""
        if self.source is None or named_inputs(samples) or not self.has_source_layout(samples):
            return None
        given, preprocessing = np.asarray(samples), self.source.preprocessing
        # Where the shape fits both, the samples count as raw, unless the net has no preprocessing at all.
        could_be_raw = given.dtype.kind != "f" or given.shape[1:] == self.sample_shape
        if could_be_raw and not self.trained.is_bare:
            return None
        batch = self.source.inputs[0].from_source(given, preprocessing.raw_shape)
        return preprocessing.inputs.checked(batch, "The input", lengths)

    def in_source_layout(self, answers: np.ndarray) -> np.ndarray:
        """Return `answers` as an imported net's source would give them."""
        assert self.source is not None
        return self.source.outputs[0].to_source(answers, has_batch=True)

    def _pieces(
        self, samples: Any, lengths: ArrayLike | None, settings: Settings | None, max_batches: int
    ) -> Iterator[Piece]:
        """Read or check `samples`, and yield them in pieces of at most `max_batches` batches."""
        batches: Iterable[Batch]
        if (items := named_inputs(samples)) is None:
            batches = [Batch([], self._as_raw(samples, "The input", lengths)[0])]
        elif lengths is not None:
            raise BadFormatError("lengths are for an array of padded sequences, and not for files.")
        else:
            batches = self._read(items, settings or Settings())
        return in_pieces(batches, self.batch_size, max_batches)

    def _read(self, items: list[Item], settings: Settings) -> Iterator[Batch]:
        """Yield the samples of files, through the first preprocessing that fits. No warning is repeated."""
        findings, warned, is_empty = Findings(), set[str](), True
        for files in self.preprocessing.inputs.groups(items, findings):
            start = functools.partial(_start_reading, files, settings, findings)
            for batch in first_that_fits(self.preprocessings, start):
                new_warnings = [each for each in dict.fromkeys(findings.warnings) if each not in warned]
                Findings(warnings=new_warnings).log_warnings()
                warned.update(findings.warnings)
                findings.warnings.clear()
                if len(batch.samples):
                    is_empty = False
                    yield batch
        if is_empty:
            raise LoaderError("There are no samples to read.")

    def _as_raw(
        self, samples: Any, who: str, lengths: ArrayLike | None = None
    ) -> tuple[np.ndarray, Preprocessing]:
        """Return `samples` as a checked batch of raw samples, with the preprocessing that takes them."""
        default = self.preprocessings[0]
        # Sequences always get the full check, since only their format can tell whether zeros are padding.
        if lengths is None and not default.reader.reads_sequences and _is_ready(samples, default):
            return samples, default
        return as_raw_samples(self.preprocessings, samples, who, lengths)


def _start_reading(
    files: list[Item], settings: Settings, findings: Findings, preprocessing: Preprocessing
) -> Iterator[Batch]:
    """Return the batches of `files`. The first is read at once, to show whether `preprocessing` fits them."""
    batches = preprocessing.inputs.batches(files, settings, findings)
    # An iterator drops its list once it is exhausted, so the first batch does not stay in memory.
    first = iter(list(itertools.islice(batches, 1)))
    return itertools.chain(first, batches)


def _is_ready(samples: Any, preprocessing: Preprocessing) -> bool:
    """Return whether `samples` need no conversion and have no fault. That is quicker than a full check."""
    inputs = preprocessing.inputs
    if type(samples) is not np.ndarray or samples.dtype != inputs.dtype or samples.shape[1:] != inputs.shape:
        return False
    return samples.dtype.kind == "u" or bool(np.isfinite(samples).all())
