"""A pretrained net with a new head, trained on your own photos: ``veles-lite finetune --data PHOTOS``.

``root.finetune.weights`` is a hub name, an .onnx file or an earlier run; None starts from scratch.
``root.finetune.freeze=True`` trains the head alone. The other settings that are None are chosen for you.
"""

from veles_lite.config import root
from veles_lite.finetuning import FineTuning

root.finetune.update(
    {
        "weights": "timm/resnet18.a1_in1k",
        "freeze": False,
        "image_size": None,
        "mean": None,
        "std": None,
        "augmentation": ["random_horizontal_flip"],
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
    settings = root.finetune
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
        loader_config={"pipeline": settings.augmentation, "minibatch_size": settings.minibatch_size},
        gd_config=settings.gd,
        lr_adjuster_config=settings.schedule,
        decision_config={"max_epochs": settings.epochs, "best_by": settings.best_by},
    )
    main()
