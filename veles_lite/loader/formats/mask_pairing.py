"""Finds out which images in a folder are masks, and pairs each mask with its image.

Files are first grouped into *families*, which share a folder, a suffix and any marking words such as
``_mask``. Each family is then judged by its words and by its appearance, and files are paired by their names.
"""

from __future__ import annotations

import enum
import itertools
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from veles_lite.error import LoaderError
from veles_lite.loader.formats.dataset import PART_TITLES
from veles_lite.loader.formats.image_decoding import UnreadableImage, read_raw_image
from veles_lite.loader.formats.set_names import split_name
from veles_lite.loader.formats.source import Source, SourceOptions
from veles_lite.support.remedies import keyword, remedy
from veles_lite.support.text import counted, listed

#: The words in folder and file names that indicate images, and those that indicate masks.
_IMAGE_WORDS = {"image", "images", "img", "imgs", "input", "inputs", "frames", "jpegimages", "photos"}
_MASK_WORDS = {
    *("mask", "masks", "label", "labels", "annotation", "annotations", "target", "targets"),
    *("seg", "segmentation", "gt", "truth", "trimaps"),
}
_ROLE_WORDS = _IMAGE_WORDS | _MASK_WORDS | {"ground", "class"}
#: The role words that are just as often the name of a class.
_CLASS_WORDS = {"photos", "target", "label", "annotation"}
_WORD = re.compile(r"[^\W\d_]+|\d+")
_CAPITAL = re.compile(r"(?<=[a-z])(?=[A-Z])")
#: A name adds at most `_MAX_MARKS` words to its partner's, and a folder has at most `_MAX_ENDINGS` families
#: that differ in their first or last word.
_MAX_MARKS, _MAX_ENDINGS = 3, 4
#: The (image, mask) paths of "train", "valid" and "test".
Pairs = dict[str, list[tuple[str, str]]]
Words = tuple[str, ...]
#: The appearance of a group of images is judged from this many files, scaled down to this side.
_FILES_TRIED, _LONGEST_SIDE = 5, 128
#: An image with at most `_FEW_COLOURS` colours looks like a mask. One with more needs flat areas, in which
#: values within `_NOISE` of the background count as background.
_FEW_COLOURS, _NOISE = 16, 16


class _File(NamedTuple):
    """An image file, with the folders of its path below the data's root and the words of its name."""

    path: Path
    folders: tuple[str, ...]
    words: Words
    #: The `words` without those that mark its family.
    core: Words = ()

    @property
    def part(self) -> str:
        """The set that the file's folders name: "train", "valid" or "test"."""
        found = next(filter(None, map(split_name, self.folders)), None)
        return "train" if found is None else found.part.replace("eval", "valid")


class _Family(NamedTuple):
    """The files of one folder that have the same suffix and the same marking words, such as ``mask``."""

    folders: tuple[str, ...]
    suffix: str
    marks: Words


class ImagesAndMasks(NamedTuple):
    """The files of a folder, divided into images and masks, but not paired yet."""

    images: list[_File]
    masks: list[_File]


def find_masks(source: Source) -> ImagesAndMasks | None:
    """Divide a folder's files into images and masks, or return None if it has no masks.

    Masks are named like their images, but so are class folders that each count from 0.png. So two of four
    signs are required: matching names, a word for masks, a word for images, and files that look like masks
    beside files that do not.
    """
    families = _families(source)
    named_images, named_masks = ({f for f in families if _role(f) is x} for x in (_IMAGE_WORDS, _MASK_WORDS))
    if len(named_masks) == len(families):
        named_masks = set()
    of_images, of_masks = _candidates(families, named_images, named_masks)
    if not of_masks:
        return None
    order = {path: index for index, path in enumerate(source.images)}
    images, masks = (
        sorted((file for family in side for file in families[family]), key=lambda file: order[file.path])
        for side in (of_images, of_masks)
    )
    sides, homes = ImagesAndMasks(images, masks), _folders_of(families)
    are_masks_named, are_images_named = bool(named_masks), bool(named_images & of_images)
    look_like_masks = _looks_like_masks(masks) and not _looks_like_masks(images)
    may_be_classes = not _CLASS_WORDS.isdisjoint(_words(" ".join(sum(homes, ()))))
    is_pair = len(homes) == 2 and not may_be_classes  # For example, cells/ and masks/.
    is_alike = _are_named_alike(sides, look_like_masks, is_pair)
    signs = [are_masks_named, are_images_named, is_alike, look_like_masks and (is_alike or are_masks_named)]
    if signs.count(True) < 2:
        return None
    is_marked = are_masks_named or (are_images_named and not may_be_classes)
    if look_like_masks and not is_marked and _folders_of(of_masks).isdisjoint(_folders_of(of_images)):
        _require_a_choice(source, masks[0].path.parent)
    return sides


def _candidates(
    families: dict[_Family, list[_File]], named_images: set[_Family], named_masks: set[_Family]
) -> tuple[set[_Family], set[_Family]]:
    """Return the families that may be images, and those that may be their masks."""
    of_masks = named_masks or _masks_by_appearance(families)
    if not of_masks and len(_folders_of(families)) == 2 and len(_folders_of(named_images)) == 1:
        of_masks = set(families) - named_images
    of_images = set(families) - of_masks
    if len(_folders_of(named_images - of_masks)) >= len(_folders_of(of_masks)):
        of_images &= named_images  # Further folders, such as overlays, are neither.
    return of_images, of_masks


def _folders_of(families: Iterable[_Family]) -> set[tuple[str, ...]]:
    """Return the distinct folders in which these families lie."""
    return {family.folders for family in families}


def _looks_like_masks(files: list[_File]) -> bool:
    return appearance_of([file.path for file in files]) is Appearance.MASK


def _are_named_alike(sides: ImagesAndMasks, may_differ: bool, ignores_folders: bool) -> bool:
    """Return whether most masks have an image of the same name, by any comparison of `_matching_keys`."""
    keys = _matching_keys(sides, may_differ, ignores_folders)
    return any(2 * len(set(ours).intersection(theirs)) > len(set(theirs)) for ours, theirs in keys)


def _require_a_choice(source: Source, folder: Path) -> None:
    """Make the user choose the format. Drawings in a `folder` without a word for masks may be a class."""
    if source.options(SourceOptions).format is None and source.stored is None:
        advice = remedy("If they are, set {}.", keyword("format", "masks"), otherwise="If so, name it masks.")
        raise LoaderError(
            f"{folder} seems to hold the masks of images in another folder. {advice} {advice_if_classes()}"
        )


def pair_masks(source: Source) -> Pairs:
    """Pair each image with its mask, trying the strictest comparison of names first."""
    sides = source.cached(find_masks)
    assert sides is not None
    found: dict[_File, _File] = {}
    for ours, theirs in _matching_keys(sides, True, True):
        taken = set(found.values())
        images = [(x, key) for x, key in zip(sides.images, ours, strict=True) if x not in found]
        found |= _matches(
            images, [(x, key) for x, key in zip(sides.masks, theirs, strict=True) if x not in taken]
        )
    pairs: Pairs = {}
    for part, title in PART_TITLES.items():
        own = [image for image in sides.images if image.part == part]
        lacking = [image.path for image in own if image not in found]
        if own and part != "train" and len(lacking) == len(own):
            source.findings.doubt(f"The {counted(len(own), 'image')} for {title} have no masks: left out.")
        elif lacking:
            raise LoaderError(
                f"{counted(len(lacking), 'image has', 'images have')} no mask: {listed(lacking, 3)}. A "
                f"mask is named like its image, as {sides.masks[0].path} should be. {advice_if_classes()}"
            )
        else:
            pairs[part] = [(str(image.path), str(found[image].path)) for image in own]
    source.take(file.path for file in (*sides.images, *found.values()))
    taken = set(found.values())
    source.refuse_files([mask.path for mask in sides.masks if mask not in taken], "of masks without an image")
    return pairs


def refuse_paired_images(source: Source) -> None:
    """Raise `LoaderError` if unlabelled images come in pairs, since their names then probably hold labels."""
    families = _families(source)
    cores = {family: _base_names(files) for family, files in families.items()}
    for folders in _folders_of(families):
        own = sorted((f for f in families if f.folders == folders), key=lambda family: -len(families[family]))
        for one, other in itertools.combinations(own[:_MAX_ENDINGS], 2):
            if 2 * len(cores[one] & cores[other]) > max(2, len(families[one])):
                advice = remedy(" To learn from the images alone, set {}.", keyword("targets", "input"))
                raise LoaderError(
                    f"The images of {source} come in pairs, as {families[one][0].path.name} and "
                    f"{families[other][0].path.name} do, and neither is a mask. If their names are their "
                    f"classes, put each class in a folder of its own.{advice}"
                )


def advice_if_classes() -> str:
    """Return the advice for folders that were taken for masks, but may be classes."""
    return remedy(
        "If the folders are classes, set {}.",
        keyword("format", "images"),
        otherwise="If the folders are classes, rename them.",
    )


def _words(name: str) -> Words:
    """Split a name into lower-case words and numbers, also at the capitals of camelCase."""
    return tuple(_WORD.findall(_CAPITAL.sub(" ", unicodedata.normalize("NFC", name)).casefold()))


def _families(source: Source) -> dict[_Family, list[_File]]:
    """Group the images of `source` into families."""
    by_folder, depth = defaultdict[tuple[str, ...], list[_File]](list), len(source.path.parts)
    for path in source.images:
        by_folder[folders := path.parts[depth:-1]].append(_File(path, folders, _words(path.stem)))
    families = defaultdict[_Family, list[_File]](list)
    names = {file.words for files in by_folder.values() for file in files}
    for folders, files in by_folder.items():
        ends = [_few_endings(file.words[end:][:1] for file in files) for end in (0, -1)]
        for file in files:
            marks = _added_words(file.words, names)
            if marks is None:
                marks = tuple(
                    x for x, few in zip(file.words[:1] + file.words[-1:], ends, strict=False) if few
                )
            core = tuple(word for word in file.words if word not in marks)
            families[_Family(folders, file.path.suffix.lower(), marks)].append(file._replace(core=core))
    return families


def _few_endings(endings: Iterable[Words]) -> bool:
    """Return whether these first or last words make a few families, as ``_sat`` and ``_mask`` do."""
    counts = Counter(endings)
    return 1 < len(counts) <= _MAX_ENDINGS and not any("".join(ending).isdigit() for ending in counts)


def _added_words(words: Words, names: set[Words]) -> Words | None:
    """Return the words that a name adds to another of `names`, as ``07_mask`` does to ``07``, or None."""
    for count in range(min(_MAX_MARKS, len(words) - 1), 0, -1):
        for rest, added in ((words[:-count], words[-count:]), (words[count:], words[:count])):
            if rest in names:
                return tuple(word for word in added if not word.isdigit()) or ("",)
    return None


def _role(family: _Family) -> set[str] | None:
    """Return `_MASK_WORDS`, `_IMAGE_WORDS` or None.

    The file names decide first, then the innermost folder.
    """
    for words in (family.marks, *map(_words, reversed(family.folders))):
        for role in (_MASK_WORDS, _IMAGE_WORDS):
            if role.intersection(words):
                return role
    return None


def _masks_by_appearance(families: dict[_Family, list[_File]]) -> set[_Family]:
    """Return the families that look like masks, if they share names with ones that look like photographs."""
    if len(families) < 2:
        return set()
    cores = {family: _base_names(files) for family, files in families.items()}
    sharing = Counter(itertools.chain(*cores.values()))
    suspects = [family for family in families if any(sharing[core] > 1 for core in cores[family])]
    looks = {family: appearance_of([file.path for file in families[family]]) for family in suspects}
    return {f for f in looks if looks[f] is Appearance.MASK} if Appearance.PHOTO in looks.values() else set()


def _base_names(files: list[_File]) -> set[Words]:
    """Return each form of these files' names that a partner in another family may share."""
    names = [file.words for file in files]
    return {*names, *_without_common_ends(names), *(file.core for file in files)}


def _matching_keys(
    sides: ImagesAndMasks, may_differ: bool, ignores_folders: bool
) -> list[tuple[list[Hashable], ...]]:
    """Return ways to match files, from the strictest on. Each has a key for every image and for every mask.

    A key is made of the file's folders and its name, and partners get equal keys. `may_differ` adds looser
    comparisons of both, and `ignores_folders` a looser one of the folders alone.
    """
    words = [{folders: _words(" ".join(folders)) for folders in {x.folders for x in side}} for side in sides]
    on_both = set().union(*words[0].values()) & set().union(*words[1].values())

    def folder_keys(is_kept: Callable[[str], bool]) -> list[list[Words]]:
        kept = [{folders: tuple(filter(is_kept, own)) for folders, own in side.items()} for side in words]
        return [[own[file.folders] for file in side] for own, side in zip(kept, sides, strict=True)]

    names: list[list[Sequence[Hashable]]] = [
        [[file.path.stem for file in side] for side in sides],
        [[tuple(x for x in file.words if x not in _ROLE_WORDS) for file in side] for side in sides],
    ]
    if may_differ:
        names.append([[file.core for file in side] for side in sides])
        whole = [[file.words for file in side] for side in sides]
        names += [[_without_common_ends(side, has_start) for side in whole] for has_start in (False, True)]
    where = [folder_keys(lambda word: word not in _ROLE_WORDS)]
    if may_differ or ignores_folders:
        where.append(folder_keys(on_both.__contains__))
    return [
        tuple(list(zip(*side, strict=True)) for side in zip(folders, name, strict=True))
        for folders in where
        for name in names
    ]


def _without_common_ends(names: list[Words], has_start: bool = True) -> list[Words]:
    """Strip the last words that all names of a family share, and with `has_start` also the first words."""
    is_divided = _few_endings(name[-1:] for name in names)
    groups = defaultdict[Words, list[Words]](list)
    for name in names:
        groups[name[-1:] if is_divided else ()].append(name)
    kept: dict[Words, Words] = {}
    for group in groups.values():
        end = _shared_words([name[::-1] for name in group])
        start = _shared_words(group) if has_start else 0
        kept |= {name: name[start : len(name) - end] for name in group}
    return [kept[name] for name in names]


def _shared_words(names: list[Words]) -> int:
    """Return how many first words all `names` share, or 0 if they are all the same name."""
    first, last = min(names), max(names)
    pairs = zip(first, last, strict=False)
    return 0 if first == last else sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


def _matches(images: list[tuple[_File, Hashable]], masks: list[tuple[_File, Hashable]]) -> dict[_File, _File]:
    """Pair the images and masks that have equal keys. A file with several partners is an error."""
    by_key = defaultdict[Hashable, ImagesAndMasks](lambda: ImagesAndMasks([], []))
    for index, side in enumerate((images, masks)):
        for file, key in side:
            by_key[key][index].append(file)
    found = [each for each in by_key.values() if each.images and each.masks]
    for each in found:
        for one, noun, several in (
            (each.images, "masks", each.masks),
            (each.masks, "images", each.images),
        ):
            if len(several) > 1:
                raise LoaderError(
                    f"{one[0].path} has several {noun}: {listed([file.path for file in several], 3)}. Keep "
                    f"one, and leave the others out with ignore_files. {advice_if_classes()}"
                )
    return {each.images[0]: each.masks[0] for each in found}


class Appearance(enum.Enum):
    """What an image looks like, judging by its pixels."""

    MASK = enum.auto()
    PHOTO = enum.auto()
    #: It cannot be told, as with an empty mask, a drawing or a tiny image.
    EITHER = enum.auto()


def appearance_of(files: Sequence[Path]) -> Appearance:
    """Judge a few evenly spaced files. One photograph among them decides, and otherwise one mask does."""
    found = Appearance.EITHER
    for file in files[:: len(files) // _FILES_TRIED + 1]:
        look = _appearance_of_file(file)
        if look is Appearance.PHOTO:
            return look
        found = look if look is Appearance.MASK else found
    return found


def _appearance_of_file(file: Path) -> Appearance:
    """Judge one file: a photograph changes from most pixels to the next, and a mask has a few flat areas."""
    from PIL import Image

    try:
        image = read_raw_image(file, _LONGEST_SIDE)
    except UnreadableImage:  # Reading the data set will report or skip it.
        return Appearance.EITHER
    image = image.resize([min(side, _LONGEST_SIDE) for side in image.size], Image.Resampling.NEAREST)
    pixels = np.nan_to_num(np.atleast_3d(np.asarray(image)).astype(float))
    # Each colour becomes one number.
    codes = pixels @ 256.0 ** np.arange(pixels.shape[2])
    _, firsts, counts = np.unique(codes, return_index=True, return_counts=True)
    if len(counts) <= _FEW_COLOURS:
        return Appearance.MASK if 1 < len(counts) <= codes.size // 8 else Appearance.EITHER
    # In a photograph, most pixels differ from their right neighbours.
    steps = np.abs(np.diff(pixels, axis=1, append=pixels[:, -1:])).max(2)
    if np.mean(steps == 0) < 0.5:
        return Appearance.PHOTO
    # In a smoothed mask, a few colours cover most pixels, and much of the foreground is flat.
    background = pixels.reshape(codes.size, -1)[firsts[counts.argmax()]]
    in_front = np.abs(pixels - background).max(2) > _NOISE
    has_levels = np.sort(counts)[-_FEW_COLOURS:].sum() > 0.75 * codes.size
    is_even = not in_front.any() or np.mean(steps[in_front] <= 1) > 0.4
    return Appearance.MASK if has_levels and is_even else Appearance.EITHER
