"""``make gpu``: its time limits, its results file, and parts that crash or hang."""

import os

import psutil
import pytest

from benchmarks import gpu
from tests.support import device_for


def python(code):
    """Return a command that runs `code` once. The commands of a part are modules for ``python -m``."""
    return "timeit", "--number=1", "--repeat=1", code


@pytest.fixture
def run(monkeypatch, tmp_path):
    def run(parts, *words):
        monkeypatch.setattr(gpu, "parts", lambda batch: parts)
        results = tmp_path / "results.txt"
        return gpu.main(["--out", str(results), *words]), results.read_text()

    return run


def test_the_parts_fit_half_an_hour_and_the_check_comes_first():
    parts = gpu.parts(64)
    minutes = [part.minutes for part in parts.values()]
    assert max(minutes) < 8 and sum(minutes) < 28 and next(iter(parts)) == "check"
    assert "tests/znicz/test_products.py" in parts["tests"].commands[0]


def test_a_part_that_crashes_or_hangs_loses_no_results_and_stops_no_other(run):
    hanging = (
        "import subprocess as s; child = s.Popen(['sleep', '600']); print('child', child.pid); child.wait()"
    )
    parts = {
        "crashes": gpu.Part(1, [python("print(6 * 7); import os; os.abort()"), python("print(7 * 8)")]),
        "hangs": gpu.Part(0.05, [python(hanging), python("print(8 * 9)")]),
        "works": gpu.Part(1, [python("print(9 * 10)")]),
    }
    code, results = run(parts, "--anyway")
    lines = results.splitlines()
    assert code == 1 and [line for line in lines if line.isdigit()] == ["42", "56", "90"]
    assert [line.split()[-1] for line in lines[-3:]] == ["FAILED", "STOPPED", "done"]
    child = int(next(line for line in lines if line.startswith("child")).split()[1])
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


def test_parts_run_alone_add_to_one_file_which_has_each_line_at_once(run, tmp_path):
    reading = f"print(open({str(tmp_path / 'results.txt')!r}).read().splitlines().count(str(6 * 7)))"
    parts = {
        "first": gpu.Part(1, [python("print(6 * 7)"), python(reading)]),
        "second": gpu.Part(1, [python("print(5)")]),
    }
    assert run(parts, "--anyway", "--only", "first")[0] == 0
    _, results = run(parts, "--anyway", "--only", "second")
    assert [line for line in results.splitlines() if line.isdigit()] == ["42", "1", "5"]


def test_it_stops_at_once_without_a_gpu(run, monkeypatch):
    monkeypatch.setattr(gpu, "select_device", lambda backend: device_for("numpy"))
    code, results = run({"check": gpu.Part(1, [python("print(42)")])})
    assert code == 2 and "That is no GPU" in results and "$ python" not in results


@pytest.mark.parametrize(("lists", "named"), [([], "libnvidia-opencl.so.1"), (["nvidia.icd"], None)])
def test_nvidias_driver_is_named_where_nothing_lists_it(lists, named, monkeypatch, tmp_path):
    for name in ("nvidiactl", *lists):
        (tmp_path / name).touch()
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(gpu, "_NVIDIA_CARD", tmp_path / "nvidiactl")
    monkeypatch.setattr(gpu, "_DRIVER_LISTS", tmp_path)
    gpu._name_nvidias_driver(print)
    assert os.environ.get("OCL_ICD_VENDORS") == named
