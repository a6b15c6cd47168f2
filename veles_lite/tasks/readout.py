"""From a net's logits to probabilities, and from those to classes. Scores and predictions share these."""

from __future__ import annotations

import numpy as np


def activated(outputs: np.ndarray, activation: str | None) -> np.ndarray:
    """Apply `activation` to logits: ``"sigmoid"``, ``"softmax"`` along the last axis, or None."""
    if activation is None:
        return outputs
    with np.errstate(over="ignore", invalid="ignore"):
        if activation == "sigmoid":
            return 1 / (1 + np.exp(-outputs))
        # This works in place, since a batch of masks is large.
        powers = np.subtract(outputs, outputs.max(-1, keepdims=True), dtype=np.result_type(outputs, 1.0))
        np.exp(powers, out=powers)
        powers /= powers.sum(-1, keepdims=True)
        return powers


def likeliest(probabilities: np.ndarray, threshold: float | None) -> np.ndarray:
    """Return the likeliest class along the last axis. With a `threshold`, class 1 wins if it reaches that."""
    return (
        probabilities.argmax(-1)
        if threshold is None
        else (probabilities[..., -1] >= threshold).astype(np.intp)
    )
