"""Each loss and its gradient against PyTorch, with weights and with spare rows."""

import numpy as np
import pytest
import torch
from torch.nn import functional
from zope.interface import implementer

from tests.support import assert_close, device_for, poison
from tests.tasks.problems import DENSE, PIXELS, TASKS, arrays_for, workflow_for
from tests.training.nets import blobs, trained, workflow_of
from veles_lite import load_model
from veles_lite.accelerated_units import INumpyUnit
from veles_lite.config import root
from veles_lite.dummy import DummyWorkflow
from veles_lite.error import BadFormatError, ConfigError, LoaderError
from veles_lite.memory import Array
from veles_lite.znicz import evaluator as evaluators

ROWS, SIZE = 6, 4
dtypes = pytest.mark.parametrize("dtype", [np.float32, np.float64])
weighted = pytest.mark.parametrize("is_weighted", [False, True])


def assert_matches_torch(evaluator, device, logits, arrays, loss_of, weights=None):
    """Compare with `loss_of`, which gets the rows that hold samples. The other rows are filled with NaN."""
    logits = logits.copy()
    logits[SIZE:] = np.nan
    for name, values in ({"output": logits} | arrays).items():
        setattr(evaluator, name, Array(values.copy()))
    if weights is not None:  # Weights are looked up by sample index, which differs from the row.
        evaluator.sample_weights, evaluator.indices = (
            Array(weights[::-1].astype(logits.dtype)),
            Array(np.int32([5, 4, 3, 2, -1, -1])),
        )
    evaluator.batch_size = SIZE
    evaluator.initialize(device=device)
    poison(evaluator.err_output)
    evaluator.run()
    leaf = torch.tensor(logits[:SIZE], dtype=torch.float64, requires_grad=True)
    (loss := loss_of(leaf)).backward()
    assert_close(evaluator.err_output[:SIZE], leaf.grad.numpy())
    assert not evaluator.err_output[SIZE:].any()
    assert_close(logits.dtype.type(evaluator.take_score().loss), loss.item())


def mean_of(losses, weights, masses=None):
    weights = torch.ones(SIZE) if weights is None else torch.tensor(weights[:SIZE])
    return (losses * weights).sum() / (weights if masses is None else weights * masses).sum()


@pytest.mark.kernels
@dtypes
@weighted
@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_softmax_with_class_weights(device, rng, dtype, is_weighted, smoothing):
    logits, labels = rng.standard_normal((ROWS, 5)).astype(dtype), np.int32([4, 0, 2, 2, 1, 3])
    classes, weights = rng.uniform(0.2, 4, 5), rng.uniform(0, 3, ROWS) if is_weighted else None
    arrays = {"logits": logits, "labels": labels, "max_idx": logits.argmax(1).astype(np.int32)}
    arrays["output"] = torch.tensor(logits).softmax(1).numpy()

    def loss_of(y):
        given = {
            "target": torch.tensor(labels[:SIZE]).long(),
            "weight": torch.tensor(classes),
            "label_smoothing": smoothing,
        }
        if weights is None:
            return functional.cross_entropy(y, **given)
        return mean_of(
            functional.cross_entropy(y, **given, reduction="none"), weights, given["weight"][given["target"]]
        )

    evaluator = evaluators.EvaluatorSoftmax(DummyWorkflow(), class_weights=classes, label_smoothing=smoothing)
    assert_matches_torch(evaluator, device, logits, arrays, loss_of, weights)


def binary(**options):
    return lambda y, target: functional.binary_cross_entropy_with_logits(
        y, target, reduction="none", **options
    )


ELEMENTWISE = {
    "binary": (evaluators.EvaluatorBinary, {}, (1,), binary()),
    "binary with a weight of yes": (
        evaluators.EvaluatorBinary,
        {"class_weights": [2, 7]},
        (1,),
        binary(pos_weight=torch.tensor(3.5)),
    ),
    "tags": (
        evaluators.EvaluatorBinary,
        {"class_weights": [1, 2, 5]},
        (3,),
        binary(pos_weight=torch.tensor([1.0, 2, 5])),
    ),
    "binary images": (
        evaluators.EvaluatorBinary,
        {"class_weights": 3},
        (5, 4, 1),
        binary(pos_weight=torch.tensor(3.0)),
    ),
    "l1": (evaluators.EvaluatorL1, {}, (19,), torch.nn.L1Loss(reduction="none")),
    "huber": (evaluators.EvaluatorHuber, {"delta": 2.5}, (3, 2, 3), torch.nn.HuberLoss("none", 2.5)),
    "formula": (
        evaluators.EvaluatorFormula,
        {"formula": "log(cosh(y - target))"},
        (1,),
        lambda y, target: (y - target).cosh().log(),
    ),
    "quantile": (
        evaluators.EvaluatorFormula,
        {"formula": "max(0.9 * (target - y), 0.1 * (y - target))"},
        (1,),
        lambda y, target: torch.maximum(0.9 * (target - y), 0.1 * (y - target)),
    ),
}


@pytest.mark.parametrize(("dtype", "is_weighted"), [(np.float32, False), (np.float64, True)])
@pytest.mark.parametrize(  # Oclgrind gets the optimised choices of a quantile's gradient wrong.
    "name",
    [pytest.param(name, marks=() if name == "quantile" else pytest.mark.kernels) for name in ELEMENTWISE],
)
def test_losses_of_single_values(device, rng, dtype, is_weighted, name):
    cls, settings, shape, torch_loss = ELEMENTWISE[name]
    logits, target = (
        (4 * rng.standard_normal((ROWS, *shape))).astype(dtype),
        rng.random((ROWS, *shape)).round(1).astype(dtype),
    )
    weights = rng.uniform(0, 3, ROWS) if is_weighted else None

    def loss_of(y):
        return mean_of(torch_loss(y, torch.tensor(target[:SIZE]).double()).flatten(1).mean(1), weights)

    assert_matches_torch(
        cls(DummyWorkflow(), **settings), device, logits, {"target": target}, loss_of, weights
    )


def test_binary_is_exact_for_logits_of_any_size(device):
    logits, target = (
        np.float32([[-300], [300], [25], [-25], [0], [0]]),
        np.float32([[1], [0], [1], [0], [0], [0]]),
    )
    torch_loss = binary()
    evaluator = evaluators.EvaluatorBinary(DummyWorkflow())
    assert_matches_torch(
        evaluator,
        device,
        logits,
        {"target": target},
        lambda y: torch_loss(y, torch.tensor(target[:SIZE]).double()).mean(),
    )


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("dtype", "is_weighted", "dice", "size"),
    [(np.float32, False, 0, (5, 7)), (np.float64, True, 0.7, (5, 7)), (np.float32, True, 1, (33, 35))],
)
def test_pixels(device, rng, dtype, is_weighted, dice, size):
    logits, labels = (
        (3 * rng.standard_normal((ROWS, *size, 3))).astype(dtype),
        rng.integers(0, 3, (ROWS, *size)),
    )
    labels[rng.random(labels.shape) < 0.3] = labels[2] = 255
    classes, weights = (rng.uniform(0.2, 4, 3), rng.uniform(0, 3, ROWS)) if is_weighted else (None, None)
    target = torch.tensor(labels[:SIZE])

    def loss_of(y):
        y = y.permute(0, 3, 1, 2)
        if not is_weighted:
            return functional.cross_entropy(y, target, ignore_index=255)
        entropy = functional.cross_entropy(
            y, target, torch.tensor(classes), ignore_index=255, reduction="none"
        )
        true = functional.one_hot(target, 256)[..., :3].permute(0, 3, 1, 2)
        probabilities, masses = (
            y.softmax(1) * true.sum(1, keepdim=True),
            true.sum((2, 3)).double() @ torch.tensor(classes),
        )
        scores = (2 * (probabilities * true).sum((2, 3)) + 1) / ((probabilities + true).sum((2, 3)) + 1)
        return mean_of(entropy.sum((1, 2)) + dice * masses * (1 - scores.mean(1)), weights, masses)

    evaluator = evaluators.EvaluatorPixels(DummyWorkflow(), class_weights=classes, dice=dice)
    assert_matches_torch(evaluator, device, logits, {"target": labels.astype(dtype)}, loss_of, weights)


def pixel_evaluator(device, labels):
    evaluator = evaluators.EvaluatorPixels(DummyWorkflow())
    evaluator.output, evaluator.target = (
        Array(np.ones((1, 1, 2, 3), np.float32)),
        Array(np.float32([[labels]])),
    )
    evaluator.initialize(device=device)
    evaluator.run()
    return evaluator


def test_a_minibatch_without_a_labelled_pixel_teaches_nothing(device):
    evaluator = pixel_evaluator(device, [255, -1])
    assert evaluator.take_score().loss == 0 and not evaluator.err_output.mem.any()


@pytest.mark.parametrize("label", [3, 0.5])
def test_a_pixel_that_is_no_class_stops_the_run(device, label):
    with pytest.raises(BadFormatError, match="none of the net's 3 classes"):
        pixel_evaluator(device, [0, label]).take_score()


def weights_after(workflow, device):
    return np.concatenate(
        [np.ravel(values) for values in trained(workflow, device).net.state_dict().values()]
    )


@pytest.mark.parametrize("task", TASKS)
def test_accumulated_minibatches_train_as_one_large_one(task):
    root.common.engine.precision_type = "float64"
    unsplit = weights_after(workflow_for(task, batch=50), device_for("numpy"))
    for backend in ("numpy", "cpu") if task in ("classes", "masks", "tags") else ("numpy",):
        parts = workflow_for(task, batch=14, updater_config={"accumulate_steps": 4})
        assert_close(weights_after(parts, device_for(backend)), unsplit)


@pytest.mark.parametrize("task", ["mse", "huber"])
def test_a_weight_counts_as_so_many_copies(task):
    root.common.engine.precision_type = "float64"
    arrays = {name: values for name, values in arrays_for(task).items() if name[0] != "w"}
    counts = np.arange(len(arrays["x_train"])) % 3
    copied = arrays | {name: arrays[name].repeat(counts, 0) for name in ("x_train", "y_train")}
    weighed, repeated = (
        weights_after(workflow_of(DENSE, each, batch=99, loss_function=task), device_for("numpy"))
        for each in (arrays | {"w_train": counts}, copied)
    )
    assert_close(weighed, repeated)


@implementer(INumpyUnit)
class CrossEntropy(evaluators.Evaluator):
    TARGETS = "labels"

    def numpy_run(self):
        probabilities = np.exp(self.output.mem) / np.exp(self.output.mem).sum(1, keepdims=True)
        is_true = self.labels.mem[:, None] == np.arange(probabilities.shape[1])
        with np.errstate(divide="ignore"):  # In spare rows.
            self.losses.assign(-np.log((probabilities * is_true).sum(1)))
        self.err_output.assign(probabilities - is_true)


def test_an_evaluator_of_ones_own_trains_scores_and_predicts_as_ours(device):
    arrays, names = blobs() | {"w_train": np.arange(40) % 4}, [{"name": "hidden"}, {"name": "head"}]
    layers = [layer | name for layer, name in zip(DENSE, names, strict=True)]
    own = workflow_of(layers, arrays, loss_function=CrossEntropy, evaluator_config={"force_numpy": True})
    built_in = workflow_of([layers[0], layers[1] | {"type": "softmax"}], arrays)
    assert_close(weights_after(own, device), weights_after(built_in, device))
    assert own.gather_results()["test_metrics"] == built_in.gather_results()["test_metrics"]
    assert_close(*(load_model(each, device="numpy").predict(arrays["x_test"]) for each in (own, built_in)))


def with_label(task, label, sample=7):
    arrays = arrays_for(task)
    arrays["y_train"] = arrays["y_train"].astype(np.asarray(label).dtype if isinstance(label, str) else float)
    arrays["y_train"].reshape(50, -1)[sample, 0] = label
    return arrays


@pytest.mark.parametrize(
    ("layers", "arrays", "settings", "cause"),
    [
        (
            DENSE,
            with_label("tags", 2),
            {"loss_function": "binary"},
            "label 2.0 of sample 7 of x_train is neither",
        ),
        (DENSE, with_label("tags", np.nan), {"loss_function": "binary"}, "nan of sample 7 of x_train"),
        (
            DENSE,
            with_label("yes_no", "sicker"),
            {"loss_function": "binary"},
            "'sicker' at sample 7 of x_train",
        ),
        (PIXELS, with_label("masks", 0.5), {"loss_function": "pixels"}, "sample 7 of x_train holds 0.5"),
        (DENSE, arrays_for("l1") | {"w_train": -np.eye(50)[7]}, {}, "weight of sample 7 of x_train is -1"),
        (DENSE, arrays_for("l1") | {"w_train": np.zeros(49)}, {}, "w_train .* each of 50 samples"),
        (
            [{"type": "all2all_sigmoid"}],
            arrays_for("tags"),
            {"loss_function": "binary"},
            "without the sigmoid",
        ),
        (PIXELS[:1], arrays_for("masks"), {"loss_function": "pixels"}, r"must give \(6, 6, 3\)"),
        (DENSE, arrays_for("l1"), {"loss_function": {"formula": "y - goal"}}, "'goal' is no input"),
        (DENSE, arrays_for("l1"), {"loss_function": {"formula": "target"}}, "does not use y"),
        (DENSE, arrays_for("l1"), {"loss_function": "hubert"}, "Did you mean 'huber'"),
        (DENSE, arrays_for("l1"), {"decision_config": {"best_by": "roc_auc"}}, "It has r2, rmse, mae"),
        (
            TASKS["rare"][0],
            blobs(),
            {"evaluator_config": {"class_weights": {"7": 2}}},
            "'7', which is no class",
        ),
        (TASKS["rare"][0], blobs(), {"evaluator_config": {"class_weights": [1, 2]}}, "each of 3 classes"),
        (TASKS["rare"][0], blobs(), {"evaluator_config": {"threshold": 0.3}}, "for two classes"),
    ],
)
def test_what_a_loss_cannot_take_is_named_before_training(layers, arrays, settings, cause):
    with pytest.raises((ConfigError, LoaderError), match=cause):
        workflow_of(layers, arrays, **settings).initialize(device=device_for("numpy"))
