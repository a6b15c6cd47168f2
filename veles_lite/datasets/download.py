"""Downloads checksummed files from mirrors into a folder, which appears only when it is complete."""

from __future__ import annotations

import contextlib
import dataclasses
import http.client
import shutil
import tarfile
import tempfile
import urllib.request
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pooch

from veles_lite.error import LoaderError
from veles_lite.support.files import replacing

if TYPE_CHECKING:
    from veles_lite.datasets import RemoteFile

#: "identity" stops the server from compressing or decompressing a file, which would change its checksum.
_REQUEST = {"timeout": 30, "chunk_size": 1 << 18, "headers": {"Accept-Encoding": "identity"}}
_DOWNLOAD_ERRORS = (OSError, EOFError, ValueError, zlib.error, http.client.HTTPException)


def fetch_folder(
    folder: Path, files: Sequence[RemoteFile], mirrors: Sequence[str], progress: Callable[[int], None]
) -> None:
    """Fill `folder` with `files`, each from the first mirror that has it intact."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as undo:
        undo.callback(pooch.get_logger().setLevel, pooch.get_logger().level)
        pooch.get_logger().setLevel("WARNING")
        work = Path(undo.enter_context(tempfile.TemporaryDirectory(prefix=".partial.", dir=folder.parent)))
        complete = work / "complete"
        complete.mkdir()
        done = 0
        for file in files:
            fetched = _fetch_from_any(_Transfer(file, progress, done), mirrors, work / "fetched")
            _store(fetched, complete / file.name.removesuffix(".gz"))
            done += file.size
        try:
            complete.rename(folder)
        except OSError:
            if not folder.is_dir():  # If it exists, another process finished first.
                raise


@dataclasses.dataclass
class _Transfer:
    """The downloader and the progress bar that Pooch uses for one file. It aborts an oversized download."""

    file: RemoteFile
    progress: Callable[[int], None]
    done_before: int
    #: The length that the server announces, or 0 if it announces none.
    total: int = 0

    def __call__(self, url: str, output: str, _: object) -> None:
        self._output = Path(output)
        if url.startswith(("http:", "https:")):
            pooch.HTTPDownloader(progressbar=self, **_REQUEST)(url, output, None)
        else:  # Pooch does not support file: URLs.
            urllib.request.urlretrieve(url, output)

    def update(self, _: int = 0) -> None:
        received, size = self._output.stat().st_size, self.file.size
        if received > size * 1.01 + 1024:  # Zipping can add a little.
            raise ValueError(f"it is longer than the {size:,} bytes expected")
        self.progress(self.done_before + min(size, received * size // (self.total or size or 1)))

    reset = close = update  # Pooch calls these three methods of a progress bar.


def _fetch_from_any(transfer: _Transfer, mirrors: Sequence[str], folder: Path) -> Path:
    """Try the mirrors in turn, and return the path of the verified, unzipped file."""
    file, failures = transfer.file, []
    algorithm, _, checksum = file.checksum.partition(":")
    for mirror in mirrors:
        url = f"{mirror.rstrip('/')}/{file.name}"
        shutil.rmtree(folder, ignore_errors=True)
        try:
            path = fetched = pooch.retrieve(url, None, "download", folder, downloader=transfer)
            if file.name.endswith(".gz"):
                path = pooch.Decompress("gzip")(fetched, "download", None)
            if pooch.file_hash(path if file.unzipped else fetched, algorithm) != checksum:
                raise ValueError("its checksum is wrong")
        except _DOWNLOAD_ERRORS as error:
            failures.append(f"\n  {url}: {error}")
        else:
            transfer.progress(transfer.done_before + file.size)
            return Path(path)
    raise LoaderError(
        f"{file.name} could not be downloaded.{''.join(failures)}\n"
        "Try again, or fetch the files another way and give their folder with --data."
    )


def _store(path: Path, target: Path) -> None:
    """Move a file to `target`. If it is a tar archive, extract its regular files beside `target` instead."""
    if target.suffix != ".tar":
        with replacing(target) as temporary:
            path.rename(temporary)
        return
    with tarfile.open(path) as archive:  # On Python 3.11, pooch.Untar follows paths out of the folder.
        for member in filter(tarfile.TarInfo.isfile, archive):
            source: Any = archive.extractfile(member)
            with (
                replacing(target.with_name(Path(member.name).name)) as temporary,
                temporary.open("wb") as output,
            ):
                shutil.copyfileobj(source, output)
