"""The net of a snapshot as initialized units, with its preprocessing: what predicts, and what is exported."""

from __future__ import annotations

import dataclasses
from types import SimpleNamespace
from typing import Any, NamedTuple

from veles_lite.backends import Device
from veles_lite.engine.finding import first, keyed_units
from veles_lite.error import BadFormatError, ConfigError
from veles_lite.loader import Loader, Preprocessing
from veles_lite.loader.formats.arrays import ArrayFormat
from veles_lite.loader.formats.base import is_padded
from veles_lite.memory import Array, refuse_oversized
from veles_lite.net import Net, Value
from veles_lite.net.classifier import is_vector
from veles_lite.net.layer import SIZE
from veles_lite.net.lowering import Lowered, Plan, lower, new_batch
from veles_lite.net.passes import for_inference
from veles_lite.net.source import Arrangement
from veles_lite.net.state import faults_of_state
from veles_lite.signature import Signature
from veles_lite.snapshots.container import Snapshot, SnapshotError
from veles_lite.snapshots.restore import refuse
from veles_lite.snapshots.stored_net import missing_types, stored_inputs, stored_net
from veles_lite.workflow import Workflow
from veles_lite.znicz.forward_base import Forward
from veles_lite.znicz.training.live_net import forward_pass, net_of, output_unit
from veles_lite.znicz.training.signatures import preprocessing_for


class Trained(NamedTuple):
    lowered: Lowered
    #: That of the first input.
    preprocessing: Preprocessing
    #: The names and layouts by which others know the net's ends.
    inputs: list[Arrangement]
    outputs: list[Arrangement]
    #: Whether it came without a loader, so that `preprocessing` does nothing.
    is_bare: bool
    #: The net as it was imported, if it has not been trained here.
    imported: Net | None = None

    @property
    def signature(self) -> Signature:
        """The net's own signature, which leaves out the preprocessing."""
        return (self.imported or self.lowered.net).signature

    def for_tensors(self) -> Trained:
        """An imported net without the preprocessing of its signature: it takes what its source does."""
        assert self.imported is not None
        return _bare(self.lowered, self.imported)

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
        preprocessing = stored_preprocessing(snapshot)
        padded = list(stored["inputs"])[:1] if preprocessing and is_padded(preprocessing.reader) else []
        imported, outputs = None, stored["outputs"]
        if is_wired and workflow is not None:
            batch = new_batch(samples, batch_size, device, samples.dtype, bool(padded))
            names = preprocessing.class_names if preprocessing else None
            lowered = _adopt(snapshot, workflow, batch, device, names)
            shape = lowered.outputs[0].shape[1:]
        else:
            net = stored_net(snapshot)
            shape = net.value_of(net.outputs[0]).sample_shape
            if stored.get("follows_signature") and (preprocessing := preprocessing_for(net)):
                net = _with_main_output(net)
                outputs = list(net.outputs)
            if net.source.inputs and stored["preprocessing"] is None:
                imported = net
            try:
                lowered = lower(
                    Plan(for_inference(net), shares_memory=True), batch_size, device, padded=padded
                )
            except (BadFormatError, ConfigError) as error:
                raise SnapshotError(f"The net of {snapshot.path} cannot be built: {error}") from error
        if list(shape) != stored["output_shape"]:
            refuse(snapshot, [f"its net gives {stored['output_shape']}, and this one {list(shape)}"])
    if preprocessing is None and imported is not None:
        return _bare(lowered, imported)
    ends = (
        _ends(list(stored["inputs"]), lowered.inputs, "samples"),
        _ends(outputs, lowered.outputs, "outputs"),
    )
    return Trained(
        lowered, preprocessing or _no_preprocessing(samples), *ends, preprocessing is None, imported
    )


def stored_preprocessing(snapshot: Snapshot) -> Preprocessing | None:
    """Return the preprocessing of the run in which the net was trained, if that had a loader."""
    stored = snapshot.require_net()
    with snapshot.trusting():
        if (known := stored["preprocessing"]) is None:
            return None
        preprocessing = Preprocessing.from_stored(known["description"], known["tensors"])
        samples = next(iter(stored_inputs(stored).values()))
        are_text = all(isinstance(name, str) for name in preprocessing.class_names or ())
        if preprocessing.sample_shape != samples.sample_shape or not are_text:
            raise ValueError("the preprocessing is not that of the net")
        return dataclasses.replace(preprocessing, dtype=stored["dtype"])


def _with_main_output(net: Net) -> Net:
    """Scores or pooled features are the whole answer. Other outputs, such as boxes, belong together."""
    main = net.signature.output
    is_whole = main.meaning is not None or is_vector(net, main.layer)
    return net.changed(outputs=[main.layer]) if is_whole else net


def _bare(lowered: Lowered, net: Net) -> Trained:
    ends = net.inputs_as_in_source(), net.outputs_as_in_source()
    inputs, outputs = ([end for end, _ in each] for each in ends)
    preprocessing = _no_preprocessing(next(iter(net.inputs.values())), net.signature.input.refusal)
    if net.signature.input.layout == "NCHW":  # A file may then have the channels first, as the source does.
        preprocessing = dataclasses.replace(preprocessing, reader=ArrayFormat(layout="NCHW"))
    return Trained(lowered, preprocessing, inputs, outputs, True, net)


def _no_preprocessing(samples: Value, refusal: str | None = None) -> Preprocessing:
    shape, dtype = samples.sample_shape, samples.dtype.name
    return Preprocessing(shape, dtype, shape, ArrayFormat(), [], "values", dtype=dtype, refusal=refusal)


def _ends(names: list[str], arrays: list[Array], if_alone: str) -> list[Arrangement]:
    names = names if len(arrays) > 1 else [if_alone]
    return [Arrangement.alike(name, array.shape[1:]) for name, array in zip(names, arrays, strict=True)]


def _adopt(
    snapshot: Snapshot, workflow: Workflow, batch: Array, device: Device, class_names: list[str] | None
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
    facts.input = _data_of(workflow, chain[0], batch, class_names, facts.size)
    if first(workflow, Loader) is None:
        chain[0].link_attrs(facts, "input")
    if SIZE in last.demanded and not getattr(last, SIZE):
        last.link_attrs(facts, (SIZE, "size"))
    for key in layers:
        units[key].link_attrs(facts, "training", "batch_size")
    workflow.given_seed = snapshot.seed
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
        loader.stand_by(len(batch), class_names, shape, batch.dtype)
    source = getattr(first_unit, "input", None) if loader is None else loader.minibatch_data
    if not isinstance(source, Array):
        return batch
    source.reset(batch.mem.copy())
    source.axes, source.lengths = batch.axes, batch.lengths
    return source
