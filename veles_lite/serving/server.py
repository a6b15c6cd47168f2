"""Runs the server: its socket, its connections, and the hosts that it answers.

uvicorn handles requests in a thread of its own, while the main thread computes the batches.
"""

from __future__ import annotations

import asyncio
import contextlib
import ipaddress
import logging
import re
import signal
import socket
import threading
from collections.abc import Callable, Iterable, Iterator

import uvicorn
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from veles_lite.error import ConfigError
from veles_lite.serving.app import Service
from veles_lite.serving.batches import Batches
from veles_lite.serving.requests import json_response
from veles_lite.support.text import quoted

_SECONDS_TO_FINISH = 120
#: This many connections may be open besides those with a request. Each holds a few kilobytes at most.
_SPARE_CONNECTIONS = 1024
_AUTHORITY = re.compile(r"(?:\[(?P<address>[0-9a-f:.]+)\]|(?P<name>[\w.-]+))(?::\d*)?")
_WEB_SCHEME = re.compile("^https?://")
_CHECKS_PER_TIMEOUT = 10


def listen(host: str, port: int) -> socket.socket:
    """Return a socket that listens on `host` and `port`."""
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except (OSError, OverflowError, TypeError) as error:
        raise ConfigError(f"Cannot listen on {host}, port {port}: {error}. See --host and --port.") from None
    # Connections inherit this option. Without it, a reply's body waits 40 ms for the ACK of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def is_loopback(listener: socket.socket) -> bool:
    """Return whether only this machine can reach `listener`."""
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def serve(service: Service, listener: socket.socket, hosts: Hosts, load: Callable[[], Batches]) -> None:
    """Serve until SIGTERM or Ctrl-C, and then finish the open requests. `load` builds the model."""
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)  # Its errors go to the client.
    settings = uvicorn.Config(
        hosts.guarding(service.app()),
        http=_protocol_with_limits(service.limits.timeout, service.limits.requests + _SPARE_CONNECTIONS),
        ws="none",
        log_config=None,
        access_log=False,
        timeout_graceful_shutdown=_SECONDS_TO_FINISH,
    )
    server = uvicorn.Server(settings)

    def answer_requests() -> None:
        try:
            server.run([listener])
        finally:
            if service.batches is not None:
                service.batches.close()

    host, port = listener.getsockname()[:2]
    (thread := threading.Thread(target=answer_requests, name="uvicorn")).start()
    try:
        service.batches = batches = load()
        with _stopping_on_signals(server):
            address = f"[{host}]" if ":" in host else host
            logging.getLogger("veles_lite").info(
                "Ready at http://%s:%d/ on %s.", address, port, batches.model.device
            )
            batches.work()
    finally:
        server.should_exit = True
        thread.join()


def host_of(authority: str) -> str | None:
    """Return the name or address in ``host:port`` or in an origin, or None if there is none."""
    found = _AUTHORITY.fullmatch(_WEB_SCHEME.sub("", authority.lower()))
    return None if found is None else found["address"] or found["name"]


class Hosts:
    """Refuses requests that come from the pages of other sites, which the user's browser may be showing.

    The ``Origin`` header reveals most of them. In DNS rebinding, though, a site points its own name at this
    machine, and then only the ``Host`` header shows the foreign name. `listens_as` is the value of
    ``--host``, and `allowed` holds those of ``--allow-host``.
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
        """Return the reason to refuse a request with these headers, or None if it may be answered."""
        host, origin = headers.get("host"), headers.get("origin")
        advice = "If that is meant, start it with --allow-host NAME."
        if host is not None and not self._accepts_host(host_of(host)):
            return f"This server does not answer to the host {quoted(host)}. {advice}"
        if origin is None:
            return None
        origin_host = origin.lower().partition("://")[2]
        is_same_origin = bool(origin_host) and origin_host == (host or "").lower()
        if not is_same_origin and host_of(origin) not in self._allowed:
            return f"This server does not answer pages from {quoted(origin)}. {advice}"
        return None
        if host_of(origin) not in self._allowed:
            return f"This server does not answer pages from {quoted(origin)}. {advice}"
        return None

    def _accepts_host(self, host: str | None) -> bool:
        # A server that is open to the network cannot know all of its names, unless it is told them.
        if host in self._names or not (self._is_loopback or self._allowed):
            return True
        # An IP address cannot be rebound. Any is accepted, unless the server listens only on loopback.
        try:
            return ipaddress.ip_address(host or "").is_loopback or not self._is_loopback
        except ValueError:
            return False


def _protocol_with_limits(timeout: float, max_connections: int) -> type[asyncio.Protocol]:
    """Return uvicorn's protocol with a `timeout` in seconds, and a limit on the number of connections.

    uvicorn by itself waits for ever for the head of a request, and for a client to read its reply.
    """

    class Protocol(AutoHTTPProtocol):  # type: ignore[valid-type, misc]
        def connection_made(self, transport: asyncio.Transport) -> None:
            super().connection_made(transport)
            # Counting checks instead of seconds means that a stall of the server is not held against clients.
            self._idle_checks = 0
            self._close_if_idle()
            if len(self.connections) > max_connections:
                transport.abort()

        def connection_lost(self, error: Exception | None) -> None:
            self._next_check.cancel()
            super().connection_lost(error)

        def resume_writing(self) -> None:
            self._idle_checks = 0
            super().resume_writing()

        def on_response_complete(self) -> None:
            self._idle_checks = 0
            super().on_response_complete()

        def _close_if_idle(self) -> None:
            """Close the connection if it has waited for its client too long, and schedule the next check."""
            has_no_request = self.cycle is None or self.cycle.response_complete
            waits_for_client = has_no_request or self.transport.get_write_buffer_size() > 0
            self._idle_checks = self._idle_checks + 1 if waits_for_client else 0
            self._next_check = self.loop.call_later(timeout / _CHECKS_PER_TIMEOUT, self._close_if_idle)
            if self._idle_checks > _CHECKS_PER_TIMEOUT:
                self.transport.abort()

    return Protocol


@contextlib.contextmanager
def _stopping_on_signals(server: uvicorn.Server) -> Iterator[None]:
    """Pass signals on to `server`. uvicorn catches them itself only if it runs in the main thread."""
    previous = {
        number: signal.signal(number, server.handle_exit) for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
