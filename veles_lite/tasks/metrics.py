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
        """Format `value` for display."""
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
_BANDWIDTH = 0.15
#: `best_threshold` tries this many thresholds, on a histogram of the logits with this many bins.
_THRESHOLDS_TRIED, _BINS = 513, 4096


def as_error(name: str, value: float) -> float:
    """Convert a metric's value so that lower is better. Applied again, it converts the value back."""
    return value if METRICS[name].is_error else 1 - value


def headline_metrics(figures: Mapping[str, float], ranked_by: str) -> list[str]:
    """Return the names of the few metrics worth printing, including `ranked_by`."""
    names = list(figures)
    if "mean_iou" in figures:
        names = [name for name in names if name in ("accuracy", "mean_iou")]
    elif "balanced_accuracy" in figures:  # The F1 scores of classes tell little more than that does.
        names = [name for name in names if not name.endswith("f1")]
    return [*names, ranked_by] if ranked_by in figures and ranked_by not in names else names


def describe_baseline(baseline: Mapping[str, float]) -> str:
    """Return what the baseline is: always guessing the majority class, or the mean."""
    is_classification = "micro_f1" in baseline
    return "guessing the majority" if is_classification else "guessing the mean"


def class_metrics(correct: np.ndarray, true: np.ndarray, predicted: np.ndarray) -> Figures:
    """Compute the classification metrics from how often each class was correct, true and predicted.

    A class that is never true and never predicted does not count.
    """
    in_labels, occurs = true > 0, true + predicted > 0
    return {
        "accuracy": correct.sum() / true.sum(),
        "balanced_accuracy": (correct[in_labels] / true[in_labels]).mean(),
        "macro_f1": (2 * correct[occurs] / (true + predicted)[occurs]).mean(),
        "micro_f1": correct.sum() / true.sum(),
        "mean_iou": (correct[occurs] / (true + predicted - correct)[occurs]).mean(),
    }


def tag_metrics(correct: np.ndarray, true: np.ndarray, predicted: np.ndarray) -> Figures:
    """Compute the multi-label metrics from how often each tag was correct, true and predicted."""
    return {
        "macro_f1": (2 * correct / (true + predicted).clip(1)).mean(),
        "micro_f1": 2 * correct.sum() / max(true.sum() + predicted.sum(), 1),
        "mean_iou": (correct / (true + predicted - correct).clip(1)).mean(),
    }


def regression_metrics(mse: np.ndarray, mae: np.ndarray, variance: np.ndarray) -> Figures:
    """Compute the regression metrics from each output's mean errors and the variance of its targets."""
    with np.errstate(divide="ignore", invalid="ignore"):
        r2 = np.where(variance > 0, 1 - mse / variance, mse == 0)  # A constant target scores 1 or 0.
    return {"r2": r2.mean(), "rmse": np.sqrt(mse).mean(), "mae": mae.mean()}


def roc_auc(scores: np.ndarray, is_yes: np.ndarray) -> float | None:
    """Return the mean ROC AUC over the columns that have both yes and no, or None if no column has."""
    areas = []
    for column, yes in zip(scores.T, is_yes.T, strict=True):
        if yes.any() and not yes.all():
            # The area is the share of pairs in which the positive sample scores above the negative one.
            # Searching from both sides counts each such pair twice, and each tie once.
            negatives = np.sort(column[~yes])
            wins = sum(np.searchsorted(negatives, column[yes], side).sum() for side in ("left", "right"))
            areas.append(wins / (2 * len(negatives) * yes.sum()))
    return float(np.mean(areas)) if areas else None


def best_threshold(scores: np.ndarray, is_yes: np.ndarray) -> float:
    """Return the threshold with the best balanced accuracy, or for several columns the best micro F1.

    With few positive samples the exact optimum is mostly luck. So a sample near a threshold counts partly
    on each side of it, which smooths the metric as in a kernel density estimate.
    """
    if is_yes.all() or not is_yes.any():
        return 0.5
    probabilities = scores.astype(float).clip(1e-7, 1 - 1e-7)
    logits = np.log(probabilities / (1 - probabilities))
    low, high = logits.min() - 1e-3, logits.max() + 1e-3
    positives, edges = np.histogram(logits[is_yes], _BINS, (low, high))
    negatives, _ = np.histogram(logits[~is_yes], _BINS, (low, high))
    spread = np.sqrt((logits[is_yes].var() + logits[~is_yes].var()) / 2)
    # As in Silverman's rule, the width shrinks with the fifth root of the number of samples.
    shrinkage = (100 / min(positives.sum(), negatives.sum())) ** 0.2
    bandwidth = max(_BANDWIDTH * spread * shrinkage, (high - low) / _THRESHOLDS_TRIED)
    candidates, centres = np.linspace(low, high, _THRESHOLDS_TRIED), (edges[1:] + edges[:-1]) / 2
    # For each candidate and each bin, this is the share of the bin's samples that count as predicted yes.
    above = (1 + np.tanh((centres - candidates[:, None]) / (2 * bandwidth))) / 2
    true_positives, false_positives = (above * positives).sum(1), (above * negatives).sum(1)
    if scores.shape[1] == 1:
        quality = true_positives / positives.sum() - false_positives / negatives.sum()
    else:
        quality = 2 * true_positives / (positives.sum() + true_positives + false_positives)
    tied = candidates[quality >= quality.max() - 1e-9]
    middle = tied[len(tied) // 2]
    return float(np.float32(1 / (1 + np.exp(-middle))))


def apply_activation(outputs: np.ndarray, activation: str | None) -> np.ndarray:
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
    """Return the likeliest class along the last axis.

    With a `threshold` there are two classes, and class 1 is chosen where its probability reaches that.
    """
    if threshold is None:
        return probabilities.argmax(-1)
    return (probabilities[..., -1] >= threshold).astype(np.intp)
