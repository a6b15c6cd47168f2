"""The update rule: its settings and its NumPy definition. ``ocl/training/update.cl`` computes the same."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from veles_lite.settings import Configurable, number, one_of, optional, setting, settings_of

#: The settings that the bias can override, with a setting of the same name plus ``_bias``.
_BIAS_OVERRIDES = ("learning_rate", "weights_decay", "l1_vs_l2", "gradient_moment")
_FRACTION, _DECAY_RATE = number(0, 1), number(0, 1, below=True)


class UpdateSettings(Configurable):
    """The settings by which a gradient unit says how its layer learns.

    Where a setting whose name ends in ``_bias`` is None, the bias uses the setting of the weights.
    """

    optimizer: str = setting("sgd", "The update rule.", one_of("sgd", "nesterov", "adam", "adamw"))
    learning_rate: float = setting(0.01, "The learning rate.", number(0))
    learning_rate_bias: float | None = setting(None, "The learning rate of the bias.", number(0))
    weights_decay: float = setting(0.0, "The strength of weight decay.", number(0))
    weights_decay_bias: float | None = setting(0.0, "The weight decay of the bias.", optional(number(0)))
    l1_vs_l2: float = setting(0.0, "The share of weight decay that is L1, and not L2.", _FRACTION)
    l1_vs_l2_bias: float | None = setting(None, "The share of L1 in the decay of the bias.", _FRACTION)
    gradient_moment: float = setting(0.0, "The momentum of 'sgd' and 'nesterov'.", _FRACTION)
    gradient_moment_bias: float | None = setting(None, "The momentum of the bias.", _FRACTION)
    factor_ortho: float = setting(0.0, "The strength of a penalty that pushes filters apart.", number(0))
    accumulate_gradient: bool = setting(False, "Whether gradients pass through an accumulator first.")
    acc_alpha: float = setting(0.0, "The weight of the new gradient in the accumulator.", number())
    acc_beta: float = setting(0.0, "The weight of the accumulator's old value in its new one.", number())
    gd_alpha: float = setting(0.0, "The weight of the accumulator in the step.", number())
    gd_beta: float = setting(1.0, "The weight of the new gradient in a step with an accumulator.", number())
    adam_beta1: float = setting(0.9, "The decay rate of Adam's first moment.", _DECAY_RATE)
    adam_beta2: float = setting(0.999, "The decay rate of Adam's second moment.", _DECAY_RATE)
    adam_epsilon: float = setting(1e-8, "What Adam adds to its denominator.", number(0, above=True))


SETTINGS = tuple(settings_of(UpdateSettings))


def uses_adam(unit: UpdateSettings) -> bool:
    """Return whether the unit's optimizer is Adam or AdamW."""
    return unit.optimizer in ("adam", "adamw")


class Rule(NamedTuple):
    """The coefficients for one tensor, in the order of the struct in ``update.cl``."""

    rate: float
    #: The gradient of weight decay is ``l2 * value + l1 * sign(value)``.
    l2: float
    l1: float
    #: This is 1 if weight decay bypasses the optimizer, as in AdamW.
    decoupled: float
    #: The decay of the first moment: momentum, or Adam's beta1.
    moment: float
    #: This is 1 for Nesterov's momentum.
    nesterov: float
    beta2: float
    epsilon: float
    #: These four are the settings of the same names, for ``accumulate_gradient``.
    acc_alpha: float
    acc_beta: float
    gd_alpha: float
    gd_beta: float


class Step(NamedTuple):
    """The coefficients that change between updates, in the order of the struct in ``update.cl``."""

    #: The factor that a schedule applies to the learning rate.
    rate_factor: float
    gradient_scale: float
    #: The limit on each element of the gradient, or 0 for no limit.
    clip_value: float
    #: Adam's corrections for moments that began at zero.
    first_correction: float
    second_correction: float


def rule_of(unit: UpdateSettings, is_bias: bool) -> Rule:
    """Return the coefficients for a unit's parameter. All but biases follow the settings of the weights."""
    overrides = (getattr(unit, f"{name}_bias") if is_bias else None for name in _BIAS_OVERRIDES)
    rate, decay, l1_fraction, momentum = (
        float(getattr(unit, name) if override is None else override)
        for name, override in zip(_BIAS_OVERRIDES, overrides, strict=True)
    )
    return Rule(
        rate=rate,
        l2=decay * (1 - l1_fraction),
        l1=decay * l1_fraction / 2,
        decoupled=unit.optimizer == "adamw",
        moment=float(unit.adam_beta1) if uses_adam(unit) else momentum,
        nesterov=unit.optimizer == "nesterov",
        beta2=float(unit.adam_beta2),
        epsilon=float(unit.adam_epsilon),
        acc_alpha=float(unit.acc_alpha),
        acc_beta=float(unit.acc_beta),
        gd_alpha=float(unit.gd_alpha),
        gd_beta=float(unit.gd_beta),
    )


def slots_of(unit: UpdateSettings, rule: Rule) -> list[str]:
    """Return the names of the optimizer's state arrays, or slots, which each have the parameter's shape.

    ``first_moment`` is also the momentum buffer of SGD. ``filtered`` is the accumulator of
    ``accumulate_gradient``, which is a linear filter over the gradients of successive steps.
    """
    adam = uses_adam(unit)
    needed = {
        "first_moment": adam or rule.moment,
        "second_moment": adam,
        "filtered": unit.accumulate_gradient,
    }
    return [name for name, is_needed in needed.items() if is_needed]


def orthogonality(weights: np.ndarray, factor: float) -> np.ndarray:
    """Return the gradient term that pushes each row of `weights` away from the others."""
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
        denominator = np.sqrt(second_moment) * step.second_correction + rule.epsilon
        direction = first_moment * step.first_correction / denominator
    elif first_moment is not None:
        first_moment *= rule.moment
        first_moment += direction
        direction = direction + rule.moment * first_moment if rule.nesterov else first_moment
    value -= rate * direction
