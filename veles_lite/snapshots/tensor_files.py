"""Writes and reads the bytes of a safetensors file, straight from and into the arrays' own memory.

The safetensors library goes through a copy of the whole file, which for a large net takes longer than the
disk does. A file is the length of its JSON header, that header, and then the tensors without gaps.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, BinaryIO

import numpy as np

_LENGTH_BYTES = 8
_METADATA = "__metadata__"


def pieces_of(tensors: Mapping[str, np.ndarray], metadata: Mapping[str, str]) -> list[Any]:
    """Return the buffers that make up a file: its head, and then each contiguous, little-endian tensor."""
    entries: dict[str, Any] = {_METADATA: metadata}
    pieces, start = [], 0
    # With the widest types first, each tensor is aligned for a reader that maps the file.
    for name, tensor in sorted(tensors.items(), key=lambda item: (-item[1].itemsize, item[0])):
        dtype = "BOOL" if tensor.dtype == bool else f"{tensor.dtype.kind.upper()}{8 * tensor.itemsize}"
        entries[name] = {
            "dtype": dtype,
            "shape": tensor.shape,
            "data_offsets": (start, start + tensor.nbytes),
        }
        pieces.append(tensor.reshape(-1).view(np.uint8))
        start += tensor.nbytes
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % _LENGTH_BYTES)
    return [len(header).to_bytes(_LENGTH_BYTES, "little") + header, *pieces]


def read_pieces(file: BinaryIO) -> Iterator[Any]:
    """Yield the buffers that make up `file`, whose header the safetensors library must have accepted."""
    length = file.read(_LENGTH_BYTES)
    head = length + file.read(int.from_bytes(length, "little"))
    yield head
    for entry in _entries(head).values():
        start, end = entry["data_offsets"]
        piece = np.empty(end - start, np.uint8)
        yield piece[: file.readinto(piece)]  # type: ignore[attr-defined]


def tensors_in(pieces: Sequence[Any]) -> dict[str, np.ndarray]:
    """Return the tensors of a file as views of its `pieces`."""
    return {
        name: piece.view(_dtype_named(entry["dtype"])).reshape(entry["shape"])
        for (name, entry), piece in zip(_entries(pieces[0]).items(), pieces[1:], strict=True)
    }


def _entries(head: bytes) -> dict[str, Any]:
    """Return the header's entry for each tensor, in the order of the file."""
    entries = json.loads(head[_LENGTH_BYTES:])
    entries.pop(_METADATA, None)
    return dict(sorted(entries.items(), key=lambda item: item[1]["data_offsets"]))


def _dtype_named(name: str) -> np.dtype:
    if match := re.fullmatch(r"([FIU])(8|16|32|64)", name):
        return np.dtype(f"<{match[1].lower()}{int(match[2]) // 8}")
    return {"BOOL": np.dtype(bool)}[name]
