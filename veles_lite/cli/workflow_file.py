"""Finding and executing workflow files and config files."""

import contextlib
import copy
import logging
import sys
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from veles_lite.config import root
from veles_lite.error import ConfigError, UserError
from veles_lite.support.files import PACKAGE, bundled_folder
from veles_lite.support.spelling import nearest_hint

_log = logging.getLogger("veles_lite")


def bundled_workflows() -> list[str]:
    """The names of the workflows that come with the package."""
    return sorted(path.stem for path in bundled_folder("workflows").glob("[!_]*.py"))


def find_workflow(name: str | Path) -> Path:
    """The file `name`, or else the bundled workflow of that name."""
    from veles_lite.cli import command_names

    path = Path(name).expanduser()
    if path.is_file():
        return path
    if str(name) in bundled_workflows():
        return bundled_folder("workflows") / f"{name}.py"
    if path.is_dir():
        raise ConfigError(f"{path} is a folder, not a workflow file. Data goes after --data.")
    neighbours = [str(file) for file in path.parent.glob("*.py")]
    hint = nearest_hint(name, [*bundled_workflows(), *command_names(), *neighbours])
    raise ConfigError(f"There is no workflow file, bundled workflow or command {str(name)!r}. {hint}")


@contextlib.contextmanager
def imported_workflow(path: Path) -> Iterator[ModuleType]:
    """Execute a workflow file, which may import its neighbours. Leaving undoes what it did to `root`."""
    folder = path.resolve().parent
    module = ModuleType(f"{path.stem}_workflow".replace(".", "_"))
    module.__file__ = str(folder / path.resolve().name)
    settings, modules = copy.deepcopy(vars(root)), set(sys.modules)
    sys.modules[module.__name__] = module
    sys.path.insert(0, str(folder))
    try:
        _execute(path, vars(module))
        if not callable(getattr(module, "run", None)):
            raise ConfigError(f"{path} is no workflow file: it does not define run(load, main).")
        yield module
    finally:
        sys.path.remove(str(folder))
        vars(root).clear()
        vars(root).update(settings)
        # Neighbours may fill `root` too, so the next run has to import them again.
        for name in set(sys.modules) - modules:
            if _lies_in(folder, name):
                del sys.modules[name]


def apply_config_file(path: Path) -> None:
    """Execute a config file, and warn of settings that the workflow file did not define."""
    if not path.is_file():
        raise ConfigError(f"There is no config file {path}. Data goes after --data.")
    known = root.__content__
    _execute(path, {"__name__": "config", "__file__": str(path.resolve()), "root": root})
    for setting, hint in _new_settings(known, root.__content__, "root"):
        _log.warning("%s sets %s, which the workflow file does not define. %s", path, setting, hint)


def _execute(path: Path, namespace: dict[str, Any]) -> None:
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


def _lies_in(folder: Path, module_name: str) -> bool:
    top = module_name.partition(".")[0]
    file = getattr(sys.modules[module_name], "__file__", None)
    if top == PACKAGE.name or not file:
        return False
    return Path(file) == folder / f"{top}.py" or Path(file).is_relative_to(folder / top)


def _new_settings(known: Mapping[str, Any], now: Mapping[str, Any], path: str) -> Iterator[tuple[str, str]]:
    for name, value in now.items():
        if name not in known:
            yield f"{path}.{name}", nearest_hint(name, map(str, known))
        elif isinstance(value, Mapping) and isinstance(known[name], Mapping):
            yield from _new_settings(known[name], value, f"{path}.{name}")
