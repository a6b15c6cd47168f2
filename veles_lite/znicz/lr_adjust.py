"""Learning-rate schedules, which are called policies here, and the unit that applies them."""

from __future__ import annotations

import functools
import inspect
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from veles_lite.error import ConfigError
from veles_lite.loader import TRAIN, Loader
from veles_lite.settings import integer, number, setting
from veles_lite.support.spelling import nearest_hint
from veles_lite.units import Unit
from veles_lite.workflow import Workflow
from veles_lite.znicz.gradient_base import GradientDescentBase

__all__ = ["LearningRateAdjust"]

_Schedule = str | Callable[..., float]

# Each policy returns the factor of the learning rate at a step.


def _fixed(step: int) -> float:
    return 1.0


def _exp(step: int, *, gamma: float, a_ratio: float = 1.0) -> float:
    return gamma ** (a_ratio * step)


def _step_exp(done: int, *, gamma: float, step: int) -> float:
    return gamma ** (done // step)


def _inv(step: int, *, gamma: float, pow_ratio: float) -> float:
    return (1 + gamma * step) ** -pow_ratio


def _arbitrary_step(step: int, *, lrs_with_lengths: Sequence[tuple[float, int]]) -> float:
    for factor, length in lrs_with_lengths:
        if (step := step - length) < 0:
            return factor
    return lrs_with_lengths[-1][0]


def _cosine(step: int, *, total_steps: int, final_factor: float = 0.0) -> float:
    return _cosine_ramp(1, final_factor, step, total_steps)


def _one_cycle(
    step: int,
    *,
    total_steps: int,
    pct_start: float = 0.3,
    div_factor: float = 25.0,
    final_div_factor: float = 1e4,
) -> float:
    peak = pct_start * total_steps - 1
    if step < peak:
        return _cosine_ramp(1 / div_factor, 1, step, peak)
    return _cosine_ramp(1, 1 / div_factor / final_div_factor, step - peak, total_steps - 1 - peak)


def _cosine_ramp(start: float, end: float, step: float, length: float) -> float:
    """Return a point on half a cosine wave from `start` to `end`. After `length` steps it stays at `end`."""
    return end + (start - end) * (1 + math.cos(math.pi * step / length)) / 2 if step < length else end


_POLICIES: dict[str, Callable[..., float]] = {
    "fixed": _fixed,
    "exp": _exp,
    "step_exp": _step_exp,
    "inv": _inv,
    "arbitrary_step": _arbitrary_step,
    "cosine": _cosine,
    "one_cycle": _one_cycle,
}
#: The parameters that policies divide by.
_MUST_BE_POSITIVE = ("step", "total_steps", "div_factor", "final_div_factor")


class _Policy:
    """A policy with its parameters: a function of the step, and of the run's length where it needs that."""

    def __init__(self, unit: Unit, policy: _Schedule, parameters: Mapping[str, Any] | None):
        parameters = dict(parameters or {})
        self.base_rate = parameters.pop("base_lr", None)
        self.needs_length = False
        if not callable(policy):
            if policy not in _POLICIES:
                raise ConfigError(f"{unit} has no policy {policy!r}. {nearest_hint(policy, _POLICIES)}")
            self.needs_length = _check_parameters(policy, parameters)
            policy = _POLICIES[policy]
        self._function = functools.partial(policy, **parameters)

    def __call__(self, step: int, total_steps: int) -> float:
        if self.needs_length:
            return float(self._function(step, total_steps=total_steps))
        return float(self._function(step))


def _check_parameters(name: str, given: Mapping[str, Any]) -> bool:
    """Refuse bad parameters of a built-in policy, and return whether it still needs ``total_steps``."""
    owner = f"the rate policy {name!r}"
    parameters = inspect.signature(_POLICIES[name]).parameters
    accepted = {key: each for key, each in parameters.items() if each.kind is each.KEYWORD_ONLY}
    for key, value in given.items():
        if key not in accepted:
            raise ConfigError(
                f"{key!r} is no parameter of {owner}. {nearest_hint(key, [*accepted, 'base_lr'])}"
            )
        if key != "lrs_with_lengths":
            number(0, 1 if key == "pct_start" else math.inf, above=key in _MUST_BE_POSITIVE)(
                value, key, owner
            )
            continue
        is_list = isinstance(value, Sequence) and value
        if not (is_list and all(isinstance(pair, Sequence) and len(pair) == 2 for pair in value)):
            raise ConfigError(f"{key!r} of {owner} must be a list of (factor, steps) pairs, not {value!r}.")
        for each in itertools.chain(*value):
            number(0)(each, key, owner)
    missing = [key for key, p in accepted.items() if p.default is p.empty and key not in given]
    if required := [key for key in missing if key != "total_steps"]:
        raise ConfigError(f"Give {owner} its {' and '.join(map(repr, required))} in lr_parameters.")
    return bool(missing)


class LearningRateAdjust(Unit):
    """Multiplies the learning rates of the units given to `add_gd_unit` by a function of the training step.

    It runs before each update. The policy counts steps from 0, starting after any warm-up. Link `max_epochs`
    and `minibatches_per_epoch` if it depends on the length of the run. If the minibatch size changes, as it
    may on resuming, `step` is converted so that the schedule is as far along as before.
    """

    STATE = ("step", "_steps_per_epoch")
    FIXED_STATE = True
    step_phase = "update"
    view_group = "TRAINER"

    lr_policy_name: _Schedule | None = setting(None, "The name of a policy, or a function of the step.")
    lr_parameters: Mapping[str, Any] | None = setting(None, "The keywords of the policy.")
    bias_lr_policy_name: _Schedule | None = setting(None, "The biases' policy, if they have their own.")
    bias_lr_parameters: Mapping[str, Any] | None = setting(None, "The keywords of the biases' policy.")
    warmup_steps: int = setting(0, "The length of a linear warm-up, in steps.", integer(0))
    warmup_epochs: float = setting(0, "The length of a linear warm-up, in epochs.", number(0))

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        if self.warmup_steps and self.warmup_epochs:
            raise ConfigError(f"{self} takes warmup_steps or warmup_epochs, not both.")
        policy = self.lr_policy_name or "fixed"
        self._policy = self._bias_policy = _Policy(self, policy, self.lr_parameters)
        if self.bias_lr_policy_name or self.bias_lr_parameters:
            self._bias_policy = _Policy(self, self.bias_lr_policy_name or policy, self.bias_lr_parameters)
        self.gd_units: list[GradientDescentBase] = []
        self.max_epochs: int | None = None
        self.minibatches_per_epoch: int | None = None
        #: The number of training steps so far, and the factor of the rates in the last one.
        self.step, self.factor = 0, 1.0
        #: The length of the epochs in which `step` was counted, or 0 if that is not known.
        self._steps_per_epoch = 0

    @property
    def base_rates(self) -> list[float | None]:
        """The rates that replace those of all weights and of all biases. None leaves the layers their own."""
        return [self._policy.base_rate, self._bias_policy.base_rate]

    def add_gd_unit(self, *units: GradientDescentBase) -> Self:
        """Schedule the rates of `units`, and take their ``gate_skip`` as this unit's own."""
        for unit in units:
            self.gd_units.append(unit)
            self.gate_skip = unit.gate_skip
        return self

    def initialize(self, **kwargs: Any) -> bool | None:
        if self.warmup_epochs and not self.minibatches_per_epoch:
            raise ConfigError(f"{self} has warmup_epochs: link 'minibatches_per_epoch' from the loader.")
        needs_length = self._policy.needs_length or self._bias_policy.needs_length
        if needs_length and (self.max_epochs is None or not self.minibatches_per_epoch):
            raise ConfigError(
                f"The policy of {self} needs the length of the run: give the decision max_epochs, or "
                "give total_steps in lr_parameters."
            )
        for unit in self.gd_units:
            if self._policy.base_rate is not None:
                unit.learning_rate = self._policy.base_rate
            if self._bias_policy.base_rate is not None:
                unit.learning_rate_bias = self._bias_policy.base_rate
        self._steps_per_epoch = self._steps_per_epoch or self.minibatches_per_epoch or 0
        self._set_factors()
        return None

    def run(self) -> None:
        if self.minibatches_per_epoch and self.minibatches_per_epoch != self._steps_per_epoch:
            self._convert_step(self.minibatches_per_epoch)
        self._set_factors()
        self.step += 1

    def set_state(self, state: Mapping[str, Any]) -> None:
        super().set_state({"_steps_per_epoch": 0, **state})

    def _convert_step(self, per_epoch: int) -> None:
        """Make `step` what it would be had every epoch had `per_epoch` steps."""
        step, link = self.step, self.data_links.get("minibatches_per_epoch")
        if self._steps_per_epoch:
            step = round(step * per_epoch / self._steps_per_epoch)
        elif link and isinstance(loader := link.source, Loader):
            # The snapshot did not record the epochs' length, so only the loader tells how far the run is.
            served = loader.minibatch_offset - loader.total_minibatch_size
            by_loader = (loader.epoch_number - 1 + served / loader.class_lengths[TRAIN]) * per_epoch
            step = step if abs(step - by_loader) < 1 else round(by_loader)
        if step != self.step:
            self.info(
                "An epoch now has %d steps, so step %d of the schedule is step %d.",
                per_epoch,
                self.step,
                step,
            )
        self.step, self._steps_per_epoch = step, per_epoch

    def _set_factors(self) -> None:
        """Give each gradient unit its factors for this step."""
        # Layers that were frozen equally long have the same factors, which are worked out once.
        factors = {0.0: self._factors_after(0)}
        for unit in self.gd_units:
            if (epochs := getattr(unit, "frozen_epochs", 0)) not in factors:
                factors[epochs] = self._factors_after(epochs)
            unit.rate_factor, unit.rate_factor_bias = factors[epochs]
        self.factor, _ = factors[0]

    def _factors_after(self, frozen_epochs: float) -> tuple[float, float]:
        """Return the factors for weights and biases of a layer that was frozen for `frozen_epochs`.

        Such a layer goes through the whole schedule in the steps that are left to it.
        """
        per_epoch = self.minibatches_per_epoch or 0
        if (done := self.step - frozen_epochs * per_epoch) < 0:
            return 0.0, 0.0
        warmup = self.warmup_steps or round(self.warmup_epochs * per_epoch)
        length = ((self.max_epochs or 0) - frozen_epochs) * per_epoch - warmup
        step, total_steps = int(max(done - warmup, 0)), int(max(length, 1))
        ramp = (done + 1) / warmup if done < warmup else 1
        factor = ramp * self._policy(step, total_steps)
        if self._bias_policy is self._policy:
            return factor, factor
        return factor, ramp * self._bias_policy(step, total_steps)
