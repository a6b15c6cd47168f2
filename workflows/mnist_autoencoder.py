"""A convolutional autoencoder of handwritten digits: ``veles-lite mnist_autoencoder``.

The decoder mirrors the encoder. It puts each pooled value back where it came from, and applies the
convolution's own weights, transposed.
"""

from veles_lite.config import root
from veles_lite.datasets import MNIST
from veles_lite.znicz.standard_workflow import StandardWorkflow

root.mnist_autoencoder.update(
    {
        "layers": [
            {"type": "conv_relu", "name": "encode", "->": {"n_kernels": 8, "kx": 7, "ky": 7, "padding": 3}},
            {"type": "max_pooling", "name": "pool", "->": {"kx": 7, "ky": 7}},
            {"type": "depooling", "name": "unpool", "tied_to": "pool"},
            {"type": "deconv", "name": "decode", "tied_to": "encode"},
        ],
        "gd": {"optimizer": "adam", "learning_rate": 0.003},
        "schedule": {"lr_policy_name": "cosine"},
        "minibatch_size": 64,
        "epochs": 3,
    }
)


def run(load, main):
    """The command line calls this. `load` builds the workflow, and `main` initializes and trains it."""
    settings = root.mnist_autoencoder
    load(
        StandardWorkflow,
        layers=settings.layers,
        loader_config={"data_path": MNIST, "targets": "input", "minibatch_size": settings.minibatch_size},
        gd_config=settings.gd,
        lr_adjuster_config=settings.schedule,
        decision_config={"max_epochs": settings.epochs},
        keep="needed",
    )
    main()
