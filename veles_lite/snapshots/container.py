"""The snapshot file: safetensors, with a version, a checksum and a JSON document in its metadata.

docs/snapshots.rst specifies the format. A file may come from anyone, so all that is read is checked.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import io
import json
import logging
import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from veles_lite.error import BadFormatError, UserError
from veles_lite.snapshots.upgrades import UPGRADES
from veles_lite.snapshots.values import Encoder, decode
from veles_lite.support.files import replacing

#: The names of the files in a run's folder.
LAST, BEST = "last.safetensors", "best.safetensors"
LOCK = ".lock"
FORMAT, VERSION = "veles_lite.snapshot", 3
#: The checksum is computed over the file with these digits in its place.
_PLACEHOLDER_CHECKSUM = "0" * 64
#: The first bytes of a zip archive, of the pickle protocols 2 to 5, and of a gzip file.
_PICKLE_STARTS = (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05", b"\x1f\x8b\x08")
#: A safetensors file begins with the length of its header, in this many bytes.
_HEADER_LENGTH_BYTES = 8


class SnapshotError(BadFormatError):
    """A snapshot cannot be written or read, or does not fit the workflow."""


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """A snapshot that has been read and verified, with the fields of its document."""

    path: Path
    checksum: str
    seed: int
    units: dict[str, dict[str, Any]]
    data: dict[str, Any] | None
    net: dict[str, Any] | None
    notes: dict[str, Any]

    @property
    def holds_only_a_model(self) -> bool:
        """Whether `veles_lite.save_model` wrote the file, so that it has no run to resume."""
        return bool(self.notes.get("only_a_model"))

    def require_net(self) -> dict[str, Any]:
        """Return the field ``net``, or raise `SnapshotError` if the snapshot has none."""
        if self.net is None:
            raise SnapshotError(f"{self.path} holds no net: its workflow has no layers.")
        return self.net

    def errors_as_damage(self) -> contextlib.AbstractContextManager[None]:
        """Return a context for reading the fields, in which a `KeyError` or the like means a damaged file."""
        return blaming(self.path)


class Content(NamedTuple):
    """The bytes of a snapshot file. They stay in pieces, since joining them would copy all the weights."""

    before_checksum: memoryview
    checksum: bytes
    after_checksum: memoryview


def serialise(document: Mapping[str, Any]) -> Content:
    """Encode a document as the bytes of a snapshot file."""
    from safetensors.numpy import save

    encode = Encoder()
    # Units are encoded first, so that the tensors that the net shares with them are called
    # <unit>/<attribute>.
    units = {key: unit | {"state": encode(unit["state"], key)} for key, unit in document["units"].items()}
    rest = {name: encode(value, name) for name, value in document.items() if name != "units"}
    metadata = {
        "format": FORMAT,
        "format_version": str(VERSION),
        "sha256": _PLACEHOLDER_CHECKSUM,
        "document": json.dumps(rest | {"units": units}, allow_nan=False, separators=(",", ":")),
    }
    blank = save(encode.tensors, metadata)
    at, view = _offset_of(_PLACEHOLDER_CHECKSUM, blank), memoryview(blank)
    checksum = hashlib.sha256(blank).hexdigest().encode()
    return Content(view[:at], checksum, view[at + len(_PLACEHOLDER_CHECKSUM) :])


def write(path: Path, pieces: Content) -> None:
    """Replace the file `path`. If that fails, the file that was there stays intact."""
    try:
        with replacing(path) as temporary, temporary.open("wb") as file:
            file.writelines(pieces)
    except OSError as error:
        kept = " The snapshot that was there before is whole." if path.is_file() else ""
        size = sum(map(len, pieces))
        raise SnapshotError(f"Cannot write {path} ({size:,} bytes): {error.strerror}.{kept}") from error


def read(path: str | os.PathLike[str], in_folder: str = LAST) -> Snapshot:
    """Read and verify a snapshot. A run's folder stands for its file `in_folder`."""
    from safetensors.numpy import load_file

    path = Path(path).expanduser()
    path = path / in_folder if path.is_dir() else path
    if not path.is_file():
        raise SnapshotError(f"There is no snapshot {path}.")
    with path.open("rb") as file, ThreadPoolExecutor(1) as hasher:
        metadata = _metadata_of(path)
        checksum, version = str(metadata.get("sha256")), str(metadata.get("format_version"))
        hashing = hasher.submit(_checksum_of_contents, file, checksum)
        with blaming(path):
            tensors = load_file(path)
        is_intact = hashing.result() == checksum
        if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
            return read(path)  # A live run replaced the file after it was opened.
    if version.isdecimal() and version not in map(str, (*UPGRADES, VERSION)):
        raise SnapshotError(
            f"{path} has the format version {version:.20}, and this veles_lite reads 1 to {VERSION}. "
            f"It needs a newer veles_lite{'.' if is_intact else ', or else is damaged.'}"
        )
    if not is_intact:
        raise SnapshotError(f"{path} is damaged: its checksum does not match its contents.")
    with blaming(path):
        document = decode(json.loads(metadata["document"]), tensors)
        for unit in _typed_field(document, "units", dict).values():
            _typed_field(unit, "state", dict)
        for earlier in range(int(version), VERSION):
            UPGRADES[earlier](document)
        if _typed_field(document, "seed", int) < 0:
            raise ValueError("the seed is negative")
        data, net = (_typed_field(document, name, dict | None) for name in ("data", "net"))
        _check_net_states(net or {}, document["units"])
        notes = _typed_field(document, "notes", dict | None) or {}
        return Snapshot(path, checksum, document["seed"], document["units"], data, net, notes)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other runs out of `folder`, which is made if need be. The lock ends with the process."""
    import filelock

    folder.mkdir(parents=True, exist_ok=True)
    held: contextlib.AbstractContextManager[object]
    try:
        held = filelock.FileLock(folder / LOCK, thread_local=False).acquire(blocking=False)
    except filelock.Timeout:
        raise SnapshotError(f"Another run is writing its snapshots to {folder} now.") from None
    except OSError as error:  # Some network file systems have no locks.
        logging.getLogger("veles_lite").warning(
            "%s cannot be locked (%s), so start no other run in it.", folder, error.strerror
        )
        held = contextlib.nullcontext()
    with held:
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # Windows deletes no open file; there filelock does it.
                (folder / LOCK).unlink()


def checksum_of(path: Path) -> str | None:
    """Return the checksum in the header of a snapshot, or None if `path` is no snapshot."""
    with contextlib.suppress(OSError, SnapshotError):
        return _metadata_of(path).get("sha256")
    return None


def _metadata_of(path: Path) -> dict[str, str]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
    except SafetensorError as error:
        with path.open("rb") as file:
            is_pickle = file.read(4).startswith(_PICKLE_STARTS)
        # Any bytes may begin a header's length, so a snapshot that was cut short can look like one too.
        likeness = " It begins like an archive or a pickle, which is never opened." if is_pickle else ""
        raise SnapshotError(
            f"{path} is truncated, damaged or no snapshot: its {path.stat().st_size:,} bytes are not a whole "
            f"safetensors file ({error!s:.200}).{likeness}"
        ) from None
    if metadata.get("format") == FORMAT:
        return metadata
    if {"format_version", "sha256"} <= set(metadata) or FORMAT in metadata.values():
        raise SnapshotError(f"{path} is damaged: its header does not name the format.")
    raise SnapshotError(
        f"{path} is a safetensors file, but no snapshot of veles_lite. "
        "PyTorch's weights are loaded with veles_lite.pretrained."
    )


def _offset_of(checksum: str, content: bytes) -> int:
    """Return the offset of the checksum's first occurrence, which is in the header, or 0 if it has none."""
    return content.find(f'"{checksum}"'.encode(errors="replace")) + 1


def _checksum_of_contents(file: io.BufferedReader, stated: str) -> str:
    """Return the true checksum of a file whose header has the `stated` one."""
    length = file.read(_HEADER_LENGTH_BYTES)
    head = length + file.read(int.from_bytes(length, "little"))
    at = _offset_of(stated, head)
    digest = hashlib.sha256(
        head[:at] + _PLACEHOLDER_CHECKSUM.encode() + head[at + len(_PLACEHOLDER_CHECKSUM) :]
    )
    return hashlib.file_digest(file, lambda: digest).hexdigest()


def _check_net_states(net: Mapping[str, Any], units: Mapping[str, Any]) -> None:
    """Raise `TypeError` if the net has something other than an array where its unit has one.

    Folding layers together would otherwise accept a number or None there, and predict something else.
    """
    for key, state in net.get("states", {}).items():
        for name, value in units.get(key, {}).get("state", {}).items():
            if isinstance(value, np.ndarray) and name in state:
                _typed_field(state, name, np.ndarray)


def _typed_field(holder: dict[str, Any], name: str, kind: Any) -> Any:
    """Return ``holder[name]``, or raise `TypeError` unless it is of the type `kind`."""
    if not isinstance(value := holder.get(name), kind):
        raise TypeError(
            f"{name!r} cannot be {'an array' if isinstance(value, np.ndarray) else f'{value!r:.40}'}"
        )
    return value


@contextlib.contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Turn the errors that malformed data causes within the block into a `SnapshotError` about `path`."""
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
        cause = f"{type(error).__name__}: {error!s:.200}"
        raise SnapshotError(f"{path} is damaged: it does not hold what the format says ({cause}).") from error
