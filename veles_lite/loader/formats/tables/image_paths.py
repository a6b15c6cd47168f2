"""Tables whose rows name image files."""

from __future__ import annotations

import os
from pathlib import Path

from veles_lite.error import LoaderError
from veles_lite.loader.formats.files import visible
from veles_lite.loader.formats.tables.table import Table
from veles_lite.support.text import quoted

#: The folder of a table's images is found by trying about this many of its paths.
_PATHS_TRIED = 20


def folder_of_images(table: Table, name: str) -> Path | None:
    """Return the folder that a column's paths are relative to, or None if no image is found.

    It is the table's folder, the working directory, or a subfolder of the table's folder.
    """
    home = _home(table)
    paths = _paths(table, name)
    some = paths[:: len(paths) // _PATHS_TRIED + 1]
    stem = table.file.name.partition(".")[0].casefold() if table.file else ""
    inner = [Path(entry.path) for entry in visible(home) if entry.is_dir()]
    # Images in test/ and train/ may have the same names, so test.csv looks in test/ first.
    inner.sort(key=lambda folder: stem not in folder.name.casefold())
    hits = {folder: sum(os.path.isfile(folder / path) for path in some) for folder in (home, Path(), *inner)}  # noqa: PTH113
    return max(hits, key=hits.__getitem__) if any(hits.values()) else None


def image_files(table: Table, name: str, may_lack: bool = False) -> list[str]:
    """Return the full path of each image in a column. A missing file is an error unless `may_lack`."""
    table.require(name)
    folder, paths = folder_of_images(table, name) or _home(table), _paths(table, name)
    files = [os.path.join(folder, path) for path in paths]  # noqa: PTH118
    for index, file in enumerate(() if may_lack else files):
        if not os.path.isfile(file):  # noqa: PTH113
            raise LoaderError(
                f"{table.where(index, name)}: there is no image {quoted(paths[index])} in {folder}."
            )
    return files


def _home(table: Table) -> Path:
    return table.file.parent if isinstance(table.file, Path) else Path()


def _paths(table: Table, name: str) -> list[str]:
    return [text.replace("\\", "/") for text in table.texts(name)]
