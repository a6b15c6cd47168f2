"""Recognises the names of files and folders that mean the training, validation or test set."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from veles_lite.error import LoaderError
from veles_lite.loader.formats.dataset import PART_TITLES, PARTS

#: The set that each word means. An "eval" set is used for validation if there is no such set, or else for
#: testing.
_PART_OF_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("valid", "val", "validation", "dev"), "valid"),
    **dict.fromkeys(("test", "testing"), "test"),
    **dict.fromkeys(("eval", "evaluation", "holdout"), "eval"),
}
#: Words that say nothing about the data, and may be glued to others, as in ``trainingset``.
_FILLERS = ("dataset", "set", "data", "split", "images", "imgs", "img")
_WORD = re.compile(rf"{'|'.join(_FILLERS)}|[^\W\d_]+?(?={'|'.join(_FILLERS)}|[\W\d_]|$)|\d+")


class SetName(NamedTuple):
    """A parsed name: the set that it means, and its other words."""

    #: "train", "valid", "test" or "eval".
    part: str
    #: The other words of the name.
    rest: tuple[str, ...]

    @property
    def subject(self) -> set[str]:
        """The words that say what the data is, such as ``seg``."""
        return {word for word in self.rest if word not in _FILLERS and not word.isdigit()}


def parse_set_name(name: str) -> SetName | None:
    """Parse ``seg_train_set`` as ``("train", ("seg", "set"))``. Return None unless it names just one set."""
    words = _WORD.findall(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    parts = [_PART_OF_WORD[word] for word in words if word in _PART_OF_WORD]
    if len(parts) != 1:
        return None
    return SetName(parts[0], tuple(word for word in words if word not in _PART_OF_WORD))


def by_part(names: Iterable[str], where: object, has_suffix: bool = False) -> dict[str, str]:
    """Choose among `names` the one that means each of "train", "valid" and "test".

    The name with the fewest other words wins. A name such as ``seg_test`` needs a ``seg_train`` beside it.
    `where` names the folder in errors. With `has_suffix`, the names are file names.
    """
    parsed = {
        name: found
        for name in names
        if (found := parse_set_name(name.partition(".")[0] if has_suffix else name))
    }
    parts: dict[str, str] = {}
    for part in ("train", "valid", "test", "eval"):
        subject = parsed[parts["train"]].subject if parts.get("train") else set()
        candidates = {
            name: found
            for name, found in parsed.items()
            if found.part == part and (part == "train" or found.subject <= subject)
        }
        fewest_words = min((len(found.rest) for found in candidates.values()), default=0)
        plainest = [name for name, found in candidates.items() if len(found.rest) == fewest_words]
        if len(plainest) > 1 and fewest_words == 0 and part != "eval":
            raise LoaderError(
                f"{plainest[0]} and {plainest[1]} in {where} are for the same purpose. Keep one."
            )
        usable_as = ["valid", "test"] if part == "eval" else [part]
        vacant = [each for each in usable_as if each not in parts]
        if len(plainest) == 1 and vacant:
            parts[vacant[0]] = plainest[0]
    return parts


def describe_parts(parts: Mapping[str, str]) -> str:
    """Return a phrase such as "a for training, b for testing"."""
    return ", ".join(f"{parts[part]} for {PART_TITLES[part]}" for part in reversed(PARTS) if part in parts)
