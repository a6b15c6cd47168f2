"""The guard through which every command passes the files that it is about to write."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from veles_lite.error import ConfigError

#: A workflow file can read or import such files without our knowing.
_CODE_AND_DATA = {".py", ".cl", ".npz", ".npy", ".csv", ".tsv", ".safetensors", ".onnx"}
#: No format takes these from a folder of data, so there they are earlier outputs.
_NEVER_DATA = {".json", ".jsonl", ".html", ".dot", ".gv", ".svg", ".pdf", ".onnx", ".db", ".py"}
_PACK_MANIFEST = "pack.json"


def refuse_overwriting(
    option: str, output: str | os.PathLike[str], inputs: Iterable[Any], writes: Collection[str] = ()
) -> None:
    """Raise `ConfigError` if `output` is one of `inputs`, a snapshot, or code or data of any other kind.

    `inputs` are files and folders; whatever else is among them is passed over. `writes` has those suffixes
    of code and data that `option` produces itself.
    """
    from veles_lite.loader.formats.files import declare_output

    path = Path(os.path.realpath(Path(output).expanduser()))  # A link counts for what it leads to.
    if path.is_file() and (victim := _what_is_lost(path, inputs, writes)):
        raise ConfigError(f"{option} would overwrite {victim}. Give it another name.")
    declare_output(path)


def _what_is_lost(path: Path, inputs: Iterable[Any], writes: Collection[str]) -> str | None:
    from veles_lite.snapshots.container import checksum_of

    suffix = path.suffix.lower()
    for source in _existing(inputs):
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


def _existing(inputs: Iterable[Any]) -> Iterator[Path]:
    for source in inputs:
        if isinstance(source, str | Path) and source:
            with contextlib.suppress(OSError, RuntimeError):  # Such as an override, too long for a name.
                if (path := Path(source).expanduser()).exists():
                    yield path
