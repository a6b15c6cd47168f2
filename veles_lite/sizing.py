"""Scales and crops an image exactly as an imported model's own preprocessing does, pixel for pixel."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Literal, get_args

from veles_lite.error import ConfigError

if TYPE_CHECKING:
    from PIL.Image import Image

__all__ = ["Sizing"]

#: A height and a width.
Size = tuple[int, int]
Fit = Literal["stretch", "shortest_edge", "cover", "contain"]
#: Pillow's resampling filters, in the order of its numbers for them.
FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")
_LARGEST_SIDE = 2**14
#: If an image would be scaled to more pixels than this, as a long thin one may, it is cropped first.
_MOST_SCALED_PIXELS = 2**24


@dataclasses.dataclass(frozen=True)
class Sizing:
    """Scales an image to `scaled`, and then cuts out its middle, or pads it, to reach `size`."""

    #: The height and width of the result.
    size: Size
    #: The height and width to which `fit` refers.
    scaled: Size
    #: ``"stretch"`` scales to exactly `scaled`. The others keep the aspect ratio: ``"contain"`` fits the
    #: image into `scaled`, and ``"cover"`` makes it cover `scaled`, both rounding to the nearest pixel.
    #: ``"shortest_edge"`` is like ``"cover"``, but rounds down.
    fit: Fit = "stretch"
    #: The name of one of Pillow's filters, such as ``"bicubic"``.
    filter: str = "bilinear"
    #: How the crop's offset is rounded if an odd number of pixels is cut off.
    centering: Literal["floor", "round"] = "floor"
    #: The colour of any padding, as one byte or one for each channel.
    fill: tuple[int, ...] = (0,)
    #: Whether a JPEG file may be decoded at a half, a quarter or an eighth of its size, if that leaves twice
    #: the scaled size. That is much quicker, but changes pixels by a few levels.
    draft: bool = False

    def __post_init__(self) -> None:
        for name, counts, least, most in (
            ("size", (2,), 1, _LARGEST_SIDE),
            ("scaled", (2,), 1, _LARGEST_SIDE),
            ("fill", (1, 3, 4), 0, 255),
        ):
            values = getattr(self, name)
            is_sequence = isinstance(values, list | tuple) and len(values) in counts
            if not is_sequence or not all(isinstance(x, int) and least <= x <= most for x in values):
                raise ConfigError(
                    f"{name} of a Sizing is {' or '.join(map(str, counts))} whole numbers from {least} to "
                    f"{most}, not {values!r:.80}."
                )
            object.__setattr__(self, name, tuple(values))
        for name, choices in (
            ("fit", get_args(Fit)),
            ("filter", FILTERS),
            ("centering", ("floor", "round")),
            ("draft", (False, True)),
        ):
            if (value := getattr(self, name)) not in choices:
                raise ConfigError(f"{name} of a Sizing is one of {choices}, not {value!r:.80}.")

    def at(self, size: Size) -> Sizing:
        """Return the sizing that shows the same part of an image at another `size`."""
        if tuple(size) == self.size:
            return self
        height, width = (max(1, size[axis] * self.scaled[axis] // self.size[axis]) for axis in (0, 1))
        return dataclasses.replace(self, size=size, scaled=(height, width))

    def region(self, image: Size) -> tuple[float, float, float, float]:
        """Return the top, left, bottom and right of the result, in the pixels of an image of that size.

        Where the result is padded, they lie outside the image.
        """
        scaled = self.scaled_size(image)
        top, left = self._crop_origin(scaled)
        row_scale, column_scale = image[0] / scaled[0], image[1] / scaled[1]
        bottom, right = top + self.size[0], left + self.size[1]
        return top * row_scale, left * column_scale, bottom * row_scale, right * column_scale

    def apply(self, image: Image, original: Size | None = None) -> Image:
        """Return `image` at `size`. `original` is its former size, if it has been reduced already."""
        from PIL import Image

        height, width = self.scaled_size(original or (image.height, image.width))
        top, left = self._crop_origin((height, width))
        resample = Image.Resampling(FILTERS.index(self.filter))
        if height * width > _MOST_SCALED_PIXELS or original not in (None, image.size[::-1]):
            # Only the part that the crop keeps is scaled, which is quicker but may round otherwise. `box` is
            # that part in the pixels of `image`.
            x0, y0 = max(left, 0), max(top, 0)
            x1, y1 = min(left + self.size[1], width), min(top + self.size[0], height)
            box = (
                x0 * image.width / width,
                y0 * image.height / height,
                x1 * image.width / width,
                y1 * image.height / height,
            )
            image, top, left = image.resize((x1 - x0, y1 - y0), resample, box), top - y0, left - x0
        else:
            image = image.resize((width, height), resample)
        bands = len(image.getbands())
        result = Image.new(image.mode, self.size[::-1], (self.fill * bands)[:bands])
        result.paste(image, (-left, -top))
        return result

    def __str__(self) -> str:
        verb = {"stretch": "stretched to", "contain": "scaled to fit into"}.get(self.fit, "scaled to cover")
        text = f"{verb} {self.scaled[0]} x {self.scaled[1]} with the {self.filter} filter"
        if self.fit == "stretch" and self.scaled == self.size:
            return text
        last = "padded" if self.fit == "contain" else "cropped"
        return f"{text}, and {last} to {self.size[0]} x {self.size[1]}"

    def scaled_size(self, image: Size) -> Size:
        """Return the height and width of an image after scaling, and before any crop or padding."""
        (height, width), (target_height, target_width) = image, self.scaled
        if self.fit == "stretch":
            return self.scaled
        if self.fit == "shortest_edge":
            if height * target_width <= width * target_height:
                return target_height, int(target_height * width / height)
            return int(target_width * height / width), target_width
        ratio = (max if self.fit == "contain" else min)(height / target_height, width / target_width)
        return max(1, round(height / ratio)), max(1, round(width / ratio))

    def _crop_origin(self, scaled: Size) -> Size:
        """Return the result's first row and column in the scaled image. Padding makes them negative."""
        top, left = (
            round(excess / 2) if excess > 0 and self.centering == "round" else int(excess / 2)
            for excess in (scaled[0] - self.size[0], scaled[1] - self.size[1])
        )
        return top, left
