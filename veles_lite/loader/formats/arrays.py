"""The format ``"arrays"``: named arrays in memory, in an .npz file, or in .npy files."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from veles_lite.error import LoaderError
from veles_lite.loader.findings import Findings
from veles_lite.loader.formats import npy, sequences
from veles_lite.loader.formats.base import Batch, Format, Reading
from veles_lite.loader.formats.dataset import PARTS, ArraySamples, Dataset
from veles_lite.loader.formats.files import File, Upload
from veles_lite.loader.formats.images import ImageFormat, ImageOptions
from veles_lite.loader.formats.mask_classes import convert_array_masks
from veles_lite.loader.formats.named_arrays import (
    LENGTHS,
    NAMES,
    advice_if_sequences,
    build_dataset,
    checked_samples,
    choose_arrays,
    named_arrays,
    standard_name,
    to_channels_last,
)
from veles_lite.loader.formats.options import Options, option
from veles_lite.loader.formats.sequence_samples import LAYOUTS, Form, Padding
from veles_lite.loader.formats.source import Source
from veles_lite.support.remedies import keyword, remedy
from veles_lite.support.text import counted
from veles_lite.tasks import Takes, expected

#: Non-square "channels first" images that are at most this wide get a warning, since their last axis may well
#: be the channels of some sensors.
_MAX_SENSORS = 16


@dataclasses.dataclass
class ArrayOptions(Options):
    """The reading setting for arrays."""

    TITLE = "arrays"

    layout: str | None = option(
        None, "the axes of images, signals or tokens", choices=("NHWC", "NCHW", *LAYOUTS)
    )


@dataclasses.dataclass(frozen=True)
class ArrayFormat(Format):
    """Arrays of numbers. The readers of IDX, CIFAR and time-series files are instances of this class too."""

    NAME, TITLE, SUFFIXES, PRIORITY = "arrays", "arrays", (".npy",), -5

    layout: str = "NHWC"
    #: Whether sequences may be shorter than the raw samples.
    is_padded: bool = False
    #: For tokens, the size of the vocabulary.
    n_tokens: int | None = None
    padding: Padding | None = dataclasses.field(default=None, metadata={"record": Padding})
    #: How to turn image files into such samples, if a pretrained model specifies that. Its stored key is
    #: "pictures".
    images: ImageFormat | None = dataclasses.field(
        default=None, metadata={"record": Format, "key": "pictures"}
    )

    @classmethod
    def claims(cls, file: File) -> bool:
        return super().claims(file) or (isinstance(file, Upload) and file.content.startswith(b"\x93NUMPY"))

    @classmethod
    def recognises(cls, source: Source) -> bool:
        if source.is_folder:
            return any(map(_is_set_file, source.top_files()))
        return source.arrays is not None or source.path.suffix.lower() in (".npy", ".npz")

    @classmethod
    def open(cls, source: Source) -> Dataset:
        if source.arrays is not None:
            return dataset_of_arrays(source.arrays, str(source), source)
        if source.is_folder or _is_set_file(source.path):
            taken = source.take(file for file in source.top_files() if file.suffix == ".npy")
            files = {file.stem: file for file in taken}
            chosen = choose_arrays(files, source, ".npy")
            given = {standard: npy.map_npy(files[name]) for standard, name in chosen.items()}
            return dataset_of_arrays(given, str(source.folder), source)
        if cls.claims(source.path):
            return dataset_of_arrays({"x_train": npy.map_npy(source.path)}, str(source), source)
        given = npy.read_npz(source.path, lambda names: choose_arrays(names, source))
        return dataset_of_arrays(given, str(source), source)

    @classmethod
    def for_model_of(cls, reader: Format, reading: Reading) -> Self:
        return cls()

    def read(self, files: Sequence[File], reading: Reading) -> Iterator[Batch]:
        for file in files:
            # An upload must hold numbers. Text would be read as a table, whose cells could name server files.
            if isinstance(file, Upload):
                yield Batch([], checked_samples(npy.uploaded_npy(file), file.name))
            else:
                yield Batch([], npy.map_npy(file))

    def as_samples(self, given: Any, who: str, reading: Reading) -> Any:
        """Move the channels to the end, if the model was trained on arrays that had them first."""
        if self.layout != "NCHW":
            return given
        given = checked_samples(given, who)
        channels_first = reading.shape[-1:] + reading.shape[:-1]
        if given.shape[1:] != reading.shape and given.shape[-3:] == channels_first:
            return np.moveaxis(given, -3, -1)
        return given

    @property
    def form(self) -> Form | None:
        return Form(self.layout, self.is_padded) if self.layout in LAYOUTS else None

    @property
    def normalization(self) -> str:
        """Signals are standardised, and tokens are left unchanged."""
        if not self.reads_sequences:
            return "auto"
        return "none" if self.layout == "NT" else "standard"

    def metadata(self) -> dict[str, Any]:
        return {} if self.form is None else {"sequences": self.form._asdict()}


def dataset_of_arrays(
    given: Mapping[str, Any], who: str, source: Source, layout: str | None = None
) -> Dataset:
    """Make a data set of ``x_train``, ``y_train`` and so on. `layout` applies unless the user set one."""
    arrays, takes = named_arrays(given, who, source), expected(source.targets)
    layout = source.options(ArrayOptions).layout or layout
    if layout in LAYOUTS:
        dataset = sequences.sequence_dataset(arrays, who, ArrayFormat(layout), source)
        if sequences.has_a_class_for_each_step(dataset, takes):
            takes = Takes.MASK  # A class for each step is a mask with one axis.
    else:
        dataset = _fixed_shape_dataset(arrays, who, layout, source)
    if takes is Takes.MASK and dataset.answers is not None:
        dataset.answers = sequences.mask_padding_steps(dataset)
        return convert_array_masks(dataset, source)
    return dataset


def _is_set_file(file: Path) -> bool:
    """Return whether a file has a name such as ``x_train.npy``."""
    return file.suffix == ".npy" and standard_name(file.stem) in NAMES


def _fixed_shape_dataset(arrays: Mapping[str, Any], who: str, layout: str | None, source: Source) -> Dataset:
    """Make a data set of samples that are not sequences, and so all have one shape."""
    samples_by_set = {
        p: checked_samples(arrays[f"x_{p}"], f"x_{p} of {who}") for p in PARTS if f"x_{p}" in arrays
    }
    train = samples_by_set["train"]
    for part, x in samples_by_set.items():
        if (x.shape[1:], x.dtype == np.uint8) != (train.shape[1:], train.dtype == np.uint8):
            raise LoaderError(
                f"{who} has samples of {x.shape[1:]} {x.dtype} in x_{part}, "
                f"but of {train.shape[1:]} {train.dtype} in x_train."
            )
    unused = [name for name in LENGTHS if name in arrays]
    if unused and source.stored is None:
        raise LoaderError(f"{who} has {unused[0]}, which only sequences have. {advice_if_sequences()}")
    layout = layout or _guess_layout(train.shape, source.findings)
    samples = ArraySamples([to_channels_last(x, layout) for x in samples_by_set.values()])
    reader = ArrayFormat(layout, images=_image_reader_for(samples.shape[1:], source))
    return build_dataset(samples, {part: len(x) for part, x in samples_by_set.items()}, arrays, who, reader)


def _image_reader_for(shape: tuple[int, ...], source: Source) -> ImageFormat | None:
    """Return the image reader that a stored run or a pretrained model specifies for samples of `shape`."""
    if source.stored is not None:
        return getattr(source.stored.reader, "images", None)
    options = source.settings.of(ImageOptions)
    is_for_pretrained_model = "resize" in source.settings.only_implied
    if not is_for_pretrained_model or (*(options.image_size or ()), options.channels) != shape:
        return None
    return ImageFormat(options.image_size, shape[2], options.resize or "crop", options.value_range)


def _guess_layout(shape: tuple[int, ...], findings: Findings) -> str:
    """Return ``"NHWC"`` or ``"NCHW"`` for an array of this shape, and report any guess in `findings`."""
    if len(shape) == 3:
        findings.add_fact(
            f"Samples of {shape[1]} x {shape[2]} are taken for grey images. {advice_if_sequences()}"
        )
    if len(shape) != 4:
        return "NHWC"
    _, first, middle, last = shape
    if first in (1, 3) and last > 4:  # Images have at most 4 channels.
        layout, other, is_ambiguous = "NCHW", "NHWC", last <= _MAX_SENSORS and middle != last
    else:
        layout, other, is_ambiguous = "NHWC", "NCHW", first < middle == last > 4
    if is_ambiguous or layout == "NCHW":
        height, width, channels = (middle, last, first) if layout == "NCHW" else shape[1:]
        end = "last" if layout == "NCHW" else "first"
        advice = remedy(f"If the {end} axis has the channels, set {{}}.", keyword("layout", other))
        findings.add(
            f"Samples of {first} x {middle} x {last} are taken for images of {height} x {width} with "
            f"{counted(channels, 'channel')}. {advice}",
            is_warning=is_ambiguous,
        )
    return layout
