"""Captures the state of a live workflow as a snapshot's document, which docs/snapshots.rst describes."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from veles_lite import __version__
from veles_lite.engine.finding import first_unit, units_by_unique_name
from veles_lite.error import ConfigError
from veles_lite.loader import Loader
from veles_lite.net.state import portable_state
from veles_lite.snapshots import container
from veles_lite.snapshots.stored_net import describe_net
from veles_lite.units import Unit
from veles_lite.workflow import Workflow
from veles_lite.znicz.best_weights import BestWeights, Tester
from veles_lite.znicz.decision import Decision
from veles_lite.znicz.forward_base import Forward, is_layer
from veles_lite.znicz.gradient_base import GradientDescentBase
from veles_lite.znicz.lr_adjust import LearningRateAdjust
from veles_lite.znicz.moving_average import MovingAverage
from veles_lite.znicz.standard_workflow import StandardWorkflow
from veles_lite.znicz.training.evaluator_base import EvaluatorBase
from veles_lite.znicz.training.live_net import forward_pass, net_of, output_unit
from veles_lite.znicz.updater import Updater

#: A resumed run may lack these units, as when it has dropped its schedule. It needs any other that has state.
_OPTIONAL_UNITS = (
    BestWeights
    | EvaluatorBase
    | GradientDescentBase
    | LearningRateAdjust
    | MovingAverage
    | StandardWorkflow
    | Tester
    | Updater
)


def save_snapshot(workflow: Workflow, path: str | os.PathLike[str], *, best: bool = False) -> None:
    """Write the state of an initialized workflow, which must be between two steps, to `path`.

    With `best`, prediction and export take the best epoch's weights from the file, not the present ones.
    In a data-parallel run all processes call this, and the first one writes.
    """
    document = capture(workflow, best)
    if workflow.peers.rank == 0:
        container.write(Path(path).expanduser(), container.serialise(document))


def capture(workflow: Workflow, best: bool = False, notes: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Return the document of a snapshot of `workflow`. With `best`, its net has the best epoch's weights."""
    _require_initialized(workflow)
    units = units_by_unique_name(workflow)
    # An array that two units share is named after the first, which must be its layer.
    units = dict(sorted(units.items(), key=lambda item: isinstance(item[1], BestWeights)))
    states = {key: unit.get_state() for key, unit in units.items()}
    _share_best_weights(states, units)
    return {
        "written_by": __version__,
        "seed": workflow.run_seed,
        "notes": dict(notes or {}),
        "data": describe_data(workflow),
        "net": capture_net(workflow, _with_best_weights(states, units) if best else states, best),
        "units": {
            key: {"required": not isinstance(unit, _OPTIONAL_UNITS), "state": states[key]}
            for key, unit in units.items()
            if states[key] or is_required(unit)
        },
    }


def is_required(unit: Unit) -> bool:
    """Whether the unit must be in a snapshot, even without state, for its run to be resumed."""
    return isinstance(unit, Loader | Decision) or is_layer(unit)


def describe_data(workflow: Workflow) -> dict[str, Any] | None:
    """Return the field ``data`` of a snapshot, or None if the workflow has no loader."""
    if (loader := first_unit(workflow, Loader)) is None:
        return None
    return {
        "class_lengths": list(map(int, loader.class_lengths)),
        "class_names": loader.class_names,
        "sample_shape": list(loader.sample_shape),
        **loader.split_record(),
    }


def capture_net(
    workflow: Workflow, states: Mapping[str, dict[str, Any]] | None = None, best: bool = False
) -> dict[str, Any] | None:
    """Return the field ``net`` of a snapshot, which is all that prediction needs, or None without layers.

    `states` has the state of every unit, if the caller has fetched that already.
    """
    _require_initialized(workflow)
    if (net := net_of(workflow)) is None:
        return None
    units = units_by_unique_name(workflow)
    chain = set(forward_pass(workflow, output_unit(workflow)))
    own = {key: states[key] if states else unit.get_state() for key, unit in units.items() if unit in chain}
    kept = {key: portable_state(state) for key, state in own.items() if state or is_required(units[key])}
    stored = describe_net(net, kept, _describe_preprocessing(workflow, best))
    for layer in stored["layers"] or ():
        unit: Any = units[layer["name"]]
        layer["assigned"] = sorted(unit.provenance.assigned(unit))
    return stored


def _describe_preprocessing(workflow: Workflow, best: bool) -> dict[str, Any] | None:
    """Return how the loader prepares samples, with the activation and threshold that make the answers."""
    loader = first_unit(workflow, Loader)
    if loader is None or (preprocessing := loader.preprocessing) is None:
        return None
    if (evaluator := first_unit(workflow, EvaluatorBase)) is not None and evaluator.is_initialized:
        # The best epoch's weights go with the threshold that was chosen in that epoch.
        decision = first_unit(workflow, Decision) if best and first_unit(workflow, BestWeights) else None
        threshold = evaluator.current_threshold if decision is None else decision.best_threshold
        preprocessing = dataclasses.replace(
            preprocessing, activation=evaluator.output_activation, threshold=threshold
        )
    description, tensors = preprocessing.to_stored()
    return {"description": description, "tensors": tensors}


def _require_initialized(workflow: Workflow) -> None:
    if not workflow.is_initialized:
        raise ConfigError(f"{workflow} has no state to save yet: initialize it first.")


def _share_best_weights(states: dict[str, dict[str, Any]], units: Mapping[str, Unit]) -> None:
    """Where a best weight equals the present one, make both the same array, which a file holds only once."""
    kept = _best_weights_in(states, units)
    for key, unit in units.items():
        for name, present in states[key].items():
            best = kept.get(place := f"{unit.name}/{name}")
            if (
                isinstance(present, np.ndarray)
                and isinstance(best, np.ndarray)
                and _are_identical(present, best)
            ):
                kept[place] = present


def _are_identical(a: np.ndarray, b: np.ndarray) -> bool:
    return (a.shape, a.dtype) == (b.shape, b.dtype) and a.tobytes() == b.tobytes()


def _best_weights_in(states: dict[str, dict[str, Any]], units: Mapping[str, Unit]) -> dict[str, Any]:
    return next((states[key] for key, unit in units.items() if isinstance(unit, BestWeights)), {})


def _with_best_weights(
    states: dict[str, dict[str, Any]], units: Mapping[str, Unit]
) -> dict[str, dict[str, Any]]:
    """Return `states` with each layer's state after the best epoch, if a `BestWeights` has kept it."""
    kept = _best_weights_in(states, units)
    return states | {
        key: {name: kept.get(f"{unit.name}/{name}", value) for name, value in states[key].items()}
        for key, unit in units.items()
        if isinstance(unit, Forward)
    }
