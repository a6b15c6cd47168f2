"""An exponential moving average of the weights, which replaces them outside training."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from veles_lite.accelerated_units import AcceleratedUnit
from veles_lite.backends import Device
from veles_lite.memory import Array, aligned_zeros
from veles_lite.settings import REQUIRED, number, setting
from veles_lite.units import Unit
from veles_lite.workflow import Workflow
from veles_lite.znicz.compute.bundles import Bundles
from veles_lite.znicz.forward_base import layers_of

__all__ = ["MovingAverage"]


class MovingAverage(AcceleratedUnit):
    """Keeps ``average = decay * average + (1 - decay) * value`` of the layers' weights and statistics.

    From the end of an epoch's training until the next begins, the averages and the values are swapped.
    The unit runs after the update, and its `returner`, which swaps them back, before the first layer. Link
    `update_count` from the updater, and `training` and `train_ended` from the loader.
    """

    STATE = ("_updates", "_seen_count", "_stands_in")
    step_phase = "update"
    view_group = "TRAINER"

    decay: float = setting(
        REQUIRED, "The share of the old average that an update keeps.", number(0, 1, below=True)
    )
    update_count: int
    training: Any
    train_ended: Any

    def __init__(self, workflow: Workflow, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.returner = _SwapBack(workflow, name=f"{self.name}_returner", average=self)
        self._updates = self._seen_count = 0
        #: Whether the layers hold the averages now.
        self._stands_in = False
        #: For each of the layers' arrays, what it does not hold now: its average, or its trained values.
        self._others: dict[str, Array] = {}
        self.demand("update_count", "training", "train_ended")

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        assert self.workflow is not None
        layers = layers_of(self.workflow)
        if super().initialize(device=device, **kwargs) or not all(layer.is_initialized for layer in layers):
            return True
        state = ((f"{x.name}/{name}", getattr(x, name)) for x in layers for name in x.state_names())
        values = {key: x for key, x in state if isinstance(x, Array) and x and x.dtype.kind == "f"}
        for key in values.keys() - self._others.keys():
            self._others[key] = Array(aligned_zeros(values[key].shape, values[key].dtype))
        self._pairs_ = [(value, self._others[key]) for key, value in values.items()]
        return None

    def run(self) -> None:
        if not self.training:
            return
        if self.update_count != self._seen_count:
            self._backend_run_()
            self._updates, self._seen_count = self._updates + 1, self.update_count
        if self.train_ended and self._updates:
            self._swap()

    def numpy_run(self) -> None:
        for value, average in self._pairs_:
            share = value.dtype.type(self._new_share())
            average.assign(value.mem if share == 1 else average.mem + share * (value.mem - average.mem))

    def ocl_init(self) -> None:
        def kernel(name: str, swaps: bool) -> Bundles:
            writes = {"value": swaps, "other": True}
            return Bundles(self, "moving_average", name, writes, self._pairs_, {"TRADES": swaps})

        self._average_, self._swap_ = kernel("follow", swaps=False), kernel("trade", swaps=True)

    def ocl_run(self) -> None:
        self._average_(self._new_share())

    def work(self) -> tuple[int, int]:
        return 0, 3 * sum(value.nbytes for value, _ in self._pairs_)

    def swap_back(self) -> None:
        """At the start of a training step, give the layers their trained values back."""
        if self.training and self._stands_in:
            self._swap()

    def get_state(self) -> dict[str, Any]:
        """Return the counters, and under ``<layer>/<attribute>`` what the layers do not hold now."""
        return super().get_state() | {key: np.array(array) for key, array in self._others.items()}

    def set_state(self, state: Mapping[str, Any]) -> None:
        super().set_state(state)
        for key in self._others.keys() & state.keys():
            self._others[key].assign(state[key])

    def _new_share(self) -> float:
        """Return the new value's share in the average.

        The decay starts at 0 and rises as ``n / (n + 9)``, so that the starting weights are soon forgotten.
        """
        return 1.0 - min(self.decay, self._updates / (self._updates + 9))

    def _swap(self) -> None:
        self._stands_in = not self._stands_in
        if self.device.backend == "ocl":
            self._swap_()
            return
        for value, other in self._pairs_:
            held = np.array(value)
            value.assign(other.mem)
            other.assign(held)


class _SwapBack(Unit):
    """Runs before the first layer, and ends the time in which the layers hold the averages."""

    step_phase = "control"
    view_group = "TRAINER"

    def __init__(self, workflow: Workflow, *, average: MovingAverage, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.average = average

    def run(self) -> None:
        self.average.swap_back()
