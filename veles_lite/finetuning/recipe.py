"""What fine-tuning makes of a backbone where the user does not say, and that in words."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from veles_lite.error import BadFormatError, ConfigError
from veles_lite.finetuning.backbone import Backbone, image_shape
from veles_lite.loader.settings import is_number
from veles_lite.net import Net, Node
from veles_lite.net.classifier import classifier_of
from veles_lite.net.heads import with_classes
from veles_lite.net.shapes import head_of
from veles_lite.signature import Input
from veles_lite.snapshots.container import Snapshot
from veles_lite.support.remedies import remedy, setting
from veles_lite.znicz.training.signatures import indices_by_name

#: Adam moves a weight by about its rate in a step, whatever the gradient. Published models differ twentyfold
#: in the size of their weights, so no one rate suits them all, but one share of that size does.
_RATE_PER_WEIGHT = 0.001
#: The part of a run in which the head learns alone.
HEAD_SHARE = 0.2
#: On the scale from 0 to 1.
IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
#: For a net that starts from scratch.
PLAIN: dict[str, Any] = {
    "learning_rate": 0.003,
    "head_epochs": 0,
    "update_statistics": True,
    "best_by": "accuracy",
}
#: What a run that does not record them did with its images: whether it mirrored them by default, the order
#: of their channels, the size to which it scaled arrays before cropping them, and whether it took their
#: values from 0 to 1 for 0 to 255.
_OF_IMAGES: dict[str, Any] = {
    "mirror": True,
    "channel_order": "RGB",
    "scaled_size": None,
    "rescales": False,
}


def for_backbone(backbone: Backbone, optimizer: str) -> dict[str, Any]:
    """Choose for a new run. None stands for what only its data or its length can settle."""
    choices = PLAIN | _OF_IMAGES | {"mirror": None, "channel_order": backbone.input.channel_order}
    if not backbone.is_trained:
        return choices
    is_adam = optimizer in ("adam", "adamw")
    rate = body_rate(backbone.net.with_new_head()) if is_adam else PLAIN["learning_rate"]
    # A few hundred images are too few to give better statistics, or to pick an epoch by.
    return choices | {
        "learning_rate": rate,
        "head_epochs": None,
        "update_statistics": False,
        "best_by": "last",
    }


def of_run(snapshot: Snapshot) -> dict[str, Any]:
    """A run that has stored no choices had the plain ones."""
    with snapshot.trusting():
        stored = snapshot.units.get(".", {}).get("state", {})
        return {name: stored.get(name, plain) for name, plain in (PLAIN | _OF_IMAGES).items()}


def with_known_classes(net: Net, names: Sequence[str]) -> Net | None:
    """Return the net that gives just the classes of these `names`, if it has learnt them all."""
    output, head = net.signature.output, classifier_of(net)
    places = indices_by_name(names, output.class_names or ())
    if head is None or output.is_map or output.channels < 2 or len(names) < 2 or None in places:
        return None
    if any(np.shape((head.state or {}).get(name, ())) != shape for name, shape in head.parameters.items()):
        return None  # Its weights are for images of another size.
    try:
        return with_classes(net, places)
    except ConfigError:
        return None


def new_head_of(net: Net) -> Node:
    head = head_of(net)
    assert head is not None
    return head


def body_rate(net: Net) -> float:
    """A share of the weights' root mean square in the median layer before the new head."""
    weights = ((node.state or {}).get("weights") for node in net.nodes if not node.frozen)
    sizes = [np.sqrt(np.mean(np.square(each))) for each in weights if np.ndim(each) == 2]  # type: ignore[arg-type]
    return float(f"{_RATE_PER_WEIGHT * np.median(sizes):.1e}") if np.any(sizes) else PLAIN["learning_rate"]


def channels_of(backbone: Backbone) -> int:
    return (*image_shape(backbone.net), 1)[2]


def prepared(backbone: Backbone, given: dict[str, Any]) -> Input:
    """Return the model's input with a ``mean`` and a ``std``: as `given`, as it tells, or as is usual."""
    channels, taken, found = channels_of(backbone), backbone.input, {}
    for name, usual in IMAGENET.items():
        if (value := given.get(name)) is None:
            known = getattr(taken, name)
            found[name] = (
                known if known is not None else 255 * np.array(usual if channels == 3 else np.mean(usual))
            )
        elif _are_statistics(value, channels) and (name == "mean" or np.min(value) > 0):
            found[name] = 255 * np.array(value, np.float64)
        else:
            raise ConfigError(
                f"{name} is a number or one for each of {channels} channels, on the scale from 0 to 1, "
                f"such as {list(usual)}; not {value!r}."
            )
    if taken.refusal is not None and any(given.get(name) is None for name in IMAGENET):
        advice = remedy("To prepare images in your own way, set {} and {}.", *map(setting, IMAGENET))
        raise BadFormatError(f"{taken.refusal} {advice}")
    return dataclasses.replace(taken, refusal=None, **found)


def are_from_0_to_1(samples: np.ndarray, taken: Input) -> bool:
    """Tell images from 0 to 1 from those on the scale of the model's statistics, and refuse any others."""
    are_bytes, (low, high) = samples.dtype == np.uint8, (samples.min(), samples.max())
    if taken.raw_dtype != "uint8":
        if not are_bytes:
            return False
        fault = "The model has learnt from numbers on a scale of their own, and these images are bytes."
    elif 0 <= low <= high <= 255:
        return bool(not are_bytes and high <= 1)
    else:
        fault = f"Images have values from 0 to 255, or from 0 to 1, and these from {low:.4g} to {high:.4g}."
    terms = setting("mean", 0), setting("std", 1 / 255)
    raise ConfigError(f"{fault} {remedy('To give them to the model as they are, set {} and {}.', *terms)}")


def about_images(backbone: Backbone, given: dict[str, Any]) -> tuple[str, str | None]:
    """Say how images are prepared, and what of that is a guess."""
    if backbone.input.refusal is not None and not given:
        return backbone.input.refusal, None
    (height, width), taken = backbone.size, prepared(backbone, given)
    order = " in the order BGR" if taken.channel_order == "BGR" else ""
    mean, std = (_in_words(np.array(values) / 255) for values in (taken.mean, taken.std))
    values = f"normalised with the mean {mean} and std {std}"
    if not np.array(taken.mean).any() and (np.array(taken.std) == 1).all():
        values = "as bytes from 0 to 255"
    how = f"The model takes images of {height} x {width}{order}, {values}."
    is_told = backbone.input.mean is not None or not backbone.is_trained
    guessed = ["image_size"] if backbone.is_size_assumed else []
    guessed += [name for name in IMAGENET if given.get(name) is None and not is_told]
    if not guessed:
        return how, None
    names = " and ".join(filter(None, (", ".join(guessed[:-1]), guessed[-1])))
    return how, f"The model does not tell its {names}, so ImageNet's usual values are assumed."


def about_training(head_epochs: float, rate: float) -> str:
    if math.isinf(head_epochs):
        return "Only the head learns."
    first = f"The head learns alone until epoch {head_epochs + 1}. Then the" if head_epochs else "The"
    return f"{first} body learns at a rate of {rate:g}."


def _are_statistics(value: Any, channels: int) -> bool:
    values = list(value) if isinstance(value, list | tuple | np.ndarray) else [value]
    return len(values) in (1, channels) and all(is_number(each) and abs(each) <= 1 for each in values)


def _in_words(values: np.ndarray) -> str:
    if values.size > 4:
        return "of each pixel"
    text = ", ".join(f"{value:.4g}" for value in values.flat)
    return f"[{text}]" if values.size > 1 else text
