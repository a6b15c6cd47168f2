"""``veles-lite new``."""

import argparse
import shlex
from pathlib import Path

from veles_lite.cli._terminal import say
from veles_lite.error import ConfigError

HELP = "Write a short workflow that trains on your own images or table."

_TEMPLATE = '''\
"""Trains on a folder of images, a table, arrays or a pack: run this file with ``--data PATH``."""

from veles_lite.config import get, root
from veles_lite.loader import describe
from veles_lite.znicz.standard_workflow import StandardWorkflow

# Edit these here, or on the command line: root.mine.gd.learning_rate=0.001
root.mine.update(
    {
        "data_path": None,  # Where the data is when there is no --data.
        "reading": {
            "image_size": None,  # By default 64, unless all images have one small size.
            "resize": None,  # "crop", the default, cuts off what sticks out; "stretch" keeps it.
            "skip_corrupt": False,
            "label_column": None,  # Of a table: what to predict. By default the last column.
            "categorical_columns": [],  # Codes to make one-hot, such as ["zip"]. Text is, by itself.
            "numeric_columns": [],  # Numbers to learn from although they look like an ID.
            "ignore_columns": [],
            # These are found out from the data. Where that leaves a doubt, a message names the one to set.
            **dict.fromkeys(["header", "decimal", "encoding", "date_format"]),
            **dict.fromkeys(["splits", "value_range", "layout"]),
        },
        "targets": None,  # "labels" for classes, "values" for numbers. By default what suits the data.
        # Augmentation, such as [{"type": "random_translate", "padding": 2}, "random_horizontal_flip"].
        "pipeline": [],
        "minibatch_size": 32,
        "gd": {"optimizer": "adamw", "learning_rate": 0.003, "weights_decay": 0.01},
        "epochs": None,  # By default 10 for images and 100 for tables.
    }
)


def layers(loader):
    """The net for the loader's samples. The last layer takes its size from the classes or targets."""
    net = []
    if len(loader.sample_shape) == 3:  # Images: halve them, with ever more channels, until they are small.
        side, kernels = min(loader.sample_shape[:2]), 16
        while side >= 8:
            net += [
                {"type": "conv_relu", "->": {"n_kernels": kernels, "kx": 3, "ky": 3, "padding": 1}},
                {"type": "max_pooling", "->": {"kx": 2, "ky": 2}},
            ]
            side, kernels = side // 2, min(2 * kernels, 128)
    net.append({"type": "all2all_relu", "->": {"output_sample_shape": 128}})
    return [*net, {"type": "softmax" if loader.targets == "labels" else "all2all"}]


def run(load, main):
    settings = root.mine
    source = {"data_path": get(root.common.data_path, settings.data_path), **vars(settings.reading)}
    data = describe(**source, targets=settings.targets)
    is_picture = len(data.sample_shape) == 3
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
            "minibatch_size": settings.minibatch_size,
        },
        gd_config=settings.gd,
        lr_adjuster_config={"lr_policy_name": "cosine", "warmup_epochs": 0.5},
        decision_config={"max_epochs": settings.epochs or (10 if is_picture else 100)},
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
