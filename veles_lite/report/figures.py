"""The parts of the report that give the scores: tiles, curves, and the tables of metrics and epochs.

Each public function returns plain data, which `page` passes to the template.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from veles_lite.loader import CLASS_NAME, TEST, TRAIN, VALID, Loader
from veles_lite.report.charts import Series, chart, downsample
from veles_lite.tasks.metrics import METRICS, describe_baseline
from veles_lite.tasks.tallies import Score
from veles_lite.znicz.decision import Decision
from veles_lite.znicz.training.history import figure_of


def _leading_metric(decision: Decision) -> str:
    """Return the name of the leading metric: the one that ranks the epochs, or else the first one."""
    last = decision.history[-1] if decision.history else {}
    names = (decision.best_by, "accuracy", *(last.get("validation_metrics") or ()))
    known = (name for name in names if any(figure_of(last, part, name) is not None for part in CLASS_NAME))
    return next((name for name in known if name != "loss"), "loss" if last else "accuracy")


def _test_scores(decision: Decision) -> dict[str, Any]:
    """Return the test's figures under the keys that an epoch of the history would have for them."""
    test = decision.scores[TEST]
    if test is None:
        return {}
    return {"test_loss": test.loss, "test_accuracy": test.accuracy, "test_metrics": test.metrics}


def _format_metric(name: str, value: float | None) -> str:
    if value is None:
        return "–"
    return f"{value:.4g}" if name == "loss" else METRICS[name].spelled(value)


def metrics_table(score: Score) -> dict[str, Any] | None:
    """Return the table of the metrics of one set, each beside what guessing would score."""
    if not score.metrics:
        return None
    figures = ({} if score.accuracy is None else {"accuracy": score.accuracy}) | score.metrics
    rows = {"This net": figures}
    if score.baseline:
        rows[describe_baseline(score.baseline).capitalize()] = score.baseline
    return {
        "titles": [METRICS[name].title for name in figures],
        "rows": {
            title: [_format_metric(name, row.get(name)) for name in figures] for title, row in rows.items()
        },
    }


def epochs_table(decision: Decision) -> dict[str, Any] | None:
    """Return the table with a row for each finished epoch."""
    if not (history := decision.history):
        return None
    name = _leading_metric(decision)
    # Each column's title maps to its set and its metric. Columns without a value are dropped.
    columns = {
        "Loss": ("train", "loss"),
        "Accuracy": ("train", "accuracy"),
        "Val. loss": ("validation", "loss"),
    }
    columns[f"Val. {METRICS[name].title}"] = "validation", name
    columns = {
        title: column for title, column in columns.items() if figure_of(history[-1], *column) is not None
    }
    rows = {
        epoch["epoch"]: [
            _format_metric(name, figure_of(epoch, part, name)) for part, name in columns.values()
        ]
        + [f"{epoch.get('train_seconds', 0):.2f}"]
        for epoch in history
    }
    return {"titles": [*columns, "Seconds"], "rows": rows}


def tiles(loader: Loader, decision: Decision, parameters: int) -> list[tuple[str, str]]:
    """Return the title and the text of each tile at the top of the page."""

    def score_tile(title: str, epoch: Mapping[str, Any], part: str) -> tuple[str, str]:
        candidates = (_leading_metric(decision), "accuracy", "loss")
        name = next(name for name in candidates if figure_of(epoch, part, name) is not None)
        return f"{title} {METRICS[name].title}", _format_metric(name, figure_of(epoch, part, name))

    history, figures = decision.history, []
    if decision.scores[TEST] is not None:
        figures.append(score_tile("Test", _test_scores(decision), "test"))
    if decision.best_epoch:
        best_epoch = history[decision.best_epoch - 1]
        if loader.class_lengths[VALID]:
            title = "Validation" if decision.best_by == "last" else "Best val."
            figures.append(score_tile(title, best_epoch, "validation"))
        else:
            figures.append(score_tile("Training", best_epoch, "train"))
    figures.append(("Epochs", f"{len(history)}" + (f" of {n}" if (n := decision.max_epochs) else "")))
    if seconds := sum(epoch.get("train_seconds", 0) for epoch in history):
        figures.append(
            ("Training time", f"{seconds:.1f} s" if seconds < 600 else f"{seconds / 60:,.0f} min"),
        )
        figures.append(("Samples a second", f"{len(history) * loader.class_lengths[TRAIN] / seconds:,.0f}"))
    return [*figures, ("Parameters", f"{parameters:,}")]


def curves(decision: Decision, last_step: int, losses: list[float]) -> list[dict[str, Any]]:
    """Return the charts of the loss and the leading metric by epoch, and of the `losses` of recent steps."""

    def series(metric: str) -> list[Series]:
        lines = []
        for name, part in (("training", "train"), ("validation", "validation")):
            points = [(epoch["epoch"], figure_of(epoch, part, metric)) for epoch in decision.history]
            lines.append(Series(name, style=part, points=points))
        test_point = decision.best_epoch, figure_of(_test_scores(decision), "test", metric)
        return [*lines, Series("test", style="test", points=[test_point])]

    charts = [chart("Loss", "epoch", series("loss"))]
    if (name := _leading_metric(decision)) != "loss":
        title, is_percent = METRICS[name].title, "%" in METRICS[name].spec
        charts.append(chart(title[0].upper() + title[1:], "epoch", series(name), percent=is_percent))
    by_step = Series("training", style="train", points=downsample(losses, last_step))
    charts.append(chart("Loss by step", "training step", [by_step]))
    return [each for each in charts if each is not None]
