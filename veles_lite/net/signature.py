"""Keeps a net's signature true to its graph, and finds out which outputs are probabilities."""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING

import numpy as np

from veles_lite.error import UserError
from veles_lite.net.classifier import main_output
from veles_lite.net.node import Node
from veles_lite.net.source import Arrangement, Source
from veles_lite.net.value import Value
from veles_lite.signature import Input, Meaning, Output, Signature
from veles_lite.sizing import Sizing

if TYPE_CHECKING:
    from veles_lite.net.net import Net

#: The sizes of the values with which an output is probed. The largest drive any logit out of 0 to 1.
_SCALES = (1000, 1, 30, 1000)
#: Beyond the first number of values in a sample there is only one probe, and beyond the second none.
_USUAL_VALUES, _MOST_VALUES = 2**20, 2**28
#: It allows for a clamp, and for a softmax in 16-bit floats.
_TOLERANCE = 2e-3


def signature_of(net: Net) -> Signature:
    """What is recorded of `net`, with its present names and shapes. New outputs are probed."""
    recorded = net.source.signature
    inputs = (
        *recorded.inputs,
        *(
            Input(dtype="int64" if x.is_integer else net.dtype.name)
            for x in list(net.inputs.values())[len(recorded.inputs) :]
        ),
    )
    outputs = {output.layer: output for output in recorded.outputs}
    ends = zip(inputs, net.inputs_as_in_source(), strict=False)
    is_sized = all(_is_sized(net, name) for name in net.outputs)
    return Signature(
        tuple(_input(known, *end) for known, end in ends),
        tuple(_output(net, outputs.get(name, Output(layer=name))) for name in net.outputs),
        net.outputs.index(main_output(net)) if is_sized else 0,
    )


def _is_sized(net: Net, name: str) -> bool:
    return name in net.inputs or net[name].output is not None


def _input(known: Input, theirs: Arrangement, ours: Value) -> Input:
    found = dataclasses.replace(known, name=theirs.name, shape=theirs.shape, layout=_layout(theirs, ours))
    if isinstance(found.resize, Sizing) and found.size is not None:
        return dataclasses.replace(found, resize=found.resize.at(found.size))
    return found


def _output(net: Net, known: Output) -> Output:
    layer = known.layer
    if not _is_sized(net, layer):
        return Output(layer, layer)
    ((theirs, ours),) = net.outputs_as_in_source([layer])
    found = dataclasses.replace(known, name=theirs.name, shape=theirs.shape, layout=_layout(theirs, ours))
    if known.shape is not None and known.channels == found.channels:
        return found
    names = known.class_names if len(known.class_names or ()) == found.channels else None
    return Output(found.name, layer, found.shape, found.layout, _probed(net, layer), names)


def _layout(theirs: Arrangement, ours: Value) -> str | None:
    shape, axes = ours.sample_shape, ours.axes
    if theirs.batch_axis:
        return None
    if theirs.shape == shape and len(theirs.order) < 2:
        return axes
    *space, channels = shape if axes.endswith("C") else (*shape, 1)
    return f"NC{axes[1:].removesuffix('C')}" if theirs.shape == (channels, *space) else None


def _probed(net: Net, layer: str) -> Meaning | None:
    """What the values of `layer` are for very different inputs, whichever layers compute them."""
    tail = _tail(net, layer)
    shape = net.value_of(layer).sample_shape
    names = [*tail.inputs, *(node.name for node in tail.nodes)]
    size = sum(math.prod(tail.value_of(name).sample_shape) for name in names)
    if size > _MOST_VALUES:
        return None
    random, batches = np.random.default_rng(0), []
    for value in tail.inputs.values():
        scales = _SCALES[: max(1, _USUAL_VALUES // size)]
        half = np.stack([random.standard_normal(value.sample_shape, np.float32) * each for each in scales])
        # With its opposite, even a lone logit takes both signs. A map has many, and needs no second one.
        batches.append(half if size > _USUAL_VALUES else np.concatenate([half, -half]))
    try:
        with np.errstate(all="ignore"):
            values = tail.run(*batches, device="numpy")
    except UserError:  # It takes only tokens, or has units that only its workflow can make.
        return None
    is_vector = math.prod(shape) == max(shape, default=1)
    rows = values.reshape(-1, math.prod(shape) if is_vector else shape[-1])
    rows = rows[~np.isnan(rows).any(1)]  # A softmax that is spelled out may overflow.
    if not rows.size or rows.max() > 1 + _TOLERANCE:
        return None
    if rows.min() < -_TOLERANCE:
        return "logits" if _sum_to_one(np.exp(rows)) else None
    if _sum_to_one(rows):
        return "probabilities"
    # Values that hardly depend on the input may lie in this range by chance.
    return "independent_probabilities" if np.ptp(rows, axis=0).max() > 0.1 else None


def _sum_to_one(rows: np.ndarray) -> bool:
    return rows.shape[1] > 1 and bool(np.abs(rows.sum(1) - 1).max() < _TOLERANCE + 1e-5 * rows.shape[1])


def _tail(net: Net, layer: str) -> Net:
    """The end of the net up to `layer`, from the last layers on whose parameters can give any value."""
    wanted, nodes = {layer}, list[Node]()
    for node in reversed(net.nodes):
        if node.name in wanted:
            nodes.insert(0, node)
            wanted.update(node.partners if _can_give_anything(node) else node.dependencies)
    fed = [
        name for node in nodes for name in net.operands_of(node) if name not in wanted or name in net.inputs
    ]
    inputs = {name: net.value_of(name) for name in fed or [layer]}
    return net.changed(Source(), inputs=inputs, nodes=nodes, outputs=[layer])


def _can_give_anything(node: Node) -> bool:
    """Weights that are never negative may merely add up or reorder probabilities."""
    if node.state is None:
        return bool(node.parameters)
    return any(np.size(x := node.state.get(name, 0)) > 1 and np.min(x) < 0 for name in node.parameters)
