"""Builds the backward pass of a `StandardWorkflow`, and removes or skips what frozen layers do not need."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from veles_lite.error import ConfigError, UnknownKeywordError
from veles_lite.mutable import Bool
from veles_lite.net import Net
from veles_lite.net.autodiff import differentiate
from veles_lite.net.classifier import last_layers
from veles_lite.net.lowering import GradientUnits
from veles_lite.net.registry import gradient_class
from veles_lite.net.shapes import head_of
from veles_lite.settings import REQUIRED, either, integer, keywords_of, one_of, setting
from veles_lite.support.spelling import nearest_hint
from veles_lite.units import Unit
from veles_lite.workflow import Workflow
from veles_lite.znicz.forward_base import Forward
from veles_lite.znicz.gradient_base import GradientDescentBase
from veles_lite.znicz.training.net_units import NetUnits
from veles_lite.znicz.updater import Updater

#: A number of epochs for each layer, by its name. It may be infinite.
Epochs = dict[str, float]


class FreezeTimer(Unit):
    """Runs after the loader, and sets the flags for the layers that are frozen in the first `epochs`."""

    step_phase = "control"
    view_group = "TRAINER"

    epochs: float = setting(REQUIRED, "For how many epochs the layers are frozen.")

    epoch_number: int
    loader_is_training: Bool

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        #: A Bool is a flag that other units share. It is set with ``<<=``.
        self.is_frozen = Bool(True)
        #: The frozen layers link this in place of the loader's ``training``, and so run as in evaluation.
        self.training = Bool()
        self.demand("epoch_number", "loader_is_training")

    def run(self) -> None:
        self.is_frozen <<= self.epoch_number <= self.epochs
        self.training <<= bool(self.loader_is_training) and not self.is_frozen


class BackwardPass:
    """The gradient units of a net. `loss_gradient` is the unit and the attribute where the pass starts.

    At first every layer has a gradient unit, so that users can change and link them. Only initialized layers
    tell whether they have parameters, so `prune` removes the needless units later. With `keeps_err_inputs`,
    every gradient unit writes its ``err_input``, even that of a slice, which could be left out.
    """

    def __init__(
        self,
        workflow: Workflow,
        net_units: NetUnits,
        loss_gradient: tuple[Unit, str],
        gd_config: Mapping[str, Any],
        keeps_err_inputs: bool,
    ) -> None:
        net = net_units.net
        _check_gd_config(gd_config, net)
        self._net_units = net_units
        self._units = GradientUnits(
            workflow,
            differentiate(net),
            net_units.forwards,
            [loss_gradient],
            gd_config,
            join_parts=not keeps_err_inputs,
        )
        #: For how many epochs each layer is frozen.
        self.frozen_epochs: Epochs = {}
        #: For how many epochs each layer needs no gradient, since neither it nor any before it learns.
        self.skipped_epochs: Epochs = {}

    @property
    def gds(self) -> dict[str, GradientDescentBase]:
        """The gradient units by layer name, in running order."""
        return self._units.gds

    @property
    def units(self) -> list[Unit]:
        """All units of the pass in running order, including the sums where an output is used twice."""
        return self._units.units

    def prune(self, frozen_epochs: Epochs) -> list[Unit]:
        """Remove the units that lead to no layer that ever learns, and return them."""
        net, forwards = self._net_units.net, self._net_units.forwards
        learning = []
        for name, gd in self.gds.items():
            if math.isinf(frozen_epochs[name]):
                gd.need_gradient_weights = False
            if gd.need_gradient_weights and has_parameters(forwards[name]):
                learning.append(name)
        # A layer's gradient is needed as soon as the layer itself, or any layer before it, learns.
        skipped = dict.fromkeys(net.inputs, math.inf)
        for node in net.nodes:
            if node.gradient_settings.get("need_err_input"):
                skipped[node.name] = 0
            else:
                own = frozen_epochs[node.name] if node.name in learning else math.inf
                skipped[node.name] = min(own, *(skipped[name] for name in node.inputs))
        self.frozen_epochs, self.skipped_epochs = frozen_epochs, skipped
        return self._units.cut_down_to(differentiate(net, learning))

    def link_freeze_timers(self, loader: Unit) -> None:
        """After `prune`, have frozen layers run as in evaluation, and skip needless gradient units."""
        frozen, skipped = self.frozen_epochs, self.skipped_epochs
        timers: dict[float, FreezeTimer] = {}

        def timer(epochs: float) -> FreezeTimer:
            if epochs not in timers:
                name = "freeze_always" if math.isinf(epochs) else f"freeze_{epochs:g}"
                timers[epochs] = FreezeTimer(loader.workflow, name=name, epochs=epochs).insert_after(loader)
                timers[epochs].link_attrs(loader, "epoch_number", ("loader_is_training", "training"))
            return timers[epochs]

        for name, forward in self._net_units.forwards.items():
            # Some layers' gradients are only right after a forward pass in training mode. Such a layer may
            # run as in evaluation only if its gradient is skipped for as long as it is frozen.
            if frozen[name] and (forward.TRAITS.gradient_in_evaluation or skipped[name] >= frozen[name]):
                forward.link_attrs(timer(frozen[name]), "training")
        for name, gd in self.gds.items():
            if 0 < frozen[name] < math.inf:
                gd.frozen_epochs, gd.is_frozen_now = frozen[name], timer(frozen[name]).is_frozen
            if skipped[name]:
                for unit in filter(None, (gd, self._units.sums.get(name))):
                    unit.gate_skip = unit.gate_skip | timer(skipped[name]).is_frozen


def frozen_epochs_by_layer(net: Net, frozen_epochs: float | Mapping[str, float]) -> Epochs:
    """Return for how many epochs each layer is frozen, given a workflow's setting `frozen_epochs`.

    One number applies to all layers before the head. In a dict of name patterns, the last match counts.
    """
    epochs = dict.fromkeys((node.name for node in net.nodes), 0.0)
    if isinstance(frozen_epochs, Mapping):
        for pattern, count in frozen_epochs.items():
            epochs |= dict.fromkeys((node.name for node in net.matching([pattern])), _check_epochs(count))
    elif _check_epochs(frozen_epochs):
        if (head := head_of(net)) is None:
            raise ConfigError("The net has no head to train first: give frozen_epochs by layer name.")
        # A net may end in several classifiers. They all learn, and so do the layers after them.
        end = last_layers(net, net.outputs[0], past_parameters=True)
        classifiers = [head] if end is None else end.classifiers
        learning = {name for each in classifiers for name in net.reached_from(each.name)}
        epochs |= dict.fromkeys(set(epochs) - learning, frozen_epochs)
    for node in net.nodes:
        if node.borrows_from:  # A layer with shared weights follows the layer that owns them.
            epochs[node.name] = epochs[node.borrows_from[0]]
    return epochs


def has_parameters(unit: Forward) -> bool:
    """Return whether the initialized `unit` has anything to learn."""
    return any(getattr(unit, name) for name in unit.PARAMETERS)


def _check_epochs(count: Any) -> float:
    return either(integer(0), one_of(math.inf))(count, "frozen_epochs", "the workflow")


def _check_gd_config(config: Mapping[str, Any], net: Net) -> None:
    """Refuse a keyword that none of the net's gradient units takes."""
    classes = {gradient_class(str(node.type)) or GradientDescentBase for node in net.nodes}
    known = set().union(*map(keywords_of, classes))
    for key in config:
        if key not in known:
            hint = (
                "It belongs in updater_config." if key in keywords_of(Updater) else nearest_hint(key, known)
            )
            raise UnknownKeywordError(f"gd_config takes no keyword {key!r}. {hint}")
