"""Runs Python under the real mpiexec, on this machine."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

PROJECT = Path(__file__).parents[2]
MPIEXEC = shutil.which("mpiexec", path=Path(sys.executable).parent) or "mpiexec"
TIMEOUT = 300


def launch(ranks, *arguments, folder=PROJECT, launcher_prefix=(), process_prefix=(), **variables):
    """Run Python in `ranks` processes, and return the result. A launch that hangs is stopped, and raises.

    `launcher_prefix` is put before the command mpiexec, and `process_prefix` before that of each process.
    """
    launcher = [*launcher_prefix, MPIEXEC, "-n", str(ranks)]
    command = [*launcher, *process_prefix, sys.executable, *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(PROJECT)} | variables
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=folder, env=environment, text=True, **pipes) as process:
        try:
            out, err = process.communicate(timeout=TIMEOUT)
        finally:
            process.terminate()
    return subprocess.CompletedProcess(command, process.returncode, out, err)
