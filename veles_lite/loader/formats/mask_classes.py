"""Reads masks and turns their grey values, palette entries or colours into a class number for each pixel.

Grey masks that were smoothed or saved as JPEG have extra values along their edges. Those are rounded to the
*levels*, which are the values that fill whole areas.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from veles_lite.error import LoaderError
from veles_lite.loader.formats.base import Legend
from veles_lite.loader.formats.dataset import Dataset
from veles_lite.loader.formats.image_decoding import Decoding, UnreadableImage, read_header, read_raw_image
from veles_lite.loader.formats.images import with_skipping_advice
from veles_lite.loader.formats.options import Options, option
from veles_lite.loader.formats.source import Source
from veles_lite.settings import Check, integer
from veles_lite.sizing import Sizing
from veles_lite.support.remedies import keyword, remedy
from veles_lite.support.text import listed
from veles_lite.tasks import Masks
from veles_lite.tasks.classes import are_whole
from veles_lite.tasks.masks import UNLABELLED

if TYPE_CHECKING:
    from PIL.Image import Image as PILImage

#: Multiplying a grey value by this gives its colour as 0xRRGGBB.
_GREY = 0x010101
#: JPEG compression changes the values within a flat area by up to this much.
_JPEG_NOISE = 16
#: If all values are below this, they are taken as the class numbers, even if some never occur.
_MAX_CLASS_NUMBER = 32
#: JPEG compression changes the values at an edge by up to this much.
_JPEG_BLUR = 32
#: A value fills areas if more than this share of its pixels have equal neighbours. Otherwise it is a *line
#: value*, which is either a class that is drawn as lines, or a part of blurred edges.
_MIN_FLAT_SHARE = 0.2
#: If there are more line values than this, they are taken for blurred edges.
_MAX_LINE_CLASSES = 8


class Mask(NamedTuple):
    """One mask, stored as its distinct values and an index into them for each pixel."""

    #: The distinct values, and their colours as 0xRRGGBB.
    values: np.ndarray
    colours: np.ndarray
    #: Each pixel's index into `values`.
    indices: np.ndarray
    #: ``"grey"``, ``"colour"``, or the bytes of the palette.
    kind: str | bytes
    #: The result of `_neighbour_shares`, if the mask came from a file.
    neighbour_shares: np.ndarray | None = None
    #: Whether the file is a JPEG.
    is_lossy: bool = False
    #: Whether the file's size differs from that of its image.
    has_another_size: bool = False


def read_mask(image_file: str, file: str, decoding: Decoding) -> Mask:
    """Read the mask `file` at the size to which `decoding` scales its image, which is in `image_file`."""
    try:
        image, image_size = read_raw_image(file), read_header(image_file).size
    except UnreadableImage as error:
        raise with_skipping_advice(error) from None
    (height, width), (image_height, image_width) = image.size[::-1], image_size
    # The proportions may differ by the rounding of a side.
    if abs(height * image_width - width * image_height) >= max(height, width, *image_size):
        hint = " The image's EXIF orientation counts." if (width, height) == image_size else ""
        raise LoaderError(
            f"The mask {file} is {height} x {width} pixels, and its image {image_file} {image_height} x "
            f"{image_width}. Give them the same proportions.{hint}"
        )
    mask = _parse_mask(_resize_like_image(image, decoding), file)
    # Upscaling would make every pixel look flat, so the smaller version is examined.
    small = mask if height * width >= mask.indices.size else _parse_mask(image, file)
    _, in_mask, in_small = np.intersect1d(mask.values, small.values, return_indices=True)
    neighbour_shares = np.zeros((len(mask.values), 3))
    neighbour_shares[in_mask] = _neighbour_shares(small)[in_small]
    is_lossy = file.lower().endswith((".jpg", ".jpeg"))
    return mask._replace(
        neighbour_shares=neighbour_shares, is_lossy=is_lossy, has_another_size=(height, width) != image_size
    )


def _neighbour_shares(mask: Mask) -> np.ndarray:
    """Return three shares of all pixels for each value, which tell classes from blurred edges.

    The three columns count the pixels of that value that are flat (all four neighbours are equal to it),
    nearly flat (equal up to JPEG's noise), and on a slope (one neighbour is lower, and another is higher).
    """
    pixels, inner = mask.values[mask.indices].astype(np.int32), mask.indices[1:-1, 1:-1]
    neighbours = np.array([pixels[:-2, 1:-1], pixels[2:, 1:-1], pixels[1:-1, :-2], pixels[1:-1, 2:]])
    differences = neighbours - pixels[1:-1, 1:-1]
    down, up = -differences.min(0), differences.max(0)
    is_flat = (down == 0) & (up == 0)
    is_nearly_flat = (down <= _JPEG_NOISE) & (up <= _JPEG_NOISE)
    is_on_slope = (down > 0) & (up > 0)
    counts = [
        np.bincount(inner[chosen], minlength=len(mask.values))
        for chosen in (is_flat, is_nearly_flat, is_on_slope)
    ]
    return np.transpose(counts) / pixels.size


def _resize_like_image(image: PILImage, decoding: Decoding) -> PILImage:
    """Resize and crop a mask as `decoding` does its image, but by nearest neighbour."""
    from PIL import Image, ImageOps

    size, resize = decoding.image_size, decoding.resize
    assert size is not None
    if not isinstance(resize, Sizing):
        scale: Any = ImageOps.fit if resize == "crop" else Image.Image.resize
        return scale(image, size[::-1], Image.Resampling.NEAREST)
    top, left, bottom, right = resize.at(size).region((image.height, image.width))
    # Padding becomes class 0, since the image is blank there.
    return image.transform(
        size[::-1], Image.Transform.EXTENT, (left, top, right, bottom), Image.Resampling.NEAREST
    )


def _parse_mask(image: PILImage, file: str) -> Mask:
    """Make a `Mask` of a PIL image with a palette, grey values or colours."""
    if image.mode == "P":
        palette = np.zeros((256, 3), np.uint8)
        entries = image.getpalette() or []
        palette.flat[: len(entries)] = entries
        values, indices = _distinct_values(np.asarray(image), file)
        return Mask(values.astype(np.int64), _colour_codes(palette[values]), indices, palette.tobytes())
    if image.mode[0] in "1LIF" and image.mode != "LA":  # These are the grey modes without alpha.
        values, indices = _distinct_values(
            np.asarray(image.convert("L") if image.mode == "1" else image), file
        )
        if not are_whole(values.astype(float)):
            raise LoaderError(f"The mask {file} holds fractions, which are not classes.")
        return Mask(values.astype(np.int64), values.astype(np.int64) * _GREY, indices, "grey")
    pixels = np.asarray(image.convert("RGBA"))
    # Transparent pixels are the background, 0. If the only paint is black, it must count as white to differ.
    painted = np.where(pixels[..., :3].any() or pixels[..., 3].all(), _colour_codes(pixels), 255 * _GREY)
    values, indices = _distinct_values(np.where(pixels[..., 3] < 128, 0, painted), file)
    return Mask(values, values, indices, "colour")


def _colour_codes(colours: np.ndarray) -> np.ndarray:
    """Return each RGB colour as the number 0xRRGGBB."""
    return colours[..., :3] @ np.array([1 << 16, 1 << 8, 1])


def _distinct_values(pixels: np.ndarray, who: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct values of a mask, and each pixel's index into them."""
    values, indices = np.unique(pixels, return_inverse=True)
    if len(values) > UNLABELLED + 1:
        raise LoaderError(
            f"{who} has {len(values):,} different values, and a mask at most {UNLABELLED} classes. Save "
            "masks as PNG, without smoothing."
        )
    return values, indices.reshape(pixels.shape).astype(np.uint8)


def _parse_ignore_label(text: str) -> int | list[int]:
    """Parse the command line's ``ignore_label``: a value, a colour as R,G,B, or ``none``."""
    if text.lower() in ("none", "false"):
        return False
    if not re.fullmatch(r"\d+(,\d+,\d+)?", text):
        raise ValueError(f"must be like 255, 224,224,192 or none, not {text!r}")
    return [int(part) for part in text.split(",")] if "," in text else int(text)


def _as_pixel(value: int | Sequence[int]) -> int | list[int]:
    """Check that `value` is one whole number or three."""
    if isinstance(value, list | tuple) and len(value) == 3:
        return list(map(integer().convert, value))
    return integer().convert(value)


@dataclasses.dataclass
class MaskOptions(Options):
    """The reading setting for masks."""

    TITLE = "masks"

    ignore_label: int | list[int] | None = option(
        None,
        "the value or colour of unlabelled pixels",
        parse=_parse_ignore_label,
        metavar="VALUE|R,G,B|none",
    )

    def __post_init__(self) -> None:
        if self.ignore_label is not None and self.ignore_label is not False:
            check = Check("a pixel's value, (red, green, blue) or False", _as_pixel)
            self.ignore_label = check(self.ignore_label, "ignore_label")


def convert_array_masks(dataset: Dataset, source: Source) -> Dataset:
    """Turn the answers of a data set of arrays into masks of class numbers. Negative means unlabelled."""
    values = np.asarray(dataset.answers)
    if values.ndim == 4 and values.shape[1] == 1:  # PyTorch has the channel first.
        values = values[:, 0]
    has_channels = values.ndim == 4 and values.shape[3] > 1
    if has_channels and np.isin(values, (0, 1)).all() and (values.sum(3) == 1).all():  # They are one-hot.
        values = values.argmax(3)
    if values.ndim > 2 and values.shape[-1] == 1:
        values = values[..., 0]
    if values.ndim not in (2, 3) or values.dtype.kind not in "buif":
        advice = remedy("For a class for each sample, set {}.", keyword("targets", "labels"))
        raise LoaderError(
            f"Masks hold a class number for each pixel, but {dataset.description} has answers of the shape "
            f"{values.shape} and the type {values.dtype}. {advice}"
        )
    masks = []
    for index, sample in enumerate(values):
        found, indices = _distinct_values(sample, dataset.name_of(index))
        found = found.astype(float)
        if not are_whole(found):
            wrong = next(value for value in found if not are_whole(value))
            raise LoaderError(f"The mask of {dataset.name_of(index)} holds {wrong:g}, which is no class.")
        masks.append(Mask(found.astype(np.int64), found, indices, "grey"))
    return number_mask_classes(dataset, masks, source)


def number_mask_classes(dataset: Dataset, masks: list[Mask], source: Source) -> Dataset:
    """Number the classes in `masks`, make them the answers of `dataset`, and return it."""
    masks, kind = _make_comparable(masks)
    findings, ignore_label = source.findings, source.options(MaskOptions).ignore_label
    name_of_value = "#{:06x}".format if kind == "colour" else str

    values, counts = _count_values(masks)
    levels = None
    if kind == "grey" and source.stored is None:
        levels = _class_levels(masks, values, counts)
    elif kind == "grey" and source.stored is not None:
        levels = _stored_levels(source.stored.reader.masks, values, ignore_label)
    if levels is not None:
        findings.add_fact(f"The masks have soft edges, and are rounded to {listed(levels.tolist())}.")
        masks = [mask._replace(values=_round_to_levels(mask.values, levels)) for mask in masks]
        values, counts = _count_values(masks)

    unlabelled = _unlabelled_value(masks, values, kind, ignore_label, dataset.name_of)
    is_unlabelled = (values < 0) | (values == unlabelled)
    if is_unlabelled.any():
        shown = [
            "edges" if x == -1 and levels is not None else name_of_value(x)
            for x in values[is_unlabelled].tolist()
        ]
        share = counts[is_unlabelled].sum() / counts.sum()
        is_guessed = ignore_label is None and is_unlabelled[-1]  # The highest value is then 255.
        advice = remedy(" If that is a class, set {}.", keyword("ignore_label", False)) if is_guessed else ""
        findings.add_fact(f"Pixels of {listed(shown)} are unlabelled: {share:.1%} of all.{advice}")

    classes = _class_values(values[~is_unlabelled], counts[~is_unlabelled], kind == "colour", masks, dataset)
    numbers = np.where(is_unlabelled, UNLABELLED, np.searchsorted(classes, values)).astype(np.uint8)
    dataset.answers = np.stack(
        [numbers[np.searchsorted(values, mask.values)][mask.indices] for mask in masks]
    )
    dataset.label_names = list(map(name_of_value, classes.tolist()))
    palette = kind.hex() if isinstance(kind, bytes) else None
    legend = Legend(tuple(classes.tolist()), kind == "colour", palette)
    dataset.reader, dataset.targets = dataclasses.replace(dataset.reader, masks=legend), Masks.NAME
    return dataset


def _make_comparable(masks: list[Mask]) -> tuple[list[Mask], str | bytes]:
    """Return the masks with comparable values, and their `Mask.kind`. Mixed kinds are compared by colour."""
    kinds = {mask.kind for mask in masks}
    if len(kinds) == 1 and kinds != {"colour"}:
        return masks, kinds.pop()
    if all((mask.colours == (mask.colours & 255) * _GREY).all() for mask in masks):
        return [mask._replace(values=mask.colours & 255) for mask in masks], "grey"
    return [mask._replace(values=mask.colours) for mask in masks], "colour"


def _stored_levels(
    legend: Legend | None, values: np.ndarray, ignore_label: int | list[int] | None
) -> np.ndarray | None:
    """Return a resumed run's grey levels if the masks have other `values` too, as soft edges give."""
    if legend is None or legend.values[-1] < _MAX_CLASS_NUMBER:
        return None
    known = [*legend.values, UNLABELLED, *np.ravel(ignore_label or 0)]
    return np.array(legend.values) if len(np.setdiff1d(values[values >= 0], known)) else None


def _class_values(
    values: np.ndarray, counts: np.ndarray, are_colours: bool, masks: list[Mask], dataset: Dataset
) -> np.ndarray:
    """Return the pixel value of each class, given the labelled `values` that occur and their `counts`."""
    if len(values) < 2:
        raise LoaderError(f"The masks of {dataset.description} hold fewer than 2 classes: {values.tolist()}.")
    are_class_numbers = not are_colours and _are_class_numbers(values)
    # Smoothing leaves many colours, half of which together cover under 1% of the pixels.
    are_smooth = len(values) > 8 and np.sort(counts)[: len(values) // 2 + 1].sum() < 0.01 * counts.sum()
    class_count = values[-1] + 1 if are_class_numbers else len(values)
    if class_count > UNLABELLED or (are_smooth and are_colours):
        most_varied = max(range(len(masks)), key=lambda index: len(masks[index].values))
        raise LoaderError(
            f"The masks have {len(values):,} different values, {len(masks[most_varied].values)} in "
            f"{dataset.name_of(most_varied)} alone. Save them as PNG, without smoothing, with at most "
            f"{UNLABELLED} classes."
        )
    return np.arange(class_count) if are_class_numbers else values


def _are_class_numbers(values: np.ndarray) -> bool:
    """Return whether these sorted values count classes from 0, as opposed to greys such as 0, 128 and 255."""
    return bool(values[-1] < max(_MAX_CLASS_NUMBER, 2 * len(values)))


def _unlabelled_value(
    masks: list[Mask],
    values: np.ndarray,
    kind: str | bytes,
    requested: int | list[int] | None,
    name_of: Callable[[int], str],
) -> int:
    """Return the value of unlabelled pixels, or -1 for none. `requested` is the setting ``ignore_label``.

    By convention it is 255 if the other values count up from 0.
    """
    if requested is not None:
        if requested is False:
            return -1
        return int(_colour_codes(np.array(requested))) if isinstance(requested, list) else requested
    others = values[(values >= 0) & (values != 255)]
    if kind == "colour" or 255 not in values or len(others) < 2 or not _are_class_numbers(others):
        return -1
    with_1, with_255 = ([n for n, mask in enumerate(masks) if value in mask.values] for value in (1, 255))
    if others.tolist() == [0, 1] and set(with_1).isdisjoint(with_255):
        terms = keyword("ignore_label", 255), keyword("ignore_label", False)
        advice = remedy("Or set {} if that is unlabelled, or {} if it is a class.", *terms)
        raise LoaderError(
            f"Some masks are of 0 and 1, as {name_of(with_1[0])}, and others of 0 and 255, as "
            f"{name_of(with_255[0])}. Save them alike. {advice}"
        )
    return 255


def _count_values(masks: list[Mask]) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct values of all masks, and the number of pixels that have each."""
    values = np.unique(np.concatenate([mask.values for mask in masks]))
    counts = np.zeros(len(values))
    for mask in masks:
        np.add.at(counts, np.searchsorted(values, mask.values), np.bincount(mask.indices.ravel()))
    return values, counts


def _class_levels(masks: list[Mask], values: np.ndarray, counts: np.ndarray) -> np.ndarray | None:
    """Return the true class values of grey masks with blurred edges, or None if all `values` are classes."""
    if masks[0].neighbour_shares is None:  # Masks from arrays are taken to be exact.
        return None
    is_lossy = any(mask.is_lossy for mask in masks)
    labelled = values if is_lossy else values[values != UNLABELLED]
    if labelled.max(initial=0) < _JPEG_BLUR:  # Values so close together are class numbers, not greys.
        if is_lossy and len(values) > 1:
            raise LoaderError("The masks are class numbers, which JPEG has not kept apart. Save them as PNG.")
        return None
    sums = np.zeros((len(values), 3))
    for mask in masks:
        np.add.at(
            sums, np.searchsorted(values, mask.values), np.asarray(mask.neighbour_shares) * mask.indices.size
        )
    flat, nearly_flat, on_slopes = sums.T
    is_line = flat <= _MIN_FLAT_SHARE * counts
    if is_lossy:
        is_blurred = is_line.any()
    else:
        # A few classes may be drawn as lines. A blurred edge has many values, or lies between two others.
        lie_on_slopes = on_slopes[is_line].sum() > counts[is_line].sum() / 2
        are_edges = is_line.sum() > _MAX_LINE_CLASSES or lie_on_slopes
        is_blurred = are_edges and is_line.sum() > max(2, np.sum(~is_line))
    if not is_blurred or nearly_flat.sum() <= _MIN_FLAT_SHARE * counts.sum():
        return None
    return _levels_by_area(values, nearly_flat, fills_areas=nearly_flat > _MIN_FLAT_SHARE * counts)


def _levels_by_area(values: np.ndarray, areas: np.ndarray, fills_areas: np.ndarray) -> np.ndarray:
    """Pick the levels among blurred `values`, starting with the value whose flat area is the largest."""
    levels: dict[int, float] = {}  # This maps each level to its area.
    for area, value in sorted(zip(areas[fills_areas], values[fills_areas].tolist(), strict=True))[::-1]:
        # The noise of a large class can fill small areas, so values near it are not new classes.
        near = (
            abs(value - level) <= (_JPEG_BLUR if area < level_area / 4 else _JPEG_NOISE)
            for level, level_area in levels.items()
        )
        if not any(near):
            levels[value] = area
    # A class of thin lines fills no area, but it shows as the lowest or the highest value.
    ends = [
        end for end in values[[0, -1]].tolist() if all(abs(end - level) > 2 * _JPEG_BLUR for level in levels)
    ]
    found = np.array([*levels, *ends])
    found[found <= _JPEG_NOISE] = 0  # Nearly black and nearly white are meant to be exact.
    found[abs(found - 255) <= _JPEG_NOISE] = 255
    return np.unique(found)


def _round_to_levels(values: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Round `values` to the nearest level. With more than two levels, a value far from all becomes -1."""
    distances = np.abs(values[:, None] - levels)
    return np.where((distances.min(1) > _JPEG_BLUR) & (len(levels) > 2), -1, levels[distances.argmin(1)])
