"""`describe` and `pack`, the two things that can be done with a data set without building a loader.

They are behind the commands ``inspect`` and ``pack``. A workflow file calls `describe` to choose its layers.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from veles_lite.error import LoaderError
from veles_lite.loader.findings import Findings
from veles_lite.loader.formats import open_dataset
from veles_lite.loader.formats.dataset import Dataset, digests_of
from veles_lite.loader.formats.options import Settings
from veles_lite.loader.formats.packs import check_destination, write_pack
from veles_lite.loader.schedule import TRAIN
from veles_lite.loader.splitting.duplicates import are_separate_observations
from veles_lite.settings import integer
from veles_lite.support.remedies import keyword, remedy
from veles_lite.tasks import Reconstruction, Takes, Task
from veles_lite.tasks.base import task_for, task_named

__all__ = ["Summary", "describe", "pack"]

#: `Summary.has_repeated_cases` is False for a table with fewer rows.
_MIN_ROWS_FOR_REPEATS = 5000


class _Opened(NamedTuple):
    """A data set that `describe` has opened, with the arguments that it was opened with."""

    path: Path
    settings: Settings
    dataset: Dataset


@dataclasses.dataclass(frozen=True)
class Summary:
    """What `describe` found in a data set."""

    #: The name of the format, such as ``"images"`` or ``"table"``. A pack has the format of its source.
    kind: str
    sample_shape: tuple[int, ...]
    #: The numbers of test, validation and training samples, before any are held out.
    class_lengths: tuple[int, ...]
    #: The name of the task that suits the data, for the loader's ``targets``.
    targets: str
    #: The warnings about anything that was left out or looks odd, in sentences. Clean data has none.
    notes: tuple[str, ...]
    #: What was decided about the data, in sentences.
    facts: tuple[str, ...] = dataclasses.field(default=(), compare=False)
    #: Whether the data is a long table in which most rows have the same inputs as another row, but often a
    #: different label. That happens when the same subjects are observed many times.
    has_repeated_cases: bool = dataclasses.field(default=False, compare=False)
    #: For sequences, the order of the axes: ``"NTC"``, ``"NCT"`` or ``"NT"`` (sample, time step, channel).
    layout: str | None = dataclasses.field(default=None, compare=False)
    #: For tokens, the size of the vocabulary.
    n_tokens: int | None = dataclasses.field(default=None, compare=False)

    # `describe` also attaches the opened data set as the attribute "_opened". It is not a field, so that it
    # is never compared, printed or pickled.

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_opened"}

    def take_dataset(self, path: object, settings: Settings, targets: str) -> Dataset | None:
        """Hand over the data set that `describe` opened, so that a loader need not read it again.

        Return None if the arguments differ from those of `describe`, or if this was called before. The
        summary drops its reference in any case, so that it does not keep the data in memory.
        """
        opened: _Opened | None = vars(self).pop("_opened", None)
        if opened is None or not isinstance(path, str | os.PathLike):
            return None
        is_same_data = Path(path).expanduser() == opened.path and settings == opened.settings
        return opened.dataset if is_same_data and targets == self.targets else None


def describe(data_path: Any, *, targets: str | None = None, **options: Any) -> Summary:
    """Summarise a data set. Of images, it normally reads only the headers.

    `data_path` is a path, a data frame or a dict of arrays. `targets` names the task, which by default is
    chosen from the data. `options` are the reading settings of the ``"file"`` loader.
    """
    settings = Settings(options, "describe")
    dataset = open_dataset(data_path, settings, targets)
    summary = _summarise(dataset, targets)
    if isinstance(data_path, str | os.PathLike):
        # The summary is frozen, so the attribute cannot be assigned in the normal way.
        vars(summary)["_opened"] = _Opened(Path(data_path).expanduser(), settings, dataset)
    return summary


def pack(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    threads: int | None = None,
    progress: Callable[[int, int], None] | None = None,
    **options: Any,
) -> Summary:
    """Decode `source` once into the new folder `destination`, from which training reads it quickly.

    `progress` is called with the number of samples done and the total. `options` are as for `describe`.
    """
    threads = None if threads is None else integer(1)(threads, "threads")
    folder, done = Path(destination).expanduser(), 0

    def advance(count: int) -> None:
        nonlocal done
        done += count
        if progress is not None:
            progress(done, len(dataset.samples))

    try:
        check_destination(folder)
        settings = Settings(options, "pack")
        dataset = open_dataset(source, settings)
        if not dataset.class_lengths[TRAIN]:
            raise LoaderError(f"{source} has no training samples.")
        write_pack(dataset, folder, settings, threads, advance)
    except OSError as error:
        raise LoaderError(f"The pack {folder} cannot be written: {error.strerror or error}.") from None
    return _summarise(dataset)


def _summarise(dataset: Dataset, targets: str | None = None) -> Summary:
    task = task_named(targets) if targets else task_for(dataset)
    findings = findings_for_task(dataset, task)
    return Summary(
        kind=dataset.reader.NAME,
        sample_shape=dataset.samples.shape[1:],
        class_lengths=tuple(dataset.class_lengths),
        targets=task.NAME,
        notes=tuple(findings.warnings),
        facts=tuple(findings.facts),
        has_repeated_cases=_has_repeated_cases(dataset, task),
        layout=dataset.reader.form.layout if dataset.reader.form else None,
        n_tokens=dataset.reader.n_tokens,
    )


def _has_repeated_cases(dataset: Dataset, task: type[Task]) -> bool:
    """Work out `Summary.has_repeated_cases`."""
    samples = dataset.samples
    if dataset.reader.NAME != "table" or len(samples) < _MIN_ROWS_FOR_REPEATS:
        return False
    labels = np.asarray(dataset.answers)
    if task.TAKES not in (Takes.CLASS, Takes.YES_OR_NO) or labels.ndim > 1:
        return False
    if samples.digests is None:  # The hashes are kept, because the loader's split needs them too.
        samples.digests = digests_of(samples)
    if len(np.unique(samples.digests)) >= len(samples) / 2:
        return False
    return are_separate_observations(samples.digests, np.unique_inverse(labels).inverse_indices)


def findings_for_task(dataset: Dataset, task: type[Task]) -> Findings:
    """Return the facts and warnings about `dataset`, headed by a sentence that says what `task` predicts.

    Raise `LoaderError` if the data has segmentation masks, but the task expects other answers.
    """
    findings = dataset.findings.copy()
    if dataset.reader.masks and task.TAKES not in (Takes.MASK, Takes.NOTHING):
        # The user is told of the first of these settings that their interface offers.
        advice = remedy(
            "Set {}, as the workflow of 'veles-lite new' does.",
            keyword("loss_function", "pixels"),
            otherwise=remedy("Set {}.", keyword("targets", "masks"), otherwise="Use 'veles-lite new'."),
        )
        raise LoaderError(
            f"{dataset.description} holds images and their masks. {advice} "
            "If its folders are classes, rename them."
        )
    if dataset.answers is None:  # Without labels or targets, a net can only learn to reproduce its input.
        task = Reconstruction
    predicted = task.describe(dataset, findings)
    if dataset.weights is not None:
        findings.add_fact(
            f"Samples count by their weights, from {dataset.weights.min():g} to {dataset.weights.max():g}."
        )
    findings.facts.insert(0, f"Predicts {predicted}.")
    return findings
