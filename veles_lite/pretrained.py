"""Starting a net from weights that PyTorch saved as safetensors, in a file or on the Hugging Face Hub."""

from __future__ import annotations

import fnmatch
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from veles_lite._support.extras import import_extra
from veles_lite._support.spelling import nearest_hint
from veles_lite.error import BadFormatError, ConfigError, LoaderError
from veles_lite.memory import Array
from veles_lite.units import Unit
from veles_lite.workflow import Workflow
from veles_lite.znicz.all2all import All2All
from veles_lite.znicz.conv import Conv
from veles_lite.znicz.forward_base import Forward, layers_of

__all__ = ["PretrainedWeights", "load_pretrained"]

_MODEL_FILE = "model.safetensors"
_HUB_NAME = re.compile(r"(?P<repo_id>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>\S+))?", re.ASCII)
_PICKLE_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")
#: What DataParallel and torch.compile put before the names of the module that they wrap.
_WRAPPERS = ("module.", "_orig_mod.")
_TENSOR_OF = {
    "weights": "weight",
    "bias": "bias",
    "running_mean": "running_mean",
    "running_var": "running_var",
}
_DECODERS: dict[str, Callable[[Any], np.ndarray]] = {
    "F64": lambda data: np.frombuffer(data, "<f8"),
    "F32": lambda data: np.frombuffer(data, "<f4"),
    "F16": lambda data: np.frombuffer(data, "<f2"),
    "BF16": lambda data: (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32),
}


def load_pretrained(
    workflow: Workflow,
    source: str | os.PathLike[str],
    *,
    skip: str | Iterable[str] = (),
    names: Mapping[str, str] | None = None,
) -> None:
    """Give the layers of an initialized workflow the tensors of the PyTorch modules of the same names.

    `source` is a safetensors file, a folder with ``model.safetensors``, or a hub name. `names` maps layer
    names to module names where they differ. `skip` lists layers and modules to leave out, with ``*`` as
    a wildcard. All others must match one to one, or nothing is changed.
    """
    layers, names = layers_of(workflow), dict(names or {})
    if not layers or not all(layer.is_initialized for layer in layers):
        raise ConfigError(f"{workflow} has no initialized layers: initialize it, or use PretrainedWeights.")
    modules = {layer.name: names.pop(layer.name, layer.name) for layer in layers}
    for unknown in names:
        raise ConfigError(f"names= maps {unknown!r}, which is no layer. {nearest_hint(unknown, modules)}")
    checkpoint = _Checkpoint(_find(source), str(source))
    skipped = _matching(skip, {*modules, *modules.values(), *map(_module_of, checkpoint.shapes)})
    skipped |= {modules[name] for name in skipped if name in modules}
    slots = [
        slot
        for layer in layers
        if modules[layer.name] not in skipped
        for slot in _slots(layer, modules[layer.name])
    ]
    _check(checkpoint, slots, skipped)
    tensors = checkpoint.read({slot.tensor for slot in slots})
    for slot in slots:
        slot.array.assign(slot.convert(tensors[slot.tensor]).reshape(slot.array.shape))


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
        if name := _hub_name(source):  # A missing extra is told now, and not after decoding and compiling.
            _hub(name["repo_id"])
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
    """An Array of a layer, the name and shape of its tensor in PyTorch, and the way from there to here."""

    layer: Forward
    array: Array
    tensor: str
    shape: tuple[int, ...]
    convert: Callable[[np.ndarray], np.ndarray]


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


def _slots(layer: Forward, module: str) -> Iterator[_Slot]:
    for attribute, tensor in _TENSOR_OF.items():
        # Tied weights are loaded by the layer that owns them.
        if (array := getattr(layer, attribute, None)) and attribute not in layer.data_links:
            yield _Slot(layer, array, f"{module}.{tensor}", *_layout(layer, attribute, array))


def _layout(
    layer: Forward, attribute: str, array: Array
) -> tuple[tuple[int, ...], Callable[..., np.ndarray]]:
    """The shape that PyTorch gives an Array, and what puts such a tensor's values in the Array's order."""
    if isinstance(layer, Conv) and attribute == "weights":
        channels = array.sample_size // (layer.ky * layer.kx)
        return (len(array), channels, layer.ky, layer.kx), lambda tensor: np.moveaxis(tensor, 1, -1)
    if not isinstance(layer, All2All):
        return array.shape, np.asarray
    rows, columns = _flat_order(layer.output), _flat_order(layer.input)
    if attribute == "bias":
        return array.shape, lambda tensor: tensor[rows]
    axes = (1, 0) if layer.is_transposed else (0, 1)
    return (len(rows), len(columns)), lambda tensor: tensor[np.ix_(rows, columns)].transpose(axes)


def _flat_order(array: Array) -> np.ndarray:
    """For each value of a sample, its place once PyTorch, whose channels come first, has flattened it."""
    places = np.arange(array.sample_size)
    return places.reshape(array.shape[-1], -1).T.reshape(-1) if array.ndim == 4 else places


def _check(checkpoint: _Checkpoint, slots: list[_Slot], skipped: set[str]) -> None:
    spare = {name for name in checkpoint.shapes if _module_of(name) not in skipped}
    spare -= {slot.tensor for slot in slots} | set(fnmatch.filter(spare, "*.num_batches_tracked"))
    for layer, _, tensor, shape, _ in slots:
        remedy = f"To start the layer afresh, add {layer.name!r} to skip=."
        if tensor not in checkpoint.shapes:
            hint = f" {nearest_hint(tensor, spare)}" if spare else ""
            raise BadFormatError(
                f"{checkpoint} lacks the tensor {tensor!r}, which {layer} needs.{hint} {remedy}"
            )
        if checkpoint.shapes[tensor] != shape:
            raise BadFormatError(
                f"The tensor {tensor!r} in {checkpoint} has the shape {checkpoint.shapes[tensor]}, "
                f"where {layer} needs {shape}. {remedy}"
            )
    if spare:  # A deeper net of the same family would otherwise load, and compute nonsense.
        others = f" and {len(spare) - 1} more" if len(spare) > 1 else ""
        raise BadFormatError(
            f"The net has no place for the tensor {min(spare)!r}{others} in {checkpoint}. "
            "Use the net that they belong to, or add their modules to skip=."
        )


class _Checkpoint:
    """A safetensors file. Only its header is read until the shapes have been found right."""

    def __init__(self, path: Path, label: str) -> None:
        import safetensors

        self._path, self._label = path, label
        try:
            with safetensors.safe_open(path, "numpy") as file:
                shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
        except safetensors.SafetensorError as error:
            raise BadFormatError(f"{label} is not a safetensors file ({error}). {_diagnosis(path)}") from None
        except OSError as error:
            raise LoaderError(f"{label} cannot be read: {error}") from None
        self._prefix = ""
        while wrapper := next((w for w in _WRAPPERS if _all_start_with(shapes, self._prefix + w)), None):
            self._prefix += wrapper
        self.shapes = {name.removeprefix(self._prefix): shape for name, shape in shapes.items()}

    def __str__(self) -> str:
        return self._label

    def read(self, names: set[str]) -> dict[str, np.ndarray]:
        import safetensors

        tensors = {}
        # The library's NumPy reader has no bfloat16, so the bytes are decoded here.
        for stored_name, stored in safetensors.deserialize(self._path.read_bytes()):
            if (name := stored_name.removeprefix(self._prefix)) not in names:
                continue
            if (kind := stored["dtype"]) not in _DECODERS:
                raise BadFormatError(f"The tensor {name!r} in {self} is {kind}, not {', '.join(_DECODERS)}.")
            tensors[name] = _DECODERS[kind](stored["data"]).reshape(stored["shape"])
            if not np.isfinite(tensors[name]).all():
                raise BadFormatError(f"The tensor {name!r} in {self} holds NaN or infinite values.")
        return tensors


def _all_start_with(names: Mapping[str, Any], prefix: str) -> bool:
    return bool(names) and all(name.startswith(prefix) for name in names)


def _diagnosis(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(32)
    if start.startswith(b"version https://git-lfs"):
        return "It is a Git LFS pointer: fetch the weights with 'git lfs pull'."
    if start.startswith((b"PK", b"\x80\x02\x8a")):
        return "If torch.save wrote it, save it again with safetensors.torch.save_file(state_dict, path)."
    return "It may have been cut short."


def _find(source: str | os.PathLike[str]) -> Path:
    if not isinstance(source, str | os.PathLike):
        raise ConfigError(f"Pretrained weights come from a path or a hub name, not from {source!r}.")
    path = Path(source).expanduser()
    file = path / _MODEL_FILE if path.is_dir() else path
    if file.is_file():
        return file
    if name := _hub_name(source):
        return _download(**name.groupdict())
    neighbours = [str(other) for other in file.parent.glob("*.safetensors")]
    hint = nearest_hint(file, neighbours) if neighbours else "A hub name has the form 'owner/model'."
    raise LoaderError(f"There is no file of weights {file}. {hint}")


def _hub_name(source: object) -> re.Match[str] | None:
    """A mistyped path must not be sent to the hub."""
    name = _HUB_NAME.fullmatch(source) if isinstance(source, str) else None
    if name is None or (path := Path(name[0])).parent.is_dir():
        return None
    return None if path.suffix in (".safetensors", *_PICKLE_SUFFIXES) else name


def _hub(repo_id: str) -> Any:
    return import_extra("huggingface_hub", "hub", f"Loading {repo_id!r} from the hub")


def _download(repo_id: str, revision: str | None) -> Path:
    hub = _hub(repo_id)
    try:
        return Path(hub.hf_hub_download(repo_id, _MODEL_FILE, revision=revision))
    except Exception as error:  # The hub's errors share no base with those of its HTTP client.
        # Its first line is a status. The reason stands further down, or in the error that it wraps.
        lines = f"{error}\n{error.__cause__ or ''}".splitlines()
        cause = "\n  ".join(dict.fromkeys(filter(None, lines))) or type(error).__name__
        raise LoaderError(f"The hub did not give {_MODEL_FILE} of {repo_id!r}: {cause}") from error
