"""From a net's probabilities to a mask at its picture's own size, and to a file like the training masks."""

from __future__ import annotations

import colorsys
import contextlib
import io
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from veles_lite._support.files import replacing
from veles_lite.error import ConfigError
from veles_lite.loader import CenterCrop, Preprocessing
from veles_lite.loader.formats.base import Legend
from veles_lite.loader.formats.decoding import Picture, read_header
from veles_lite.loader.pipeline.stages import plan

#: Marks our masks, which alone may be replaced.
_SIGNATURE = "Software", "veles_lite"
Size = tuple[int, int]


def own_sizes(pictures: Sequence[Picture] | None, count: int) -> list[Size | None]:
    return [None] * count if pictures is None else [read_header(picture).size for picture in pictures]


def mask_of(answer: np.ndarray, size: Size | None, preprocessing: Preprocessing) -> np.ndarray:
    """The classes of a picture of `size`, by default a raw sample's. What was cropped off is class 0."""
    from PIL import Image

    if answer.ndim != 3:
        return answer.argmax(-1).astype(np.uint8)
    height, width = size = size or (preprocessing.raw_shape[0], preprocessing.raw_shape[1])
    down, across = np.rint(np.multiply(size, _share_seen(size, preprocessing))).clip(1).astype(int).tolist()
    mask, best = np.zeros(size, np.uint8), np.full((down, across), -1, np.float32)
    seen = mask[(height - down) // 2 :, (width - across) // 2 :][:down, :across]
    # Scaling the probabilities gives smoother borders than scaling the mask.
    for label in range(answer.shape[2]):
        plane = Image.fromarray(np.ascontiguousarray(answer[..., label], np.float32))
        chances = np.asarray(plane.resize((across, down), Image.Resampling.BILINEAR))
        seen[chances > best] = label
        np.maximum(best, chances, out=best)
    return mask


def as_png(mask: np.ndarray, preprocessing: Preprocessing) -> bytes:
    """With the values, the palette or the colours that the classes had in the training masks."""
    from PIL import Image, PngImagePlugin

    legend = preprocessing.reader.masks or Legend(tuple(range(256)))
    values = np.array(legend.values)
    if legend.are_colours:
        values = values[:, None] >> np.array([16, 8, 0]) & 255
    image = Image.fromarray(values.astype(np.uint8 if values.max() < 256 else np.uint16)[np.atleast_2d(mask)])
    if legend.palette is not None:
        image.putpalette(bytes.fromhex(legend.palette))
    (notes := PngImagePlugin.PngInfo()).add_text(*_SIGNATURE)
    image.save(file := io.BytesIO(), "PNG", pnginfo=notes)
    return file.getvalue()


def palette_png(mask: np.ndarray, colours: np.ndarray) -> bytes:
    """To lay over its picture: the pixels are the classes' numbers, and class 0 is clear."""
    from PIL import Image

    image = Image.fromarray(np.atleast_2d(mask))
    image.putpalette(colours.tobytes())
    image.save(file := io.BytesIO(), "PNG", transparency=0)
    return file.getvalue()


def class_colours(names: Sequence[object]) -> np.ndarray:
    """Bytes of red, green and blue. The classes of colour masks are named by theirs, and keep them."""
    if all(re.fullmatch("#[0-9a-f]{6}", str(name)) for name in names):
        return np.array([list(bytes.fromhex(str(name)[1:])) for name in names], np.uint8)
    # Steps of the golden ratio keep neighbours' hues far apart.
    hues = [colorsys.hsv_to_rgb((n - 1) * 0.618 % 1, 0.9, 255) for n in range(len(names))]
    return np.array(hues).astype(np.uint8)


def css_colours(colours: np.ndarray) -> list[str]:
    return [f"#{rgb.tobytes().hex()}" for rgb in colours]


def write_masks(output: Path, names: list[str], answers: np.ndarray, preprocessing: Preprocessing) -> None:
    """Into the folder `output`, each named like its picture; or a lone one as that file."""
    if output.suffix.lower() == ".png" and len(names) > 1:
        raise ConfigError(f"There are {len(names):,} masks to write: give --output a folder, not {output}.")
    paths = [output] if output.suffix.lower() == ".png" else [output / name for name in _file_names(names)]
    for path in (path for path in paths if os.path.lexists(path) and not _is_ours(path)):
        raise ConfigError(
            f"--output would overwrite {path}, which is no mask that predict wrote. Give it another name."
        )
    for name, path, answer in zip(names, paths, answers, strict=True):
        size = read_header(name).size if os.path.isfile(name) else None  # noqa: PTH113
        with replacing(path) as temporary:
            temporary.write_bytes(as_png(mask_of(answer, size, preprocessing), preprocessing))


def _share_seen(size: Size, preprocessing: Preprocessing) -> np.ndarray:
    """Of a picture's height and width, around its middle."""
    scale = np.divide(preprocessing.raw_shape[:2], size)
    share = scale / scale.max() if getattr(preprocessing.reader, "resize", None) == "crop" else np.ones(2)
    for step in plan(preprocessing._operations(), preprocessing._raw_state(1)):
        if isinstance(step.operation, CenterCrop):
            share = share * step.result.shape[:2] / step.operation.state.shape[:2]
    return share


def _file_names(names: list[str]) -> list[str]:
    """Below the inputs' common folder. Where stems collide the suffixes stay, as do the numbers of rows."""
    paths = [Path(os.path.abspath(re.sub(r"\[(\d+)\]$|:(\d+)$", r"-\1\2.row", name))) for name in names]  # noqa: PTH100
    home = os.path.commonpath([path.parent for path in paths])
    counts = Counter(str(path.with_suffix("")).casefold() for path in set(paths))
    stems = (
        path if counts[str(path.with_suffix("")).casefold()] > 1 else path.with_suffix("") for path in paths
    )
    return [f"{stem.relative_to(home)}.png" for stem in stems]


def _is_ours(path: Path) -> bool:
    from PIL import Image

    with (
        contextlib.suppress(OSError, ValueError, Image.DecompressionBombError),
        Image.open(path, formats=["PNG"]) as image,
    ):
        return image.info.get(_SIGNATURE[0]) == _SIGNATURE[1]
    return False
