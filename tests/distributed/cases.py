"""Small training runs for test_agreement.py, which trains each in one process and compares it with several.

Under mpiexec this file is a script. Each process trains all cases, and writes its results to ``RANK.json``.
"""

import functools
import hashlib
import json
import os
import pickle
import sys
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_info
from zope.interface import implementer

from tests.sequences import rhythms
from tests.tasks.problems import workflow_for
from tests.training.nets import Probe, blobs, workflow_of
from tests.training.test_hand_linked import by_hand
from veles_lite import prng
from veles_lite.config import root
from veles_lite.distributable import IDistributable
from veles_lite.distributed import Team, buckets
from veles_lite.error import UserError
from veles_lite.memory import Array
from veles_lite.mutable import Bool
from veles_lite.units import Unit
from veles_lite.znicz.forward_base import Forward

CONV = {"n_kernels": 4, "kx": 3, "ky": 3, "padding": 1}
RANDOM_NET = [
    {"type": "conv", "->": CONV | {"include_bias": False}},
    {"type": "batch_norm", "->": {"activation": "relu"}},
    {"type": "stochastic_pooling", "->": {"kx": 2, "ky": 2}},
    {"type": "dropout", "->": {"dropout_ratio": 0.25}},
    {"type": "softmax"},
]
BRANCHED_NET = [
    {"type": "conv_relu", "name": "frozen", "frozen": True, "->": CONV},
    {"type": "conv_relu", "name": "first", "->": CONV},
    {"type": "conv", "name": "second", "->": CONV},
    {"type": "add", "inputs": ["first", "second"]},
    {"type": "softmax"},
]
WIDE = {"n_kernels": 16, "kx": 1, "ky": 1, "include_bias": False}
INVERTED_NET = [
    {"type": "conv", "name": "stem", "->": WIDE},
    {"type": "batch_norm", "->": {"activation": "tanh"}},
    {"type": "conv", "->": CONV | {"n_kernels": 16, "groups": 16, "include_bias": False}},
    {"type": "batch_norm", "->": {"activation": "tanh"}},
    {"type": "conv", "->": WIDE},
    {"type": "batch_norm", "name": "branch"},
    {"type": "add", "inputs": ["stem", "branch"]},
    {"type": "softmax"},
]
TIED_NET = [
    {"type": "conv_tanh", "name": "code", "->": CONV},
    {"type": "deconv", "tied_to": "code"},
]
# Minibatches of 11 give uneven shares, and the last one has a single row, so some processes get none.
IMAGES = {"arrays": blobs((6, 6, 2), train=56, valid=13, test=12), "batch": 11, "epochs": 4}
SLOW_SGD = {"learning_rate": 0.02, "gradient_moment": 0.9}


def random_layers():
    pipeline = [{"type": "random_translate", "padding": 1}, "random_horizontal_flip"]
    return workflow_of(RANDOM_NET, loader={"pipeline": pipeline}, gd_config=SLOW_SGD, **IMAGES)


def branched():
    updates = {"clip_norm": 0.5, "accumulate_steps": 2}
    return workflow_of(
        lambda loader: BRANCHED_NET, updater_config=updates, gd_config={"optimizer": "adamw"}, **IMAGES
    )


def head_first():
    """The frozen layers' outputs are cached for three epochs, though each process computes only its share."""
    return workflow_of(
        RANDOM_NET, frozen_epochs=3, updater_config={"clip_norm": 1}, gd_config=SLOW_SGD, **IMAGES
    )


def fused():
    """The batch norms' sums are fused into other layers' kernels, and must still cover all processes."""
    return workflow_of(INVERTED_NET, keep="needed", gd_config={"learning_rate": 0.005}, **IMAGES)


def sequences():
    """The shares hold different numbers of real steps, over which batch norm takes its statistics."""
    settings = {"batch": 11, "epochs": 7, "loader": {"layout": "NTC"}, "gd_config": SLOW_SGD}
    return workflow_of(rhythms.LAYERS, rhythms.rhythms(train=23), **settings)


def weighted(task):
    """A weighted loss must be divided by the total weight of the samples in all processes."""
    return workflow_for(task, batch=7, epochs=3, updater_config={"accumulate_steps": 2}, moving_average=0.8)


def tied():
    return workflow_of(TIED_NET, loader={"targets": "input"}, gd_config={"learning_rate": 0.001}, **IMAGES)


class Centre(Unit):
    """Keeps a decaying sum of the samples. It sees only its process's share, so its replicas drift apart."""

    def __init__(self, workflow):
        super().__init__(workflow)
        self.loader, self.total_, self.centre = workflow.loader, Array(np.zeros(6)), Array(np.zeros(6))

    def run(self):
        self.centre.assign(0.9 * self.centre.mem + self.total_.mem)
        self.total_.assign(self.loader.minibatch_data.mem.sum(axis=0))


@implementer(IDistributable)
class SharedCentre(Centre):
    """A `Centre` that has its total summed over all processes, so its replicas stay identical."""

    STATE = ("centre",)

    def arrays_to_sum(self):
        return [self.total_]


def with_unit(cls):
    workflow = workflow_of(epochs=7, batch=14)
    workflow.link_after_step(cls(workflow))
    return workflow


def normalised_gradient():
    """A unit that changes a gradient before the update has to see the whole minibatch's."""
    workflow = workflow_of(epochs=7)

    def scale():
        gradient = workflow.gds[0].gradient_weights
        gradient.assign(gradient.mem / np.linalg.norm(gradient.mem))

    workflow.link_before_update(Probe(workflow, scale))
    return workflow


def gated():
    """The first layer's gradient unit runs at every other step, and its last gradient is used between."""
    workflow = workflow_of(epochs=7)
    is_resting = Bool()
    workflow.gds[0].gate_skip = workflow.decision.gd_skip | is_resting

    def toggle():
        nonlocal is_resting
        is_resting <<= not is_resting

    workflow.link_after_step(Probe(workflow, toggle))
    return workflow


def own_starting_weights():
    workflow = workflow_of(epochs=7)
    rank = int(os.environ.get("PMI_RANK", 0))
    workflow.forwards[0].rand = prng.generator("rank", rank)
    return workflow


def hand_linked():
    workflow = by_hand()
    next(unit for unit in workflow if hasattr(unit, "history")).max_epochs = 7
    return workflow


NUMPY, OCL = {"backend": "numpy"}, {"backend": "ocl", "profile": "cpu"}
#: For each name: the function that builds the workflow, the precision, and the keywords of its device.
CASES = {
    "fused_ocl_64": (fused, "float64", OCL),
    "random_numpy_32": (random_layers, "float32", NUMPY),
    "random_numpy_64": (random_layers, "float64", NUMPY),
    "random_ocl_32": (random_layers, "float32", OCL),
    "random_ocl_64": (random_layers, "float64", OCL),
    "random_ocl_separate_memory": (random_layers, "float32", OCL | {"zero_copy": False}),
    "branched_numpy": (branched, "float64", NUMPY),
    "head_first_numpy": (head_first, "float64", NUMPY),
    "head_first_ocl": (head_first, "float32", OCL | {"zero_copy": False}),
    "tied_numpy": (tied, "float64", NUMPY),
    "hand_linked_numpy": (hand_linked, "float64", NUMPY),
    "hand_linked_ocl": (hand_linked, "float32", OCL),
    "declared_unit": (functools.partial(with_unit, SharedCentre), "float64", NUMPY),
    "gradient_changed": (normalised_gradient, "float64", NUMPY),
    **{
        f"{task}_{device['backend']}": (functools.partial(weighted, task), "float64", device)
        for task, device in [
            ("rare", OCL),
            ("masks", OCL),
            ("classes", NUMPY),
            ("tags", NUMPY),
            ("l1", NUMPY),
        ]
    },
    "sequences_numpy": (sequences, "float64", NUMPY),
    "sequences_ocl": (sequences, "float64", OCL),
    "gated": (gated, "float64", NUMPY),
    "own_starting_weights": (own_starting_weights, "float64", NUMPY),
}


def train(team, build, precision, device):
    previous, root.common.engine.precision_type = root.common.engine.precision_type, precision
    prng.seed(3)
    try:
        workflow = build()
        team.initialize(workflow, team.select_device(**device))
        workflow.run()
    finally:
        root.common.engine.precision_type = previous
    evaluator = next(unit for unit in workflow if hasattr(unit, "step_losses"))
    states = [unit.get_state() for unit in workflow if isinstance(unit, Forward | Centre)]
    values = np.concatenate(
        [np.ravel(value) for state in states for value in state.values() if isinstance(value, np.ndarray)]
    )
    return {
        "losses": evaluator.step_losses,
        "results": workflow.gather_results(),
        "values": values.tolist(),
        "digest": hashlib.sha256(values.tobytes()).hexdigest(),
        "buckets": sum(isinstance(unit, buckets.Bucket) for unit in workflow),
    }


def run_until_refused(team, build, seed=3):
    prng.seed(seed)
    workflow = build()
    try:
        team.initialize(workflow, team.select_device("numpy"))
        workflow.run()
    except UserError as error:
        return {"message": str(error), "steps": workflow.loader.run_calls}
    return {"message": "", "steps": workflow.loader.run_calls}


def order_of_events(team):
    """Record one step on NumPy: each gradient unit's name as it runs, and each sum's size as it starts."""
    workflow, events = workflow_of(epochs=1, batch=40), []
    team.initialize(workflow, team.select_device("numpy"))
    team.initialize(workflow, team.select_device("numpy"))  # The second time replaces what the first linked.
    copied = pickle.loads(pickle.dumps(workflow))
    start_sum = team.peers.start_sum

    def record_run(gd):
        events.append(gd.name)
        gd.numpy_run()

    def record_sum(values):
        events.append(values.size)
        return start_sum(values)

    for gd in workflow.gds:
        gd._backend_run_ = functools.partial(record_run, gd)
    team.peers.start_sum = record_sum
    workflow.run()
    del team.peers.start_sum
    copied.initialize(device=team.select_device("numpy"))
    copied.run()
    return {"events": events, "epochs_of_copy": len(copied.decision.history)}


def main(folder):
    buckets.BUCKET_BYTES = 64  # These nets are tiny, and several sums should be under way at once.
    with Team() as team:
        found = {name: train(team, *case) for name, case in CASES.items()}
        found["order"] = order_of_events(team)
        found["silent_unit"] = run_until_refused(team, functools.partial(with_unit, Centre))
        found["own_seeds"] = run_until_refused(team, workflow_of, seed=team.rank)
        found["own_data"] = run_until_refused(team, lambda: workflow_of(arrays=blobs(train=40 + team.rank)))
        found["host"] = {
            "cores": sorted(os.sched_getaffinity(0)),
            "workers": team.select_device("ocl").cores,
            "blas": [library["num_threads"] for library in threadpool_info()],
        }
        Path(folder, f"{team.rank}.json").write_text(json.dumps(found))
        team._workflows.clear()  # One workflow has diverged on purpose, so the final comparison is skipped.


if __name__ == "__main__":
    main(sys.argv[1])
