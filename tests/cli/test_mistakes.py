"""Each mistake ends with exit code 2 and one message that names the culprit."""

import errno
import re
from pathlib import Path

import pytest

from veles_lite.error import UserError
from veles_lite.runs import Callback, Run


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["root.tiny.layers[0].type=conv_rleu"], "no layer type 'conv_rleu'. Did you mean 'conv_relu'"),
        (["root.tiny.layers[1][->]={'kx': 2, 'kyy': 2}"], "'max_pooling_2'.*'kyy'.*Did you mean 'ky'"),
        (["root.tiny.layers[0][->].kx=9"], "conv_relu_1.*9"),
        (["root.tiny.layers[2][<-].learning_rate=1e38"], "The loss turned (NaN|infinite)"),
        (["--data", "nowhere.npz"], "nowhere.npz"),
        (["--download"], "--download does not apply"),
        (["--download", "--data", "my_data.npz"], "give one of them"),
        (["--epoch", "3"], "Did you mean '--epochs'"),
        (["--epochs", "0"], "1 or more, not '0'"),
        (["-r", "-1"], "0 or more"),
        (["-d", "0:0"], "but the backend is numpy"),
        (["config.py"], "no config file config.py"),
        (["my_data.npz"], "my_data.npz.*this is not Python"),
    ],
)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_on_the_command_line(tiny, words, message):
    assert re.search(message, tiny(*words).refusal())


@pytest.mark.parametrize(
    "words", [["--result-file", "."], ["--result-file", "tiny.py/results.json"], ["--out", "tiny.py"]]
)
def test_an_output_that_cannot_be_written_is_found_before_training(tiny, words):
    outcome = tiny(*words)
    assert words[1] in outcome.refusal() and "Epoch" not in outcome.err


def test_a_run_that_failed_and_wrote_nothing_leaves_its_folder_to_the_next(tiny):
    class Failing(Callback):
        def around_run(self, job):
            assert (job.folder / "run.json").is_file()
            raise UserError("No start.")

    for out in (None, "mine"):
        with pytest.raises(UserError, match="No start"):
            Run("tiny.py", backend="numpy", out=out).train(Failing())
    assert not list(Path("runs").iterdir())
    assert tiny("--out", "mine").code == 0


def test_a_disk_that_is_full_at_the_end(tiny, monkeypatch):
    def fail(path, value, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("veles_lite.runs.job.write_json", fail)
    outcome = tiny()
    assert "No space left" in outcome.refusal() and "Test accuracy" in outcome.out


def test_a_truncated_data_file(tiny):
    Path("cut.npz").write_bytes(Path("my_data.npz").read_bytes()[:2000])
    assert "cut.npz" in tiny("--data", "cut.npz").refusal()


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("mnsit", "Did you mean 'mnist'"),
        ("devcies", "'devices'"),
        ("tiny", "'tiny.py'"),
        (".", "is a folder"),
    ],
)
def test_a_workflow_that_is_not_there(cli, word, message):
    assert message in cli(word).refusal()


UNLINKED = """
from veles_lite.workflow import Workflow
from veles_lite.znicz.pooling import MaxPooling

def run(load, main):
    workflow, _ = load(Workflow)
    pooling = MaxPooling(workflow, kx=2, ky=2, name="lonely").link_from(workflow.start_point)
    workflow.end_point.link_from(pooling)
    main()
"""


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x = 1", "does not define run(load, main)"),
        ("\ndef run(:", "broken.py, line 2: this is not Python"),
        ("\n\nimport no_such_module", "broken.py, line 3: ModuleNotFoundError"),
        ("def run(load, main): pass", "without calling main()"),
        ("def run(load, main): main()", "calls main() before load()"),
        ("def run(load, main): load(dict)", "takes a subclass of Workflow"),
        (UNLINKED, "MaxPooling 'lonely' demands 'input'"),
    ],
)
def test_in_the_workflow_file(cli, text, message):
    Path("broken.py").write_text(text)
    assert message in cli("broken.py", "-a", "numpy").refusal()


def test_a_bug_keeps_its_traceback(cli):
    Path("broken.py").write_text("def run(load, main): 1 / 0")
    with pytest.raises(ZeroDivisionError):
        cli("broken.py")
