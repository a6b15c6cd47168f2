"""Small runs, and ways to look into and forge their snapshots."""

import hashlib
import json
import signal
import textwrap
from pathlib import Path

import numpy as np
import safetensors.numpy

from tests.support import device_for
from veles_lite.snapshots import save_snapshot
from veles_lite.units import Unit
from veles_lite.znicz.standard_workflow import StandardWorkflow

#: These layers have each kind of state: weights, an optimiser's moments, running statistics and random steps.
LAYERS = [
    {"type": "conv", "name": "conv", "n_kernels": 4, "kx": 3, "ky": 3, "padding": 1, "optimizer": "adam"},
    {"type": "batch_norm", "activation": "relu"},
    {"type": "stochastic_pooling", "kx": 2, "ky": 2},
    {"type": "dropout", "dropout_ratio": 0.2},
    {"type": "softmax", "name": "head"},
]
PIPELINE = ["random_horizontal_flip", {"type": "random_translate", "padding": 1}]


def images(shape=(6, 6, 2), train=40, test=10):
    """Three classes that brighten a row each. A formula makes them, since random generators may change."""
    labels = np.arange(train + test) % 3
    indices = np.arange((train + test) * np.prod(shape)).reshape(-1, *shape)
    pixels = (indices * indices * 7919 % 10007 % 100).astype(np.uint8)
    pixels[np.arange(len(labels)), labels * (shape[0] // 3)] += 150
    labels = np.array(["ant", "bee", "cow"])[labels]
    return {
        "x_train": pixels[:train],
        "y_train": labels[:train],
        "x_test": pixels[train:],
        "y_test": labels[train:],
    }


def new_run(layers=LAYERS, epochs=3, arrays=None, loader=None, cls=StandardWorkflow, **settings):
    config = {
        "arrays": arrays or images(),
        "minibatch_size": 12,
        "validation_ratio": 0.2,
        "pipeline": PIPELINE,
    }
    return cls(
        layers=layers,
        loader_name="arrays",
        loader_config=config | (loader or {}),
        decision_config={"max_epochs": epochs},
        **{"gd_config": {"learning_rate": 0.05, "gradient_moment": 0.9}} | settings,
    )


def trained(workflow, device=None):
    workflow.initialize(device=device or device_for("numpy"))
    workflow.run()
    return workflow


def outcome(workflow):
    """Return the results without their timings, so that equal runs give equal values."""
    return without_times(workflow.gather_results())


def without_times(results):
    return results | {"epochs": [epoch | {"train_seconds": None} for epoch in results["epochs"]]}


def scrambled(path, layers, shape=(7, 9, 4), arrays=None, **loader):
    """Save a net with random parameters and statistics. Gives raw samples and the training net's outputs."""
    rng = np.random.default_rng(3)
    arrays = arrays or {"x_train": rng.standard_normal((5, *shape), np.float32), "y_train": np.arange(5) % 2}
    loader = {"pipeline": [], "validation_ratio": 0, "shuffle_limit": 0} | loader
    workflow = new_run(layers, 1, arrays, loader, loss_function="softmax")
    workflow.initialize(device=device_for("numpy"))
    workflow.loader.run()
    workflow.loader.training <<= False
    for unit in workflow.forwards:
        for name in ("weights", "bias", "running_mean", "running_var"):
            if (array := getattr(unit, name, None)) and array.ndim == 1:
                array.assign(rng.uniform(0.5 if name == "running_var" else -1, 1.5, array.shape))
        unit.run()
    save_snapshot(workflow, path)
    outputs = np.array(workflow.forwards[-1].output)
    return workflow.loader.raw_samples(workflow.loader.minibatch_indices), outputs


class AtStep(Unit):
    """Calls `action` with the number of each step, from 1."""

    def __init__(self, workflow, action):
        super().__init__(workflow)
        self.action = action
        workflow.link_after_step(self)

    def run(self):
        self.action(self.run_calls + 1)


def signal_at(workflow, step, number=signal.SIGINT):
    AtStep(workflow, lambda count: count == step and signal.raise_signal(number))


def opened(path):
    """The metadata and tensors of a file, read as the format's page says."""
    with safetensors.safe_open(path, "numpy") as file:
        return file.metadata(), {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def forge(path, change=lambda document, tensors: None, **fields):
    """Rewrite a snapshot with a checksum that matches."""
    metadata, tensors = opened(path)
    document = json.loads(metadata["document"])
    change(document, tensors)
    content = safetensors.numpy.save(
        tensors, metadata | {"document": json.dumps(document), "sha256": "0" * 64} | fields
    )
    Path(path).write_bytes(content.replace(b"0" * 64, hashlib.sha256(content).hexdigest().encode(), 1))


def write_workflow(name, body):
    Path(name).write_text(textwrap.dedent(body))
