"""The parts of the report that look into the net: classes, single samples and filters.

Each public function returns plain data, which `page` passes to the template. A *card* is the dict for one
sample that is shown.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from veles_lite.loader import Loader
from veles_lite.report.charts import Series, chart
from veles_lite.report.examples import MAX_POINTS, Example, Examples
from veles_lite.report.images import data_url, image_shape, value_range
from veles_lite.tasks import Takes, Task
from veles_lite.tasks.base import format_values
from veles_lite.tasks.classes import class_name
from veles_lite.znicz.evaluator import Score

#: With more classes, the confusion matrix is shown as a heat map, and not as a table.
_MAX_TABULATED_CLASSES = 24
_MAX_LISTED_CLASSES = 2048
_FREQUENT_CONFUSIONS, _MAX_FILTERS, _MAX_LEGEND_ENTRIES = 10, 64, 32
#: The longest side of each kind of image, in pixels.
_HEAT_MAP_SIDE, _OVERLAY_SIDE, _FILTER_SIDE = 512, 192, 64
#: The fullest cell of the heat map is white minus this much red, green and blue, which leaves a blue.
_HEAT_MAP_INK = np.array([0.9, 0.65, 0.25])


def classes_section(score: Score, class_names: list[str] | None) -> dict[str, Any] | None:
    """Return the section with each class's precision and recall, and with any confusion matrix.

    A figure that would be 0/0 is None.
    """
    matrix, counts = score.confusion_matrix, score.counts
    if matrix is not None:
        counts = np.array([matrix.diagonal(), matrix.sum(axis=1), matrix.sum(axis=0)])
    if counts is None or (matrix is None and counts.shape[1] > _MAX_LISTED_CLASSES):
        return None
    hits, true, predicted = counts
    names = [class_name(label, class_names) for label in range(len(hits))]
    rows = [
        {
            "name": name,
            "samples": int(count),
            "precision": hit / predictions if predictions else None,
            "recall": hit / count if count else None,
            "f1": 2 * hit / (count + predictions) if count + predictions else None,
            "iou": hit / (count + predictions - hit) if count + predictions else None,
        }
        for name, hit, count, predictions in zip(names, hits, true, predicted, strict=True)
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
    if len(matrix) <= _MAX_TABULATED_CLASSES:
        return section | {"cells": _confusion_cells(matrix)}
    return section | {"heat_map": _heat_map(matrix), "frequent": _frequent_confusions(matrix, names)}


def _confusion_cells(matrix: np.ndarray) -> list[list[list[float]]]:
    """Return the count and the shade, from 0 to 1, of each cell of a confusion matrix."""
    is_diagonal = np.eye(len(matrix), dtype=bool)
    # Mistakes have a scale of their own: beside the diagonal, those of a good net would all be white.
    scale = np.where(is_diagonal, matrix.sum(axis=1).clip(1), matrix[~is_diagonal].max(initial=1))
    return np.dstack([matrix, np.sqrt(matrix / scale).round(2)]).tolist()


def _heat_map(matrix: np.ndarray) -> str:
    """Return a confusion matrix as an image. A pixel may cover several cells, and then shows the fullest."""
    true, predicted = np.nonzero(matrix)
    cell_shades = np.sqrt(matrix[true, predicted] / matrix.sum(axis=1)[true])
    classes_per_pixel = math.ceil(len(matrix) / _HEAT_MAP_SIDE)
    side = math.ceil(len(matrix) / classes_per_pixel)
    shades = np.zeros((side, side))
    np.maximum.at(shades, (true // classes_per_pixel, predicted // classes_per_pixel), cell_shades)
    return data_url(1 - shades[..., None] * _HEAT_MAP_INK, 0, 1, _HEAT_MAP_SIDE)


def _frequent_confusions(matrix: np.ndarray, names: Sequence[str]) -> list[tuple[str, str, int]]:
    """Return the true class, the predicted class and the count of the most frequent mistakes."""
    true, predicted = np.nonzero(matrix)
    counts = matrix[true, predicted]
    wrong = np.flatnonzero(true != predicted)
    frequent = wrong[np.argsort(-counts[wrong], kind="stable")[:_FREQUENT_CONFUSIONS]]
    return [(names[true[cell]], names[predicted[cell]], int(counts[cell])) for cell in frequent]


def examples_section(found: Examples, loader: Loader, task: Task) -> dict[str, Any] | None:
    """Return the section with the samples that were `found`, in the layout that `task` has asked for."""
    if (gallery := found.gallery) is None or not (found.worst or gallery.layout == "mistakes"):
        return None
    section = {"seen": found.seen, **gallery._asdict()}
    if gallery.layout == "overlays":
        return section | _overlay_groups(found, loader, task)
    if gallery.layout == "images":
        if (shape := image_shape(found.worst[0].true.shape, loader)) is None:
            return None
        is_reconstruction = loader.task_class.TAKES is Takes.NOTHING
        groups = {"Evenly spaced samples": found.evenly_spaced, "Largest errors": found.worst}
        return section | {
            "is_reconstruction": is_reconstruction,
            "groups": {
                title: _image_cards(group, shape)
                if is_reconstruction
                else _add_inputs(_image_cards(group, shape), loader)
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
    return section | {"cards": _add_inputs(cards, loader), "scatter": _scatter_chart(found.evenly_spaced)}


def filters_section(layers: Sequence[Any], loader: Loader) -> dict[str, Any] | None:
    """Return the section with the first layer's weights, if they can be drawn. Grey stands for 0."""
    layer = next((layer for layer in layers if layer.weights), None)
    if layer is None or (found := layer.filter_rows()) is None:
        return None
    weights, filter_shape = found
    # A dense layer's filters have the shape of its input.
    shape = filter_shape or image_shape(layer.input.shape[1:], loader)
    if shape is None:
        return None
    shown = [row.reshape(shape) for row in weights[:_MAX_FILTERS]]
    # Each filter is drawn on a scale that is symmetric about 0.
    limits = [max(map(abs, value_range(values))) or 1 for values in shown]
    return {
        "layer": layer.name,
        "count": len(weights),
        "are_lines": len(shape) == 2,
        "images": [data_url(v, -limit, limit, _FILTER_SIDE) for v, limit in zip(shown, limits, strict=True)],
    }


def _overlay_groups(found: Examples, loader: Loader, task: Task) -> dict[str, Any]:
    """Return the samples with their targets and predictions drawn over them, as their task draws those."""
    groups = {"Evenly spaced samples": found.evenly_spaced, "Largest errors": found.worst}
    return {
        "legend": task.legend()[:_MAX_LEGEND_ENTRIES],
        "groups": {
            title: [_overlay_card(each, loader, task) for each in group] for title, group in groups.items()
        },
    }


def _overlay_card(example: Example, loader: Loader, task: Task) -> dict[str, Any]:
    assert loader.preprocessing is not None
    (image,) = loader.preprocessing.transform(loader.raw_samples([example.sample]))
    low, high = value_range(image)
    image = np.atleast_3d((image - low) / (high - low or 1))
    # The task draws on an RGB image, so any other is turned into grey RGB.
    image = image[..., :3] if image.shape[2] in (3, 4) else image.mean(2, keepdims=True).repeat(3, 2)
    return {
        "sample": example.sample,
        "badness": example.badness,
        "input": data_url(image, 0, 1, _OVERLAY_SIDE),
        "true": data_url(task.drawn(image.copy(), example.true), 0, 1, _OVERLAY_SIDE),
        "predicted": data_url(task.drawn(image.copy(), example.predicted), 0, 1, _OVERLAY_SIDE),
    }


def _add_inputs(cards: list[dict[str, Any]], loader: Loader) -> list[dict[str, Any]]:
    """Add to each card its sample as it was before the pipeline: as an image, and as its first values."""
    for card in cards:
        (raw,) = loader.raw_samples([card["sample"]])
        form = loader.reader_.form
        raw = form.steps_first(raw) if form else raw  # A sequence gets its steps as the first axis.
        is_tokens = form is not None and form.layout == "NT"
        raw = raw[~np.isnan(raw)] if is_tokens else raw  # NaN is padding.
        shape = None if is_tokens else image_shape(raw.shape, loader)
        card["input"] = shape and data_url(raw.reshape(shape), *value_range(raw))
        card["values"] = format_values(raw, 8 if is_tokens else 3)
    return cards


def _image_cards(group: list[Example], shape: tuple[int, ...]) -> list[dict[str, Any]]:
    """Return a card for each example, with its target and its prediction drawn on the target's scale.

    Steps of a sequence that have no class, which a negative target marks, are left blank.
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
            "true": data_url(example.true.reshape(shape), *value_range(example.true)),
            "predicted": data_url(example.predicted.reshape(shape), *value_range(example.true)),
        }
        for example in group
    ]


def _scatter_chart(evenly_spaced: list[Example]) -> dict[str, Any] | None:
    """Return the chart of predicted against true values, or None if the targets are not numbers."""
    numeric = (e for e in evenly_spaced if e.true.dtype.kind in "uif" and e.true.shape == e.predicted.shape)
    pairs = [np.column_stack([e.true.reshape(-1), e.predicted.reshape(-1)])[:MAX_POINTS] for e in numeric]
    if not pairs:
        return None
    points = np.concatenate(pairs)
    low, high = value_range(points[:, 0])
    series = [
        Series("prediction", "train", points.tolist(), "dots"),
        Series("exact", "guide", [(low, low), (high, high)]),
    ]
    return chart("Predicted against true", "true value", series, square=True)
