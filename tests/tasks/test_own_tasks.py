"""What the base class gives a user's task, and what it refuses."""

import ast
from pathlib import Path

import numpy as np
import pytest

import veles_lite
from tests.support import device_for
from veles_lite import load_model, prng
from veles_lite.error import ConfigError
from veles_lite.loader import TRAIN, VALID, ArrayLoader, describe
from veles_lite.tasks import Classes, Metric, Task, tasks
from veles_lite.znicz.standard_workflow import StandardWorkflow

pytestmark = pytest.mark.usefixtures("own_formats")
X = np.linspace(-2, 2, 120)[:, None]
GRADES = np.digitize(X[:, 0], [-1, 0, 1])


def trained(targets, y=GRADES, device="numpy", **keywords):
    prng.seed(0)
    workflow = StandardWorkflow(
        layers=[{"type": "softmax" if targets == "top" else "all2all", "learning_rate": 1}],
        loader_name="arrays",
        loader_config={"arrays": {"x_train": X, "y_train": y}, "targets": targets, "minibatch_size": 12},
        decision_config={"max_epochs": 15},
        **keywords,
    )
    workflow.initialize(device=device_for(device))
    workflow.run()
    return workflow


@pytest.fixture
def grades():
    class Grades(Task):
        """An output for each step of a scale says whether the grade is above it."""

        NAME, NOUN, LOSS, ACTIVATION = "grades", "grade", "binary", "sigmoid"
        METRICS = {"grades_off": Metric("grades off", ".2f", is_error=True), "accuracy": Metric("", "")}

        @classmethod
        def suits(cls, dataset):
            return dataset.answers.ndim == 1 and dataset.answers.max() == 3

        @classmethod
        def encode(cls, given):
            return given.values[:, None] > np.arange(3), ["poor", "fair", "good", "fine"]

        @classmethod
        def strata(cls, targets):
            return targets.sum(1)

        def decode(self, answers):
            return np.array(self.class_names)[(answers > 0.5).sum(1)]

        def measure(self, answers, targets):
            gaps = np.abs((answers > 0.5).sum(1) - targets.sum(1))
            return {"grades_off": gaps.mean(), "accuracy": (gaps == 0).mean()}

    return Grades


@pytest.mark.parametrize(
    ("loss", "device"),
    [(None, "cpu"), (None, "numpy"), ({"formula": "softplus(y) - target * y"}, "numpy")],
)
def test_a_built_in_loss_serves_another_task(grades, loss, device):
    workflow = trained("grades", device=device, loss_function=loss)
    score = workflow.decision.scores[VALID]
    assert score.accuracy > 0.8 and score.metrics == {"grades_off": pytest.approx(1 - score.accuracy)}
    assert score.baseline == {"accuracy": 0.25, "grades_off": 1}
    assert np.bincount(GRADES[workflow.loader.schedule_.members[VALID]]).tolist() == [3] * 4
    model = load_model(workflow, device="numpy")
    assert model.predict_classes([[-1.6], [0.5], [1.6]]).tolist() == ["poor", "good", "fine"]
    probabilities = model.predict([[-2], [2]])
    assert model.threshold is None and 0 < probabilities[0].max() < 0.1 and 0.9 < probabilities[1].min() <= 1
    assert model.task.record(np.full(3, np.nan), None) == {"grade": None}


def test_a_task_is_chosen_only_where_it_says_that_it_suits(grades):
    class Finer(grades):
        NAME = "finer"

    assert describe({"x_train": X, "y_train": GRADES}).targets == "grades"
    assert describe({"x_train": X, "y_train": GRADES % 3}).targets == "labels"
    assert describe({"x_train": X}).targets == "input"


def test_a_subclass_of_a_built_in_task_ranks_by_its_own_metric():
    class Top(Classes):
        NAME, METRICS = "top", {"top_2": Metric("top-2 accuracy", ".1%")}

        def measure(self, answers, targets):
            return {"top_2": (np.argsort(-answers)[:, :2] == targets[:, None]).any(1).mean()}

    decision = trained("top").decision
    assert decision.best_by == "top_2" and decision.scores[VALID].metrics == {"top_2": 1}
    assert decision.scores[VALID].confusion_matrix.sum() == 12


def test_an_epoch_whose_metric_is_nan_does_not_stay_the_best():
    gaps = iter([np.nan, 2, 1])

    class Late(Task):
        NAME, METRICS = "late", {"gap": Metric("gap", ".1f", is_error=True)}

        def measure(self, answers, targets):
            is_baseline = np.ptp(answers) == 0
            return {"gap": 9 if is_baseline else next(gaps, 3)}

    decision = trained("late").decision
    assert decision.history[0]["validation_metrics"] == {} and decision.best_epoch == 3


def test_the_default_loss_has_the_tasks_settings():
    type("Robust", (Task,), {"NAME": "robust", "LOSS": "huber", "LOSS_SETTINGS": {"delta": 0.25}})
    assert trained("robust").evaluator.delta == 0.25
    assert trained("robust", evaluator_config={"delta": 0.5}).evaluator.delta == 0.5


@pytest.mark.parametrize("backend", ["numpy", "cpu"])
@pytest.mark.parametrize(
    "pipeline",
    [
        ["random_horizontal_flip", {"type": "random_translate", "padding": 3}],
        [{"type": "center_crop", "size": (20, 25)}, "random_horizontal_flip", {"type": "resize", "size": 40}],
        [{"type": "random_resized_crop", "size": 48, "scale": (0.6, 1)}, {"type": "center_crop", "size": 44}],
    ],
)
def test_points_stay_on_their_pixels(pipeline, backend, rng):
    class Points(Task):
        NAME = "points"

        @classmethod
        def moved(cls, targets, regions):
            return (targets - regions[:, :2]) / (regions[:, 2:] - regions[:, :2])

    pixels, images = rng.integers((10, 13), (14, 19), (20, 2)), np.zeros((20, 24, 32, 1), np.float32)
    images[np.arange(20), *pixels.T] = 1
    arrays = {"x_train": images, "y_train": (pixels + 0.5) / (24, 32)}
    loader = ArrayLoader(None, arrays=arrays, targets="points", pipeline=pipeline, minibatch_size=8)
    loader.initialize(device=device_for(backend))
    for part, epoch in ((TRAIN, 1), (TRAIN, 2), (VALID, 1)):
        for batch, targets in loader.batches(part, epoch):
            size = batch.shape[1:3]
            centres = np.einsum("nyx,ayx->na", batch[..., 0], np.indices(size) + 0.5)
            assert np.abs(centres / batch.sum((1, 2)) - targets * size).max() < 0.2


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"NAME": "labels"}, "built-in task"),
        ({"ACTIVATION": "tanh"}, "ACTIVATION"),
        ({"METRICS": {"rmse": Metric("RMSE", ".3f")}}, "'rmse' exists"),
        ({"METRICS": {"odd": Metric("odd", ".3f")}}, "does not define measure"),
        ({"METRICS": {"odd": Metric("odd", "")}, "measure": lambda *_: {"even": 1}}, "measure gives 'even'"),
        ({"encode": classmethod(lambda cls, given: (given.values, []))}, "a row of numbers for each of 120"),
    ],
)
def test_mistakes_in_a_task_are_named(members, message):
    with pytest.raises(ConfigError, match=message):
        type("Faulty", (Task,), {"NAME": "faulty", **members})
        trained("faulty")


def test_no_module_outside_tasks_compares_targets_with_a_name():
    package, names, found = Path(veles_lite.__file__).parent, {task.NAME for task in tasks()}, []
    for path in package.rglob("*.py"):
        if path.parent.name == "tasks" or "targets" not in (text := path.read_text("utf-8")).lower():
            continue
        for node in (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Compare)):
            constants = {part.value for part in ast.walk(node) if isinstance(part, ast.Constant)}
            if constants & names and "targets" in ast.unparse(node).lower():
                found.append(f"{path.relative_to(package)}:{node.lineno}")
    assert found == []
