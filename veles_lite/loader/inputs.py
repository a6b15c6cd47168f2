"""Turns the inputs of prediction, whether files or arrays, into raw samples like those of training."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from veles_lite.error import BadFormatError, LoaderError
from veles_lite.loader.findings import Findings
from veles_lite.loader.formats.base import Batch, Format, Reading, formats, is_padded
from veles_lite.loader.formats.dataset import ArraySamples, refuse_non_finite
from veles_lite.loader.formats.files import Upload, files_in, reporting_file_errors
from veles_lite.loader.formats.image_decoding import ImageSource, is_in_memory
from veles_lite.loader.formats.images import ImageFormat
from veles_lite.loader.formats.named_arrays import checked_samples, to_channels_last
from veles_lite.loader.formats.options import Settings
from veles_lite.loader.formats.sequence_samples import sequences_for_prediction
from veles_lite.loader.formats.tables import TableFormat
from veles_lite.support.text import counted, listed

#: One input of prediction: a path, an upload or a PIL image.
Item = Path | Upload | ImageSource


def named_inputs(samples: Any) -> list[Item] | None:
    """Return `samples` as a list of paths and images, or None if they are something else, such as numbers."""
    items = samples if isinstance(samples, list | tuple) else [samples]
    if not items or not all(isinstance(item, str | os.PathLike) or is_in_memory(item) for item in items):
        return None
    return [item if is_in_memory(item) else Path(item) for item in items]


@dataclasses.dataclass(frozen=True)
class Inputs:
    """Reads and checks the inputs of one model.

    `reader` is the `Format` instance that read the training data. `shape` and `dtype` describe a raw sample.
    """

    reader: Format
    shape: tuple[int, ...]
    dtype: np.dtype

    @functools.cached_property
    def readers(self) -> list[Format]:
        """The model's own reader, then a reader for each other format whose files the model can take."""
        reading = Reading(self.shape, self.dtype)
        others = (
            each.for_model_of(self.reader, reading) for each in formats() if each.NAME != self.reader.NAME
        )
        return [self.reader, *filter(None, others)]

    @property
    def table(self) -> TableFormat | None:
        """The reader that turns the rows of a table into samples, or None if the model cannot take tables."""
        return next((each for each in self.readers if isinstance(each, TableFormat)), None)

    @property
    def images(self) -> ImageFormat | None:
        """The reader that turns image files into samples, or None if the model cannot take images."""
        return next((each for each in self.readers if isinstance(each, ImageFormat)), None)

    def files(self, items: Iterable[Item], findings: Findings) -> list[Item]:
        """Return `items` with each folder replaced by its files of the model's default format."""
        files, default_reader = [], self._default_reader
        for item in items:
            if not isinstance(item, Path):
                files.append(item)
                continue
            with reporting_file_errors(item):
                found = files_in(item, findings) if item.is_dir() else None
            if found is None:
                files.append(item)
                continue
            if not (readable := list(filter(default_reader.claims, found))):
                raise LoaderError(f"{item} holds no {default_reader.TITLE}.")
            if others := sorted(set(found).difference(readable)):
                findings.add_warning(
                    f"Left out of {item}: {counted(len(others), 'file')} ({listed(others, 3)})."
                )
            files += readable
        return files

    def groups(self, items: Iterable[Item], findings: Findings) -> Iterator[list[Item]]:
        """Yield the `files` of `items` in the groups that are read together.

        Consecutive images form one group, so that they are decoded in parallel. Any other file is a group of
        its own, so that an error can name it.
        """
        for reader, files in itertools.groupby(self.files(items, findings), self.reader_of):
            if isinstance(reader, ImageFormat):
                yield list(files)
            else:
                yield from ([file] for file in files)

    def batches(
        self,
        items: Iterable[Item],
        settings: Settings,
        findings: Findings,
        admit: Callable[[int], None] = lambda count: None,
    ) -> Iterator[Batch]:
        """Yield the checked raw samples of files and folders in order. Images come a few megabytes at a time.

        `admit` is called with the number of samples in a file before they are read, and may raise to refuse.
        """
        reading = Reading(self.shape, self.dtype, settings, findings, admit)
        with findings.attaching_warnings():
            for group in self.groups(items, findings):
                for batch in self.reader_of(group[0]).read(group, reading):
                    yield self._checked_batch(Batch(*batch), str(group[0]))

    def read(self, items: Iterable[Item], settings: Settings) -> Batch:
        """Return all of `batches` joined into one, and log the warnings."""
        findings = Findings()
        batches = list(self.batches(items, settings, findings))
        if not (names := [name for batch in batches for name in batch.names]):
            raise LoaderError("There are no samples to read.")
        findings.log_warnings()
        if len(batches) == 1:
            return batches[0]
        images = [image for batch in batches for image in batch.images or ()]
        samples = np.concatenate([batch.samples for batch in batches])
        return Batch(names, samples, images if len(images) == len(names) else None)

    def checked(self, samples: Any, who: str, lengths: ArrayLike | None = None) -> np.ndarray:
        """Return `samples` as a batch of the raw shape, adding a missing batch or channel axis.

        `who` names the samples in errors. `lengths` are needed for sequences that are not padded with NaN.
        """
        reading = Reading(self.shape, self.dtype)
        samples = self.reader.as_samples(samples, who, reading)
        reading.findings.log_warnings()
        if (form := self.reader.form) is not None:
            batch = sequences_for_prediction(
                samples, lengths, form, getattr(self.reader, "padding", None), self.shape, who
            )
        elif lengths is not None:
            raise BadFormatError("lengths are for sequences, but the net was not trained on sequences.")
        else:
            batch = self._reshape_to_batch(samples, who)
        if self.dtype == np.uint8 and batch.dtype != np.uint8:
            if not (is_byte := (batch >= 0) & (batch <= 255) & (batch == np.trunc(batch))).all():
                raise BadFormatError(
                    f"{who} is {batch.dtype}, but the net was trained on bytes, 0 to 255. "
                    f"Sample {is_byte.argmin() // batch[0].size} holds {batch.flat[is_byte.argmin()]!s}."
                )
            batch = batch.astype(np.uint8)
        refuse_non_finite(ArraySamples([batch]), self.dtype, who, is_padded(self.reader))
        return batch

    @property
    def _default_reader(self) -> Format:
        """The reader for folders and for files of no known format.

        A model that was trained on arrays prefers another format, such as images, if it can take one.
        """
        return self.readers[-1] if self.reader.NAME == "arrays" else self.reader

    def reader_of(self, item: Item) -> Format:
        """Return the reader for `item`, or raise `LoaderError` if the model cannot take its format."""
        if not isinstance(item, Path | Upload):
            kind: type[Format] | None = ImageFormat  # It is a PIL image.
        elif reader := next((each for each in self.readers if each.takes(item)), None):
            return reader
        else:
            kind = next((each for each in formats() if each.claims(item)), None)
        if kind is ImageFormat and self.images is not None:
            return self.images
        if kind is None:
            return self._default_reader
        raise LoaderError(
            f"{item} does not suit the net, which takes samples of {self.shape} {self.dtype}: "
            f"it learned from {self.reader.TITLE}, not from {kind.TITLE}."
        )

    def _checked_batch(self, batch: Batch, who: str) -> Batch:
        samples = self.checked(batch.samples, who)
        return Batch(list(batch.names) or [f"{who}[{n}]" for n in range(len(samples))], samples, batch.images)

    def _reshape_to_batch(self, samples: ArrayLike, who: str) -> np.ndarray:
        """Return `samples` as a batch of the raw shape. They may lack the batch axis or the channel axis."""
        given = checked_samples(samples, who)
        batches = (given, to_channels_last(given, "NHWC"), to_channels_last(given[None], "NHWC"), given[None])
        batch = next((each for each in batches if each.shape[1:] == self.shape), None)
        if batch is None:
            raise BadFormatError(f"{who} has the shape {given.shape}, but a sample has {self.shape}.")
        return batch
