import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from threadpoolctl import threadpool_limits

SPACE = """
from veles_lite.search import Choice, Range

rate = Range(0.05, 0.001, 0.5)
root.tiny.layers[0]["<-"]["learning_rate"] = root.tiny.layers[2]["<-"]["learning_rate"] = rate
root.tiny.layers[1]["type"] = Choice("max_pooling", "avg_pooling")
root.tiny.layers[0]["->"]["n_kernels"] = Range(4, 2, 6)
"""
POOR_MNIST = """
from veles_lite.search import Range

root.mnist.layers = [{"type": "all2all_relu", "output_sample_shape": Range(4, 4, 64)}, {"type": "softmax"}]
root.mnist.gd.learning_rate = Range(0.0001, 0.0001, 1.0)
"""


def start(*words):
    command = [sys.executable, "-m", "veles_lite", "-a", "numpy", *map(str, words)]
    return subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # Spinning threads would starve the other worker.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # Background jobs ignore it.
    )


def summary(outcome):
    assert outcome.code == 0, outcome.err
    return json.loads(Path("summary.json").read_text())


@pytest.fixture
def space(cli):
    Path("space.py").write_text(SPACE)
    return "space.py"


def test_without_a_search_the_defaults_are_used(tiny, space):
    assert tiny(space).results["weights_sha256"] == tiny().results["weights_sha256"]


def test_the_best_config_stands_alone(tiny, cli, space):
    words = ["root.tiny.epochs=1", "root.tiny.layers[1][type]='avg_pooling'", "-r", 3, "--optimize", 4]
    outcome = tiny(space, *words, "--result-file", "summary.json")
    found = summary(outcome)
    assert [len(trial["parameters"]) for trial in found["trials"]] == [2] * 4 and "Test" not in outcome.out
    Path(space).unlink()
    program, *words = shlex.split(outcome.err.splitlines()[-1])
    (epoch,) = cli(*words).results["epochs"]
    assert program == "veles-lite" and epoch["validation_accuracy"] == pytest.approx(
        found["validation_accuracy"]
    )
    rate = found["trials"][found["best_trial"]]["parameters"]["root.tiny.layers[0]['<-']['learning_rate']"]
    assert Path(found["config"]).read_text().count(f"['learning_rate'] = {rate!r}\n") == 2


def test_a_choice_between_objects_is_written_by_its_index(tiny, cli):
    Path("odd.py").write_text("from veles_lite.search import Choice\nroot.tiny.extra = Choice(abs, max)")
    command = tiny("odd.py", "--optimize", 1, "--out", "search").err.splitlines()[-1]
    assert "root.tiny.extra = root.tiny.extra.values[0]" in Path("search/best.py").read_text()
    assert "built-in function abs" in cli(*shlex.split(command)[1:], "--dump-config").out


def test_mistakes(tiny, space):
    assert "nothing to search" in tiny("--optimize", 2).refusal()
    assert "add --optimize" in tiny("--storage", "sqlite:///study.db").refusal()
    assert "--profile is for a single run" in tiny(space, "--optimize", 2, "--profile").refusal()
    text = Path("tiny.py").read_text().replace(": 16}", ": Range(16, 8, 32)}")
    Path("tiny.py").write_text(f"from veles_lite.search import Range\n{text}")
    assert "not in root" in tiny(space, "--optimize", 2, "--out", "search").refusal()
    assert tiny().code == 0


def test_a_search_on_mnist_survives_ctrl_c_is_shared_and_beats_a_poor_default(cli):
    Path("poor.py").write_text(POOR_MNIST)
    words = ["mnist", "poor.py", "--epochs", 1, "--optimize", 10]
    with start(*words) as first:
        assert any(line.startswith("Trial 1 ") for line in first.stderr)
        first.send_signal(signal.SIGINT)
        stderr = first.stderr.read()
    assert first.returncode == 130 and "The same command goes on" in stderr and "Traceback" not in stderr
    assert Path("runs/mnist-search/best.py").is_file()
    with start(*words) as second, threadpool_limits(1):
        assert any("of its 10 trials" in line for line in second.stderr)
        own = cli(*words, "-a", "numpy")
        stderr = second.stderr.read()
    assert second.returncode == own.code == 0 and "Trial " in stderr
    outcome = cli(*words, "-a", "numpy", "--result-file", "summary.json")
    found = summary(outcome)
    assert "Trial " not in outcome.err and len(found["trials"]) in (10, 11)
    assert 1 - found["trials"][0]["value"] < 0.5 and found["validation_accuracy"] > 0.85
