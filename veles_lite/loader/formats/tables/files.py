"""Which reader takes a table file, and which of a folder's files are the parts of a data set."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from veles_lite.loader._findings import counted, listed
from veles_lite.loader.formats.files import File, Upload
from veles_lite.loader.formats.set_names import by_part, purposes
from veles_lite.loader.formats.source import Source
from veles_lite.loader.formats.tables import delimited
from veles_lite.loader.formats.tables.table import Table
from veles_lite.loader.formats.tables.text import Request

TEXT_SUFFIXES = tuple(f".{name}{gz}" for name in ("csv", "tsv", "tab", "txt", "data") for gz in ("", ".gz"))
SUFFIXES = TEXT_SUFFIXES
#: The time-series archives give a data set in several forms. The first of them says the most.
_ARCHIVE_FORMS = ("ts", "arff", "tsv", "txt")
_ARCHIVED = re.compile(rf"(?P<name>.+)_(TRAIN|TEST)\.({'|'.join(_ARCHIVE_FORMS)})")


def read_table(file: File, request: Request) -> Table:
    table = delimited.read(file, request)
    table.file = file
    return table


def working_bytes(upload: Upload) -> int:
    return delimited.working_bytes(upload)


def is_archived(file: File | None) -> bool:
    """Whether a file is named as those of the time-series archives are."""
    return file is not None and bool(_ARCHIVED.fullmatch(file.name))


def parts_in(source: Source, suffixes: Sequence[str]) -> dict[str, Path]:
    """A folder's file for "train", and any for "valid" and "test", of those that end so; or nothing."""
    names = [file.name for file in source.beside() if file.name.lower().endswith(tuple(suffixes))]
    problems = [match["name"] for name in names if (match := _ARCHIVED.fullmatch(name))]
    if problems:
        own = [name for name in names if name.rpartition("_")[0] == min(problems, key=len)]
        forms = ([name for name in own if name.endswith(f".{form}")] for form in _ARCHIVE_FORMS)
        choices = [by_part(each, source.path, has_suffix=True) for each in forms]
        parts = max(choices, key=lambda each: ("train" in each, len(each)))
    else:
        parts = by_part(names, source.path, has_suffix=True)
    return {part: source.path / name for part, name in parts.items()} if "train" in parts else {}


def take_parts(source: Source, parts: dict[str, Path]) -> None:
    """Account for the files of the parts, and for what the time-series archives put beside them."""
    source.take(parts.values())
    if not source.is_folder:
        return
    source.findings.say(f"Tables: {purposes({part: path.name for part, path in parts.items()})}.")
    if match := _ARCHIVED.fullmatch(parts["train"].name):
        forms = rf"(_eq|_nmv|Dimension\d+)*_(TRAIN|TEST)\.({'|'.join(_ARCHIVE_FORMS)})"
        kin = re.compile(rf"{re.escape(match['name'])}({forms}|\.(txt|md|pdf|png|jpg))")
        others = [file for file in source.beside() if kin.fullmatch(file.name) and file not in parts.values()]
        if names := [file.name for file in source.take(others)]:
            source.findings.say(
                f"Passed over, being other forms of that data or its description: "
                f"{counted(len(names), 'file')} ({listed(names)})."
            )
