"""A trained net that is ready to use."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import threading
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from veles_lite._engine.fallback import with_fallback
from veles_lite._support.ranges import require_number
from veles_lite.backends import Device, device_from
from veles_lite.error import BadFormatError, ConfigError
from veles_lite.loader._findings import sample_of
from veles_lite.loader._inputs import named_inputs
from veles_lite.loader.formats.options import Settings
from veles_lite.loader.formats.sequences.given import warn_of_zeros
from veles_lite.loader.pipeline.sizing import at_input_size
from veles_lite.memory import Array
from veles_lite.net._admission import admission_of
from veles_lite.prediction._features import ending_at, feature_layer
from veles_lite.prediction._intake import Intake
from veles_lite.prediction._masks import mask_of, own_sizes
from veles_lite.prediction._results import classes_of, in_target_units, without_overflows
from veles_lite.snapshots._container import Snapshot
from veles_lite.snapshots._stored_net import missing_types
from veles_lite.snapshots._trained import revive
from veles_lite.workflow import Workflow


class Model:
    """The net of a snapshot with its preprocessing, as `veles_lite.load_model` gives it."""

    @with_fallback
    def __init__(
        self, snapshot: Snapshot, device: Device | str | None, batch_size: int, workflow: Workflow | None
    ) -> None:
        require_number("a model", "batch_size", batch_size, 1, whole=True)
        device = device_from(device)
        self.device, self.batch_size = device, int(batch_size)
        self._net = net = revive(snapshot, device, self.batch_size, workflow)
        #: For `features`, without the optimiser's state; None where the workflow's own units run.
        self._snapshot = None if missing_types(snapshot) is None else dataclasses.replace(snapshot, units={})
        #: The layer whose features were asked for last, and the model that ends there.
        self._shortened: tuple[str | None, Model] | None = None
        if len(net.lowered.inputs) + len(net.lowered.outputs) > 2:
            raise BadFormatError(
                f"The net of {snapshot.path} has several inputs or outputs: use import_model(...).run for it."
            )
        # Samples come as the loader read them, or as resized and cropped already.
        with snapshot.trusting():
            self._ways = [(net.preprocessing, Intake(net.preprocessing, net.lowered, device))]
            with contextlib.suppress(BadFormatError):  # A step before the crop needs the whole picture.
                if (sized := at_input_size(net.preprocessing)).raw_shape != net.preprocessing.raw_shape:
                    self._ways.append((sized, Intake(sized, net.lowered, device)))
        device._finish_builds()
        self._admission = admission_of(net.lowered)
        self._is_in_other_layout = net.is_bare and bool(net.lowered.net._source.inputs)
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
        return self._first_that_fits(lambda preprocessing, _: preprocessing.read(paths, **options))

    def predict(self, samples: Any) -> np.ndarray:
        """A row for each raw sample: its classes' probabilities, or values in the units of the targets.

        Samples may also be one or several paths, PIL images of any size, or a list of sequences.
        A net that learnt from a table also takes a data frame, whose columns it finds by their names.
        An imported net that has not been trained here also takes its source's layout, and answers in it.
        """
        samples = self._read_if_named(samples)
        return self._in_layout_of(samples, self._answer(self._in_our_layout(samples), "sample {}".format))

    def predict_classes(self, samples: Any) -> Any:
        """What `predict` comes to, by `threshold`: each sample's class number, or a truth value for each tag.

        Masks come as a list, with a class number for each pixel, and for files and PIL images at their own
        size.
        """
        if self.class_names is None:
            raise ConfigError("This model gives numbers, not classes: use predict.")
        named = named_inputs(samples)
        batch = None if named is None else self._preprocessing._inputs.read(named, Settings())
        answers = self.predict(batch.samples if batch else samples)
        if self._preprocessing.targets != "masks":
            return classes_of(answers, self._preprocessing)
        sizes = own_sizes(batch.pictures if batch else None, len(answers))
        return [
            mask_of(answer, size, self._preprocessing) for answer, size in zip(answers, sizes, strict=True)
        ]

    def features(self, samples: Any, layer: str | None = None) -> np.ndarray:
        """The output of `layer` for each raw sample, channels last. By default it is the one before the head.

        The first call for a layer builds the net that ends there.
        """
        samples = self._in_our_layout(self._read_if_named(samples))
        if self._snapshot is None:
            return self._features(samples, "sample {}".format, layer)
        with self._lock:
            if self._shortened is None or self._shortened[0] != layer:
                self._shortened = (
                    layer,
                    Model(ending_at(self._snapshot, layer), self.device, self.batch_size, None),
                )
            model = self._shortened[1]
        return model._features(samples, "sample {}".format)

    @property
    def _members(self) -> list[Model]:
        return [self]

    def _read_if_named(self, samples: Any) -> Any:
        if (named := named_inputs(samples)) is None:
            return samples
        return self._first_that_fits(lambda preprocessing, _: preprocessing._inputs.read(named, Settings()))[
            1
        ]

    def _is_in_their_layout(self, samples: ArrayLike) -> bool:
        return self._is_in_other_layout and np.shape(samples)[1:] == self._net.inputs[0].shape

    def _in_our_layout(self, samples: ArrayLike) -> ArrayLike:
        if self._is_in_their_layout(samples):
            return self._net.inputs[0].to_ours(np.asarray(samples), self.sample_shape)
        return samples

    def _in_layout_of(self, samples: ArrayLike, answers: np.ndarray) -> np.ndarray:
        if self._is_in_their_layout(samples):
            return self._net.outputs[0].to_theirs(answers, has_batch=True)
        return answers

    def _checked(
        self, samples: Any, who: str, name_of: Callable[[int], str] | None = None
    ) -> tuple[np.ndarray, Intake]:
        """`samples` as a batch without a fault, and its way into the net."""
        if _is_ready(samples, usual := self._ways[0][1]):
            batch, intake = samples, usual
        else:
            batch, intake = self._first_that_fits(lambda p, way: (p._inputs.checked(samples, who), way))
        if self._admission:
            preprocessing = next(each for each, way in self._ways if way is intake)
            self._admission.check(
                [preprocessing.transform(batch)], name_of or functools.partial(sample_of, who)
            )
        return batch, intake

    def _answer(self, samples: ArrayLike, name_of: Callable[[int], str]) -> np.ndarray:
        return in_target_units(self._compute(samples, name_of, self._net.output), self._net.preprocessing)

    def _features(
        self, samples: ArrayLike, name_of: Callable[[int], str], layer: str | None = None
    ) -> np.ndarray:
        """Of a net that ends in them, or of a workflow's own units, which keep every output."""
        lowered, output = self._net.lowered, self._net.output
        if self._snapshot is None:
            name = feature_layer(lowered.net, layer)
            output = lowered.units[name].output if name in lowered.units else self._net.input
        return self._compute(samples, name_of, output)

    def _compute(self, samples: ArrayLike, name_of: Callable[[int], str], output: Array) -> np.ndarray:
        with self._lock, np.errstate(over="ignore", invalid="ignore"):
            batch, intake = self._checked(samples, "The input", name_of)
            warn_of_zeros(batch, self._preprocessing.reader.form)
            output.initialize(self.device)
            size = self.batch_size
            results = np.empty((len(batch), *output.shape[1:]), output.dtype)
            for start in range(0, len(batch), size):
                intake(batch[start : start + size], output, results[start : start + size])
        return without_overflows(results, name_of)

    def _first_that_fits(self, attempt: Any) -> Any:
        faults = []
        for preprocessing, intake in self._ways:
            try:
                return attempt(preprocessing, intake)
            except BadFormatError as error:
                faults.append(error)
        raise faults[0]


def _is_ready(samples: Any, intake: Intake) -> bool:
    """Whether `samples` need no conversion and hold no fault, which is quicker to tell than which one."""
    if not (
        type(samples) is np.ndarray and samples.dtype == intake.dtype and samples.shape[1:] == intake.shape
    ):
        return False
    return samples.dtype.kind == "u" or bool(np.isfinite(samples).all())
