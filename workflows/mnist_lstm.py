"""Handwritten digits, read row by row by a recurrent net: ``veles-lite mnist_lstm``."""

from veles_lite.config import root
from veles_lite.datasets import MNIST
from veles_lite.znicz.standard_workflow import StandardWorkflow

root.mnist_lstm.update(
    {
        "layers": [
            # To stack LSTMs, list several, and add "returns": "all" to all but the last.
            {"type": "lstm", "->": {"output_sample_shape": 64, "bidirectional": True}},
            {"type": "softmax"},
        ],
        "layout": "NTC",  # An image's rows are the steps, and its columns the channels.
        "gd": {"optimizer": "adamw", "learning_rate": 0.01, "weights_decay": 0.01},
        "schedule": {"lr_policy_name": "cosine", "warmup_epochs": 0.5},
        "minibatch_size": 64,
        "epochs": 8,
    }
)


def run(load, main):
    """The command line calls this. `load` builds the workflow, and `main` initializes and trains it."""
    settings = root.mnist_lstm
    load(
        StandardWorkflow,
        layers=settings.layers,
        loader_config={
            "data_path": MNIST,
            "layout": settings.layout,
            "minibatch_size": settings.minibatch_size,
        },
        gd_config=settings.gd,
        updater_config={"clip_norm": 1},  # Gradients through many steps can explode.
        lr_adjuster_config=settings.schedule,
        decision_config={"max_epochs": settings.epochs},
        keep="needed",
    )
    main()
