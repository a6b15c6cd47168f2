"""Layers that are frozen for their first epochs, as a pretrained body is while a new head finds its feet."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from veles_lite.error import ConfigError
from veles_lite.mutable import Bool
from veles_lite.net import Net
from veles_lite.net.autodiff import differentiate
from veles_lite.net.classifier import last_layers
from veles_lite.net.lowering import GradientUnits
from veles_lite.net.shapes import head_of
from veles_lite.support.ranges import require_number
from veles_lite.units import Unit
from veles_lite.workflow import Workflow
from veles_lite.znicz.forward_base import Forward

#: A number of epochs by layer name. It may be infinite.
Epochs = dict[str, float]


class Wait(Unit):
    """Follows the loader. It is `waiting` in the first `epochs`, and only after them ever `training`."""

    view_group = "TRAINER"

    epoch_number: int
    loader_is_training: Bool

    def __init__(self, workflow: Workflow | None, *, epochs: float, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.epochs, self.waiting, self.training = epochs, Bool(True), Bool()
        self.demand("epoch_number", "loader_is_training")

    def run(self) -> None:
        self.waiting <<= self.epoch_number <= self.epochs
        self.training <<= bool(self.loader_is_training) and not self.waiting


def epochs_by_layer(net: Net, frozen_epochs: float | Mapping[str, float]) -> Epochs:
    """How long each layer waits. One number stands for all before the head; later patterns win."""
    epochs = dict.fromkeys((node.name for node in net.nodes), 0.0)
    if isinstance(frozen_epochs, Mapping):
        for pattern, count in frozen_epochs.items():
            epochs |= dict.fromkeys((node.name for node in net.matching([pattern])), _checked(count))
    elif _checked(frozen_epochs):
        if (head := head_of(net)) is None:
            raise ConfigError("The net has no head to train first: give frozen_epochs by layer name.")
        summed = last_layers(net, net.outputs[0])
        heads = [head] if summed is None else summed.classifiers
        learning = {name for each in heads for name in net.reached_from(each.name)}
        epochs |= dict.fromkeys(set(epochs) - learning, frozen_epochs)
    for node in (node for node in net.nodes if node.partners):  # It follows the owner of its weights.
        epochs[node.name] = epochs[node.partners[0]]
    return epochs


def epochs_without_errors(net: Net, waits: Epochs, learning: Collection[str]) -> Epochs:
    """For how long no gradient is needed at each layer, since neither it nor any before it learns."""
    epochs = dict.fromkeys(net.inputs, math.inf)
    for node in net.nodes:
        own = waits[node.name] if node.name in learning else math.inf
        is_asked = node.gradient_settings.get("need_err_input")
        epochs[node.name] = 0 if is_asked else min(own, *(epochs[name] for name in node.inputs))
    return epochs


def link_waits(
    loader: Unit, forwards: Mapping[str, Any], backward: GradientUnits, waits: Epochs, spared: Epochs
) -> None:
    """Run waiting layers as in evaluation, and skip each gradient unit for as long as it is `spared`."""
    units: dict[float, Wait] = {}

    def wait_of(epochs: float) -> Wait:
        if epochs not in units:
            name = "wait_for_good" if math.isinf(epochs) else f"wait_{epochs:g}"
            wait = units[epochs] = Wait(loader.workflow, name=name, epochs=epochs).insert_after(loader)
            wait.link_attrs(loader, "epoch_number", ("loader_is_training", "training"))
        return units[epochs]

    for name, forward in forwards.items():
        if waits[name] and (forward.TRAITS.gradient_in_evaluation or spared[name] >= waits[name]):
            forward.link_attrs(wait_of(waits[name]), "training")
    for name, gd in backward.gds.items():
        if 0 < waits[name] < math.inf:
            gd.frozen_epochs, gd.is_frozen_now = waits[name], wait_of(waits[name]).waiting
        if spared[name]:
            for unit in filter(None, (gd, backward._sums.get(name))):
                unit.gate_skip = unit.gate_skip | wait_of(spared[name]).waiting


def _checked(count: Any) -> float:
    if count != math.inf:
        require_number("the workflow", "frozen_epochs", count, whole=True)
    return count


class Sparing:
    """Only initialized layers tell whether they have parameters, so this comes after them."""

    def __init__(self, frozen_epochs: float | Mapping[str, float], feature_cache_mb: float | None) -> None:
        self.frozen_epochs, self._feature_cache_mb = frozen_epochs, feature_cache_mb
        self._has_linked = False

    def apply(
        self, workflow: Any, net: Net, forwards: Mapping[str, Forward], backward: GradientUnits
    ) -> None:
        gds, waits = backward.gds, epochs_by_layer(net, self.frozen_epochs)
        if _is_at_rest(workflow, gds.values()):
            measuring = [name for name, unit in forwards.items() if hasattr(unit, "running_mean")]
            waits |= dict.fromkeys(measuring, math.inf)
            if measuring:
                workflow.info("Every learning rate is 0, so the model's running statistics stay as well.")
        for name in (name for name in gds if math.isinf(waits[name])):
            gds[name].need_gradient_weights = False
        learning = [
            name for name in gds if gds[name].need_gradient_weights and _has_parameters(forwards[name])
        ]
        needless = backward.cut_down_to(differentiate(net, learning))
        for driver in filter(None, (workflow.updater, workflow.lr_adjuster)):
            driver.gd_units[:] = [gd for gd in driver.gd_units if gd not in needless]
        if self._has_linked:
            return
        self._has_linked, spared = True, epochs_without_errors(net, waits, learning)
        link_waits(workflow.loader, forwards, backward, waits, spared)
        from veles_lite.znicz.training.feature_cache import USUAL_MEGABYTES, link_feature_cache

        usual = USUAL_MEGABYTES if workflow.memory_policy.keep == "needed" or any(waits.values()) else 0
        limit = usual if self._feature_cache_mb is None else self._feature_cache_mb
        link_feature_cache(workflow, {unit: name for name, unit in forwards.items()}, spared, gds, limit)


def _is_at_rest(workflow: Any, gds: Iterable[Any]) -> bool:
    """Whether an imported model is trained at a rate of 0, which has to leave its answers as they are."""
    given, adjuster = workflow._given_net, workflow.lr_adjuster
    if given is None or not given._source.inputs:
        return False
    rates = [getattr(gd, name, None) for gd in gds for name in ("learning_rate", "learning_rate_bias")]
    if adjuster is not None:
        rates += [adjuster._policy.base_rate, adjuster._bias_policy.base_rate]
    return not any(rates)


def _has_parameters(unit: Forward) -> bool:
    return any(getattr(unit, name) for name in unit.PARAMETERS)
