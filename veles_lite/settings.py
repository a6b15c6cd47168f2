"""Settings as declared fields of a class, and the checks of their values.

A declaration gives the constructor its keyword, the reference its description, and snapshots the rule by
which they store the value::

    class Scale(Forward):
        factor: float = setting(1.0, "The number that multiplies the input.", number(0, above=True))
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import inspect
import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import numpy as np

from veles_lite.error import ConfigError, UnknownKeywordError
from veles_lite.support.spelling import nearest_hint

__all__ = [
    "DEMANDED",
    "REQUIRED",
    "Check",
    "Configurable",
    "Setting",
    "boolean",
    "either",
    "fixed",
    "integer",
    "integers",
    "number",
    "one_of",
    "optional",
    "setting",
    "settings_of",
]


@dataclasses.dataclass(frozen=True)
class Check:
    """A rule for a setting's values. Calling it returns a value's normal form, or raises `ConfigError`.

    The normal form is the one type in which the value is kept, such as ``(3, 3)`` for a stride given as 3.
    """

    #: The valid values in words, such as "an odd number".
    wanted: str
    #: Returns the normal form of a valid value, and raises `ValueError` or `TypeError` for any other.
    convert: Callable[[Any], Any]
    #: The valid strings, if there are any. An error message offers the nearest of them.
    words: tuple[str, ...] = ()

    def __call__(self, value: Any, name: str, owner: object = None) -> Any:
        try:
            return self.convert(value)
        except (TypeError, ValueError, OverflowError):
            subject = repr(name) if owner is None else f"{name!r} of {owner}"
            message = f"{subject} must be {self.wanted}, not {value!r:.80}."
            if self.words and isinstance(value, str):
                hint = nearest_hint(value.lower(), self.words)
                if hint.startswith("Did you mean"):  # The other hints would only list the words again.
                    message += f" {hint}"
            raise ConfigError(message) from None


def number(
    least: float = -math.inf,
    most: float = math.inf,
    *,
    above: bool = False,
    below: bool = False,
    finite: bool = True,
) -> Check:
    """Accept a number from `least` to `most`, as a float. `above` and `below` exclude those ends."""

    def convert(value: Any) -> float:
        _require(isinstance(value, float | int | numbers.Real) and not isinstance(value, bool))
        _require(not finite or math.isfinite(value))
        _require(not (value < least or value > most))
        _require(not (above and value == least) and not (below and value == most))
        return float(value)

    return Check("a number" + _bounds_in_words(least, most, above, below), convert)


def integer(least: float = -math.inf, most: float = math.inf) -> Check:
    """Accept a whole number from `least` to `most`, as an int."""

    def convert(value: Any) -> int:
        _require(isinstance(value, int | np.integer) and not isinstance(value, bool))
        _require(least <= value <= most)
        return int(value)

    return Check("a whole number" + _bounds_in_words(least, most), convert)


def integers(count: int | None = None, least: float = -math.inf, most: float = math.inf) -> Check:
    """Accept `count` whole numbers, by default any count, as a tuple. A single number is repeated."""
    each = integer(least, most).convert

    def convert(value: Any) -> tuple[int, ...]:
        is_several = isinstance(value, list | tuple | range | np.ndarray)
        values = tuple(value) if is_several else (value,) * (count or 1)
        _require(count in (None, len(values)))
        return tuple(map(each, values))

    bounds = _bounds_in_words(least, most)
    if bounds:
        bounds = f", each{bounds}"
    return Check(f"one whole number or {count or 'several'}{bounds}", convert)


def one_of(*choices: Any) -> Check:
    """Accept any of `choices`."""

    def convert(value: Any) -> Any:
        return choices[choices.index(value)]

    *others, last = map(repr, choices)
    wanted = f"{', '.join(others)} or {last}" if others else last
    return Check(wanted, convert, tuple(choice for choice in choices if isinstance(choice, str)))


def either(*checks: Check) -> Check:
    """Accept what any of `checks` accepts, in the form that the first of those gives it."""

    def convert(value: Any) -> Any:
        for check in checks:
            with contextlib.suppress(TypeError, ValueError):
                return check.convert(value)
        raise ValueError(value)

    words = tuple(word for check in checks for word in check.words)
    return Check(", or ".join(check.wanted for check in checks), convert, words)


def optional(check: Check) -> Check:
    """Accept None besides what `check` accepts."""
    return either(check, one_of(None))


#: Accepts True and False.
boolean = one_of(True, False)


def _require(holds: Any) -> None:
    if not holds:
        raise ValueError


def _bounds_in_words(least: float, most: float, above: bool = False, below: bool = False) -> str:
    """Return a range in words, to follow "a number"."""
    limits = []
    if least > -math.inf:
        limits.append(f" {'above' if above else 'of at least'} {least:.12g}")
    if most < math.inf:
        limits.append(f" {'below' if below else 'at most'} {most:.12g}")
    return " and".join(limits)


class _NoDefault(enum.Enum):
    REQUIRED = "required"
    DEMANDED = "demanded"


#: In place of a default: the constructor has to be given the setting.
REQUIRED = _NoDefault.REQUIRED
#: In place of a default: the setting is None at first, and is given, assigned or linked before `initialize`.
DEMANDED = _NoDefault.DEMANDED


@dataclasses.dataclass
class Setting:
    """The declaration of one setting. `setting` makes it, and explains its fields."""

    default: Any
    doc: str
    check: Check | None = None
    stored: bool = True
    may_change: bool = False
    parsed: bool = False
    #: Whether the class has no keyword for it, as `fixed` declares. `doc` then gives the reason.
    is_fixed: bool = False
    #: The class that declared it, and its name there.
    owner: type = object
    name: str = ""

    def __set_name__(self, owner: Any, name: str) -> None:
        """Register the setting with its class, and replace it there with a plain value, which reads fast."""
        self.owner, self.name = owner, name
        _own_settings(owner)[name] = self
        setattr(owner, name, self.initial_value)

    @property
    def initial_value(self) -> Any:
        """The attribute's value if the constructor is not given one."""
        return None if isinstance(self.default, _NoDefault) else self.default

    @functools.cached_property
    def parameter(self) -> inspect.Parameter:
        """The setting as a part of a constructor's signature."""
        default = inspect.Parameter.empty if self.default is REQUIRED else self.initial_value
        return inspect.Parameter(self.name, inspect.Parameter.KEYWORD_ONLY, default=default)

    def checked(self, value: Any, owner: object) -> Any:
        """Return the normal form of `value`, or raise `ConfigError`."""
        is_unset = value is None and (self.default is None or self.default is DEMANDED)
        return value if is_unset or self.check is None else self.check(value, self.name, owner)


def setting(
    default: Any,
    doc: str,
    check: Check | None = None,
    *,
    stored: bool = True,
    may_change: bool = False,
    parsed: bool = False,
) -> Any:
    """Declare a setting in a class body: a keyword of the constructor, and an attribute of the same name.

    `default` may be `REQUIRED` or `DEMANDED`. If it is None, then None also passes the `check`.
    A layer's setting that is not `stored` belongs to one process or device, and snapshots leave it out.
    A setting that `may_change` does not alter what the trained layer computes, so a resumed run may give it
    another value.
    A stored value may become part of a kernel's source, so it is limited to numbers and single words. Set
    `parsed` to allow any text, for a layer that parses the text and never pastes it into a kernel.
    """
    return Setting(default, doc, check, stored, may_change, parsed)


def fixed(value: Any, reason: str) -> Any:
    """Give an inherited setting one value, and refuse its keyword with a `reason`."""
    return Setting(value, reason, is_fixed=True)


class Configurable:
    """The base of classes whose constructors take their declared settings as keywords.

    A subclass changes the default of an inherited setting by assigning to its name in the class body.
    """

    #: Further keywords, which a hand-written constructor takes out of its ``**kwargs``.
    KEYWORDS: ClassVar[tuple[str, ...]] = ()
    _declarations: ClassVar[Mapping[str, Setting]] = {}

    def __init__(self, **kwargs: Any) -> None:
        self._refuse_keywords(kwargs)
        for name, declared in self._declarations.items():
            if name in kwargs:
                setattr(self, name, kwargs[name])
            elif declared.default is REQUIRED:
                raise ConfigError(f"{self} needs {name!r}. {declared.doc}")
            else:
                vars(self)[name] = declared.initial_value
        self.check_setting_values()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        own = _own_settings(cls)
        inherited: dict[str, Setting] = {}
        for base in reversed(cls.__mro__[1:]):
            inherited |= vars(base).get("_own_declarations", {})
        for name, value in vars(cls).items():  # A plain value under an inherited name is a new default.
            if name in inherited and name not in own and not hasattr(value, "__get__"):
                own[name] = dataclasses.replace(inherited[name], default=value)
        cls._declarations = inherited | own
        if own or "__init__" in vars(cls) or len(cls.__bases__) > 1:
            _show_settings_in_signature(cls)

    def check_setting_values(self) -> None:
        """Check each setting, and put it in its normal form. Subclasses add their rules between settings."""
        attributes = vars(self)
        for name, declared in self._declarations.items():
            if declared.check is None:
                continue
            if name in attributes:
                attributes[name] = declared.checked(attributes[name], self)
            else:  # A linked setting belongs to another unit, so it is checked but not replaced.
                self.checked_setting(name)

    def checked_setting(self, name: str) -> Any:
        """Return the normal form of a setting, also of one that was linked, or assigned since the check."""
        return self._declarations[name].checked(getattr(self, name), self)

    def _refuse_keywords(self, given: Iterable[str]) -> None:
        valid = keywords_of(type(self))
        for name in given:
            if name in valid:
                continue
            if name in self._declarations:
                raise UnknownKeywordError(
                    f"{self} takes no keyword {name!r}: {self._declarations[name].doc}."
                )
            raise UnknownKeywordError(f"{self} takes no keyword {name!r}. {nearest_hint(name, valid)}")


def settings_of(cls: type) -> dict[str, Setting]:
    """Return the settings that a class declares or inherits, by name, with those of its bases first."""
    declarations = getattr(cls, "_declarations", {})
    return {name: declared for name, declared in declarations.items() if not declared.is_fixed}


def keywords_of(cls: type) -> frozenset[str]:
    """Return all keywords of a class: its settings, and what hand-written constructors name."""
    return _find_keywords(cls)


@functools.lru_cache(maxsize=512)
def _find_keywords(cls: type) -> frozenset[str]:
    names = set(settings_of(cls))
    for base in cls.__mro__:
        names.update(vars(base).get("KEYWORDS", ()))
        constructor = vars(base).get("__init__")
        if inspect.isfunction(constructor):
            code = inspect.unwrap(constructor).__code__
            # These are the parameters as they were written, whatever ``__signature__`` has been set to.
            names.update(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
    return frozenset(names - {"self", "workflow"})


@functools.lru_cache(maxsize=512)
def required_keywords(cls: Any) -> tuple[str, ...]:
    """Return the keywords that the constructor of a class cannot do without."""
    parameters = inspect.signature(cls.__init__).parameters.values()
    return tuple(p.name for p in parameters if p.kind == p.KEYWORD_ONLY and p.default is p.empty)


def unstored_settings(cls: type) -> set[str]:
    """Return the names of the settings that snapshots leave out."""
    return {name for name, each in settings_of(cls).items() if not each.stored}


def changeable_settings(cls: type) -> set[str]:
    """Return the names of the settings in which a resumed run may differ from its snapshot."""
    names = {name for name, each in settings_of(cls).items() if each.may_change}
    return names | unstored_settings(cls)


def parsed_settings(cls: type) -> set[str]:
    """Return the names of the settings whose stored values may be any text."""
    return {name for name, each in settings_of(cls).items() if each.parsed}


def _own_settings(cls: Any) -> dict[str, Setting]:
    """Return the settings that `cls` itself declares. It may be a mixin that is not `Configurable`."""
    if "_own_declarations" not in vars(cls):
        cls._own_declarations = {}
    return vars(cls)["_own_declarations"]


def _show_settings_in_signature(cls: Any) -> None:
    """Have `help` and `inspect.signature` list the settings among the constructor's keywords."""
    has_own_constructor = "__init__" in vars(cls)
    *named, var_keywords = inspect.signature(cls.__init__).parameters.values()
    if var_keywords.kind != var_keywords.VAR_KEYWORD:
        return
    if not has_own_constructor:
        named = [parameter for parameter in named if parameter.name not in cls._declarations]
        cls.__init__ = _forwarding_constructor(cls)
    named_already = {parameter.name for parameter in named}
    for name, declared in settings_of(cls).items():
        if name in named_already:
            continue
        # A hand-written constructor may well supply a required setting of its bases itself.
        if has_own_constructor and declared.default is REQUIRED and declared.owner is not cls:
            named.append(declared.parameter.replace(default=None))
        else:
            named.append(declared.parameter)
    cls.__init__.__signature__ = inspect.Signature([*named, var_keywords])


def _forwarding_constructor(cls: Any) -> Any:
    """Return a constructor that only calls the inherited one, so that `cls` can have its own signature."""

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        super(cls, self).__init__(*args, **kwargs)

    __init__.is_generated = True  # type: ignore[attr-defined]
    __init__.__qualname__ = f"{cls.__qualname__}.__init__"
    return __init__
