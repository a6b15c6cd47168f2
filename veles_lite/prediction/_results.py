"""Predictions as people and programs take them: rows of a table, and .csv, .json or .npy files."""

from __future__ import annotations

import csv
import dataclasses
import functools
import io
import json
import logging
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from veles_lite._support.files import replacing
from veles_lite.loader import Preprocessing
from veles_lite.loader._findings import listed
from veles_lite.loader._normalization import would_blur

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
        return outputs
    dtype = np.float64 if would_blur(scale.mean, scale.std, outputs.dtype) else outputs.dtype
    return preprocessing.restore_targets(outputs).astype(dtype, copy=False)


@dataclasses.dataclass(frozen=True)
class Results:
    names: list[str]
    outputs: np.ndarray
    class_names: list[str] | None
    #: What a single value is called.
    noun: str = "output"

    @functools.cached_property
    def heading(self) -> list[str]:
        if self._classes:
            return ["input", "class", "probability"]
        count = self.outputs[0].size
        return ["input", *([self.noun] if count == 1 else (f"{self.noun}_{index}" for index in range(count)))]

    def rows(self) -> Iterator[list[Any]]:
        for name, output in zip(self.names, self.outputs, strict=True):
            values = output.reshape(-1)
            if np.isnan(values).any():
                yield [name, *[None] * (len(self.heading) - 1)]
            elif self._classes:
                yield [name, self._classes[values.argmax()], _shortest(values.max())]
            else:
                yield [name, *map(_shortest, values)]

    def write(self, path: Path) -> None:
        """In the format that the suffix names."""
        with replacing(path) as temporary, temporary.open("wb") as file:
            if (suffix := path.suffix.lower()) == ".npy":
                np.save(file, self.outputs)
            else:
                text = self._as_csv() if suffix == ".csv" else self._as_json()
                # Without a byte order mark, spreadsheets take other letters than ASCII's for a local code.
                file.write(text.encode("utf-8" if text.isascii() else "utf-8-sig", "backslashreplace"))

    @property
    def _classes(self) -> list[str]:
        names = self.class_names or []
        return names if len(names) == self.outputs[0].size else []

    def _as_csv(self) -> str:
        text = io.StringIO()
        writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerows(map(_inert, row) for row in (self.heading, *self.rows()))
        return text.getvalue()

    def _as_json(self) -> str:
        records = []
        for row, output in zip(self.rows(), self.outputs, strict=True):
            values = np.ma.masked_invalid(output).tolist()  # JSON has no NaN, so those become null.
            if classes := self._classes:
                chances = dict(zip(classes, np.ravel(values).tolist(), strict=True))
                record = {"class": row[1], "probability": chances.get(row[1]), "probabilities": chances}
            else:
                record = {"output" if self.noun == "output" else f"{self.noun}s": values}
            records.append(json.dumps({"input": row[0], **record}))
        return "[\n" + ",\n".join(records) + "\n]\n"


def _shortest(value: np.floating) -> float:
    """`value` with no more digits than its type holds."""
    return float(str(value))


def _inert(cell: Any) -> Any:
    """Text that a spreadsheet would compute gets an apostrophe before it."""
    is_formula = isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell
