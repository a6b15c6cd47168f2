"""Maps a layer's ``"type"`` to its forward and gradient classes.

Defining a class with a ``MAPPING`` registers it. The built-in layers are imported at the first look-up.
"""

import functools
import importlib
import pkgutil
from typing import Any

from veles_lite.error import ConfigError
from veles_lite.support.spelling import nearest_hint

#: Each module of this package may define built-in layers. No list of them is kept.
_BUILT_IN_PACKAGE = "veles_lite.znicz"
#: A user's type cannot have the name of a built-in one, so the error suggests this prefix for it.
OWN_PREFIX = "own_"

_forwards: dict[str, Any] = {}
_gradients: dict[str, Any] = {}


def mapping_of(cls: type) -> list[str]:
    """Return the types in the class's ``MAPPING``, a string or a collection. The first is its main name."""
    mapping = getattr(cls, "MAPPING", ())
    if isinstance(mapping, str):
        return [mapping]
    return sorted(mapping) if isinstance(mapping, set) else list(mapping)


def register(cls: type, is_gradient: bool) -> None:
    """Register a class under the types in its own ``MAPPING``. An inherited one does not count.

    A user's class may be defined again, as in a notebook. A built-in type keeps its class, because stored and
    imported nets name their layers by type.
    """
    if "MAPPING" not in vars(cls):
        return
    table = _gradients if is_gradient else _forwards
    for name in mapping_of(cls):
        if not _ships_with_package(cls) and is_built_in_type(name):
            raise ConfigError(
                f"{cls.__name__} maps to {name!r}, which is the built-in {_forwards[name].__name__}. "
                f"Give it another MAPPING, such as {OWN_PREFIX + name!r}."
            )
        table[name] = cls


def is_defined(layer_type: str) -> bool:
    """Return whether a layer type has a forward class."""
    _load_built_ins()
    return layer_type in _forwards


def is_built_in_type(layer_type: str) -> bool:
    """Return whether the layer type comes with veles_lite, and not from a user's code."""
    return is_defined(layer_type) and _ships_with_package(_forwards[layer_type])


def type_of(cls: type) -> str | None:
    """Return the layer type that makes exactly this forward class, if there is one."""
    return next((name for name in mapping_of(cls) if _forwards.get(name) is cls), None)


def layer_types() -> list[str]:
    """Return the names of all layer types, except the internal ones, which start with an underscore."""
    _load_built_ins()
    return sorted(name for name in _forwards if not (name.startswith("_") and is_built_in_type(name)))


def forward_class(layer_type: str) -> Any:
    """Return the class of a layer type's forward unit."""
    if not is_defined(layer_type):
        raise ConfigError(f"There is no layer type {layer_type!r}. {nearest_hint(layer_type, layer_types())}")
    return _forwards[layer_type]


def gradient_class(layer_type: str) -> Any:
    """Return the class of a layer type's gradient unit, or None if it has none."""
    forward_class(layer_type)  # This refuses an unknown type.
    return _gradients.get(layer_type)


def _ships_with_package(cls: type) -> bool:
    return cls.__module__.startswith(f"{_BUILT_IN_PACKAGE}.")


@functools.cache
def _load_built_ins() -> None:
    for module in pkgutil.iter_modules(importlib.import_module(_BUILT_IN_PACKAGE).__path__):
        importlib.import_module(f"{_BUILT_IN_PACKAGE}.{module.name}")
