"""Tables whose rows name picture files."""

from __future__ import annotations

import os
from pathlib import Path

from veles_lite.error import LoaderError
from veles_lite.loader._findings import quoted
from veles_lite.loader.formats.files import visible
from veles_lite.loader.formats.tables.table import Table

_PATHS_TRIED = 20


def folder_of_pictures(table: Table, name: str) -> Path | None:
    """Where a column's paths start from: the table's folder, the working one, or one inside the former."""
    home = Path(table.who).parent if table.delimiter else Path()
    paths = _paths(table, name)
    some = paths[:: len(paths) // _PATHS_TRIED + 1]
    stem = Path(table.who).name.partition(".")[0].casefold()
    inner = [Path(entry.path) for entry in visible(home) if entry.is_dir()]
    inner.sort(
        key=lambda folder: stem not in folder.name.casefold()
    )  # test/ for test.csv, with the same names.
    hits = {folder: sum(os.path.isfile(folder / path) for path in some) for folder in (home, Path(), *inner)}  # noqa: PTH113
    return max(hits, key=hits.__getitem__) if any(hits.values()) else None


def picture_files(table: Table, name: str, may_lack: bool = False) -> list[str]:
    table.require(name)
    folder, paths = folder_of_pictures(table, name) or Path(table.who).parent, _paths(table, name)
    files = [os.path.join(folder, path) for path in paths]  # noqa: PTH118
    for index, file in enumerate(() if may_lack else files):
        if not os.path.isfile(file):  # noqa: PTH113
            raise LoaderError(
                f"{table.where(index, name)}: there is no picture {quoted(paths[index])} in {folder}."
            )
    return files


def _paths(table: Table, name: str) -> list[str]:
    return [text.replace("\\", "/") for text in table.texts(name)]
