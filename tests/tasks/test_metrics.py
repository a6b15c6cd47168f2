"""A run's metrics are scikit-learn's, for what its model predicts."""

import numpy as np
import pytest
from sklearn import metrics
from sklearn.dummy import DummyClassifier, DummyRegressor

from tests.support import device_for
from tests.tasks.problems import TASKS, arrays_for, workflow_for
from tests.training.nets import trained
from veles_lite import load_model
from veles_lite.search import Range, optimize
from veles_lite.tasks.metrics import best_threshold, roc_auc


def of_sklearn(task, truth, predictions, chosen):
    if task in ("l1", "huber", "mse", "formula"):
        scores = (metrics.r2_score, metrics.root_mean_squared_error, metrics.mean_absolute_error)
        return {
            name: score(truth, predictions) for name, score in zip(("r2", "rmse", "mae"), scores, strict=True)
        }
    figures = {}
    if task == "masks":
        truth, chosen = truth[truth != 255], np.array(chosen)[truth != 255]
        figures["mean_iou"] = metrics.jaccard_score(truth, chosen, average="macro")
    if task in ("rare", "yes_no", "tags"):
        figures["roc_auc"] = metrics.roc_auc_score(
            truth, predictions if task == "tags" else predictions[:, -1]
        )
    if task != "tags":
        figures["accuracy"] = metrics.accuracy_score(truth, chosen)
        figures["balanced_accuracy"] = metrics.balanced_accuracy_score(truth, chosen)
    return figures | {
        f"{mean}_f1": metrics.f1_score(truth, chosen, average=mean, zero_division=0)
        for mean in ("macro", "micro")
    }


def answers_in(task, part):
    values = arrays_for(task)[f"y_{part}"]
    return (values == "sick").astype(int) if task == "yes_no" else values


def scored_by_sklearn(task, model, part):
    samples = arrays_for(task)[f"x_{part}"]
    chosen = model.class_names and model.predict_classes(samples)
    return of_sklearn(task, answers_in(task, part), model.predict(samples), chosen)


def guessed_by_sklearn(task):
    train, test = answers_in(task, "train"), answers_in(task, "test")
    if test.dtype.kind == "f":
        return of_sklearn(task, test, DummyRegressor().fit(train, train).predict(test), None)
    known = train[train != 255] if task == "masks" else train
    chosen = DummyClassifier().fit(known, known).predict(test.ravel() if task == "masks" else test)
    return of_sklearn(task, test, np.zeros((len(test), 3)), chosen.reshape(test.shape))


def with_accuracy(figures, accuracy):
    return figures | ({} if accuracy is None else {"accuracy": accuracy})


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("backend", ["numpy", "cpu"])
def test_metrics_and_baselines(task, backend):
    workflow = trained(workflow_for(task, epochs=4), device_for(backend))
    results = workflow.gather_results()
    workflow.best_weights.restore()
    model, best = load_model(workflow, device="numpy"), results["epochs"][results["best_epoch"] - 1]
    for part, reported in (
        ("test", with_accuracy(results["test_metrics"], results["test_accuracy"])),
        ("valid", with_accuracy(best["validation_metrics"], best["validation_accuracy"])),
    ):
        assert reported == pytest.approx(scored_by_sklearn(task, model, part), abs=1e-5)
    assert results["test_baseline"] == pytest.approx(guessed_by_sklearn(task), abs=1e-5)
    assert model.threshold == results["threshold"] == best.get("threshold")
    assert (model.threshold not in (None, 0.5)) == (task in ("rare", "yes_no", "tags"))


@pytest.mark.parametrize(
    ("task", "asked", "used", "choose"),
    [
        ("rare", None, "roc_auc", max),
        ("classes", None, "balanced_accuracy", max),
        ("tags", None, "micro_f1", max),
        ("masks", None, "mean_iou", max),
        ("classes", "macro_f1", "macro_f1", max),
        ("mse", "mae", "mae", min),
        ("mse", "r2", "r2", max),
    ],
)
def test_epochs_are_ranked_by_any_metric(task, asked, used, choose):
    workflow = workflow_for(
        task, epochs=6, decision_config={"best_by": asked}, gd_config={"learning_rate": 0.8}
    )
    results = trained(workflow, device_for("numpy")).gather_results()
    values = [epoch["validation_metrics"][used] for epoch in results["epochs"]]
    assert (
        results["best_by"] == used and values[results["best_epoch"] - 1] == choose(values) != sum(values) / 6
    )


def test_a_search_follows_the_metric():
    best = optimize(
        lambda gd: workflow_for("tags", gd_config=gd),
        {"learning_rate": Range(1e-4, 1e-4, 1.0)},
        trials=3,
        device=device_for("numpy"),
    )
    history = trained(workflow_for("tags", gd_config=best.settings), device_for("numpy")).decision.history
    assert best.measure == "micro_f1"
    assert best.score == pytest.approx(max(epoch["validation_metrics"]["micro_f1"] for epoch in history))


def test_roc_auc_counts_ties_by_half(rng):
    scores, is_yes = rng.integers(0, 4, (200, 3)) / 4, rng.random((200, 3)) < 0.2
    assert roc_auc(scores, is_yes) == pytest.approx(metrics.roc_auc_score(is_yes, scores))
    assert roc_auc(scores, np.zeros_like(is_yes)) is None


def test_the_threshold_of_rare_yeses_is_their_share(rng):
    """Calibrated probabilities have their best balanced accuracy there."""
    is_yes = rng.random((200_000, 1)) < 0.02
    logits = rng.standard_normal(is_yes.shape) + 1.5 * is_yes
    predictions = 1 / (1 + 49 * np.exp(1.5**2 / 2 - 1.5 * logits))
    assert best_threshold(predictions, is_yes) == pytest.approx(0.02, rel=0.15)
    assert (
        0.3 < best_threshold(np.array([[0.1], [0.2], [0.8], [0.9]]), np.array([[0], [0], [1], [1]]) > 0) < 0.7
    )
