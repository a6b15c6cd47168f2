"""Decodes image files to the pixels that an image viewer would show."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import io
import math
import os
import sys
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from veles_lite.error import LoaderError
from veles_lite.loader.formats.files import Upload
from veles_lite.settings import integers, one_of
from veles_lite.sizing import Sizing
from veles_lite.support.arithmetic import ceil_div

if TYPE_CHECKING:
    from PIL.Image import Image as PILImage

#: An image with more pixels is refused before it is decoded.
MAX_PIXELS = 1 << 27
RESIZINGS = ("crop", "stretch")
#: Checks a size to which images are scaled, and returns it as (height, width).
check_image_size = integers(2, least=1, most=8192)
# Only these Pillow decoders are allowed, since some others start external programs.
_FORMATS = ("PNG", "JPEG", "BMP", "TIFF", "WEBP", "GIF")
#: Pillow's mode for each number of channels.
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_GREY_MODES = ("1", "L", "LA", "La", "I", "F", "I;16", "I;16L", "I;16B", "I;16N")
#: The "deep" images, with more than 8 bits a value, by the first two letters of their Pillow mode.
_DEPTHS = {"I;": "16-bit", "I": "32-bit", "F": "floating-point"}
_READABLE_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".gif")
#: These cannot be decoded. They still count as images, so that they are refused by name and not overlooked.
_UNREADABLE_SUFFIXES = (".heic", ".heif", ".avif", ".jxl", ".jp2", ".dng", ".cr2", ".nef", ".ppm", ".pgm")
_IMAGE_SUFFIXES = _READABLE_SUFFIXES + _UNREADABLE_SUFFIXES
#: The EXIF tag of the orientation. Values above 4 swap the height and the width.
_ORIENTATION = 0x0112
#: To save memory, an image with more than `_LARGE_PIXELS` is first shrunk in strips of `_STRIP_PIXELS`. It
#: stays at least `_MIN_OVERSAMPLING` times as large as wanted, which keeps the final resize accurate.
_LARGE_PIXELS, _STRIP_PIXELS, _MIN_OVERSAMPLING = 1 << 24, 1 << 20, 16
#: A JPEG is quicker to decode at a fraction of its size. Leaving twice the wanted size keeps the quality.
_DRAFT_FACTORS, _DRAFT_OVERSAMPLING = (8, 4, 2), 2
_large_image_lock = threading.Lock()
_warnings_lock = threading.Lock()  # Python's filter of warnings is shared by all threads.


#: An image to decode: a path, a `PIL.Image.Image` or an `Upload`. A union would need Pillow at import time.
ImageSource = Any


@dataclasses.dataclass(frozen=True)
class Decoding:
    """The settings that turn an image of any size and depth into bytes."""

    #: The height and the width, or None to keep the size.
    image_size: tuple[int, int] | None = None
    channels: int = 3
    #: One of `RESIZINGS`, or a `Sizing`, which reproduces another library's resizing exactly.
    resize: str | Sizing = "crop"
    #: The values of deep images that map to 0 and 255. By default they are guessed from each image.
    value_range: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.resize, Mapping):
            object.__setattr__(self, "resize", Sizing(**self.resize))


class UnreadableImage(LoaderError):
    """An image file is damaged, too large or unsupported. ``skip_corrupt`` skips such files."""


class Header(NamedTuple):
    """What an image file's header says."""

    #: The height and width in the file. `size` has them after the EXIF orientation is applied.
    stored_size: tuple[int, int]
    size: tuple[int, int]
    is_grey: bool
    depth: str
    has_frames: bool

    @property
    def is_deep(self) -> bool:
        """Whether the values have more than 8 bits, and so must be scaled to become bytes."""
        return self.depth in _DEPTHS.values()


def is_in_memory(item: object) -> bool:
    """Return whether `item` is a PIL image or an upload, rather than a path. It does not import Pillow."""
    return isinstance(item, (Upload, getattr(sys.modules.get("PIL.Image"), "Image", Upload)))


def is_image(name: str) -> bool:
    """Return whether a file name has the suffix of an image."""
    return name.lower().endswith(_IMAGE_SUFFIXES)


def is_image_file(path: Path) -> bool:
    """Return whether a file is an image, judging by its suffix or else by its content."""
    if is_image(path.name):
        return True
    if path.is_file():
        with contextlib.suppress(UnreadableImage), _open_image(path):
            return True
    return False


@contextlib.contextmanager
def _open_image(path: ImageSource) -> Iterator[PILImage]:
    """Open an image and read only its header. Any error in the block becomes one that names the file."""
    from PIL import Image

    too_large = f"{path} claims more than the limit of {MAX_PIXELS:,} pixels."
    try:
        with _warnings_lock, warnings.catch_warnings(action="ignore"):
            Image.preinit()  # If a common format is not loaded, opening imports all of Pillow's plugins.
            source = io.BytesIO(path.content) if isinstance(path, Upload) else path
            image = path.copy() if isinstance(path, Image.Image) else Image.open(source, formats=_FORMATS)
        with image:
            if image.width * image.height > MAX_PIXELS:
                raise UnreadableImage(too_large)
            yield image
    except Image.DecompressionBombError:
        raise UnreadableImage(too_large) from None
    except Image.UnidentifiedImageError:
        raise UnreadableImage(f"{path} is damaged, or no JPEG, PNG, BMP, TIFF, WebP or GIF image.") from None
    except LoaderError:
        raise
    except Exception as error:  # Decoders raise every kind of error on damaged files.
        if isinstance(error, MemoryError) or "memory" in str(error).replace(str(path), "").lower():
            raise LoaderError(
                f"The memory ran out while {path} was decoded. Free some, or scale the image down."
            ) from None
        raise UnreadableImage(
            f"{path} cannot be read: {getattr(error, 'strerror', None) or error}."
        ) from None


@contextlib.contextmanager
def _load_pixels(image: PILImage) -> Iterator[PILImage]:
    """Decode an image. Large ones are decoded one at a time, so that threads do not multiply the memory."""
    if not _is_large(image):
        image.load()
        yield image
        return
    with _large_image_lock, contextlib.closing(image):
        # malloc keeps freed memory for the thread that freed it, until that thread ends. A short-lived thread
        # lets the next large image reuse the memory.
        with ThreadPoolExecutor(1) as pool:
            pool.submit(image.load).result()
        yield image


def _is_large(image: PILImage) -> bool:
    return image.width * image.height > _LARGE_PIXELS


def read_header(path: ImageSource) -> Header:
    """Read an image's size and depth without decoding its pixels."""
    with _open_image(path) as image:
        # Pillow opens 16-bit colour images in an 8-bit mode, and only the decoder's arguments reveal the
        # depth. In a BMP file, ";16" means 16 bits for all three channels together.
        first_tiles = getattr(image, "tile", ())[:1]
        has_16_bits = any(";16" in str(arguments) for *_, arguments in first_tiles) and image.format != "BMP"
        depth = _DEPTHS.get(image.mode[:2], "16-bit colour" if has_16_bits else "8-bit")
        has_frames = image.format != "MPO" and getattr(image, "is_animated", False)  # MPO adds a preview.
        return Header(image.size[::-1], _upright_size(image), image.mode in _GREY_MODES, depth, has_frames)


def _upright_size(image: PILImage) -> tuple[int, int]:
    """Return the height and width after the EXIF orientation is applied, without decoding the image."""
    with contextlib.suppress(Exception):  # Damaged metadata is ignored.
        if "exif" in image.info and image.getexif().get(_ORIENTATION, 1) > 4:
            return image.size
    return image.height, image.width


def value_range(path: ImageSource) -> tuple[float, float]:
    """Return the smallest and the largest finite value of a deep image."""
    low, high = math.inf, -math.inf
    with _open_image(path) as image, _load_pixels(image):
        for strip in _strips(image, 1):
            values = np.asarray(strip)
            if len(values := values[np.isfinite(values)]):
                low, high = min(low, float(values.min())), max(high, float(values.max()))
    return low, high


def read_image(
    path: str | os.PathLike[str],
    channels: int = 3,
    *,
    size: int | Sequence[int] | None = None,
    resize: str | Sizing = "crop",
) -> np.ndarray:
    """Decode an image to uint8 of the shape (height, width, channels), upright and in sRGB.

    Transparent parts become white unless `channels` is 4. To reach `size`, the image is scaled and cropped,
    or with ``resize="stretch"`` only scaled. A `Sizing` reproduces another library's pixels, by default at
    its own size.
    """
    one_of(*_MODES)(channels, "channels")
    if not isinstance(resize, Sizing):
        one_of(*RESIZINGS)(resize, "resize")
    image_size = None if size is None else check_image_size(size, "image_size")
    return decode(path, Decoding(image_size, channels, resize))


def read_raw_image(path: ImageSource, least_side: int | None = None) -> PILImage:
    """Return the upright PIL image without any colour conversion, as a mask needs it.

    With `least_side`, a JPEG may be decoded at a smaller size, which is quicker.
    """
    with _open_image(path) as image:
        if least_side is not None:
            image.draft(None, (least_side, least_side))
        with _load_pixels(image):
            return _apply_orientation(image).copy()


def decode(path: ImageSource, options: Decoding) -> np.ndarray:
    """Decode an image to uint8 of the shape (height, width, channels), as `options` say."""
    from PIL import Image, ImageOps

    size, mode = options.image_size, _MODES[options.channels]
    if isinstance(options.resize, Sizing):
        return _decode_with_sizing(path, options.resize.at(size or options.resize.size), options)
    with _open_image(path) as image:
        if size is not None:
            image.draft(None, (_DRAFT_OVERSAMPLING * max(size),) * 2)
        with _load_pixels(image):
            if size is not None and _is_large(image):
                image = _apply_orientation(_shrink_in_strips(image, mode, max(size), options))
            else:
                image = _convert_to_mode(_apply_orientation(image), mode, options.value_range)
            if size is not None and image.size != size[::-1]:
                scale: Any = Image.Image.resize if options.resize == "stretch" else ImageOps.fit
                image = scale(image, size[::-1], Image.Resampling.BILINEAR)
            return np.array(image).reshape(image.height, image.width, -1)


def _decode_with_sizing(path: ImageSource, sizing: Sizing, options: Decoding) -> np.ndarray:
    """Decode as the libraries of published models do, which ignore the colour profile."""
    mode = _MODES[options.channels]
    with _open_image(path) as image:
        original = image.height, image.width
        if sizing.draft:
            _draft(image, sizing)
        with _load_pixels(image):
            image.info.pop("icc_profile", None)
            if _is_large(image):
                image = _shrink_in_strips(image, mode, max(sizing.scaled), options)
            is_turned = image.size != _apply_orientation(image).size
            image = _convert_to_mode(image, mode, options.value_range)
            return np.array(sizing.apply(image, original[::-1] if is_turned else original)).reshape(
                *sizing.size, -1
            )


def _draft(image: PILImage, sizing: Sizing) -> None:
    """Have a JPEG decoded at a fraction of its size. Only whole factors keep each pixel in its place."""
    size = _upright_size(image)
    sides = list(zip(size, sizing.scaled_size(size), strict=True))
    for factor in _DRAFT_FACTORS:
        if all(side % factor == 0 and side // factor >= _DRAFT_OVERSAMPLING * to for side, to in sides):
            image.draft(None, (image.width // factor, image.height // factor))
            return


def _strips(image: PILImage, multiple: int) -> Iterator[PILImage]:
    """Yield the image from top to bottom, in strips whose height is divisible by `multiple`."""
    height = max(1, _STRIP_PIXELS // image.width // multiple) * multiple
    for top in range(0, image.height, height):
        yield image.crop((0, top, image.width, min(top + height, image.height)))


def _shrink_in_strips(image: PILImage, mode: str, side: int, options: Decoding) -> PILImage:
    """Shrink a large image and convert it to `mode`, without a full-size copy. It stays well above `side`."""
    from PIL import Image

    scale = options.value_range
    if scale is None and image.mode[:2] in _DEPTHS:
        scale = _guess_value_range(
            np.array([np.nan_to_num(np.asarray(strip)).max() for strip in _strips(image, 1)])
        )
    factor = max(1, min(image.size) // (_MIN_OVERSAMPLING * side))
    small, top = Image.new(mode, [ceil_div(length, factor) for length in image.size]), 0
    for strip in _strips(image, factor):
        strip = _convert_to_mode(strip, mode, scale).reduce(factor)
        small.paste(strip, (0, top))
        top += strip.height
    with contextlib.suppress(Exception):
        small.getexif()[_ORIENTATION] = image.getexif().get(_ORIENTATION, 1)
    return small


def _convert_to_mode(image: PILImage, mode: str, scale: tuple[float, float] | None) -> PILImage:
    """Convert an image to sRGB in `mode`, on a white background unless the mode has alpha."""
    from PIL import Image

    image = _convert_to_srgb(image, scale)
    if image.mode.endswith("A") and mode != "RGBA":
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def _apply_orientation(image: PILImage) -> PILImage:
    """Apply the EXIF orientation in place."""
    from PIL import ImageOps

    with contextlib.suppress(Exception):  # A viewer shows an image whose metadata is damaged, too.
        ImageOps.exif_transpose(image, in_place=True)
    return image


def _convert_to_srgb(image: PILImage, scale: tuple[float, float] | None) -> PILImage:
    """Convert an image to 8-bit sRGB, in the mode L, LA, RGB or RGBA."""
    from PIL import Image

    profile, is_grey = image.info.get("icc_profile"), image.mode in _GREY_MODES
    alpha = None
    if image.mode[0] in "IF":  # These are the deep modes.
        values = np.asarray(image)
        if (transparent_value := image.info.get("transparency")) is not None:
            alpha = Image.fromarray(np.where(values == transparent_value, 0, 255).astype(np.uint8))
        image = Image.fromarray(_to_bytes(values, scale))
    elif image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
    if image.mode not in ("L", "RGB", "CMYK"):
        image = image.convert("L" if is_grey else "RGB")
    if profile and (transform := _srgb_transform(profile, image.mode)) is not None:
        image = transform.apply(image)
    if image.mode == "CMYK":
        image = image.convert("RGB")
    if alpha is not None:
        image.putalpha(alpha)
    return image


def _to_bytes(values: np.ndarray, scale: tuple[float, float] | None) -> np.ndarray:
    """Map the range `scale` of a deep image's values to 0 to 255, clipping the rest."""
    low, high = scale or _guess_value_range(values)
    return np.rint(
        (np.nan_to_num(values.astype(float), nan=low).clip(low, high) - low) * (255 / (high - low))
    ).astype(np.uint8)


def _guess_value_range(values: np.ndarray) -> tuple[float, float]:
    """Guess black and white for a deep image. White is the lowest common limit above its values."""
    if values.dtype.kind == "f":
        whites = [1, 255, 65535]
    elif values.itemsize == 2:
        whites = [65535]
    else:
        whites = [255, 65535, 2**31]
    most = float(np.nan_to_num(values).max())
    # Resampling may have taken a value slightly above white.
    return 0, next((white for white in whites if most <= white * 1.01), most)


@functools.lru_cache(maxsize=32)
def _srgb_transform(profile: bytes, mode: str) -> Any:
    """Return the transform from an embedded colour profile, or None if that is damaged or does not fit."""
    from PIL import ImageCms

    try:
        return ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except (ImageCms.PyCMSError, OSError):
        return None
