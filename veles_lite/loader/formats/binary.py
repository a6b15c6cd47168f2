"""The formats of the classic data sets: IDX, as MNIST has it, and CIFAR-10's binary batches."""

from __future__ import annotations

import gzip
import re
import struct
import zlib
from pathlib import Path

import numpy as np

from veles_lite.error import LoaderError
from veles_lite.loader.formats.arrays import map_file, read_stream
from veles_lite.loader.formats.dataset import ArraySamples, Dataset

IDX_NAME = re.compile(r"(train|t10k|test|valid)[a-z]*[-_.](images|labels)[-_.]idx\d[-_.]\w+(\.gz)?$", re.I)
CIFAR_NAME = re.compile(r"(data_batch_\d+|test_batch)\.bin$")
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_CIFAR_SHAPE = (3, 32, 32)
_CIFAR_RECORD = 1 + 3 * 32 * 32


def read_idx(path: Path) -> np.ndarray:
    """One IDX file. Its first bytes say whether it is gzipped, since browsers unpack without renaming."""
    try:
        with path.open("rb") as file:
            is_packed = file.peek(2)[:2] == b"\x1f\x8b"
            stream = gzip.GzipFile(fileobj=file) if is_packed else file
            zeros, code, axes = struct.unpack(">HBB", stream.read(4))
            if zeros or code not in _IDX_TYPES or not 1 <= axes <= 4:
                raise LoaderError(f"{path} is no IDX file: it does not begin like one.")
            shape, dtype = struct.unpack(f">{axes}I", stream.read(4 * axes)), np.dtype(_IDX_TYPES[code])
            if is_packed:
                return read_stream(stream, shape, dtype, path.stat().st_size, path)
            return map_file(path, shape, dtype, file.tell())
    except (EOFError, struct.error):
        raise LoaderError(f"{path} is cut short. Fetch it again.") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise LoaderError(f"{path} is damaged: {error}. Fetch it again.") from None


def idx_arrays(folder: Path, files: list[Path]) -> tuple[dict[str, np.ndarray], str]:
    """With the name of the file that has the training labels."""
    found: dict[tuple[str, str], Path] = {}
    for path in sorted(files):  # An unpacked file sorts before its archive, and wins.
        if match := IDX_NAME.search(path.name):
            key = match[1].lower().replace("t10k", "test"), match[2].lower()
            first = found.setdefault(key, path)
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


def cifar_dataset(folder: Path, files: list[Path]) -> Dataset:
    batches = sorted((path for path in files if CIFAR_NAME.match(path.name)), key=lambda p: p.name[0] != "t")
    records = []
    for path in batches:
        count, rest = divmod(path.stat().st_size, _CIFAR_RECORD)
        if rest or not count:
            raise LoaderError(f"{path} is cut short, or no CIFAR-10 batch of {_CIFAR_RECORD}-byte records.")
        records.append(map_file(path, (count, _CIFAR_RECORD), np.dtype(np.uint8), 0))
    labels = np.concatenate([batch[:, 0] for batch in records])
    meta = folder / "batches.meta.txt"
    names = meta.read_text("utf-8-sig", "replace").split() if meta.is_file() else None
    if labels.max() >= (limit := len(names or range(10))):
        raise LoaderError(f"{folder} is damaged: it has the label {labels.max()}, but {limit} classes.")
    images = [batch[:, 1:].reshape(-1, *_CIFAR_SHAPE).transpose(0, 2, 3, 1) for batch in records]
    tests = len(records[0]) if batches[0].name.startswith("test") else 0
    return Dataset(ArraySamples(images), [tests, 0, len(labels) - tests], labels, str(folder), names)
