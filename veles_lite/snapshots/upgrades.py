"""Migrations of stored files: they bring the snapshots and records of earlier releases up to date."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from veles_lite.config import Config
from veles_lite.signature import Input, Output, Signature
from veles_lite.snapshots.settings import Keys, Stored, StoredSettings, as_text, checked_keys, encode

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
    # Format 1 listed the units that sum gradients as required layers, though they have no state.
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
    # Format 2 has no signature. It does not say how the source resizes, so the loader goes on doing that.
    pictures = (net.get("source") or {}).pop("pictures", None) or {}
    net_input = Input(dtype=net["dtype"])
    if {"mean", "std"} <= set(pictures):
        mean, std = (tuple(255 * value for value in pictures[name]) for name in ("mean", "std"))
        net_input = Input(dtype=net["dtype"], mean=mean, std=std)
    outputs = (Output(layer=name, class_names=pictures.get("class_names")) for name in net["outputs"])
    net["signature"] = Signature((net_input,), tuple(outputs)).to_stored()


#: For each earlier format version, the function that changes its document into one of the next version.
UPGRADES: dict[int, Callable[[Document], None]] = {1: _from_version_1, 2: _from_version_2}


# The settings of a run

#: In settings that were stored only as text, an object appears as the name of its type. These are the common
#: names, by which such a setting is known to be lost.
_TYPE_NAMES = ("function", "partial", "ndarray", "PosixPath", "WindowsPath", "Dataset", "ABCMeta")


def stored_settings(notes: Mapping[str, Any], present: Config) -> StoredSettings:
    """Return the settings in a snapshot's notes, which in early snapshots hold them only as text.

    The types of such settings are taken from the `present` ones, those of the workflow file.
    """
    if notes.get("configuration") is None:
        return _settings_from_text(notes.get("settings") or {}, present)
    return StoredSettings.from_notes(notes)


def _settings_from_text(settings: Mapping[str, str], present: Config) -> StoredSettings:
    """Read settings that were stored only as text. What differs from the workflow file counts as given."""
    tree: dict[str, Any] = {}
    for path, text in settings.items():
        _root, *groups, name = path.split(".")
        holder = tree
        for group in groups:
            holder = holder.setdefault(group, {})
        holder[name] = json.loads(text)
    data = tree.get("common", {}).pop("data_path", None)
    # Groups that the workflow file lacks are those of another workflow.
    tree = {name: group for name, group in tree.items() if name in present.__content__}
    return StoredSettings(dict(_differences(tree, present, [])), data=[str(data)] if data else [])


def _differences(tree: Mapping[str, Any], node: Config, keys: list[str]) -> Iterator[tuple[Keys, Stored]]:
    """Yield the settings in `tree` whose text differs from that of the present ones in `node`."""
    for name, value in tree.items():
        default = vars(node).get(name, Config())
        if isinstance(value, dict) and isinstance(default, Config):
            yield from _differences(value, default, [*keys, name])
        elif (text := as_text(value)) != as_text(default):
            has_objects = any(f'"{kind}"' in text for kind in _TYPE_NAMES) or (
                not isinstance(default, Config) and encode(default) is None
            )
            encoded = None if has_objects else encode(_typed_like(default, value))
            yield checked_keys([*keys, name]), Stored(encoded, was_given=True)


def _typed_like(default: Any, value: Any) -> Any:
    """Give `value` the types of `default`, since JSON turned tuples into lists and number keys into text."""
    if isinstance(value, dict):
        known = default if isinstance(default, dict) else {}
        keys = [int(key) if key.isdecimal() and key not in known else key for key in value]
        return {
            key: _typed_like(known.get(key), item) for key, item in zip(keys, value.values(), strict=True)
        }
    if isinstance(value, list):
        default_items = dict(enumerate(default)) if isinstance(default, list | tuple) else {}
        items = [_typed_like(default_items.get(index), item) for index, item in enumerate(value)]
        return tuple(items) if isinstance(default, tuple) else items
    return value


# The record of a cross-validation or an ensemble


def upgraded_series_record(record: Document, results: Document) -> Document:
    """Return the ``run.json`` of a series with the fields that early ones lack.

    `results` is what its ``results.json`` holds. Early releases read and split data in another way. So the
    remaining runs of a series that they began have to follow its first run, or else its members could not be
    averaged and its folds would overlap.
    """
    if not record or "finished" in record:
        return record
    count, runs = record.get("folds", record.get("ensemble")), results.get("folds", results.get("members"))
    return {"finished": isinstance(runs, list) and len(runs) == count, "reads_like_first": True} | record
