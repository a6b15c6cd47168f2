"""Units that record a run: its ``metrics.jsonl`` and ``report.html``, and logs for TensorBoard."""

from veles_lite.report.reporter import Reporter
from veles_lite.report.tensorboard import TensorBoardLogger

__all__ = ["Reporter", "TensorBoardLogger"]
