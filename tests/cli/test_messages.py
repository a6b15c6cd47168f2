"""A run says why it has stopped or cannot start. Names from the data cannot garble what is printed."""

import io
import os
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from veles_lite.cli import main
from veles_lite.cli.terminal import printable
from veles_lite.dummy import DummyUnit
from veles_lite.support.text import table


def edit_tiny(old, new):
    text = Path("tiny.py").read_text()
    assert old in text
    Path("tiny.py").write_text(text.replace(old, new))


def test_early_stopping_is_explained_in_the_run_and_when_it_is_resumed(tiny):
    edit_tiny('"max_epochs"', '"fail_iterations": 3, "max_epochs"')
    edit_tiny('"learning_rate": 0.05', '"learning_rate": 0')
    for options in (["--epochs", 300, "--out", "run"], ["--epochs", 1000, "-w", "run"]):
        outcome = tiny(*options)
        assert (
            "after epoch 5: no epoch since epoch 1 has brought a gain, and fail_iterations is 3"
            in outcome.err
        )
        assert "--epochs" not in outcome.err and outcome.results["stopped_by"] == "fail_iterations"
        assert "fail_iterations is 3" in Path("run/report.html").read_text()
    both = tiny("--epochs", 5, "-w", "run").err
    assert "raise --epochs and give" in both and "a larger fail_iterations" in both


@pytest.mark.parametrize(
    ("own_code", "stopped_by", "words"),
    [
        (
            "pass",
            "max_epochs",
            "after epoch 2: it has reached its limit of epochs, 2. To train on, raise --epochs",
        ),
        ("w.decision.complete <<= True", "stop_condition", "a condition of the workflow's own"),
        ("w.end_point.link_from(w.decision).gate_block = ~w.loader.epoch_ended", "workflow", "ended before"),
    ],
)
def test_every_other_stop_says_why(tiny, own_code, stopped_by, words):
    edit_tiny("    load(", "    w, _ = load(")
    edit_tiny("    main()", f"    {own_code}\n    main()")
    outcome = tiny()
    assert words in outcome.err and outcome.results["stopped_by"] == stopped_by


def test_finetune_without_the_hub_extra_says_so_first(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    outcome = cli("finetune", "--data", "my_data.npz")
    assert "[hub]" in outcome.refusal() and outcome.err.startswith("error: ")


def test_a_failed_download_gives_its_reason(cli, monkeypatch):
    def refuse(repo_id, filename, revision):
        raise OSError("401 Client Error.\n\nThe repository is gated.") from TimeoutError("And a cause.")

    monkeypatch.setitem(sys.modules, "huggingface_hub", DummyUnit(hf_hub_download=refuse))
    write_photos("cat", "dog")
    message = cli("finetune", "--data", "photos", "-a", "numpy", "root.finetune.image_size=8").refusal()
    assert "is gated" in message and "And a cause" in message


@pytest.mark.parametrize("setting", ["title", "extra"])
@pytest.mark.parametrize("text", ["Weight(g)", "mass [kg]", "Driver's age", 'Size (")', "a{1}", "x=(1)"])
def test_a_name_with_brackets_is_text(tiny, setting, text):
    outcome = tiny(f"root.tiny.{setting}={text}", "--dump-config", "--dry-run", "load")
    assert f"{setting!r}: {text!r}" in outcome.out


@pytest.mark.parametrize("text", ["[1, 2", "[id]", "{'a': b}", "'open"])
def test_a_malformed_literal_is_not_taken_for_text(tiny, text):
    assert "must be a Python literal" in tiny(f"root.tiny.extra={text}").refusal()


def write_photos(*classes):
    for number in range(20):
        (folder := Path("photos", classes[number % 2])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.full((6, 6), number, np.uint8)).save(folder / f"{number}.png")


@pytest.mark.parametrize(
    ("command", "remedy"),
    [
        (
            "mine.py --data photos root.mine.reading.image_size=8192",
            "root.mine.reading.image_size (now 8192)",
        ),
        ("predict run photos --batch-size 10000000", "Lower --batch-size"),
        ("predict run photos --batch-size 1000000000", "Lower --batch-size"),
    ],
)
def test_a_lack_of_memory_names_the_setting(cli, tiny, command, remedy):
    write_photos("cat", "dog")
    assert cli("new", "mine").code == tiny("--out", "run").code == 0
    done = subprocess.run(
        [sys.executable, "-m", "veles_lite", *command.split(), "-a", "numpy"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (1 << 30,) * 2),
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2 and "Traceback" not in done.stderr, done.stderr
    assert done.stderr.count(remedy) == 1


def train_on_names(tiny, *names):
    with np.load("my_data.npz") as data:
        np.savez("named.npz", x_train=data["x_train"], y_train=np.array(names)[data["y_train"]])
        np.save("samples.npy", data["x_test"])
    assert tiny("--data", "named.npz", "--out", "run", "--epochs", 5).code == 0


def test_predictions_print_in_any_encoding(tiny, monkeypatch):
    train_on_names(tiny, "γάτα", "café", "dog")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(file := io.BytesIO(), "cp1252", write_through=True))
    assert main(["predict", "run", "samples.npy", "-a", "numpy"]) == 0
    assert all(name in file.getvalue().decode("cp1252") for name in (r"\u03b3\u03ac\u03c4\u03b1", "café"))


def test_class_names_are_escaped_and_shortened_on_the_terminal_and_in_the_report(cli, tiny):
    train_on_names(tiny, "cat\u202egod", "long " * 600 + "end", "dog")
    printed = cli("predict", "run", "samples.npy", "-a", "numpy").out
    assert max(map(len, printed.splitlines())) < 100
    for text in (printed, Path("run/report.html").read_text()):
        assert r"cat\u202egod" in text and "\u202e" not in text
        assert "long end" in text and "long " * 20 not in text


def test_messages_and_cells_keep_to_their_lines():
    assert printable("a\u2028b\u2066c\udc80\x1b[2J") == r"a\u2028b\u2066c\udc80\x1b[2J"
    assert printable("نمی\u200cخواهم\n\tÅ") == "نمی\u200cخواهم\n\tÅ"
    message = printable(f"The class {'x' * 3000} has one sample.")
    assert len(message) == 1000 and message.startswith("The class") and message.endswith("has one sample.")
    assert table([("a\nb", 1), ("c", 22)], "<>") == "a\\nb   1\nc     22"
