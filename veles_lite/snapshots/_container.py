"""The snapshot file: safetensors, with a version, a checksum and a JSON document in its metadata.

docs/snapshots.rst is the contract. A file is data from anyone: all that is read is checked.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from veles_lite._support.files import replacing
from veles_lite.error import BadFormatError, UserError
from veles_lite.snapshots._values import Encoder, decode

LAST, BEST = "last.safetensors", "best.safetensors"
FORMAT, VERSION = "veles_lite.snapshot", 1
_NO_CHECKSUM = "0" * 64
_LONGEST_HEADER = 100_000_000  # The limit of safetensors.
_PICKLE_STARTS = (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05", b"\x1f\x8b\x08")


class SnapshotError(BadFormatError):
    """A snapshot cannot be written or read, or does not fit."""


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """A file that was read, with the fields of its document."""

    path: Path
    checksum: str
    seed: int
    units: dict[str, dict[str, Any]]
    data: dict[str, Any] | None
    net: dict[str, Any] | None
    notes: dict[str, Any]

    def trusting(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds code that takes the fields to be what the format says."""
        return _blaming(self.path)


def serialise(document: Mapping[str, Any]) -> list[bytes | memoryview]:
    """The bytes of a file, in pieces."""
    from safetensors.numpy import save

    encode = Encoder()
    # Units come first, so that tensors which the net shares with them are called <unit>/<attribute>.
    units = {key: unit | {"state": encode(unit["state"], key)} for key, unit in document["units"].items()}
    rest = {name: encode(value, name) for name, value in document.items() if name != "units"}
    metadata = {
        "format": FORMAT,
        "format_version": str(VERSION),
        "sha256": _NO_CHECKSUM,
        "document": json.dumps(rest | {"units": units}, allow_nan=False, separators=(",", ":")),
    }
    blank = save(encode.tensors, metadata)
    at, view = _place_of(_NO_CHECKSUM, blank), memoryview(blank)
    return [view[:at], hashlib.sha256(blank).hexdigest().encode(), view[at + len(_NO_CHECKSUM) :]]


def write(path: Path, pieces: list[bytes | memoryview]) -> None:
    """Replace `path` whole, or not at all."""
    try:
        with replacing(path) as temporary, temporary.open("wb") as file:
            file.writelines(pieces)
    except OSError as error:
        kept = " The snapshot that was there before is whole." if path.is_file() else ""
        size = sum(map(len, pieces))
        raise SnapshotError(f"Cannot write {path} ({size:,} bytes): {error.strerror}.{kept}") from error


def read(path: str | os.PathLike[str], in_folder: str = LAST) -> Snapshot:
    """Open and verify a snapshot. A run's folder stands for its file `in_folder`."""
    from safetensors.numpy import load

    path = Path(path).expanduser()
    path = path / in_folder if path.is_dir() else path
    if not path.is_file():
        raise SnapshotError(f"There is no snapshot {path}.")
    with path.open("rb") as file:
        metadata, size = _read_header(file, path)
        file.seek(0)
        content = file.read()
    checksum, version = str(metadata.get("sha256")), str(metadata.get("format_version"))
    is_whole = _has_checksum(content, checksum)
    if version.isdecimal() and version != str(VERSION):
        raise SnapshotError(
            f"{path} has the format version {version:.20}, and this veles_lite reads version {VERSION}. "
            f"It needs a newer veles_lite{'.' if is_whole else ', or else is damaged.'}"
        )
    if len(content) < size:
        raise SnapshotError(f"{path} is truncated: it has {len(content):,} of {size:,} bytes.")
    if not is_whole:
        raise SnapshotError(f"{path} is damaged: its checksum does not match its contents.")
    with _blaming(path):
        document = decode(json.loads(metadata["document"]), load(content))
        for unit in _field(document, "units", dict).values():
            _field(unit, "state", dict)
        if _field(document, "seed", int) < 0:
            raise ValueError("the seed is negative")
        data, net = (_field(document, name, dict | None) for name in ("data", "net"))
        notes = _field(document, "notes", dict | None) or {}
        return Snapshot(path, checksum, document["seed"], document["units"], data, net, notes)


def checksum_of(path: Path) -> str | None:
    """What the header of a snapshot gives as its checksum, or None if there is no such header."""
    with contextlib.suppress(OSError, SnapshotError), path.open("rb") as file:
        return _read_header(file, path)[0].get("sha256")
    return None


def _read_header(file: IO[bytes], path: Path) -> tuple[dict[str, Any], int]:
    """The metadata, and the size that the file should have."""
    start = file.read(9)
    length = int.from_bytes(start[:8], "little")
    if len(start) < 9:
        raise SnapshotError(f"{path} is truncated, or no snapshot: it has {len(start)} bytes.")
    if start[8:] != b"{" or not 0 < length <= _LONGEST_HEADER:
        if start.startswith(_PICKLE_STARTS):
            raise SnapshotError(
                f"{path} is no snapshot: it is an archive or a pickle, which is never opened."
            )
        raise SnapshotError(
            f"{path} is no snapshot, or is damaged: it does not begin as safetensors files do."
        )
    text = start[8:] + file.read(length - 1)
    if len(text) < length:
        raise SnapshotError(f"{path} is truncated or damaged: it ends inside its header.")
    with _blaming(path, "its header cannot be read"):
        header = json.loads(text)
        metadata = dict(header.pop("__metadata__", None) or {})
        size = 8 + length + max((int(tensor["data_offsets"][1]) for tensor in header.values()), default=0)
    if metadata.get("format") != FORMAT:
        if ("format_version" in metadata and "sha256" in metadata) or FORMAT.encode() in text:
            raise SnapshotError(f"{path} is damaged: its header does not name the format.")
        raise SnapshotError(
            f"{path} is a safetensors file, but no snapshot of veles_lite. "
            "PyTorch's weights are loaded with veles_lite.pretrained."
        )
    return metadata, size


def _place_of(checksum: str, content: bytes) -> int:
    """Where the checksum's digits stand in the header; 0 if nowhere."""
    end = 8 + int.from_bytes(content[:8], "little")
    return content.find(f'"{checksum}"'.encode(errors="replace"), 0, end) + 1


def _has_checksum(content: bytes, checksum: str) -> bool:
    at, view = _place_of(checksum, content), memoryview(content)
    digest = hashlib.sha256(view[:at])
    digest.update(_NO_CHECKSUM.encode())
    digest.update(view[at + len(_NO_CHECKSUM) :])
    return digest.hexdigest() == checksum


def _field(holder: dict[str, Any], name: str, kind: Any) -> Any:
    if not isinstance(value := holder.get(name), kind):
        raise TypeError(
            f"{name!r} cannot be {'an array' if isinstance(value, np.ndarray) else f'{value!r:.40}'}"
        )
    return value


@contextlib.contextmanager
def _blaming(path: Path, what: str = "it does not hold what the format says") -> Iterator[None]:
    from safetensors import SafetensorError

    try:
        yield
    except UserError:
        raise
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        RecursionError,
        SafetensorError,
        TypeError,
        ValueError,
    ) as error:
        raise SnapshotError(f"{path} is damaged: {what} ({type(error).__name__}: {error!s:.200}).") from error
