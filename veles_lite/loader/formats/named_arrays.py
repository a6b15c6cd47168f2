"""Checks and combines the arrays of a data set, which have names such as ``x_train`` and ``y_test``.

A name is a prefix and a *part*, which is the set: "train", "valid" or "test". The argument `who` is what
error messages call the data.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Mapping
from operator import length_hint
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from veles_lite.error import LoaderError
from veles_lite.loader.formats.base import Format
from veles_lite.loader.formats.dataset import (
    MAX_SAMPLE_VALUES,
    MAX_SAMPLES,
    PARTS,
    ArraySamples,
    Dataset,
    RowNames,
)
from veles_lite.loader.formats.set_names import parse_set_name
from veles_lite.loader.formats.source import Source
from veles_lite.support.remedies import keyword, remedy
from veles_lite.support.spelling import nearest_hint
from veles_lite.support.text import counted, listed

#: The standard names of the samples and their labels or targets, from ``x_train`` to ``y_test``.
NAMES = tuple(f"{prefix}_{part}" for part in reversed(PARTS) for prefix in "xy")
_WEIGHTS = tuple(f"w_{part}" for part in PARTS)
LENGTHS = tuple(f"lengths_{part}" for part in PARTS)
_GROUPS = tuple(f"groups_{part}" for part in PARTS)
_KNOWN = (*NAMES, *_WEIGHTS, *LENGTHS, *_GROUPS)
#: The words that users put in array names, and the standard prefix for each.
_PREFIXES = {
    **dict.fromkeys(("x", "images", "data", "features", "inputs"), "x"),
    **dict.fromkeys(("y", "labels", "targets"), "y"),
    **dict.fromkeys(("lengths", "length", "lens", "len"), "lengths"),
    "groups": "groups",
}


def advice_if_sequences() -> str:
    """Return the advice for samples that may be sequences."""
    terms = keyword("layout", "NTC"), keyword("layout", "NCT")
    return remedy("For sequences, set {}, or {} if the channels come first.", *terms)


def standard_name(name: str) -> str:
    """Return a name's standard form, such as ``"x_valid"`` for ``X_val``. An unknown name is unchanged."""
    if name.lower() in ("x", "y", "lengths", "groups"):
        return f"{name.lower()}_train"
    found = parse_set_name(re.sub(r"(?i)^([xy])(?=train|test|val|dev)", r"\1_", name))
    if found is None or len(found.rest) != 1 or found.rest[0] not in _PREFIXES:
        return name
    return f"{_PREFIXES[found.rest[0]]}_{found.part}"


def _standard_names(names: Iterable[str]) -> dict[str, str]:
    """Map each of `names` to its standard name, with those of an "eval" set last.

    An "eval" set is used for validation if there is no validation set, and otherwise for testing.
    """
    found = {name: standard_name(name) for name in names}
    has_both_sets = {"x_valid", "x_eval"} <= set(found.values())
    standard = {name: each for name, each in found.items() if not each.endswith("_eval")}
    for name in (name for name in found if found[name].endswith("_eval")):
        prefix = found[name].removesuffix("_eval")
        is_for_testing = has_both_sets or f"{prefix}_valid" in standard.values()
        standard[name] = f"{prefix}_test" if is_for_testing else f"{prefix}_valid"
    return standard


def choose_arrays(names: Iterable[str], source: Source, suffix: str = "") -> dict[str, str]:
    """Map the standard names to the `names` in a file or folder. An array that is left over is an error."""
    names = [name for name in names if not source.ignores(name + suffix)]
    # Where several names mean the same array, a standard name wins, and otherwise the shortest one.
    names.sort(key=lambda name: (name.lower() not in NAMES, len(name)))
    chosen: dict[str, str] = {}
    for name, standard in _standard_names(names).items():
        if standard in _KNOWN:
            chosen.setdefault(standard, name)
    # A lone array with a non-standard name, such as test_data without test_labels, counts as left over.
    for part in ("valid", "test"):
        pair = [key for key in (f"x_{part}", f"y_{part}") if key in chosen]
        if len(pair) == 1 and "y_train" in chosen and chosen[pair[0]].lower() not in NAMES:
            del chosen[pair[0]]
    if "x_train" not in chosen:
        raise LoaderError(f"{source} has no array x_train. It has: {listed(names, 20) or 'nothing'}.")
    unused = [name + suffix for name in names if name not in chosen.values()]
    others = "w_, lengths_ or groups_ followed by train, valid or test"
    source.refuse_unread(unused, f"arrays that are none of {', '.join(NAMES)}, nor {others}")
    return chosen


def to_channels_last(x: np.ndarray, layout: str) -> np.ndarray:
    """Return the samples with their channels last. Single numbers and grey images get one channel."""
    if x.ndim in (1, 3):
        return x[..., None]
    return x.transpose(0, 2, 3, 1) if x.ndim == 4 and layout == "NCHW" else x


def checked_samples(x: ArrayLike, who: str) -> np.ndarray:
    """Return `x` as an array, after checking that it holds numbers and is within the limits."""
    try:
        x = np.asanyarray(x)
    except ValueError:
        raise LoaderError(f"The samples of {who} differ in shape. {advice_if_sequences()}") from None
    if x.dtype.kind not in "buif" or x.ndim == 0:
        raise LoaderError(f"{who} must be an array of numbers, not {x.shape} {x.dtype}.")
    require_within_limits(x.shape, who)
    return x


def require_within_limits(shape: tuple[int, ...], who: str) -> None:
    """Raise `LoaderError` if a sample is empty or too large, or if there are too many samples."""
    if not 0 < math.prod(shape[1:]) <= MAX_SAMPLE_VALUES or shape[0] > MAX_SAMPLES:
        raise LoaderError(
            f"{who} has the shape {shape}. A sample holds 1 to {MAX_SAMPLE_VALUES:,} values, "
            f"and a data set at most {MAX_SAMPLES:,} samples."
        )


def named_arrays(given: Mapping[str, Any], who: str, source: Source) -> dict[str, Any]:
    """Return `given` under the standard names, after checking that each x has a y of the same length.

    Two names for one array are an error. A resumed run takes the last, as earlier releases did.
    """
    chosen: dict[str, str] = {}
    for name, standard in _standard_names(name for name in given if given[name] is not None).items():
        if standard not in _KNOWN:
            raise LoaderError(f"{who} has the unknown array {name!r}. {nearest_hint(name, _KNOWN)}")
        if standard in chosen:
            fault = f"{who} has both {chosen[standard]!r} and {name!r}, which are two names for {standard}."
            if source.stored is None:
                raise LoaderError(f"{fault} Keep one.")
            source.findings.add_warning(f"{fault} The stored run goes on with {name!r}.")
        chosen[standard] = name
    arrays = {standard: given[name] for standard, name in chosen.items()}
    if "x_train" not in arrays:
        raise LoaderError(f"{who} has no x_train.")
    if not any(name.startswith("y_") for name in arrays):
        return arrays
    for part in PARTS:
        x, y = arrays.get(f"x_{part}"), arrays.get(f"y_{part}")
        if (x is None) != (y is None):
            present, absent = ("y", "x") if x is None else ("x", "y")
            raise LoaderError(f"{who} has {present}_{part} but no {absent}_{part}.")
        if (samples := length_hint(x)) != (labels := length_hint(y)):
            raise LoaderError(
                f"{who} has {counted(samples, 'sample')} in x_{part}, but {counted(labels, 'label')} in "
                f"y_{part}."
            )
    return arrays


def build_dataset(
    samples: ArraySamples,
    counts: Mapping[str, int],
    arrays: Mapping[str, Any],
    who: str,
    reader: Format,
) -> Dataset:
    """Make a data set of `samples` and the answers, weights and groups in `arrays`.

    `counts` has each set's size.
    """
    answers_by_set = {
        p: _stack_answers(arrays[f"y_{p}"], f"y_{p} of {who}") for p in PARTS if f"y_{p}" in arrays
    }
    if len({(y.shape[1:], y.dtype.kind in "US") for y in answers_by_set.values() if len(y)}) > 1:
        names = ", ".join(f"y_{part}" for part in answers_by_set)
        raise LoaderError(f"The arrays {names} of {who} differ in shape or type.")
    answers = None
    if answers_by_set:  # An empty set is left out, since its array may have any shape and type.
        answers = np.concatenate([y for y in answers_by_set.values() if len(y)] or [answers_by_set["train"]])
    return Dataset(
        samples,
        answers,
        reader,
        [counts.get(part, 0) for part in PARTS],
        description=who,
        answer_source="y_train",
        name_of=sample_namer(counts),
        weights=weights_in(arrays, who),
        groups=groups_in(arrays, who),
    )


def weights_in(arrays: Mapping[str, Any], who: str) -> np.ndarray | None:
    """Return all sample weights from ``w_train`` and so on, or None. A set without weights gets ones."""
    if arrays.keys().isdisjoint(_WEIGHTS):
        return None
    parts = []
    for part in PARTS:
        count = length_hint(arrays.get(f"x_{part}"))
        given = np.asarray(arrays.get(f"w_{part}", np.ones(count)))
        parts.append(given)
        if given.shape != (count,) or given.dtype.kind not in "buif":
            raise LoaderError(
                f"w_{part} of {who} must hold a number for each of {count:,} samples, not {given.shape} "
                f"{given.dtype}."
            )
    return np.concatenate(parts, dtype=float)


def groups_in(arrays: Mapping[str, Any], who: str) -> np.ndarray | None:
    """Return a group number for each sample from ``groups_train`` and so on, or None.

    The samples of a set without such an array get -1.
    """
    counts = {part: length_hint(arrays.get(f"x_{part}")) for part in PARTS}
    given = {part: np.asarray(arrays[f"groups_{part}"]) for part in PARTS if f"groups_{part}" in arrays}
    for part, groups in given.items():
        if groups.shape != (counts[part],):
            raise LoaderError(
                f"groups_{part} of {who} must name a group for each of {counts[part]:,} samples, and has the "
                f"shape {groups.shape}."
            )
    if not given:
        return None
    names = np.concatenate(
        [groups.astype(str) if groups.dtype.hasobject else groups for groups in given.values()]
    )
    numbers = np.full(sum(counts.values()), -1)
    has_group = np.repeat([part in given for part in PARTS], list(counts.values()))
    numbers[has_group] = np.unique_inverse(names).inverse_indices
    return numbers


def _stack_answers(answers: Any, who: str) -> np.ndarray:
    """Return `answers` as an array, or raise an error that names the first row of another shape."""
    try:
        return np.asarray(answers)
    except ValueError:
        shapes = [np.asarray(answer, object).shape for answer in answers]
        odd = next((index for index, shape in enumerate(shapes) if shape != shapes[0]), 0)
        raise LoaderError(f"Row {odd} of {who} has the shape {shapes[odd]}, and row 0 {shapes[0]}.") from None


def sample_namer(counts: Mapping[str, int]) -> Callable[[int], str]:
    """Return a function that names a sample by its array and row. `counts` has the size of each set."""
    return RowNames([(f"x_{part}", range(count)) for part, count in counts.items()], "sample {row} of {who}")
