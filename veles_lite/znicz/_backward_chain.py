"""The backward pass of a layer list: its gradient units, and the sums where a value is used twice."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from veles_lite._engine.keywords import keywords_of
from veles_lite._support.spelling import nearest_hint
from veles_lite.error import GraphError, UnknownKeywordError
from veles_lite.mutable import Bool
from veles_lite.units import Unit
from veles_lite.workflow import Workflow
from veles_lite.znicz.forward_base import Forward
from veles_lite.znicz.gradient_base import GradientDescentBase
from veles_lite.znicz.joins import Add
from veles_lite.znicz.layer_types import gradient_class


class BackwardChain:
    """Makes the gradient units of resolved `layers`, which have the forward units `forwards`."""

    def __init__(
        self,
        workflow: Workflow,
        layers: Sequence[Mapping[str, Any]],
        forwards: Sequence[Forward],
        defaults: Mapping[str, Any],
        errors: tuple[Unit, str],
    ) -> None:
        self._workflow, self._layers = workflow, list(zip(layers, forwards, strict=True))
        self._gds: dict[str, GradientDescentBase] = {}
        self._sums: dict[str, Add] = {}
        #: All units in running order.
        self.units: list[Unit] = []
        _check_defaults(layers, defaults)
        arriving: dict[str, list[tuple[Unit, str]]] = defaultdict(list, {layers[-1]["name"]: [errors]})
        for layer, forward in reversed(self._layers):
            if (cls := gradient_class(layer["type"])) is None:
                continue
            name, taken = layer["name"], keywords_of(cls)
            settings = {key: value for key, value in defaults.items() if key in taken} | layer["<-"]
            if layer["frozen"]:
                settings["need_gradient_weights"] = False
            gd = self._gds[name] = cls(workflow, **settings | {"name": f"gd_{name}"}).link_forward(forward)
            if arriving[name]:
                unit, attribute = self._sum_of(name, arriving[name])
                gd.link_attrs(unit, ("err_output", attribute))
            self.units.append(gd)
            attributes = getattr(gd, "err_input_names", ["err_input"])
            for source, attribute in zip(layer["inputs"], attributes, strict=True):
                arriving[source].append((gd, attribute))

    @property
    def gds(self) -> list[GradientDescentBase]:
        """The gradient units, in the order of their layers."""
        return list(reversed(self._gds.values()))

    def link_from(self, parents: Sequence[Unit], skip: Bool) -> None:
        for unit in self.units:
            unit.link_from(*parents).gate_skip = skip
            parents = [unit]

    def drop_needless(self) -> list[Unit]:
        """Take out, and return, the units below which nothing learns. The forward units are initialized."""
        needs_errors: set[str] = set()
        needless: list[Unit] = []
        for layer, forward in self._layers:
            name, gd = layer["name"], self._gds.get(layer["name"])
            passes_errors = not needs_errors.isdisjoint(layer["inputs"])
            if gd is None:
                if passes_errors:
                    raise GraphError(
                        f"The layer {name!r} has no gradient unit, so the layers before it cannot learn. "
                        f'Write one with MAPPING = "{layer["type"]}", or give those layers "frozen": True.'
                    )
                continue
            gd.need_err_input = passes_errors or layer["<-"].get("need_err_input", False)
            if gd.need_err_input or (gd.need_gradient_weights and (forward.weights or forward.bias)):
                needs_errors.add(name)
            else:
                needless += [units.pop(name) for units in (self._sums, self._gds) if name in units]
        for unit in needless:
            for successor in list(unit.links_to):
                successor.link_from(*unit.links_from)
            self._workflow.del_ref(unit)
            self.units.remove(unit)
        return needless

    def _sum_of(self, name: str, errors: list[tuple[Unit, str]]) -> tuple[Unit, str]:
        if len(errors) == 1:
            return errors[0]
        self._sums[name] = Add(self._workflow, name=f"err_sum_{name}", view_group="TRAINER").link_inputs(
            *errors
        )
        self.units.append(self._sums[name])
        return self._sums[name], "output"


def _check_defaults(layers: Sequence[Mapping[str, Any]], defaults: Mapping[str, Any]) -> None:
    classes = {gradient_class(layer["type"]) or GradientDescentBase for layer in layers}
    taken = set().union(*map(keywords_of, classes))
    for key in defaults:
        if key not in taken:
            elsewhere = key in ("clip_norm", "clip_value", "accumulate_steps")
            hint = "It belongs in updater_config." if elsewhere else nearest_hint(key, taken)
            raise UnknownKeywordError(f"gd_config takes no keyword {key!r}. {hint}")
