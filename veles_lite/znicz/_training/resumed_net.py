"""The net of a run that is being resumed, for a workflow whose model now imports to other layers."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator

from veles_lite.net import Net

_reader = contextvars.ContextVar[Callable[[], Net] | None]("resumed_net", default=None)


@contextlib.contextmanager
def resuming_net(read: Callable[[], Net] | None) -> Iterator[None]:
    """Within this, a workflow that is given an imported net can `read` the one that its run has stored."""
    token = _reader.set(read)
    try:
        yield
    finally:
        _reader.reset(token)


def stored_in_place_of(net: Net) -> Net | None:
    """Return the resumed run's net, if it was imported and has other layers than `net`."""
    if (read := _reader.get()) is None or not (stored := read())._source.inputs:
        return None
    own, theirs = ([(x.name, x.unit_class, x.shares) for x in each.nodes] for each in (net, stored))
    return None if own == theirs else stored
