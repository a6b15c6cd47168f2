"""The parts of the report that look into the net: classes, single samples and filters."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from veles_lite.loader import Loader
from veles_lite.report.charts import Series, chart
from veles_lite.report.examples import MOST_POINTS, Example, Examples
from veles_lite.report.images import data_url, image_shape, span
from veles_lite.tasks import Takes, Task
from veles_lite.tasks.base import spelled_values
from veles_lite.tasks.classes import class_name
from veles_lite.znicz.evaluator import Score

#: With more classes, the confusion matrix is shown as a heat map, and not as a table.
_MOST_TABULATED_CLASSES = 24
_MOST_LISTED_CLASSES = 2048
_FREQUENT_CONFUSIONS, _MOST_FILTERS, _MOST_IN_THE_LEGEND = 10, 64, 32
#: The longest side of each kind of image, in pixels.
_HEAT_MAP_SIDE, _OVERLAY_SIDE, _FILTER_SIDE = 512, 192, 64
#: How much red, green and blue a full cell of the heat map takes from white, which leaves a blue.
_HEAT_MAP_INK = np.array([0.9, 0.65, 0.25])


def classes(score: Score, class_names: list[str] | None) -> dict[str, Any] | None:
    """Return the section with each class's precision and recall, and with any confusion matrix.

    A figure that would be 0/0 is None.
    """
    matrix, counts = score.confusion_matrix, score.counts
    if matrix is not None:
        counts = np.array([matrix.diagonal(), matrix.sum(axis=1), matrix.sum(axis=0)])
    if counts is None or (matrix is None and counts.shape[1] > _MOST_LISTED_CLASSES):
        return None
    hits, true, predicted = counts
    names = [class_name(label, class_names) for label in range(len(hits))]
    rows = [
        {
            "name": name,
            "samples": int(count),
            "precision": hit / guesses if guesses else None,
            "recall": hit / count if count else None,
            "f1": 2 * hit / (count + guesses) if count + guesses else None,
            "iou": hit / (count + guesses - hit) if count + guesses else None,
        }
        for name, hit, count, guesses in zip(names, hits, true, predicted, strict=True)
    ]
    section = {
        "names": names,
        "rows": rows,
        "cells": None,
        "heat_map": None,
        "of_pixels": "mean_iou" in score.metrics,
    }
    if matrix is None:
        return section
    cells = np.nonzero(matrix)
    wrong = np.column_stack([*cells, matrix[cells]])[cells[0] != cells[1]]
    if len(matrix) <= _MOST_TABULATED_CLASSES:
        # Mistakes have a scale of their own: beside the diagonal, those of a good net would all be white.
        scale = np.where(np.eye(len(matrix), dtype=bool), true.clip(1), wrong[:, 2].max(initial=1))
        shades = np.sqrt(matrix / scale).round(2)
        return section | {"cells": np.dstack([matrix, shades]).tolist()}
    # Each pixel stands for a square of classes, and shows the fullest of its cells.
    pixel = math.ceil(len(matrix) / _HEAT_MAP_SIDE)
    shades = np.zeros((math.ceil(len(matrix) / pixel),) * 2)
    np.maximum.at(shades, (cells[0] // pixel, cells[1] // pixel), np.sqrt(matrix[cells] / true[cells[0]]))
    frequent = wrong[np.argsort(-wrong[:, 2], kind="stable")[:_FREQUENT_CONFUSIONS]]
    return section | {
        "heat_map": data_url(1 - shades[..., None] * _HEAT_MAP_INK, 0, 1, _HEAT_MAP_SIDE),
        "frequent": [(names[a], names[b], count) for a, b, count in frequent.tolist()],
    }


def examples(found: Examples, loader: Loader, task: Task) -> dict[str, Any] | None:
    """Return the section with the samples that were `found`, in the layout that `task` has asked for."""
    if (gallery := found.gallery) is None or not (found.worst or gallery.layout == "mistakes"):
        return None
    section = {"seen": found.seen, **gallery._asdict()}
    if gallery.layout == "overlays":
        return section | _overlays(found, loader, task)
    if gallery.layout == "images":
        if (shape := image_shape(found.worst[0].true.shape, loader)) is None:
            return None
        is_copy = loader.task_class.TAKES is Takes.NOTHING
        groups = {"Evenly spaced samples": found.typical, "Largest errors": found.worst}
        return section | {
            "is_reconstruction": is_copy,
            "groups": {
                title: _pairs(group, shape) if is_copy else _with_inputs(_pairs(group, shape), loader)
                for title, group in groups.items()
            },
        }
    cards = [
        {
            "sample": example.sample,
            "true": task.spelled(example.true),
            "predicted": task.spelled(example.predicted),
            "badness": example.badness,
        }
        for example in found.worst
    ]
    return section | {"cards": _with_inputs(cards, loader), "scatter": _scatter(found.typical)}


def filters(layers: Sequence[Any], loader: Loader) -> dict[str, Any] | None:
    """Return the section with the first layer's weights, if they can be drawn. Grey stands for 0."""
    layer = next((layer for layer in layers if layer.weights), None)
    if layer is None or (found := layer.filter_rows()) is None:
        return None
    weights, shape = found[0], found[1] or image_shape(layer.input.shape[1:], loader)
    if shape is None:
        return None
    shown = [row.reshape(shape) for row in weights[:_MOST_FILTERS]]
    reaches = [max(map(abs, span(values))) or 1 for values in shown]
    return {
        "layer": layer.name,
        "count": len(weights),
        "are_lines": len(shape) == 2,
        "images": [data_url(v, -reach, reach, _FILTER_SIDE) for v, reach in zip(shown, reaches, strict=True)],
    }


def _overlays(found: Examples, loader: Loader, task: Task) -> dict[str, Any]:
    """Return the samples with their targets and predictions drawn over them, as their task draws those."""
    groups = {"Evenly spaced samples": found.typical, "Largest errors": found.worst}
    return {
        "legend": task.legend()[:_MOST_IN_THE_LEGEND],
        "groups": {
            title: [_overlay_card(each, loader, task) for each in group] for title, group in groups.items()
        },
    }


def _overlay_card(example: Example, loader: Loader, task: Task) -> dict[str, Any]:
    assert loader.preprocessing is not None
    (seen,) = loader.preprocessing.transform(loader.raw_samples([example.sample]))
    low, high = span(seen)
    seen = np.atleast_3d((seen - low) / (high - low or 1))
    seen = seen[..., :3] if seen.shape[2] in (3, 4) else seen.mean(2, keepdims=True).repeat(3, 2)
    return {
        "sample": example.sample,
        "badness": example.badness,
        "input": data_url(seen, 0, 1, _OVERLAY_SIDE),
        "true": data_url(task.drawn(seen.copy(), example.true), 0, 1, _OVERLAY_SIDE),
        "predicted": data_url(task.drawn(seen.copy(), example.predicted), 0, 1, _OVERLAY_SIDE),
    }


def _with_inputs(cards: list[dict[str, Any]], loader: Loader) -> list[dict[str, Any]]:
    """Add to each card its sample as it was before the pipeline: as an image, and as its first values."""
    for card in cards:
        (raw,) = loader.raw_samples([card["sample"]])
        form = loader.reader_.form
        raw = form.turned(raw) if form else raw
        is_tokens = form is not None and form.layout == "NT"
        raw = raw[~np.isnan(raw)] if is_tokens else raw
        shape = None if is_tokens else image_shape(raw.shape, loader)
        card["input"] = shape and data_url(raw.reshape(shape), *span(raw))
        card["values"] = spelled_values(raw, 8 if is_tokens else 3)
    return cards


def _pairs(group: list[Example], shape: tuple[int, ...]) -> list[dict[str, Any]]:
    """Return a card for each example, with its target and its prediction drawn on the target's scale.

    Steps of a sequence that have no class are left blank.
    """
    if group and group[0].true.dtype.kind == "i":
        group = [
            e._replace(
                true=np.where(e.true < 0, np.nan, e.true), predicted=np.where(e.true < 0, np.nan, e.predicted)
            )
            for e in group
        ]
    return [
        {
            "sample": example.sample,
            "badness": example.badness,
            "input": None,
            "true": data_url(example.true.reshape(shape), *span(example.true)),
            "predicted": data_url(example.predicted.reshape(shape), *span(example.true)),
        }
        for example in group
    ]


def _scatter(typical: list[Example]) -> dict[str, Any] | None:
    """Return the chart of predicted against true values, or None if the targets are not numbers."""
    numeric = (e for e in typical if e.true.dtype.kind in "uif" and e.true.shape == e.predicted.shape)
    pairs = [np.column_stack([e.true.reshape(-1), e.predicted.reshape(-1)])[:MOST_POINTS] for e in numeric]
    if not pairs:
        return None
    points = np.concatenate(pairs)
    low, high = span(points[:, 0])
    series = [
        Series("prediction", "train", points.tolist(), "dots"),
        Series("exact", "guide", [(low, low), (high, high)]),
    ]
    return chart("Predicted against true", "true value", series, square=True)
