"""Assembles the source text of a program from kernel files and defines."""

import functools
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from veles_lite.error import KernelBuildError
from veles_lite.support.files import bundled_folder

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]+"([^"]+)".*$', re.MULTILINE)
_BUILTINS = "builtins.cl"


def find(name: str, folders: Sequence[Path]) -> Path:
    """Return the file `name` in the first of `folders` that has it, or else among the package's own."""
    for folder in folders:
        if (folder / name).is_file():
            return folder / name
    if name not in _bundled_files():
        searched = ", ".join(map(str, [*folders, bundled_folder("ocl")]))
        raise KernelBuildError(f"The kernel file {name} is in none of {searched}.")
    return _bundled_files()[name]


def assemble(files: Mapping[Path, Mapping[str, Any]], defines: Mapping[str, Any], dtype: np.dtype) -> str:
    """Return the text of `files`, each after its own defines, with each quoted include pasted in once.

    Includes are not left to the driver, whose cache would not notice a change in an included file.
    """
    all_built_in = all(_bundled_files().get(path.name) == path for path in files)
    prelude: dict[Path, Any] = {find("precision.cl", []): {**defines, "ALL_BUILT_IN": all_built_in}}
    if all_built_in:
        prelude[find(_BUILTINS, [])] = {}
    texts = (_read_with_includes_cached if all_built_in else _read_with_includes)(*prelude, *files)
    parts = zip((*prelude.values(), *files.values()), texts, strict=True)
    return "".join(f"{_define_lines(file_defines, dtype)}\n{text}\n" for file_defines, text in parts)


def is_built_in(source: str) -> bool:
    """Whether `source` was assembled from the package's own files alone, and so includes ``builtins.cl``."""
    return f'#line 1 "{_BUILTINS}"' in source


@functools.cache
def _bundled_files() -> dict[str, Path]:
    """Return the package's own kernel files by their bare names."""
    return {path.name: path for path in bundled_folder("ocl").rglob("*.cl")}


def _read_with_includes(*paths: Path) -> list[str]:
    """Return the text of each file with its includes. ``#line`` keeps the compiler's messages right."""
    included: set[Path] = set()

    def expand(path: Path) -> str:
        if path in included:
            return ""
        included.add(path)
        text = path.read_text(encoding="utf-8-sig", errors="replace")

        def paste(match: re.Match[str]) -> str:
            next_line = text.count("\n", 0, match.start()) + 2
            return f'{expand(find(match[1], [path.parent]))}\n#line {next_line} "{path.name}"'

        return f'#line 1 "{path.name}"\n{_INCLUDE.sub(paste, text)}'

    return list(map(expand, paths))


#: Only built-in files are cached. A user's files may change while the process runs, as in a notebook.
_read_with_includes_cached = functools.cache(_read_with_includes)


def _define_lines(defines: Mapping[str, Any], dtype: np.dtype) -> str:
    return "\n".join(
        f"#undef {name}\n#define {name} {_literal(value, dtype)}" for name, value in defines.items()
    )


def _literal(value: Any, dtype: np.dtype) -> str:
    """Return a define's value as OpenCL C. A float gets the precision of `dtype`, and text stays as it is."""
    if isinstance(value, float | np.floating):
        if not math.isfinite(value):
            return "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "(-INFINITY)"
        text = repr(float(value)) + ("" if dtype == np.float64 else "f")
    elif isinstance(value, int | np.integer | np.bool_):
        text = str(int(value))
    else:
        return str(value)
    return f"({text})" if text.startswith("-") else text
