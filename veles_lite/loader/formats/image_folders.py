"""Works out the split (train, valid or test) and the class of each image from the folders that it lies in."""

from __future__ import annotations

import dataclasses
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from veles_lite.error import ConfigError, LoaderError
from veles_lite.loader.findings import Findings
from veles_lite.loader.formats.dataset import PART_TITLES, PARTS
from veles_lite.loader.formats.files import visible_entries
from veles_lite.loader.formats.options import Options, option
from veles_lite.loader.formats.set_names import by_part, describe_parts, parse_set_name
from veles_lite.loader.formats.source import Source
from veles_lite.support.remedies import keyword, remedy
from veles_lite.support.spelling import nearest_hint
from veles_lite.support.text import counted, listed
from veles_lite.tasks import Takes, expected


class LabelledImage(NamedTuple):
    """An image file and the name of its class, which is empty for an image in no class folder."""

    path: Path
    label: str


class _Location(NamedTuple):
    """An image file, and the first two folders of its path below the data's root, or "" for each it lacks."""

    path: Path
    top: str
    inner: str


def _parse_splits(text: str) -> dict[str, str] | bool:
    """Parse the command line's ``train=A,test=B`` or ``none``."""
    if text.lower() in ("none", "false"):
        return False
    pairs = (pair.partition("=") for pair in text.split(","))
    return {part: name for part, _, name in pairs}


@dataclasses.dataclass
class FolderOptions(Options):
    """The reading setting that says which folders of images are the sets."""

    TITLE = "images"

    splits: Mapping[str, str] | bool | None = option(
        None,
        "the folders that are splits, where that is ambiguous",
        parse=_parse_splits,
        metavar="train=A,test=B|none",
    )

    def __post_init__(self) -> None:
        if (given := self.splits) is None or given is False:
            return
        named = {part: str(name) for part, name in given.items()} if isinstance(given, Mapping) else {}
        if "train" not in named or set(named) - set(PARTS) or len(set(named.values())) < len(named):
            raise ConfigError(
                f'splits is False, or names a folder each for "train", "valid" or "test", not {given!r}.'
            )
        self.splits = named


class Listing(NamedTuple):
    """The labelled images of "train", "valid" and "test"."""

    parts: dict[str, list[LabelledImage]]
    #: The folder whose subfolders are the training classes.
    training_folder: Path

    @property
    def classes(self) -> list[str]:
        return sorted({image.label for images in self.parts.values() for image in images} - {""})


def list_images(source: Source) -> Listing:
    """Assign each image to a split and a class. An image outside the split or class folders is an error.

    The layouts are ``cat/1.png``, ``train/cat/1.png`` and ``cat/train/1.png``.
    """
    folder, findings, splits = source.path, source.findings, source.options(FolderOptions).splits
    files = [_locate(file, folder) for file in source.take(source.images)]
    tree: dict[str, set[str]] = {}  # This maps each top folder to its subfolders.
    for file in files:
        if file.top:
            tree.setdefault(file.top, set()).add(file.inner)
    if splits is None and source.stored is not None and source.stored.class_names == sorted(tree):
        splits = False  # The resumed run had the top folders as its classes.
    if splits is None and (split_folders := _splits_within_classes(tree, folder)):
        # Swapping the two levels turns cat/train into train/cat.
        files = [_Location(file.path, top=file.inner, inner=file.top) for file in files]
        training_folder = folder
    else:
        if splits is None:
            split_folders = _find_splits(
                tree, folder, expected(source.targets) is not Takes.NOTHING, findings
            )
        else:
            split_folders = _requested_splits(splits, tree, folder)
        training_folder = folder / split_folders.get("train", "")
    if not split_folders:
        images = [LabelledImage(file.path, file.top) for file in files]
        return Listing({"train": _check_classes(images, folder, source)}, training_folder)
    findings.add_fact(f"Folders: {describe_parts(split_folders)}.")
    strays = [file.path for file in files if file.top not in split_folders.values()]
    source.refuse_files(strays, "in no train, val or test folder")
    parts = {}
    for part, name in split_folders.items():
        images = [LabelledImage(file.path, file.inner) for file in files if file.top == name]
        parts[part] = _check_classes(images, folder / name, source)
    for part in ("valid", "test"):
        if parts.get(part) and has_labels(parts["train"]) and not has_labels(parts[part]):
            left_out = parts.pop(part)
            findings.add_warning(
                f"{folder / split_folders[part]} is left out: its "
                f"{counted(len(left_out), 'image is', 'images are')} in no class folder."
            )
    return Listing(parts, training_folder)


def has_labels(images: list[LabelledImage]) -> bool:
    """Return whether the images of one split have classes. Either all of them do, or none does."""
    return bool(images and images[0].label)


def _locate(file: Path, root: Path) -> _Location:
    folders = file.parts[len(root.parts) : -1]
    top, inner, *_ = *folders, "", ""
    return _Location(file, top, inner)


def _requested_splits(
    splits: Mapping[str, str] | bool, tree: Mapping[str, set[str]], folder: Path
) -> dict[str, str]:
    """Return the split folders that the user named, after checking that they exist."""
    named = dict(splits) if isinstance(splits, Mapping) else {}
    for name in named.values():
        if name not in tree:
            raise LoaderError(f"{folder} has no folder {name!r} with images. {nearest_hint(name, tree)}")
    return named


def _splits_within_classes(tree: Mapping[str, set[str]], folder: Path) -> dict[str, str]:
    """Return the split folders of a layout such as ``cat/train``, ``cat/test``, ``dog/train``; or nothing."""
    inner = set().union(*tree.values())
    named = by_part(inner, folder) if len(tree) > 1 and all(map(parse_set_name, inner)) else {}
    return named if "train" in named and all(named["train"] in names for names in tree.values()) else {}


def _find_splits(
    tree: Mapping[str, set[str]], folder: Path, has_classes: bool, findings: Findings
) -> dict[str, str]:
    """Return the top folders that are splits. Those have a name such as train, or hold the same classes.

    `tree` maps each top folder to its subfolders. The result is empty if the top folders are the classes.
    """
    named = by_part([entry.name for entry in visible_entries(folder) if entry.is_dir()], folder)
    classes = {top: inner - {""} for top, inner in tree.items()}

    def folders_like(top: str) -> list[str]:
        """Return the other top folders that share most of their subfolders, at least two, with `top`."""
        top_classes = classes.get(top, set())
        return [
            other
            for other, other_classes in classes.items()
            if other != top
            and 2 * len(top_classes & other_classes) > max(2, len(top_classes | other_classes))
        ]

    # A "train" folder without class folders, beside other folders, is itself a class: trains, cars, ships.
    if "train" in named:
        others = [top for top in tree if top not in named.values()]
        if others and not classes.get(named["train"]) and has_classes:
            are_several = len(named) > 1
            findings.add(
                f"{listed(list(named.values()))} {'are classes' if are_several else 'is a class'}, "
                f"like {listed(others, 3)}. " + remedy("If not, set {}.", keyword("splits", named)),
                is_warning=are_several,
            )
            return {}
        missing, known = "test", named["train"]
    else:
        missing, known = "train", next(iter(named.values()), "")
    # One folder of any name that has the classes of a known set is taken for the set that is missing.
    similar = [top for top in folders_like(known) if not parse_set_name(top)]
    if len(similar) == 1 and missing not in named:
        named[missing] = similar[0]
        findings.add_warning(
            f"{similar[0]} has the classes of {known}, and is used for {PART_TITLES[missing]}. "
            + remedy("If that is wrong, set {}.", keyword("splits"))
        )
    if "train" in named:
        return named
    # Two or three folders with the same subfolders may be sets or classes, so the user has to say which.
    first, *rest = sorted(tree) or [""]
    if (
        has_classes
        and 0 < len(rest) < len(PARTS)
        and folders_like(first) == [top for top in tree if top != first]
    ):
        example = dict(zip(("train", "test", "valid"), (first, *rest), strict=False))
        raise LoaderError(
            f"The folders {listed([first, *rest])} of {folder} each hold "
            f"{listed(sorted(classes[first]), 3)}. "
            + remedy(
                "If they are splits, say which is which, as in {}. If they are the classes, set {}.",
                keyword("splits", example),
                keyword("splits", False),
                otherwise="If they are splits, name them train, val and test.",
            )
        )
    return {}


def _check_classes(images: list[LabelledImage], folder: Path, source: Source) -> list[LabelledImage]:
    """Return the images of one split, after checking that either all or none of them are in class folders."""
    labels = {image.label for image in images}
    if folder.is_dir():
        for entry in visible_entries(folder):
            if entry.is_dir() and entry.name not in labels and not visible_entries(entry.path):
                source.findings.add_warning(f"{entry.path} holds no images, and is not a class.")
    # macOS stores file names with decomposed accents.
    labelled = [LabelledImage(path, unicodedata.normalize("NFC", label)) for path, label in images if label]
    if labelled:
        source.refuse_files([image.path for image in images if not image.label], "in no class folder")
    return labelled or images
