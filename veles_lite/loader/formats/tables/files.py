"""Finds the files of a table data set and the images that it lists, and picks each table's parser."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from veles_lite.error import LoaderError
from veles_lite.loader.findings import Findings
from veles_lite.loader.formats.files import File, Upload, visible_entries
from veles_lite.loader.formats.set_names import by_part, describe_parts
from veles_lite.loader.formats.source import Source
from veles_lite.loader.formats.tables import arff, delimited, parquet, workbook
from veles_lite.loader.formats.tables.options import TableOptions
from veles_lite.loader.formats.tables.parsing import Request, first_bytes
from veles_lite.loader.formats.tables.table import Table
from veles_lite.support.text import counted, listed, quoted

TEXT_SUFFIXES = tuple(f".{name}{gz}" for name in ("csv", "tsv", "tab", "txt", "data") for gz in ("", ".gz"))
#: The last three cannot be read. They are listed so that the error can say how to convert them.
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".xlsb", ".ods")
SUFFIXES = (*TEXT_SUFFIXES, ".arff", ".parquet", *_WORKBOOK_SUFFIXES)
#: The first bytes of a Parquet file and of a workbook, which is a zip archive.
_PARQUET, _WORKBOOK = b"PAR1", b"PK\3\4"
MAGIC = _PARQUET, _WORKBOOK
_SERIES = re.compile(rb"(?im)^[ \t]*@(problemname\s|(class|target)label\s|attribute\s.{1,200}\srelational\b)")
_ARFF = re.compile(rb"(?im)^@attribute\s")
#: The UCR and UEA time-series archives ship each data set in these forms. The first is the most informative.
_ARCHIVE_FORMS = ("ts", "arff", "tsv", "txt")
_ARCHIVE_NAME = re.compile(rf"(?P<name>.+)_(?P<part>TRAIN|TEST)\.(?P<form>(?i:{'|'.join(_ARCHIVE_FORMS)}))")
#: The folder of a table's images is found by trying about this many of its paths.
_PATHS_TRIED = 20


class _Parser(Protocol):
    """The functions of a module that parses one kind of table file."""

    def read(self, file: File, request: Request) -> Table: ...

    def working_bytes(self, upload: Upload) -> int: ...


class SetFile(NamedTuple):
    """The file of the training, validation or test set, and its sheet if the file is a workbook."""

    file: Path
    sheet: str | None = None


def read_table(file: File, request: Request) -> Table:
    """Parse a table file of any kind."""
    table = _parser_for(file).read(file, request)
    table.file = file
    return table


def working_bytes(upload: Upload) -> int:
    """Estimate the memory for parsing an uploaded table of any kind."""
    return _parser_for(upload).working_bytes(upload)


def _parser_for(file: File) -> _Parser:
    """Return the module that parses `file`. Its first bytes count too, since an upload may have no name."""
    name, opening = file.name.lower(), first_bytes(file)
    if opening.startswith(_PARQUET) or name.endswith(".parquet"):
        return parquet
    if opening.startswith(_WORKBOOK) or name.endswith(_WORKBOOK_SUFFIXES):
        return workbook
    return arff if name.endswith(".arff") or _ARFF.search(opening) else delimited


def set_files(files: Mapping[str, Path], options: TableOptions, findings: Findings) -> dict[str, SetFile]:
    """Return the `SetFile` of each set. In a single workbook, sheets named train, test and so on are sets."""
    train = files["train"]
    is_lone = len(files) == 1 and options.sheet is None and _parser_for(train) is workbook
    if not (sheets := workbook.parts_in(train) if is_lone else {}):
        return {part: SetFile(file, options.sheet) for part, file in files.items()}
    findings.add_fact(f"Sheets: {describe_parts({part: quoted(name) for part, name in sheets.items()})}.")
    return {part: SetFile(train, name) for part, name in sheets.items()}


def holds_series(file: File) -> bool:
    """Return whether `file` is a .ts file, or an ARFF file with a relation in each row."""
    if isinstance(file, Upload) or file.name.lower().endswith(".arff"):
        return bool(_SERIES.search(first_bytes(file))) or file.name.lower().endswith(".ts")
    return file.name.lower().endswith(".ts")


def has_ucr_name(file: File | None) -> bool:
    """Return whether `file` is named as in the UCR and UEA archives, like ``GunPoint_TRAIN.tsv``."""
    return file is not None and bool(_ARCHIVE_NAME.fullmatch(file.name))


def find_set_files(source: Source, suffixes: Sequence[str]) -> dict[str, Path]:
    """Return a folder's files with these suffixes, by "train", "valid" and "test".

    The result is empty if there is no file for training.
    """
    names = [file.name for file in source.top_files() if file.name.lower().endswith(tuple(suffixes))]
    if archived := list(filter(None, map(_ARCHIVE_NAME.fullmatch, names))):
        # The archives add variants with longer names, such as one file for each channel.
        shortest = min((each["name"] for each in archived), key=len)
        own = [each for each in archived if each["name"] == shortest]
        choices = [
            {x["part"].lower(): x[0] for x in own if x["form"].lower() == form} for form in _ARCHIVE_FORMS
        ]
        parts = max(choices, key=lambda each: ("train" in each, len(each)))
    else:
        parts = by_part(names, source.path, has_suffix=True)
    return {part: source.path / name for part, name in parts.items()} if "train" in parts else {}


def mark_set_files_read(source: Source, parts: dict[str, Path]) -> None:
    """Mark the files of the sets as read, with the copies that a UCR or UEA folder has in other forms."""
    source.take(parts.values())
    if not source.is_folder:
        return
    source.findings.add_fact(f"Files: {describe_parts({part: path.name for part, path in parts.items()})}.")
    if match := _ARCHIVE_NAME.fullmatch(parts["train"].name):
        forms = rf"(_eq|_nmv|Dimension\d+)*_(TRAIN|TEST)\.({'|'.join(_ARCHIVE_FORMS)})"
        related = re.compile(rf"{re.escape(match['name'])}({forms}|\.(txt|md|pdf|png|jpg))")
        others = [
            file for file in source.top_files() if related.fullmatch(file.name) and file not in parts.values()
        ]
        if names := [file.name for file in source.take(others)]:
            source.findings.add_fact(
                f"Passed over, being other forms of that data or its description: "
                f"{counted(len(names), 'file')} ({listed(names)})."
            )


def folder_of_images(table: Table, name: str) -> Path | None:
    """Return the folder that a column's paths are relative to, or None if no image is found.

    It is the table's folder, the working directory, or a subfolder of the table's folder.
    """
    folder_of_table = _table_folder(table)
    paths = _paths(table, name)
    tried = paths[:: len(paths) // _PATHS_TRIED + 1]
    stem = table.file.name.partition(".")[0].casefold() if table.file else ""
    subfolders = [Path(entry.path) for entry in visible_entries(folder_of_table) if entry.is_dir()]
    # Images in test/ and train/ may have the same names, so test.csv looks in test/ first.
    subfolders.sort(key=lambda folder: stem not in folder.name.casefold())
    candidates = folder_of_table, Path(), *subfolders
    hits = {folder: sum(os.path.isfile(folder / path) for path in tried) for folder in candidates}  # noqa: PTH113
    return max(hits, key=hits.__getitem__) if any(hits.values()) else None


def image_files(table: Table, name: str, allow_missing: bool = False) -> list[str]:
    """Return the full path of each image in a column. A missing file is an error unless `allow_missing`."""
    table.require(name)
    folder, paths = folder_of_images(table, name) or _table_folder(table), _paths(table, name)
    files = [os.path.join(folder, path) for path in paths]  # noqa: PTH118
    if allow_missing:
        return files
    for index, file in enumerate(files):
        if not os.path.isfile(file):  # noqa: PTH113
            raise LoaderError(
                f"{table.where(index, name)}: there is no image {quoted(paths[index])} in {folder}."
            )
    return files


def _table_folder(table: Table) -> Path:
    """Return the folder of a table's file, or the working directory if it has no file."""
    return table.file.parent if isinstance(table.file, Path) else Path()


def _paths(table: Table, name: str) -> list[str]:
    """Return the paths in a column, with forward slashes."""
    return [text.replace("\\", "/") for text in table.texts(name)]
