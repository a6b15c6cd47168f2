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

_FILE_NAME = re.compile(r"(data_batch_\d+|test_batch)\.bin$")
#: A file of the Python version, which is recognised only to point the user to the binary one.
_PICKLED = "data_batch_1"
_SHAPE = (3, 32, 32)
#: The bytes of one record: a label and an image.
_RECORD_BYTES = 1 + 3 * 32 * 32


class CifarFormat(Format):
    """Opens a folder of CIFAR-10 batches. The reader that it returns is an `ArrayFormat`."""

    NAME, TITLE, PRIORITY = "cifar", "CIFAR-10 batches", -3
    IS_FOLDER = True

    @classmethod
    def recognises(cls, source: Source) -> bool:
        files = source.top_files() if source.is_folder else source.files
        return any(_FILE_NAME.match(file.name) or file.name == _PICKLED for file in files)

    @classmethod
    def open(cls, source: Source) -> Dataset:
        folder, records = source.folder, []
        batches = source.take(path for path in source.top_files() if _FILE_NAME.match(path.name))
        if not batches:
            raise LoaderError(
                f"{folder} is CIFAR-10 in pickles, which are never read. Get its binary version."
            )
        batches.sort(key=lambda path: not path.name.startswith("test"))  # The test set comes first.
        for path in batches:
            count, rest = divmod(path.stat().st_size, _RECORD_BYTES)
            if rest or not count:
                raise LoaderError(
                    f"{path} is cut short, or is not a CIFAR-10 batch of {_RECORD_BYTES}-byte records."
                )
            records.append(map_file(path, (count, _RECORD_BYTES), np.dtype(np.uint8), 0))
        labels = np.concatenate([batch[:, 0] for batch in records])
        (meta,) = source.take([folder / "batches.meta.txt"])
        names = meta.read_text("utf-8-sig", "replace").split() if meta.is_file() else None
        limit = len(names) if names else 10
        if labels.max() >= limit:
            raise LoaderError(f"{folder} is damaged: it has the label {labels.max()}, but {limit} classes.")
        images = [batch[:, 1:].reshape(-1, *_SHAPE).transpose(0, 2, 3, 1) for batch in records]
        test_count = len(records[0]) if batches[0].name.startswith("test") else 0
        lengths = [test_count, 0, len(labels) - test_count]
        return Dataset(ArraySamples(images), labels, ArrayFormat(), lengths, names, description=str(folder))
