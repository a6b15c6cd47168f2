"""The loaders that workflows name: ``"file"`` and ``"arrays"``."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from veles_lite.error import ConfigError, LoaderError
from veles_lite.loader._sources import open_dataset
from veles_lite.loader._sources.arrays import from_arrays
from veles_lite.loader._sources.dataset import Dataset
from veles_lite.loader._sources.options import KIND_OF, Options
from veles_lite.loader.fullbatch import FullBatchLoader
from veles_lite.workflow import Workflow

__all__ = ["ArrayLoader", "FileLoader"]


class _DatasetLoader(FullBatchLoader):
    def _adopt(self, dataset: Dataset) -> None:
        if dataset.answers is None and self.targets != "input":
            raise LoaderError(
                f'{dataset.description} has no labels or targets. Add them, or use targets="input".'
            )
        self.description, self.class_lengths = dataset.description, list(dataset.class_lengths)
        self.original_data = dataset.samples
        self.original_labels = self.original_targets = dataset.answers
        self._label_names_, self._reader_ = dataset.label_names, dataset.reader
        if self.targets == "values" and dataset.label_names:
            raise LoaderError(
                f'{self.description} has classes, not numbers to predict: use targets="labels".'
            )
        for note in dataset.notes:
            self.warning("%s", note)


class ArrayLoader(_DatasetLoader):
    """Serves ``arrays["x_train"]`` and ``["y_train"]``, and their ``_valid`` and ``_test`` kin if given."""

    MAPPING = "arrays"

    def __init__(
        self, workflow: Workflow | None, *, arrays: Any = None, layout: str | None = None, **kwargs: Any
    ) -> None:
        super().__init__(workflow, **kwargs)
        if not isinstance(arrays, Mapping):
            raise ConfigError(f'{self} needs arrays={{"x_train": ..., "y_train": ...}}.')
        self.arrays, self.layout = dict(arrays), layout

    def load_data(self) -> None:
        self._adopt(from_arrays(self.arrays, "the given arrays", self.layout))


class FileLoader(_DatasetLoader):
    """Serves the data set at `data_path`, whose format it recognises."""

    MAPPING = "file"
    KEYWORDS = tuple(KIND_OF)

    def __init__(
        self, workflow: Workflow | None, *, data_path: str | os.PathLike[str] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(workflow, **kwargs)
        self.data_path = data_path
        self._options = Options(**{name: kwargs[name] for name in KIND_OF if name in kwargs})
        #: The files that ``skip_corrupt`` left out.
        self.skipped_files: list[str] = []

    def load_data(self) -> None:
        dataset = open_dataset(self.data_path, self._options, self.targets)
        self.skipped_files = dataset.skipped
        self._adopt(dataset)
