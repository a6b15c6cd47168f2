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
from veles_lite.loader.formats.files import visible
from veles_lite.loader.formats.options import Options, option
from veles_lite.loader.formats.set_names import by_part, purposes, split_name
from veles_lite.loader.formats.source import Source
from veles_lite.support.remedies import keyword, remedy
from veles_lite.support.spelling import nearest_hint
from veles_lite.support.text import counted, listed
from veles_lite.tasks import Takes, expected

#: Pairs of a file and its class name. The name is empty for an image in no class folder.
Labelled = list[tuple[Path, str]]


def _parse_splits(text: str) -> dict[str, str] | bool:
    """Parse the command line's ``train=A,test=B`` or ``none``."""
    pairs = (pair.partition("=") for pair in text.split(","))
    return text.lower() not in ("none", "false") and {part: name for part, _, name in pairs}


@dataclasses.dataclass
class FolderOptions(Options):
    """The reading setting that says which folders of images are the sets."""

    TITLE = "images"

    splits: Mapping[str, str] | bool | None = option(
        None,
        "the folders that are splits, where that is in doubt",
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

    parts: dict[str, Labelled]
    #: The folder whose subfolders are the training classes.
    home: Path

    @property
    def classes(self) -> list[str]:
        return sorted({label for files in self.parts.values() for _, label in files} - {""})


def list_images(source: Source) -> Listing:
    """Assign each image to a split and a class. An image outside the split or class folders is an error."""
    folder, findings, splits = source.path, source.findings, source.options(FolderOptions).splits
    depth = len(folder.parts)
    files = [(file, *_first_two(file.parts[depth:-1])) for file in source.take(source.images)]
    tree: dict[str, set[str]] = {}
    for _, top, inner in files:
        tree.setdefault(top, set()).add(inner)
    tree.pop("", None)
    if splits is None and source.stored is not None and source.stored.class_names == sorted(tree):
        splits = False
    if splits is None and (named := _splits_within_classes(tree, folder)):
        files, home = [(file, inner, top) for file, top, inner in files], folder
    else:
        if splits is None:
            named = _find_splits(tree, folder, expected(source.targets) is not Takes.NOTHING, findings)
        else:
            named = _asked_splits(splits, tree, folder)
        home = folder / named.get("train", "")
    if not named:
        return Listing({"train": _in_classes([(file, top) for file, top, _ in files], folder, source)}, home)
    findings.say(f"Folders: {purposes(named)}.")
    strays = [file for file, top, _ in files if top not in named.values()]
    source.refuse_files(strays, "in no train, val or test folder")
    parts = {
        part: _in_classes([(file, inner) for file, top, inner in files if top == name], folder / name, source)
        for part, name in named.items()
    }
    for part in ("valid", "test"):
        if parts.get(part) and parts["train"] and parts["train"][0][1] and not parts[part][0][1]:
            findings.doubt(
                f"{folder / named[part]} is left out: its "
                f"{counted(len(parts.pop(part)), 'image')} are in no class folders."
            )
    return Listing(parts, home)


def _first_two(folders: tuple[str, ...]) -> tuple[str, str]:
    """Return the first two folders of a path, with "" for any that it lacks."""
    top, inner, *_ = *folders, "", ""
    return top, inner


def _asked_splits(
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
    named = by_part(inner, folder) if len(tree) > 1 and all(map(split_name, inner)) else {}
    return named if "train" in named and all(named["train"] in names for names in tree.values()) else {}


def _find_splits(
    tree: Mapping[str, set[str]], folder: Path, has_classes: bool, findings: Findings
) -> dict[str, str]:
    """Return the top folders that are splits, judging by their names and by their holding the same classes.

    `tree` maps each top folder to its subfolders. The result is empty if the top folders are the classes.
    """
    named = by_part([entry.name for entry in visible(folder) if entry.is_dir()], folder)
    classes = {top: inner - {""} for top, inner in tree.items()}

    def twins_of(top: str) -> list[str]:
        """Return the other top folders that share most of their subfolders with `top`."""
        own = classes.get(top, set())
        return [
            other
            for other, theirs in classes.items()
            if other != top and 2 * len(own & theirs) > max(2, len(own | theirs))
        ]

    # A "train" folder without class folders, beside other folders, is itself a class: trains, cars, ships.
    if "train" in named:
        others = [top for top in tree if top not in named.values()]
        if others and not classes.get(named["train"]) and has_classes:
            is_odd = len(named) > 1
            findings.add(
                f"{listed(list(named.values()))} {'are classes' if is_odd else 'is a class'}, "
                f"like {listed(others, 3)}. " + remedy("If not, set {}.", keyword("splits", named)),
                is_warning=is_odd,
            )
            return {}
        missing, known = "test", named["train"]
    else:
        missing, known = "train", next(iter(named.values()), "")
    # One folder of any name that has the classes of a known set is taken for the set that is missing.
    twins = [top for top in twins_of(known) if not split_name(top)]
    if len(twins) == 1 and missing not in named:
        named[missing] = twins[0]
        findings.doubt(
            f"{twins[0]} has the classes of {known}, and is used for {PART_TITLES[missing]}. "
            + remedy("If that is wrong, set {}.", keyword("splits"))
        )
    if "train" in named:
        return named
    # Two or three folders with the same subfolders may be sets or classes, so the user has to say which.
    first, *rest = sorted(tree) or [""]
    if (
        has_classes
        and 0 < len(rest) < len(PARTS)
        and twins_of(first) == [top for top in tree if top != first]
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


def _in_classes(files: Labelled, folder: Path, source: Source) -> Labelled:
    """Return the labelled files of one split. If some are in class folders, all must be."""
    held = {label for _, label in files}
    if folder.is_dir():
        for entry in visible(folder):
            if entry.is_dir() and entry.name not in held and not visible(entry.path):
                source.findings.doubt(f"{entry.path} holds no images, and is not a class.")
    # macOS stores file names with decomposed accents.
    labelled = [(file, unicodedata.normalize("NFC", label)) for file, label in files if label]
    if labelled:
        source.refuse_files([file for file, label in files if not label], "in no class folder")
    return labelled or files
