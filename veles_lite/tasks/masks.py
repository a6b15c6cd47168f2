"""Segmentation: a class for each pixel of an image, or for each step of a sequence."""

from __future__ import annotations

import base64
import colorsys
import contextlib
import io
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from veles_lite.error import LoaderError
from veles_lite.support.remedies import keyword, remedy
from veles_lite.support.text import listed
from veles_lite.tasks.base import Cell, Frame, Gallery, Given, Recipe, Shape, Takes, Task
from veles_lite.tasks.classes import class_name
from veles_lite.tasks.metrics import Metric
from veles_lite.tasks.tallies import ClassTally, Tally

if TYPE_CHECKING:
    from veles_lite.loader.findings import Findings
    from veles_lite.loader.formats.base import Legend
    from veles_lite.loader.formats.dataset import Dataset

#: The value of a mask's pixels that have no class.
UNLABELLED = 255
#: The opacity of an overlay, and the grey that stands for the background in the server's legend.
_OPACITY, _GREY = 0.65, 127
#: The key and the value of a PNG text entry that marks the masks that `Masks.file` writes.
_SOFTWARE_MARK = "Software", "veles_lite"
#: To bound the memory, the probabilities of a large image are scaled in strips of about this many pixels.
_STRIP_PIXELS = 1 << 20


class Masks(Task):
    """The task ``"masks"``: each pixel has a class. The answers' last axis holds the probabilities."""

    NAME, PRIORITY = "masks", -5
    TAKES, PER_PIXEL = Takes.MASK, True
    LOSS, ACTIVATION = "pixels", "softmax"
    ALSO_CALLED = ("labels", "values", "tags")
    RECIPE = Recipe(weighs_classes=True, loss_settings={"dice": 1}, minibatch_size=8, epochs=20)
    SPEC = ".1%"
    LOCATES, SUFFIX, MEDIA_TYPE = True, ".png", "image/png"

    @classmethod
    def describe(cls, dataset: Dataset, findings: Findings) -> str:
        if dataset.reader.masks is None:
            raise LoaderError(
                f"{dataset.description} has no masks. Put the images in a folder images, and under the "
                "same names their masks in a folder masks; or give arrays."
            )
        names, masks = dataset.label_names or [], np.asarray(dataset.answers)
        counts = np.array(sum(np.bincount(mask.ravel(), minlength=UNLABELLED + 1) for mask in masks))
        shares = [f"{name} ({count / masks.size:.1%})" for name, count in zip(names, counts, strict=False)]
        element = "step" if dataset.reader.form else "pixel"
        return f"for each {element} one of {len(names)} classes, which in the masks are {listed(shares)}"

    @classmethod
    def encode(cls, given: Given) -> tuple[np.ndarray, list[Any]]:
        """Return the masks as bytes with a channel axis, and the class names."""
        values, _ = super().encode(given)
        if values.dtype != np.uint8:
            for index, mask in enumerate(values):
                if not np.isin(mask, range(UNLABELLED + 1)).all():
                    raise LoaderError(
                        f"The mask of {given.name_of(index)} holds more than whole numbers "
                        f"from 0 to {UNLABELLED}."
                    )
        masks = (values if values.shape[-1] == 1 else values[..., None]).astype(np.uint8, copy=False)
        if given.names:
            return masks, given.names
        highest = int(masks.max(initial=1, where=masks != UNLABELLED))
        return masks, [str(label) for label in range(highest + 1)]

    @classmethod
    def output_shape(cls, target_shape: Shape, class_count: int) -> Shape:
        return (*target_shape[:-1], class_count)

    @classmethod
    def answer_shape(cls, output_shape: Shape, target_shape: Shape) -> Shape:
        return output_shape

    def tally(self, training_mean: np.ndarray | None) -> Tally:
        return super().tally(training_mean) if self.METRICS else ClassTally(self.shape, training_mean)

    def best_by(self, is_weighted: bool) -> str:
        return super().best_by(is_weighted) if self.METRICS else self.tally(None).names[0]

    def decode(self, answers: np.ndarray) -> np.ndarray:
        """Return a class number for each pixel of the net's output."""
        return answers.argmax(-1).astype(np.min_scalar_type(answers.shape[-1] - 1))

    def in_image(self, answer: np.ndarray, frame: Frame | None) -> np.ndarray:
        if frame is None or answer.ndim != 3:
            return self.decode(answer[None])[0]
        return mask_at_image_size(answer, frame)

    def columns(self) -> list[str]:
        return self._names

    def rows(self, answer: np.ndarray, frame: Frame | None) -> list[list[Cell]]:
        """Return one row with each class's share of the pixels."""
        classes = answer.argmax(-1).reshape(-1)
        return [(np.bincount(classes, minlength=len(self._names)) / len(classes)).tolist()]

    def record(self, answer: np.ndarray, frame: Frame | None) -> dict[str, Any]:
        if np.isnan(answer).any():
            return {"shares": dict.fromkeys(self._names)}
        return {"shares": dict(zip(self._names, self.rows(answer, frame)[0], strict=True))}

    def footnote(self) -> str:
        advice = remedy(" {} FOLDER writes the masks.", keyword("output"))
        return f"These are the classes' shares of each image.{advice}"

    def file(self, answer: np.ndarray, frame: Frame | None) -> bytes:
        return _as_png(self.in_image(answer, frame), self.reader.masks if self.reader else None)

    def has_written(self, path: Path) -> bool:
        return _has_software_mark(path)

    def description(self) -> dict[str, Any]:
        colours = class_colours(self._names)
        colours[0] = _GREY  # This is the background, which stays clear.
        gives = f"{len(self._names):,} classes"
        return super().description() | {"gives": gives, "mask_colours": _css_colours(colours)}

    def served(self, answer: np.ndarray, frame: Frame | None) -> dict[str, Any]:
        png = _palette_png(self.in_image(answer, frame), class_colours(self._names))
        return self.record(answer, frame) | {"mask": base64.b64encode(png).decode()}

    def working_bytes(self, frame: Frame | None) -> int:
        return _mask_bytes(math.prod(frame.size if frame else self.shape[:-1]))

    def gallery(self, are_images: bool) -> Gallery | None:
        if len(self.shape) == 3:
            return Gallery("overlays", "Masks", Metric("share of wrong pixels", ".1%"))
        if are_images:
            return Gallery("images", "Outputs", Metric("share of wrong steps", ".3g"))
        return Gallery("errors", "Largest errors", Metric("Wrong steps", ".1%"))

    def judge(self, answers: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The error is the share of wrong pixels. Unlabelled ones, with negative targets, count as right."""
        predicted = answers.argmax(-1)
        true = targets.reshape(predicted.shape).astype(int)
        return ((predicted != true) & (true >= 0)).reshape(len(answers), -1).mean(1), true, predicted

    def drawn(self, image: np.ndarray, value: np.ndarray) -> np.ndarray:
        """Tint a grey copy of the image by class. Class 0 is not tinted, and unlabelled pixels are grey."""
        # The label -1 picks the last of these colours.
        colours = np.array([*class_colours(self._names) / 255, (0.5, 0.5, 0.5)])
        # The mask is scaled to the image's size by nearest neighbour.
        rows, columns = (
            np.arange(image.shape[axis]) * value.shape[axis] // image.shape[axis] for axis in (0, 1)
        )
        mask = value[rows][:, columns]
        opacity = np.where(mask[..., None] == 0, 0, _OPACITY)
        return image.mean(2, keepdims=True) * (1 - opacity) + colours[mask] * opacity

    def legend(self) -> list[tuple[str, str | None]]:
        colours = _css_colours(class_colours(self._names))
        return [(class_name(n, self._names), colour if n else None) for n, colour in enumerate(colours)]

    @property
    def _names(self) -> list[str]:
        """A name for each of the net's channels."""
        count = self.shape[-1]
        return self.class_names if len(self.class_names) >= count else list(map(str, range(count)))


def mask_at_image_size(answer: np.ndarray, frame: Frame) -> np.ndarray:
    """Return the class of each pixel of the original image. Whatever was cropped off is class 0."""
    from PIL import Image

    mask = np.zeros(frame.size, np.min_scalar_type(answer.shape[2] - 1))
    (top, bottom), (left, right) = (_visible_range(frame, axis) for axis in (0, 1))
    planes = [Image.fromarray(np.ascontiguousarray(plane, np.float32)) for plane in np.moveaxis(answer, 2, 0)]
    x0, x1 = _to_answer_coordinates((left, right), frame, 1, answer.shape[1])
    rows = max(1, _STRIP_PIXELS // (right - left))
    for start in range(top, bottom, rows):
        strip = mask[start : min(start + rows, bottom), left:right]
        y0, y1 = _to_answer_coordinates((start, start + len(strip)), frame, 0, answer.shape[0])
        best = np.full(strip.shape, -np.inf, np.float32)
        # Scaling the probabilities gives smoother borders than scaling the mask.
        for label, plane in enumerate(planes):
            probabilities = np.asarray(
                plane.resize(strip.shape[::-1], Image.Resampling.BILINEAR, (x0, y0, x1, y1))
            )
            strip[probabilities > best] = label
            np.maximum(best, probabilities, out=best)
    return mask


def _mask_bytes(pixels: int) -> int:
    """Estimate the bytes of a mask, its colours and Pillow's copy, plus three float planes of a strip."""
    return 8 * pixels + 13 * min(pixels, _STRIP_PIXELS)


def _as_png(mask: np.ndarray, legend: Legend | None) -> bytes:
    """Encode a mask as PNG, with the values, the palette or the colours that the training masks had."""
    from PIL import Image, PngImagePlugin

    values = np.arange(int(mask.max()) + 1) if legend is None else np.array(legend.values)
    if legend is not None and legend.are_colours:
        values = values[:, None] >> np.array([16, 8, 0]) & 255  # This unpacks 0xRRGGBB.
    image = Image.fromarray(values.astype(np.uint8 if values.max() < 256 else np.uint16)[np.atleast_2d(mask)])
    if legend is not None and legend.palette is not None:
        image.putpalette(bytes.fromhex(legend.palette))
    notes, file = PngImagePlugin.PngInfo(), io.BytesIO()
    notes.add_text(*_SOFTWARE_MARK)
    image.save(file, "PNG", pnginfo=notes)
    return file.getvalue()


def _palette_png(mask: np.ndarray, colours: np.ndarray) -> bytes:
    """Encode a mask as a PNG overlay: its pixels are the class numbers, and class 0 is transparent."""
    from PIL import Image

    image = Image.fromarray(np.atleast_2d(mask).astype(np.uint8, copy=False))
    image.putpalette(colours[:256].tobytes())
    file = io.BytesIO()
    image.save(file, "PNG", transparency=0)
    return file.getvalue()


def class_colours(names: Sequence[object]) -> np.ndarray:
    """Return an RGB colour for each class. Classes with names such as ``#ff0000`` get those colours."""
    if all(re.fullmatch("#[0-9a-f]{6}", str(name)) for name in names):
        return np.array([list(bytes.fromhex(str(name)[1:])) for name in names], np.uint8)
    # Steps of the golden ratio keep neighbours' hues far apart.
    hues = [colorsys.hsv_to_rgb((n - 1) * 0.618 % 1, 0.9, 255) for n in range(len(names))]
    return np.array(hues).astype(np.uint8)


def _css_colours(colours: np.ndarray) -> list[str]:
    """Return each RGB colour as ``#rrggbb``."""
    return [f"#{rgb.tobytes().hex()}" for rgb in colours]


def _has_software_mark(path: Path) -> bool:
    """Return whether `_as_png` made the file."""
    from PIL import Image

    with (
        contextlib.suppress(OSError, ValueError, Image.DecompressionBombError),
        Image.open(path, formats=["PNG"]) as image,
    ):
        key, value = _SOFTWARE_MARK
        return image.info.get(key) == value
    return False


def _visible_range(frame: Frame, axis: int) -> tuple[int, int]:
    """Return the start and the stop of the pixels that the net saw along `axis` of the image."""
    (low, high), size = frame.region[axis::2], frame.size[axis]
    start = min(max(round(low), 0), size - 1)
    return start, max(min(round(high), size), start + 1)


def _to_answer_coordinates(edges: tuple[int, int], frame: Frame, axis: int, cells: int) -> list[float]:
    """Convert two pixel coordinates along `axis` to coordinates in an answer that is `cells` long."""
    return np.interp(edges, frame.region[axis::2], (0, cells)).tolist()
