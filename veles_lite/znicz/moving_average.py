"""An exponential moving average of the weights, which replaces them outside training."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from veles_lite.accelerated_units import AcceleratedUnit
from veles_lite.backends import Device
from veles_lite.memory import Array, aligned_zeros
from veles_lite.mutable import Bool
from veles_lite.settings import REQUIRED, number, setting
from veles_lite.units import Unit
from veles_lite.workflow import Workflow
from veles_lite.znicz.compute.bundles import Bundles
from veles_lite.znicz.forward_base import layers_of

__all__ = ["MovingAverage"]


class MovingAverage(AcceleratedUnit):
    """Keeps ``average = decay * average + (1 - decay) * value`` of the layers' weights and statistics.

    From the end of an epoch's training until the next begins, the layers hold the averages, and this unit
    holds their trained values. The unit runs after the update. A second unit, `returner`, must run before the
    first layer, and swaps the values back. Link `update_count` from the updater, and `training` and
    `train_ended` from the loader.
    """

    STATE = ("_updates", "_seen_count", "_stands_in")
    FIXED_STATE = True
    step_phase = "update"
    view_group = "TRAINER"

    decay: float = setting(
        REQUIRED, "The fraction of the old average that an update keeps.", number(0, 1, below=True)
    )
    update_count: int
    training: Bool
    train_ended: Bool

    def __init__(self, workflow: Workflow, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.returner = _SwapBack(workflow, name=f"{self.name}_returner", average=self)
        #: How often the averages were updated, and the updater's `update_count` at the last of those times.
        self._updates = self._seen_count = 0
        #: Whether the layers hold the averages now.
        self._stands_in = False
        #: A second array for each of the layers' arrays. It holds the average, or the trained values
        #: while the layer holds the average.
        self._shadows: dict[str, Array] = {}
        self.demand("update_count", "training", "train_ended")

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        assert self.workflow is not None
        layers = layers_of(self.workflow)
        if super().initialize(device=device, **kwargs) or not all(layer.is_initialized for layer in layers):
            return True  # This asks the workflow to try again later.
        state = ((f"{x.name}/{name}", getattr(x, name)) for x in layers for name in x.state_names())
        values = {key: x for key, x in state if isinstance(x, Array) and x and x.dtype.kind == "f"}
        for key in values.keys() - self._shadows.keys():
            self._shadows[key] = Array(aligned_zeros(values[key].shape, values[key].dtype))
        self._pairs_ = [(value, self._shadows[key]) for key, value in values.items()]
        return None

    def run(self) -> None:
        if not self.training:
            return
        if self.update_count != self._seen_count:  # With gradient accumulation, not every step is an update.
            self._backend_run_()
            self._updates, self._seen_count = self._updates + 1, self.update_count
        if self.train_ended and self._updates:
            self._swap()

    def numpy_run(self) -> None:
        for value, average in self._pairs_:
            weight = value.dtype.type(self._new_value_weight())
            average.assign(value.mem if weight == 1 else average.mem + weight * (value.mem - average.mem))

    def ocl_init(self) -> None:
        def kernel(name: str, swaps: bool) -> Bundles:
            writes = {"value": swaps, "shadow": True}
            return Bundles(self, "moving_average", name, writes, self._pairs_, {"SWAPS": swaps})

        self._average_, self._swap_ = kernel("update_average", swaps=False), kernel("swap", swaps=True)

    def ocl_run(self) -> None:
        self._average_(self._new_value_weight())

    def work(self) -> tuple[int, int]:
        # An update reads the value and the average, and writes the average.
        return 0, 3 * sum(value.nbytes for value, _ in self._pairs_)

    def swap_back(self) -> None:
        """At the start of a training step, give the layers their trained values back."""
        if self.training and self._stands_in:
            self._swap()

    def get_state(self) -> dict[str, Any]:
        """Return the counters, and each shadow array under ``<layer>/<attribute>``."""
        return super().get_state() | {key: np.array(array) for key, array in self._shadows.items()}

    def set_state(self, state: Mapping[str, Any]) -> None:
        super().set_state(state)
        for key in self._shadows.keys() & state.keys():
            self._shadows[key].assign(state[key])

    def _new_value_weight(self) -> float:
        """Return the weight of the new value in the average, which is 1 minus the decay.

        The decay starts at 0 and rises as ``n / (n + 9)``, so that the starting weights are soon forgotten.
        """
        return 1.0 - min(self.decay, self._updates / (self._updates + 9))

    def _swap(self) -> None:
        self._stands_in = not self._stands_in
        if self.device.backend == "ocl":
            self._swap_()
            return
        for value, shadow in self._pairs_:
            held = np.array(value)
            value.assign(shadow.mem)
            shadow.assign(held)


class _SwapBack(Unit):
    """Runs before the first layer, and gives the layers their trained values back for training."""

    step_phase = "control"
    view_group = "TRAINER"

    def __init__(self, workflow: Workflow, *, average: MovingAverage, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.average = average

    def run(self) -> None:
        self.average.swap_back()
