"""The gpu profile on a second compiler and runtime: Mesa's rusticl, over its software renderer."""

import os
import subprocess
import sys
from pathlib import Path

from tests.support import lacking

PROJECT = Path(__file__).parents[2]
MESA = {"RUSTICL_ENABLE": "llvmpipe", "LP_CL": "1"}


def python(*options):
    command = [sys.executable, "-m", *options]
    return subprocess.run(
        command, cwd=PROJECT, env=os.environ | MESA, capture_output=True, text=True, timeout=3000
    )


def test_the_kernel_tests_pass():
    if not Path("/etc/OpenCL/vendors/rusticl.icd").exists():
        lacking("mesa-opencl-icd")
    listed = python("veles_lite", "devices").stdout
    assert "rusticl" in listed and "rusticl" not in listed.splitlines()[-1], "It is there, and not preferred."
    spec = next(line.split()[1] for line in listed.splitlines() if "rusticl" in line)
    script = f"from veles_lite.backends import OpenCLDevice; print(OpenCLDevice({spec!r}).profile)"
    assert (
        subprocess.check_output([sys.executable, "-c", script], env=os.environ | MESA, text=True) == "gpu\n"
    )
    options = "-q", "--tb=short", "-p", "no:cacheprovider", "-p", "tests.one_runtime", "--runtime", "rusticl"
    done = python("pytest", *options, "-m", "kernels", "-k", "gpu")
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]
