"""The defaults of fine-tuning for a given backbone, and the sentences that explain them in the log."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from veles_lite.error import BadFormatError, ConfigError
from veles_lite.finetuning.backbone import Backbone, image_shape
from veles_lite.net import Net, Node
from veles_lite.net.classifier import classifier_of
from veles_lite.net.heads import with_classes
from veles_lite.net.shapes import head_of
from veles_lite.signature import Input
from veles_lite.snapshots.container import Snapshot
from veles_lite.support.remedies import keyword, remedy
from veles_lite.znicz.training.signatures import indices_by_name

#: The body's learning rate, relative to the size of its weights. In a step, Adam moves a weight by about the
#: rate, whatever the gradient. Published models differ twentyfold in that size, so no fixed rate suits all.
_RATE_PER_WEIGHT = 0.001
#: The fraction of a run's epochs in which the head learns alone.
HEAD_SHARE = 0.2
#: ImageNet's statistics, for pixel values from 0 to 1.
IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
#: The choices for a net that starts from scratch.
_FROM_SCRATCH: dict[str, Any] = {
    "learning_rate": 0.003,
    "head_epochs": 0,
    "update_statistics": True,
    "best_by": "accuracy",
}
#: The choices about images. These values are also those of a run whose snapshot does not record them.
_IMAGE_CHOICES: dict[str, Any] = {
    "mirror": True,
    "channel_order": "RGB",
    # The size to which arrays are scaled before they are cropped.
    "scaled_size": None,
    # Whether pixel values from 0 to 1 are multiplied by 255.
    "rescales": False,
}


def default_choices(backbone: Backbone, optimizer: str) -> dict[str, Any]:
    """Return the default choices of a new run. A choice that needs the data or the epochs is None."""
    choices = _FROM_SCRATCH | _IMAGE_CHOICES | {"mirror": None, "channel_order": backbone.input.channel_order}
    if not backbone.is_trained:
        return choices
    is_adam = optimizer in ("adam", "adamw")
    rate = body_rate(backbone.net.with_new_head()) if is_adam else _FROM_SCRATCH["learning_rate"]
    # A few hundred images are too few to give better statistics, or to pick an epoch by.
    return choices | {
        "learning_rate": rate,
        "head_epochs": None,
        "update_statistics": False,
        "best_by": "last",
    }


def stored_choices(snapshot: Snapshot) -> dict[str, Any]:
    """Return the choices that a run's `snapshot` records. Missing ones default to those from scratch."""
    with snapshot.errors_as_damage():
        stored = snapshot.units.get(".", {}).get("state", {})
        return {name: stored.get(name, default) for name, default in (_FROM_SCRATCH | _IMAGE_CHOICES).items()}


def with_known_classes(net: Net, names: Sequence[str]) -> Net | None:
    """Return `net` with just the classes of these `names`, or None unless it has learnt them all."""
    output, head = net.signature.output, classifier_of(net)
    indices = indices_by_name(names, output.class_names or ())
    if head is None or output.is_map or output.channels < 2 or len(names) < 2 or None in indices:
        return None
    if any(np.shape((head.state or {}).get(name, ())) != shape for name, shape in head.parameters.items()):
        return None  # Its weights are for images of another size.
    try:
        return with_classes(net, indices)
    except ConfigError:
        return None


def new_head_of(net: Net) -> Node:
    """Return the head of a net that is known to have one."""
    head = head_of(net)
    assert head is not None
    return head


def body_rate(net: Net) -> float:
    """Return the body's learning rate: a fraction of the root mean square of the median layer's weights."""
    weights = ((node.state or {}).get("weights") for node in net.nodes if not node.frozen)
    sizes = [np.sqrt(np.mean(np.square(each))) for each in weights if np.ndim(each) == 2]  # type: ignore[arg-type]
    if not np.any(sizes):
        return _FROM_SCRATCH["learning_rate"]
    return float(f"{_RATE_PER_WEIGHT * np.median(sizes):.1e}")  # This rounds to two digits.


def channels_of(backbone: Backbone) -> int:
    """Return the number of channels in the backbone's images."""
    shape = image_shape(backbone.net)
    return shape[2] if len(shape) > 2 else 1


def input_with_statistics(backbone: Backbone, given: dict[str, Any]) -> Input:
    """Return the model's input with a ``mean`` and a ``std``: those `given`, its own, or else ImageNet's.

    The given ones are for pixel values from 0 to 1, and those of the result for values from 0 to 255.
    """
    channels, model_input, found = channels_of(backbone), backbone.input, {}
    for name, imagenet in IMAGENET.items():
        if (value := given.get(name)) is None:
            found[name] = getattr(model_input, name)
            if found[name] is None:
                found[name] = 255 * np.array(imagenet if channels == 3 else np.mean(imagenet))
        elif _are_statistics(value, channels) and (name == "mean" or np.min(value) > 0):
            found[name] = 255 * np.array(value, np.float64)
        else:
            raise ConfigError(
                f"{name} is a number or one for each of {channels} channels, on the scale from 0 to 1, "
                f"such as {list(imagenet)}; not {value!r}."
            )
    if model_input.refusal is not None and any(given.get(name) is None for name in IMAGENET):
        advice = remedy("To prepare images in your own way, set {} and {}.", *map(keyword, IMAGENET))
        raise BadFormatError(f"{model_input.refusal} {advice}")
    return dataclasses.replace(model_input, refusal=None, **found)


def are_from_0_to_1(samples: np.ndarray, model_input: Input) -> bool:
    """Return whether `samples` are from 0 to 1 where the model expects bytes. Refuse any other mismatch."""
    are_bytes, (low, high) = samples.dtype == np.uint8, (samples.min(), samples.max())
    if model_input.raw_dtype != "uint8":
        if not are_bytes:
            return False
        problem = "The model has learnt from numbers on a scale of their own, and these images are bytes."
    elif 0 <= low <= high <= 255:
        return bool(not are_bytes and high <= 1)
    else:
        problem = f"Images have values from 0 to 255, or from 0 to 1, and these from {low:.4g} to {high:.4g}."
    terms = keyword("mean", 0), keyword("std", 1 / 255)
    raise ConfigError(f"{problem} {remedy('To give them to the model as they are, set {} and {}.', *terms)}")


def describe_images(backbone: Backbone, given: dict[str, Any]) -> tuple[str, str | None]:
    """Return a sentence on how images are prepared, and a warning if any of that is a guess."""
    if backbone.input.refusal is not None and not given:
        return backbone.input.refusal, None
    (height, width), model_input = backbone.size, input_with_statistics(backbone, given)
    order = " in the order BGR" if model_input.channel_order == "BGR" else ""
    mean, std = (
        _describe_statistics(np.array(values) / 255) for values in (model_input.mean, model_input.std)
    )
    values = f"normalised with the mean {mean} and std {std}"
    if not np.array(model_input.mean).any() and (np.array(model_input.std) == 1).all():
        values = "as bytes from 0 to 255"
    description = f"The model takes images of {height} x {width}{order}, {values}."
    is_known = backbone.input.mean is not None or not backbone.is_trained
    guessed = ["image_size"] if backbone.is_size_assumed else []
    guessed += [name for name in IMAGENET if given.get(name) is None and not is_known]
    if not guessed:
        return description, None
    names = " and ".join(filter(None, (", ".join(guessed[:-1]), guessed[-1])))
    return description, f"The model does not tell its {names}, so ImageNet's usual values are assumed."


def describe_training(head_epochs: float, rate: float) -> str:
    """Return a sentence on which layers learn when."""
    if math.isinf(head_epochs):
        return "Only the head learns."
    first = f"The head learns alone until epoch {head_epochs + 1}. Then the" if head_epochs else "The"
    return f"{first} body learns at a rate of {rate:g}."


def _are_statistics(value: Any, channels: int) -> bool:
    """Return whether `value` is one number, or one for each channel, for pixel values from 0 to 1."""
    values = list(value) if isinstance(value, list | tuple | np.ndarray) else [value]
    are_numbers = all(isinstance(each, numbers.Real) and not isinstance(each, bool) for each in values)
    return len(values) in (1, channels) and are_numbers and all(abs(each) <= 1 for each in values)


def _describe_statistics(values: np.ndarray) -> str:
    if values.size > 4:
        return "of each pixel"
    text = ", ".join(f"{value:.4g}" for value in values.flat)
    return f"[{text}]" if values.size > 1 else text
