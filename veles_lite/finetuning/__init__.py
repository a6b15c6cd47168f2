"""Training anybody's model on one's own images."""

from veles_lite.finetuning.workflow import FineTuning

__all__ = ["FineTuning"]
