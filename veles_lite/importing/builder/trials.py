"""`build`, which drives an import by reading the source several times.

Some readings try the inputs with their channels first or last, to find the layout with the fewest transposes.
Another has a different batch size, to check that the net does not depend on it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from veles_lite.error import BadFormatError
from veles_lite.importing.builder.finishing import draft_net, finish_net
from veles_lite.importing.builder.graph import Graph
from veles_lite.importing.builder.tensors import Constant, apply_view
from veles_lite.net import Net, Node
from veles_lite.net.source import as_array

#: The batch sizes at which a source is read, unless it fixes its own. Where a source reshapes or repeats a
#: tensor, only the size tells which axis is the batch. So these are primes that rarely divide another axis.
TRIAL_BATCH_SIZES = (29, 31)
#: The most numbers that one sample may have in all values together.
LARGEST_TOTAL = 2**31
#: An axis of up to this size may hold an image's colour channels.
_MOST_COLOURS = 4
_SCOPES_SHOWN = 3


class _Trial(NamedTuple):
    """The result of one reading of the source."""

    graph: Graph
    net: Net


def build(
    read: Callable[[Graph], None],
    shapes: dict[str, tuple[int, ...]],
    batch_sizes: Sequence[int] = TRIAL_BATCH_SIZES,
    dtype: Any = np.float32,
    label: str = "The model",
) -> Net:
    """Return the net that `read` adds to a graph. `shapes` are the source's sample shapes, by input.

    The source is read at each of `batch_sizes`, and must give the same net each time. For a source that fixes
    its batch size, give just that one. If anything is unsupported, one `BadFormatError` lists it all. `label`
    names the model in errors.
    """

    def trial(batch_size: int, channels_first: Collection[str]) -> _Trial:
        read(graph := Graph(batch_size, dtype, channels_first))
        _raise_if_unsupported(graph, label)
        return _Trial(graph, draft_net(graph))

    # Guess from the shapes which inputs have their channels first, then keep a change that spares transposes.
    channels_first = {name for name, shape in shapes.items() if len(shape) > 2 and shape[-1] > _MOST_COLOURS}
    best = trial(batch_sizes[0], channels_first)
    for name, shape in shapes.items():
        # A shape such as (3, 224, 224) is clear. In (16, 4, 4), the short last axis need not hold colours.
        is_clearly_channels_first = len(shape) > 2 and shape[0] <= _MOST_COLOURS < shape[-1]
        if len(shape) > 1 and not is_clearly_channels_first and _count_transposes(best.net):
            other = trial(batch_sizes[0], channels_first ^ {name})
            if _count_transposes(other.net) < _count_transposes(best.net):
                channels_first, best = channels_first ^ {name}, other
    for batch_size in batch_sizes[1:]:
        if (layer := _first_difference(best, trial(batch_size, channels_first))) is not None:
            raise BadFormatError(f"{label} cannot be imported: {layer!r} depends on the size of the batch.")
    graph, net = best
    if (total := sum(math.prod(net.value_of(node.name).sample_shape) for node in net.nodes)) > LARGEST_TOTAL:
        raise BadFormatError(
            f"{label} cannot be imported: its layers give {total:,} numbers for one sample, "
            f"and the limit is {LARGEST_TOTAL:,}."
        )
    return finish_net(graph, net)


def _raise_if_unsupported(graph: Graph, label: str) -> None:
    lines = []
    for problem, scopes in graph.unsupported.items():
        more = f" and {len(scopes) - _SCOPES_SHOWN} more" if len(scopes) > _SCOPES_SHOWN else ""
        shown = ", ".join(f"{scope!r:.100}" for scope in scopes[:_SCOPES_SHOWN])
        printable = problem if problem.isprintable() else repr(problem)[1:-1]
        lines.append(f"\n  {printable}, at {shown}{more}")
    if lines:
        raise BadFormatError(f"{label} cannot be imported. Not supported:{''.join(lines)}")
    if not (graph.inputs and graph.outputs):
        raise BadFormatError(
            f"{label} cannot be imported: it has no {'output' if graph.inputs else 'input'}."
        )


def _count_transposes(net: Net) -> int:
    return sum(node.type == "transpose" for node in net.nodes)


def _first_difference(first: _Trial, second: _Trial) -> str | None:
    """Return the name of the first layer that differs between two readings, or None."""

    def constant_bytes(graph: Graph, key: str) -> list[bytes]:
        """Return the node's constants, except stored weights, which cannot depend on the batch."""
        constants = [(x.base, x.view) for x in graph.parameters[key].values() if isinstance(x.base, Constant)]
        return [
            apply_view(each.array, view).tobytes()
            for each, view in constants
            if each.name is None or each.is_derived
        ]

    def description(graph: Graph, node: Node) -> tuple[object, ...]:
        return node.type, repr(node.settings), node.output, constant_bytes(graph, node.name)

    for one, other in zip(first.net.nodes, second.net.nodes, strict=False):
        if description(first.graph, one) != description(second.graph, other):
            return first.graph.names[one.name]
    return None if len(first.net.nodes) == len(second.net.nodes) else first.graph.names[first.net.outputs[0]]


def batches_of(example: Any) -> list[np.ndarray]:
    """Return the user's `example` as a list with one checked batch for each input."""
    given = example if isinstance(example, tuple) else (example,)
    batches = list(map(as_array, given))
    for batch, each in zip(batches, given, strict=True):
        if batch.dtype.kind not in "buif" or not (batch.ndim and batch.size):
            found = f"{batch.dtype} in the shape {batch.shape}" if hasattr(each, "shape") else f"{each!r:.80}"
            raise BadFormatError(
                f"An example is an array with a batch axis, or a tuple of one for each input, not {found}."
            )
    if not batches:
        raise BadFormatError("An example needs a batch for each input, and has none.")
    return batches
