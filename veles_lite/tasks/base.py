"""The base class of tasks, and their registry.

A task is a kind of target, such as classes or masks. It holds all that depends on that kind: how labels are
encoded, the default loss, the metrics, and how predictions are decoded and shown.

The loader, the layers and the report all import the tasks, so a task cannot import them. It works on
ndarrays, names its loss as ``loss_function`` does, and describes its part of the report with a `Gallery`.

A task's *answers* are the net's predictions. ``Dataset.answers``, though, has the data's labels or targets.
"""

from __future__ import annotations

import enum
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

import numpy as np

from veles_lite.error import ConfigError, LoaderError
from veles_lite.support.remedies import keyword, remedy
from veles_lite.support.spelling import nearest_hint
from veles_lite.support.text import quoted
from veles_lite.tasks.metrics import METRICS, Figures, Metric
from veles_lite.tasks.tallies import MeasureTally, RegressionTally, Tally

if TYPE_CHECKING:
    from veles_lite.loader.findings import Findings
    from veles_lite.loader.formats.base import Format
    from veles_lite.loader.formats.dataset import Dataset

Shape = tuple[int, ...]
#: One value in a row of results. None leaves the cell empty.
Cell = str | float | None
#: Of a long answer, only this many values are shown.
_VALUES_SHOWN = 4
_tasks: dict[str, type[Task]] = {}


class Takes(enum.Enum):
    """The kind of label or target that a task needs for each sample.

    It tells a format how to read a column.
    """

    CLASS = enum.auto()
    NUMBERS = enum.auto()
    YES_OR_NO = enum.auto()
    #: A class for each pixel or step.
    MASK = enum.auto()
    #: The samples are their own targets.
    NOTHING = enum.auto()


class Given(NamedTuple):
    """The labels or targets of all samples as the data holds them. It is the argument of `Task.encode`."""

    values: np.ndarray
    #: The names of the classes, if `values` are their numbers; or the names of the yes/no columns.
    names: list[str] | None
    #: The name of the data, for error messages.
    who: str
    #: A function from a sample's index to its name, for error messages.
    name_of: Callable[[int], str]
    #: The index of the first training sample. Those before it are for testing or validation.
    first_training: int = 0


class Frame(NamedTuple):
    """Where the net's input lies within the original image."""

    #: The image's height and width.
    size: tuple[int, int]
    #: The top, left, bottom and right of the input, in the image's pixels. With padding it exceeds the image.
    region: tuple[float, float, float, float]


class Gallery(NamedTuple):
    """How the report shows single samples."""

    #: ``"mistakes"`` shows misclassified samples, and ``"errors"`` a table and a scatter plot. ``"images"``
    #: shows each target above its output, and ``"overlays"`` draws both on the input with `Task.drawn`.
    layout: Literal["mistakes", "errors", "images", "overlays"]
    title: str
    #: The name and the format of the error that `Task.judge` gives for each sample.
    badness: Metric


class Recipe(NamedTuple):
    """A task's defaults for the workflow that ``veles-lite new`` writes. None lets the data decide."""

    #: The type of the last layer, unless the task has an answer for each pixel.
    head: str = "all2all"
    #: Whether the loss takes ``class_weights``.
    weighs_classes: bool = False
    #: Extra keywords for the evaluator.
    loss_settings: Mapping[str, Any] = {}
    minibatch_size: int | None = None
    epochs: int | None = None


class Task:
    """A kind of target. Defining a subclass registers it under its ``NAME``, the loader's ``targets``.

    The class methods say how data becomes targets and how a net learns them. An instance belongs to one
    output of one model, and scores, decodes and displays its *answers*. Those are the net's outputs after
    ``ACTIVATION``, in the targets' own units. The defaults treat the answers as plain numbers. `measure`,
    `file` and `drawn` have no default, and are needed only with ``METRICS``, a ``SUFFIX`` or overlays.
    """

    NAME: ClassVar[str]
    #: If the user names no task, `suits` is tried from the highest priority down. Built-in tasks are below 0.
    PRIORITY: ClassVar[int] = 0
    #: The kind of label or target that the data must have for each sample.
    TAKES: ClassVar[Takes] = Takes.NUMBERS
    #: Whether the loader serves class numbers as ``minibatch_labels``, rather than ``minibatch_targets``.
    HAS_LABELS: ClassVar[bool] = False
    #: Whether the net gives its answer at each pixel or step, and the targets are class numbers in bytes.
    PER_PIXEL: ClassVar[bool] = False
    #: Whether the loader may normalise the targets. Answers are then scaled back.
    IS_NORMALIZED: ClassVar[bool] = False
    #: The default ``loss_function``, and the keywords of its evaluator.
    LOSS: ClassVar[str | Mapping[str, str] | type] = "mse"
    LOSS_SETTINGS: ClassVar[Mapping[str, Any]] = {}
    #: The function that turns the net's outputs into answers: ``"softmax"``, ``"sigmoid"`` or None.
    ACTIVATION: ClassVar[str | None] = None
    #: Other values of ``targets`` that select this task when they are combined with its loss.
    ALSO_CALLED: ClassVar[tuple[str, ...]] = ()
    #: The metrics that `measure` gives. Epochs are ranked by the first.
    METRICS: ClassVar[Mapping[str, Metric]] = {}
    #: The defaults of the workflow that ``veles-lite new`` writes.
    RECIPE: ClassVar[Recipe] = Recipe()
    #: The name of a decoded value in results, and its format spec on a terminal.
    NOUN: ClassVar[str] = "output"
    SPEC: ClassVar[str] = ".6g"
    #: Whether answers refer to positions in an image. The methods for prediction then get its `Frame`.
    LOCATES: ClassVar[bool] = False
    #: The suffix and the media type of the `file` that each answer makes, if it makes one.
    SUFFIX: ClassVar[str | None] = None
    MEDIA_TYPE: ClassVar[str] = "application/octet-stream"

    def __init_subclass__(cls) -> None:
        if "NAME" not in vars(cls):
            return
        if cls.NAME in _tasks and _tasks[cls.NAME].__module__.startswith(f"{__package__}."):
            raise ConfigError(f"{cls.NAME!r} is a built-in task: give {cls.__name__} another NAME.")
        if cls.ACTIVATION not in (None, "softmax", "sigmoid"):
            raise ConfigError(
                f'ACTIVATION of {cls.__name__} is "softmax", "sigmoid" or None, not {cls.ACTIVATION!r}.'
            )
        _register_metrics(cls)
        _tasks[cls.NAME] = cls

    def __init__(
        self,
        shape: Shape,
        class_names: Sequence[str] | None = None,
        threshold: float | None = None,
        reader: Format | None = None,
    ) -> None:
        #: The shape of one sample's answer, and its number of values.
        self.shape, self.size = tuple(shape), math.prod(shape)
        #: The names from `encode`. A number is added to a name that several classes share.
        self.class_names = _number_duplicates(class_names or ())
        #: The decision threshold, which is the lowest probability that means yes, or None.
        self.threshold = threshold
        #: The reader of the training data, if it is known.
        self.reader = reader

    # From data to targets

    @classmethod
    def suits(cls, dataset: Dataset) -> bool:
        """Return whether to choose this task if the user names none.

        Data without labels is offered only to tasks that take `Takes.NOTHING`.
        """
        return False

    @classmethod
    def describe(cls, dataset: Dataset, findings: Findings) -> str:
        """Return the end of the sentence "Predicts ...", which a run prints when it starts.

        An override may add warnings about the labels to `findings`.
        """
        return f"{answer_source(dataset)} as {cls.NAME}"

    @classmethod
    def encode(cls, given: Given) -> tuple[np.ndarray, list[Any]]:
        """Check the labels or targets, and return a row of numbers for each sample and any class names."""
        if given.values.dtype.kind not in "buif":
            advice = remedy("If they are classes, set {}.", keyword("targets", "labels"))
            raise LoaderError(f"The targets of {given.who} are not numbers. {advice}")
        return given.values[:, None] if given.values.ndim == 1 else given.values, []

    @classmethod
    def strata(cls, targets: np.ndarray) -> np.ndarray | None:
        """Return an integer for each sample by which to stratify the split, or None.

        A task with ``HAS_LABELS`` is always stratified by its labels.
        """
        return None

    @classmethod
    def moved(cls, targets: np.ndarray, regions: np.ndarray) -> np.ndarray:
        """Return a batch of targets, transformed as the pipeline cropped, shifted or mirrored their images.

        Each row of `regions` has the top, left, bottom and right of what the net sees, as fractions of the
        raw sample. Left exceeds right if the image is mirrored. Without an override, targets that are images
        are transformed like their samples, and others stay unchanged.
        """
        return targets

    @classmethod
    def overrides_moved(cls) -> bool:
        """Return whether the task overrides `moved`."""
        return any("moved" in vars(each) for each in cls.__mro__ if each is not Task)

    # Training

    @classmethod
    def output_shape(cls, target_shape: Shape, class_count: int) -> Shape:
        """Return the shape of the net's output for one sample. The last layer takes its size from it."""
        return target_shape

    @classmethod
    def answer_shape(cls, output_shape: Shape, target_shape: Shape) -> Shape:
        """Return the shape in which one sample's output is scored. A flat output takes its target's shape."""
        return (target_shape if math.prod(target_shape) == math.prod(output_shape) else output_shape) or (1,)

    @classmethod
    def reads_outputs_like(cls, other: type[Task]) -> bool:
        """Return whether a loss that is made for the `other` task works for this one too."""
        return all(getattr(cls, x) == getattr(other, x) for x in ("HAS_LABELS", "PER_PIXEL", "ACTIVATION"))

    def measure(self, answers: np.ndarray, targets: np.ndarray) -> Figures:
        """Compute the ``METRICS`` from the answers and the targets of a whole set."""
        raise ConfigError(f"{type(self).__name__} has METRICS, and does not define measure.")

    def tally(self, training_mean: np.ndarray | None) -> Tally:
        """Return an accumulator for the metrics. `training_mean` is the mean training target, if known."""
        if self.METRICS:
            return MeasureTally(self.shape, training_mean, tuple(self.METRICS), self.measure)
        return RegressionTally(self.shape, training_mean)

    def has_threshold(self, is_weighted: bool) -> bool:
        """Return whether validation chooses a threshold. `is_weighted` means that classes have weights."""
        return False

    def best_by(self, is_weighted: bool) -> str:
        """Return the metric that ranks epochs. In a task without accuracy, ``"accuracy"`` means the loss."""
        return next(iter(self.METRICS), "accuracy")

    # Prediction

    def decode(self, answers: np.ndarray) -> np.ndarray:
        """Turn a batch of answers into the numbers or text that ``predict_classes`` returns."""
        return answers

    def in_image(self, answer: np.ndarray, frame: Frame | None) -> Any:
        """Decode one answer. A task that ``LOCATES`` overrides this to use the original image's pixels."""
        return self.decode(answer[None])[0]

    def columns(self) -> list[str]:
        """Return the column names for `rows`."""
        count = self._decoded_values(np.zeros(self.shape, np.float32), None).size
        if (names := self._value_names(count)) is not None:
            return names
        return [self.NOUN] if count == 1 else [f"{self.NOUN}_{index}" for index in range(count)]

    def rows(self, answer: np.ndarray, frame: Frame | None) -> list[list[Cell]]:
        """Return one sample's rows in a table of results. A detector would give one for each object."""
        return [cells_of(self._decoded_values(answer, frame))]

    def record(self, answer: np.ndarray, frame: Frame | None) -> dict[str, Any]:
        """Return one sample's result as a dict for JSON. The answer holds NaN if the net overflowed."""
        values = self._decoded_values(answer, frame)
        record = {self.NOUN: to_json_values(values)}
        if (names := self._value_names(values.size)) is not None:
            record["values"] = dict(zip(names, to_json_values(values.reshape(-1)), strict=True))
        return record

    def footnote(self) -> str:
        """Return the text that ``predict`` prints below its table."""
        return ""

    def file(self, answer: np.ndarray, frame: Frame | None) -> bytes:
        """Return the content of one sample's output file. Only a task with a ``SUFFIX`` needs this."""
        raise ConfigError(f"{type(self).__name__} has a SUFFIX, and does not define file.")

    def has_written(self, path: Path) -> bool:
        """Return whether `file` made the file at `path`. No other file is overwritten."""
        return False

    # The server

    def description(self) -> dict[str, Any]:
        """Return what the server tells a client about the answers, besides the classes and the threshold."""
        names = [] if self.class_names or self.reader is None else self.reader.value_names
        return {"gives": self.NAME, "value_names": names, "mask_colours": []}

    def served(self, answer: np.ndarray, frame: Frame | None) -> dict[str, Any]:
        """Return the `record`, plus anything else that the server's web page needs to show it."""
        return self.record(answer, frame)

    def working_bytes(self, frame: Frame | None) -> int:
        """Estimate the memory that `served` or `file` needs for one answer, if that grows with the image."""
        return 0

    # The report

    def gallery(self, are_images: bool) -> Gallery | None:
        """Return how the report shows single samples, or None to show none.

        `are_images` says whether the answers have the shape of images.
        """
        if are_images and not self.decodes:
            return Gallery("images", "Outputs", Metric("mean squared error", ".3g"))
        return Gallery("errors", "Largest errors", Metric("Error²", ",.5g"))

    def judge(self, answers: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return three arrays for a batch: each sample's error, and its true and predicted value for display.

        The report shows the largest errors, and skips negative ones. In a ``"mistakes"`` gallery the
        predicted values are decoded later, when the threshold is known.
        """
        targets = targets.reshape(answers.shape)
        errors = np.square(answers - targets).reshape(len(answers), -1).mean(1)
        return errors, np.asarray(self.decode(targets)), np.asarray(self.decode(answers))

    def spelled(self, value: np.ndarray) -> str:
        """Return a few words for one true or predicted value from `judge`."""
        return format_values(value, 5)

    def drawn(self, image: np.ndarray, value: np.ndarray) -> np.ndarray:
        """For ``"overlays"``: draw a value from `judge` on its input image, of RGB values from 0 to 1."""
        raise ConfigError(f"{type(self).__name__} asks for overlays, and does not define drawn.")

    def legend(self) -> list[tuple[str, str | None]]:
        """For ``"overlays"``: return names, each with its colour as ``#rrggbb``, or None for transparent."""
        return []

    @property
    def decodes(self) -> bool:
        """Whether the task overrides `decode`."""
        return type(self).decode is not Task.decode

    def _decoded_values(self, answer: np.ndarray, frame: Frame | None) -> np.ndarray:
        """Return the decoded values that the default `rows` and `record` hold."""
        if self.decodes and np.isnan(answer).any():
            return np.full(self._decoded_values(np.zeros_like(answer), frame).shape, np.nan)
        return np.asarray(self.in_image(answer, frame))

    def _value_names(self, count: int) -> list[str] | None:
        """Return the data's names for `count` target columns, or None unless it names exactly those."""
        names = [] if self.reader is None else self.reader.value_names
        return list(names) if len(names) == count > 1 else None


def tasks() -> list[type[Task]]:
    """Return all tasks, in the order in which they are tried on data."""
    # PRIORITY is not inherited. Reversing makes the task that was defined last win among equals.
    return sorted(_tasks.values(), key=lambda each: vars(each).get("PRIORITY", 0))[::-1]


def task_for(dataset: Dataset) -> type[Task]:
    """Return the task that the data's format names, or else the first whose `Task.suits` accepts the data.

    An inherited `suits` does not count, or a subclass of `Classes` would take over all classification.
    """
    if dataset.targets is not None and dataset.answers is not None:
        return task_named(dataset.targets)
    candidates = [task for task in tasks() if "suits" in vars(task)]
    is_unlabelled = dataset.answers is None
    return next(
        task for task in candidates if (task.TAKES is Takes.NOTHING) == is_unlabelled and task.suits(dataset)
    )


def task_named(name: str) -> type[Task]:
    """Return the task whose ``NAME`` is `name`."""
    if not isinstance(name, str) or name not in _tasks:
        advice = remedy(
            "For a task of your own, give the file that defines it with {}.",
            keyword("workflow"),
            otherwise="A task of your own has to be imported first.",
        )
        raise ConfigError(f"targets cannot be {quoted(name)}. {nearest_hint(name, _tasks)} {advice}")
    return _tasks[name]


def expected(targets: str | None) -> Takes | None:
    """Return what the task named `targets` needs from the data, or None if `targets` is None."""
    return None if targets is None else task_named(targets).TAKES


def answer_source(dataset: Dataset) -> str:
    """Return where the labels of `dataset` come from, for a message."""
    return dataset.answer_source or "the label"


def cells_of(values: np.ndarray) -> list[Cell]:
    """Return `values` as a flat list. Floats keep their shortest form, so that float32 0.1 stays 0.1."""
    flat = values.reshape(-1)
    return [float(str(value)) for value in flat] if flat.dtype.kind == "f" else flat.tolist()


def to_json_values(values: np.ndarray) -> Any:
    """Return `values` as nested lists for JSON, with None in place of NaN and infinity."""
    is_finite = values.dtype.kind != "f" or np.isfinite(values).all()
    return values.tolist() if is_finite else np.where(np.isfinite(values), values, np.array(None)).tolist()


def format_values(values: np.ndarray, digits: int) -> str:
    """Format the first few of `values` with this many significant digits."""
    flat = np.reshape(values, -1)
    spec = f".{digits}g" if flat.dtype.kind in "uif" else ""
    shown = [format(value, spec) for value in flat[:_VALUES_SHOWN]]
    return ", ".join([*shown, "…"] if len(flat) > _VALUES_SHOWN else shown)


def _number_duplicates(names: Sequence[str]) -> list[str]:
    """Return `names` with its index added to each one that occurs several times."""
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} ({number})" for number, name in enumerate(names)]


def _register_metrics(task: type[Task]) -> None:
    """Add a task's metrics to `METRICS`. Tasks that share a metric's name must agree on ``is_error``."""
    for name, metric in task.METRICS.items():
        if METRICS.setdefault(name, metric).is_error != metric.is_error:
            raise ConfigError(
                f"The metric {name!r} exists, with is_error={not metric.is_error}. "
                f"Give that of {task.__name__} another name."
            )
