"""Finds and executes workflow files and config files, and applies overrides such as ``root.a.b=VALUE``."""

import ast
import contextlib
import copy
import logging
import re
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from veles_lite.config import lookup, root
from veles_lite.error import ConfigError, UserError
from veles_lite.runs import PathLike
from veles_lite.support.files import PACKAGE, bundled_folder
from veles_lite.support.remedies import keyword, remedy
from veles_lite.support.spelling import nearest_hint

_log = logging.getLogger("veles_lite")
#: One step of the path of a setting: ``.name``, ``[0]``, ``["key"]``, ``['key']`` or ``[key]``.
_STEP = r"""\.(\w+)|\[\s*(-?\d+)\s*\]|\["([^"]*)"\]|\['([^']*)'\]|\[([^\]]+)\]"""
_PATH = re.compile(rf"root(?:{_STEP})+")
#: Text that starts with a quote, or that holds a quoted item of a container.
_QUOTATION = re.compile(r"""^["']|[(\[{,:]\s*(["']).*\1""")
_EXAMPLES = 'root.mnist.epochs=3 or \'root.mnist.layers[0]["->"]["kx"]=3\''


def bundled_workflows() -> list[str]:
    """Return the names of the workflows that come with the package."""
    return sorted(path.stem for path in bundled_folder("workflows").glob("[!_]*.py"))


def find_workflow(name: PathLike, commands: Sequence[str] = ()) -> Path:
    """Return the file `name`, or else the bundled workflow of that name.

    `commands` are other words that a mistyped name may have been meant as.
    """
    path = Path(name).expanduser()
    if path.is_file():
        return path
    if str(name) in bundled_workflows():
        return bundled_folder("workflows") / f"{name}.py"
    if path.is_dir():
        raise ConfigError(f"{path} is a folder, not a workflow file.{_how_to_give_data()}")
    neighbours = [str(file) for file in path.parent.glob("*.py")]
    hint = nearest_hint(str(name), [*bundled_workflows(), *commands, *neighbours])
    kinds = "workflow file, bundled workflow or command" if commands else "workflow file or bundled workflow"
    raise ConfigError(f"There is no {kinds} {str(name)!r}. {hint}")


def is_bundled(path: Path) -> bool:
    """Whether `path` is a workflow file that comes with the package, and so is not the user's to edit."""
    return path.parent == bundled_folder("workflows")


@contextlib.contextmanager
def imported_workflow(path: Path) -> Iterator[ModuleType]:
    """Execute a workflow file, and yield it as a module. It may import the modules beside it.

    Leaving the block undoes all changes to `root`.
    """
    folder = path.resolve().parent
    module = ModuleType(f"{path.stem}_workflow".replace(".", "_"))
    module.__file__ = str(folder / path.resolve().name)
    settings, modules = copy.deepcopy(vars(root)), set(sys.modules)
    sys.modules[module.__name__] = module
    sys.path.insert(0, str(folder))
    try:
        _execute_file(path, vars(module))
        if not callable(getattr(module, "run", None)):
            raise ConfigError(f"{path} is no workflow file: it does not define run(load, main).")
        yield module
    finally:
        sys.path.remove(str(folder))
        vars(root).clear()
        vars(root).update(settings)
        # The modules beside the file may fill `root` too, so the next run has to import them again.
        for name in set(sys.modules) - modules:
            if _was_imported_from(folder, name):
                del sys.modules[name]


def apply_config_file(path: Path) -> None:
    """Execute a config file, and warn of settings that the workflow file did not define."""
    if not path.is_file():
        raise ConfigError(f"There is no config file {path}.{_how_to_give_data()}")
    known = root.__content__
    _execute_file(path, {"__name__": "config", "__file__": str(path.resolve()), "root": root})
    for name, hint in _new_settings(known, root.__content__, "root"):
        _log.warning("%s sets %s, which the workflow file does not define. %s", path, name, hint)


def is_override(word: str) -> bool:
    """Whether a word among a run's settings is meant as an override, and not as a config file."""
    return "=" in word or (word.startswith(("root.", "root[")) and not word.endswith(".py"))


def keys_of(path: str) -> list[str | int]:
    """Turn ``root.a[0]["b"]`` into ``["a", 0, "b"]``. A key may lack its quotes, which shells remove."""
    if not _PATH.fullmatch(path):
        raise ConfigError(f"{path!r} names no setting. An override looks like {_EXAMPLES}.")
    steps = re.finditer(_STEP, path)
    # Exactly one group of each step matches. The second group is an index, and the others are names or keys.
    return [int(step[2]) if step[2] else step[step.lastindex or 0] for step in steps]


def apply_override(text: str) -> None:
    """Replace the setting that `text` names. Its value is read as a literal, and never executed."""
    path, equals, value = (part.strip() for part in text.partition("="))
    keys = keys_of(path)
    if not (equals and value):
        raise ConfigError(f"{path} is given no value. An override looks like {_EXAMPLES}, without spaces.")
    root.override(keys, _parse_value(value, path, lookup(root, keys)))


def flatten_settings(settings: Mapping[str, Any], path: str = "root") -> dict[str, Any]:
    """Return nested `settings` as one dict, whose keys are paths such as ``"root.a.b"``."""
    found: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, Mapping):
            found |= flatten_settings(value, f"{path}.{name}")
        else:
            found[f"{path}.{name}"] = value
    return found


def _parse_value(text: str, path: str, current: Any) -> Any:
    """Return the value that `text` stands for, in an override of the setting whose value is `current`."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        # A shell removes quotes, so unquoted text is accepted for a setting that holds text or None.
        # It is more likely a mistyped literal if it has quotes, or starts with a bracket and replaces None.
        is_text = isinstance(current, str) or (current is None and text[0] not in "[({")
        if is_text and not _QUOTATION.search(text):
            return text
    raise ConfigError(
        f"The value of {path} must be a Python literal, such as 0.1, True, 'text' or [1, 2], not {text!r}."
    )


def _how_to_give_data() -> str:
    return remedy(" Data is given with {}.", keyword("data"))


def _execute_file(path: Path, namespace: dict[str, Any]) -> None:
    """Execute a Python file in `namespace`, and turn its errors into a `ConfigError` that names the line."""
    file = namespace["__file__"]
    try:
        code = compile(path.read_bytes(), file, "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        where = f", line {error.lineno}" if isinstance(error, SyntaxError) and error.lineno else ""
        raise ConfigError(f"{path}{where}: this is not Python ({getattr(error, 'msg', error)}).") from error
    try:
        exec(code, namespace)
    except UserError:
        raise
    except Exception as error:
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file
        ]
        raise ConfigError(f"{path}, line {lines[-1]}: {type(error).__name__}: {error}") from error


def _was_imported_from(folder: Path, module_name: str) -> bool:
    """Whether the imported module of this name comes from `folder`."""
    top = module_name.partition(".")[0]
    file = getattr(sys.modules[module_name], "__file__", None)
    if top == PACKAGE.name or not file:
        return False
    return Path(file) == folder / f"{top}.py" or Path(file).is_relative_to(folder / top)


def _new_settings(known: Mapping[str, Any], now: Mapping[str, Any], path: str) -> Iterator[tuple[str, str]]:
    """Yield the path of each setting that is in `now` but not in `known`, with a hint at a likely typo."""
    for name, value in now.items():
        if name not in known:
            yield f"{path}.{name}", nearest_hint(name, map(str, known))
        elif isinstance(value, Mapping) and isinstance(known[name], Mapping):
            yield from _new_settings(known[name], value, f"{path}.{name}")
