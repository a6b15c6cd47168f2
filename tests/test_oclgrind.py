"""Runs the tests marked ``kernels`` on Oclgrind, a simulator that reports races and stray accesses."""

import collections
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gpu.programs import kernel_definitions
from tests.support import needs_program

PROJECT = Path(__file__).resolve().parents[1]
#: Oclgrind reports on stderr and leaves the exit code alone. A report names its kernel on a line of its own.
REPORT = re.compile(r"^\tKernel: .*|^OCLGRIND FATAL ERROR.*|^Oclgrind - OpenCL runtime error.*", re.MULTILINE)

FAULTY_TEST = """
import numpy as np
from zope.interface import implementer

from veles_lite.accelerated_units import AcceleratedUnit, IOpenCLUnit
from veles_lite.backends import OpenCLDevice

@implementer(IOpenCLUnit)
class Faulty(AcceleratedUnit):
    def ocl_init(self):
        self.build_program(sources=["faulty_kernels"])

    def ocl_run(self):
        self.get_kernel({name!r}).over([4], [1])(self.allocate("values", [4], np.int32))

def test_launch():
    unit = Faulty(None)
    unit.initialize(device=OpenCLDevice())
    unit.run()
    unit.device.sync()
"""


@pytest.fixture(scope="module")
def simulate(tmp_path_factory):
    """Return a function that runs pytest under Oclgrind, and returns the process and its launches."""
    needs_program("oclgrind")

    def run(*arguments):
        log = tmp_path_factory.mktemp("oclgrind") / "launches.json"
        command = ["oclgrind", "--data-races", "--max-errors", "20"]
        command += [sys.executable, "-m", "pytest", "-q", "--capture=no", "-p", "no:cacheprovider"]
        command += ["-p", "tests.launch_log", f"--launch-log={log}"]
        done = subprocess.run(
            [*command, *arguments],
            cwd=PROJECT,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=3600,
        )
        assert log.exists(), f"Exit code {done.returncode}\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}"
        launches = json.loads(log.read_text())
        assert {device for *_, device in launches} == {"Oclgrind Simulator"}, done.stdout[-3000:]
        return done, launches

    return run


@pytest.fixture(scope="module")
def marked_tests(simulate):
    return simulate("-m", "kernels", "--tb=short")


def test_no_kernel_races_or_strays(marked_tests):
    done, _ = marked_tests
    assert not set(REPORT.findall(done.stderr)), done.stderr[:6000]


def test_the_simulated_results_are_right(marked_tests):
    done, _ = marked_tests
    assert done.returncode == 0, done.stdout[-6000:]


def test_every_kernel_was_simulated(marked_tests):
    _, launches = marked_tests
    profiles = collections.Counter((file, name) for file, name, _, _ in launches)
    definitions = collections.Counter(each for each in kernel_definitions() if each[0] != "probe.cl")
    assert ("pooling.cl", "max_pooling") in definitions
    # A kernel that a file defines twice has a body for each profile.
    missed = sorted(kernel for kernel, count in definitions.items() if profiles[kernel] < min(count, 2))
    assert not missed, f"No test marked 'kernels' launches {missed}"


@pytest.mark.parametrize(
    ("name", "complaint"), [("racy", "data race"), ("out_of_bounds", "Invalid write"), ("sound", None)]
)
def test_the_check_can_fail(simulate, tmp_path, name, complaint):
    shutil.copy(Path(__file__).with_name("faulty_kernels.cl"), tmp_path)
    (tmp_path / "test_faulty.py").write_text(FAULTY_TEST.format(name=name))
    done, _ = simulate(str(tmp_path / "test_faulty.py"), f"--rootdir={tmp_path}")
    assert done.returncode == 0, done.stdout
    assert set(REPORT.findall(done.stderr)) == ({f"\tKernel: {name}"} if complaint else set())
    assert complaint is None or complaint in done.stderr
