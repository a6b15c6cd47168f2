import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from veles_lite import __version__
from veles_lite.cli import command_names, progress, terminal

HAND_WIRED = """
from veles_lite.accelerated_units import AcceleratedWorkflow
from veles_lite.loader import loader_class
from veles_lite.plumbing import Repeater
from veles_lite.znicz.all2all import All2AllSoftmax
from veles_lite.znicz.decision import Decision
from veles_lite.znicz.evaluator import EvaluatorSoftmax
from veles_lite.znicz.gd import GDSoftmax

class ByHand(AcceleratedWorkflow):
    def __init__(self, workflow, **kwargs):
        super().__init__(workflow, **kwargs)
        repeater = Repeater(self).link_from(self.start_point)
        loader = loader_class("file")(self, minibatch_size=16).link_from(repeater)
        layer = All2AllSoftmax(self, output_sample_shape=3).link_from(loader)
        layer.link_attrs(loader, ("input", "minibatch_data"), ("batch_size", "minibatch_size"))
        evaluator = EvaluatorSoftmax(self).link_from(layer).link_attrs(layer, "output", "max_idx")
        evaluator.link_attrs(loader, ("labels", "minibatch_labels"), ("batch_size", "minibatch_size"))
        decision = Decision(self, max_epochs=100).watch(loader, evaluator).link_from(evaluator)
        gd = GDSoftmax(self, learning_rate=0.5).link_from(decision).link_forward(layer)
        gd.link_attrs(evaluator, "err_output").gate_skip = decision.gd_skip
        repeater.link_from(gd).gate_block = decision.complete
        self.end_point.link_from(decision).gate_block = ~decision.complete

def run(load, main):
    load(ByHand)
    main()
"""
NO_NET = """
from veles_lite.workflow import Workflow

class Bare(Workflow):
    def initialize(self, device, greeting, **kwargs):
        print(greeting, device)
        self.end_point.link_from(self.start_point)
        return super().initialize()

def run(load, main):
    workflow, restored = load(Bare)
    main(greeting="hello")
    print("ran", workflow.run_calls, restored)
"""


def test_a_run_shows_its_layers_and_epochs_and_writes_its_results(tiny):
    outcome = tiny("--result-file", "new/results.json", "--epochs", 5)
    results = json.loads(Path("new/results.json").read_text())
    assert results == outcome.results
    assert (results["backend"], results["classes"]) == ("numpy", ["0", "1", "2"])
    assert results["samples"] == {"train": 90, "validation": 10, "test": 20}
    assert [epoch["epoch"] for epoch in results["epochs"]] == [1, 2, 3, 4, 5]
    assert results["test_accuracy"] == 1
    assert outcome.out.startswith("Test accuracy: 100.00% on 20 samples")
    assert "Device: NumPy, because it was asked for." in outcome.err
    assert re.search(r"conv_relu_1 +ConvRELU +6 x 6 x 4 +40\n(?s:.*)Total +151\n", outcome.err)
    last = results["epochs"][-1]
    assert f"Epoch 5/5  train {last['train_accuracy']:.2%} (loss {last['train_loss']:.4f})" in outcome.err
    assert "\x1b" not in outcome.err and "\r" not in outcome.err


def test_the_seed_decides_the_weights(tiny):
    first, again, other = (tiny("-r", seed).results["weights_sha256"] for seed in (1, 1, 2))
    assert first == again != other
    Path("config.py").write_text("from veles_lite import prng\nprng.seed(2)")
    assert tiny("config.py").results["weights_sha256"] == other
    assert tiny("config.py", "-r", 1).results["weights_sha256"] == first


def test_runs_never_share_a_folder(tiny):
    for _ in range(3):
        tiny("-r", 7)
    records = [json.loads(path.read_text()) for path in Path("runs").glob("tiny-*/run.json")]
    assert [(record["seed"], record["config"]["tiny"]["epochs"]) for record in records] == [(7, 2)] * 3
    first = tiny("--out", "mine").results
    refused = tiny("--out", "mine", "-r", 1)
    assert "mine holds another run" in refused.refusal() and "Epoch" not in refused.err
    assert json.loads(Path("mine/results.json").read_text()) == first


@pytest.mark.parametrize(("stage", "initialized"), [("load", False), ("init", False), ("exec", True)])
def test_a_dry_run_stops_early_and_leaves_nothing(tiny, stage, initialized):
    outcome = tiny("--dry-run", stage, "--out", "mine")
    assert outcome.code == 0 and ("Parameters" in outcome.err) == initialized and "Epoch" not in outcome.err
    assert sorted(path.name for path in Path().iterdir()) == ["my_data.npz", "tiny.py"]
    expected_code = 0 if stage == "load" else 2  # A wrong layer type is noticed when the workflow is built.
    assert tiny("--dry-run", stage, "root.tiny.layers[0][type]=nonsense").code == expected_code


def test_data_replaces_the_workflows_own(tiny):
    Path("my_data.npz").rename("elsewhere.npz")
    assert "my_data.npz" in tiny().refusal()
    assert tiny("--data", "elsewhere.npz").results["samples"]["test"] == 20


def test_verbosity_silences_progress_but_not_the_result(tiny):
    outcome = tiny("-v", "warning")
    assert outcome.err == "" and outcome.out.startswith("Test accuracy")
    assert "Traceback" in tiny("-v", "debug", "--data", "missing").err


def test_a_hand_wired_workflow_gets_the_same_options_and_progress(cli):
    Path("by_hand.py").write_text(HAND_WIRED)
    outcome = cli("by_hand.py", "-a", "numpy", "--data", "my_data.npz", "--epochs", 3)
    assert outcome.results["epochs"][-1]["validation_accuracy"] == 1
    assert re.findall(r"Epoch (\d)/3  train", outcome.err) == ["1", "2", "3"]
    assert re.search(r"Total +111\n", outcome.err)


def test_a_workflow_need_not_be_a_net(cli):
    Path("bare.py").write_text(NO_NET)
    assert cli("bare.py", "-a", "numpy").out == "hello NumPy\nran 1 False\n"
    assert "--epochs does not apply" in cli("bare.py", "--epochs", 1).refusal()
    assert "--data does not apply" in cli("bare.py", "--data", "x").refusal()


def test_a_log_gets_plain_progress_lines(tiny, monkeypatch):
    monkeypatch.setattr(terminal, "_SECONDS_PER_LINE", 0)
    assert re.search(r"\nEpoch 1/2   53%  [\d,.]+ samples/s  \d+:\d\d left\n", tiny().err)


def test_only_a_slow_start_on_opencl_says_that_kernels_are_compiling(cli, monkeypatch):
    Path("slow.py").write_text(NO_NET.replace("print(greeting, device)", "import time; time.sleep(0.3)"))
    monkeypatch.setattr(progress, "_SLOW_START_SECONDS", 0.01)
    assert cli("slow.py", "-a", "ocl").err.count("Compiling kernels") == 1
    assert "Compiling" not in cli("slow.py", "-a", "numpy").err
    monkeypatch.setattr(progress, "_SLOW_START_SECONDS", 600)
    assert "Compiling" not in cli("slow.py", "-a", "ocl").err


def test_names_cannot_drive_the_terminal(tiny):
    Path("config.py").write_text(r'root.tiny.layers[0]["name"] = "[bold]\x1b[2J"')
    outcome = tiny("config.py")
    assert r"[bold]\x1b[2J" in outcome.err and "\x1b" not in outcome.err


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_terminal_gets_a_bar_and_ctrl_c_ends_with_130(cli):
    np.savez("long.npz", x_train=np.zeros((200_000, 6, 6), np.uint8), y_train=np.arange(200_000) % 3)
    terminal_end, child_end = os.openpty()
    options = ["-a", "numpy", "--data", "long.npz", "--epochs", "99"]
    command = [sys.executable, "-m", "veles_lite", "tiny.py", *options]
    with subprocess.Popen(
        command,
        stderr=child_end,
        env=os.environ | {"TERM": "xterm", "COLUMNS": "100", "PYTHONIOENCODING": "utf-8"},
        # The child would inherit an ignored SIGINT from a test runner in the background.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        os.close(child_end)
        screen, deadline = b"", time.monotonic() + 300
        while b" left" not in screen and time.monotonic() < deadline:
            screen += os.read(terminal_end, 4096)
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(OSError):
            while chunk := os.read(terminal_end, 4096):
                screen += chunk
    os.close(terminal_end)
    text = screen.decode()
    assert process.returncode == 130 and "Traceback" not in text and "Interrupted." in text
    assert "━" in text and "samples/s" in text and "\x1b[?25h" in text  # The cursor is shown again.


def test_help_version_and_devices(cli):
    assert cli("--version")[:2] == (0, f"veles-lite {__version__}\n")
    assert cli().code == 2
    overview_text = cli("--help").out
    for name in command_names():
        assert f"\n  {name} " in overview_text
        assert cli(name, "--help").out.startswith(f"usage: veles-lite {name}")
    listing = cli("devices")
    assert listing.code == 0 and re.search(r"-d \d:0 .* works\n(?s:.*)The default is .*OpenCL", listing.out)


def test_starting_imports_nothing_slow_and_leaves_no_trace(tmp_path):
    script = """
import sys, threading
from veles_lite.cli import main
assert main(["mnist", "--dry-run", "init", "-v", "error"]) == 0 and threading.active_count() == 1
print(*{"pyopencl", "rich", "matplotlib", "jinja2", "PIL", "torch", "http.client"} & set(sys.modules))
"""
    environment = os.environ | {"VELES_LITE_CACHE": str(tmp_path / "cache")}
    assert (
        subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment).strip() == b""
    )
    assert not list(tmp_path.iterdir())
