"""The names and layouts that a net has in its source, which is the model that it was imported from.

PyTorch keeps images channels-first, for example, and calls a filter ``conv.weight``. The net converts inputs,
outputs and state dicts, so that its user sees them as the source has them.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from veles_lite.error import BadFormatError
from veles_lite.net.parameters import arrays_in
from veles_lite.net.value import Value
from veles_lite.signature import Signature
from veles_lite.support.spelling import nearest_hint

if TYPE_CHECKING:
    from veles_lite.net.net import Net

#: An array of this many values takes longer to convert than a thread takes to start.
_LARGE_ARRAY = 1 << 18
#: Conversions are bound by the speed of memory, so further threads would gain little.
_CONVERTING_THREADS = 2


class Arrangement(NamedTuple):
    """The name and shape of a tensor or a sample in the source, and how to convert it to the net's layout.

    The conversion reshapes the tensor to `factors`, and then transposes it by `order`. An image of the shape
    (3, 32, 32) has the factors (3, 1024) and the order (1, 0), which puts its channels last.
    """

    name: str
    shape: tuple[int, ...]
    factors: tuple[int, ...]
    order: tuple[int, ...]
    #: Empty, unless the net's array is only a part of the tensor. Then the first number says into how many
    #: equal blocks the tensor is cut, and the others are the indices of the blocks that the array has.
    blocks: tuple[int, ...] = ()
    #: The axis of the batch. It is 1 for the final states of a recurrent module, for example.
    batch_axis: int = 0

    @classmethod
    def same_order(cls, name: str, shape: tuple[int, ...]) -> Arrangement:
        """Return the arrangement of a tensor whose values are in the same order as the net's."""
        return cls(name, shape, (math.prod(shape),), (0,))

    @classmethod
    def channels_first(cls, name: str, net_shape: tuple[int, ...]) -> Arrangement:
        """Return the arrangement of a sample that has its channels first, where the net has them last."""
        *space, channels = net_shape
        return cls(name, (channels, *space), factors=(channels, math.prod(space)), order=(1, 0))

    @property
    def size(self) -> int:
        """The number of values in the net's array."""
        if not self.blocks:
            return math.prod(self.shape)
        count, *block_indices = self.blocks
        return math.prod(self.shape) // count * len(block_indices)

    def from_source(self, array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Convert the source's `array` to the net's order and `shape`. The result may be a view.

        An extra first axis is a batch.
        """
        batch = array.shape[: array.ndim - len(self.shape)]
        result = _permute(array, batch, self.factors, self.order)
        if self.blocks:
            count, *block_indices = self.blocks
            result = result.reshape(count, -1)[block_indices]
        return result.reshape((*batch, *shape))

    def to_source(self, array: np.ndarray, has_batch: bool = False) -> np.ndarray:
        """Copy the net's `array` into the source's order and shape. Blocks that it lacks become zeros."""
        if self.blocks:
            (count, *block_indices), part = self.blocks, array
            array = np.zeros((count, part.size // len(block_indices)), part.dtype)
            array[block_indices] = part.reshape(len(block_indices), -1)
        batch = array.shape[:1] if has_batch else ()
        net_factors = tuple(self.factors[axis] for axis in self.order)
        result = _permute(array, batch, net_factors, np.argsort(self.order)).reshape(batch + self.shape)
        return np.array(np.moveaxis(result, 0, self.batch_axis) if self.batch_axis else result, order="C")

    def with_batch(self, size: int | str) -> list[int | str]:
        """Return the source's shape for a batch of `size` samples."""
        return [*self.shape[: self.batch_axis], size, *self.shape[self.batch_axis :]]


#: An input or an output of a net: its arrangement in the source, and its value in the net.
End = tuple[Arrangement, Value]


@dataclasses.dataclass(frozen=True)
class Source:
    """How a net maps to its source. Anything that is not listed here has the net's own name and layout."""

    #: The arrangements of the inputs and outputs, by their names in the net.
    inputs: Mapping[str, Arrangement] = dataclasses.field(default_factory=dict)
    outputs: Mapping[str, Arrangement] = dataclasses.field(default_factory=dict)
    #: The arrangements of the arrays, by keys such as ``"conv/weights"``. None marks a constant that is not
    #: in the source's state dict.
    arrays: Mapping[str, Arrangement | None] = dataclasses.field(default_factory=dict)
    #: The entries of the source's state dict that no layer holds, such as ``num_batches_tracked``.
    others: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    #: The names of those `others` that were computed into constants, and therefore cannot change.
    built_in: tuple[str, ...] = ()
    #: For a tensor with several names, each further name mapped to the first.
    aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)
    #: What is known of the net's inputs and outputs so far. `Net.signature` completes it.
    signature: Signature = dataclasses.field(default_factory=Signature)

    def changed(self, **fields: Any) -> Source:
        """Return a copy with other `fields`."""
        return dataclasses.replace(self, **fields)

    def arrangements_of(self, arrays: Mapping[str, np.ndarray]) -> dict[str, Arrangement]:
        """Return the arrangement of each of the net's `arrays` that the source's state dict has."""
        found = {key: self.arrays.get(key, Arrangement.same_order(key, x.shape)) for key, x in arrays.items()}
        return {key: arrangement for key, arrangement in found.items() if arrangement is not None}

    def named(self, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return copies of the net's `arrays` in the names and layouts of the source."""
        arrangements = self.arrangements_of(arrays)
        converted = _convert_each(lambda key: arrangements[key].to_source(arrays[key]), arrangements)
        named: dict[str, np.ndarray] = {}
        for key, arrangement in arrangements.items():
            # Layers that each have some blocks of one tensor add up to that tensor.
            is_further_part = arrangement.blocks and arrangement.name in named
            named[arrangement.name] = (
                named[arrangement.name] + converted[key] if is_further_part else converted[key]
            )
        return named


def as_array(values: Any) -> np.ndarray:
    """Return `values` as an ndarray. They may be a PyTorch tensor, even one that records gradients."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        if values.is_floating_point() and values.element_size() < 4:  # NumPy has no bfloat16.
            values = values.float()
    return np.asarray(values)


def state_dict(net: Net) -> dict[str, np.ndarray]:
    """Return copies of all arrays of `net`, as its source has them."""
    source = net.source
    state = source.named(_arrays_of(net)) | {name: array.copy() for name, array in source.others.items()}
    return state | {alias: state[name] for alias, name in source.aliases.items() if name in state}


def with_state_dict(net: Net, given: Mapping[str, ArrayLike]) -> Net:
    """Return `net` with copies of the values in `given`, which has the keys and shapes of its state dict."""
    source, own = net.source, _arrays_of(net)
    arrangements = source.arrangements_of(own)
    shapes = {arrangement.name: arrangement.shape for arrangement in arrangements.values()}
    shapes |= {name: array.shape for name, array in source.others.items()}
    shapes |= {alias: shapes[name] for alias, name in source.aliases.items() if name in shapes}
    state = _checked_state(given, shapes)
    others = {name: state[name].astype(array.dtype) for name, array in source.others.items()}
    for name in source.built_in:
        if not np.array_equal(others[name], source.others[name]):
            raise BadFormatError(
                f"{name!r} went into the net's constants, so it cannot change. Import the model again."
            )

    def convert(key: str) -> np.ndarray:
        values = state[arrangements[key].name]
        result = arrangements[key].from_source(values, own[key].shape)
        # Reordering the values has usually copied them already.
        return result.astype(own[key].dtype, order="C", copy=np.may_share_memory(result, values))

    loaded = _convert_each(convert, arrangements)
    nodes = [
        node.changed(state={name: loaded.get(f"{node.name}/{name}", old) for name, old in node.state.items()})
        for node in net.nodes
        if node.state
    ]
    return net.replace(*nodes).changed(source.changed(others=others))


def source_after_training(old: Net, new: Net) -> Source:
    """Return the source for `new`, which was trained from `old`, perhaps with another head or image size."""
    source, inputs, outputs = old.source, {}, {}
    for before, now in zip(old.inputs, new.inputs, strict=True):
        if before in source.inputs:
            inputs[now] = _with_sample_shape(source.inputs[before], old.value_of(before), new.value_of(now))
    for name in (name for name in source.outputs if name in new):
        end, value = source.outputs[name], new.value_of(name)
        if name in old and old[name].output is None:  # A new head keeps the layout of the old one.
            arrange = Arrangement.channels_first if len(end.order) > 1 else Arrangement.same_order
            outputs[name] = arrange(end.name, value.sample_shape)
        else:
            outputs[name] = _with_sample_shape(end, old.value_of(name), value)
    arrays = {key: arrangement for key, arrangement in source.arrays.items() if key.partition("/")[0] in new}
    for node in new.nodes:
        for name, shape in node.parameters.items():
            key = f"{node.name}/{name}"
            if (arrangement := arrays.get(key)) is not None and arrangement.size != math.prod(shape):
                arrays[key] = _with_output_count(arrangement, shape)
    # What the source said of a head does not hold for the one that has replaced it.
    sized = [*old.inputs, *(node.name for node in old.nodes if node.output is not None)]
    known = tuple(each for each in source.signature.outputs if each.layer in sized and each.layer in new)
    signature = Signature(source.signature.inputs, known)
    return source.changed(inputs=inputs, outputs=outputs, arrays=arrays, signature=signature)


def _convert_each(
    convert: Callable[[str], np.ndarray], arrangements: Mapping[str, Arrangement]
) -> dict[str, np.ndarray]:
    """Return `convert` of each key. Large arrays are converted in parallel, since NumPy releases the GIL."""
    converted = {
        key: convert(key) for key, arrangement in arrangements.items() if arrangement.size < _LARGE_ARRAY
    }
    if large := [key for key in arrangements if key not in converted]:
        with ThreadPoolExecutor(_CONVERTING_THREADS) as pool:
            converted.update(zip(large, pool.map(convert, large), strict=True))
    return converted


def _arrays_of(net: Net) -> dict[str, np.ndarray]:
    return {f"{node.name}/{name}": x for node in net.nodes for name, x in arrays_in(node.state).items()}


def _checked_state(
    given: Mapping[str, ArrayLike], shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, np.ndarray]:
    if unknown := [key for key in given if key not in shapes]:
        raise BadFormatError(f"The net has no place for {unknown[0]!r}. {nearest_hint(unknown[0], shapes)}")
    state = {}
    for key, shape in shapes.items():
        if key not in given:
            raise BadFormatError(f"The state lacks {key!r}.")
        if (values := as_array(given[key])).shape != shape:
            raise BadFormatError(f"{key!r} has the shape {values.shape}, not {shape}.")
        # The minimum is NaN if any value is, and finding it takes no temporary array.
        if values.dtype.kind not in "buif" or (values.size and np.isnan(values.min())):
            raise BadFormatError(f"{key!r} holds values that are not numbers.")
        state[key] = values
    return state


def _with_sample_shape(arrangement: Arrangement, old: Value, new: Value) -> Arrangement:
    """Return the arrangement of an input or output whose shape has changed from `old` to `new`."""
    before, now = old.sample_shape, new.sample_shape
    if before in (now, (*now, 1)):
        return arrangement
    is_transposed = (
        len(now) > 1 and arrangement.shape == (*before[-1:], *before[:-1]) and len(arrangement.order) > 1
    )
    # A single channel comes first without any transposition, so only the shape shows it.
    is_grey = before[-1:] == (1,) and arrangement.shape == (1, *before[:-1])
    if is_grey and len(now) < len(before):
        now = (*now, 1)
    if is_transposed or is_grey:
        return Arrangement.channels_first(arrangement.name, now)
    return Arrangement.same_order(arrangement.name, now)


def _with_output_count(arrangement: Arrangement, net_shape: tuple[int, ...]) -> Arrangement:
    """Return the arrangement of a dense layer's array after its number of outputs has changed."""
    shape, factors = list(arrangement.shape), list(arrangement.factors)
    # The net has the outputs along the first axis. A source that is transposed has them along the last.
    output_factor = arrangement.order[0] if arrangement.order else 0
    output_axis = -1 if output_factor else 0
    old_count, new_count = shape[output_axis], net_shape[0]
    shape[output_axis] = new_count
    if old_count == 1 or math.prod(shape) != math.prod(net_shape):
        return Arrangement.same_order(arrangement.name, net_shape)
    factors[output_factor] = factors[output_factor] // old_count * new_count
    return arrangement._replace(shape=tuple(shape), factors=tuple(factors))


def _permute(
    array: np.ndarray, batch: tuple[int, ...], factors: tuple[int, ...], order: Iterable[int]
) -> np.ndarray:
    """Reshape `array` to `batch` and `factors`, and transpose the axes of the factors by `order`."""
    return array.reshape(batch + factors).transpose(
        *range(len(batch)), *(len(batch) + axis for axis in order)
    )
