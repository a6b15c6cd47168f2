"""What a unit uses in data-parallel training. It needs no MPI, which the package ``distributed`` adds."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from zope.interface import Interface, implementer

if TYPE_CHECKING:
    from veles_lite.memory import Array

__all__ = ["IDistributable", "Peers", "TriviallyDistributable"]


class Peers:
    """The processes that train one model together, with `rank`, `size`, `sum` and `gather`.

    This base class stands for a single process, so it exchanges nothing. Each unit has one as ``peers``.
    """

    #: The number of this process, from 0.
    rank = 0
    #: The number of processes.
    size = 1

    def share(self, count: int) -> range:
        """Return this process's part of `count` rows. Lower ranks take the rows that are left over."""
        size, remainder = divmod(count, self.size)
        start = self.rank * size + min(self.rank, remainder)
        if self.rank < remainder:
            size += 1
        return range(start, start + size)

    def sum(self, values: np.ndarray) -> None:
        """Replace contiguous `values` with their sum over all processes."""

    def gather(self, value: Any) -> list[Any]:
        """Return every process's `value`, in rank order."""
        return [value]


class IDistributable(Interface):
    """A unit that says what it exchanges in data-parallel training."""

    def arrays_to_sum():  # type: ignore[no-untyped-def, misc]
        """Return the Arrays that must be summed over all processes after each run, before the update."""


@implementer(IDistributable)
class TriviallyDistributable:
    """A mixin for units that exchange nothing."""

    def arrays_to_sum(self) -> list[Array]:
        return []
