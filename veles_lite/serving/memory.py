"""One memory budget for all open requests. Each step of a request reserves its bytes beforehand."""

from __future__ import annotations

import contextlib
import ctypes
import platform
import threading
from collections.abc import Iterator

from starlette.exceptions import HTTPException

AGAIN_SOON = {"Retry-After": "1"}
_SECONDS_TO_WAIT = 60
#: Work gets this share of the budget, so that small requests and replies find room beside a large one.
_SHARE_FOR_WORK = 0.75
#: This is glibc's number for the setting that limits the number of heaps.
_M_ARENA_MAX = -8


def share_freed_memory() -> None:
    """Have all threads allocate from one heap. Call it before any are started.

    glibc would keep what a thread has freed for that thread, so each would grow to its largest request.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


class Budget:
    """The `total` bytes that all requests may use together. Each request has a `Share` of them."""

    def __init__(self, total: int) -> None:
        self.total, self.max_per_request = total, int(total * _SHARE_FOR_WORK)
        self.change = threading.Condition()
        self.used = 0
        #: The requests that wait for memory. Each can go on once `used` has fallen to its number.
        self.waiting: dict[Share, int] = {}

    @property
    def is_stuck(self) -> bool:
        """Whether all memory in use belongs to requests that wait for more, so that none will free any."""
        held = sum(share.used for share in self.waiting)
        return held == self.used and all(self.used > room for room in self.waiting.values())


class Share:
    """The memory of one request. Needing more than it can ever get is a 413, and more than now a 503."""

    def __init__(self, budget: Budget) -> None:
        self._budget, self.used, self._is_working = budget, 0, False

    def check(self, count: int, what: str) -> None:
        """Refuse the request at once if it could never get `count` more bytes."""
        if (need := self.used + count) > (most := self._budget.max_per_request):
            raise HTTPException(
                413,
                f"{what} would take about {need >> 20:,} MiB of memory, and a request may take "
                f"{most >> 20:,}. Send less at a time, or start the server with a larger --max-memory-mb.",
            )

    def hold(self, count: int, what: str, may_wait: bool = True) -> None:
        """Reserve `count` bytes until the request ends. The event loop's thread must not wait for them."""
        self._take(count, what, self._budget.total, may_wait)

    def begin_work(self, count: int, what: str) -> None:
        """Reserve `count` bytes until the request ends, and leave room for the steps of other requests."""
        # Work that has begun goes first, since its end frees memory.
        self._take(
            count, what, self._budget.total if self._is_working else self._budget.max_per_request, True
        )
        self._is_working = True

    @contextlib.contextmanager
    def working(self, count: int, what: str) -> Iterator[None]:
        """Reserve `count` bytes for the block, and wait for other requests to free them if need be."""
        was_working = self._is_working
        self.begin_work(count, what)
        try:
            yield
        finally:
            self._is_working = was_working
            self._free(count)

    def close(self) -> None:
        """Free all that the request has reserved."""
        self._free(self.used)

    def _take(self, count: int, what: str, limit: int, may_wait: bool) -> None:
        self.check(count, what)
        budget, room = self._budget, limit - count
        with budget.change:
            budget.waiting[self] = room
            budget.change.wait_for(
                lambda: budget.used <= room or budget.is_stuck, _SECONDS_TO_WAIT if may_wait else 0
            )
            del budget.waiting[self]
            if budget.used > room:
                raise HTTPException(503, "Other requests take all the memory. Try again.", AGAIN_SOON)
            budget.used += count
            self.used += count

    def _free(self, count: int) -> None:
        with self._budget.change:
            self._budget.used -= count
            self.used -= count
            self._budget.change.notify_all()
