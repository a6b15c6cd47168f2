"""From kernel files and defines to one source text."""

import functools
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from veles_lite._support.files import bundled_folder
from veles_lite.error import KernelBuildError

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]+"([^"]+)".*$', re.MULTILINE)
_BUILTINS = "builtins.cl"


def find(name: str, folders: Sequence[Path]) -> Path:
    """The file `name` in the first of `folders` that has it, or else among the package's own."""
    searched = [*folders, bundled_folder("ocl")]
    for folder in searched:
        if (folder / name).is_file():
            return folder / name
    raise KernelBuildError(f"The kernel file {name} is in none of {', '.join(map(str, searched))}.")


def assemble(files: Mapping[Path, Mapping[str, Any]], defines: Mapping[str, Any], dtype: np.dtype) -> str:
    """The text of `files`, each after its own defines, with quoted includes pasted in once.

    Drivers' caches do not see a change in a file that they include themselves.
    """
    included: set[Path] = set()

    def expand(path: Path) -> str:
        if path in included:
            return ""
        included.add(path)
        text = _read(path, path.stat().st_mtime_ns)

        def paste(match: re.Match[str]) -> str:
            next_line = text.count("\n", 0, match.start()) + 2
            return f'{expand(find(match[1], [path.parent]))}\n#line {next_line} "{path.name}"'

        return f'#line 1 "{path.name}"\n{_INCLUDE.sub(paste, text)}'

    parts = [_define_lines(defines, dtype), expand(find("precision.cl", []))]
    if {path.parent for path in files} == {bundled_folder("ocl")}:
        parts.append(expand(find(_BUILTINS, [])))
    for path, own_defines in files.items():
        parts += [_define_lines(own_defines, dtype), expand(path)]
    return "\n".join(parts) + "\n"


def declares_builtins(source: str) -> bool:
    """Whether `source` can do without the compiler's header."""
    return f'#line 1 "{_BUILTINS}"' in source


@functools.lru_cache(maxsize=256)
def _read(path: Path, modified: int) -> str:
    return path.read_text(encoding="utf-8-sig", errors="replace")


def _define_lines(defines: Mapping[str, Any], dtype: np.dtype) -> str:
    return "\n".join(
        f"#undef {name}\n#define {name} {_literal(value, dtype)}" for name, value in defines.items()
    )


def _literal(value: Any, dtype: np.dtype) -> str:
    if isinstance(value, float | np.floating):
        if not math.isfinite(value):
            return "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "(-INFINITY)"
        text = repr(float(value)) + ("" if dtype == np.float64 else "f")
    elif isinstance(value, int | np.integer | np.bool_):
        text = str(int(value))
    else:
        return str(value)
    return f"({text})" if text.startswith("-") else text
