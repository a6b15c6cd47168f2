"""Several trained nets that answer as one."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from veles_lite.backends import Device, device_from
from veles_lite.error import BadFormatError, ConfigError
from veles_lite.loader.averaging import conversion, in_common
from veles_lite.prediction.model import Model
from veles_lite.snapshots.container import Snapshot
from veles_lite.workflow import Workflow

_NO_FEATURES = "Each member of an ensemble has features of its own. Load one of them."


def model_of(
    members: Sequence[tuple[Snapshot, Workflow | None]], device: Device | str | None, batch_size: int
) -> Model:
    device = device_from(device)
    models = [Model(snapshot, device, batch_size, workflow) for snapshot, workflow in members]
    return models[0] if len(models) == 1 else Ensemble(models)


class Ensemble(Model):
    """Gives the mean of its members' answers.

    Members that learnt from other rows of a table have other fills and categories. The ensemble's raw samples
    then hold what any of them needs, and each gets its own from those.
    """

    def __init__(self, models: list[Model]) -> None:
        vars(self).update(vars(models[0]))
        self._models, self._preprocessing = models, in_common([model._preprocessing for model in models])
        self._conversions = [conversion(self._preprocessing, model._preprocessing) for model in models]
        if any(self._conversions):
            # Only the members run their intakes. This one tells what the ensemble takes.
            inputs, intake = self._preprocessing.inputs, copy.copy(self._ways[0].intake)
            intake.shape, intake.dtype = inputs.shape, inputs.dtype
            self._ways = [self._ways[0]._replace(preprocessing=self._preprocessing, intake=intake)]
        if len(shapes := {model._net.output.shape[1:] for model in models}) > 1:
            raise BadFormatError(
                f"Only models of the same data can be averaged, and these give {sorted(shapes)}."
            )

    def features(self, samples: Any, layer: str | None = None, *, lengths: Any = None) -> np.ndarray:
        raise ConfigError(_NO_FEATURES)

    @property
    def _members(self) -> list[Model]:
        return self._models

    def _answer(self, samples: np.ndarray, name_of: Callable[[int], str]) -> np.ndarray:
        members = zip(self._models, self._conversions, strict=True)
        answers = [model._answer(own(samples) if own else samples, name_of) for model, own in members]
        return np.mean(answers, axis=0)

    def _features(
        self, samples: np.ndarray, name_of: Callable[[int], str], layer: str | None = None
    ) -> np.ndarray:
        raise ConfigError(_NO_FEATURES)
