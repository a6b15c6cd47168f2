"""The reading settings, such as ``image_size``, which say how a format is to read its data.

Each is declared once, as a field of an `Options` class. The loaders' keywords, the command line's options and
the server's query parameters are all made from those declarations.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

from veles_lite.error import ConfigError
from veles_lite.settings import one_of
from veles_lite.support.spelling import nearest_hint

#: The keyword of a dict of default reading settings, such as those of a pretrained model.
IMPLIED_SETTINGS_KEY = "implied_settings"
_groups: dict[str, type[Options]] = {}


@dataclasses.dataclass(frozen=True)
class Option:
    """What the command line, the server and a new workflow file need to know about a setting."""

    help: str
    choices: Sequence[Any] = ()
    #: Converts the text on a command line or in a query to a value. `bool` makes the setting a switch.
    parse: Callable[[str], Any] = str
    metavar: str | None = None
    #: The name on the command line. By default it is the setting's name with hyphens.
    flag: str | None = None
    #: Whether the command line may repeat the option to build a list.
    repeats: bool = False
    #: The number of values that follow the option, if that is more than one.
    count: int | None = None
    #: Whether the setting also applies to the inputs of prediction.
    for_inputs: bool = False


def option(default: Any = None, help: str = "", **details: Any) -> Any:
    """Declare a field of an `Options` class.

    `details` are fields of `Option`, such as ``choices`` and ``parse``.
    """
    return dataclasses.field(default=default, metadata={"option": Option(help, **details)})


@dataclasses.dataclass
class Options:
    """A group of reading settings.

    A subclass is a dataclass of `option` fields, and defining it registers them.
    """

    #: The group's heading in the command line's help.
    TITLE: ClassVar[str] = "reading"

    def __init_subclass__(cls) -> None:
        _groups[cls.__name__] = cls

    def __post_init__(self) -> None:
        for name, declared in self.declared().items():
            value = getattr(self, name)
            if declared.choices and value is not None:
                one_of(*declared.choices)(value, name)

    @classmethod
    @functools.cache
    def declared(cls) -> dict[str, Option]:
        return {field.name: field.metadata.get("option", Option("")) for field in dataclasses.fields(cls)}


Group = TypeVar("Group", bound=Options)


def option_groups() -> list[type[Options]]:
    """Return all subclasses of `Options`, sorted by their titles."""
    return sorted(_groups.values(), key=lambda group: group.TITLE)


def declared_options() -> dict[str, Option]:
    """Return all reading settings of all formats, by name."""
    return {name: each for group in option_groups() for name, each in group.declared().items()}


class Settings:
    """The checked reading settings that a user gave. `who` names the receiver in errors.

    The entry ``implied_settings`` is a dict of defaults. Unlike the user's own settings, those draw no
    warning if they have no effect.
    """

    def __init__(self, given: Mapping[str, Any] | None = None, who: str = "The loader") -> None:
        given, known = dict(given or {}), declared_options()
        implied = given.pop(IMPLIED_SETTINGS_KEY, None) or {}
        given = {name: value for name, value in given.items() if value is not None or name not in implied}
        self._given = {**implied, **given}
        #: The names of the settings that come from ``implied_settings`` alone.
        self.only_implied = set(implied) - set(given)
        for name in self._given:
            if name not in known:
                raise ConfigError(f"{who} takes no {name!r}. {nearest_hint(name, known)}")
        #: The settings that differ from their defaults, in their checked form.
        self.changed: dict[str, Any] = {}
        if not self._given:
            return
        for group in option_groups():
            defaults = vars(group())
            self.changed |= {name: x for name, x in vars(self.of(group)).items() if x != defaults[name]}

    def of(self, group: type[Group]) -> Group:
        """Return the settings of one group as an instance of it."""
        return group(**{name: self._given[name] for name in group.declared() if name in self._given})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Settings) and self.changed == other.changed


def as_list(value: Any) -> list[Any]:
    """Return `value` as a list. One string or integer becomes a list of one, and None an empty list."""
    if value is None:
        return []
    return [value] if isinstance(value, str | int) else list(value)
