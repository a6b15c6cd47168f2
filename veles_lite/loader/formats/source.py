"""`Source`, through which a format sees the user's data, and which checks that no file is left unread."""

from __future__ import annotations

import contextlib
import dataclasses
import fnmatch
import functools
import re
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from veles_lite.error import LoaderError
from veles_lite.loader.findings import Findings
from veles_lite.loader.formats.files import files_in, visible_entries
from veles_lite.loader.formats.image_decoding import is_image_file
from veles_lite.loader.formats.options import Group, Options, Settings, as_list, option
from veles_lite.loader.stored_run import StoredRun
from veles_lite.support.remedies import keyword, remedy
from veles_lite.support.text import counted, listed

_Result = TypeVar("_Result")
#: An error proposes at most this many patterns for ``ignore_files``.
_MAX_PATTERNS = 8
#: By file suffix, patterns that identify the annotation formats that cannot be read. They serve only to make
#: an error more specific.
_ANNOTATION_PATTERNS = {
    ".json": {
        "labelme": rb'"(shapes|imagePath)"\s*:',
        "COCO": rb'"(annotations|categories|category_id)"\s*:',
    },
    ".xml": {"Pascal VOC": rb"<annotation[\s>]", "CVAT": rb"<annotations[\s>]"},
    ".txt": {"YOLO": rb"\A\s*\d+( +[01](\.\d*)?(e-\d+)?){4,} *(\r?\n|\Z)"},
}
#: About this many files of each suffix are searched, in this many bytes at each end.
_FILES_TRIED, _BYTES_READ = 20, 1 << 16


@dataclasses.dataclass
class SourceOptions(Options):
    """The reading settings that apply to every format."""

    TITLE = "any data"

    format: str | None = option(None, "the kind of data, where that is ambiguous", metavar="NAME")
    ignore_files: Sequence[str] = option(
        (),
        "files, folders or arrays to leave out, such as *.json",
        flag="ignore-file",
        metavar="PATTERN",
        repeats=True,
    )

    def __post_init__(self) -> None:
        self.ignore_files = list(map(str, as_list(self.ignore_files)))


class Source:
    """The data that a format opens, with the user's settings: a `path`, or else a dict of `arrays`."""

    def __init__(
        self,
        data: Path | Mapping[str, Any],
        settings: Settings,
        targets: str | None,
        stored: StoredRun | None,
    ) -> None:
        self.arrays = None if isinstance(data, Path) else data
        #: `path` moves down from `_root` if that holds only one other folder, as after unpacking an archive.
        self.path = self._root = data if isinstance(data, Path) else Path()
        #: The name of the task that the user asked for, if any.
        self.targets = targets if stored is None else targets or stored.targets
        self.settings, self.findings = settings, Findings()
        #: The run that is being resumed, if any. The data must then be read as that run read it.
        self.stored = stored
        #: The names of the settings that a format has used. Any other setting draws a warning.
        self.used = set(settings.only_implied)
        self._ignored = self.options(SourceOptions).ignore_files
        self._taken: set[Path] = set()
        self._results: dict[Hashable, Any] = {}

    def __str__(self) -> str:
        return str(self.path) if self.arrays is None else "the given data"

    def options(self, group: type[Group]) -> Group:
        """Return the user's settings of this group, and mark them as used."""
        self.used.update(group.declared())
        return self.settings.of(group)

    def cached(self, function: Callable[..., _Result], *arguments: Hashable) -> _Result:
        """Return ``function(self, *arguments)``, computed only once.

        With this, a format's ``open`` can reuse what its ``recognises`` found out.
        """
        if (key := (function, self.path, arguments)) not in self._results:
            self._results[key] = function(self, *arguments)
        return self._results[key]

    @functools.cached_property
    def is_folder(self) -> bool:
        return self.arrays is None and self.path.is_dir()

    @functools.cached_property
    def files(self) -> list[Path]:
        """The single file, or all data files in and below the folder, sorted."""
        if not self.is_folder:
            return [self.path] if self.arrays is None else []
        return files_in(self._root, self.findings, self._is_ignored)

    @functools.cached_property
    def images(self) -> list[Path]:
        """The images among a folder's `files`, judging by their suffix or else their content."""
        return list(filter(is_image_file, self.files)) if self.is_folder else []

    @property
    def folder(self) -> Path:
        return self.path if self.is_folder else self.path.parent

    def top_files(self) -> list[Path]:
        """Return the files directly in the folder, or those next to the single file."""
        if self.is_folder:
            depth = len(self.path.parts) + 1
            return [file for file in self.files if len(file.parts) == depth]
        return [self.folder / entry.name for entry in visible_entries(self.folder) if not entry.is_dir()]

    def take(self, files: Iterable[Path]) -> list[Path]:
        """Mark `files` as read, and return them as a list."""
        taken = list(files)
        self._taken.update(taken)
        return taken

    @property
    def only_subfolder(self) -> Path | None:
        """The only subfolder with files, or None if there are none or several.

        It is also None if images lie in the folder or directly in the subfolder, which is then a class.
        """
        depth = len(self.path.parts)
        inner = {file.parts[depth] for file in self.files if len(file.parts) > depth + 1}
        if not self.is_folder or len(inner) != 1 or any(len(x.parts) <= depth + 2 for x in self.images):
            return None
        return self.path / inner.pop()

    def ignores(self, name: str) -> bool:
        """Return whether ``ignore_files`` matches the file, folder or array of this name."""
        return any(name == each or fnmatch.fnmatchcase(name, each.rstrip("/")) for each in self._ignored)

    def refuse_unread(self, names: Sequence[str], what: str, patterns: Sequence[str] | None = None) -> None:
        """Raise `LoaderError` if there are any unread `names`. A resumed run gets only a warning.

        `what` describes them, and `patterns` are proposed for ``ignore_files``.
        """
        if not names:
            return
        fault = f"{self} holds {what}: {listed(names, 3)}."
        if self.stored is not None:
            self.findings.add_warning(f"{fault} The stored run goes on without them.")
            return
        patterns = [*self._ignored, *(patterns or names)[:_MAX_PATTERNS]]
        advice = remedy(
            "If no labels or samples are lost by it, set {}.",
            keyword("ignore_files", patterns),
            otherwise="If no labels or samples are lost by it, move that away.",
        )
        raise LoaderError(" ".join(filter(None, (fault, self._annotation_note(), advice))))

    def refuse_files(self, files: Sequence[Path], reason: str) -> None:
        """Call `refuse_unread` for `files`.

        `reason` says why they are not read, such as "in no class folder".
        """
        if files:
            names = [file.relative_to(self._root).as_posix() for file in files]
            self.refuse_unread(names, f"{counted(len(files), 'file')} {reason}", self._patterns(files))
            self.take(files)

    def refuse_untaken_files(self, title: str) -> None:
        """Refuse any files in the folder that the format did not `take`.

        `title` is the format's ``TITLE``.
        """
        untaken = [file for file in self.files if file not in self._taken] if self.is_folder else []
        broken = [file for file in untaken if not file.exists()]
        self.refuse_files(
            broken, "whose link leads nowhere" if len(broken) == 1 else "whose links lead nowhere"
        )
        self.refuse_files([file for file in untaken if file.exists()], f"with no place beside its {title}")

    def mention_annotations(self, error: LoaderError) -> None:
        """Add a note to `error` if the folder holds unsupported annotations, which are the likely cause."""
        if (note := self._annotation_note()) and note not in str(error):
            error.args = (f"{error} {note}",)

    def _annotation_note(self) -> str | None:
        # Only the cached listing is used, because listing the files may be what failed.
        return _describe_annotations(vars(self).get("files", ()), self._taken) if self.is_folder else None

    def _is_ignored(self, path: Path) -> bool:
        if not self._ignored:
            return False
        return self.ignores(path.name) or self.ignores(path.relative_to(self._root).as_posix())

    def _patterns(self, files: Sequence[Path]) -> list[str]:
        """Return a short list of patterns that match these files and no others."""
        others = set(self.files).difference(files)
        suffixes = {file.suffix for file in others}
        folders = {
            folder for parent in {file.parent for file in others} for folder in (parent, *parent.parents)
        }

        def pattern(file: Path) -> str:
            """Name the largest folder that holds no other file, or else the suffix, or else the file."""
            inner = (folder for folder in reversed(file.parents) if self._root in folder.parents)
            largest = next((folder for folder in inner if folder not in folders), file)
            if largest == file and file.suffix and file.suffix not in suffixes and len(files) > 1:
                return f"*{file.suffix}"
            return largest.relative_to(self._root).as_posix()

        return list(dict.fromkeys(map(pattern, files)))


def _describe_annotations(files: Sequence[Path], read: Collection[Path]) -> str | None:
    """Return a sentence that names a file of unsupported annotations among those not `read`, or None."""
    for suffix, patterns in _ANNOTATION_PATTERNS.items():
        candidates = [file for file in files if file.suffix.lower() == suffix and file not in read]
        for file in candidates[:: len(candidates) // _FILES_TRIED + 1]:
            ends = _ends_of(file)
            for name, signature in patterns.items():
                if re.search(signature, ends):
                    return (
                        f"{file.name} holds annotations in the {name} format, which cannot be read. Labels "
                        "of images come from class folders, a table, or masks that are images."
                    )
    return None


def _ends_of(file: Path) -> bytes:
    """Return the first and the last bytes of a file, or nothing if it cannot be read."""
    with contextlib.suppress(OSError):
        if file.is_file():
            with file.open("rb") as stream:
                head = stream.read(_BYTES_READ)
                stream.seek(max(len(head), file.stat().st_size - _BYTES_READ))
                return head + stream.read(_BYTES_READ)
    return b""
