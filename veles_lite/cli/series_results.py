"""What the runs of ``--folds`` and ``--ensemble`` come to together: results, a table, and a closing line."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from veles_lite.cli.figures import in_a_table, of_test
from veles_lite.distributable import Peers
from veles_lite.tasks.metrics import METRICS, Figures
from veles_lite.tasks.tallies import Score
from veles_lite.znicz.training.scoring import Scorer

Conclusion = tuple[dict[str, Any], str, str]


def of_folds(runs: list[dict[str, Any]]) -> Conclusion:
    mean, spread = _mean_and_spread([_figures(run) for run in runs])
    baseline, _ = _mean_and_spread([run.get("test_baseline") or {} for run in runs])
    name = _headline(mean, runs)
    metric, title = METRICS[name], f"Over {len(runs)} folds"
    line = f"{title}: {metric.title} {metric.spelled(mean[name])} ± {metric.spelled(spread[name])}"
    results = {"mean": mean, "spread": spread, "baseline": baseline, "folds": runs}
    return results, in_a_table(title, {"Mean": mean, "Spread": spread}, baseline), line


def of_ensemble(
    runs: list[dict[str, Any]], sums: list[list[np.ndarray]], scorer: Scorer, peers: Peers
) -> Conclusion:
    """`sums` has for each step of the test the sum of the members' answers, and the truth."""
    mean, spread = _mean_and_spread([_figures(run) for run in runs])
    thresholds = [run["threshold"] for run in runs if run.get("threshold") is not None]
    threshold, tally = float(np.mean(thresholds)) if thresholds else None, scorer.new_tally()
    for answers, truth in sums:
        for summary in peers.gather(tally.summary(answers / len(runs), truth, threshold)):
            tally.add(summary)
    score = tally.completed(Score(runs[0]["samples"]["test"], 0), threshold)
    results: dict[str, Any] = {
        "test_accuracy": score.accuracy,
        "test_metrics": score.metrics,
        "test_baseline": score.baseline,
    }
    results |= {"threshold": threshold, "mean": mean, "spread": spread, "members": runs}
    together, columns = of_test(results), {"A member's mean": mean, "Spread": spread}
    table = in_a_table(
        "On the test set" if sums else "On validation",
        {"Ensemble": together} | columns if together else columns,
        score.baseline,
    )
    name = _headline(together or mean, runs)
    title, value = METRICS[name].title, METRICS[name].spelled((together or mean)[name])
    if not together:
        return (
            results,
            table,
            f"A member's mean {title}: {value}. Without a test set, the ensemble has no score.",
        )
    return (
        results,
        table,
        f"Test {title} of the ensemble of {len(runs)}: {value} on {score.samples:,} samples",
    )


def _figures(run: Mapping[str, Any]) -> Figures:
    """On the test set; or without one, on validation in the best epoch."""
    if run.get("test_loss") is not None:
        return of_test(run) | {"loss": run["test_loss"]}
    epoch = run["epochs"][run["best_epoch"] - 1]
    part = "train" if epoch["validation_loss"] is None else "validation"
    figures = {
        "accuracy": epoch[f"{part}_accuracy"],
        **(epoch["validation_metrics"] or {}),
        "loss": epoch[f"{part}_loss"],
    }
    return {name: value for name, value in figures.items() if value is not None}


def _mean_and_spread(runs: Sequence[Mapping[str, float]]) -> tuple[Figures, Figures]:
    """The spread is the sample's standard deviation."""
    columns = {name: [run[name] for run in runs] for name in runs[0] if all(name in run for run in runs)}
    means = {name: float(np.mean(values)) for name, values in columns.items()}
    return means, {name: float(np.std(values, ddof=1)) for name, values in columns.items()}


def _headline(figures: Figures, runs: list[dict[str, Any]]) -> str:
    return name if (name := runs[0].get("best_by")) in figures and name != "loss" else next(iter(figures))
