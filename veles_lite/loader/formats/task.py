"""What a data set's answers ask of a net, and what looks odd about them."""

from __future__ import annotations

import numpy as np

from veles_lite.error import LoaderError
from veles_lite.loader._digests import digests_of
from veles_lite.loader._findings import Findings, counted, listed, quoted
from veles_lite.loader._labels import UNLABELLED, are_whole, as_labels, as_tags
from veles_lite.loader.formats.dataset import Dataset
from veles_lite.loader.splitting.copies import are_observations

#: Whole numbers are taken for classes if there are at most this many different ones.
_MOST_GUESSED_CLASSES = 30
_ENOUGH_SAMPLES, _LONG_TABLE = 10, 5000


def suitable_targets(dataset: Dataset) -> str:
    answers = dataset.answers
    if answers is None:
        return "input"
    if dataset.targets is not None:
        return dataset.targets
    if answers.ndim == 2 and answers.shape[1] > 1 and answers.dtype.kind in "buif":
        is_one_hot = not dataset.label_names and (answers.sum(1) == 1).all()
        if np.isin(answers, (0, 1)).all() and not is_one_hot:
            return "tags"
    if dataset.label_names or answers.dtype.kind not in "uif":
        return "labels"
    try:
        classes = np.unique(as_labels(answers)) if are_whole(answers) else None
    except LoaderError:  # Several numbers for each sample.
        classes = None
    if classes is None or 2 * len(classes) > len(answers):
        return "values"
    is_typed = answers.dtype.kind != "f" or answers[0].size > 1
    are_codes = is_typed and classes[0] in (0, 1) and classes[-1] - classes[0] == len(classes) - 1
    return "labels" if len(classes) <= _MOST_GUESSED_CLASSES or are_codes else "values"


def has_repeated_cases(dataset: Dataset, targets: str) -> bool:
    """Whether most rows of a long table repeat others, and not as copies. The loader gets the digests too."""
    samples = dataset.samples
    is_long_table = dataset.reader.NAME == "table" and len(samples) >= _LONG_TABLE
    if (
        not is_long_table
        or targets not in ("labels", "tags")
        or np.ndim(answers := np.asarray(dataset.answers)) > 1
    ):
        return False
    digests = samples.digests = digests_of(samples) if samples.digests is None else samples.digests
    is_mostly = 2 * len(np.unique(digests)) < len(digests)
    return is_mostly and are_observations(digests, np.unique(answers, return_inverse=True)[1])


def findings_of(dataset: Dataset, targets: str) -> Findings:
    """What is predicted and as what, then all that the reader found."""
    findings, answers = dataset.findings.copy(), dataset.answers
    source = dataset.answer_source or "the label"
    if dataset.reader.masks and targets not in ("masks", "input"):
        raise LoaderError(
            f'{dataset.description} holds pictures and their masks: use loss_function="pixels", as the '
            "workflow of 'veles-lite new' does. If its folders are classes, rename them."
        )
    if targets == "input" or answers is None:
        task = "the input itself" + ", since the data has no labels" * (answers is None)
    elif targets == "values":
        shape = " x ".join(map(str, answers.shape[1:]))
        task = f"{source} as " + ("a number" if answers[:1].size == 1 else f"{shape} numbers")
        if answers.dtype.kind in "uif" and answers.size:
            task += f", from {answers.min():.6g} to {answers.max():.6g}"
            task += '. If they are classes, set targets="labels"' * (answers.ndim == 1 and are_whole(answers))
            are_like_masks = answers.dtype.kind != "f" and answers.shape[1:3] == dataset.samples.shape[1:3]
            task += '. If they are masks, set targets="masks"' * (answers.ndim > 2 and are_like_masks)
    elif targets == "tags":
        task = f"{source} as {_tags(dataset, answers)}"
    elif targets == "masks":
        task = f"for each {'step' if dataset.reader.form else 'pixel'} {_pixel_classes(dataset, answers)}"
    else:
        task = f"{source} as {_classes(dataset, source, findings)}"
    if dataset.weights is not None:
        findings.say(
            f"Samples count by their weights, from {dataset.weights.min():g} to {dataset.weights.max():g}."
        )
    findings.facts.insert(0, f"Predicts {task}.")
    return findings


def _tags(dataset: Dataset, answers: np.ndarray) -> str:
    values, names = as_tags(answers, dataset.label_names, dataset.name_of)
    if values.ndim > 2:
        return f"yes or no at each of {' x '.join(map(str, values.shape[1:]))} places"
    shares = values.mean(0)
    if len(shares) == 1:
        return f"yes or no, where {quoted(names[1])} is yes ({shares[0]:.1%}) and {quoted(names[0])} is no"
    return f"yes or no each, with these shares of yes: {listed([f'{share:.1%}' for share in shares])}"


def _pixel_classes(dataset: Dataset, masks: np.ndarray) -> str:
    if dataset.reader.masks is None:
        raise LoaderError(
            f"{dataset.description} has no masks. Put the pictures in a folder images, and under the same "
            "names their masks in a folder masks; or give arrays."
        )
    names = dataset.label_names or []
    counts = sum(np.bincount(mask.ravel(), minlength=UNLABELLED + 1) for mask in masks)
    shares = [
        f"{name} ({count / masks.size:.1%})" for name, count in zip(names, np.array(counts), strict=False)
    ]
    return f"one of {len(names)} classes, which in the masks are {listed(shares)}"


def _classes(dataset: Dataset, source: str, findings: Findings) -> str:
    first, names = sum(dataset.class_lengths[:-1]), dataset.label_names
    labels = as_labels(dataset.answers)[first:]
    classes, places, counts = np.unique(labels, return_index=True, return_counts=True)
    shown = [quoted(names[label]) if names else repr(label) for label in classes.tolist()]
    if len(labels) >= _ENOUGH_SAMPLES and 2 * len(classes) > len(labels):
        findings.doubt(
            f"There are {len(classes):,} classes in {len(labels):,} samples, such as {listed(shown, 3)}. "
            f"Is {source} "
            'what to predict? If it holds numbers, set targets="values".'
        )
    elif len(labels) >= _ENOUGH_SAMPLES and len(lone := np.flatnonzero(counts == 1)):
        where = [f"{shown[place]} ({dataset.name_of(first + int(places[place]))})" for place in lone]
        findings.doubt(
            f"{counted(len(lone), 'class has', 'classes have')} only one sample: {listed(where, 3)}."
        )
    hint = '. If they are amounts, set targets="values"' * (
        not names and labels.dtype.kind in "ui" and len(classes) > 2
    )
    return f"one of {counted(len(classes), 'class', 'classes')}: {listed(shown)}{hint}"
