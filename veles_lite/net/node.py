"""One layer of a net."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from veles_lite.error import ConfigError
from veles_lite.net.layer import Layer
from veles_lite.net.value import Value
from veles_lite.settings import keywords_of, required_keywords
from veles_lite.workflow import Workflow


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """A layer of a `Net`: its type and settings, the names of its inputs, and what it has learned."""

    name: str
    #: The layer type, or None for a hand-wired unit that only its own workflow can make.
    type: str | None
    unit_class: Any
    inputs: tuple[str, ...]
    #: The keywords of the forward unit, and of the gradient unit.
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    gradient_settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    frozen: bool = False
    #: The layer that this one undoes, as a deconvolution undoes a convolution.
    tied_to: str | None = None
    #: For each array that belongs to an earlier layer, its name there, such as ``"conv/weights"``.
    shares: Mapping[str, str] = dataclasses.field(default_factory=dict)
    #: The shape and type of the output, or None until the data has given the net's head its size.
    output: Value | None = None
    #: The shapes of the parameters that the layer owns. Tied ones count for the layer that they come from.
    parameters: Mapping[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    #: The unit's ``get_state()``, or None until the starting values are drawn. It is never changed in place.
    state: Mapping[str, Any] | None = dataclasses.field(default=None, repr=False)

    def changed(self, **fields: Any) -> Node:
        """Return a copy with other values for `fields`."""
        return dataclasses.replace(self, **fields)

    @property
    def dependencies(self) -> tuple[str, ...]:
        """The names of all inputs and layers that this layer needs."""
        return (*self.inputs, *self.partners)

    @property
    def partners(self) -> list[str]:
        """The names of the layers that this one is tied to, or shares arrays with."""
        owners = [key.partition("/")[0] for key in self.shares.values()]
        return owners if self.tied_to is None else [self.tied_to, *owners]

    @functools.cached_property
    def layer(self) -> Layer:
        """An uninitialized unit to ask, or the protocol's defaults if the class declares no traits."""
        is_declared = self.type is not None and self.unit_class.TRAITS is not Layer.TRAITS
        return self.make_unit(None) if is_declared else Layer()

    def make_unit(self, workflow: Workflow | None, **more: Any) -> Any:
        """Return a new forward unit with the node's settings and `more`. It is not linked or initialized."""
        settings = {**self.settings, **more}
        if self.frozen and "frozen" in keywords_of(self.unit_class):
            settings["frozen"] = True
        if missing := [key for key in required_keywords(self.unit_class) if key not in (*settings, "name")]:
            raise ConfigError(f"The layer {self.name!r} lacks {' and '.join(map(repr, missing))}.")
        unit = self.unit_class(workflow, name=self.name, **settings)
        unit.provenance.note(unit, self.changed(state=None))
        return unit
