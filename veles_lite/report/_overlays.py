"""Masks laid over their pictures."""

from __future__ import annotations

from typing import Any

import numpy as np

from veles_lite.prediction._masks import class_colours, css_colours
from veles_lite.report._examples import Example, Examples
from veles_lite.report._pictures import picture, span

_MOST_IN_THE_LEGEND = 32
_OPACITY, _SIDE = 0.65, 192
_UNLABELLED = (0.5, 0.5, 0.5)


def overlays(found: Examples, loader: Any, names: list[str]) -> dict[str, Any]:
    """The first class, as a rule the background, stays clear."""
    own = class_colours(names)
    legend = list(zip(names, css_colours(own), strict=True))
    colours = np.array([*own / 255, _UNLABELLED])
    groups = {"Evenly spaced samples": found.typical, "Most wrong pixels": found.worst}
    return {
        "kind": "masks",
        "seen": found.seen,
        "background": names[0],
        "legend": legend[1:_MOST_IN_THE_LEGEND],
        "groups": {
            title: [_card(example, loader, colours) for example in group] for title, group in groups.items()
        },
    }


def _card(example: Example, loader: Any, colours: np.ndarray) -> dict[str, Any]:
    (seen,) = loader.preprocessing.transform(loader.raw_samples([example.sample]))
    low, high = span(seen)
    seen = np.atleast_3d((seen - low) / (high - low or 1))
    seen = seen[..., :3] if seen.shape[2] in (3, 4) else seen.mean(2, keepdims=True).repeat(3, 2)
    rows, columns = (
        np.arange(own) * theirs // own for own, theirs in zip(seen.shape, example.true.shape, strict=False)
    )

    def covered(mask: np.ndarray) -> str:
        mask = mask[rows][:, columns]
        opacity = _OPACITY * (mask != 0)[..., None]
        return picture(seen.mean(2, keepdims=True) * (1 - opacity) + colours[mask] * opacity, 0, 1, _SIDE)

    return {
        "sample": example.sample,
        "badness": example.badness,
        "input": picture(seen, 0, 1, _SIDE),
        "true": covered(example.true),
        "predicted": covered(example.predicted),
    }
