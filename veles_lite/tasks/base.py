"""The base of all tasks.

Tasks lie below the loader, the layers and the report. They work on ndarrays, and name what they need of
those: a loss as ``loss_function`` does, and a part of the report as a `Gallery`.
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
from veles_lite.support.remedies import remedy, setting
from veles_lite.support.spelling import nearest_hint
from veles_lite.support.text import quoted
from veles_lite.tasks.metrics import METRICS, Figures, Metric
from veles_lite.tasks.tallies import Tally, ValueTally, WholeTally

if TYPE_CHECKING:
    from veles_lite.loader.findings import Findings
    from veles_lite.loader.formats.base import Format
    from veles_lite.loader.formats.dataset import Dataset

Shape = tuple[int, ...]
#: One value in a row of results. None leaves the cell empty.
Cell = str | float | None
_VALUES_SPELLED = 4
_tasks: dict[str, type[Task]] = {}


class Takes(enum.Enum):
    """What a task wants of the data for each sample, so that a format knows how to read a column."""

    CLASS = enum.auto()
    NUMBERS = enum.auto()
    YES_OR_NO = enum.auto()
    #: A class for each pixel or step.
    MASK = enum.auto()
    #: The samples are their own targets.
    NOTHING = enum.auto()


class Given(NamedTuple):
    """The answers of all samples as the data holds them, for `Task.encode`."""

    values: np.ndarray
    #: The names of the labels 0, 1, ..., where the format has numbered them; or of its yes/no columns.
    names: list[str] | None
    #: What the user calls the data, and a sample by its number.
    who: str
    name_of: Callable[[int], str]
    #: The samples before this one are for testing or validation.
    first_training: int = 0


class Frame(NamedTuple):
    """Where the net's input lies in the image that it was made of."""

    #: The image's height and width.
    size: tuple[int, int]
    #: The top, left, bottom and right of the input in the image's pixels. Padding lies outside them.
    region: tuple[float, float, float, float]


class Gallery(NamedTuple):
    """How the report shows single samples."""

    #: ``"mistakes"`` has the samples whose decoded answer is wrong; ``"errors"`` a table and a scatter plot;
    #: ``"images"`` the target above the output; ``"overlays"`` both as `Task.drawn` lays them on the input.
    layout: Literal["mistakes", "errors", "images", "overlays"]
    title: str
    #: What the badness of `Task.judge` is called, and its format.
    badness: Metric


class Recipe(NamedTuple):
    """What the workflow of ``veles-lite new`` chooses for a task. None leaves it to the samples."""

    #: The type of the last layer, unless the task has an answer for each pixel.
    head: str = "all2all"
    weighs_classes: bool = False
    #: More keywords of the evaluator.
    loss_settings: Mapping[str, Any] = {}
    minibatch_size: int | None = None
    epochs: int | None = None


class Task:
    """A kind of target. Defining a subclass registers it under its ``NAME``, the loader's ``targets``.

    The class says how data becomes targets and how a net learns them. An instance knows one output of one
    model, and scores, decodes and shows its answers. Answers are the net's outputs after ``ACTIVATION``, in
    the targets' own units. By default they are numbers, and `decode` is all that stands between them and
    the results.
    """

    NAME: ClassVar[str]
    #: Where no targets are named, tasks are asked from the highest priority down. The built-in ones are last.
    PRIORITY: ClassVar[int] = 0
    TAKES: ClassVar[Takes] = Takes.NUMBERS
    #: Whether the loader serves class numbers as ``minibatch_labels``, rather than ``minibatch_targets``.
    HAS_LABELS: ClassVar[bool] = False
    #: Whether the net gives its answer at each pixel or step, and the targets are class numbers in bytes.
    PER_PIXEL: ClassVar[bool] = False
    #: Whether the loader may normalise the targets. Answers are then scaled back.
    IS_NORMALIZED: ClassVar[bool] = False
    #: The default ``loss_function``, and the keywords of its evaluator.
    LOSS: ClassVar[Any] = "mse"
    LOSS_SETTINGS: ClassVar[Mapping[str, Any]] = {}
    #: What turns the net's outputs into answers: ``"softmax"``, ``"sigmoid"`` or nothing.
    ACTIVATION: ClassVar[str | None] = None
    #: Other ``targets`` that mean this task if they are given with its loss.
    ALSO_CALLED: ClassVar[tuple[str, ...]] = ()
    #: The metrics that `measure` gives. Epochs are ranked by the first.
    METRICS: ClassVar[Mapping[str, Metric]] = {}
    RECIPE: ClassVar[Recipe] = Recipe()
    #: What a decoded value is called in results, and its format on a terminal.
    NOUN: ClassVar[str] = "output"
    SPEC: ClassVar[str] = ".6g"
    #: Whether answers refer to places in an image, so that the methods below are given its `Frame`.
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
        #: That of one sample's answer.
        self.shape, self.size = tuple(shape), math.prod(shape)
        #: Those that `encode` gave. Classes that share a name, as ImageNet's two cranes do, get a number.
        self.class_names = _distinct(class_names or ())
        #: The least probability that means yes, if the model has one.
        self.threshold = threshold
        #: The record of the data's format, where it is known.
        self.reader = reader

    # From data to targets

    @classmethod
    def suits(cls, dataset: Dataset) -> bool:
        """Whether to take this task where none is named. Only one that takes nothing sees unlabelled data."""
        return False

    @classmethod
    def describe(cls, dataset: Dataset, findings: Findings) -> str:
        """The words after "Predicts" in the opening lines of a run. It may add doubts to `findings`."""
        return f"{answer_source(dataset)} as {cls.NAME}"

    @classmethod
    def encode(cls, given: Given) -> tuple[np.ndarray, list[Any]]:
        """Check the answers, and return the targets, a row for each sample, and the names of any classes."""
        if given.values.dtype.kind not in "buif":
            advice = remedy("If they are classes, set {}.", setting("targets", "labels"))
            raise LoaderError(f"The targets of {given.who} are no numbers. {advice}")
        return given.values[:, None] if given.values.ndim == 1 else given.values, []

    @classmethod
    def strata(cls, targets: np.ndarray) -> np.ndarray | None:
        """A whole number for each sample, of each of which a split gives every set its share; or None.

        Labels are their own strata.
        """
        return None

    @classmethod
    def moved(cls, targets: np.ndarray, regions: np.ndarray) -> np.ndarray:
        """A batch of targets after the pipeline has cropped, shifted or mirrored their images.

        A row of `regions` has the top, left, bottom and right of what the net sees, as shares of the raw
        sample. Left exceeds right where it is mirrored. Unless this is defined, targets that are images
        move as their samples do, and others stay as they are.
        """
        return targets

    @classmethod
    def moves_itself(cls) -> bool:
        """Whether it defines `moved`."""
        return any("moved" in vars(each) for each in cls.__mro__ if each is not Task)

    # Training

    @classmethod
    def output_shape(cls, target_shape: Shape, class_count: int) -> Shape:
        """What the net has to give for one sample. A last layer takes its size from this."""
        return target_shape

    @classmethod
    def answer_shape(cls, output_shape: Shape, target_shape: Shape) -> Shape:
        """The shape in which one sample's output is scored. A flat output takes that of its target."""
        return (target_shape if math.prod(target_shape) == math.prod(output_shape) else output_shape) or (1,)

    @classmethod
    def reads_outputs_like(cls, other: type[Task]) -> bool:
        """Whether a loss that is made for the `other` task serves this one too."""
        return all(getattr(cls, x) == getattr(other, x) for x in ("HAS_LABELS", "PER_PIXEL", "ACTIVATION"))

    def measure(self, answers: np.ndarray, targets: np.ndarray) -> Figures:
        """The ``METRICS`` of a whole pass over a set."""
        raise ConfigError(f"{type(self).__name__} has METRICS, and does not define measure.")

    def tally(self, usual: np.ndarray | None) -> Tally:
        """What gathers a pass for its metrics. `usual` is the mean target in training, if it is known."""
        if self.METRICS:
            return WholeTally(self.shape, usual, tuple(self.METRICS), self.measure)
        return ValueTally(self.shape, usual)

    def has_threshold(self, is_weighted: bool) -> bool:
        """Whether the tally is to choose a threshold on the validation set."""
        return False

    def best_by(self, is_weighted: bool) -> str:
        """The metric that ranks epochs. ``"accuracy"`` stands for the loss where there is none."""
        return next(iter(self.METRICS), "accuracy")

    # Prediction

    def decode(self, answers: np.ndarray) -> np.ndarray:
        """What a batch of answers comes to, as numbers or text. It is what ``predict_classes`` returns."""
        return answers

    def in_image(self, answer: np.ndarray, frame: Frame | None) -> Any:
        """For a task that ``LOCATES``: one decoded answer, in the pixels of its own image."""
        return self.decode(answer[None])[0]

    def columns(self) -> list[str]:
        """The headings of the `rows`."""
        count = self._values(np.zeros(self.shape, np.float32), None).size
        if (names := self._value_names(count)) is not None:
            return names
        return [self.NOUN] if count == 1 else [f"{self.NOUN}_{place}" for place in range(count)]

    def rows(self, answer: np.ndarray, frame: Frame | None) -> list[list[Cell]]:
        """One sample's rows in a table of results. There may be several, as for the objects in an image."""
        return [cells_of(self._values(answer, frame))]

    def record(self, answer: np.ndarray, frame: Frame | None) -> dict[str, Any]:
        """One sample's result as JSON holds it. The answer is NaN where the net has overflowed."""
        values = self._values(answer, frame)
        record = {self.NOUN: plain(values)}
        if (names := self._value_names(values.size)) is not None:
            record["values"] = dict(zip(names, plain(values.reshape(-1)), strict=True))
        return record

    def footnote(self) -> str:
        """What ``predict`` says below the table on a terminal."""
        return ""

    def file(self, answer: np.ndarray, frame: Frame | None) -> bytes:
        """For a task with a ``SUFFIX``: the content of one sample's file."""
        raise ConfigError(f"{type(self).__name__} has a SUFFIX, and does not define file.")

    def has_written(self, path: Path) -> bool:
        """Whether `path` is an earlier `file`, which alone may be replaced."""
        return False

    # The server

    def description(self) -> dict[str, Any]:
        """What a client needs to explain the answers, beside the classes and the threshold."""
        names = [] if self.class_names or self.reader is None else self.reader.value_names
        return {"gives": self.NAME, "value_names": names, "mask_colours": []}

    def served(self, answer: np.ndarray, frame: Frame | None) -> dict[str, Any]:
        """The `record`, and whatever else a page needs to show it."""
        return self.record(answer, frame)

    def working_bytes(self, frame: Frame | None) -> int:
        """About how much memory `served` or `file` takes for one answer, if that depends on its image."""
        return 0

    # The report

    def gallery(self, are_images: bool) -> Gallery | None:
        """How to show single samples, if at all. `are_images` says whether the answers can be drawn."""
        if are_images and not self.decodes:
            return Gallery("images", "Outputs", Metric("mean squared error", ".3g"))
        return Gallery("errors", "Largest errors", Metric("Error²", ",.5g"))

    def judge(self, answers: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For a batch: how bad each answer is, or less than 0 to pass it over; then what is true and what
        is predicted, to be shown. Among ``"mistakes"`` the predictions are decoded later, by the threshold.
        """
        targets = targets.reshape(answers.shape)
        errors = np.square(answers - targets).reshape(len(answers), -1).mean(1)
        return errors, np.asarray(self.decode(targets)), np.asarray(self.decode(answers))

    def spelled(self, value: np.ndarray) -> str:
        """What `judge` gave for one sample, in a few words."""
        return spelled_values(value, 5)

    def drawn(self, image: np.ndarray, value: np.ndarray) -> np.ndarray:
        """For ``"overlays"``: what `judge` gave for one sample, laid on its input of RGB values in 0 to 1."""
        raise ConfigError(f"{type(self).__name__} asks for overlays, and does not define drawn.")

    def legend(self) -> list[tuple[str, str | None]]:
        """For ``"overlays"``: names, each with its colour as ``#rrggbb`` or with None if it stays clear."""
        return []

    @property
    def decodes(self) -> bool:
        """Whether the answers come to anything but themselves."""
        return type(self).decode is not Task.decode

    def _values(self, answer: np.ndarray, frame: Frame | None) -> np.ndarray:
        """What the default rows and records hold."""
        if self.decodes and np.isnan(answer).any():
            return np.full(self._values(np.zeros_like(answer), frame).shape, np.nan)
        return np.asarray(self.in_image(answer, frame))

    def _value_names(self, count: int) -> list[str] | None:
        names = [] if self.reader is None else self.reader.value_names
        return list(names) if len(names) == count > 1 else None


def tasks() -> list[type[Task]]:
    """All tasks, in the order in which they are asked whether they suit some data."""
    return sorted(_tasks.values(), key=lambda each: vars(each).get("PRIORITY", 0))[::-1]


def task_for(dataset: Dataset) -> type[Task]:
    """The task that the data's format names, or else the first that suits. A subclass has to say so anew."""
    if dataset.targets is not None and dataset.answers is not None:
        return task_named(dataset.targets)
    asked = (each for each in tasks() if "suits" in vars(each))
    has_answers = dataset.answers is not None
    return next(x for x in asked if (x.TAKES is not Takes.NOTHING) == has_answers and x.suits(dataset))


def task_named(name: str) -> type[Task]:
    """The task whose ``NAME`` is `name`."""
    if not isinstance(name, str) or name not in _tasks:
        advice = remedy(
            "For a task of your own, give the file that defines it with {}.",
            setting("workflow"),
            otherwise="A task of your own has to be imported first.",
        )
        raise ConfigError(f"targets cannot be {quoted(name)}. {nearest_hint(name, _tasks)} {advice}")
    return _tasks[name]


def expected(targets: str | None) -> Takes | None:
    """What the task named `targets` wants of the data, or None if no task is named."""
    return None if targets is None else task_named(targets).TAKES


def answer_source(dataset: Dataset) -> str:
    return dataset.answer_source or "the label"


def cells_of(values: np.ndarray) -> list[Cell]:
    """Numbers get no more digits than their type holds."""
    flat = values.reshape(-1)
    return [float(str(value)) for value in flat] if flat.dtype.kind == "f" else flat.tolist()


def plain(values: np.ndarray) -> Any:
    """JSON has no NaN, so those become null."""
    is_whole = values.dtype.kind != "f" or np.isfinite(values).all()
    return values.tolist() if is_whole else np.where(np.isfinite(values), values, np.array(None)).tolist()


def spelled_values(values: np.ndarray, digits: int) -> str:
    """The first few."""
    flat = np.reshape(values, -1)
    spec = f".{digits}g" if flat.dtype.kind in "uif" else ""
    shown = [format(value, spec) for value in flat[:_VALUES_SPELLED]]
    return ", ".join([*shown, "…"] if len(flat) > _VALUES_SPELLED else shown)


def _distinct(names: Sequence[str]) -> list[str]:
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} ({number})" for number, name in enumerate(names)]


def _register_metrics(task: type[Task]) -> None:
    """Results, searches and reports know a metric by its name alone, so that must have one direction."""
    for name, metric in task.METRICS.items():
        if METRICS.setdefault(name, metric).is_error != metric.is_error:
            raise ConfigError(
                f"The metric {name!r} exists, with is_error={not metric.is_error}. "
                f"Give that of {task.__name__} another name."
            )
