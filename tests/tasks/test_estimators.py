"""The estimators within scikit-learn."""

import contextlib
import gc
import pickle
import weakref

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_diabetes, load_digits, load_iris, make_multilabel_classification
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from veles_lite import import_model, load_model, prng
from veles_lite.estimators import Classifier, Regressor
from veles_lite.support.remedies import keyword, remedy

EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": "Repeated rows fill other minibatches than weighted "
    "ones.",
}
QUICK = {"epochs": 15, "device": "numpy"}


@parametrize_with_checks(
    [Classifier(**QUICK), Regressor(**QUICK)],
    expected_failed_checks=lambda _: EXPECTED_FAILURES,
    xfail_strict=True,
)
def test_sklearns_checks(estimator, check):
    check(estimator)


@pytest.mark.full
@parametrize_with_checks(
    [Classifier(), Regressor()], expected_failed_checks=lambda _: EXPECTED_FAILURES, xfail_strict=True
)
def test_sklearns_checks_with_the_defaults(estimator, check):
    check(estimator)


def test_a_pipeline_is_searched_in_two_processes():
    pipeline = make_pipeline(StandardScaler(), Classifier(epochs=20))
    search = GridSearchCV(
        pipeline, {"classifier__learning_rate": [1e-6, 0.01]}, cv=2, n_jobs=2, error_score="raise"
    )
    search.fit(*load_iris(return_X_y=True))
    assert search.best_params_ == {"classifier__learning_rate": 0.01} and search.best_score_ > 0.9


def test_images_pickle_and_leave_no_trace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    digits, drawn = load_digits(), prng.get().random()
    prng.seed(0)
    model = Classifier(epochs=4, random_state=5).fit(
        digits.images[:1200], digits.target[:1200].astype(np.int8)
    )
    copy, samples = pickle.loads(pickle.dumps(model)), digits.images[1200:]
    assert model.score(samples, digits.target[1200:]) > 0.9 and model.predict(samples).dtype == np.int8
    assert np.array_equal(copy.predict_proba(samples), model.predict_proba(samples))
    assert model.transform(samples).shape == (597, 128) and len(model.get_feature_names_out()) == 128
    assert not list(tmp_path.iterdir()) and (prng.current_seed(), prng.get().random()) == (0, drawn)


def test_a_data_frame_with_text_and_gaps(rng):
    towns, sizes = rng.choice(["Ulm", "Kiel", "Jena"], 300), rng.uniform(20, 90, 300)
    frame = pd.DataFrame({"town": towns, "size": np.where(np.arange(300) % 30, sizes, np.nan)})
    is_dear = pd.Series(sizes + 30 * (towns == "Ulm") > 65)
    model = Classifier(**QUICK).fit(frame, is_dear)
    assert model.score(frame, is_dear) > 0.9 and model.predict(frame).dtype == bool
    assert model.partial_fit(frame[:5], is_dear[:5]).score(frame, is_dear) > 0.85
    assert list(model.feature_names_in_) == ["town", "size"]


def test_a_saved_model_reads_tables_and_predicts_like_the_estimator(rng, tmp_path):
    frame = pd.DataFrame({"town": rng.choice(["Ulm", "Kiel", "Jena"], 60), "size": rng.uniform(20, 90, 60)})
    estimator = Classifier(epochs=2, device="numpy").fit(frame, np.where(frame["size"] > 50, "dear", "cheap"))
    estimator.save_model(tmp_path / "model.safetensors")
    model = load_model(tmp_path / "model.safetensors", device="numpy")
    assert model.class_names == ["cheap", "dear"]
    assert model.predict(frame) == pytest.approx(estimator.predict_proba(frame), abs=1e-6)


def test_partial_fit_learns_from_batches_that_lack_classes(rng):
    samples, labels = load_iris(return_X_y=True)
    names, model = np.array(["c", "a", "b"])[labels], Classifier(learning_rate=0.01, device="numpy")
    model.partial_fit(samples[::2], names[::2], classes=["a", "b", "c", "unseen"])
    for rows in rng.integers(0, 150, (120, 3)):
        model.partial_fit(samples[rows], names[rows])
    assert model.score(samples, names) > 0.85 and model.predict_proba(samples).shape == (150, 4)
    assert len(model.history_) == 121 and model._learnt.optimizer_state["update_count"] == 123


def test_several_targets_in_their_own_units():
    samples, values = load_diabetes(return_X_y=True)
    both = np.column_stack([values, 1e-3 * samples[:, 2]])
    model = Regressor(loss="huber", **QUICK).fit(samples, both)
    assert model.predict(samples).shape == both.shape and model.score(samples, both) > 0.7


def test_several_labels_and_sample_weights():
    samples, tags = make_multilabel_classification(300, n_classes=3, length=200, random_state=0)
    flipped = np.concatenate([tags, 1 - tags])
    model = Classifier(**QUICK).fit(np.tile(samples, (2, 1)), flipped, sample_weight=np.repeat([1, 0], 300))
    assert (model.predict(samples) == tags).mean() > 0.9


def test_an_imported_net_gets_a_head_and_takes_its_own_layout():
    torch.manual_seed(0)
    module = torch.nn.Sequential(
        torch.nn.Conv2d(2, 8, 3), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(288, 1000)
    ).eval()
    digits = load_digits()
    samples = np.stack([digits.images, digits.images[:, ::-1]], 1) / 16
    net = import_model(module, torch.zeros(1, 2, 8, 8))
    model = Classifier(net, epochs=5, learning_rate=0.01, device="numpy").fit(samples, digits.target)
    assert model.score(samples, digits.target) > 0.95 and model.transform(samples[:2]).shape == (2, 288)


@pytest.mark.parametrize("kind", ["array", "fit first", "numbers of a table", "text of a table"])
def test_a_column_counts_from_the_batch_in_which_it_first_varies(kind, rng):
    y = np.arange(120) % 2
    samples = np.column_stack([7 + 1e4 * y, rng.standard_normal(120)])
    if "table" in kind:
        telling = samples[:, 0] if "numbers" in kind else np.where(y, "on", "off")
        samples = pd.DataFrame(
            {"telling": telling, "noise": samples[:, 1], "town": rng.choice(["a", "b"], 120)}
        )
    model = Classifier(epochs=1, learning_rate=0.01, device="numpy")
    if kind == "fit first":
        model.fit(samples[::2], np.arange(60) == 0)
    else:
        model.partial_fit(samples[::2], y[::2], classes=[0, 1])
    for _ in range(6):
        model.partial_fit(samples, y)
    assert model.score(samples, y) == pickle.loads(pickle.dumps(model)).score(samples, y) == 1


@pytest.mark.parametrize("dtype", ["float64", "Float64"])
def test_a_gap_that_training_did_not_have_gets_the_median(dtype, rng):
    frame = pd.DataFrame(rng.standard_normal((45, 2)), columns=["a", "b"]).astype(dtype)
    y, filled = np.array(frame.a > 0), frame.copy()
    frame.iloc[3, 1], filled.iloc[3, 1] = np.nan, frame.b[15:].median()
    model = Classifier(epochs=2, device="numpy")
    assert np.isfinite(cross_val_score(model, frame, y, cv=3, error_score="raise")).all()
    model.fit(frame[15:], y[15:])
    assert np.array_equal(model.predict_proba(frame), model.predict_proba(filled))
    assert len(model.partial_fit(frame, y).history_) == 3


def test_class_weights_are_found_as_a_dict_finds_them(rng):
    samples, y = rng.standard_normal((20, 2)), np.arange(20) % 2

    def probabilities_with(weights, kind):
        model = Classifier(class_weight=weights, epochs=1, device="numpy")
        return model.fit(samples, y.astype(kind)).predict_proba(samples)

    expected = probabilities_with([1, 5], int)
    assert not np.allclose(expected, probabilities_with(None, int))
    for weights, kind in (({0: 1, 1: 5}, bool), ({1: 5}, float), ({False: 1, True: 5, 2: 9}, int)):
        assert np.array_equal(probabilities_with(weights, kind), expected)
    with pytest.raises(ValueError, match="class_weight names 2"):
        probabilities_with({2: 5}, int)


@pytest.mark.parametrize("layers", [None, [{"type": "max_pooling", "kx": 2, "ky": 2}, {"type": "softmax"}]])
def test_a_fit_lets_go_of_its_data_without_the_collector_even_if_it_fails(layers, rng):
    samples = rng.random((40, 3), np.float32)
    held = weakref.ref(samples)
    gc.disable()
    try:
        with contextlib.suppress(ValueError):
            Classifier(layers, epochs=1, device="numpy").fit(samples, np.arange(40) % 2).predict(samples)
        del samples
        assert held() is None
    finally:
        gc.enable()


def test_groups_stay_on_one_side_of_the_validation_split(rng):
    groups = np.arange(200) % 20
    samples, y = np.eye(20)[groups] + rng.normal(0, 0.01, (200, 20)), groups % 2
    model = Classifier(epochs=4, learning_rate=0.02, validation_ratio=0.4, device="numpy")
    assert model.fit(samples, y).history_[-1]["validation_accuracy"] == 1
    assert model.fit(samples, y, groups=groups).history_[-1]["validation_accuracy"] < 0.9


def test_advice_names_the_estimators_own_parameters():
    with Regressor()._sklearn_errors():
        assert remedy("{}", keyword("loss_function", "l1")) == "loss='l1'"
        assert remedy("{}", keyword("ignore_columns", ["id"])) == ""


def test_partial_fit_learns_from_a_column_that_is_empty_in_the_first_batch(rng):
    import pandas as pd

    frame = pd.DataFrame({"late": rng.normal(size=300), "kind": rng.choice(["a", "b"], 300)})
    y = frame["late"].to_numpy() > 0
    model = Classifier(device="numpy").partial_fit(frame[:30].assign(late=np.nan), y[:30], classes=[0, 1])
    for _ in range(5):
        model.partial_fit(frame, y)
    assert model.score(frame, y) > 0.9


def test_a_net_of_doubles_keeps_its_digits(rng):
    from veles_lite.config import root
    from veles_lite.net import Net

    net = Net.from_layers([{"type": "all2all", "output_sample_shape": 1}], (2,), dtype="float64")
    x = 1.7e9 + rng.random((20, 2))
    y = net.run(x, device="numpy")[:, 0]
    model = Regressor(net, learning_rate=0, epochs=1, device="numpy").fit(x, y).partial_fit(x, y)
    np.testing.assert_allclose(model.predict(x), y, atol=1e-3, rtol=0)
    assert root.common.engine.precision_type == "float"


DROPPING = [
    {"type": "all2all_relu", "output_sample_shape": 8},
    {"type": "dropout", "dropout_ratio": 0.3},
]


@pytest.mark.parametrize(("kind", "device"), [(Classifier, "ocl"), (Classifier, "numpy"), (Regressor, "ocl")])
def test_partial_fit_learns_the_same_in_an_open_workflow_as_in_a_new_one(kind, device, rng):
    samples = rng.standard_normal((200, 3))
    samples[:100, 2] = 0  # This column gets its scale later.
    y, given = (samples[:, 0] > 0) * 1, samples.copy()
    layers = [*DROPPING, {"type": "softmax" if kind is Classifier else "all2all"}]
    kept, rebuilt = (
        kind(layers, minibatch_size=8, device=device).fit(samples[:8], np.arange(8) % 2) for _ in "ab"
    )
    runs = []
    for start, count, rate, weighs in [
        *((0, 30, 0.01, False), (30, 30, 0.01, False), (60, 11, 0.01, False), (0, 40, 0.01, False)),
        *((100, 40, 0.01, False), (0, 40, 0.1, False), (0, 40, 0.1, True), (50, 30, 0.1, True)),
    ]:
        rows, rebuilt = slice(start, start + count), pickle.loads(pickle.dumps(rebuilt))
        weights = rng.random(count) if weighs else None
        for each in (kept, rebuilt):
            each.set_params(learning_rate=rate).partial_fit(samples[rows], y[rows], sample_weight=weights)
        runs.append(kept._trained["run"])
    assert [runs.index(run) for run in runs] == [0, 0, 0, 3, 4, 5, 6, 6] and np.array_equal(samples, given)
    assert np.array_equal(kept.transform(samples), rebuilt.transform(samples))
    assert [x["train_loss"] for x in kept.history_] == [x["train_loss"] for x in rebuilt.history_]


def test_a_partial_fit_that_diverges_leaves_the_net_as_it_was(rng):
    samples = rng.standard_normal((400, 3))
    models = [Regressor(optimizer="sgd", epochs=1, device="numpy").fit(samples, samples[:, 0]) for _ in "ab"]
    for model in models:
        model.partial_fit(samples, samples[:, 0])
    with pytest.raises(ValueError, match="The loss turned"):
        models[0].partial_fit(samples * 1e15, samples[:, 0])
    assert np.array_equal(*(model.partial_fit(samples, samples[:, 0]).predict(samples) for model in models))


def test_many_samples_get_the_answers_that_few_do(rng):
    samples = rng.standard_normal((5000, 3), np.float32)
    model = Classifier(epochs=1, device="numpy").fit(samples[:99], samples[:99, 0] > 0)
    assert model.predict_proba(samples) == pytest.approx(model.model_.predict(samples), abs=1e-6)
    assert sorted(model._models._models) == [32, 4096]
    for wrong, message in (
        (samples[:, :2], "3 features"),
        (samples * np.nan, "NaN"),
        (samples[:0], "0 sample"),
    ):
        with pytest.raises(ValueError, match=message):
            model.predict(wrong)


@pytest.mark.parametrize("kind", [Classifier, Regressor])
def test_input_precision_holds_in_training_and_prediction(kind, rng):
    samples, y = rng.standard_normal((20, 3)), np.arange(20) % 2
    exact, rounded = (
        kind(epochs=2, input_precision=name, device="numpy").fit(samples, y).partial_fit(samples, y)
        for name in (None, "float16")
    )
    assert 0 < np.abs(exact.transform(samples) - rounded.transform(samples)).max() < 0.05
    assert rounded.model_.trained.executable.graph.nodes[0].settings["input_precision"] == "float16"
    with pytest.raises(ValueError, match="input_precision"):
        kind(input_precision="quick", device="numpy").fit(samples, y)
