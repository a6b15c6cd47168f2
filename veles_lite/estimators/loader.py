"""Serves what an estimator is given."""

from __future__ import annotations

import copy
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
from veles_lite.workflow import Workflow


class Fitted(NamedTuple):
    """What the first loader has learnt from its data."""

    preprocessing: Preprocessing
    #: The pipeline as it is in training.
    operations: list[Operation]

    def reading_constants(self) -> Fitted:
        """Return the same, with a table's constant columns read and not held at their value."""
        if not isinstance(reader := self.preprocessing.reader, TableFormat):
            return self
        columns = [
            replace(each, kind="number") if each.kind == "constant" else each for each in reader.columns
        ]
        return self._replace(
            preprocessing=replace(self.preprocessing, reader=replace(reader, columns=columns))
        )

    def scaling_what_varies(self, samples: np.ndarray) -> Fitted:
        """Return the same, with a scale for each column that was left out as constant but varies here.

        Its mean stays, so the net's answers for the earlier samples do too.
        """
        operations, pipeline = list(self.operations), list(self.preprocessing.pipeline)
        for place, old in enumerate(self.operations):
            if not isinstance(old, Normalize) or not np.isinf(old.std).any():
                continue
            before = [step for step in for_evaluation(operations[:place]) if not isinstance(step, ToDevice)]
            state = self.preprocessing.raw_state(len(samples))
            rows = HostStages(plan(before, state))(samples.astype(state.dtype), np.arange(len(samples)))
            spread = np.sqrt(np.mean(np.square(rows - old.mean), 0))
            new = Normalize(old.mean, np.where(np.isinf(old.std) & (spread > 0), spread, old.std), old.dtype)
            operations[place], pipeline[len(before)] = new, Preprocessing.describe_operation(new)
        return Fitted(replace(self.preprocessing, pipeline=pipeline), operations)


class GivenLoader(ArrayLoader):
    """Labels are places among `classes`, not all of which occur. It keeps what was `fitted` before."""

    def __init__(
        self, workflow: Workflow, *, classes: list[str], fitted: Fitted | None = None, **kwargs: Any
    ) -> None:
        if fitted is not None:
            kwargs |= {"pipeline": list(map(copy.copy, fitted.operations)), "normalization_type": "none"}
        super().__init__(workflow, **kwargs)
        self._classes, self._earlier = classes, fitted

    @property
    def fitted(self) -> Fitted:
        assert self.preprocessing is not None
        return Fitted(self.preprocessing, self.operations_)

    def _number_labels(self, labels: Any, names: list[str] | None = None) -> Split:
        split = super()._number_labels(labels, names)
        if self.has_labels:
            self.reversed_labels_mapping, self.labels_ = list(self._classes), np.asarray(labels, np.int32)
        return split

    def _fit_targets(self, targets: Targets) -> Normalize | None:
        if self._earlier is None:
            return super()._fit_targets(targets)
        return self._earlier.preprocessing.target_normalizer
