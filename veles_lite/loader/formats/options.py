"""The settings that say how to read data. Each is declared once, and every interface takes it from there."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

from veles_lite.error import ConfigError
from veles_lite.support.spelling import nearest_hint

IMPLIED = "implied_settings"
_groups: dict[str, type[Options]] = {}


@dataclasses.dataclass(frozen=True)
class Option:
    """What the command line, the server and a new workflow file need to know of a setting."""

    help: str
    choices: Sequence[Any] = ()
    #: Makes a value of the text on a command line or in a query. `bool` stands for a switch.
    parse: Callable[[str], Any] = str
    metavar: str | None = None
    #: The command line's name for the setting, where that is not its own with hyphens.
    flag: str | None = None
    #: Whether the command line may repeat it, to make a list; or how many values follow it there.
    repeats: bool = False
    count: int | None = None
    #: Whether it also applies to the inputs of prediction.
    for_inputs: bool = False


def option(default: Any = None, help: str = "", **details: Any) -> Any:
    """A field of `Options`. The `details` are ``choices``, ``parse``, ``repeats`` and ``for_inputs``."""
    return dataclasses.field(default=default, metadata={"option": Option(help, **details)})


@dataclasses.dataclass
class Options:
    """A group of reading settings: a dataclass whose fields `option` makes. Defining one declares them."""

    #: The group's heading in the command line's help.
    TITLE: ClassVar[str] = "reading"

    def __init_subclass__(cls) -> None:
        _groups[cls.__name__] = cls

    def __post_init__(self) -> None:
        for name, declared in self.declared().items():
            value = getattr(self, name)
            if declared.choices and value is not None and value not in declared.choices:
                raise ConfigError(f"{name} is {' or '.join(map(repr, declared.choices))}, not {value!r}.")

    @classmethod
    def declared(cls) -> dict[str, Option]:
        return {field.name: field.metadata.get("option", Option("")) for field in dataclasses.fields(cls)}


Group = TypeVar("Group", bound=Options)


def option_groups() -> list[type[Options]]:
    return sorted(_groups.values(), key=lambda group: group.TITLE)


def declared_options() -> dict[str, Option]:
    return {name: each for group in option_groups() for name, each in group.declared().items()}


class Settings:
    """The reading settings that a user gave to `who`, checked.

    Those in ``implied_settings`` hold where the user gives none, and may well have no effect.
    """

    def __init__(self, given: Mapping[str, Any] | None = None, who: str = "The loader") -> None:
        given, known = dict(given or {}), declared_options()
        implied = given.pop(IMPLIED, None) or {}
        given = {name: value for name, value in given.items() if value is not None or name not in implied}
        self._given = {**implied, **given}
        self.only_implied = set(implied) - set(given)
        for name in self._given:
            if name not in known:
                raise ConfigError(f"{who} takes no {name!r}. {nearest_hint(name, known)}")
        #: Those that differ from their defaults, in their checked form.
        self.changed: dict[str, Any] = {}
        for group in option_groups() if self._given else ():
            usual = vars(group())
            self.changed |= {name: x for name, x in vars(self.of(group)).items() if x != usual[name]}

    def of(self, group: type[Group]) -> Group:
        return group(**{name: self._given[name] for name in group.declared() if name in self._given})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Settings) and self.changed == other.changed


def as_list(value: Any) -> list[Any]:
    """A setting that takes a list also takes one item, or None."""
    return [value] if isinstance(value, str | int) else [] if value is None else list(value)
