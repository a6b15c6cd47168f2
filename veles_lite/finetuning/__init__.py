"""Training anybody's model on one's own pictures."""

from veles_lite.finetuning.workflow import FineTuning

__all__ = ["FineTuning"]
