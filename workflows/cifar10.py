"""Small colour photos, with a ResNet-9 and augmentation: ``veles-lite cifar10 --download``."""

from veles_lite.config import root
from veles_lite.datasets import CIFAR10
from veles_lite.znicz.blocks import residual_block
from veles_lite.znicz.standard_workflow import StandardWorkflow

root.cifar10.update(
    {
        "width": 64,
        "augmentation": [
            {"type": "random_translate", "padding": 4, "fill": 120},
            "random_horizontal_flip",
            {"type": "cutout", "crop_size": 8, "fill": 120},
        ],
        "gd": {
            "optimizer": "nesterov",
            "learning_rate": 0.1,
            "gradient_moment": 0.9,
            "weights_decay": 0.0005,
        },
        "schedule": {"lr_policy_name": "one_cycle", "lr_parameters": {"pct_start": 0.2}},
        "evaluator": {"label_smoothing": 0.1},
        "minibatch_size": 128,
        "epochs": 24,
    }
)


def make_layers(width):
    conv = {"type": "conv", "kx": 3, "ky": 3, "padding": 1, "include_bias": False}
    norm = {"type": "batch_norm", "activation": "relu"}
    pool = {"type": "max_pooling", "kx": 2, "ky": 2}
    return [
        [conv | {"n_kernels": width}, norm],
        [conv | {"n_kernels": 2 * width}, pool, norm | {"name": "stage1"}],
        residual_block("block1", "stage1", 2 * width),
        [conv | {"n_kernels": 4 * width}, pool, norm],
        [conv | {"n_kernels": 8 * width}, pool, norm | {"name": "stage3"}],
        residual_block("block3", "stage3", 8 * width),
        {"type": "global_max_pooling"},
        # Without this scaling, hundreds of maxima would add up to logits too large for the learning rate.
        {"type": "activation_mul", "factor": 0.125},
        {"type": "softmax"},
    ]


def run(load, main):
    """The command line calls this. `load` builds the workflow, and `main` initializes and trains it."""
    settings = root.cifar10
    load(
        StandardWorkflow,
        layers=make_layers(settings.width),
        loader_config={
            "data_path": CIFAR10,
            "validation_ratio": 0.05,
            "pipeline": [*settings.augmentation, "normalize"],
            "minibatch_size": settings.minibatch_size,
        },
        gd_config=settings.gd,
        lr_adjuster_config=settings.schedule,
        evaluator_config=settings.evaluator,
        decision_config={"max_epochs": settings.epochs},
        keep="needed",
    )
    main()
