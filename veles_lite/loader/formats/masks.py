"""The format ``"masks"``: folders of images and their segmentation masks."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from veles_lite.error import LoaderError
from veles_lite.loader.formats.base import Format
from veles_lite.loader.formats.dataset import PARTS, Dataset
from veles_lite.loader.formats.images import ImageFormat, image_dataset, in_parallel
from veles_lite.loader.formats.mask_appearance import Appearance, appearance_of
from veles_lite.loader.formats.mask_classes import number_mask_classes, read_mask
from veles_lite.loader.formats.mask_pairing import advice_if_classes, find_masks, pair_masks
from veles_lite.loader.formats.source import Source
from veles_lite.support.text import counted, listed

#: The default ``image_size``. Segmentation needs more detail than classification.
_DEFAULT_SIDE = 128


class MaskFormat(Format):
    """Opens images with masks. The reader that it returns is an `ImageFormat` whose ``masks`` are set."""

    NAME, TITLE, PRIORITY = "masks", "images and their masks", -8
    IS_FOLDER = True

    @classmethod
    def recognises(cls, source: Source) -> bool:
        if source.stored is not None and source.stored.reader.masks is None:
            return False
        return source.only_subfolder is None and source.cached(find_masks) is not None

    @classmethod
    def open(cls, source: Source) -> Dataset:
        by_set = pair_masks(source)
        if not by_set.get("train"):
            raise LoaderError(f"{source} has no images with masks to train on.")
        pairs = [pair for part in PARTS for pair in by_set.get(part, [])]
        mask_files = [pair.mask for pair in pairs]
        # Each pair's index stands in for its answer, which shows afterwards which pairs were not skipped.
        dataset = image_dataset(
            [pair.image for pair in pairs],
            [len(by_set.get(part, [])) for part in PARTS],
            np.arange(len(pairs)),
            source,
            default_side=_DEFAULT_SIDE,
            default_resize="stretch",
            masks=mask_files,
        )
        kept = [pairs[index] for index in np.asarray(dataset.answers).tolist()]
        reader = dataset.reader
        assert isinstance(reader, ImageFormat)
        try:
            masks = in_parallel(lambda pair: read_mask(pair.image, pair.mask, reader), kept)
        except LoaderError as error:
            if appearance_of(list(map(Path, mask_files))) is Appearance.PHOTO:
                raise LoaderError(f"{error} {advice_if_classes()}") from None
            raise
        if scaled := [pair.mask for pair, mask in zip(kept, masks, strict=True) if mask.has_another_size]:
            source.findings.add_fact(
                f"Scaled to the size of their images: {counted(len(scaled), 'mask')} ({listed(scaled, 2)})."
            )
        dataset.description, dataset.answer_source = str(source), "the mask"
        dataset.name_of = [pair.mask for pair in kept].__getitem__
        return number_mask_classes(dataset, masks, source)
