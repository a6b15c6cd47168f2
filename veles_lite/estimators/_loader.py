"""Serves what an estimator is given."""

from __future__ import annotations

import copy
from typing import Any, NamedTuple

import numpy as np

from veles_lite.loader import ArrayLoader
from veles_lite.loader._targets import Targets
from veles_lite.loader.pipeline.normalization import Normalize
from veles_lite.loader.pipeline.operation import Operation
from veles_lite.loader.splitting import Split
from veles_lite.workflow import Workflow


class Fitted(NamedTuple):
    """What a loader has learnt from its data."""

    operations: list[Operation]
    target_normalizer: Normalize | None


class GivenLoader(ArrayLoader):
    """Labels are places among `classes`, not all of which occur. It keeps what was `fitted` before."""

    def __init__(
        self, workflow: Workflow, *, classes: list[str], fitted: Fitted | None, **kwargs: Any
    ) -> None:
        if fitted is not None:
            kwargs |= {"pipeline": list(map(copy.copy, fitted.operations)), "normalization_type": "none"}
        super().__init__(workflow, **kwargs)
        self._classes, self._earlier = classes, fitted

    @property
    def fitted(self) -> Fitted:
        return Fitted(self._operations_, self.target_normalizer)

    def _number_labels(self, labels: Any, names: list[str] | None = None) -> Split:
        split = super()._number_labels(labels, names)
        if self.has_labels:
            self.reversed_labels_mapping, self._labels_ = list(self._classes), np.asarray(labels, np.int32)
        return split

    def _fit_targets(self, targets: Targets) -> Normalize | None:
        return super()._fit_targets(targets) if self._earlier is None else self._earlier.target_normalizer
