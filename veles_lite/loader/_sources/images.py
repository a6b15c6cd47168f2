"""Image folders: a folder for each class, with or without train, val and test folders above them."""

from __future__ import annotations

import dataclasses
import os
import unicodedata
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from veles_lite.error import LoaderError
from veles_lite.loader._sources.dataset import PARTS, Dataset, Samples, by_part, usable_cores, visible
from veles_lite.loader._sources.decoding import decode, read_header
from veles_lite.loader._sources.options import Options

_READABLE = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".gif")
# Pictures that cannot be decoded are listed too, so that they are refused by name and not overlooked.
_PICTURES = (*_READABLE, ".heic", ".heif", ".avif", ".jxl", ".jp2", ".dng", ".cr2", ".nef", ".ppm", ".pgm")
#: Without an ``image_size``, images of one size up to the first keep it, and all others get the second.
_MOST_SIDE_KEPT, _DEFAULT_SIDE = 128, 64
_HINT = " To leave such files out, set skip_corrupt=True (for pack, --skip-corrupt)."


class ImageSamples(Samples):
    """Decodes files when they are read."""

    chunk = 32
    is_encoded = True

    def __init__(self, files: Sequence[str], options: Options, hint: str = "") -> None:
        self._files, self._options, self._hint = files, options, hint
        self.shape, self.dtype = (len(files), *options.image_size, options.channels or 3), np.dtype(np.uint8)

    def read(self, indices: np.ndarray, out: np.ndarray) -> None:
        try:
            for row, index in enumerate(indices):
                out[row] = decode(self._files[index], self._options)
        except LoaderError as error:
            raise LoaderError(f"{error}{self._hint}") from None


def is_image(name: str) -> bool:
    return name.lower().endswith(_PICTURES)


def find_images(folder: str | Path, above: tuple[str, ...] = ()) -> Iterator[str]:
    """The images in and below `folder`, sorted by name."""
    if (real := os.path.realpath(folder)) not in above:  # A link may lead back up.
        for entry in visible(folder):
            if entry.is_dir():
                yield from find_images(entry.path, (*above, real))
            elif is_image(entry.name):
                yield entry.path


def image_dataset(folder: Path, options: Options) -> Dataset:
    notes: list[str] = []
    entries = visible(folder)
    parts = by_part({Path(entry.path): entry.name for entry in entries if entry.is_dir()})
    if "train" in parts:
        strays = [
            e.name for e in entries if Path(e.path) not in parts.values() and (e.is_dir() or is_image(e.name))
        ]
        if strays:
            notes.append(f"Left out, being in no train, val or test folder: {_listed(strays)}.")
    else:
        parts = {"train": folder}
    found = {part: _labelled_files(parts[part], notes) if part in parts else [] for part in PARTS}
    if not found["train"]:
        raise LoaderError(
            f"{parts['train']} holds no data that can be read: no images, train.csv, x_train.npy, "
            "IDX files, CIFAR-10 batches or pack."
        )
    has_labels = bool(found["train"][0][1])
    for part in PARTS:
        if has_labels and found[part] and not found[part][0][1]:
            notes.append(f"{parts[part]} is left out: its images are in no class folders.")
            found[part] = []
    skipped = _corrupt([file for part in PARTS for file, _ in found[part]]) if options.skip_corrupt else {}
    if skipped:
        notes.append(f"Skipped {len(skipped):,} unreadable file(s): {_listed(list(skipped))}.")
    kept = [[pair for pair in found[part] if pair[0] not in skipped] for part in PARTS]
    files = [file for pairs in kept for file, _ in pairs]
    names = sorted({label for part in PARTS for _, label in found[part]})
    numbers = {name: number for number, name in enumerate(names)}
    labels = np.array([numbers[label] for pairs in kept for _, label in pairs], np.int32)
    options = _completed(options, files)
    return Dataset(
        ImageSamples(files, options, _HINT),
        list(map(len, kept)),
        labels if has_labels else None,
        str(folder),
        names if has_labels else None,
        {
            "kind": "images",
            "image_size": list(options.image_size),
            "channels": options.channels,
            "resize": options.resize or "crop",
        },
        notes,
        list(skipped),
    )


def _listed(names: list[str]) -> str:
    return ", ".join(names[:5]) + ", ..." * (len(names) > 5)


def _labelled_files(folder: Path, notes: list[str]) -> list[tuple[str, str]]:
    """(file, class name). Where no class folder holds an image, the name is empty."""
    labelled, loose = [], []
    for entry in visible(folder):
        if entry.is_dir():
            label = unicodedata.normalize("NFC", entry.name)  # macOS stores accents apart.
            files = [(file, label) for file in find_images(entry.path)]
            if not files:
                notes.append(f"{entry.path} holds no images, and is no class.")
            labelled += files
        elif is_image(entry.name):
            loose.append(entry.path)
    if labelled and loose:
        notes.append(f"Left out, being in no class folder: {_listed(loose)}.")
    return labelled or [(file, "") for file in loose]


def _corrupt(files: list[str]) -> dict[str, None]:
    smallest = Options(image_size=1)

    def fails(file: str) -> bool:
        try:
            decode(file, smallest)
        except LoaderError:
            return True
        return False

    pool = ThreadPoolExecutor(usable_cores())
    try:
        return {file: None for file, failed in zip(files, pool.map(fails, files), strict=True) if failed}
    finally:
        pool.shutdown(cancel_futures=True)


def _completed(options: Options, files: list[str]) -> Options:
    """`options` with a size and channels. Headers are read only until both are certain."""
    size, channels, first = options.image_size, options.channels, None
    for file in files:
        if size and channels:
            break
        try:
            stored, is_grey = read_header(file)
        except LoaderError as error:
            raise LoaderError(f"{error}{_HINT}") from None
        first = first or stored
        if not size and (stored != first or max(stored) > _MOST_SIDE_KEPT):
            size = _DEFAULT_SIDE
        if not channels and not is_grey:
            channels = 3
    if not size and files:  # The first picture as it is shown, which may be turned.
        size = decode(files[0], Options()).shape[:2] if first and first[0] != first[1] else first
    return dataclasses.replace(options, image_size=size or _DEFAULT_SIDE, channels=channels or 1)
