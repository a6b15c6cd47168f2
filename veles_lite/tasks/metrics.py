"""Computes metrics as scikit-learn defines them, and turns logits into probabilities and classes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

#: The value of each metric, by its name.
Figures = dict[str, float]


class Metric(NamedTuple):
    """A metric's title and format spec. `is_error` means that lower values are better."""

    title: str
    spec: str
    is_error: bool = False

    def spelled(self, value: float) -> str:
        return format(value, self.spec)


#: All metrics by name. Defining a task adds its own.
METRICS = {
    "accuracy": Metric("accuracy", ".2%"),
    "balanced_accuracy": Metric("balanced accuracy", ".2%"),
    "macro_f1": Metric("macro F1", ".4f"),
    "micro_f1": Metric("micro F1", ".4f"),
    "roc_auc": Metric("ROC AUC", ".4f"),
    "mean_iou": Metric("mean IoU", ".4f"),
    "r2": Metric("R²", ".4f"),
    "rmse": Metric("RMSE", ".6g", is_error=True),
    "mae": Metric("MAE", ".6g", is_error=True),
    "loss": Metric("loss", ".6g", is_error=True),
}
#: The width of the smoothing in `best_threshold`, as a share of the logits' spread within a class.
_BLUR = 0.15
#: `best_threshold` tries this many thresholds, on a histogram of the logits with this many bins.
_THRESHOLDS_TRIED, _BINS = 513, 4096


def as_error(name: str, value: float) -> float:
    """Convert a metric's value so that lower is better. Applied again, it converts the value back."""
    return value if METRICS[name].is_error else 1 - value


def leading(figures: Mapping[str, float], ranked_by: str) -> list[str]:
    """Return the names of the few metrics worth printing, including `ranked_by`."""
    names = [name for name in figures if "balanced_accuracy" not in figures or not name.endswith("f1")]
    names = [name for name in names if "mean_iou" not in names or name in ("accuracy", "mean_iou")]
    return [*names, ranked_by] if ranked_by in figures and ranked_by not in names else names


def guess_in_words(baseline: Mapping[str, float]) -> str:
    """Return what the baseline is: always guessing the majority class, or the mean."""
    return f"guessing the {'majority' if 'micro_f1' in baseline else 'mean'}"


def of_classes(hits: np.ndarray, true: np.ndarray, predicted: np.ndarray) -> Figures:
    """Compute the classification metrics from how often each class was correct, true and predicted.

    A class that is never true and never predicted does not count.
    """
    seen, either = true > 0, true + predicted > 0
    return {
        "accuracy": hits.sum() / true.sum(),
        "balanced_accuracy": (hits[seen] / true[seen]).mean(),
        "macro_f1": (2 * hits[either] / (true + predicted)[either]).mean(),
        "micro_f1": hits.sum() / true.sum(),
        "mean_iou": (hits[either] / (true + predicted - hits)[either]).mean(),
    }


def of_tags(hits: np.ndarray, true: np.ndarray, predicted: np.ndarray) -> Figures:
    """Compute the multi-label metrics from how often each tag was correct, true and predicted."""
    return {
        "macro_f1": (2 * hits / (true + predicted).clip(1)).mean(),
        "micro_f1": 2 * hits.sum() / max(true.sum() + predicted.sum(), 1),
        "mean_iou": (hits / (true + predicted - hits).clip(1)).mean(),
    }


def of_errors(squares: np.ndarray, sizes: np.ndarray, variance: np.ndarray) -> Figures:
    """Compute the regression metrics from each output's mean squared and absolute error, and variance."""
    with np.errstate(divide="ignore", invalid="ignore"):
        explained = np.where(variance > 0, 1 - squares / variance, squares == 0)
    return {"r2": explained.mean(), "rmse": np.sqrt(squares).mean(), "mae": sizes.mean()}


def roc_auc(scores: np.ndarray, is_yes: np.ndarray) -> float | None:
    """Return the mean ROC AUC over the columns that have both yes and no, or None if no column has."""
    areas = []
    for column, yes in zip(scores.T, is_yes.T, strict=True):
        if yes.any() and not yes.all():
            noes = np.sort(column[~yes])
            beaten = sum(np.searchsorted(noes, column[yes], side).sum() for side in ("left", "right"))
            areas.append(beaten / (2 * len(noes) * yes.sum()))
    return float(np.mean(areas)) if areas else None


def best_threshold(scores: np.ndarray, is_yes: np.ndarray) -> float:
    """Return the threshold with the best balanced accuracy, or for several columns the best micro F1.

    With few positive samples the exact optimum is mostly luck, so each sample passes a threshold softly, as
    in a kernel density estimate.
    """
    if is_yes.all() or not is_yes.any():
        return 0.5
    probabilities = scores.astype(float).clip(1e-7, 1 - 1e-7)
    logits = np.log(probabilities / (1 - probabilities))
    ends = logits.min() - 1e-3, logits.max() + 1e-3
    (yeses, edges), (noes, _) = (np.histogram(logits[side], _BINS, ends) for side in (is_yes, ~is_yes))
    spread = np.sqrt((logits[is_yes].var() + logits[~is_yes].var()) / 2)
    # As in Silverman's rule, the width shrinks with the fifth root of the number of samples.
    blur = max(
        _BLUR * spread * (100 / min(yeses.sum(), noes.sum())) ** 0.2, (ends[1] - ends[0]) / _THRESHOLDS_TRIED
    )
    tried = np.linspace(*ends, _THRESHOLDS_TRIED)
    passing = (1 + np.tanh(((edges[1:] + edges[:-1]) / 2 - tried[:, None]) / (2 * blur))) / 2
    hits, alarms = (passing * yeses).sum(1), (passing * noes).sum(1)
    if scores.shape[1] == 1:
        gain = hits / yeses.sum() - alarms / noes.sum()
    else:
        gain = 2 * hits / (yeses.sum() + hits + alarms)
    best = tried[gain >= gain.max() - 1e-9]
    return float(np.float32(1 / (1 + np.exp(-best[len(best) // 2]))))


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
