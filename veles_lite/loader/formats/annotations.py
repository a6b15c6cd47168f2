"""Names the annotation formats that no `Format` reads, so that a refusal can say what it found."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection, Sequence
from pathlib import Path

#: By file suffix, patterns that identify the annotation formats which we cannot read. They serve only to make
#: an error more specific.
_SIGNS = {
    ".json": {
        "labelme": rb'"(shapes|imagePath)"\s*:',
        "COCO": rb'"(annotations|categories|category_id)"\s*:',
    },
    ".xml": {"Pascal VOC": rb"<annotation[\s>]", "CVAT": rb"<annotations[\s>]"},
    ".txt": {"YOLO": rb"\A\s*\d+( +[01](\.\d*)?(e-\d+)?){4,} *(\r?\n|\Z)"},
}
#: About this many files of each suffix are searched, in this many bytes at each end.
_FILES_TRIED, _BYTES_READ = 20, 1 << 16


def annotation_note(files: Sequence[Path], read: Collection[Path]) -> str | None:
    """Return a sentence that names a file of unsupported annotations among those not `read`, or None."""
    for suffix, signs in _SIGNS.items():
        own = [file for file in files if file.suffix.lower() == suffix and file not in read]
        for file in own[:: len(own) // _FILES_TRIED + 1]:
            ends = _ends_of(file)
            for name, sign in signs.items():
                if re.search(sign, ends):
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
