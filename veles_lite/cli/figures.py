"""Metrics in the words of the terminal."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from veles_lite.support.text import table
from veles_lite.tasks.metrics import METRICS, guess_in_words, leading


def in_a_line(metrics: Mapping[str, float], ranked_by: str) -> str:
    return ", ".join(
        f"{METRICS[name].title} {METRICS[name].spelled(metrics[name])}"
        for name in leading(metrics, ranked_by)
    )


def of_test(results: Mapping[str, Any]) -> dict[str, float]:
    figures = {"accuracy": results.get("test_accuracy"), **(results.get("test_metrics") or {})}
    return {name: value for name, value in figures.items() if value is not None}


def in_a_table(
    title: str, columns: Mapping[str, Mapping[str, float]], baseline: Mapping[str, float] | None
) -> str:
    """The first of `columns` has all the metrics that are shown."""
    if baseline:
        columns = {**columns, guess_in_words(baseline).capitalize(): baseline}
    rows = [[title, *columns]]
    for name in next(iter(columns.values())):
        cells = (METRICS[name].spelled(each[name]) if name in each else "" for each in columns.values())
        rows.append([f"  {METRICS[name].title}", *cells])
    return table(rows, "<" + ">" * len(columns))
