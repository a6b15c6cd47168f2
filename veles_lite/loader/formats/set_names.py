"""Which names of files and folders mean the training, validation or test set."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from veles_lite.error import LoaderError
from veles_lite.loader.formats.dataset import PART_TITLES, PARTS

#: An "eval" set is for whichever of validation and testing has no set of its own.
_PARTS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("valid", "val", "validation", "dev"), "valid"),
    **dict.fromkeys(("test", "testing"), "test"),
    **dict.fromkeys(("eval", "evaluation", "holdout"), "eval"),
}
_FILLERS = ("dataset", "set", "data", "split", "images", "imgs", "img")
_WORD = re.compile(rf"{'|'.join(_FILLERS)}|[^\W\d_]+?(?={'|'.join(_FILLERS)}|[\W\d_]|$)|\d+")


class SplitName(NamedTuple):
    part: str
    #: The other words of the name.
    rest: tuple[str, ...]

    @property
    def subject(self) -> set[str]:
        return {word for word in self.rest if word not in _FILLERS and not word.isdigit()}


def split_name(name: str) -> SplitName | None:
    """``("train", ("seg", "set"))`` for ``seg_train_set`` or ``SegTrainingset``."""
    words = _WORD.findall(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    parts = [_PARTS[word] for word in words if word in _PARTS]
    return (
        SplitName(parts[0], tuple(word for word in words if word not in _PARTS)) if len(parts) == 1 else None
    )


def by_part(names: Iterable[str], where: object, has_suffix: bool = False) -> dict[str, str]:
    """The name that means each of "train", "valid" and "test".

    The plainest name wins, and one with more words, such as ``seg_test``, needs a ``seg_train`` beside it.
    """
    parsed = {
        name: found for name in names if (found := split_name(name.partition(".")[0] if has_suffix else name))
    }
    parts: dict[str, str] = {}
    for part in ("train", "valid", "test", "eval"):
        subject = parsed[parts["train"]].subject if parts.get("train") else set()
        fitting = [
            n
            for n, found in parsed.items()
            if found.part == part and (part == "train" or found.subject <= subject)
        ]
        plainest = [
            n for n in fitting if len(parsed[n].rest) == min(len(parsed[other].rest) for other in fitting)
        ]
        if len(plainest) > 1 and not parsed[plainest[0]].rest and part != "eval":
            raise LoaderError(
                f"{plainest[0]} and {plainest[1]} in {where} are for the same purpose. Keep one."
            )
        vacant = [each for each in ([part] if part != "eval" else ["valid", "test"]) if each not in parts]
        if len(plainest) == 1 and vacant:
            parts[vacant[0]] = plainest[0]
    return parts


def purposes(parts: Mapping[str, str]) -> str:
    return ", ".join(f"{parts[part]} for {PART_TITLES[part]}" for part in reversed(PARTS) if part in parts)
