"""From a layer's ``"type"`` to its forward and gradient classes, which enter themselves here."""

import functools
import importlib
import pkgutil
from typing import Any

from veles_lite.error import ConfigError
from veles_lite.support.origin import is_built_in
from veles_lite.support.spelling import nearest_hint

#: The built-in layers are plug-ins like any others: all that is known of them here is where they lie.
_PLUG_INS = ("veles_lite.znicz",)
#: These always mean the built-in layer. A user's program may be older than any other, and keeps its name.
FIRST_TYPES = frozenset(
    """
    activation_gelu activation_leaky_relu activation_log activation_mul activation_relu activation_sigmoid
    activation_silu activation_sincos activation_softplus activation_str activation_tanh
    activation_tanhlog add all2all all2all_relu all2all_sigmoid all2all_softplus all2all_str all2all_tanh
    avg_pooling batch_norm concat conv conv_relu conv_sigmoid conv_softplus conv_str conv_tanh cutter
    deconv depooling dropout global_avg_pooling global_max_pooling max_pooling maxabs_pooling norm softmax
    stochastic_abs_pool_depool stochastic_abs_pooling stochastic_pool_depool stochastic_pooling
    """.split()  # noqa: SIM905
)
#: Before a type, this means the built-in layer in any program.
OURS = "znicz."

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
        load_built_ins()
    table = _gradients if is_gradient else _forwards
    for name in mapping_of(cls):
        # A user's class may be defined again, as in a notebook; ours keep their meaning in snapshots.
        if name in table and is_built_in(table[name]) and (name in FIRST_TYPES or name.startswith(OURS)):
            raise ConfigError(
                f"{cls.__name__} maps to {name!r}, which is the built-in {table[name].__name__}."
            )
        if is_built_in(cls):
            table[OURS + name] = cls
        elif not is_gradient and is_built_in(_gradients.get(name, cls)):
            del _gradients[name]
        table[name] = cls


def built_in_type(layer_type: str) -> str:
    """How to ask for the built-in layer of a type, which a user's layer may have taken."""
    load_built_ins()
    name = layer_type.removeprefix(OURS)
    is_taken = any(table.get(name) is not table.get(OURS + name) for table in (_forwards, _gradients))
    return OURS + name if is_taken and OURS + name in _forwards else name


def is_defined(layer_type: str) -> bool:
    load_built_ins()
    return layer_type in _forwards


def layer_types() -> list[str]:
    """All known layer types."""
    load_built_ins()
    hidden = ("_", OURS)
    return sorted(
        name for name, cls in _forwards.items() if not (name.startswith(hidden) and is_built_in(cls))
    )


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
def load_built_ins() -> None:
    for package in _PLUG_INS:
        for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
            importlib.import_module(f"{package}.{module.name}")
