"""Describes and packs data sets, without a loader."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from veles_lite.error import LoaderError
from veles_lite.loader.findings import Findings
from veles_lite.loader.formats import open_dataset
from veles_lite.loader.formats.dataset import Dataset, digests_of
from veles_lite.loader.formats.options import Settings
from veles_lite.loader.formats.packs import claim_destination, write_pack
from veles_lite.loader.splitting.duplicates import are_observations
from veles_lite.settings import integer
from veles_lite.support.remedies import keyword, remedy
from veles_lite.tasks import Reconstruction, Takes, Task
from veles_lite.tasks.base import task_for, task_named

__all__ = ["Summary", "describe", "pack"]
#: A table needs this many rows to count as having repeated cases.
_LONG_TABLE = 5000


@dataclasses.dataclass(frozen=True)
class Summary:
    """What `describe` found in a data set."""

    #: The name of the format, such as ``"images"`` or ``"table"``. A pack gives that of its source.
    kind: str
    sample_shape: tuple[int, ...]
    #: The numbers of test, validation and training samples, before any are held out.
    class_lengths: tuple[int, ...]
    #: The name of the task that suits the data, for the loader's ``targets``.
    targets: str
    #: The warnings about what was left out or looks odd.
    notes: tuple[str, ...]
    #: What was decided about the data, in sentences.
    facts: tuple[str, ...] = dataclasses.field(default=(), compare=False)
    #: Whether most rows of a long table repeat others, often with another label, as when subjects return.
    has_repeated_cases: bool = dataclasses.field(default=False, compare=False)
    #: For sequences, ``"NTC"``, ``"NCT"`` or ``"NT"``.
    layout: str | None = dataclasses.field(default=None, compare=False)
    #: For tokens, the size of the vocabulary.
    n_tokens: int | None = dataclasses.field(default=None, compare=False)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_opened"}

    def take_dataset(self, path: object, settings: Settings, targets: str) -> Dataset | None:
        """Return the data set that `describe` opened, if these settings would open the same.

        It works only once.
        """
        source, own, dataset = vars(self).pop("_opened", (None, None, None))
        is_same = isinstance(path, str | os.PathLike) and source == Path(path).expanduser()
        return dataset if is_same and (own, self.targets) == (settings, targets) else None


def describe(data_path: Any, *, targets: str | None = None, **options: Any) -> Summary:
    """Summarise a data set without decoding its images.

    `data_path` is a path, a data frame or a dict of arrays. `targets` names the task, which by default is
    chosen from the data. `options` are the reading settings of the ``"file"`` loader.
    """
    settings = Settings(options, "describe")
    dataset = open_dataset(data_path, settings, targets)
    summary = _summary(dataset, targets)
    if isinstance(data_path, str | os.PathLike):
        vars(summary)["_opened"] = Path(data_path).expanduser(), settings, dataset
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

    `progress` is called with the number of samples done and the total.
    """
    threads = None if threads is None else integer(1)(threads, "threads")
    folder, done = Path(destination).expanduser(), 0

    def advance(count: int) -> None:
        nonlocal done
        done += count
        if progress is not None:
            progress(done, len(dataset.samples))

    try:
        claim_destination(folder)
        dataset = open_dataset(source, settings := Settings(options, "pack"))
        if not dataset.class_lengths[-1]:
            raise LoaderError(f"{source} has no training samples.")
        write_pack(dataset, folder, settings, threads, advance)
    except OSError as error:
        raise LoaderError(f"The pack {folder} cannot be written: {error.strerror or error}.") from None
    return _summary(dataset)


def _summary(dataset: Dataset, targets: str | None = None) -> Summary:
    task = task_named(targets) if targets else task_for(dataset)
    findings = findings_of(dataset, task)
    return Summary(
        dataset.reader.NAME,
        dataset.samples.shape[1:],
        tuple(dataset.class_lengths),
        task.NAME,
        notes=tuple(findings.doubts),
        facts=tuple(findings.facts),
        has_repeated_cases=_has_repeated_cases(dataset, task),
        layout=dataset.reader.form.layout if dataset.reader.form else None,
        n_tokens=dataset.reader.n_tokens,
    )


def _has_repeated_cases(dataset: Dataset, task: type[Task]) -> bool:
    """Return whether most rows of a long table repeat others, often with another label.

    The hashes stay in ``dataset.samples.digests``, so the loader need not compute them again.
    """
    samples = dataset.samples
    is_long_table = dataset.reader.NAME == "table" and len(samples) >= _LONG_TABLE
    if (
        not is_long_table
        or task.TAKES not in (Takes.CLASS, Takes.YES_OR_NO)
        or np.ndim(answers := np.asarray(dataset.answers)) > 1
    ):
        return False
    digests = samples.digests = digests_of(samples) if samples.digests is None else samples.digests
    is_mostly = 2 * len(np.unique(digests)) < len(digests)
    return is_mostly and are_observations(digests, np.unique(answers, return_inverse=True)[1])


def findings_of(dataset: Dataset, task: type[Task]) -> Findings:
    """Return the findings of `dataset`, after a first sentence that says what `task` predicts."""
    findings = dataset.findings.copy()
    if dataset.reader.masks and task.TAKES not in (Takes.MASK, Takes.NOTHING):
        advice = remedy(
            "Set {}, as the workflow of 'veles-lite new' does.",
            keyword("loss_function", "pixels"),
            otherwise=remedy("Set {}.", keyword("targets", "masks"), otherwise="Use 'veles-lite new'."),
        )
        raise LoaderError(
            f"{dataset.description} holds images and their masks. {advice} "
            "If its folders are classes, rename them."
        )
    predicted = (Reconstruction if dataset.answers is None else task).describe(dataset, findings)
    if dataset.weights is not None:
        findings.say(
            f"Samples count by their weights, from {dataset.weights.min():g} to {dataset.weights.max():g}."
        )
    findings.facts.insert(0, f"Predicts {predicted}.")
    return findings
