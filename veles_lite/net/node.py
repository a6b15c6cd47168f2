"""`Node` is the immutable description of one layer of a net.

A node computes nothing. To run a net, `lowering` makes a unit from each node with `Node.make_unit`.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from veles_lite.error import ConfigError
from veles_lite.net.layer import Foldable, Layer, traits_of
from veles_lite.net.value import Value
from veles_lite.settings import keywords_of, required_keywords
from veles_lite.workflow import Workflow


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """A layer of a `Net`: its type and settings, the names of its inputs, and what it has learned."""

    name: str
    #: The layer type, such as ``"conv"``. None marks an opaque node: it stands for a unit that was wired by
    #: hand, and that cannot be made again from a type and settings.
    type: str | None
    #: The class of the forward unit. For an opaque node it may be any `Unit`, even one that is no layer.
    unit_class: Any
    #: The names of the layers, or of the net's inputs, that this layer reads.
    inputs: tuple[str, ...]
    #: The keywords for the constructors of the forward unit and of the gradient unit.
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    gradient_settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    #: Whether training leaves the parameters and running statistics unchanged.
    frozen: bool = False
    #: The layer that this one undoes, as a deconvolution undoes a convolution.
    tied_to: str | None = None
    #: The arrays that this layer borrows from earlier layers, as in ``{"weights": "conv/weights"}``.
    shares: Mapping[str, str] = dataclasses.field(default_factory=dict)
    #: The shape and type of the output. It is None while the data has yet to give the number of classes.
    output: Value | None = None
    #: The shapes of the parameters that the layer owns. Borrowed parameters are not listed.
    parameters: Mapping[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    #: The weights and other state, as the unit's ``get_state()`` gives them, or None until the starting
    #: values are drawn. Copies of a node share these arrays, so do not change them in place.
    state: Mapping[str, Any] | None = dataclasses.field(default=None, repr=False)

    def changed(self, **fields: Any) -> Node:
        """Return a copy with other values for `fields`."""
        return dataclasses.replace(self, **fields)

    @property
    def dependencies(self) -> tuple[str, ...]:
        """The names of all inputs and layers that this layer needs."""
        return (*self.inputs, *self.borrows_from)

    @property
    def borrows_from(self) -> list[str]:
        """The names of the layers that this one is tied to, or shares arrays with."""
        owners = [key.partition("/")[0] for key in self.shares.values()]
        return owners if self.tied_to is None else [self.tied_to, *owners]

    @functools.cached_property
    def layer(self) -> Layer:
        """An uninitialized unit of this node, on which to call the optional methods of `Layer`.

        If the class declares nothing, a plain `Layer` gives the default answers, and no unit is made.
        """
        if self.type is None:
            return Layer()
        cls = self.unit_class
        has_traits = traits_of(cls) is not Layer.TRAITS
        can_fold = any(getattr(cls, name) is not getattr(Layer, name) for name in Foldable.PROMISES)
        return self.make_unit(None) if has_traits or can_fold else Layer()

    def make_unit(self, workflow: Workflow | None, **extra_settings: Any) -> Any:
        """Return a new forward unit with the node's settings. It is neither linked nor initialized."""
        settings = {**self.settings, **extra_settings}
        # Only layers with running statistics take this keyword. Others are frozen by their gradient units.
        if self.frozen and "frozen" in keywords_of(self.unit_class):
            settings["frozen"] = True
        if missing := [key for key in required_keywords(self.unit_class) if key not in (*settings, "name")]:
            raise ConfigError(f"The layer {self.name!r} lacks {' and '.join(map(repr, missing))}.")
        unit = self.unit_class(workflow, name=self.name, **settings)
        # The unit remembers its node, without the weights, so that a live workflow can be saved as a net.
        unit.provenance.note(unit, self.changed(state=None))
        return unit
