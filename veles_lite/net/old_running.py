"""Running a net on ndarrays, forward and backward."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from veles_lite.backends import Device
from veles_lite.engine.lengths import checked_lengths, count_steps, pad_with_nan, real_steps
from veles_lite.error import BadFormatError, ConfigError, GraphError
from veles_lite.memory import Array
from veles_lite.net.autodiff import differentiate
from veles_lite.net.lowering import Lowered, Plan, lower
from veles_lite.net.source import End

if TYPE_CHECKING:
    from veles_lite.net.net import Net

#: Outside training samples do not affect each other, so any number of them goes through in such batches.
BATCH_SIZE = 64
SAMPLE = "sample {}".format


def checked(what: str, given: Sequence[Any], ends: Sequence[End]) -> list[np.ndarray]:
    """`given` as batches of one length and in the net's own layout, one for each of the `ends`."""
    if len(given) != len(ends):
        names = [end.name for end, _ in ends]
        raise BadFormatError(f"The net takes {what} for each of {names}, and was given {len(given)}.")
    arrays = []
    for batch, (end, value) in zip(given, ends, strict=True):
        array = as_array(batch)
        array = np.moveaxis(array, end.batch_axis, 0) if 0 < end.batch_axis < array.ndim else array
        if array.dtype.kind not in "buif" or not array.ndim or array.shape[1:] != end.shape:
            shape = value if end.shape == value.sample_shape else value.with_samples(end.shape)
            raise BadFormatError(
                f"{end.name!r} of the net takes {what} of numbers in the shape {shape}, "
                f"not {array.dtype} in the shape {array.shape}."
            )
        arrays.append(end.to_ours(array, value.sample_shape))
    require_one_length(arrays)
    return arrays


def with_padding(
    net: Net, batches: list[np.ndarray], lengths: Any
) -> tuple[list[np.ndarray], tuple[str, ...]]:
    """`batches` with NaN beyond their `lengths`, and the names of the inputs that have those."""
    if lengths is None:
        return batches, ()
    by_name = dict(zip(net.inputs, batches, strict=True))
    names = {end.name: name for name, (end, _) in zip(net.inputs, net.inputs_as_in_source(), strict=True)}
    given = lengths if isinstance(lengths, Mapping) else {next(iter(names)): lengths}
    for theirs, own in given.items():
        if theirs not in names or (batch := by_name[names[theirs]]).ndim < 2:
            raise BadFormatError(
                f"Lengths are for an input with steps, and {theirs!r} of {list(names)} is none."
            )
        batch = by_name[names[theirs]] = batch.astype(net.dtype)
        pad_with_nan(batch, checked_lengths(as_array(own), len(batch), batch.shape[1], SAMPLE), SAMPLE)
    return list(by_name.values()), tuple(names[theirs] for theirs in given)


def as_array(values: Any) -> np.ndarray:
    """PyTorch's tensors too, which give no array while they record gradients."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() and values.element_size() < 4 else values
    return np.asarray(values)


def require_one_length(arrays: Sequence[np.ndarray]) -> None:
    if len(set(map(len, arrays))) > 1:
        raise BadFormatError(f"The batches must be equally long, and have {list(map(len, arrays))} samples.")


def outputs_of(lowered: Lowered, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    results = [np.empty((len(inputs[0]), *array.shape[1:]), array.dtype) for array in lowered.outputs]
    for rows in _batches(lowered, inputs):
        for result, array in zip(results, lowered.outputs, strict=True):
            result[rows] = array.mem[: rows.stop - rows.start]
    return results


def lower_with_gradients(
    net: Net,
    batch_size: int,
    device: Device,
    training: bool,
    of_inputs: bool = False,
    padded: Collection[str] = (),
) -> Lowered:
    wanted = [node.name for node in net.nodes if (node.parameters or node.partners) and not node.frozen]
    backward = differentiate(net, [*wanted, *(net.inputs if of_inputs else ())])
    for node, errors, _ in backward.steps:
        if node.unit_class.TRAITS.gives_probabilities and any(each.layer for each in errors):
            raise GraphError(f"{node.name!r} is a softmax layer, which has a gradient only as an output.")
        if not (training or node.unit_class.TRAITS.gradient_in_evaluation):
            raise ConfigError(f"The layer {node.name!r} has a gradient only with training=True.")
    return lower(
        Plan(net, backward, shares_memory=True), batch_size, device, training=training, padded=padded
    )


def gradients_of(
    lowered: Lowered, inputs: Sequence[np.ndarray], errors: Sequence[np.ndarray]
) -> dict[str, np.ndarray]:
    """Those of the parameters that learn, and of the inputs that the pass reaches."""
    net, arrays = lowered.net, gradient_arrays(lowered)
    shapes = {name: given.shape for name, given in zip(net.inputs, inputs, strict=True)}
    totals = {key: np.zeros(shapes.get(key, array.shape), array.dtype) for key, array in arrays}
    for rows in _batches(lowered, inputs):
        start_backward(lowered, [given[rows] for given in errors])
        lowered.backward()
        for key, array in arrays:
            if key in net.inputs:
                totals[key][rows] += array[: rows.stop - rows.start]
            else:
                totals[key] += array.mem
    return totals


def gradient_arrays(lowered: Lowered) -> list[tuple[str, Array]]:
    """What the backward pass writes, by parameter or input. Arrays of one name add up."""
    net, gradients, found = lowered.net, lowered.gradients, []
    assert gradients is not None
    for layer, gd in reversed(gradients.gds.items()):
        for name, (_, gradient) in gd.parameter_pairs().items():
            key = _owner_of(net, layer, name)
            found += [] if net[key.partition("/")[0]].frozen else [(key, gradient)]
    return found + gradients.at_inputs


def start_backward(lowered: Lowered, errors: Sequence[np.ndarray], spare: float = 0) -> None:
    """Put the gradients at the outputs where the gradient units read them."""
    net = lowered.net
    for name, array, output, given in zip(net.outputs, lowered.errors, lowered.outputs, errors, strict=True):
        _fill(array, _at_logits(given, output[: len(given)]) if _is_softmax(net, name) else given, spare)
        if output.lengths:
            array[~real_steps(output.lengths.values, array.shape[1])] = 0


def _owner_of(net: Net, layer: str, array: str) -> str:
    node = net[layer]
    if array in node.parameters:
        return f"{layer}/{array}"
    return _owner_of(net, *node.shares.get(array, f"{node.tied_to}/{array}").split("/", 1))


def _batches(lowered: Lowered, inputs: Sequence[np.ndarray]) -> Iterator[slice]:
    """Runs the forward pass on each batch of `inputs`, and then gives its rows."""
    size, count = len(lowered.inputs[0]), len(inputs[0])
    for start in range(0, count, size):
        rows = slice(start, min(start + size, count))
        for array, given in zip(lowered.inputs, inputs, strict=True):
            _fill(array, given[rows])
        for unit in lowered.units.values():
            unit.batch_size = rows.stop - start
        lowered.forward()
        yield rows


def _fill(array: Array, rows: np.ndarray, spare: float = 0) -> None:
    array.map_invalidate()
    array[: len(rows)], array[len(rows) :] = rows, spare
    if array.lengths:
        array.lengths.counts.assign(lengths := count_steps(array.mem))
        array[~real_steps(lengths, array.shape[1])] = 0


def _is_softmax(net: Net, name: str) -> bool:
    return name not in net.inputs and net[name].unit_class.TRAITS.gives_probabilities


def _at_logits(errors: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    axes = tuple(range(1, errors.ndim))
    return probabilities * (errors - (errors * probabilities).sum(axes, keepdims=True))
