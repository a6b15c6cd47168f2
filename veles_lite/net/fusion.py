"""Passes that let a unit do its neighbour's work while the values are in registers.

Every unit stays, with its settings and parameters. They run on initialized units, where all readers of an
array are known, and touch only arrays that nobody asked to keep.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from veles_lite.memory import Array
from veles_lite.net.layer import Accesses


class FusedProducer(Protocol):
    """How an array is computed place by place."""

    @property
    def arrays(self) -> list[Array]:
        """The outputs of layers and the errors that it reads."""

    @property
    def passes(self) -> int:
        """How many of them are as large as the result."""


@dataclasses.dataclass(eq=False)
class Tally:
    """Sums for each channel of an array: of its products with `factors`, or else its two moments.

    The array then holds its product with the first factor, a slope, which the reader need not find again.
    """

    factors: Sequence[Any]
    #: Moments are not, outside training.
    is_wanted: Callable[[], bool] = lambda: True
    #: The writer of the array provides these: the sums as (parts, sums, channels), and a part's rows.
    parts: Array = dataclasses.field(default_factory=Array)
    part_rows: int = 0


class Addition(NamedTuple):
    """``total = activation(x + addend)``, where ``x`` is the array that was asked about."""

    addend: Array
    activation: Any
    total: Array


@dataclasses.dataclass
class Fusion:
    """How a unit's work differs from that of its layer alone."""

    #: The arrays that it computes as it would load them, and those that it no longer writes.
    inlined: dict[Array, Any] = dataclasses.field(default_factory=dict)
    omitted: set[Array] = dataclasses.field(default_factory=set)
    #: The sums that it takes for its reader, and those that it gets from the writer of what it reads.
    given: Tally | None = None
    taken: Tally | None = None
    #: What it does with its result in place of storing it.
    addition: Addition | None = None
    is_idle: bool = False

    def changed(self, traffic: Accesses) -> Accesses:
        if self.is_idle:
            return Accesses([], [])
        recipes = [*self.inlined.values(), *(self.given.factors if self.given else ())]
        reads = [x for x in traffic.reads if x not in self.inlined] + [x for r in recipes for x in r.arrays]
        if self.addition is not None:
            return Accesses([*reads, self.addition.addend], [self.addition.total])
        return Accesses(reads, [x for x in traffic.writes if x not in self.omitted])


class Fusing:
    """The declarations of a unit whose kernels can be joined with its neighbours'."""

    fusion_: Fusion | None = None

    def producer_of(self, array: Array) -> FusedProducer | None:
        """For an array that it writes. It can then leave that array out."""
        return None

    def can_inline(self, array: Array, recipe: Any) -> bool:
        return False

    def tally_of(self, array: Array) -> Tally | None:
        """What it sums of an array that it reads."""
        return None

    def can_tally(self, array: Array, tally: Tally) -> bool:
        return False

    def addition_to(self, array: Array) -> Addition | None:
        """If that is all its work. It can then leave the total out."""
        return None

    def can_add(self, array: Array) -> bool:
        return False

    def overwritable_by(self, array: Array) -> list[Array]:
        """Those that it reads at each place only before it writes `array` there."""
        return []

    def follow_fusion(self) -> None:
        """Build the kernels for `fusion_`."""


def fuse(traffics: Mapping[Any, Accesses], shared: Collection[Array]) -> list[tuple[Any, Array]]:
    """`traffics` are those of a step's units, in order. Gives the arrays that vanish, with their writers."""
    readers: dict[Array, list[Any]] = defaultdict(list)
    for unit, traffic in traffics.items():
        for array in dict.fromkeys(array.owner or array for array in traffic.reads):
            readers[array].append(unit)
    written = [
        (unit, array)
        for unit, traffic in traffics.items()
        for array in dict.fromkeys(traffic.writes)
        if _can_fuse(unit) and array in shared and array not in traffic.reads
    ]
    for writer, array in written:
        _hand_over_sums(writer, array, readers[array])
    vanished = [(writer, array) for writer, array in written if _inline(writer, array, readers)]
    last_written = {x.owner or x: place for place, each in enumerate(traffics.values()) for x in each.writes}
    vanished += [pair for pair in written if _add_in_store(*pair, readers, last_written, shared)]
    for unit in traffics:
        if getattr(unit, "fusion_", None):
            unit.follow_fusion()
    return vanished


def overwritable(unit: Any, array: Array) -> list[Array]:
    """On a CPU, whose buffers are plain memory. The vector that steps back at an edge would read results."""
    if not _can_fuse(unit) or unit.device.profile != "cpu":
        return []
    is_even = array.shape[-1] % unit.device.vector_width(array.dtype) == 0
    return unit.overwritable_by(array) if is_even else []


def _hand_over_sums(writer: Any, array: Array, readers: list[Any]) -> None:
    # Another reader in this direction may be one that stands in for the writer, as a cache does.
    readers = [unit for unit in readers if unit.view_group == writer.view_group]
    if len(readers) == 1 and _can_fuse(reader := readers[0]):
        tally = reader.tally_of(array)
        if tally is not None and writer.can_tally(array, tally):
            _fusion_of(writer).given = _fusion_of(reader).taken = tally


def _inline(writer: Any, array: Array, readers: dict[Array, list[Any]]) -> bool:
    """For one reader; or for a layer and its gradient, if they then read no more than before."""
    users, recipe = readers[array], writer.producer_of(array)
    if recipe is None or not (len(users) == 1 or (len(users) == 2 and recipe.passes == 1)):
        return False
    if not all(_can_fuse(user) and user.can_inline(array, recipe) for user in users):
        return False
    _fusion_of(writer).omitted.add(array)
    for user in users:
        _fusion_of(user).inlined[array] = recipe
    return True


def _add_in_store(
    writer: Any,
    array: Array,
    readers: dict[Array, list[Any]],
    last_written: Mapping[Array, int],
    shared: Collection[Array],
) -> bool:
    """A residual sum, whose other term is ready by the time of the writer."""
    reader, *others = readers[array] or [None]
    if others or not _can_fuse(reader) or reader.fusion_:
        return False
    if (addition := reader.addition_to(array)) is None or not writer.can_add(array):
        return False
    source = addition.addend.owner or addition.addend
    if source not in shared or last_written[source] >= last_written[array]:
        return False
    _fusion_of(writer).addition = addition
    _fusion_of(reader).omitted.add(addition.total)
    _fusion_of(reader).is_idle = True
    return True


def _can_fuse(unit: Any) -> bool:
    """NumPy stays the plain definition. A wrapper needs the arrays, and an own update changes the recipes."""
    is_on_device = isinstance(unit, Fusing) and unit.device.backend == "ocl"  # type: ignore[attr-defined]
    return is_on_device and not (
        unit.wrapper_ or (getattr(unit, "apply_gradient", False) and unit.own_updater)
    )


def _fusion_of(unit: Fusing) -> Fusion:
    unit.fusion_ = unit.fusion_ or Fusion()
    return unit.fusion_
