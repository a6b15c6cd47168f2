"""Under ``mpiexec -n N python -m veles_lite``, one process prints and writes, and all end together."""

import json
import os
import pickle
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.cli.test_download import CONTENTS, server  # noqa: F401
from tests.distributed.launching import PROJECT, launch
from veles_lite import datasets
from veles_lite.cli import main

WORKFLOW = Path(__file__).with_name("troubled.py")
#: A launch that lasts this long after a failure counts as hanging. It leaves time for a busy machine.
DEADLINE_SECONDS = 90
RUN = "import runpy; runpy.run_module('veles_lite', run_name='__main__')"


def train(ranks, folder, *arguments, **variables):
    return launch(ranks, "-m", "veles_lite", WORKFLOW, "-a", "numpy", *arguments, folder=folder, **variables)


def train_with_trouble(ranks, folder, trouble, *arguments):
    """Run a launch in which rank 1 makes `trouble`, check that all processes end, and return the result."""
    done = train(ranks, folder, f"root.troubled.trouble={trouble!r}", "--out", "run", *arguments)
    assert time.time() - float((folder / "troubled_at").read_text()) < DEADLINE_SECONDS
    pids = list(folder.glob("*.pid"))
    assert len(pids) == ranks
    deadline = time.time() + DEADLINE_SECONDS
    while any(is_running(file.stem) for file in pids):
        assert time.time() < deadline
        time.sleep(0.05)
    return done


def is_running(pid):
    try:
        return Path("/proc", pid, "stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.fixture
def single_process_losses(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("alone"))
    assert main([str(WORKFLOW), "-a", "numpy", "--out", "run", "-v", "error"]) == 0
    return losses_in(Path("run"))


def losses_in(folder):
    results = json.loads((folder / "results.json").read_text())
    losses = [epoch[f"{part}_loss"] for epoch in results["epochs"] for part in ("train", "validation")]
    return [*losses, results["test_loss"]]


def test_a_killed_run_resumes_with_more_processes_and_only_rank_0_prints(tmp_path, single_process_losses):
    assert train_with_trouble(2, tmp_path, "kill").returncode != 0
    done = train(3, tmp_path, "root.troubled.trouble=None", "-w", "run")
    assert done.returncode == 0, done.stderr
    assert losses_in(tmp_path / "run") == pytest.approx(single_process_losses, rel=1e-8)
    for line in (
        "A word from",
        "Device:",
        "MPI: 3 processes",
        "2 of its epochs",
        "Epoch 4/4",
        "Test accuracy",
    ):
        assert (done.stdout + done.stderr).count(line) == 1, line
    assert [path.name for path in tmp_path.iterdir() if path.is_dir()] == ["run"]


def test_a_signal_to_one_saves_the_run_and_it_resumes_alone(tmp_path, single_process_losses, monkeypatch):
    done = train_with_trouble(3, tmp_path, "terminate")
    assert done.returncode == 143 and done.stderr.count("Resume with:\n  mpiexec -n 3") == 1, done.stderr
    monkeypatch.chdir(tmp_path)
    assert main([str(WORKFLOW), "root.troubled.trouble=None", "-a", "numpy", "-w", "run"]) == 0
    assert losses_in(tmp_path / "run") == pytest.approx(single_process_losses, rel=1e-8)


def test_a_crash_ends_all_even_one_that_hangs(tmp_path):
    done = train_with_trouble(3, tmp_path, "raise", "root.troubled.hang=True")
    assert done.returncode == 1 and done.stderr.count("Traceback") == 1, done.stderr
    assert "ZeroDivisionError" in done.stderr and "process of rank 1" in done.stderr


@pytest.mark.parametrize(
    ("trouble", "message"),
    [("refuse", "This host lacks something"), ("stop", "rank 0 and 1 are out of step")],
)
def test_one_process_s_mistake_is_told_once(tmp_path, trouble, message):
    done = train_with_trouble(2, tmp_path, trouble)
    assert done.returncode == 2 and done.stderr.count("error: ") == 1, done.stderr
    assert message in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere.py"], "nowhere.py"),
        ([WORKFLOW, "--epoch", "2"], "--epochs"),
        ([WORKFLOW, "--optimize", "2"], "VELES_LITE_MPI=0"),
        ([WORKFLOW, "-a", "numpy", "root.troubled.rate=1e308"], "The loss turned"),
    ],
)
def test_a_mistake_of_all_is_told_once(tmp_path, arguments, message):
    done = launch(2, "-m", "veles_lite", *arguments, folder=tmp_path)
    assert done.returncode == 2 and done.stderr.count("error: ") == 1, done.stderr
    assert message in done.stderr and "Traceback" not in done.stderr and "rank" not in done.stderr


def test_a_host_downloads_once(tmp_path, server):  # noqa: F811
    stand_in = (
        f"import pickle, veles_lite.datasets as d; d.MNIST = pickle.loads({pickle.dumps(datasets.MNIST)!r})"
    )
    arguments = ("mnist", "--download", "-a", "numpy", "--dry-run", "exec")
    done = launch(2, "-c", f"{stand_in}; {RUN}", *arguments, folder=tmp_path)
    assert done.returncode == 0 and "36 training" in done.stderr, done.stderr
    assert len(server.requests) == len(CONTENTS)


def test_without_the_extra_the_install_command_is_told_once_and_nothing_runs(tmp_path):
    done = launch(2, "-c", f"import sys; sys.modules['mpi4py'] = None; {RUN}", WORKFLOW, folder=tmp_path)
    assert done.returncode == 2 and done.stderr.count(f'pip install "{PROJECT}[mpi]"') == 1, done.stderr
    assert not list(tmp_path.iterdir())


def test_a_launcher_of_another_mpi_is_refused(tmp_path):
    variables = {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_RANK": "0"}
    command = [sys.executable, "-m", "veles_lite", WORKFLOW]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 2 and "2 processes were launched" in done.stderr, done.stderr


def test_a_plain_run_loads_no_mpi(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for module in ("mpi4py", "mpi4py.MPI", "threadpoolctl"):
        monkeypatch.setitem(sys.modules, module, None)  # Importing it would raise.
    assert main([str(WORKFLOW), "-a", "numpy", "--epochs", "1"]) == 0
    assert not any("mpi4py" in name for name, module in sys.modules.items() if module)
