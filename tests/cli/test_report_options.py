import json
import shlex
import sys
from pathlib import Path

import pytest

from tests.seeing.helpers import page_in


def test_a_run_leaves_a_report_whose_command_repeats_it(tiny, cli):
    results = tiny("root.tiny.title='a b'", "-r", 5, "--epochs", 1, "--out", "one").results
    page = page_in(Path("one"))
    assert f"{results['test_accuracy']:.2%}Test accuracy" in page.text and "'a b'" in page["repeat"].text
    program, *words = shlex.split(page["repeat"].all("pre")[0].text)
    assert program == "veles-lite" and cli(*words).results["weights_sha256"] == results["weights_sha256"]


def test_the_reports_command_starts_from_the_same_weights(tiny, cli):
    assert tiny("--epochs", 1, "--out", "first").code == 0
    results = tiny("--start-from", "first", "--epochs", 1, "--out", "second").results
    _, *words = shlex.split(page_in(Path("second"))["repeat"].all("pre")[0].text)
    assert cli(*words).results["weights_sha256"] == results["weights_sha256"]


def test_a_resumed_run_goes_on_with_its_files(tiny):
    assert tiny("--out", "run", "--tensorboard").code == 0
    results = tiny("-w", "run", "--epochs", 3).results
    lines = Path("run/metrics.jsonl").read_text().splitlines()
    assert [json.loads(line) for line in lines] == [e | {"format_version": 1} for e in results["epochs"]]
    assert len(lines) == 3 and len(list(Path("run/tensorboard").iterdir())) == 1
    assert tiny("-w", "run", "--test", "--out", "scored").code == 0
    assert "20 samples of the test set" in page_in(Path("scored"))["mistakes"].text


def test_the_graph_is_drawn_without_training(tiny):
    assert tiny("--workflow-graph", "graph.dot", "--dry-run", "init").code == 0
    assert "conv_relu_1" in Path("graph.dot").read_text(encoding="utf-8") and not Path("runs").exists()
    assert "must end in .dot" in tiny("--workflow-graph", "tiny.py").refusal()


@pytest.mark.parametrize(("backend", "clock"), [("numpy", "Host ms"), ("ocl", "Device ms")])
def test_profile(cli, backend, clock):
    outcome = cli("tiny.py", "-a", backend, "--profile", "--out", "run")
    assert outcome.code == 0 and clock in outcome.out and "gd_conv_relu_1" in outcome.out
    assert len(json.loads(Path("run/trace.json").read_text())["traceEvents"]) > 100


@pytest.mark.parametrize(
    ("words", "module", "extra"),
    [(["--tensorboard"], "tensorboardX", "tensorboard"), (["--optimize", 1], "optuna", "search")],
)
def test_a_missing_extra_gives_the_install_command(tiny, monkeypatch, words, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    message = tiny(*words).refusal()
    assert 'pip install "' in message and f'[{extra}]"' in message and not Path("runs").exists()
