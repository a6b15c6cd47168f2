"""Autoencoding: each sample is its own target."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from veles_lite.tasks.base import Takes, Task

if TYPE_CHECKING:
    from veles_lite.loader.findings import Findings
    from veles_lite.loader.formats.dataset import Dataset


class Reconstruction(Task):
    """The task ``"input"``: the net reconstructs its input, as it is after the pipeline."""

    NAME, PRIORITY = "input", -1
    TAKES = Takes.NOTHING

    @classmethod
    def suits(cls, dataset: Dataset) -> bool:
        """Accept any data. Only data without labels is offered to this task."""
        return True

    @classmethod
    def describe(cls, dataset: Dataset, findings: Findings) -> str:
        if dataset.answers is None:
            return "the input itself, since the data has no labels"
        return "the input itself"

    def description(self) -> dict[str, Any]:
        return super().description() | {"gives": "numbers"}
