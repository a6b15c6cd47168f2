"""Values that several units share: live flags and linked attributes."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

__all__ = ["Bool", "Link", "LinkableAttribute", "link"]


class Bool:
    """A flag that is set in place with ``<<=``. The operators ``~ & | ^`` give flags that follow it."""

    def __init__(self, value: bool | Bool | Callable[[], bool] | _Expression = False) -> None:
        self.on_true: Callable[[Bool], None] | None = None
        self.on_false: Callable[[Bool], None] | None = None
        self._value = False
        self._source: Any = None
        self.__ilshift__(value)

    def __bool__(self) -> bool:
        return self._value if self._source is None else bool(self._source())

    def __ilshift__(self, value: bool | np.bool_ | Bool | Callable[[], bool] | _Expression) -> Bool:
        if isinstance(self._source, _Expression):
            raise RuntimeError("A flag derived from others cannot be set; set those instead.")
        if isinstance(value, bool | np.bool_ | Bool):
            self._value, self._source = bool(value), None
        elif callable(value):
            self._source = value
        else:
            raise TypeError(f"A Bool takes a bool, a Bool or a callable, not {type(value).__name__}.")
        if self.on_true or self.on_false:  # Otherwise a callable source is not evaluated here.
            callback = self.on_true if self else self.on_false
            if callback:
                callback(self)
        return self

    def __invert__(self) -> Bool:
        return Bool(_Expression("^", self, True))

    def __and__(self, other: Bool | bool) -> Bool:
        return Bool(_Expression("&", self, other))

    def __or__(self, other: Bool | bool) -> Bool:
        return Bool(_Expression("|", self, other))

    def __xor__(self, other: Bool | bool) -> Bool:
        return Bool(_Expression("^", self, other))

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __repr__(self) -> str:
        return f"Bool({bool(self)})"

    @property
    def source(self) -> Callable[[], bool] | None:
        """The function that the flag follows, or None if it holds a value."""
        return self._source

    @property
    def may_be_true(self) -> bool:
        """Whether the flag is true now, or follows something else and so may turn true by itself."""
        return self._value or self._source is not None

    @property
    def expression(self) -> tuple[str, Bool, Bool | bool] | None:
        """The ``(operator, left, right)`` of a derived flag, or None. ``~a`` is ``("^", a, True)``."""
        return self._source if isinstance(self._source, _Expression) else None


class _Expression(NamedTuple):
    """The formula of a derived flag. Unlike a closure, it can be pickled and drawn."""

    operator: str
    left: Bool
    right: Bool | bool

    def __call__(self) -> bool:
        if self.operator == "&":
            return bool(self.left and self.right)
        if self.operator == "|":
            return bool(self.left or self.right)
        return bool(self.left) != bool(self.right)


class Link(NamedTuple):
    """The object and attribute that a linked attribute reads, and whether it may write there too."""

    source: Any
    name: str
    two_way: bool


_ABSENT: Any = object()


class LinkableAttribute:
    """A descriptor that follows an instance's link, and is a plain attribute on unlinked instances."""

    def __init__(self, name: str, shadowed: Any) -> None:
        self._name = name
        #: What the class had under that name before: a default, a property, or `_ABSENT`.
        self.shadowed: Any = shadowed.shadowed if isinstance(shadowed, LinkableAttribute) else shadowed

    @classmethod
    def install(cls, owner: type, name: str) -> None:
        """Let instances of `owner` link the attribute `name`."""
        if not isinstance(vars(owner).get(name), cls):
            setattr(owner, name, cls(name, inspect.getattr_static(owner, name, _ABSENT)))

    def __get__(self, instance: Any, owner: type) -> Any:
        name, shadowed = self._name, self.shadowed
        if instance is not None:
            own = instance.__dict__
            if "data_links" in own and name in (links := own["data_links"]):
                found = links[name]
                return getattr(found[0], found[1])
            if name in own:
                return own[name]
        if shadowed is _ABSENT:
            raise AttributeError(f"{owner.__name__!r} object has no attribute {name!r}")
        return shadowed.__get__(instance, owner) if hasattr(shadowed, "__get__") else shadowed

    def __set__(self, instance: Any, value: Any) -> None:
        found = instance.__dict__.get("data_links", {}).get(self._name)
        if found is None:
            if hasattr(self.shadowed, "__set__"):
                self.shadowed.__set__(instance, value)
            else:
                instance.__dict__[self._name] = value
        elif found.two_way:
            setattr(found.source, found.name, value)
        elif value is not getattr(found.source, found.name):  # ``unit.flag <<= True`` assigns the same flag.
            raise RuntimeError(
                f"{self._name!r} of {instance} is linked to {found.name!r} of {found.source}. "
                "Assign it there, or link with two_way=True."
            )

    def __delete__(self, instance: Any) -> None:
        instance.__dict__.get("data_links", {}).pop(self._name, None)
        instance.__dict__.pop(self._name, None)


def link(target: Any, name: str, source: Any, source_name: str, two_way: bool = False) -> None:
    """Make ``target.name`` read ``source.source_name`` from now on, and note it in ``target.data_links``."""
    hop: Link | None = Link(source, source_name, two_way)
    while hop is not None:
        if hop.source is target and hop.name == name:
            raise ValueError(f"Linking {name!r} of {target} to {source} would link it to itself.")
        hop = getattr(hop.source, "data_links", {}).get(hop.name)
    LinkableAttribute.install(type(target), name)
    vars(target).pop(name, None)
    vars(target).setdefault("data_links", {})[name] = Link(source, source_name, two_way)
