"""Compiles kernels on several cores before their first launch, for the PoCL that pip installs.

PoCL generates a kernel's machine code at its first launch, one kernel at a time in a process, and that is
most of a first run's wait. So child processes run ``precompiler_process.py``, which puts the code into PoCL's
cache. They only save time: whatever they fail to do, PoCL does at the launch.
"""

import atexit
import contextlib
import json
import os
import subprocess
import sys
import threading
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from veles_lite.error import ConfigError
from veles_lite.opencl import pinning, pocl_cache

_SETTING = "VELES_LITE_COMPILE_PROCESSES"
#: One thread builds the programs, and it cannot keep more processes busy than this.
_MAX_PROCESSES = 4
#: Fewer kernels than this do not repay the start of a process.
_MIN_BACKLOG = 3
#: A process is ended after this time without a job, which frees its memory.
_IDLE_SECONDS = 2


class Job(NamedTuple):
    """A kernel of the program in the file `bitcode`, for one size of work-group."""

    bitcode: str
    kernel: str
    group_size: tuple[int, ...]

    @property
    def is_done(self) -> bool:
        return os.access(pocl_cache.code_file(*self), os.R_OK)


class Precompiler:
    """Hands the kernels that PoCL's cache lacks to child processes, which run only while they are needed."""

    def __init__(self, device: Any) -> None:
        self._device_name, self._limit = device.name, _process_limit(device)
        self._clear()
        os.register_at_fork(after_in_child=self._clear)  # A forked process has none of the threads.

    def _clear(self) -> None:
        #: This guards the attributes below, and is notified of each change.
        self._changed = threading.Condition()
        #: The jobs that no process has taken yet, in the order in which they will be taken.
        self._waiting: OrderedDict[Job, None] = OrderedDict()
        #: Each process has a number below `_limit` and a thread that feeds it. This has its job, if any.
        self._running: dict[int, Job | None] = {}

    def add(self, job: Job) -> None:
        """Have the job done soon, unless it is done already."""
        with self._changed:
            if not self._limit or job in self._waiting or job in self._running.values() or job.is_done:
                return
            self._waiting[job] = None
            self._changed.notify_all()
            if len(self._waiting) + len(self._running) < _MIN_BACKLOG:
                return
            idle_numbers = [number for number in range(self._limit) if number not in self._running]
            for number in idle_numbers[: len(self._waiting)]:
                # The system may allow no more threads, or Python may be shutting down.
                with contextlib.suppress(RuntimeError):
                    threading.Thread(
                        None, self._feed, "veles_lite precompiler", [number], daemon=True
                    ).start()
                    self._running[number] = None

    def wait_for(self, job: Job) -> None:
        """Wait until the job is done if a process will do it, and otherwise withdraw it."""
        with self._changed:
            if job in self._waiting:
                self._waiting.move_to_end(job, last=False)
            while job in self._running.values() or (job in self._waiting and self._running):
                self._changed.wait()
            self._waiting.pop(job, None)

    def _feed(self, number: int) -> None:
        """Start a process, and give it jobs until none is left or it fails."""
        try:
            with contextlib.suppress(OSError), _process(self._device_name) as process:
                pinning.pin_one(process.pid, number, self._limit)
                while job := self._next_job(number):
                    print(json.dumps(job), file=process.stdin, flush=True)
                    if not process.stdout.readline():
                        break
                else:
                    return
            self._limit = 0  # The next process would be likely to fail too.
        finally:
            with self._changed:
                del self._running[number]
                self._changed.notify_all()

    def _next_job(self, number: int) -> Job | None:
        with self._changed:
            self._running[number] = None
            self._changed.notify_all()
            if self._changed.wait_for(lambda: self._waiting, _IDLE_SECONDS):
                self._running[number], _ = self._waiting.popitem(last=False)
            return self._running[number]


def _process_limit(device: Any) -> int:
    """Return how many processes may compile for a ``pyopencl.Device``."""
    if setting := os.environ.get(_SETTING):
        if not setting.isdecimal():
            raise ConfigError(f"{_SETTING} is a whole number of at least 0, not {setting!r}.")
        return int(setting)
    cores = min(device.max_compute_units, len(os.sched_getaffinity(0)), _MAX_PROCESSES)
    return cores if cores > 1 else 0


@contextlib.contextmanager
def _process(device_name: str) -> Iterator[Any]:
    """Run the script until the block or Python ends. If Python is killed, the script ends with its input."""
    with subprocess.Popen(
        [sys.executable, "-P", str(Path(__file__).with_name("precompiler_process.py")), device_name],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # NumPy's idle threads would spin.
    ) as process:

        def end() -> None:
            process.kill()
            process.wait()

        atexit.register(end)
        try:
            yield process
        finally:
            end()
            atexit.unregister(end)
