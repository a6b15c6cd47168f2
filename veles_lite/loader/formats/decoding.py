"""From an image file to the pixels that a viewer would show."""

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
from typing import Any, NamedTuple

import numpy as np

from veles_lite.error import ConfigError, LoaderError
from veles_lite.loader.formats.files import Upload
from veles_lite.loader.settings import image_size
from veles_lite.sizing import Sizing

MOST_PIXELS = 1 << 27
RESIZINGS = ("crop", "stretch")
# Pillow would try further decoders, of which some start other programs.
_FORMATS = ("PNG", "JPEG", "BMP", "TIFF", "WEBP", "GIF")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_GREY_MODES = ("1", "L", "LA", "La", "I", "F", "I;16", "I;16L", "I;16B", "I;16N")
_DEPTHS = {"I;": "16-bit", "I": "32-bit", "F": "floating-point"}
_READABLE = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".gif")
# Images that cannot be decoded are listed too, so that they are refused by name and not overlooked.
_IMAGES = (*_READABLE, ".heic", ".heif", ".avif", ".jxl", ".jp2", ".dng", ".cr2", ".nef", ".ppm", ".pgm")
_ORIENTATION = 0x0112
#: A larger image is first reduced strip by strip, to this many times the size that is wanted.
_LARGE_PIXELS, _STRIP_PIXELS, _RESERVE = 1 << 24, 1 << 20, 16
_one_large_image = threading.Lock()
_opening = threading.Lock()  # The filter of warnings is global.


#: A path, a `PIL.Image.Image`, or an `Upload`.
ImageSource = Any


@dataclasses.dataclass(frozen=True)
class Decoding:
    """How an image of any size and depth becomes bytes. Without an `image_size` it keeps its own."""

    image_size: tuple[int, int] | None = None
    channels: int = 3
    #: One of `RESIZINGS`, or else another library's way, which is followed to the pixel.
    resize: str | Sizing = "crop"
    #: The values of deep images that become 0 and 255; by default what is usual for each one's type.
    value_range: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.resize, Mapping):
            object.__setattr__(self, "resize", Sizing(**self.resize))


class UnreadableImage(LoaderError):
    """The fault lies in the file."""


class Header(NamedTuple):
    #: Height and width as they are stored, and as they are shown.
    stored_size: tuple[int, int]
    size: tuple[int, int]
    is_grey: bool
    depth: str
    has_frames: bool

    @property
    def is_deep(self) -> bool:
        """Whether its values need a scale to become bytes."""
        return self.depth in _DEPTHS.values()


def is_in_memory(item: object) -> bool:
    """Whether it is an image, and no path."""
    return isinstance(item, (Upload, getattr(sys.modules.get("PIL.Image"), "Image", Upload)))


def is_image(name: str) -> bool:
    return name.lower().endswith(_IMAGES)


def is_image_file(path: Path) -> bool:
    """By its name, or else by its content."""
    if is_image(path.name):
        return True
    if path.is_file():
        with contextlib.suppress(UnreadableImage), _opened(path):
            return True
    return False


@contextlib.contextmanager
def _opened(path: ImageSource) -> Iterator[Any]:
    """The image, with only its header read. Whatever goes wrong with it names the file."""
    from PIL import Image

    too_large = f"{path} claims more than the limit of {MOST_PIXELS:,} pixels."
    try:
        with _opening, warnings.catch_warnings(action="ignore"):
            source = io.BytesIO(path.content) if isinstance(path, Upload) else path
            image = path.copy() if isinstance(path, Image.Image) else Image.open(source, formats=_FORMATS)
        with image:
            if image.width * image.height > MOST_PIXELS:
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
def _loaded(image: Any) -> Iterator[Any]:
    """Large images take turns, so that many threads need no more memory than one."""
    if not _is_large(image):
        image.load()
        yield image
        return
    with _one_large_image, contextlib.closing(image):
        # The allocator keeps what a thread has freed for that thread, or for the next one if it has ended.
        with ThreadPoolExecutor(1) as pool:
            pool.submit(image.load).result()
        yield image


def _is_large(image: Any) -> bool:
    return image.width * image.height > _LARGE_PIXELS


def read_header(path: ImageSource) -> Header:
    with _opened(path) as image:
        size = shown = image.height, image.width
        with contextlib.suppress(Exception):  # As in `_upright`. A PNG would be decoded to look for more.
            shown = size[::-1] if "exif" in image.info and image.getexif().get(_ORIENTATION, 1) > 4 else size
        is_cut = any(";16" in str(tile[3]) for tile in getattr(image, "tile", ())[:1])
        depth = _DEPTHS.get(image.mode[:2], "16-bit colour" if is_cut and image.format != "BMP" else "8-bit")
        has_frames = image.format != "MPO" and getattr(image, "is_animated", False)  # MPO adds a preview.
        return Header(size, shown, image.mode in _GREY_MODES, depth, has_frames)


def value_range(path: ImageSource) -> tuple[float, float]:
    """The least and the greatest finite value of a deep image."""
    low, high = math.inf, -math.inf
    with _opened(path) as image, _loaded(image):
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
    """uint8 height x width x `channels`: upright, in sRGB, and on white unless there are 4 channels.

    `size` is reached by scaling and cutting off what sticks out, or with ``resize="stretch"`` by scaling.
    A `Sizing` gives another library's pixels, by default at its own size.
    """
    for name, value, choices in (("channels", channels, tuple(_MODES)), ("resize", resize, RESIZINGS)):
        if value not in choices and not (name == "resize" and isinstance(value, Sizing)):
            raise ConfigError(f"{name} is {' or '.join(map(repr, choices))}, not {value!r}.")
    return decode(path, Decoding(None if size is None else image_size("image_size", size), channels, resize))


def undecorated(path: ImageSource, least_side: int | None = None) -> Any:
    """The upright image with its values as they are stored, which for a mask are no colours.

    With `least_side` a JPEG may come smaller, which is quicker.
    """
    with _opened(path) as image:
        if least_side is not None:
            image.draft(None, (least_side, least_side))
        with _loaded(image):
            return _upright(image).copy()


def decode(path: ImageSource, options: Decoding) -> np.ndarray:
    from PIL import Image, ImageOps

    size, mode = options.image_size, _MODES[options.channels]
    if isinstance(options.resize, Sizing):
        return _decode_by(path, options.resize.at(size or options.resize.size), options)
    with _opened(path) as image:
        if size is not None:  # JPEG can skip most of the work; twice the size keeps the quality.
            image.draft(None, (2 * max(size),) * 2)
        with _loaded(image):
            if size is not None and _is_large(image):
                image = _upright(_reduced(image, mode, max(size), options))
            else:
                image = _in_mode(_upright(image), mode, options.value_range)
            if size is not None and image.size != size[::-1]:
                scale: Any = Image.Image.resize if options.resize == "stretch" else ImageOps.fit
                image = scale(image, size[::-1], Image.Resampling.BILINEAR)
            return np.array(image).reshape(image.height, image.width, -1)


def _decode_by(path: ImageSource, sizing: Sizing, options: Decoding) -> np.ndarray:
    """As the libraries of published models read an image: at full size, and without its colour profile."""
    mode = _MODES[options.channels]
    with _opened(path) as image, _loaded(image):
        image.info.pop("icc_profile", None)
        if _is_large(image):
            original, small = (image.height, image.width), _reduced(image, mode, max(sizing.scaled), options)
            is_turned = small.size != _upright(small).size
            result = sizing.apply(small, original[::-1] if is_turned else original)
        else:
            result = sizing.apply(_in_mode(_upright(image), mode, options.value_range))
        return np.array(result).reshape(*sizing.size, -1)


def _strips(image: Any, multiple: int) -> Iterator[Any]:
    """The image from top to bottom, in pieces whose height is a `multiple`."""
    height = max(1, _STRIP_PIXELS // image.width // multiple) * multiple
    for top in range(0, image.height, height):
        yield image.crop((0, top, image.width, min(top + height, image.height)))


def _reduced(image: Any, mode: str, side: int, options: Decoding) -> Any:
    """A large image in `mode`, still well above the `side` that is wanted, without a second copy of it."""
    from PIL import Image

    scale = options.value_range
    if scale is None and image.mode[:2] in _DEPTHS:
        scale = _usual_scale(
            np.array([np.nan_to_num(np.asarray(strip)).max() for strip in _strips(image, 1)])
        )
    factor = max(1, min(image.size) // (_RESERVE * side))
    small, top = Image.new(mode, [-(-length // factor) for length in image.size]), 0
    for strip in _strips(image, factor):
        small.paste(strip := _in_mode(strip, mode, scale).reduce(factor), (0, top))
        top += strip.height
    with contextlib.suppress(Exception):
        small.getexif()[_ORIENTATION] = image.getexif().get(_ORIENTATION, 1)
    return small


def _in_mode(image: Any, mode: str, scale: tuple[float, float] | None) -> Any:
    from PIL import Image

    image = _in_srgb(image, scale)
    if image.mode.endswith("A") and mode != "RGBA":
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def _upright(image: Any) -> Any:
    from PIL import ImageOps

    with contextlib.suppress(Exception):  # A viewer shows an image whose metadata is damaged, too.
        ImageOps.exif_transpose(image, in_place=True)
    return image


def _in_srgb(image: Any, scale: tuple[float, float] | None) -> Any:
    """The image as L, LA, RGB or RGBA."""
    from PIL import Image

    profile, is_grey = image.info.get("icc_profile"), image.mode in _GREY_MODES
    alpha = None
    if image.mode[0] in "IF":
        values = np.asarray(image)
        if (clear := image.info.get("transparency")) is not None:
            alpha = Image.fromarray(np.where(values == clear, 0, 255).astype(np.uint8))
        image = Image.fromarray(_to_bytes(values, scale))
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


def _to_bytes(values: np.ndarray, scale: tuple[float, float] | None) -> np.ndarray:
    low, high = scale or _usual_scale(values)
    return np.rint(
        (np.nan_to_num(values.astype(float), nan=low).clip(low, high) - low) * (255 / (high - low))
    ).astype(np.uint8)


def _usual_scale(values: np.ndarray) -> tuple[float, float]:
    """For a deep image on its own. Types without a fixed white take the first usual one that is enough."""
    whites = (
        (1, 255, 65535)
        if values.dtype.kind == "f"
        else (65535,)
        if values.itemsize == 2
        else (255, 65535, 2**31)
    )
    most = float(np.nan_to_num(values).max())
    return 0, next((white for white in whites if most <= white * 1.01), most)


@functools.lru_cache(maxsize=32)
def _to_srgb(profile: bytes, mode: str) -> Any:
    """The colour transform for an embedded profile, or None if it is damaged or for another mode."""
    from PIL import ImageCms

    try:
        return ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except (ImageCms.PyCMSError, OSError):
        return None
