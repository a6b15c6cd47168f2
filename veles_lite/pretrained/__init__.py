"""Starting a net from the weights of a snapshot or of PyTorch, in a file or on the Hugging Face Hub."""

from __future__ import annotations

import fnmatch
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from veles_lite.error import BadFormatError, ConfigError
from veles_lite.memory import Array
from veles_lite.net.layer import PyTorchArray
from veles_lite.pretrained.checkpoints import Checkpoint, open_checkpoint
from veles_lite.pretrained.finding import find_weights, require_extra
from veles_lite.support.spelling import nearest_hint
from veles_lite.units import Unit
from veles_lite.workflow import Workflow
from veles_lite.znicz.forward_base import Forward, layers_of

__all__ = ["PretrainedWeights", "load_pretrained"]

#: A file must have these arrays. It may lack the other arrays of a user's layer, which PyTorch may not know.
_REQUIRED_ARRAYS = ("weights", "bias", "running_mean", "running_var")
#: A new head explains one missing and one unused module. With more, an error blames the architecture.
_MOST_TO_SKIP = 2


def load_pretrained(
    workflow: Workflow,
    source: str | os.PathLike[str],
    *,
    skip: str | Iterable[str] = (),
    names: Mapping[str, str] | None = None,
) -> None:
    """Load weights into the layers of an initialized workflow, matching layers and modules by name.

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
    checkpoint = open_checkpoint(find_weights(source), str(source))
    skipped = _names_matching(skip, {*modules, *modules.values(), *map(_module_of, checkpoint.shapes)})
    skipped |= {modules[name] for name in skipped if name in modules}
    loaded = [layer for layer in layers if modules[layer.name] not in skipped]
    matches = [match for layer in loaded for match in _matches(checkpoint, layer, modules[layer.name])]
    _require_same_tensors(checkpoint, matches, skipped)
    # Everything is read and checked before any layer changes.
    states = {layer: checkpoint.other_state(modules[layer.name]) for layer in loaded}
    for layer, attribute, tensor, form in matches:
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
            return True  # This asks the workflow to call again, after the layers are ready.
        load_pretrained(self.workflow, self.source, skip=self.skip, names=self.names)
        self._has_loaded = True
        return None

    def run(self) -> None:
        pass


class _Match(NamedTuple):
    """An array of a layer, and its tensor in the file."""

    layer: Forward
    attribute: str
    tensor: str
    #: The tensor's shape in the file, and how to convert it to the layer's layout.
    form: PyTorchArray


def _module_of(tensor: str) -> str:
    return tensor.rpartition(".")[0] or tensor


def _names_matching(patterns: str | Iterable[str], names: set[str]) -> set[str]:
    found: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if not (matches := {name for name in names if name == pattern or fnmatch.fnmatchcase(name, pattern)}):
            raise ConfigError(
                f"skip= has {pattern!r}, which is no layer or module. {nearest_hint(pattern, names)}"
            )
        found |= matches
    return found


def _matches(checkpoint: Checkpoint, layer: Forward, module: str) -> Iterator[_Match]:
    """Yield the arrays of `layer` to load. Tied weights are left to the layer that owns them."""
    for attribute in layer.state_names():
        if isinstance(array := getattr(layer, attribute), Array | np.ndarray) and array.size:
            form = checkpoint.form_of(layer, attribute)
            if (tensor := f"{module}.{form.name}") in checkpoint.shapes or attribute in _REQUIRED_ARRAYS:
                yield _Match(layer, attribute, tensor, form)
            elif attribute in layer.PARAMETERS:
                layer.warning("%s has no tensor %r, so that starts afresh.", checkpoint.label, tensor)


def _require_same_tensors(checkpoint: Checkpoint, matches: list[_Match], skipped: set[str]) -> None:
    """Refuse a file whose tensors are missing, misshapen or left over.

    Left-over tensors count because a deeper net of the same family would otherwise load, and compute
    nonsense.
    """
    spare = {name for name in checkpoint.shapes if _module_of(name) not in skipped}
    spare -= {match.tensor for match in matches} | set(fnmatch.filter(spare, "*.num_batches_tracked"))
    mismatches = [match for match in matches if checkpoint.shapes.get(match.tensor) != match.form.shape]
    if not (mismatches or spare):
        return
    if mismatches:
        cause = _describe_mismatch(checkpoint, mismatches[0], spare)
        remedy = f"To start the layer afresh, add {mismatches[0].layer.name!r} to skip=."
    else:
        others = f" and {len(spare) - 1} more" if len(spare) > 1 else ""
        cause = f"The net has no place for the tensor {min(spare)!r}{others} in {checkpoint.label}."
        remedy = "Use the net that they belong to, or add their modules to skip=."
    faulty = set(map(_module_of, [*spare, *(match.tensor for match in mismatches)]))
    if len(faulty) > _MOST_TO_SKIP or len(mismatches) == len(matches) > 0:
        remedy = (
            f"The architecture differs: {len(faulty)} of the file's modules and the net's layers do not "
            "match. Use the net that it belongs to, or, if only the names differ, map them with names=."
        )
    raise BadFormatError(f"{cause} {remedy}")


def _describe_mismatch(checkpoint: Checkpoint, match: _Match, spare: set[str]) -> str:
    layer, _, tensor, form = match
    if tensor in checkpoint.shapes:
        return (
            f"The tensor {tensor!r} in {checkpoint.label} has the shape {checkpoint.shapes[tensor]}, "
            f"where {layer} needs {form.shape}."
        )
    hint = f" {nearest_hint(tensor, spare)}" if spare else ""
    return f"{checkpoint.label} lacks the tensor {tensor!r}, which {layer} needs.{hint}"
