"""Lists the data files of a folder, and represents uploaded files, which are only in memory."""

from __future__ import annotations

import contextlib
import io
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

from veles_lite.error import LoaderError
from veles_lite.loader.findings import Findings
from veles_lite.support.files import RUN_RECORD
from veles_lite.support.spelling import nearest_hint
from veles_lite.support.text import counted, listed

#: The name prefixes of what operating systems and editors leave in folders.
_HIDDEN = (".", "__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "~$")
#: The names of files that are never data: READMEs, licences, citations, thumbnail caches and scripts.
_NOT_DATA = re.compile(
    r"(read_?me|licen[cs]e|copying|citation)(([-_.][\w.-]*)?\.(txt|md|rst|html?|pdf|cff|bib)|-\w+)?"
    r"|thumbs\.db|desktop\.ini|.*\.(py|ipynb|sh)",
    re.IGNORECASE,
)
#: The first bytes of a run's record, which tell it from any other file of the same name.
_RUN_RECORD_OPENING = re.compile(rb'\{\s*"format_version"')
#: The real paths of the files that this process writes, which may lie among the data.
_outputs: set[Path] = set()


class Upload(NamedTuple):
    """A file that is only in memory. It has the `name`, `read_bytes` and `open` of a `Path`."""

    name: str
    content: bytes

    def __str__(self) -> str:
        return self.name

    def read_bytes(self) -> bytes:
        return self.content

    def open(self, mode: str = "rb") -> IO[bytes]:
        return io.BytesIO(self.content)


File = Path | Upload


def is_hidden(name: str) -> bool:
    """Return whether `name` is one that operating systems or editors leave in folders."""
    return name.startswith(_HIDDEN)


def declare_output(path: Path) -> None:
    """Note that this process writes `path`, so that it is not taken for data if it lies in a data folder."""
    _outputs.add(Path(os.path.realpath(path)))


def visible_entries(folder: str | Path) -> list[os.DirEntry[str]]:
    """Return the entries of a folder that are not hidden, sorted by name."""
    return [entry for entry in _entries(folder) if not is_hidden(entry.name)]


def files_in(
    folder: Path, findings: Findings, is_ignored: Callable[[Path], bool] = lambda path: False
) -> list[Path]:
    """Return the data files in and below `folder`, sorted, and report the skipped ones in `findings`.

    It skips hidden files, licences, READMEs, scripts, the outputs of runs, and whatever `is_ignored` accepts.
    """
    files, not_data, ignored = list[Path](), list[Path](), list[Path]()
    output_names = {path.name for path in _outputs}

    def walk(here: Path, ancestors: tuple[str, ...]) -> None:
        if (real := os.path.realpath(here)) in ancestors:  # A link may lead back up.
            return
        for entry in _entries(here):
            path, name = here / entry.name, entry.name
            is_not_data = _is_run_folder(path) if entry.is_dir() else _NOT_DATA.fullmatch(name)
            if is_hidden(name) or is_not_data or (name in output_names and Path(real, name) in _outputs):
                not_data.append(path)
            elif is_ignored(path):
                ignored.append(path)
            elif entry.is_dir():
                walk(path, (*ancestors, real))
            else:
                files.append(path)

    walk(folder, ())
    for paths, reason in ((not_data, "being hidden or no data"), (ignored, "as ignore_files says")):
        if paths:
            names = [path.relative_to(folder).as_posix() for path in paths]
            findings.add_fact(f"Passed over, {reason}: {counted(len(names), 'file')} ({listed(names, 3)}).")
    return files


@contextlib.contextmanager
def reporting_file_errors(path: Path) -> Iterator[None]:
    """Turn a missing path, and what the operating system refuses, into errors that name the file."""
    try:
        if not path.exists():
            neighbours = (
                [entry.name for entry in visible_entries(path.parent)] if path.parent.is_dir() else []
            )
            message, hint = f"There is no file or folder {path}.", nearest_hint(path.name, neighbours)
            raise LoaderError(f"{message} {hint}" if hint.startswith("Did") else message)
        yield
    except OSError as error:
        raise LoaderError(f"{error.filename or path} cannot be used: {error.strerror or error}.") from None


def _is_run_folder(folder: Path) -> bool:
    """Return whether `folder` is the output folder of a training run."""
    with contextlib.suppress(OSError), (folder / RUN_RECORD).open("rb") as record:
        return bool(_RUN_RECORD_OPENING.match(record.read(64)))
    return False


def _entries(folder: str | Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        return sorted(entries, key=lambda entry: entry.name)
