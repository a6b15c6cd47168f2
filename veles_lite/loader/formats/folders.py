"""Which pictures a folder holds, and which split and class each belongs to."""

from __future__ import annotations

import os
import unicodedata
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from veles_lite._support.spelling import nearest_hint
from veles_lite.error import LoaderError
from veles_lite.loader._findings import Findings, counted, listed
from veles_lite.loader.formats.dataset import PART_TITLES, PARTS, is_litter, visible
from veles_lite.loader.formats.decoding import begins_like_a_picture, is_picture
from veles_lite.loader.formats.pairing import Pairs, pairs_in
from veles_lite.loader.formats.set_names import by_part, purposes, split_name

#: Files that commonly lie beside pictures, and are none.
_SIDECARS = (".txt", ".csv", ".tsv", ".json", ".xml", ".md", ".rst", ".yaml", ".yml", ".ini", ".db", ".xmp")
#: (file, class name). Where no class folder holds a picture, the name is empty.
Labelled = list[tuple[str, str]]


class Listing(NamedTuple):
    parts: dict[str, Labelled]
    #: The folder whose folders are the classes.
    home: Path
    findings: Findings
    #: In place of `parts`, if the folders hold pictures and their masks.
    pairs: Pairs | None = None

    @property
    def classes(self) -> list[str]:
        return sorted({label for files in self.parts.values() for _, label in files} - {""})


def find_images(
    folder: str | Path, others: list[str] | None = None, above: tuple[str, ...] = ()
) -> Iterator[str]:
    """The pictures in and below `folder`, by name or else by content, sorted. The rest goes to `others`."""
    if (real := os.path.realpath(folder)) in above:  # A link may lead back up.
        return
    for entry in visible(folder, with_litter=True):
        if is_litter(entry.name):
            pass
        elif entry.is_dir():
            yield from find_images(entry.path, others, (*above, real))
            continue
        elif is_picture(entry.name) or (
            not _is_sidecar(entry.name) and entry.is_file() and begins_like_a_picture(entry.path)
        ):
            yield entry.path
            continue
        if others is not None:
            others.append(entry.path)


def tell_of_others(others: list[str], folder: Path, findings: Findings) -> None:
    """Count what `find_images` passed over. What may have been meant as a sample is a doubt."""
    groups: dict[str, list[str]] = {"hidden": [], "usual": [], "link": [], "odd": []}
    for path in map(Path, others):
        is_usual = _is_sidecar(path.name) or (path.parent == folder and bool(path.suffix))
        group = (
            "hidden"
            if is_litter(path.name)
            else "link"
            if not path.exists()
            else "usual"
            if is_usual
            else "odd"
        )
        groups[group].append(str(path.relative_to(folder)))
    if harmless := groups["usual"] + groups["hidden"]:
        findings.say(
            "Passed over, being hidden or no pictures: "
            f"{counted(len(harmless), 'file')} ({listed(harmless, 3)})."
        )
    if links := groups["link"]:
        findings.doubt(
            f"In {folder}, {counted(len(links), 'link leads', 'links lead')} nowhere: {listed(links)}."
        )
    if odd := groups["odd"]:
        findings.doubt(
            f"Left out of {folder}, being no pictures: {counted(len(odd), 'file')} ({listed(odd)})."
        )


def list_pictures(folder: Path, splits: Any, has_classes: bool) -> Listing:
    """`splits` is the user's setting. Without `has_classes`, it does not matter what the folders mean."""
    findings, others = Findings(), list[str]()
    start = len(os.path.join(folder, ""))  # noqa: PTH118
    #: Each picture with the two folders that its path begins with, which are "" where there are none.
    files = [(file, *[*file[start:].split(os.sep)[:-1], "", ""][:2]) for file in find_images(folder, others)]  # noqa: PTH206
    tell_of_others(others, folder, findings)
    if has_classes and (pairs := pairs_in(folder, [file for file, _, _ in files], findings)) is not None:
        return Listing({}, folder, findings, pairs)
    tree: dict[str, set[str]] = {}
    for _, top, inner in files:
        tree.setdefault(top, set()).add(inner)
    loose = [file for file, top, _ in files if not top]
    tree.pop("", None)
    if splits is None and (inner_parts := _splits_within_classes(tree, folder)):
        files, named, home = [(file, inner, top) for file, top, inner in files], inner_parts, folder
    else:
        named = (
            _asked_splits(splits, tree, folder)
            if splits is not None
            else _find_splits(tree, folder, has_classes, findings)
        )
        home = folder / named.get("train", "")
    if not named:
        parts = {"train": _in_classes([(file, top) for file, top, _ in files], folder, findings)}
    else:
        findings.say(f"Folders: {purposes(named)}.")
        parts = {
            part: _in_classes(
                [(file, inner) for file, top, inner in files if top == name], folder / name, findings
            )
            for part, name in named.items()
        }
        if strays := [(file, top) for file, top, _ in files if top not in named.values()]:
            names = sorted({top for _, top in strays if top}) + loose
            findings.doubt(
                "Left out, being in no train, val or test folder: "
                f"{counted(len(strays), 'picture')} ({listed(names)})."
            )
    for part in ("valid", "test"):
        if parts.get(part) and parts["train"] and parts["train"][0][1] and not parts[part][0][1]:
            findings.doubt(
                f"{folder / named[part]} is left out: its "
                f"{counted(len(parts.pop(part)), 'picture')} are in no class folders."
            )
    return Listing(parts, home, findings)


def _is_sidecar(name: str) -> bool:
    return name.lower().endswith(_SIDECARS) or name.upper().startswith(("README", "LICENSE"))


def _asked_splits(
    splits: Mapping[str, str] | bool, tree: Mapping[str, set[str]], folder: Path
) -> dict[str, str]:
    named = dict(splits) if isinstance(splits, Mapping) else {}
    for name in set(named.values()) - set(tree):
        raise LoaderError(f"{folder} has no folder {name!r} with pictures. {nearest_hint(name, tree)}")
    return named


def _splits_within_classes(tree: Mapping[str, set[str]], folder: Path) -> dict[str, str]:
    """For ``cat/train``, ``cat/test``, ``dog/train`` and so on."""
    inner = set().union(*tree.values())
    named = by_part(inner, folder) if len(tree) > 1 and all(map(split_name, inner)) else {}
    return named if "train" in named and all(named["train"] in names for names in tree.values()) else {}


def _find_splits(
    tree: Mapping[str, set[str]], folder: Path, has_classes: bool, findings: Findings
) -> dict[str, str]:
    """The folders that are splits, by their names and by holding the same classes. Often there are none."""
    named = by_part([entry.name for entry in visible(folder) if entry.is_dir()], folder)
    classes = {top: inner - {""} for top, inner in tree.items()}

    def twins_of(top: str) -> list[str]:
        own = classes.get(top, set())
        return [
            o
            for o, theirs in classes.items()
            if o != top and 2 * len(own & theirs) > max(2, len(own | theirs))
        ]

    if "train" in named:
        others = [top for top in tree if top not in named.values()]
        if others and not classes.get(named["train"]) and has_classes:
            is_odd = len(named) > 1
            (findings.doubt if is_odd else findings.say)(
                f"{listed(list(named.values()))} {'are classes' if is_odd else 'is a class'}, "
                f"like {listed(others, 3)}. "
                f"If not, set splits={named!r}."
            )
            return {}
        missing, known = "test", named["train"]
    else:
        missing, known = "train", next(iter(named.values()), "")
    twins = [top for top in twins_of(known) if not split_name(top)]
    if len(twins) == 1 and missing not in named:
        named[missing] = twins[0]
        findings.doubt(
            f"{twins[0]} has the classes of {known}, and is used for {PART_TITLES[missing]}. "
            "If that is wrong, set splits."
        )
    if "train" in named:
        return named
    first, *rest = sorted(tree) or [""]
    if (
        has_classes
        and 0 < len(rest) < len(PARTS)
        and twins_of(first) == [top for top in tree if top != first]
    ):
        example = dict(zip(("train", "test", "valid"), (first, *rest), strict=False))
        raise LoaderError(
            f"The folders {listed([first, *rest])} of {folder} each hold "
            f"{listed(sorted(classes[first]), 3)}. If they "
            f"are splits, say which is which, as in splits={example!r}. If they are the classes, "
            "set splits=False."
        )
    return {}


def _in_classes(files: Labelled, folder: Path, findings: Findings) -> Labelled:
    held = {label for _, label in files}
    for entry in visible(folder) if folder.is_dir() else ():
        if entry.is_dir() and entry.name not in held:
            findings.doubt(f"{entry.path} holds no images, and is no class.")
    labelled = [
        (file, unicodedata.normalize("NFC", label)) for file, label in files if label
    ]  # macOS stores accents apart.
    if labelled and (loose := [file for file, label in files if not label]):
        findings.doubt(
            f"Left out, being in no class folder: {counted(len(loose), 'picture')} ({listed(loose)})."
        )
    return labelled or files
