import os
from pathlib import Path

import numpy as np
import pytest

from tests.cli.conftest import Outcome
from tests.snapshots.support import LAYERS, PIPELINE, images, write_workflow
from veles_lite.cli import main

#: Raises the signal ``SIGNAL`` in the step ``STOP_AT``, if the environment says so.
STOPPER = """
import os, signal
from veles_lite.units import Unit

class Stopper(Unit):
    def run(self):
        if self.run_calls + 1 == int(os.environ.get("STOP_AT", 0)):
            signal.raise_signal(int(os.environ.get("SIGNAL", signal.SIGINT)))
"""

LISTED = f"""{STOPPER}
from veles_lite.config import root
from veles_lite.znicz.standard_workflow import StandardWorkflow

root.job.update({{"layers": {LAYERS}, "rate": 0.05}})

class Counter(Unit):
    STATE = ("steps",)
    steps = 0

    def run(self):
        self.steps += 1

def run(load, main):
    workflow, _ = load(
        StandardWorkflow, layers=root.job.layers, decision_config={{"max_epochs": 3}},
        loader_config={{"data_path": "data.npz", "minibatch_size": 12, "pipeline": {PIPELINE}}},
        gd_config={{"learning_rate": root.job.rate, "gradient_moment": 0.9}},
    )
    workflow.link_after_step(Stopper(workflow))
    workflow.link_after_step(Counter(workflow))
    main()
"""

WIRED = f"""{STOPPER}
import numpy as np
from zope.interface import implementer
from veles_lite.accelerated_units import AcceleratedUnit, AcceleratedWorkflow, INumpyUnit
from veles_lite.config import root
from veles_lite.loader import FileLoader
from veles_lite.memory import Array
from veles_lite.plumbing import Repeater
from veles_lite.znicz.all2all import All2AllSoftmax, All2AllTanh
from veles_lite.znicz.decision import Decision
from veles_lite.znicz.evaluator import EvaluatorSoftmax
from veles_lite.znicz.gd import GDSoftmax, GDTanh

root.job.hidden = 5

@implementer(INumpyUnit)
class Centre(AcceleratedUnit):
    "Takes off the mean of the training minibatches so far."
    STATE = ("mean", "count")
    mean, count, inputs = 0.0, 0, 1

    def initialize(self, device=None, **kwargs):
        self.allocate("output", self.input.shape, self.input.dtype)

    def numpy_run(self):
        if self.training:
            self.count += 1
            self.mean += (float(self.input.mem.mean()) - self.mean) / self.count
        self.output.assign(self.input.mem - self.mean)

    def export_onnx(self, graph, x):
        return graph.node("Sub", x, self.mean)

class Wired(AcceleratedWorkflow):
    def __init__(self, workflow, data_path):
        super().__init__(workflow)
        repeater = Repeater(self).link_from(self.start_point)
        loader = FileLoader(self, data_path=data_path, minibatch_size=12).link_from(repeater)
        centre = Centre(self, force_numpy=True).link_from(loader)
        centre.output = Array()
        centre.link_attrs(loader, ("input", "minibatch_data"), "training")
        hidden = All2AllTanh(self, name="layer", output_sample_shape=root.job.hidden).link_from(centre)
        head = All2AllSoftmax(self, name="layer").link_from(hidden)
        hidden.link_attrs(centre, ("input", "output"))
        head.link_attrs(hidden, ("input", "output"))
        head.link_attrs(loader, ("output_sample_shape", "unique_labels_count"))
        evaluator = EvaluatorSoftmax(self).link_attrs(head, "output", "max_idx").link_from(head)
        evaluator.link_attrs(loader, ("labels", "minibatch_labels"), ("batch_size", "minibatch_size"))
        decision = Decision(self, max_epochs=3).watch(loader, evaluator).link_from(evaluator)
        last, errors = Stopper(self).link_from(decision), (evaluator, "err_output")
        for cls, forward in ((GDSoftmax, head), (GDTanh, hidden)):
            gd = cls(self, learning_rate=0.1, gradient_moment=0.9).link_forward(forward).link_from(last)
            gd.link_attrs(errors[0], ("err_output", errors[1])).gate_skip = decision.gd_skip
            last, errors = gd, (gd, "err_input")
        repeater.link_from(last)
        loader.gate_block = decision.complete
        self.end_point.link_from(decision).gate_block = ~decision.complete

def run(load, main):
    load(Wired, data_path="data.npz")
    main()
"""


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs command lines on NumPy in this process, beside ``listed.py``, ``wired.py`` and ``data.npz``."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    write_workflow("listed.py", LISTED)
    write_workflow("wired.py", WIRED)
    np.savez("data.npz", **images())

    def run(*words):
        backend = () if words[0] == "export" or "-a" in words else ("-a", "numpy")
        return Outcome(main([*map(str, words), *backend]), *capsys.readouterr())

    return run


@pytest.fixture
def path(tmp_path):
    return tmp_path / "net.safetensors"
