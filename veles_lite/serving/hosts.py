"""Keeps the pages of other sites, which a user's browser may be showing, away from the server."""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Iterable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from veles_lite.error import ConfigError
from veles_lite.serving.requests import json_response
from veles_lite.support.text import quoted

_AUTHORITY = re.compile(r"(?:\[(?P<address>[0-9a-f:.]+)\]|(?P<name>[\w.-]+))(?::\d*)?")
_WEB_SCHEME = re.compile("^https?://")


def host_of(authority: str) -> str | None:
    """The name or address in ``host:port`` or in an origin, or None if it is neither."""
    found = _AUTHORITY.fullmatch(_WEB_SCHEME.sub("", authority.lower()))
    return None if found is None else found["address"] or found["name"]


class Hosts:
    """The hosts and origins that the server answers.

    A site can point its own name at this machine, and its pages then share the server's origin. Only
    ``Host`` gives that away. `listens_as` is the name that the server was started on, and `allowed` holds the
    names under which a proxy or another site may ask.
    """

    def __init__(self, listens_as: str, is_loopback: bool, allowed: Iterable[str]) -> None:
        self._is_loopback, self._allowed = is_loopback, set[str]()
        for name in allowed:
            if (host := host_of(name.removesuffix("/"))) is None:
                raise ConfigError(
                    f"--allow-host takes a name such as models.example.org, not {quoted(name)}."
                )
            self._allowed.add(host)
        self._names = {"localhost", listens_as.lower(), *self._allowed}

    def guarding(self, app: ASGIApp) -> ASGIApp:
        """Return `app` with a 403 for every request that has a foreign ``Host`` or ``Origin``."""

        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            refusal = self._refusal(Headers(scope=scope)) if scope["type"] == "http" else None
            await (app if refusal is None else json_response({"error": refusal}, 403))(scope, receive, send)

        return guarded

    def _refusal(self, headers: Headers) -> str | None:
        host, origin = headers.get("host"), headers.get("origin")
        advice = "If that is meant, start it with --allow-host NAME."
        if host is not None and not self._is_ours(host_of(host)):
            return f"This server does not answer to the host {quoted(host)}. {advice}"
        if origin is None or origin.lower().partition("://")[2] == (host or "?").lower():
            return None
        if host_of(origin) not in self._allowed:
            return f"This server does not answer pages from {quoted(origin)}. {advice}"
        return None

    def _is_ours(self, host: str | None) -> bool:
        # A server that is open to the network cannot know all of its names, unless it is told them.
        if host in self._names or not (self._is_loopback or self._allowed):
            return True
        try:
            return ipaddress.ip_address(host or "").is_loopback or not self._is_loopback
        except ValueError:
            return False
