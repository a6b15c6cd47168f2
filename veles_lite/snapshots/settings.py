"""A run's settings as a snapshot keeps them: plain data that comes back with its exact types.

These are the values in the configuration tree ``root``, which ``-w`` restores when it resumes a run.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from veles_lite.config import Config
from veles_lite.error import ConfigError
from veles_lite.snapshots.values import Encoder
from veles_lite.snapshots.values import decode as decode_value

#: The names that lead from ``root`` to a setting.
Keys = tuple[str, ...]
#: The setting under which a workflow file finds the run's option `data`.
DATA_OPTION: Keys = ("common", "data_path")
#: A larger value than these limits allow is a data set, which would swell every snapshot.
_MAX_NUMBERS, _MAX_CHARACTERS = 10_000, 1 << 20


class Stored(NamedTuple):
    """The stored form of one setting."""

    #: The value as `encode` gave it, or None if it cannot be stored.
    text: str | None
    #: Whether the value came from a config file or an override, and not from the workflow file.
    was_given: bool


@dataclasses.dataclass
class StoredSettings:
    """What a run was configured with, so that it can be resumed from its snapshot alone."""

    values: dict[Keys, Stored] = dataclasses.field(default_factory=dict)
    #: The workflow file's settings that a config file deleted.
    removed: list[Keys] = dataclasses.field(default_factory=list)
    #: The path of ``--data`` as it was typed, and then as an absolute path.
    data: list[str] = dataclasses.field(default_factory=list)
    #: The number of ``--epochs``, and the workflow's own number, which it replaced.
    epochs: int | None = None
    workflow_epochs: int | None = None

    def to_notes(self) -> dict[str, Any]:
        """Return the entry for a snapshot's notes."""
        values = [[list(keys), *stored] for keys, stored in self.values.items()]
        return {"configuration": vars(self) | {"values": values, "removed": list(map(list, self.removed))}}

    @classmethod
    def from_notes(cls, notes: Mapping[str, Any]) -> StoredSettings:
        """Read the settings that `to_notes` has put into the notes of a snapshot."""
        record = notes["configuration"]
        values = {
            checked_keys(keys): Stored(text, bool(was_given)) for keys, text, was_given in record["values"]
        }
        epochs = None if record["epochs"] is None else int(record["epochs"])
        removed, data = list(map(checked_keys, record["removed"])), list(map(str, record["data"]))
        return cls(values, removed, data, epochs, record["workflow_epochs"])


def leaves(node: Config, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """Yield the keys and the value of each setting below `node`. A plain dict counts as one setting."""
    for name, value in vars(node).items():
        if isinstance(value, Config):
            yield from leaves(value, (*keys, name))
        else:
            yield (*keys, name), value


def encode(value: object) -> str | None:
    """Return `value` as JSON text, or None if it would not come back as it is."""
    if isinstance(value, Path):
        return json.dumps({"path": str(value)})
    encoder = Encoder()
    try:
        document = encoder(value, "value")
    except (ConfigError, RecursionError):
        return None
    if sum(tensor.size for tensor in encoder.tensors.values()) > _MAX_NUMBERS:
        return None
    arrays = {name: [tensor.dtype.name, tensor.tolist()] for name, tensor in encoder.tensors.items()}
    text = json.dumps({"value": document, "arrays": arrays})
    if '"$bytes"' in text:  # Bytes are most likely a secret key, and snapshots get shared.
        return None
    # An enum or a named tuple would come back as its plain base, which the repr shows. A set has no order.
    is_exact = len(text) <= _MAX_CHARACTERS and (isinstance(value, set) or repr(decode(text)) == repr(value))
    return text if is_exact else None


def decode(text: str) -> Any:
    """Return the value that `encode` turned into `text`. Nothing in `text` is imported or evaluated."""
    record = json.loads(text)
    if "path" in record:
        return Path(record["path"])
    if any(np.dtype(dtype).kind not in "buif" for dtype, _ in record["arrays"].values()):
        raise ValueError("an array of a setting holds no numbers")
    arrays = {name: np.array(values, dtype) for name, (dtype, values) in record["arrays"].items()}
    return decode_value(record["value"], arrays)


def as_text(value: object) -> str:
    """Return a setting as readable text, like the ``settings`` in a snapshot's notes. Types may be lost."""
    return json.dumps(value, skipkeys=True, default=lambda item: type(item).__name__)


def checked_keys(names: list[str]) -> Keys:
    """Return stored `names` as keys, or raise `ValueError` if they cannot name a setting."""
    if not names or any(not isinstance(name, str) or hasattr(Config, name) for name in names):
        raise ValueError(f"{names!r:.80} names no setting")
    return tuple(names)
