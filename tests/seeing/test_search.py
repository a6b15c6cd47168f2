import signal

import numpy as np
import optuna
import pytest

from tests.support import device_for
from tests.training.nets import MLP, Probe, blobs, trained, workflow_of
from tests.training.test_hand_linked import by_hand
from veles_lite.error import ConfigError, UserError
from veles_lite.loader import TEST
from veles_lite.search import Choice, Range, defaults, optimize

NUMPY = device_for("numpy")
RELU = [{"type": "all2all_relu", "output_sample_shape": 8}, {"type": "softmax"}]


def searched(settings, trials, build=lambda settings: workflow_of(**settings), **options):
    return optimize(build, settings, trials=trials, device=NUMPY, **options)


def test_defaults_leave_the_settings_alone():
    rate = Range(0.1, 0.001, 1)
    settings = {"a": [rate, (1, Choice({"n": Range(2, 1, 3)}, None))], "b": rate}
    assert defaults(settings) == {"a": [0.1, (1, {"n": 2})], "b": 0.1}
    assert settings["a"][0] is rate and isinstance(settings["a"][1][1].default["n"], Range)
    assert (rate.log, Range(0.5, 0, 1).log, Range(1, 1, 999, log=False).log) == (True, False, False)
    assert type(Range(1, 0, 1.5).default) is float and type(Range(np.int64(1), 0, 2).default) is int


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Range(0.001, 0.1, 0.01), "low <= default <= high"),
        (lambda: Range(1, 0, np.inf), "finite numbers"),
        (lambda: Range("1", 0, 2), "finite numbers"),
        (lambda: Range(1, 0, 2, log=True), "above 0"),
        (lambda: Choice([1, 2]), "two or more"),
        (lambda: searched({"epochs": 1}, 1), "nothing to search"),
        (lambda: searched({"epochs": Range(1, 1, 2)}, 0), "at least 1"),
        (lambda: searched({"epochs": Range(1, 1, 2), "arrays": blobs(valid=0)}, 1), "validation_ratio"),
        (lambda: searched({"layers": Choice([{"type": "softmux"}], MLP)}, 3), "softmux"),
        (lambda: searched({"epochs": Range(1, 1, 2)}, 1, storage="nosuch://"), "cannot be opened"),
    ],
)
def test_mistakes(make, message):
    with pytest.raises(UserError, match=message):
        make()


def test_trials_are_scored_on_validation_and_poor_ones_pruned():
    probes = []

    def build(settings):
        workflow = workflow_of(**settings)
        probes.append(workflow.link_after_step(Probe(workflow, lambda: workflow.loader.minibatch_class)))
        return workflow

    rate = Range(1e-5, 1e-5, 1.0)
    gd = {"learning_rate": rate, "learning_rate_bias": rate}
    best = searched({"gd_config": gd, "epochs": 4, "decision_config": {"best_by": "loss"}}, 10, build)
    trials = best.study.trials
    assert trials[0].params == {"gd_config['learning_rate']": 1e-5} and len(trials) == 10
    assert best.settings["gd_config"] == dict.fromkeys(gd, *best.values.values())
    history = trained(workflow_of(**best.settings), NUMPY).decision.history
    assert (best.measure, best.score) == ("loss", min(epoch["validation_loss"] for epoch in history))
    assert best.score < trials[0].value / 1.5
    assert all(TEST not in probe.seen for probe in probes)
    steps = {t.state.name: len(probe.seen) for t, probe in zip(trials, probes, strict=True)}
    assert steps["PRUNED"] < steps["COMPLETE"] == 16


def test_a_trial_that_diverges_or_does_not_fit_fails_alone():
    misfit = [{"type": "conv", "n_kernels": 1, "kx": 9, "ky": 9}, {"type": "softmax"}]
    settings = Choice(
        {"layers": RELU, "gd_config": {"learning_rate": 1e30}}, {"layers": misfit}, {"layers": RELU}
    )
    best = searched({"net": settings}, 8, lambda settings: workflow_of(**settings["net"]))
    outcomes = {(trial.params["net"][0], trial.state.name) for trial in best.study.trials}
    assert outcomes == {("0", "FAIL"), ("1", "FAIL"), ("2", "COMPLETE")}
    assert best.settings == {"net": {"layers": RELU}} and best.measure == "accuracy"
    with pytest.raises(ConfigError, match=r"No trial came to an end.*The loss turned"):
        searched({"layers": RELU, "gd_config": {"learning_rate": Range(1e30, 1e30, 1e31)}}, 2)


def test_an_interrupted_trial_is_repeated(tmp_path):
    rates, settings = [], {"gd_config": {"learning_rate": Range(0.1, 0.001, 1.0)}}
    path = tmp_path / "a? 100%" / "study.db"

    def build(settings):
        rates.append(settings["gd_config"]["learning_rate"])
        if len(rates) in (1, 4):
            raise KeyboardInterrupt
        return workflow_of(**settings)

    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            searched(settings, 5, build, storage=path)
    best = searched(settings, 5, build, storage=path)
    assert rates[0] == rates[1] == 0.1 and rates[3] == rates[4] and len(set(rates)) == 5
    assert searched(settings, 5, build, storage=path).values == best.values and len(rates) == 7
    assert (
        len(searched(settings | {"epochs": 1}, 1, build, storage=path).study.trials) == 1 and path.is_file()
    )


def test_ctrl_c_while_a_trial_is_recorded_does_not_lose_it(tmp_path, monkeypatch, request):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    record, path = optuna.storages.RDBStorage.set_trial_state_values, tmp_path / "study.db"

    def interrupted(storage, trial_id, state, values=None):
        if state.name == "COMPLETE":
            signal.raise_signal(signal.SIGINT)
        return record(storage, trial_id, state, values)

    monkeypatch.setattr(optuna.storages.RDBStorage, "set_trial_state_values", interrupted)
    with pytest.raises(KeyboardInterrupt):
        searched({"epochs": Range(1, 1, 2)}, 3, storage=path)
    trials = optuna.load_study(study_name=None, storage=f"sqlite:///{path}").trials
    assert [trial.state.name for trial in trials] == ["COMPLETE"]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_hand_wired_loop_can_be_searched():
    def build(settings):
        workflow = by_hand()
        workflow["gd_softmax_2"].learning_rate = settings["rate"]
        return workflow

    best = searched({"rate": Range(0.01, 0.001, 0.1)}, 2, build)
    history = trained(build(best.settings), NUMPY)["Decision"].history
    assert best.score == pytest.approx(max(epoch["validation_accuracy"] for epoch in history))
