"""The fusion of elementwise layers.

A `Producer` is the formula for one buffer, which is a layer's output or a gradient. The planner may *inline*
it into the kernel that reads the buffer. That kernel then computes the values, and the buffer is never
written. ``net/fusion.py`` has the questions that the planner asks of a unit, and `Elementwise` answers them.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, cast

from veles_lite.accelerated_units import AcceleratedUnit
from veles_lite.memory import Array
from veles_lite.net.fusion import UNFUSED, ChannelSums, Fusible, Fusion
from veles_lite.znicz.activation_functions import Activation
from veles_lite.znicz.compute.formula import terms
from veles_lite.znicz.compute.formula.kernels import Map, Shape, SummingMap
from veles_lite.znicz.compute.formula.parsing import parse

#: Inlining stops at this many arguments, since a device limits how many a kernel can take.
_MOST_ARGUMENTS = 32


class Argument(NamedTuple):
    """What a name in a producer's formula stands for: an Array, or a number that may change in each step."""

    #: Returns the present value.
    get: Callable[[], Any]
    #: The Array's shape, with the axes of the result and 1 where it is broadcast. It is None for a number.
    shape: Shape | None = None
    #: Whether the Array is a buffer, which has a row for each sample, and not a parameter or a statistic.
    has_batch: bool = False
    #: The element of the Array at which its values start.
    offset: int = 0


@dataclasses.dataclass(frozen=True)
class Producer:
    """The formula that gives each element of a result of `shape` from its `arguments`."""

    term: terms.Term
    arguments: Mapping[str, Argument]
    shape: Shape
    #: The units that clear the unused rows of a short batch. The result is zero beyond the least of their
    #: ``current_batch_size``.
    clearing: tuple[Any, ...] = ()

    @classmethod
    def of(
        cls, owner: object, term: terms.Term | str, shape: Shape, /, **named: Argument | Producer
    ) -> Producer:
        """Return the producer of `term`, whose names stand for the `named` arguments and producers.

        Arguments of one `owner` that have the same name are the same, so a kernel loads them only once.
        """
        if isinstance(term, str):
            term = parse(term, list(named))
        parts = {}
        for name, part in named.items():
            key = f"{id(owner)}/{name}"
            parts[name] = part if isinstance(part, Producer) else cls(terms.name(key), {key: part}, shape)
        return cls(term, {}, shape).substituted(parts)

    @property
    def buffers(self) -> list[Array]:
        """The outputs of layers and the gradients that the formula reads."""
        return [argument.get() for argument in self.arguments.values() if argument.has_batch]

    @property
    def full_size_loads(self) -> int:
        """How many of the `buffers` are as large as the result."""
        return sum(each.has_batch and each.shape == self.shape for each in self.arguments.values())

    @property
    def samples(self) -> int:
        """How many rows are computed in the present step. The others are cleared."""
        return min((unit.current_batch_size for unit in self.clearing), default=self.shape[0])

    def cleared_by(self, unit: Any) -> Producer:
        """Return this producer with zeros in the rows beyond the present batch of `unit`."""
        return dataclasses.replace(self, clearing=(*self.clearing, unit))

    def times(self, other: Producer) -> Producer:
        """Return the product of the two results."""
        return Producer.of(self, "a * b", self.shape, a=self, b=other)

    def activated(self, activation: Activation) -> Producer:
        """Return `activation` of this result."""
        return Producer(activation.with_constants(activation.term), {}, self.shape).substituted({"x": self})

    def slope(self, activation: Activation, output: Producer | None = None) -> Producer:
        """Return the derivative of `activation` at this result.

        Many derivatives are written in the activation's output. If that is at hand, pass it as `output`.
        """
        slope = Producer(activation.with_constants(activation.slope_term), {}, self.shape)
        return slope.substituted({"x": self, "y": output or self.activated(activation)})

    def names_of(self, array: Array) -> list[str]:
        """Return the names under which the formula reads `array`."""
        return [name for name, argument in self.arguments.items() if argument.get() is array]

    def can_inline(self, array: Array, producer: Producer) -> bool:
        """Whether `producer` can take the place of `array`. That needs both to have this result's shape."""
        shapes = {self.arguments[name].shape for name in self.names_of(array)}
        count = len(self.arguments) + len(producer.arguments)
        return shapes == {producer.shape} == {self.shape} and count <= _MOST_ARGUMENTS

    def inlining(self, producers: Mapping[Array, Producer]) -> Producer:
        """Return this producer with the formulas of `producers` in the place of their Arrays."""
        parts = {name: part for array, part in producers.items() for name in self.names_of(array)}
        return self.substituted(parts)

    def substituted(self, parts: Mapping[str, Producer]) -> Producer:
        """Return this producer with the formulas of `parts` in the place of their names."""
        parts = {name: parts[name] for name in terms.names_in([self.term]) if name in parts}
        term = terms.substituted(self.term, {terms.name(name): part.term for name, part in parts.items()})
        known = arguments_of([self, *parts.values()])
        clearing = dict.fromkeys(unit for each in (self, *parts.values()) for unit in each.clearing)
        return Producer(
            term, {name: known[name] for name in terms.names_in([term])}, self.shape, tuple(clearing)
        )


class _FusedKernel(NamedTuple):
    """The kernel of an `Elementwise` unit, with what it needs for a launch."""

    kernel: Map
    arguments: Mapping[str, Argument]
    producers: list[Producer]
    targets: list[Array]


class Elementwise(Fusible):
    """A mixin for units that work element by element. It derives their possible fusions from their formulas.

    A subclass defines `producers`. If it has a `fusion_`, it calls `build_fused` in ``ocl_init`` and
    `write_fused` in ``ocl_run``, in place of its plain kernel.
    """

    device: Any
    #: The trailing underscore marks an attribute that pickling drops.
    _fused_: _FusedKernel | None

    def producers(self) -> dict[Array, Producer]:
        """Return the formula of each buffer that the layer writes unfused. They have one shape."""
        raise NotImplementedError

    # The next four methods answer the planner's questions. `Fusible` documents them.

    def producer_of(self, array: Array, fusion: Fusion) -> Producer | None:
        producer = self.producers().get(array)
        return None if producer is None else producer.inlining(fusion.inlined)

    def can_inline(self, array: Array, producer: Producer, fusion: Fusion) -> bool:
        unfused = self.producers().values()
        is_read_through_view = any(buffer.owner is array for each in unfused for buffer in each.buffers)
        if is_read_through_view:  # A view needs the Array to exist in memory.
            return False
        fused = (each.inlining(fusion.inlined) for each in unfused)
        readers = [each for each in fused if each.names_of(array)]
        return bool(readers) and all(each.can_inline(array, producer) for each in readers)

    def can_sum(self, array: Array, sums: ChannelSums, fusion: Fusion) -> bool:
        if self.device.profile != "cpu" or array.ndim < 2:
            return False
        fills_vectors = array.shape[-1] % self.device.vector_width(array.dtype) == 0
        has_same_shape = {factor.shape for factor in sums.factors} == {array.shape}
        return fills_vectors and has_same_shape and list(self.producers()) == [array]

    def in_place_inputs(self, array: Array, fusion: Fusion) -> list[Array]:
        producers = {target: formula.inlining(fusion.inlined) for target, formula in self.producers().items()}
        if array not in producers:
            return []
        # A buffer that is also read through a view cannot be overwritten: the view may read an element later.
        viewed = {buffer.owner for each in producers.values() for buffer in each.buffers}
        return [x for x in producers[array].buffers if x.shape == producers[array].shape and x not in viewed]

    def build_fused(self) -> None:
        """Build the one kernel that writes this unit's buffers, except those that others inline."""
        fusion, unit = self.fusion_ or UNFUSED, cast(AcceleratedUnit, self)
        written = {
            array: formula for array, formula in self.producers().items() if array not in fusion.omitted
        }
        self._fused_ = None
        if not written:
            return
        producers = [formula.inlining(fusion.inlined) for formula in written.values()]
        if (sums := fusion.sums_written) is not None:
            products = [producers[0].times(factor) for factor in sums.factors]
            # The kernel stores its first result and sums the rest. The first product is to be both stored and
            # summed, so it is listed twice.
            producers = [products[0], *products]
        arguments = arguments_of(producers)
        shapes = {name: argument.shape for name, argument in arguments.items()}
        offsets = {name: argument.offset for name, argument in arguments.items() if argument.offset}
        results, shape = [producer.term for producer in producers], producers[0].shape
        if sums is None:
            kernel = Map(unit, results, shapes, shape, offsets)
        else:
            kernel = summing = SummingMap(unit, results, shapes, shape, offsets)
            sums.parts, sums.part_rows = summing.parts, summing.part_rows
        self._fused_ = _FusedKernel(kernel, arguments, producers, targets=list(written))

    def write_fused(self) -> None:
        """Launch the kernel of `build_fused`, unless other units compute all of this one's buffers."""
        if self._fused_ is not None:
            kernel, arguments, producers, targets = self._fused_
            samples = min(producer.samples for producer in producers)
            kernel({name: argument.get() for name, argument in arguments.items()}, *targets, samples=samples)


def attribute_argument(unit: object, name: str, shape: Shape | None = None, offset: int = 0) -> Argument:
    """Return the argument for an attribute of `unit` that is a number, or an Array without a batch axis."""
    return Argument(functools.partial(getattr, unit, name), shape, has_batch=False, offset=offset)


def batch_argument(unit: object, name: str, shape: Shape | None = None) -> Argument:
    """Return the argument for an attribute of `unit` that has a batch axis: an output or a gradient."""
    return Argument(
        functools.partial(getattr, unit, name), shape or getattr(unit, name).shape, has_batch=True
    )


def arguments_of(producers: Iterable[Producer]) -> dict[str, Argument]:
    """Return the arguments of all `producers`, each once."""
    return {name: argument for producer in producers for name, argument in producer.arguments.items()}
