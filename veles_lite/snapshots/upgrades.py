"""From the documents of earlier format versions to the present one's."""

from collections.abc import Callable
from typing import Any

from veles_lite.net.registry import FIRST_TYPES
from veles_lite.signature import Input, Output, Signature

Document = dict[str, Any]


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
        layer |= {"frozen": False, "gradient_settings": {}, "is_users": layer["type"] not in FIRST_TYPES}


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
