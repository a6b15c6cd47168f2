"""The last step of an import: naming the layers, giving them weights, and noting the source's layouts."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from veles_lite.error import BadFormatError
from veles_lite.importing.builder.graph import Graph
from veles_lite.importing.builder.simplify import simplified
from veles_lite.importing.builder.tensors import Constant, Tensor, apply_view
from veles_lite.net import Net, Node
from veles_lite.net.integers import with_integer_inputs
from veles_lite.net.passes import drop_unused
from veles_lite.net.source import Arrangement, Source

#: No layer or input may have these names, which belong to a training loop's own units.
_UNIT_NAMES = (
    *("start_point", "end_point", "repeater", "loader", "evaluator", "decision", "updater", "tester"),
    *("best_weights", "lr_adjuster", "snapshotter"),
)
_LONGEST_NAME = 120


def draft_net(graph: Graph) -> Net:
    """Return the simplified net, whose layers are still numbered and have no weights yet."""
    inputs = {str(x.base): graph.values[str(x.base)] for x in graph.inputs.values()}
    net = Net(inputs, graph.nodes.values(), [str(x.base) for x in graph.outputs.values()])
    return simplified(net, graph.parameters)


def finish_net(graph: Graph, net: Net) -> Net:
    """Return `net`, the `draft_net` of `graph`, with its final names and its weights."""
    names = _unique_names({key: graph.names[key] for key in net.inputs}, _UNIT_NAMES)
    # Where names clash, a layer with parameters keeps the plain name, and the others get numbers.
    learning_first = sorted(net.nodes, key=lambda node: not node.parameters)
    reserved = ["input", *_UNIT_NAMES, *names.values()]
    names |= _unique_names({node.name: graph.names[node.name] for node in learning_first}, reserved)
    assigner = _WeightAssigner(graph)
    nodes = [
        assigner.assign(
            node.changed(name=names[node.name], inputs=tuple(names[x] for x in node.inputs)), node.name
        )
        for node in net.nodes
    ]
    assigner.warn_of_computed_weights()
    outputs = [names[key] for key in net.outputs]
    others = [constant for constant in graph.state if constant not in assigner.owners]
    source = Source(
        inputs={names[str(x.base)]: _sample_arrangement(name, x) for name, x in graph.inputs.items()},
        outputs={
            layer_name: _sample_arrangement(name, x)._replace(batch_axis=graph.batch_axes.get(name, 0))
            for layer_name, (name, x) in zip(outputs, graph.outputs.items(), strict=True)
        },
        arrays=assigner.arrangements,
        others={str(constant.name): np.array(constant.array) for constant in others},
        built_in=tuple(str(c.name) for c in graph.state if c.is_baked_in and c not in assigner.owners),
    )
    inputs = {names[key]: value for key, value in net.inputs.items()}
    return with_integer_inputs(Net(inputs, nodes, outputs).changed(source=source).check())


class _Owner(NamedTuple):
    """The layer's array that holds a tensor of the source. Other layers that use the tensor share it."""

    #: The array's key, ``"layer/array"``.
    key: str
    arrangement: Arrangement
    shape: tuple[int, ...]


class _WeightAssigner:
    """Assigns the source's tensors to the layers, and notes which of them are shared."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.arrangements: dict[str, Arrangement | None] = {}
        self.owners: dict[Constant, _Owner] = {}
        #: The unique name of each tensor in the net's ``state_dict``.
        self._names: dict[Constant, str] = {}
        #: The layers whose weights the source computes from other parameters.
        self._computed: list[str] = []

    def assign(self, node: Node, number: str) -> Node:
        """Return `node` with its weights. `number` is the node's key in the graph."""
        state, shares = {}, {}
        for name, x in self._graph.parameters[number].items():
            key, shape = f"{node.name}/{name}", node.parameters.get(name, x.shape)
            if not isinstance(x.base, Constant):
                node, x = node.changed(frozen=True), self._graph.constant(_evaluate(x))
                self._computed.append(node.name)
            assert isinstance(x.base, Constant)
            if (owner := self._claim(key, x.base, x, shape)) is not None:
                shares[name] = owner
            else:
                values = np.array(apply_view(x.base.array, x.view), self._graph.dtype, order="C")
                state[name] = values.reshape(shape)
        own = {name: shape for name, shape in node.parameters.items() if name not in shares}
        return node.changed(state=state or None, parameters=own, shares=shares)

    def warn_of_computed_weights(self) -> None:
        if names := list(dict.fromkeys(self._computed)):
            logging.getLogger("veles_lite").warning(
                "The model computes the weights of %r and %d more layers from its parameters. "
                "They are computed once, and those layers are frozen.",
                names[0],
                len(names) - 1,
            )

    def _claim(self, key: str, constant: Constant, x: Tensor, shape: tuple[int, ...]) -> str | None:
        """Make the array `key` the owner of `constant`, or return the key of an earlier owner."""
        if constant.name is None:
            self.arrangements[key] = None
            return None
        flat = x.view.merged()
        own = Arrangement(constant.name, constant.array.shape, flat.factors, flat.order)
        whole, arrangement = constant.whole or (constant, own)
        if constant in self.owners:
            owner = self.owners[constant]
            if (owner.arrangement, owner.shape) != (arrangement, shape):
                raise BadFormatError(
                    f"The model cannot be imported: {owner.key!r} and {key!r} share {constant.name!r}, "
                    "but need it in different shapes."
                )
            return owner.key
        self.owners[constant] = _Owner(key, arrangement, shape)
        if whole not in self._names:
            self._names[whole] = _unused_name(constant.name, set(self._names.values()))
        self.arrangements[key] = arrangement._replace(name=self._names[whole])
        return None


def _evaluate(x: Tensor) -> np.ndarray:
    """Return the values of a tensor that depends on no sample, by running the layers that compute it."""
    graph, first = x.graph, next(iter(x.graph.values))
    net = drop_unused(Net({first: graph.values[first]}, graph.nodes.values(), [str(x.base)]))
    assigner = _WeightAssigner(graph)
    net = net.replace(*(assigner.assign(node, node.name) for node in net.nodes))
    return apply_view(net.run(np.zeros((1, *graph.values[first].sample_shape)), device="numpy"), x.view)


def _sample_arrangement(name: str, x: Tensor) -> Arrangement:
    """Return how the source lays out a sample of the input or output `x`."""
    flat = x.view.without_batch().merged()
    factors = tuple(flat.factors[factor] for factor in flat.order)
    return Arrangement(name, x.shape[1:], factors, tuple(np.argsort(flat.order).tolist()))


def _unique_names(wanted: Mapping[str, str], taken: Iterable[str]) -> dict[str, str]:
    """Return a unique name for each key of `wanted`, made printable and without slashes."""
    names, used = {}, set(taken)
    for key, name in wanted.items():
        plain = re.sub(r"[^\w.:-]", "_", re.sub(r"[/.]+", ".", name).strip("."))[-_LONGEST_NAME:]
        names[key] = _unused_name(plain or "layer", used)
        used.add(names[key])
    return names


def _unused_name(name: str, taken: set[str]) -> str:
    """Return the first of ``name``, ``name_2``, ``name_3`` and so on that is not `taken`."""
    candidates = (f"{name}_{number}" if number > 1 else name for number in range(1, len(taken) + 2))
    return next(candidate for candidate in candidates if candidate not in taken)
