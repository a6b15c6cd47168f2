"""Handwritten digits, with a dense net of 100 tanh units: ``veles-lite mnist_mlp``."""

from veles_lite.config import root
from veles_lite.datasets import MNIST
from veles_lite.znicz.standard_workflow import StandardWorkflow

root.mnist_mlp.update(
    {
        "layers": [
            {"type": "all2all_tanh", "->": {"output_sample_shape": 100}},
            {"type": "softmax"},
        ],
        "gd": {"learning_rate": 0.1, "gradient_moment": 0.9, "weights_decay": 0.0001},
        "schedule": {"lr_policy_name": "cosine"},
        "minibatch_size": 60,
        "epochs": 20,
    }
)


def run(load, main):
    """The command line calls this. `load` builds the workflow, and `main` initializes and trains it."""
    settings = root.mnist_mlp
    load(
        StandardWorkflow,
        layers=settings.layers,
        loader_config={"data_path": MNIST, "minibatch_size": settings.minibatch_size},
        gd_config=settings.gd,
        lr_adjuster_config=settings.schedule,
        decision_config={"max_epochs": settings.epochs},
        keep="needed",
    )
    main()
