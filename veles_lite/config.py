"""The global configuration tree, `root`, which workflow files fill and the command line overrides."""

from __future__ import annotations

import contextlib
import pprint
from collections.abc import Iterator, Mapping
from typing import IO, Any

from veles_lite.error import ConfigError
from veles_lite.support.spelling import nearest_hint

__all__ = ["Config", "get", "root"]

#: For each open `recording_assignments` block, the paths that were assigned to so far.
_assignment_logs: list[set[str]] = []


class Config:
    """A node in a tree of settings. Reading a name that is not there makes an empty node for it."""

    __slots__ = ("__dict__", "_path", "_protected")
    _path: str
    _protected: set[str]

    def __init__(self, path: str = "config") -> None:
        object.__setattr__(self, "_path", path)
        object.__setattr__(self, "_protected", set())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return vars(self).setdefault(name, Config(f"{self._path}.{name}"))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in getattr(self, "_protected", ()):
            raise ConfigError(f"{self._path}.{name} is protected and cannot be changed.")
        object.__setattr__(self, name, value)
        for paths in _assignment_logs:
            paths.add(f"{self._path}.{name}")

    def __repr__(self) -> str:
        return f"<Config {self._path}: {self.__content__}>"

    @property
    def __path__(self) -> str:
        """The node's dotted name, such as ``"root.common"``. The underscores keep it apart from settings."""
        return self._path

    @property
    def __content__(self) -> dict[str, Any]:
        """The settings below this node as nested dicts, without empty nodes."""
        content = {}
        for name, value in vars(self).items():
            if not isinstance(value, Config):
                content[name] = value
            elif children := value.__content__:
                content[name] = children
        return content

    def update(self, values: Mapping[str, Any] | Config) -> Config:
        """Merge nested dicts into the tree.

        A dict stays one value if it holds ``"dict": True``, or if it has a key that is not a string.
        """
        for name, value in (values.__content__ if isinstance(values, Config) else values).items():
            if not isinstance(value, Mapping):
                setattr(self, name, value)
            elif value.get("dict") is True or not all(isinstance(key, str) for key in value):
                setattr(self, name, {key: item for key, item in value.items() if key != "dict"})
            else:
                if not isinstance(getattr(self, name), Config):
                    setattr(self, name, Config(f"{self._path}.{name}"))
                getattr(self, name).update(value)
        return self

    def override(self, keys: list[str | int], value: Any) -> None:
        """Replace the existing setting that `keys` lead to, through nodes, dicts and lists."""
        container, path = _descend(self, keys[:-1])
        current, path = _child(container, keys[-1], path)
        if isinstance(current, Config):
            if not isinstance(value, Mapping):
                raise ConfigError(f"{path} is a group of settings: {', '.join(current.__content__)}.")
            for key, item in value.items():
                current.override([key], item)
        elif isinstance(container, Config):
            setattr(container, str(keys[-1]), value)
        elif isinstance(container, tuple):
            raise ConfigError(f"{path} is part of a tuple: give the whole tuple.")
        else:
            container[keys[-1]] = value

    def protect(self, *names: str) -> None:
        """Make these settings read-only."""
        self._protected.update(names)

    def print_(self, file: IO[str] | None = None) -> None:
        """Print the settings below this node."""
        print(f"{self._path} = {pprint.pformat(self.__content__, width=100, sort_dicts=False)}", file=file)


@contextlib.contextmanager
def recording_assignments() -> Iterator[set[str]]:
    """Collect the paths that are assigned to within the block, even if they keep their values."""
    _assignment_logs.append(set())
    try:
        yield _assignment_logs[-1]
    finally:
        _assignment_logs.pop()


def lookup(node: Config, keys: list[str | int]) -> Any:
    """Return the existing setting that `keys` lead to from `node`, or raise `ConfigError`."""
    return _descend(node, keys)[0]


def _descend(node: Config, keys: list[str | int]) -> tuple[Any, str]:
    """Return what `keys` lead to, and its path for error messages."""
    container, path = node, node.__path__
    for key in keys:
        container, path = _child(container, key, path)
    return container, path


def _child(container: Any, key: str | int, path: str) -> tuple[Any, str]:
    """Return the item `key` of a node, dict or list, and its path. `path` is that of the `container`."""
    if isinstance(container, Config):
        if key not in container.__content__:
            raise ConfigError(f"There is no setting {path}.{key}. {nearest_hint(key, container.__content__)}")
        return getattr(container, str(key)), f"{path}.{key}"
    path = f"{path}[{key!r}]"
    try:
        if isinstance(container, Mapping | list | tuple):
            return container[key], path  # type: ignore[index]
        hint = f"What holds it is the plain value {container!r}."
    except KeyError:
        hint = nearest_hint(key, map(str, container))
    except (IndexError, TypeError):
        hint = f"The list has {len(container)} items, numbered from 0."
    raise ConfigError(f"There is no setting {path}. {hint}")


def get(value: Any, default: Any = None) -> Any:
    """Return `value`, or `default` if `value` is a node, which means that it was never set."""
    return default if isinstance(value, Config) else value


#: The global tree of settings, which workflow files fill and the command line overrides.
root = Config("root")
root.common.engine.update(
    {
        "backend": "auto",
        "precision_type": "float",
        # A run gives this to its workflow as the keyword of the same name, unless it is None.
        "input_precision": None,
        # Whether sizes are compiled into kernels: "always", "never", or "auto" for large arrays only.
        "specialise": "auto",
    }
)
