"""From an image file to the pixels that a viewer would show."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from veles_lite.error import LoaderError
from veles_lite.loader._sources.options import Options

MOST_PIXELS = 1 << 27
# Pillow would try further decoders, of which some start other programs.
_FORMATS = ("PNG", "JPEG", "BMP", "TIFF", "WEBP", "GIF")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_GREY_MODES = ("1", "L", "LA", "La", "I", "F", "I;16", "I;16L", "I;16B", "I;16N")
_opening = threading.Lock()  # The filter of warnings is global.


@contextlib.contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[Any]:
    """The image, with only its header read. Whatever goes wrong with it names the file."""
    from PIL import Image

    too_large = f"{path} claims more than the limit of {MOST_PIXELS:,} pixels."
    try:
        with _opening, warnings.catch_warnings(action="ignore"):
            image = Image.open(path, formats=_FORMATS)
        with image:
            if image.width * image.height > MOST_PIXELS:
                raise LoaderError(too_large)
            yield image
    except Image.DecompressionBombError:
        raise LoaderError(too_large) from None
    except Image.UnidentifiedImageError:
        raise LoaderError(f"{path} is damaged, or no JPEG, PNG, BMP, TIFF, WebP or GIF image.") from None
    except LoaderError:
        raise
    except Exception as error:  # Decoders raise every kind of error on damaged files.
        raise LoaderError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from None


def read_header(path: str) -> tuple[tuple[int, int], bool]:
    """The stored (height, width), and whether the image is grey."""
    with _opened(path) as image:
        return (image.height, image.width), image.mode in _GREY_MODES


def read_image(
    path: str | os.PathLike[str],
    channels: int = 3,
    *,
    size: int | Sequence[int] | None = None,
    resize: str = "crop",
) -> np.ndarray:
    """uint8 height x width x `channels`: upright, in sRGB, and on white unless there are 4 channels.

    `size` is reached by scaling and cutting off what sticks out, or with ``resize="stretch"`` by scaling.
    """
    return decode(path, Options(image_size=size, channels=channels, resize=resize))


def decode(path: str | os.PathLike[str], options: Options) -> np.ndarray:
    from PIL import Image, ImageOps

    size, mode = options.image_size, _MODES[options.channels or 3]
    with _opened(path) as image:
        if size is not None:  # JPEG can skip most of the work; twice the size keeps the quality.
            image.draft(None, (2 * max(size),) * 2)
        image.load()
        image = _in_srgb(_upright(image))
        if image.mode.endswith("A") and mode != "RGBA":
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        if image.mode != mode:
            image = image.convert(mode)
        if size is not None and image.size != size[::-1]:
            scale: Any = Image.Image.resize if options.resize == "stretch" else ImageOps.fit
            image = scale(image, size[::-1], Image.Resampling.BILINEAR)
        return np.array(image).reshape(image.height, image.width, -1)


def _upright(image: Any) -> Any:
    from PIL import ImageOps

    with contextlib.suppress(Exception):  # A viewer shows a picture whose metadata is damaged, too.
        ImageOps.exif_transpose(image, in_place=True)
    return image


def _in_srgb(image: Any) -> Any:
    """The image as L, LA, RGB or RGBA."""
    from PIL import Image

    profile, is_grey = image.info.get("icc_profile"), image.mode in _GREY_MODES
    alpha = None
    if image.mode[0] in "IF":
        values = np.asarray(image)
        if (clear := image.info.get("transparency")) is not None:
            alpha = Image.fromarray(np.where(values == clear, 0, 255).astype(np.uint8))
        image = Image.fromarray(_to_bytes(values))
    elif image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
    if image.mode not in ("L", "RGB", "CMYK"):
        image = image.convert("L" if is_grey else "RGB")
    if profile and (transform := _to_srgb(profile, image.mode)) is not None:
        image = transform.apply(image)
    if image.mode == "CMYK":
        image = image.convert("RGB")
    if alpha is not None:
        image.putalpha(alpha)
    return image


def _to_bytes(values: np.ndarray) -> np.ndarray:
    """Deep grey values as bytes. Types without a fixed white take the first usual one that is enough."""
    values, kind, size = np.nan_to_num(values.astype(np.float32)), values.dtype.kind, values.itemsize
    whites = (1, 255, 65535) if kind == "f" else (65535,) if size == 2 else (255, 65535, 2**31)
    white = next((white for white in whites if values.max() <= white * 1.01), values.max())
    return np.rint(values.clip(0, white) * (255 / white)).astype(np.uint8)


@functools.lru_cache(maxsize=32)
def _to_srgb(profile: bytes, mode: str) -> Any:
    """The colour transform for an embedded profile, or None if it is damaged or for another mode."""
    from PIL import ImageCms

    try:
        return ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except (ImageCms.PyCMSError, OSError):
        return None
