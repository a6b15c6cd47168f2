"""Finds out which images in a folder are segmentation masks, and pairs each mask with its image.

Public data sets name their masks in many ways, such as ``images/07.png`` with ``masks/07.png``, or
``07_sat.jpg`` with ``07_mask.png``. The format ``"masks"`` handles them in three steps:

1. `_families` sorts the files into *families*. A family's files have the same folder, the same suffix and the
   same *markers*, which are the words that tell one kind of file from another, like ``sat`` and ``mask``.
2. `find_masks` decides which families are masks, from the words in their paths and from their pixels.
3. `pair_masks` gives each image the mask with the matching name.
"""

from __future__ import annotations

import enum
import itertools
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from veles_lite.error import LoaderError
from veles_lite.loader.formats.dataset import PART_TITLES
from veles_lite.loader.formats.mask_appearance import Appearance, appearance_of
from veles_lite.loader.formats.set_names import parse_set_name
from veles_lite.loader.formats.source import Source, SourceOptions
from veles_lite.support.remedies import keyword, remedy
from veles_lite.support.text import counted, listed

#: The words in folder and file names that indicate images, and those that indicate masks.
_IMAGE_WORDS = {"image", "images", "img", "imgs", "input", "inputs", "frames", "jpegimages", "photos"}
_MASK_WORDS = {
    *("mask", "masks", "label", "labels", "annotation", "annotations", "target", "targets"),
    *("seg", "segmentation", "gt", "truth", "trimaps"),
}
#: These words are ignored when the path of an image is compared with that of a mask.
_ROLE_WORDS = _IMAGE_WORDS | _MASK_WORDS | {"ground", "class"}
#: A folder with one of these words is just as likely to be a class of a classification data set.
_AMBIGUOUS_WORDS = {"photos", "target", "label", "annotation"}
_WORD = re.compile(r"[^\W\d_]+|\d+")
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])")
#: The most words that the name of a mask may add to the name of its image.
_MAX_ADDED_WORDS = 3
#: If the names in a folder start or end with more different words than this, those words are not markers.
_MAX_MARKERS = 4

#: A name split into lower-case words and numbers: ``Scan07_mask`` is ``("scan", "07", "mask")``.
_Words = tuple[str, ...]
#: The names of the folders that lead from the data's root to a file.
_Folder = tuple[str, ...]


class _Role(enum.Enum):
    IMAGE = enum.auto()
    MASK = enum.auto()


class _File(NamedTuple):
    """An image file, which may be a photograph or a mask."""

    path: Path
    folder: _Folder
    #: The words of the file's name, with and without the markers of its family.
    words: _Words
    unmarked_words: _Words = ()

    @property
    def part(self) -> str:
        """The set that the file's folders name: "train", "valid" or "test"."""
        found = next(filter(None, map(parse_set_name, self.folder)), None)
        return "train" if found is None else found.part.replace("eval", "valid")


class _Family(NamedTuple):
    """What the files of one family have in common."""

    folder: _Folder
    suffix: str
    markers: _Words


class _Keys(NamedTuple):
    """One way to compare names: a key for each image and each mask. An image matches a mask with its key."""

    images: list[Hashable]
    masks: list[Hashable]


class ImagesAndMasks(NamedTuple):
    """The files of a folder, divided into images and masks, but not paired yet."""

    images: list[_File]
    masks: list[_File]


class Pair(NamedTuple):
    """The paths of an image and of its mask."""

    image: str
    mask: str


def find_masks(source: Source) -> ImagesAndMasks | None:
    """Divide a folder's files into images and masks, or return None if it has no masks.

    Matching names alone prove nothing, because ``cat/0.png`` and ``dog/0.png`` match too. So at least two of
    four clues are required: a word for masks, a word for images, matching names, and pixels that look like
    masks.
    """
    families = _families(source)
    called_images = {family for family in families if _role(family) is _Role.IMAGE}
    called_masks = {family for family in families if _role(family) is _Role.MASK}
    if len(called_masks) == len(families):  # A word that all paths share does not single out any files.
        called_masks = set()
    image_families, mask_families = _candidate_families(families, called_images, called_masks)
    if not mask_families:
        return None
    order = {path: index for index, path in enumerate(source.images)}

    def files_of(chosen: set[_Family]) -> list[_File]:
        return sorted((file for each in chosen for file in families[each]), key=lambda file: order[file.path])

    files = ImagesAndMasks(files_of(image_families), files_of(mask_families))
    folders = _folders_of(families)
    may_be_classes = not _AMBIGUOUS_WORDS.isdisjoint(_words_in_folders(folders))
    has_mask_word, has_image_word = bool(called_masks), bool(called_images & image_families)
    look_like_masks = _look_like_masks(files.masks) and not _look_like_masks(files.images)
    # Two lone folders, such as cells/ and masks/, can belong together whatever they are called.
    are_two_folders = len(folders) == 2 and not may_be_classes
    names_match = _most_names_match(
        files, loose_names=look_like_masks, loose_folders=look_like_masks or are_two_folders
    )
    clues = [has_mask_word, has_image_word, names_match, look_like_masks and (names_match or has_mask_word)]
    if clues.count(True) < 2:
        return None
    # Without a clear word, a separate folder of flat pictures could also be a class of drawings.
    has_clear_word = has_mask_word or (has_image_word and not may_be_classes)
    are_separate = _folders_of(mask_families).isdisjoint(_folders_of(image_families))
    if look_like_masks and are_separate and not has_clear_word:
        _require_explicit_format(source, files.masks[0].path.parent)
    return files


def pair_masks(source: Source) -> dict[str, list[Pair]]:
    """Return the pairs of "train", "valid" and "test", for a source in which `find_masks` found masks."""
    files = source.cached(find_masks)
    assert files is not None
    mask_of: dict[_File, _File] = {}
    for keys in _comparisons(files, loose_names=True, loose_folders=True):
        mask_of |= _match_unpaired(files, keys, mask_of)
    pairs = {}
    for part, title in PART_TITLES.items():
        images = [image for image in files.images if image.part == part]
        unpaired = [image.path for image in images if image not in mask_of]
        if images and part != "train" and len(unpaired) == len(images):
            source.findings.add_warning(
                f"The images for {title} have no masks. Left out: {counted(len(images), 'image')}."
            )
        elif unpaired:
            raise LoaderError(
                f"{counted(len(unpaired), 'image has', 'images have')} no mask: {listed(unpaired, 3)}. "
                f"Name each mask, such as {files.masks[0].path}, like its image. {advice_if_classes()}"
            )
        else:
            pairs[part] = [Pair(str(image.path), str(mask_of[image].path)) for image in images]
    source.take(file.path for file in (*files.images, *mask_of.values()))
    paired = set(mask_of.values())
    source.refuse_files(
        [mask.path for mask in files.masks if mask not in paired], "of masks without an image"
    )
    return pairs


def refuse_paired_images(source: Source) -> None:
    """Raise `LoaderError` if unlabelled images come in pairs, such as ``cat.1.jpg`` and ``dog.1.jpg``.

    Their names then probably hold labels, which training on the images alone would ignore.
    """
    families = _families(source)
    names = {family: _name_variants(files) for family, files in families.items()}
    for folder in _folders_of(families):
        in_folder = [family for family in families if family.folder == folder]
        in_folder.sort(key=lambda family: -len(families[family]))
        for larger, smaller in itertools.combinations(in_folder[:_MAX_MARKERS], 2):
            shared = len(names[larger] & names[smaller])
            if shared > 1 and shared > len(families[larger]) / 2:
                advice = remedy(" To learn from the images alone, set {}.", keyword("targets", "input"))
                raise LoaderError(
                    f"The images of {source} come in pairs, as {families[larger][0].path.name} and "
                    f"{families[smaller][0].path.name} do, and neither is a mask. If their names are their "
                    f"classes, put each class in a folder of its own.{advice}"
                )


def advice_if_classes() -> str:
    """Return the advice for folders that were taken for masks, but may be classes."""
    return remedy(
        "If the folders are classes, set {}.",
        keyword("format", "images"),
        otherwise="If the folders are classes, rename them.",
    )


# Step 1: sorting the files into families.


def _families(source: Source) -> dict[_Family, list[_File]]:
    """Return the image files of `source` by their family."""
    by_folder = defaultdict[_Folder, list[_File]](list)
    root_depth = len(source.path.parts)
    for path in source.images:
        folder = path.parts[root_depth:-1]
        by_folder[folder].append(_File(path, folder, _words(path.stem)))
    all_names = {file.words for files in by_folder.values() for file in files}
    families = defaultdict[_Family, list[_File]](list)
    for folder, files in by_folder.items():
        starts_with_marker = _are_markers(file.words[:1] for file in files)
        ends_with_marker = _are_markers(file.words[-1:] for file in files)
        for file in files:
            markers = _added_words(file.words, all_names)
            if markers is None:
                markers = file.words[:1] if starts_with_marker else ()
                markers += file.words[-1:] if ends_with_marker else ()
            unmarked = tuple(word for word in file.words if word not in markers)
            family = _Family(folder, file.path.suffix.lower(), markers)
            families[family].append(file._replace(unmarked_words=unmarked))
    return families


def _words(name: str) -> _Words:
    """Split a name into lower-case words and numbers, also at the capitals of camelCase."""
    return tuple(_WORD.findall(_CAMEL_CASE_BOUNDARY.sub(" ", unicodedata.normalize("NFC", name)).casefold()))


def _are_markers(words: Iterable[_Words]) -> bool:
    """Return whether these words, one from each name, sort the names into a few kinds. Numbers do not."""
    distinct = {"".join(word) for word in words}
    return 1 < len(distinct) <= _MAX_MARKERS and not any(word.isdigit() for word in distinct)


def _added_words(name: _Words, all_names: set[_Words]) -> _Words | None:
    """Return the words that `name` adds to another name, as ``07_mask`` does to ``07``, or None."""
    for count in range(min(_MAX_ADDED_WORDS, len(name) - 1), 0, -1):
        for rest, added in ((name[:-count], name[-count:]), (name[count:], name[:count])):
            if rest in all_names:
                # A name that adds only numbers gets an empty word, which still gives it a separate family.
                return tuple(word for word in added if not word.isdigit()) or ("",)
    return None


def _folders_of(families: Iterable[_Family]) -> set[_Folder]:
    return {family.folder for family in families}


def _words_in_folders(folders: Iterable[_Folder]) -> set[str]:
    return {word for folder in set(folders) for name in folder for word in _words(name)}


# Step 2: deciding which families are masks.


def _role(family: _Family) -> _Role | None:
    """Return what a family's words say that it holds. The markers decide first, then the innermost folder."""
    for words in (family.markers, *map(_words, reversed(family.folder))):
        if _MASK_WORDS.intersection(words):
            return _Role.MASK
        if _IMAGE_WORDS.intersection(words):
            return _Role.IMAGE
    return None


def _candidate_families(
    families: dict[_Family, list[_File]], called_images: set[_Family], called_masks: set[_Family]
) -> tuple[set[_Family], set[_Family]]:
    """Return the families that may be images, and those that may be their masks.

    `called_images` and `called_masks` are the families whose paths have a word for images or for masks.
    """
    masks = called_masks or _masks_by_appearance(families)
    if not masks and len(_folders_of(families)) == 2 and len(_folders_of(called_images)) == 1:
        masks = set(families) - called_images  # For example, img/ and outlines/.
    images = set(families) - masks
    # If there is a folder of images for each folder of masks, any further folders are something else.
    if len(_folders_of(called_images - masks)) >= len(_folders_of(masks)):
        images &= called_images
    return images, masks


def _masks_by_appearance(families: dict[_Family, list[_File]]) -> set[_Family]:
    """Return the families that look like masks, provided that another family looks like photographs.

    Only families that share a name with another one are examined, since the rest cannot form pairs.
    """
    if len(families) < 2:
        return set()
    names = {family: _name_variants(files) for family, files in families.items()}
    families_with_name = Counter(itertools.chain(*names.values()))
    appearances = {
        family: appearance_of([file.path for file in files])
        for family, files in families.items()
        if any(families_with_name[name] > 1 for name in names[family])
    }
    if Appearance.PHOTO not in appearances.values():
        return set()
    return {family for family, appearance in appearances.items() if appearance is Appearance.MASK}


def _name_variants(files: list[_File]) -> set[_Words]:
    """Return the names of these files: in full, without the words that all share, and without markers."""
    names = [file.words for file in files]
    return {*names, *_strip_shared_words(names, at_start=True), *(file.unmarked_words for file in files)}


def _look_like_masks(files: list[_File]) -> bool:
    return appearance_of([file.path for file in files]) is Appearance.MASK


def _most_names_match(files: ImagesAndMasks, *, loose_names: bool, loose_folders: bool) -> bool:
    """Return whether any of the `_comparisons` finds an image for more than half of the masks."""
    return any(
        len(set(keys.masks).intersection(keys.images)) > len(set(keys.masks)) / 2
        for keys in _comparisons(files, loose_names=loose_names, loose_folders=loose_folders)
    )


def _require_explicit_format(source: Source, folder: Path) -> None:
    """Raise `LoaderError` unless the setting ``format`` or a resumed run says that `folder` holds masks."""
    if source.options(SourceOptions).format is None and source.stored is None:
        advice = remedy("If so, set {}.", keyword("format", "masks"), otherwise="If so, name it masks.")
        raise LoaderError(
            f"{folder} seems to hold the masks of images in another folder. {advice} {advice_if_classes()}"
        )


# Step 3: pairing the files by their names.


def _comparisons(files: ImagesAndMasks, *, loose_names: bool, loose_folders: bool) -> list[_Keys]:
    """Return the ways to compare the paths of images and masks, from the strictest to the loosest.

    A file's key has a part for its folder and a part for its name. The two flags add looser forms of those.
    """
    image_words = _words_in_folders(file.folder for file in files.images)
    mask_words = _words_in_folders(file.folder for file in files.masks)
    ignored_in_folders = [_ROLE_WORDS]
    if loose_folders:  # This matches left8bit/ulm/ with gtFine/ulm/.
        ignored_in_folders.append(image_words ^ mask_words)

    def keys_of(group: list[_File]) -> list[list[Hashable]]:
        folder_keys = [_folder_keys(group, ignored) for ignored in ignored_in_folders]
        name_keys = _name_keys(group, loose_names)
        return [list(zip(folders, names, strict=True)) for folders in folder_keys for names in name_keys]

    return list(map(_Keys, keys_of(files.images), keys_of(files.masks)))


def _folder_keys(files: list[_File], ignored: set[str]) -> list[_Words]:
    """Return for each file the words of its folders, without the `ignored` ones."""
    keys = {
        folder: tuple(word for word in _words(" ".join(folder)) if word not in ignored)
        for folder in {file.folder for file in files}
    }
    return [keys[file.folder] for file in files]


def _name_keys(files: list[_File], is_loose: bool) -> list[Sequence[Hashable]]:
    """Return several forms of the files' names, each of which leaves out more than the exact name."""
    names = [file.words for file in files]
    forms: list[Sequence[Hashable]] = [
        [file.path.stem for file in files],
        [tuple(word for word in name if word not in _ROLE_WORDS) for name in names],
    ]
    if is_loose:
        forms.append([file.unmarked_words for file in files])
        forms.append(_strip_shared_words(names, at_start=False))
        forms.append(_strip_shared_words(names, at_start=True))
    return forms


def _strip_shared_words(names: list[_Words], *, at_start: bool) -> list[_Words]:
    """Remove the last words that all `names` share, and with `at_start` also the first words.

    If the names end in markers, the names with each marker are treated separately.
    """
    ends_with_marker = _are_markers(name[-1:] for name in names)
    groups = defaultdict[_Words, list[_Words]](list)
    for name in names:
        groups[name[-1:] if ends_with_marker else ()].append(name)
    stripped: dict[_Words, _Words] = {}
    for group in groups.values():
        start = _common_prefix_length(group) if at_start else 0
        end = _common_prefix_length([name[::-1] for name in group])
        stripped |= {name: name[start : len(name) - end] for name in group}
    return [stripped[name] for name in names]


def _common_prefix_length(names: list[_Words]) -> int:
    """Return how many first words all `names` share. It is 0 if they are all equal, so that words remain."""
    first, last = min(names), max(names)  # All names that sort between these two share their prefix.
    if first == last:
        return 0
    length = 0
    while length < len(first) and first[length] == last[length]:
        length += 1
    return length


def _match_unpaired(files: ImagesAndMasks, keys: _Keys, mask_of: dict[_File, _File]) -> dict[_File, _File]:
    """Return the mask of each image that `keys` can match, among the files that are not in `mask_of` yet.

    A file that matches several others is an error.
    """
    by_key = defaultdict[Hashable, ImagesAndMasks](lambda: ImagesAndMasks([], []))
    for image, key in zip(files.images, keys.images, strict=True):
        if image not in mask_of:
            by_key[key].images.append(image)
    paired = set(mask_of.values())
    for mask, key in zip(files.masks, keys.masks, strict=True):
        if mask not in paired:
            by_key[key].masks.append(mask)
    matches = {}
    for images, masks in by_key.values():
        if images and masks:
            _refuse_several(images[0], "masks", masks)
            _refuse_several(masks[0], "images", images)
            matches[images[0]] = masks[0]
    return matches


def _refuse_several(file: _File, noun: str, partners: list[_File]) -> None:
    if len(partners) > 1:
        raise LoaderError(
            f"{file.path} has several {noun}: {listed([each.path for each in partners], 3)}. Keep one, and "
            f"leave the others out with ignore_files. {advice_if_classes()}"
        )
