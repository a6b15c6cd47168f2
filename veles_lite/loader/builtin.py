"""The built-in loaders, ``"file"`` and ``"arrays"``. Both leave the reading to the package `formats`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from zope.interface import implementer

from veles_lite.error import ConfigError, LoaderError
from veles_lite.loader.datasets import Summary, findings_for_task
from veles_lite.loader.formats import open_dataset
from veles_lite.loader.formats.dataset import Dataset
from veles_lite.loader.formats.mask_classes import MaskOptions
from veles_lite.loader.formats.options import IMPLIED_SETTINGS_KEY, Settings, declared_options
from veles_lite.loader.formats.sequences import SequenceOptions
from veles_lite.loader.formats.tables.options import TableOptions
from veles_lite.loader.fullbatch import FullBatchLoader
from veles_lite.result_provider import IResultProvider
from veles_lite.support.remedies import keyword, remedy
from veles_lite.workflow import Workflow

__all__ = ["ArrayLoader", "FileLoader"]


@implementer(IResultProvider)
class _DatasetLoader(FullBatchLoader):
    """The base of the built-in loaders, which takes the reading settings of all formats as keywords.

    As in all units, an attribute whose name ends in an underscore is dropped by pickling and copying.
    """

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        # The implied settings are a dict of default reading settings, such as a pretrained model's.
        self._settings = {
            name: kwargs.pop(name) for name in (*declared_options(), IMPLIED_SETTINGS_KEY) if name in kwargs
        }
        super().__init__(workflow, **kwargs)
        Settings(self._settings)  # This refuses a bad value now, rather than at `initialize`.

    def get_metric_names(self) -> set[str]:
        return {"data"}

    def get_metric_values(self) -> dict[str, Any]:
        """Return the facts and the warnings about the data, for ``results.json``."""
        return {"data": {"facts": list(self.findings_.facts), "warnings": list(self.findings_.warnings)}}

    def _use_dataset(self, dataset: Dataset) -> None:
        """Set the attributes that `FullBatchLoader` expects from ``load_data``."""
        if dataset.answers is None and self._takes_answers:
            dataset.findings.log_warnings()
            advice = remedy("Add them, or set {}.", keyword("targets", "input"), otherwise="Add them.")
            raise LoaderError(f"{dataset.description} has no labels or targets. {advice}")
        self.description, self.class_lengths = dataset.description, list(dataset.class_lengths)
        self.original_data = dataset.samples
        # The task that the setting ``targets`` names decides which of these two is read.
        self.original_labels = self.original_targets = dataset.answers
        self.original_weights, self.name_of_ = dataset.weights, dataset.name_of
        self.original_groups, self._times_, self._refit_ = dataset.groups, dataset.times, dataset.refit
        self._class_names_, self.reader_ = dataset.label_names, dataset.reader
        self.findings_ = findings_for_task(dataset, self.task_class)
        self._answer_source_ = dataset.answer_source


class ArrayLoader(_DatasetLoader):
    """Serves the arrays ``x_train`` and ``y_train`` of a dict.

    The dict may also have ``x_valid``, ``y_valid``, ``x_test`` and ``y_test``. ``w_train`` has sample
    weights, ``groups_train`` the groups that the split keeps together, and ``lengths_train`` the lengths of
    padded sequences. A data frame is read as a table, with the same settings as in the ``"file"`` loader.
    """

    MAPPING = "arrays"
    KEYWORDS = (
        *TableOptions.declared(),
        *MaskOptions.declared(),
        *SequenceOptions.declared(),
        IMPLIED_SETTINGS_KEY,
    )
    SAMPLES_ARE_FIXED = True

    def __init__(
        self,
        workflow: Workflow | None,
        *,
        arrays: Mapping[str, Any] | None = None,
        layout: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(workflow, **kwargs)
        if not isinstance(arrays, Mapping):
            raise ConfigError(f'{self} needs arrays={{"x_train": ..., "y_train": ...}}.')
        self.arrays, self.layout = dict(arrays), layout

    def load_data(self) -> None:
        self._use_dataset(
            open_dataset(self.arrays, Settings(self._settings | {"layout": self.layout}), self.targets)
        )


class FileLoader(_DatasetLoader):
    """Serves the data set at `data_path`, whose format it recognises.

    If `summary` is what `describe` returned for that path and the same settings, the data is not read again.
    """

    MAPPING = "file"
    KEYWORDS = (*declared_options(), IMPLIED_SETTINGS_KEY)
    SAMPLES_ARE_FIXED = True

    def __init__(
        self,
        workflow: Workflow | None,
        *,
        data_path: str | os.PathLike[str] | None = None,
        summary: Summary | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(workflow, **kwargs)
        self.data_path, self._summary_ = data_path, summary
        #: The files that ``skip_corrupt`` left out.
        self.skipped_files: list[str] = []

    def init_unpickled(self) -> None:
        """Reset the attributes that end in an underscore, which pickling and copying drop."""
        super().init_unpickled()
        self._summary_ = None

    def load_data(self) -> None:
        settings = Settings(self._settings)
        summary, self._summary_ = self._summary_, None
        dataset = None if summary is None else summary.take_dataset(self.data_path, settings, self.targets)
        if dataset is None:
            dataset = open_dataset(self.data_path, settings, self.targets)
        self.skipped_files = dataset.skipped
        self._use_dataset(dataset)
