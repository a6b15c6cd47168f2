"""The format ``"idx"``: the files in which MNIST comes."""

from __future__ import annotations

import gzip
import re
import struct
import zlib
from pathlib import Path

import numpy as np

from veles_lite.error import LoaderError
from veles_lite.loader.formats.arrays import dataset_of_arrays
from veles_lite.loader.formats.base import Format
from veles_lite.loader.formats.dataset import Dataset
from veles_lite.loader.formats.npy import map_file, read_stream
from veles_lite.loader.formats.source import Source

_FILE_NAME = re.compile(r"(train|t10k|test|valid)[a-z]*[-_.](images|labels)[-_.]idx\d[-_.]\w+(\.gz)?$", re.I)
#: The dtype for each type code in an IDX header.
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


class IdxFormat(Format):
    """Opens a folder of IDX files. The reader that it returns is an `ArrayFormat`."""

    NAME, TITLE, PRIORITY = "idx", "IDX files", -2
    IS_FOLDER = True

    @classmethod
    def recognises(cls, source: Source) -> bool:
        return any(
            _FILE_NAME.search(file.name)
            for file in (source.top_files() if source.is_folder else source.files)
        )

    @classmethod
    def open(cls, source: Source) -> Dataset:
        files = source.take(file for file in source.top_files() if _FILE_NAME.search(file.name))
        arrays, label_file_name = _read_sets(source.folder, files)
        dataset = dataset_of_arrays(arrays, str(source.folder), source)
        dataset.answer_source = label_file_name
        return dataset


def read_idx(path: Path) -> np.ndarray:
    """Read one IDX file. Its content tells whether it is gzipped, since browsers unzip without renaming."""
    try:
        with path.open("rb") as file:
            is_gzipped = file.peek(2)[:2] == b"\x1f\x8b"
            stream = gzip.GzipFile(fileobj=file) if is_gzipped else file
            zeros, code, axes = struct.unpack(">HBB", stream.read(4))
            if zeros or code not in _IDX_TYPES or not 1 <= axes <= 4:
                raise LoaderError(f"{path} is not an IDX file: it does not begin like one.")
            shape, dtype = struct.unpack(f">{axes}I", stream.read(4 * axes)), np.dtype(_IDX_TYPES[code])
            if is_gzipped:
                return read_stream(stream, shape, dtype, path.stat().st_size, path)
            return map_file(path, shape, dtype, file.tell())
    except (EOFError, struct.error):
        raise LoaderError(f"{path} is cut short. Fetch it again.") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise LoaderError(f"{path} is damaged: {error}. Fetch it again.") from None


def _read_sets(folder: Path, files: list[Path]) -> tuple[dict[str, np.ndarray], str]:
    """Return ``x_train``, ``y_train`` and so on, and the name of the file with the training labels."""
    found: dict[tuple[str, str], Path] = {}
    for path in sorted(files):  # An unpacked file sorts before its archive, and wins.
        if match := _FILE_NAME.search(path.name):
            key = match[1].lower().replace("t10k", "test"), match[2].lower()
            first = found.setdefault(key, path)
            # EMNIST, for example, has several data sets in one folder, which differ in a prefix.
            if not first.name.startswith(path.name[: match.start() + 1]):
                raise LoaderError(f"{folder} holds several data sets: {first.name} and {path.name}.")
    arrays = {}
    for part in sorted({"train", *(part for part, _ in found)}):
        for kind in ("images", "labels"):
            if (part, kind) not in found:
                name = f"{part.replace('test', 't10k')}-{kind}-idx{3 if kind == 'images' else 1}-ubyte"
                raise LoaderError(f"{folder} lacks the file {name} (or {name}.gz).")
        images, labels = found[part, "images"], found[part, "labels"]
        x, y = arrays[f"x_{part}"], arrays[f"y_{part}"] = read_idx(images), read_idx(labels)
        if len(x) != len(y):
            raise LoaderError(f"{images} has {len(x):,} images, but {labels.name} has {len(y):,} labels.")
    return arrays, found["train", "labels"].name
