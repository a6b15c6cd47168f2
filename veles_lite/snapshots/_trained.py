"""The net of a snapshot as initialized units, with its preprocessing: what predicts, and what is exported."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

from veles_lite._engine.finding import first, keyed_units
from veles_lite.backends import Device
from veles_lite.error import BadFormatError, ConfigError
from veles_lite.loader import Loader, Preprocessing
from veles_lite.loader.formats.arrays import ArrayFormat
from veles_lite.loader.formats.base import is_padded
from veles_lite.memory import Array, refuse_oversized
from veles_lite.net import Value
from veles_lite.net._lowering import Lowered, Plan, lower, new_batch
from veles_lite.net._passes import for_inference
from veles_lite.net._protocol import SIZE
from veles_lite.net._source import Arrangement
from veles_lite.net._state import faults_of_state
from veles_lite.snapshots._container import Snapshot, SnapshotError
from veles_lite.snapshots._restore import refuse
from veles_lite.snapshots._stored_net import missing_types, stored_inputs, stored_net
from veles_lite.workflow import Workflow
from veles_lite.znicz._training.live_net import forward_pass, net_of, output_unit
from veles_lite.znicz.forward_base import Forward


class Trained(NamedTuple):
    lowered: Lowered
    #: That of the first input.
    preprocessing: Preprocessing
    #: The names and layouts by which others know the net's ends.
    inputs: list[Arrangement]
    outputs: list[Arrangement]
    #: Whether it came without a loader, so that `preprocessing` does nothing.
    is_bare: bool

    @property
    def input(self) -> Array:
        return self.lowered.inputs[0]

    @property
    def output(self) -> Array:
        return self.lowered.outputs[0]


def revive(snapshot: Snapshot, device: Device, batch_size: int, workflow: Workflow | None = None) -> Trained:
    """From the stored layers, or else from the units of a new `workflow`, which is used up."""
    is_wired, stored = missing_types(snapshot) is None, snapshot.require_net()
    with snapshot.trusting():
        samples = next(iter(stored_inputs(stored).values()))
        refuse_oversized("A batch", (batch_size, *samples.sample_shape), samples.dtype, device)
        preprocessing = _preprocessing(stored, samples)
        padded = list(stored["inputs"])[: is_padded(preprocessing.reader)]
        if is_wired and workflow is not None:
            batch = new_batch(samples, batch_size, device, samples.dtype, bool(padded))
            lowered = _adopt(snapshot, workflow, batch, device, preprocessing)
        else:
            plan = Plan(for_inference(net := stored_net(snapshot)), shares_memory=True)
            try:
                lowered = lower(plan, batch_size, device, padded=padded)
            except (BadFormatError, ConfigError) as error:
                raise SnapshotError(f"The net of {snapshot.path} cannot be built: {error}") from error
        if (shape := list(lowered.outputs[0].shape[1:])) != stored["output_shape"]:
            refuse(snapshot, [f"its net gives {stored['output_shape']}, and this one {shape}"])
    is_bare = stored["preprocessing"] is None
    if is_bare and lowered.net._source.inputs:
        ends = net._inputs_as_in_source(), net._outputs_as_in_source()
        inputs, outputs = ([end for end, _ in each] for each in ends)
    else:
        inputs = _ends(list(stored["inputs"]), lowered.inputs, "samples")
        outputs = _ends(stored["outputs"], lowered.outputs, "outputs")
    return Trained(lowered, preprocessing, inputs, outputs, is_bare)


def _ends(names: list[str], arrays: list[Array], if_alone: str) -> list[Arrangement]:
    names = names if len(arrays) > 1 else [if_alone]
    return [Arrangement.alike(name, array.shape[1:]) for name, array in zip(names, arrays, strict=True)]


def _preprocessing(stored: Mapping[str, Any], samples: Value) -> Preprocessing:
    shape, dtype = samples.sample_shape, stored["dtype"]
    if (known := stored["preprocessing"]) is None:
        return Preprocessing(shape, dtype, shape, ArrayFormat(), [], "values", dtype=dtype)
    preprocessing = Preprocessing.from_stored(known["description"], known["tensors"])
    names = preprocessing.class_names
    if preprocessing.sample_shape != shape or not (names is None or all(isinstance(n, str) for n in names)):
        raise ValueError("the preprocessing is not that of the net")
    return dataclasses.replace(preprocessing, dtype=dtype)


def _adopt(
    snapshot: Snapshot, workflow: Workflow, batch: Array, device: Device, preprocessing: Preprocessing
) -> Lowered:
    """Opaque nodes cannot be made anew, so the workflow's own units run, with all their links."""
    if workflow.is_initialized:
        raise ConfigError(
            f"Prediction takes the units of {workflow} over: give it one that is not initialized."
        )
    if (last := output_unit(workflow)) is None:
        raise SnapshotError(f"{snapshot.path} does not fit the workflow: that has no layers.")
    stored, chain = snapshot.require_net(), forward_pass(workflow, last)
    keys = {unit: key for key, unit in keyed_units(workflow).items()}
    units, states = {keys[unit]: unit for unit in chain}, stored["states"]
    layers = [key for key, unit in units.items() if isinstance(unit, Forward)]
    faults = [f"the workflow's net has no unit {key!r}" for key in states if key not in units]
    refuse(snapshot, [*faults, *(f"it has no unit {key!r}" for key in layers if key not in states)][:3])

    facts = SimpleNamespace(training=False, batch_size=None, size=tuple(stored["output_shape"]))
    facts.input = _data_of(workflow, chain[0], batch, preprocessing.class_names, facts.size)
    if first(workflow, Loader) is None:
        chain[0].link_attrs(facts, "input")
    if SIZE in last.demanded and not getattr(last, SIZE):
        last.link_attrs(facts, (SIZE, "size"))
    for key in layers:
        units[key].link_attrs(facts, "training", "batch_size")
    workflow._given_seed = snapshot.seed
    for key, unit in units.items():
        if unit.initialize(device=device):
            raise ConfigError(f"{unit} waits for data that only training has, so the net cannot predict.")
        refuse(snapshot, list(faults_of_state(key, unit, unit.get_state(), states.get(key, {}))))
        try:
            unit.set_state(states.get(key, {}))
        except BadFormatError as error:
            refuse(snapshot, [str(error).rstrip(".")])
    facts.input.initialize(device)
    net = net_of(workflow)
    assert net is not None
    return Lowered(net, units, [facts.input], [last.output])


def _data_of(
    workflow: Workflow, first_unit: Any, batch: Array, class_names: list[str] | None, shape: tuple[int, ...]
) -> Array:
    """The Array that the workflow's units read their samples from, made like `batch`."""
    if (loader := first(workflow, Loader)) is not None:
        loader._stand_by(len(batch), class_names, shape, batch.dtype)
    source = getattr(first_unit, "input", None) if loader is None else loader.minibatch_data
    if not isinstance(source, Array):
        return batch
    source.reset(batch.mem.copy())
    source.axes, source.lengths = batch.axes, batch.lengths
    return source
