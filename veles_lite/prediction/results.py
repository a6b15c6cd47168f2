"""Writes predictions as rows of a table, as a .csv, .json or .npy file, or as one file for each answer.

Everything is written piece by piece, as the answers come.
"""

from __future__ import annotations

import codecs
import csv
import dataclasses
import io
import itertools
import json
import os
import re
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from veles_lite.error import ConfigError
from veles_lite.loader.formats.images import ImageFormat
from veles_lite.prediction.pieces import Answers
from veles_lite.support.files import replacing
from veles_lite.support.remedies import keyword, remedy
from veles_lite.tasks import Frame, Task
from veles_lite.tasks.base import Cell, to_json_values

SUFFIXES = (".csv", ".json", ".npy")
#: A spreadsheet computes a cell that starts like this, unless it is just a negative number.
_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"-\d+(\.\d+)?", re.ASCII)
#: If a file holds several samples, their names end in an index, as in ``x.npy[3]`` or ``x.csv:3``.
_ROW_SUFFIX = re.compile(r"\[(\d+)\]$|:(\d+)$")


class Features(Task):
    """Presents a layer's output in place of answers. It has no ``NAME``, since nothing is trained for it."""

    NOUN = "feature"

    def record(self, answer: np.ndarray, frame: Frame | None) -> dict[str, Any]:
        return {"features": to_json_values(answer)}


def _no_frames(answers: Answers) -> Sequence[Frame | None]:
    return [None] * len(answers.values)


@dataclasses.dataclass
class Results:
    """The answers in `pieces`, as `task` presents them. They can be iterated only once."""

    task: Task
    pieces: Iterable[Answers]
    frames_of: Callable[[Answers], Sequence[Frame | None]] = _no_frames
    #: The number of samples that have been iterated so far.
    count: int = 0

    def __iter__(self) -> Iterator[tuple[str, np.ndarray, Frame | None]]:
        return itertools.chain.from_iterable(map(self._one_by_one, self.pieces))

    def heading(self) -> list[str]:
        """Return the titles of the table's columns."""
        return ["input", *self.task.columns()]

    def rows(self) -> Iterator[list[Cell]]:
        """Yield the table's rows. A sample on which the net has overflowed gets one row of empty cells."""
        empty: list[Cell] = [None] * len(self.task.columns())
        for name, answer, frame in self:
            for cells in [empty] if np.isnan(answer).any() else self.task.rows(answer, frame):
                yield [name, *cells]

    def records(self) -> Iterator[dict[str, Any]]:
        """Yield a dict for each answer, as a .json file holds it."""
        return ({"input": name, **self.task.record(answer, frame)} for name, answer, frame in self)

    def write(self, path: Path) -> None:
        """Write the format that the suffix names. An earlier file stays until the new one is complete."""
        write = {".csv": self._write_csv, ".json": self._write_json, ".npy": self._write_npy}
        with replacing(path) as temporary:
            write[path.suffix.lower()](temporary)

    def _one_by_one(self, answers: Answers) -> Iterator[tuple[str, np.ndarray, Frame | None]]:
        """Yield copies of the answers, since a view would keep its piece alive while the next is computed."""
        self.count += len(answers.values)
        yield from zip(answers.names, map(np.copy, answers.values), self.frames_of(answers), strict=True)

    def _write_csv(self, path: Path) -> None:
        heading: list[Cell] = [*self.heading()]
        is_ascii = True
        with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
            for row in itertools.chain([heading], self.rows()):
                is_ascii = is_ascii and all(cell.isascii() for cell in row if isinstance(cell, str))
                writer.writerow(map(_escape_formula, row))
        if not is_ascii:  # Without a byte order mark, spreadsheets assume a local encoding.
            with replacing(path) as marked, marked.open("wb") as target, path.open("rb") as source:
                target.write(codecs.BOM_UTF8)
                shutil.copyfileobj(source, target)

    def _write_json(self, path: Path) -> None:
        with path.open("w", encoding="ascii", newline="") as file:
            file.write("[")
            for number, record in enumerate(self.records()):
                file.write(",\n" if number else "\n")
                file.write(json.dumps(record, default=lambda value: value.tolist()))
            file.write("\n]\n")

    def _write_npy(self, path: Path) -> None:
        """Append each piece and rewrite the header, in which NumPy leaves room for any number of rows."""
        with path.open("wb") as file:
            for answers in self.pieces:
                self.count += len(answers.values)
                values = np.ascontiguousarray(answers.values)
                header = np.lib.format.header_data_from_array_1_0(values)
                file.seek(0)
                np.lib.format.write_array_header_1_0(
                    file, header | {"shape": (self.count, *values.shape[1:])}
                )
                file.seek(0, io.SEEK_END)
                file.write(values.data)


def write_files(output: Path, results: Results, inputs: Sequence[Path]) -> None:
    """Write a file for each answer, such as a mask, into the folder `output`. It is named like its input.

    If `output` has the suffix of such a file, there must be only one answer, which is written there.
    """
    task = results.task
    if output.suffix.lower() == task.SUFFIX:
        _refuse_overwriting(output, task)
        answers = iter(results)
        _, answer, frame = next(answers)
        if next(answers, None) is not None:
            advice = remedy("Give {} a folder.", keyword("output"))
            raise ConfigError(f"There are several files to write, and {output} holds one. {advice}")
        _write(output, task.file(answer, frame))
        return
    names = _Names(inputs)
    for file in filter(ImageFormat.claims, inputs):  # Images are checked before anything is written.
        _refuse_overwriting(output / f"{names.stem_of(str(file))}{task.SUFFIX}", task)
    for name, answer, frame in results:
        path = output / f"{names.new_stem(name)}{task.SUFFIX}"
        _refuse_overwriting(path, task)
        _write(path, task.file(answer, frame))


class _Names:
    """Names the output files by the inputs' paths below their common folder.

    The suffix of an input is dropped, unless two inputs differ only in that.
    """

    def __init__(self, files: Sequence[Path]) -> None:
        paths = set(map(_absolute, files))
        self._common_folder = Path(os.path.commonpath([path.parent for path in paths]))
        self._counts = Counter(_collision_key(path) for path in paths)
        #: The sample that has each stem. Some file systems ignore case.
        self._owners: dict[str, str] = {}

    def stem_of(self, name: str) -> str:
        """Return the path for the sample `name`, relative to the output folder and without a suffix."""
        row = None if Path(name).is_file() else _ROW_SUFFIX.search(name)
        path = _absolute(name[: row.start()] if row else name)
        # A format may call a sample anything, and no name may lead out of the output folder.
        is_below = path != self._common_folder and path.is_relative_to(self._common_folder)
        relative = path.relative_to(self._common_folder) if is_below else Path(path.name or "sample")
        if row:
            return f"{relative}-{row[1] or row[2]}"
        return str(relative if self._counts[_collision_key(path)] > 1 else relative.with_suffix(""))

    def new_stem(self, name: str) -> str:
        """Return `stem_of`, with a number after it if another sample has that stem already."""
        stem = self.stem_of(name)
        while self._owners.setdefault(stem.casefold(), name) != name:
            stem = f"{stem}-{len(self._owners)}"
        return stem


def _absolute(path: str | Path) -> Path:
    """Return the absolute path without following links, so that a file keeps the name that the user knows."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def _collision_key(path: Path) -> str:
    """Return a text that is equal for two paths if they differ only in their suffix or case."""
    return str(path.parent / path.stem).casefold()


def _refuse_overwriting(path: Path, task: Task) -> None:
    """Refuse to overwrite a file that is not an earlier answer."""
    if os.path.lexists(path) and not task.has_written(path):
        raise ConfigError(
            f"--output would overwrite {path}, which predict has not written. Give it another name."
        )


def _write(path: Path, content: bytes) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(content)


def _escape_formula(cell: Cell) -> Cell:
    """Put an apostrophe before text that a spreadsheet would take for a formula."""
    is_formula = isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell
