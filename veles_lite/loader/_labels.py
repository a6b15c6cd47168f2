"""From labels as data sets hold them to class numbers."""

from typing import Any

import numpy as np

from veles_lite.error import LoaderError

MOST_CLASSES = 100_000


def as_labels(values: Any) -> np.ndarray:
    """One label a sample, from a list, a column or one-hot rows."""
    labels = np.asarray(values)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels = labels.argmax(1)
    if labels.dtype.kind == "S":
        labels = np.char.decode(labels, "utf-8", "replace")
    if labels.ndim != 1 or (labels.dtype.kind == "f" and not are_whole(labels)):
        raise LoaderError(
            "Class labels are whole numbers or text, one for each sample, and these are not. "
            'To predict numbers, use targets="values" with loss_function="mse".'
        )
    return labels.astype(np.int64) if labels.dtype.kind == "f" else labels


def are_whole(values: np.ndarray) -> bool:
    return bool(((np.abs(values) < 2.0**63) & (values == np.floor(values))).all())


def number_labels(labels: np.ndarray, first_training: int, names: list[str] | None) -> tuple[list[Any], Any]:
    """The sorted training labels, and each sample's place among them. `names` are for labels 0, 1, ..."""
    known = np.unique(labels[first_training:])
    if len(known) > MOST_CLASSES:
        raise LoaderError(f"The labels name {len(known):,} classes; the limit is {MOST_CLASSES:,}.")
    missing = np.setdiff1d(labels[:first_training], known).tolist()
    if missing:
        shown = ", ".join(repr(names[label] if names else label) for label in missing[:5])
        raise LoaderError(
            f"No training sample has the class {shown}{', ...' * (len(missing) > 5)}, "
            "which the validation or test samples have. Add some, or remove the class."
        )
    values = [names[label] for label in known] if names else known.tolist()
    return values, np.searchsorted(known, labels).astype(np.int32)
