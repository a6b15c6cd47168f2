"""From a live workflow to the document of a snapshot."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from veles_lite import __version__
from veles_lite._support.origin import is_built_in
from veles_lite.error import ConfigError
from veles_lite.loader import Loader
from veles_lite.memory import Array
from veles_lite.snapshots import _container
from veles_lite.snapshots._graph import first, forward_pass, keyed_units, output_unit
from veles_lite.units import Unit
from veles_lite.workflow import Workflow
from veles_lite.znicz._layer_list import INPUT
from veles_lite.znicz.best_weights import BestWeights
from veles_lite.znicz.decision import Decision
from veles_lite.znicz.forward_base import Forward
from veles_lite.znicz.standard_workflow import StandardWorkflow

#: Settings that do not change what a trained layer computes. They are not stored, and may differ on resume.
_OF_TRAINING = frozenset(
    {"weights_filling", "weights_stddev", "bias_filling", "bias_stddev", "rand", "frozen", "view_group"}
    | {"algorithm", "force_numpy", "keep_offsets", "dropout_ratio", "momentum"}
)


def save_snapshot(workflow: Workflow, path: str | os.PathLike[str], *, best: bool = False) -> None:
    """Write the state of an initialized workflow, which must be between two steps, to `path`.

    With `best`, prediction and export take the best epoch's weights from the file, not the present ones.
    In a data-parallel run all processes call this, and the first one writes.
    """
    document = capture(workflow, best)
    if workflow.peers.rank == 0:
        _container.write(Path(path).expanduser(), _container.serialise(document))


def capture(workflow: Workflow, best: bool = False, notes: Mapping[str, Any] | None = None) -> dict[str, Any]:
    if not workflow.is_initialized:
        raise ConfigError(f"{workflow} has no state to save yet: initialize it first.")
    units = keyed_units(workflow)
    states = {key: unit.get_state() for key, unit in units.items()}
    return {
        "written_by": __version__,
        "seed": workflow._seed,
        "notes": dict(notes or {}),
        "data": describe_data(workflow),
        "net": _describe_net(workflow, units, _with_best(states, units) if best else states),
        "units": {
            key: {"required": is_required(unit) or not is_built_in(type(unit)), "state": states[key]}
            for key, unit in units.items()
            if states[key] or is_required(unit)
        },
    }


def is_required(unit: Unit) -> bool:
    """Whether a run cannot go on without the unit's state."""
    return isinstance(unit, Forward | Loader | Decision)


def describe_data(workflow: Workflow) -> dict[str, Any] | None:
    if (loader := first(workflow, Loader)) is None:
        return None
    return {
        "class_lengths": list(map(int, loader.class_lengths)),
        "class_names": loader.class_names,
        "sample_shape": list(loader.sample_shape),
    }


def describe_layers(workflow: Workflow) -> list[dict[str, Any]] | None:
    """What builds the net again without the workflow, or None if it is not simply that of a layer list."""
    owner = workflow if isinstance(workflow, StandardWorkflow) else first(workflow, StandardWorkflow)
    if owner is None or not owner.forwards or output_unit(workflow) is not owner.forwards[-1]:
        return None
    outputs = {INPUT: owner.loader.minibatch_data} | {unit.name: unit.output for unit in owner.forwards}
    if [INPUT, *(layer["name"] for layer in owner.layers)] != list(outputs):
        return None
    layers = []
    for layer, unit in zip(owner.layers, owner.forwards, strict=True):
        inputs = getattr(unit, "inputs", [unit.input])
        links = set(unit.data_links) & {"weights", "bias"} if "tied_to" not in layer else ()
        if links or list(map(id, inputs)) != [id(outputs[name]) for name in layer["inputs"]]:
            return None
        left_out = _OF_TRAINING if is_built_in(type(unit)) else ("rand",)
        try:
            settings = {key: _plain(value) for key, value in layer["->"].items() if key not in left_out}
        except TypeError:
            return None
        kept = {key: layer[key] for key in ("type", "name", "inputs", "tied_to") if key in layer}
        layers.append(kept | {"settings": settings, "output_shape": list(unit.output.shape[1:])})
    return layers


def _describe_net(
    workflow: Workflow, units: Mapping[str, Unit], states: Mapping[str, dict[str, Any]]
) -> dict[str, Any] | None:
    if (last := output_unit(workflow)) is None:
        return None
    chain = forward_pass(workflow, last)
    loader = first(workflow, Loader)
    source = getattr(chain[0], "input", None) if loader is None else loader.minibatch_data
    if not (isinstance(source, Array) and source and isinstance(last.output, Array) and last.output):
        return None
    preprocessing = None
    if loader is not None and (known := loader.preprocessing) is not None:
        preprocessing = dict(zip(("description", "tensors"), known.to_stored(), strict=True))
    return {
        "dtype": source.dtype.name,
        "input_shape": list(source.shape[1:]),
        "output_shape": list(last.output.shape[1:]),
        "preprocessing": preprocessing,
        "layers": describe_layers(workflow),
        "states": {
            key: {name: value for name, value in states[key].items() if name != "kernel_choices"}
            for key, unit in units.items()
            if unit in chain and (states[key] or is_required(unit))
        },
    }


def _with_best(states: dict[str, dict[str, Any]], units: Mapping[str, Unit]) -> dict[str, dict[str, Any]]:
    """`states`, with those that layers had after the best epoch where they were kept."""
    kept = next((states[key] for key, unit in units.items() if isinstance(unit, BestWeights)), {})
    return states | {
        key: {name: kept.get(f"{unit.name}/{name}", value) for name, value in states[key].items()}
        for key, unit in units.items()
        if isinstance(unit, Forward)
    }


def _plain(setting: Any) -> Any:
    """A setting in one spelling, so that two can be compared. Raises `TypeError` if it is no plain data."""
    if isinstance(setting, np.ndarray | np.generic):
        return _plain(setting.tolist())
    if isinstance(setting, list | tuple):
        return list(map(_plain, setting))
    if isinstance(setting, str | int | float | None):
        return setting
    raise TypeError(setting)
