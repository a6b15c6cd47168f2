"""Reading a source several times, to find its inputs' best layout and to check that any batch works."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from veles_lite.error import BadFormatError
from veles_lite.importing.builder.finishing import finished, outline
from veles_lite.importing.builder.graph import Graph
from veles_lite.importing.builder.tensors import Constant, seen
from veles_lite.net import Net
from veles_lite.net.source import as_array

#: The batch sizes at which to read a source that takes any. The batch axis is recognised by its size, so
#: these are primes of which no other axis is likely to be a multiple.
FREE_BATCH = (29, 31)
#: The most numbers that one sample may have in all values together.
LARGEST_TOTAL = 2**31
#: An axis of up to this size may hold an image's colour channels.
_MOST_COLOURS = 4
_PLACES_SHOWN = 3


def build(
    read: Callable[[Graph], None],
    shapes: dict[str, tuple[int, ...]],
    batch_sizes: Sequence[int] = FREE_BATCH,
    dtype: Any = np.float32,
    label: str = "The model",
) -> Net:
    """Return the net that `read` adds to a graph. `shapes` are the source's sample shapes, by input.

    The source is read at each of `batch_sizes`, and must give the same net. One whose batch is fixed has only
    that size. If anything is unsupported, a single `BadFormatError` lists it all, and calls the model
    `label`.
    """

    def trial(batch_size: int, channels_first: Collection[str]) -> tuple[Graph, Net]:
        read(graph := Graph(batch_size, dtype, channels_first))
        _refuse_faults(graph, label)
        return graph, outline(graph)

    # Guess from the shapes which inputs have their channels first, then keep a change that spares transposes.
    first = {name for name, shape in shapes.items() if len(shape) > 2 and shape[-1] > _MOST_COLOURS}
    graph, net = trial(batch_sizes[0], first)
    for name, shape in shapes.items():
        # A short last axis need not hold colours: a board of 4 x 4 has its planes first.
        is_plain = len(shape) > 2 and shape[0] <= _MOST_COLOURS < shape[-1]
        if len(shape) > 1 and not is_plain and _transposes(net):
            other = trial(batch_sizes[0], first ^ {name})
            if _transposes(other[1]) < _transposes(net):
                first, (graph, net) = first ^ {name}, other
    for batch_size in batch_sizes[1:]:
        if (place := _first_difference(graph, net, *trial(batch_size, first))) is not None:
            raise BadFormatError(f"{label} cannot be imported: {place!r} depends on the size of the batch.")
    if (total := sum(math.prod(net.value_of(node.name).sample_shape) for node in net.nodes)) > LARGEST_TOTAL:
        raise BadFormatError(
            f"{label} cannot be imported: its layers give {total:,} numbers for one sample, "
            f"and the limit is {LARGEST_TOTAL:,}."
        )
    return finished(graph, net)


def _refuse_faults(graph: Graph, label: str) -> None:
    lines = []
    for fault, places in graph.unsupported.items():
        more = f" and {len(places) - _PLACES_SHOWN} more" if len(places) > _PLACES_SHOWN else ""
        shown = ", ".join(f"{place!r:.100}" for place in places[:_PLACES_SHOWN])
        lines.append(f"\n  {repr(fault)[1:-1] if not fault.isprintable() else fault}, at {shown}{more}")
    if lines:
        raise BadFormatError(f"{label} cannot be imported. Not supported:{''.join(lines)}")
    if not (graph.inputs and graph.outputs):
        raise BadFormatError(
            f"{label} cannot be imported: it has no {'output' if graph.inputs else 'input'}."
        )


def _transposes(net: Net) -> int:
    return sum(node.type == "transpose" for node in net.nodes)


def _first_difference(graph: Graph, net: Net, other_graph: Graph, other: Net) -> str | None:
    """Return the name of the first layer that differs between two readings, or None."""

    def numbers(graph: Graph, key: str) -> list[bytes]:
        """Return the node's constants, except stored weights, which cannot depend on the batch."""
        constants = [(x.base, x.view) for x in graph.parameters[key].values() if isinstance(x.base, Constant)]
        return [
            seen(each.array, view).tobytes()
            for each, view in constants
            if each.name is None or each.is_derived
        ]

    for one, two in zip(net.nodes, other.nodes, strict=False):
        facts = (
            (node.type, repr(node.settings), node.output, numbers(each, node.name))
            for each, node in ((graph, one), (other_graph, two))
        )
        if next(facts) != next(facts):
            return graph.names[one.name]
    return None if len(net.nodes) == len(other.nodes) else graph.names[net.outputs[0]]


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
