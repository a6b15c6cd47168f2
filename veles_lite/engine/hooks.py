"""The wrappers around a unit's own ``initialize`` and ``run``, which add checks, hooks and timing."""

from __future__ import annotations

import functools
from collections.abc import Callable
from time import perf_counter
from typing import TYPE_CHECKING, Any

from veles_lite.engine.fallback import with_fallback

if TYPE_CHECKING:
    from veles_lite.units import Unit


def install_hooks(cls: type[Unit]) -> None:
    """Wrap the class's `initialize` and `run`. Calls through ``super()`` pass straight through them."""
    for name, wrap in (("initialize", _checked_initialize), ("run", _counted_run)):
        method = getattr(cls, name, None)
        if method is not None and getattr(method, "hooked", None) is not method:
            wrapper: Any = functools.wraps(method)(wrap(method))
            wrapper.hooked = wrapper
            setattr(cls, name, wrapper)


def _checked_initialize(method: Callable[..., Any]) -> Callable[..., Any]:
    """Return `method` between the unit's ``before_initialize`` and ``after_initialize``."""

    def between_hooks(self: Unit, *args: Any, **kwargs: Any) -> Any:
        self.is_initialized = False
        self.before_initialize(*args, **kwargs)
        if method(self, *args, **kwargs):
            return True
        self.after_initialize()
        self.is_initialized = True
        return None

    on_any_device = with_fallback(between_hooks)

    def initialize(self: Unit, *args: Any, **kwargs: Any) -> Any:
        if type(self).initialize is not initialize:
            return method(self, *args, **kwargs)
        return (on_any_device if self._MAY_CHANGE_DEVICE else between_hooks)(self, *args, **kwargs)

    return initialize


def _counted_run(method: Callable[..., Any]) -> Callable[..., Any]:
    """Return `method` with a check that the unit may run, and a count of its calls and their time."""

    def run(self: Unit) -> None:
        if type(self).run is not run:
            method(self)
        elif (self.is_initialized and not self.stopped) or self._may_run():
            started = perf_counter()
            method(self)
            self.total_run_time += perf_counter() - started
            self.run_calls += 1

    return run
