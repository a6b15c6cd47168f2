"""The last step of an import: naming the layers, giving them weights, and noting the source's layouts."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from veles_lite.error import BadFormatError
from veles_lite.importing.builder.graph import Graph
from veles_lite.importing.builder.simplify import simplified
from veles_lite.importing.builder.tensors import Constant, Tensor, seen
from veles_lite.net import Net, Node
from veles_lite.net.integers import with_integer_inputs
from veles_lite.net.passes import drop_unused
from veles_lite.net.source import Arrangement, Source

#: No layer may have these names, which belong to the data and to a training loop's own units.
_RESERVED = (
    *("input", "start_point", "end_point", "repeater", "loader", "evaluator", "decision", "updater"),
    *("tester", "best_weights", "lr_adjuster", "snapshotter"),
)
_LONGEST_NAME = 120


def outline(graph: Graph) -> Net:
    """Return the simplified net, whose layers are still numbered and have no weights yet."""
    inputs = {str(x.base): graph.values[str(x.base)] for x in graph.inputs.values()}
    net = Net(inputs, graph.nodes.values(), [str(x.base) for x in graph.outputs.values()])
    return simplified(net, graph.parameters)


def finished(graph: Graph, net: Net) -> Net:
    """Return `net`, the `outline` of `graph`, with its final names and its weights."""
    names = _unique({key: graph.names[key] for key in net.inputs}, _RESERVED[1:])
    learning_first = sorted(net.nodes, key=lambda node: not node.parameters)
    names |= _unique({n.name: graph.names[n.name] for n in learning_first}, [*_RESERVED, *names.values()])
    arrays = _WeightAssigner(graph)
    nodes = [
        arrays.give(
            node.changed(name=names[node.name], inputs=tuple(names[x] for x in node.inputs)), node.name
        )
        for node in net.nodes
    ]
    arrays.warn_of_computed_weights()
    outputs = [names[key] for key in net.outputs]
    others = [constant for constant in graph.state if constant not in arrays.owners]
    source = Source(
        inputs={names[str(x.base)]: _arrangement_of_end(name, x) for name, x in graph.inputs.items()},
        outputs={
            ours: _arrangement_of_end(name, x)._replace(batch_axis=graph.batch_axes.get(name, 0))
            for ours, (name, x) in zip(outputs, graph.outputs.items(), strict=True)
        },
        arrays=arrays.arrangements,
        others={str(constant.name): np.array(constant.array) for constant in others},
        built_in=tuple(str(c.name) for c in graph.state if c.is_baked_in and c not in arrays.owners),
    )
    inputs = {names[key]: value for key, value in net.inputs.items()}
    return with_integer_inputs(Net(inputs, nodes, outputs).changed(source=source).check())


class _WeightAssigner:
    """Assigns the source's tensors to the layers, and notes which of them are shared."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.arrangements: dict[str, Arrangement | None] = {}
        #: For each named constant: the layer's array that holds it, in which order, and in which shape.
        self.owners: dict[Constant, tuple[str, Arrangement, tuple[int, ...]]] = {}
        self._names: dict[Constant, str] = {}
        self._computed: list[str] = []

    def give(self, node: Node, number: str) -> Node:
        """Return `node` with its weights. `number` is the node's key in the graph."""
        state, shares = {}, {}
        for name, x in self._graph.parameters[number].items():
            key, shape = f"{node.name}/{name}", node.parameters.get(name, x.shape)
            if not isinstance(x.base, Constant):
                node, x = node.changed(frozen=True), self._graph.constant(_evaluated(x))
                self._computed.append(node.name)
            assert isinstance(x.base, Constant)
            if (owner := self._claim(key, x.base, x, shape)) is not None:
                shares[name] = owner
            else:
                values = np.array(seen(x.base.array, x.view), self._graph.dtype, order="C")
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
            owner, *how = self.owners[constant]
            if how != [arrangement, shape]:
                raise BadFormatError(
                    f"The model cannot be imported: {owner!r} and {key!r} share {constant.name!r}, "
                    "but need it in different shapes."
                )
            return owner
        self.owners[constant] = key, arrangement, shape
        if whole not in self._names:
            self._names[whole] = next(_free(constant.name, set(self._names.values())))
        self.arrangements[key] = arrangement._replace(name=self._names[whole])
        return None


def _evaluated(x: Tensor) -> np.ndarray:
    """Return the values of a tensor that depends on no sample, by running the layers that compute it."""
    graph, first = x.graph, next(iter(x.graph.values))
    net = drop_unused(Net({first: graph.values[first]}, graph.nodes.values(), [str(x.base)]))
    arrays = _WeightAssigner(graph)
    net = net.replace(*(arrays.give(node, node.name) for node in net.nodes))
    return seen(net.run(np.zeros((1, *graph.values[first].sample_shape)), device="numpy"), x.view)


def _arrangement_of_end(name: str, x: Tensor) -> Arrangement:
    """Return how the source lays out a sample of the input or output `x`."""
    flat = x.view.without_batch().merged()
    factors = tuple(flat.factors[factor] for factor in flat.order)
    return Arrangement(name, x.shape[1:], factors, tuple(np.argsort(flat.order).tolist()))


def _unique(wanted: Mapping[str, str], taken: Iterable[str]) -> dict[str, str]:
    """Return a unique name for each key of `wanted`, made printable and without slashes."""
    names, used = {}, set(taken)
    for key, name in wanted.items():
        plain = re.sub(r"[^\w.:-]", "_", re.sub(r"[/.]+", ".", name).strip("."))[-_LONGEST_NAME:]
        names[key] = next(_free(plain or "layer", used))
        used.add(names[key])
    return names


def _free(name: str, taken: set[str]) -> Iterator[str]:
    """Yield those of ``name``, ``name_2``, ``name_3`` and so on that are not `taken`."""
    candidates = (f"{name}_{number}" if number > 1 else name for number in range(1, len(taken) + 2))
    return (candidate for candidate in candidates if candidate not in taken)
