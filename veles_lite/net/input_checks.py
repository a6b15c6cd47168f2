"""Checks the samples that a user gives to a net, and names those that it cannot take.

This happens on the host beforehand, because a kernel could only answer a bad sample with NaN.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from veles_lite.engine.lengths import checked_lengths, count_steps, pad_with_nan
from veles_lite.error import BadFormatError
from veles_lite.memory import Array
from veles_lite.net.layer import WholeNumbers, traits_of
from veles_lite.net.passes import drop_unused
from veles_lite.net.source import End, Source, as_array
from veles_lite.net.value import Value

if TYPE_CHECKING:
    from veles_lite.net.net import Net
    from veles_lite.znicz.forward_base import Forward

#: The lengths of padded sequences: those of a net's first input, or a dict of them by input name.
GivenLengths = ArrayLike | Mapping[str, ArrayLike] | None


def sample_name(index: int) -> str:
    """Return what messages call a sample that has no name of its own."""
    return f"sample {index}"


def checked_batches(what: str, given: Sequence[ArrayLike], ends: Sequence[End]) -> list[np.ndarray]:
    """Return `given` as equally long batches in the net's own layout, one for each of the `ends`.

    An `End` is an input or an output of the net, with the layout that it has in the model's source. `what` is
    the name for one of `given` in error messages, such as "a batch".
    """
    if len(given) != len(ends):
        names = [end.name for end, _ in ends]
        raise BadFormatError(f"The net takes {what} for each of {names}, and was given {len(given)}.")
    arrays = []
    for batch, (end, value) in zip(given, ends, strict=True):
        array = as_array(batch)
        if 0 < end.batch_axis < array.ndim:
            array = np.moveaxis(array, end.batch_axis, 0)
        if array.dtype.kind not in "buif" or not array.ndim or array.shape[1:] != end.shape:
            shape = value if end.shape == value.sample_shape else value.with_samples(end.shape)
            raise BadFormatError(
                f"{end.name!r} of the net takes {what} of numbers in the shape {shape}, "
                f"not {array.dtype} in the shape {array.shape}."
            )
        arrays.append(end.from_source(array, value.sample_shape))
    require_one_length(arrays)
    return arrays


def require_one_length(arrays: Sequence[np.ndarray]) -> None:
    """Refuse batches that have different numbers of samples."""
    if len(set(map(len, arrays))) > 1:
        raise BadFormatError(f"The batches must be equally long, and have {list(map(len, arrays))} samples.")


def checked_inputs(
    net: Net, inputs: Sequence[ArrayLike], lengths: GivenLengths
) -> tuple[list[np.ndarray], tuple[str, ...]]:
    """Return a batch for each input of `net`, with NaN beyond any `lengths`, and the padded inputs' names."""
    ends = net.inputs_as_in_source()
    batches = dict(zip(net.inputs, checked_batches("a batch", inputs, ends), strict=True))
    if lengths is None:
        return list(batches.values()), ()
    own_names = {end.name: name for name, (end, _) in zip(net.inputs, ends, strict=True)}
    if not isinstance(lengths, Mapping):
        lengths = {next(iter(own_names)): lengths}
    for source_name, given in lengths.items():
        if (name := own_names.get(source_name)) is None or batches[name].ndim < 2:
            raise BadFormatError(
                f"Lengths are for an input with steps, and {source_name!r} of {list(own_names)} is none."
            )
        # Doubles hold every index exactly, and also the NaN that marks the padding.
        batch = batches[name] = batches[name].astype(np.float64 if net.inputs[name].is_integer else net.dtype)
        counts = checked_lengths(as_array(given), len(batch), batch.shape[1], sample_name)
        pad_with_nan(batch, counts, sample_name)
    return list(batches.values()), tuple(own_names[name] for name in lengths)


class _ShorteningLayer(NamedTuple):
    """A layer whose output is empty if a sequence is too short."""

    input_index: int
    layer: str
    #: For each length of that input, the length of the layer's output.
    lengths: np.ndarray


class _IndexingLayer(NamedTuple):
    """A layer that takes only certain whole numbers."""

    layer: str
    #: The part of the net that computes those numbers.
    index_net: Net
    numbers: WholeNumbers


class InputChecks:
    """Finds sequences that are too short for a net, and indices that are out of range.

    `units` are the initialized layers of `net`, which read the Arrays `inputs`.
    """

    def __init__(self, net: Net, units: Mapping[str, Forward], inputs: Sequence[Array]) -> None:
        self._padded = {name: index for index, name in enumerate(net.inputs) if inputs[index].lengths}
        self._shortening = []
        for layer, unit in units.items():
            lengths = getattr(getattr(unit, "output", None), "lengths", None)
            # The table maps each length of the input to this layer's. A zero marks a sequence too short.
            if lengths and not lengths.table[1:].all():
                self._shortening += [
                    _ShorteningLayer(index, layer, lengths.table.mem)
                    for index in self._padded.values()
                    if inputs[index].lengths.counts is lengths.counts
                ]
        self._indexing = list(_indexing_layers(net))

    def __bool__(self) -> bool:
        """Return whether there is anything to check."""
        return bool(self._shortening or self._indexing)

    def check(self, batches: Sequence[np.ndarray], name_of: Callable[[int], str] = sample_name) -> None:
        """Raise `BadFormatError` for the first sample that the net cannot take. Padding is NaN."""
        for input_index, layer, table in self._shortening:
            lengths = count_steps(batches[input_index])
            if (is_emptied := table[lengths] == 0).any():
                index = int(is_emptied.argmax())
                needed = max(np.flatnonzero(each.lengths == 0)[-1] + 1 for each in self._shortening)
                raise BadFormatError(
                    f"The sequence of {name_of(index)} has the length {lengths[index]}, of which the layer "
                    f"{layer!r} leaves nothing. The net takes any from {needed} on."
                )
        for layer, index_net, (noun, allowed) in self._indexing:
            values = self._output_of(index_net, batches)
            is_wrong = (values < allowed.start) | (values >= allowed.stop) | (values != np.floor(values))
            if is_wrong.any():
                at = tuple(np.argwhere(is_wrong)[0].tolist())
                raise BadFormatError(
                    f"The {noun} {values[at]:.10g} in {name_of(at[0])} is not among those that the layer "
                    f"{layer!r} takes: the whole numbers from {allowed.start} to {allowed.stop - 1:,}."
                )

    def _output_of(self, index_net: Net, batches: Sequence[np.ndarray]) -> np.ndarray:
        lengths = {name: count_steps(batches[index]) for name, index in self._padded.items()}
        return index_net.run(*batches, device="numpy", lengths=lengths or None)


def _indexing_layers(net: Net) -> Iterator[_IndexingLayer]:
    """Yield the layers that take whole numbers, unless those numbers depend on parameters."""
    # The check computes in doubles, so that a fraction or an index beyond 32 bits is not rounded away.
    inputs = {name: Value(x.shape, np.dtype(np.float64), x.axes) for name, x in net.inputs.items()}
    for node in net.nodes:
        if not (node.type and traits_of(node.unit_class).takes_indices):
            continue
        for index, numbers in node.layer.integer_inputs(*map(net.value_of, node.inputs)).items():
            index_net = drop_unused(net.changed(Source(), inputs=inputs, outputs=[node.inputs[index]]))
            if all(
                each.type and not (each.parameters or each.borrows_from or each.unit_class.STATE)
                for each in index_net.nodes
            ):
                yield _IndexingLayer(node.name, index_net, numbers)
