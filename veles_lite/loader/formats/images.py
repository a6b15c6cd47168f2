"""The format ``"images"``: image files, decoded to one size, number of channels and range of values."""

from __future__ import annotations

import dataclasses
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np

from veles_lite.error import LoaderError
from veles_lite.loader.findings import Findings
from veles_lite.loader.formats.base import Batch, Format, Reading
from veles_lite.loader.formats.dataset import PARTS, Dataset, Samples, read_ahead, thread_pool
from veles_lite.loader.formats.files import File, Upload
from veles_lite.loader.formats.image_decoding import (
    RESIZINGS,
    Decoding,
    Header,
    ImageSource,
    UnreadableImage,
    check_image_size,
    decode,
    is_image,
    is_image_file,
    read_header,
    value_range,
)
from veles_lite.loader.formats.image_folders import has_labels, list_images
from veles_lite.loader.formats.mask_pairing import refuse_paired_images
from veles_lite.loader.formats.options import Options, option
from veles_lite.loader.formats.source import Source
from veles_lite.loader.pipeline.operation import call_checked
from veles_lite.loader.schedule import TRAIN
from veles_lite.settings import Check, number, one_of
from veles_lite.sizing import Sizing
from veles_lite.support.remedies import keyword, remedy
from veles_lite.support.text import counted, listed

if TYPE_CHECKING:
    from veles_lite.loader.formats.tables import TableFormat

_File = TypeVar("_File")
_Result = TypeVar("_Result")
_Resize = TypeVar("_Resize")
#: Prediction decodes about this many bytes at a time.
_BATCH_BYTES = 1 << 23
#: `decode` converts images of up to this many pixels in one piece, and larger ones in strips.
_MAX_PIXELS_COPIED = 1 << 24
#: Without an ``image_size``, images keep their size if all have the same and it is at most `_MAX_SIDE_KEPT`.
#: Otherwise they are scaled to `_DEFAULT_SIDE`.
_MAX_SIDE_KEPT, _DEFAULT_SIDE = 128, 64
#: Cropping more than this share draws a warning. A square crop of a common 3:2 photo cuts off a third.
_MAX_SHARE_CROPPED = 0.35
#: Deep images draw a warning if most of them would be left with fewer grey levels than this.
_FEW_LEVELS = 4


def _parse_size(text: str) -> tuple[int, int]:
    """Parse the command line's ``64`` or ``48x64``."""
    if not (match := re.fullmatch(r"(\d+)(?:[xX](\d+))?", text)):
        raise ValueError(f"must be like 64 or 48x64, not {text!r}")
    return int(match[1]), int(match[2] or match[1])


def _as_range(ends: Sequence[float]) -> tuple[float, float]:
    """Check that `ends` are two finite numbers in rising order."""
    low, high = map(number().convert, ends)
    if low >= high:
        raise ValueError(ends)
    return low, high


@dataclasses.dataclass
class ImageOptions(Options):
    """The reading settings for images."""

    TITLE = "images"

    image_size: tuple[int, int] | None = option(
        None,
        "by default 64, or 128 with masks, unless all images have one size of at most 128",
        parse=_parse_size,
        flag="size",
        metavar="N|HEIGHTxWIDTH",
    )
    channels: int | None = option(
        None, "by default 3, or 1 if all images are grey", choices=(1, 3, 4), parse=int
    )
    resize: str | Sizing | None = option(
        None,
        "crop cuts off what sticks out; stretch, the default with masks, keeps it",
        metavar="crop|stretch",
    )
    draft: bool | None = option(
        None,
        "let an imported model decode large JPEG files at a smaller size: quicker, but not exact",
        choices=(True, False),
        parse=bool,
        for_inputs=True,
    )
    skip_corrupt: bool = option(False, "leave unreadable images out, and count them", parse=bool)
    value_range: tuple[float, float] | None = option(
        None,
        "the values of 16-bit or float images that become black and white",
        parse=float,
        count=2,
        metavar="VALUE",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.resize, Mapping):
            self.resize = call_checked(Sizing, "resize", self.resize)
        if not isinstance(self.resize, Sizing | None):
            one_of(*RESIZINGS)(self.resize, "resize")
        self.resize = self.with_draft(self.resize)
        if self.image_size is not None:
            self.image_size = check_image_size(self.image_size, "image_size")
        if self.value_range is not None:
            self.value_range = Check("(low, high)", _as_range)(self.value_range, "value_range")

    def with_draft(self, resize: _Resize) -> _Resize:
        """Return `resize` with the setting ``draft``, if that is given and `resize` is a `Sizing`."""
        if self.draft is None or not isinstance(resize, Sizing):
            return resize
        return dataclasses.replace(resize, draft=self.draft)


@dataclasses.dataclass(frozen=True)
class ImageFormat(Format, Decoding):
    """Images in a folder for each class. Masks and tables of image paths use this reader too."""

    NAME, TITLE, PRIORITY = "images", "images", -9
    IS_FOLDER = True
    ONE_CLASS_HINT = "Each class needs a folder of its own there."

    #: The reader of the table that listed the image paths, if there was one.
    table: TableFormat | None = dataclasses.field(default=None, kw_only=True, metadata={"record": Format})

    @classmethod
    def claims(cls, file: File) -> bool:
        return is_image_file(file) if isinstance(file, Path) else is_image(file.name)

    @classmethod
    def recognises(cls, source: Source) -> bool:
        return bool(source.images) and source.only_subfolder is None

    @classmethod
    def open(cls, source: Source) -> Dataset:
        listing = list_images(source)
        parts = [listing.parts.get(part, []) for part in PARTS]
        if not parts[TRAIN]:
            raise LoaderError(f"{listing.training_folder} holds no images to train on.")
        names = listing.classes if has_labels(parts[TRAIN]) else None
        if names is None and source.targets is None:
            refuse_paired_images(source)
        images, labels = [image for part in parts for image in part], None
        if names:
            numbers = {name: number for number, name in enumerate(names)}
            labels = np.array([numbers[image.label] for image in images], np.int32)
        dataset = image_dataset([str(image.path) for image in images], list(map(len, parts)), labels, source)
        dataset.label_names, dataset.answer_source = names, f"the folder in {listing.training_folder}"
        return dataset

    @classmethod
    def for_model_of(cls, reader: Format, reading: Reading) -> Self | None:
        shape = reading.shape
        if len(shape) != 3 or shape[2] not in (1, 3, 4) or reading.dtype != np.uint8:
            return None
        default = cls((shape[0], shape[1]), shape[2], "crop" if reader.masks is None else "stretch")
        return getattr(reader, "images", None) or default

    def takes(self, file: File) -> bool:
        return self._is_table_of_paths(file) or self.claims(file)

    def read(self, files: Sequence[ImageSource], reading: Reading) -> Iterator[Batch]:
        for are_tables, run in itertools.groupby(files, self._is_table_of_paths):
            if not are_tables:
                images = [str(file) if isinstance(file, Path) else file for file in run]
                yield from self._decode_batches(list(map(str, images)), images, reading)
                continue
            assert self.table is not None
            for file in run:
                yield from self._decode_batches(*self.table.images_of_file(file, reading), reading)

    def working_bytes(self, upload: Upload) -> int:
        """Estimate the peak memory of decoding, from the bytes a pixel that each decoder needs.

        WebP (RIFF), TIFF and progressive JPEG keep extra copies of any image. An image that is too small to
        be reduced in strips is also copied whole to convert its colours and alpha.
        """
        header, content = read_header(upload), upload.content
        pixels = math.prod(header.size)
        is_progressive = content.startswith(b"\xff\xd8") and b"\xff\xc2" in content
        is_tiff = content.startswith((b"II", b"MM"))
        if content.startswith(b"RIFF"):
            decoder_bytes = 17
        elif is_progressive or is_tiff:
            decoder_bytes = 12
        else:
            decoder_bytes = 5
        conversion_bytes = 30 if header.is_deep else 21
        return max(decoder_bytes * pixels, conversion_bytes * min(pixels, _MAX_PIXELS_COPIED))

    def as_samples(self, given: Any, who: str, reading: Reading) -> Any:
        if self.table is None or (images := self.table.images_of_frame(given, who, reading)) is None:
            return given
        return np.concatenate([batch.samples for batch in self._decode_batches(images, images, reading)])

    @property
    def target_normalization(self) -> str:
        return "none" if self.table is None else self.table.target_normalization

    @property
    def value_names(self) -> list[str]:
        return [] if self.table is None else self.table.value_names

    def metadata(self) -> dict[str, Any]:
        entries = super().metadata()
        entries[self.NAME].pop("table", None)  # Another program gets images, so it needs no table reader.
        if self.table is not None and self.table.label_column:
            entries["label_column"] = self.table.label_column
        return entries

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        resize = stored.get("resize", "crop")
        return super().from_stored(
            {**stored, "resize": Sizing(**resize) if isinstance(resize, Mapping) else resize}
        )

    def _is_table_of_paths(self, file: ImageSource) -> bool:
        """Return whether `file` is a table of image paths.

        An upload is never taken for one, because it could name files on the server.
        """
        return self.table is not None and isinstance(file, Path) and self.table.claims(file)

    def _decode_batches(
        self, names: list[str], images: Sequence[ImageSource], reading: Reading
    ) -> Iterator[Batch]:
        """Yield the images in batches. They are decoded in parallel, one batch ahead of the caller."""
        reading.admit(len(images))
        if self.value_range and (eight_bit := [each for each in images if not read_header(each).is_deep]):
            reading.findings.add_warning(
                f"The net was trained on 16-bit or float images, unlike {listed(eight_bit, 3)}."
            )
        # The size comes from `reading`, because a model also accepts images that are already cropped.
        size, resize = (
            (reading.shape[0], reading.shape[1]),
            reading.options(ImageOptions).with_draft(self.resize),
        )
        decoding = dataclasses.replace(self, image_size=size, resize=resize)
        step = max(1, _BATCH_BYTES // math.prod(reading.shape))
        parts = [slice(start, start + step) for start in range(0, len(images), step)]
        for part, pixels in zip(
            parts, read_ahead(ImageSamples(images[part], decoding) for part in parts), strict=True
        ):
            yield Batch(names[part], pixels, images[part])


def with_skipping_advice(error: UnreadableImage) -> LoaderError:
    """Return `error` with the advice to set ``skip_corrupt``."""
    return LoaderError(f"{error} {remedy('To leave such files out, set {}.', keyword('skip_corrupt', True))}")


class ImageSamples(Samples):
    """Samples that are decoded from image files each time they are read."""

    chunk = 8
    is_encoded = True

    def __init__(self, files: Sequence[ImageSource], options: Decoding, may_be_skipped: bool = False) -> None:
        assert options.image_size is not None
        self._files, self._options, self._may_be_skipped = files, options, may_be_skipped
        self.shape, self.dtype = (len(files), *options.image_size, options.channels), np.dtype(np.uint8)

    def read(self, indices: np.ndarray, out: np.ndarray) -> None:
        try:
            for row, index in enumerate(indices):
                out[row] = decode(self._files[index], self._options)
        except UnreadableImage as error:
            raise (with_skipping_advice(error) if self._may_be_skipped else error) from None


def image_dataset(
    files: list[str],
    lengths: list[int],
    answers: np.ndarray | None,
    source: Source,
    default_side: int = _DEFAULT_SIDE,
    default_resize: str | None = None,
    masks: Sequence[str] = (),
) -> Dataset:
    """Make a data set of image files, choosing their size, channels and range of values.

    `lengths` are the sizes of the three sets. `masks` has each image's mask file, if there are masks. Most
    files are not decoded yet, unless they have more than 8 bits a value or ``skip_corrupt`` is set.
    """
    options, findings = source.options(ImageOptions), source.findings
    options.resize = options.resize or default_resize
    skipped = []
    if options.skip_corrupt:
        every = [*files, *masks]
        are_readable = np.array(in_parallel(_is_readable, every))
        skipped = list(itertools.compress(every, ~are_readable))
        # An image is kept only if its mask is readable too.
        is_kept = np.logical_and.reduce(are_readable.reshape(-1, len(files)))
        files = list(itertools.compress(files, is_kept))
        lengths = [int(part.sum()) for part in np.split(is_kept, np.cumsum(lengths)[:-1])]
        answers = None if answers is None else answers[is_kept]
    if skipped:
        findings.add_warning(f"Skipped {counted(len(skipped), 'unreadable file')}: {listed(skipped)}.")
    try:
        headers = list(map(read_header, files))
        if source.stored is not None and isinstance(source.stored.reader, ImageFormat):
            reader = _override_stored_reader(source.stored.reader, options)
        else:
            reader = _choose_size(options, files, headers, default_side, findings)
            reader = _choose_value_range(reader, files, headers, len(files) - lengths[TRAIN], findings)
    except UnreadableImage as error:
        raise with_skipping_advice(error) from None
    if animated := [file for file, header in zip(files, headers, strict=True) if header.has_frames]:
        findings.add_warning(
            f"Only the first frame is read of {counted(len(animated), 'image')}: {listed(animated, 3)}."
        )
    samples = ImageSamples(files, reader, may_be_skipped=True)
    return Dataset(samples, answers, reader, lengths, skipped=skipped, name_of=files.__getitem__)


def _override_stored_reader(reader: ImageFormat, options: ImageOptions) -> ImageFormat:
    """Return the stored run's reader, changed by any settings that the user gives now."""
    given = {
        name: value for name, value in vars(options).items() if value is not None and hasattr(reader, name)
    }
    return dataclasses.replace(reader, **given)


def in_parallel(function: Callable[[_File], _Result], files: Sequence[_File]) -> list[_Result]:
    """Return the result of `function` for each of `files`, computed in a thread for each core."""
    with thread_pool() as pool:
        return list(pool.map(function, files))


def _is_readable(file: str) -> bool:
    try:
        decode(file, Decoding((1, 1)))
    except UnreadableImage:
        return False
    return True


def _choose_size(
    options: ImageOptions, files: list[str], headers: list[Header], default_side: int, findings: Findings
) -> ImageFormat:
    """Return a reader with the size and the channels for these images, and report how they are resized."""
    size, stored = options.image_size, {header.stored_size for header in headers}
    if size is None and isinstance(options.resize, Sizing):
        size = options.resize.size
    if size is None and len(stored) == 1 and max(headers[0].size) <= _MAX_SIDE_KEPT:
        size = decode(files[0], Decoding()).shape[:2]  # EXIF may turn the image.
    channels = options.channels or (1 if all(header.is_grey for header in headers) else 3)
    height, width = size or (default_side, default_side)
    reader = ImageFormat((height, width), channels, options.resize or "crop", options.value_range)
    if isinstance(options.resize, Sizing):
        findings.add_fact(f"Images are {options.resize.at((height, width))}.")
        return reader
    if all(header.size == (height, width) for header in headers):
        return reader
    ratios = np.array([header.size[0] * width / (header.size[1] * height) for header in headers])
    cut = 0 if options.resize == "stretch" else 1 - np.minimum(ratios, 1 / ratios).mean()
    scaled = f"Images are {'stretched' if options.resize == 'stretch' else 'scaled'} to {height} x {width}"
    if cut < 0.005:  # It would be printed as 0%.
        findings.add_fact(f"{scaled}.")
    else:
        terms = keyword("resize", "stretch"), keyword("image_size")
        advice = remedy("To keep all of them, set {}, or an {} of their shape.", *terms)
        findings.add(
            f"{scaled}, and the crop cuts off {cut:.0%} of each on average. {advice}",
            is_warning=cut > _MAX_SHARE_CROPPED and options.resize is None,
        )
    return reader


def _choose_value_range(
    reader: ImageFormat, files: list[str], headers: list[Header], training_start: int, findings: Findings
) -> ImageFormat:
    """Return `reader` with one ``value_range`` for all deep images, by default that of the training set."""
    depths = {header.depth for header in headers}
    if "16-bit colour" in depths:
        findings.add_fact("Of 16-bit colour images, the upper 8 bits are read.")
    deep = [index for index, header in enumerate(headers) if header.is_deep]
    if not deep:
        return reader
    if len(depths) > 1:
        findings.add_warning(
            f"The images differ in depth ({listed(sorted(depths))}), "
            "so equal brightness may not be equal values."
        )
    if reader.value_range is None:
        measured = [index for index in deep if index >= training_start] or deep
        found = in_parallel(value_range, [files[index] for index in measured])
        # An image without any finite value has no range.
        ranges = np.array([(low, high) for low, high in found if math.isfinite(low)] or [(0, 1)])
        low, high = ranges[:, 0].min().item(), ranges[:, 1].max().item()
        typical_low, typical_high = np.quantile(ranges[:, 0], 0.1), np.quantile(ranges[:, 1], 0.9)
        if 0 < 255 * (typical_high - typical_low) < _FEW_LEVELS * (high - low):
            ends = float(f"{typical_low:g}"), float(f"{typical_high:g}")
            advice = remedy("To clip them, set {}.", keyword("value_range", ends))
            findings.add_warning(
                f"A few extreme pixels leave most images under {_FEW_LEVELS} levels of grey. {advice}"
            )
        if high <= low:  # All values are equal, and an empty range cannot be scaled.
            high = low + max(1, abs(low))
        reader = dataclasses.replace(reader, value_range=(low, high))
    assert reader.value_range is not None
    findings.add_fact(
        "The values {:g} to {:g} of the 16-bit or float images become 0 to 255.".format(*reader.value_range)
    )
    return reader
