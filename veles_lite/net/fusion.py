"""Fusion, by which a unit does part of its neighbour's work while the values are still in registers.

A buffer is a layer's output or the gradient at one. It has one writer and some readers, and there are three
ways to move work between them:

- ``"inline"``: the readers compute the buffer's values from the writer's formula, so it is never stored.
  Such a formula is called a `Producer`.
- ``"sums"``: the writer adds up each channel as it stores the buffer, which saves the reader one read of it.
- ``"residual"``: the reader only adds the buffer to another. The writer does that, and stores just the total.

A buffer that must stay readable from outside the step is called *pinned*, and is never fused. Fusion removes
no unit, so each keeps its settings and parameters.

The planner calls `choose_fusions`, which asks each unit the questions of `Fusible`. The result is a
`FusionTable`. It has a `BufferFusion` for each choice, and from those it derives a `Fusion` for each unit,
which tells the unit what kernels to build.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

from veles_lite.memory import Array
from veles_lite.net.layer import Accesses

if TYPE_CHECKING:
    from veles_lite.znicz.activation_functions import Activation
    from veles_lite.znicz.compute.formula.producers import Producer

__all__ = ["ChannelSums", "Fusible", "Fusion", "Residual"]


@dataclasses.dataclass(eq=False)
class ChannelSums:
    """Sums over each channel of a buffer, which its reader needs and its writer can compute as it stores.

    In the forward pass there are no `factors`, and the sums give batch normalisation the mean and the
    variance of its input.

    In the backward pass the buffer is the reader's ``err_output``, and there is one sum of
    ``err_output * factor`` for each factor. With ``slope`` as the derivative of the reader's activation:

    - the first factor is ``slope``, and its sum is the gradient of the bias;
    - batch normalisation has a second, ``slope * (x - mean) / std``, for the gradient of its weights.

    The writer then stores ``err_output * slope`` in the buffer, so the reader must not apply the slope again.
    """

    factors: Sequence[Producer]
    #: Tells whether the present run needs the sums. Batch normalisation does not, outside training.
    is_wanted: Callable[[], bool] = lambda: True
    #: The pixels of the batch are cut into parts, and the reader adds up the sums of those. The shape is
    #: (parts, sums, channels). The writer's ``ocl_init`` sets this.
    parts: Array = dataclasses.field(default_factory=Array)
    #: How many pixels each part has. The writer's ``ocl_init`` sets this too.
    part_rows: int = 0


class Residual(NamedTuple):
    """The addition ``total = activation(x + addend)``, where ``x`` is the buffer that is fused away."""

    addend: Array
    activation: Activation
    total: Array


@dataclasses.dataclass(frozen=True, eq=False)
class Fusion:
    """How the work of one unit differs from that of its layer alone."""

    #: The buffers that the unit computes instead of loading them, each with its formula.
    inlined: Mapping[Array, Producer] = dataclasses.field(default_factory=dict)
    #: The buffers that the unit no longer writes, because other units compute them.
    omitted: frozenset[Array] = frozenset()
    #: The sums that the unit computes for the reader of its result.
    sums_written: ChannelSums | None = None
    #: The sums that the unit receives from the writer of its input.
    sums_read: ChannelSums | None = None
    #: The addition that the unit does with its result. It stores the total instead of the result.
    residual: Residual | None = None
    #: Whether another unit does all of this one's work.
    is_idle: bool = False

    def applied_to(self, access: Accesses) -> Accesses:
        """Return what the fused unit reads and writes, given what its layer alone does."""
        if self.is_idle:
            return Accesses([], [])
        producers = [*self.inlined.values(), *(self.sums_written.factors if self.sums_written else ())]
        reads = [array for array in access.reads if array not in self.inlined]
        reads += [array for producer in producers for array in producer.buffers]
        if self.residual is not None:
            return Accesses([*reads, self.residual.addend], [self.residual.total])
        return Accesses(reads, [array for array in access.writes if array not in self.omitted])


#: The `Fusion` of a unit that does just the work of its layer.
UNFUSED = Fusion()


class Fusible:
    """The questions that the planner asks of a unit whose kernels can be fused with those of its neighbours.

    They are asked once the unit's Arrays have their shapes, and before its ``ocl_init``. Answering must
    have no side effects. The argument `array` is the buffer in question, and `fusion` is what has been chosen
    for the unit so far. The defaults say no.
    """

    #: If a subclass overrides the computation, its base's answers may be wrong. `layer.HasTraits` then resets
    #: these methods to the defaults below, unless the subclass declares them again.
    PROMISES: ClassVar[tuple[str, ...]] = (
        *("producer_of", "can_inline", "sums_of", "can_sum"),
        *("residual_of", "can_add_residual", "in_place_inputs"),
    )
    #: What was chosen for the unit, or None if it is not fused. It is set before ``ocl_init`` is called.
    #: The trailing underscore keeps an attribute out of copies and pickles.
    fusion_: Fusion | None = None
    #: Whether the unit puts off its ``ocl_init`` until the planner has made that choice.
    awaits_plan_: bool

    def producer_of(self, array: Array, fusion: Fusion) -> Producer | None:
        """Return the formula of the unit's result `array`, if the unit can do without storing it."""
        return None

    def can_inline(self, array: Array, producer: Producer, fusion: Fusion) -> bool:
        """Whether the unit can compute its input `array` by the formula `producer`, instead of loading it."""
        return False

    def sums_of(self, array: Array, fusion: Fusion) -> ChannelSums | None:
        """Return the sums that the unit needs of its input `array`, if the writer may compute them."""
        return None

    def can_sum(self, array: Array, sums: ChannelSums, fusion: Fusion) -> bool:
        """Whether the unit can compute `sums` of its result `array` as it stores it."""
        return False

    def residual_of(self, array: Array) -> Residual | None:
        """Return the addition that the unit does with its input `array`, if the unit does nothing else."""
        return None

    def can_add_residual(self, array: Array) -> bool:
        """Whether the unit can add another buffer to its result `array`, and store the total instead."""
        return False

    def in_place_inputs(self, array: Array, fusion: Fusion) -> list[Array]:
        """Return the inputs that the result `array` may overwrite.

        An input qualifies if the kernel reads each element before it writes the result to the same place.
        """
        return []


class BufferFusion(NamedTuple):
    """The choice to fuse one buffer in one of the three ways. A plan lists it by names, as a `plan.Fused`."""

    kind: Literal["inline", "sums", "residual"]
    array: Array
    writer: Any
    readers: Sequence[Any]


class FusionTable:
    """The fusions that were chosen for one step, and the `Fusion` of each unit that follows from them."""

    def __init__(self, choices: Iterable[BufferFusion] = ()) -> None:
        self.choices: list[BufferFusion] = []
        self.by_unit: dict[Any, Fusion] = {}
        for choice in choices:
            self.add(choice)

    def of(self, unit: object) -> Fusion:
        """Return what has been chosen for `unit` so far."""
        return self.by_unit.get(unit, UNFUSED)

    def add(self, choice: BufferFusion) -> None:
        """Record a choice. Order matters, since a formula includes those that were inlined into it before."""
        kind, array, writer, readers = choice
        self.choices.append(choice)
        if kind == "sums":
            sums = readers[0].sums_of(array, self.of(readers[0]))
            self._change(writer, sums_written=sums)
            self._change(readers[0], sums_read=sums)
        elif kind == "inline":
            producer = writer.producer_of(array, self.of(writer))
            self._change(writer, omitted=self.of(writer).omitted | {array})
            for reader in readers:
                self._change(reader, inlined={**self.of(reader).inlined, array: producer})
        else:
            residual = readers[0].residual_of(array)
            self._change(writer, residual=residual)
            self._change(readers[0], omitted=frozenset([residual.total]), is_idle=True)

    def in_place_inputs(self, unit: Any, array: Array) -> list[Array]:
        """Return the inputs of `unit` that its result `array` may overwrite. This is done only on a CPU."""
        if not _can_fuse(unit) or unit.device.profile != "cpu":
            return []
        # If the vector width does not divide a row, the row's last vector overlaps the one before. In place,
        # it would load values that have just been overwritten.
        if array.shape[-1] % unit.device.vector_width(array.dtype):
            return []
        return unit.in_place_inputs(array, self.of(unit))

    def _change(self, unit: object, **fields: Any) -> None:
        self.by_unit[unit] = dataclasses.replace(self.of(unit), **fields)


def choose_fusions(accesses: Mapping[Any, Accesses], unpinned: Collection[Array]) -> FusionTable:
    """Choose which of the `unpinned` buffers to fuse: first the sums, then inlining, then residual additions.

    `accesses` has the reads and writes of each unit, in running order.
    """
    # Reading or writing a view counts for its `root`, which is the Array that owns the memory.
    readers: dict[Array, list[Any]] = defaultdict(list)
    last_written: dict[Array, int] = {}
    candidates = []
    for position, (unit, access) in enumerate(accesses.items()):
        for array in dict.fromkeys(array.root for array in access.reads):
            readers[array].append(unit)
        for array in dict.fromkeys(access.writes):
            last_written[array.root] = position
            if array in unpinned and array not in access.reads and _can_fuse(unit):
                candidates.append((array, unit))
    fusions = FusionTable()
    for array, writer in candidates:
        # For the sums of the forward pass, a gradient unit does not count as a second reader.
        same_pass = [unit for unit in readers[array] if _is_backward(unit) == _is_backward(writer)]
        if _can_move_sums_to_writer(array, writer, same_pass, fusions):
            fusions.add(BufferFusion("sums", array, writer, same_pass))
    for array, writer in candidates:
        if _can_inline(array, writer, readers[array], fusions):
            fusions.add(BufferFusion("inline", array, writer, readers[array]))
    for array, writer in candidates:
        if (residual := _residual_of(array, readers[array], fusions)) is not None:
            # The writer can only add a buffer that has been computed by the time that it runs.
            addend = residual.addend.root
            is_ready = addend in unpinned and last_written[addend] < last_written[array]
            if is_ready and writer.can_add_residual(array):
                fusions.add(BufferFusion("residual", array, writer, readers[array]))
    return fusions


def _can_move_sums_to_writer(array: Array, writer: Fusible, readers: list[Any], fusions: FusionTable) -> bool:
    """Whether `array` has a single reader, and the writer can compute the sums that this reader needs.

    A second reader might be a feature cache, which fills the buffer while the writer is skipped. Then no unit
    would compute the sums.
    """
    if len(readers) != 1 or not _can_fuse(readers[0]):
        return False
    sums = readers[0].sums_of(array, fusions.of(readers[0]))
    return sums is not None and writer.can_sum(array, sums, fusions.of(writer))


def _can_inline(array: Array, writer: Fusible, readers: list[Any], fusions: FusionTable) -> bool:
    """Whether the readers can compute `array` themselves, and would save memory traffic by it.

    With two readers, such as a layer and its gradient unit, each computes the formula. That pays only if the
    formula loads just one full-size buffer, as each reader did before.
    """
    if len(readers) not in (1, 2) or not all(map(_can_fuse, readers)):
        return False
    producer = writer.producer_of(array, fusions.of(writer))
    if producer is None or (len(readers) == 2 and producer.full_size_loads != 1):
        return False
    return all(reader.can_inline(array, producer, fusions.of(reader)) for reader in readers)


def _residual_of(array: Array, readers: list[Any], fusions: FusionTable) -> Residual | None:
    """Return the addition that `array` goes into, if its only reader is an unfused unit that just adds."""
    if len(readers) != 1 or not _can_fuse(readers[0]) or readers[0] in fusions.by_unit:
        return None
    return readers[0].residual_of(array)


def _can_fuse(unit: Any) -> bool:
    """Whether `unit` may take part in a fusion. On NumPy none may, so that it stays the plain definition."""
    is_fusible = isinstance(unit, Fusible)
    if not (is_fusible and unit.is_initialized and unit.device.backend == "ocl"):
        return False
    # A unit that reads padded sequences has a wrapper, which fills in the padding of the stored buffers.
    if unit.wrapper_:
        return False
    # A gradient unit may update its parameters as it runs. A later unit that inlined its formula would then
    # compute with the new parameters.
    updates_own_parameters = getattr(unit, "apply_gradient", False) and unit.own_updater is not None
    return not updates_own_parameters


def _is_backward(unit: Any) -> bool:
    return unit.step_phase == "backward"
