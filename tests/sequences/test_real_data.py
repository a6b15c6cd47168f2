"""Accuracy on data sets of the UCR and UEA archives, measured on their own test sets."""

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence

from benchmarks.sequences import Classifier
from tests.sequences import archive
from tests.snapshots.support import AtStep
from tests.support import device_for
from tests.tasks.test_real_data import new  # noqa: F401
from veles_lite import load_model
from veles_lite.config import root
from veles_lite.znicz.standard_workflow import StandardWorkflow

pytestmark = pytest.mark.full
SEEDS, UNITS, BATCH, RATE = range(5), 64, 16, 0.002
LAYERS = [
    {"type": "lstm", "output_sample_shape": UNITS, "bidirectional": True, "returns": "all"},
    {"type": "global_max_pooling"},
    {"type": "softmax"},
]


class Pooled(Classifier):
    def forward(self, sequences):
        if len(set(map(len, sequences))) == 1:
            return self.head(self.recurrent(torch.stack(sequences))[0].amax(1))
        packed = self.recurrent(pack_sequence(sequences, enforce_sorted=False))[0]
        return self.head(pad_packed_sequence(packed, padding_value=-1)[0].amax(0))


@pytest.mark.parametrize("name", ["GunPoint", "BasicMotions", "JapaneseVowels"])
def test_new(new, name, tmp_path):  # noqa: F811
    path = archive.save(name, tmp_path / "data.npz")
    scores = [new(path, "root.mine.reading.layout=NCT", "-r", str(seed))["micro_f1"] for seed in SEEDS]
    assert np.mean(scores) >= 0.95


def trained_on_both_sides(arrays, epochs):
    """Return our and PyTorch's test probabilities, and the labels. Both train alike, in float64."""
    root.common.engine.precision_type = "double"
    arrays = arrays | {x: [each.astype(float) for each in arrays[x]] for x in ("x_train", "x_test")}
    training = {name: x for name, x in arrays.items() if name.endswith("train")}
    workflow = StandardWorkflow(
        layers=LAYERS,
        loader_name="arrays",
        loader_config={
            "arrays": training,
            "layout": "NCT",
            "minibatch_size": BATCH,
            "validation_ratio": 0,
            "steps": max(x.shape[1] for part in ("train", "test") for x in arrays[f"x_{part}"]),
        },
        gd_config={"optimizer": "adam", "learning_rate": RATE},
        updater_config={"clip_norm": 1},
        lr_adjuster_config={"lr_policy_name": "cosine"},
        decision_config={"max_epochs": epochs, "fail_iterations": None},
    )
    order, loader = [], workflow.loader
    AtStep(workflow, lambda _: order.append(loader.minibatch_indices[: loader.minibatch_size].tolist()))
    workflow.initialize(device=device_for("cpu"))
    module = Pooled("lstm", workflow.forwards[0], workflow.forwards[-1])
    workflow.run()
    model = load_model(workflow, device="numpy")
    steps = np.concatenate(list(arrays["x_train"]), 1).T
    x_train, x_test = (
        [torch.tensor((x.T - steps.mean(0)) / steps.std(0)) for x in arrays[part]]
        for part in ("x_train", "x_test")
    )
    labels = torch.tensor([model.class_names.index(name) for name in arrays["y_train"]])
    optimiser = torch.optim.Adam(module.parameters(), RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, len(order))
    for batch in order:
        optimiser.zero_grad()
        logits = module([x_train[index] for index in batch])
        torch.nn.functional.cross_entropy(logits, labels[batch]).backward()
        torch.nn.utils.clip_grad_norm_(module.parameters(), 1)
        optimiser.step()
        schedule.step()
    labels_of_test = [model.class_names.index(name) for name in arrays["y_test"]]
    return model.predict(arrays["x_test"]), module(x_test).detach().softmax(1).numpy(), labels_of_test


@pytest.mark.parametrize(
    ("name", "is_learned"), [("GunPoint", False), ("BasicMotions", True), ("JapaneseVowels", True)]
)
def test_the_lstm_trains_to_pytorchs_probabilities(name, is_learned):
    # After 20 epochs the two differ by about 1e-15. Much later, training on GunPoint's 50 samples amplifies
    # rounding until even float64 runs part, so their final accuracies say nothing about correctness.
    actual, expected, labels = trained_on_both_sides(archive.signals(name), epochs=20)
    np.testing.assert_allclose(actual, expected, atol=1e-10, rtol=0)
    if is_learned:
        assert np.mean(actual.argmax(1) == labels) > 0.9
