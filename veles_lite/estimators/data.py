"""The data side of the estimators.

`FittedPreprocessing` carries the normalisation from one call of ``partial_fit`` to the next, and
`EstimatorLoader` serves the arrays of one call. The functions check data frames and fill their gaps.
"""

from __future__ import annotations

import copy
import logging
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from veles_lite.loader import ArrayLoader, Preprocessing
from veles_lite.loader.formats.tables import TableFormat
from veles_lite.loader.pipeline.chain import for_evaluation
from veles_lite.loader.pipeline.conversions import ToDevice
from veles_lite.loader.pipeline.normalization import Normalize
from veles_lite.loader.pipeline.operation import Operation
from veles_lite.loader.pipeline.stages import HostStages, plan
from veles_lite.loader.splitting import Split
from veles_lite.loader.targets import Targets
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
        """Return a copy that treats a table's constant columns as numbers, since they may vary later."""
        if not isinstance(reader := self.preprocessing.reader, TableFormat):
            return self
        columns = [
            replace(each, kind="number") if each.kind == "constant" else each for each in reader.columns
        ]
        return self._replace(
            preprocessing=replace(self.preprocessing, reader=replace(reader, columns=columns))
        )

    def with_scales_from(self, samples: np.ndarray) -> FittedPreprocessing:
        """Return a copy with a scale for each column that was constant so far but varies in `samples`.

        The ``std`` of such a column was stored as infinity, so that it normalises to 0. Its mean stays, so
        the net's predictions for the earlier samples do not change.
        """
        operations, stored_pipeline = list(self.operations), list(self.preprocessing.pipeline)
        for index, old in enumerate(self.operations):
            if not isinstance(old, Normalize) or not np.isinf(old.std).any():
                continue
            # Run the steps before the normalisation on the new samples.
            before = [step for step in for_evaluation(operations[:index]) if not isinstance(step, ToDevice)]
            state = self.preprocessing.raw_state(len(samples))
            rows = HostStages(plan(before, state))(samples.astype(state.dtype), np.arange(len(samples)))
            spread = np.sqrt(np.mean(np.square(rows - old.mean), 0))
            new = Normalize(old.mean, np.where(np.isinf(old.std) & (spread > 0), spread, old.std), old.dtype)
            operations[index] = new
            # The stored pipeline has no augmentation or ToDevice, so this step has another index there.
            stored_pipeline[len(before)] = Preprocessing.describe_operation(new)
        return FittedPreprocessing(replace(self.preprocessing, pipeline=stored_pipeline), operations)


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
