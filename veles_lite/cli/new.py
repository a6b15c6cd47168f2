"""``veles-lite new``."""

import argparse
import shlex
from pathlib import Path

from veles_lite.cli._terminal import say
from veles_lite.error import ConfigError

HELP = "Write a short workflow that trains on your own images, masks or table."

_TEMPLATE = '''\
"""Trains on folders of images or of images and masks, a table, arrays or a pack. Give it ``--data PATH``."""

from veles_lite.config import get, root
from veles_lite.loader import describe
from veles_lite.znicz.blocks import small_net, unet, waves
from veles_lite.znicz.standard_workflow import StandardWorkflow

# Edit these here, or on the command line: root.mine.gd.learning_rate=0.001
root.mine.update(
    {
        "data_path": None,  # Where the data is when there is no --data.
        "reading": {
            "image_size": None,  # By default 64, or 128 with masks, unless all images have one small size.
            "resize": None,  # "crop" cuts off what sticks out; "stretch", the default with masks, keeps it.
            "skip_corrupt": False,
            "label_column": None,  # Of a table: what to predict, or a list. By default the last column.
            "weight_column": None,  # How much each row counts.
            "categorical_columns": [],  # Codes to make one-hot, such as ["zip"]. Text is, by itself.
            "numeric_columns": [],  # Numbers to learn from although they look like an ID.
            "ignore_columns": [],
            # These are found out from the data. Where that leaves a doubt, a message names the one to set.
            **dict.fromkeys(["header", "decimal", "encoding", "date_format"]),
            **dict.fromkeys(["splits", "value_range", "layout", "ignore_label"]),
        },
        # "labels" for classes, "tags" for yes or no, "masks", or "values". By default what suits the data.
        "targets": None,
        "class_weights": "auto",  # Weighs rare classes up. Or None, "balanced", or a dict by class.
        # Augmentation, such as [{"type": "random_translate", "padding": 2}, "random_horizontal_flip"].
        "pipeline": [],
        "minibatch_size": None,  # By default 32, up to 256 for long tables, and 8 with masks.
        "gd": {"optimizer": "adamw", "learning_rate": 0.003, "weights_decay": 0.01},
        "epochs": None,  # By default 10 for images, 20 with masks and 100 for tables.
        "moving_average": None,  # Such as 0.99, to validate and keep an average of the weights.
    }
)


def layers(loader):
    """The net for the loader's samples. The last layer takes its size from the classes or targets."""
    shape = loader.sample_shape
    if loader.targets == "masks":
        return unet(shape)
    net = small_net(shape)  # A list of layers such as {"type": "all2all_relu", "output_sample_shape": 128}.
    if loader.has_repeated_cases and len(shape) == 1 and shape[0] <= 256:
        net = [*waves(shape[0]), *net]
    return [*net, {"type": "softmax" if loader.targets == "labels" else "all2all"}]


def run(load, main):
    settings = root.mine
    source = {"data_path": get(root.common.data_path, settings.data_path), **vars(settings.reading)}
    data = describe(**source, targets=settings.targets)
    is_picture, has_masks = len(data.sample_shape) == 3, data.targets == "masks"
    rows = min(max(32, data.class_lengths[-1] // 64), 256)
    loss = {} if data.targets in ("values", "input") else {"class_weights": settings.class_weights}
    load(
        StandardWorkflow,
        layers=layers,
        loader_config={
            **source,
            "summary": data,  # Spares reading the data again.
            "targets": data.targets,
            "normalization_type": "auto" if is_picture else "standard",
            "target_normalization_type": "standard",
            "pipeline": settings.pipeline,
            "minibatch_size": settings.minibatch_size or (8 if has_masks else 32 if is_picture else rows),
        },
        evaluator_config=loss | ({"dice": 1} if has_masks else {}),
        gd_config=settings.gd,
        lr_adjuster_config={"lr_policy_name": "cosine", "warmup_epochs": 0.5},
        decision_config={"max_epochs": settings.epochs or (20 if has_masks else 10 if is_picture else 100)},
        moving_average=settings.moving_average,
        keep="needed",
    )
    main()
'''


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the file to write; .py is added if it is missing")


def run(arguments: argparse.Namespace) -> int:
    name = arguments.name.removesuffix(".py")
    if Path(f"{name}.py").name.startswith("."):
        raise ConfigError(f"{arguments.name!r} is no name for a workflow. Try: veles-lite new my_net")
    path = Path(f"{name}.py").expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(_TEMPLATE)
    except FileExistsError:
        raise ConfigError(f"{path} exists already. Choose another name, or remove it.") from None
    say(f"Wrote {path}. Train it with:\n  veles-lite {shlex.quote(str(path))} --data PATH")
    say("To see first what it would make of the data:\n  veles-lite inspect PATH")
    return 0
