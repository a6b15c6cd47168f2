"""The unit that scores a trial of a search, and ends it early if Optuna prunes it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from veles_lite.error import ConfigError
from veles_lite.loader import VALID
from veles_lite.support.remedies import keyword, remedy
from veles_lite.tasks.metrics import as_error
from veles_lite.workflow import Workflow
from veles_lite.znicz.decision import Observer
from veles_lite.znicz.training.history import figure_of

if TYPE_CHECKING:
    from optuna import Trial


class Judge(Observer):
    """A unit that reports each epoch's validation score to a trial, and ends the run before the test.

    The score is the metric by which the decision ranks epochs, turned by `as_error` so that lower is better.
    """

    def __init__(self, workflow: Workflow, *, trial: Trial, **kwargs: Any) -> None:
        super().__init__(workflow, name="judge", **kwargs)
        self.trial_ = trial  # The trailing underscore keeps it out of pickles and copies.
        #: The score of each epoch so far, and the name of its metric.
        self.scores: list[float] = []
        self.measure = "loss"
        self.is_pruned = False

    def run(self) -> None:
        decision = self.decision
        if not self.loader.class_lengths[VALID]:
            advice = remedy(
                "Set {} above 0.", keyword("validation_ratio"), otherwise="Give it data that has some."
            )
            raise ConfigError(f"A search is scored on validation samples. {advice}")
        if len(decision.history) == len(self.scores):  # No epoch has ended in this step.
            return
        epoch = decision.history[-1]
        # With best_by="last" no metric ranks the epochs, so the accuracy is used, or else the loss.
        self.measure = "accuracy" if decision.ranking_metric == "last" else decision.ranking_metric
        if (value := figure_of(epoch, "validation", self.measure)) is None:
            self.measure, value = "loss", epoch["validation_loss"]
        self.scores.append(as_error(self.measure, value))
        self.trial_.report(self.scores[-1], epoch["epoch"])
        self.is_pruned = not decision.complete and self.trial_.should_prune()
        if self.is_pruned or decision.complete:
            self.watched.stop()
