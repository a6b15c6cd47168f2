"""The names and layouts that a net has in its source, which is the model that it was imported from.

In this file, "ours" is an array as the net holds it, and "theirs" is the same array as the source holds it.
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
    """The name and shape of a tensor or a sample in the source, and how its values map to ours.

    Ours is theirs reshaped to `factors`, and then transposed by `order`.
    """

    name: str
    shape: tuple[int, ...]
    factors: tuple[int, ...]
    order: tuple[int, ...]
    #: If ours is only a part of the tensor: the number of equal blocks that the tensor is cut into, followed
    #: by the indices of the blocks that ours has.
    blocks: tuple[int, ...] = ()
    #: The axis of the batch. It is 1 for the final states of a recurrent module, for example.
    batch_axis: int = 0

    @classmethod
    def alike(cls, name: str, shape: tuple[int, ...]) -> Arrangement:
        """Return the arrangement of a tensor whose values are in the same order as ours."""
        return cls(name, shape, (math.prod(shape),), (0,))

    @classmethod
    def channels_first(cls, name: str, ours: tuple[int, ...]) -> Arrangement:
        """Return the arrangement of a sample that has its channels first, where ours has them last."""
        return cls(name, (ours[-1], *ours[:-1]), (ours[-1], math.prod(ours[:-1])), (1, 0))

    @property
    def size(self) -> int:
        """The number of values in our array."""
        count, *picks = self.blocks or (1, 0)
        return math.prod(self.shape) // count * len(picks)

    def to_ours(self, array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Return their `array` in our order and `shape`. An extra first axis is a batch. It may be a view."""
        batch = array.shape[: array.ndim - len(self.shape)]
        ours = _moved(array, batch, self.factors, self.order)
        if self.blocks:
            count, *picks = self.blocks
            ours = ours.reshape(count, -1)[picks]
        return ours.reshape((*batch, *shape))

    def to_theirs(self, array: np.ndarray, has_batch: bool = False) -> np.ndarray:
        """Return a copy of our `array` in their order and shape, with zeros in the blocks that ours lacks."""
        if self.blocks:
            (count, *picks), part = self.blocks, array
            array = np.zeros((count, part.size // len(picks)), part.dtype)
            array[picks] = part.reshape(len(picks), -1)
        batch, ours = array.shape[: int(has_batch)], tuple(self.factors[place] for place in self.order)
        theirs = _moved(array, batch, ours, np.argsort(self.order)).reshape(batch + self.shape)
        return np.array(np.moveaxis(theirs, 0, self.batch_axis) if self.batch_axis else theirs, order="C")

    def with_batch(self, size: int | str) -> list[int | str]:
        """Return their shape for a batch of `size` samples."""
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
    #: What is known of the net's ends so far. `Net.signature` completes it.
    signature: Signature = dataclasses.field(default_factory=Signature)

    def changed(self, **fields: Any) -> Source:
        """Return a copy with other `fields`."""
        return dataclasses.replace(self, **fields)

    def arrangements_of(self, arrays: Mapping[str, np.ndarray]) -> dict[str, Arrangement]:
        """Return the arrangement of each of the net's `arrays` that the source's state dict has."""
        found = {key: self.arrays.get(key, Arrangement.alike(key, x.shape)) for key, x in arrays.items()}
        return {key: theirs for key, theirs in found.items() if theirs is not None}

    def named(self, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return copies of the net's `arrays` in the names and layouts of the source."""
        arrangements = self.arrangements_of(arrays)
        converted = _convert_each(lambda key: arrangements[key].to_theirs(arrays[key]), arrangements)
        named: dict[str, np.ndarray] = {}
        for key, theirs in arrangements.items():
            # Layers that each have some blocks of one tensor add up to that tensor.
            is_further_part = theirs.blocks and theirs.name in named
            named[theirs.name] = named[theirs.name] + converted[key] if is_further_part else converted[key]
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
    shapes = {theirs.name: theirs.shape for theirs in arrangements.values()}
    shapes |= {name: array.shape for name, array in source.others.items()}
    shapes |= {alias: shapes[name] for alias, name in source.aliases.items() if name in shapes}
    state = _checked_state(given, shapes)
    others = {name: state[name].astype(array.dtype) for name, array in source.others.items()}
    for name in source.built_in:
        if not np.array_equal(others[name], source.others[name]):
            raise BadFormatError(
                f"{name!r} went into the net's constants, so it cannot change. Import the model again."
            )

    def to_ours(key: str) -> np.ndarray:
        values = state[arrangements[key].name]
        ours = arrangements[key].to_ours(values, own[key].shape)
        # Reordering the values has usually copied them already.
        return ours.astype(own[key].dtype, order="C", copy=np.may_share_memory(ours, values))

    loaded = _convert_each(to_ours, arrangements)
    nodes = [
        node.changed(state={name: loaded.get(f"{node.name}/{name}", old) for name, old in node.state.items()})
        for node in net.nodes
        if node.state
    ]
    return net.replace(*nodes).changed(source.changed(others=others))


def carried(old: Net, new: Net) -> Source:
    """Return the source for `new`, which was trained from `old`, perhaps with another head or image size."""
    source, inputs, outputs = old.source, {}, {}
    for before, now in zip(old.inputs, new.inputs, strict=True):
        if before in source.inputs:
            inputs[now] = _for_samples(source.inputs[before], old.value_of(before), new.value_of(now))
    for name in (name for name in source.outputs if name in new):
        end, ours = source.outputs[name], new.value_of(name)
        if name in old and old[name].output is None:  # A new head keeps the layout of the old one.
            arranged = Arrangement.channels_first if len(end.order) > 1 else Arrangement.alike
            outputs[name] = arranged(end.name, ours.sample_shape)
        else:
            outputs[name] = _for_samples(end, old.value_of(name), ours)
    arrays = {key: theirs for key, theirs in source.arrays.items() if key.partition("/")[0] in new}
    for node in new.nodes:
        for key, shape in ((f"{node.name}/{name}", shape) for name, shape in node.parameters.items()):
            if (theirs := arrays.get(key)) is not None and theirs.size != math.prod(shape):
                arrays[key] = _with_rows(theirs, shape)
    # What the source said of a head does not hold for the one that took its place.
    sized = [*old.inputs, *(node.name for node in old.nodes if node.output is not None)]
    known = tuple(each for each in source.signature.outputs if each.layer in sized and each.layer in new)
    signature = Signature(source.signature.inputs, known)
    return source.changed(inputs=inputs, outputs=outputs, arrays=arrays, signature=signature)


def _convert_each(
    convert: Callable[[str], np.ndarray], arrangements: Mapping[str, Arrangement]
) -> dict[str, np.ndarray]:
    """Return `convert` of each key. Large arrays are converted in parallel, since NumPy releases the GIL."""
    converted = {key: convert(key) for key, theirs in arrangements.items() if theirs.size < _LARGE_ARRAY}
    if large := [key for key in arrangements if key not in converted]:
        with ThreadPoolExecutor(_CONVERTING_THREADS) as pool:
            converted.update(zip(large, pool.map(convert, large), strict=True))
    return converted


def _arrays_of(net: Net) -> dict[str, np.ndarray]:
    return {f"{node.name}/{name}": x for node in net.nodes for name, x in arrays_in(node.state).items()}


def _checked_state(
    given: Mapping[str, ArrayLike], shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, np.ndarray]:
    if spare := [key for key in given if key not in shapes]:
        raise BadFormatError(f"The net has no place for {spare[0]!r}. {nearest_hint(spare[0], shapes)}")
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


def _for_samples(theirs: Arrangement, old: Value, new: Value) -> Arrangement:
    """Return the arrangement of an input or output whose shape has changed from `old` to `new`."""
    before, now = old.sample_shape, new.sample_shape
    if before in (now, (*now, 1)):
        return theirs
    is_moved = len(now) > 1 and theirs.shape == (*before[-1:], *before[:-1]) and len(theirs.order) > 1
    is_grey = before[-1:] == (1,) and theirs.shape == (1, *before[:-1])
    now = (*now, 1) if is_grey and len(now) < len(before) else now
    return (Arrangement.channels_first if is_moved or is_grey else Arrangement.alike)(theirs.name, now)


def _with_rows(theirs: Arrangement, ours: tuple[int, ...]) -> Arrangement:
    """Return the arrangement of a dense layer's array after its number of outputs has changed."""
    shape, factors, first = list(theirs.shape), list(theirs.factors), (*theirs.order, 0)[0]
    axis = -1 if first else 0
    rows, shape[axis] = shape[axis], ours[0]
    if rows == 1 or math.prod(shape) != math.prod(ours):
        return Arrangement.alike(theirs.name, ours)
    factors[first] = factors[first] // rows * ours[0]
    return theirs._replace(shape=tuple(shape), factors=tuple(factors))


def _moved(
    array: np.ndarray, batch: tuple[int, ...], factors: tuple[int, ...], order: Iterable[int]
) -> np.ndarray:
    return array.reshape(batch + factors).transpose(
        *range(len(batch)), *(len(batch) + axis for axis in order)
    )
