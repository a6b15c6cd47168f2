"""Predictions as people and programs take them: rows of a table, and .csv, .json or .npy files."""

from __future__ import annotations

import csv
import dataclasses
import functools
import io
import itertools
import json
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from veles_lite._support.files import replacing
from veles_lite.loader import Preprocessing
from veles_lite.loader._findings import listed
from veles_lite.loader._readout import likeliest
from veles_lite.loader.pipeline.normalization import would_blur

SUFFIXES = (".csv", ".json", ".npy")
_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"-\d+(\.\d+)?", re.ASCII)


def without_overflows(outputs: np.ndarray, name_of: Callable[[int], str]) -> np.ndarray:
    """`outputs`, with NaN all along a row that overflowed."""
    if not np.isfinite(outputs).all():
        lost = np.flatnonzero(~np.isfinite(outputs).reshape(len(outputs), -1).all(1))
        outputs[lost] = np.nan
        names = listed([name_of(index) for index in lost.tolist()])
        logging.getLogger("veles_lite").warning(
            "No answer for %s: the net overflows on values so large.", names
        )
    return outputs


def in_target_units(outputs: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
    """In a type that holds them."""
    if (scale := preprocessing.target_normalizer) is None:
        return preprocessing.restore_targets(outputs)
    dtype = np.float64 if would_blur(scale.mean, scale.std, outputs.dtype) else outputs.dtype
    return preprocessing.restore_targets(outputs).astype(dtype, copy=False)


def classes_of(answers: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
    """A class number for each sample, or a truth value for each tag."""
    if preprocessing.targets == "tags" and answers[:1].size > 1:
        return answers >= preprocessing.threshold
    return likeliest(answers.reshape(len(answers), -1), preprocessing.threshold)


def results_of(names: list[str], answers: np.ndarray, preprocessing: Preprocessing) -> Results:
    """In the form that suits the net's task."""
    classes, count = _distinct(preprocessing.class_names or []), answers[0].size
    if preprocessing.targets == "masks":
        return _MaskResults(names, answers, classes)
    if preprocessing.targets == "tags" and len(classes) == count:
        return _TagResults(names, answers, classes, classes_of(answers, preprocessing))
    if len(classes) == max(2, count):
        return _ClassResults(names, answers, classes, classes_of(answers, preprocessing))
    columns = preprocessing.reader.value_names
    return Results(names, answers, columns if len(columns) == count > 1 else [])


@dataclasses.dataclass(frozen=True)
class Results:
    """Plain numbers. Subclasses are for classes."""

    names: list[str]
    outputs: np.ndarray
    #: What the outputs stand for, if that is known.
    titles: list[str]
    decisions: Any = None
    #: What a single value is called.
    noun: str = "output"
    #: The format of a number on a terminal.
    spec = ".6g"

    @functools.cached_property
    def heading(self) -> list[str]:
        count = self.outputs[0].size
        numbered = [self.noun] if count == 1 else (f"{self.noun}_{index}" for index in range(count))
        return ["input", *(self.titles or numbered)]

    def rows(self) -> Iterator[list[Any]]:
        for index, name in enumerate(self.names):
            is_lost = np.isnan(self.outputs[index]).any()
            yield [name, *([None] * (len(self.heading) - 1) if is_lost else self._cells(index))]

    def records(self) -> Iterator[dict[str, Any]]:
        """As JSON holds them."""
        for index, row in enumerate(self.rows()):
            yield {"input": row[0], **self._record(index, row[1:])}

    def write(self, path: Path) -> None:
        """In the format that the suffix names."""
        with replacing(path) as temporary, temporary.open("wb") as file:
            if (suffix := path.suffix.lower()) == ".npy":
                np.save(file, self.outputs)
            else:
                text = self._as_csv() if suffix == ".csv" else self._as_json()
                # Without a byte order mark, spreadsheets take other letters than ASCII's for a local code.
                file.write(text.encode("utf-8" if text.isascii() else "utf-8-sig", "backslashreplace"))

    def _cells(self, index: int) -> list[Any]:
        return list(map(_shortest, self.outputs[index].reshape(-1)))

    def _record(self, index: int, cells: list[Any]) -> dict[str, Any]:
        values = _plain(self.outputs[index])
        return {"output" if self.noun == "output" else f"{self.noun}s": values} | (
            {"values": dict(zip(self.titles, values, strict=True))} if self.titles else {}
        )

    def _as_csv(self) -> str:
        text = io.StringIO()
        writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerows(map(_inert, row) for row in (self.heading, *self.rows()))
        return text.getvalue()

    def _as_json(self) -> str:
        return "[\n" + ",\n".join(map(json.dumps, self.records())) + "\n]\n"


class _ClassResults(Results):
    spec = ".4f"

    @functools.cached_property
    def heading(self) -> list[str]:
        return ["input", "class", "probability"]

    def _chances(self, index: int) -> np.ndarray:
        chances = self.outputs[index].reshape(-1)
        return chances if len(chances) > 1 else np.append(1 - chances, chances)

    def _cells(self, index: int) -> list[Any]:
        return [self.titles[self.decisions[index]], _shortest(self._chances(index)[self.decisions[index]])]

    def _record(self, index: int, cells: list[Any]) -> dict[str, Any]:
        chances = dict(zip(self.titles, _plain(self._chances(index)), strict=True))
        return {"class": cells[0], "probability": chances.get(cells[0]), "probabilities": chances}


class _TagResults(Results):
    spec = ".4f"

    @functools.cached_property
    def heading(self) -> list[str]:
        return ["input", "tags", *self.titles]

    def _tags(self, index: int) -> list[str]:
        return list(itertools.compress(self.titles, self.decisions[index].reshape(-1)))

    def _cells(self, index: int) -> list[Any]:
        return ["; ".join(self._tags(index)), *super()._cells(index)]

    def _record(self, index: int, cells: list[Any]) -> dict[str, Any]:
        chances = dict(zip(self.titles, _plain(self.outputs[index].reshape(-1)), strict=True))
        return {"tags": self._tags(index), "probabilities": chances}


class _MaskResults(Results):
    """Each class's share of the pixels."""

    spec = ".1%"

    def _cells(self, index: int) -> list[Any]:
        classes = self.outputs[index].argmax(-1).reshape(-1)
        return (np.bincount(classes, minlength=len(self.titles)) / len(classes)).tolist()

    def _record(self, index: int, cells: list[Any]) -> dict[str, Any]:
        return {"shares": dict(zip(self.titles, cells, strict=True))}


def _distinct(names: list[str]) -> list[str]:
    """Classes that share a name, as ImageNet's two cranes do, get their numbers after it."""
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} ({number})" for number, name in enumerate(names)]


def _plain(values: np.ndarray) -> Any:
    """JSON has no NaN, so those become null."""
    return values.tolist() if np.isfinite(values).all() else np.ma.masked_invalid(values).tolist()


def _shortest(value: np.floating) -> float:
    """`value` with no more digits than its type holds."""
    return float(str(value))


def _inert(cell: Any) -> Any:
    """Text that a spreadsheet would compute gets an apostrophe before it."""
    is_formula = isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell
