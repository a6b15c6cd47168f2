"""Compiles kernels on several cores before their first launch, for the PoCL that pip installs.

PoCL generates a kernel's machine code at its first launch, one kernel at a time in a process, and that is
most of a first run's wait. So child processes run ``codegen.py``, which puts the code into PoCL's cache. They
only save time: whatever they fail to do, PoCL does at the launch.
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
from typing import Any

from veles_lite.error import ConfigError
from veles_lite.opencl import codegen
from veles_lite.opencl.new_processors import is_pip_pocl

_SETTING = "VELES_LITE_COMPILE_PROCESSES"
#: One thread builds the programs, and it cannot feed more processes than this.
_MAX_PROCESSES = 4
#: Fewer waiting kernels than this do not repay the start of a process.
_MIN_BACKLOG = 3
#: A process ends after this time without a job, which frees its memory.
_IDLE_SECONDS = 2


def process_count(device: Any) -> int:
    """Return how many processes may compile for a ``pyopencl.Device``."""
    setting = os.environ.get(_SETTING)
    if setting and not setting.isdecimal():
        raise ConfigError(f"{_SETTING} is a whole number of at least 0, not {setting!r}.")
    if not is_pip_pocl(device.platform) or codegen.library() is None:
        return 0
    cores = min(device.max_compute_units, len(os.sched_getaffinity(0)), _MAX_PROCESSES)
    return int(setting) if setting else cores if cores > 1 else 0


class Precompiler:
    """Hands kernels that PoCL's cache lacks to at most `limit` processes, which run only while needed."""

    def __init__(self, device_name: str, limit: int) -> None:
        self._device_name, self._limit = device_name, limit
        #: This guards all that follows, and is notified of each change.
        self._changed = threading.Condition()
        #: The jobs that no process has taken yet, and the jobs that are being done, by their binaries.
        self._waiting: OrderedDict[str, codegen.Job] = OrderedDict()
        self._running: set[str] = set()
        #: The number of threads that are ready to take jobs. Each has a process.
        self._feeders = 0

    def add(self, program: Any, source: str, kernel: str, group_size: tuple[int, ...]) -> None:
        """Have a kernel of the ``pyopencl.Program`` compiled soon, unless it is already."""
        import pyopencl as cl

        binary = codegen.binary_of(program, kernel, group_size)
        with self._changed:
            if binary in self._waiting or binary in self._running or os.access(binary, os.F_OK):
                return
            if kernel not in program.kernel_names.split(";"):
                return
            options = program.get_build_info(program.devices[0], cl.program_build_info.OPTIONS)
            options = options.partition(" -I")[0]  # PyOpenCL will add its include path again.
            self._waiting[binary] = codegen.Job(source, options, kernel, group_size, binary)
            self._changed.notify_all()
            backlog = len(self._waiting) + len(self._running)
            while backlog >= _MIN_BACKLOG and self._feeders < min(backlog, self._limit):
                try:
                    threading.Thread(target=self._feed, name="veles_lite precompiler", daemon=True).start()
                except RuntimeError:  # The system allows no more threads, or Python is shutting down.
                    break
                self._feeders += 1

    def wait_for(self, program: Any, kernel: str, group_size: tuple[int, ...]) -> None:
        """Wait until the kernel is compiled, or else leave it to the launch that is about to follow."""
        binary = codegen.binary_of(program, kernel, group_size)
        with self._changed:
            if binary in self._waiting:
                self._waiting.move_to_end(binary, last=False)
            while binary in self._running or (binary in self._waiting and self._feeders):
                self._changed.wait()
            self._waiting.pop(binary, None)

    def _feed(self) -> None:
        """Start a process, and give it jobs until none is left or it fails."""
        job = None
        try:
            with contextlib.suppress(OSError), _process(self._device_name) as process:
                while job := self._next_job(job):
                    process.stdin.write(json.dumps(job) + "\n")
                    process.stdin.flush()
                    if not process.stdout.readline():
                        break
                else:
                    return
            self._limit = 0  # The next process would fail too.
        finally:
            with self._changed:
                if job is not None:
                    self._running.remove(job.binary)
                self._feeders -= 1
                self._changed.notify_all()

    def _next_job(self, done: codegen.Job | None) -> codegen.Job | None:
        with self._changed:
            if done is not None:
                self._running.remove(done.binary)
                self._changed.notify_all()
            if not self._changed.wait_for(lambda: self._waiting, _IDLE_SECONDS):
                return None
            binary, job = self._waiting.popitem(last=False)
            self._running.add(binary)
            return job


@contextlib.contextmanager
def _process(device_name: str) -> Iterator[Any]:
    """Run ``codegen.py`` until the block or Python ends. If Python is killed, its input ends, and so does it."""
    with subprocess.Popen(
        [sys.executable, "-P", codegen.__file__, device_name],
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
