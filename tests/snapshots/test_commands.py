"""Snapshots on the command line, through stops, crashes and full disks."""

import errno
import json
import os
import resource
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from tests.snapshots.support import images, opened, without_times, write_workflow

KILLS = int(os.environ.get("KILLS", "3"))


@pytest.mark.parametrize("workflow", ["listed.py", "wired.py"])
@pytest.mark.parametrize(
    ("step", "number", "code"), [(2, signal.SIGINT, 130), (4, signal.SIGTERM, 143), (7, 2, 130)]
)
def test_the_printed_command_resumes_to_the_same_weights(cli, monkeypatch, workflow, step, number, code):
    options = ("-r", 5, "--epochs", 4)
    expected = without_times(cli(workflow, *options).results)
    with monkeypatch.context() as patch:
        patch.setenv("STOP_AT", str(step))
        patch.setenv("SIGNAL", str(int(number)))
        stopped = cli(workflow, *options, "--out", "my run")
    assert stopped.code == code
    command = shlex.split(stopped.err.partition("Resume with:\n")[2].splitlines()[0])
    assert command[:3] == [sys.executable, "-m", "veles_lite"] and command[-1] == "my run/last.safetensors"
    ended = cli(*("-a" if word == "--backend" else word for word in command[3:]))
    assert without_times(ended.results) == expected and "files are in my run" in ended.err
    if workflow == "listed.py":
        units = json.loads(opened("my run/last.safetensors")[0]["document"])["units"]
        assert units["Counter"]["state"] == {"steps": 16}


@pytest.mark.parametrize("workflow", ["listed.py", "wired.py"])
def test_a_finished_run_stays_as_it_is_or_trains_on(cli, workflow):
    first = without_times(cli(workflow, "--out", "run").results)
    assert without_times(cli(workflow, "-w", "run").results) == first
    longer = cli(workflow, "-w", "run", "--epochs", 5).results
    assert without_times(longer) == without_times(cli(workflow, "--epochs", 5).results)


def test_testing_trains_nothing_and_leaves_the_run_alone(cli):
    expected = cli("listed.py", "--out", "run").results
    files = {file: file.read_bytes() for file in Path("run").iterdir()}
    np.savez("fewer.npz", **images() | {name: images()[name][:9] for name in ("x_train", "y_train")})
    for data in ("data.npz", "fewer.npz"):
        tested = cli("listed.py", "-w", "run/best.safetensors", "--test", "--epochs", 9, "--data", data)
        assert tested.results["test_loss"] == expected["test_loss"] and "Test accuracy" in tested.out
        assert len(tested.results["epochs"]) == expected["best_epoch"]
    assert {file: file.read_bytes() for file in Path("run").iterdir()} == files


def test_a_hand_wired_net_is_tested_as_it_predicts(cli):
    cli("wired.py", "--out", "run")
    np.save("test.npy", images()["x_test"])
    assert (
        cli("predict", "run/last.safetensors", "test.npy", "--workflow", "wired.py", "-o", "p.npy").code == 0
    )
    true = np.load("p.npy")[np.arange(10), np.arange(40, 50) % 3]
    assert cli("wired.py", "-w", "run", "-t").results["test_loss"] == pytest.approx(
        -np.log(true).mean(), 1e-5
    )


def test_a_hand_wired_loop_with_a_tester_resumes_and_tests(cli):
    words = ("mnist_by_hand", "--data", "data.npz")
    cli(*words, "--epochs", 1, "--out", "run")
    expected = without_times(cli(*words, "--epochs", 3).results)
    assert expected["test_loss"] is not None
    for options in (["--epochs", 3], ["--epochs", 3], ["--test"]):
        assert without_times(cli(*words, "-w", "run", *options).results) == expected


def test_an_earlier_snapshot_goes_on_in_a_new_folder(cli):
    cli("listed.py", "--out", "run", "--epochs", 1)
    Path("run/early.safetensors").write_bytes(Path("run/last.safetensors").read_bytes())
    cli("listed.py", "-w", "run", "--out", "run", "--epochs", 3)
    last = Path("run/last.safetensors").read_bytes()
    assert "files are in runs/" in cli("listed.py", "-w", "run/early.safetensors").err
    assert "holds another run" in cli("listed.py", "-w", "run/early.safetensors", "--out", "run").refusal()
    assert "holds another run" in cli("listed.py", "--out", "run").refusal()
    assert Path("run/last.safetensors").read_bytes() == last


def test_mistakes(cli):
    assert "There is no snapshot" in cli("listed.py", "-w", "gone.safetensors").refusal()
    assert "-w FILE" in cli("listed.py", "--test").refusal()
    assert not Path("runs").exists()
    cli("wired.py", "--out", "run")
    assert "seed 0" in cli("wired.py", "-w", "run", "-r", 3).refusal()
    assert "does not fit" in cli("listed.py", "-w", "run").refusal()
    assert "(5, 72) in the snapshot" in cli("wired.py", "root.job.hidden=6", "-w", "run").refusal()


def test_a_changed_setting_is_pointed_out(cli):
    cli("listed.py", "root.job.rate=0.01", "--out", "run", "--epochs", 1)
    changed = cli("listed.py", "root.job.rate=0.05", "-w", "run")
    assert "root.job.rate was 0.01 in the stored run, and is now 0.05" in changed.err


def test_a_workflow_without_a_loop_keeps_its_state_too(cli):
    write_workflow(
        "once.py",
        """
        from veles_lite.units import Unit
        from veles_lite.workflow import Workflow

        class Tally(Unit):
            STATE = ("runs",)
            runs = 0

            def run(self):
                self.runs += 1
                print(self.runs)

        def run(load, main):
            workflow, _ = load(Workflow)
            workflow.end_point.link_from(Tally(workflow).link_from(workflow.start_point))
            main()
        """,
    )
    assert [cli("once.py", option, "run").out for option in ("--out", "-w", "-w")] == ["1\n", "2\n", "3\n"]
    assert "holds no net" in cli("predict", "run", "data.npz").refusal()


def test_a_full_disk_leaves_the_previous_snapshot_whole(cli):
    cli("listed.py", "--out", "run", "--epochs", 1)
    before = Path("run/last.safetensors").read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        failed = cli("listed.py", "-w", "run", "--epochs", 3)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert all(words in failed.refusal() for words in ("File too large", "is whole", "Resume with"))
    assert Path("run/last.safetensors").read_bytes() == before and not list(Path("run").glob(".*"))
    resumed = cli("listed.py", "-w", "run", "--epochs", 3)
    assert without_times(resumed.results) == without_times(cli("listed.py").results)


def test_kills_at_random_moments_cost_nothing(cli, rng, record_property):
    """Each process takes over from the one killed before it. Every other kill waits for a write to begin."""
    command = [sys.executable, "-m", "veles_lite", "listed.py", "-a", "numpy", "--snapshot-interval", "0"]
    last, seen, cut_writes = Path("run/last.safetensors"), None, 0
    for kill in range(KILLS):
        with subprocess.Popen(
            [*command, "--epochs", "100", "-v", "error", "-w" if seen else "--out", "run"]
        ) as run:
            while not last.exists() or last.read_bytes() == seen:
                assert run.poll() is None
                time.sleep(0.005)
            time.sleep(rng.uniform(0, 0.02))
            while kill % 2 and not any(last.parent.glob(".*.partial")):
                assert run.poll() is None
            run.kill()
        seen = last.read_bytes()
        cut_writes += any(last.parent.glob(".*.partial"))
    record_property("cut_writes", cut_writes)
    epochs = len(json.loads(opened(last)[0]["document"])["units"]["decision"]["state"]["history"]) + 2
    expected = without_times(cli("listed.py", "--epochs", epochs).results)
    assert without_times(cli("listed.py", "--epochs", epochs, "-w", "run").results) == expected
    assert not any(last.parent.glob(".*.partial"))


def test_a_folder_that_cannot_be_locked_is_used_with_a_warning(cli, monkeypatch):
    def refuse(*arguments, **keywords):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("filelock.FileLock.acquire", refuse)
    outcome = cli("listed.py", "--out", "run", "--epochs", 1)
    assert len(outcome.results["epochs"]) == 1 and "cannot be locked (No locks available)" in outcome.err
