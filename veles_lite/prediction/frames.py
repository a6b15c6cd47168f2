"""Where in an image of any size the net's input lies, so that answers can be mapped back to it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from veles_lite.loader import Preprocessing
from veles_lite.loader.formats.image_decoding import ImageSource, read_header
from veles_lite.loader.pipeline.regions import regions_seen
from veles_lite.loader.pipeline.stages import plan
from veles_lite.sizing import Size, Sizing
from veles_lite.tasks import Frame


def frame_of(size: Size | None, preprocessing: Preprocessing) -> Frame | None:
    """For an image of `size`, by default a raw sample; None if the samples are no images."""
    if len(preprocessing.raw_shape) != 3:
        return None
    raw = preprocessing.raw_shape[0], preprocessing.raw_shape[1]
    top, left, bottom, right = (0, 0, *raw) if size is None else _read_region(size, raw, preprocessing)
    steps = plan(preprocessing.operations(), preprocessing.raw_state(1))
    shares = regions_seen(steps, np.zeros(1, np.int32))[0]
    y0, x0, y1, x1 = (np.tile([top, left], 2) + shares * np.tile([bottom - top, right - left], 2)).tolist()
    return Frame(size or raw, (y0, x0, y1, x1))


def frames_of(images: Sequence[ImageSource | None], preprocessing: Preprocessing) -> list[Frame | None]:
    sizes = [None if image is None else read_header(image).size for image in images]
    frames = {size: frame_of(size, preprocessing) for size in set(sizes)}
    return [frames[size] for size in sizes]


def _read_region(size: Size, raw: Size, preprocessing: Preprocessing) -> tuple[float, float, float, float]:
    """The part of an image that becomes the raw sample."""
    resize = getattr(preprocessing.inputs.images, "resize", "stretch")
    if isinstance(resize, Sizing):
        return resize.at(raw).region(size)
    if resize == "stretch":
        return 0, 0, *size
    scale = min(size[0] / raw[0], size[1] / raw[1])
    top, left = ((whole - scale * side) / 2 for whole, side in zip(size, raw, strict=True))
    return top, left, size[0] - top, size[1] - left
