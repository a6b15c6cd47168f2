"""Images of clothes, with a small residual net and augmentation: ``veles-lite fashion_mnist --download``.

With Debian's or Ubuntu's package ``dataset-fashion-mnist`` there is nothing to download.
"""

from veles_lite.config import root
from veles_lite.datasets import FASHION_MNIST
from veles_lite.znicz.blocks import residual_block
from veles_lite.znicz.standard_workflow import StandardWorkflow

root.fashion_mnist.update(
    {
        "width": 64,
        "augmentation": [{"type": "random_translate", "padding": 1}, "random_horizontal_flip"],
        "gd": {
            "optimizer": "nesterov",
            "learning_rate": 0.15,
            "gradient_moment": 0.9,
            "weights_decay": 0.0005,
        },
        "schedule": {"lr_policy_name": "one_cycle", "lr_parameters": {"pct_start": 0.2}},
        "evaluator": {"label_smoothing": 0.1},
        "minibatch_size": 128,
        "epochs": 12,
        "moving_average": None,
    }
)


def make_layers(width):
    conv = {"type": "conv", "kx": 3, "ky": 3, "padding": 1, "include_bias": False}
    norm = {"type": "batch_norm", "activation": "relu"}
    pool = {"type": "max_pooling", "kx": 2, "ky": 2}
    return [
        [conv | {"n_kernels": width // 4}, norm],
        # Pooling comes before the batch norm, which then has only a quarter of the values to process.
        [conv | {"n_kernels": width}, pool, norm | {"name": "stage1"}],
        residual_block("block1", "stage1", width),
        [pool, conv | {"n_kernels": 2 * width}, norm | {"name": "stage2"}],
        residual_block("block2", "stage2", 2 * width),
        {"type": "global_avg_pooling"},
        {"type": "softmax"},
    ]


def run(load, main):
    """The command line calls this. `load` builds the workflow, and `main` initializes and trains it."""
    settings = root.fashion_mnist
    load(
        StandardWorkflow,
        layers=make_layers(settings.width),
        loader_config={
            "data_path": FASHION_MNIST,
            "validation_ratio": 0.05,
            "pipeline": [*settings.augmentation, "normalize"],
            "minibatch_size": settings.minibatch_size,
        },
        gd_config=settings.gd,
        lr_adjuster_config=settings.schedule,
        evaluator_config=settings.evaluator,
        decision_config={"max_epochs": settings.epochs},
        moving_average=settings.moving_average,
        keep="needed",
    )
    main()
