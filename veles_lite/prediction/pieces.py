"""Samples and answers in pieces of a bounded size, so that memory does not grow with their number.

A piece remembers the images that its samples were made of. A `Frame` says which region of such an image the
net has seen, so that an answer such as a mask can be mapped back onto the image.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from veles_lite.loader import Batch, Preprocessing
from veles_lite.loader.formats.image_decoding import ImageSource, read_header
from veles_lite.loader.pipeline.stages import plan, regions_seen
from veles_lite.sizing import Size, Sizing
from veles_lite.tasks import Frame

#: A piece has as many whole batches as fit in this many bytes, and at least one.
_MAX_PIECE_BYTES = 1 << 23


class Answers(NamedTuple):
    """What a model gives for some samples. Samples from an array have neither `names` nor `images`."""

    names: Sequence[str]
    values: np.ndarray
    #: The image that each sample was made of, or None.
    images: Sequence[ImageSource | None]


class Piece(NamedTuple):
    """Some raw samples. `start` is the number of samples that came before them."""

    names: Sequence[str]
    samples: np.ndarray
    images: Sequence[ImageSource | None]
    start: int

    def name_of(self, index: int) -> str:
        """Return what messages call the sample at `index`."""
        return self.names[index] if self.names else f"sample {self.start + index}"

    def with_answers(self, values: np.ndarray) -> Answers:
        """Return `values` as the answers to these samples."""
        return Answers(self.names, values, self.images)


def in_pieces(batches: Iterable[Batch], batch_size: int, max_batches: int) -> Iterator[Piece]:
    """Regroup `batches` of any sizes into pieces of up to `max_batches` times `batch_size` samples.

    A piece is a multiple of `batch_size`, because the net takes as long for a short batch as for a full one.
    Only the last piece may be shorter, and one that ends because the samples' shape changes.
    """
    waiting: list[Batch] = []
    waiting_count = start = 0
    for batch in batches:
        if waiting and waiting[0].samples.shape[1:] != batch.samples.shape[1:]:
            yield _merge_into_piece(waiting, start)
            waiting, waiting_count, start = [], 0, start + waiting_count
        batch_bytes = max(1, batch_size * batch.samples[:1].nbytes)
        size = batch_size * max(1, min(max_batches, _MAX_PIECE_BYTES // batch_bytes))
        if not len(batch.samples):  # An empty array has an empty answer.
            yield _merge_into_piece([batch], start)
        first = 0
        while first < len(batch.samples):
            rows = slice(first, first + max(1, size - waiting_count))
            waiting.append(Batch(batch.names[rows], batch.samples[rows], batch.images and batch.images[rows]))
            first, waiting_count = rows.stop, waiting_count + len(waiting[-1].samples)
            if waiting_count >= size:
                yield _merge_into_piece(waiting, start)
                waiting, waiting_count, start = [], 0, start + waiting_count
    if waiting:
        yield _merge_into_piece(waiting, start)


def concatenate_parts(parts: Iterable[np.ndarray]) -> np.ndarray:
    """Concatenate `parts`. A single part is returned without a copy."""
    arrays = list(parts)
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def frame_of(size: Size | None, preprocessing: Preprocessing) -> Frame | None:
    """Return where the net's input lies in an image of `size`, or in a raw sample if `size` is None.

    The result is None if the samples are not images.
    """
    if len(preprocessing.raw_shape) != 3:
        return None
    raw = preprocessing.raw_shape[0], preprocessing.raw_shape[1]
    top, left, bottom, right = (0, 0, *raw) if size is None else _read_region(size, raw, preprocessing)
    steps = plan(preprocessing.operations(), preprocessing.raw_state(1))
    # The pipeline may crop further. Its corners are given as fractions of the raw sample.
    fractions = regions_seen(steps, np.zeros(1, np.int32))[0]
    corners = np.tile([top, left], 2) + fractions * np.tile([bottom - top, right - left], 2)
    y0, x0, y1, x1 = corners.tolist()
    return Frame(size or raw, (y0, x0, y1, x1))


def frames_of(images: Sequence[ImageSource | None], preprocessing: Preprocessing) -> list[Frame | None]:
    """Return the frame of each image."""
    sizes = [None if image is None else read_header(image).size for image in images]
    frames = {size: frame_of(size, preprocessing) for size in set(sizes)}
    return [frames[size] for size in sizes]


def _read_region(size: Size, raw: Size, preprocessing: Preprocessing) -> tuple[float, float, float, float]:
    """Return the top, left, bottom and right of the part of an image that becomes the raw sample."""
    resize = getattr(preprocessing.inputs.images, "resize", "stretch")
    if isinstance(resize, Sizing):
        return resize.at(raw).region(size)
    if resize == "stretch":
        return 0, 0, *size
    # Otherwise the image was cropped at its centre, to the proportions of the raw sample.
    scale = min(size[0] / raw[0], size[1] / raw[1])
    top, left = ((length - scale * side) / 2 for length, side in zip(size, raw, strict=True))
    return top, left, size[0] - top, size[1] - left


def _merge_into_piece(parts: list[Batch], start: int) -> Piece:
    names = [name for part in parts for name in part.names]
    images = [image for part in parts for image in part.images or [None] * len(part.names)]
    return Piece(names, concatenate_parts(part.samples for part in parts), images, start)
