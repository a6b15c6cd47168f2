"""Units that record a run: its ``metrics.jsonl`` and ``report.html``, and logs for TensorBoard."""

from veles_lite.report._reporter import Reporter
from veles_lite.report._tensorboard import TensorBoardLogger

__all__ = ["Reporter", "TensorBoardLogger"]
