"""Reads arrays from .npy and .npz files and from streams, within limits. Nothing is ever unpickled."""

from __future__ import annotations

import io
import math
import tempfile
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import DTypeLike

from veles_lite.error import LoaderError
from veles_lite.loader.formats.files import Upload
from veles_lite.memory import aligned_zeros
from veles_lite.support.files import cache_folder

#: The limit for an array that is unzipped or decoded. Memory-mapped arrays have none.
MAX_UNPACKED_BYTES = 1 << 36
#: Deflate cannot shrink data by a larger factor, so a header that claims more is wrong.
_BEST_COMPRESSION = 1032
_READ_BYTES = 1 << 22
#: The errors that NumPy raises for a damaged header.
_BAD_HEADER = (ValueError, TypeError, SyntaxError, OverflowError, tokenize.TokenError)
_DAMAGE = (*_BAD_HEADER, EOFError, OSError, zlib.error, zipfile.BadZipFile)


def scratch_array(shape: tuple[int, ...], dtype: DTypeLike, who: object) -> np.ndarray:
    """Return an array of zeros, which is in a temporary file if it exceeds the `memory_budget`."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    if nbytes > MAX_UNPACKED_BYTES:
        raise LoaderError(
            f"{who} would unpack to {nbytes:,} bytes; the limit is {MAX_UNPACKED_BYTES:,}. "
            "Larger data has to be a pack or .npy files."
        )
    if nbytes <= memory_budget():
        return aligned_zeros(shape, dtype)
    cache_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=cache_folder()) as file:
        return np.memmap(file, dtype, "w+", shape=shape)


def memory_budget() -> int:
    """Return the bytes that a data set may take on the host, which is a quarter of its memory."""
    import psutil

    return psutil.virtual_memory().total // 4


def read_stream(
    stream: Any, shape: tuple[int, ...], dtype: np.dtype, compressed_size: int, who: object
) -> np.ndarray:
    """Read the rest of `stream` as an array. Its `compressed_size` limits what the header may claim."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes > compressed_size * _BEST_COMPRESSION:
        raise LoaderError(
            f"{who} claims {nbytes:,} bytes of data, which its {compressed_size:,} bytes cannot hold."
        )
    array = scratch_array(shape, dtype, who)
    view = array.reshape(-1).view(np.uint8)
    for start in range(0, nbytes, _READ_BYTES):
        piece = view[start : start + _READ_BYTES]
        if (count := stream.readinto(piece)) < len(piece):
            raise LoaderError(f"{who} is cut short: it has {start + count:,} of {nbytes:,} bytes of data.")
    if stream.read(1):
        raise LoaderError(f"{who} holds more than the {nbytes:,} bytes of data that its header announces.")
    return array


def map_file(path: Path, shape: tuple[int, ...], dtype: np.dtype, offset: int) -> np.ndarray:
    """Memory-map a file from `offset` to its end, after checking that it has exactly the expected size."""
    nbytes, present = math.prod(shape) * dtype.itemsize, path.stat().st_size - offset
    if present != nbytes:
        fault = "is cut short" if present < nbytes else "is damaged"
        raise LoaderError(
            f"{path} {fault}: its header claims {nbytes:,} bytes of data, and it has {present:,}."
        )
    return np.memmap(path, dtype, "r", offset, shape) if nbytes else np.empty(shape, dtype)


def _npy_header(stream: IO[bytes], who: object) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Return the shape as it lies in the file, whether the array is in Fortran order, and the dtype."""
    major, _ = np.lib.format.read_magic(stream)
    read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
    shape, is_fortran, dtype = read(stream)
    if dtype.hasobject:
        raise LoaderError(
            f"{who} holds Python objects, which only unpickling could read, and that can run code. "
            "Save numbers or text instead, such as array.astype(str), and pad sequences with NaN."
        )
    if min(shape, default=0) < 0:
        raise ValueError(f"a shape of {shape}")
    return shape[::-1] if is_fortran else shape, is_fortran, dtype


def map_npy(path: Path) -> np.ndarray:
    """Memory-map an .npy file."""
    try:
        with path.open("rb") as stream:
            shape, is_fortran, dtype = _npy_header(stream, path)
            array = map_file(path, shape, dtype, stream.tell())
    except _DAMAGE as error:
        raise LoaderError(f"{path} cannot be read as an .npy file: {error}") from None
    return array.T if is_fortran else array


def uploaded_npy(upload: Upload) -> np.ndarray:
    """Read an .npy file that is in memory."""
    try:
        return _read_npy(io.BytesIO(upload.content), len(upload.content), upload)
    except _DAMAGE as error:
        raise LoaderError(f"{upload} cannot be read as an .npy file: {error}") from None


def _read_npy(stream: IO[bytes], compressed_size: int, who: object) -> np.ndarray:
    shape, is_fortran, dtype = _npy_header(stream, who)
    array = read_stream(stream, shape, dtype, compressed_size, who)
    return array.T if is_fortran else array


def read_npz(path: Path, choose: Callable[[list[str]], Mapping[str, str]]) -> dict[str, np.ndarray]:
    """Read some arrays of an .npz file.

    `choose` gets all their names, and returns ``{key: name}`` for those wanted.
    """
    arrays = {}
    try:
        with zipfile.ZipFile(path) as archive:
            members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
            for key, name in choose(list(members)).items():
                with archive.open(members[name]) as stream:
                    arrays[key] = _read_npy(stream, members[name].compress_size, f"{name} in {path}")
    except (*_DAMAGE, RuntimeError) as error:
        raise LoaderError(f"{path} is damaged, or no .npz file: {error}") from None
    return arrays
