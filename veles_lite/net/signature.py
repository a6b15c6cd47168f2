"""Works out `Net.signature`, which says what a net takes and what its outputs mean.

Names and shapes come from the graph. Whether an output holds probabilities is found by probing: the net's
last layers run on random inputs, and the results are checked for their range and their sum.
"""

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

#: An output is probed with random inputs of these magnitudes. The largest drive any logit beyond 0 to 1.
_PROBE_SCALES = (1000, 1, 30, 1000)
#: Fewer of those magnitudes are tried if they would compute more than this many values, but at least one.
_PROBE_BUDGET = 2**20
#: A sample that takes more values than this is not probed at all.
_MAX_PROBED_VALUES = 2**28
#: Probabilities may be off by this much, which allows for a clamp and for a softmax in 16-bit floats.
_TOLERANCE = 2e-3
#: Their sum may be off by this much more for each class.
_ROUNDING_PER_CLASS = 1e-5
#: Values between 0 and 1 count as probabilities only if some probe moves one by more than this.
_MIN_SPREAD = 0.1


def signature_of(net: Net) -> Signature:
    """Return the recorded signature of `net` with its present names and shapes. New outputs are probed."""
    recorded = net.source.signature
    unrecorded = list(net.inputs.values())[len(recorded.inputs) :]
    inputs = [
        *recorded.inputs,
        *(Input(dtype="int64" if x.is_integer else net.dtype.name) for x in unrecorded),
    ]
    outputs = {output.layer: output for output in recorded.outputs}
    ends = zip(inputs, net.inputs_as_in_source(), strict=False)
    is_sized = all(_is_sized(net, name) for name in net.outputs)
    return Signature(
        tuple(_updated_input(known, *end) for known, end in ends),
        tuple(_updated_output(net, outputs.get(name, Output(layer=name))) for name in net.outputs),
        net.outputs.index(main_output(net)) if is_sized else 0,
    )


def _is_sized(net: Net, name: str) -> bool:
    return name in net.inputs or net[name].output is not None


def _updated_input(known: Input, arrangement: Arrangement, value: Value) -> Input:
    """Return the `known` description of an input with its present name, shape and layout."""
    found = dataclasses.replace(
        known, name=arrangement.name, shape=arrangement.shape, layout=_source_layout(arrangement, value)
    )
    if isinstance(found.resize, Sizing) and found.size is not None:
        return dataclasses.replace(found, resize=found.resize.at(found.size))
    return found


def _updated_output(net: Net, known: Output) -> Output:
    """Return the `known` description of an output, or a new one if its number of channels has changed."""
    layer = known.layer
    if not _is_sized(net, layer):
        return Output(layer, layer)
    ((arrangement, value),) = net.outputs_as_in_source([layer])
    found = dataclasses.replace(
        known, name=arrangement.name, shape=arrangement.shape, layout=_source_layout(arrangement, value)
    )
    if known.shape is not None and known.channels == found.channels:
        return found
    names = known.class_names if len(known.class_names or ()) == found.channels else None
    return Output(found.name, layer, found.shape, found.layout, _probe_meaning(net, layer), names)


def _source_layout(arrangement: Arrangement, value: Value) -> str | None:
    """Return the source's axes, such as "NCHW", or None unless they are channels-first or the net's own."""
    shape, axes = value.sample_shape, value.axes
    if arrangement.batch_axis:
        return None
    if arrangement.shape == shape and len(arrangement.order) < 2:
        return axes
    *space, channels = shape if axes.endswith("C") else (*shape, 1)
    return f"NC{axes[1:].removesuffix('C')}" if arrangement.shape == (channels, *space) else None


def _probe_meaning(net: Net, layer: str) -> Meaning | None:
    """Return what the output of `layer` means, judging by its values for very different inputs."""
    tail = _last_layers_net(net, layer)
    shape = net.value_of(layer).sample_shape
    names = [*tail.inputs, *(node.name for node in tail.nodes)]
    size = sum(math.prod(tail.value_of(name).sample_shape) for name in names)
    if size > _MAX_PROBED_VALUES:
        return None
    random, batches = np.random.default_rng(0), []
    for value in tail.inputs.values():
        scales = _PROBE_SCALES[: max(1, _PROBE_BUDGET // size)]
        probes = np.stack([random.standard_normal(value.sample_shape, np.float32) * each for each in scales])
        # Each probe also runs negated, so that even a single logit takes both signs. A large output has both
        # signs anyway, so it is spared the second run.
        batches.append(probes if size > _PROBE_BUDGET else np.concatenate([probes, -probes]))
    try:
        with np.errstate(all="ignore"):
            values = tail.run(*batches, device="numpy")
    except UserError:  # The net takes only tokens, or has units that only its workflow can make.
        return None
    is_vector = math.prod(shape) == max(shape, default=1)
    rows = values.reshape(-1, math.prod(shape) if is_vector else shape[-1])
    rows = rows[~np.isnan(rows).any(1)]  # A softmax made of exp and sum may overflow.
    if not rows.size or rows.max() > 1 + _TOLERANCE:
        return None
    if rows.min() < -_TOLERANCE:
        # The logarithms of a softmax can be recognised, and are logits. Other negative values are unknown.
        return "logits" if _sum_to_one(np.exp(rows)) else None
    if _sum_to_one(rows):
        return "probabilities"
    # Values that hardly depend on the input may lie in this range by chance.
    return "independent_probabilities" if np.ptp(rows, axis=0).max() > _MIN_SPREAD else None


def _sum_to_one(rows: np.ndarray) -> bool:
    return rows.shape[1] > 1 and bool(
        np.abs(rows.sum(1) - 1).max() < _TOLERANCE + _ROUNDING_PER_CLASS * rows.shape[1]
    )


def _last_layers_net(net: Net, layer: str) -> Net:
    """Return the last part of the net, which ends at `layer` and is enough to tell what that gives.

    It starts at the last layers that have negative weights. Such a layer can give any value, so the layers
    before it say nothing about the output's range.
    """
    wanted, nodes = {layer}, list[Node]()
    for node in reversed(net.nodes):
        if node.name in wanted:
            nodes.insert(0, node)
            wanted.update(node.borrows_from if _has_negative_weights(node) else node.dependencies)
    # The values that those layers read from the rest of the net become the inputs.
    fed = [
        name for node in nodes for name in net.operands_of(node) if name not in wanted or name in net.inputs
    ]
    inputs = {name: net.value_of(name) for name in fed or [layer]}
    return net.changed(Source(), inputs=inputs, nodes=nodes, outputs=[layer])


def _has_negative_weights(node: Node) -> bool:
    """Return whether a layer has negative weights, or starting values that are yet to be drawn.

    Such a layer can give any value. Any other layer may just add up or reorder probabilities.
    """
    if node.state is None:
        return bool(node.parameters)
    return any(np.size(x := node.state.get(name, 0)) > 1 and np.min(x) < 0 for name in node.parameters)
