"""From the documents of earlier format versions to the present one's."""

from collections.abc import Callable
from typing import Any

from veles_lite.signature import Input, Output, Signature

Document = dict[str, Any]
#: The layer types that were built in when format 1 was written. Any other type in such a file is a user's.
_FORMAT_1_TYPES = frozenset(
    """
    activation_gelu activation_leaky_relu activation_log activation_mul activation_relu activation_sigmoid
    activation_silu activation_sincos activation_softplus activation_str activation_tanh
    activation_tanhlog add all2all all2all_relu all2all_sigmoid all2all_softplus all2all_str all2all_tanh
    avg_pooling batch_norm concat conv conv_relu conv_sigmoid conv_softplus conv_str conv_tanh cutter
    deconv depooling dropout global_avg_pooling global_max_pooling max_pooling maxabs_pooling norm softmax
    stochastic_abs_pool_depool stochastic_abs_pooling stochastic_pool_depool stochastic_pooling
    """.split()  # noqa: SIM905
)


def _from_version_1(document: Document) -> None:
    # The sums of a backward pass were taken for layers, which a resumed run had to have.
    units = document["units"]
    for key in [key for key in units if key.startswith("err_sum_") and not units[key]["state"]]:
        del units[key]
    if (net := document.get("net")) is None:
        return
    net["inputs"] = {"input": {"shape": net.pop("input_shape"), "axes": None}}
    net["outputs"] = [layer["name"] for layer in net["layers"] or ()][-1:]
    for layer in net["layers"] or ():
        layer |= {"frozen": False, "gradient_settings": {}, "is_users": layer["type"] not in _FORMAT_1_TYPES}


def _from_version_2(document: Document) -> None:
    if (net := document.get("net")) is None:
        return
    # This dict did not say enough to resize as the source does, so that is left to the loader, as it was.
    pictures = (net.get("source") or {}).pop("pictures", None) or {}
    taken = Input(dtype=net["dtype"])
    if {"mean", "std"} <= set(pictures):
        mean, std = (tuple(255 * value for value in pictures[name]) for name in ("mean", "std"))
        taken = Input(dtype=net["dtype"], mean=mean, std=std)
    outputs = (Output(layer=name, class_names=pictures.get("class_names")) for name in net["outputs"])
    net["signature"] = Signature((taken,), tuple(outputs)).to_stored()


#: For each version but the last, what changes its document into one of the next.
UPGRADES: dict[int, Callable[[Document], None]] = {1: _from_version_1, 2: _from_version_2}
