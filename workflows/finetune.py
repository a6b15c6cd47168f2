"""A pretrained ResNet-18 with a new head, trained on your own photos: ``veles-lite finetune --data PHOTOS``.

``root.finetune.freeze=True`` trains the head alone. ``root.finetune.weights=None`` starts from scratch.
"""

from veles_lite.config import root
from veles_lite.pretrained import PretrainedWeights
from veles_lite.znicz.blocks import resnet18
from veles_lite.znicz.standard_workflow import StandardWorkflow

#: The colour statistics that ImageNet models are trained with, on the pixels' scale of 0 to 255.
IMAGENET = {"type": "normalize", "mean": [123.675, 116.28, 103.53], "std": [58.395, 57.12, 57.375]}

root.finetune.update(
    {
        "weights": "timm/resnet18.a1_in1k",
        "freeze": False,
        "image_size": 128,
        "augmentation": ["random_horizontal_flip"],
        "gd": {"optimizer": "adamw", "learning_rate": 0.003, "weights_decay": 0.01},
        "head_learning_rate": 0.01,
        "schedule": {"lr_policy_name": "cosine", "warmup_epochs": 1},
        "minibatch_size": 32,
        "epochs": 10,
    }
)


def run(load, main):
    settings = root.finetune
    *body, head = resnet18()
    workflow, restored = load(
        StandardWorkflow,
        layers=[
            [layer | {"frozen": settings.freeze} for layer in body],
            head | {"<-": {"learning_rate": settings.head_learning_rate}},
        ],
        loader_config={
            "image_size": settings.image_size,
            "channels": 3,
            "pipeline": [*settings.augmentation, IMAGENET],
            "minibatch_size": settings.minibatch_size,
        },
        gd_config=settings.gd,
        lr_adjuster_config=settings.schedule,
        decision_config={"max_epochs": settings.epochs},
    )
    if settings.weights and not restored:
        PretrainedWeights(workflow, source=settings.weights, skip=[head["name"]])
    main()
