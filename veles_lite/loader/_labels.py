"""From labels as data sets hold them to class numbers, or to yeses and noes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from veles_lite.error import LoaderError

MOST_CLASSES = 100_000
#: The class number of a mask's pixels that have none.
UNLABELLED = 255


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


def as_tags(
    answers: Any, names: list[str] | None, name_of: Callable[[int], str]
) -> tuple[np.ndarray, list[str]]:
    """A number from 0 to 1 for each question, and the names: a lone question's are those of no and yes."""
    values = np.asarray(answers)
    is_numeric = values.dtype.kind in "buif"
    is_wrong = ~((values >= 0) & (values <= 1)) if is_numeric else np.ones(values.shape, bool)
    if values[:1].size == 1 and (names or is_wrong.any() or values.dtype == bool):
        classes, firsts, places, counts = np.unique(values, True, True, True)
        shown = [names[label] if names else str(label) for label in classes.tolist()]
        if len(classes) == 2 and not (is_numeric and np.isnan(classes).any()):
            return places.reshape(-1, 1).astype(np.float32), shown
        if names or not is_numeric:
            raise LoaderError(
                f"Yes or no takes 2 classes, and the labels have {len(classes):,}, such as "
                f"{shown[counts.argmin()]!r:.60} at {name_of(int(firsts[counts.argmin()]))}. For more, use "
                "the softmax loss."
            )
    if is_wrong.any():
        place = np.unravel_index(is_wrong.argmax(), values.shape)
        raise LoaderError(
            f"The label {values[place].item()!r:.60} of {name_of(int(place[0]))} is neither yes nor no, "
            "which are 1 and 0."
        )
    values = values.reshape(-1, 1) if values.ndim == 1 else values
    count = 1 if values.ndim == 3 else values.shape[-1]  # As for samples, three axes are grey pictures.
    return values.astype(np.float32), names or list(map(str, range(max(2, count))))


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
