"""Segmentation: a class for each pixel of an image, or for each step of a sequence."""

from __future__ import annotations

import base64
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from veles_lite.error import LoaderError
from veles_lite.support.remedies import remedy, setting
from veles_lite.support.text import listed
from veles_lite.tasks import mask_images
from veles_lite.tasks.base import Cell, Frame, Gallery, Given, Recipe, Shape, Takes, Task
from veles_lite.tasks.classes import class_name
from veles_lite.tasks.metrics import Metric
from veles_lite.tasks.tallies import ClassTally, Tally

if TYPE_CHECKING:
    from veles_lite.loader.findings import Findings
    from veles_lite.loader.formats.dataset import Dataset

#: The value of a mask's pixels that have no class.
UNLABELLED = 255
#: The opacity of an overlay, and the grey that stands for the background in the server's legend.
_OPACITY, _GREY = 0.65, 127


class Masks(Task):
    """The task ``"masks"``: each pixel has a class.

    The answers have the probabilities along their last axis.
    """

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
        place = "step" if dataset.reader.form else "pixel"
        return f"for each {place} one of {len(names)} classes, which in the masks are {listed(shares)}"

    @classmethod
    def encode(cls, given: Given) -> tuple[np.ndarray, list[Any]]:
        """Return the masks as bytes with a channel axis, and the class names."""
        values, _ = super().encode(given)
        for index, mask in enumerate(() if values.dtype == np.uint8 else values):
            if not np.isin(mask, range(UNLABELLED + 1)).all():
                raise LoaderError(
                    f"The mask of {given.name_of(index)} holds more than whole numbers "
                    f"from 0 to {UNLABELLED}."
                )
        masks = (values if values.shape[-1] == 1 else values[..., None]).astype(np.uint8, copy=False)
        return masks, given.names or list(
            map(str, range(1 + int(masks.max(initial=1, where=masks != UNLABELLED))))
        )

    @classmethod
    def output_shape(cls, target_shape: Shape, class_count: int) -> Shape:
        return (*target_shape[:-1], class_count)

    @classmethod
    def answer_shape(cls, output_shape: Shape, target_shape: Shape) -> Shape:
        return output_shape

    def tally(self, usual: np.ndarray | None) -> Tally:
        return super().tally(usual) if self.METRICS else ClassTally(self.shape, usual)

    def best_by(self, is_weighted: bool) -> str:
        return super().best_by(is_weighted) if self.METRICS else self.tally(None).names[0]

    def decode(self, answers: np.ndarray) -> np.ndarray:
        """Return a class number for each pixel of the net's output."""
        return answers.argmax(-1).astype(np.min_scalar_type(answers.shape[-1] - 1))

    def in_image(self, answer: np.ndarray, frame: Frame | None) -> np.ndarray:
        if frame is None or answer.ndim != 3:
            return self.decode(answer[None])[0]
        return mask_images.at_own_size(answer, frame)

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
        advice = remedy(" {} FOLDER writes the masks.", setting("output"))
        return f"These are the classes' shares of each image.{advice}"

    def file(self, answer: np.ndarray, frame: Frame | None) -> bytes:
        return mask_images.as_png(self.in_image(answer, frame), self.reader.masks if self.reader else None)

    def has_written(self, path: Path) -> bool:
        return mask_images.is_ours(path)

    def description(self) -> dict[str, Any]:
        colours = mask_images.class_colours(self._names)
        colours[0] = _GREY  # This is the background, which stays clear.
        gives = f"{len(self._names):,} classes"
        return super().description() | {"gives": gives, "mask_colours": mask_images.css_colours(colours)}

    def served(self, answer: np.ndarray, frame: Frame | None) -> dict[str, Any]:
        png = mask_images.palette_png(self.in_image(answer, frame), mask_images.class_colours(self._names))
        return self.record(answer, frame) | {"mask": base64.b64encode(png).decode()}

    def working_bytes(self, frame: Frame | None) -> int:
        return mask_images.working_bytes(math.prod(frame.size if frame else self.shape[:-1]))

    def gallery(self, are_images: bool) -> Gallery | None:
        if len(self.shape) == 3:
            return Gallery("overlays", "Masks", Metric("share of wrong pixels", ".1%"))
        if are_images:
            return Gallery("images", "Outputs", Metric("share of wrong steps", ".3g"))
        return Gallery("errors", "Largest errors", Metric("Wrong steps", ".1%"))

    def judge(self, answers: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The error is the share of wrong pixels.

        Unlabelled pixels have negative targets, and are never wrong.
        """
        predicted = answers.argmax(-1)
        true = targets.reshape(predicted.shape).astype(int)
        return ((predicted != true) & (true >= 0)).reshape(len(answers), -1).mean(1), true, predicted

    def drawn(self, image: np.ndarray, value: np.ndarray) -> np.ndarray:
        """Tint a grey copy of the image by class.

        Class 0 stays transparent, and unlabelled pixels are grey.
        """
        colours = np.array([*mask_images.class_colours(self._names) / 255, (0.5, 0.5, 0.5)])
        rows, columns = (
            np.arange(own) * theirs // own for own, theirs in zip(image.shape, value.shape, strict=False)
        )
        mask = value[rows][:, columns]
        opacity = np.where(mask[..., None] == 0, 0, _OPACITY)
        return image.mean(2, keepdims=True) * (1 - opacity) + colours[mask] * opacity

    def legend(self) -> list[tuple[str, str | None]]:
        colours = mask_images.css_colours(mask_images.class_colours(self._names))
        return [(class_name(n, self._names), colour if n else None) for n, colour in enumerate(colours)]

    @property
    def _names(self) -> list[str]:
        """A name for each of the net's channels."""
        count = self.shape[-1]
        return self.class_names if len(self.class_names) >= count else list(map(str, range(count)))
