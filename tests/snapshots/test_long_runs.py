"""A resumed schedule keeps its place, and snapshots grow with neither the epochs nor the classes."""

import numpy as np
import pytest

from tests.snapshots.support import AtStep, forge, new_run, opened, outcome, trained
from tests.support import device_for
from veles_lite.snapshots import resume, save_snapshot

NUMPY = device_for("numpy")
HEAD = [{"type": "softmax"}]
SCHEDULES = {
    "cosine": {"lr_policy_name": "cosine", "warmup_epochs": 0.5},
    "one_cycle": {"lr_policy_name": "one_cycle"},
    "exp": {"lr_policy_name": "exp", "lr_parameters": {"gamma": 0.9}},
}


def scheduled(schedule, epochs, batch):
    """A run of 32 training samples, and the list that gets the factor of each of its steps."""
    loader = {"minibatch_size": batch}
    workflow, factors = new_run(HEAD, epochs, loader=loader, lr_adjuster_config=SCHEDULES[schedule]), []
    AtStep(workflow, lambda _: workflow.loader.training and factors.append(workflow.lr_adjuster.factor))
    return workflow, factors


@pytest.mark.parametrize("is_of_first_release", [False, True])
@pytest.mark.parametrize(
    ("schedule", "samples_done", "epochs", "batch"),
    [
        ("cosine", 128, 10, 16),
        ("cosine", 48, 4, 2),
        ("cosine", 44, 4, 4),
        ("one_cycle", 80, 6, 8),
        ("exp", 64, 3, 32),
    ],
)
def test_a_schedule_goes_on_from_the_same_share_of_the_run(
    path, is_of_first_release, schedule, samples_done, epochs, batch
):
    first, factors = scheduled(schedule, 4, 4)
    AtStep(
        first,
        lambda _: first.loader.training and len(factors) == samples_done // 4 and save_snapshot(first, path),
    )
    trained(first)
    if is_of_first_release:
        forge(path, lambda document, _: document["units"]["lr_adjuster"]["state"].pop("_steps_per_epoch"))
    (second, rest), (unbroken, expected) = (scheduled(schedule, epochs, batch) for _ in range(2))
    resume(second, path, device=NUMPY)
    second.run()
    trained(unbroken)
    assert rest == expected[samples_done // batch :] and rest[0] > 0
    if (epochs, batch) == (4, 4):
        assert outcome(second) == outcome(first)


def long_run(epochs):
    workflow = new_run(HEAD, epochs, loader={"pipeline": [], "minibatch_size": 32})
    workflow.decision.fail_iterations = None
    return workflow


def test_old_epochs_are_not_written_out_again_and_come_back_whole(path):
    workflow, sizes = long_run(20), []
    trained(workflow)
    for epochs in (36, 196):
        workflow.decision.max_epochs = epochs
        workflow.run()
        save_snapshot(workflow, path)
        sizes.append((len(opened(path)[0]["document"]), path.stat().st_size))
    (text_before, file_before), (text, file) = sizes
    assert text < 1.05 * text_before and file - file_before < 60 * 160
    resume(resumed := long_run(200), path, device=NUMPY)
    assert resumed.decision.history == workflow.decision.history
    resumed.run()
    assert outcome(resumed) == outcome(trained(long_run(200)))


@pytest.mark.parametrize("note", [0.5, (1, 2), np.float32(0.1)], ids=repr)
def test_a_note_added_to_an_old_epoch_is_kept(path, note):
    save_snapshot(workflow := trained(long_run(40)), path)
    workflow.decision.history[3]["note"] = note
    save_snapshot(workflow, path)
    resume(resumed := long_run(40), path, device=NUMPY)
    assert repr(resumed.decision.history) == repr(workflow.decision.history)


def many_classes():
    samples = np.random.default_rng(0).standard_normal((3000, 30), np.float32)
    arrays = {"x_train": samples, "y_train": np.arange(3000) % 1000}
    return new_run(HEAD, 2, arrays, {"pipeline": [], "minibatch_size": 500, "validation_ratio": 0.34})


def as_dense_matrices(document, tensors):
    """Store each confusion matrix densely, as the first release did."""
    for unit in document["units"].values():
        for name in [name for name in unit["state"] if name.endswith("_cells")]:
            cells, matrix = unit["state"].pop(name), np.zeros((1000, 1000), np.int64)
            matrix.flat[tensors[cells["places"]["$tensor"]]] = tensors[cells["counts"]["$tensor"]]
            unit["state"][name.removesuffix("_cells")], tensors[name] = {"$tensor": name}, matrix


def test_the_snapshot_of_many_classes_is_in_proportion_to_the_net(path):
    first = many_classes()
    AtStep(first, lambda step: step == 9 and save_snapshot(first, path))
    trained(first)
    # The weights stand there three times: as they are, as they were at best, and as momentum. The split
    # takes 5 bytes a sample.
    assert path.stat().st_size < 3.5 * first.forwards[0].weights.nbytes + 5 * first.loader.total_samples
    for _ in range(2):
        resume(second := many_classes(), path, device=NUMPY)
        assert second.evaluator._confusion.mem.any() and second.decision.scores[1].confusion_matrix.any()
        second.run()
        for part in (1, 2):
            assert np.array_equal(*(run.decision.scores[part].confusion_matrix for run in (first, second)))
        forge(path, as_dense_matrices)
    assert path.stat().st_size > 24_000_000
