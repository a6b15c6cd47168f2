"""Keeps the imported net of a resumed run as it was stored, though its model may import otherwise by now."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator

from veles_lite.net import Net

_reader = contextvars.ContextVar[Callable[[], Net] | None]("resumed_net", default=None)


@contextlib.contextmanager
def resuming_net(read: Callable[[], Net] | None) -> Iterator[None]:
    """Within this, a workflow that is given an imported net can `read` the one that its run has stored."""
    token = _reader.set(None if read is None else functools.cache(read))
    try:
        yield
    finally:
        _reader.reset(token)


def stored_net_for(net: Net) -> Net | None:
    """Return the net of the run that is being resumed, if both that and `net` were imported."""
    if (read := _reader.get()) is None or not net._source.inputs:
        return None
    return stored if (stored := read())._source.inputs else None


def have_same_layers(net: Net, other: Net) -> bool:
    own, theirs = ([(x.name, x.unit_class, x.shares) for x in each.nodes] for each in (net, other))
    return own == theirs


def with_stored_inputs(net: Net) -> Net:
    """Return `net` with what the resumed run knew of its inputs, so that its pixels stay the same."""
    if (stored := stored_net_for(net)) is None:
        return net
    return net.with_signature(dataclasses.replace(net.signature, inputs=stored.signature.inputs))
