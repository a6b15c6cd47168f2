"""Reads Weka's ARFF files, whose header declares the name and the type of each column."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from veles_lite.error import LoaderError
from veles_lite.loader.formats.files import File, Upload
from veles_lite.loader.formats.tables import delimited
from veles_lite.loader.formats.tables.cells import WHITESPACE, normalise_text
from veles_lite.loader.formats.tables.parsing import Request, read_lines, require_within_limit
from veles_lite.loader.formats.tables.sheet import Row
from veles_lite.loader.formats.tables.table import Table, refuse_duplicate_names
from veles_lite.loader.formats.tables.text_column import TextColumn
from veles_lite.support.text import counted, quoted

_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_ATTRIBUTE = re.compile(rf"@attribute\s+({_QUOTED}|[^\s{{]++)\s*+(.+)", re.IGNORECASE)
#: Matches one value up to the next comma or tab. In a sparse row, the column's index comes before it.
_VALUE = re.compile(rf" *+((?:\d++ ++)?(?:{_QUOTED})|[^,\t]*+) *+(?:,\t*|\t+|$)")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}


class Attribute(NamedTuple):
    """A column as the header declares it."""

    name: str
    #: "nominal", or the declared type in lower case.
    kind: str
    categories: list[str] | None = None


def read(file: File, request: Request) -> Table:
    """Read an ARFF file without relations as a table."""
    lines = read_lines(file, request)
    attributes, row_iterator = parse(lines, file)
    if relations := [quoted(each.name) for each in attributes if each.kind == "relational"]:
        raise LoaderError(f"{file} is not a table: each cell of {relations[0]} holds several series.")
    names = [normalise_text(each.name) for each in attributes]
    refuse_duplicate_names(names, file)
    if not (rows := list(row_iterator)):
        raise LoaderError(f"{file} has no rows below its line @data.")
    request.findings.add_fact(f"{file.name} declares {counted(len(names), 'column')}.")
    columns = zip(names, zip(*(cells for _, cells in rows), strict=True), strict=True)
    return Table(
        str(file),
        {name: TextColumn.of(cells) for name, cells in columns},
        np.array([number for number, _ in rows]),
        has_header=True,
        categorical=frozenset(name for name, each in zip(names, attributes, strict=True) if each.categories),
    )


def working_bytes(upload: Upload) -> int:
    """Estimate the memory for reading `upload`. A sparse row expands to a cell for every column."""
    columns = upload.content.lower().count(b"@attribute")
    return delimited.working_bytes(upload) + 32 * columns * upload.content.count(b"{")


def parse(lines: list[str], file: File) -> tuple[list[Attribute], Iterator[Row]]:
    """Return the top-level attributes, and an iterator over the rows. Missing values become empty cells."""
    stripped = ((n, line.strip(WHITESPACE)) for n, line in enumerate(lines, 1))
    # A line may also be blank by white space that cells keep, such as a form feed.
    rows = ((n, text) for n, text in stripped if text.strip() and text[0] != "%")
    # The attributes within a relational one are nested, up to its line @end. `depth` counts the nesting.
    attributes, depth = list[Attribute](), 0
    for number, text in rows:
        key = text.split()[0].lower()
        if key == "@data" and attributes:
            require_within_limit(len(attributes) * len(lines), file)
            return attributes, ((n, _cells(row, attributes, f"{file}, row {n}")) for n, row in rows)
        if match := _ATTRIBUTE.fullmatch(text):
            attribute = _attribute(_unquoted(match[1]), match[2])
            if not depth:
                attributes.append(attribute)
            if attribute.kind == "relational":
                depth += 1
        elif key == "@end":
            depth -= 1
        elif key != "@relation":
            raise LoaderError(
                f"{file}, row {number}: {quoted(text)} has no place in the header of an ARFF file."
            )
    raise LoaderError(f"{file} has no line @data. Is it cut short?")


def _attribute(name: str, declared: str) -> Attribute:
    """Parse the type that an ``@attribute`` line declares."""
    if declared.startswith("{"):
        return Attribute(name, "nominal", list(map(_unquoted, _values(declared[1:].rpartition("}")[0]))))
    return Attribute(name, declared.split()[0].lower())


def _cells(text: str, attributes: list[Attribute], where: str) -> list[str]:
    """Split a dense or sparse row into a cell for each attribute."""
    if not text.startswith("{"):
        if len(cells := _values(text)) != len(attributes):
            raise LoaderError(f"{where}: {counted(len(cells), 'cell')}, in a table of {len(attributes)}.")
        return ["" if cell == "?" else _unquoted(cell) for cell in cells]
    # What a sparse row does not list is 0, or the first category.
    cells = [each.categories[0] if each.categories else "0" for each in attributes]
    for item in filter(None, _values(text[1:].removesuffix("}"))):
        index, _, cell = item.partition(" ")
        if not (index.isdecimal() and len(index) < 10 and int(index) < len(cells) and text.endswith("}")):
            raise LoaderError(f"{where}: {quoted(item)} is not a column's index and its value.")
        cells[int(index)] = "" if cell.strip() == "?" else _unquoted(cell.strip())
    return cells


def _values(text: str) -> list[str]:
    """Split a row at its commas and tabs, except within quotes."""
    if not any(mark in text for mark in "'\"\t"):
        return [value.strip() for value in text.split(",")]
    return [match[1].strip() for match in _VALUE.finditer(text) if match[0] or text.endswith(",")]


def _unquoted(value: str) -> str:
    """Remove the quotes around a value, and resolve its escapes."""
    if len(value) < 2 or value[0] not in "'\"" or value[0] != value[-1]:
        return value
    return re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[1]), value[1:-1])
