"""The data side of the estimators.

`FittedPreprocessing` carries the normalisation from one call of ``partial_fit`` to the next, and
`EstimatorLoader` serves the arrays of one call. The functions check data frames and fill their gaps.
"""

from __future__ import annotations

import copy
import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from veles_lite.loader import TRAIN, ArrayLoader, Preprocessing
from veles_lite.loader.formats.tables import TableFormat
from veles_lite.loader.pipeline.chain import for_evaluation
from veles_lite.loader.pipeline.conversions import ToDevice
from veles_lite.loader.pipeline.normalization import Normalize
from veles_lite.loader.pipeline.operation import Operation
from veles_lite.loader.pipeline.stages import HostStages, plan
from veles_lite.loader.schedule import Position
from veles_lite.loader.splitting import Split
from veles_lite.loader.targets import Targets, checked_targets, checked_weights
from veles_lite.support.text import listed, quoted
from veles_lite.workflow import Workflow

_log = logging.getLogger("veles_lite")


class FittedPreprocessing(NamedTuple):
    """The preprocessing that the first loader has fitted to its data, for later calls of `partial_fit`."""

    #: What prediction uses. Its pipeline is a list of plain descriptions, without augmentation or `ToDevice`.
    preprocessing: Preprocessing
    #: The operations that training runs, with any augmentation.
    operations: list[Operation]

    def with_constants_as_numbers(self) -> FittedPreprocessing:
        """Return this with a table's constant columns as numbers, since they may vary later."""
        if not isinstance(reader := self.preprocessing.reader, TableFormat):
            return self
        if all(each.kind != "constant" for each in reader.columns):
            return self
        columns = [
            replace(each, kind="number") if each.kind == "constant" else each for each in reader.columns
        ]
        return self._replace(
            preprocessing=replace(self.preprocessing, reader=replace(reader, columns=columns))
        )

    def with_scales_from(self, samples: np.ndarray) -> FittedPreprocessing:
        """Return this with a scale for each column that was constant so far but varies in `samples`.

        The ``std`` of such a column was stored as infinity, so that it normalises to 0. Its mean stays, so
        the net's predictions for the earlier samples do not change.
        """
        operations, stored_pipeline = list(self.operations), list(self.preprocessing.pipeline)
        result = self
        for index, old in enumerate(self.operations):
            if not isinstance(old, Normalize) or not np.isinf(old.std).any():
                continue
            # Run the steps before the normalisation on the new samples.
            before = [step for step in for_evaluation(operations[:index]) if not isinstance(step, ToDevice)]
            state = self.preprocessing.raw_state(len(samples))
            rows = HostStages(plan(before, state))(samples.astype(state.dtype), np.arange(len(samples)))
            spread = np.sqrt(np.mean(np.square(rows - old.mean), 0))
            if not (has_varied := np.isinf(old.std) & (spread > 0)).any():
                continue
            new = Normalize(old.mean, np.where(has_varied, spread, old.std), old.dtype)
            operations[index] = new
            # The stored pipeline has no augmentation or ToDevice, so this step has another index there.
            stored_pipeline[len(before)] = Preprocessing.describe_operation(new)
            result = FittedPreprocessing(replace(self.preprocessing, pipeline=stored_pipeline), operations)
        return result


class EstimatorLoader(ArrayLoader):
    """Serves arrays whose labels are indices into `classes`. A batch need not contain every class.

    If `earlier` has what an earlier loader fitted, this one uses that, and computes no statistics itself.
    """

    def __init__(
        self,
        workflow: Workflow,
        *,
        classes: list[str],
        earlier: FittedPreprocessing | None = None,
        **kwargs: Any,
    ) -> None:
        if earlier is not None:
            kwargs |= {"pipeline": list(map(copy.copy, earlier.operations)), "normalization_type": "none"}
        super().__init__(workflow, **kwargs)
        self._classes, self._earlier = classes, earlier

    @property
    def fitted(self) -> FittedPreprocessing:
        """What this loader has fitted to its data."""
        assert self.preprocessing is not None
        return FittedPreprocessing(self.preprocessing, self.operations_)

    def begin_epoch(self, number: int) -> None:
        """Serve the samples in the order, and with the augmentation, of that epoch."""
        self._next, self._ordered_epoch_ = Position(TRAIN, number, 0), 0

    def replace_arrays(self, arrays: Mapping[str, np.ndarray]) -> bool:
        """Write `arrays` over the loader's own if they fit there, and return whether they do.

        The loader must have only a training set, of raw samples in an array that nobody else uses.
        """
        own, samples, store = self.arrays["x_train"], arrays["x_train"], self._store_
        is_alike = arrays.keys() == self.arrays.keys() and all(
            values.shape[1:] == self.arrays[name].shape[1:] for name, values in arrays.items()
        )
        # Sequences are padded, and targets are augmented, in arrays that the loader has made itself.
        is_plain = self.reader_.form is None and not (self._targets_ and self._targets_.operations)
        if not (is_plain and is_alike and samples.dtype == own.dtype and len(samples) <= len(own)):
            return False
        count, answers = len(samples), arrays["y_train"]
        written = [(store.resident, samples)] if store.resident else []
        if self.has_labels:
            written.append((store.labels, answers))
        else:
            values, _ = checked_targets(self.task_class, self._answers_for_task(answers, self._class_names_))
            written.append(
                (store.targets, Targets(values, [], self.raw_state_).normalized(self.target_normalizer))
            )
        if "w_train" in arrays:
            weights = checked_weights(arrays["w_train"], count, self.description, self.name_of_)
            written.append((self.sample_weights, weights))
        for array, values in written:
            array.map_write()
            array.mem[:count] = values.reshape(count, *array.shape[1:])
        if not store.resident:
            own[:count] = samples
        self.schedule_.set_members(
            [*self.schedule_.members[:TRAIN], np.arange(count, dtype=store.order.dtype)]
        )
        self.class_lengths[TRAIN] = count
        return True

    def _number_labels(self, labels: Any, names: list[str] | None = None) -> Split:
        """Take the labels as class numbers, and `classes` as their names, even if some do not occur."""
        split = super()._number_labels(labels, names)
        if self.has_labels:
            self.reversed_labels_mapping, self.labels_ = list(self._classes), np.asarray(labels, np.int32)
        return split

    def _fit_targets(self, targets: Targets) -> Normalize | None:
        if self._earlier is None:
            return super()._fit_targets(targets)
        return self._earlier.preprocessing.target_normalizer


def is_all_numbers(frame: Any, allow_missing: bool) -> bool:
    """Return whether every column of `frame` is numeric, and has no missing values unless that is allowed."""
    columns = (np.asarray(frame[name]) for name in frame.columns)
    return all(each.dtype.kind in "buif" and (allow_missing or np.isfinite(each).all()) for each in columns)


def constant_text_columns(frame: Any) -> list[int]:
    """Return the indices of the columns that hold the same text or truth value in every row."""
    columns = (np.asarray(frame[name]) for name in frame.columns)
    return [n for n, each in enumerate(columns) if each.dtype.kind in "OUb" and len(set(map(str, each))) == 1]


def fill_empty_columns(frame: Any) -> Any:
    """Return a pandas frame whose empty columns of numbers hold 0.

    A table would drop them as empty, although later batches may have values in them.
    """
    columns = {name: np.asarray(frame[name]) for name in frame.columns}
    empty = [name for name, each in columns.items() if each.dtype.kind == "f" and np.isnan(each).all()]
    return frame.fillna(dict.fromkeys(empty, 0)) if empty and hasattr(frame, "fillna") else frame


def medians_of(rows: np.ndarray) -> np.ndarray:
    """Return the median of each column's known values, or 0 for a column that has none."""
    known = (column[~np.isnan(column)] for column in rows.T)
    return np.array([np.median(values) if len(values) else 0.0 for values in known])


def fill_missing(rows: np.ndarray, medians: np.ndarray, names: Any) -> np.ndarray:
    """Return `rows` with `medians` in place of missing values, and warn about those columns."""
    if not (is_missing := np.isnan(rows)).any():
        return rows
    columns = [
        quoted(str(name)) for name, has_missing in zip(names, is_missing.any(0), strict=True) if has_missing
    ]
    _log.warning("X has gaps in the columns %s. The training median stands in for each.", listed(columns))
    return np.where(is_missing, medians, rows)
