"""The registry from a layer's ``"type"`` to its forward and gradient classes."""

import importlib
import pkgutil
from pathlib import Path
from typing import Any

from veles_lite._support.origin import is_built_in
from veles_lite._support.spelling import nearest_hint
from veles_lite.error import ConfigError

__all__ = ["forward_class", "gradient_class", "layer_types"]

_forwards: dict[str, Any] = {}
_gradients: dict[str, Any] = {}


def mapping_of(cls: type) -> list[str]:
    """The types in the class's ``MAPPING``, a string or a collection. The first is its main name."""
    mapping = getattr(cls, "MAPPING", ())
    return (
        [mapping]
        if isinstance(mapping, str)
        else sorted(mapping)
        if isinstance(mapping, set)
        else list(mapping)
    )


def register(cls: type, is_gradient: bool) -> None:
    """Enter a class under the types that it declares itself."""
    if "MAPPING" not in vars(cls):
        return
    if not is_built_in(cls):
        _import_built_ins()
    table = _gradients if is_gradient else _forwards
    for name in mapping_of(cls):
        # A user's class may be defined again, as in a notebook; ours keep their meaning in snapshots.
        if name in table and is_built_in(table[name]):
            raise ConfigError(
                f"{cls.__name__} maps to {name!r}, which is the built-in {table[name].__name__}."
            )
        table[name] = cls


def layer_types() -> list[str]:
    """All known layer types."""
    _import_built_ins()
    return sorted(_forwards)


def forward_class(layer_type: str) -> Any:
    """The forward unit of a layer type."""
    if layer_type not in (known := layer_types()):
        raise ConfigError(f"There is no layer type {layer_type!r}. {nearest_hint(layer_type, known)}")
    return _forwards[layer_type]


def gradient_class(layer_type: str) -> Any:
    """The gradient unit of a layer type, or None if it has none."""
    forward_class(layer_type)
    return _gradients.get(layer_type)


_imported = False


def _import_built_ins() -> None:
    global _imported
    if not _imported:
        for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
            importlib.import_module(f"{__package__}.{module.name}")
        _imported = True
