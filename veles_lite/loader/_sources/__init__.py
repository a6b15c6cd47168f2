"""The readers of data sets, and how a path chooses among them."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from veles_lite.error import LoaderError
from veles_lite.loader._sources import arrays, binary
from veles_lite.loader._sources.dataset import Dataset


def open_dataset(path: Path, **options: Any) -> Dataset:
    if not path.exists():
        raise LoaderError(f"There is no file or folder {path}.")
    if path.is_dir():
        return binary.idx_dataset(path, list(path.iterdir()))
    return arrays.from_arrays(arrays.read_npz(path), str(path))
