"""A file for each answer, such as a mask, named like its input."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from veles_lite.error import ConfigError
from veles_lite.loader.formats.images import ImageFormat
from veles_lite.prediction.results import Results
from veles_lite.support.files import replacing
from veles_lite.support.remedies import remedy, setting
from veles_lite.tasks import Task

#: How the name of a sample ends if its file holds several.
_ROW = re.compile(r"\[(\d+)\]$|:(\d+)$")


def write_files(output: Path, results: Results, inputs: Sequence[Path]) -> None:
    """Into the folder `output`, each as soon as it is known; or a lone one as that file."""
    task = results.task
    if output.suffix.lower() == task.SUFFIX:
        _refuse_foreign(output, task)
        answers = iter(results)
        _, answer, frame = next(answers)
        if next(answers, None) is not None:
            advice = remedy("Give {} a folder.", setting("output"))
            raise ConfigError(f"There are several files to write, and {output} holds one. {advice}")
        _write(output, task.file(answer, frame))
        return
    names = _Names(inputs)
    for file in filter(ImageFormat.claims, inputs):  # These are refused before anything is written.
        _refuse_foreign(output / f"{names.stem_of(str(file))}{task.SUFFIX}", task)
    for name, answer, frame in results:
        _refuse_foreign(path := output / f"{names.new_stem(name)}{task.SUFFIX}", task)
        _write(path, task.file(answer, frame))


class _Names:
    """Paths below the common folder of `files`. Where stems collide, the suffixes stay."""

    def __init__(self, files: Sequence[Path]) -> None:
        paths = set(map(_absolute, files))
        self._home = Path(os.path.commonpath([path.parent for path in paths]))
        self._counts = Counter(_key(path) for path in paths)
        #: The sample that has each stem. Some file systems ignore case.
        self._owners: dict[str, str] = {}

    def stem_of(self, name: str) -> str:
        row = None if Path(name).is_file() else _ROW.search(name)
        path = _absolute(name[: row.start()] if row else name)
        # A format may call a sample anything, and no name may lead out of the output folder.
        is_below = path != self._home and path.is_relative_to(self._home)
        relative = path.relative_to(self._home) if is_below else Path(path.name or "sample")
        if row:
            return f"{relative}-{row[1] or row[2]}"
        return str(relative if self._counts[_key(path)] > 1 else relative.with_suffix(""))

    def new_stem(self, name: str) -> str:
        """`stem_of`, with a number after it if another sample has that already."""
        stem = self.stem_of(name)
        while self._owners.setdefault(stem.casefold(), name) != name:
            stem = f"{stem}-{len(self._owners)}"
        return stem


def _absolute(path: str | Path) -> Path:
    """Links are not followed, so a file keeps the name that the user knows."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def _key(path: Path) -> str:
    return str(path.parent / path.stem).casefold()


def _refuse_foreign(path: Path, task: Task) -> None:
    if os.path.lexists(path) and not task.has_written(path):
        raise ConfigError(
            f"--output would overwrite {path}, which predict has not written. Give it another name."
        )


def _write(path: Path, content: bytes) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(content)
