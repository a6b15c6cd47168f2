"""`veles_lite.runs`, called from Python. It shares the command line's fixtures, and is compared with it."""

import contextlib
import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.cli.test_running import HAND_WIRED
from veles_lite import load_model
from veles_lite.config import root
from veles_lite.error import ConfigError
from veles_lite.runs import Callback, Run
from veles_lite.search import Choice


@pytest.fixture
def run(cli):
    return Run("tiny.py", backend="numpy")


def test_a_run_gives_the_command_lines_results_and_prints_nothing(run, tiny, capsys):
    result = dataclasses.replace(run, random_seed=3, out="mine").train()
    assert capsys.readouterr() == ("", "")
    assert result.folder == Path("mine") and result.values == json.loads(
        Path("mine/results.json").read_text()
    )
    assert result.values["weights_sha256"] == tiny("-r", 3).results["weights_sha256"]
    data = np.load("my_data.npz")
    predicted = load_model(result.folder, device="numpy").predict(data["x_test"]).argmax(1)
    assert result.test["accuracy"] == (predicted == data["y_test"]).mean()
    assert result.validation["loss"] == result.epochs[result.best_epoch - 1]["validation_loss"]


def test_a_stored_run_resumes_with_its_settings_and_is_tested(run):
    run = dataclasses.replace(run, overrides={"root.tiny.layers[2][<-].learning_rate": 0.01})
    straight, first = run.train(), dataclasses.replace(run, epochs=1).train()
    resumed = Run("tiny.py", backend="numpy", snapshot=first.folder, epochs=2).train()
    assert resumed.folder == first.folder and len(resumed.epochs) == 2
    assert resumed.values["weights_sha256"] == straight.values["weights_sha256"]
    assert Run("tiny.py", backend="numpy", snapshot=first.folder).test().test == straight.test


def test_runs_in_one_process_leave_no_settings_and_no_files_behind(run):
    Path("helper.py").write_text("from veles_lite.config import root\nroot.helper.width = 4")
    Path("tiny.py").write_text("import helper\n" + Path("tiny.py").read_text())
    seen = []

    class Spy(Callback):
        def on_finished(self, job, result):
            seen.append((job.workflow.forwards[0].n_kernels, job.config["helper"]["width"]))

    changed = {'root.tiny.layers[0]["->"]["n_kernels"]': 2, "root.helper.width": 1}
    runs = [dataclasses.replace(run, overrides=each, keep_files=False) for each in ({}, changed, {})]
    first, _, last = (each.train(Spy()) for each in runs)
    assert seen == [(4, 4), (2, 1), (4, 4)] and first.folder is None
    assert first.values["weights_sha256"] == last.values["weights_sha256"]
    assert list(root.__content__) == ["common"] and not Path("runs").exists()


def test_callbacks_come_in_order_and_see_an_interruption(run):
    calls = []

    class Spy(Callback):
        def on_configured(self, job):
            calls.append("configured")

        def on_built(self, job):
            calls.append("built")

        def on_linked(self, job):
            calls.append("linked")

        def on_initialized(self, job):
            calls.append(job.device.backend)

        def on_epoch(self, job, epoch):
            raise KeyboardInterrupt

        @contextlib.contextmanager
        def around_run(self, job):
            try:
                yield
            except KeyboardInterrupt:
                calls.append(len(job.decision.history))
                raise

        def on_finished(self, job, result):
            calls.append("finished")

    with pytest.raises(KeyboardInterrupt):
        run.train(Spy())
    assert calls == ["configured", "built", "linked", "numpy", 1]


def test_folds_and_ensembles(run):
    run = dataclasses.replace(run, epochs=1)
    folds, ensemble = run.cross_validate(2), run.train_ensemble(2)
    losses = [fold.test["loss"] for fold in folds.runs]
    assert (folds.mean["loss"], folds.spread["loss"]) == pytest.approx(
        (np.mean(losses), np.std(losses, ddof=1))
    )
    assert sum(fold.values["samples"]["test"] for fold in folds.runs) == 100
    data = np.load("my_data.npz")
    predicted = load_model(ensemble.folder, device="numpy").predict(data["x_test"]).argmax(1)
    assert ensemble.test["accuracy"] == (predicted == data["y_test"]).mean()
    grown = dataclasses.replace(run, snapshot=ensemble.folder).train_ensemble(3)
    assert [member.folder.name for member in grown.runs] == ["member-1", "member-2", "member-3"]
    assert grown.runs[1].test == ensemble.runs[1].test


def test_a_search_writes_a_config_that_repeats_its_best_trial(run):
    space = {"root.tiny.layers[2][<-].learning_rate": Choice(0.0, 0.05)}
    best = dataclasses.replace(run, overrides=space, epochs=1, out="search").optimize(2)
    again = dataclasses.replace(run, settings=[Path("search/best.py")], epochs=1).train()
    assert again.validation[best.measure] == pytest.approx(best.score)


def test_a_loop_without_a_tester_scores_the_test_set_and_learns_nothing_from_it(cli):
    # Without its gate, this loop's gradient unit would learn from test samples unless the run skips it.
    Path("wired.py").write_text(HAND_WIRED.replace(".gate_skip = decision.gd_skip", ""))
    trained = Run("wired.py", backend="numpy", data="my_data.npz", epochs=1).train()
    tested = Run("wired.py", backend="numpy", snapshot=trained.folder).test()
    assert tested.values["weights_sha256"] == trained.values["weights_sha256"]
    data = np.load("my_data.npz")
    predicted = load_model(trained.folder / "last.safetensors", device="numpy").predict(data["x_test"])
    loss = -np.log(predicted[np.arange(20), data["y_test"]]).mean()
    assert tested.test["loss"] == pytest.approx(loss, rel=1e-4, abs=1e-6) and tested.best_epoch is None


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Run("tiny.py", epochs=0), "epochs must be a whole number, 1 or more"),
        (lambda: Run("tiny.py", "root.tiny.epochs=1"), "settings is a list"),
        (lambda: Run("tiny.py", data="x", download=True), "^data and download both"),
        (lambda: Run("tiny.py", keep_files=False, out="x"), "writes nothing"),
        (lambda: Run("tiny.py").test(), "with snapshot='FILE'"),
        (lambda: Run("tiny.py").train(print), "instances of Callback"),
        (lambda: Run("tiny.py").cross_validate(1), "number of folds"),
        (lambda: Run("mnsit").train(), "Did you mean 'mnist'"),
    ],
)
def test_mistakes_are_told_in_the_terms_of_python(cli, mistake, message):
    with pytest.raises(ConfigError, match=message):
        mistake()


def test_predict_executes_its_workflow_file_once(tiny, cli):
    tiny("--epochs", 1, "--out", "run")
    Path("loud.py").write_text("print('executed')\n" + Path("tiny.py").read_text())
    np.save("samples.npy", np.load("my_data.npz")["x_test"])
    outcome = cli("predict", "run", "samples.npy", "--workflow", "loud.py", "-a", "numpy")
    assert outcome.code == 0 and outcome.out.count("executed") == 1


def test_the_library_does_not_import_the_command_line(cli):
    script = """
import sys
from veles_lite import load_model
from veles_lite.runs import Run
load_model(Run("tiny.py", backend="numpy", epochs=1).train().folder, device="numpy", workflow="tiny.py")
sys.exit("veles_lite.cli" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
