"""Small data sets and workflows for the tests of training."""

import numpy as np

from veles_lite.units import Unit
from veles_lite.znicz.standard_workflow import StandardWorkflow

MLP = [{"type": "all2all_tanh", "output_sample_shape": 8}, {"type": "softmax"}]


def blobs(shape=(6,), train=40, valid=12, test=11, classes=3, noise=1.0):
    """Noisy samples around a centre for each class."""
    rng = np.random.default_rng(5)
    centres, arrays = rng.standard_normal((classes, *shape)), {}
    for part, count in (("train", train), ("valid", valid), ("test", test)):
        if count:
            labels = arrays[f"y_{part}"] = np.arange(count) % classes
            arrays[f"x_{part}"] = centres[labels] + noise * rng.standard_normal((count, *shape))
    return arrays


def workflow_of(layers=MLP, arrays=None, epochs=2, batch=16, loader=None, cls=StandardWorkflow, **settings):
    loader_config = {"arrays": arrays or blobs(), "minibatch_size": batch, "validation_ratio": 0}
    settings.setdefault("gd_config", {"learning_rate": 0.1, "gradient_moment": 0.9})
    return cls(
        layers=layers,
        loader_name="arrays",
        loader_config=loader_config | (loader or {}),
        decision_config={"max_epochs": epochs} | settings.pop("decision_config", {}),
        **settings,
    )


def trained(workflow, device):
    workflow.initialize(device=device)
    workflow.run()
    return workflow


def state_of(workflow):
    states = {unit.name: unit.get_state() for unit in workflow}
    assert len(states) == len(workflow)
    return states


def results_of(workflow):
    """The results without what differs between equal runs."""
    results = workflow.gather_results()
    for epoch in results["epochs"]:
        assert epoch.pop("train_seconds") > 0
    return results


class Probe(Unit):
    """Collects what `look()` gives at each run."""

    def __init__(self, workflow, look, **kwargs):
        super().__init__(workflow, **kwargs)
        self.look, self.seen = look, []

    def run(self):
        self.seen.append(self.look())
