"""Fetching checksummed files from mirrors into a folder that appears whole or not at all."""

from __future__ import annotations

import gzip
import hashlib
import http.client
import os
import shutil
import tarfile
import tempfile
import urllib.request
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from veles_lite._support.files import replacing
from veles_lite.error import LoaderError

if TYPE_CHECKING:
    from veles_lite.datasets import RemoteFile

_TIMEOUT_SECONDS = 30
_CHUNK = 1 << 18
_FAULTS = (OSError, EOFError, ValueError, zlib.error, http.client.HTTPException)


def fetch_folder(
    folder: Path, files: Sequence[RemoteFile], mirrors: Sequence[str], progress: Callable[[int], None]
) -> None:
    """Fill `folder` with `files`, each from the first mirror that has it intact."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.parent) as temporary:
        partial = Path(temporary, folder.name)
        done = 0
        for file in files:
            path = partial / file.name.removesuffix(".gz")
            _fetch_from_any(file, mirrors, path, lambda count, done=done: progress(done + count))  # type: ignore[misc]
            if path.suffix == ".tar":
                _unpack(path)
            done += file.size
        try:
            partial.rename(folder)
        except OSError:
            if not folder.is_dir():  # Else another process was quicker.
                raise


def _fetch_from_any(
    file: RemoteFile, mirrors: Sequence[str], path: Path, progress: Callable[[int], None]
) -> None:
    faults = []
    for mirror in mirrors:
        url = f"{mirror.rstrip('/')}/{file.name}"
        try:
            return _fetch(url, file, path, progress)
        except _FAULTS as error:
            faults.append(f"\n  {url}: {error}")
    raise LoaderError(
        f"{file.name} could not be downloaded.{''.join(faults)}\n"
        "Try again, or fetch the files another way and give their folder with --data."
    )


def _fetch(url: str, file: RemoteFile, path: Path, progress: Callable[[int], None]) -> None:
    algorithm, _, expected = file.checksum.partition(":")
    digest = hashlib.new(algorithm)
    with (
        urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response,
        replacing(path) as temporary,
        temporary.open("wb") as output,
    ):
        stream: Any = response if file.unzipped else _Hashing(response, digest)
        if file.name.endswith(".gz"):
            stream = gzip.GzipFile(fileobj=stream)
        if file.unzipped:
            stream = _Hashing(stream, digest)
        while chunk := stream.read(_CHUNK):
            if output.tell() + len(chunk) > file.size:
                raise ValueError(f"it is longer than the {file.size:,} bytes expected")
            output.write(chunk)
            progress(output.tell())
        if digest.hexdigest() != expected:
            raise ValueError("its checksum is wrong")


class _Hashing:
    """A stream that feeds a digest with what is read from it."""

    def __init__(self, stream: Any, digest: Any) -> None:
        self._stream, self._digest = stream, digest

    def read(self, size: int) -> bytes:
        data = self._stream.read(size)
        self._digest.update(data)
        return data


def _unpack(archive: Path) -> None:
    """Replace `archive` with its regular files. Their folders are dropped, so none can lead elsewhere."""
    with tarfile.open(archive) as members:
        for member in filter(tarfile.TarInfo.isfile, members):
            source: Any = members.extractfile(member)
            with archive.with_name(Path(member.name).name).open("wb") as output:
                shutil.copyfileobj(source, output)
                output.flush()
                os.fsync(output.fileno())
    archive.unlink()
