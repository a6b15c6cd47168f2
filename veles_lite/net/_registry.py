"""From a layer's ``"type"`` to its forward and gradient classes, which enter themselves here."""

import functools
import importlib
import pkgutil
from typing import Any

from veles_lite._support.origin import is_built_in
from veles_lite._support.spelling import nearest_hint
from veles_lite.error import ConfigError

#: The built-in layers are plug-ins like any others: all that is known of them here is where they lie.
_PLUG_INS = "veles_lite.znicz"

_forwards: dict[str, Any] = {}
_gradients: dict[str, Any] = {}


def mapping_of(cls: type) -> list[str]:
    """The types in the class's ``MAPPING``, a string or a collection. The first is its main name."""
    mapping = getattr(cls, "MAPPING", ())
    if isinstance(mapping, str):
        return [mapping]
    return sorted(mapping) if isinstance(mapping, set) else list(mapping)


def register(cls: type, is_gradient: bool) -> None:
    """Enter a class under the types that it declares itself."""
    if "MAPPING" not in vars(cls):
        return
    if not is_built_in(cls):
        _load_built_ins()
    table = _gradients if is_gradient else _forwards
    for name in mapping_of(cls):
        # A user's class may be defined again, as in a notebook; ours keep their meaning in snapshots.
        if name in table and is_built_in(table[name]):
            raise ConfigError(
                f"{cls.__name__} maps to {name!r}, which is the built-in {table[name].__name__}."
            )
        table[name] = cls


def is_defined(layer_type: str) -> bool:
    _load_built_ins()
    return layer_type in _forwards


def layer_types() -> list[str]:
    """All known layer types."""
    _load_built_ins()
    return sorted(name for name, cls in _forwards.items() if not (name.startswith("_") and is_built_in(cls)))


def forward_class(layer_type: str) -> Any:
    """The forward unit of a layer type."""
    if not is_defined(layer_type):
        raise ConfigError(f"There is no layer type {layer_type!r}. {nearest_hint(layer_type, layer_types())}")
    return _forwards[layer_type]


def gradient_class(layer_type: str) -> Any:
    """The gradient unit of a layer type, or None if it has none."""
    forward_class(layer_type)
    return _gradients.get(layer_type)


@functools.cache
def _load_built_ins() -> None:
    for module in pkgutil.iter_modules(importlib.import_module(_PLUG_INS).__path__):
        importlib.import_module(f"{_PLUG_INS}.{module.name}")
