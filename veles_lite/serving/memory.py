"""One memory budget for all open requests. Each step of a request reserves its bytes beforehand.

Nothing here measures memory: the callers estimate what they are about to allocate. There are two ways to
reserve. `Reservation.hold` is for data that a request keeps, such as its body and its reply.
`Reservation.working` and `Reservation.begin_work` are for heavy steps, such as decoding images, which may
start only while they leave part of the budget free.
"""

from __future__ import annotations

import contextlib
import ctypes
import platform
import threading
from collections.abc import Iterator

from starlette.exceptions import HTTPException

RETRY_SOON_HEADERS = {"Retry-After": "1"}
_SECONDS_TO_WAIT = 60
#: This fraction of the budget sets two limits. No request may ever take more. And a request begins its heavy
#: steps only if all requests together stay within it. The rest is kept for bodies and replies.
_WORK_FRACTION = 0.75
#: This is glibc's number for the setting that limits the number of heaps.
_M_ARENA_MAX = -8


def use_one_heap() -> None:
    """Have all threads allocate from one heap. Call it before any are started.

    By default glibc gives each thread a heap, and keeps freed memory there. Each heap would then grow to the
    largest request that its thread has served.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


class Budget:
    """The `total` bytes that all requests may use together. Each request has a `Reservation` in it."""

    def __init__(self, total: int) -> None:
        self.total = total
        #: The most that one request may hold. New work also starts only if all requests stay within it.
        self.max_per_request = int(total * _WORK_FRACTION)
        self.condition = threading.Condition()
        self.used = 0
        #: The requests that wait for memory, each with the value to which `used` must fall before it goes on.
        self.waiting: dict[Reservation, int] = {}

    @property
    def is_deadlocked(self) -> bool:
        """Whether all memory in use belongs to requests that wait for more, so that none will free any."""
        held = sum(reservation.used for reservation in self.waiting)
        return held == self.used and all(self.used > max_used for max_used in self.waiting.values())


class Reservation:
    """The memory that one request has reserved. In its methods, `what` names the data for error messages.

    A request that needs more than it could ever get is refused with the status 413. One that cannot get its
    memory in time, because other requests have it, gets 503.
    """

    def __init__(self, budget: Budget) -> None:
        self._budget, self.used, self._is_working = budget, 0, False

    def check(self, nbytes: int, what: str) -> None:
        """Refuse the request at once if it could never get `nbytes` more."""
        if (need := self.used + nbytes) > (most := self._budget.max_per_request):
            raise HTTPException(
                413,
                f"{what} would take about {need >> 20:,} MiB of memory, and a request may take "
                f"{most >> 20:,}. Send less at a time, or start the server with a larger --max-memory-mb.",
            )

    def hold(self, nbytes: int, what: str, may_wait: bool = True) -> None:
        """Reserve `nbytes` until the request ends. On the event loop, `may_wait` must be False."""
        self._reserve(nbytes, what, self._budget.total, may_wait)

    def begin_work(self, nbytes: int, what: str) -> None:
        """Reserve `nbytes` until the request ends, for a heavy step. Wait for them if need be."""
        # Once a request's work has begun, it and the others may fill the whole budget, because finishing it
        # frees memory. Its own limit still holds.
        limit = self._budget.total if self._is_working else self._budget.max_per_request
        self._reserve(nbytes, what, limit, may_wait=True)
        self._is_working = True

    @contextlib.contextmanager
    def working(self, nbytes: int, what: str) -> Iterator[None]:
        """Reserve `nbytes` for the block, and wait for other requests to free them if need be."""
        was_working = self._is_working
        self.begin_work(nbytes, what)
        try:
            yield
        finally:
            self._is_working = was_working
            self._free(nbytes)

    def close(self) -> None:
        """Free all that the request has reserved."""
        self._free(self.used)

    def _reserve(self, nbytes: int, what: str, limit: int, may_wait: bool) -> None:
        """Reserve `nbytes`, once all requests together would use at most `limit` with them."""
        self.check(nbytes, what)
        budget, max_used = self._budget, limit - nbytes
        with budget.condition:
            budget.waiting[self] = max_used
            budget.condition.wait_for(
                lambda: budget.used <= max_used or budget.is_deadlocked, _SECONDS_TO_WAIT if may_wait else 0
            )
            del budget.waiting[self]
            if budget.used > max_used:
                raise HTTPException(503, "Other requests take all the memory. Try again.", RETRY_SOON_HEADERS)
            budget.used += nbytes
            self.used += nbytes

    def _free(self, nbytes: int) -> None:
        with self._budget.condition:
            self._budget.used -= nbytes
            self.used -= nbytes
            self._budget.condition.notify_all()
