"""A pretrained net with a new head, trained on your own photos: ``veles-lite finetune --data PHOTOS``.

``root.finetune.weights`` is a hub name, an .onnx file or an earlier run; None starts from scratch.
``root.finetune.freeze=True`` trains the head alone. The other settings that are None are chosen for you.
"""

from veles_lite.config import root
from veles_lite.finetuning import FineTuning
from veles_lite.loader.formats.options import declared_options

root.finetune.update(
    {
        "weights": "timm/resnet18.a1_in1k",
        "freeze": False,
        "image_size": None,
        "mean": None,
        "std": None,
        # Whether to train on mirrored images too. By default it is "auto", which tests whether mirroring
        # changes an image's class. If you set an augmentation, the default is False.
        "mirror": None,
        "augmentation": None,
        # `veles-lite inspect --help` explains these settings. The model decides the size and the channels.
        "reading": dict.fromkeys(
            name for name in declared_options() if name not in ("image_size", "channels")
        ),
        "targets": None,
        "loss_function": None,
        "class_weights": None,
        "validation_ratio": 0.1,
        "split": None,
        "gd": {"optimizer": "adamw", "learning_rate": None, "weights_decay": 0.01},
        "head_learning_rate": 0.01,
        "head_epochs": None,
        "update_statistics": None,
        "schedule": {"lr_policy_name": "cosine", "warmup_epochs": 1},
        "minibatch_size": 32,
        "epochs": 10,
        "best_by": None,
    }
)


def run(load, main):
    """The command line calls this. `load` builds the workflow, and `main` initializes and trains it."""
    settings = root.finetune
    loader_config = {name: value for name, value in vars(settings.reading).items() if value is not None}
    for name in ("targets", "validation_ratio", "split", "minibatch_size"):
        if (value := getattr(settings, name)) is not None:
            loader_config[name] = value
    default_mirror = "auto" if settings.augmentation is None else False
    load(
        FineTuning,
        weights=settings.weights,
        freeze=settings.freeze,
        image_size=settings.image_size,
        mean=settings.mean,
        std=settings.std,
        head_epochs=settings.head_epochs,
        head_learning_rate=settings.head_learning_rate,
        update_statistics=settings.update_statistics,
        mirror=default_mirror if settings.mirror is None else settings.mirror,
        loader_config=loader_config
        | {"pipeline": settings.augmentation, "target_normalization_type": "standard"},
        loss_function=settings.loss_function,
        evaluator_config={} if settings.class_weights is None else {"class_weights": settings.class_weights},
        gd_config=settings.gd,
        lr_adjuster_config=settings.schedule,
        decision_config={"max_epochs": settings.epochs, "best_by": settings.best_by},
    )
    main()
