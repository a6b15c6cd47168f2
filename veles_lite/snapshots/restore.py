"""Gives a workflow the state of a snapshot, once the two are known to fit each other."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from veles_lite import prng
from veles_lite.backends import Device
from veles_lite.engine.finding import first_unit, units_by_unique_name
from veles_lite.error import UserError
from veles_lite.loader import TEST, TRAIN, VALID, FullBatchLoader, Loader
from veles_lite.loader.formats.base import stored_reader
from veles_lite.loader.stored_run import StoredRun, resuming
from veles_lite.net.state import faults_of_state
from veles_lite.settings import changeable_settings
from veles_lite.snapshots import container
from veles_lite.snapshots.capture import describe_data, is_required
from veles_lite.snapshots.container import Snapshot, SnapshotError
from veles_lite.snapshots.snapshotter import Snapshotter
from veles_lite.snapshots.stored_net import describe_layer, missing_types, stored_net, unstorable
from veles_lite.units import Unit
from veles_lite.workflow import Workflow
from veles_lite.znicz.training.live_net import net_of
from veles_lite.znicz.training.signatures import resuming_net

_log = logging.getLogger("veles_lite")
_MAX_MISMATCHES_SHOWN = 3


def resume(workflow: Workflow, path: str | os.PathLike[str], *, device: Device | None = None) -> None:
    """Put `workflow` where the run that wrote `path` stood, so that its ``run`` goes on from there.

    A new workflow is first initialized on `device`, with the stored seed. If the snapshot does not fit,
    `SnapshotError` is raised and the workflow keeps its state.
    """
    snapshot = container.read(path)
    with resuming_data(snapshot) as run:
        if not workflow.is_initialized:
            prng.seed(snapshot.seed)
            workflow.initialize(**({} if device is None else {"device": device}))
        elif (
            run is not None and workflow.run_seed == snapshot.seed and _reads_data_differently(workflow, run)
        ):
            with prng.seeded(snapshot.seed):
                workflow.initialize(device=getattr(workflow, "device", device))
    restore(workflow, snapshot)


@contextlib.contextmanager
def resuming_data(snapshot: Snapshot) -> Iterator[StoredRun | None]:
    """Within the block, loaders read and split their data as the run of `snapshot` did.

    A workflow with an imported net also takes the stored net, in place of the one that was imported anew.
    """
    run = stored_run_of(snapshot)
    has_layers = snapshot.net is not None and missing_types(snapshot) == []
    with resuming(run), resuming_net((lambda: stored_net(snapshot)) if has_layers else None):
        yield run


def stored_run_of(snapshot: Snapshot) -> StoredRun | None:
    """Return how the run of `snapshot` read and split its data, if it had a loader."""
    with snapshot.errors_as_damage():
        data, preprocessing = snapshot.data, snapshot.net and snapshot.net["preprocessing"]
        if data is None or not preprocessing:
            return None
        split: dict[str, Any] = {
            name: data.get(name) for name in ("sets", "split_settings", "trained", "read_as")
        }
        states = (unit["state"] for unit in snapshot.units.values())
        return StoredRun(
            stored_reader(preprocessing["description"]["reader"]),
            str(preprocessing["description"]["targets"]),
            list(map(int, data["class_lengths"])),
            data["class_names"],
            copies_together=any(state.get("copies_together") for state in states),
            **split,
        )


def _reads_data_differently(workflow: Workflow, run: StoredRun) -> bool:
    """Whether the workflow's loader has the samples of `run`, but has read or split them differently."""
    loader = first_unit(workflow, FullBatchLoader)
    if loader is None:
        return False
    # `class_lengths` counts the test, validation and training samples, so [VALID:] leaves out the test set.
    split = loader.split_
    if sum(run.class_lengths[VALID:]) > split.lengths[TRAIN]:
        return False
    if loader.reader_.to_stored() != run.reader.to_stored():
        return True
    if run.sets is not None:
        return not np.array_equal(run.sets, loader.split_record()["sets"])
    # Early snapshots do not record the split. Their runs split at random, and never by groups or by time.
    return (
        split.keys is not None
        or split.times is not None
        or loader.class_lengths[VALID:] != run.class_lengths[VALID:]
    )


def restore(workflow: Workflow, snapshot: Snapshot, test_only: bool = False) -> None:
    """Give an initialized workflow the state of `snapshot`, or raise `SnapshotError` if it does not fit.

    With `test_only`, the training and validation sets may differ from the stored ones.
    """
    if snapshot.holds_only_a_model:
        raise SnapshotError(
            f"{snapshot.path} holds a model, and no run to resume. Train on with --start-from."
        )
    units = units_by_unique_name(workflow)
    before = {key: unit.get_state() for key, unit in units.items()}
    stored = {key: dict(entry["state"]) for key, entry in snapshot.units.items()}
    with snapshot.errors_as_damage():
        mismatches = itertools.chain(
            _mismatches_in_data(workflow, snapshot, test_only),
            _mismatches_in_layers(workflow, units, snapshot),
            _mismatches_in_units(units, before, snapshot),
        )
        if shown := list(itertools.islice(mismatches, _MAX_MISMATCHES_SHOWN)):
            refuse(snapshot, shown, _advice_on_imported_net(workflow, units, snapshot))
    try:
        for key in (key for key in units if key in stored):
            if test_only and isinstance(units[key], Loader):
                stored[key].pop("next_minibatch", None)  # That position may not exist in other data.
            with snapshot.errors_as_damage():
                units[key].set_state(stored[key])
    except UserError as error:  # A workflow that refuses the snapshot keeps its own state.
        for key, unit in units.items():
            unit.set_state(before[key])
        if not isinstance(error, SnapshotError):
            refuse(snapshot, [str(error).rstrip(".")])
        raise
    for key in sorted({*units, *stored}):  # A choice of kernels alone is not worth a warning.
        if key not in units and set(stored[key]) - {"kernel_choices"}:
            _log.warning("The snapshot holds the state of %r, which the workflow does not have.", key)
        elif key not in stored and set(before[key]) - {"kernel_choices"}:
            _log.warning("The snapshot holds no state of %r, which starts afresh.", key)
    for unit in units.values():
        if isinstance(unit, Snapshotter):
            unit.continue_from(snapshot.checksum)


def refuse(snapshot: Snapshot, mismatches: list[str], advice: str = "") -> None:
    """Raise a `SnapshotError` that lists the `mismatches`, if there are any."""
    if mismatches:
        raise SnapshotError(f"{snapshot.path} does not fit the workflow: {'; '.join(mismatches)}.{advice}")


def _advice_on_imported_net(workflow: Workflow, units: Mapping[str, Unit], snapshot: Snapshot) -> str:
    """Return advice for a workflow whose net was imported anew, and came out unlike the stored one."""
    is_imported = snapshot.net and (snapshot.net.get("source") or {}).get("inputs")
    if is_imported and any(_mismatches_in_layers(workflow, units, snapshot)):
        return f" To go on with the stored net, give the workflow import_model({str(snapshot.path)!r})."
    return ""


def _mismatches_in_units(
    units: Mapping[str, Unit], states: Mapping[str, Mapping[str, Any]], snapshot: Snapshot
) -> Iterator[str]:
    """Yield how the workflow's units and their present `states` differ from the stored ones."""
    for key, entry in snapshot.units.items():
        if key in units:
            yield from faults_of_state(key, units[key], states[key], entry["state"])
        elif entry.get("required"):
            yield f"the workflow has no unit {key!r}"
    for key, unit in units.items():
        if key not in snapshot.units and is_required(unit):
            yield f"the snapshot has no unit {key!r}"


def _mismatches_in_data(workflow: Workflow, snapshot: Snapshot, test_only: bool) -> Iterator[str]:
    """Yield how the workflow's seed and data differ from the stored ones."""
    if not test_only and workflow.run_seed != snapshot.seed:
        yield f"its run has the seed {snapshot.seed}, and this one was initialized with {workflow.run_seed}"
    own, stored = describe_data(workflow), snapshot.data
    if own is None or stored is None:
        return
    for name, what in (("sample_shape", "samples have the shape"), ("class_names", "classes are")):
        if own[name] != stored[name]:
            yield f"its {what} {stored[name]!s:.200}, and those of the data {own[name]!s:.200}"
    if test_only:
        return
    for part, name in ((TRAIN, "training"), (VALID, "validation")):
        if (here := own["class_lengths"][part]) != (in_snapshot := stored["class_lengths"][part]):
            yield f"its run had {in_snapshot:,} {name} samples, and the data has {here:,}"
    if own["class_lengths"][VALID:] == stored["class_lengths"][VALID:] and _is_split_anew(own, stored):
        yield (
            "its run was trained on samples that would now be held out. Keep the settings of its split, "
            "or begin a new run"
        )


def _is_split_anew(own: Mapping[str, Any], stored: Mapping[str, Any]) -> bool:
    """Whether changed settings have moved samples between the training and the validation set."""
    here, in_snapshot = own.get("sets"), stored.get("sets")
    if here is None or in_snapshot is None or own["split_settings"] == stored["split_settings"]:
        return False
    return not np.array_equal(here[here != TEST], in_snapshot[in_snapshot != TEST])


def _mismatches_in_layers(workflow: Workflow, units: Mapping[str, Any], snapshot: Snapshot) -> Iterator[str]:
    """Yield any difference in the number of layers, and the first difference in a layer."""
    net, stored = net_of(workflow), snapshot.net and snapshot.net["layers"]
    if net is None or not stored or unstorable(net):
        return
    if len(net.nodes) != len(stored):
        yield f"it has {len(stored)} layers, and the workflow {len(net.nodes)}"
    for number, (node, layer) in enumerate(zip(net.nodes, stored, strict=False), 1):
        unit = units[node.name]
        # A setting that was assigned to a live unit may change from step to step, so it need not match.
        may_differ = {*unit.provenance.assigned(unit), *layer.get("assigned", ())}
        may_differ |= changeable_settings(type(unit))
        here, in_snapshot = (
            {key: each.get(key) for key in ("type", "name", "inputs", "tied_to", "shares")} | each["settings"]
            for each in (describe_layer(node), layer)
        )
        for key in here | in_snapshot:
            stored_value, value = in_snapshot.get(key), here.get(key)
            if key not in may_differ and value != stored_value:
                yield f"{key!r} of layer {number} is {stored_value!r} in the snapshot and {value!r} here"
                return
