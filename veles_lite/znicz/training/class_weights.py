"""From an evaluator's setting ``class_weights`` to a number for each class."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from veles_lite.error import ConfigError
from veles_lite.support.remedies import remedy
from veles_lite.support.remedies import setting as named
from veles_lite.support.spelling import nearest_hint
from veles_lite.support.text import listed, quoted

#: Under "auto", a class is rare if another is this many times as common.
_RARE = 5


def for_classes(
    owner: object, setting: Any, names: Sequence[str], shares: np.ndarray | None, is_softened: bool = False
) -> np.ndarray | None:
    """None where all count alike. `is_softened` has ``"auto"`` take the roots of the balanced weights."""
    if not isinstance(setting, str):
        return _given(owner, setting, names)
    shares = _checked(owner, setting, shares, len(names))
    present = shares[shares > 0]
    if setting == "auto" and present.max(initial=0) < _RARE * present.min(initial=1):
        return None
    weights = 1 / np.where(shares > 0, len(present) * shares, 1)
    return np.sqrt(weights) if setting == "auto" and is_softened else weights


def for_tags(
    owner: object, setting: Any, names: Sequence[str], shares: np.ndarray | None
) -> np.ndarray | None:
    """The weight of each tag's yes beside its no."""
    if not isinstance(setting, str):
        return _given(owner, setting, names)
    pairs = (np.array([1 - share, share]) for share in _checked(owner, setting, shares, len(names)))
    each = (for_classes(owner, setting, ("no", "yes"), pair, is_softened=True) for pair in pairs)
    weights = np.array([1 if both is None else both[1] / both[0] for both in each], float)
    return weights if (weights != 1).any() else None


def in_words(setting: Any, names: Sequence[str], weights: np.ndarray) -> str:
    heaviest = np.argsort(-weights, kind="stable")
    opening = "Rare classes are weighted up" if isinstance(setting, str) else "Classes are weighted"
    is_default = isinstance(setting, str) and setting == "auto"
    ending = remedy(" To count all alike, set {}.", named("class_weights", None)) if is_default else ""
    each = listed([f"{quoted(names[place])} by {weights[place]:.3g}" for place in heaviest])
    return f"{opening} in the loss: {each}.{ending}"


def _checked(owner: object, setting: str, shares: np.ndarray | None, count: int) -> np.ndarray:
    if setting not in ("auto", "balanced"):
        raise ConfigError(
            f'class_weights of {owner} is "balanced", "auto", a list or a dict by class, not {setting!r:.60}.'
        )
    if shares is None or len(shares) != count:
        raise ConfigError(f"{owner} has to know how common each class is: call its link_loader(loader).")
    return shares


def _given(owner: object, setting: Any, names: Sequence[str]) -> np.ndarray | None:
    if setting is None:
        return None
    if isinstance(setting, Mapping):
        by_name = {str(name): weight for name, weight in setting.items()}
        if unknown := sorted(set(by_name) - set(names)):
            hint = nearest_hint(unknown[0], names)
            raise ConfigError(f"class_weights names {quoted(unknown[0])}, which is no class. {hint}")
        setting = [by_name.get(name, 1) for name in names]
    weights = np.atleast_1d(np.asarray(setting, object))
    are_numbers = all(
        isinstance(weight, int | float | np.number) and 0 <= weight < np.inf for weight in weights
    )
    if len(weights) != len(names) or not are_numbers or not weights.any():
        raise ConfigError(
            f"class_weights of {owner} needs a number of 0 or more for each of {len(names):,} classes, not "
            f"{setting!r:.100}."
        )
    return weights.astype(float)
