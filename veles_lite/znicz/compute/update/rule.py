"""The update rule: its settings, and its definition in NumPy. ``ocl/training/update.cl`` is its twin."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from veles_lite.error import ConfigError
from veles_lite.support.ranges import require_number
from veles_lite.support.spelling import nearest_hint

_OPTIMIZERS = ("sgd", "nesterov", "adam", "adamw")
_TWINNED = ("learning_rate", "weights_decay", "l1_vs_l2", "gradient_moment")
_ANY: dict[str, Any] = {"least": -math.inf}
_DECAYING: dict[str, Any] = {"most": 1, "below": True}
_RANGES: dict[str, dict[str, Any]] = {
    "l1_vs_l2": {"most": 1},
    "gradient_moment": {"most": 1},
    "adam_beta1": _DECAYING,
    "adam_beta2": _DECAYING,
    "adam_epsilon": {"above": True},
} | dict.fromkeys(("acc_alpha", "acc_beta", "gd_alpha", "gd_beta"), _ANY)


class UpdateSettings:
    """The keywords and attributes by which a gradient unit says how its layer learns.

    A ``_bias`` twin that is None follows the setting of the weights.
    """

    optimizer: str = "sgd"
    learning_rate: float = 0.01
    learning_rate_bias: float | None = None
    weights_decay: float = 0.0
    weights_decay_bias: float | None = 0.0
    l1_vs_l2: float = 0.0
    l1_vs_l2_bias: float | None = None
    gradient_moment: float = 0.0
    gradient_moment_bias: float | None = None
    factor_ortho: float = 0.0
    accumulate_gradient: bool = False
    acc_alpha: float = 0.0
    acc_beta: float = 0.0
    gd_alpha: float = 0.0
    gd_beta: float = 1.0
    adam_beta1: float = 0.9
    adam_beta2: float = 0.999
    adam_epsilon: float = 1e-8


SETTINGS = tuple(UpdateSettings.__annotations__)


def check_settings(unit: UpdateSettings) -> None:
    if unit.optimizer not in _OPTIMIZERS:
        hint = nearest_hint(str(unit.optimizer).lower(), _OPTIMIZERS)
        raise ConfigError(f"{unit} has no optimizer {unit.optimizer!r}. {hint}")
    for name in SETTINGS:
        value, stem = getattr(unit, name), name.removesuffix("_bias")
        if name not in ("optimizer", "accumulate_gradient") and (value is not None or stem == name):
            require_number(unit, name, value, **_RANGES.get(stem, {}))


def uses_adam(unit: UpdateSettings) -> bool:
    return unit.optimizer in ("adam", "adamw")


class Rule(NamedTuple):
    """The coefficients for one tensor, in the order of the struct in ``update.cl``."""

    rate: float
    l2: float
    l1: float
    #: 1 where decay bypasses the optimizer, as in AdamW.
    decoupled: float
    #: The decay of the first moment: momentum, or Adam's beta1.
    moment: float
    nesterov: float
    beta2: float
    epsilon: float
    acc_alpha: float
    acc_beta: float
    gd_alpha: float
    gd_beta: float


class Step(NamedTuple):
    """What changes from one update to the next, in the order of the struct in ``update.cl``."""

    rate_factor: float
    gradient_scale: float
    clip_value: float
    #: Adam's corrections for moments that began at zero.
    first_correction: float
    second_correction: float


def rule_of(unit: UpdateSettings, is_bias: bool) -> Rule:
    """The coefficients for a unit's parameter. All but biases follow the settings of the weights."""
    twins = (getattr(unit, f"{name}_bias") if is_bias else None for name in _TWINNED)
    rate, decay, l1_share, moment = (
        float(getattr(unit, name) if twin is None else twin)
        for name, twin in zip(_TWINNED, twins, strict=True)
    )
    return Rule(
        rate,
        decay * (1 - l1_share),
        decay * l1_share / 2,
        unit.optimizer == "adamw",
        float(unit.adam_beta1) if uses_adam(unit) else moment,
        unit.optimizer == "nesterov",
        *map(float, (unit.adam_beta2, unit.adam_epsilon)),
        *map(float, (unit.acc_alpha, unit.acc_beta, unit.gd_alpha, unit.gd_beta)),
    )


def slots_of(unit: UpdateSettings, rule: Rule) -> list[str]:
    """The arrays, each like the tensor, that the rule carries from one update to the next."""
    adam = uses_adam(unit)
    needed = {
        "first_moment": adam or rule.moment,
        "second_moment": adam,
        "filtered": unit.accumulate_gradient,
    }
    return [name for name, is_needed in needed.items() if is_needed]


def orthogonality(weights: np.ndarray, factor: float) -> np.ndarray:
    """The term that pushes each row of `weights` away from the others."""
    return (weights.sum(axis=0) - weights) * (factor / len(weights))


def apply_rule(
    rule: Rule,
    step: Step,
    value: np.ndarray,
    gradient: np.ndarray,
    penalty: np.ndarray | None = None,
    first_moment: np.ndarray | None = None,
    second_moment: np.ndarray | None = None,
    filtered: np.ndarray | None = None,
) -> None:
    """Update `value` and the slots in place."""
    rate = rule.rate * step.rate_factor
    direction = gradient if step.gradient_scale == 1 else gradient * step.gradient_scale
    if step.clip_value:
        direction = direction.clip(-step.clip_value, step.clip_value)
    if rule.l2 or rule.l1:
        decay = rule.l2 * value + rule.l1 * np.sign(value) if rule.l1 else rule.l2 * value
        if rule.decoupled:
            value -= rate * decay
        else:
            direction = direction + decay
    if penalty is not None:
        direction = direction + penalty
    if filtered is not None:
        filtered[...] = rule.acc_alpha * direction + rule.acc_beta * filtered
        direction = rule.gd_beta * direction + rule.gd_alpha * filtered
    if first_moment is not None and second_moment is not None:
        first_moment += (1 - rule.moment) * (direction - first_moment)
        second_moment += (1 - rule.beta2) * (direction * direction - second_moment)
        spread = np.sqrt(second_moment) * step.second_correction + rule.epsilon
        direction = first_moment * step.first_correction / spread
    elif first_moment is not None:
        first_moment *= rule.moment
        first_moment += direction
        direction = direction + rule.moment * first_moment if rule.nesterov else first_moment
    value -= rate * direction
