"""The format ``"cifar"``: the binary version of CIFAR-10."""

from __future__ import annotations

import re

import numpy as np

from veles_lite.error import LoaderError
from veles_lite.loader.formats.arrays import ArrayFormat
from veles_lite.loader.formats.base import Format
from veles_lite.loader.formats.dataset import ArraySamples, Dataset
from veles_lite.loader.formats.npy import map_file
from veles_lite.loader.formats.source import Source

_NAME = re.compile(r"(data_batch_\d+|test_batch)\.bin$")
#: A file of the Python version, which is recognised only to point the user to the binary one.
_PICKLED = "data_batch_1"
_SHAPE = (3, 32, 32)
#: The bytes of one record: a label and an image.
_RECORD = 1 + 3 * 32 * 32


class CifarFormat(Format):
    """Opens a folder of CIFAR-10 batches. The reader that it returns is an `ArrayFormat`."""

    NAME, TITLE, PRIORITY = "cifar", "CIFAR-10 batches", -3

    @classmethod
    def recognises(cls, source: Source) -> bool:
        files = source.top_files() if source.is_folder else source.files
        return any(_NAME.match(file.name) or file.name == _PICKLED for file in files)

    @classmethod
    def open(cls, source: Source) -> Dataset:
        folder, records = source.folder, []
        batches = source.take(path for path in source.top_files() if _NAME.match(path.name))
        if not batches:
            raise LoaderError(
                f"{folder} is CIFAR-10 in pickles, which are never read. Get its binary version."
            )
        batches.sort(key=lambda path: not path.name.startswith("test"))
        for path in batches:
            count, rest = divmod(path.stat().st_size, _RECORD)
            if rest or not count:
                raise LoaderError(f"{path} is cut short, or no CIFAR-10 batch of {_RECORD}-byte records.")
            records.append(map_file(path, (count, _RECORD), np.dtype(np.uint8), 0))
        labels = np.concatenate([batch[:, 0] for batch in records])
        (meta,) = source.take([folder / "batches.meta.txt"])
        names = meta.read_text("utf-8-sig", "replace").split() if meta.is_file() else None
        if labels.max() >= (limit := len(names or range(10))):
            raise LoaderError(f"{folder} is damaged: it has the label {labels.max()}, but {limit} classes.")
        images = [batch[:, 1:].reshape(-1, *_SHAPE).transpose(0, 2, 3, 1) for batch in records]
        tests = len(records[0]) if batches[0].name.startswith("test") else 0
        lengths = [tests, 0, len(labels) - tests]
        return Dataset(ArraySamples(images), labels, ArrayFormat(), lengths, names, description=str(folder))
