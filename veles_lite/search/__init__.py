"""Searching for good settings with Optuna. Only `optimize` needs the ``search`` extra."""

from veles_lite.search.space import Choice, Range, defaults
from veles_lite.search.study import Outcome, optimize

__all__ = ["Choice", "Outcome", "Range", "defaults", "optimize"]
