"""Finds out whether a folder holds pictures and their masks, and which mask goes with which picture."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from veles_lite.error import LoaderError
from veles_lite.loader._findings import Findings, counted, listed
from veles_lite.loader.formats.dataset import PART_TITLES
from veles_lite.loader.formats.set_names import split_name

_PICTURE_WORDS = {"image", "images", "img", "imgs", "input", "inputs", "frames", "jpegimages", "photos"}
_MASK_WORDS = {
    *("mask", "masks", "label", "labels", "annotation", "annotations", "target", "targets"),
    *("seg", "segmentation", "gt", "truth", "trimaps"),
}
_ROLE_WORDS = _PICTURE_WORDS | _MASK_WORDS | {"ground", "class"}
#: These name a class as often as a role.
_CLASS_WORDS = {"photos", "target", "label", "annotation"}
_REMEDY = "If the folders are classes, rename them."

#: For "train", "valid" and "test", each picture with its mask.
Pairs = dict[str, list[tuple[str, str]]]


class _File(NamedTuple):
    path: str
    folders: tuple[str, ...]
    stem: str

    @property
    def place(self) -> tuple[str, ...]:
        """What its folders say, but for its role."""
        return tuple(word for name in self.folders for word in _words(name) if word not in _ROLE_WORDS)

    @property
    def part(self) -> str:
        found = next(filter(None, map(split_name, self.folders)), None)
        return "train" if found is None else found.part.replace("eval", "valid")


def pairs_in(folder: Path, paths: Sequence[str], findings: Findings) -> Pairs | None:
    """None if the pictures at `paths` are no such set.

    Masks are named like their pictures, but so are classes that count from 0.png: two signs must agree.
    """
    relative = (Path(unicodedata.normalize("NFC", path)).parts[len(folder.parts) :] for path in paths)
    files = [
        _File(path, parts[:-1], Path(parts[-1]).stem) for path, parts in zip(paths, relative, strict=True)
    ]
    homes = {file.folders for file in files}
    of_pictures, of_masks = (
        {home for home in homes if _role(home) is words} for words in (_PICTURE_WORDS, _MASK_WORDS)
    )
    is_named = bool(of_masks)
    if not is_named and len(homes) == 2 and len(of_pictures) == 1:
        of_masks = homes - of_pictures
    if not of_masks or of_masks == homes:
        return None
    masks = [file for file in files if file.folders in of_masks]
    pictures = [file for file in files if file.folders not in of_masks]
    if len(of_pictures) >= len(of_masks):  # Further folders, such as overlays, are neither.
        pictures = [file for file in pictures if file.folders in of_pictures]
    if len(homes) == 2 and _CLASS_WORDS.isdisjoint(_words(" ".join(sum(homes, ())))):
        masks = [mask._replace(folders=pictures[0].folders) for mask in masks]  # As for cells/ and masks/.
    is_alike = 2 * len({_loose_key(file) for file in masks} & set(map(_loose_key, pictures))) > len(masks)
    if is_named + bool(of_pictures) + is_alike < 2:
        return None
    if others := sorted({file.path for file in files} - {file.path for file in (*masks, *pictures)}):
        findings.doubt(f"Left out, being neither pictures nor masks by their folders: {listed(others, 3)}.")
    return _paired(pictures, masks, findings)


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def _role(folders: tuple[str, ...]) -> set[str] | None:
    """The innermost folder that has one decides."""
    for words in map(_words, reversed(folders)):
        for role in (_MASK_WORDS, _PICTURE_WORDS):
            if role.intersection(words):
                return role
    return None


def _exact_key(file: _File) -> tuple[str, ...]:
    return (*file.place, file.stem)


def _loose_key(file: _File) -> tuple[str, ...]:
    """Equal for ``img_07.jpg`` and ``07-mask.png``."""
    return (*file.place, *(word for word in _words(file.stem) if word not in _ROLE_WORDS))


def _paired(pictures: list[_File], masks: list[_File], findings: Findings) -> Pairs:
    found: dict[_File, _File] = {}
    for key in (_exact_key, _loose_key):
        taken = set(found.values())
        found |= _matches([x for x in pictures if x not in found], [x for x in masks if x not in taken], key)
    pairs: Pairs = {}
    for part in PART_TITLES:
        own = [picture for picture in pictures if picture.part == part]
        lacking = [picture.path for picture in own if picture not in found]
        if own and part != "train" and len(lacking) == len(own):
            findings.doubt(
                f"The {counted(len(own), 'picture')} for {PART_TITLES[part]} have no masks: left out."
            )
        elif lacking:
            raise LoaderError(
                f"{counted(len(lacking), 'picture has', 'pictures have')} no mask: {listed(lacking, 3)}. A "
                f"mask is named like its picture, in a folder such as {Path(masks[0].path).parent}. {_REMEDY}"
            )
        else:
            pairs[part] = [(picture.path, found[picture].path) for picture in own]
    if spare := sorted({mask.path for mask in masks} - {mask.path for mask in found.values()}):
        findings.doubt(f"Left out, having no picture: {counted(len(spare), 'mask')} ({listed(spare, 3)}).")
    return pairs


def _matches(pictures: list[_File], masks: list[_File], key: Callable[[_File], object]) -> dict[_File, _File]:
    by_key: dict[object, list[_File]] = {}
    for mask in masks:
        by_key.setdefault(key(mask), []).append(mask)
    found = {picture: by_key[key(picture)] for picture in pictures if key(picture) in by_key}
    for picture, own in found.items():
        if len(own) > 1:
            raise LoaderError(
                f"{picture.path} has several masks: {listed([x.path for x in own], 3)}. Keep one."
            )
    return {picture: own[0] for picture, own in found.items()}
