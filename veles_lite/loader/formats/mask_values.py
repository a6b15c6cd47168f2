"""Reads masks and turns their grey values, palette entries or colours into a class number for each pixel.

Grey masks that were smoothed or saved as JPEG have extra values along their edges. Those are rounded to the
values that fill whole areas.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from veles_lite.error import ConfigError, LoaderError
from veles_lite.loader.formats.base import Legend
from veles_lite.loader.formats.dataset import Dataset
from veles_lite.loader.formats.mask_files import GREY, Mask, colour_codes, distinct_values
from veles_lite.loader.formats.options import Options, option
from veles_lite.loader.formats.soft_edges import counted_values, levels_of, rounded
from veles_lite.loader.formats.source import Source
from veles_lite.loader.settings import is_number
from veles_lite.support.remedies import remedy, setting
from veles_lite.support.text import listed
from veles_lite.tasks import Masks
from veles_lite.tasks.classes import are_whole
from veles_lite.tasks.masks import UNLABELLED

#: If all values are below this, they are taken as the class numbers, even if some never occur.
_MOST_INDEXED = 32


def _void_value(text: str) -> Any:
    """Parse the command line's ``ignore_label``: a value, a colour as R,G,B, or ``none``."""
    if text.lower() in ("none", "false"):
        return False
    if not re.fullmatch(r"\d+(,\d+,\d+)?", text):
        raise ValueError(f"must be like 255, 224,224,192 or none, not {text!r}")
    return [int(part) for part in text.split(",")] if "," in text else int(text)


@dataclasses.dataclass
class MaskOptions(Options):
    TITLE = "masks"

    ignore_label: Any = option(
        None, "the value or colour of unlabelled pixels", parse=_void_value, metavar="VALUE|R,G,B|none"
    )

    def __post_init__(self) -> None:
        void = self.ignore_label
        parts = void if isinstance(void, list | tuple) and len(void) == 3 else [void]
        if not (void is None or void is False or all(is_number(x) and x % 1 == 0 for x in parts)):
            raise ConfigError(f"ignore_label is a pixel's value, (red, green, blue) or False, not {void!r}.")


def with_masks(dataset: Dataset, source: Source) -> Dataset:
    """Turn the answers of a data set of arrays into masks of class numbers.

    Negative values are unlabelled.
    """
    values = np.asarray(dataset.answers)
    values = values[:, 0] if values.ndim == 4 and values.shape[1] == 1 else values
    if (
        values.ndim == 4
        and values.shape[3] > 1
        and np.isin(values, (0, 1)).all()
        and (values.sum(3) == 1).all()
    ):
        values = values.argmax(3)
    values = values[..., 0] if values.ndim > 2 and values.shape[-1] == 1 else values
    if values.ndim not in (2, 3) or values.dtype.kind not in "buif":
        advice = remedy("For a class for each sample, set {}.", setting("targets", "labels"))
        raise LoaderError(
            f"Masks hold a class number for each pixel, but {dataset.description} has answers of the shape "
            f"{values.shape} and the type {values.dtype}. {advice}"
        )
    masks = []
    for index, sample in enumerate(values):
        found, places = distinct_values(sample, dataset.name_of(index))
        if not are_whole(found := found.astype(float)):
            odd = (
                found[found != np.floor(found)][:1]
                if np.isfinite(found).all()
                else found[~np.isfinite(found)]
            )
            raise LoaderError(f"The mask of {dataset.name_of(index)} holds {odd.max():g}, which is no class.")
        masks.append(Mask(found.astype(np.int64), found, places, "grey"))
    return numbered(dataset, masks, source)


def numbered(dataset: Dataset, masks: list[Mask], source: Source) -> Dataset:
    """Number the classes in `masks`, make them the answers of `dataset`, and return it."""
    kinds = {mask.kind for mask in masks}
    if len(kinds) > 1 or kinds == {"colour"}:  # Mixed kinds can be compared only by their colours.
        are_grey = all((mask.colours == (mask.colours & 255) * GREY).all() for mask in masks)
        masks = [mask._replace(values=mask.colours & 255 if are_grey else mask.colours) for mask in masks]
        kinds = {"grey" if are_grey else "colour"}
    kind, findings, ignore_label = kinds.pop(), source.findings, source.options(MaskOptions).ignore_label
    spell = "#{:06x}".format if kind == "colour" else str
    values, counts = counted_values(masks)
    levels = None
    if kind == "grey" and source.stored is None:
        levels = levels_of(masks, values, counts)
    elif kind == "grey" and source.stored is not None and (legend := source.stored.reader.masks):
        strangers = np.setdiff1d(
            values[values >= 0], [*legend.values, UNLABELLED, *np.ravel(ignore_label or 0)]
        )
        levels = np.array(legend.values) if len(strangers) and legend.values[-1] >= _MOST_INDEXED else None
    if levels is not None:
        findings.say(f"The masks have soft edges, and are rounded to {listed(levels.tolist())}.")
        masks = [mask._replace(values=rounded(mask.values, levels)) for mask in masks]
        values, counts = counted_values(masks)
    is_void = (values < 0) | (values == _void(masks, values, kind, ignore_label, dataset.name_of))
    if is_void.any():
        shown = [
            spell(value) if value != -1 or levels is None else "edges" for value in values[is_void].tolist()
        ]
        is_guessed, share = ignore_label is None and is_void[-1], counts[is_void].sum() / counts.sum()
        advice = remedy(" If that is a class, set {}.", setting("ignore_label", False)) if is_guessed else ""
        findings.say(f"Pixels of {listed(shown)} are unlabelled: {share:.1%} of all.{advice}")
    classes, counts = values[~is_void], counts[~is_void]
    if len(classes) < 2:
        raise LoaderError(
            f"The masks of {dataset.description} hold fewer than 2 classes: {classes.tolist()}."
        )
    is_indexed = kind != "colour" and classes[-1] < max(_MOST_INDEXED, 2 * len(classes))
    are_smooth = len(classes) > 8 and np.sort(counts)[: len(classes) // 2 + 1].sum() < 0.01 * counts.sum()
    if (
        len(classes) > UNLABELLED
        or (are_smooth and kind == "colour")
        or (is_indexed and classes[-1] >= UNLABELLED)
    ):
        richest = max(range(len(masks)), key=lambda index: len(masks[index].values))
        raise LoaderError(
            f"The masks have {len(classes):,} different values, {len(masks[richest].values)} in "
            f"{dataset.name_of(richest)} alone. Save them as PNG, without smoothing, with at most "
            f"{UNLABELLED} classes."
        )
    classes = np.arange(classes[-1] + 1) if is_indexed else classes
    numbers = np.where(is_void, UNLABELLED, np.searchsorted(classes, values)).astype(np.uint8)
    dataset.answers = np.stack([numbers[np.searchsorted(values, mask.values)][mask.places] for mask in masks])
    dataset.label_names = list(map(spell, classes.tolist()))
    legend = Legend(
        tuple(classes.tolist()), kind == "colour", kind.hex() if isinstance(kind, bytes) else None
    )
    dataset.reader, dataset.targets = dataclasses.replace(dataset.reader, masks=legend), Masks.NAME
    return dataset


def _void(
    masks: list[Mask], values: np.ndarray, kind: str | bytes, asked: Any, name_of: Callable[[int], str]
) -> int:
    """Return the value of unlabelled pixels, or -1 for none. `asked` is the setting ``ignore_label``.

    By convention it is 255 if the other values count up from 0.
    """
    if asked is not None:
        return -1 if asked is False else int(colour_codes(np.array(asked))) if np.ndim(asked) else asked
    others = values[(values >= 0) & (values != 255)]
    if (
        kind == "colour"
        or len(others) < 2
        or 255 not in values
        or others[-1] >= max(_MOST_INDEXED, 2 * len(others))
    ):
        return -1
    with_1, with_255 = ([n for n, mask in enumerate(masks) if value in mask.values] for value in (1, 255))
    if others.tolist() == [0, 1] and set(with_1).isdisjoint(with_255):
        terms = setting("ignore_label", 255), setting("ignore_label", False)
        advice = remedy("Or set {} if that is unlabelled, or {} if it is a class.", *terms)
        raise LoaderError(
            f"Some masks are of 0 and 1, as {name_of(with_1[0])}, and others of 0 and 255, as "
            f"{name_of(with_255[0])}. Save them alike. {advice}"
        )
    return 255
