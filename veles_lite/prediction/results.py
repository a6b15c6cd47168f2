"""Predictions as people and programs take them: rows of a table, and .csv, .json or .npy files.

All are written piece by piece, as the answers come.
"""

from __future__ import annotations

import codecs
import csv
import dataclasses
import io
import itertools
import json
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from veles_lite.prediction.pieces import Answers
from veles_lite.support.files import replacing
from veles_lite.tasks import Frame, Task
from veles_lite.tasks.base import Cell, plain

SUFFIXES = (".csv", ".json", ".npy")
_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"-\d+(\.\d+)?", re.ASCII)


class Features(Task):
    """A layer's output in place of answers. It has no ``NAME``, since nothing is trained for it."""

    NOUN = "feature"

    def record(self, answer: np.ndarray, frame: Frame | None) -> dict[str, Any]:
        return {"features": plain(answer)}


def _no_frames(answers: Answers) -> Sequence[Frame | None]:
    return [None] * len(answers.values)


@dataclasses.dataclass
class Results:
    """The answers of `pieces` as `task` puts them. They can be gone through once."""

    task: Task
    pieces: Iterable[Answers]
    frames_of: Callable[[Answers], Sequence[Frame | None]] = _no_frames
    #: How many samples have been gone through.
    count: int = 0

    def __iter__(self) -> Iterator[tuple[str, np.ndarray, Frame | None]]:
        return itertools.chain.from_iterable(map(self._one_by_one, self.pieces))

    def heading(self) -> list[str]:
        return ["input", *self.task.columns()]

    def rows(self) -> Iterator[list[Cell]]:
        """A sample on which the net has overflowed gets one row of empty cells."""
        empty: list[Cell] = [None] * len(self.task.columns())
        for name, answer, frame in self:
            for cells in [empty] if np.isnan(answer).any() else self.task.rows(answer, frame):
                yield [name, *cells]

    def records(self) -> Iterator[dict[str, Any]]:
        """As JSON holds them."""
        return ({"input": name, **self.task.record(answer, frame)} for name, answer, frame in self)

    def write(self, path: Path) -> None:
        """In the format that the suffix names. An earlier file stays until the new one is whole."""
        write = {".csv": self._write_csv, ".json": self._write_json, ".npy": self._write_npy}
        with replacing(path) as temporary:
            write[path.suffix.lower()](temporary)

    def _one_by_one(self, answers: Answers) -> Iterator[tuple[str, np.ndarray, Frame | None]]:
        """Each answer is a copy, since a view would keep its piece alive while the next is computed."""
        self.count += len(answers.values)
        yield from zip(answers.names, map(np.copy, answers.values), self.frames_of(answers), strict=True)

    def _write_csv(self, path: Path) -> None:
        heading: list[Cell] = [*self.heading()]
        is_ascii = True
        with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
            for row in itertools.chain([heading], self.rows()):
                is_ascii = is_ascii and all(cell.isascii() for cell in row if isinstance(cell, str))
                writer.writerow(map(_inert, row))
        if not is_ascii:  # Without a byte order mark, spreadsheets take other letters for a local code.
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
        """NumPy leaves room in its header for any number of rows, so that can be written anew."""
        with path.open("wb") as file:
            for answers in self.pieces:
                self.count += len(answers.values)
                header = np.lib.format.header_data_from_array_1_0(
                    values := np.ascontiguousarray(answers.values)
                )
                file.seek(0)
                np.lib.format.write_array_header_1_0(
                    file, header | {"shape": (self.count, *values.shape[1:])}
                )
                file.seek(0, io.SEEK_END)
                file.write(values.data)


def _inert(cell: Any) -> Any:
    """Text that a spreadsheet would compute gets an apostrophe before it."""
    is_formula = isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell
