"""Samples and answers in pieces of a fixed size, so that memory does not grow with their number."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from veles_lite.loader import Batch
from veles_lite.loader.formats.image_decoding import ImageSource

#: A piece is handed on once its samples take so many bytes, and fill whole batches.
_MOST_WAITING_BYTES = 1 << 24


class Answers(NamedTuple):
    """What a model gives for some samples. Those of an array have neither `names` nor `images`."""

    names: Sequence[str]
    values: np.ndarray
    #: The image that each sample was made of, or None.
    images: Sequence[ImageSource | None]


class Piece(NamedTuple):
    """Raw samples, the first of which has the number `start` among all."""

    names: Sequence[str]
    samples: np.ndarray
    images: Sequence[ImageSource | None]
    start: int

    def name_of(self, index: int) -> str:
        return self.names[index] if self.names else f"sample {self.start + index}"

    def answered(self, values: np.ndarray) -> Answers:
        return Answers(self.names, values, self.images)


def in_pieces(batches: Iterable[Batch], batch_size: int, most_batches: int) -> Iterator[Piece]:
    """The samples of `batches`, in whole batches of the net where they can be: a short one costs as much."""
    waiting: list[Batch] = []
    count = start = 0
    for batch in batches:
        if waiting and waiting[0].samples.shape[1:] != batch.samples.shape[1:]:
            yield _piece(waiting, start)
            waiting, count, start = [], 0, start + count
        batch_bytes = max(1, batch_size * batch.samples[:1].nbytes)
        size = batch_size * max(1, min(most_batches, _MOST_WAITING_BYTES // batch_bytes))
        if not len(batch.samples):  # An empty array has an empty answer.
            yield _piece([batch], start)
        first = 0
        while first < len(batch.samples):
            rows = slice(first, first + max(1, size - count))
            waiting.append(Batch(batch.names[rows], batch.samples[rows], batch.images and batch.images[rows]))
            first, count = rows.stop, count + len(waiting[-1].samples)
            if count >= size:
                yield _piece(waiting, start)
                waiting, count, start = [], 0, start + count
    if waiting:
        yield _piece(waiting, start)


def joined(parts: Iterable[np.ndarray]) -> np.ndarray:
    """The rows of all `parts`. A lone one is not copied."""
    arrays = list(parts)
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def _piece(parts: list[Batch], start: int) -> Piece:
    names = [name for part in parts for name in part.names]
    images = [image for part in parts for image in part.images or [None] * len(part.names)]
    return Piece(names, joined(part.samples for part in parts), images, start)
