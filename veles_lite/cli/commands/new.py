"""``veles-lite new``, which writes a workflow file to start from."""

import argparse
import itertools
from pathlib import Path

from veles_lite.cli.terminal import say
from veles_lite.error import ConfigError
from veles_lite.support.text import for_shell

HELP = "Write a short workflow that trains on your own images, masks, table or sequences."

#: The line READING is replaced by the options of all formats.
_TEMPLATE = '''\
"""Trains on folders of images or of images and masks, a table, arrays or a pack. Give it ``--data PATH``."""

from veles_lite.config import get, root
from veles_lite.loader import TEST, TRAIN, describe
from veles_lite.tasks import task_named
from veles_lite.znicz.blocks import sequence_net, small_net, unet, waves
from veles_lite.znicz.standard_workflow import StandardWorkflow

# Edit these here, or on the command line: root.mine.gd.learning_rate=0.001
root.mine.update(
    {
        "data_path": None,  # Where the data is when there is no --data.
        # Settings that are None are worked out from the data. If that fails, a message names the setting.
        "reading": {
READING
        },
        # "labels" for classes, "tags" for yes or no, "masks", "values", or the NAME of a task of your own.
        "targets": None,  # By default what suits the data.
        "split": None,  # "random" or "time". By default rows in the order of their dates are split by time.
        "class_weights": "auto",  # Weighs rare classes up. Or None, "balanced", or a dict by class.
        # Augmentation, such as [{"type": "random_translate", "padding": 2}, "random_horizontal_flip"].
        "pipeline": [],
        "gd": {"optimizer": "adamw", "learning_rate": 0.003, "weights_decay": 0.01},
        # If these three are None, default_training() below chooses them.
        "minibatch_size": None,
        "epochs": None,
        "moving_average": None,  # Such as 0.99, to validate and keep an average of the weights.
    }
)


def layers(loader, data):
    """Return the net for the loader's samples. The last layer takes its size from the targets."""
    shape, task = loader.sample_shape, task_named(data.targets)
    head = {"type": task.RECIPE.head}
    if data.layout is not None:  # Sequences. Or try [{"type": "lstm", "output_sample_shape": 64}, head]
        targets_shape = loader.targets_shape or ()
        has_target_per_step = len(targets_shape) == 2 and targets_shape[0] == shape[0]
        net = sequence_net(shape, n_tokens=data.n_tokens, pools=not has_target_per_step)
        return [*net, {"type": "dense"} if has_target_per_step else head]
    if task.PER_PIXEL:
        return unet(shape)
    net = small_net(shape)  # Or your own: [{"type": "conv_relu", "n_kernels": 16, "kx": 3, "ky": 3}, ...]
    if data.has_repeated_cases and shape[0] <= 256:
        # Where the rows of a table repeat, Fourier features help the net to tell exact values apart.
        net = [*waves(shape[0]), *net]
    return [*net, head]


def default_training(data):
    """Return the minibatch size, the epochs and the moving average that suit the data."""
    if data.layout is not None:  # Many sets of sequences are tiny, and need more epochs.
        return 16, max(10, min(200, 30_000 // data.class_lengths[TRAIN])), None
    if data.has_repeated_cases:
        return 256, 20, 0.99
    recipe = task_named(data.targets).RECIPE
    has_images = len(data.sample_shape) == 3
    return recipe.minibatch_size or 32, recipe.epochs or (10 if has_images else 100), None


def run(load, main):
    settings = root.mine
    source = {"data_path": get(root.common.data_path, settings.data_path), **vars(settings.reading)}
    data = describe(**source, targets=settings.targets)
    minibatch_size, epochs, moving_average = default_training(data)
    recipe = task_named(data.targets).RECIPE
    weights = {"class_weights": settings.class_weights} if recipe.weighs_classes else {}
    # A handful of validation sequences would pick an epoch by chance. They do more good in training.
    is_tiny = data.layout and data.class_lengths[TEST] and data.class_lengths[TRAIN] < 200
    load(
        StandardWorkflow,
        layers=lambda loader: layers(loader, data),
        loader_config={
            **source,
            "summary": data,  # With this, the loader need not read the data again.
            "targets": data.targets,
            "normalization_type": "auto" if len(data.sample_shape) == 3 or data.layout else "standard",
            "target_normalization_type": "standard",
            "validation_ratio": 0 if is_tiny else 0.1,
            "split": settings.split,
            "pipeline": settings.pipeline,
            "minibatch_size": settings.minibatch_size or minibatch_size,
        },
        evaluator_config={**weights, **recipe.loss_settings},
        gd_config=settings.gd,
        lr_adjuster_config={"lr_policy_name": "cosine", "warmup_epochs": 0.5},
        decision_config={"max_epochs": settings.epochs or epochs},
        moving_average=settings.moving_average or moving_average,
        keep="needed",  # Layers' outputs share memory once they have been used.
    )
    main()
'''


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the file to write; .py is added if it is missing")


def _reading_settings() -> str:
    """Return the template's lines for the options of all formats, each with its default and its help."""
    from veles_lite.loader.formats.options import option_groups

    lines, indent = [], " " * 12
    for title, groups in itertools.groupby(option_groups(), lambda group: group.TITLE):
        lines.append(f"{indent}# For {title}:\n")
        for group in groups:
            for name, option in group.declared().items():
                value, text = getattr(group(), name), option.help[:1].upper() + option.help[1:]
                lines.append(f'{indent}"{name}": {value!r},  # {text}.\n')
    return "".join(lines)


def run(arguments: argparse.Namespace) -> int:
    name = arguments.name.removesuffix(".py")
    if Path(f"{name}.py").name.startswith("."):
        raise ConfigError(f"{arguments.name!r} is no name for a workflow. Try: veles-lite new my_net")
    path = Path(f"{name}.py").expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(_TEMPLATE.replace("READING\n", _reading_settings()))
    except FileExistsError:
        raise ConfigError(f"{path} exists already. Choose another name, or remove it.") from None
    say(f"Wrote {path}. Train it with:\n  veles-lite {for_shell(path)} --data PATH")
    say("To see first what it would make of the data:\n  veles-lite inspect PATH")
    return 0
