"""Turns the layers of a net into ordinary forward and gradient units, linked as one would by hand.

As in ``err_output``, "errors" are gradients of the loss with respect to a layer's input or output.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from veles_lite.error import ConfigError
from veles_lite.memory import Array
from veles_lite.net.autodiff import Backward, ErrorSource
from veles_lite.net.layer import traits_of
from veles_lite.net.registry import forward_class, gradient_class
from veles_lite.net.state import offer_state
from veles_lite.settings import keywords_of
from veles_lite.units import Unit
from veles_lite.workflow import Workflow

if TYPE_CHECKING:
    from veles_lite.net.net import Net
    from veles_lite.net.node import Node
    from veles_lite.znicz.forward_base import Forward
    from veles_lite.znicz.gradient_base import GradientDescentBase

#: A unit and the name of one of its attributes, as `link_attrs` takes them.
Link = tuple[Unit, str]


def make_forwards(
    workflow: Workflow,
    net: Net,
    sources: Mapping[str, Link],
    input_name: str = "input",
    forward_only: bool = False,
) -> dict[str, Forward]:
    """Return a unit for each layer of `net`, with its data links.

    `sources` give the net's inputs, which units link under the attribute `input_name`. With `forward_only`,
    layers skip the work that only a backward pass needs.
    """
    values, units = dict(sources), dict[str, Any]()
    used_names = {unit.name for unit in workflow}
    undone = {node.tied_to for node in net.nodes}
    for node in net.nodes:
        if node.name in used_names:
            raise ConfigError(f"A layer cannot be called {node.name!r}: {workflow} has a unit of that name.")
        # A layer that another one undoes must record what it did, as pooling does for depooling. So it does
        # not get the settings that save that work.
        savings = traits_of(node.unit_class).forward_only if forward_only and node.name not in undone else {}
        unit = units[node.name] = node.make_unit(workflow, **savings)
        if hasattr(unit, "link_inputs"):
            unit.link_inputs(*(values[name] for name in node.inputs))
        else:
            holder, attribute = values[node.inputs[0]]
            unit.link_attrs(holder, (input_name if node.inputs[0] in sources else "input", attribute))
        if node.tied_to is not None:
            unit.tie_to(units[node.tied_to])
        for array, key in node.shares.items():
            owner, _, owners_array = key.partition("/")
            if owners_array not in (*units[owner].PARAMETERS, *units[owner].STATE):
                raise ConfigError(f"The layer {node.name!r} shares {key!r}, but {owner!r} has no such array.")
            unit.link_attrs(units[owner], (array, owners_array))
        offer_state(unit, node.state or {})
        values[node.name] = unit, "output"
    return units


class GradientUnits:
    """The units of a backward pass, with their data links.

    `at_outputs` give the gradient at each output of the net. `defaults` are keywords for every gradient unit
    that takes them. Where a layer's output is split among several slices, `join_parts` concatenates their
    gradients, and the slices' gradient units then write no `err_input`.
    """

    def __init__(
        self,
        workflow: Workflow,
        backward: Backward,
        forwards: Mapping[str, Forward],
        at_outputs: Sequence[Link],
        defaults: Mapping[str, Any],
        join_parts: bool = True,
    ) -> None:
        self.backward, self._workflow, self._at_outputs = backward, workflow, at_outputs
        #: The gradient units by the names of their layers, in running order.
        self.gds: dict[str, GradientDescentBase] = {}
        #: For each layer whose output has several readers, the unit that adds up their gradients.
        self.sums: dict[str, Unit] = {}
        #: The layers that `_concatenated_parts` has found, whose gradient units need not write `err_input`.
        self._concatenated: set[str] = set()
        for node, errors, passes_errors in backward.steps:
            cls = gradient_class(str(node.type))
            accepted = keywords_of(cls)
            settings = {key: value for key, value in defaults.items() if key in accepted}
            settings.update(node.gradient_settings)
            if node.frozen:
                settings["need_gradient_weights"] = False
            gd = cls(workflow, **settings | {"name": f"gd_{node.name}"}).link_forward(forwards[node.name])
            if errors:  # No gradient arrives from a layer that has no gradient unit.
                joined = self._concatenated_parts(node, errors) if join_parts else None
                holder, attribute = joined or self._sum_of(node.name, errors)
                gd.link_attrs(holder, ("err_output", attribute))
            self.gds[node.name], gd.need_err_input = gd, passes_errors

    @property
    def units(self) -> list[Any]:
        """The gradient units and the `sums`, in running order."""
        return [unit for name, gd in self.gds.items() for unit in (self.sums.get(name), gd) if unit]

    @property
    def at_inputs(self) -> list[tuple[str, Array]]:
        """The gradients at the net's inputs, by name. Gradients of the same name add up."""
        found = self.backward.at_inputs.items()
        return [(name, getattr(*self.source_of(errors))) for name, each in found for errors in each]

    def source_of(self, errors: ErrorSource) -> Link:
        """Return the unit and the attribute that hold `errors`."""
        if errors.layer is None:
            return self._at_outputs[errors.position]
        gd = self.gds[errors.layer]
        # Only the gradient unit of a layer with several inputs has `err_input_names`.
        return gd, getattr(gd, "err_input_names", ["err_input"])[errors.position]

    def cut_down_to(self, backward: Backward) -> list[Unit]:
        """Remove the units that the shorter pass `backward` does not need, and return them."""
        passing = {step.node.name: step.passes_errors for step in backward.steps}
        self.backward, needless = backward, list[Unit]()
        for name, gd in list(self.gds.items()):
            gd.need_err_input = passing.get(name, False) and name not in self._concatenated
            if name not in passing:
                needless += [units.pop(name) for units in (self.sums, self.gds) if name in units]
        for unit in needless:
            unit.leave_workflow()
        return needless

    def _concatenated_parts(self, node: Node, errors: list[ErrorSource]) -> Link | None:
        """Return a concatenation in place of a sum, if the readers of `node` split its output among them.

        Attention does that to get its queries, keys and values. Each reader's `err_output` is then one part
        of the gradient. The result is None unless the parts cover one axis exactly.
        """
        if len(errors) < 2 or node.output is None or not all(each.layer for each in errors):
            return None
        parts = {}
        for gd in (self.gds[str(each.layer)] for each in errors):
            if gd.forward_unit is None or (part := gd.forward_unit.part_taken(node.output)) is None:
                return None
            parts[gd] = part
        gds = sorted(parts, key=lambda gd: parts[gd][1].start)
        axis, *other_axes = {axis for axis, _ in parts.values()}
        covered = [index for gd in gds for index in parts[gd][1]]
        if other_axes or covered != list(range(node.output.shape[axis])):
            return None
        for gd in gds:
            gd.need_err_input = False
            self._concatenated.add(gd.layer_name)
        concatenation = forward_class("concat")(
            self._workflow, name=f"err_sum_{node.name}", view_group="TRAINER", axis=axis
        )
        concatenation.step_phase = "backward"
        self.sums[node.name] = concatenation.link_inputs(*((gd, "err_output") for gd in gds))
        return concatenation, "output"

    def _sum_of(self, name: str, errors: list[ErrorSource]) -> Link:
        """Return the sum of the gradients that arrive at the output of the layer `name`."""
        if len(errors) == 1:
            return self.source_of(errors[0])
        total = forward_class("add")(self._workflow, name=f"err_sum_{name}", view_group="TRAINER")
        total.step_phase = "backward"
        self.sums[name] = total.link_inputs(*map(self.source_of, errors))
        return total, "output"


def link_in_turn(units: Sequence[Unit], parents: Sequence[Unit]) -> None:
    """Make `units` run one after another, once `parents` have run."""
    for unit in units:
        parents = [unit.link_from(*parents)]
