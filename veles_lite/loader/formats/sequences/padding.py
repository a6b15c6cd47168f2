"""What padded the training sequences, and so what tells the lengths of those that come without."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from veles_lite.error import BadFormatError
from veles_lite.support.remedies import code, remedy


@dataclasses.dataclass(frozen=True)
class Padding:
    """How the training sequences were padded. Prediction infers lengths from it where none are given."""

    #: The padding value, or None if it was NaN or there were several.
    value: float | None
    #: Whether the padding reveals the lengths: it was only NaN, or no real sequence ended in `value`.
    is_telling: bool


def padding_of(sequences: Sequence[np.ndarray], lengths: np.ndarray) -> Padding | None:
    """Return how these steps-first sequences are padded.

    The result is None if the padding is only NaN and no sequence ends in a run of zeros.
    """
    values: set[float] = set()
    for sequence, length in zip(sequences, lengths.tolist(), strict=True):
        if (tail := sequence[length:]).size and not np.isnan(low := tail.min()):
            values |= {float(low), float(tail.max())}
        if len(values) > 1:
            return Padding(None, False)
    if not values:
        return Padding(None, True) if (_ending_in(0, sequences, lengths) > 1).any() else None
    (value,) = values
    return Padding(value, bool(np.isfinite(value)) and not _ending_in(value, sequences, lengths).any())


def real_lengths(
    sequences: Sequence[np.ndarray], lengths: np.ndarray, padding: Padding | None, who: str
) -> np.ndarray:
    """Return `lengths` without any padding like that of training. Raise if the true ends are ambiguous."""
    if padding is not None and padding.is_telling:
        if padding.value is None:
            return lengths
        return np.maximum(1, lengths - _ending_in(padding.value, sequences, lengths))
    if len(set(lengths.tolist())) > 1:
        return lengths
    if padding is None:
        is_suspect = bool(np.mean(_ending_in(0, sequences, lengths) > 1) > 0.5)
    else:
        is_suspect = padding.value is None or bool(_ending_in(padding.value, sequences, lengths).any())
    if is_suspect:
        advice = remedy("Give {}, or pad", code("lengths=[...]"), otherwise="Pad")
        raise BadFormatError(
            f"{who} may be padded, and the net cannot tell where its sequences end. {advice} with NaN, or "
            "cut the padding off."
        )
    return lengths


def _ending_in(value: float, sequences: Sequence[np.ndarray], lengths: np.ndarray) -> np.ndarray:
    """Return for each sequence how many of its last steps hold only `value`."""
    counts = np.zeros(len(lengths), int)
    for index, (sequence, length) in enumerate(zip(sequences, lengths.tolist(), strict=True)):
        if (sequence[length - 1] == value).all():
            others = np.flatnonzero((sequence[:length] != value).reshape(length, -1).any(1))
            counts[index] = length - 1 - others[-1] if len(others) else length
    return counts
