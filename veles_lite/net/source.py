"""The names and layouts that a net has in the model that it was imported from."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from veles_lite.net.value import Value
from veles_lite.signature import Signature

if TYPE_CHECKING:
    from veles_lite.net.net import Net


class Arrangement(NamedTuple):
    """A tensor or a sample of the source. Ours is it reshaped to `factors`, and transposed by `order`."""

    name: str
    shape: tuple[int, ...]
    factors: tuple[int, ...]
    order: tuple[int, ...]
    #: If ours is only a part of that: into how many equal blocks it is cut, and then which ours has, in turn.
    blocks: tuple[int, ...] = ()
    #: Where an output has its batch, as the last states of a recurrent module have it second.
    batch_axis: int = 0

    @classmethod
    def alike(cls, name: str, shape: tuple[int, ...]) -> Arrangement:
        return cls(name, shape, (math.prod(shape),), (0,))

    @classmethod
    def channels_first(cls, name: str, ours: tuple[int, ...]) -> Arrangement:
        return cls(name, (ours[-1], *ours[:-1]), (ours[-1], math.prod(ours[:-1])), (1, 0))

    @property
    def size(self) -> int:
        """That of ours."""
        count, *picks = self.blocks or (1, 0)
        return math.prod(self.shape) // count * len(picks)

    def to_ours(self, array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Here and in `to_theirs`, an axis in front of the shape is a batch."""
        batch = array.shape[: array.ndim - len(self.shape)]
        ours = _moved(array, batch, self.factors, self.order)
        return (ours.reshape(self.blocks[0], -1)[list(self.blocks[1:])] if self.blocks else ours).reshape(
            *batch, *shape
        )

    def to_theirs(self, array: np.ndarray, has_batch: bool = False) -> np.ndarray:
        """With zeros for the blocks that ours lacks."""
        if self.blocks:
            (count, *picks), part = self.blocks, array
            array = np.zeros((count, part.size // len(picks)), part.dtype)
            array[picks] = part.reshape(len(picks), -1)
        batch, ours = array.shape[: int(has_batch)], tuple(self.factors[place] for place in self.order)
        theirs = _moved(array, batch, ours, np.argsort(self.order)).reshape(batch + self.shape)
        return np.array(np.moveaxis(theirs, 0, self.batch_axis) if self.batch_axis else theirs, order="C")

    def with_batch(self, size: Any) -> list[Any]:
        return [*self.shape[: self.batch_axis], size, *self.shape[self.batch_axis :]]


#: An input or an output: as the source has it, and as the net does.
End = tuple[Arrangement, Value]


@dataclasses.dataclass(frozen=True)
class Source:
    """What it does not list has the net's own name and layout."""

    #: By the names of the net's inputs and layers.
    inputs: Mapping[str, Arrangement] = dataclasses.field(default_factory=dict)
    outputs: Mapping[str, Arrangement] = dataclasses.field(default_factory=dict)
    #: By names such as ``"conv/weights"``. None for a constant that is not in the source's state.
    arrays: Mapping[str, Arrangement | None] = dataclasses.field(default_factory=dict)
    #: The rest of the source's state, which no layer holds, and those of them that went into constants.
    others: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    built_in: tuple[str, ...] = ()
    #: Further names of a tensor, each with its first.
    aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)
    #: What is known of the net's ends so far. `Net.signature` completes it.
    signature: Signature = dataclasses.field(default_factory=Signature)

    def changed(self, **fields: Any) -> Source:
        return dataclasses.replace(self, **fields)

    def arrangement_of(self, key: str, array: np.ndarray) -> Arrangement | None:
        return self.arrays[key] if key in self.arrays else Arrangement.alike(key, array.shape)

    def named(self, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Copies of the net's `arrays`, as the source has them."""
        named: dict[str, np.ndarray] = {}
        for key, array in arrays.items():
            if (theirs := self.arrangement_of(key, array)) is not None:
                whole = theirs.to_theirs(array)
                named[theirs.name] = named.get(theirs.name, 0) + whole if theirs.blocks else whole
        return named


def carried(old: Net, new: Net) -> Source:
    """The source of `old` for `new`, which was trained from it: perhaps with another head or image size."""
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


def _for_samples(theirs: Arrangement, old: Value, new: Value) -> Arrangement:
    before, now = old.sample_shape, new.sample_shape
    if before in (now, (*now, 1)):
        return theirs
    is_moved = len(now) > 1 and theirs.shape == (*before[-1:], *before[:-1]) and len(theirs.order) > 1
    is_grey = before[-1:] == (1,) and theirs.shape == (1, *before[:-1])
    now = (*now, 1) if is_grey and len(now) < len(before) else now
    return (Arrangement.channels_first if is_moved or is_grey else Arrangement.alike)(theirs.name, now)


def _with_rows(theirs: Arrangement, ours: tuple[int, ...]) -> Arrangement:
    """Of a dense layer with another number of outputs."""
    shape, factors, first = list(theirs.shape), list(theirs.factors), (*theirs.order, 0)[0]
    axis = -1 if first else 0
    rows, shape[axis] = shape[axis], ours[0]
    if rows == 1 or math.prod(shape) != math.prod(ours):
        return Arrangement.alike(theirs.name, ours)
    factors[first] = factors[first] // rows * ours[0]
    return theirs._replace(shape=tuple(shape), factors=tuple(factors))


def _moved(array: np.ndarray, batch: tuple[int, ...], factors: tuple[int, ...], order: Any) -> np.ndarray:
    return array.reshape(batch + factors).transpose(
        *range(len(batch)), *(len(batch) + axis for axis in order)
    )
