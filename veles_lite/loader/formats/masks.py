"""Masks as a class number for each pixel, whether they come as grey values, palette entries or colours."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from veles_lite.error import LoaderError
from veles_lite.loader._findings import Findings, counted, listed
from veles_lite.loader._labels import UNLABELLED, are_whole
from veles_lite.loader.formats.dataset import PARTS, Dataset
from veles_lite.loader.formats.decoding import UnreadablePicture, read_header, undecorated
from veles_lite.loader.formats.options import Options
from veles_lite.loader.formats.pairing import Pairs
from veles_lite.loader.formats.pictures import in_parallel, is_readable, picture_dataset

_DEFAULT_SIDE = 128
#: Values below this are class numbers, and keep them even where some are absent.
_MOST_INDEXED = 32
#: Values this near to black or white may be the two, blurred.
_BLUR = 32
_GREY = 0x010101


class _Mask(NamedTuple):
    #: The different values, their colours as 0xRRGGBB, and each pixel's place among them.
    values: np.ndarray
    colours: np.ndarray
    places: np.ndarray
    #: ``"grey"``, ``"colour"``, or the bytes of a palette.
    kind: str | bytes


def mask_dataset(pairs: Pairs, who: str, options: Options, findings: Findings) -> Dataset:
    parts = [pairs.get(part, []) for part in PARTS]
    if not parts[-1]:
        raise LoaderError(f"{who} has no pictures with masks to train on.")
    if options.skip_corrupt:
        files = [mask for part in parts for _, mask in part]
        broken = [
            file
            for file, is_whole in zip(files, in_parallel(is_readable, files), strict=True)
            if not is_whole
        ]
        parts = [[pair for pair in part if pair[1] not in set(broken)] for part in parts]
        if broken:
            findings.doubt(f"Skipped {counted(len(broken), 'unreadable mask')}: {listed(broken)}.")
    pictures, files = (list(side) for side in zip(*(pair for part in parts for pair in part), strict=True))
    options = dataclasses.replace(options, resize=options.resize or "stretch")
    dataset = picture_dataset(
        pictures, list(map(len, parts)), np.arange(len(files)), None, who, options, findings, _DEFAULT_SIDE
    )
    kept = [(pictures[place], files[place]) for place in np.asarray(dataset.answers).tolist()]
    size, files = dataset.reader["image_size"], [file for _, file in kept]
    masks = in_parallel(lambda pair: _read(pair[0], pair[1], size, options.resize == "crop"), kept)
    kinds = {mask.kind for mask in masks}
    if len(kinds) > 1 or kinds == {"colour"}:  # Then only what is seen can be compared.
        are_grey = all((mask.colours == (mask.colours & 255) * _GREY).all() for mask in masks)
        masks = [mask._replace(values=mask.colours & 255 if are_grey else mask.colours) for mask in masks]
        kinds = {"grey" if are_grey else "colour"}
    dataset.answer_source, dataset.name_of = "the mask", files.__getitem__
    return _numbered(dataset, masks, kinds.pop(), options.ignore_label)


def with_masks(dataset: Dataset, ignore_label: Any) -> Dataset:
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
        masks.append(_Mask(found.astype(np.int64), found, places, "grey"))
    dataset = dataclasses.replace(dataset, reader=dict(dataset.reader), findings=dataset.findings.copy())
    return _numbered(dataset, masks, "grey", ignore_label)


def _read(picture: str, file: str, size: Sequence[int], crops: bool) -> _Mask:
    from PIL import Image, ImageOps

    try:
        image, theirs = undecorated(file), read_header(picture).size
    except UnreadablePicture as error:
        raise LoaderError(f"{error} To leave such files out, set skip_corrupt=True.") from None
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
        return _Mask(values.astype(np.int64), _codes(palette[values]), places, palette.tobytes())
    if image.mode[0] in "1LIF" and image.mode != "LA":
        values, places = _distinct(np.asarray(image.convert("L") if image.mode == "1" else image), file)
        if not are_whole(values.astype(float)):
            raise LoaderError(f"The mask {file} holds fractions, which are no classes.")
        return _Mask(values.astype(np.int64), values.astype(np.int64) * _GREY, places, "grey")
    pixels = np.asarray(image.convert("RGBA"))
    # What is painted on a clear layer counts, even in black.
    painted = np.where(pixels[..., :3].any() or pixels[..., 3].all(), _codes(pixels), 255 * _GREY)
    values, places = _distinct(np.where(pixels[..., 3] < 128, 0, painted), file)
    return _Mask(values, values, places, "colour")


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


def _numbered(dataset: Dataset, masks: list[_Mask], kind: str | bytes, ignore_label: Any) -> Dataset:
    findings, spell = dataset.findings, "#{:06x}".format if kind == "colour" else str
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
    palette = {"palette": kind.hex()} if isinstance(kind, bytes) else {}
    dataset.reader["masks"] = {"values": classes.tolist(), "are_colours": kind == "colour", **palette}
    return dataset


def _are_blurred(values: np.ndarray, counts: np.ndarray) -> bool:
    """As JPEG and smooth scaling leave masks of 0 and 255."""
    is_white = (values > 255 - _BLUR) & (values <= 255)
    return is_white.sum() > 2 and counts[is_white | (values < _BLUR)].sum() > 0.75 * counts.sum()


def _void(
    masks: list[_Mask], values: np.ndarray, kind: str | bytes, asked: Any, name_of: Callable[[int], str]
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
