"""Fusion, by which a unit does part of its neighbour's work while the values are still in registers.

The planner calls `choose_fusions`; `plan.Fused` describes the three kinds. Every unit stays, with its
settings and parameters, and pinned buffers are not fused.
A unit takes part by answering the questions of `Fusible`, and by building its kernels for its `Fusion`.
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
    """Sums over each channel of a buffer, which its reader needs and its writer can take as it stores.

    Without `factors` they are the two moments that batch normalisation needs. Otherwise there is one sum of
    ``buffer * factor`` for each factor. The first factor is an activation's derivative, and the writer then
    stores its product with the buffer, so that the reader need not multiply by it again.
    """

    factors: Sequence[Producer]
    #: Tells whether the present run needs the sums. Batch normalisation does not, outside training.
    is_wanted: Callable[[], bool] = lambda: True
    #: The partial sums, of the shape (parts, sums, channels). The writer's ``ocl_init`` sets this.
    parts: Array = dataclasses.field(default_factory=Array)
    #: How many pixels each partial sum covers. The writer's ``ocl_init`` sets this too.
    part_rows: int = 0


class Residual(NamedTuple):
    """The addition ``total = activation(x + addend)``, where ``x`` is the buffer that was asked about."""

    addend: Array
    activation: Activation
    total: Array


@dataclasses.dataclass(frozen=True, eq=False)
class Fusion:
    """How the work of one unit differs from that of its layer alone."""

    #: The buffers that the unit computes instead of loading them, each with its formula.
    inlined: Mapping[Array, Producer] = dataclasses.field(default_factory=dict)
    #: The buffers that the unit no longer writes.
    omitted: frozenset[Array] = frozenset()
    #: The sums that the unit takes for the reader of what it writes.
    sums_written: ChannelSums | None = None
    #: The sums that the unit gets from the writer of what it reads.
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

    They are asked once the unit's Arrays have their shapes, and before its ``ocl_init``. An answer must
    change nothing. The argument `fusion` is what has been decided for the unit so far. The defaults say no.
    """

    #: A subclass that overrides the computation gets these defaults back, unless it declares them again.
    PROMISES: ClassVar[tuple[str, ...]] = (
        *("producer_of", "can_inline", "sums_of", "can_sum"),
        *("residual_of", "can_add_residual", "in_place_inputs"),
    )
    #: What was decided for the unit, or None if it is not fused. It is set before ``ocl_init`` is called.
    #: The trailing underscore keeps an attribute out of copies and pickles.
    fusion_: Fusion | None = None
    #: Whether the unit's ``ocl_init`` waits for that decision.
    awaits_plan_: bool

    def producer_of(self, array: Array, fusion: Fusion) -> Producer | None:
        """Return the formula of a buffer that the unit writes, if it could leave that buffer out."""
        return None

    def can_inline(self, array: Array, producer: Producer, fusion: Fusion) -> bool:
        """Whether the unit can compute a buffer that it reads from `producer`, instead of loading it."""
        return False

    def sums_of(self, array: Array, fusion: Fusion) -> ChannelSums | None:
        """Return the sums that the unit takes of a buffer that it reads, if it could be given them."""
        return None

    def can_sum(self, array: Array, sums: ChannelSums, fusion: Fusion) -> bool:
        """Whether the unit can take `sums` of a buffer as it writes that buffer."""
        return False

    def residual_of(self, array: Array) -> Residual | None:
        """Return the addition that the unit does with a buffer that it reads, if that is all its work."""
        return None

    def can_add_residual(self, array: Array) -> bool:
        """Whether the unit can do a `Residual` with a buffer that it writes, and store the total instead."""
        return False

    def in_place_inputs(self, array: Array, fusion: Fusion) -> list[Array]:
        """Return the inputs that the result `array` may overwrite, as each element is read before that."""
        return []


class Merge(NamedTuple):
    """One decision to fuse. It is a plan's `Fused`, with the buffer and the units in place of their names."""

    kind: Literal["inline", "sums", "residual"]
    array: Array
    writer: Any
    readers: Sequence[Any]


class Fusions:
    """The decisions for the units of one pass, and the `Fusion` of each unit that follows from them."""

    def __init__(self, merges: Iterable[Merge] = ()) -> None:
        self.merges: list[Merge] = []
        self.by_unit: dict[Any, Fusion] = {}
        for merge in merges:
            self.add(merge)

    def of(self, unit: object) -> Fusion:
        """Return what has been decided for `unit` so far."""
        return self.by_unit.get(unit, UNFUSED)

    def add(self, merge: Merge) -> None:
        """Record a decision. Order matters, since a formula includes those that were inlined into it."""
        kind, array, writer, readers = merge
        self.merges.append(merge)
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
        """Return the buffers that `unit` may write `array` over. Only a CPU's buffers may overlap so."""
        if not _can_fuse(unit) or unit.device.profile != "cpu":
            return []
        # A row's last vector steps back to end with the row, and would read what has just been written.
        if array.shape[-1] % unit.device.vector_width(array.dtype):
            return []
        return unit.in_place_inputs(array, self.of(unit))

    def _change(self, unit: object, **fields: Any) -> None:
        self.by_unit[unit] = dataclasses.replace(self.of(unit), **fields)


def choose_fusions(accesses: Mapping[Any, Accesses], shared: Collection[Array]) -> Fusions:
    """Decide which buffers to fuse, among the `shared` ones, which are those that are not pinned.

    `accesses` has the reads and writes of each unit, in running order.
    """
    readers: dict[Array, list[Any]] = defaultdict(list)
    last_written: dict[Array, int] = {}
    written = []
    for step, (unit, access) in enumerate(accesses.items()):
        for array in dict.fromkeys(array.root for array in access.reads):
            readers[array].append(unit)
        for array in dict.fromkeys(access.writes):
            last_written[array.root] = step
            if array in shared and array not in access.reads and _can_fuse(unit):
                written.append((array, unit))
    fusions = Fusions()
    for array, writer in written:
        # A gradient unit that reads a layer's output has no bearing on the sums of the forward pass.
        same_pass = [unit for unit in readers[array] if _is_backward(unit) == _is_backward(writer)]
        if _can_move_sums_to_writer(array, writer, same_pass, fusions):
            fusions.add(Merge("sums", array, writer, same_pass))
    for array, writer in written:
        if _can_inline(array, writer, readers[array], fusions):
            fusions.add(Merge("inline", array, writer, readers[array]))
    for array, writer in written:
        if (residual := _residual_of(array, readers[array], fusions)) is not None:
            # The writer can only add a buffer that has been computed by the time that it runs.
            addend = residual.addend.root
            is_ready = addend in shared and last_written[addend] < last_written[array]
            if is_ready and writer.can_add_residual(array):
                fusions.add(Merge("residual", array, writer, readers[array]))
    return fusions


def _can_move_sums_to_writer(array: Array, writer: Fusible, readers: list[Any], fusions: Fusions) -> bool:
    """Whether the writer can take its one reader's sums.

    A second reader rules that out. It may be a feature cache, which fills the buffer while the writer is
    skipped, and then nobody would take the sums.
    """
    if len(readers) != 1 or not _can_fuse(readers[0]):
        return False
    sums = readers[0].sums_of(array, fusions.of(readers[0]))
    return sums is not None and writer.can_sum(array, sums, fusions.of(writer))


def _can_inline(array: Array, writer: Fusible, readers: list[Any], fusions: Fusions) -> bool:
    """Whether the readers can compute `array`, and that pays.

    Two readers, such as a layer and its gradient unit, gain only if the formula loads no more than they did.
    """
    if len(readers) not in (1, 2) or not all(map(_can_fuse, readers)):
        return False
    producer = writer.producer_of(array, fusions.of(writer))
    if producer is None or (len(readers) == 2 and producer.full_size_loads != 1):
        return False
    return all(reader.can_inline(array, producer, fusions.of(reader)) for reader in readers)


def _residual_of(array: Array, readers: list[Any], fusions: Fusions) -> Residual | None:
    """Return the addition that is all the work of the one, still unfused reader of `array`, or None."""
    if len(readers) != 1 or not _can_fuse(readers[0]) or readers[0] in fusions.by_unit:
        return None
    return readers[0].residual_of(array)


def _can_fuse(unit: Any) -> bool:
    """Whether `unit` may take part in a fusion. On NumPy none may, so that it stays the plain definition."""
    is_fusible = isinstance(unit, Fusible)
    if not (is_fusible and unit.is_initialized and unit.device.backend == "ocl"):
        return False
    # The wrapper for padded sequences works on the stored buffers. A gradient unit that updates its own
    # parameters changes them before a later unit would compute its formula from them.
    updates_at_once = getattr(unit, "apply_gradient", False) and unit.own_updater is not None
    return not (unit.wrapper_ or updates_at_once)


def _is_backward(unit: Any) -> bool:
    return unit.step_phase == "backward"
