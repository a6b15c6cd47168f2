"""On sets of the UCR and UEA archives, with their own test parts."""

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence

from benchmarks.sequences import Classifier
from tests.sequences import archive
from tests.snapshots.support import AtStep
from tests.support import device_for
from tests.tasks.test_real_data import new  # noqa: F401
from veles_lite import load_model, prng
from veles_lite.znicz.standard_workflow import StandardWorkflow

pytestmark = pytest.mark.full
SEEDS, UNITS, BATCH, RATE, EPOCHS = range(5), 64, 16, 0.002, 100
#: Pooled, as neither side learns GunPoint reliably from the last state. Even so, rounding moves a mean of
#: five there by points: another CPU or count of threads can fail that case.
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


def accuracies(arrays, seed):
    """Ours and PyTorch's. Both start from the same weights, and get the same minibatches."""
    prng.seed(seed)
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
        decision_config={"max_epochs": EPOCHS, "fail_iterations": None},
    )
    order, loader = [], workflow.loader
    AtStep(workflow, lambda _: order.append(loader.minibatch_indices[: loader.minibatch_size].tolist()))
    workflow.initialize(device=device_for("cpu"))
    module = Pooled("lstm", workflow.forwards[0], workflow.forwards[-1])
    workflow.run()
    model = load_model(workflow, device="numpy")
    names, steps = np.array(model.class_names), np.concatenate(list(arrays["x_train"]), 1).T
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
    answers = model.predict(arrays["x_test"]), module(x_test).detach().numpy()
    return [np.mean(names[each.argmax(1)] == arrays["y_test"]) for each in answers]


@pytest.mark.parametrize("name", ["GunPoint", "BasicMotions", "JapaneseVowels"])
def test_the_lstm_learns_as_well_as_pytorchs(name):
    scores = np.array([accuracies(archive.signals(name), seed) for seed in SEEDS])
    ours, theirs = scores.mean(0)
    assert ours > 0.8 and ours >= theirs - 0.02
