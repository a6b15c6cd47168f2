"""A small problem for each task."""

import numpy as np

from tests.training.nets import workflow_of

DENSE = [{"type": "all2all_tanh", "output_sample_shape": 8}, {"type": "all2all"}]
PIXELS = [{"type": "conv_tanh", "n_kernels": 4, "kx": 3, "ky": 3, "padding": 1}, {"type": "dense"}]
COUNTS = {"train": 50, "valid": 30, "test": 27}
#: For each task: the layers, the loss, and the evaluator's settings.
TASKS = {
    "classes": (
        [DENSE[0], {"type": "softmax"}],
        "softmax",
        {"class_weights": "balanced", "label_smoothing": 0.1},
    ),
    "rare": ([DENSE[0], {"type": "softmax"}], "softmax", {"class_weights": "auto"}),
    "yes_no": (DENSE, "binary", {"class_weights": "balanced"}),
    "tags": (DENSE, "binary", {"class_weights": [1, 2, 3]}),
    "masks": (PIXELS, "pixels", {"class_weights": "balanced", "dice": 0.5}),
    "l1": (DENSE, "l1", {}),
    "huber": (DENSE, "huber", {"delta": 0.5}),
    "mse": (DENSE, "mse", {}),
    "formula": (DENSE, {"formula": "log(cosh(y - target))"}, {}),
}


def arrays_for(task, weighted=True):
    rng, arrays = np.random.default_rng(2), {}
    mixing = rng.standard_normal((5, 3))
    for part, count in COUNTS.items():
        x = rng.standard_normal((count, 6, 6, 5) if task == "masks" else (count, 5))
        scores = x @ mixing + 0.7 * rng.standard_normal((*x.shape[:-1], 3))
        is_high = scores[..., 0] > np.quantile(scores[..., 0], 0.87)
        answers = {
            "classes": (scores + np.array([1, 0, -1])).argmax(-1),
            "rare": is_high.astype(int),
            "yes_no": np.where(is_high, "sick", "fit"),
            "tags": (scores > 0.5).astype(int),
            "masks": np.where(rng.random(scores.shape[:-1]) < 0.2, 255, scores.argmax(-1)),
        }
        arrays |= {f"x_{part}": x, f"y_{part}": answers.get(task, scores[..., :2] * [3, 1] + 10)}
    return arrays | ({"w_train": rng.uniform(0, 3, COUNTS["train"])} if weighted else {})


def workflow_for(task, weighted=True, **settings):
    layers, loss, evaluator = TASKS[task]
    moves = [{"type": "random_translate", "padding": 1}, "random_horizontal_flip"] if task == "masks" else []
    loader = {"pipeline": moves, "target_normalization_type": "standard"} | settings.pop("loader", {})
    arrays = arrays_for(task, weighted)
    return workflow_of(
        layers, arrays, loader=loader, loss_function=loss, evaluator_config=evaluator, **settings
    )
