"""Handwritten digits, with a small convolutional net: ``veles-lite mnist``."""

from veles_lite.config import root
from veles_lite.datasets import MNIST
from veles_lite.znicz.standard_workflow import StandardWorkflow

root.mnist.update(
    {
        # "->" holds a layer's own settings. "kx" and "ky" are a window's size, and all2all is a dense layer.
        "layers": [
            {"type": "conv_relu", "->": {"n_kernels": 16, "kx": 5, "ky": 5}},
            {"type": "max_pooling", "->": {"kx": 2, "ky": 2}},
            {"type": "conv_relu", "->": {"n_kernels": 32, "kx": 5, "ky": 5}},
            {"type": "max_pooling", "->": {"kx": 2, "ky": 2}},
            {"type": "all2all_relu", "->": {"output_sample_shape": 128}},
            {"type": "softmax"},
        ],
        "augmentation": [],
        "gd": {"learning_rate": 0.1, "gradient_moment": 0.9, "weights_decay": 0.0001},
        "schedule": {"lr_policy_name": "cosine", "warmup_epochs": 0.5},
        "evaluator": {"label_smoothing": 0.1},
        "minibatch_size": 64,
        "epochs": 6,
    }
)


def run(load, main):
    """The command line calls this. `load` builds the workflow, and `main` initializes and trains it."""
    load(
        StandardWorkflow,
        layers=root.mnist.layers,
        loader_config={
            "data_path": MNIST,
            "pipeline": root.mnist.augmentation,
            "minibatch_size": root.mnist.minibatch_size,
        },
        gd_config=root.mnist.gd,
        lr_adjuster_config=root.mnist.schedule,
        evaluator_config=root.mnist.evaluator,
        decision_config={"max_epochs": root.mnist.epochs},
        keep="needed",  # Layers share memory, so only the outputs that a later step needs are kept.
    )
    main()
