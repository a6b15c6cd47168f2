"""The forward units of a snapshot, initialized for one batch size and given their stored state."""

from __future__ import annotations

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from veles_lite._support.origin import is_built_in
from veles_lite.accelerated_units import AcceleratedWorkflow
from veles_lite.backends import Device
from veles_lite.config import root
from veles_lite.error import BadFormatError, ConfigError
from veles_lite.loader import TEST, Loader, Preprocessing
from veles_lite.memory import Array, aligned_zeros, refuse_oversized
from veles_lite.prediction._rewrite import Layer, for_inference, read_layers
from veles_lite.snapshots._container import Snapshot, SnapshotError
from veles_lite.snapshots._graph import first, forward_pass, keyed_units, output_unit
from veles_lite.snapshots._restore import faults_of_state, refuse
from veles_lite.units import TrivialUnit, Unit
from veles_lite.workflow import Workflow
from veles_lite.znicz._layer_list import INPUT, build_forwards
from veles_lite.znicz.forward_base import Forward
from veles_lite.znicz.layer_types import layer_types

_GIVE_WORKFLOW = "Give its workflow file too: --workflow FILE, or workflow= in Python."


class Net(NamedTuple):
    """Running `units` in turn computes `output` from `input`."""

    units: list[Unit]
    input: Array
    output: Array
    preprocessing: Preprocessing


class _Source(TrivialUnit):
    """Stands where the loader did."""

    output: Array


@contextlib.contextmanager
def precision(dtype: str) -> Iterator[None]:
    """Make `dtype` the default for a while: a model computes as it was trained, whatever the settings."""
    engine = root.common.engine
    previous, engine.precision_type = engine.precision_type, dtype
    try:
        yield
    finally:
        engine.precision_type = previous


def missing_types(snapshot: Snapshot) -> list[str] | None:
    """The layer types that have to be defined first, or None if the net was not made from a layer list."""
    if snapshot.net is None:
        raise SnapshotError(f"{snapshot.path} holds no net: its workflow has no layers.")
    with snapshot.trusting():
        layers = snapshot.net["layers"]
        return (
            None if layers is None else sorted({str(layer["type"]) for layer in layers} - set(layer_types()))
        )


def build_net(snapshot: Snapshot, device: Device, batch_size: int, workflow: Workflow | None = None) -> Net:
    """From the stored layer list, or else from the units of a new `workflow`, which is used up."""
    missing, stored = missing_types(snapshot), snapshot.net or {}
    if missing:
        names = ", ".join(map(repr, missing))
        raise SnapshotError(
            f"{snapshot.path} has layer types that are not built in: {names}. {_GIVE_WORKFLOW}"
        )
    if missing is None and workflow is None:
        raise SnapshotError(f"The net of {snapshot.path} was wired by hand. {_GIVE_WORKFLOW}")
    with snapshot.trusting():
        if (dtype := stored["dtype"]) not in ("float32", "float64"):
            raise ValueError(f"a net cannot compute in {dtype!r}")
        shape = (batch_size, *map(int, stored["input_shape"]))
        refuse_oversized("A batch", shape, dtype, device)
        with precision(dtype):
            preprocessing, batch = _preprocessing(stored), aligned_zeros(shape, dtype)
            if workflow is None or missing is not None:
                units, source, output = _from_layers(snapshot, stored, batch, device)
            else:
                units, source, output = _from_workflow(
                    snapshot, stored, batch, device, workflow, preprocessing
                )
        if list(output.shape[1:]) != stored["output_shape"]:
            refuse(
                snapshot, [f"its net gives {stored['output_shape']}, and this one {list(output.shape[1:])}"]
            )
    source.initialize(device)
    return Net(units, source, output, preprocessing)


def _preprocessing(stored: Mapping[str, Any]) -> Preprocessing:
    shape = tuple(stored["input_shape"])
    if (known := stored["preprocessing"]) is None:
        return Preprocessing(
            shape, stored["dtype"], shape, {"kind": "arrays"}, [], "values", dtype=stored["dtype"]
        )
    preprocessing = Preprocessing.from_stored(known["description"], known["tensors"])
    names = preprocessing.class_names
    if preprocessing.sample_shape != shape or not (names is None or all(isinstance(n, str) for n in names)):
        raise ValueError("the preprocessing is not that of the net")
    return dataclasses.replace(preprocessing, dtype=stored["dtype"])


def _from_layers(
    snapshot: Snapshot, stored: Mapping[str, Any], batch: np.ndarray, device: Device
) -> tuple[list[Unit], Array, Array]:
    try:
        layers, last = for_inference(read_layers(stored["layers"], stored["states"]))
        workflow = AcceleratedWorkflow(name="prediction")
        source = _Source(workflow, name=INPUT).link_from(workflow.start_point)
        source.output = Array(batch)
        units = build_forwards(workflow, [layer.as_listed() for layer in layers], (source, "output"), source)
        workflow.end_point.link_from([source, *units][-1])
        if all(is_built_in(layer.cls) for layer in layers):
            _share_outputs(layers, units, last)
        for layer, unit in zip(layers, units, strict=True):
            unit.training = False
            if is_built_in(layer.cls):  # Spares drawing weights that would be overwritten.
                arrays = (name for name in layer.state if isinstance(getattr(unit, name, None), Array))
                unit.set_state({name: layer.state[name] for name in arrays})
        workflow.initialize(device=device)
    except (BadFormatError, ConfigError) as error:
        raise SnapshotError(f"The net of {snapshot.path} cannot be built: {error}") from error
    for layer, unit in zip(layers, units, strict=True):
        if unit.output.shape[1:] != layer.output_shape:
            refuse(
                snapshot, [f"{layer.name!r} gave {layer.output_shape}, and now gives {unit.output.shape[1:]}"]
            )
        _give_state(snapshot, layer.name, unit, layer.state)
    return list(units), source.output, workflow[last].output


def _share_outputs(layers: list[Layer], units: list[Forward], last: str) -> None:
    """Let a layer write to an Array of its shape that no later layer reads, which keeps caches warm."""
    last_reader = {name: layer.name for layer in layers for name in layer.inputs} | {last: None}
    spare: dict[tuple[int, ...], list[Array]] = defaultdict(list)
    live: dict[str, tuple[tuple[int, ...], Array]] = {}
    for layer, unit in zip(layers, units, strict=True):
        if spare[layer.output_shape]:
            unit.output = spare[layer.output_shape].pop()
        live[layer.name] = layer.output_shape, unit.output
        for name in layer.inputs:
            if name in live and last_reader[name] == layer.name:
                shape, array = live.pop(name)
                spare[shape].append(array)


def _from_workflow(
    snapshot: Snapshot,
    stored: Mapping[str, Any],
    batch: np.ndarray,
    device: Device,
    workflow: Workflow,
    preprocessing: Preprocessing,
) -> tuple[list[Unit], Array, Array]:
    if workflow.is_initialized:
        raise ConfigError(
            f"Prediction takes the units of {workflow} over: give it one that is not initialized."
        )
    if (last := output_unit(workflow)) is None:
        raise SnapshotError(f"{snapshot.path} does not fit the workflow: that has no layers.")
    units: list[Any] = forward_pass(workflow, last)
    if (loader := first(workflow, Loader)) is not None:  # It reads no data, but layers are linked to it.
        source = loader.minibatch_data
        loader.reversed_labels_mapping = list(preprocessing.class_names or ())
        loader.max_minibatch_size = loader.minibatch_size = loader.total_minibatch_size = len(batch)
        loader.minibatch_class = TEST
        loader.training <<= False
        if loader.minibatch_targets is not source and not loader.has_labels:
            loader.minibatch_targets.reset(np.zeros((len(batch), *stored["output_shape"]), batch.dtype))
    else:
        source = units[0].input if isinstance(units[0].input, Array) else Array()
        _assign(units[0], "input", source)
    source.reset(batch)
    if "output_sample_shape" in last.demanded and not last.output_sample_shape:
        _assign(last, "output_sample_shape", tuple(stored["output_shape"]))
    for unit in (unit for unit in units if isinstance(unit, Forward)):
        for name, value in (("training", False), ("batch_size", None)):
            _assign(unit, name, value)
    keys = {unit: key for key, unit in keyed_units(workflow).items() if unit in units}
    states = stored["states"]
    faults = [f"the workflow's net has no unit {key!r}" for key in states if key not in keys.values()]
    faults += [
        f"it has no unit {key!r}" for u, key in keys.items() if isinstance(u, Forward) and key not in states
    ]
    refuse(snapshot, faults[:3])
    for unit in units:
        if unit.initialize(device=device):
            raise ConfigError(f"{unit} waits for data that only training has, so the net cannot predict.")
        _give_state(snapshot, keys[unit], unit, states.get(keys[unit], {}))
    return units, source, last.output


def _assign(unit: Unit, name: str, value: Any) -> None:
    unit.data_links.pop(name, None)
    setattr(unit, name, value)


def _give_state(snapshot: Snapshot, key: str, unit: Unit, state: Mapping[str, Any]) -> None:
    refuse(snapshot, list(faults_of_state(key, unit, unit.get_state(), state)))
    try:
        unit.set_state(state)
    except BadFormatError as error:
        refuse(snapshot, [str(error).rstrip(".")])
