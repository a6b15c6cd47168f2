"""A net's parameters and running statistics on a device, apart from the units that compute with them.

Any number of executables read the same Arrays. Some kernels need a packed form of a weight, which is a copy
in their own layout. Those copies belong to the weight's Array, so they are shared too. Every write raises an
Array's `version`, and all that is derived from the values (packed forms, folded weights, recorded launches)
is checked against the versions before it is used.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from veles_lite.backends import Device
from veles_lite.error import GraphError
from veles_lite.memory import Array, aligned_zeros
from veles_lite.net.passes import for_inference

if TYPE_CHECKING:
    from veles_lite.net.net import Net

#: This equals `Array.version` except for views, and needs no Python call. Each forward pass sums it.
_CHANGE_COUNT = operator.attrgetter("change_count")


class Parameter:
    """One array of a layer's state. It goes to the device only when a unit asks for it."""

    def __init__(self, values: np.ndarray) -> None:
        #: The Array that units share. It is empty until `array_on` is called, but has a version before that.
        self.array = Array()
        #: The ndarray that was loaded last, and the version at which the Array had those values.
        self._loaded: np.ndarray | None = None
        self._loaded_version = 0
        self.load(values)

    @property
    def values(self) -> np.ndarray:
        """The present values, in an ndarray that later writes do not change."""
        if self._loaded is None or self.array.version != self._loaded_version:
            return np.array(self.array)
        return self._loaded

    def array_on(self, device: Device) -> Array:
        """Return `array`, after filling it on first use. It may be written, but must not be reset."""
        if not self.array and (values := self.values).size:
            self.array.reset(aligned_zeros(values.shape, values.dtype))
            self.array.mem[...] = values
            self.array.initialize(device)
            self._loaded_version = self.array.version
        return self.array

    def load(self, values: np.ndarray) -> None:
        """Take new values. The ndarray becomes read-only, since a write to it would not reach the device."""
        values.flags.writeable = False
        if self.array:
            self.array.assign(values)
        self.array.unmap()  # This raises the version even of an empty Array.
        self._loaded, self._loaded_version = values, self.array.version

    def release_host_copy(self) -> None:
        """Keep the values only in the Array, if that is in use."""
        if self.array:
            self._loaded = None


class Parameters:
    """The arrays in the state of all layers of a net."""

    def __init__(self, net: Net, device: Device) -> None:
        self.device = device
        #: The net without those arrays. Its nodes keep the rest of their state, such as a dropout's step.
        self.graph = without_arrays(net)
        self._by_layer = {
            node.name: {name: Parameter(values) for name, values in arrays_in(node.state).items()}
            for node in net.nodes
        }
        self._arrays = self.arrays_of(self._by_layer)

    def __getitem__(self, layer: str) -> dict[str, Parameter]:
        """Return a layer's own arrays by name. Tied and shared ones count for the layer that owns them."""
        return self._by_layer[layer]

    @property
    def version(self) -> int:
        """A number that rises whenever any value may have changed."""
        return sum(map(_CHANGE_COUNT, self._arrays))

    def arrays_of(self, layers: Iterable[str]) -> list[Array]:
        """Return the Arrays of all parameters of `layers`."""
        return [parameter.array for layer in layers for parameter in self[layer].values()]

    def state_of(self, layer: str, skip: Collection[str] = ()) -> dict[str, Any]:
        """Return the present state of a layer, as its unit's `set_state` takes it."""
        arrays = {name: each.values for name, each in self[layer].items() if name not in skip}
        return {**(self.graph[layer].state or {}), **arrays}

    def read(self) -> Net:
        """Return the net with the present values."""
        nodes = [node for node in self.graph.nodes if node.state is not None]
        return self.graph.replace(*(node.changed(state=self.state_of(node.name)) for node in nodes))

    def load(self, net: Net) -> None:
        """Write the values of `net`, which has the same layers, into the Arrays."""
        for layer, parameters in self._by_layer.items():
            values = arrays_in(net[layer].state)
            for name, parameter in parameters.items():
                parameter.load(values[name])

    def refresh(self) -> None:
        """Bring derived values up to date before a forward pass. Plain parameters have none."""

    def release_host_copy(self) -> None:
        """Let go of the ndarrays of the net, so that the values are held only once."""
        for layer in self._by_layer.values():
            for parameter in layer.values():
                parameter.release_host_copy()


class OutdatedFoldError(GraphError):
    """New values have changed the settings of a folded layer, so its units must be made again."""


class FoldedParameters(Parameters):
    """The parameters of ``for_inference(net)``, which follow those of the net itself.

    Folding merges a layer such as a batch normalisation into the weights before it. The layers that it
    changes have Arrays of their own. All other layers use the Arrays of `source`.
    """

    def __init__(self, source: Parameters) -> None:
        net = source.read()
        folded = for_inference(net)
        super().__init__(folded, source.device)
        untouched = {node.name for node in folded.nodes if node.state is net[node.name].state}
        self._by_layer |= {layer: source[layer] for layer in untouched}
        self._arrays = self.arrays_of(self._by_layer)
        self._source = source
        self._folded_layers = [node.name for node in folded.nodes if node.name not in untouched]
        self._fold_inputs = source.arrays_of(node.name for node in net.nodes if node.name not in untouched)
        self._folded_version = sum(map(_CHANGE_COUNT, self._fold_inputs))

    def refresh(self) -> None:
        """Fold again if anything that went into a fold has been written."""
        if (version := sum(map(_CHANGE_COUNT, self._fold_inputs))) == self._folded_version:
            return
        folded = for_inference(self._source.read())
        if _structure(folded) != _structure(self.graph):
            raise OutdatedFoldError("The net folds differently with its new parameters. Build it again.")
        for layer in self._folded_layers:
            for name, values in arrays_in(folded[layer].state).items():
                self[layer][name].load(values)
        self._folded_version = version


def arrays_in(state: Mapping[str, Any] | None) -> dict[str, np.ndarray]:
    """Return the ndarrays of a node's state, which may be None."""
    return {name: value for name, value in (state or {}).items() if isinstance(value, np.ndarray)}


def without_arrays(net: Net) -> Net:
    """Return `net` without the ndarrays of its state, so that holding it does not keep the weights alive."""
    nodes = []
    for node in net.nodes:
        if node.state and (arrays := arrays_in(node.state)):
            nodes.append(node.changed(state={k: v for k, v in node.state.items() if k not in arrays}))
    return net.replace(*nodes)


def _structure(net: Net) -> list[tuple[Any, ...]]:
    return [(node.name, node.inputs, node.settings) for node in net.nodes]
