"""Runs Python under the real mpiexec, on this machine."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

PROJECT = Path(__file__).parents[2]
MPIEXEC = shutil.which("mpiexec", path=Path(sys.executable).parent) or "mpiexec"
TIMEOUT = 300


def launch(ranks, *words, folder=PROJECT, around=(), within=(), **variables):
    """The finished launch. If it hangs, mpiexec is asked to stop its processes, and the test fails.

    `around` is a command that runs mpiexec, and `within` one that runs each process.
    """
    command = [*around, MPIEXEC, "-n", str(ranks), *within, sys.executable, *map(str, words)]
    environment = os.environ | {"PYTHONPATH": str(PROJECT)} | variables
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=folder, env=environment, text=True, **pipes) as process:
        try:
            out, err = process.communicate(timeout=TIMEOUT)
        finally:
            process.terminate()
    return subprocess.CompletedProcess(command, process.returncode, out, err)
