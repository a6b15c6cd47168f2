"""Settings that a search may vary, and how they become plain values.

A *tunable* is a `Range` or a `Choice`. Its *parameter* is the form in which Optuna stores its value: the
number itself for a range, and a label for a choice.
"""

from __future__ import annotations

import copy
import dataclasses
import math
import numbers
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from veles_lite.config import Config
from veles_lite.error import ConfigError

if TYPE_CHECKING:
    from optuna import Trial

#: A range that spans this factor is searched on a logarithmic scale, unless it says otherwise.
_LOGARITHMIC_FROM = 100


@dataclasses.dataclass(frozen=True, eq=False)
class Range:
    """A setting to be searched from `low` to `high`, both included. It is an int if all three numbers are.

    `log` says whether to search on a logarithmic scale. By default that is done if the range spans a factor
    of 100 or more.
    """

    default: float
    low: float
    high: float
    log: bool | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        values = (self.default, self.low, self.high)
        if not all(
            isinstance(v, numbers.Real) and not isinstance(v, bool) and math.isfinite(v) for v in values
        ):
            raise ConfigError(f"Range(default, low, high) takes finite numbers, not {values}.")
        if not self.low <= self.default <= self.high:
            raise ConfigError(f"Range(default, low, high) needs low <= default <= high, unlike {values}.")
        if self.log and self.low <= 0:
            raise ConfigError(f"A Range with log=True must lie above 0, unlike {values}.")
        kind = int if all(isinstance(value, numbers.Integral) for value in values) else float
        # The dataclass is frozen, so its fields are set through its dict.
        vars(self).update(zip(("default", "low", "high"), map(kind, values), strict=True))
        if self.log is None:
            vars(self)["log"] = self.low > 0 and self.high >= _LOGARITHMIC_FROM * self.low

    @property
    def default_parameter(self) -> Any:
        """The default, as a study stores it."""
        return self.default

    def suggest(self, trial: Trial, name: str) -> Any:
        """Ask an Optuna trial for a parameter."""
        draw = trial.suggest_int if isinstance(self.default, int) else trial.suggest_float
        return draw(name, self.low, self.high, log=self.log)

    def value_of(self, parameter: Any) -> Any:
        """Return the value that a stored parameter stands for."""
        return parameter


class Choice:
    """A setting to be searched among some values, of which the first is the default.

    The values may hold ranges and choices in turn.
    """

    def __init__(self, *values: Any) -> None:
        if len(values) < 2:
            raise ConfigError(f"Choice(default, other, ...) takes two or more values, not {values!r}.")
        self.values, self.default = values, values[0]

    def __repr__(self) -> str:
        return f"Choice({', '.join(map(repr, self.values))})"

    @property
    def default_parameter(self) -> Any:
        """The default, as a study stores it."""
        return self._labels()[0]

    def _labels(self) -> list[str]:
        """Return the parameter of each value. Optuna would take 1 for True, and cannot store a list."""
        return [f"{index}: {describe(value):.60}" for index, value in enumerate(self.values)]

    def suggest(self, trial: Trial, name: str) -> Any:
        """Ask an Optuna trial for a parameter."""
        return trial.suggest_categorical(name, self._labels())

    def value_of(self, parameter: Any) -> Any:
        """Return the value that a stored parameter stands for."""
        return self.values[self._labels().index(parameter)]


#: A function from the path of a tunable, and the tunable itself, to the parameter that it should take.
Pick = Callable[[str, Range | Choice], Any]


def pick_default(name: str, tunable: Range | Choice) -> Any:
    """Pick the default. This is the `Pick` of every run that is not a trial."""
    return tunable.default_parameter


def defaults(settings: Any) -> Any:
    """Return a copy of `settings` with the default in place of each `Range` and `Choice`."""
    return resolve_tunables(copy_containers(settings), pick_default)


def copy_containers(settings: Any) -> Any:
    """Return a copy of the containers in `settings`. What they hold, such as data sets, is shared."""
    if isinstance(settings, Config):
        node = Config(settings.__path__)
        vars(node).update(copy_containers(vars(settings)))
        return node
    if isinstance(settings, dict):
        clone = copy.copy(settings)
        clone.update((key, copy_containers(value)) for key, value in settings.items())
        return clone
    return type(settings)(map(copy_containers, settings)) if type(settings) in (list, tuple) else settings


def resolve_tunables(settings: Any, pick: Pick, name: str = "", chosen: dict[str, Any] | None = None) -> Any:
    """Replace each range and choice in `settings` with the value that `pick` chooses, and return the result.

    Containers are changed in place, except tuples. The values are also put into `chosen`, by their paths. A
    range or choice that occurs several times takes one value, under the path where it first occurs.
    """
    resolved: dict[Range | Choice, Any] = {}

    def visit(value: Any, path: str, is_nested: bool = False) -> Any:
        if isinstance(value, Range | Choice):
            if value not in resolved:
                parameter = pick(path, value)
                # The ranges within each value of a choice get names of their own, from the index with which
                # that value's label starts.
                inner = f"{path}<{str(parameter).partition(':')[0]}>"
                resolved[value] = visit(copy_containers(value.value_of(parameter)), inner, is_nested=True)
                if chosen is not None and not is_nested:
                    chosen[path] = resolved[value]
            return resolved[value]
        changed = {}
        for key, item, item_path in children(value, path):
            if (new := visit(item, item_path, is_nested)) is not item:
                changed[key] = new
        if isinstance(value, tuple):
            return tuple(changed.get(n, item) for n, item in enumerate(value)) if changed else value
        for key, new in changed.items():
            (vars(value) if isinstance(value, Config) else value)[key] = new
        return value

    return visit(settings, name)


def children(value: Any, path: str) -> Iterator[tuple[Any, Any, str]]:
    """Yield the key, the value and the Python expression of each item of the container at `path`."""
    if isinstance(value, Config):
        for name, item in list(vars(value).items()):
            yield name, item, f"{path}.{name}" if name.isidentifier() else f"vars({path})[{name!r}]"
    elif isinstance(value, dict | list | tuple):
        for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
            yield key, item, f"{path}[{key!r}]" if path else str(key)


def describe(value: Any) -> str:
    """Return a text like ``repr(value)``, but without addresses, so that it is the same in every process."""
    if isinstance(value, Config):
        return describe(value.__content__)
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {describe(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(describe, value))}]"
    if isinstance(value, Choice):
        return f"Choice({describe(value.values)[1:-1]})"
    text = repr(value)
    return getattr(value, "__name__", type(value).__name__) if " at 0x" in text else text
