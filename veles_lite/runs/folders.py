"""A run's folder, which no two runs share by accident, and the guard against overwriting other files."""

import contextlib
import itertools
import json
import os
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from veles_lite.error import ConfigError
from veles_lite.loader.formats.files import declare_output
from veles_lite.runs import PathLike, spell_option
from veles_lite.snapshots.container import BEST, LAST, LOCK, checksum_of, locked
from veles_lite.support.files import RUN_RECORD, replacing

RESULTS = "results.json"
#: The names of all files that a run writes into its folder.
FILES = (RUN_RECORD, RESULTS, "metrics.jsonl", "report.html", "trace.json", LAST, BEST)
_FORMAT_VERSION = 1
#: A workflow file can read or import files with these suffixes without naming them in any setting.
_CODE_AND_DATA = {".py", ".cl", ".npz", ".npy", ".csv", ".tsv", ".safetensors", ".onnx"}
#: No format reads files with these suffixes, so in a folder of data they are earlier outputs.
_NEVER_DATA = {".json", ".jsonl", ".html", ".dot", ".gv", ".svg", ".pdf", ".onnx", ".db", ".py"}
_PACK_MANIFEST = "pack.json"


def new_folder(stem: str) -> Path:
    """Make and return ``runs/<stem>-<time>``, with a number after it if that folder exists."""
    name = f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}"
    Path("runs").mkdir(exist_ok=True)
    for number in itertools.count(1):
        folder = Path("runs", name if number == 1 else f"{name}-{number}")
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            break
    return folder


def holds_a_run(folder: Path) -> bool:
    """Whether `folder` holds work that could be lost. A run that never wrote a snapshot has left none."""
    patterns = ["*.safetensors"]
    if (folder / RUN_RECORD).exists():
        patterns += [RESULTS, "*/*.safetensors"]
    return any(any(folder.glob(pattern)) for pattern in patterns)


def refuse_if_occupied(folder: Path) -> None:
    """Raise `ConfigError` if `folder` holds a run."""
    if holds_a_run(folder):
        raise ConfigError(
            f"{folder} holds another run. Give {spell_option('out')} a new folder, or delete that one. "
            f"To go on with that run, give {spell_option('snapshot', str(folder))} "
            f"in place of {spell_option('out')}."
        )


def is_file_of_a_run(path: Path, out: PathLike | None) -> bool:
    """Whether `path` is one of a run's own files, or will be once a run gets the folder `out`.

    ``results.json`` does not count, so that ``--result-file`` may name it.
    """
    path = path.resolve()
    is_in_a_run = (path.parent / RUN_RECORD).exists() or (
        out is not None and path.parent == Path(out).resolve()
    )
    return is_in_a_run and path.name in FILES and path.name != RESULTS


@contextlib.contextmanager
def claiming(folder: Path, record: Mapping[str, Any]) -> Iterator[None]:
    """Lock `folder` for a new run and write its `record` there, or raise `ConfigError` if it is taken.

    If the run writes nothing else, the folder is left free for the next one.
    """
    refuse_if_occupied(folder)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(_remove_if_empty, folder)
        cleanup.enter_context(locked(folder))
        refuse_if_occupied(folder)  # Another run may have used the folder since the first check.
        cleanup.callback(_release_if_unused, folder)
        text = json.dumps({"format_version": _FORMAT_VERSION, **record}, indent=2, default=repr)
        with replacing(folder / RUN_RECORD) as temporary:
            temporary.write_text(f"{text}\n", encoding="utf-8")
        yield


def _release_if_unused(folder: Path) -> None:
    """Delete the run's record if the run has written nothing else."""
    with contextlib.suppress(OSError):
        if {path.name for path in folder.iterdir()} <= {RUN_RECORD, LOCK}:
            (folder / RUN_RECORD).unlink()


def _remove_if_empty(folder: Path) -> None:
    """Delete an empty folder in ``runs/``. A folder elsewhere was named by the user, and stays."""
    if folder.parent == Path("runs"):
        with contextlib.suppress(OSError):
            folder.rmdir()


def refuse_overwriting(
    name: str, output: PathLike, inputs: Iterable[Any], writes: Collection[str] = ()
) -> None:
    """Raise `ConfigError` if `output` is one of `inputs`, a snapshot, or code or data of any other kind.

    `name` is what the message calls the output. Items of `inputs` that are not existing paths are ignored.
    `writes` has the suffixes of code and data that the caller itself produces, and so may replace.
    """
    path = Path(os.path.realpath(Path(output).expanduser()))  # A link counts for what it leads to.
    if path.is_file() and (loss := _what_is_lost(path, inputs, writes)):
        raise ConfigError(f"{name} would overwrite {loss}. Give it another name.")
    declare_output(path)


def _what_is_lost(path: Path, inputs: Iterable[Any], writes: Collection[str]) -> str | None:
    """Describe what would be lost by replacing the file `path`, or return None if nothing would."""
    suffix = path.suffix.lower()
    for source in _existing_paths(inputs):
        if source.samefile(path):
            return f"the input {source}"
        if path.is_relative_to(source.resolve()) and (
            suffix not in _NEVER_DATA or path.name == _PACK_MANIFEST
        ):
            return f"{path}, a file of the input {source}"
    if checksum_of(path):
        return f"the snapshot {path}"
    if suffix in _CODE_AND_DATA and suffix not in writes:
        return f"{path}, which by its name holds code or data"
    return None


def _existing_paths(inputs: Iterable[Any]) -> Iterator[Path]:
    for source in inputs:
        if isinstance(source, str | Path) and source:
            with contextlib.suppress(OSError, RuntimeError):  # Other text may be no valid path.
                if (path := Path(source).expanduser()).exists():
                    yield path
