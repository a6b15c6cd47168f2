"""Starting a net from the weights of a snapshot or of PyTorch, in a file or on the Hugging Face Hub."""

from __future__ import annotations

import fnmatch
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from veles_lite.error import BadFormatError, ConfigError
from veles_lite.memory import Array
from veles_lite.net.layer import Foreign
from veles_lite.pretrained.checkpoints import Checkpoint, open_checkpoint
from veles_lite.pretrained.finding import find, require_extra
from veles_lite.support.spelling import nearest_hint
from veles_lite.units import Unit
from veles_lite.workflow import Workflow
from veles_lite.znicz.forward_base import Forward, layers_of

__all__ = ["PretrainedWeights", "load_pretrained"]

#: A file must have these arrays. It may lack the other arrays of a user's layer, which PyTorch may not know.
_ESSENTIAL = ("weights", "bias", "running_mean", "running_var")
#: A new head accounts for one missing and one spare module. More mismatches mean another architecture.
_MOST_TO_SKIP = 2


def load_pretrained(
    workflow: Workflow,
    source: str | os.PathLike[str],
    *,
    skip: str | Iterable[str] = (),
    names: Mapping[str, str] | None = None,
) -> None:
    """Give the layers of an initialized workflow the tensors of the modules or layers of the same names.

    `source` is a safetensors file, a folder with ``model.safetensors``, a run's folder or a hub name.
    `names` maps layer names to module names where they differ. `skip` lists layers and modules to leave
    out, with ``*`` as a wildcard. All others must match one to one, or nothing is changed.
    """
    layers, names = layers_of(workflow), dict(names or {})
    if not layers or not all(layer.is_initialized for layer in layers):
        raise ConfigError(f"{workflow} has no initialized layers: initialize it, or use PretrainedWeights.")
    modules = {layer.name: names.pop(layer.name, layer.name) for layer in layers}
    if names:
        unknown = next(iter(names))
        raise ConfigError(f"names= maps {unknown!r}, which is no layer. {nearest_hint(unknown, modules)}")
    checkpoint = open_checkpoint(find(source), str(source))
    skipped = _matching(skip, {*modules, *modules.values(), *map(_module_of, checkpoint.shapes)})
    skipped |= {modules[name] for name in skipped if name in modules}
    loaded = [layer for layer in layers if modules[layer.name] not in skipped]
    slots = [slot for layer in loaded for slot in _slots(checkpoint, layer, modules[layer.name])]
    _check(checkpoint, slots, skipped)
    states = {layer: checkpoint.other_state(modules[layer.name]) for layer in loaded}
    for layer, attribute, tensor, form in slots:
        own = getattr(layer, attribute)
        values = checkpoint.read(tensor).astype(own.dtype)
        if not np.isfinite(values).all():
            raise BadFormatError(f"The tensor {tensor!r} in {checkpoint.label} holds NaN or infinite values.")
        states[layer][attribute] = form.convert(values).reshape(own.shape)
    for layer, state in states.items():
        layer.set_state(state)


class PretrainedWeights(Unit):
    """Calls `load_pretrained` once, when its workflow is first initialized. It links itself in."""

    def __init__(
        self,
        workflow: Workflow,
        *,
        source: str | os.PathLike[str],
        skip: str | Iterable[str] = (),
        names: Mapping[str, str] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(workflow, **kwargs)
        self.source, self.names = source, names
        self.skip = [skip] if isinstance(skip, str) else list(skip)
        self._has_loaded = False
        require_extra(source)
        self.link_from(workflow.start_point)

    def initialize(self, **kwargs: Any) -> bool | None:
        if self._has_loaded or self.workflow is None:
            return None
        if not all(layer.is_initialized for layer in layers_of(self.workflow)):
            return True
        load_pretrained(self.workflow, self.source, skip=self.skip, names=self.names)
        self._has_loaded = True
        return None

    def run(self) -> None:
        pass


class _Slot(NamedTuple):
    """An array of a layer, and its tensor in the file."""

    layer: Forward
    attribute: str
    tensor: str
    form: Foreign


def _module_of(tensor: str) -> str:
    return tensor.rpartition(".")[0] or tensor


def _matching(patterns: str | Iterable[str], names: set[str]) -> set[str]:
    found: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if not (matches := {name for name in names if name == pattern or fnmatch.fnmatchcase(name, pattern)}):
            raise ConfigError(
                f"skip= has {pattern!r}, which is no layer or module. {nearest_hint(pattern, names)}"
            )
        found |= matches
    return found


def _slots(checkpoint: Checkpoint, layer: Forward, module: str) -> Iterator[_Slot]:
    """Yield the arrays of `layer` to load. Tied weights are left to the layer that owns them."""
    for attribute in layer.state_names():
        if isinstance(array := getattr(layer, attribute), Array | np.ndarray) and array.size:
            form = checkpoint.form_of(layer, attribute)
            if (tensor := f"{module}.{form.name}") in checkpoint.shapes or attribute in _ESSENTIAL:
                yield _Slot(layer, attribute, tensor, form)
            elif attribute in layer.PARAMETERS:
                layer.warning("%s has no tensor %r, so that starts afresh.", checkpoint.label, tensor)


def _check(checkpoint: Checkpoint, slots: list[_Slot], skipped: set[str]) -> None:
    """Refuse a file whose tensors are missing, misshapen or left over.

    Left-over tensors count because a deeper net of the same family would otherwise load, and compute
    nonsense.
    """
    spare = {name for name in checkpoint.shapes if _module_of(name) not in skipped}
    spare -= {slot.tensor for slot in slots} | set(fnmatch.filter(spare, "*.num_batches_tracked"))
    misfits = [slot for slot in slots if checkpoint.shapes.get(slot.tensor) != slot.form.shape]
    if not (misfits or spare):
        return
    if misfits:
        cause = _misfit(checkpoint, misfits[0], spare)
        remedy = f"To start the layer afresh, add {misfits[0].layer.name!r} to skip=."
    else:
        others = f" and {len(spare) - 1} more" if len(spare) > 1 else ""
        cause = f"The net has no place for the tensor {min(spare)!r}{others} in {checkpoint.label}."
        remedy = "Use the net that they belong to, or add their modules to skip=."
    faulty = set(map(_module_of, [*spare, *(slot.tensor for slot in misfits)]))
    if len(faulty) > _MOST_TO_SKIP or len(misfits) == len(slots) > 0:
        remedy = (
            f"The architecture differs: {len(faulty)} of the file's modules and the net's layers do not "
            "match. Use the net that it belongs to, or, if only the names differ, map them with names=."
        )
    raise BadFormatError(f"{cause} {remedy}")


def _misfit(checkpoint: Checkpoint, slot: _Slot, spare: set[str]) -> str:
    layer, _, tensor, form = slot
    if tensor in checkpoint.shapes:
        return (
            f"The tensor {tensor!r} in {checkpoint.label} has the shape {checkpoint.shapes[tensor]}, "
            f"where {layer} needs {form.shape}."
        )
    hint = f" {nearest_hint(tensor, spare)}" if spare else ""
    return f"{checkpoint.label} lacks the tensor {tensor!r}, which {layer} needs.{hint}"
