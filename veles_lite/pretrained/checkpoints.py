"""Files of weights, whose tensors are called ``<module>.<name>``: PyTorch's, and our own snapshots."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from veles_lite.error import BadFormatError, LoaderError
from veles_lite.net.layer import PyTorchArray
from veles_lite.snapshots import container
from veles_lite.znicz.forward_base import Forward

#: What DataParallel and torch.compile put before the names of the module that they wrap.
_WRAPPERS = ("module.", "_orig_mod.")
_FLOATS = ("F64", "F32", "F16", "BF16")


class Checkpoint:
    """A safetensors file of a PyTorch state dict. Tensors are read only on request."""

    def __init__(self, path: Path, label: str) -> None:
        import safetensors

        self.path, self.label = path, label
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

    def form_of(self, layer: Forward, name: str) -> PyTorchArray:
        """Return the name, the shape and the layout that a layer's array has in such a file."""
        return layer.in_pytorch(name)

    def other_state(self, module: str) -> dict[str, Any]:
        """Return the part of a layer's state that is not arrays."""
        return {}

    def read(self, name: str, allow_integers: bool = False) -> np.ndarray:
        """Return a tensor, which must hold floats, or with `allow_integers` may hold integers."""
        import safetensors

        importlib.import_module("ml_dtypes")  # It gives NumPy bfloat16.
        with safetensors.safe_open(self.path, "numpy") as file:
            kind = file.get_slice(self._prefix + name).get_dtype()
            if kind not in _FLOATS and not (allow_integers and kind.startswith("I")):
                raise BadFormatError(
                    f"The tensor {name!r} in {self.label} is {kind}, not {', '.join(_FLOATS)}."
                )
            return file.get_tensor(self._prefix + name)


class OwnCheckpoint(Checkpoint):
    """The weights in one of our snapshots, presented as a `Checkpoint`."""

    def __init__(self, path: Path, label: str) -> None:
        self.label, snapshot = label, container.read(path)
        with snapshot.errors_as_damage():
            self._states = snapshot.net["states"] if snapshot.net else {}
            items = ((f"{key}.{name}", x) for key, state in self._states.items() for name, x in state.items())
            self._tensors = {name: value for name, value in items if isinstance(value, np.ndarray)}
        self.shapes = {name: tensor.shape for name, tensor in self._tensors.items()}

    def form_of(self, layer: Forward, name: str) -> PyTorchArray:
        return PyTorchArray(name, getattr(layer, name).shape)

    def other_state(self, module: str) -> dict[str, Any]:
        state = self._states.get(module, {})
        return {name: value for name, value in state.items() if not isinstance(value, np.ndarray)}

    def read(self, name: str, allow_integers: bool = False) -> np.ndarray:
        return self._tensors[name]


def open_checkpoint(path: Path, label: str) -> Checkpoint:
    """Open a snapshot, which is told by its checksum, or else a PyTorch state dict."""
    return (OwnCheckpoint if container.checksum_of(path) else Checkpoint)(path, label)


def _all_start_with(names: Mapping[str, Any], prefix: str) -> bool:
    return bool(names) and all(name.startswith(prefix) for name in names)


def _diagnosis(path: Path) -> str:
    """Return a sentence that guesses why `path` is not a safetensors file."""
    with path.open("rb") as file:
        start = file.read(32)
    if start.startswith(b"version https://git-lfs"):
        return "It is a Git LFS pointer: fetch the weights with 'git lfs pull'."
    if start.startswith((b"PK", b"\x80\x02\x8a")):  # torch.save writes a zip file, or a bare pickle.
        return "If torch.save wrote it, save it again with safetensors.torch.save_file(state_dict, path)."
    return "It may have been cut short."
