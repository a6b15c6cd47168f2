"""The tensors that an updater trains, each with its gradients and its optimizer slots."""

from __future__ import annotations

import math
import operator
from typing import TYPE_CHECKING

import numpy as np

from veles_lite.backends import Device
from veles_lite.memory import Array, aligned_zeros
from veles_lite.znicz.compute.update.rule import SETTINGS, Step, rule_of, slots_of

if TYPE_CHECKING:
    from veles_lite.znicz.gradient_base import GradientDescentBase


_read_settings = operator.attrgetter(*SETTINGS)


class Tensor:
    """A trained parameter, which is the attribute `kind` of the gradient unit `unit`, such as ``"weights"``.

    `unit` has the parameter's settings, and `store` holds the optimizer's state arrays of all tensors.
    """

    def __init__(self, unit: GradientDescentBase, kind: str, store: dict[str, Array], device: Device) -> None:
        self.unit, self.kind, self.value = unit, kind, getattr(unit, kind)
        self.key = f"{unit.layer_name}/{kind}"
        #: An Array for each layer that uses the parameter.
        self.gradients: list[Array] = []
        #: The sum of `gradients` over layers and minibatches, where there is more than one to add.
        self.total: Array | None = None
        self._is_bias = kind in unit.BIASES
        self._store, self._device = store, device

    @property
    def gradient(self) -> Array:
        """The gradient that the update applies."""
        return self.total or self.gradients[0]

    @property
    def is_frozen(self) -> bool:
        """Whether the workflow keeps the parameter's layer from learning at present."""
        return bool(self.unit.is_frozen_now)

    def slot(self, name: str) -> Array:
        """Return the optimizer's state array `name` for this tensor. A new one is filled with zeros."""
        array = self._store.setdefault(f"{self.key}/{name}", Array())
        if not array or array.shape != self.value.shape:
            array.reset(aligned_zeros(self.value.shape, self.value.dtype))
        elif array.dtype != self.value.dtype:
            array.reset(array.mem.astype(self.value.dtype))
        array.initialize(self._device)
        return array

    def configure(self) -> None:
        """Work out the update rule and the state arrays from the unit's present settings."""
        self.rule = rule_of(self.unit, self._is_bias)
        self.slots = {name: self.slot(name) for name in slots_of(self.unit, self.rule)}
        has_rows = self.kind == "weights" and self.value.ndim > 1
        self.factor_ortho = float(self.unit.factor_ortho) if has_rows else 0.0

    def step(self, number: int, gradient_scale: float, clip_value: float) -> Step:
        """Return the coefficients of an update. `number` counts the steps under Adam, from 1."""
        factor = self.unit.rate_factor_bias if self._is_bias else self.unit.rate_factor
        if "second_moment" not in self.slots:
            return Step(factor, gradient_scale, clip_value, first_correction=1, second_correction=1)
        first, second = 1 - self.rule.moment**number, 1 - self.rule.beta2**number
        return Step(factor, gradient_scale, clip_value, 1 / first, 1 / math.sqrt(second))

    def writable_slots(self) -> dict[str, np.ndarray]:
        """Return the slots as ndarrays that NumPy may change in place."""
        for array in self.slots.values():
            array.map_write()
        return {name: array.mem for name, array in self.slots.items()}


class LayerTensors:
    """The tensors that follow a gradient unit's settings."""

    def __init__(self, unit: GradientDescentBase, tensors: list[Tensor]) -> None:
        self.unit, self.tensors = unit, tensors
        self._settings: tuple[object, ...] | None = None

    def follow_settings(self) -> None:
        """Configure the tensors if the unit's settings have changed."""
        settings = _read_settings(self.unit)
        if settings == self._settings:
            return
        self.unit.check_setting_values()
        self._settings = settings
        for tensor in self.tensors:
            tensor.configure()


def find_layers(
    units: list[GradientDescentBase], store: dict[str, Array], device: Device
) -> list[LayerTensors]:
    """Return the trained tensors of initialized gradient units. A shared tensor goes to the first unit."""
    tensor_of: dict[Array, Tensor] = {}
    layers = []
    for unit in units:
        if not unit.need_gradient_weights:
            continue
        new_tensors = []
        for kind, (value, gradient) in unit.parameter_pairs().items():
            if value not in tensor_of:
                new_tensors.append(tensor_of.setdefault(value, Tensor(unit, kind, store, device)))
            tensor_of[value].gradients.append(gradient)
        if new_tensors:
            layers.append(LayerTensors(unit, new_tensors))
    return layers
