"""A run that is stopped anywhere and resumed ends as one that went straight through."""

import copy
import json
import shutil
import signal
import threading
from pathlib import Path

import numpy as np
import pytest

from tests.snapshots.support import (
    LAYERS,
    AtStep,
    forge,
    images,
    new_run,
    opened,
    outcome,
    signal_at,
    trained,
)
from tests.support import assert_close, device_for
from veles_lite import load_model, prng
from veles_lite.distributable import Peers
from veles_lite.error import ConfigError, UserError
from veles_lite.snapshots import SnapshotError, Snapshotter, resume, save_snapshot
from veles_lite.units import Unit
from veles_lite.znicz.compute.product import passes
from veles_lite.znicz.standard_workflow import StandardWorkflow

NUMPY = device_for("numpy")
#: An epoch has three steps of training and one of validation.
STEPS_PER_EPOCH = 4


def resumed(path, device=NUMPY, **settings):
    workflow = new_run(**settings)
    resume(workflow, path, device=device)
    return workflow


def test_resume_after_any_step(device, tmp_path):
    prng.seed(7)
    straight = new_run(epochs=2, lr_adjuster_config={"lr_policy_name": "cosine"})
    AtStep(straight, lambda step: save_snapshot(straight, tmp_path / f"{step}.safetensors"))
    expected = outcome(trained(straight, device))
    files = sorted(tmp_path.iterdir())
    assert len(files) == 2 * STEPS_PER_EPOCH + 1
    for file in files:
        prng.seed(0)
        workflow = resumed(file, device, epochs=2, lr_adjuster_config={"lr_policy_name": "cosine"})
        workflow.run()
        assert outcome(workflow) == expected


def test_resume_on_another_backend(path):
    for first, second in ((NUMPY, device_for("cpu")), (device_for("cpu"), NUMPY)):
        straight = new_run(epochs=1)
        AtStep(straight, lambda step, run=straight: step == 2 and save_snapshot(run, path))
        trained(straight, first)
        workflow = resumed(path, second, epochs=1)
        workflow.run()
        assert_close(workflow["head"].weights, straight["head"].weights, 1e-4)


def test_a_resume_keeps_the_kernels_that_the_run_had(path, monkeypatch):
    device = device_for("cpu")
    first = new_run(epochs=1)
    first.initialize(device=device)
    save_snapshot(first, path)
    spec = first["conv"].pass_specs()[0]
    default, other = passes.allowed_choices(spec, "auto")[:2]
    monkeypatch.setattr(
        passes, "_read_tuning_record", lambda asked: vars(other) if asked.geometry == spec.geometry else None
    )
    second = new_run(epochs=1)
    second.initialize(device=device)
    assert second["conv"].kernel_choices["forward"] == vars(other) != vars(default)
    resume(second, path)
    assert second["conv"].kernel_choices["forward"] == vars(default)

    forge(
        path, lambda d, t: d["units"]["conv"]["state"]["kernel_choices"]["forward"].update(rows="1\n#error")
    )
    resume(second, path)
    assert second["conv"].kernel_choices["forward"] == vars(other)


@pytest.mark.parametrize(
    ("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_saves_after_its_step(tmp_path, number, raised):
    handler, stopped = signal.getsignal(number), new_run()
    signal_at(stopped, 6, number)
    Snapshotter(stopped, folder=tmp_path)
    with pytest.raises(raised):
        trained(stopped)
    assert signal.getsignal(number) is handler
    workflow = new_run()
    Snapshotter(workflow, folder=tmp_path)
    resume(workflow, tmp_path, device=NUMPY)
    assert (workflow.updater.update_count, workflow.loader.minibatch_offset) == (5, 24)
    workflow.run()
    assert outcome(workflow) == outcome(trained(new_run()))


@pytest.mark.parametrize(("interval", "steps"), [(3600, [1, 4, 8]), (0, list(range(1, 9)))])
def test_it_saves_at_first_after_epochs_and_by_the_clock(tmp_path, interval, steps):
    workflow, versions = new_run(epochs=2), {}
    Snapshotter(workflow, folder=tmp_path, interval=interval)
    AtStep(workflow, lambda step: versions.setdefault((tmp_path / "last.safetensors").read_bytes(), step))
    trained(workflow)
    assert list(versions.values()) == steps


def misleading():
    """Learning makes the validation labels ever less likely, so that the best epoch is not the last."""
    arrays = images()
    arrays |= {"x_valid": arrays["x_train"][:9], "y_valid": arrays["y_train"][1:10]}
    return {"arrays": arrays, "layers": LAYERS[-1:], "gd_config": {"learning_rate": 0.5}}


def test_the_best_snapshot_is_that_of_the_best_epoch_in_a_new_folder_too(tmp_path):
    workflow = new_run(**misleading())
    Snapshotter(workflow, folder=tmp_path / "first")
    best_epoch = trained(workflow).decision.best_epoch
    assert (
        len(resumed(tmp_path / "first/best.safetensors", **misleading()).decision.history) == best_epoch < 3
    )
    longer = new_run(epochs=4, **misleading())
    Snapshotter(longer, folder=tmp_path / "second")
    resume(longer, tmp_path / "first", device=NUMPY)
    longer.run()
    best, brought, last = (
        load_model(tmp_path / name, device="numpy").predict(images()["x_test"])
        for name in ("first", "second", "second/last.safetensors")
    )
    assert longer.decision.best_epoch == best_epoch
    assert np.array_equal(best, brought) and not np.allclose(best, last)


def test_no_run_overwrites_another(tmp_path):
    first = new_run(**misleading())
    Snapshotter(first, folder=tmp_path)

    def intrude(step):
        rival = new_run(**misleading())
        Snapshotter(rival, folder=tmp_path)
        resume(rival, tmp_path, device=NUMPY)
        with pytest.raises(SnapshotError, match="Another run is writing"):
            rival.run()

    AtStep(first, lambda step: step == 2 and intrude(step))
    trained(first)
    files = {file: file.read_bytes() for file in tmp_path.iterdir()}
    for start in (None, "best.safetensors"):
        second = new_run(**misleading())
        Snapshotter(second, folder=tmp_path)
        resume(second, tmp_path / start, device=NUMPY) if start else second.initialize(device=NUMPY)
        with pytest.raises(SnapshotError, match="another run, or later ones"):
            second.run()
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == files
    first.decision.max_epochs = 4
    first.run()
    assert len(resumed(tmp_path, **misleading()).decision.history) == 4


class Keeper(Unit):
    STATE = ("value",)
    value = None

    def __init__(self, workflow, value=None):
        super().__init__(workflow)
        self.value = value
        workflow.link_after_step(self)

    def run(self):
        pass


def test_units_keep_any_plain_state_also_where_they_share_a_name(path):
    values = [
        {"$tensor": (1, {2.5}, b"\0"), 3: [-np.inf, None, "é\ud800"], "big": 2**80},
        {
            "scalar": np.float32(0.1),
            "columns": np.arange(6, dtype=">i2").reshape(2, 3).T,
            "none": np.ones((0, 2)),
        },
    ]
    first, second = new_run(), new_run()
    keepers = [(Keeper(first, value), Keeper(second))[1] for value in values]
    first.initialize(device=NUMPY)
    save_snapshot(first, path)
    resume(second, path, device=NUMPY)
    np.testing.assert_equal([keeper.value for keeper in keepers], values)
    assert type(keepers[1].value["scalar"]) is np.float32
    with pytest.raises(SnapshotError, match="the workflow has no unit 'Keeper'"):
        resumed(path)


@pytest.mark.parametrize("value", [object(), np.array(["text"])], ids=type)
def test_state_that_cannot_be_kept_stops_the_run_at_its_first_step(tmp_path, value):
    workflow = new_run()
    Keeper(workflow, [value])
    Snapshotter(workflow, folder=tmp_path)
    with pytest.raises(ConfigError, match="cannot keep 'Keeper/value/0'"):
        trained(workflow)
    assert workflow.loader.run_calls == 1


def changed(number, **settings):
    return [layer | settings if index == number else layer for index, layer in enumerate(LAYERS)]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"layers": changed(0, n_kernels=5)}, "'n_kernels' of layer 1 is 4 in the snapshot and 5 here"),
        ({"layers": changed(1, activation="tanh")}, "'activation' of layer 2"),
        ({"layers": changed(2, type="max_pooling")}, "'type' of layer 3"),
        ({"layers": LAYERS[1:]}, "5 layers, and the workflow 4"),
        ({"arrays": images(shape=(9, 6, 2))}, r"shape \[6, 6, 2\]"),
        ({"arrays": images(train=45)}, "32 training samples"),
        (
            {"arrays": {k: np.char.upper(v) if k[0] == "y" else v for k, v in images().items()}},
            "classes are",
        ),
    ],
)
def test_a_workflow_that_does_not_fit_is_refused_and_left_alone(path, settings, cause):
    save_snapshot(trained(new_run(epochs=1)), path)
    workflow = new_run(**settings)
    workflow.initialize(device=NUMPY)
    before = outcome(workflow)
    with pytest.raises(SnapshotError, match=f"does not fit the workflow: .*{cause}"):
        resume(workflow, path)
    assert outcome(workflow) == before


def test_a_table_with_its_columns_in_another_order_is_read_as_it_was(path, tmp_path):
    def run_on(*names):
        rows = ({"age": n * 7 % 20, "size": n % 3, "label": "ab"[n % 2]} for n in range(20))
        lines = [",".join(names), *(",".join(str(row.get(name, 1)) for name in names) for row in rows)]
        (tmp_path / "table.csv").write_text("\n".join(lines))
        config = {"data_path": tmp_path / "table.csv"}
        return StandardWorkflow(layers=LAYERS[-1:], loader_config=config, decision_config={"max_epochs": 1})

    save_snapshot(first := trained(run_on("age", "size", "label")), path)
    for is_initialized in (False, True):
        turned = run_on("size", "age", "label")
        if is_initialized:
            turned.initialize(device=NUMPY)
        resume(turned, path, device=NUMPY)
        assert np.array_equal(turned.loader.raw_samples(range(20)), first.loader.raw_samples(range(20)))
    with pytest.raises(UserError, match="no column 'age'"):
        resume(run_on("weight", "size", "label"), path, device=NUMPY)


def test_a_fault_that_shows_late_changes_nothing_either(path):
    save_snapshot(trained(new_run(epochs=1)), path)
    forge(path, lambda d, t: d["units"]["decision"]["state"].update({"train/surprise": 1}))
    workflow = new_run()
    workflow.initialize(device=NUMPY)
    before = outcome(workflow), workflow.loader.get_state()["next_minibatch"]
    with pytest.raises(SnapshotError, match="surprise"):
        resume(workflow, path)
    assert (outcome(workflow), workflow.loader.get_state()["next_minibatch"]) == before


def test_how_a_net_trains_may_change(path):
    save_snapshot(first := trained(new_run(changed(0, frozen=True), epochs=1)), path)
    workflow = resumed(path, layers=changed(3, dropout_ratio=0.4), loader={"minibatch_size": 7})
    assert np.array_equal(workflow["conv"].weights, first["conv"].weights)
    workflow.run()
    assert len(workflow.decision.history) == 3


def test_an_initialized_workflow_must_have_the_stored_seed(path):
    save_snapshot(trained(new_run(epochs=1)), path)
    prng.seed(1)
    with pytest.raises(SnapshotError, match="seed 0"):
        resume(trained(new_run(epochs=1)), path)


class Threads(Peers):
    """Processes, played by threads."""

    size = 2

    def __init__(self, rank, barrier, board):
        self.rank, self.barrier, self.board = rank, barrier, board

    def gather(self, value):
        self.board[self.rank] = copy.deepcopy(value)
        self.barrier.wait(120)
        values = list(self.board)
        self.barrier.wait(120)
        return values

    def sum(self, values):
        values[...] = sum(self.gather(values))


def test_peers_stop_at_one_step_when_one_is_signalled_and_only_the_first_writes(tmp_path):
    barrier, board, stopped_at = threading.Barrier(2), [None, None], {}

    def process(rank):
        workflow = new_run()
        workflow.peers = Threads(rank, barrier, board)
        AtStep(
            workflow, lambda step: (rank, step) == (1, 6) and snapshotter._note_signal(signal.SIGTERM, None)
        )
        snapshotter = Snapshotter(workflow, folder=tmp_path / str(rank), interval=3600 * rank)
        try:
            trained(workflow)
        except SystemExit:
            stopped_at[rank] = workflow.loader.run_calls

    threads = [threading.Thread(target=process, args=(rank,)) for rank in range(2)]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    assert stopped_at == {0: 9, 1: 9} and [folder.name for folder in tmp_path.iterdir()] == ["0"]
    alone = resumed(tmp_path / "0")
    assert alone.updater.update_count == 7
    alone.run()
    assert_close(alone["head"].weights, trained(new_run())["head"].weights, 1e-3)


FIXTURE = Path(__file__).with_name("version_1.safetensors")


def test_version_1_opens_for_ever(tmp_path):
    """Never regenerate these fixtures: they stand for the files that an earlier release wrote."""
    expected = json.loads(FIXTURE.with_suffix(".json").read_text())
    assert opened(FIXTURE)[0]["format_version"] == "1"
    model = load_model(FIXTURE, device="numpy")
    assert model.class_names == ["ant", "bee", "cow"]
    assert_close(model.predict(images()["x_test"][:2]), expected["probabilities"], 1e-5)
    workflow = resumed(shutil.copy(FIXTURE, tmp_path), **expected["settings"])
    assert (prng.current_seed(), workflow.updater.update_count) == (11, 5)
    workflow.run()
    assert_close([epoch["train_loss"] for epoch in workflow.decision.history], expected["train_losses"], 1e-4)
