"""Times rivals in alternating rounds of one run, since a shared machine's speed drifts between runs.

A benchmark module exposes ``rows(device)``, which yields a `Row` for each piece of work, made by `compare`.
"""

import dataclasses
import statistics
import time
from collections.abc import Callable, Mapping

_SETTLE_SECONDS = 0.05  # This pause lets the last library's threads stop spinning.


@dataclasses.dataclass
class Work:
    """`step` does, or queues, one repetition; `wait` returns once all are done."""

    step: Callable[[], object]
    wait: Callable[[], object] = lambda: None
    #: This runs before each repetition, and is not timed.
    prepare: Callable[[], object] | None = None

    def seconds(self, repeats: int) -> float:
        """Return the mean time of a repetition."""
        if self.prepare is None:
            return self._seconds_in_a_row(repeats)
        total = 0.0
        for _ in range(repeats):
            self.prepare()
            total += self._seconds_in_a_row(1)
        return total / repeats

    def _seconds_in_a_row(self, repeats: int) -> float:
        started = time.perf_counter()
        for _ in range(repeats):
            self.step()
        self.wait()
        return (time.perf_counter() - started) / repeats


@dataclasses.dataclass
class Row:
    """Our time against the fastest peer's. `ratios` are the peer's time over ours, round by round."""

    name: str
    seconds: float
    peer: str
    peer_seconds: float
    ratios: list[float]
    target: float | None = None
    flops: float = 0
    bytes_moved: float = 0
    #: For work bound by memory: the time of a plain copy of as many bytes, over ours.
    share_of_copy: float | None = None
    #: What else was measured, for a line of its own.
    note: str = ""

    @property
    def ratio(self) -> float:
        return statistics.median(self.ratios)


def time_rounds(
    works: Mapping[str, Work], rounds: int = 7, round_seconds: float = 0.15
) -> dict[str, list[float]]:
    """Return, for each work, the seconds per repetition in each round."""
    repeats = {}
    for name, work in works.items():
        work.seconds(2)
        repeats[name] = max(2, round(round_seconds / work.seconds(2)))
    times: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(rounds):
        for name, work in works.items():
            time.sleep(_SETTLE_SECONDS)
            work.seconds(max(1, repeats[name] // 8))
            times[name].append(work.seconds(repeats[name]))
    return times


def compare(
    name: str,
    ours: Work,
    peers: Mapping[str, Work],
    *,
    target: float | None = None,
    flops: float = 0,
    bytes_moved: float = 0,
    copy: Work | None = None,
    rounds: int = 7,
    round_seconds: float = 0.15,
) -> Row:
    """Time all sides. The caller has checked that they compute the same numbers."""
    times = time_rounds({"": ours, **peers, **({"copy": copy} if copy else {})}, rounds, round_seconds)
    medians = {side: statistics.median(seconds) for side, seconds in times.items()}
    best = min(peers, key=medians.__getitem__)
    ratios = [theirs / mine for theirs, mine in zip(times[best], times[""], strict=True)]
    share = medians["copy"] / medians[""] if copy else None
    return Row(name, medians[""], best, medians[best], ratios, target, flops, bytes_moved, share)
