"""Gives each of a CPU runtime's worker threads a core of its own.

PoCL's workers sleep between kernels, and Linux often wakes two of them on one core and leaves them there,
which halves the speed. PoCL's own switch for this ignores which cores the process is allowed to use.
"""

import contextlib
import os
from pathlib import Path


def thread_ids() -> set[int]:
    """Return the ids of this process's threads, or an empty set where the system does not list them."""
    with contextlib.suppress(OSError):
        return {int(task.name) for task in Path("/proc/self/task").iterdir()}
    return set()


def pin(workers: set[int]) -> None:
    """Pin the threads `workers`, if there is exactly one for each core that the process may use.

    Fewer workers than cores stay unpinned, so that Linux can move them to idle cores.
    """
    for number, worker in enumerate(sorted(workers)):
        pin_one(worker, number, len(workers))
        # A woken worker then does not take the core from the thread that is queueing further kernels.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(worker, os.SCHED_BATCH, os.sched_param(0))


def pin_one(worker: int, number: int, count: int) -> None:
    """Pin a thread or a process as `pin` would, given that it is the worker `number` out of `count`."""
    if "POCL_AFFINITY" not in os.environ and hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        if len(cores) == count:
            with contextlib.suppress(OSError):
                os.sched_setaffinity(worker, {cores[number]})
