"""The net of a snapshot as initialized units, with its preprocessing. Prediction and export start here."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import os
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from veles_lite.backends import Device
from veles_lite.engine.finding import first_unit, units_by_unique_name
from veles_lite.error import BadFormatError, ConfigError
from veles_lite.loader import Loader, Preprocessing
from veles_lite.loader.formats.arrays import ArrayFormat
from veles_lite.loader.formats.base import is_padded
from veles_lite.memory import Array, refuse_oversized
from veles_lite.net import Net, Value
from veles_lite.net.classifier import is_vector
from veles_lite.net.heads import classifier_of, main_output
from veles_lite.net.layer import SIZE
from veles_lite.net.parameters import Parameters, without_arrays
from veles_lite.net.passes import for_inference
from veles_lite.net.running import Executable, Mode, build_executable, new_batch
from veles_lite.net.source import Arrangement
from veles_lite.net.state import faults_of_state
from veles_lite.signature import Signature
from veles_lite.snapshots.container import Snapshot, SnapshotError
from veles_lite.snapshots.restore import refuse
from veles_lite.snapshots.stored_net import (
    describe_layer,
    missing_types,
    needs_workflow_error,
    stored_inputs,
    stored_net,
)
from veles_lite.support.spelling import nearest_hint
from veles_lite.workflow import Workflow
from veles_lite.znicz.forward_base import Forward
from veles_lite.znicz.training.live_net import forward_pass, net_of, output_unit
from veles_lite.znicz.training.objective import without_softmax
from veles_lite.znicz.training.signatures import preprocessing_for


class Trained(NamedTuple):
    """A stored net that is ready to run, with all that tells what it takes and gives."""

    #: The initialized units for each batch size, the largest first.
    executables: dict[int, Executable]
    #: The preprocessing of the first input.
    preprocessing: Preprocessing
    #: The names and layouts by which other programs know the net's inputs and outputs.
    inputs: list[Arrangement]
    outputs: list[Arrangement]
    #: Whether the net came without a loader, so that `preprocessing` does nothing.
    is_bare: bool
    #: The graph as it was imported, without weights, if the net has not been trained here.
    imported: Net | None = None

    @property
    def executable(self) -> Executable:
        """The initialized units for the largest batch size."""
        return next(iter(self.executables.values()))

    @property
    def input(self) -> Array:
        """The first input of `executable`."""
        return self.executable.inputs[0]

    @property
    def output(self) -> Array:
        """The first output of `executable`."""
        return self.executable.outputs[0]

    @property
    def signature(self) -> Signature:
        """The net's own signature, which leaves out the preprocessing."""
        if self.imported is not None:
            return self.imported.signature
        parameters = self.executable.parameters  # Probing what the outputs mean takes the weights.
        return (self.executable.graph if parameters is None else parameters.read()).signature

    def for_tensors(self) -> Trained:
        """Return an imported net without the preprocessing of its signature, to take its source's tensors."""
        assert self.imported is not None
        return _without_preprocessing(self.executables, self.imported)


@dataclasses.dataclass(frozen=True)
class Folded(Snapshot):
    """A snapshot whose net has been simplified for prediction. It holds no weights but those of `graph`."""

    graph: Net
    #: These are as in `Trained`, except that a net without a loader has no preprocessing.
    preprocessing: Preprocessing | None
    imported: Net | None


def folded(snapshot: Snapshot) -> Snapshot:
    """Return `snapshot` as `Folded`. A hand-wired net stays as it is.

    This needs no device. A caller that then drops `snapshot` frees a copy of the weights before it builds.
    """
    if isinstance(snapshot, Folded) or missing_types(snapshot) is None:
        return snapshot
    stored, preprocessing = snapshot.require_net(), stored_preprocessing(snapshot)
    net = stored_net(snapshot)
    with snapshot.errors_as_damage():
        _require_output_shape(snapshot, net.value_of(net.outputs[0]).sample_shape)
        # An imported net that was saved untrained prepares its inputs as its signature says.
        if stored.get("follows_signature") and (preprocessing := preprocessing_for(net)):
            net = _with_main_output(net)
        imported = None
        if net.is_imported and stored["preprocessing"] is None:
            imported = without_arrays(net).with_signature(net.signature)
        with _blaming_the_net(snapshot):
            graph = for_inference(net)
    emptied = dataclasses.replace(
        snapshot, units={}, net=stored | {"states": {}, "outputs": list(net.outputs)}
    )
    return Folded(**vars(emptied), graph=graph, preprocessing=preprocessing, imported=imported)


def build_trained(
    snapshot: Snapshot, device: Device, batch_sizes: Sequence[int], workflow: Workflow | None = None
) -> Trained:
    """Build the net of `snapshot` from its stored layers or, if it was wired by hand, from `workflow`.

    The workflow must not be initialized, and cannot be used for anything else afterwards.
    """
    sizes = sorted(set(batch_sizes), reverse=True)
    snapshot = folded(snapshot)
    stored, imported, executables = snapshot.require_net(), None, {}
    with snapshot.errors_as_damage():
        samples = next(iter(stored_inputs(stored).values()))
        refuse_oversized("A batch", (sizes[0], *samples.sample_shape), samples.dtype, device)
        if isinstance(snapshot, Folded):
            preprocessing, imported = snapshot.preprocessing, snapshot.imported
        else:
            preprocessing = stored_preprocessing(snapshot)
        # A loader feeds only the first input, so only that can hold padded sequences.
        has_padding = stored["preprocessing"] and preprocessing and is_padded(preprocessing.reader)
        padded = tuple(stored["inputs"])[:1] if has_padding else ()
        if isinstance(snapshot, Folded):
            with _blaming_the_net(snapshot):
                executables = _build_executables(snapshot.graph, device, sizes, padded)
        elif workflow is None:
            raise needs_workflow_error(snapshot)
        else:
            class_names = preprocessing.class_names if preprocessing else None
            workflows = [workflow, *(copy.deepcopy(workflow) for _ in sizes[1:])]
            for size, own in zip(sizes, workflows, strict=True):
                batch = new_batch(samples, size, device, bool(padded))
                executables[size] = _adopt_workflow_units(snapshot, own, batch, device, class_names)
            _require_output_shape(snapshot, executables[sizes[0]].outputs[0].shape[1:])
    if preprocessing is None and imported is not None:
        return _without_preprocessing(executables, imported)
    largest = executables[sizes[0]]
    return Trained(
        executables,
        preprocessing or _no_preprocessing(samples),
        _arrangements(list(stored["inputs"]), largest.inputs, "samples"),
        _arrangements(stored["outputs"], largest.outputs, "outputs"),
        is_bare=preprocessing is None,
        imported=imported,
    )


def stored_preprocessing(snapshot: Snapshot) -> Preprocessing | None:
    """Return the preprocessing of the run in which the net was trained, if that had a loader."""
    stored = snapshot.require_net()
    with snapshot.errors_as_damage():
        if (record := stored["preprocessing"]) is None:
            return None
        preprocessing = Preprocessing.from_stored(record["description"], record["tensors"])
        samples = next(iter(stored_inputs(stored).values()))
        are_text = all(isinstance(name, str) for name in preprocessing.class_names or ())
        if preprocessing.sample_shape != samples.sample_shape or not are_text:
            raise ValueError("the preprocessing is not that of the net")
        return dataclasses.replace(preprocessing, dtype=stored["dtype"])


def feature_layer(net: Net, layer: str | None) -> str:
    """Return `layer` if the net has it. The default is the layer before the head, or a backbone's last."""
    if layer is None:
        head = classifier_of(net := without_softmax(net))
        return main_output(net) if head is None else head.inputs[0]
    names = [*net.inputs, *(node.name for node in net.nodes if node.output is not None)]
    if not isinstance(layer, str) or layer not in names:
        is_path = isinstance(layer, str) and os.access(layer, os.F_OK)
        hint = "Put --features after the inputs." if is_path else nearest_hint(layer, names)
        raise ConfigError(f"The net has no layer {layer!r}. {hint}")
    return layer


def ending_at(snapshot: Snapshot, layer: str | None) -> Snapshot:
    """Return the snapshot with its net cut after `layer`, so that no later layer is folded into that one."""
    if missing_types(snapshot) is None:  # A hand-wired net is not folded, and keeps every output.
        return snapshot
    net = stored_net(snapshot)
    name = feature_layer(net, layer)
    end = {"outputs": [name], "output_shape": list(net.value_of(name).sample_shape)}
    return dataclasses.replace(snapshot, net=snapshot.require_net() | end)


def with_input_precision(snapshot: Snapshot, name: str | None) -> Snapshot:
    """Return the snapshot with its net changed as by `Net.with_input_precision`."""
    if name is None:
        return snapshot
    if missing_types(snapshot) is None:
        raise ConfigError(
            f"The net of {snapshot.path} was wired by hand, so set input_precision on its units."
        )
    layers = list(map(describe_layer, stored_net(snapshot).with_input_precision(name).nodes))
    return dataclasses.replace(snapshot, net=snapshot.require_net() | {"layers": layers})


def _build_executables(
    net: Net, device: Device, sizes: list[int], padded: tuple[str, ...]
) -> dict[int, Executable]:
    """Return the folded net for each batch size. Only the device keeps the folded weights."""
    parameters = Parameters(net, device)
    executables = {size: build_executable(parameters, Mode(size, padded=padded)) for size in sizes}
    parameters.release_host_copy()
    return executables


@contextlib.contextmanager
def _blaming_the_net(snapshot: Snapshot) -> Iterator[None]:
    try:
        yield
    except (BadFormatError, ConfigError) as error:
        raise SnapshotError(f"The net of {snapshot.path} cannot be built: {error}") from error


def _require_output_shape(snapshot: Snapshot, shape: tuple[int, ...]) -> None:
    if list(shape) != (stored := snapshot.require_net()["output_shape"]):
        refuse(snapshot, [f"its net gives {stored}, and this one {list(shape)}"])


def _with_main_output(net: Net) -> Net:
    """Keep only the main output, if that is scores or pooled features. Others, such as boxes, go together."""
    main = net.signature.output
    stands_alone = main.meaning is not None or is_vector(net, main.layer)
    return net.changed(outputs=[main.layer]) if stands_alone else net


def _without_preprocessing(executables: dict[int, Executable], net: Net) -> Trained:
    """Return an imported net with its source's names and layouts, and without any preprocessing."""
    inputs = [arrangement for arrangement, _ in net.inputs_as_in_source()]
    outputs = [arrangement for arrangement, _ in net.outputs_as_in_source()]
    preprocessing = _no_preprocessing(next(iter(net.inputs.values())), net.signature.input.refusal)
    if net.signature.input.layout == "NCHW":  # A file may then have the channels first, as the source does.
        preprocessing = dataclasses.replace(preprocessing, reader=ArrayFormat(layout="NCHW"))
    return Trained(executables, preprocessing, inputs, outputs, is_bare=True, imported=net)


def _no_preprocessing(samples: Value, refusal: str | None = None) -> Preprocessing:
    shape, dtype = samples.sample_shape, samples.precision.name
    return Preprocessing(shape, dtype, shape, ArrayFormat(), [], "values", dtype=dtype, refusal=refusal)


def _arrangements(names: list[str], arrays: list[Array], single_name: str) -> list[Arrangement]:
    """Describe inputs or outputs in the net's own layout. A single one is called `single_name`."""
    names = names if len(arrays) > 1 else [single_name]
    return [Arrangement.same_order(name, array.shape[1:]) for name, array in zip(names, arrays, strict=True)]


def _adopt_workflow_units(
    snapshot: Snapshot, workflow: Workflow, batch: Array, device: Device, class_names: list[str] | None
) -> Executable:
    """Return the workflow's own units with the stored state, since hand-wired units cannot be made anew."""
    if workflow.is_initialized:
        raise ConfigError(
            f"Prediction takes the units of {workflow} over: give it one that is not initialized."
        )
    if (last := output_unit(workflow)) is None:
        raise SnapshotError(f"{snapshot.path} does not fit the workflow: that has no layers.")
    stored, chain = snapshot.require_net(), forward_pass(workflow, last)
    keys = {unit: key for key, unit in units_by_unique_name(workflow).items()}
    units: dict[str, Any] = {keys[unit]: unit for unit in chain}
    states = stored["states"]
    layers = [key for key, unit in units.items() if isinstance(unit, Forward)]
    faults = [f"the workflow's net has no unit {key!r}" for key in states if key not in units]
    refuse(snapshot, [*faults, *(f"it has no unit {key!r}" for key in layers if key not in states)][:3])

    # This stands in for the loader, whose attributes the layers would link.
    stand_in = SimpleNamespace(training=False, batch_size=None, size=tuple(stored["output_shape"]))
    stand_in.input = _prepare_input_array(workflow, chain[0], batch, class_names, stand_in.size)
    if first_unit(workflow, Loader) is None:
        chain[0].link_attrs(stand_in, "input")
    if SIZE in last.demanded and not getattr(last, SIZE):
        last.link_attrs(stand_in, (SIZE, "size"))
    for key in layers:
        units[key].link_attrs(stand_in, "training", "batch_size")
    workflow.given_seed = snapshot.seed
    for key, unit in units.items():
        if unit.initialize(device=device):  # True means that the unit is not ready.
            raise ConfigError(f"{unit} waits for data that only training has, so the net cannot predict.")
        refuse(snapshot, list(faults_of_state(key, unit, unit.get_state(), states.get(key, {}))))
        try:
            unit.set_state(states.get(key, {}))
        except BadFormatError as error:
            refuse(snapshot, [str(error).rstrip(".")])
    stand_in.input.initialize(device)
    net = net_of(workflow)
    assert net is not None
    return Executable(net, units, [stand_in.input], [last.output])


def _prepare_input_array(
    workflow: Workflow, first_layer: Any, batch: Array, class_names: list[str] | None, shape: tuple[int, ...]
) -> Array:
    """Return the Array that the workflow's units read their samples from, after making it like `batch`."""
    if (loader := first_unit(workflow, Loader)) is not None:
        loader.prepare_for_prediction(len(batch), class_names, shape, batch.dtype)
    source = getattr(first_layer, "input", None) if loader is None else loader.minibatch_data
    if not isinstance(source, Array):
        return batch
    source.reset(batch.mem.copy())
    source.axes, source.lengths = batch.axes, batch.lengths
    return source
