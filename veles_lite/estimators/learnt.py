"""What an estimator has learnt: as plain data, or still in the workflow that ``partial_fit`` goes on with."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from veles_lite.backends import Device
from veles_lite.loader import Preprocessing
from veles_lite.net import Net
from veles_lite.prediction import Model
from veles_lite.snapshots.container import Snapshot
from veles_lite.snapshots.sources import snapshot_of
from veles_lite.znicz.standard_workflow import StandardWorkflow
from veles_lite.znicz.training.history import Epoch
from veles_lite.znicz.training.live_net import check_samples

#: Besides the size of a minibatch, prediction may use these batch sizes. Each is built when first needed.
_SMALL_BATCH, _LARGE_BATCHES = 32, (512, 4096)
#: All layers' outputs for a large batch have at most this many values.
_MAX_BATCH_VALUES = 1 << 22


class Learnt(NamedTuple):
    """The result of training, as data that can be pickled."""

    snapshot: Snapshot
    net: Net
    optimizer_state: dict[str, Any]

    @classmethod
    def of(cls, workflow: StandardWorkflow, first: Preprocessing | None) -> Learnt:
        """Copy what `workflow` has learnt. A later call gives the `first` one's preprocessing."""
        snapshot = snapshot_of(workflow)
        if first is not None:
            # A later loader gets samples that are already read, so it does not know how to read a table. The
            # model keeps the first loader's preprocessing, with this run's activation and threshold.
            stored = snapshot.require_net()
            known = stored["preprocessing"]["description"]
            chosen = {name: known.get(name) for name in ("activation", "threshold")}
            description, tensors = dataclasses.replace(first, **chosen).to_stored()
            preprocessing = {"description": description, "tensors": tensors}
            snapshot = dataclasses.replace(snapshot, net=stored | {"preprocessing": preprocessing})
        return cls(snapshot, workflow.net, workflow.updater.get_state())


class Models:
    """The models of one trained net, by their batch size. Many samples are quicker in larger batches."""

    def __init__(self, learnt: Learnt, device: Device | str | None, minibatch_size: int) -> None:
        self._snapshot, self._device, self._models = learnt.snapshot, device, dict[int, Model]()
        net = learnt.net
        values = sum(
            math.prod(net.value_of(x).sample_shape) for x in (*net.inputs, *(n.name for n in net.nodes))
        )
        large = [size for size in _LARGE_BATCHES if size * values <= _MAX_BATCH_VALUES]
        self._sizes = sorted({min(_SMALL_BATCH, minibatch_size), minibatch_size, *large})

    def with_batch_size(self, size: int) -> Model:
        if size not in self._models:
            self._models[size] = Model([(self._snapshot, None)], self._device, size)
        return self._models[size]

    def for_samples(self, count: int) -> Model:
        """Return the model with the largest batch that `count` samples fill, or else with the smallest."""
        return self.with_batch_size(max([size for size in self._sizes if size <= count] or self._sizes[:1]))


class OpenRun:
    """The workflow of the last ``partial_fit``. Building one takes longer than a pass over a small batch.

    It serves further calls as long as they have the same `conditions`.
    """

    def __init__(self, workflow: StandardWorkflow, conditions: list[Any]) -> None:
        self.workflow, self._conditions = workflow, conditions

    def __del__(self) -> None:
        self.workflow.dismantle()

    def take_batch(self, arrays: dict[str, np.ndarray], conditions: list[Any]) -> bool:
        """Give the loader these `arrays` if the workflow suits them, and return whether it does."""
        return conditions == self._conditions and self.workflow.loader.replace_arrays(arrays)

    def run_epoch(self, number: int) -> Epoch:
        """Make one pass over the batch, and return its figures. If that fails, nothing has been learnt."""
        workflow = self.workflow
        check_samples(workflow, workflow.loader, workflow.net_units.forwards)
        states = [(unit, unit.get_state()) for unit in (*workflow.forwards, workflow.updater)]
        workflow.loader.begin_epoch(number)
        try:
            workflow.run()
        except BaseException:
            self._conditions = []  # The loop has stopped in the middle of a step, and cannot go on.
            for unit, state in states:
                unit.set_state(state)
            raise
        return workflow.decision.history.pop()
