"""The folder that a run writes to. No two runs ever share one by accident."""

import contextlib
import itertools
import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from veles_lite.error import ConfigError

#: Its presence says that the folder belongs to a run.
RECORD = "run.json"
RESULTS = "results.json"
#: All that a run writes there.
FILES = (
    RECORD,
    RESULTS,
    "metrics.jsonl",
    "report.html",
    "trace.json",
    "last.safetensors",
    "best.safetensors",
)
_FORMAT_VERSION = 1


def new_folder(stem: str) -> Path:
    """Make ``runs/<stem>-<time>``, with a number after it where that exists."""
    name = f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}"
    Path("runs").mkdir(exist_ok=True)
    for number in itertools.count(1):
        folder = Path("runs", name if number == 1 else f"{name}-{number}")
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            break
    return folder


def refuse_taken(folder: Path) -> None:
    """Raise `ConfigError` if `folder` holds a run."""
    if (folder / RECORD).exists() or any(folder.glob("*.safetensors")):
        raise _taken(folder)


def is_file_of_a_run(path: Path, out: Path | None) -> bool:
    """Whether a run keeps one of its own files at `path`, or will do so, being given the folder `out`."""
    path = path.resolve()
    is_in_a_run = (path.parent / RECORD).exists() or (out is not None and path.parent == Path(out).resolve())
    return is_in_a_run and path.name in FILES and path.name != RESULTS


def claim(folder: Path, record: Mapping[str, Any]) -> None:
    """Make `folder` this run's, or raise `ConfigError`. Of two runs that try at once, one wins."""
    refuse_taken(folder)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with (folder / RECORD).open("x", encoding="utf-8") as file:
            print(
                json.dumps({"format_version": _FORMAT_VERSION, **record}, indent=2, default=repr), file=file
            )
    except FileExistsError:
        raise _taken(folder) from None


def release_if_unused(folder: Path) -> None:
    """Give up the folder of a run that wrote nothing, so that the mended command can have it."""
    with contextlib.suppress(OSError):
        if [path.name for path in folder.iterdir()] == [RECORD]:
            (folder / RECORD).unlink()
            if folder.parent == Path("runs"):
                folder.rmdir()


def _taken(folder: Path) -> ConfigError:
    return ConfigError(f"{folder} holds another run. Give --out a new folder, or delete that one.")
