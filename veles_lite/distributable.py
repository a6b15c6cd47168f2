"""What units know of data-parallel training: their peers, and what they exchange with them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from zope.interface import Interface, implementer

if TYPE_CHECKING:
    from veles_lite.memory import Array

__all__ = ["IDistributable", "Peers", "TriviallyDistributable"]


class Peers:
    """The processes that train one model together, with `rank`, `size`, `sum` and `gather`.

    This base class is a process on its own.
    """

    rank = 0
    size = 1

    def share(self, count: int) -> range:
        """This process's part of `count` rows. Lower ranks take the rows that are left over."""
        each, extra = divmod(count, self.size)
        start = self.rank * each + min(self.rank, extra)
        return range(start, start + each + (self.rank < extra))

    def sum(self, values: np.ndarray) -> None:
        """Replace contiguous `values` with their sum over all processes."""

    def gather(self, value: Any) -> list[Any]:
        """Every process's `value`, in rank order."""
        return [value]


class IDistributable(Interface):
    """A unit that says what it exchanges in data-parallel training."""

    def arrays_to_sum():  # type: ignore[no-untyped-def, misc]
        """The Arrays that must be summed over all processes after each run, before the update."""


@implementer(IDistributable)
class TriviallyDistributable:
    """A mixin for units that exchange nothing."""

    def arrays_to_sum(self) -> list[Array]:
        return []
