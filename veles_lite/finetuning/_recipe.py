"""What fine-tuning makes of a backbone where the user does not say, and that in words."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from veles_lite.error import ConfigError
from veles_lite.finetuning._backbone import IMAGENET, Backbone, picture_shape
from veles_lite.loader._settings import is_number
from veles_lite.net import Net, Node
from veles_lite.net._shapes import head_of
from veles_lite.snapshots._container import Snapshot

#: Adam moves a weight by about its rate in a step, whatever the gradient. Published models differ twentyfold
#: in the size of their weights, so no one rate suits them all, but one share of that size does.
_RATE_PER_WEIGHT = 0.001
#: The part of a run in which the head learns alone.
HEAD_SHARE = 0.2
#: For a net that starts from scratch.
PLAIN: dict[str, Any] = {
    "learning_rate": 0.003,
    "head_epochs": 0,
    "update_statistics": True,
    "best_by": "accuracy",
}


def for_pretrained(net: Net, optimizer: str) -> dict[str, Any]:
    """A few hundred pictures are too few to give better statistics, or to pick an epoch by."""
    rate = body_rate(net) if optimizer in ("adam", "adamw") else PLAIN["learning_rate"]
    return {"learning_rate": rate, "head_epochs": None, "update_statistics": False, "best_by": "last"}


def of_run(snapshot: Snapshot) -> dict[str, Any]:
    """A run that has stored no choices had the plain ones."""
    with snapshot.trusting():
        stored = snapshot.units.get(".", {}).get("state", {})
        return {name: stored.get(name, plain) for name, plain in PLAIN.items()}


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
    return (*picture_shape(backbone.net), 1)[2]


def statistics(backbone: Backbone, given: dict[str, Any]) -> dict[str, np.ndarray]:
    """``mean`` and ``std`` on the scale from 0 to 1: as `given`, or as the model tells, or as is usual."""
    channels = channels_of(backbone)
    found = {}
    for name, usual in IMAGENET.items():
        if (value := given.get(name)) is None:
            value = backbone.statistics.get(name, usual if channels == len(usual) else np.mean(usual))
        elif not _are_statistics(value, channels) or (name == "std" and np.min(value) <= 0):
            raise ConfigError(
                f"{name} is a number or one for each of {channels} channels, on the scale from 0 to 1, "
                f"such as {list(usual)}; not {value!r}."
            )
        found[name] = np.array(value, np.float64)
    return found


def about_pictures(backbone: Backbone, given: dict[str, Any]) -> tuple[str, str | None]:
    """How pictures are prepared, and what of that is a guess."""
    height, width = backbone.size
    mean, std = map(_in_words, statistics(backbone, given).values())
    how = f"The model takes pictures of {height} x {width}, normalised with the mean {mean} and std {std}."
    guessed = [name for name in IMAGENET if given.get(name) is None and name not in backbone.statistics]
    if not (guessed := ["image_size"] * backbone.is_size_assumed + guessed):
        return how, None
    names = " and ".join(filter(None, (", ".join(guessed[:-1]), guessed[-1])))
    return how, f"The model does not tell its {names}, so ImageNet's usual values are assumed."


def about_training(head_epochs: float, rate: float) -> str:
    if math.isinf(head_epochs):
        return "Only the new head learns."
    first = f"The new head learns alone until epoch {head_epochs + 1}. Then the" if head_epochs else "The"
    return f"{first} body learns at a rate of {rate:g}."


def _are_statistics(value: Any, channels: int) -> bool:
    values = list(value) if isinstance(value, list | tuple | np.ndarray) else [value]
    return len(values) in (1, channels) and all(is_number(each) and abs(each) <= 1 for each in values)


def _in_words(values: np.ndarray) -> str:
    if values.size > 4:
        return "of each pixel"
    text = ", ".join(f"{value:.4g}" for value in values.flat)
    return f"[{text}]" if values.size > 1 else text
