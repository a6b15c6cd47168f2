"""Cuts a `StandardWorkflow`'s backward pass down to what learns, and skips what waits or is frozen."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

from veles_lite.net import Net
from veles_lite.net.autodiff import differentiate
from veles_lite.net.lowering import GradientUnits
from veles_lite.znicz.forward_base import Forward
from veles_lite.znicz.training import freezing
from veles_lite.znicz.training.feature_cache import USUAL_MEGABYTES, link_feature_cache


class Sparing:
    """Only initialized layers tell whether they have parameters, so this comes after them."""

    def __init__(self, frozen_epochs: float | Mapping[str, float], feature_cache_mb: float | None) -> None:
        self.frozen_epochs, self._feature_cache_mb = frozen_epochs, feature_cache_mb
        self._has_linked = False

    def apply(
        self, workflow: Any, net: Net, forwards: Mapping[str, Forward], backward: GradientUnits
    ) -> None:
        gds, waits = backward.gds, freezing.epochs_by_layer(net, self.frozen_epochs)
        if _is_at_rest(workflow, gds.values()):
            measuring = [name for name, unit in forwards.items() if hasattr(unit, "running_mean")]
            waits |= dict.fromkeys(measuring, math.inf)
            if measuring:
                workflow.info("Every learning rate is 0, so the model's running statistics stay as well.")
        for name in (name for name in gds if math.isinf(waits[name])):
            gds[name].need_gradient_weights = False
        learning = [
            name for name in gds if gds[name].need_gradient_weights and _has_parameters(forwards[name])
        ]
        needless = backward.cut_down_to(differentiate(net, learning))
        for driver in filter(None, (workflow.updater, workflow.lr_adjuster)):
            driver.gd_units[:] = [gd for gd in driver.gd_units if gd not in needless]
        if self._has_linked:
            return
        self._has_linked, spared = True, freezing.epochs_without_errors(net, waits, learning)
        freezing.link_waits(workflow.loader, forwards, backward, waits, spared)
        usual = USUAL_MEGABYTES if workflow._keeping.keep == "needed" or any(waits.values()) else 0
        limit = usual if self._feature_cache_mb is None else self._feature_cache_mb
        link_feature_cache(workflow, {unit: name for name, unit in forwards.items()}, spared, gds, limit)


def _is_at_rest(workflow: Any, gds: Iterable[Any]) -> bool:
    """Whether an imported model is trained at a rate of 0, which has to leave its answers as they are."""
    given, adjuster = workflow._given_net, workflow.lr_adjuster
    if given is None or not given._source.inputs:
        return False
    rates = [getattr(gd, name, None) for gd in gds for name in ("learning_rate", "learning_rate_bias")]
    if adjuster is not None:
        rates += [adjuster._policy.base_rate, adjuster._bias_policy.base_rate]
    return not any(rates)


def _has_parameters(unit: Forward) -> bool:
    return any(getattr(unit, name) for name in unit.PARAMETERS)
