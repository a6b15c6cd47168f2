"""No output replaces an input or a snapshot, and nothing is written to a run's folder without its lock."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.snapshots.support import new_run, trained
from tests.support import device_for
from veles_lite.report import Reporter
from veles_lite.snapshots import SnapshotError, Snapshotter

RUN = "tiny.py -a numpy"
SEARCH = f"{RUN} space.py --optimize 1"


def contents(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture
def run_and_inputs(cli, tiny):
    """A finished run, and inputs of every kind."""
    assert tiny("--out", "run", "--epochs", 1).code == 0
    for number in range(12):
        Path(f"photos/{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.full((6, 6), number, np.uint8)).save(f"photos/{number % 2}/{number}.png")
    assert cli("pack", "photos", "pack").code == 0
    np.save("samples.npy", np.zeros((2, 6, 6), np.uint8))
    Path("table.txt").write_text("1,a\n2,b\n")
    Path("settings").write_text("root.tiny.epochs = 1")
    Path("helper.py").write_text("# A workflow file may import this.")
    Path("space.py").write_text("from veles_lite.search import Choice\nroot.tiny.epochs = Choice(1, 2)")
    Path("search").mkdir()
    Path("search/best.py").write_text("root.tiny.title = 'mine'")
    for name in ("snapshot.onnx", "snapshot.json", "snapshot.dot"):
        Path(name).write_bytes(Path("run/best.safetensors").read_bytes())
    Path("link.json").symlink_to("my_data.npz")
    os.link("my_data.npz", "twin.json")
    Path("out").mkdir()
    Path("out/results.json").symlink_to("../my_data.npz")


def test_no_output_overwrites_an_input_or_a_runs_file(cli, run_and_inputs):
    before = contents()
    protected = ["my_data.npz", "link.json", "twin.json", "photos/../tiny.py", "helper.py", "snapshot.json"]
    protected += [
        f"run/{name}" for name in ("best.safetensors", "last.safetensors", "run.json", "metrics.jsonl")
    ]
    for command in (
        *(f"{RUN} --result-file {path}" for path in protected),
        f"{RUN} settings --result-file settings",
        f"{RUN} -w run --result-file run/best.safetensors",
        f"{RUN} --out new --result-file new/best.safetensors",
        f"{RUN} --data table.txt --result-file table.txt",
        f"{RUN} --data photos --result-file photos/0/0.png",
        f"{RUN} --data pack --result-file pack/pack.json",
        f"{RUN} --data photos --workflow-graph photos/1/1.png",
        f"{RUN} --workflow-graph snapshot.dot",
        f"{RUN} --out out",
        f"{SEARCH} --result-file twin.json",
        f"{SEARCH} --out new --result-file new/study.db",
        f"{SEARCH} --storage my_data.npz",
        f"{RUN} space.py search/best.py --optimize 1 --out search",
        "export snapshot.onnx snapshot.onnx",
        "predict run samples.npy -o samples.npy",
        "predict snapshot.json samples.npy -o snapshot.json",
        "predict run samples.npy -o link.json",
    ):
        assert "would overwrite" in cli(*command.split()).refusal(), command
        assert contents() == before, command
    for command in (
        "new tiny",
        "pack photos photos",
        "pack photos run",
        "pack pack pack",
        f"{RUN} --out run",
    ):
        assert cli(*command.split()).refusal() and contents() == before, command


def test_earlier_outputs_are_replaced(cli, run_and_inputs):
    for command, output in (
        (f"{RUN} --data photos --result-file", "photos/results.json"),
        (f"{RUN} --data photos --dry-run exec --workflow-graph", "photos/graph.dot"),
        (f"{RUN} -w run --result-file", "run/results.json"),
        (f"{RUN} --result-file", "results.txt"),
        ("predict run photos -a numpy -o", "photos/answers.csv"),
        ("export run", "net.onnx"),
    ):
        Path(output).write_text("earlier")
        assert cli(*command.split(), output).code == 0, command
        assert Path(output).read_bytes() != b"earlier"


def test_runs_that_lie_among_the_data_are_no_data(cli, run_and_inputs):
    for name in ("first", "second"):
        assert cli(*RUN.split(), "--data", "photos", "--out", f"photos/runs/{name}").code == 0


def test_a_run_writes_nothing_into_a_folder_that_a_suspended_run_has_locked(tiny):
    command = [sys.executable, "-m", "veles_lite", *f"{RUN} --epochs 90 --out run -v error".split()]
    with subprocess.Popen(command) as live:
        try:
            while not Path("run/best.safetensors").exists():
                assert live.poll() is None
                time.sleep(0.005)
            live.send_signal(signal.SIGSTOP)
            os.waitpid(live.pid, os.WUNTRACED)
            before = contents()
            for options in ([], ["--epochs", 1], ["--profile"], ["--test", "--out", "run"]):
                assert "Another run is writing" in tiny("-w", "run", *options).refusal()
                assert contents() == before
        finally:
            live.send_signal(signal.SIGCONT)
    lines = Path("run/metrics.jsonl").read_text().splitlines()
    assert live.returncode == 0 and [json.loads(line)["epoch"] for line in lines] == list(range(1, 91))


def test_in_python_too_the_folder_is_taken_before_any_unit_writes(tmp_path):
    def reported():
        workflow = new_run(epochs=1)
        Reporter(workflow, folder=tmp_path)
        Snapshotter(workflow, folder=tmp_path)
        return workflow

    trained(reported())
    before, second = contents(tmp_path), reported()
    second.initialize(device=device_for("numpy"))
    with pytest.raises(SnapshotError, match="another run"):
        second.run()
    assert contents(tmp_path) == before
