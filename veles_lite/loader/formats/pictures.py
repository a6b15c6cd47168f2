"""Picture files as samples of one size, one number of channels and one scale."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from veles_lite.error import LoaderError
from veles_lite.loader._findings import Findings, counted, listed
from veles_lite.loader.formats.dataset import PARTS, Dataset, Samples, usable_cores
from veles_lite.loader.formats.decoding import (
    Header,
    Picture,
    UnreadablePicture,
    decode,
    read_header,
    value_range,
)
from veles_lite.loader.formats.folders import Listing
from veles_lite.loader.formats.options import Options

#: Without an ``image_size``, images of one size up to the first keep it, and all others get the second.
_MOST_SIDE_KEPT, _DEFAULT_SIDE = 128, 64
#: A square cuts a third from a photo of 3:2, which is usual.
_USUAL_SHARE_CUT = 0.35
_FEW_LEVELS = 4
_HINT = " To leave such files out, set skip_corrupt=True (for pack, --skip-corrupt)."


class ImageSamples(Samples):
    """Decodes files when they are read."""

    chunk = 32
    is_encoded = True

    def __init__(self, files: Sequence[Picture], options: Options, hint: str = "") -> None:
        self._files, self._options, self._hint = files, options, hint
        self.shape, self.dtype = (len(files), *options.image_size, options.channels or 3), np.dtype(np.uint8)

    def read(self, indices: np.ndarray, out: np.ndarray) -> None:
        try:
            for row, index in enumerate(indices):
                out[row] = decode(self._files[index], self._options)
        except UnreadablePicture as error:
            raise LoaderError(f"{error}{self._hint}") from None


def folder_dataset(listing: Listing, who: str, options: Options) -> Dataset:
    if not listing.parts["train"]:
        raise LoaderError(
            f"{listing.home} holds no data that can be read: no images, train.csv, x_train.npy, "
            "IDX files, CIFAR-10 batches or pack. " + " ".join(listing.findings.doubts[:2])
        )
    parts = [listing.parts.get(part, []) for part in PARTS]
    names = listing.classes if parts[-1][0][1] else None
    numbers = {name: number for number, name in enumerate(names or ())}
    labels = np.array([numbers[label] for part in parts for _, label in part], np.int32) if names else None
    files = [file for part in parts for file, _ in part]
    dataset = picture_dataset(files, list(map(len, parts)), labels, names, who, options, listing.findings)
    dataset.answer_source = f"the folder in {listing.home}"
    return dataset


def picture_dataset(
    files: list[str],
    lengths: list[int],
    answers: np.ndarray | None,
    label_names: list[str] | None,
    who: str,
    options: Options,
    findings: Findings,
    usual_side: int = _DEFAULT_SIDE,
) -> Dataset:
    """Only the headers are read, unless the pictures are deep or corrupt ones are to be found."""
    skipped = []
    if options.skip_corrupt:
        is_whole = np.array(in_parallel(is_readable, files))
        skipped = [file for file, whole in zip(files, is_whole, strict=True) if not whole]
        files = [file for file, whole in zip(files, is_whole, strict=True) if whole]
        lengths = [int(part.sum()) for part in np.split(is_whole, np.cumsum(lengths)[:-1])]
        answers = None if answers is None else answers[is_whole]
    if skipped:
        findings.doubt(f"Skipped {counted(len(skipped), 'unreadable file')}: {listed(skipped)}.")
    try:
        headers = list(map(read_header, files))
        options = _with_size(options, files, headers, usual_side, findings)
        options = _with_scale(options, files, headers, len(files) - lengths[-1], findings)
    except UnreadablePicture as error:
        raise LoaderError(f"{error}{_HINT}") from None
    if stacks := [file for file, header in zip(files, headers, strict=True) if header.has_frames]:
        findings.doubt(
            f"Only the first frame is read of {counted(len(stacks), 'picture')}: {listed(stacks, 3)}."
        )
    reader = {
        "kind": "images",
        "image_size": list(options.image_size),
        "channels": options.channels,
        "resize": options.resize or "crop",
        **({"value_range": list(options.value_range)} if options.value_range else {}),
    }
    samples = ImageSamples(files, options, _HINT)
    return Dataset(
        samples, lengths, answers, who, label_names, reader, findings, skipped, name_of=files.__getitem__
    )


def in_parallel(function: Callable[[Any], Any], files: Sequence[Any]) -> list[Any]:
    pool = ThreadPoolExecutor(usable_cores())
    try:
        return list(pool.map(function, files))
    finally:
        pool.shutdown(cancel_futures=True)


def is_readable(file: str) -> bool:
    try:
        decode(file, Options(image_size=1))
    except UnreadablePicture:
        return False
    return True


def _with_size(
    options: Options, files: list[str], headers: list[Header], usual_side: int, findings: Findings
) -> Options:
    """`options` with a size and channels."""
    size, stored = options.image_size, {header.stored_size for header in headers}
    if size is None and len(stored) == 1 and max(headers[0].size) <= _MOST_SIDE_KEPT:
        size = decode(files[0], Options()).shape[:2]  # The first picture as it is shown, which may be turned.
    channels = options.channels or (1 if all(header.is_grey for header in headers) else 3)
    options = dataclasses.replace(options, image_size=size or usual_side, channels=channels)
    height, width = options.image_size
    if all(header.size == (height, width) for header in headers):
        return options
    ratios = np.array([header.size[0] * width / (header.size[1] * height) for header in headers])
    cut = 0 if options.resize == "stretch" else 1 - np.minimum(ratios, 1 / ratios).mean()
    scaled = f"Pictures are {'stretched' if options.resize == 'stretch' else 'scaled'} to {height} x {width}"
    if cut < 0.005:
        findings.say(f"{scaled}.")
    else:
        (findings.doubt if cut > _USUAL_SHARE_CUT and options.resize is None else findings.say)(
            f"{scaled}, and the crop cuts off {cut:.0%} of each on average. To keep all of them, "
            'set resize="stretch", or an image_size of their shape.'
        )
    return options


def _with_scale(
    options: Options, files: list[str], headers: list[Header], first_training: int, findings: Findings
) -> Options:
    """`options` with the one range of values from which all deep pictures become bytes."""
    depths = {header.depth for header in headers}
    if "16-bit colour" in depths:
        findings.say("Of 16-bit colour pictures, the upper 8 bits are read.")
    deep = [place for place, header in enumerate(headers) if header.is_deep]
    if not deep:
        return options
    if len(depths) > 1:
        findings.doubt(
            f"The pictures differ in depth ({listed(sorted(depths))}), "
            "so equal brightness may not be equal values."
        )
    if options.value_range is None:
        measured = [files[place] for place in deep if place >= first_training] or [
            files[place] for place in deep
        ]
        ranges = np.array(
            [each for each in in_parallel(value_range, measured) if math.isfinite(each[0])] or [(0, 1)]
        )
        low, high = ranges[:, 0].min().item(), ranges[:, 1].max().item()
        usual_low, usual_high = np.quantile(ranges[:, 0], 0.1), np.quantile(ranges[:, 1], 0.9)
        if 0 < 255 * (usual_high - usual_low) < _FEW_LEVELS * (high - low):
            findings.doubt(
                f"A few extreme pixels leave most pictures under {_FEW_LEVELS} levels of grey. To clip them, "
                f"set value_range=({usual_low:g}, {usual_high:g})."
            )
        options = dataclasses.replace(
            options, value_range=(low, high if high > low else low + max(1, abs(low)))
        )
    findings.say("The values {:g} to {:g} of the deep pictures become 0 to 255.".format(*options.value_range))
    return options
