"""The format ``"masks"``: folders of images and their segmentation masks."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from veles_lite.error import LoaderError
from veles_lite.loader.formats.base import Format
from veles_lite.loader.formats.dataset import PARTS, Dataset
from veles_lite.loader.formats.images import ImageFormat, image_dataset, in_parallel
from veles_lite.loader.formats.mask_classes import read_mask, with_numbered_masks
from veles_lite.loader.formats.mask_pairing import (
    Appearance,
    advice_if_classes,
    appearance_of,
    find_masks,
    pair_masks,
)
from veles_lite.loader.formats.source import Source
from veles_lite.support.text import counted, listed

#: The default ``image_size``. Segmentation needs more detail than classification.
_DEFAULT_SIDE = 128


class MaskFormat(Format):
    """Opens images with masks. The reader that it returns is a `ImageFormat` whose ``masks`` are set."""

    NAME, TITLE, PRIORITY = "masks", "images and their masks", -8

    @classmethod
    def recognises(cls, source: Source) -> bool:
        if source.stored is not None and source.stored.reader.masks is None:
            return False
        return source.only_subfolder is None and source.cached(find_masks) is not None

    @classmethod
    def open(cls, source: Source) -> Dataset:
        pairs = pair_masks(source)
        parts = [pairs.get(part, []) for part in PARTS]
        if not parts[-1]:
            raise LoaderError(f"{source} has no images with masks to train on.")
        every, lengths = [pair for part in parts for pair in part], list(map(len, parts))
        images, files = map(list, zip(*every, strict=True))
        numbers = np.arange(len(every))
        dataset = image_dataset(images, lengths, numbers, source, _DEFAULT_SIDE, "stretch", files)
        kept, reader = [every[index] for index in np.asarray(dataset.answers).tolist()], dataset.reader
        assert isinstance(reader, ImageFormat)
        try:
            masks = in_parallel(lambda pair: read_mask(pair[0], pair[1], reader), kept)
        except LoaderError as error:
            if appearance_of(list(map(Path, files))) is Appearance.PHOTO:
                raise LoaderError(f"{error} {advice_if_classes()}") from None
            raise
        if scaled := [file for (_, file), mask in zip(kept, masks, strict=True) if mask.has_another_size]:
            source.findings.say(
                f"Scaled to the size of their images: {counted(len(scaled), 'mask')} ({listed(scaled, 2)})."
            )
        dataset.description, dataset.answer_source = str(source), "the mask"
        dataset.name_of = [mask for _, mask in kept].__getitem__
        return with_numbered_masks(dataset, masks, source)
