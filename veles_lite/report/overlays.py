"""Targets and answers laid over their images, as their task draws them."""

from __future__ import annotations

from typing import Any

import numpy as np

from veles_lite.report.examples import Example, Examples
from veles_lite.report.images import image, span
from veles_lite.tasks import Task

_MOST_IN_THE_LEGEND = 32
_SIDE = 192


def overlays(found: Examples, loader: Any, task: Task) -> dict[str, Any]:
    groups = {"Evenly spaced samples": found.typical, "Largest errors": found.worst}
    return {
        "legend": task.legend()[:_MOST_IN_THE_LEGEND],
        "groups": {title: [_card(each, loader, task) for each in group] for title, group in groups.items()},
    }


def _card(example: Example, loader: Any, task: Task) -> dict[str, Any]:
    (seen,) = loader.preprocessing.transform(loader.raw_samples([example.sample]))
    low, high = span(seen)
    seen = np.atleast_3d((seen - low) / (high - low or 1))
    seen = seen[..., :3] if seen.shape[2] in (3, 4) else seen.mean(2, keepdims=True).repeat(3, 2)
    return {
        "sample": example.sample,
        "badness": example.badness,
        "input": image(seen, 0, 1, _SIDE),
        "true": image(task.drawn(seen.copy(), example.true), 0, 1, _SIDE),
        "predicted": image(task.drawn(seen.copy(), example.predicted), 0, 1, _SIDE),
    }
