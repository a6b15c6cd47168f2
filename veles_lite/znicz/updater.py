"""The optimizer: the unit that turns gradients into new parameters.

The update rule and these helpers are in ``compute/update``:

- A `Tensor` is one parameter, with its gradients and its slots. Tied weights have a gradient for each layer.
- A *slot* is an array that the optimizer keeps for one parameter, such as its momentum. The slot ``total``
  exists if gradients must be added up, over layers or minibatches, and the update then applies that sum.
- A `Step` holds the coefficients that change from one update to the next, such as the schedule's factor.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from veles_lite.accelerated_units import AcceleratedUnit
from veles_lite.backends import Device
from veles_lite.error import BadFormatError, ConfigError
from veles_lite.memory import Array
from veles_lite.mutable import Bool
from veles_lite.settings import integer, number, setting
from veles_lite.workflow import Workflow
from veles_lite.znicz.compute.update.kernels import Launches
from veles_lite.znicz.compute.update.rule import Step, apply_rule, orthogonality, uses_adam
from veles_lite.znicz.compute.update.tensors import LayerTensors, Tensor, find_layers

if TYPE_CHECKING:
    from veles_lite.znicz.gradient_base import GradientDescentBase

__all__ = ["Updater"]

#: Clipping adds this to the norm that it divides by, as PyTorch's ``clip_grad_norm_`` does.
_NORM_EPSILON = 1e-6


class Updater(AcceleratedUnit):
    """The optimizer: it sums, clips and applies the gradients of the units given to `add_gd_unit`.

    Each layer follows the settings of its own gradient unit. `clip_norm` is applied before `clip_value`.
    With `accumulate_steps` above 1, an update takes the mean over the samples of that many minibatches.
    For that, link `batch_size` to the loader's ``total_minibatch_size``. Also link `train_ended` to the
    loader's, so that the end of an epoch makes an update.
    """

    STATE = ("update_count", "waiting_steps", "waiting_samples", "adam_steps")
    FIXED_STATE = True
    view_group = "TRAINER"
    step_phase = "update"

    clip_norm: float | None = setting(None, "The limit of all gradients' joint norm.", number(0, above=True))
    clip_value: float | None = setting(None, "The limit of each value of a gradient.", number(0, above=True))
    accumulate_steps: int = setting(1, "How many minibatches make one update.", integer(1))

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.gd_units: list[GradientDescentBase] = []
        #: The number of samples in the minibatch, over all processes.
        self.batch_size = 1
        #: Where samples have weights, their sum, which then counts in place of `batch_size`.
        self.step_weight: float | None = None
        self.train_ended: Bool | bool = False
        #: Turn this off where another unit has summed the gradients over `peers` already.
        self.sums_over_peers = True
        self.update_count = 0
        #: How many minibatches have been accumulated since the last update.
        self.waiting_steps = 0
        #: The number of samples in those minibatches, or their total weight where samples have weights.
        self.waiting_samples: float = 0
        #: Adam's steps are counted by layer, since one may be unfrozen long after the others began.
        self.adam_steps: dict[str, int] = {}
        self._slots: dict[str, Array] = {}
        #: With `clip_norm`, this holds the gradients' norm and the factor that clips them.
        self._clipping = Array()

    def init_unpickled(self) -> None:
        super().init_unpickled()
        # Attributes that end in an underscore are not pickled.
        self._layers_: list[LayerTensors] = []
        self._tensors_: list[Tensor] = []

    def add_gd_unit(self, *units: GradientDescentBase) -> Self:
        """Take over the updates of `units`. Tied weights follow the settings of the one added first."""
        for unit in units:
            unit.apply_gradient = False
            if unit not in self.gd_units:
                self.gd_units.append(unit)
        return self

    @property
    def gradient_norm(self) -> float | None:
        """The last update's norm before clipping, if there is a `clip_norm`. It waits for the device."""
        return float(self._clipping[0]) if self._clipping else None

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        if super().initialize(device=device, **kwargs) or self._awaits_gradients():
            return True  # This asks the workflow to try again later.
        self._layers_ = find_layers(self.gd_units, self._slots, self.device)
        self._tensors_ = [tensor for layer in self._layers_ for tensor in layer.tensors]
        names = [layer.unit.layer_name for layer in self._layers_]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ConfigError(f"{self} keeps its state by layer name, and two are called {repeated[0]!r}.")
        if len({tensor.value.dtype for tensor in self._tensors_}) > 1:
            raise BadFormatError(f"{self} was given both float32 and float64 layers. Give each an updater.")
        for tensor in self._tensors_:
            if self.accumulate_steps > 1 or len(tensor.gradients) > 1:
                tensor.total = tensor.slot("total")
        for layer in self._layers_:
            layer.follow_settings()
        if self.clip_norm is not None and self._tensors_:
            self.allocate("_clipping", (2,), self._tensors_[0].value.dtype)
        return None

    def ocl_init(self) -> None:
        if not self._tensors_:
            return
        self._launches_ = Launches(self, self._tensors_[0].value.dtype, self._clipping or None)
        self._sums_or_clips_ = bool(self._clipping) or any(tensor.total for tensor in self._tensors_)
        # The kernels are built now, because if a build fails in `initialize`, another device can be tried.
        self._launches_.prepare_sums(self._unfrozen_tensors())
        self._launches_.prepare(
            (tensor, tensor.step(number=1, gradient_scale=1, clip_value=0))  # Any coefficients will do here.
            for tensor in self._unfrozen_tensors()
        )

    def ocl_run(self) -> None:
        if not self._tensors_:
            return
        self._sum_over_peers()
        # Most runs neither sum nor clip gradients, and on a small net even listing the tensors would show.
        tensors = self._unfrozen_tensors() if self._sums_or_clips_ else ()
        self._launches_.add_gradients(tensors, *self._count_minibatch())
        if not self._is_update_due():
            return
        scale = self._end_accumulation()
        if tensors and self._clipping:
            self._launches_.measure_norm(tensors, scale, float(self.clip_norm or math.inf))
        self._launches_.update(self._prepare_steps(scale))

    def numpy_run(self) -> None:
        self._sum_over_peers()
        is_first, weight = self._count_minibatch()
        tensors = self._unfrozen_tensors()
        for tensor in tensors:
            if tensor.total:
                added = sum(weight * gradient.mem for gradient in tensor.gradients)
                tensor.total.assign(added if is_first else tensor.total.mem + added)
        if not self._is_update_due():
            return
        scale = self._end_accumulation()
        if self._clipping:
            norm = scale * math.sqrt(sum(np.vdot(t.gradient.mem, t.gradient.mem) for t in tensors))
            factor = min(float(self.clip_norm or math.inf) / (norm + _NORM_EPSILON), 1)
            self._clipping.assign((norm, factor))
            scale *= factor
        for tensor, step in self._prepare_steps(scale):
            tensor.value.map_write()
            value = tensor.value.mem
            penalty = orthogonality(value, tensor.factor_ortho) if tensor.factor_ortho else None
            apply_rule(tensor.rule, step, value, tensor.gradient.mem, penalty, **tensor.writable_slots())

    def work(self) -> tuple[int, int]:
        # An update reads and writes the value and each slot, and reads the gradient. FLOPs are not counted.
        return 0, sum(tensor.value.nbytes * (3 + 2 * len(tensor.slots)) for tensor in self._tensors_)

    def get_state(self) -> dict[str, Any]:
        """Return the counters, and each slot under ``<layer>/<parameter>/<slot>``."""
        # Accumulated gradients matter only between two updates.
        kept = (key for key in self._slots if self.waiting_steps or not key.endswith("/total"))
        return super().get_state() | {key: np.array(self._slots[key]) for key in kept}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Restore the counters and slots. A slot that `state` lacks, as a frozen layer's, starts at zero."""
        super().set_state(state)
        for array in self._slots.values():
            array.assign(0)
        tensors = {tensor.key: tensor for tensor in self._tensors_}
        for key, values in state.items():
            owner, _, name = key.rpartition("/")
            if tensor := tensors.get(owner):
                if np.shape(values) != tensor.value.shape:
                    raise BadFormatError(
                        f"{key!r} of {self} has the shape {tensor.value.shape}, the stored one "
                        f"{np.shape(values)}."
                    )
                tensor.slot(name).assign(values)
        # The layers that use Adam are those with a second moment.
        names = [
            each.unit.layer_name for each in self._layers_ if f"{each.tensors[0].key}/second_moment" in state
        ]
        # Old snapshots have no `adam_steps`. Each layer is then assumed to have taken part in every update.
        counts = state.get("adam_steps", dict.fromkeys(names, self.update_count))
        self.adam_steps = {name: max(0, int(counts.get(name, 0))) for name in names}
        if self.accumulate_steps == 1:
            self.waiting_steps = self.waiting_samples = 0

    def _unfrozen_tensors(self) -> tuple[Tensor, ...]:
        """Return the tensors that are not frozen at present."""
        return tuple(tensor for tensor in self._tensors_ if not tensor.is_frozen)

    def _prepare_steps(self, gradient_scale: float) -> Iterator[tuple[Tensor, Step]]:
        """Yield each learning tensor with its present coefficients, and count Adam's steps."""
        clip_value = float(self.clip_value or 0)
        for layer in self._layers_:
            if not layer.unit.is_frozen_now:
                layer.follow_settings()
                adam_step = self._count_adam_step(layer)
                for tensor in layer.tensors:
                    yield tensor, tensor.step(adam_step, gradient_scale, clip_value)

    def _count_adam_step(self, layer: LayerTensors) -> int:
        """Count a step of Adam on `layer`, and return its number from 1, or 0 for another optimizer."""
        if not uses_adam(layer.unit):
            return 0
        name = layer.unit.layer_name
        self.adam_steps[name] = self.adam_steps.get(name, 0) + 1
        return self.adam_steps[name]

    def _awaits_gradients(self) -> bool:
        return not all(unit.is_initialized for unit in self.gd_units)

    def _sum_over_peers(self) -> None:
        """In data-parallel training, all-reduce the gradients, unless another unit has done so."""
        if self.sums_over_peers and self.peers.size > 1:
            # An Array that several units return must be summed only once.
            for array in dict.fromkeys(array for unit in self.gd_units for array in unit.arrays_to_sum()):
                array.map_write()
                self.peers.sum(array.mem)

    def _count_minibatch(self) -> tuple[bool, float]:
        """Count a minibatch. Return whether it is the first of an update, and its gradients' weight."""
        weight: float | None = 1 if self.accumulate_steps == 1 else self.step_weight
        if weight is None:
            weight = self.batch_size
        self.waiting_steps += 1
        self.waiting_samples += weight
        return self.waiting_steps == 1, float(weight)

    def _is_update_due(self) -> bool:
        return self.waiting_steps >= self.accumulate_steps or bool(self.train_ended)

    def _end_accumulation(self) -> float:
        """Count an update and reset the counters. Return the factor from the gradients' sum to their mean."""
        scale = 1 / (self.waiting_samples or 1)
        self.update_count += 1
        self.waiting_steps = self.waiting_samples = 0
        return scale


class OwnUpdater(Updater):
    """The private updater of a gradient unit with ``apply_gradient``. That unit runs it, not the workflow."""

    def __init__(self, unit: GradientDescentBase) -> None:
        super().__init__(None, name=unit.name)
        self.workflow, self.gd_units = unit.workflow, [unit]

    def _awaits_gradients(self) -> bool:
        return False
