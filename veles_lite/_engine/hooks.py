"""What happens around a unit's own ``__init__``, ``initialize`` and ``run``."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from time import perf_counter
from typing import TYPE_CHECKING, Any

from veles_lite._support.spelling import nearest_hint
from veles_lite.error import UnknownKeywordError

if TYPE_CHECKING:
    from veles_lite.units import Unit


def keywords_of(cls: type) -> set[str]:
    """The keywords that the constructors of `cls` and its bases take."""
    names: set[str] = set()
    for base in cls.__mro__[:-1]:
        names.update(vars(base).get("KEYWORDS", ()))
        constructor = vars(base).get("__init__")
        if not inspect.isfunction(constructor):
            continue
        parameters = inspect.signature(constructor).parameters.values()
        names.update(p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))
        if "get" in constructor.__code__.co_names and not base.__module__.startswith("veles_lite."):
            # Units written for VELES read ``kwargs.get("name")`` and pass everything on.
            names.update(c for c in constructor.__code__.co_consts if isinstance(c, str) and c.isidentifier())
    return names - {"self", "workflow"}


def refuse_unknown_keywords(unit: Unit, keywords: Iterable[str]) -> None:
    for keyword in keywords:
        if keyword not in (valid := keywords_of(type(unit))):
            raise UnknownKeywordError(f"{unit} takes no keyword {keyword!r}. {nearest_hint(keyword, valid)}")


def install_hooks(cls: type[Unit]) -> None:
    """Wrap the class's `initialize` and `run`. Only the most derived wrapper acts."""
    for name, wrap in (("initialize", _checked_initialize), ("run", _counted_run)):
        method = getattr(cls, name, None)
        if method is not None and getattr(method, "hooked", None) is not method:
            wrapper: Any = functools.wraps(method)(wrap(method))
            wrapper.hooked = wrapper
            setattr(cls, name, wrapper)


def _checked_initialize(method: Callable[..., Any]) -> Callable[..., Any]:
    def initialize(self: Unit, *args: Any, **kwargs: Any) -> Any:
        if type(self).initialize is not initialize:
            return method(self, *args, **kwargs)
        self.is_initialized = False
        self._before_initialize(*args, **kwargs)
        if method(self, *args, **kwargs):
            return True
        self._after_initialize()
        self.is_initialized = True
        return None

    return initialize


def _counted_run(method: Callable[..., Any]) -> Callable[..., Any]:
    def run(self: Unit) -> None:
        if type(self).run is not run:
            method(self)
        elif (self.is_initialized and not self.stopped) or self._may_run():
            started = perf_counter()
            method(self)
            self.total_run_time += perf_counter() - started
            self.run_calls += 1

    return run
