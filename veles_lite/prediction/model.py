"""A trained net that is ready to use."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from veles_lite.backends import Device, OpenCLDevice, device_from
from veles_lite.engine.fallback import with_fallback
from veles_lite.error import BadFormatError, ConfigError, LoaderError
from veles_lite.loader import Batch, Preprocessing
from veles_lite.loader.findings import Findings, sample_of
from veles_lite.loader.formats.options import Settings
from veles_lite.loader.inputs import Item, named_inputs
from veles_lite.loader.pipeline.sizing import at_input_size
from veles_lite.memory import Array
from veles_lite.net.input_checks import admission_of
from veles_lite.prediction.features import ending_at, feature_layer
from veles_lite.prediction.frames import frame_of, frames_of
from veles_lite.prediction.intake import Intake
from veles_lite.prediction.pieces import Answers, Piece, in_pieces, joined
from veles_lite.prediction.results import in_target_units, without_overflows
from veles_lite.snapshots.container import Snapshot
from veles_lite.snapshots.stored_net import missing_types, stored_inputs
from veles_lite.snapshots.trained import Trained, revive
from veles_lite.support.ranges import require_number
from veles_lite.support.remedies import code, remedy, setting
from veles_lite.support.text import listed, quoted
from veles_lite.tasks import Frame, Task, task_named
from veles_lite.workflow import Workflow

_T = TypeVar("_T")
MOST_IN_A_BATCH = 1 << 20
#: A piece of the answers has about so many values, unless one batch has more.
_VALUES_OF_A_PIECE = 1 << 20
_BYTES_OF_A_VALUE = 4


class _Way(NamedTuple):
    """How samples of one shape and type get into the net, and what then becomes of its outputs."""

    preprocessing: Preprocessing
    intake: Intake


class Model:
    """The net of a snapshot with its preprocessing, as `veles_lite.load_model` gives it."""

    @with_fallback
    def __init__(
        self, snapshot: Snapshot, device: Device | str | None, batch_size: int, workflow: Workflow | None
    ) -> None:
        require_number("a model", "batch_size", batch_size, 1, whole=True)
        device = device_from(device)
        self.device, self.batch_size = device, int(batch_size)
        _refuse_huge_batches(snapshot, device, self.batch_size)
        self._net = net = revive(snapshot, device, self.batch_size, workflow)
        #: For `features`, without the optimiser's state; None where the workflow's own units run.
        self._snapshot = None if missing_types(snapshot) is None else dataclasses.replace(snapshot, units={})
        #: The layer whose features were asked for last, and the model that ends there.
        self._shortened: tuple[str | None, Model] | None = None
        _refuse_several_ends(net, snapshot)
        self._task_class = task_named(net.preprocessing.targets)
        # Samples come as the loader read them, or as resized and cropped already.
        with snapshot.trusting():
            self._ways = [self._way(net.preprocessing)]
            with contextlib.suppress(BadFormatError):  # A step before the crop needs the whole image.
                if (sized := at_input_size(net.preprocessing)).raw_shape != net.preprocessing.raw_shape:
                    self._ways.append(self._way(sized))
        #: An imported net as its source knows it, with the way for the tensors that the source takes.
        self._source: Trained | None = None if net.imported is None else net.for_tensors()
        self._tensor_way = (
            None if net.is_bare or self._source is None else self._way(self._source.preprocessing)
        )
        device.finish_builds()
        self._admission = admission_of(net.lowered)
        self._preprocessing, self._lock = net.preprocessing, threading.Lock()

    @property
    def class_names(self) -> list[str] | None:
        """What each output of a classifier stands for; None for other nets. A lone output is the second's."""
        return self._preprocessing.class_names

    @property
    def threshold(self) -> float | None:
        """The least probability that means yes, if the net has one."""
        return self._preprocessing.threshold

    @property
    def sample_shape(self) -> tuple[int, ...]:
        """The shape of one raw sample."""
        return self._preprocessing.raw_shape

    def read(
        self, paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]], **options: Any
    ) -> tuple[list[str], np.ndarray]:
        """The names and raw samples of image files, folders of them, tables and .npy files, in order.

        `options` end a doubt about a table: ``header``, ``decimal``, ``encoding`` and ``date_format``.
        """
        paths = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
        return self._first_that_fits(lambda way: way.preprocessing.read(paths, **options))

    def predict(self, samples: Any, *, lengths: ArrayLike | None = None) -> np.ndarray:
        """A row for each raw sample: its classes' probabilities, or values in the units of the targets.

        Samples may also be one or several paths, PIL images of any size, or a list of sequences. `lengths`
        are those of sequences that are padded with anything but NaN.
        A net that learnt from a table also takes a data frame, whose columns it finds by their names.
        An imported net that has not been trained here also takes its source's tensors, and answers alike.
        """
        if (tensors := self.as_tensors(samples, lengths)) is not None:
            return self._in_their_layout(self._answer(tensors, "sample {}".format))
        if isinstance(samples, np.ndarray):  # A small net would spend much of its time on pieces.
            return self._answer(self._as_raw(samples, "The input", lengths)[0], "sample {}".format)
        return joined(answers.values for answers in self._answers(samples, lengths))

    def predict_classes(self, samples: Any, *, lengths: ArrayLike | None = None) -> Any:
        """What `predict` comes to, by `threshold`: each sample's class number, or a truth value for each tag.

        Masks come as a list, with a class number for each pixel, and for files and PIL images at their own
        size. For a task of your own it is what that decodes.
        """
        if not (task := self.task).decodes:
            raise ConfigError("This model gives numbers, not classes: use predict.")
        pieces = self._answers(samples, lengths)
        if not task.LOCATES:
            return joined(task.decode(answers.values) for answers in pieces)
        return [
            task.in_image(answer, frame)
            for answers in pieces
            for answer, frame in zip(answers.values, self._frames(answers), strict=True)
        ]

    def features(
        self, samples: Any, layer: str | None = None, *, lengths: ArrayLike | None = None
    ) -> np.ndarray:
        """The output of `layer` for each raw sample, channels last. By default it is the one before the head.

        The first call for a layer builds the net that ends there.
        """
        model = self
        if self._snapshot is not None:
            with self._lock:
                if self._shortened is None or self._shortened[0] != layer:
                    shortened = Model(ending_at(self._snapshot, layer), self.device, self.batch_size, None)
                    self._shortened = layer, shortened
                model = self._shortened[1]
        if (tensors := self.as_tensors(samples, lengths)) is not None:
            return model._features(tensors, "sample {}".format, layer)
        return joined(answers.values for answers in model.all_features(samples, layer, lengths))

    # What the command line and the server use

    @property
    def _members(self) -> list[Model]:
        return [self]

    @property
    def task(self) -> Task:
        known = self._preprocessing
        return self._task_class(self._net.output.shape[1:], known.class_names, known.threshold, known.reader)

    def _frame(self, size: tuple[int, int] | None) -> Frame | None:
        """For an image of `size`, or for a raw sample; None unless the task locates things in images."""
        return frame_of(size, self._preprocessing) if self._task_class.LOCATES else None

    def _frames(self, answers: Answers) -> Sequence[Frame | None]:
        if not self._task_class.LOCATES:
            return [None] * len(answers.values)
        return frames_of(answers.images or [None] * len(answers.values), self._preprocessing)

    def _answers(
        self, samples: Any, lengths: Any = None, settings: Settings | None = None, warns: bool = True
    ) -> Iterator[Answers]:
        """The answers for all that a user may give, a few megabytes at a time. `settings` are for reading."""
        batches = max(1, _VALUES_OF_A_PIECE // self._net.output.size)
        for piece in self._pieces(samples, lengths, settings, batches, warns):
            yield piece.answered(self._answer(piece.samples, piece.name_of))

    def all_features(
        self, samples: Any, layer: str | None, lengths: Any = None, settings: Settings | None = None
    ) -> Iterator[Answers]:
        for piece in self._pieces(samples, lengths, settings, 1):
            yield piece.answered(self._features(piece.samples, piece.name_of, layer))

    def _checked(self, samples: Any, who: str) -> tuple[np.ndarray, Intake]:
        """`samples` as a batch that `_answer` is sure to take, and its way into the net."""
        batch, way = self._as_raw(samples, who)
        self._admit(batch, way, functools.partial(sample_of, who))
        return batch, way.intake

    def _answer(self, batch: np.ndarray, name_of: Callable[[int], str]) -> np.ndarray:
        """The answers for a batch of raw samples that have been checked."""
        outputs, way = self._compute(batch, name_of, self._net.output)
        return in_target_units(outputs, way.preprocessing)

    def _features(self, batch: np.ndarray, name_of: Callable[[int], str], layer: str | None) -> np.ndarray:
        return self._compute(batch, name_of, self._feature_array(layer))[0]

    def _feature_array(self, layer: str | None) -> Array:
        """The end of a net that was cut there; or the output of one of a workflow's own units."""
        if self._snapshot is not None:
            return self._net.output
        lowered = self._net.lowered
        name = feature_layer(lowered.net, layer)
        return lowered.units[name].output if name in lowered.units else self._net.input

    # From what is given to raw samples

    def _pieces(
        self, samples: Any, lengths: Any, settings: Settings | None, most_batches: int, warns: bool = True
    ) -> Iterator[Piece]:
        if (items := named_inputs(samples)) is None:
            return in_pieces(
                [Batch([], self._as_raw(samples, "The input", lengths)[0])], self.batch_size, most_batches
            )
        if lengths is not None:
            raise BadFormatError("lengths are for an array of padded sequences, and not for files.")
        return in_pieces(self._read(items, settings or Settings(), warns), self.batch_size, most_batches)

    def _read(self, items: list[Item], settings: Settings, warns: bool) -> Iterator[Batch]:
        """Each file takes the first way that fits it. Doubts are told as they arise."""
        inputs, findings, told, count = self._preprocessing.inputs, Findings(), set[str](), 0
        with findings.explaining():
            files = [
                (inputs.reader_of(file) is inputs.images, file) for file in inputs.files(items, findings)
            ]
        for are_images, run in itertools.groupby(files, lambda pair: pair[0]):
            alike = [file for _, file in run]
            # Images decode in parallel.
            for some in [alike] if are_images else ([file] for file in alike):
                for batch in self._first_that_fits(functools.partial(_begun, some, settings, findings)):
                    if warns:
                        new = [doubt for doubt in dict.fromkeys(findings.doubts) if doubt not in told]
                        Findings(doubts=new).warn()
                    told.update(findings.doubts)
                    findings.doubts.clear()
                    count += len(batch.samples)
                    if len(batch.samples):
                        yield batch
        if not count:
            raise LoaderError("There are no samples to read.")

    def _as_raw(self, samples: Any, who: str, lengths: Any = None) -> tuple[np.ndarray, _Way]:
        usual = self._ways[0]
        # Only the format can tell whether zeros pad a sequence.
        if lengths is None and usual.preprocessing.reader.form is None and _is_ready(samples, usual.intake):
            return samples, usual
        return self._first_that_fits(
            lambda way: (way.preprocessing.inputs.checked(samples, who, lengths), way)
        )

    def as_tensors(self, samples: Any, lengths: Any) -> np.ndarray | None:
        """`samples` as a checked batch in our layout, if they are what an imported net's source takes."""
        if self._source is None or named_inputs(samples) or not self._is_in_their_layout(samples):
            return None
        given, way = np.asarray(samples), self._tensor_way or self._ways[0]
        if self._tensor_way and (given.dtype.kind != "f" or given.shape[1:] == self.sample_shape):
            return None
        ours = self._source.inputs[0].to_ours(given, way.intake.shape)
        return way.preprocessing.inputs.checked(ours, "The input", lengths)

    def _is_in_their_layout(self, samples: ArrayLike) -> bool:
        if self._source is None:
            return False
        with contextlib.suppress(ValueError):  # Images of several sizes have no shape.
            return np.shape(samples)[1:] == self._source.inputs[0].shape
        return False

    def _in_their_layout(self, answers: np.ndarray) -> np.ndarray:
        assert self._source is not None
        return self._source.outputs[0].to_theirs(answers, has_batch=True)

    def _first_that_fits(self, attempt: Callable[[_Way], _T]) -> _T:
        faults = []
        for way in self._ways:
            try:
                return attempt(way)
            except BadFormatError as error:
                faults.append(error)
        raise faults[0]

    # Through the net

    def _way(self, preprocessing: Preprocessing) -> _Way:
        return _Way(preprocessing, Intake(preprocessing, self._net.lowered, self.device))

    def _admit(self, batch: np.ndarray, way: _Way, name_of: Callable[[int], str]) -> None:
        if self._admission:
            self._admission.check([way.preprocessing.transform(batch)], name_of)

    def _compute(
        self, batch: np.ndarray, name_of: Callable[[int], str], output: Array
    ) -> tuple[np.ndarray, _Way]:
        for way in (*self._ways, self._tensor_way):
            if way and _takes(way.intake, batch):
                break
        else:  # Another member of an ensemble has checked them.
            batch, way = self._as_raw(batch, "The input")
        with self._lock, np.errstate(over="ignore", invalid="ignore"):
            self._admit(batch, way, name_of)
            output.initialize(self.device)
            size = self.batch_size
            results = np.empty((len(batch), *output.shape[1:]), output.dtype)
            for start in range(0, len(batch), size):
                way.intake(batch[start : start + size], output, results[start : start + size])
        return without_overflows(results, name_of), way


def _begun(files: list[Item], settings: Settings, findings: Findings, way: _Way) -> Iterator[Batch]:
    """The batches of `files`, the first of which has been read, so that a misfit shows at once."""
    batches = way.preprocessing.inputs.batches(files, settings, findings)
    first = iter(list(itertools.islice(batches, 1)))  # Unlike the list, this lets go of the batch.
    return itertools.chain(first, batches)


def _takes(intake: Intake, batch: np.ndarray) -> bool:
    return batch.shape[1:] == intake.shape and (intake.dtype != np.uint8 or batch.dtype == np.uint8)


def _refuse_huge_batches(snapshot: Snapshot, device: Device, batch_size: int) -> None:
    """This comes before anything is allocated. A batch needs at least its input and its largest output."""
    advice = remedy("Lower {}.", setting("batch_size"))
    if batch_size > MOST_IN_A_BATCH:
        raise ConfigError(
            f"A batch of {batch_size:,} samples is above the limit of {MOST_IN_A_BATCH:,}. {advice}"
        )
    with snapshot.trusting():
        stored = snapshot.require_net()
        inputs = sum(math.prod(value.sample_shape) for value in stored_inputs(stored).values())
        outputs = [
            stored["output_shape"],
            *(layer.get("output_shape") or () for layer in stored["layers"] or ()),
        ]
        needed = batch_size * (inputs + max(map(math.prod, outputs))) * _BYTES_OF_A_VALUE
    if batch_size > 1 and needed > (memory := _memory_of(device)):
        raise ConfigError(
            f"A batch of {batch_size:,} samples takes more than {needed / 2**30:,.1f} GiB, and {device.name} "
            f"has {memory / 2**30:,.1f} GiB. {advice}"
        )


def _memory_of(device: Device) -> int:
    if isinstance(device, OpenCLDevice):
        return device.memory
    import psutil

    return psutil.virtual_memory().total


def _refuse_several_ends(net: Trained, snapshot: Snapshot) -> None:
    for side, ends in (("inputs", net.inputs), ("outputs", net.outputs)):
        if len(ends) > 1:
            advice = remedy(
                "Use {} for it.", code("import_model(...).run"), otherwise="Only the Python API can run it."
            )
            names = listed([quoted(end.name) for end in ends])
            raise BadFormatError(
                f"There are several {side} in {snapshot.path}, {names}, "
                f"and prediction takes one. {advice} {net.preprocessing.refusal or ''}".strip()
            )


def _is_ready(samples: Any, intake: Intake) -> bool:
    """Whether `samples` need no conversion and hold no fault, which is quicker to tell than which one."""
    if not (
        type(samples) is np.ndarray and samples.dtype == intake.dtype and samples.shape[1:] == intake.shape
    ):
        return False
    return samples.dtype.kind == "u" or bool(np.isfinite(samples).all())
