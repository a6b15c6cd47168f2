"""The readers of data sets, and how a path chooses among them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from veles_lite._support.spelling import nearest_hint
from veles_lite.error import ConfigError, LoaderError
from veles_lite.loader._sources import arrays, binary, images, packs, tables
from veles_lite.loader._sources.dataset import Dataset, by_part, visible
from veles_lite.loader._sources.options import KIND_OF, Options


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn a missing path, and what the operating system refuses, into errors that name the file."""
    try:
        if not path.exists():
            neighbours = [entry.name for entry in visible(path.parent)] if path.parent.is_dir() else []
            hint = nearest_hint(path.name, neighbours)
            raise LoaderError(f"There is no file or folder {path}." + f" {hint}" * hint.startswith("Did"))
        yield
    except OSError as error:
        raise LoaderError(f"{error.filename or path} cannot be used: {error.strerror or error}.") from None


def open_dataset(
    path: str | os.PathLike[str] | None, options: Options, targets: str | None = None
) -> Dataset:
    """The data set at `path`. Images are listed, but not decoded yet."""
    if not path:
        raise ConfigError("There is no data to load: give --data PATH, or data_path in loader_config.")
    path = Path(path).expanduser()
    with reading(path):
        dataset = (_open_folder if path.is_dir() else _open_file)(path, options, targets)
    for name, kind in KIND_OF.items():
        value, used = getattr(options, name), dataset.reader.get(name)
        is_frozen = dataset.samples.prefers_streaming and kind == "images" and used is not None
        differs = used != (list(value) if isinstance(value, tuple) else value)
        if value and (kind != dataset.reader["kind"] or (is_frozen and differs)):
            dataset.notes.append(f"{name}={value!r} has no effect on {path}.")
    return dataset


def _open_file(path: Path, options: Options, targets: str | None) -> Dataset:
    name = path.name.lower()
    if name.endswith(".npz"):
        return arrays.from_arrays(arrays.read_npz(path), str(path), options.layout)
    if name.endswith(tables.TABLE_SUFFIXES):
        return tables.table_dataset({"train": path}, str(path), options, targets)
    if _is_member(path.name):
        return _open_folder(path.parent, options, targets)
    if name.endswith(".npy"):
        return arrays.from_arrays({"x_train": arrays.map_npy(path)}, str(path), options.layout)
    if name.endswith((".xlsx", ".xls", ".ods", ".numbers")):
        raise LoaderError(f"{path} is a workbook. Save its sheet as CSV.")
    if name.endswith((".zip", ".tar", ".tgz", ".tar.gz")):
        raise LoaderError(f"{path} is an archive. Unpack it, and give the folder.")
    raise LoaderError(
        f"{path} is in no known format. Data is a folder of images, a .csv or .tsv table, an .npz, "
        "or a folder of .npy, IDX or CIFAR-10 files. Pickles are never read."
    )


def _npy_name(name: str) -> str | None:
    standard = arrays.standard_name(name.removesuffix(".npy"))
    return standard if name.endswith(".npy") and standard in arrays.NAMES else None


def _is_member(name: str) -> bool:
    """Whether a file is one of several that make up the data set of their folder."""
    return name == packs.MANIFEST or any(
        (_npy_name(name), binary.IDX_NAME.search(name), binary.CIFAR_NAME.match(name))
    )


def _open_folder(folder: Path, options: Options, targets: str | None) -> Dataset:
    entries = visible(folder)
    files = [Path(entry.path) for entry in entries if not entry.is_dir()]
    if folder / packs.MANIFEST in files:
        return packs.pack_dataset(folder)
    if any(binary.IDX_NAME.search(file.name) for file in files):
        return binary.idx_dataset(folder, files)
    if any(binary.CIFAR_NAME.match(file.name) for file in files):
        return binary.cifar_dataset(folder, files)
    if any(file.name == "data_batch_1" for file in files):
        raise LoaderError(f"{folder} is CIFAR-10 in pickles, which are never read. Get its binary version.")
    if mapped := {name: arrays.map_npy(file) for file in files if (name := _npy_name(file.name))}:
        return arrays.from_arrays(mapped, str(folder), options.layout)
    if not any(images.find_images(folder)):
        sheets = {
            file: file.name.partition(".")[0]
            for file in files
            if file.name.lower().endswith(tables.TABLE_SUFFIXES)
        }
        if "train" in (parts := by_part(sheets)):
            return tables.table_dataset(parts, str(folder), options, targets)
        if sheets and len(files) == len(entries):
            raise LoaderError(
                f"{folder} has no train.csv. Give the table itself, such as {next(iter(sheets))}."
            )
    inner = [Path(entry.path) for entry in entries if entry.is_dir()]
    if len(inner) == 1 and not inner[0].is_symlink():  # Unpacking an archive leaves such a wrapper.
        has_images = any(images.is_image(entry.name) for entry in (*entries, *visible(inner[0])))
        if not has_images:
            return _open_folder(inner[0], options, targets)
    return images.image_dataset(folder, options)
