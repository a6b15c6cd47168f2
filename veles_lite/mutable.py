"""Values that several units share: the flags that serve as gates, and the attributes of data links."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

__all__ = ["Bool", "Link", "LinkableAttribute", "link"]


class Bool:
    """A flag that several units can share, since ``flag <<= True`` sets it in place.

    The operators ``~ & | ^`` give derived flags, which always show the present value of their formula. A flag
    that is set to a function calls it each time that it is read.
    """

    def __init__(self, value: bool | Bool | Callable[[], bool] | _Expression = False) -> None:
        self.on_true: Callable[[Bool], None] | None = None
        self.on_false: Callable[[Bool], None] | None = None
        self._value = False
        #: The function or formula that gives the value. If it is None, then `_value` does.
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
        if self.on_true or self.on_false:  # Without callbacks, a function is not called until it is read.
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


#: Marks an attribute that the class did not have. None will not do, since it is a common default.
_ABSENT: Any = object()


class LinkableAttribute:
    """The descriptor behind a data link, which `link` puts on the class of the linked object.

    On an instance that has the name in its ``data_links``, it reads the link's source. On all other instances
    of the class, the attribute behaves as it did before.
    """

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
            attributes = instance.__dict__
            if "data_links" in attributes and name in (links := attributes["data_links"]):
                data_link = links[name]
                return getattr(data_link.source, data_link.name)
            if name in attributes:
                return attributes[name]
        if shadowed is _ABSENT:
            raise AttributeError(f"{owner.__name__!r} object has no attribute {name!r}")
        return shadowed.__get__(instance, owner) if hasattr(shadowed, "__get__") else shadowed

    def __set__(self, instance: Any, value: Any) -> None:
        data_link = instance.__dict__.get("data_links", {}).get(self._name)
        if data_link is None:
            if hasattr(self.shadowed, "__set__"):
                self.shadowed.__set__(instance, value)
            else:
                instance.__dict__[self._name] = value
        elif data_link.two_way:
            setattr(data_link.source, data_link.name, value)
        # ``unit.flag <<= True`` ends by assigning the same flag back, which has to be allowed.
        elif value is not getattr(data_link.source, data_link.name):
            raise RuntimeError(
                f"{self._name!r} of {instance} is linked to {data_link.name!r} of {data_link.source}. "
                "Assign it there, or link with two_way=True."
            )

    def __delete__(self, instance: Any) -> None:
        instance.__dict__.get("data_links", {}).pop(self._name, None)
        instance.__dict__.pop(self._name, None)


def link(target: Any, name: str, source: Any, source_name: str, two_way: bool = False) -> None:
    """Make ``target.name`` read ``source.source_name`` from now on, and note it in ``target.data_links``."""
    # The source may be linked in turn, so the whole chain is searched for a cycle.
    hop: Link | None = Link(source, source_name, two_way)
    while hop is not None:
        if hop.source is target and hop.name == name:
            raise ValueError(f"Linking {name!r} of {target} to {source} would link it to itself.")
        hop = getattr(hop.source, "data_links", {}).get(hop.name)
    LinkableAttribute.install(type(target), name)
    vars(target).pop(name, None)
    vars(target).setdefault("data_links", {})[name] = Link(source, source_name, two_way)
