"""A run's settings as a snapshot keeps them: plain data that comes back with its exact types."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from veles_lite.config import Config
from veles_lite.error import ConfigError

#: The names that lead from ``root`` to a setting.
Keys = tuple[str, ...]
DATA_OPTION: Keys = ("common", "data_path")
#: A larger value is a data set, which would swell every snapshot.
_MOST_NUMBERS, _MOST_CHARACTERS = 10_000, 1 << 20
#: In a snapshot without exact settings, an object left only the name of its type.
_TYPE_NAMES = ("function", "partial", "ndarray", "PosixPath", "WindowsPath", "Dataset", "ABCMeta")


class Stored(NamedTuple):
    #: What `encode` gave, or None for a value that is not kept.
    text: str | None
    #: Whether it came from a config file or an override, and not from the workflow file.
    was_given: bool


@dataclasses.dataclass
class StoredSettings:
    """What a run was configured with, so that ``-w`` alone goes on in the same way."""

    values: dict[Keys, Stored] = dataclasses.field(default_factory=dict)
    #: The workflow file's settings that a config file deleted.
    removed: list[Keys] = dataclasses.field(default_factory=list)
    #: The path of ``--data`` as it was typed, and then as an absolute path.
    data: list[str] = dataclasses.field(default_factory=list)
    #: The number of ``--epochs``, and the workflow's own number, which it replaced.
    epochs: int | None = None
    workflow_epochs: int | None = None

    def to_notes(self) -> dict[str, Any]:
        values = [[list(keys), *stored] for keys, stored in self.values.items()]
        return {"configuration": vars(self) | {"values": values, "removed": list(map(list, self.removed))}}

    @classmethod
    def from_notes(cls, notes: Mapping[str, Any], present: Config) -> StoredSettings:
        """Read a snapshot's notes. Where they hold only text, the `present` settings tell the types."""
        if (record := notes.get("configuration")) is None:
            return _from_text(notes.get("settings") or {}, present)
        values = {_keys(keys): Stored(text, bool(was_given)) for keys, text, was_given in record["values"]}
        epochs = None if record["epochs"] is None else int(record["epochs"])
        removed, data = list(map(_keys, record["removed"])), list(map(str, record["data"]))
        return cls(values, removed, data, epochs, record["workflow_epochs"])


def leaves(node: Config, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """Yield each setting below `node`. A dict that is no node is one setting."""
    for name, value in vars(node).items():
        if isinstance(value, Config):
            yield from leaves(value, (*keys, name))
        else:
            yield (*keys, name), value


def encode(value: object) -> str | None:
    """Return `value` as JSON text, or None if it would not come back as it is."""
    from veles_lite.snapshots.values import Encoder

    if isinstance(value, Path):
        return json.dumps({"path": str(value)})
    encoder = Encoder()
    try:
        document = encoder(value, "value")
    except (ConfigError, RecursionError):
        return None
    if sum(tensor.size for tensor in encoder.tensors.values()) > _MOST_NUMBERS:
        return None
    arrays = {name: [tensor.dtype.name, tensor.tolist()] for name, tensor in encoder.tensors.items()}
    text = json.dumps({"value": document, "arrays": arrays})
    if '"$bytes"' in text:  # Such a setting is most likely a key, and snapshots are passed on.
        return None
    # An enum or a named tuple would come back as its plain base.
    is_exact = len(text) <= _MOST_CHARACTERS and (isinstance(value, set) or repr(decode(text)) == repr(value))
    return text if is_exact else None


def decode(text: str) -> Any:
    """Take back what `encode` gave. Nothing in `text` is imported or evaluated."""
    from veles_lite.snapshots import values as _values

    record = json.loads(text)
    if "path" in record:
        return Path(record["path"])
    if any(np.dtype(dtype).kind not in "buif" for dtype, _ in record["arrays"].values()):
        raise ValueError("an array of a setting holds no numbers")
    arrays = {name: np.array(values, dtype) for name, (dtype, values) in record["arrays"].items()}
    return _values.decode(record["value"], arrays)


def as_text(value: object) -> str:
    """Spell a setting for people, as the ``settings`` in a snapshot's notes do."""
    return json.dumps(value, skipkeys=True, default=lambda item: type(item).__name__)


def _keys(names: list[str]) -> Keys:
    if not names or any(not isinstance(name, str) or hasattr(Config, name) for name in names):
        raise ValueError(f"{names!r:.80} names no setting")
    return tuple(names)


def _from_text(settings: Mapping[str, str], present: Config) -> StoredSettings:
    """Read settings that were stored only as text. What differs from the workflow file counts as given."""
    tree: dict[str, Any] = {}
    for path, text in settings.items():
        *groups, name = path.split(".")[1:]
        holder = tree
        for group in groups:
            holder = holder.setdefault(group, {})
        holder[name] = json.loads(text)
    data = tree.get("common", {}).pop("data_path", None)
    # Groups that the workflow file lacks are those of another workflow.
    tree = {name: group for name, group in tree.items() if name in present.__content__}
    return StoredSettings(dict(_differences(tree, present, [])), data=[str(data)] if data else [])


def _differences(tree: Mapping[str, Any], node: Config, keys: list[str]) -> Iterator[tuple[Keys, Stored]]:
    for name, value in tree.items():
        own = vars(node).get(name, Config())
        if isinstance(value, dict) and isinstance(own, Config):
            yield from _differences(value, own, [*keys, name])
        elif (text := as_text(value)) != as_text(own):
            has_objects = any(f'"{kind}"' in text for kind in _TYPE_NAMES) or (
                not isinstance(own, Config) and encode(own) is None
            )
            yield _keys([*keys, name]), Stored(None if has_objects else encode(_typed_like(own, value)), True)


def _typed_like(own: Any, value: Any) -> Any:
    """Give `value` the types of `own`, since JSON turned tuples into lists and number keys into text."""
    if isinstance(value, dict):
        known = own if isinstance(own, dict) else {}
        keys = [int(key) if key.isdecimal() and key not in known else key for key in value]
        return {
            key: _typed_like(known.get(key), item) for key, item in zip(keys, value.values(), strict=True)
        }
    if isinstance(value, list):
        models = dict(enumerate(own)) if isinstance(own, list | tuple) else {}
        items = [_typed_like(models.get(place), item) for place, item in enumerate(value)]
        return tuple(items) if isinstance(own, tuple) else items
    return value
