"""The folder that a run writes to. No two runs ever share one by accident."""

import contextlib
import itertools
import json
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from veles_lite.error import ConfigError
from veles_lite.support.files import RUN_RECORD, replacing
from veles_lite.support.text import for_shell

RESULTS = "results.json"
#: All that a run writes there.
FILES = (
    RUN_RECORD,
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


def holds_a_run(folder: Path) -> bool:
    """Whether there is work to lose. A run that ended before its first snapshot has left none."""
    patterns = ["*.safetensors"]
    if (folder / RUN_RECORD).exists():
        patterns += [RESULTS, "*/*.safetensors"]
    return any(any(folder.glob(pattern)) for pattern in patterns)


def refuse_taken(folder: Path) -> None:
    """Raise `ConfigError` if `folder` holds a run."""
    if holds_a_run(folder):
        raise ConfigError(
            f"{folder} holds another run. Give --out a new folder, or delete that one. "
            f"To go on with that run, give {for_shell('-w', folder)} in place of --out."
        )


def is_file_of_a_run(path: Path, out: Path | None) -> bool:
    """Whether a run keeps one of its own files at `path`, or will do so, being given the folder `out`."""
    path = path.resolve()
    is_in_a_run = (path.parent / RUN_RECORD).exists() or (
        out is not None and path.parent == Path(out).resolve()
    )
    return is_in_a_run and path.name in FILES and path.name != RESULTS


@contextlib.contextmanager
def claimed(folder: Path, record: Mapping[str, Any]) -> Iterator[None]:
    """Make `folder` this run's, or raise `ConfigError`. Of two runs that try at once, one gets the lock."""
    from veles_lite.snapshots.lock import locked

    refuse_taken(folder)
    with contextlib.ExitStack() as held:
        held.callback(_remove_if_empty, folder)
        held.enter_context(locked(folder))
        refuse_taken(folder)
        held.callback(_release_if_unused, folder)
        text = json.dumps({"format_version": _FORMAT_VERSION, **record}, indent=2, default=repr)
        with replacing(folder / RUN_RECORD) as temporary:
            temporary.write_text(f"{text}\n", encoding="utf-8")
        yield


def _release_if_unused(folder: Path) -> None:
    from veles_lite.snapshots.lock import LOCK

    with contextlib.suppress(OSError):
        if {path.name for path in folder.iterdir()} <= {RUN_RECORD, LOCK}:
            (folder / RUN_RECORD).unlink()


def _remove_if_empty(folder: Path) -> None:
    if folder.parent == Path("runs"):
        with contextlib.suppress(OSError):
            folder.rmdir()
