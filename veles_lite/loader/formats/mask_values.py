"""Masks as a class number for each pixel, whether they come as grey values, palette entries or colours."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from veles_lite.error import ConfigError, LoaderError
from veles_lite.loader._findings import listed
from veles_lite.loader._labels import UNLABELLED, are_whole
from veles_lite.loader._settings import is_number
from veles_lite.loader.formats.base import Legend
from veles_lite.loader.formats.dataset import Dataset
from veles_lite.loader.formats.decoding import UnreadablePicture, read_header, undecorated
from veles_lite.loader.formats.options import Options, option
from veles_lite.loader.formats.pictures import unreadable
from veles_lite.loader.formats.source import Source

#: Values below this are class numbers, and keep them even where some are absent.
_MOST_INDEXED = 32
#: Values this near to black or white may be the two, blurred.
_BLUR = 32
_GREY = 0x010101


def _void_value(text: str) -> Any:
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


class Mask(NamedTuple):
    #: The different values, their colours as 0xRRGGBB, and each pixel's place among them.
    values: np.ndarray
    colours: np.ndarray
    places: np.ndarray
    #: ``"grey"``, ``"colour"``, or the bytes of a palette.
    kind: str | bytes


def with_masks(dataset: Dataset, source: Source) -> Dataset:
    """A data set of arrays, with its answers as class numbers. Negative values are unlabelled."""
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
        raise LoaderError(
            f"Masks hold a class number for each pixel, but {dataset.description} has answers of the shape "
            f'{values.shape} and the type {values.dtype}. For a class for each sample, use targets="labels".'
        )
    masks = []
    for index, sample in enumerate(values):
        found, places = _distinct(sample, dataset.name_of(index))
        if not are_whole(found := found.astype(float)):
            odd = (
                found[found != np.floor(found)][:1]
                if np.isfinite(found).all()
                else found[~np.isfinite(found)]
            )
            raise LoaderError(f"The mask of {dataset.name_of(index)} holds {odd.max():g}, which is no class.")
        masks.append(Mask(found.astype(np.int64), found, places, "grey"))
    return numbered(dataset, masks, source)


def read_mask(picture: str, file: str, size: Sequence[int], crops: bool) -> Mask:
    from PIL import Image, ImageOps

    try:
        image, theirs = undecorated(file), read_header(picture).size
    except UnreadablePicture as error:
        raise unreadable(error) from None
    if (own := image.size[::-1]) != theirs:
        hint = " The picture's EXIF orientation counts." * (own == theirs[::-1])
        raise LoaderError(
            f"The mask {file} is {own[0]} x {own[1]} pixels, and its picture {picture} {theirs[0]} x "
            f"{theirs[1]}. Give them one size.{hint}"
        )
    scale: Any = ImageOps.fit if crops else Image.Image.resize
    image = scale(image, tuple(size[::-1]), Image.Resampling.NEAREST)
    if image.mode == "P":
        palette = np.zeros((256, 3), np.uint8)
        entries = image.getpalette() or []
        palette.flat[: len(entries)] = entries
        values, places = _distinct(np.asarray(image), file)
        return Mask(values.astype(np.int64), _codes(palette[values]), places, palette.tobytes())
    if image.mode[0] in "1LIF" and image.mode != "LA":
        values, places = _distinct(np.asarray(image.convert("L") if image.mode == "1" else image), file)
        if not are_whole(values.astype(float)):
            raise LoaderError(f"The mask {file} holds fractions, which are no classes.")
        return Mask(values.astype(np.int64), values.astype(np.int64) * _GREY, places, "grey")
    pixels = np.asarray(image.convert("RGBA"))
    # What is painted on a clear layer counts, even in black.
    painted = np.where(pixels[..., :3].any() or pixels[..., 3].all(), _codes(pixels), 255 * _GREY)
    values, places = _distinct(np.where(pixels[..., 3] < 128, 0, painted), file)
    return Mask(values, values, places, "colour")


def _codes(colours: np.ndarray) -> np.ndarray:
    return colours[..., :3] @ np.array([1 << 16, 1 << 8, 1])


def _distinct(pixels: np.ndarray, who: str) -> tuple[np.ndarray, np.ndarray]:
    values, places = np.unique(pixels, return_inverse=True)
    if len(values) > UNLABELLED + 1:
        raise LoaderError(
            f"{who} has {len(values):,} different values, and a mask at most {UNLABELLED} classes. Save "
            "masks as PNG, without smoothing. If the folders are classes, rename them."
        )
    return values, places.reshape(pixels.shape).astype(np.uint8)


def numbered(dataset: Dataset, masks: list[Mask], source: Source) -> Dataset:
    """`dataset`, with these masks as its answers."""
    kinds = {mask.kind for mask in masks}
    if len(kinds) > 1 or kinds == {"colour"}:  # Then only what is seen can be compared.
        are_grey = all((mask.colours == (mask.colours & 255) * _GREY).all() for mask in masks)
        masks = [mask._replace(values=mask.colours & 255 if are_grey else mask.colours) for mask in masks]
        kinds = {"grey" if are_grey else "colour"}
    kind, findings, ignore_label = kinds.pop(), source.findings, source.options(MaskOptions).ignore_label
    spell = "#{:06x}".format if kind == "colour" else str
    values = np.unique(np.concatenate([mask.values for mask in masks]))
    counts = np.zeros(len(values))
    for mask in masks:
        np.add.at(counts, np.searchsorted(values, mask.values), np.bincount(mask.places.ravel()))
    if kind == "grey" and _are_blurred(values, counts):
        findings.say("The masks are black and white with soft edges, and are cut at 128.")
        masks = [mask._replace(values=np.where(mask.values < 128, 0, 255)) for mask in masks]
        values, counts = np.array([0, 255]), np.ones(2)
    is_void = (values < 0) | (values == _void(masks, values, kind, ignore_label, dataset.name_of))
    if is_void.any():
        findings.say(
            f"Pixels of {listed(list(map(spell, values[is_void].tolist())))} are unlabelled: "
            f"{counts[is_void].sum() / counts.sum():.1%} of all."
            + " If that is a class, set ignore_label=False."
            * (ignore_label is None and is_void[-1].item())
        )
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
    dataset.reader, dataset.targets = dataclasses.replace(dataset.reader, masks=legend), "masks"
    return dataset


def _are_blurred(values: np.ndarray, counts: np.ndarray) -> bool:
    """As JPEG and smooth scaling leave masks of 0 and 255."""
    is_white = (values > 255 - _BLUR) & (values <= 255)
    return is_white.sum() > 2 and counts[is_white | (values < _BLUR)].sum() > 0.75 * counts.sum()


def _void(
    masks: list[Mask], values: np.ndarray, kind: str | bytes, asked: Any, name_of: Callable[[int], str]
) -> int:
    """The value of unlabelled pixels, or -1. By custom it is 255, where the classes count up from 0."""
    if asked is not None:
        return -1 if asked is False else int(_codes(np.array(asked))) if np.ndim(asked) else asked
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
        raise LoaderError(
            f"Some masks are of 0 and 1, as {name_of(with_1[0])}, and others of 0 and 255, as "
            f"{name_of(with_255[0])}. Save them alike. Or set ignore_label=255 if that is unlabelled, or "
            "ignore_label=False if it is a class."
        )
    return 255
