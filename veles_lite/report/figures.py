"""The parts of the report that give the scores: tiles, curves, and the tables of metrics and epochs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from veles_lite.loader import CLASS_NAME, TEST, TRAIN, VALID, Loader
from veles_lite.report.charts import Series, chart, thinned
from veles_lite.tasks.metrics import METRICS, guess_in_words
from veles_lite.tasks.tallies import Score
from veles_lite.znicz.decision import Decision
from veles_lite.znicz.training.history import figure_of


def _headline(decision: Decision) -> str:
    """Return the name of the leading metric: the one that ranks the epochs, or else the first one."""
    last = decision.history[-1] if decision.history else {}
    names = (decision.best_by, "accuracy", *(last.get("validation_metrics") or ()))
    known = (name for name in names if any(figure_of(last, part, name) is not None for part in CLASS_NAME))
    return next((name for name in known if name != "loss"), "loss" if last else "accuracy")


def _of_test(decision: Decision) -> dict[str, Any]:
    """Return the test's figures under the keys that an epoch of the history would have for them."""
    test = decision.scores[TEST]
    return (
        {}
        if test is None
        else {f"test_{name}": getattr(test, name) for name in ("loss", "accuracy", "metrics")}
    )


def _spelled(name: str, value: float | None) -> str:
    return "–" if value is None else f"{value:.4g}" if name == "loss" else METRICS[name].spelled(value)


def metrics(score: Score) -> dict[str, Any] | None:
    """Return the table of the metrics of one set, each beside what guessing would score."""
    if not score.metrics:
        return None
    figures = ({} if score.accuracy is None else {"accuracy": score.accuracy}) | score.metrics
    rows = {"This net": figures} | (
        {guess_in_words(score.baseline).capitalize(): score.baseline} if score.baseline else {}
    )
    return {
        "titles": [METRICS[name].title for name in figures],
        "rows": {title: [_spelled(name, row.get(name)) for name in figures] for title, row in rows.items()},
    }


def epochs(decision: Decision) -> dict[str, Any] | None:
    """Return the table with a row for each finished epoch."""
    if not (history := decision.history):
        return None
    name = _headline(decision)
    columns = {
        "Loss": ("train", "loss"),
        "Accuracy": ("train", "accuracy"),
        "Val. loss": ("validation", "loss"),
    }
    columns[f"Val. {METRICS[name].title}"] = "validation", name
    columns = {title: place for title, place in columns.items() if figure_of(history[-1], *place) is not None}
    rows = {
        epoch["epoch"]: [_spelled(name, figure_of(epoch, part, name)) for part, name in columns.values()]
        + [f"{epoch.get('train_seconds', 0):.2f}"]
        for epoch in history
    }
    return {"titles": [*columns, "Seconds"], "rows": rows}


def tiles(loader: Loader, decision: Decision, parameters: int) -> list[tuple[str, str]]:
    """Return the title and the text of each tile at the top of the page."""

    def figure(title: str, epoch: Mapping[str, Any], part: str) -> tuple[str, str]:
        known = (
            name
            for name in (_headline(decision), "accuracy", "loss")
            if figure_of(epoch, part, name) is not None
        )
        name = next(known)
        return f"{title} {METRICS[name].title}", _spelled(name, figure_of(epoch, part, name))

    history, figures = decision.history, []
    if decision.scores[TEST] is not None:
        figures.append(figure("Test", _of_test(decision), "test"))
    if decision.best_epoch:
        name = "Validation" if decision.best_by == "last" else "Best val."
        name, part = (name, "validation") if loader.class_lengths[VALID] else ("Training", "train")
        figures.append(figure(name, history[decision.best_epoch - 1], part))
    figures.append(("Epochs", f"{len(history)}" + (f" of {n}" if (n := decision.max_epochs) else "")))
    if seconds := sum(epoch.get("train_seconds", 0) for epoch in history):
        figures.append(
            ("Training time", f"{seconds:.1f} s" if seconds < 600 else f"{seconds / 60:,.0f} min"),
        )
        figures.append(("Samples a second", f"{len(history) * loader.class_lengths[TRAIN] / seconds:,.0f}"))
    return [*figures, ("Parameters", f"{parameters:,}")]


def curves(decision: Decision, last_step: int, losses: list[float]) -> list[dict[str, Any] | None]:
    """Return the charts of the loss and the leading metric by epoch, and of the `losses` of recent steps."""

    def series(figure: str) -> list[Series]:
        lines = [
            Series(
                name, part, [(epoch["epoch"], figure_of(epoch, part, figure)) for epoch in decision.history]
            )
            for name, part in (("training", "train"), ("validation", "validation"))
        ]
        return [
            *lines,
            Series("test", "test", [(decision.best_epoch, figure_of(_of_test(decision), "test", figure))]),
        ]

    name = _headline(decision)
    title = METRICS[name].title
    return [
        chart("Loss", "epoch", series("loss")),
        None
        if name == "loss"
        else chart(title[0].upper() + title[1:], "epoch", series(name), percent="%" in METRICS[name].spec),
        chart("Loss by step", "training step", [Series("training", "train", thinned(losses, last_step))]),
    ]
