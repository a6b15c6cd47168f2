"""Times whole Python processes in alternating rounds, and measures their peak memory."""

import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks.timing import Row

# A child starts with its parent's peak memory, so a small process stands between this one and the job.
_MEASURE = (
    "import resource, subprocess, sys, time; started = time.perf_counter(); "
    "subprocess.run(sys.argv[1:], check=True); "
    "print(time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


class Finished(NamedTuple):
    """What a process took, and the lines that it printed."""

    seconds: float
    megabytes: float
    printed: list[str]


def run_python(arguments: list[str], folder: str | Path) -> Finished:
    """Run Python in `folder`. It may cache its bytecode, which an installed package always has."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    command = [sys.executable, "-c", _MEASURE, sys.executable, *arguments]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    *printed, last = done.stdout.splitlines()
    seconds, peak = map(float, last.split())
    return Finished(seconds, peak / (2**20 if sys.platform == "darwin" else 2**10), printed)


def compare_processes(
    name: str, rounds: list[tuple[Finished, Finished]], peer: str, target: float | None = None
) -> Row:
    """Return the row for `rounds`, each of which has our process and then the peer's."""
    sides = list(zip(*rounds, strict=True))
    memory = "/".join(f"{max(run.megabytes for run in side):.0f}" for side in sides)
    seconds, peer_seconds = (statistics.median(run.seconds for run in side) for side in sides)
    ratios = [theirs.seconds / ours.seconds for ours, theirs in rounds]
    return Row(f"{name} ({memory} MB)", seconds, peer, peer_seconds, ratios, target)
