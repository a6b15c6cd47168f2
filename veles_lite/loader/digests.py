"""Tells samples and data sets apart by their bytes."""

from __future__ import annotations

import hashlib
from typing import Any

import numpy as np

from veles_lite.loader.formats.dataset import Samples, chunks_of


def digests_of(samples: Samples) -> np.ndarray:
    """Return a 64-bit hash of each sample's bytes. Equal hashes mean duplicate samples."""
    digests = np.empty(len(samples), "<u8")
    for start, chunk in chunks_of(samples, samples.dtype.newbyteorder("<")):
        rows = chunk.reshape(len(chunk), -1).view(np.uint8)
        whole = b"".join([hashlib.sha1(row.data, usedforsecurity=False).digest()[:8] for row in rows])
        digests[start : start + len(chunk)] = np.frombuffer(whole, "<u8")
    return digests


def fingerprint(*arrays: Any) -> str:
    """Return one hash of all the arrays that are not None, as 32 hexadecimal digits."""
    digest = hashlib.sha256()
    for array in (np.asarray(array) for array in arrays if array is not None):
        digest.update(
            np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1).view(np.uint8).data
        )
    return digest.hexdigest()[:32]
