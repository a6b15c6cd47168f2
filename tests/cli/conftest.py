import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from veles_lite.cli import main

TINY = """
from veles_lite.config import root
from veles_lite.znicz.standard_workflow import StandardWorkflow

root.tiny.update({
    "layers": [
        {"type": "conv_relu", "->": {"n_kernels": 4, "kx": 3, "ky": 3, "padding": 1},
         "<-": {"learning_rate": 0.05, "gradient_moment": 0.9}},
        {"type": "max_pooling", "->": {"kx": 2, "ky": 2}},
        {"type": "softmax", "<-": {"learning_rate": 0.05, "gradient_moment": 0.9}},
    ],
    "epochs": 2, "title": "tiny", "extra": None,
})

def run(load, main):
    load(StandardWorkflow, layers=root.tiny.layers, loss_function="softmax",
         loader_name="file", loader_config={"data_path": "my_data.npz", "minibatch_size": 16},
         decision_config={"max_epochs": root.tiny.epochs})
    main()
"""


class Outcome(NamedTuple):
    """The exit code, stdout and stderr of one command line."""

    code: int
    out: str
    err: str

    @property
    def results(self):
        assert self.code == 0, self.err
        folder = self.err.rpartition("The run's files are in ")[2].strip().removesuffix(".")
        return json.loads(Path(folder, "results.json").read_text())

    def refusal(self):
        """Assert that the command was refused with one message and exit code 2, and return that message."""
        assert self.code == 2 and "Traceback" not in self.err and self.err.count("error: ") == 1, self.err
        return self.err.partition("error: ")[2]


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs command lines in this process, in a folder that holds ``tiny.py`` and its ``my_data.npz``."""
    monkeypatch.chdir(tmp_path)
    Path("tiny.py").write_text(TINY)
    labels = np.arange(120) % 3
    images = np.random.default_rng(0).integers(0, 100, (120, 6, 6), np.uint8)
    images[np.arange(120), 2 * labels] += 150
    np.savez(
        "my_data.npz", x_train=images[:100], y_train=labels[:100], x_test=images[100:], y_test=labels[100:]
    )

    def run(*words):
        return Outcome(main([str(word) for word in words]), *capsys.readouterr())

    return run


@pytest.fixture
def tiny(cli):
    """Runs ``tiny.py`` on NumPy with further arguments."""
    return lambda *words: cli("tiny.py", "-a", "numpy", *words)
